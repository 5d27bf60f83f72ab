"""Policy-gradient and value losses.

Each takes one example and gives one loss. Those of scalars also take arrays of one shape and give
that shape: none averages over a batch, and none broadcasts. Targets, advantages and behaviour
probabilities are constants in a loss's gradient, but not in a derivative of that gradient: see
`gradients.constant`. `targets` and `returns` make the targets.
"""

import chex
import jax
import jax.numpy as jnp
import rlax

from shoal.blocks.gradients import constant
from shoal.blocks.types import Array, Scalar

__all__ = [
    "approximate_kl",
    "categorical_kl",
    "clipped_surrogate",
    "discovered_surrogate",
    "huber",
    "penalized_surrogate",
    "policy_gradient",
    "quantile_regression",
    "squared_error",
    "temperature_tuning",
]


def _check_shapes(*arrays: Array) -> None:
    chex.assert_equal_shape([jnp.asarray(array) for array in arrays])


def policy_gradient(log_prob: Array, advantage: Array) -> Array:
    """The score-function loss, -advantage * log pi(a).

    See "Simple Statistical Gradient-Following Algorithms for Connectionist Reinforcement Learning"
    (Williams, 1992).
    """
    _check_shapes(log_prob, advantage)
    return -log_prob * constant(advantage, log_prob)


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
    advantage = constant(advantage, log_prob)
    ratio = jnp.exp(log_prob - constant(behavior_log_prob, log_prob))
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - epsilon, 1 + epsilon) * advantage)


def penalized_surrogate(
    log_prob: Array, behavior_log_prob: Array, advantage: Array, kl_cost: Scalar
) -> Array:
    """PPO's loss with a penalty in place of clipping, -ratio * advantage + kl_cost * KL.

    See "Proximal Policy Optimization Algorithms" (Schulman et al., 2017), equation 8. The KL is
    `approximate_kl`, so this serves every kind of distribution.
    """
    _check_shapes(log_prob, behavior_log_prob, advantage)
    ratio = jnp.exp(log_prob - constant(behavior_log_prob, log_prob))
    penalty = kl_cost * approximate_kl(log_prob, behavior_log_prob)
    return penalty - ratio * constant(advantage, log_prob)


def discovered_surrogate(
    log_prob: Array, behavior_log_prob: Array, advantage: Array, alpha: Scalar, beta: Scalar
) -> Array:
    """DPO's loss, -ratio * advantage + max(x - c * tanh(x / c), 0).

    For a positive advantage x = (ratio - 1) * advantage and c = alpha. Otherwise x = log(ratio) *
    advantage and c = beta. See "Discovered Policy Optimisation" (Lu et al., 2022), section 7.
    """
    _check_shapes(log_prob, behavior_log_prob, advantage)
    advantage = constant(advantage, log_prob)
    log_ratio = log_prob - constant(behavior_log_prob, log_prob)
    x = jnp.where(advantage >= 0, jnp.expm1(log_ratio), log_ratio) * advantage
    c = jnp.where(advantage >= 0, alpha, beta)
    return jax.nn.relu(x - c * jnp.tanh(x / c)) - jnp.exp(log_ratio) * advantage


def approximate_kl(log_prob: Array, behavior_log_prob: Array) -> Array:
    """ratio - 1 - log ratio: an unbiased, non-negative estimate of KL(behaviour || policy)."""
    _check_shapes(log_prob, behavior_log_prob)
    log_ratio = log_prob - constant(behavior_log_prob, log_prob)
    return jnp.expm1(log_ratio) - log_ratio


def squared_error(value: Array, target: Array) -> Array:
    """The value loss, (target - value)^2 / 2."""
    _check_shapes(value, target)
    return rlax.l2_loss(jnp.asarray(constant(target, value) - value, float))


def huber(value: Array, target: Array, delta: Scalar = 1.0) -> Array:
    """`squared_error` for errors up to `delta`, which may be traced, and linear beyond."""
    _check_shapes(value, target)
    return rlax.huber_loss(jnp.asarray(constant(target, value) - value, float), delta)


def categorical_kl(logits: Array, target_probs: Array) -> Array:
    """C51's loss, KL(target || softmax(logits)), both [N].

    It has the cross-entropy's gradient, and is 0 where the two agree.
    """
    chex.assert_rank([logits, target_probs], 1)
    _check_shapes(logits, target_probs)
    target_probs = constant(target_probs, logits)
    log_target = jnp.log(jnp.where(target_probs > 0, target_probs, 1.0))
    return jnp.sum(target_probs * (log_target - jax.nn.log_softmax(logits)))


def quantile_regression(quantiles: Array, levels: Array, targets: Array, delta: Scalar) -> Array:
    """The quantile Huber loss: summed over the quantiles, and averaged over the targets.

    See "Distributional Reinforcement Learning with Quantile Regression" (Dabney et al., 2018),
    equation 10. It is divided by `delta`, as in IQN, so that it nears the plain quantile loss as
    `delta` nears 0. rlax's version cannot take a traced `delta`.

    Args:
      quantiles: the predictions, [N].
      levels: the level of each, between 0 and 1, [N].
      targets: equally likely samples of the target, [M].
      delta: the error at which the loss turns from quadratic to linear; above 0.
    """
    chex.assert_rank([quantiles, levels, targets], 1)
    _check_shapes(quantiles, levels)
    errors = constant(targets, quantiles)[None, :] - quantiles[:, None]
    weights = jnp.abs(levels[:, None] - (errors < 0))
    return jnp.sum(weights * rlax.huber_loss(errors, delta)) / (delta * len(targets))


def temperature_tuning(log_temperature: Array, entropy: Array, target_entropy: Array) -> Array:
    """SAC's loss for its temperature, which falls while the entropy is above its target.

    See "Soft Actor-Critic Algorithms and Applications" (Haarnoja et al., 2018), equation 18. This
    has the logarithm in the temperature's place, so its gradient does not vanish as that falls.
    """
    _check_shapes(log_temperature, entropy, target_entropy)
    return log_temperature * constant(entropy - target_entropy, log_temperature)
