"""EnvPool's simulators. EnvPool is an extra, and is imported only when one is asked for."""

import functools
import warnings
from typing import Any

import jax
import numpy as np
from dm_env import specs

from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, HostEnv, Observation, Pool, PoolStep
from shoal.envs import factories, native
from shoal.envs.host import pools
from shoal.envs.suites import gym_spaces
from shoal.envs.suites.envpool import time_limits

# These describe the pool, or name the task. The rest of a task's options are its settings.
_NOT_SETTINGS = (
    *("num_envs", "batch_size", "num_threads", "max_num_players", "thread_affinity_offset"),
    *("base_path", "seed", "env_seed", "gym_reset_return_info", "task", "task_name"),
    "zero_discount_on_life_loss",
)
_ATARI = {"episodic_life": True, "reward_clip": True}
_AT_LEAST_ONE = (
    *("frame_skip", "img_height", "img_width", "max_episode_steps", "noop_max", "stack_num"),
)
# These declare their small codes as bytes that reach 255, which would pass for pixels.
_SYMBOLIC = ("MiniGrid", "BabyAI")
_MASK = "legal_action_mask"


def _envpool() -> Any:
    try:
        import envpool
    except ImportError as error:
        raise InputError(
            f"EnvPool's envs need {error.name}. Install the extra, with: "
            'pip install "shoal-rl[envpool]"'
        ) from None
    # Its spaces have float64 bounds on float32 arrays, and are made in actors' threads too.
    warnings.filterwarnings("ignore", ".*Box (low|high)'s precision lowered")
    return envpool


def ids() -> list[str]:
    return _envpool().list_all_envs()


def _check(options: dict[str, Any]) -> None:
    """EnvPool checks none of these, and would crash the process."""
    for name in _AT_LEAST_ONE:
        if options.get(name, 1) < 1:
            raise InputError(f"env.{name} = {options[name]} must be at least 1.")
    if not 0 <= (sticky := options.get("repeat_action_probability", 0)) <= 1:
        raise InputError(f"env.repeat_action_probability = {sticky} must be from 0 to 1.")


def _describe(env_id: str, **options: Any) -> Any:
    try:
        return _envpool().make_spec(env_id, **options)
    except (ImportError, RuntimeError) as error:
        raise InputError(f"envpool:{env_id} cannot be made: {error}") from None


def _spec(env_id: str, described: Any, time_limit: int | None) -> EnvSpec:
    in_info = described.state_array_spec.get(f"info:{_MASK}")
    spec = gym_spaces.make_spec(
        described.gymnasium_observation_space,
        described.gymnasium_action_space,
        time_limit,
        in_info and np.ones([size for size in in_info.shape if size != -1], bool),
    )
    if not env_id.startswith(_SYMBOLIC):
        return spec

    def as_codes(leaf: specs.Array) -> specs.Array:
        return specs.Array(leaf.shape, leaf.dtype) if spaces.is_pixels(leaf) else leaf

    codes = jax.tree.map(as_codes, spec.observation)
    return spec._replace(observation=codes, native_observation=codes)


def _make(env_id: str, is_atari: bool, **options: Any) -> HostEnv:
    _check(options)
    described = _describe(env_id, **options)
    if described.config.max_num_players > 1:
        raise InputError(f"envpool:{env_id} has several players, and Shoal trains one.")
    limit = time_limits.limit(env_id, described, _describe(env_id).config.max_episode_steps)
    spec = _spec(env_id, described, limit.steps)
    convert = native.features_converter(spec)

    def observe(raw: Any, info: dict[str, Any]) -> Observation:
        features, mask = native.to_observation(raw) if isinstance(raw, dict) else (raw, None)
        mask = info.get(_MASK) if mask is None else mask
        if mask is None:
            return Observation(convert(features))
        return Observation(convert(features), native.to_agent_mask(spec, mask, mask.shape[:1]))

    def open_pool(keys: np.ndarray, threads: int) -> Pool:
        size = len(keys)
        pool = _envpool().make_gymnasium(
            env_id, num_envs=size, num_threads=min(threads, size), seed=pools.seeds(keys), **options
        )

        def restart(actions: np.ndarray, rows: np.ndarray) -> Observation:
            if limit.endings:  # EnvPool may not know that these episodes are over.
                return observe(*pool.reset(rows))
            # A finished env spends its next step on starting again, so that is taken now.
            # `reset` would do no better: after a lost life it starts a whole new game.
            raw, *_, info = pool.step(actions, rows)
            return observe(raw, info)

        def advance(actions: np.ndarray, rows: np.ndarray) -> PoolStep:
            actions = native.to_env_action(spec, actions)
            raw, reward, terminated, truncated, info = pool.step(actions, rows)
            if limit.endings:
                elapsed = info["elapsed_step"]
                terminated, truncated = limit.endings(raw, reward, terminated, truncated, elapsed)
            obs = next_obs = observe(raw, info)
            last = terminated | truncated
            if last.any():
                obs = pools.with_rows(obs, last, restart(actions[last], rows[last]))
            step = pools.plain_step(obs, reward, terminated, last, next_obs)
            if is_atari:
                over = (info["terminated"] != 0) | truncated
                return step._replace(score=info["reward"], over=over)
            return step

        def step(_: np.ndarray, actions: np.ndarray, live: np.ndarray | None) -> PoolStep:
            if live is None:
                return advance(actions, pool.all_env_ids)
            rows = np.flatnonzero(live)
            return pools.expand_live_rows(advance(actions[rows], rows), live)

        return Pool(observe(*pool.reset()), step, pool.close)

    return HostEnv(spec, open_pool)


def factory(env_id: str) -> factories.EnvFactory:
    """The factory for a task. Its settings have EnvPool's own names."""
    config = _describe(env_id).config._asdict()
    is_atari = "episodic_life" in config and "noop_max" in config
    own = _ATARI if is_atari else {}
    arguments = {
        name: value
        for name, value in (config | own).items()
        if name not in _NOT_SETTINGS and isinstance(value, bool | int | float | str)
    }
    build = functools.partial(_make, env_id, is_atari, **own)
    return factories.EnvFactory(f"envpool:{env_id}", build, arguments, family="atari" * is_atari)
