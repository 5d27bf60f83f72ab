"""Evaluates a policy on a batch of whole episodes.

Examples:
  >>> import jax.numpy as jnp
  >>> from shoal.blocks import evaluation
  >>> from shoal.blocks.types import Actor
  >>> from shoal.envs import toy
  >>> env = toy.constant(reward=2.0, length=3)
  >>> actor = Actor(init=lambda: (), step=lambda key, params, memory, inputs: (memory, 0, ()))
  >>> keys = evaluation.episode_keys(seed=0, episodes=jnp.arange(2))
  >>> episodes = evaluation.evaluate(keys, env, actor, (), env.params, max_steps=100)
  >>> print(episodes.returns, episodes.lengths)
  [6. 6.] [3 3]
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from shoal.blocks import distributions, rematerialization, rollout, spaces, sums, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import (
    Actor,
    ActorInput,
    Array,
    Env,
    EnvSpec,
    Key,
    Observation,
    PyTree,
    Transition,
)

__all__ = ["Episodes", "episode_keys", "evaluate", "with_epsilon"]

# The longest episode in an env that states no time limit, so that evaluation always ends.
FALLBACK_MAX_STEPS = 100_000

# Splitting a key, as training does, is folding in small numbers. A large one cannot collide.
_EVALUATION_STREAM = 2**31 + 1


class Episodes(NamedTuple):
    """The results of E evaluation episodes.

    Attributes:
      returns: the undiscounted returns, [E].
      lengths: the numbers of steps, [E].
      cut: whether `max_steps` stopped the episode before it ended, [E].
      metrics: the env's episode metrics by name, each [E].
    """

    returns: Array
    lengths: Array
    cut: Array
    metrics: Mapping[str, Array] = {}


class Play(NamedTuple):
    """An episode in progress, with its return (`total`, `remainder`: see `sums.add`) and length."""

    key: Key
    env_state: PyTree
    obs: Observation
    memory: PyTree
    total: Any
    length: Any
    ended: Any
    remainder: Any


def episode_keys(seed: int | Array, episodes: Array) -> Key:
    """Makes the keys of evaluation episodes. Training with the same seed uses none of them.

    Args:
      seed: the evaluation seed.
      episodes: the episodes' numbers, [E]. A key depends only on the seed and its number.

    Returns:
      The keys, [E].
    """
    root = jax.random.fold_in(jax.random.key(seed), jnp.uint32(_EVALUATION_STREAM))
    return jax.vmap(lambda number: jax.random.fold_in(root, number))(episodes)


def with_epsilon(actor: Actor, spec: EnvSpec, epsilon: float) -> Actor:
    """Makes an actor take a uniformly random legal action some of the time.

    Args:
      actor: chooses the other actions. Its memory sees every observation.
      spec: the env's spec. Continuous actions need finite bounds.
      epsilon: the probability of a random action. With 0, the actor is returned as it is.

    Returns:
      The actor.
    """
    if not epsilon:
        return actor
    if spaces.is_continuous(spec) and not spaces.bounds(spec)[2].all():
        raise InputError("Random actions need finite bounds, which this env's actions lack.")

    def step(key: Key, params: PyTree, memory: PyTree, inputs: ActorInput) -> PyTree:
        key, coin, choice = jax.random.split(key, 3)
        memory, action, extras = actor.step(key, params, memory, inputs)
        random = distributions.uniform_action(choice, spec, inputs.obs.action_mask)
        is_random = jax.random.uniform(coin) < epsilon
        return memory, jnp.where(is_random, random.astype(jnp.result_type(action)), action), extras

    return actor._replace(step=step)


def step_keys(key: Key, length: Array) -> tuple[Key, Key]:
    """Returns the actor's and the env's key for a step. With no chain, an unused key is free."""
    return jax.random.fold_in(key, 2 * length), jax.random.fold_in(key, 2 * length + 1)


def episode(
    env: Env, actor: Actor
) -> tuple[Callable[[Key, PyTree], Play], Callable[[Play, PyTree], tuple[Play, Transition]]]:
    """Returns `start(key, env_params)`, and `advance(play, policy_params)` with its transition."""

    def start(key: Key, env_params: PyTree) -> Play:
        key, start_key = jax.random.split(key)
        env_state, timestep = env.init(start_key, env_params)
        return trees.as_arrays(
            Play(key, env_state, timestep.observation, actor.init(), 0.0, 0, False, 0.0)
        )

    def advance(play: Play, params: PyTree) -> tuple[Play, Transition]:
        act_key, step_key = step_keys(play.key, play.length)
        inputs = ActorInput(play.obs, play.length == 0, play.env_state)
        memory, action, _ = actor.step(act_key, params, play.memory, inputs)
        env_state, timestep = env.step(step_key, play.env_state, action)
        score = rollout.reported_reward(env, env_state, timestep)
        total, remainder = sums.add(play.total, play.remainder, score)
        obs, length = timestep.observation, play.length + 1
        last = timestep.last()
        step = Transition(
            play.obs, inputs.first, action, timestep.reward, timestep.discount, last, obs, ()
        )
        return Play(play.key, env_state, obs, memory, total, length, last, remainder), step

    return start, advance


def evaluate(
    keys: Key, env: Env, actor: Actor, params: PyTree, env_params: PyTree, max_steps: int | Array
) -> Episodes:
    """Plays one whole episode for each key.

    A fixed number of episodes, unlike a fixed number of steps, does not favour short episodes.

    Args:
      keys: a key for each episode, [E]. Policies that get the same keys face the same episodes.
      env: the environment.
      actor: chooses the actions, such as an agent's `eval_actor`.
      params: the actor's policy params.
      env_params: the env parameters to play under.
      max_steps: the length at which an unfinished episode is stopped. It may be traced, but reverse
        mode needs a Python integer.

    Returns:
      The episodes' returns, lengths and metrics, and which were stopped, each [E].
    """
    start, advance = episode(env, actor)
    while_loop: Any = jax.lax.while_loop
    if isinstance(max_steps, int) and max_steps > 0:
        while_loop = functools.partial(rematerialization.while_loop, max_steps=max_steps)

    def play_episode(key: Key) -> Episodes:
        end = while_loop(
            lambda play: ~play.ended & (play.length < max_steps),
            lambda play: advance(play, params)[0],
            start(key, env_params),
        )
        return Episodes(
            end.total, end.length, ~end.ended, rollout.reported_metrics(env, end.env_state)
        )

    return jax.vmap(play_episode)(keys)
