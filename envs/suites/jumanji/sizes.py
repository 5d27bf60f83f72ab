"""Rejects the sizes at which Jumanji's envs would fail obscurely, hang, or be silently wrong."""

from collections.abc import Mapping
from typing import Any

from shoal.blocks.errors import InputError

_MAY_BE_ZERO = ("num_mines", "num_random_moves", "num_scrambles_on_reset")


def check(env_id: str, settings: Mapping[str, Any]) -> None:
    """Raises `InputError` unless the env works with these settings, which include its defaults."""

    def show(name: str) -> str:
        return f"env.{name} = {settings[name]}"

    for name, value in settings.items():
        if name.startswith(("num_", "max_num_")) or name.endswith(("_size", "time_limit")):
            if isinstance(value, float) and value <= 0:
                raise InputError(f"{show(name)} must be above 0.")
            if isinstance(value, int) and value < (minimum := int(name not in _MAY_BE_ZERO)):
                raise InputError(f"{show(name)} must be at least {minimum}.")
    task = env_id.split("-")[0]
    if task == "Cleaner" and settings["num_rows"] != settings["num_cols"]:
        raise InputError(
            f"{show('num_rows')} and {show('num_cols')} must be equal: on any other board, "
            "Jumanji's Cleaner masks the wrong moves."
        )
    if task == "BinPack" and settings["obs_num_ems"] > settings["max_num_ems"]:
        raise InputError(f"{show('obs_num_ems')} must be at most {show('max_num_ems')}.")
    if task == "MMST":
        num_nodes = settings["num_nodes"]
        max_edges = num_nodes * min(settings["max_degree"], num_nodes - 1) // 2
        if settings["num_edges"] > max_edges:
            raise InputError(
                f"{show('num_edges')} must be at most {max_edges}, with {show('num_nodes')} and "
                f"{show('max_degree')}: Jumanji would look for room for them for ever."
            )
