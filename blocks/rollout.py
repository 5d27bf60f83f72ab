"""The rollout scanner: an actor in a batch of environments, with episode statistics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shoal.blocks import replicas, sums, trees
from shoal.blocks.types import (
    Actor,
    ActorInput,
    Array,
    Env,
    Key,
    Metrics,
    Observation,
    PyTree,
    Rollout,
    Transition,
)

__all__ = ["Collector", "CollectorState", "collector", "episode_metrics", "step_keys"]


class Lane(NamedTuple):
    """One environment and its actor, with the return and length of the episode so far.

    `return_remainder` is what rounding has left out of the return: see `sums.add`.
    """

    env_state: PyTree
    obs: Observation
    memory: PyTree
    episode_return: Array
    episode_length: Array
    return_remainder: Array


class CollectorState(NamedTuple):
    """The lanes, with a leading axis [B], and the env parameters that they reset with."""

    lanes: Lane
    env_params: PyTree


class Collector(NamedTuple):
    """Makes rollouts.

    Attributes:
      init: (key, env params) -> state.
      step: (key, state, policy params) -> (state, rollout, `episode_metrics`).
    """

    init: Callable[[Key, PyTree], CollectorState]
    step: Callable[[Key, CollectorState, PyTree], tuple[CollectorState, Rollout, Metrics]]


def episode_metrics(
    last: Array, returns: Array, lengths: Array, axis_name: str | None = None
) -> Metrics:
    """How many `episodes` ended where `last` is set, and their mean `return` and `length`.

    The means are NaN when none ended: that is missing data, not a return of zero. With an
    `axis_name`, they are over the episodes of all those replicas.
    """
    totals = jnp.stack([jnp.where(last, x, 0.0).sum() for x in (returns, lengths)])
    episodes, (total, length) = replicas.total((last.sum(), totals), axis_name)
    return {"episodes": episodes, "return": total / episodes, "length": length / episodes}


def step_keys(key: Key, unroll_length: int, num_envs: int) -> Key:
    """A rollout's keys, [T, B, 3]: for the actor, for the env's step, and for any reset."""
    return jax.random.split(key, (unroll_length, num_envs, 3))


def _replace(lanes: Lane, due: Array, fresh: Callable[[Array], Lane], at_once: int) -> Lane:
    """Puts `fresh(rows)` in the rows that are due, a few at a time.

    A loop takes no turn when none is due, also under a vmap, where a `lax.cond` runs both branches.
    """

    def replace_some(carry: tuple[Lane, Array]) -> tuple[Lane, Array]:
        _, due = carry
        (rows,) = jnp.nonzero(due, size=at_once, fill_value=len(due))
        new = fresh(jnp.minimum(rows, len(due) - 1)), jnp.zeros(at_once, bool)
        return jax.tree.map(lambda old, x: old.at[rows].set(x, mode="drop"), carry, new)

    return jax.lax.while_loop(lambda carry: carry[1].any(), replace_some, (lanes, due))[0]


def collector(
    env: Env, actor: Actor, num_envs: int, unroll_length: int, axis_name: str | None = None
) -> Collector:
    """Steps `num_envs` copies of an env `unroll_length` times, starting each episode afresh.

    With an `axis_name`, each replica steps its share of them, and needs keys of its own.
    """

    def start(key: Key, env_params: PyTree, memory: PyTree) -> Lane:
        env_state, timestep = env.init(key, env_params)
        return trees.as_arrays(
            Lane(
                env_state, timestep.observation, memory, jnp.zeros(()), jnp.int32(0), jnp.zeros(())
            )
        )

    def advance(keys: Key, lane: Lane, params: PyTree) -> tuple[Lane, Transition]:
        act_key, step_key, _ = keys
        first = lane.episode_length == 0
        memory, action, extras = actor.step(
            act_key, params, lane.memory, ActorInput(lane.obs, first, lane.env_state)
        )
        env_state, timestep = env.step(step_key, lane.env_state, action)
        reward, last, next_obs = timestep.reward, timestep.last(), timestep.observation
        transition = Transition(
            lane.obs, first, action, reward, timestep.discount, last, next_obs, extras
        )
        total, remainder = sums.add(lane.episode_return, lane.return_remainder, reward)
        lane = Lane(env_state, next_obs, memory, total, lane.episode_length + 1, remainder)
        return trees.as_arrays(lane), transition

    def restart(keys: Key, lanes: Lane, ended: Array, env_params: PyTree) -> Lane:
        def fresh(rows: Any) -> Lane:
            return jax.vmap(start, (0, None, 0))(
                keys[rows], env_params, trees.take(lanes.memory, rows)
            )

        def everywhere() -> Lane:
            return jax.vmap(trees.select)(ended, fresh(slice(None)), lanes)

        on_cpu = jax.default_backend() == "cpu"
        if env.costly_reset:
            # An accelerator resets many envs in the time of one.
            return _replace(lanes, ended, fresh, -(-len(ended) // 8) if on_cpu else len(ended))
        # An accelerator would wait for its host to take the branch.
        return jax.lax.cond(ended.any(), everywhere, lambda: lanes) if on_cpu else everywhere()

    def init(key: Key, env_params: PyTree) -> CollectorState:
        keys = jax.random.split(key, replicas.share("num_envs", num_envs, axis_name))
        lanes = jax.vmap(lambda k: start(k, env_params, actor.init()))(keys)
        return CollectorState(lanes, trees.as_arrays(env_params))

    def step(
        key: Key, state: CollectorState, params: PyTree
    ) -> tuple[CollectorState, Rollout, Metrics]:
        def tick(lanes: Lane, keys: Key) -> tuple[Lane, PyTree]:
            lanes, steps = jax.vmap(advance, (0, 0, None))(keys, lanes, params)
            going_on = restart(keys[:, 2], lanes, steps.last, state.env_params)
            return going_on, (steps, lanes.episode_return, lanes.episode_length)

        keys = step_keys(key, unroll_length, len(state.lanes.episode_length))
        lanes, (steps, returns, lengths) = jax.lax.scan(tick, state.lanes, keys)
        rollout = Rollout(steps, state.lanes.memory)
        metrics = episode_metrics(steps.last, returns, lengths, axis_name)
        return state._replace(lanes=lanes), rollout, metrics

    return Collector(init, step)
