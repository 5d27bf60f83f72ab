"""Running statistics that normalise observations and scale rewards.

Only the `update_` functions change the statistics. With an `axis_name`, they add the batches of all
the `replicas` together.

Examples:
  >>> import jax.numpy as jnp
  >>> from shoal.blocks import normalization
  >>> moments = normalization.update_moments(normalization.init_moments(), jnp.array([1.0, 5.0]))
  >>> print(moments.mean, moments.variance)
  3.0 4.0
  >>> print(f"{normalization.normalize(moments, jnp.array(7.0)):.2f}")
  2.00
"""

import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from dm_env import specs

from shoal.blocks import control_flow, platforms, replicas, spaces
from shoal.blocks.types import Array, EnvSpec, PyTree, Scalar

__all__ = [
    "Moments",
    "ReturnStats",
    "RewardStats",
    "init_moments",
    "init_observations",
    "init_returns",
    "init_rewards",
    "normalize",
    "normalize_observations",
    "return_scale",
    "reward_scale",
    "standardize",
    "update_moments",
    "update_observations",
    "update_returns",
    "update_rewards",
]

_EPSILON = 1e-8
# Too small to change a result. It keeps the derivative of a square root finite at 0.
_UNDER_THE_ROOT = 1e-36


class Moments(NamedTuple):
    """The count, mean and (population) variance of everything seen so far."""

    count: Array  # type: ignore[assignment]
    mean: Array
    variance: Array


def init_moments(shape: tuple[int, ...] = ()) -> Moments:
    """Makes the moments of no data. The first batch replaces them entirely.

    Args:
      shape: the shape of one example.

    Returns:
      Moments with a count of 0, and a mean of 0 and a variance of 1 in that shape.
    """
    return Moments(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))


def update_moments(moments: Moments, batch: Array, axis_name: str | None = None) -> Moments:
    """Adds a batch to running moments.

    See "Updating Formulae and a Pairwise Algorithm for Computing Sample Variances" (Chan et al.,
    1979).

    Args:
      moments: the moments so far.
      batch: examples, with any number of leading axes before the moments' shape.
      axis_name: the axis of the replicas that share the moments, or None.

    Returns:
      The new moments.
    """
    leading = batch.shape[: batch.ndim - moments.mean.ndim]
    chex.assert_shape(batch, leading + moments.mean.shape)
    batch = batch.reshape(-1, *moments.mean.shape).astype(jnp.float32)
    size = float(math.prod(leading) * replicas.count(axis_name))
    batch_mean, batch_variance = replicas.moments(batch, axis_name)
    count = moments.count + size
    share, shift = size / count, batch_mean - moments.mean
    variance = (1 - share) * (moments.variance + share * shift**2) + share * batch_variance
    return Moments(count, moments.mean + share * shift, variance)


def normalize(moments: Moments, x: Array, clip: Scalar = 10.0) -> Array:
    """Subtracts the running mean from one example, and divides by the standard deviation.

    Args:
      moments: the running moments.
      x: the example, in the shape of their mean.
      clip: the largest absolute value of the result.

    Returns:
      The normalised example, in the same shape.
    """
    chex.assert_equal_shape([moments.mean, x])
    return jnp.clip((x - moments.mean) * jax.lax.rsqrt(moments.variance + _EPSILON), -clip, clip)


def standardize(batch: Array, axis_name: str | None = None) -> Array:
    """Shifts and scales a batch by its own mean and standard deviation, as is usual for advantages.

    Args:
      batch: numbers in any shape, all of which share one mean and one standard deviation.
      axis_name: the axis of the replicas whose batches count as one, or None.

    Returns:
      The standardised batch, in the same shape.
    """
    mean, variance = replicas.moments(batch.ravel(), axis_name)
    return (batch - mean) / (jnp.sqrt(variance + _UNDER_THE_ROOT) + _EPSILON)


def init_observations(spec: EnvSpec, enabled: bool = True) -> PyTree:
    """Makes the statistics that normalise an env's observations.

    Flags, labels, positions, edges and pixels are not normalised. The items of a set share their
    moments, and so do the cells of a grid: those axes have a size of 1.

    Args:
      spec: the env's spec.
      enabled: whether to normalise at all.

    Returns:
      A pytree like the features, with `Moments` for each that is normalised and None for the rest.
      If not `enabled`, None, with which the other functions leave observations unchanged.
    """

    def init(leaf: specs.Array) -> Moments | None:
        axes = spaces.as_feature(leaf).axes
        exempt = leaf.dtype == np.bool_ or spaces.is_categorical(leaf) or spaces.is_pixels(leaf)
        if exempt or axes == spaces.GRAPH:
            return None
        return init_moments((1,) * len(axes) + leaf.shape[len(axes) :])

    return jax.tree.map(init, spec.observation.features) if enabled else None


def update_observations(stats: PyTree, features: PyTree, axis_name: str | None = None) -> PyTree:
    """Adds a batch of observations to their statistics.

    Args:
      stats: the statistics so far, from `init_observations`.
      features: the observations' features, with any leading axes, such as [T, B].
      axis_name: the axis of the replicas that share the statistics, or None.

    Returns:
      The new statistics, or None if `stats` is None.
    """

    def update(x: Array, moments: Moments | None) -> Moments | None:
        if moments is None:
            return None
        chex.assert_is_broadcastable(moments.mean.shape, x.shape)
        return update_moments(moments, x.reshape(-1, *moments.mean.shape), axis_name)

    return None if stats is None else jax.tree.map(update, features, stats)


