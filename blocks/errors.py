"""The errors that stand for a user's mistake."""

import difflib
from collections.abc import Iterable

__all__ = ["ActionSpaceError", "InputError"]


class InputError(ValueError):
    """Bad input. The message names the cause, and the binaries show it with no traceback."""


class ActionSpaceError(InputError):
    """An agent `needs` one kind of action, and the env `has` another."""

    def __init__(self, needs: str, has: str) -> None:
        super().__init__(needs, has)
        self.needs, self.has = needs, has

    def __str__(self) -> str:
        return f"This agent needs {self.needs}, but the env has {self.has}."


def did_you_mean(name: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """A sentence that suggests the known name nearest to `name`.

    Args:
      name: what the user typed.
      known: the valid names.
      otherwise: the sentence for when none is near. By default it lists them all.
    """
    by_folded = {option.casefold(): option for option in known}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return otherwise or f"Choose from: {', '.join(by_folded.values())}."
