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
_NO_REPEATS = _FLOAT32 | {"max_repeat": 1}
_DQN = _NO_REPEATS | _SUPPORT | _ADAM | {"noise_scale": 0.5, "target_period": 500}
_DQN |= {"activation": "relu", "layer_norm": False, "n_step": 1, "normalize_observations": False}
_DQN |= {"learning_rate": 2e-3, "epsilon_fraction": 0.2, "normalize_rewards": False}
_PQN: dict[str, Any] = {"activation": "relu", "learning_rate": 1e-3, "q_lambda": 0.65}
_PQN |= {"epsilon_fraction": 0.2, "normalize_rewards": False}
_R2D2 = {"activation": "relu", "target_period": 1000, "normalize_observations": False}
# By agent: version 1's value of each setting that is new, or has another default, in version 2.
_VERSION_1_DEFAULTS: dict[str, dict[str, Any]] = {
    "ppo": _FLOAT32 | {"learning_rate": 1e-3, "initial_std": 1.0},
    "alphazero": _FLOAT32,
    **dict.fromkeys(("a2c", "impala"), _FLOAT32 | {"squash_actions": False, "learning_rate": 1e-3}),
    "sac": _NO_REPEATS,
    **dict.fromkeys(("td3", "ddpg"), _NO_REPEATS | {"polyak_rate": 0.01}),
    **dict.fromkeys(("dqn", "c51", "qrdqn", "iqn"), _DQN),
    "rainbow": _DQN | {"n_step": 3},
    "pqn": _NO_REPEATS | _PQN,
    "r2d2": _NO_REPEATS | _ADAM | _R2D2,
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
    """The settings that are newer than a file, with the values that reproduce what it did."""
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
    varying = (entry["settings"] for entry in saved["configurations"])
    missing = _missing_settings(saved["agent"], saved["settings"] | next(varying, {}))
    version = saved.get("migrated", {}).get("from_version", saved["format_version"])
    if saved["format_version"] == schema.FORMAT_VERSION and not missing:
        return saved
    new = saved | {"settings": saved["settings"] | missing}
    if saved["format_version"] == 1:
        new |= _new_keys() | {"sources": saved.get("sources", {})}
        # Version 1 kept only the latest digests of the user's code.
        new["earlier"] = [entry | {"sources": new["sources"]} for entry in saved["earlier"]]
    intact = schema.fingerprint(identity(saved)) == saved.get("migrated", saved)["fingerprint"]
    fingerprint = schema.fingerprint(identity(new)) if intact else ""
    return new | {"migrated": {"from_version": version, "fingerprint": fingerprint}}


def began_in_version_1(manifest: Mapping[str, Any]) -> bool:
    """Whether a migrated manifest's files may be as version 1 wrote them."""
    return manifest.get("migrated", {}).get("from_version") == 1


def policy(saved: dict[str, Any]) -> dict[str, Any]:
    """A policy file's description in today's format. Check its fingerprint first."""
    settings = saved["settings"] | _missing_settings(saved["agent"], saved["settings"])
    return saved | (_new_keys() if saved["format_version"] == 1 else {}) | {"settings": settings}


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
