"""Shuffling a batch into minibatches."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from shoal.blocks import replicas, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Key, Metrics, PyTree

__all__ = ["check", "epochs", "indices", "permutation"]

_STEPS, _ENVS = "num_envs * unroll_length", "num_envs"


def _coin(x: Array, salt: Array) -> Array:
    """A pseudo-random bit for each uint32, from two multiply-and-shift rounds."""
    x = (x ^ salt) * jnp.uint32(0x9E3779B1)
    x = (x ^ (x >> 15)) * jnp.uint32(0x85EBCA6B)
    return x >= jnp.uint32(2**31)


def permutation(key: Key, n: int) -> Array:
    """A random order of range(n), made without sorting, which is slow on a CPU.

    This is the swap-or-not shuffle of "An Enciphering Scheme Based on a Card Shuffle" (Hoang,
    Morris and Rogaway, 2012). A round pairs each x with offset - x, and swaps each pair on a coin
    toss. It halves what is left of the old order, so log2(n) + 8 rounds leave under 1 part in 256.
    """
    offsets, salts = jax.random.bits(key, (2, n.bit_length() + 8), jnp.uint32)

    def swap_or_not(x: Array, round_: tuple[Array, Array]) -> tuple[Array, None]:
        offset, salt = round_
        partner = jnp.where(x <= offset, offset - x, offset + n - x)
        return jnp.where(_coin(jnp.maximum(x, partner), salt), partner, x), None

    order, _ = jax.lax.scan(swap_or_not, jnp.arange(n, dtype=jnp.uint32), (offsets % n, salts))
    return order.astype(jnp.int32)


def size(num_samples: int, num_minibatches: int, name: str = _STEPS) -> int:
    """The samples in each minibatch. Raises `InputError` if some would be left over."""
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


def check(config: Any) -> None:
    """Raises `InputError` unless a `Config`'s rollouts split as `epochs` splits them."""
    if getattr(config, "memory", "none") != "none":
        size(config.num_envs, config.num_minibatches, f"With memory, whole envs are drawn. {_ENVS}")
    size(config.num_envs * config.unroll_length, config.num_minibatches)


def indices(
    key: Key,
    num_samples: int,
    num_minibatches: int,
    num_epochs: int = 1,
    axis_name: str | None = None,
    name: str = _STEPS,
) -> Array:
    """The samples of each gradient step, [num_epochs * num_minibatches, minibatch size].

    Each epoch takes every sample once, in an order of its own. With an `axis_name`, the samples
    are this replica's, and so is its share of each minibatch. Errors call their count `name`.
    """
    whole = size(num_samples * replicas.count(axis_name), num_minibatches, name)
    own = replicas.share(f"{name} / num_minibatches", whole, axis_name)
    orders = jax.vmap(lambda k: permutation(k, num_samples))(jax.random.split(key, num_epochs))
    return orders.reshape(-1, own)


def epochs(
    key: Key,
    update: Callable[[PyTree, PyTree, PyTree], tuple[PyTree, Metrics]],
    learner: PyTree,
    data: PyTree,
    memory: PyTree,
    config: Any,
    axis_name: str | None = None,
) -> tuple[PyTree, Metrics]:
    """Passes over a rollout in shuffled minibatches. Gives the learner, and the metrics' means.

    Args:
      key: draws the order.
      update: (learner, data [L, N], its memory [N]) -> (learner, metrics), for one minibatch.
      learner: whatever `update` changes.
      data: any pytree with axes [T, B].
      memory: that from before step 0, [B]. If there is any, a minibatch is N whole trajectories,
        and L is T. Otherwise it is N steps from anywhere, and L is 1.
      config: has `num_epochs` and `num_minibatches`.
      axis_name: as for `indices`.
    """
    whole = bool(jax.tree.leaves(memory))
    pieces = jax.tree.map(lambda x: x.swapaxes(0, 1), data) if whole else trees.merge_leading(data)
    count, name = len(jax.tree.leaves(pieces)[0]), _ENVS if whole else _STEPS
    order = indices(key, count, config.num_minibatches, config.num_epochs, axis_name, name)

    def visit(learner: PyTree, rows: Array) -> tuple[PyTree, Metrics]:
        batch = jax.tree.map(lambda x: x[rows].swapaxes(0, 1) if whole else x[rows][None], pieces)
        return update(learner, batch, trees.take(memory, rows))

    learner, history = jax.lax.scan(visit, learner, order)
    return learner, jax.tree.map(jnp.mean, history)
