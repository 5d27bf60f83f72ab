"""Handles the wrappers with which gymnax, Jumanji and Brax give their envs another interface.

Several of these converters lose the final observation or report a time limit as a termination, and
all are slower than the env inside. So Shoal trains on the inner env wherever it can.
"""

import functools
from typing import Any

from shoal.envs.suites.wrappers import copy_with, is_exactly


def unwrap(env: Any, params: Any) -> tuple[Any, Any]:
    """Returns the env inside a converter and its gymnax parameters, or else the arguments."""
    if is_exactly(env, "gymnax", "GymnaxToGymWrapper", "GymnaxToVectorGymWrapper"):
        inner = env._env
        if hasattr(env, "num_envs"):  # The vector wrapper replaces both methods with batched ones.
            inner = copy_with(inner)
            del inner.reset, inner.step
        return inner, env.env_params
    if is_exactly(env, "gymnax", "GymnaxToBraxWrapper"):
        return env.env, params
    if (
        is_exactly(env, "gymnax", "GymnaxToDmEnvWrapper")
        or is_exactly(env, "jumanji", "JumanjiToGymWrapper", "JumanjiToDMEnvWrapper")
        or is_exactly(env, "brax", "GymWrapper", "VectorGymWrapper", "DmEnvWrapper")
    ):
        return env._env, params
    return env, params


def _gymnax_step(env: Any, action: Any) -> tuple[Any, ...]:
    """Steps a GymnaxToGymWrapper, and returns the observation from before its automatic reset."""
    obs, *outcome, info = type(env).step(env, action)
    return info.get("final_observation", obs), *outcome, info


def _jumanji_step(env: Any, action: Any) -> tuple[Any, ...]:
    """Steps a JumanjiToGymWrapper, without reporting its time limit as a termination."""
    obs, reward, terminated, last, info = type(env).step(env, action)
    limit, count = getattr(env._env, "time_limit", None), getattr(env._state, "step_count", None)
    at_limit = limit is not None and count is not None and count >= limit
    return obs, reward, terminated and not at_limit, last, info


def fix_episode_ends(env: Any) -> None:
    """Patches a converter to Gymnasium that `unwrap` leaves, being subclassed or wrapped."""
    bases = {cls.__name__ for cls in type(env).__mro__}
    if "GymnaxToGymWrapper" in bases:
        env.step = functools.partial(_gymnax_step, env)
    elif "JumanjiToGymWrapper" in bases:
        env.step = functools.partial(_jumanji_step, env)
