"""EnvPool's simulators. EnvPool is an extra, and is imported only when one is asked for."""

import functools
import warnings
from typing import Any

import jax
import numpy as np
from dm_env import specs

from shoal.blocks.errors import InputError
from shoal.blocks.types import HostEnv, Pool, PoolStep
from shoal.envs import gymnasium_spaces, pools, recipes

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
# EnvPool's stand-in for no time limit.
_NEVER = 2**31 - 1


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


def _make(env_id: str, is_atari: bool, **options: Any) -> HostEnv:
    _check(options)
    described = _describe(env_id, **options)
    if described.config.max_num_players > 1:
        raise InputError(f"envpool:{env_id} has several players, and Shoal trains one.")
    limit = described.config.max_episode_steps
    spec, observe, act = gymnasium_spaces.translate(
        described.gymnasium_observation_space,
        described.gymnasium_action_space,
        limit if limit < _NEVER else None,
    )
    if env_id.startswith(_SYMBOLIC):
        plain = jax.tree.map(lambda x: specs.Array(x.shape, x.dtype), spec.observation)
        spec = spec._replace(observation=plain)

    def open_pool(keys: np.ndarray, threads: int) -> Pool:
        size = len(keys)
        pool = _envpool().make_gymnasium(
            env_id, num_envs=size, num_threads=min(threads, size), seed=pools.seeds(keys), **options
        )

        def advance(actions: np.ndarray, rows: np.ndarray) -> PoolStep:
            actions = act(actions)
            raw, reward, terminated, truncated, info = pool.step(actions, rows)
            obs = next_obs = observe(raw)
            last = terminated | truncated
            if last.any():
                # A finished env spends its next step on starting again, so that is taken now.
                # `reset` would do no better: after a lost life it starts a whole new game.
                starts = pool.step(actions[last], rows[last])[0]
                obs = pools.with_rows(obs, last, observe(starts))
            step = pools.plain_step(obs, reward, terminated, last, next_obs)
            if is_atari:
                over = (info["terminated"] != 0) | truncated
                return step._replace(score=info["reward"], over=over)
            return step

        def step(_: np.ndarray, actions: np.ndarray, live: np.ndarray | None) -> PoolStep:
            if live is None:
                return advance(actions, pool.all_env_ids)
            rows = np.flatnonzero(live)
            return pools.spread(advance(actions[rows], rows), live)

        return Pool(observe(pool.reset()[0]), step, pool.close)

    return HostEnv(spec, open_pool)


def recipe(env_id: str) -> recipes.Recipe:
    """The recipe for a task. Its settings have EnvPool's own names."""
    config = _describe(env_id).config._asdict()
    is_atari = "episodic_life" in config and "noop_max" in config
    own = _ATARI if is_atari else {}
    arguments = {
        name: value
        for name, value in (config | own).items()
        if name not in _NOT_SETTINGS and isinstance(value, bool | int | float | str)
    }
    build = functools.partial(_make, env_id, is_atari, **own)
    return recipes.Recipe(f"envpool:{env_id}", build, arguments, family="atari" * is_atari)
