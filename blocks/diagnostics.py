"""Numbers that show how learning is going. Nothing is learned from them.

Examples:
  >>> import jax.numpy as jnp
  >>> from shoal.blocks import diagnostics
  >>> print(diagnostics.explained_variance(jnp.array([1.0, 3.0]), jnp.array([0.0, 4.0])))
  0.75
"""

import chex
import jax
import jax.numpy as jnp

from shoal.blocks import replicas
from shoal.blocks.types import Array, Scalar

__all__ = ["explained_variance", "is_clipped"]


def is_clipped(log_prob: Array, old_log_prob: Array, epsilon: Scalar) -> Array:
    """Tells whether a probability ratio is outside PPO's range. Its mean is the clip fraction.

    Args:
      log_prob: the action's log-probability under the current policy.
      old_log_prob: the same under the policy that took it.
      epsilon: the clipping range.

    Returns:
      1.0 where the ratio is further than `epsilon` from 1, and otherwise 0.0.
    """
    return (jnp.abs(jnp.exp(log_prob - old_log_prob) - 1) > epsilon).astype(float)


def explained_variance(values: Array, targets: Array, axis_name: str | None = None) -> Array:
    """Computes 1 - Var(targets - values) / Var(targets), which is 1 for a perfect critic.

    Args:
      values: the predictions, in any shape.
      targets: their targets, in the same shape.
      axis_name: the axis of the replicas whose batches count as one, or None.

    Returns:
      A scalar with no gradient, which is NaN if the targets are all equal.
    """
    chex.assert_equal_shape([values, targets])
    both = jax.lax.stop_gradient(jnp.stack([(targets - values).ravel(), targets.ravel()], axis=1))
    _, (errors, total) = replicas.moments(both, axis_name)
    return jnp.where(total > 0, 1 - errors / jnp.where(total > 0, total, 1), jnp.nan)
