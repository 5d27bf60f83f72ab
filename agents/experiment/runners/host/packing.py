"""A pytree as one row of bytes, so that it crosses between host and device in one transfer."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.blocks import trees
from shoal.blocks.types import Array, PyTree

_ALIGNMENT = 8


def _plain(like: Any) -> jax.ShapeDtypeStruct:
    if trees.is_key(like):
        return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(like.shape, like.dtype))
    return jax.ShapeDtypeStruct(like.shape, jax.dtypes.canonicalize_dtype(like.dtype))


class Packer:
    """Lays out trees like an example, whose leaves are arrays, specs or shapes.

    Attributes:
      size: the bytes in a row.
    """

    def __init__(self, example: PyTree) -> None:
        self._given: list[Any] = jax.tree.leaves(example)
        self._structure: Any = jax.tree.structure(example)
        self._leaves = [_plain(leaf) for leaf in self._given]
        self._slices, self.size = [], 0
        for leaf in self._leaves:
            stop = self.size + math.prod(leaf.shape) * leaf.dtype.itemsize
            self._slices.append(slice(self.size, stop))
            self.size = math.ceil(stop / _ALIGNMENT) * _ALIGNMENT

    def views(self, rows: np.ndarray) -> PyTree:
        """On the host: from rows [..., size], a tree to read or write them through.

        Random keys appear as their integers.
        """
        views = (
            rows[..., part].view(leaf.dtype).reshape(rows.shape[:-1] + leaf.shape)
            for leaf, part in zip(self._leaves, self._slices, strict=True)
        )
        return jax.tree.unflatten(self._structure, views)

    def unpack(self, rows: Array) -> PyTree:
        """On a device: the tree in rows [..., size]."""
        leaves = []
        for given, leaf, part in zip(self._given, self._leaves, self._slices, strict=True):
            shape, width = rows.shape[:-1] + leaf.shape, leaf.dtype.itemsize
            # Fused with its reshape, the slice of an image would be copied a few bytes at a time.
            data = rows[..., part]
            data = jax.lax.optimization_barrier(data) if len(leaf.shape) > 2 else data
            data = data.reshape(shape + (width,) * (width > 1))
            x = data != 0 if leaf.dtype == bool else jax.lax.bitcast_convert_type(data, leaf.dtype)
            is_key = trees.is_key(given)
            leaves.append(jax.random.wrap_key_data(x, dtype=given.dtype) if is_key else x)
        return jax.tree.unflatten(self._structure, leaves)

    def pack(self, tree: PyTree) -> Array:
        """On a device: one tree as a row [size]."""
        parts = []
        for x, leaf in zip(self._structure.flatten_up_to(tree), self._leaves, strict=True):
            x = jax.random.key_data(x) if trees.is_key(x) else jnp.asarray(x, leaf.dtype)
            x = x.astype(np.uint8) if leaf.dtype == bool else x
            data = jax.lax.bitcast_convert_type(x, np.uint8).ravel()
            parts.append(jnp.pad(data, (0, -data.size % _ALIGNMENT)))
        return jnp.concatenate(parts)
