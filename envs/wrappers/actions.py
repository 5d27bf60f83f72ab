"""Wrappers that change which actions an env takes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from dm_env import TimeStep, specs

from shoal.blocks import rollout, spaces, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Env, EnvSpec, Key, PyTree, Video
from shoal.envs.wrappers import core
from shoal.envs.wrappers.core import Params, State


def _is_legal(spec: EnvSpec, mask: Any, action: Array) -> Array:
    if mask is None:
        return jnp.bool_(True)
    if spec.joint_mask or not action.shape:
        return mask[tuple(action.reshape(-1))]
    return mask[jnp.arange(len(action)), action].all()


def map_action(env: Env, function: Callable[[Array], Array], spec: specs.BoundedArray) -> Env:
    """Gives the agent other actions, such as a few choices in place of a continuous range.

    Args:
      env: an env in JAX, with no action mask.
      function: maps the agent's action to the inner env's.
      spec: the spec of the agent's action.

    Returns:
      The wrapped env.
    """
    core.check(env)
    if env.spec.observation.action_mask is not None:
        raise InputError("This env's action mask would not fit other actions. Map both with wrap.")
    return core.wrap(
        env,
        before=lambda key, params, memory, action: (memory, function(action)),
        spec=lambda inner, _: inner._replace(action=spec, action_axes=(), joint_mask=False),
    )


def sticky_actions(env: Env, probability: float = 0.25) -> Env:
    """Makes an env sometimes take its previous action again, in place of the agent's.

    See "Revisiting the Arcade Learning Environment" (Machado et al., 2018). An episode's first
    action is always the agent's, and so is any action after one that has become illegal.

    Args:
      env: an env in JAX.
      probability: the chance on each step. It becomes the parameter `sticky_actions`.

    Returns:
      The wrapped env.
    """

    def start(key: Key, params: Params, timestep: TimeStep) -> tuple[PyTree, TimeStep]:
        return (spaces.zeros(env.spec.action), False), timestep

    def before(key: Key, params: Params, memory: PyTree, action: Array) -> tuple[PyTree, Array]:
        previous, may_stick = memory
        sticks = may_stick & jax.random.bernoulli(key, jnp.float32(params["sticky_actions"]))
        action = jnp.where(sticks, previous, action)
        return (action, may_stick), action

    def after(key: Key, params: Params, memory: PyTree, timestep: TimeStep) -> Any:
        mask = timestep.observation.action_mask
        return (memory[0], _is_legal(env.spec, mask, memory[0])), timestep

    def check(spec: EnvSpec, params: Params) -> EnvSpec:
        if not 0 <= params["sticky_actions"] <= 1:
            raise InputError(f"sticky_actions = {params['sticky_actions']} must be from 0 to 1.")
        return spec

    params = {"sticky_actions": float(probability)}
    return core.wrap(env, start=start, before=before, after=after, params=params, spec=check)


def action_repeat(env: Env, times: int) -> Env:
    """Takes each action several times, and sums the rewards.

    It stops sooner if the episode ends, or if the action becomes illegal. Budgets, episode lengths
    and discounts then count the agent's steps, and not the inner env's.

    Args:
      env: an env in JAX.
      times: how often each action is taken.

    Returns:
      The wrapped env.
    """
    core.check_count("action_repeat", times)
    own_key = core.stream(env)

    def init(key: Key, params: PyTree, own: Params) -> tuple[PyTree, PyTree, TimeStep]:
        inner, timestep = env.init(key, params)
        return inner, (), timestep

    def step(key: Key, state: State, action: Array) -> tuple[State, TimeStep]:
        def repeat(carry: Any, key: Key) -> tuple[Any, None]:
            inner, so_far, total, is_done = carry
            inner, timestep = env.step(key, inner, action)
            total += rollout.reported_reward(env, inner, timestep)
            timestep = timestep._replace(
                reward=so_far.reward + timestep.reward, discount=so_far.discount * timestep.discount
            )
            is_legal = _is_legal(env.spec, timestep.observation.action_mask, action)
            stepped = inner, timestep, total, timestep.last() | ~is_legal
            return trees.select(is_done, carry, stepped), None

        zero, obs = jnp.float32(0), spaces.zeros(env.spec.observation)
        carry = state.inner, TimeStep(jnp.int8(0), zero, zero + 1, obs), zero, jnp.bool_(False)
        keys = jax.random.split(own_key(key), times)
        (inner, timestep, score, _), _ = jax.lax.scan(repeat, carry, keys)
        return state._replace(inner=inner, score=score), timestep

    def spec(inner: EnvSpec, own: Params) -> EnvSpec:
        if inner.time_limit is None or inner.observation.action_mask is not None:
            return inner
        return inner._replace(time_limit=math.ceil(inner.time_limit / times))

    def render(states: Sequence[PyTree]) -> Video:
        assert env.render
        frames, seconds = env.render(states)
        return Video(frames, seconds * times)

    return core.build(env._replace(render=env.render and render), init, step, spec, {})
