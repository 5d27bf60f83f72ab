"""A support for C51's atoms that grows to hold the returns that were seen, at any scale."""

import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from shoal.blocks import replicas
from shoal.blocks.types import Array, Scalar

__all__ = ["Bounds", "atoms", "init", "update"]

# Keeps the atoms apart until a reward is seen.
_SMALLEST = 1e-12


class Bounds(NamedTuple):
    """Bounds on the size of discounted returns.

    Attributes:
      running: each env's discounted sum of its rewards' sizes since it last terminated, [B].
      online: the bound so far.
      target: what it was when the target network was copied. That network keeps the atoms that it
        was trained with, so a wider support does not inflate the targets.
    """

    running: Array
    online: Array
    target: Array


def init(num_envs: int, axis_name: str | None = None) -> Bounds:
    """Bounds that have seen no reward."""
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
    """Raises `online` to hold every discounted return so far.

    If the running sums R = gamma * R + |r| never pass M, no discounted return passes 2 M. The sums
    run on through a time limit, as values do.

    Args:
      bounds: those so far.
      r_t: rewards, [T, B].
      continues_t: 0 where the episode terminated, and otherwise 1, [T, B].
      gamma: the discount.
      margin: added to the bound.
      axis_name: of the replicas that share the bound, if there are any.
    """
    chex.assert_shape([r_t, continues_t], (None, len(bounds.running)))

    def accumulate(running: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, continues = step
        running = gamma * running + jnp.abs(reward)
        return continues * running, running

    running, sums = jax.lax.scan(accumulate, bounds.running, (r_t, continues_t))
    largest = -replicas.least(-sums.max(), axis_name)
    return Bounds(running, jnp.maximum(bounds.online, 2 * largest + margin), bounds.target)


def atoms(low: float, high: float, size: int, bound: Scalar) -> Array:
    """Evenly spaced atoms [size]. An infinite end is at `bound` from 0, or beyond the other end."""
    start = low if math.isfinite(low) else jnp.minimum(-bound, 2 * high)
    stop = high if math.isfinite(high) else jnp.maximum(bound, 2 * low)
    return jnp.linspace(start, stop, size)
