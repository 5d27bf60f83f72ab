"""Pytrees as flat dicts of named arrays, which is how they are stored and sent."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import numpy as np

from shoal.blocks import trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import PyTree

Arrays: TypeAlias = dict[str, np.ndarray]


# About the most that is saved or loaded at once. Doing so takes a few copies of it.
PIECE_BYTES = 32 * 2**20


def path_name(path: Any) -> str:
    """A path in a pytree as text."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_name(tree: PyTree) -> dict[str, Any]:
    """A tree's leaves, in order, under their paths, such as `weights/policy/w`."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def num_bytes(tree: PyTree) -> int:
    """The bytes in a tree of arrays, or of their shapes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def stack_in_pieces(start: int, runs: Iterable[Arrays]) -> Iterator[tuple[range, Arrays]]:
    """The arrays of the rows from `start` on, stacked a piece, or one large run, at a time."""
    remaining = iter(runs)
    for first in remaining:
        more = list(itertools.islice(remaining, max(PIECE_BYTES // (num_bytes(first) or 1) - 1, 0)))
        stacked = {
            name: np.stack([x, *(run[name] for run in more)]) if more else x[None]
            for name, x in first.items()
        }
        yield range(start, start + 1 + len(more)), stacked
        start += 1 + len(more)


def check_shapes(
    saved: Mapping[str, Any], like: Mapping[str, Any], leading: tuple[int, ...], source: Path
) -> None:
    """Raises `InputError` unless each saved (shape, dtype) is `like`'s, behind `leading` axes."""
    wanted = {name: f"{x.dtype}{[*leading, *x.shape]}" for name, x in like.items()}
    found = {name: f"{dtype}{list(shape)}" for name, (shape, dtype) in saved.items()}
    for name in sorted(wanted.keys() | found.keys()):
        if wanted.get(name) != found.get(name):
            raise InputError(
                f"{source} does not fit this agent and network: {name} is "
                f"{found.get(name, 'absent')} in the file, and {wanted.get(name, 'absent')} here."
            )


def fill(template: PyTree, arrays: Arrays, leading: tuple[int, ...], source: Path) -> PyTree:
    """The template's structure around saved arrays that have `leading` axes before its own."""
    like = by_name(template)
    check_shapes({name: (x.shape, x.dtype) for name, x in arrays.items()}, like, leading, source)
    return jax.tree.unflatten(jax.tree.structure(template), [arrays[name] for name in like])


def stack(trees: Sequence[PyTree]) -> PyTree:
    """Trees of one structure as one tree on the host, with a first axis over them."""

    def stack_leaves(*leaves: Any) -> np.ndarray:
        stacked = np.stack(leaves)
        return stacked.astype(jax.dtypes.canonicalize_dtype(stacked.dtype), copy=False)

    return jax.tree.map(stack_leaves, *trees)


def without_keys(tree: PyTree) -> PyTree:
    """A tree with the plain integers of each random key in its place."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if trees.is_key(x) else x, tree)
