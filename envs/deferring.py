"""Importing a library without a slow dependency that it seldom uses."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from types import ModuleType


@contextlib.contextmanager
def deferred(name: str, **known: object) -> Iterator[None]:
    """Within this, `import name` gives a stand-in, which imports the module when it is first used.

    The stand-in has the `known` attributes without that. Later imports get the module itself.
    """

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    def look_up(attribute: str) -> object:
        withdraw()
        return getattr(importlib.import_module(name), attribute)

    stand_in = ModuleType(name)
    vars(stand_in).update(known, __getattr__=look_up)
    sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        withdraw()
