"""Gymnasium's envs and vector envs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from shoal.blocks import trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import HostEnv, Pool, PoolStep
from shoal.envs import gymnasium_spaces, pools, recipes
from shoal.envs.gymnasium_spaces import Translation


def ids() -> list[str]:
    return list(gymnasium.registry)


def _make(env_id: str, **arguments: Any) -> gymnasium.Env:
    try:
        return gymnasium.make(env_id, disable_env_checker=True, **arguments)
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"gymnasium:{env_id} cannot be made: {error}") from None


def recipe(env_id: str) -> recipes.Recipe:
    """The recipe for a registered id. Its settings are its class's simple arguments."""
    example = _make(env_id)
    example.close()
    registered = gymnasium.spec(env_id)
    arguments = recipes.simple_arguments(type(example.unwrapped))
    arguments |= {name: v for name, v in registered.kwargs.items() if name in arguments}
    arguments.pop("render_mode", None)
    arguments["max_episode_steps"] = registered.max_episode_steps

    def build(**chosen: Any) -> HostEnv:
        make = functools.partial(_make, env_id, **chosen)
        return adapt(make(), make)

    return recipes.Recipe(f"gymnasium:{env_id}", build, arguments)


def _pool(envs: VectorEnv, translation: Translation, keys: np.ndarray) -> Pool:
    _, observe, act = translation
    resets_at_once = envs.metadata["autoreset_mode"] == AutoresetMode.SAME_STEP

    def step(_: np.ndarray, actions: np.ndarray, live: np.ndarray | None) -> PoolStep:
        raw, reward, terminated, truncated, info = envs.step(act(actions))
        obs = next_obs = observe(raw)
        last = np.logical_or(terminated, truncated)
        if last.any() and resets_at_once:
            finals = map(observe, info["final_obs"][last])
            next_obs = pools.with_rows(obs, last, jax.tree.map(lambda *x: np.stack(x), *finals))
        elif last.any():
            # Left alone, a finished env would spend its next step on a reset, or never have one.
            next_obs = jax.tree.map(np.array, next_obs)
            starts = observe(envs.reset(options={"reset_mask": last.copy()})[0])
            obs = pools.with_rows(next_obs, last, trees.take(starts, last))
        return pools.plain_step(obs, reward, terminated, last, next_obs)

    seeds: Any = pools.seeds(keys)
    return Pool(observe(envs.reset(seed=seeds)[0]), step, envs.close)


def _check_vector(envs: VectorEnv) -> None:
    if not isinstance(envs.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        raise InputError(
            f"{type(envs.unwrapped).__name__} cannot seed and reset its envs one by one. Use a "
            'SyncVectorEnv or an AsyncVectorEnv, as make_vec gives with vectorization_mode="sync".'
        )
    is_late = envs.metadata["autoreset_mode"] == AutoresetMode.NEXT_STEP
    if is_late and not getattr(envs, "shared_memory", True):
        raise InputError(
            "With shared_memory=False, an AsyncVectorEnv resets on the step after an episode even "
            "if it has been reset. Give it autoreset_mode=AutoresetMode.DISABLED."
        )
    if envs is not envs.unwrapped:
        raise InputError(
            f"The vector wrapper {type(envs).__name__} would mix the runs that share it, and hide "
            "final observations. Wrap each single env instead."
        )


def adapt(example: Any, make: Callable[..., Any]) -> HostEnv:
    """An env or a vector env, which is closed, given a function that makes more like it.

    One that makes vector envs is given `num_envs`, if it takes that.
    """
    is_vector = isinstance(example, VectorEnv)
    try:
        if is_vector:
            _check_vector(example)
            shapes = example.single_observation_space, example.single_action_space
            described = example.get_attr("spec")[0]
        else:
            shapes, described = (example.observation_space, example.action_space), example.spec
    finally:
        example.close()
    translation = gymnasium_spaces.translate(*shapes, described and described.max_episode_steps)

    def open_pool(keys: np.ndarray, threads: int) -> Pool:
        if not is_vector:
            envs = SyncVectorEnv([make] * len(keys), autoreset_mode=AutoresetMode.DISABLED)
            return _pool(envs, translation, keys)
        if "num_envs" in inspect.signature(make).parameters:
            return _pool(make(num_envs=len(keys)), translation, keys)
        return pools.joined(lambda own: _pool(make(), translation, own), example.num_envs, keys)

    return HostEnv(translation.spec, open_pool)
