"""Questions about an environment's specs."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from dm_env import specs

from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, PyTree, Transition

__all__ = [
    "bounds",
    "check",
    "is_categorical",
    "is_continuous",
    "is_pixels",
    "multi_discrete",
    "num_outputs",
    "num_values",
    "transition",
    "zeros",
]


def multi_discrete(num_values: Sequence[int]) -> specs.BoundedArray:
    """The spec of a vector of choices, in which entry i lies in range(num_values[i])."""
    return specs.BoundedArray((len(num_values),), np.int32, 0, np.asarray(num_values) - 1)


def is_continuous(spec: EnvSpec) -> bool:
    """Whether the actions are floats."""
    return bool(np.issubdtype(spec.action.dtype, np.floating))


def is_categorical(leaf: specs.Array) -> bool:
    """Whether a feature is a label with no order, which a network should see one-hot."""
    return isinstance(leaf, specs.DiscreteArray)


def is_pixels(leaf: specs.Array) -> bool:
    """Whether a feature is declared as bytes that span 0 to 255."""
    return leaf.dtype == np.uint8 and bool(np.all(getattr(leaf, "maximum", 0) == 255))


def num_values(spec: EnvSpec) -> tuple[int, ...]:
    """The number of choices in each dimension of a discrete or multi-discrete action."""
    return tuple(int(n) + 1 for n in np.broadcast_to(spec.action.maximum, spec.action.shape).flat)


def logits_shape(spec: EnvSpec) -> tuple[int, ...]:
    """The shape of a discrete policy's logits, which is also that of its mask."""
    choices = num_values(spec)
    return choices if spec.joint_mask or not spec.action.shape else (len(choices), max(choices))


def num_outputs(spec: EnvSpec) -> int:
    """How many numbers a policy network gives: the logits, or the means of continuous actions."""
    return math.prod(spec.action.shape if is_continuous(spec) else logits_shape(spec))


def bounds(spec: EnvSpec) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The lowest and the highest action, and where both are finite, each in the action's shape."""
    action = spec.action
    low, high = (np.broadcast_to(x, action.shape) for x in (action.minimum, action.maximum))
    # Some suites spell "unbounded" as the largest float.
    return low, high, (np.abs(low) < 1e30) & (np.abs(high) < 1e30)


def describe_actions(spec: EnvSpec) -> str:
    """Words that can follow "it needs other actions, but the env has"."""
    if is_continuous(spec):
        return "continuous ones" + ("" if bounds(spec)[2].all() else " that are unbounded")
    return f"{' x '.join(map(str, num_values(spec)))} discrete ones"


def dtype(leaf: specs.Array) -> Any:
    """The dtype that JAX gives a spec's arrays: 32 bits at most, unless x64 is on."""
    return jax.dtypes.canonicalize_dtype(leaf.dtype)


def transition(spec: EnvSpec) -> Transition:
    """The specs of one `Transition` with no extras: an example for a replay buffer."""
    flag, number = specs.Array((), np.bool_), specs.Array((), np.float32)
    obs = spec.observation
    return Transition(obs, flag, spec.action, number, number, flag, obs, extras=())


def zeros(tree: PyTree) -> PyTree:
    """An array of zeros for each spec in a pytree."""
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, dtype(leaf)), tree)


def check(spec: EnvSpec) -> None:
    """Raises `InputError` unless the action and its mask are of a form that the blocks handle."""
    action, mask = spec.action, spec.observation.action_mask
    if not isinstance(action, specs.BoundedArray):
        raise InputError(
            f"The action spec must be a dm_env DiscreteArray or BoundedArray, not {action!r}."
        )
    if is_continuous(spec):
        if mask is not None:
            raise InputError("Continuous actions cannot have an action mask.")
    elif len(action.shape) > 1 or np.any(action.minimum != 0):
        raise InputError(
            f"Discrete actions must be a scalar or a vector that counts from 0, not {action!r}."
        )
    elif mask is not None and mask.shape != logits_shape(spec):
        raise InputError(
            f"The action mask has shape {mask.shape}, but actions with {num_values(spec)} choices "
            f"and joint_mask={spec.joint_mask} need {logits_shape(spec)}."
        )
