"""The sizes at which Jumanji's envs would fail obscurely, hang, or be silently wrong."""

from collections.abc import Mapping
from typing import Any

from shoal.blocks.errors import InputError

_MAY_BE_ZERO = ("num_mines", "num_random_moves", "num_scrambles_on_reset")


def check(env_id: str, settings: Mapping[str, Any]) -> None:
    """Raises `InputError` unless an id works with these settings, which include its defaults."""

    def said(name: str) -> str:
        return f"env.{name} = {settings[name]}"

    for name, value in settings.items():
        if name.startswith(("num_", "max_num_")) or name.endswith(("_size", "time_limit")):
            if isinstance(value, float) and value <= 0:
                raise InputError(f"{said(name)} must be above 0.")
            if isinstance(value, int) and value < (least := int(name not in _MAY_BE_ZERO)):
                raise InputError(f"{said(name)} must be at least {least}.")
    kind = env_id.split("-")[0]
    if kind == "Cleaner" and settings["num_rows"] != settings["num_cols"]:
        raise InputError(
            f"{said('num_rows')} and {said('num_cols')} must be equal: on any other board, "
            "Jumanji's Cleaner masks the wrong moves."
        )
    if kind == "BinPack" and settings["obs_num_ems"] > settings["max_num_ems"]:
        raise InputError(f"{said('obs_num_ems')} must be at most {said('max_num_ems')}.")
    if kind == "MMST":
        most = settings["num_nodes"] * min(settings["max_degree"], settings["num_nodes"] - 1) // 2
        if settings["num_edges"] > most:
            raise InputError(
                f"{said('num_edges')} must be at most {most}, with {said('num_nodes')} and "
                f"{said('max_degree')}: Jumanji would look for room for them for ever."
            )
