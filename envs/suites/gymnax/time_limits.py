"""Finds the time limits of an env with gymnax's interface by their names, and extends them."""

from collections.abc import Callable
from typing import Any

import jax

from shoal.envs import parameters
from shoal.envs.suites.gymnax import layers

# `horizon` is left out, because it may be the natural end of the task.
_LIMIT_NAMES = (
    *("max_steps_in_episode", "max_timesteps", "max_episode_steps", "max_steps", "time_limit"),
    *("episode_length", "max_episode_length"),
)


def extend_in_fields(fields: dict[Any, Any], extend: Callable[[Any], Any]) -> dict[Any, Any]:
    """Returns only the fields that are or contain a time limit, with `extend` applied to each."""
    changed = {}
    for name, value in fields.items():
        if name in _LIMIT_NAMES and isinstance(value, int | float | jax.Array):
            changed[name] = extend(value)
        elif type(value) is tuple and (inner := extend_in_fields(dict(enumerate(value)), extend)):
            changed[name] = tuple(inner.get(i, part) for i, part in enumerate(value))
        elif inner := extend_in_fields(parameters.fields(value), extend):
            changed[name] = parameters.replace(value, **inner)
    return changed


def extend_in_env(env: Any, extend: Callable[[Any], Any]) -> Any:
    """Returns a copy with the limits in all layers' attributes extended, or `env` if none."""
    class_limits = {name: getattr(type(env), name, None) for name in _LIMIT_NAMES}
    changed, name = extend_in_fields(class_limits | vars(env), extend), layers.inner_name(env)
    if name and (inner := extend_in_env(vars(env)[name], extend)) is not vars(env)[name]:
        changed[name] = inner
    return layers.unjitted_copy(env, **changed) if changed else env
