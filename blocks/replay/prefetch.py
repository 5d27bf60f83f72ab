"""Replay in the host's memory, whose batches are sampled while the device learns.

The learner holds a `Mailbox` in place of its buffer. While it learns from the batches there, the
host stores the same rollout, applies the priorities from the iteration before, and samples the
next iteration's batches. So batches lack the newest rollout, and their priorities are up to two
iterations old, however fast either side is.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from shoal.blocks.replay.buffers import Replay, Sample, State
from shoal.blocks.types import Array, Key, Transition

# The first batches that are sampled with the run's own key are those of this iteration.
FIRST_ITERATION = 2


class Request(NamedTuple):
    """What the learner leaves for the host. Slots and priorities are [updates, batch size]."""

    key: Key
    gamma: Array
    slots: Array
    priorities: Array


class Mailbox(NamedTuple):
    """An iteration's batches, [updates, batch size, ...], and the request from the one before."""

    batches: Sample
    request: Request


class Prefetcher(NamedTuple):
    """The pure functions that keep an agent's replay on the host.

    Attributes:
      init: () -> an empty buffer.
      mailbox: () -> what stands for the buffer in the agent's first state.
      step: (buffer, request, a rollout's transitions) -> (buffer, the next batches).
      fill: (buffer, a dataset) -> (buffer, the steps added, [T, B]), for `offline.fill_replay`.
    """

    init: Callable[[], State]
    mailbox: Callable[[], Mailbox]
    step: Callable[[State, Request, Transition], tuple[State, Sample]]
    fill: Callable[[State, Transition], tuple[State, Transition]]


def prefetcher(
    make_buffer: Callable[[], Replay],
    sample: Callable[[Key, State, Array], Sample],
    num_updates: int,
    fill: Callable[[State, Transition], tuple[State, Transition]],
) -> Prefetcher:
    """Builds a `Prefetcher`. `sample` maps (key, buffer, gamma) to one batch."""

    def batches(key: Key, stored: State, gamma: Array) -> Sample:
        keys = jax.random.split(key, num_updates)
        return jax.vmap(sample, (0, None, None))(keys, stored, gamma)

    def init() -> State:
        return make_buffer().init()

    def mailbox() -> Mailbox:
        key, gamma = jax.random.key(0), jnp.float32(1)
        shapes = jax.eval_shape(lambda: batches(key, init(), gamma))
        empty = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        priorities = jnp.full(empty.slots.shape, jnp.nan, jnp.float32)
        return Mailbox(empty, Request(key, gamma, jnp.zeros_like(empty.slots), priorities))

    def step(stored: State, request: Request, steps: Transition) -> tuple[State, Sample]:
        buffer, (length, num_envs) = make_buffer(), steps.reward.shape
        slots, rows = request.slots.ravel(), len(stored.contents.arrays.reward)
        # The last rollout came after these samples. Where it replaced one, the priority stays high.
        is_replaced = (stored.contents.head - 1 - slots // num_envs) % rows < length
        priorities = jnp.where(is_replaced, jnp.nan, request.priorities.ravel())
        stored = buffer.add(buffer.reprioritize(stored, slots, priorities), steps)
        return stored, batches(request.key, stored, request.gamma)

    return Prefetcher(init, mailbox, step, fill)
