"""Compensated summation, which keeps long running sums accurate to float32's precision."""

import jax.numpy as jnp

from shoal.blocks.types import Array

__all__ = ["add"]


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Returns the rounded sum and its exact rounding error (Knuth's TwoSum)."""
    total = a + b
    from_b = total - a
    lost = (a - (total - from_b)) + (b - from_b)
    return total, jnp.where(jnp.isfinite(total), lost, 0.0)


def add(total: Array, remainder: Array, x: Array) -> tuple[Array, Array]:
    """Adds a number to a running sum, and keeps track of the rounding error.

    Plain float32 addition sums 100,000 times 0.1 to 9998.56, and stops counting ones at 2^24.

    Args:
      total: the sum so far, rounded; 0 at first.
      remainder: its rounding error; 0 at first.
      x: the number to add. Arrays of one shape are summed elementwise.

    Returns:
      The new total and remainder.

    Examples:
      >>> import numpy as np
      >>> from shoal.blocks import sums
      >>> total = remainder = np.float32(0)
      >>> for x in np.float32([1e8, 1, -1e8]):  # Plain addition would lose the 1.
      ...     total, remainder = sums.add(total, remainder, x)
      >>> print(total)
      1.0
    """
    total, lost = _two_sum(total, x)
    return _two_sum(total, remainder + lost)
