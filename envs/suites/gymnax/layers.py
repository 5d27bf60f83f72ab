"""Walks and copies the layers of a gymnax env: its wrappers, and the base env inside them."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
from gymnax.environments.environment import Environment

from shoal.blocks.errors import InputError
from shoal.envs.suites import wrappers


def _env_attribute(env: Any) -> str | None:
    """Returns the name of an attribute that holds another env, or None."""
    for name, value in vars(env).items():
        if hasattr(value, "step") and callable(getattr(value, "action_space", None)):
            return name
    return None


def defines(env: Any, *methods: str) -> bool:
    """Returns whether an env's class has any of these methods, except from gymnax's base class."""
    return any(
        getattr(type(env), name, None) not in (None, vars(Environment)[name]) for name in methods
    )


def inner_name(env: Any) -> str | None:
    """Returns the name of the attribute with a wrapper's inner env, or None for a base env."""
    is_base = defines(env, "reset_env", "step_env") and not defines(env, "reset", "step")
    return None if is_base else _env_attribute(env)


def walk(env: Any) -> Iterator[Any]:
    """Yields an env's wrappers from the outside in, and then the base env."""
    yield env
    if name := inner_name(env):
        yield from walk(vars(env)[name])


def unjitted_copy(env: Any, /, **attributes: Any) -> Any:
    """Returns a copy with new attributes, whose `reset` and `step` are not jitted.

    gymnax jits those with the env as a static argument, and jit's cache could mistake the copy for
    the original.
    """
    copy = wrappers.copy_with(env, **attributes)
    for name in {"reset", "step"} - attributes.keys():
        method = getattr(type(env), name, None)
        if isinstance(method, jax.stages.Wrapped):
            vars(copy)[name] = functools.partial(method.__wrapped__, copy)  # type: ignore[attr-defined]
    return copy


def replace_base_methods(env: Any, **methods: Any) -> Any:
    """Returns an unjitted copy of all the layers, in which the base env has these methods."""
    if name := inner_name(env):
        return unjitted_copy(env, **{name: replace_base_methods(vars(env)[name], **methods)})
    return unjitted_copy(env, **methods)


def remove_instance_jit(env: Any) -> Any:
    """Returns the env with any `self.step = jax.jit(self.step)` undone, and likewise `reset`."""
    jitted = {
        name
        for name in ("reset", "step")
        if isinstance(method := vars(env).get(name), jax.stages.Wrapped)
        and getattr(method.__wrapped__, "__self__", None) is env  # type: ignore[attr-defined]
    }
    name = inner_name(env)
    inner = {name: remove_instance_jit(vars(env)[name])} if name else {}
    env = wrappers.copy_with(env, **inner) if jitted or name else env
    for method in jitted:
        del vars(env)[method]
    return env


def check_supported(env: Any) -> None:
    """Raises `InputError` if a layer cannot be copied, or would be skipped by a step."""
    for layer in walk(env):
        if "step" in vars(layer):
            raise InputError(
                f"This {type(layer).__name__} has had its `step` replaced, as wrappers do that "
                "batch an env. Shoal batches envs itself: leave such a wrapper out, and write "
                "any other as a class with a method `step`."
            )
    *_, base = walk(env)
    inner = vars(base).get(_env_attribute(base) or "")
    if inner is not None and not hasattr(type(base), "step") and defines(inner, "reset", "step"):
        raise InputError(
            f"{type(base).__name__} wraps step_env or reset_env, which would skip the "
            f"{type(inner).__name__} inside it. Give it the methods step and reset instead."
        )
