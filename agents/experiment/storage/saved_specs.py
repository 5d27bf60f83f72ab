"""Giving a stored run the env as it saw it in training.

Format version 1 read some labels as numbers and some images as vectors, and missed masks that lie
outside the observation. Its weights and checkpoints have the shapes that followed from that.
"""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from shoal.agents.experiment.storage import serialization
from shoal.blocks.types import Env, EnvSpec, HostEnv, Observation, Pool, PoolStep


class _WithoutMasks:
    """A `HostEnv`'s `open`, for pools that show no mask. It equals any other of the same env."""

    def __init__(self, env: HostEnv) -> None:
        self._open = env.open

    def __call__(self, keys: np.ndarray, threads: int) -> Pool:
        pool = self._open(keys, threads)

        def step(*arguments: Any) -> PoolStep:
            one = pool.step(*arguments)
            obs, next_obs = Observation(one.obs.features), Observation(one.next_obs.features)
            return one._replace(obs=obs, next_obs=next_obs)

        return Pool(Observation(pool.obs.features), step, pool.close)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _WithoutMasks) and other._open == self._open

    def __hash__(self) -> int:
        return hash(self._open)


def _arrays(spec: EnvSpec) -> dict[str, Any]:
    leaves = serialization.by_name(spec.observation.features)
    return {name: (leaf.shape, leaf.dtype) for name, leaf in leaves.items()}


def as_trained(env: Env | HostEnv, saved: Mapping[str, Any]) -> Env | HostEnv:
    """Returns an env whose features are read as a saved spec of version 1 read them.

    With a later spec, or one that has other arrays, the env is returned as it is.
    """
    trained = serialization.spec_from_json(saved)
    if "image_layouts" in saved or _arrays(trained) != _arrays(env.spec):
        return env
    features, mask = env.spec.observation
    leaves = jax.tree.leaves(trained.observation.features)
    spec = env.spec._replace(
        observation=Observation(jax.tree.unflatten(jax.tree.structure(features), leaves), mask),
        image_layouts=(),
        native_observation=None,
        native_action=None,
    )
    return env._replace(spec=spec)


def missed_mask(env: Env | HostEnv, saved: Mapping[str, Any]) -> bool:
    """Whether a simulator has a mask that a saved spec of version 1 lacks."""
    was_missed = "image_layouts" not in saved and saved["action_mask"] is None
    return was_missed and isinstance(env, HostEnv) and env.spec.observation.action_mask is not None


def to_resume(env: Env | HostEnv, saved: Mapping[str, Any]) -> Env | HostEnv:
    """As `as_trained`, and without a mask for which a checkpoint has no place."""
    env = as_trained(env, saved)
    if not missed_mask(env, saved):
        return env
    assert isinstance(env, HostEnv)
    warnings.warn(
        "These runs began without the env's action mask, and continue so. New runs would use it.",
        stacklevel=2,
    )
    spec = env.spec._replace(observation=Observation(env.spec.observation[0]), joint_mask=False)
    return env._replace(spec=spec, open=_WithoutMasks(env))
