"""Copies and identifies the wrappers of any suite. An adapter never changes the user's objects."""

from typing import Any


def copy_with(env: Any, /, **attributes: Any) -> Any:
    """Returns a shallow copy of an env or a wrapper, with new values for some attributes."""
    # copy.copy recurses for ever through a wrapper's __getattr__.
    copy = object.__new__(type(env))
    vars(copy).update(vars(env), **attributes)
    return copy


def is_exactly(env: Any, package: str, *class_names: str) -> bool:
    """Returns whether an env's own class, not a base, is one of a package's. Imports nothing."""
    cls = type(env)
    return f"{cls.__module__}.".startswith(f"{package}.") and cls.__name__ in class_names
