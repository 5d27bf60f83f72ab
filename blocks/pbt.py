"""Population-based training: between stretches of training, the worst runs copy the best.

See "Population Based Training of Neural Networks" (Jaderberg et al., 2017). States and scores have
a first axis over the population. Nothing here changes a shape, so a mutation compiles nothing.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp

from shoal.blocks import objectives, trees
from shoal.blocks.errors import InputError, did_you_mean
from shoal.blocks.loops import RunState
from shoal.blocks.rollout import CollectorState
from shoal.blocks.types import Actor, Array, Key, Scalar

__all__ = ["Range", "inherit", "perturb", "select", "step"]


class Range(NamedTuple):
    """The values that a hyperparameter may take, both ends included."""

    low: Scalar
    high: Scalar
    log: bool = False


def select(key: Key, scores: Array, fraction: Scalar = 0.25) -> Array:
    """Each run's parent, [N]: itself; or for the worst `fraction`, one of the best `fraction`.

    A run whose score is not finite is always replaced, and is never a parent. No run is replaced by
    one that is no better.
    """
    chex.assert_rank(scores, 1)
    scores, size = objectives.or_last(jnp.asarray(scores, float)), len(scores)
    order, is_sound = jnp.argsort(scores, descending=True), jnp.isfinite(scores)
    count = jnp.clip(jnp.floor(fraction * size + 1e-3).astype(int), 1, max(size // 2, 1))
    drawn = order[jax.random.randint(key, (size,), 0, jnp.minimum(count, is_sound.sum()))]
    is_worst = (jnp.argsort(order) >= size - count) | ~is_sound
    return jnp.where(is_worst & (scores[drawn] > scores), drawn, jnp.arange(size))


def perturb(key: Key, hypers: Any, ranges: Mapping[str, Range], strength: Scalar = 0.2) -> Any:
    """One run's `Hypers`, or a dict, with each named value moved up or down within its range.

    On a log range it is multiplied or divided by 1 + `strength`. On another it moves by `strength`
    times the range's width, since a product could never leave 0.
    """
    known, changes = hypers if isinstance(hypers, dict) else vars(hypers), {}
    for name in ranges.keys() - known.keys():
        hint = did_you_mean(name, known)
        raise InputError(f"{name!r} is no traced setting, and so cannot be perturbed. {hint}")
    signs = jax.random.rademacher(key, (len(ranges),), float)
    for sign, name in zip(signs, sorted(ranges), strict=True):
        low, high, log = ranges[name]
        value = known[name]
        moved = value * (1 + strength) ** sign if log else value + sign * strength * (high - low)
        changes[name] = jnp.clip(moved, low, high)
    return known | changes if known is hypers else dataclasses.replace(hypers, **changes)


def inherit(state: RunState, parent: RunState, actor: Actor) -> RunState:
    """One run with a parent's agent and hypers. It keeps its key and envs, and not its memory."""
    collector = state.collector
    if isinstance(collector, CollectorState):  # In a fed loop, memory is no part of the state.
        # NumPy's arrays stay NumPy's, so that on the host nothing is compiled.
        blank = jax.tree.map(
            lambda x, first: x.__array_namespace__().full_like(x, first),
            collector.lanes.memory,
            actor.init(),
        )
        collector = collector._replace(lanes=collector.lanes._replace(memory=blank))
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
    """`select`, and then `inherit` and `perturb` for the runs that are replaced.

    Returns:
      The new states, and each run's parent. A run that is its own parent is unchanged.
    """
    chex.assert_equal_shape([states.key, scores])
    keys = jax.random.split(key, 1 + len(scores))
    parents = select(keys[0], scores, fraction)

    def one(key: Key, own: RunState, parent: RunState, is_replaced: Array) -> RunState:
        child = inherit(own, parent, actor)
        child = child._replace(hypers=perturb(key, child.hypers, ranges, strength))
        return trees.select(is_replaced, child, own)

    replaced = parents != jnp.arange(len(scores))
    return jax.vmap(one)(keys[1:], states, trees.take(states, parents), replaced), parents
