"""The one error that stands for a user's mistake."""

import difflib
from collections.abc import Iterable

__all__ = ["InputError", "did_you_mean"]


class InputError(ValueError):
    """Bad input. The message names the cause, and the binaries show it with no traceback."""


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
