"""The kinds of buffer. They differ in where a sample may start, and in what is read from there."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from shoal.blocks import replicas, returns, trees
from shoal.blocks.errors import InputError
from shoal.blocks.replay import sum_tree
from shoal.blocks.replay.frames import FrameRing
from shoal.blocks.replay.ring import Contents, Ring
from shoal.blocks.types import Array, Key, PyTree, Scalar, Transition


class State(NamedTuple):
    """The state of a replay buffer.

    Attributes:
      contents: the stored items.
      priorities: their sum tree, or None if the buffer is not prioritised.
      highest: the highest priority there has been, or None if the buffer is not prioritised.
    """

    contents: Contents
    priorities: sum_tree.Tree | None
    highest: Array | None

    @property
    def size(self) -> Array:
        """How many items are stored, over all envs."""
        rows = self.contents.filled
        return rows * jax.tree.leaves(self.contents.arrays)[0].shape[rows.ndim + 1]


class Sample(NamedTuple):
    """A batch of N independent samples from a buffer.

    Attributes:
      items: the items, with leaves [N, ...].
      slots: where they are stored, for `reprioritize`, [N].
      probabilities: the probability with which each was sampled, [N]. They are 0 if the buffer had
        nothing to sample. The items are then placeholders, which must not be learned from.
    """

    items: PyTree
    slots: Array
    probabilities: Array


class NStep(NamedTuple):
    """Up to n steps as one transition, whose target is `reward + discount * V(next_obs)`.

    Attributes:
      obs: the first step's observation.
      action: the first step's action.
      reward: the discounted sum of the steps' rewards.
      discount: gamma to the power of the number of steps, or 0 if the episode terminated.
      next_obs: the observation after the last step.
    """

    obs: PyTree
    action: PyTree
    reward: Array
    discount: Array
    next_obs: PyTree

    def in_units_of(self, scale: Array) -> "NStep":
        """Divides the reward.

        Args:
          scale: the divisor.

        Returns:
          The transition, with the scaled reward.
        """
        return self._replace(reward=self.reward / scale)


class Window(NamedTuple):
    """An `NStep` with its inner steps, for a rule that adds a bonus to every step's reward.

    Attributes:
      step: the whole window as one transition.
      obs: the observations that were acted on after `step.obs`, [n - 1].
      action: the action taken at each, [n - 1].
      weights: the discount of each inner step's reward in `step.reward`, or 0 once the window has
        ended, [n - 1].
    """

    step: NStep
    obs: PyTree
    action: PyTree
    weights: Array

    def in_units_of(self, scale: Array) -> "Window":
        """Divides the reward.

        Args:
          scale: the divisor.

        Returns:
          The window, with the scaled reward.
        """
        return self._replace(step=self.step.in_units_of(scale))

    def with_bonuses(self, bonuses: Array) -> NStep:
        """Adds a bonus, such as for entropy, to the reward of each inner step.

        Args:
          bonuses: the bonuses, [n - 1]. Those past the window's end are ignored.

        Returns:
          `step`, with the discounted bonuses in its reward.
        """
        chex.assert_equal_shape([bonuses, self.weights])
        total = jnp.sum(self.weights * jnp.where(self.weights > 0, bonuses, 0.0))
        return self.step._replace(reward=self.step.reward + total)


class Replay(NamedTuple):
    """A replay buffer, as pure functions.

    Attributes:
      init: () -> an empty state.
      add: (state, items [T, num_envs, ...]) -> state. New items get the highest priority so far.
      sample: (key, state, batch size) -> `Sample`. An n-step buffer also takes gamma, last.
      reprioritize: (state, slots [N], priorities [N]) -> state. Items are sampled in proportion to
        their priorities, so apply any exponent first. A priority that is not finite counts as the
        highest so far. This changes nothing in a buffer that is not prioritised.
    """

    init: Callable[[], State]
    add: Callable[[State, PyTree], State]
    sample: Callable[..., Sample]
    reprioritize: Callable[[State, Array, Array], State]


def _ring(example: PyTree, capacity: int, num_envs: int, window: int, frame_stack: int = 0) -> Ring:
    if min(num_envs, window) < 1:
        raise InputError(f"num_envs ({num_envs}) and the window ({window}) must be at least 1.")
    if capacity < num_envs * window:
        raise InputError(
            f"A replay capacity of {capacity:,} cannot hold {window} steps of {num_envs} envs. "
            f"Raise it to {num_envs * window:,} or more."
        )
    if frame_stack:
        return FrameRing(example, capacity // num_envs, num_envs, frame_stack, window)
    return Ring(example, capacity // num_envs, num_envs)


def _buffer(ring: Ring, read: Callable[..., PyTree], span: int, by_priority: bool) -> Replay:
    """Builds a buffer that samples `read(contents, slot, ...)` where `span` stored steps begin."""
    size = ring.rows * ring.num_envs

    def prioritize(state: State, slots: Array, priorities: Array) -> State:
        assert state.priorities is not None and state.highest is not None
        age = ring.age(state.contents, slots)
        priorities = jnp.where((span - 1 <= age) & (age < state.contents.filled), priorities, 0.0)
        tree = sum_tree.update(state.priorities, slots, priorities)
        return State(state.contents, tree, jnp.maximum(priorities.max(), state.highest))

    def slots_from(first_row: Array, rows: int) -> Array:
        return (first_row * ring.num_envs + jnp.arange(rows * ring.num_envs)) % size

    def init() -> State:
        if by_priority:
            return State(ring.init(), sum_tree.init(size), jnp.ones(()))
        return State(ring.init(), None, None)

    def add(state: State, items: PyTree) -> State:
        steps = ring.steps_in(items)
        # These rows are the new ones, and those before them whose windows they complete.
        slots = slots_from(state.contents.head - (span - 1), steps + span - 1)
        contents = ring.write(state.contents, items)
        state = state._replace(contents=contents)
        if state.priorities is None or state.highest is None:
            return state
        highest = state.highest
        if rows := ring.most_dropped(steps):
            older = slots_from(contents.head - contents.filled - rows, rows)
            state = prioritize(state, older, sum_tree.read(state.priorities, older))
        return prioritize(state, slots, highest)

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
            slots, mass = jax.vmap(sum_tree.sample, (0, None))(keys, tree)
            total = sum_tree.total(tree)
        items = jax.vmap(lambda slot: read(contents, slot, *arguments))(slots)
        return Sample(items, slots, jnp.where(total > 0, mass / total, 0.0))

    def reprioritize(state: State, slots: Array, priorities: Array) -> State:
        chex.assert_rank([slots, priorities], 1)
        chex.assert_equal_shape([slots, priorities])
        if state.highest is None:
            return state
        # One NaN would corrupt every sum above it, and the priority of all later items.
        priorities = jnp.where(jnp.isfinite(priorities), jnp.maximum(priorities, 0), state.highest)
        return prioritize(state, slots % size, priorities)

    return Replay(init, add, sample, reprioritize)


def uniform(example: PyTree, capacity: int, num_envs: int = 1) -> Replay:
    """Builds a buffer that samples uniformly, with replacement, in constant time.

    See "Self-Improving Reactive Agents Based on Reinforcement Learning, Planning and Teaching"
    (Lin, 1992).

    Args:
      example: one item: any pytree of arrays or specs, which set the shapes and dtypes.
      capacity: the most items that it keeps, rounded down to a multiple of `num_envs`.
      num_envs: how many items are added for each time step.

    Returns:
      A buffer whose sampled items have leaves [batch, ...].
    """
    ring = _ring(example, capacity, num_envs, 1)
    return _buffer(ring, ring.read, 1, by_priority=False)


def prioritized(example: PyTree, capacity: int, num_envs: int = 1) -> Replay:
    """Builds a buffer that samples in proportion to priorities, in logarithmic time.

    See "Prioritized Experience Replay" (Schaul et al., 2016).

    Args:
      example: one item: any pytree of arrays or specs, which set the shapes and dtypes.
      capacity: the most items that it keeps, rounded down to a multiple of `num_envs`.
      num_envs: how many items are added for each time step.

    Returns:
      A buffer whose sampled items have leaves [batch, ...].
    """
    ring = _ring(example, capacity, num_envs, 1)
    return _buffer(ring, ring.read, 1, by_priority=True)


def sequence(
    example: PyTree,
    capacity: int,
    num_envs: int = 1,
    *,
    length: int,
    prioritized: bool = False,
    frame_stack: int = 0,
) -> Replay:
    """Builds a buffer that samples sequences of consecutive steps of one env.

    A sequence may span episodes, as a rollout does. It never joins the newest step to the oldest.
    See "Recurrent Experience Replay in Distributed Reinforcement Learning" (Kapturowski et al.,
    2019).

    Args:
      example: one step's item: any pytree of arrays or specs, which set the shapes and dtypes.
      capacity: the most items that it keeps, rounded down to a multiple of `num_envs`.
      num_envs: how many items are added for each time step.
      length: the steps in a sequence.
      prioritized: whether to sample in proportion to priorities, rather than uniformly.
      frame_stack: as for `n_step`, if the items are `Transition`s.

    Returns:
      A buffer whose sampled items have leaves [batch, length, ...].
    """
    ring = _ring(example, capacity, num_envs, length, frame_stack)
    return _buffer(ring, functools.partial(ring.window, length=length), length, prioritized)


def n_step(
    example: Transition,
    capacity: int,
    num_envs: int = 1,
    *,
    n: int,
    prioritized: bool = False,
    inner_steps: bool = False,
    frame_stack: int = 0,
) -> Replay:
    """Builds a buffer that stores `Transition`s, and samples n-step transitions.

    A window of n steps stops early at the end of an episode and at the newest step, and bootstraps
    from there. An episode also ends where the next steps that are added begin with `first`. Gamma
    is the last argument of `sample`, so it may be traced, and may change during a run. See
    "Rainbow: Combining Improvements in Deep Reinforcement Learning" (Hessel et al., 2018).

    Args:
      example: one transition, such as `spaces.transition(spec)`. `first` and `extras` are not kept.
      capacity: the most transitions that it keeps, rounded down to a multiple of `num_envs`.
      num_envs: how many transitions are added for each time step.
      n: the most steps in a window.
      prioritized: whether to sample in proportion to priorities, rather than uniformly.
      inner_steps: whether to sample `Window`s in place of `NStep`s.
      frame_stack: if not 0, each image in an observation is a stack of this many frames, oldest
        first, [H, W, stack * C] or [stack, H, W, C], and each frame is stored only once. Samples
        are the same. There is room for one extra frame in every 32 steps, for episodes' starts.
        If those need more, the buffer holds fewer transitions than `capacity`.

    Returns:
      A buffer whose sampled items are `NStep`s or `Window`s, with leaves [batch, ...].
    """

    def stored(steps: Transition) -> Transition:
        return Transition(*steps)._replace(first=None, extras=None)  # type: ignore[arg-type]

    ring = _ring(stored(example), capacity, num_envs, n, frame_stack)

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
        ring.steps_in(items := stored(steps))
        if n > 1 and (first := Transition(*steps).first) is not None:
            # A restarted simulator truncated its episodes, but marked no step as `last`.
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
    """Computes the importance-sampling weights that correct for prioritised sampling.

    See "Prioritized Experience Replay" (Schaul et al., 2016), section 3.4.

    Args:
      probabilities: a `Sample`'s probabilities, [N].
      exponent: the paper's beta, from 0 for no correction to 1 for a full one; may be traced.
      axis_name: the axis of the replicas whose batches count as one, or None. Their buffers must be
        of one size.

    Returns:
      (1 / probability)^exponent, divided by the batch's largest such weight, [N]. The weight is 0
      where the probability is 0, as it is from an empty buffer.
    """
    chex.assert_rank(probabilities, 1)
    sampled = probabilities > 0
    rarest = replicas.minimum(jnp.where(sampled, probabilities, 1.0).min(), axis_name)
    return jnp.where(sampled, (rarest / jnp.where(sampled, probabilities, 1.0)) ** exponent, 0.0)
