"""Gymnasium's spaces, which EnvPool uses too, as specs."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from dm_env import specs

from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, Observation, PyTree
from shoal.envs import wrappers


class Translation(NamedTuple):
    """A spec, and functions of batches: from raw observations to it, and from it to raw actions."""

    spec: EnvSpec
    observe: Callable[[PyTree], Observation]
    act: Callable[[np.ndarray], np.ndarray]


def _kind(space: Any) -> str:
    known = ("Box", "Dict", "Discrete", "MultiBinary", "MultiDiscrete", "Tuple")
    return next((cls.__name__ for cls in type(space).__mro__ if cls.__name__ in known), "")


def _features(space: Any) -> PyTree:
    kind = _kind(space)
    if kind == "Dict" or isinstance(space, dict):
        return {name: _features(part) for name, part in space.items()}
    if kind == "Tuple":
        return tuple(map(_features, space))
    if kind == "Discrete" and space.start == 0:
        return specs.DiscreteArray(int(space.n))
    if not kind:
        raise InputError(f"Observations must be arrays of a fixed shape, not {space}.")
    dtype = jax.dtypes.canonicalize_dtype(space.dtype)
    if kind == "Box" and dtype == np.uint8 and np.all(space.high == 255):
        return specs.BoundedArray(space.shape, dtype, 0, 255)
    return specs.Array(space.shape, dtype)


def _action(space: Any) -> specs.BoundedArray:
    kind = _kind(space)
    if kind == "Discrete":
        return specs.DiscreteArray(int(space.n))
    if kind == "MultiDiscrete":
        return spaces.multi_discrete(space.nvec.ravel())
    if kind == "MultiBinary":
        return spaces.multi_discrete([2] * math.prod(space.shape))
    if kind == "Box" and np.issubdtype(space.dtype, np.floating):
        return specs.BoundedArray(space.shape, np.float32, space.low, space.high)
    if kind == "Box" and space.is_bounded():
        return spaces.multi_discrete((space.high.astype(int) - space.low + 1).ravel())
    raise InputError(f"Actions must be Discrete, MultiDiscrete, MultiBinary or a Box, not {space}.")


def _has_channels_first(leaf: specs.Array) -> bool:
    shape = leaf.shape
    return spaces.is_pixels(leaf) and len(shape) == 3 and 2 * shape[0] < min(shape[1:])


def _channels_last(are_first: bool, batch: np.ndarray) -> np.ndarray:
    # One plane at a time is several times faster than NumPy's own transposition.
    return np.stack(list(np.moveaxis(batch, -3, 0)), -1) if are_first else batch


def translate(observation_space: Any, action_space: Any, time_limit: int | None) -> Translation:
    """From one env's spaces.

    An observation's entry `action_mask` becomes the mask, and pixels get their channels last.
    """
    declared = _features(observation_space)
    mask = declared.pop("action_mask", None) if isinstance(declared, dict) else None
    features = jax.tree.map(
        lambda x: x.replace(shape=(*x.shape[1:], x.shape[0])) if _has_channels_first(x) else x,
        declared,
    )
    observation = Observation(features, mask and specs.Array(mask.shape, bool))
    spec = EnvSpec(observation, _action(action_space), time_limit=time_limit)
    spaces.check(spec)
    are_first = jax.tree.map(_has_channels_first, declared)
    is_float, has_pictures = spaces.is_continuous(spec), any(jax.tree.leaves(are_first))
    start = getattr(action_space, "start", getattr(action_space, "low", 0))

    def observe(raw: PyTree) -> Observation:
        obs = Observation(raw) if isinstance(declared, specs.Array) else wrappers.observe(raw)
        if has_pictures:
            return obs._replace(features=jax.tree.map(_channels_last, are_first, obs.features))
        return obs

    def act(actions: np.ndarray) -> np.ndarray:
        actions = actions.reshape(-1, *action_space.shape)
        if is_float:  # A bound that was rounded to float32 may lie outside the real one.
            return actions.astype(action_space.dtype).clip(action_space.low, action_space.high)
        return (actions + start).astype(action_space.dtype)

    return Translation(spec, observe, act)
