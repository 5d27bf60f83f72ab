"""Brings what an earlier format version stored up to date as it is read. No file is changed.

Reading only changes the copy in memory. An experiment that is resumed is written in today's format.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shoal.agents.experiment.config.options import UNSET
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.storage import schema

_FLOAT32, _SUPPORT = {"precision": "float32"}, {"min_value": -100.0, "max_value": 100.0}
_ADAM = {"optimizer_name": "adam", "optimizer_epsilon": 1e-5}
# By agent: version 1's value of each setting that is new, or has another default, in version 2.
_VERSION_1_DEFAULTS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("ppo", "a2c", "impala", "pqn", "alphazero"), _FLOAT32),
    **dict.fromkeys(("sac", "td3", "ddpg"), _FLOAT32),
    **dict.fromkeys(
        ("dqn", "c51", "qrdqn", "iqn", "rainbow"),
        _FLOAT32 | _SUPPORT | _ADAM | {"noise_scale": 0.5},
    ),
    "r2d2": _FLOAT32 | _ADAM,
}


def _former_options() -> dict[str, Any]:
    return {name: d.former for name, d in RunOptions.describe().items() if d.former is not UNSET}


def former_search_options() -> dict[str, Any]:
    """Returns the options that a stored search may lack, with the values that it then had."""
    scaling = {"split": "runs", "loop": "synchronous", "replicas": 1}
    return _former_options() | scaling | {"pruner": "none", "pruner_checks": 0, "extended_from": []}


def add_options(saved: dict[str, Any]) -> dict[str, Any]:
    """Gives a manifest the `former` value of each option that is newer than it."""
    return saved | {name: value for name, value in _former_options().items() if name not in saved}


def _missing_settings(agent: str, saved: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that version 1 did not store, with the values that reproduce what it did."""
    defaults = _VERSION_1_DEFAULTS.get(agent, {})
    return {name: value for name, value in defaults.items() if name not in saved}


def _new_keys() -> dict[str, Any]:
    """What all three kinds of file gain. Version 1 did not record JAX's modes."""
    return {"format_version": schema.FORMAT_VERSION, "jax_modes": {}}


def manifest(saved: dict[str, Any], identity: Callable[[Mapping[str, Any]], Any]) -> dict[str, Any]:
    """A manifest in today's format.

    Its `fingerprint` stays, because every snapshot repeats it. The fingerprint of the migrated
    settings goes under `migrated`, unless the old one shows that they had been edited.

    Args:
      saved: the manifest as it was read.
      identity: selects the part of a manifest that its fingerprint covers.
    """
    if saved["format_version"] == schema.FORMAT_VERSION:
        return saved
    varying = (entry["settings"] for entry in saved["configurations"])
    stored = saved["settings"] | next(varying, {})
    new = saved | _new_keys()
    new["settings"] = saved["settings"] | _missing_settings(saved["agent"], stored)
    new["sources"] = saved.get("sources", {})
    # Version 1 kept only the latest digests of the user's code.
    new["earlier"] = [entry | {"sources": new["sources"]} for entry in saved["earlier"]]
    intact = schema.fingerprint(identity(saved)) == saved["fingerprint"]
    fingerprint = schema.fingerprint(identity(new)) if intact else ""
    return new | {"migrated": {"from_version": 1, "fingerprint": fingerprint}}


def policy(saved: dict[str, Any]) -> dict[str, Any]:
    """A policy file's description in today's format. Check its fingerprint first."""
    if saved["format_version"] == schema.FORMAT_VERSION:
        return saved
    settings = saved["settings"] | _missing_settings(saved["agent"], saved["settings"])
    return saved | _new_keys() | {"settings": settings}


def policy_arrays(
    saved: dict[str, Any], like: Mapping[str, Any], leading: tuple[int, ...]
) -> dict[str, Any]:
    """Version 1 did not save the scale of a policy's values. Acting needs none; values are NaN."""
    if "value_scale" in like and "value_scale" not in saved:
        return saved | {"value_scale": np.full(leading, np.nan, like["value_scale"].dtype)}
    return saved


def search(saved: dict[str, Any]) -> dict[str, Any]:
    """search.json in today's format. Check its fingerprint first."""
    arguments = former_search_options() | saved["arguments"]
    if saved["format_version"] == schema.FORMAT_VERSION:
        return saved | {"arguments": arguments}
    arguments["defaults"] = _missing_settings(arguments["agent"], {})
    return saved | _new_keys() | {"arguments": arguments}
