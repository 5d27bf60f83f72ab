"""The layers of an env with gymnax's interface: its wrappers, and the env inside them."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
from gymnax.environments.environment import Environment

from shoal.blocks.errors import InputError
from shoal.envs.suites import attributes


def _held(env: Any) -> str | None:
    """The name of an attribute that holds another env, or None."""
    for name, value in vars(env).items():
        if hasattr(value, "step") and callable(getattr(value, "action_space", None)):
            return name
    return None


def defines(env: Any, *methods: str) -> bool:
    """Whether an env's class has one of these methods, other than from gymnax's base class."""
    return any(
        getattr(type(env), name, None) not in (None, vars(Environment)[name]) for name in methods
    )


def wrapped(env: Any) -> str | None:
    """The name of the attribute that holds the env inside a wrapper, or None for no wrapper."""
    is_env = defines(env, "reset_env", "step_env") and not defines(env, "reset", "step")
    return None if is_env else _held(env)


def all_of(env: Any) -> Iterator[Any]:
    """An env, and then each one that it wraps."""
    yield env
    if name := wrapped(env):
        yield from all_of(vars(env)[name])


def unjitted(env: Any, /, **changes: Any) -> Any:
    """A copy that is traced anew, in its caller's trace. Under jit, a copy may pass for the env."""
    changed = attributes.copy_with(env, **changes)
    for name in {"reset", "step"} - changes.keys():
        method = getattr(type(env), name, None)
        if isinstance(method, jax.stages.Wrapped):
            vars(changed)[name] = functools.partial(method.__wrapped__, changed)  # type: ignore[attr-defined]
    return changed


def rebuilt(env: Any, **methods: Any) -> Any:
    """A copy of all the layers, in which the innermost env has other methods."""
    name = wrapped(env)
    return unjitted(env, **({name: rebuilt(vars(env)[name], **methods)} if name else methods))


def without_own_jit(env: Any) -> Any:
    """An env without an attribute `step` or `reset` that only compiles its own method."""
    own = {
        name
        for name in ("reset", "step")
        if isinstance(method := vars(env).get(name), jax.stages.Wrapped)
        and getattr(method.__wrapped__, "__self__", None) is env  # type: ignore[attr-defined]
    }
    name = wrapped(env)
    inner = {name: without_own_jit(vars(env)[name])} if name else {}
    env = attributes.copy_with(env, **inner) if own or name else env
    for method in own:
        del vars(env)[method]
    return env


def check(env: Any) -> None:
    """Raises `InputError` if a layer would be skipped, or cannot be copied."""
    for layer in all_of(env):
        if "step" in vars(layer):
            raise InputError(
                f"This {type(layer).__name__} has had its `step` replaced, as wrappers do that "
                "batch an env. Shoal batches envs itself: leave such a wrapper out, and write "
                "any other as a class with a method `step`."
            )
    inner = vars(layer).get(_held(layer) or "")
    if inner is not None and not hasattr(type(layer), "step") and defines(inner, "reset", "step"):
        raise InputError(
            f"{type(layer).__name__} wraps step_env or reset_env, which would skip the "
            f"{type(inner).__name__} inside it. Give it the methods step and reset instead."
        )
