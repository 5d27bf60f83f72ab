"""Converts Gymnasium's vector envs to `HostEnv`s, given a function that makes them."""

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


def _autoreset_mode(envs: VectorEnv) -> AutoresetMode:
    # Vector envs over one class of env share their metadata, which may hold another's mode.
    mode = getattr(envs.unwrapped, "autoreset_mode", None)
    return mode or envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)


def _sub_envs_have(envs: VectorEnv, name: str) -> bool:
    """Whether the sub-environments have an attribute."""
    inner: Any = envs.unwrapped
    has_sub_envs = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
    return has_sub_envs and inner.call("has_wrapper_attr", name)[0]


def _max_attribute(envs: Any, name: str) -> Any:
    """Returns the largest value of an attribute among the sub-environments, or None."""
    return max(envs.unwrapped.get_attr(name)) if _sub_envs_have(envs, name) else None


def _masks(envs: Any, info: Any, has_mask_method: bool) -> list[Any]:
    """Returns each env's mask from `action_masks()` or from `info`, or None where it has none."""
    if has_mask_method:
        return list(envs.unwrapped.call("action_masks"))
    if isinstance(info, list):
        return [env_info.get("action_mask") for env_info in info]
    present = info.get("_action_mask", ["action_mask" in info] * envs.num_envs)
    return [info["action_mask"][i] if has_mask else None for i, has_mask in enumerate(present)]


def _unbatch(raw: Any, masks: list[Any]) -> list[Observation]:
    rows = (jax.tree.map(lambda x, i=i: x[i], raw) for i in range(len(masks)))
    return list(map(adapter.with_mask, rows, masks))


def _to_simulator(envs: VectorEnv) -> simulators.Simulator:
    """Wraps the first env of a vector env. Any others take the same actions, and are ignored."""
    has_mask_method = _sub_envs_have(envs, "action_masks")

    def observe(raw: Any, info: Any) -> Observation:
        return _unbatch(raw, _masks(envs, info, has_mask_method))[0]

    def step(action: Any) -> tuple[Observation, Any, Any, Any, Any]:
        raw, reward, terminated, truncated, info = envs.step(np.stack([action] * envs.num_envs))
        last = terminated[0] or truncated[0]
        return observe(raw, info), reward[0], not terminated[0], last, pools.info_row(info, 0)

    return simulators.Simulator(lambda seed: observe(*envs.reset(seed=seed)), step, envs.close)


def _async_pool(spec: EnvSpec, envs: Any, keys: np.ndarray, with_info: bool) -> Pool:
    """Returns a pool over an AsyncVectorEnv, which has an env for each key."""
    batcher, has_mask_method = simulators.Batcher(spec), _sub_envs_have(envs, "action_masks")
    seeds: Any = pools.seeds(keys)

    def observe(raw: Any, info: Any) -> list[list[np.ndarray]]:
        return list(map(batcher.copy, _unbatch(raw, _masks(envs, info, has_mask_method))))

    def step(_: np.ndarray, actions: np.ndarray, live: np.ndarray | None) -> PoolStep:
        raw, reward, terminated, truncated, info = envs.step(native.to_env_action(spec, actions))
        obs, last = observe(raw, info), np.logical_or(terminated, truncated)
        next_obs, ended = list(obs), np.flatnonzero(last)
        if ended.size and _autoreset_mode(envs) == AutoresetMode.SAME_STEP:
            masks = _masks(envs, info["final_info"], has_mask_method=False)
            for i in ended:
                next_obs[i] = batcher.copy(adapter.with_mask(info["final_obs"][i], masks[i]))
        elif ended.size:
            # Left alone, a finished env would spend its next step on a reset, or never reset.
            after_reset = observe(*envs.reset(options={"reset_mask": last.copy()}))
            for i in ended:
                obs[i] = after_reset[i]
        result = pools.make_step(
            batcher.stack(obs), reward, terminated, last, batcher.stack(next_obs)
        )
        if not with_info:
            return result
        # With SAME_STEP, the rest of a finished env's `info` is from its reset.
        rows = (pools.info_row(info, i) for i in range(len(last)))
        return result._replace(info=np.array([row.get("final_info", row) for row in rows], object))

    envs.set_attr("_seeding", [seeding.SeedOnUnpickle(seed) for seed in seeds])
    return Pool(batcher.stack(observe(*envs.reset(seed=seeds))), step, envs.close)


def _check_supported(envs: VectorEnv, can_have_one_env: bool) -> None:
    name, mode = type(envs).__name__, _autoreset_mode(envs)
    is_plain = type(envs) in (SyncVectorEnv, AsyncVectorEnv)
    if not (is_plain or can_have_one_env):
        raise InputError(
            f"A {name} of {envs.num_envs} envs would mix the runs that share it. Give its factory "
            "an argument `num_envs`, or wrap each single env instead."
        )
    if type(envs) is SyncVectorEnv:
        return
    if mode == AutoresetMode.SAME_STEP and (not is_plain or _sub_envs_have(envs, "action_masks")):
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


def _probe(envs: VectorEnv) -> adapter.EnvInfo:
    if type(envs) is SyncVectorEnv:
        return adapter.probe(envs.envs[0])
    limit = _max_attribute(envs, "_max_episode_steps") or getattr(envs, "max_episode_steps", None)
    spec = adapter.probe_spec(
        _to_simulator(envs), envs.single_observation_space, envs.single_action_space, limit
    )
    return adapter.EnvInfo(spec)


def adapt(example: VectorEnv, make: Callable[..., Any]) -> HostEnv:
    """Converts a vector env to a `HostEnv`.

    An AsyncVectorEnv steps in its own processes. A SyncVectorEnv is taken apart into its single
    envs. Any other vector env or vector wrapper could mix the data of the runs that share it, so
    each env then gets a vector env of size one.

    Args:
      example: a vector env to probe. It is closed afterwards.
      make: makes more like it. It is passed `num_envs` if it has that argument.

    Returns:
      The `HostEnv`.
    """
    takes_num_envs, cls = "num_envs" in inspect.signature(make).parameters, type(example)
    with contextlib.closing(example):
        _check_supported(example, takes_num_envs or example.num_envs == 1)
        probed = _probe(example)
        sub_envs_normalize = bool(_max_attribute(example, "_update_running_mean"))

    def make_vector(num_envs: int) -> Any:
        return make(num_envs=num_envs) if takes_num_envs else make()

    def open_pool(keys: np.ndarray, threads: int, info: bool = False) -> Pool:
        if cls is AsyncVectorEnv:
            size = len(keys) if takes_num_envs else example.num_envs
            return pools.concatenate(
                lambda some: _async_pool(probed.spec, make_vector(len(some)), some, info),
                size,
                keys,
            )
        if cls is SyncVectorEnv:
            sub_envs = (env for _ in itertools.count() for env in make_vector(len(keys)).envs)
            return adapter.open_pool(probed, sub_envs.__next__, keys, with_info=info)
        return simulators.open_pool(
            probed.spec, lambda _: _to_simulator(make_vector(1)), keys, info=info
        )

    normalizes = sub_envs_normalize or adapter.has_running_statistics(example)
    recorder = None
    if cls is SyncVectorEnv:
        recorder = adapter.recorder(example.envs[0], probed, lambda: make_vector(1).envs[0])  # type: ignore[attr-defined]
    return HostEnv(probed.spec, open_pool, normalizes, recorder)
