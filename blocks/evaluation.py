"""Whole episodes of a policy, batched."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shoal.blocks import sums, trees
from shoal.blocks.types import Actor, ActorInput, Array, Env, Key, Observation, PyTree

__all__ = ["Episodes", "episode_keys", "evaluate"]

# Where an episode is cut in an env that states no time limit, so that evaluation always ends.
FALLBACK_MAX_STEPS = 100_000

# Training splits a seed's key, which folds in small numbers. This one keeps clear of those.
_EVALUATION_STREAM = 2**31 + 1


class Episodes(NamedTuple):
    """Each episode's undiscounted return, its length, and whether `max_steps` cut it short."""

    returns: Array
    lengths: Array
    cut: Array


class Play(NamedTuple):
    """An episode in progress, with its return and length so far. `sums.add` keeps `remainder`."""

    key: Key
    env_state: PyTree
    obs: Observation
    memory: PyTree
    total: Any
    length: Any
    ended: Any
    remainder: Any


def episode_keys(seed: int | Array, episodes: Array) -> Key:
    """A key for each episode number. None is a key that training with this seed would use."""
    root = jax.random.fold_in(jax.random.key(seed), jnp.uint32(_EVALUATION_STREAM))
    return jax.vmap(lambda number: jax.random.fold_in(root, number))(episodes)


def step_keys(key: Key, length: Array) -> tuple[Key, Key]:
    """The actor's and the env's key for a step. They form no chain, so unused ones are free."""
    return jax.random.fold_in(key, 2 * length), jax.random.fold_in(key, 2 * length + 1)


def episode(
    env: Env, actor: Actor
) -> tuple[Callable[[Key, PyTree], Play], Callable[[Play, PyTree], Play]]:
    """An episode by steps: (key, env params) -> play, and (play, policy params) -> play."""

    def start(key: Key, env_params: PyTree) -> Play:
        key, start_key = jax.random.split(key)
        env_state, timestep = env.init(start_key, env_params)
        return trees.as_arrays(
            Play(key, env_state, timestep.observation, actor.init(), 0.0, 0, False, 0.0)
        )

    def advance(now: Play, params: PyTree) -> Play:
        act_key, step_key = step_keys(now.key, now.length)
        seen = ActorInput(now.obs, now.length == 0, now.env_state)
        memory, action, _ = actor.step(act_key, params, now.memory, seen)
        env_state, timestep = env.step(step_key, now.env_state, action)
        total, remainder = sums.add(now.total, now.remainder, timestep.reward)
        obs, length = timestep.observation, now.length + 1
        return Play(now.key, env_state, obs, memory, total, length, timestep.last(), remainder)

    return start, advance


def evaluate(
    keys: Key, env: Env, actor: Actor, params: PyTree, env_params: PyTree, max_steps: int | Array
) -> Episodes:
    """Plays one whole episode for each key, so that short episodes are not favoured.

    Args:
      keys: [E]. Policies that are given the same keys face the same episodes.
      env: the environment.
      actor: the behaviour, such as an agent's `eval_actor`.
      params: its policy params.
      env_params: the env parameters to play under.
      max_steps: where an episode that has not ended is cut; may be traced.
    """
    start, advance = episode(env, actor)

    def play(key: Key) -> Episodes:
        end = jax.lax.while_loop(
            lambda now: ~now.ended & (now.length < max_steps),
            lambda now: advance(now, params),
            start(key, env_params),
        )
        return Episodes(end.total, end.length, ~end.ended)

    return jax.vmap(play)(keys)
