"""Shuffles a rollout into minibatches, and runs epochs of updates over them."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax

from shoal.blocks import control_flow, optimizers, platforms, replicas, trees
from shoal.blocks.errors import InputError
from shoal.blocks.networks import modes
from shoal.blocks.networks.models import no_state
from shoal.blocks.types import Array, Key, Metrics, PyTree, RolloutShape

__all__ = ["EpochSettings", "check", "epochs", "gradient_step", "indices", "permutation"]

_STEPS, _ENVS = "num_envs * unroll_length", "num_envs"
# The most numbers in the images of one slice of a minibatch: 32 of Atari's observations fit.
_SLICE_SIZE = 2**20
_FEW_WEIGHTS, _MANY_SAMPLES = 2**14, 512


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

    order, rounds = jnp.arange(n, dtype=jnp.uint32), (offsets % n, salts)
    order, _ = jax.lax.scan(swap_or_not, order, rounds, unroll=platforms.is_accelerator())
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


def _num_slices(data: PyTree) -> int:
    """Returns the fewest equal slices of data [L, N] whose images stay in a CPU's cache."""
    leaves = jax.tree.leaves(data)
    length, size = leaves[0].shape[1], sum(x.size for x in leaves if x.ndim >= 5)
    least = max(math.ceil(size / _SLICE_SIZE), 1)
    return next((n for n in range(least, min(2 * least, length + 1)) if length % n == 0), 1)


def _slices(tree: PyTree, axis: int, count: int) -> PyTree:
    """Splits an axis of each leaf into equal slices, which lie along a new first axis."""

    def split(x: Array) -> Array:
        shape = (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :])
        return jnp.moveaxis(x.reshape(shape), axis, 0)

    return jax.tree.map(split, tree)


def _on_a_cpu(gradient: Callable[..., Any], weights: PyTree, data: PyTree, memory: PyTree) -> Any:
    """Returns `gradient(weights, data, memory)`, as a mean over slices where that is faster."""
    if (count := _num_slices(data)) > 1:

        def add_slice(total: PyTree, inputs: PyTree) -> tuple[PyTree, Metrics]:
            grads, metrics = gradient(weights, *inputs)
            return optax.tree.add_scale(total, 1 / count, grads), metrics

        inputs = _slices(data, 1, count), _slices(memory, 0, count)
        grads, metrics = jax.lax.scan(add_slice, optax.tree.zeros_like(weights), inputs)
        return grads, jax.tree.map(jnp.mean, metrics)
    length, size = jax.tree.leaves(data)[0].shape[:2]
    is_small = optax.tree.size(weights) <= _FEW_WEIGHTS
    if is_small and length == 1 and size >= _MANY_SAMPLES and size % 2 == 0:
        # XLA computes the weights' gradients faster as batched products than as single ones.
        halves = jax.vmap(gradient, (None, 0, 0))(
            weights, _slices(data, 1, 2), _slices(memory, 0, 2)
        )
        return jax.tree.map(lambda x: x.mean(axis=0), halves)
    return gradient(weights, data, memory)


def gradient_step(
    optimizer: optax.GradientTransformation,
    loss: Callable[[PyTree, PyTree, PyTree], tuple[Array, Metrics]],
    update_state: Callable[[Key, PyTree, PyTree, PyTree], PyTree] = no_state,
) -> Callable[..., tuple[PyTree, Metrics]]:
    """Like `optimizers.gradient_step`, for a loss that is a mean over a minibatch.

    A CPU may take the minibatch in slices, and average their gradients. That is the same gradient,
    and it is faster: large images, for example, then stay in the cache.

    Args:
      optimizer: the optimiser.
      loss: (weights, data [L, N], initial memory [N]) -> (scalar loss, metrics). Each must be a
        mean over N, so standardise advantages, for example, beforehand.
      update_state: (key, new weights, data, initial memory) -> those weights with the network's
        running statistics updated, as by `networks.Recurrent.update_state`.

    Returns:
      An `update` for `epochs`, whose learner is (weights, opt_state). It adds `grad_norm` to the
      metrics. Given a key, it passes `loss` the weights in `networks.training` mode.
    """

    def update(
        learner: PyTree, data: PyTree, memory: PyTree, key: Key | None = None
    ) -> tuple[PyTree, Metrics]:
        def in_training(weights: PyTree, *inputs: PyTree) -> tuple[Array, Metrics]:
            return loss(weights if key is None else modes.training(weights, key), *inputs)

        (weights, opt_state), gradient = learner, jax.grad(in_training, has_aux=True)
        # Slices would each have their own batch statistics, and all the same dropout.
        if platforms.is_accelerator() or modes.has_modes(weights):
            grads, metrics = gradient(weights, data, memory)
        else:
            grads, metrics = _on_a_cpu(gradient, weights, data, memory)
        metrics = metrics | {"grad_norm": optimizers.gradient_norm(optimizer, grads)}
        weights, opt_state = optimizers.apply_gradients(optimizer, grads, weights, opt_state)
        if key is not None:
            weights = update_state(key, weights, data, memory)
        return (weights, opt_state), metrics

    return update


def epochs(
    key: Key,
    update: Callable[..., tuple[PyTree, Metrics]],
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
        If the learner holds a network with a training mode, it is also passed a key.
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

    keys = []
    if modes.has_modes(learner):  # The keys before this one have shuffled the epochs.
        keys = [jax.random.split(jax.random.fold_in(key, config.num_epochs), len(order))]

    def minibatch_step(learner: PyTree, inputs: PyTree) -> tuple[PyTree, Metrics]:
        rows, *key = inputs
        batch = jax.tree.map(
            lambda x: x[rows].swapaxes(0, 1) if recurrent else x[rows][None], samples
        )
        return update(learner, batch, trees.take(memory, rows), *key)

    learner, history = control_flow.scan(minibatch_step, learner, (order, *keys))
    return learner, jax.tree.map(jnp.mean, history)
