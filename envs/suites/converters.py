"""The wrappers with which gymnax, Jumanji and Brax give their envs another suite's interface.

Several of them lose the final observation, or report a time limit as a termination, and all are
slower than the env inside. So Shoal trains on that env.
"""

import functools
from typing import Any

from shoal.envs.suites import attributes


def _is(env: Any, package: str, *names: str) -> bool:
    return type(env).__module__.split(".")[0] == package and type(env).__name__ in names


def unwrap(env: Any, params: Any) -> tuple[Any, Any]:
    """Returns the env inside such a wrapper, and its gymnax parameters; or else the arguments."""
    if _is(env, "gymnax", "GymnaxToGymWrapper", "GymnaxToVectorGymWrapper"):
        inner = env._env
        if hasattr(env, "num_envs"):  # It has replaced these two with batched ones.
            inner = attributes.copy_with(inner)
            del inner.reset, inner.step
        return inner, env.env_params
    if _is(env, "gymnax", "GymnaxToBraxWrapper"):
        return env.env, params
    if (
        _is(env, "gymnax", "GymnaxToDmEnvWrapper")
        or _is(env, "jumanji", "JumanjiToGymWrapper", "JumanjiToDMEnvWrapper")
        or _is(env, "brax", "GymWrapper", "VectorGymWrapper", "DmEnvWrapper")
    ):
        return env._env, params
    return env, params


def _gymnax_step(env: Any, action: Any) -> tuple[Any, ...]:
    obs, *outcome, info = type(env).step(env, action)
    return info.get("final_observation", obs), *outcome, info


def _jumanji_step(env: Any, action: Any) -> tuple[Any, ...]:
    obs, reward, terminated, last, info = type(env).step(env, action)
    limit, count = getattr(env._env, "time_limit", None), getattr(env._state, "step_count", None)
    is_late = limit is not None and count is not None and count >= limit
    return obs, reward, terminated and not is_late, last, info


def mend_endings(env: Any) -> None:
    """Mends such a Gymnasium env in place, if it is a subclass or is inside other wrappers."""
    bases = {cls.__name__ for cls in type(env).__mro__}
    if "GymnaxToGymWrapper" in bases:
        env.step = functools.partial(_gymnax_step, env)
    elif "JumanjiToGymWrapper" in bases:
        env.step = functools.partial(_jumanji_step, env)
