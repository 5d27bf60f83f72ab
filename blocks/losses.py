"""Policy-gradient and value losses.

Each function takes one example and returns its loss. Those that take scalars also work elementwise
on arrays of one shape. None averages over a batch, and none broadcasts. `targets` and `returns`
compute the targets.

No gradient flows into targets, advantages or the behaviour policy's probabilities. Meta-gradients
do: see `gradients.constant`.

Examples:
  >>> import jax.numpy as jnp
  >>> from shoal.blocks import losses
  >>> print(losses.squared_error(value=1.0, target=4.0), losses.huber(value=1.0, target=4.0))
  4.5 2.5
  >>> new, old = jnp.log(0.8), jnp.log(0.4)  # The ratio is 2, and is clipped to 1.25.
  >>> print(losses.clipped_surrogate(new, old, advantage=4.0, epsilon=0.25))
  -5.0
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
    """Computes the REINFORCE loss, -advantage * log pi(a).

    See "Simple Statistical Gradient-Following Algorithms for Connectionist Reinforcement Learning"
    (Williams, 1992).

    Args:
      log_prob: the action's log-probability under the policy being learned.
      advantage: the action's advantage.

    Returns:
      The loss, in the arguments' shape.
    """
    _check_shapes(log_prob, advantage)
    return -log_prob * constant(advantage, log_prob)


def clipped_surrogate(
    log_prob: Array, behavior_log_prob: Array, advantage: Array, epsilon: Scalar
) -> Array:
    """Computes PPO's loss, -min(ratio * advantage, clip(ratio, 1 +- epsilon) * advantage).

    See "Proximal Policy Optimization Algorithms" (Schulman et al., 2017), equation 7. rlax's
    version takes the mean over a batch; this one leaves that to the caller.

    Args:
      log_prob: the action's log-probability under the policy being learned.
      behavior_log_prob: its log-probability under the policy that took it.
      advantage: the action's advantage.
      epsilon: how far the ratio of those probabilities may move from 1 and still lower the loss;
        may be traced.

    Returns:
      The loss, in the shape of `log_prob`.
    """
    _check_shapes(log_prob, behavior_log_prob, advantage)
    advantage = constant(advantage, log_prob)
    ratio = jnp.exp(log_prob - constant(behavior_log_prob, log_prob))
    return -jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - epsilon, 1 + epsilon) * advantage)


def penalized_surrogate(
    log_prob: Array, behavior_log_prob: Array, advantage: Array, kl_cost: Scalar
) -> Array:
    """Computes PPO's loss with a KL penalty and no clipping, -ratio * advantage + kl_cost * KL.

    See "Proximal Policy Optimization Algorithms" (Schulman et al., 2017), equation 8. The KL is
    `approximate_kl`, so this works with every kind of distribution.

    Args:
      log_prob: the action's log-probability under the policy being learned.
      behavior_log_prob: its log-probability under the policy that took it.
      advantage: the action's advantage.
      kl_cost: the penalty's weight, which is the paper's beta; may be traced.

    Returns:
      The loss, in the shape of `log_prob`.
    """
    _check_shapes(log_prob, behavior_log_prob, advantage)
    ratio = jnp.exp(log_prob - constant(behavior_log_prob, log_prob))
    penalty = kl_cost * approximate_kl(log_prob, behavior_log_prob)
    return penalty - ratio * constant(advantage, log_prob)


def discovered_surrogate(
    log_prob: Array, behavior_log_prob: Array, advantage: Array, alpha: Scalar, beta: Scalar
) -> Array:
    """Computes DPO's loss, -ratio * advantage + max(x - c * tanh(x / c), 0).

    For a positive advantage, x = (ratio - 1) * advantage and c = alpha. Otherwise x = log(ratio) *
    advantage and c = beta. See "Discovered Policy Optimisation" (Lu et al., 2022), section 7.

    Args:
      log_prob: the action's log-probability under the policy being learned.
      behavior_log_prob: its log-probability under the policy that took it.
      advantage: the action's advantage.
      alpha: c for positive advantages; may be traced.
      beta: c for negative advantages; may be traced.

    Returns:
      The loss, in the shape of `log_prob`.
    """
    _check_shapes(log_prob, behavior_log_prob, advantage)
    advantage = constant(advantage, log_prob)
    log_ratio = log_prob - constant(behavior_log_prob, log_prob)
    x = jnp.where(advantage >= 0, jnp.expm1(log_ratio), log_ratio) * advantage
    c = jnp.where(advantage >= 0, alpha, beta)
    return jax.nn.relu(x - c * jnp.tanh(x / c)) - jnp.exp(log_ratio) * advantage


def approximate_kl(log_prob: Array, behavior_log_prob: Array) -> Array:
    """Estimates KL(behaviour || policy) from one action, as ratio - 1 - log(ratio).

    The estimate is unbiased and never negative. It is k3 in "Approximating KL Divergence"
    (Schulman, 2020).

    Args:
      log_prob: the action's log-probability under the policy being learned.
      behavior_log_prob: its log-probability under the policy that took it.

    Returns:
      The estimate, in the arguments' shape.
    """
    _check_shapes(log_prob, behavior_log_prob)
    log_ratio = log_prob - constant(behavior_log_prob, log_prob)
    return jnp.expm1(log_ratio) - log_ratio


def squared_error(value: Array, target: Array) -> Array:
    """Computes the value loss, (target - value)^2 / 2.

    Its gradient is the semi-gradient TD update of "Reinforcement Learning: An Introduction" (Sutton
    and Barto, 2018), section 9.3.

    Args:
      value: the prediction.
      target: its target.

    Returns:
      The loss, in the arguments' shape.
    """
    _check_shapes(value, target)
    return rlax.l2_loss(jnp.asarray(constant(target, value) - value, float))


def huber(value: Array, target: Array, delta: Scalar = 1.0) -> Array:
    """Computes the Huber loss: `squared_error` for small errors, and linear for large ones.

    See "Robust Estimation of a Location Parameter" (Huber, 1964).

    Args:
      value: the prediction.
      target: its target.
      delta: the error at which the loss turns from quadratic to linear; may be traced.

    Returns:
      The loss, in the shape of `value`.
    """
    _check_shapes(value, target)
    return rlax.huber_loss(jnp.asarray(constant(target, value) - value, float), delta)


def categorical_kl(logits: Array, target_probs: Array) -> Array:
    """Computes C51's loss, KL(target || softmax(logits)).

    It has the same gradient as the cross-entropy, and is 0 where the two distributions agree. See
    "A Distributional Perspective on Reinforcement Learning" (Bellemare et al., 2017), section 4.2.

    Args:
      logits: the predicted distribution over N atoms, [N].
      target_probs: the target's probabilities, such as those from `targets.categorical`, [N].

    Returns:
      The loss, a scalar.
    """
    chex.assert_rank([logits, target_probs], 1)
    _check_shapes(logits, target_probs)
    target_probs = constant(target_probs, logits)
    log_target = jnp.log(jnp.where(target_probs > 0, target_probs, 1.0))
    return jnp.sum(target_probs * (log_target - jax.nn.log_softmax(logits)))


def quantile_regression(quantiles: Array, levels: Array, targets: Array, delta: Scalar) -> Array:
    """Computes the quantile Huber loss, summed over the quantiles and averaged over the targets.

    See "Distributional Reinforcement Learning with Quantile Regression" (Dabney et al., 2018),
    equation 10. The loss is divided by `delta`, as in IQN, so that it approaches the plain quantile
    loss as `delta` approaches 0. rlax's version cannot take a traced `delta`.

    Args:
      quantiles: the predictions, [N].
      levels: each quantile's level, between 0 and 1, [N].
      targets: equally likely samples of the target, [M].
      delta: the error at which the loss turns from quadratic to linear, above 0; may be traced.

    Returns:
      The loss, a scalar.
    """
    chex.assert_rank([quantiles, levels, targets], 1)
    _check_shapes(quantiles, levels)
    errors = constant(targets, quantiles)[None, :] - quantiles[:, None]
    weights = jnp.abs(levels[:, None] - (errors < 0))
    return jnp.sum(weights * rlax.huber_loss(errors, delta)) / (delta * len(targets))


def temperature_tuning(log_temperature: Array, entropy: Array, target_entropy: Array) -> Array:
    """Computes SAC's temperature loss, log(temperature) * (entropy - target entropy).

    It lowers the temperature while the entropy is above its target. See "Soft Actor-Critic
    Algorithms and Applications" (Haarnoja et al., 2018), equation 18. This has the logarithm in
    place of the temperature, so that its gradient does not vanish as the temperature falls.

    Args:
      log_temperature: the logarithm of the temperature, which is the paper's alpha.
      entropy: the policy's entropy, or an estimate of it.
      target_entropy: the entropy to aim for.

    Returns:
      The loss, in the arguments' shape.
    """
    _check_shapes(log_temperature, entropy, target_entropy)
    return log_temperature * constant(entropy - target_entropy, log_temperature)
