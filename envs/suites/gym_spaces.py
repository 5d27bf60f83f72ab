"""Gymnasium's spaces, which EnvPool uses too, as specs."""

from typing import Any

import jax
import numpy as np
from dm_env import specs

from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, Observation, PyTree
from shoal.envs import native


def kind_of(space: Any) -> str:
    """Returns the name of a space's class, or "". Several suites have classes with these names."""
    known = ("Box", "Dict", "Discrete", "MultiBinary", "MultiDiscrete", "Tuple")
    return next((cls.__name__ for cls in type(space).__mro__ if cls.__name__ in known), "")


def _bounds(space: Any) -> tuple[Any, Any]:
    """The lowest and the highest value of a space of arrays."""
    kind = kind_of(space)
    if kind == "Box":
        return space.low, space.high
    if kind == "MultiBinary":
        return 0, 1
    return space.start, space.start + (space.n if kind == "Discrete" else space.nvec) - 1


def _features(space: Any) -> PyTree:
    kind = kind_of(space)
    if kind == "Dict" or isinstance(space, dict):
        return {name: _features(part) for name, part in space.items()}
    if kind == "Tuple":
        return tuple(map(_features, space))
    if kind == "Discrete" and space.start == 0:
        return specs.DiscreteArray(int(space.n))
    if not kind:
        raise InputError(f"Observations must be arrays of a fixed shape, not {space}.")
    dtype = jax.dtypes.canonicalize_dtype(space.dtype)
    if kind in ("Discrete", "MultiDiscrete"):
        return spaces.labelled(space.shape, dtype, *_bounds(space))
    if kind == "Box" and dtype == np.uint8 and np.all(space.high == 255):
        return specs.BoundedArray(space.shape, dtype, 0, 255)
    return specs.Array(space.shape, dtype)


def _action(space: Any) -> specs.BoundedArray:
    kind = kind_of(space)
    is_endless = kind == "Box" and space.dtype.kind != "f" and not space.is_bounded()
    if kind in ("", "Dict", "Tuple") or is_endless:
        raise InputError(
            f"Actions must be Discrete, MultiDiscrete, MultiBinary or a Box, not {space}."
        )
    return specs.BoundedArray(space.shape, space.dtype, *_bounds(space))


def is_discrete(action_space: Any) -> bool:
    """Whether actions are choices, which a mask can rule out."""
    return _action(action_space).dtype.kind != "f"


def first(action_space: Any) -> Any:
    """Returns the lowest action."""
    return np.full(action_space.shape, _bounds(action_space)[0], action_space.dtype)[()]


def make_spec(
    observation_space: Any, action_space: Any, time_limit: int | None, mask: Any = None
) -> EnvSpec:
    """Returns the spec for one env's spaces.

    Args:
      observation_space: its entry `action_mask`, if it has one, becomes the mask.
      action_space: the env's.
      time_limit: the most steps in an episode, or None.
      mask: an example of its mask, wherever it keeps that, or None.
    """
    features = _features(observation_space)
    declared = features.pop("action_mask", None) if isinstance(features, dict) else None
    if mask is not None:
        declared = native.mask_parts(mask)
    declared = jax.tree.map(
        lambda x: specs.Array(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)), declared
    )
    return native.make_spec(Observation(features, declared), _action(action_space), time_limit)
