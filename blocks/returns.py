"""Multi-step returns and advantages that handle time limits correctly.

Each function takes one trajectory, which may span episodes. It bootstraps from the value of the
true next observation, and cuts its trace wherever an episode ended.

Rewards, values and ratios go through `gradients.constant`, so the weights' gradient does not flow
into a target. Derivatives with respect to the discount and lambda do.

Examples:
  >>> import jax.numpy as jnp
  >>> from shoal.blocks import returns
  >>> r_t, discount_t, v_t = jnp.ones(3), jnp.full(3, 0.5), jnp.array([0.0, 10.0, 4.0])
  >>> last_t = jnp.array([False, True, False])  # A time limit, so step 1 is worth 1 + 0.5 * 10.
  >>> print(returns.lambda_returns(r_t, discount_t, last_t, v_t, lambda_=1.0))
  [4. 6. 3.]
"""

import chex
import jax.numpy as jnp
import rlax

from shoal.blocks import control_flow, platforms
from shoal.blocks.gradients import constant
from shoal.blocks.types import Array, Scalar

__all__ = ["advantages", "fold", "lambda_returns", "n_step_returns", "vtrace"]


def _check_trajectory(*arrays: Array) -> None:
    chex.assert_rank(arrays, 1)
    chex.assert_equal_shape(arrays)


def lambda_returns(
    r_t: Array, discount_t: Array, last_t: Array, v_t: Array, lambda_: Scalar
) -> Array:
    """Computes TD(lambda) targets, G = r + discount * ((1 - lambda) * v + lambda * next G).

    See "Reinforcement Learning: An Introduction" (Sutton and Barto, 2018), chapter 12. With the
    best legal action value of each next observation as `v_t`, these are Peng's Q(lambda) targets.

    Args:
      r_t: rewards, [T].
      discount_t: gamma, or 0 where the episode terminated, [T].
      last_t: whether the episode ended, by termination or by a time limit, [T].
      v_t: values of the next observations, from before any reset, [T].
      lambda_: the trace decay; may be traced.

    Returns:
      The targets, [T].
    """
    _check_trajectory(r_t, discount_t, last_t, v_t)
    r_t, discount_t, v_t, trace_t = (
        jnp.asarray(x, float) for x in (r_t, discount_t, v_t, jnp.where(last_t, 0.0, lambda_))
    )
    r_t, v_t = constant((r_t, v_t))
    if platforms.is_accelerator():
        trace_t = trace_t.at[-1].set(0)
        terms = r_t + discount_t * (1 - trace_t) * v_t
        return control_flow.linear_recurrence(discount_t * trace_t, terms, reverse=True)
    return rlax.lambda_returns(r_t, discount_t, v_t, trace_t)


def advantages(
    r_t: Array, discount_t: Array, last_t: Array, v_tm1: Array, v_t: Array, lambda_: Scalar
) -> Array:
    """Computes generalised advantage estimates (GAE): the lambda return minus the value.

    See "High-Dimensional Continuous Control Using Generalized Advantage Estimation" (Schulman et
    al., 2016). rlax's version takes one array of T + 1 values, so it cannot tell a truncated
    episode's final observation from the one that starts the next episode.

    Args:
      r_t: rewards, [T].
      discount_t: gamma, or 0 where the episode terminated, [T].
      last_t: whether the episode ended, by termination or by a time limit, [T].
      v_tm1: values of the observations acted on, [T].
      v_t: values of the next observations, from before any reset, [T].
      lambda_: the trace decay; may be traced.

    Returns:
      The advantages, [T].
    """
    chex.assert_equal_shape([v_tm1, v_t])
    return lambda_returns(r_t, discount_t, last_t, v_t, lambda_) - constant(v_tm1, (r_t, v_t))


