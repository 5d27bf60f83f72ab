"""Policy improvement within bounds on the KL divergence, as in MPO and its descendants.

The E-step weights some actions by exp(value / temperature). The M-step fits the policy to those
weights, while Lagrange multipliers keep it near the old policy. See "Relative Entropy Regularized
Policy Iteration" (Abdolmaleki et al., 2018).

Examples:
  >>> import jax.numpy as jnp
  >>> from shoal.blocks import trust_regions
  >>> values, log_prior = jnp.log(jnp.array([[1.0, 9.0]])), jnp.log(jnp.full((1, 2), 0.5))
  >>> print(trust_regions.weights(values, log_prior, temperature=2.0).round(2))
  [[0.25 0.75]]
"""

import math
from typing import Any, Protocol

import chex
import jax
import jax.numpy as jnp

from shoal.blocks import distributions, gradients, replicas
from shoal.blocks.distributions import Distribution, Gaussian, SquashedGaussian
from shoal.blocks.types import Array, Metrics, Scalar

__all__ = [
    "BoundHypers",
    "adapt",
    "fit",
    "kl",
    "multiplier_step",
    "temperature",
    "top_half",
    "weights",
]

# The temperature is sought within exp(+-_LOG_RANGE) times the values' standard deviation.
_LOG_RANGE, _BISECTIONS = 8.0, 10
# A multiplier that drifted without limit would be slow to come back.
_LOG_LIMIT = math.log(1e4)


class BoundHypers(Protocol):
    """What `adapt` reads from an agent's `Hypers`."""

    @property
    def policy_kl(self) -> Scalar: ...
    @property
    def std_kl(self) -> Scalar: ...
    @property
    def dual_rate(self) -> Scalar: ...


def kl(old: Distribution, new: Distribution) -> Array:
    """Computes KL(old || new) exactly. Neither tanh nor scaling changes it.

    Args:
      old: one of the distributions of `distributions`.
      new: another of the same kind, over the same actions.

    Returns:
      A scalar, summed over the action's dimensions.
    """
    p, q = distributions.predictions(old), distributions.predictions(new)
    if "mean" in p:
        ratio, shift = p["std"] / q["std"], (p["mean"] - q["mean"]) / q["std"]
        return jnp.sum((ratio**2 + shift**2 - 1) / 2 - jnp.log(ratio))
    log_p, log_q = (jnp.log(jnp.maximum(x["probabilities"], 1e-30)) for x in (p, q))
    return jnp.sum(p["probabilities"] * (log_p - log_q))


def weights(values: Array, log_prior: Array, temperature: Scalar) -> Array:
    """Computes the E-step's improved policy, which is proportional to prior * exp(value / eta).

    Args:
      values: the value of each of M actions in each of N states, [N, M].
      log_prior: the actions' log-probabilities, or -log(M) if they were sampled, [N, M].
      temperature: eta.

    Returns:
      The actions' weights, which sum to 1 in each state, [N, M].
    """
    chex.assert_equal_shape([values, log_prior])
    return jax.nn.softmax(log_prior + _centered(values, log_prior) / temperature)


def _centered(values: Array, log_prior: Array) -> Array:
    return values - jnp.sum(jnp.exp(log_prior) * values, axis=1, keepdims=True)


def temperature(
    values: Array, log_prior: Array, epsilon: Scalar, axis_name: str | None = None
) -> Array:
    """Finds the temperature at which `weights` have a given mean KL from the prior.

    That minimises the E-step's dual. Solving it for each batch, instead of learning it, makes the
    weights independent of the rewards' scale.

    Args:
      values: as for `weights`, [N, M].
      log_prior: as for `weights`, [N, M].
      epsilon: the KL; may be traced. If no temperature reaches it, the weights are greedy.
      axis_name: the axis of the replicas whose batches count as one, or None.

    Returns:
      The temperature, a positive scalar.
    """
    chex.assert_rank([values, log_prior], 2)
    values = _centered(values, log_prior)
    variance = replicas.mean(jnp.sum(jnp.exp(log_prior) * values**2, axis=1).mean(), axis_name)
    spread = jnp.sqrt(variance + 1e-20)

    def excess(log_beta: Array) -> Array:
        tilt = jnp.exp(log_beta) * values / spread
        log_total = jax.nn.logsumexp(log_prior + tilt, axis=1, keepdims=True)
        divergences = jnp.sum(jax.nn.softmax(log_prior + tilt) * (tilt - log_total), axis=1)
        return replicas.mean(divergences.mean(), axis_name) - epsilon

    def bisect(log_beta: Array, size: Array) -> tuple[Array, None]:
        return log_beta + jnp.where(excess(log_beta) > 0, -size, size), None

    sizes = _LOG_RANGE / 2.0 ** jnp.arange(1, _BISECTIONS + 1)
    log_beta, _ = jax.lax.scan(bisect, jnp.zeros(()), sizes)
    # A last step of Newton's method gives the root its derivatives, which bisection lacks.
    error, slope = jax.jvp(excess, (log_beta,), (jnp.ones(()),))
    log_beta -= jnp.clip(error / jnp.maximum(slope, 1e-6), -2 * sizes[-1], 2 * sizes[-1])
    return spread * jnp.exp(-log_beta)


