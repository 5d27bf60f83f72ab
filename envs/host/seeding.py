"""Gives each simulator its own random numbers.

Many envs sample from `random`, from `np.random`, or from a generator that they made themselves.
`reset(seed=...)` seeds none of those. Left alone, such an env's results would differ between two
runs, depend on the envs that step beside it, or be the same in every copy.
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
_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
# Limits on the search for generators: its depth in attributes, and the items read from a container.
_MAX_DEPTH, _MAX_ITEMS = 6, 256


def is_global_rng(value: Any) -> bool:
    """Returns whether a value is the generator behind `random` or `np.random`."""
    return value is random.random.__self__ or value is np.random.random.__self__  # type: ignore[attr-defined]


@contextlib.contextmanager
def borrow_global_rngs() -> Iterator[None]:
    """Locks the global generators for this thread, and restores their state afterwards."""
    with _LOCK:
        numpy_generator, python_state = mtrand.get_bit_generator(), random.getstate()
        try:
            yield
        finally:
            mtrand.set_bit_generator(numpy_generator)
            random.setstate(python_state)


def seed_global_rngs(seed: int) -> None:
    """Seeds `random` and `np.random`."""
    np.random.seed(seed)
    random.seed(seed)


class Stream:
    """One simulator's state of `random` and `np.random`. Use it inside `borrow_global_rngs`."""

    def __init__(self, seed: int) -> None:
        # Swapping NumPy's generator takes a hundredth of the time of copying its state.
        self._numpy_generator, self._python_state = np.random.MT19937(), random.getstate()
        self.call(seed_global_rngs, seed)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function with the global generators set to this stream."""
        mtrand.set_bit_generator(self._numpy_generator)
        random.setstate(self._python_state)
        result = function(*arguments)
        self._python_state = random.getstate()
        return result


class SeedOnUnpickle:
    """Seeds the global generators of the process that unpickles it: a vector env's worker."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __reduce__(self) -> tuple[Any, ...]:
        return seed_global_rngs, (self._seed,)


def _is_local_generator(value: Any) -> bool:
    has_state = isinstance(value, _GENERATOR_TYPES) and not isinstance(value, random.SystemRandom)
    return has_state and not is_global_rng(value)


def _children(value: Any) -> Iterable[Any]:
    """Returns the objects that a value refers to directly."""
    if isinstance(value, MethodType | BuiltinMethodType):
        return [value.__self__]
    if isinstance(value, list | tuple | dict):
        return itertools.islice(value.values() if isinstance(value, dict) else value, _MAX_ITEMS)
    if isinstance(value, type | ModuleType) or not hasattr(value, "__dict__"):
        return ()
    # Gymnasium's envs and spaces create their generator when it is first read.
    is_lazy = isinstance(inspect.getattr_static(value, "np_random", None), property)
    lazy = [value.np_random] if is_lazy else []
    return [*lazy, *vars(value).values()]


def _find_generators(*roots: Any) -> list[Any]:
    """Returns the generators that can be reached from some objects, in breadth-first order."""
    generators, seen, level = list[Any](), set[int](), list(roots)
    for _ in range(_MAX_DEPTH):
        level = [*{id(value): value for value in level if id(value) not in seen}.values()]
        seen.update(map(id, level))
        generators += filter(_is_local_generator, level)
        level = [child for value in level for child in _children(value)]
    return generators


def seed_generators(seed: int, *roots: Any) -> None:
    """Seeds every generator that can be reached from some objects, each with a different stream."""
    for index, generator in enumerate(_find_generators(*roots)):
        sequence = np.random.SeedSequence([seed, index + 1])
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(sequence).state
        else:
            generator.seed(int(sequence.generate_state(1)[0]))


def rng_states(*roots: Any) -> bytes:
    """Returns the states of the global generators and of some objects' own, for comparison."""
    return pickle.dumps((random.getstate(), np.random.get_state(), _find_generators(*roots)))
