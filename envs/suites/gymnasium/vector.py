"""Gymnasium's vector envs, which come from a function that makes them."""

import contextlib
import inspect
import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, HostEnv, Observation, Pool, PoolStep
from shoal.envs import native
from shoal.envs.host import pools, seeding, simulators
from shoal.envs.suites.gymnasium import adapter


def _mode(envs: VectorEnv) -> AutoresetMode:
    # Vector envs of one class of env share their metadata, so it may tell of another's mode.
    own = getattr(envs.unwrapped, "autoreset_mode", None)
    return own or envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)


def _have(envs: VectorEnv, name: str) -> bool:
    """Whether the single envs have an attribute."""
    inner: Any = envs.unwrapped
    has_singles = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
    return has_singles and inner.call("has_wrapper_attr", name)[0]


def _attribute(envs: Any, name: str) -> Any:
    """The single envs' largest value of an attribute, or None."""
    return max(envs.unwrapped.get_attr(name)) if _have(envs, name) else None


def _masks(envs: Any, info: Any, by_method: bool) -> list[Any]:
    """Each env's mask from outside its observation, or None."""
    if by_method:
        return list(envs.unwrapped.call("action_masks"))
    if isinstance(info, list):
        return [one.get("action_mask") for one in info]
    present = info.get("_action_mask", ["action_mask" in info] * envs.num_envs)
    return [info["action_mask"][i] if has else None for i, has in enumerate(present)]


def _rows(raw: Any, masks: list[Any]) -> list[Observation]:
    rows = (jax.tree.map(lambda x, i=i: x[i], raw) for i in range(len(masks)))
    return list(map(adapter.split_mask, rows, masks))


def _as_simulator(envs: VectorEnv) -> simulators.Simulator:
    """The first env of a vector env. Any others take the same actions."""
    by_method = _have(envs, "action_masks")

    def observe(raw: Any, info: Any) -> Observation:
        return _rows(raw, _masks(envs, info, by_method))[0]

    def step(action: Any) -> tuple[Observation, Any, Any, Any]:
        raw, reward, terminated, truncated, info = envs.step(np.stack([action] * envs.num_envs))
        return observe(raw, info), reward[0], not terminated[0], terminated[0] or truncated[0]

    return simulators.Simulator(lambda seed: observe(*envs.reset(seed=seed)), step, envs.close)


def _in_processes(spec: EnvSpec, envs: Any, keys: np.ndarray) -> Pool:
    batcher, by_method = simulators.Batcher(spec), _have(envs, "action_masks")
    seeds: Any = pools.seeds(keys)

    def observe(raw: Any, info: Any) -> list[list[np.ndarray]]:
        return list(map(batcher.copy, _rows(raw, _masks(envs, info, by_method))))

    def step(_: np.ndarray, actions: np.ndarray, live: np.ndarray | None) -> PoolStep:
        raw, reward, terminated, truncated, info = envs.step(native.to_env_action(spec, actions))
        starts, last = observe(raw, info), np.logical_or(terminated, truncated)
        finals, ended = list(starts), np.flatnonzero(last)
        if ended.size and _mode(envs) == AutoresetMode.SAME_STEP:
            masks = _masks(envs, info["final_info"], by_method=False)
            for i in ended:
                finals[i] = batcher.copy(adapter.split_mask(info["final_obs"][i], masks[i]))
        elif ended.size:
            # Left alone, a finished env would spend its next step on a reset, or never have one.
            fresh = observe(*envs.reset(options={"reset_mask": last.copy()}))
            for i in ended:
                starts[i] = fresh[i]
        obs, next_obs = batcher.stack(starts), batcher.stack(finals)
        return pools.plain_step(obs, reward, terminated, last, next_obs)

    envs.set_attr("_seeding", [seeding.SeedOnArrival(seed) for seed in seeds])
    return Pool(batcher.stack(observe(*envs.reset(seed=seeds))), step, envs.close)


def _check(envs: VectorEnv, can_be_single: bool) -> None:
    name, mode = type(envs).__name__, _mode(envs)
    is_plain = type(envs) in (SyncVectorEnv, AsyncVectorEnv)
    if not (is_plain or can_be_single):
        raise InputError(
            f"A {name} of {envs.num_envs} envs would mix the runs that share it. Give its factory "
            "an argument `num_envs`, or wrap each single env instead."
        )
    if type(envs) is SyncVectorEnv:
        return
    if mode == AutoresetMode.SAME_STEP and (not is_plain or _have(envs, "action_masks")):
        hidden = "masks" if is_plain else "observations"
        raise InputError(
            f"With SAME_STEP, this {name} hides its final {hidden}. Give it "
            "autoreset_mode=AutoresetMode.NEXT_STEP."
        )
    if mode == AutoresetMode.NEXT_STEP and not getattr(envs.unwrapped, "shared_memory", True):
        raise InputError(
            "With shared_memory=False, an AsyncVectorEnv resets on the step after an episode even "
            "if it has been reset. Give it autoreset_mode=AutoresetMode.DISABLED."
        )


def _describe(envs: VectorEnv) -> adapter.Traits:
    if type(envs) is SyncVectorEnv:
        return adapter.describe(envs.envs[0])
    limit = _attribute(envs, "_max_episode_steps") or getattr(envs, "max_episode_steps", None)
    shapes = envs.single_observation_space, envs.single_action_space
    return adapter.Traits(adapter.probe(_as_simulator(envs), *shapes, limit))


def adapt(example: VectorEnv, make: Callable[..., Any]) -> HostEnv:
    """A vector env, which is closed, given a function that makes more like it.

    The function is given `num_envs`, if it takes that. Vector wrappers would mix the runs that
    share them, so then each env gets a vector env of its own.
    """
    is_sizable, kind = "num_envs" in inspect.signature(make).parameters, type(example)
    with contextlib.closing(example):
        _check(example, is_sizable or example.num_envs == 1)
        traits, inside = _describe(example), _attribute(example, "_update_running_mean")
    spec = traits.spec

    def sized(num_envs: int) -> Any:
        return make(num_envs=num_envs) if is_sizable else make()

    def in_processes(keys: np.ndarray) -> Pool:
        return _in_processes(spec, sized(len(keys)), keys)

    def open_pool(keys: np.ndarray, threads: int) -> Pool:
        if kind is AsyncVectorEnv:
            return pools.joined(in_processes, len(keys) if is_sizable else example.num_envs, keys)
        if kind is SyncVectorEnv:
            singles = (env for _ in itertools.count() for env in sized(len(keys)).envs)
            return adapter.pool(traits, singles.__next__, keys)
        return simulators.pool(spec, lambda _: _as_simulator(sized(1)), keys)

    normalizes = bool(inside) or adapter.has_running_statistics(example)
    return HostEnv(spec, open_pool, normalizes)
