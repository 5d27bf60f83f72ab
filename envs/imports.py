"""Imports what a name such as `import:MODULE.NAME` refers to, and optional suites."""

import contextlib
import importlib
import io
import os
import sys
import time
from typing import Any

from shoal.blocks.errors import InputError, did_you_mean

PREFIX = "import:"
# For each module that `load` imported, the time just before the import. A source file that was
# modified after that time may differ from the code that is running.
LOADED_AFTER: dict[str, float] = {}


def registering_module(name: str) -> str | None:
    """Returns the MODULE of `gymnasium:MODULE:ID`, whose import registers the id, or else None."""
    suite, *rest = name.split(":")
    return rest[0] if suite == "gymnasium" and len(rest) == 2 else None


def load(name: str) -> Any:
    """Returns the module or attribute that `import:MODULE.NAME` or `gymnasium:MODULE:ID` names.

    The current directory is searched first, as `python -m` does. Console scripts leave it out.
    """
    path = registering_module(name) or name.removeprefix(PREFIX)
    parts = path.split(".")
    if not all(part.isidentifier() for part in parts):
        form = "gymnasium:MODULE:ID" if registering_module(name) else "import:MODULE.NAME"
        raise InputError(f"{name!r} is not of the form {form}: Python names, joined by dots.")
    if not {"", os.getcwd()} & set(sys.path):  # noqa: PTH109 - sys.path holds strings
        sys.path.insert(0, os.getcwd())  # noqa: PTH109
    importlib.invalidate_caches()

    found: Any = None
    for depth, part in enumerate(parts):
        if found is not None and hasattr(found, part):
            found = getattr(found, part)
            continue
        module = ".".join(parts[: depth + 1])
        try:
            before, start = set(sys.modules), time.time()
            found = importlib.import_module(module)
            LOADED_AFTER.update(dict.fromkeys(set(sys.modules) - before, start))
        except ModuleNotFoundError as error:
            if error.name is None or not f"{module}.".startswith(f"{error.name}."):
                raise InputError(f"{name}: importing {module} failed. {error}.") from error
            if found is None:
                raise InputError(
                    f"{name}: there is no module {part!r}, installed or in the current directory."
                ) from None
            public = [attribute for attribute in dir(found) if not attribute.startswith("_")]
            hint = did_you_mean(part, public, "Check its spelling.")
            raise InputError(f"{name}: {'.'.join(parts[:depth])} has no {part!r}. {hint}") from None
    return found


def optional(module: str, extra: str) -> Any:
    """Imports a suite that an extra installs, without the notices that it prints."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f'These envs need {error.name}. Install the extra: pip install "shoal-rl[{extra}]"'
        ) from None
