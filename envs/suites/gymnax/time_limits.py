"""Finding the time limits of an env with gymnax's interface, and moving them later."""

from collections.abc import Callable
from typing import Any

import jax

from shoal.envs import parameters
from shoal.envs.suites.gymnax import layers

# The names that envs give their time limit. A `horizon` is left out: it may be the task's own end.
_LIMITS = (
    *("max_steps_in_episode", "max_timesteps", "max_episode_steps", "max_steps", "time_limit"),
    *("episode_length", "max_episode_length"),
)


def postponed(fields: dict[Any, Any], later: Callable[[Any], Any]) -> dict[Any, Any]:
    """Those of some fields that are time limits or hold one, with `later` limits."""
    changed = {}
    for name, value in fields.items():
        if name in _LIMITS and isinstance(value, int | float | jax.Array):
            changed[name] = later(value)
        elif type(value) is tuple and (inner := postponed(dict(enumerate(value)), later)):
            changed[name] = tuple(inner.get(i, part) for i, part in enumerate(value))
        elif inner := postponed(parameters.fields(value), later):
            changed[name] = parameters.replace(value, **inner)
    return changed


def with_later_limits(env: Any, later: Callable[[Any], Any]) -> Any:
    """A copy of all the layers with other limits among their attributes, or itself if none has."""
    of_class = {name: getattr(type(env), name, None) for name in _LIMITS}
    changed, name = postponed(of_class | vars(env), later), layers.wrapped(env)
    if name and (inner := with_later_limits(vars(env)[name], later)) is not vars(env)[name]:
        changed[name] = inner
    return layers.unjitted(env, **changed) if changed else env
