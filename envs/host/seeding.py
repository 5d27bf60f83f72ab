"""Random streams of its own for each simulator.

Many envs draw from `random`, from `np.random`, or from a generator that they made, none of which
`reset(seed=...)` seeds. Their results would then differ between two trainings, depend on the envs
that step beside them, or be the same in every copy.
"""

import contextlib
import inspect
import itertools
import pickle
import random
import threading
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np
from numpy.random import mtrand

T = TypeVar("T")

_LOCK = threading.RLock()
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
# How deep among an env's attributes generators are looked for, and in how long a list.
_DEPTH, _ITEMS = 6, 256


def is_global(thing: Any) -> bool:
    """Whether something is the generator behind `random` or `np.random`."""
    return thing is random.random.__self__ or thing is np.random.random.__self__  # type: ignore[attr-defined]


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


def _is_own_generator(thing: Any) -> bool:
    has_state = isinstance(thing, _GENERATORS) and not isinstance(thing, random.SystemRandom)
    return has_state and not is_global(thing)


def _parts(thing: Any) -> Iterable[Any]:
    if isinstance(thing, MethodType | BuiltinMethodType):
        return [thing.__self__]
    if isinstance(thing, list | tuple | dict):
        return itertools.islice(thing.values() if isinstance(thing, dict) else thing, _ITEMS)
    if isinstance(thing, type | ModuleType) or not hasattr(thing, "__dict__"):
        return ()
    # Gymnasium's envs and spaces make their generator when it is first asked for.
    is_lazy = isinstance(inspect.getattr_static(thing, "np_random", None), property)
    lazy = [thing.np_random] if is_lazy else []
    return [*lazy, *vars(thing).values()]


def generators(*roots: Any) -> list[Any]:
    """Returns the generators among some objects' attributes, and theirs, in a fixed order."""
    found, seen, level = list[Any](), set[int](), list(roots)
    for _ in range(_DEPTH):
        level = [*{id(thing): thing for thing in level if id(thing) not in seen}.values()]
        seen.update(map(id, level))
        found += filter(_is_own_generator, level)
        level = [part for thing in level for part in _parts(thing)]
    return found


def seed_generators(value: int, *roots: Any) -> None:
    """Gives each of some objects' `generators` a stream that follows from a seed."""
    for index, generator in enumerate(generators(*roots)):
        own = np.random.SeedSequence([value, index + 1])
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        else:
            generator.seed(int(own.generate_state(1)[0]))


def states(*roots: Any) -> bytes:
    """Returns the states of the global generators and of some objects' own, to compare."""
    return pickle.dumps((random.getstate(), np.random.get_state(), generators(*roots)))
