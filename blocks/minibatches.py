"""Shuffles a rollout into minibatches, and runs epochs of updates over them."""

import math
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp

from shoal.blocks import replicas, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Key, Metrics, PyTree, RolloutShape

__all__ = ["EpochSettings", "check", "epochs", "indices", "permutation"]

_STEPS, _ENVS = "num_envs * unroll_length", "num_envs"


class EpochSettings(RolloutShape, Protocol):
    """What `check` and `epochs` read from an agent's `Config`."""

    @property
    def num_epochs(self) -> int: ...
    @property
    def num_minibatches(self) -> int: ...


def _coin(x: Array, salt: Array) -> Array:
    """Hashes each uint32 to a pseudo-random bit, with two multiply-and-shift rounds."""
    x = (x ^ salt) * jnp.uint32(0x9E3779B1)
    x = (x ^ (x >> 15)) * jnp.uint32(0x85EBCA6B)
    return x >= jnp.uint32(2**31)


def permutation(key: Key, n: int) -> Array:
    """Returns a random permutation without sorting, which is slow on a CPU.

    This is the swap-or-not shuffle of "An Enciphering Scheme Based on a Card Shuffle" (Hoang et
    al., 2012). A round pairs each x with offset - x, and swaps each pair on a coin toss. That
    halves what is left of the old order, so log2(n) + 8 rounds leave under 1 part in 256.

    Args:
      key: a random key.
      n: the number of elements.

    Returns:
      The integers from 0 to n - 1 in a random order, [n].
    """
    offsets, salts = jax.random.bits(key, (2, n.bit_length() + 8), jnp.uint32)

    def swap_or_not(x: Array, round_: tuple[Array, Array]) -> tuple[Array, None]:
        offset, salt = round_
        partner = jnp.where(x <= offset, offset - x, offset + n - x)
        return jnp.where(_coin(jnp.maximum(x, partner), salt), partner, x), None

    order, _ = jax.lax.scan(swap_or_not, jnp.arange(n, dtype=jnp.uint32), (offsets % n, salts))
    return order.astype(jnp.int32)


def size(num_samples: int, num_minibatches: int, name: str = _STEPS) -> int:
    """Returns the size of a minibatch. Raises `InputError` if samples would be left over."""
    if num_samples % num_minibatches == 0:
        return num_samples // num_minibatches
    small = [d for d in range(1, math.isqrt(num_samples) + 1) if num_samples % d == 0]
    divisors = {*small, *(num_samples // d for d in small)}
    *others, largest = sorted(sorted(divisors, key=lambda d: abs(d - num_minibatches))[:6])
    advice = f"{', '.join(map(str, others))} or {largest}" if others else largest
    raise InputError(
        f"{name} = {num_samples} does not divide into num_minibatches = {num_minibatches}. "
        f"Use {advice}."
    )


def check(config: EpochSettings, *, recurrent: bool = False) -> None:
    """Raises `InputError` unless a `Config`'s rollouts divide into equal minibatches.

    Args:
      config: the sizes of the rollout and the number of minibatches.
      recurrent: whether the network has memory, so that minibatches hold whole trajectories.
    """
    if recurrent:
        name = f"With memory, whole envs are sampled. {_ENVS}"
        size(config.num_envs, config.num_minibatches, name)
    size(config.num_envs * config.unroll_length, config.num_minibatches)


def indices(
    key: Key,
    num_samples: int,
    num_minibatches: int,
    num_epochs: int = 1,
    axis_name: str | None = None,
    name: str = _STEPS,
) -> Array:
    """Chooses the samples of each minibatch. Every epoch uses each sample once, in a new order.

    Args:
      key: a random key.
      num_samples: the number of samples on this device.
      num_minibatches: the number of minibatches in each epoch.
      num_epochs: the number of epochs.
      axis_name: the axis of the devices that the run's data is split over, or None.
        Each device then gets its share of every minibatch.
      name: what error messages call the number of samples.

    Returns:
      Indices of samples, [num_epochs * num_minibatches, minibatch size].

    Examples:
      >>> rows = indices(jax.random.key(0), num_samples=6, num_minibatches=2)
      >>> rows.shape, sorted(rows.ravel().tolist())
      ((2, 3), [0, 1, 2, 3, 4, 5])
    """
    whole = size(num_samples * replicas.count(axis_name), num_minibatches, name)
    per_device = replicas.share(f"{name} / num_minibatches", whole, axis_name)
    orders = jax.vmap(lambda k: permutation(k, num_samples))(jax.random.split(key, num_epochs))
    return orders.reshape(-1, per_device)


def epochs(
    key: Key,
    update: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, Metrics]],
    learner: PyTree,
    data: PyTree,
    memory: PyTree,
    config: EpochSettings,
    axis_name: str | None = None,
) -> tuple[PyTree, Metrics]:
    """Updates a learner on shuffled minibatches of a rollout, for several epochs.

    With memory, a minibatch is N whole trajectories, and its length L is T. Without memory, it is N
    single steps from anywhere in the rollout, and L is 1.

    Args:
      key: the random key for shuffling.
      update: (learner, data [L, N], initial memory [N]) -> (learner, metrics), for one minibatch.
      learner: the pytree that `update` changes, such as (weights, opt_state).
      data: any pytree with leading axes [T, B].
      memory: the actors' memory before step 0, [B], or () if they have none.
      config: the numbers of epochs and minibatches.
      axis_name: the axis of the devices that the run's data is split over, or None.

    Returns:
      The updated learner, and the mean of each metric over all minibatches.
    """
    recurrent = bool(jax.tree.leaves(memory))
    if recurrent:
        samples, name = jax.tree.map(lambda x: x.swapaxes(0, 1), data), _ENVS
    else:
        samples, name = trees.merge_leading(data), _STEPS
    count = len(jax.tree.leaves(samples)[0])
    order = indices(key, count, config.num_minibatches, config.num_epochs, axis_name, name)

    def minibatch_step(learner: PyTree, rows: Array) -> tuple[PyTree, Metrics]:
        batch = jax.tree.map(
            lambda x: x[rows].swapaxes(0, 1) if recurrent else x[rows][None], samples
        )
        return update(learner, batch, trees.take(memory, rows))

    learner, history = jax.lax.scan(minibatch_step, learner, order)
    return learner, jax.tree.map(jnp.mean, history)
