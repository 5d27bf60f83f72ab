"""Whole episodes of a policy, batched."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from shoal.blocks import trees
from shoal.blocks.types import Actor, ActorInput, Array, Env, Key, Observation, PyTree

__all__ = ["Episodes", "episode_keys", "evaluate"]

# Training splits a seed's key, which folds in small numbers. This one keeps clear of those.
_EVALUATION_STREAM = 2**31 + 1


class Episodes(NamedTuple):
    """Each episode's undiscounted return, its length, and whether `max_steps` cut it short."""

    returns: Array
    lengths: Array
    cut: Array


class _Play(NamedTuple):
    env_state: PyTree
    obs: Observation
    memory: PyTree
    total: Array
    length: Array
    ended: Array


def episode_keys(seed: int | Array, episodes: Array) -> Key:
    """A key for each episode number. None is a key that training with this seed would use."""
    root = jax.random.fold_in(jax.random.key(seed), jnp.uint32(_EVALUATION_STREAM))
    return jax.vmap(lambda episode: jax.random.fold_in(root, episode))(episodes)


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

    def play(key: Key) -> Episodes:
        start_key, act_key, step_key = jax.random.split(key, 3)

        def advance(now: _Play) -> _Play:
            seen = ActorInput(now.obs, now.length == 0)
            memory, action, _ = actor.step(
                jax.random.fold_in(act_key, now.length), params, now.memory, seen
            )
            env_state, timestep = env.step(
                jax.random.fold_in(step_key, now.length), now.env_state, action
            )
            total = now.total + timestep.reward
            return _Play(
                env_state, timestep.observation, memory, total, now.length + 1, timestep.last()
            )

        env_state, timestep = env.init(start_key, env_params)
        first = trees.as_arrays(_Play(env_state, timestep.observation, actor.init(), 0.0, 0, False))
        end = jax.lax.while_loop(lambda now: ~now.ended & (now.length < max_steps), advance, first)
        return Episodes(end.total, end.length, ~end.ended)

    return jax.vmap(play)(keys)
