"""Converts EnvPool's tasks to `HostEnv`s. EnvPool is an extra, and is imported only when needed."""

import contextlib
import ctypes
import functools
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np
from dm_env import specs

from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, HostEnv, Observation, Pool, PoolStep, Video
from shoal.envs import factories, native, parameters
from shoal.envs.host import pools
from shoal.envs.suites import gym_spaces
from shoal.envs.suites.envpool import time_limits

# These options describe the pool or name the task. All others are the env's settings.
_NOT_SETTINGS = (
    *("num_envs", "batch_size", "num_threads", "max_num_players", "thread_affinity_offset"),
    *("base_path", "seed", "env_seed", "gym_reset_return_info", "task", "task_name"),
    "zero_discount_on_life_loss",
)
_ATARI_DEFAULTS = {"episodic_life": True, "reward_clip": True}
_POSITIVE_OPTIONS = (
    *("frame_skip", "img_height", "img_width", "max_episode_steps", "noop_max", "stack_num"),
)
# These tasks declare small integer codes as bytes up to 255, which would be mistaken for pixels.
_SYMBOLIC_TASKS = ("MiniGrid", "BabyAI")
_SECONDS_PER_STEP = 1 / 30
_MASK_KEY = "legal_action_mask"


def _import_envpool() -> Any:
    try:
        import envpool
    except ImportError as error:
        raise InputError(
            f"EnvPool's envs need {error.name}. Install the extra, with: "
            'pip install "shoal-rl[envpool]"'
        ) from None
    # Its spaces have float64 bounds on float32 arrays. They are also made in actors' threads, where
    # a temporary filter is not safe.
    warnings.filterwarnings("ignore", ".*Box (low|high)'s precision lowered")
    return envpool


