"""The rollout scanner: an actor in a batch of environments, with episode statistics."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shoal.blocks import trees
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

__all__ = ["Collector", "CollectorState", "collector", "episode_metrics"]


class Lane(NamedTuple):
    """One environment and its actor, with the return and length of the episode so far."""

    env_state: PyTree
    obs: Observation
    memory: PyTree
    episode_return: Array
    episode_length: Array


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


def episode_metrics(last: Array, returns: Array, lengths: Array) -> Metrics:
    """How many `episodes` ended where `last` is set, and their mean `return` and `length`.

    The means are NaN when none ended: that is missing data, not a return of zero.
    """
    episodes = last.sum()
    return {
        "episodes": episodes,
        "return": jnp.where(last, returns, 0.0).sum() / episodes,
        "length": jnp.where(last, lengths, 0.0).sum() / episodes,
    }


def collector(env: Env, actor: Actor, num_envs: int, unroll_length: int) -> Collector:
    """Steps `num_envs` copies of an env `unroll_length` times, starting each episode afresh."""

    def start(key: Key, env_params: PyTree, memory: PyTree) -> Lane:
        env_state, timestep = env.init(key, env_params)
        return trees.as_arrays(
            Lane(env_state, timestep.observation, memory, jnp.zeros(()), jnp.int32(0))
        )

    def advance(
        keys: Key, lane: Lane, params: PyTree, env_params: PyTree
    ) -> tuple[Lane, tuple[Transition, Array, Array]]:
        act_key, step_key, reset_key = keys
        first = lane.episode_length == 0
        memory, action, extras = actor.step(
            act_key, params, lane.memory, ActorInput(lane.obs, first)
        )
        env_state, timestep = env.step(step_key, lane.env_state, action)
        reward, last, next_obs = timestep.reward, timestep.last(), timestep.observation
        transition = Transition(
            lane.obs, first, action, reward, timestep.discount, last, next_obs, extras
        )
        total, length = lane.episode_return + reward, lane.episode_length + 1
        ongoing = Lane(env_state, next_obs, memory, total, length)
        lane = trees.select(last, start(reset_key, env_params, memory), ongoing)
        return lane, (transition, total, length)

    def init(key: Key, env_params: PyTree) -> CollectorState:
        lanes = jax.vmap(lambda k: start(k, env_params, actor.init()))(
            jax.random.split(key, num_envs)
        )
        return CollectorState(lanes, trees.as_arrays(env_params))

    def step(
        key: Key, state: CollectorState, params: PyTree
    ) -> tuple[CollectorState, Rollout, Metrics]:
        advance_all: Callable[..., Any] = jax.vmap(
            lambda keys, lane: advance(keys, lane, params, state.env_params)
        )
        lanes, (steps, returns, lengths) = jax.lax.scan(
            lambda lanes, keys: advance_all(keys, lanes),
            state.lanes,
            jax.random.split(key, (unroll_length, num_envs, 3)),
        )
        rollout = Rollout(steps, state.lanes.memory)
        return state._replace(lanes=lanes), rollout, episode_metrics(steps.last, returns, lengths)

    return Collector(init, step)
