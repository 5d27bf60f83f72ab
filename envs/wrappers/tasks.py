"""Wrappers that change an env's rewards, or the ends of its episodes."""

from collections.abc import Callable
from typing import Any

import dm_env
import jax.numpy as jnp
from dm_env import TimeStep

from shoal.blocks.types import Array, Env, EnvSpec, Key, PyTree
from shoal.envs.wrappers import core
from shoal.envs.wrappers.core import Params


def map_reward(env: Env, function: Callable[[Array], Array]) -> Env:
    """Applies a function to the rewards that agents learn from. Reported returns do not change.

    Args:
      env: an env in JAX.
      function: maps a reward to another, as `jnp.sign` does.

    Returns:
      The wrapped env.
    """

    def after(key: Key, params: Params, memory: PyTree, timestep: TimeStep) -> Any:
        return memory, timestep._replace(reward=function(timestep.reward))

    return core.wrap(env, after=after)


def time_limit(env: Env, steps: int) -> Env:
    """Truncates episodes, which agents bootstrap through. Any limit of the env's own still applies.

    Args:
      env: an env in JAX.
      steps: the most steps in an episode. It becomes the parameter `time_limit`.

    Returns:
      The wrapped env.
    """

    def after(key: Key, params: Params, time: Array, timestep: TimeStep) -> Any:
        is_over = time + 1 >= params["time_limit"]
        step_type = jnp.where(is_over, dm_env.StepType.LAST, timestep.step_type)
        return time + 1, timestep._replace(step_type=step_type)

    def spec(inner: EnvSpec, params: Params) -> EnvSpec:
        core.check_count("time_limit", limit := params["time_limit"])
        return inner._replace(time_limit=min(inner.time_limit or limit, limit))

    def start(key: Key, params: Params, timestep: TimeStep) -> tuple[Array, TimeStep]:
        return jnp.int32(0), timestep

    return core.wrap(env, start=start, after=after, params={"time_limit": steps}, spec=spec)
