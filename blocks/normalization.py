"""Running statistics for observations and returns. Only the `update_` functions change them.

With an `axis_name`, a batch is those of all the `replicas` together.
"""

import math
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from dm_env import specs

from shoal.blocks import replicas, spaces
from shoal.blocks.types import Array, EnvSpec, PyTree, Scalar

__all__ = [
    "Moments",
    "ReturnStats",
    "init_moments",
    "init_observations",
    "init_returns",
    "normalize",
    "normalize_observations",
    "return_scale",
    "standardize",
    "update_moments",
    "update_observations",
    "update_returns",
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
    """Moments that have seen nothing. They have no weight against the first batch."""
    return Moments(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))


def update_moments(moments: Moments, batch: Array, axis_name: str | None = None) -> Moments:
    """Adds a batch with any number of leading axes, by Chan et al.'s pairwise formula."""
    leading = batch.shape[: batch.ndim - moments.mean.ndim]
    chex.assert_shape(batch, leading + moments.mean.shape)
    batch = batch.reshape(-1, *moments.mean.shape).astype(jnp.float32)
    size = float(math.prod(leading) * replicas.count(axis_name))
    mean, spread = replicas.moments(batch, axis_name)
    count = moments.count + size
    share, shift = size / count, mean - moments.mean
    variance = (1 - share) * (moments.variance + share * shift**2) + share * spread
    return Moments(count, moments.mean + share * shift, variance)


def normalize(moments: Moments, x: Array, clip: Scalar = 10.0) -> Array:
    """One example in standard deviations from the mean, at most `clip` of them."""
    chex.assert_equal_shape([moments.mean, x])
    return jnp.clip((x - moments.mean) * jax.lax.rsqrt(moments.variance + _EPSILON), -clip, clip)


def standardize(batch: Array, axis_name: str | None = None) -> Array:
    """A batch shifted and scaled by its own mean and standard deviation."""
    mean, variance = replicas.moments(batch.ravel(), axis_name)
    return (batch - mean) / (jnp.sqrt(variance + _UNDER_THE_ROOT) + _EPSILON)


def init_observations(spec: EnvSpec, enabled: bool = True) -> PyTree:
    """`Moments` for each feature's spec; None for flags, labels, positions, edges and pixels.

    The items of a set share theirs, and so do the cells of a grid: those axes have a size of 1.
    Unless `enabled`, the whole is None, and the other functions then leave observations alone.
    """

    def init(leaf: specs.Array) -> Moments | None:
        axes = spaces.as_feature(leaf).axes
        exempt = leaf.dtype == np.bool_ or spaces.is_categorical(leaf) or spaces.is_pixels(leaf)
        if exempt or axes == spaces.GRAPH:
            return None
        return init_moments((1,) * len(axes) + leaf.shape[len(axes) :])

    return jax.tree.map(init, spec.observation.features) if enabled else None


def update_observations(stats: PyTree, features: PyTree, axis_name: str | None = None) -> PyTree:
    """Adds a batch of features. `stats` may be None, for normalisation that is off."""

    def update(x: Array, moments: Moments | None) -> Moments | None:
        if moments is None:
            return None
        chex.assert_is_broadcastable(moments.mean.shape, x.shape)
        return update_moments(moments, x.reshape(-1, *moments.mean.shape), axis_name)

    return None if stats is None else jax.tree.map(update, features, stats)


def normalize_observations(stats: PyTree, features: PyTree) -> PyTree:
    """Normalises one example's features. With `stats` None they are returned as they are."""

    def apply(x: Array, moments: Moments | None) -> Array:
        if moments is None:
            return x
        chex.assert_equal_rank([moments.mean, x])
        return normalize(moments._replace(mean=jnp.broadcast_to(moments.mean, x.shape)), x)

    return features if stats is None else jax.tree.map(apply, features, stats)


class ReturnStats(NamedTuple):
    """Each env's discounted sum of rewards so far in its episode, [B], and those sums' moments."""

    running: Array
    moments: Moments


def init_returns(num_envs: int) -> ReturnStats:
    """Statistics that have seen no reward."""
    return ReturnStats(jnp.zeros(num_envs), init_moments())


def update_returns(
    stats: ReturnStats, r_t: Array, last_t: Array, discount: Scalar, axis_name: str | None = None
) -> ReturnStats:
    """Adds rewards and episode ends, both [T, B]."""
    chex.assert_shape([r_t, last_t], (None, len(stats.running)))

    def accumulate(running: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, last = step
        running = discount * running + reward
        return jnp.where(last, 0.0, running), running

    running, sums = jax.lax.scan(accumulate, stats.running, (r_t, last_t))
    return ReturnStats(running, update_moments(stats.moments, sums, axis_name))


def return_scale(stats: ReturnStats) -> Array:
    """What to divide rewards by: the root mean square of the discounted sums.

    The usual standard deviation is 0 when returns are constant, and so needs rewards to be clipped
    afterwards, which changes the task. This needs no clipping.
    """
    return jnp.sqrt(stats.moments.variance + stats.moments.mean**2 + _UNDER_THE_ROOT) + _EPSILON