def vtrace(
    r_t: Array,
    discount_t: Array,
    last_t: Array,
    v_tm1: Array,
    v_t: Array,
    rho_tm1: Array,
    lambda_: Scalar = 1.0,
    max_rho: Scalar = 1.0,
) -> tuple[Array, Array]:
    """Computes V-trace's value targets and policy-gradient advantages, for off-policy actions.

    See "IMPALA: Scalable Distributed Deep-RL with Importance Weighted Actor-Learner Architectures"
    (Espeholt et al., 2018), equation 1 and section 4.2. rlax's advantage bootstraps from the next
    row's `v_tm1`, which after a time limit belongs to another episode.

    Args:
      r_t: rewards, [T].
      discount_t: gamma, or 0 where the episode terminated, [T].
      last_t: whether the episode ended, by termination or by a time limit, [T].
      v_tm1: values of the observations acted on, [T].
      v_t: values of the next observations, from before any reset, [T].
      rho_tm1: importance ratios, pi(a) / behaviour(a), [T].
      lambda_: the trace decay; may be traced.
      max_rho: the ratios' upper limit; may be traced. Those in the trace are clipped at 1 too.

    Returns:
      The targets and the advantages, each [T].
    """
    _check_trajectory(r_t, discount_t, last_t, v_tm1, v_t, rho_tm1)
    r_t, discount_t, v_tm1, v_t, rho_tm1, trace_t = (
        jnp.asarray(x, float)
        for x in (r_t, discount_t, v_tm1, v_t, rho_tm1, jnp.where(last_t, 0.0, lambda_))
    )
    r_t, v_tm1, v_t, rho_tm1 = constant((r_t, v_tm1, v_t, rho_tm1))
    rho_tm1 = jnp.minimum(rho_tm1, max_rho)
    if platforms.is_accelerator():
        factors = discount_t * trace_t * jnp.minimum(rho_tm1, 1)
        terms = rho_tm1 * (r_t + discount_t * v_t - v_tm1)
        errors = control_flow.linear_recurrence(factors, terms, reverse=True)
    else:
        errors = rlax.vtrace(
            v_tm1, v_t, r_t, discount_t, rho_tm1, trace_t, max_rho, stop_target_gradients=False
        )
    v_next = v_t + trace_t * jnp.append(errors[1:], 0.0)
    return v_tm1 + errors, rho_tm1 * (r_t + discount_t * v_next - v_tm1)


def fold(r_t: Array, discount_t: Array, last_t: Array) -> tuple[Array, Array, Array]:
    """Combines a window of steps into one n-step transition, up to the first episode end.

    See "Reinforcement Learning: An Introduction" (Sutton and Barto, 2018), section 7.1.

    Args:
      r_t: rewards, [n].
      discount_t: gamma, or 0 where the episode terminated, [n].
      last_t: whether the episode ended, by termination or by a time limit, [n].

    Returns:
      The scalars (reward, discount, k), where k is the number of steps that were combined. The
      target is reward + discount * V(the observation after k steps).
    """
    _check_trajectory(r_t, discount_t, last_t)
    k = 1 + jnp.argmax(jnp.asarray(last_t, bool).at[-1].set(True))
    within = jnp.arange(len(r_t)) < k
    discounts = jnp.cumprod(jnp.where(within, discount_t, 1.0))
    weights = jnp.concatenate([jnp.ones(1), discounts[:-1]])
    return jnp.where(within, weights * r_t, 0.0).sum(), discounts[-1], k


def n_step_returns(r_t: Array, discount_t: Array, last_t: Array, v_t: Array, n: int) -> Array:
    """Computes n-step returns: for each step, the next n rewards and the value after them.

    A window ends early at the end of an episode, and at the end of the trajectory. See
    "Reinforcement Learning: An Introduction" (Sutton and Barto, 2018), section 7.1.

    Args:
      r_t: rewards, [T].
      discount_t: gamma, or 0 where the episode terminated, [T].
      last_t: whether the episode ended, by termination or by a time limit, [T].
      v_t: values of the next observations, from before any reset, [T].
      n: the most steps in a window.

    Returns:
      The targets, [T].
    """
    _check_trajectory(r_t, discount_t, last_t, v_t)
    r_t, v_t = constant((r_t, v_t))
    stop_t, target = jnp.asarray(last_t, bool).at[-1].set(True), r_t + discount_t * v_t
    for _ in range(min(n, len(r_t)) - 1):
        target = r_t + discount_t * jnp.where(stop_t, v_t, jnp.roll(target, -1))
    return target
