"""Converts Gymnasium's spaces, which EnvPool also uses and gymnax imitates, to specs."""

from typing import Any

import jax
import numpy as np
from dm_env import specs

from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, Observation, PyTree
from shoal.envs import native

_KINDS = ("Box", "Dict", "Discrete", "MultiBinary", "MultiDiscrete", "Tuple")


def space_kind(space: Any) -> str:
    """Returns "Box", "Discrete" and so on, or "" if unknown. Several suites use these names."""
    return next((cls.__name__ for cls in type(space).__mro__ if cls.__name__ in _KINDS), "")


def _bounds(space: Any) -> tuple[Any, Any]:
    """Returns the lowest and the highest value of a space of arrays."""
    kind = space_kind(space)
    if kind == "Box":
        return space.low, space.high
    if kind == "MultiBinary":
        return 0, 1
    return space.start, space.start + (space.n if kind == "Discrete" else space.nvec) - 1


def _feature_specs(space: Any) -> PyTree:
    kind = space_kind(space)
    if kind == "Dict" or isinstance(space, dict):
        return {name: _feature_specs(part) for name, part in space.items()}
    if kind == "Tuple":
        return tuple(map(_feature_specs, space))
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


def _action_spec(space: Any) -> specs.BoundedArray:
    kind = space_kind(space)
    is_unbounded_integer = kind == "Box" and space.dtype.kind != "f" and not space.is_bounded()
    if kind in ("", "Dict", "Tuple") or is_unbounded_integer:
        raise InputError(
            f"Actions must be Discrete, MultiDiscrete, MultiBinary or a Box, not {space}."
        )
    return specs.BoundedArray(space.shape, space.dtype, *_bounds(space))


def is_discrete(action_space: Any) -> bool:
    """Returns whether the actions are integers, which a mask can rule out."""
    return _action_spec(action_space).dtype.kind != "f"


def lowest_action(action_space: Any) -> Any:
    """Returns the action at the space's lower bound."""
    return np.full(action_space.shape, _bounds(action_space)[0], action_space.dtype)[()]


def make_spec(
    observation_space: Any, action_space: Any, time_limit: int | None, mask: Any = None
) -> EnvSpec:
    """Builds the `EnvSpec` of a single env from its spaces.

    Args:
      observation_space: its observation space. An entry `action_mask` becomes the mask.
      action_space: its action space.
      time_limit: the most steps in an episode, or None if that is unknown.
      mask: an example of its mask, wherever it keeps that, or None.

    Returns:
      The spec, as from `native.make_spec`.
    """
    features = _feature_specs(observation_space)
    declared_mask = features.pop("action_mask", None) if isinstance(features, dict) else None
    mask_spec = jax.tree.map(
        lambda x: specs.Array(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)),
        declared_mask if mask is None else native.mask_to_arrays(mask),
    )
    return native.make_spec(
        Observation(features, mask_spec), _action_spec(action_space), time_limit
    )
