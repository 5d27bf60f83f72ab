"""Policy-gradient and value losses.

Each takes one example, as scalars, and gives one loss. Being elementwise, each also takes arrays of
one shape and gives that shape: none reduces, and none broadcasts. Gradients never flow into
targets, advantages or behaviour probabilities.
"""

import chex
import jax
import jax.numpy as jnp
import rlax

from shoal.blocks.types import Array, Scalar

__all__ = ["approximate_kl", "clipped_surrogate", "policy_gradient", "squared_error"]


def _check_shapes(*arrays: Array) -> None:
    chex.assert_equal_shape([jnp.asarray(array) for array in arrays])


def policy_gradient(log_prob: Array, advantage: Array) -> Array:
    """The score-function loss, -advantage * log pi(a).

    See "Simple Statistical Gradient-Following Algorithms for Connectionist Reinforcement Learning"
    (Williams, 1992).
    """
    _check_shapes(log_prob, advantage)
    return -log_prob * jax.lax.stop_gradient(advantage)


def clipped_surrogate(
    log_prob: Array, behavior_log_prob: Array, advantage: Array, epsilon: Scalar
) -> Array:
    """PPO's loss, -min(ratio * advantage, clip(ratio, 1 - epsilon, 1 + epsilon) * advantage).

    See "Proximal Policy Optimization Algorithms" (Schulman et al., 2017), equation 7. rlax's
    version takes the mean over a batch; this one leaves that to the caller.

    Args:
      log_prob: of the action, under the policy being learned.
      behavior_log_prob: of the action, under the policy that took it.
      advantage: of the action.
      epsilon: how far the ratio may move from 1 and still be rewarded; may be traced.
    """
    _check_shapes(log_prob, behavior_log_prob, advantage)
    advantage = jax.lax.stop_gradient(advantage)
    ratio = jnp.exp(log_prob - jax.lax.stop_gradient(behavior_log_prob))
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - epsilon, 1 + epsilon) * advantage)


def approximate_kl(log_prob: Array, behavior_log_prob: Array) -> Array:
    """ratio - 1 - log ratio: an unbiased, non-negative estimate of KL(behaviour || policy)."""
    _check_shapes(log_prob, behavior_log_prob)
    log_ratio = log_prob - jax.lax.stop_gradient(behavior_log_prob)
    return jnp.expm1(log_ratio) - log_ratio


def squared_error(value: Array, target: Array) -> Array:
    """The value loss, (target - value)^2 / 2."""
    _check_shapes(value, target)
    return rlax.l2_loss(jnp.asarray(jax.lax.stop_gradient(target) - value, float))
