"""An env's actions in the two plain forms that value-based agents work with.

`encode` turns the env's action into that form, and `decode` turns it back. Making either for an env
that it does not suit raises `ActionSpaceError`.
"""

import math

import jax.numpy as jnp
import numpy as np

from shoal.blocks import spaces
from shoal.blocks.errors import ActionSpaceError
from shoal.blocks.types import Array, EnvSpec

__all__ = ["Choices", "UnitBox"]

_MAX_COMBINATIONS = 10_000


class Choices:
    """Discrete actions as one of `size` choices. Each combination of multi-discrete ones is one."""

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
        """Which choices are legal, [size]. An empty mask, or row of one, rules nothing out."""
        if action_mask is None:
            return None
        if not self._by_rows:
            return action_mask.ravel() | ~action_mask.any()
        legal = jnp.ones(1, bool)
        for row, n in zip(action_mask, self._shape, strict=True):
            legal = (legal[:, None] & (row[:n] | ~row[:n].any())[None]).ravel()
        return legal

    def encode(self, action: Array) -> Array:
        return jnp.ravel_multi_index(tuple(jnp.atleast_1d(action)), self._shape, mode="clip")

    def decode(self, choice: Array) -> Array:
        action = jnp.stack(jnp.unravel_index(choice, self._shape))
        return action.reshape(self._spec.action.shape).astype(spaces.dtype(self._spec.action))


class UnitBox:
    """Bounded continuous actions as a vector of `size` numbers between -1 and 1."""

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
        return (action.ravel() - self._centre) / np.where(self._half > 0, self._half, 1)

    def decode(self, unit: Array) -> Array:
        """The env's action, clipped to its bounds."""
        action = jnp.clip(self._centre + self._half * unit, self._low, self._high)
        return action.reshape(self._action.shape).astype(spaces.dtype(self._action))
