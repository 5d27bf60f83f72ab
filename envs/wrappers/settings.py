"""The wrappers that any env in JAX takes as settings, such as `env.frame_stack=4`."""

from collections.abc import Callable, Mapping
from typing import Any

from shoal.blocks.types import Env
from shoal.envs.wrappers import actions, observations, tasks

# From the inside out: each setting's default, which applies no wrapper, and its wrapper.
_WRAPPERS: dict[str, tuple[Any, Callable[[Env, Any], Env]]] = {
    "sticky_actions": (0.0, actions.sticky_actions),
    "action_repeat": (1, actions.action_repeat),
    "time_limit": (0, tasks.time_limit),
    "frame_stack": (1, observations.frame_stack),
    "previous_step": (False, lambda env, _: observations.previous_step(env)),
}
DEFAULTS = {name: default for name, (default, _) in _WRAPPERS.items()}
TRACED = ("sticky_actions", "time_limit")


def apply(env: Env, values: Mapping[str, Any]) -> Env:
    """Wraps an env in the wrappers that some settings name."""
    for name, (_, wrapper) in _WRAPPERS.items():
        env = wrapper(env, values[name]) if name in values else env
    return env