def _expose_egl() -> None:
    """MuJoCo ends the process unless it finds EGL, which Linux's wheels have renamed."""
    for path in Path(_import_envpool().__file__).parents[1].glob("envpool.libs/libEGL*"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


def ids() -> list[str]:
    """Returns EnvPool's tasks."""
    return _import_envpool().list_all_envs()


def _check_options(options: dict[str, Any]) -> None:
    """Rejects the values that EnvPool does not check, and that would crash the process."""
    for name in _POSITIVE_OPTIONS:
        parameters.check_positive(name, options.get(name))
    if not 0 <= (sticky := options.get("repeat_action_probability", 0)) <= 1:
        raise InputError(f"env.repeat_action_probability = {sticky} must be from 0 to 1.")


def _task_spec(env_id: str, **options: Any) -> Any:
    """Returns EnvPool's own description of a task: its config, spaces and arrays."""
    try:
        return _import_envpool().make_spec(env_id, **options)
    except (ImportError, RuntimeError) as error:
        raise InputError(f"envpool:{env_id} cannot be made: {error}") from None


def _env_spec(env_id: str, task_spec: Any, time_limit: int | None) -> EnvSpec:
    info_mask = task_spec.state_array_spec.get(f"info:{_MASK_KEY}")
    spec = gym_spaces.make_spec(
        task_spec.gymnasium_observation_space,
        task_spec.gymnasium_action_space,
        time_limit,
        info_mask and np.ones([size for size in info_mask.shape if size != -1], bool),
    )
    if not env_id.startswith(_SYMBOLIC_TASKS):
        return spec

    def drop_pixel_bounds(leaf: specs.Array) -> specs.Array:
        return specs.Array(leaf.shape, leaf.dtype) if spaces.is_pixels(leaf) else leaf

    observation = jax.tree.map(drop_pixel_bounds, spec.observation)
    return spec._replace(observation=observation, native_observation=observation)


def _make(env_id: str, is_atari: bool, default_limit: int, /, **options: Any) -> HostEnv:
    _check_options(options)
    task_spec = _task_spec(env_id, **options)
    if task_spec.config.max_num_players > 1:
        raise InputError(f"envpool:{env_id} has several players, and Shoal trains one.")
    limit = time_limits.find(env_id, task_spec.config, default_limit)
    spec = _env_spec(env_id, task_spec, limit.steps)
    if is_atari:
        spec = native.with_frame_stack(spec, task_spec.config.stack_num)
    convert = native.features_converter(spec)

    def observe(raw: Any, info: dict[str, Any]) -> Observation:
        features, mask = native.to_observation(raw) if isinstance(raw, dict) else (raw, None)
        mask = info.get(_MASK_KEY) if mask is None else mask
        if mask is None:
            return Observation(convert(features))
        return Observation(convert(features), native.to_agent_mask(spec, mask, mask.shape[:1]))

    def make_native(keys: np.ndarray, threads: int, **more: Any) -> Any:
        sizes = {"num_envs": len(keys), "num_threads": min(threads, len(keys))}
        return _import_envpool().make_gymnasium(
            env_id, seed=pools.seeds(keys), **sizes, **options, **more
        )

    def to_pool(pool: Any, with_info: bool = False) -> Pool:
        def reset_rows(actions: np.ndarray, rows: np.ndarray) -> Observation:
            if limit.correct_flags:  # EnvPool may not know that these episodes are over.
                return observe(*pool.reset(rows))
            # A finished env spends its next step on a reset, so take that step now. Calling `reset`
            # would be wrong: after a lost life it starts a whole new game.
            raw, *_, info = pool.step(actions, rows)
            return observe(raw, info)

        def step_rows(actions: np.ndarray, rows: np.ndarray) -> PoolStep:
            actions = native.to_env_action(spec, actions)
            raw, reward, terminated, truncated, info = pool.step(actions, rows)
            if limit.correct_flags:
                terminated, truncated = limit.correct_flags(
                    raw, reward, terminated, truncated, info["elapsed_step"]
                )
            obs = next_obs = observe(raw, info)
            last = terminated | truncated
            if last.any():
                obs = pools.replace_rows(obs, last, reset_rows(actions[last], rows[last]))
            step = pools.make_step(obs, reward, terminated, last, next_obs)
            if with_info:
                infos = [pools.info_row(info, i) for i in range(len(rows))]
                step = step._replace(info=np.array(infos, object))
            if is_atari:  # Report whole games with unclipped rewards.
                game_over = (info["terminated"] != 0) | truncated
                return step._replace(score=info["reward"], over=game_over)
            return step

        def step(_: np.ndarray, actions: np.ndarray, live: np.ndarray | None) -> PoolStep:
            if live is None:
                return step_rows(actions, pool.all_env_ids)
            rows = np.flatnonzero(live)
            return pools.expand_live_rows(step_rows(actions[rows], rows), live)

        return Pool(observe(*pool.reset()), step, pool.close)

    def open_recording(keys: np.ndarray) -> tuple[Pool, Video]:
        _expose_egl()
        pool, config = make_native(keys, 1, render_mode="rgb_array"), task_spec.config
        # Atari shows 60 frames a second. EnvPool does not say how long other tasks' steps are.
        seconds = config.frame_skip / 60 if is_atari else _SECONDS_PER_STEP
        return pools.recording(to_pool(pool), lambda: pool.render()[0], seconds)

    def open_pool(keys: np.ndarray, threads: int, info: bool = False) -> Pool:
        return to_pool(make_native(keys, threads), info)

    return HostEnv(spec, open_pool, open_recording=open_recording)


def factory(env_id: str) -> factories.EnvFactory:
    """Returns the factory for a task. Its settings have EnvPool's own names."""
    config = _task_spec(env_id).config._asdict()
    is_atari = "episodic_life" in config and "noop_max" in config
    overrides = _ATARI_DEFAULTS if is_atari else {}
    arguments = {
        name: value
        for name, value in (config | overrides).items()
        if name not in _NOT_SETTINGS and isinstance(value, factories.SCALAR_TYPES)
    }
    build = functools.partial(_make, env_id, is_atari, config["max_episode_steps"], **overrides)
    family = "atari" if is_atari else ""
    return factories.EnvFactory(f"envpool:{env_id}", build, arguments, family=family)