def normalize_observations(stats: PyTree, features: PyTree) -> PyTree:
    """Normalises one observation.

    Args:
      stats: the statistics, from `init_observations` or `update_observations`.
      features: the observation's features, with no batch axis.

    Returns:
      The features, in the same shapes. Those that have no moments are unchanged.
    """

    def apply(x: Array, moments: Moments | None) -> Array:
        if moments is None:
            return x
        chex.assert_equal_rank([moments.mean, x])
        return normalize(moments._replace(mean=jnp.broadcast_to(moments.mean, x.shape)), x)

    return features if stats is None else jax.tree.map(apply, features, stats)


class ReturnStats(NamedTuple):
    """The statistics that scale rewards.

    Attributes:
      running: each env's discounted sum of the rewards so far in its episode, [B].
      moments: the moments of those sums, over all steps.
    """

    running: Array
    moments: Moments


def init_returns(num_envs: int) -> ReturnStats:
    """Makes the statistics that scale rewards.

    Args:
      num_envs: B, the number of envs.

    Returns:
      The statistics of no rewards.
    """
    return ReturnStats(jnp.zeros(num_envs), init_moments())


def update_returns(
    stats: ReturnStats, r_t: Array, last_t: Array, discount: Scalar, axis_name: str | None = None
) -> ReturnStats:
    """Adds a rollout's rewards to their statistics.

    Args:
      stats: the statistics so far.
      r_t: rewards, [T, B].
      last_t: whether the episode ended, by termination or by a time limit, [T, B].
      discount: gamma; may be traced.
      axis_name: the axis of the replicas that share the moments, or None.

    Returns:
      The new statistics.
    """
    chex.assert_shape([r_t, last_t], (None, len(stats.running)))

    def accumulate(running: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, last = step
        running = discount * running + reward
        return jnp.where(last, 0.0, running), running

    if platforms.is_accelerator():
        factors = jnp.where(jnp.roll(last_t, 1, axis=0), 0.0, discount)
        terms = jnp.asarray(r_t, float).at[0].add(discount * stats.running)
        sums = control_flow.linear_recurrence(factors.astype(terms.dtype), terms)
        running = jnp.where(last_t[-1], 0.0, sums[-1])
    else:
        running, sums = jax.lax.scan(accumulate, stats.running, (r_t, last_t))
    return ReturnStats(running, update_moments(stats.moments, sums, axis_name))


def return_scale(stats: ReturnStats) -> Array:
    """Computes the number to divide rewards by: the root mean square of their discounted sums.

    The usual choice, the standard deviation, is 0 when returns are constant. Rewards must then be
    clipped after scaling, which changes the task. This scale needs no clipping.

    Args:
      stats: the statistics of the rewards so far.

    Returns:
      A positive scalar.
    """
    return jnp.sqrt(stats.moments.variance + stats.moments.mean**2 + _UNDER_THE_ROOT) + _EPSILON


class RewardStats(NamedTuple):
    """The sizes of the rewards so far.

    Attributes:
      moments: the moments of the rewards.
      largest: the largest absolute reward.
    """

    moments: Moments
    largest: Array


def init_rewards() -> RewardStats:
    """Makes the statistics for `reward_scale`.

    Returns:
      The statistics of no rewards.
    """
    return RewardStats(init_moments(), jnp.float32(0))


def update_rewards(stats: RewardStats, r_t: Array, axis_name: str | None = None) -> RewardStats:
    """Adds rewards to their statistics.

    Args:
      stats: the statistics so far.
      r_t: rewards, of any shape. No gradient reaches them.
      axis_name: the axis of the replicas that share the statistics, or None.

    Returns:
      The new statistics.
    """
    r_t = jax.lax.stop_gradient(r_t).astype(jnp.float32)
    largest = jnp.maximum(stats.largest, -replicas.minimum(-jnp.abs(r_t).max(), axis_name))
    return RewardStats(update_moments(stats.moments, r_t, axis_name), largest)


def reward_scale(stats: RewardStats | None) -> Array:
    """Computes the number to divide rewards by, so that they are neither large nor all small.

    It is the number nearest to 1 between the rewards' root mean square and their largest size. So
    it is exactly 1 for rewards of -1, 0 and 1, which Q-learning's usual settings assume.

    Args:
      stats: the statistics of the rewards so far, or None to leave rewards as they are.

    Returns:
      A positive scalar, which is 1 until there has been a reward.

    Examples:
      >>> for r_t in ([0.0, 0.0, 0.0, 1.0], [0.0, 0.0, 0.0, -100.0], [0.0, 0.0, 0.0, 0.25]):
      ...     print(round(float(reward_scale(update_rewards(init_rewards(), jnp.array(r_t)))), 2))
      1.0
      50.0
      0.25
    """
    if stats is None:
        return jnp.float32(1)
    root_mean_square = jnp.sqrt(stats.moments.variance + stats.moments.mean**2)
    return jnp.where(stats.largest > 0, jnp.clip(1.0, root_mean_square, stats.largest), 1.0)
