"""Long running sums that stay exact to float32's precision."""

import jax.numpy as jnp

from shoal.blocks.types import Array

__all__ = ["add"]


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what rounding took from it (Knuth's TwoSum)."""
    total = a + b
    from_b = total - a
    lost = (a - (total - from_b)) + (b - from_b)
    return total, jnp.where(jnp.isfinite(total), lost, 0.0)


def add(total: Array, remainder: Array, x: Array) -> tuple[Array, Array]:
    """One step of compensated summation.

    Plain float32 addition makes 9998.56 of 100,000 times 0.1, and stops counting ones at 2^24.

    Args:
      total: the sum so far, rounded; 0 at first.
      remainder: what that rounding left out; 0 at first.
      x: what to add.

    Returns:
      The new total and remainder.
    """
    total, lost = _two_sum(total, x)
    return _two_sum(total, remainder + lost)
