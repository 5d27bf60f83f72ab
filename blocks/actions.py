"""Converts an env's actions to and from two simple forms: one index, or a vector in [-1, 1].

Creating either form for an env that it does not suit raises `ActionSpaceError`.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from shoal.blocks import spaces
from shoal.blocks.errors import ActionSpaceError
from shoal.blocks.types import Array, EnvSpec, Key

__all__ = ["Choices", "UnitBox", "simplified"]

_MAX_COMBINATIONS = 10_000


class Choices:
    """Discrete actions as a single index. Each combination of multi-discrete actions has one.

    Args:
      spec: the env's spec.

    Attributes:
      size: the number of choices, A.

    Examples:
      >>> from shoal.blocks.types import Observation
      >>> choices = Choices(EnvSpec(Observation(()), spaces.multi_discrete((2, 3))))
      >>> choices.size, int(choices.encode(jnp.array([1, 2]))), choices.decode(4).tolist()
      (6, 5, [1, 1])
    """

    def __init__(self, spec: EnvSpec) -> None:
        spaces.check(spec)
        if spaces.is_continuous(spec):
            raise ActionSpaceError("discrete actions", spaces.describe_actions(spec))
        self._spec, self._shape = spec, spaces.num_values(spec)
        self.size = math.prod(self._shape)
        self._by_rows = bool(spec.action.shape) and not spec.joint_mask
        if self._by_rows and self.size > _MAX_COMBINATIONS:
            raise ActionSpaceError(
                f"discrete actions with at most {_MAX_COMBINATIONS:,} combinations",
                spaces.describe_actions(spec),
            )

    def mask(self, action_mask: Array | None) -> Array | None:
        """Converts the env's action mask. A mask, or a row of one, that allows nothing is ignored.

        Args:
          action_mask: an observation's action mask, or None.

        Returns:
          Whether each choice is legal, [A], or None if there is no mask.
        """
        if action_mask is None:
            return None
        if not self._by_rows:
            return action_mask.ravel() | ~action_mask.any()
        legal = jnp.ones(1, bool)
        for row, n in zip(action_mask, self._shape, strict=True):
            legal = (legal[:, None] & (row[:n] | ~row[:n].any())[None]).ravel()
        return legal

    def encode(self, action: Array) -> Array:
        """Converts the env's action to its index.

        Args:
          action: an action that matches the env's spec.

        Returns:
          A scalar from 0 to A - 1.
        """
        return jnp.ravel_multi_index(tuple(jnp.atleast_1d(action)), self._shape, mode="clip")

    def decode(self, choice: Array) -> Array:
        """Converts an index to the env's action.

        Args:
          choice: a scalar from 0 to A - 1.

        Returns:
          The action, with the shape and dtype of the env's spec.
        """
        action = jnp.stack(jnp.unravel_index(choice, self._shape))
        return action.reshape(self._spec.action.shape).astype(spaces.dtype(self._spec.action))


class UnitBox:
    """Bounded continuous actions as a vector in [-1, 1].

    Args:
      spec: the env's spec.

    Attributes:
      size: the length of the vector.
    """

    def __init__(self, spec: EnvSpec) -> None:
        spaces.check(spec)
        if not spaces.is_continuous(spec):
            raise ActionSpaceError("continuous actions", spaces.describe_actions(spec))
        self._action = spec.action
        self._low, self._high, bounded = (np.ravel(x) for x in spaces.bounds(spec))
        if not bounded.all():
            raise ActionSpaceError("actions with finite bounds", spaces.describe_actions(spec))
        self.size = bounded.size
        self._centre, self._half = (self._high + self._low) / 2, (self._high - self._low) / 2

    def encode(self, action: Array) -> Array:
        """Flattens the env's action, and scales its bounds to -1 and 1.

        Args:
          action: an action that matches the env's spec.

        Returns:
          The vector, [size].
        """
        return (action.ravel() - self._centre) / np.where(self._half > 0, self._half, 1)

    def decode(self, unit: Array) -> Array:
        """Converts a vector to the env's action.

        Args:
          unit: the vector, [size].

        Returns:
          The action, clipped to its bounds, with the shape and dtype of the env's spec.
        """
        action = jnp.clip(self._centre + self._half * unit, self._low, self._high)
        return action.reshape(self._action.shape).astype(spaces.dtype(self._action))

    def sample(self, key: Key) -> Array:
        """Samples an action uniformly at random.

        Args:
          key: a random key.

        Returns:
          The action, with the shape and dtype of the env's spec.
        """
        return self.decode(jax.random.uniform(key, (self.size,), minval=-1))


def simplified(spec: EnvSpec) -> Choices | UnitBox:
    """Picks the form that suits an env, for an agent that handles both.

    Args:
      spec: the env's spec.

    Returns:
      A `UnitBox` for continuous actions, and `Choices` otherwise.
    """
    return UnitBox(spec) if spaces.is_continuous(spec) else Choices(spec)
