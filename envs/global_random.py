"""A stream of `random` and `np.random` for each simulator.

Many envs draw from those global generators, which `reset(seed=...)` does not seed. Their results
would then differ between two trainings, and depend on the envs that step beside them.
"""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.random import mtrand

T = TypeVar("T")

_LOCK = threading.RLock()


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Lends the global generators to this thread, and afterwards puts the caller's back."""
    with _LOCK:
        of_numpy, of_python = mtrand.get_bit_generator(), random.getstate()
        try:
            yield
        finally:
            mtrand.set_bit_generator(of_numpy)
            random.setstate(of_python)


def seed(value: int) -> None:
    """Seeds both global generators."""
    np.random.seed(value)
    random.seed(value)


class Stream:
    """One simulator's state of both generators. Use it inside `borrowed`."""

    def __init__(self, value: int) -> None:
        # Swapping NumPy's generator takes a hundredth of the time of copying its state.
        self._of_numpy, self._of_python = np.random.MT19937(), random.getstate()
        self.call(seed, value)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function whose draws come from this stream."""
        mtrand.set_bit_generator(self._of_numpy)
        random.setstate(self._of_python)
        result = function(*arguments)
        self._of_python = random.getstate()
        return result


class SeedOnArrival:
    """Seeds the global generators of the process that unpickles it, such as a vector env's."""

    def __init__(self, value: int) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return seed, (self._value,)
