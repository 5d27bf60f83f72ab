"""The kinds of buffer. They differ in where a draw may start, and in what is read from there."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from shoal.blocks import replicas, returns, trees
from shoal.blocks.errors import InputError
from shoal.blocks.replay import sum_tree
from shoal.blocks.replay.ring import Contents, Ring
from shoal.blocks.types import Array, Key, PyTree, Scalar, Transition


class State(NamedTuple):
    """What a buffer holds. If it is prioritised: the priorities, and the highest there has been."""

    contents: Contents
    priorities: sum_tree.Tree | None
    highest: Array | None


class Sample(NamedTuple):
    """Independent draws, with a first axis over them.

    Attributes:
      items: what was drawn.
      slots: where from, for `reprioritize`.
      probabilities: each draw's chance. They are 0 if the buffer had nothing to give, and then the
        items are blanks that must not be learned from.
    """

    items: PyTree
    slots: Array
    probabilities: Array


class NStep(NamedTuple):
    """Up to n steps as one. Its target is `reward + discount * V(next_obs)`: gamma is in both."""

    obs: PyTree
    action: PyTree
    reward: Array
    discount: Array
    next_obs: PyTree


class Window(NamedTuple):
    """An `NStep` with its inner steps, for a rule that adds a term to every step's reward.

    Attributes:
      step: the whole window as one step.
      obs: what was acted on after `step.obs`, [n - 1].
      action: the action taken at each, [n - 1].
      weights: the discount that each one's reward has in `step.reward`, or 0 once the window has
        ended, [n - 1].
    """

    step: NStep
    obs: PyTree
    action: PyTree
    weights: Array

    def with_bonuses(self, bonuses: Array) -> NStep:
        """`step`, with a bonus [n - 1] added to the reward of each inner step."""
        chex.assert_equal_shape([bonuses, self.weights])
        total = jnp.sum(self.weights * jnp.where(self.weights > 0, bonuses, 0.0))
        return self.step._replace(reward=self.step.reward + total)


class Replay(NamedTuple):
    """A replay buffer.

    Attributes:
      init: () -> an empty state.
      add: (state, items [T, num_envs, ...]) -> state. New items get the highest priority so far.
      sample: (key, state, batch size) -> `Sample`. An n-step buffer also takes gamma, last.
      reprioritize: (state, slots [N], priorities [N]) -> state. Draws are in proportion to these,
        so apply any exponent first. One that is not finite counts as the highest so far. This
        changes nothing in a buffer that is not prioritised.
    """

    init: Callable[[], State]
    add: Callable[[State, PyTree], State]
    sample: Callable[..., Sample]
    reprioritize: Callable[[State, Array, Array], State]


def _ring(example: PyTree, capacity: int, num_envs: int, window: int) -> Ring:
    if min(num_envs, window) < 1:
        raise InputError(f"num_envs ({num_envs}) and the window ({window}) must be at least 1.")
    if capacity < num_envs * window:
        raise InputError(
            f"A replay capacity of {capacity:,} cannot hold {window} steps of {num_envs} envs. "
            f"Raise it to {num_envs * window:,} or more."
        )
    return Ring(example, capacity // num_envs, num_envs)


def _buffer(ring: Ring, read: Callable[..., PyTree], span: int, by_priority: bool) -> Replay:
    """A buffer that draws `read(contents, slot, ...)` from slots that begin `span` held steps."""
    size = ring.rows * ring.num_envs

    def prioritize(state: State, slots: Array, priorities: Array) -> State:
        assert state.priorities is not None and state.highest is not None
        age = ring.age(state.contents, slots)
        priorities = jnp.where((span - 1 <= age) & (age < state.contents.filled), priorities, 0.0)
        tree = sum_tree.update(state.priorities, slots, priorities)
        return State(state.contents, tree, jnp.maximum(priorities.max(), state.highest))

    def init() -> State:
        if by_priority:
            return State(ring.init(), sum_tree.init(size), jnp.ones(()))
        return State(ring.init(), None, None)

    def add(state: State, items: PyTree) -> State:
        # These rows are the new ones, and those before them whose windows they complete.
        first, rows = state.contents.head - (span - 1), ring.steps_in(items) + span - 1
        slots = (first * ring.num_envs + jnp.arange(rows * ring.num_envs)) % size
        state = state._replace(contents=ring.write(state.contents, items))
        return state if state.highest is None else prioritize(state, slots, state.highest)

    def sample(key: Key, state: State, batch_size: int, *arguments: Scalar) -> Sample:
        contents, tree = state.contents, state.priorities
        if tree is None:
            starts = jnp.maximum(contents.filled - (span - 1), 0)
            # A third of the work of `randint`. The remainders are uneven by at most rows / 2^31.
            row, env = jax.random.bits(key, (2, batch_size), jnp.uint32).view(jnp.int32)
            row = (contents.head - contents.filled + row % jnp.maximum(starts, 1)) % ring.rows
            slots = row * ring.num_envs + env % ring.num_envs
            mass, total = jnp.ones(batch_size), starts * ring.num_envs
        else:
            keys = jax.random.split(key, batch_size)
            slots, mass = jax.vmap(sum_tree.draw, (0, None))(keys, tree)
            total = sum_tree.total(tree)
        items = jax.vmap(lambda slot: read(contents, slot, *arguments))(slots)
        return Sample(items, slots, jnp.where(total > 0, mass / total, 0.0))

    def reprioritize(state: State, slots: Array, priorities: Array) -> State:
        chex.assert_rank([slots, priorities], 1)
        chex.assert_equal_shape([slots, priorities])
        if state.highest is None:
            return state
        # One NaN would spoil every sum above it, and the priority of all later items.
        priorities = jnp.where(jnp.isfinite(priorities), jnp.maximum(priorities, 0), state.highest)
        return prioritize(state, slots % size, priorities)

    return Replay(init, add, sample, reprioritize)


def uniform(example: PyTree, capacity: int, num_envs: int = 1) -> Replay:
    """A buffer that draws its items uniformly, with replacement, in constant time.

    Args:
      example: one item: any pytree of arrays, or of specs, which give the shapes and dtypes.
      capacity: the most items that it keeps, rounded down to a multiple of `num_envs`.
      num_envs: how many items come in each time step.
    """
    ring = _ring(example, capacity, num_envs, 1)
    return _buffer(ring, ring.read, 1, by_priority=False)


def prioritized(example: PyTree, capacity: int, num_envs: int = 1) -> Replay:
    """Like `uniform`, but it draws in proportion to priorities, in logarithmic time.

    See "Prioritized Experience Replay" (Schaul et al., 2016).
    """
    ring = _ring(example, capacity, num_envs, 1)
    return _buffer(ring, ring.read, 1, by_priority=True)


def sequence(
    example: PyTree, capacity: int, num_envs: int = 1, *, length: int, prioritized: bool = False
) -> Replay:
    """A buffer that draws `length` consecutive items of one env, as [batch, length, ...].

    A window never joins the newest step to the oldest. It may span episodes, as a rollout does.
    """
    ring = _ring(example, capacity, num_envs, length)
    return _buffer(ring, functools.partial(ring.window, length=length), length, prioritized)


def n_step(
    example: Transition,
    capacity: int,
    num_envs: int = 1,
    *,
    n: int,
    prioritized: bool = False,
    inner_steps: bool = False,
) -> Replay:
    """A buffer that takes `Transition`s, and draws `NStep`s. It keeps neither `first` nor `extras`.

    A window stops early at the end of an episode and at the newest step, and bootstraps from there.
    An episode also ends where the steps that are added next begin with `first`.
    Gamma is an argument of `sample`, so that it may be traced, and may change during a run.
    With `inner_steps` it draws `Window`s.
    """

    def kept(steps: Transition) -> Transition:
        return Transition(*steps)._replace(first=None, extras=None)  # type: ignore[arg-type]

    ring = _ring(kept(example), capacity, num_envs, n)

    def read(contents: Contents, slot: Array, gamma: Scalar) -> NStep | Window:
        window = ring.window(contents, slot, n)
        stop = window.last | (jnp.arange(n) == ring.age(contents, slot))
        reward, discount, steps = returns.fold(window.reward, gamma * window.discount, stop)
        # The compiler drops whatever is read and not used, such as the observations in between.
        start, end = ring.read(contents, slot), ring.read(contents, slot, steps - 1)
        step = NStep(start.obs, start.action, reward, discount, end.next_obs)
        if not inner_steps:
            return step
        inner = trees.take(window, slice(1, None))
        weights = jnp.where(jnp.arange(1, n) < steps, jnp.cumprod(gamma * window.discount)[:-1], 0)
        return Window(step, inner.obs, inner.action, weights)

    buffer = _buffer(ring, read, 1, prioritized)

    def add(state: State, steps: Transition) -> State:
        ring.steps_in(items := kept(steps))
        if n > 1 and (first := Transition(*steps).first) is not None:
            # A simulator that was started again cut its episodes short, with no step to say so.
            contents = state.contents
            last = contents.arrays.last
            newest = (contents.head - 1) % ring.rows
            last = last.at[newest].set(last[newest] | first[0])
            arrays = contents.arrays._replace(last=last)
            state = state._replace(contents=contents._replace(arrays=arrays))
        return buffer.add(state, items)

    return buffer._replace(add=add)


def importance_weights(
    probabilities: Array, exponent: Scalar, axis_name: str | None = None
) -> Array:
    """Weights [N] that undo uneven sampling: (1 / probability)^exponent, over the batch's largest.

    A draw of probability 0, which an empty buffer gives, gets the weight 0. With an `axis_name`,
    the batch is that of all the replicas, whose buffers are of one size.
    """
    chex.assert_rank(probabilities, 1)
    drawn = probabilities > 0
    rarest = replicas.least(jnp.where(drawn, probabilities, 1.0).min(), axis_name)
    return jnp.where(drawn, (rarest / jnp.where(drawn, probabilities, 1.0)) ** exponent, 0.0)
