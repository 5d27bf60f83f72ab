"""The errors that report a user's mistake."""

import difflib
from collections.abc import Iterable

__all__ = ["ActionSpaceError", "InputError"]


class InputError(ValueError):
    """Bad input. The message names the cause, and the binaries show it with no traceback."""


class ActionSpaceError(InputError):
    """The env's kind of action is one that the agent cannot handle.

    Args:
      needs: what the agent needs, such as "continuous actions".
      has: what the env has, such as "2 discrete ones".
    """

    def __init__(self, needs: str, has: str) -> None:
        super().__init__(needs, has)
        self.needs, self.has = needs, has

    def __str__(self) -> str:
        return f"This agent needs {self.needs}, but the env has {self.has}."


def did_you_mean(name: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """Suggests the known name that is nearest to a misspelt one.

    Args:
      name: what the user typed.
      known: the valid names.
      otherwise: the sentence to return if no name is near. By default it lists them all.

    Returns:
      A sentence for an error message.
    """
    by_folded = {option.casefold(): option for option in known}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    if nearest:
        return f"Did you mean {by_folded[nearest[0]]!r}?"
    return otherwise or f"Choose from: {', '.join(by_folded.values())}."
