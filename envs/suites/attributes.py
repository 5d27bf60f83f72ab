"""Copying an env with changed attributes."""

from typing import Any


def copy_with(env: Any, /, **attributes: Any) -> Any:
    """A shallow copy of an env or a wrapper, with other values for some of its attributes."""
    # copy.copy recurses for ever through a wrapper's __getattr__.
    changed = object.__new__(type(env))
    vars(changed).update(vars(env), **attributes)
    return changed
