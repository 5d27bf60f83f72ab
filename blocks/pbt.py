"""Population-based training: at intervals, the worst runs become perturbed copies of the best.

See "Population Based Training of Neural Networks" (Jaderberg et al., 2017). States and scores have
a first axis over the N runs. Nothing here changes a shape, so training is not compiled again.

Examples:
  >>> import jax
  >>> import jax.numpy as jnp
  >>> from shoal.blocks import pbt
  >>> scores = jnp.array([5.0, 0.0, 9.0, 4.0])  # Run 1 is the worst, and run 2 the best.
  >>> print(jax.jit(pbt.select)(jax.random.key(0), scores, fraction=0.25))
  [0 2 2 3]
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from shoal.blocks import objectives, trees
from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.loops import RunState
from shoal.blocks.rollout import CollectorState
from shoal.blocks.types import Actor, Array, Key, Scalar

__all__ = ["Range", "inherit", "perturb", "select", "step"]


class Range(NamedTuple):
    """The values that a hyperparameter may take.

    Attributes:
      low: the lowest value.
      high: the highest value.
      log: whether it is perturbed on a logarithmic scale.
    """

    low: Scalar
    high: Scalar
    log: bool = False


def select(key: Key, scores: Array, fraction: Scalar = 0.25) -> Array:
    """Chooses, for each of the worst runs, one of the best to copy (truncation selection).

    A run whose score is not finite is replaced whenever another's is finite, and is never a parent.
    No run is replaced by one that is no better.

    Args:
      key: a random key.
      scores: the runs' scores, of which higher is better, [N].
      fraction: the share of runs that count as the worst, and as the best: at least one run, and at
        most half of them. It may be traced.

    Returns:
      The index of each run's parent, [N]. A run that is not replaced is its own parent.
    """
    chex.assert_rank(scores, 1)
    scores, size = objectives.or_last(jnp.asarray(scores, float)), len(scores)
    order, is_finite = jnp.argsort(scores, descending=True), jnp.isfinite(scores)
    count = jnp.clip(jnp.floor(fraction * size + 1e-3).astype(int), 1, max(size // 2, 1))
    candidates = order[jax.random.randint(key, (size,), 0, jnp.minimum(count, is_finite.sum()))]
    is_worst = (jnp.argsort(order) >= size - count) | ~is_finite
    return jnp.where(is_worst & (scores[candidates] > scores), candidates, jnp.arange(size))


def perturb(key: Key, hypers: Any, ranges: Mapping[str, Range], strength: Scalar = 0.2) -> Any:
    """Moves each of one run's chosen hyperparameters up or down at random, within its range.

    On a log range a value is multiplied or divided by 1 + `strength`. Otherwise it moves by
    `strength` times the range's width, since multiplying could never move it from 0. Each
    number of an array or a pytree moves on its own.

    Args:
      key: a random key.
      hypers: the run's `Hypers`, or a dict of them.
      ranges: the range of each hyperparameter to perturb, by name.
      strength: the size of the move; may be traced.

    Returns:
      A copy of `hypers` with the new values.

    Raises:
      InputError: if a name in `ranges` is not in `hypers`.
    """
    known, changes = hypers if isinstance(hypers, dict) else vars(hypers), {}
    for name in ranges.keys() - known.keys():
        hint = did_you_mean(name, known)
        raise InputError(f"{name!r} is no traced setting, and so cannot be perturbed. {hint}")
    signs = jax.random.rademacher(key, (len(ranges),), float)
    for i, name in enumerate(sorted(ranges)):
        values, unravel = ravel_pytree(jax.tree.map(jnp.float32, known[name]))
        low, high, log = ranges[name]
        sign = signs[i]
        if values.size > 1:
            sign = jax.random.rademacher(jax.random.fold_in(key, i), values.shape, float)
        moved = values * (1 + strength) ** sign if log else values + sign * strength * (high - low)
        changes[name] = unravel(jnp.clip(moved, low, high))
    return known | changes if known is hypers else dataclasses.replace(hypers, **changes)


def inherit(state: RunState, parent: RunState, actor: Actor) -> RunState:
    """Copies a parent's agent and hyperparameters into one run.

    Args:
      state: the state of the run to replace.
      parent: the state of the run to copy.
      actor: the agent's actor, whose `init` resets the memory.

    Returns:
      The new state. The run keeps its key and its envs, and its actor's memory is reset.
    """
    collector = state.collector
    if isinstance(collector, CollectorState):  # In a fed loop, the state holds no memory.
        # NumPy arrays stay NumPy arrays, so that nothing is compiled on the host.
        memory = jax.tree.map(
            lambda x, initial: x.__array_namespace__().full_like(x, initial),
            collector.lanes.memory,
            actor.init(),
        )
        collector = collector._replace(lanes=collector.lanes._replace(memory=memory))
    return state._replace(agent=parent.agent, hypers=parent.hypers, collector=collector)


def step(
    key: Key,
    states: RunState,
    scores: Array,
    actor: Actor,
    ranges: Mapping[str, Range],
    fraction: Scalar = 0.25,
    strength: Scalar = 0.2,
) -> tuple[RunState, Array]:
    """Takes one step of PBT: `select`, then `inherit` and `perturb` for the runs that are replaced.

    Args:
      key: a random key.
      states: the runs' states, with leaves [N, ...].
      scores: the runs' scores, of which higher is better, [N].
      actor: the agent's actor.
      ranges: as for `perturb`.
      fraction: as for `select`.
      strength: as for `perturb`.

    Returns:
      The new states, and each run's parent, [N]. A run that is its own parent is unchanged.
    """
    chex.assert_equal_shape([states.key, scores])
    keys = jax.random.split(key, 1 + len(scores))
    parents = select(keys[0], scores, fraction)

    def replace(key: Key, state: RunState, parent: RunState, is_replaced: Array) -> RunState:
        child = inherit(state, parent, actor)
        child = child._replace(hypers=perturb(key, child.hypers, ranges, strength))
        return trees.select(is_replaced, child, state)

    replaced = parents != jnp.arange(len(scores))
    return jax.vmap(replace)(keys[1:], states, trees.take(states, parents), replaced), parents
