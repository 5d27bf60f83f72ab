"""Pytrees as flat dicts of named arrays, which is how they are stored and sent, and in batches."""

import hashlib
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
    """Returns a path in a pytree as text, such as `weights/policy/w`."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_name(tree: PyTree) -> dict[str, Any]:
    """Returns a tree's leaves, in order, under the names of their paths."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def from_names(template: PyTree, arrays: Mapping[str, Any]) -> PyTree:
    """The inverse of `by_name`, for a tree with the template's structure."""
    return jax.tree.map_with_path(lambda path, _: arrays[path_name(path)], template)


def without_keys(tree: PyTree) -> PyTree:
    """Replaces each random key by its integers."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if trees.is_key(x) else x, tree)


def num_bytes(tree: PyTree) -> int:
    """Returns the size of a tree of arrays, or of their shapes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def digest(arrays: Arrays) -> str:
    """Returns the SHA-256 of some arrays' bytes, in the order of their names."""
    total = hashlib.sha256()
    for name in sorted(arrays):
        total.update(np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data)
    return total.hexdigest()


def even_size(total: int, most: int) -> int:
    """Returns the size of the fewest equal batches, of at most `most`, that hold `total` items."""
    return math.ceil(total / math.ceil(total / most))


def stack(batch: Sequence[PyTree]) -> PyTree:
    """Stacks trees of one structure on the host, in the dtypes that JAX would give them."""
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *batch)
    return jax.tree.map(lambda x: np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype)), stacked)


def stack_in_pieces(start: int, runs: Iterable[Arrays]) -> Iterator[tuple[range, Arrays]]:
    """Yields rows from `start` on, with their stacked arrays: `PIECE_BYTES` or a run at a time."""
    remaining = iter(runs)
    for first in remaining:
        more = list(itertools.islice(remaining, max(PIECE_BYTES // (num_bytes(first) or 1) - 1, 0)))
        stacked = {
            name: np.stack([x, *(run[name] for run in more)]) if more else np.asarray(x)[None]
            for name, x in first.items()
        }
        yield range(start, start + 1 + len(more)), stacked
        start += 1 + len(more)


def check_shapes(
    saved: Mapping[str, Any], like: Mapping[str, Any], leading: tuple[int, ...], source: Path
) -> None:
    """Raises `InputError` unless each saved array is like its namesake, after `leading` axes."""
    wanted = {name: f"{x.dtype}{[*leading, *x.shape]}" for name, x in like.items()}
    found = {name: f"{x.dtype}{[*x.shape]}" for name, x in saved.items()}
    for name in sorted(wanted.keys() | found.keys()):
        if wanted.get(name) != found.get(name):
            raise InputError(
                f"{source} does not fit this agent and network: {name} is "
                f"{found.get(name, 'absent')} in the file, and {wanted.get(name, 'absent')} here."
            )


def fill(template: PyTree, arrays: Arrays, leading: tuple[int, ...], source: Path) -> PyTree:
    """As `from_names`, for arrays from the file `source`, whose shapes it checks first."""
    check_shapes(arrays, by_name(template), leading, source)
    return from_names(template, arrays)
