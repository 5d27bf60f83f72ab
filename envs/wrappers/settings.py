"""The wrappers that envs take as settings, such as `env.frame_stack=4`."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from shoal.blocks.errors import InputError
from shoal.blocks.types import Env
from shoal.envs.wrappers import actions, observations, tasks, variation


def _numbers_by_name(setting: str, text: str, form: str) -> dict[str, list[float]]:
    """Reads NAME:1:2+NAME:3:4."""
    parts = [part.split(":") for part in re.split(r"\+(?=[A-Za-z_])", text)]
    try:
        found = {name: [*map(float, numbers)] for name, *numbers in parts if numbers}
    except ValueError:
        found = {}
    if len(found) < len(parts):
        raise InputError(f"env.{setting} cannot be {text!r}. Write {form}, with + between names.")
    return found


def _randomize(env: Env, text: str) -> Env:
    return variation.randomize(env, _numbers_by_name("randomize", text, "NAME:LOW:HIGH"))


def _per_copy(env: Env, text: str) -> Env:
    return variation.per_copy(env, _numbers_by_name("per_copy", text, "NAME:A:B:C"))


# From the inside out: each setting's default, which applies no wrapper, and its wrapper.
_WRAPPERS: dict[str, tuple[Any, Callable[[Any, Any], Any]]] = {
    "randomize": ("none", _randomize),
    "per_copy": ("none", _per_copy),
    "sticky_actions": (0.0, actions.sticky_actions),
    "action_repeat": (1, actions.action_repeat),
    "time_limit": (0, tasks.time_limit),
    "frame_stack": (1, observations.frame_stack),
    "previous_step": (False, lambda env, _: observations.previous_step(env)),
    "critic_only": ("none", lambda env, text: observations.critic_only(env, *text.split("+"))),
}
DEFAULTS = {name: default for name, (default, _) in _WRAPPERS.items()}
TRACED = ("sticky_actions", "time_limit")
FOR_SIMULATORS = ("previous_step", "critic_only")


def apply(env: Any, values: Mapping[str, Any]) -> Any:
    """Wraps an env in the wrappers that some settings name."""
    for name, (_, wrapper) in _WRAPPERS.items():
        env = wrapper(env, values[name]) if name in values else env
    return env