def top_half(advantages: Array) -> Array:
    """Makes V-MPO's prior, which is uniform over the better half of a batch.

    See "V-MPO: On-Policy Maximum a Posteriori Policy Optimization for Discrete and Continuous
    Control" (Song et al., 2020).

    Args:
      advantages: the batch's advantages, [M].

    Returns:
      Log-probabilities, [M].
    """
    return distributions.Categorical(
        jnp.zeros_like(advantages), advantages >= jnp.median(advantages)
    ).log_probs()


def fit(
    policy: Distribution, old: Distribution, samples: Array, weights: Array, log_multipliers: Array
) -> Metrics:
    """Computes the M-step's loss in one state: the weighted likelihood, with penalties on the KL.

    A Gaussian's mean is fitted under the old standard deviation, and its standard deviation about
    the old mean. Fitted together, the deviation would shrink before the mean arrives.

    Args:
      policy: the policy being learned.
      old: the policy to stay near.
      samples: the actions, as the policy's raw samples, [M, ...].
      weights: their weights, [M].
      log_multipliers: the logarithms of the penalties on `kl` and on `std_kl`, [2].

    Returns:
      The scalars `policy_loss`, `kl`, which for a Gaussian is its mean's, and `std_kl`, which is
      otherwise 0. Only `policy` gets a gradient.
    """
    given: Any = gradients.constant((old, samples, weights, log_multipliers), policy)
    old, samples, weights, log_multipliers = given
    parts = [policy]
    if isinstance(policy, Gaussian | SquashedGaussian):
        parts = [policy._replace(std=given[0].std), policy._replace(mean=given[0].mean)]
    likelihood = sum(jnp.sum(weights * jax.vmap(part.log_prob)(samples)) for part in parts)
    kls = jnp.stack([*(kl(old, part) for part in parts), jnp.zeros(())][:2])
    return {
        "policy_loss": jnp.exp(log_multipliers) @ kls - likelihood,
        "kl": kls[0],
        "std_kl": kls[1],
    }


def multiplier_step(
    log_multiplier: Array, excess: Array, rate: Scalar, axis_name: str | None = None
) -> Array:
    """Raises a Lagrange multiplier while its constraint is broken, and lowers it otherwise.

    Args:
      log_multiplier: the logarithm of the multiplier, which stays between 1e-4 and 1e4.
      excess: by how much the constraint is broken, in the same shape. It is clipped to +-1.
      rate: the step size.
      axis_name: the axis of the replicas that share the multiplier, or None.

    Returns:
      The new logarithm.
    """
    step = rate * jnp.clip(replicas.mean(excess, axis_name), -1, 1)
    return jnp.clip(log_multiplier + step, -_LOG_LIMIT, _LOG_LIMIT)


def adapt(
    log_multipliers: Array, metrics: Metrics, hypers: BoundHypers, axis_name: str | None = None
) -> Array:
    """Takes a `multiplier_step` for each of the two penalties of `fit`.

    Args:
      log_multipliers: their logarithms, [2].
      metrics: a batch's mean `kl` and `std_kl`.
      hypers: the two bounds, and the step size.
      axis_name: the axis of the replicas that share the multipliers, or None.

    Returns:
      The new logarithms, [2].
    """
    ratios = jnp.stack([metrics["kl"] / hypers.policy_kl, metrics["std_kl"] / hypers.std_kl])
    return multiplier_step(log_multipliers, ratios - 1, hypers.dual_rate, axis_name)
