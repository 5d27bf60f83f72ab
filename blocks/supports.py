"""A support for C51's atoms that grows to cover the returns seen so far, at any scale of reward.

For C51, see "A Distributional Perspective on Reinforcement Learning" (Bellemare et al., 2017).

Examples:
  >>> import jax.numpy as jnp
  >>> from shoal.blocks import supports
  >>> r_t, continues_t = jnp.full((2, 1), 2.0), jnp.ones((2, 1))
  >>> bounds = supports.update(supports.init(num_envs=1), r_t, continues_t, gamma=0.5)
  >>> print(bounds.online)  # 2 * (2 + 0.5 * 2)
  6.0
  >>> print(supports.atoms(low=0.0, high=jnp.inf, size=3, bound=bounds.online))
  [0. 3. 6.]
"""

import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from shoal.blocks import replicas
from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Scalar

__all__ = ["Bounds", "atoms", "check", "init", "update"]

# Keeps the atoms apart until a reward is seen.
_SMALLEST = 1e-12


class Bounds(NamedTuple):
    """Bounds on the absolute value of discounted returns.

    Attributes:
      running: each env's discounted sum of absolute rewards since it last terminated, [B].
      online: the bound so far.
      target: the bound when the target network was last copied. That network keeps the atoms that
        it was trained with, so a wider support does not inflate the targets.
    """

    running: Array
    online: Array
    target: Array


def check(low: float, high: float, size: int) -> None:
    """Raises `InputError` unless some settings describe a support.

    Args:
      low: the setting `min_value`.
      high: the setting `max_value`.
      size: the number of atoms.
    """
    if low >= high:
        raise InputError(f"min_value = {low} must be below max_value = {high}.")
    if size < 2:
        raise InputError(f"A distribution of returns needs at least 2 atoms, and not {size}.")


def init(num_envs: int, axis_name: str | None = None) -> Bounds:
    """Makes the bounds for a run that has seen no reward.

    Args:
      num_envs: the number of envs in the whole run.
      axis_name: the axis of the replicas that the envs are split over, or None.

    Returns:
      Bounds just above 0.
    """
    running = jnp.zeros(replicas.share("num_envs", num_envs, axis_name))
    return Bounds(running, jnp.float32(_SMALLEST), jnp.float32(_SMALLEST))


def update(
    bounds: Bounds,
    r_t: Array,
    continues_t: Array,
    gamma: Scalar,
    margin: Scalar = 0.0,
    axis_name: str | None = None,
) -> Bounds:
    """Raises the online bound to cover every discounted return so far.

    If the running sums R = gamma * R + |r| never exceed M, no discounted return exceeds 2 M. The
    sums continue through a time limit, as values do.

    Args:
      bounds: the bounds so far.
      r_t: rewards, [T, B].
      continues_t: 0 where the episode terminated, and otherwise 1, [T, B].
      gamma: the discount; may be traced.
      margin: added to the bound.
      axis_name: the axis of the replicas that share the bound, or None.

    Returns:
      The new bounds. `target` is unchanged.
    """
    chex.assert_shape([r_t, continues_t], (None, len(bounds.running)))

    def accumulate(running: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, continues = step
        running = gamma * running + jnp.abs(reward)
        return continues * running, running

    running, sums = jax.lax.scan(accumulate, bounds.running, (r_t, continues_t))
    largest = -replicas.minimum(-sums.max(), axis_name)
    return Bounds(running, jnp.maximum(bounds.online, 2 * largest + margin), bounds.target)


def atoms(low: float, high: float, size: int, bound: Scalar) -> Array:
    """Spaces atoms evenly between two ends, of which an infinite one follows the bound.

    Args:
      low: the lowest atom. Minus infinity stands for min(-bound, 2 * high).
      high: the highest atom. Infinity stands for max(bound, 2 * low).
      size: N, the number of atoms.
      bound: the bound on returns, from `Bounds`; may be traced.

    Returns:
      The atoms in increasing order, [N].
    """
    start = low if math.isfinite(low) else jnp.minimum(-bound, 2 * high)
    stop = high if math.isfinite(high) else jnp.maximum(bound, 2 * low)
    return jnp.linspace(start, stop, size)
