"""The ring buffer under every replay buffer: a row for each time step, a column for each env."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, PyTree


class Contents(NamedTuple):
    """Arrays [rows, envs, ...], the next row to write, how many hold data, and any frames."""

    arrays: PyTree
    head: Array
    filled: Array
    frames: PyTree = None


def _is_packed(like: Any) -> bool:
    return like.dtype == np.bool_ and like.size >= 8


class Ring:
    """Reads and writes `Contents`. Leaves keep their dtypes, but booleans are packed into bits.

    Attributes:
      item: the shapes and dtypes of what is stored for one step of one env.
      rows: the number of time steps that it keeps.
      num_envs: the number of items in each.
    """

    def __init__(self, example: PyTree, rows: int, num_envs: int) -> None:
        def describe(leaf: Any) -> jax.ShapeDtypeStruct:
            leaf = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
            return jax.ShapeDtypeStruct(leaf.shape, dtype)

        self.item, self.rows, self.num_envs = jax.tree.map(describe, example), rows, num_envs

    def init(self) -> Contents:
        """Returns an empty ring."""

        def zeros(like: Any) -> Array:
            if _is_packed(like):
                return jnp.zeros((self.rows, self.num_envs, math.ceil(like.size / 8)), jnp.uint8)
            return jnp.zeros((self.rows, self.num_envs, *like.shape), like.dtype)

        return Contents(jax.tree.map(zeros, self.item), jnp.int32(0), jnp.int32(0))

    def steps_in(self, items: PyTree) -> int:
        """Returns T, for items [T, envs, ...]. Raises `InputError` unless they fit without loss."""
        given, structure = jax.tree.flatten_with_path(items)
        wanted: Any = jax.tree.structure(self.item)
        if wanted != structure:
            raise InputError(f"The buffer holds items like {wanted}, not {structure}.")
        steps = next(iter(jnp.shape(given[0][1])), 1)
        for (path, x), like in zip(given, jax.tree.leaves(self.item), strict=True):
            dtype, shape = jnp.result_type(x), (steps, self.num_envs, *like.shape)
            if jnp.shape(x) != shape or (
                dtype != like.dtype and not np.can_cast(dtype, like.dtype)
            ):
                raise InputError(
                    f"items{jax.tree_util.keystr(path)} is {dtype}{list(jnp.shape(x))}, but this "
                    f"buffer takes {like.dtype}{list(shape)}, with axes [time, env, ...]."
                )
        if steps > self.rows:
            raise InputError(
                f"{steps} steps of {self.num_envs} envs do not fit a capacity of "
                f"{self.rows * self.num_envs:,}. Raise the capacity."
            )
        return steps

    def write(self, contents: Contents, items: PyTree) -> Contents:
        """Overwrites the oldest rows with items [T, envs, ...]."""
        return self._put(contents, items, self.steps_in(items))

    def most_dropped(self, steps: int) -> int:
        """Returns how many rows a write of that many steps may drop without overwriting them."""
        return 0

    def _put(self, contents: Contents, items: PyTree, steps: int) -> Contents:
        rows = (contents.head + jnp.arange(steps)) % self.rows

        def put(like: Any, stored: Array, x: Array) -> Array:
            x = jnp.asarray(x, like.dtype)
            if _is_packed(like):
                x = jnp.packbits(x.reshape(steps, self.num_envs, -1), axis=-1)
            if steps == 1:
                return jax.lax.dynamic_update_slice_in_dim(stored, x, contents.head, 0)
            return stored.at[rows].set(x, unique_indices=True, mode="promise_in_bounds")

        return Contents(
            jax.tree.map(put, self.item, contents.arrays, items),
            (contents.head + steps) % self.rows,
            jnp.minimum(contents.filled + steps, self.rows),
        )

    def read(self, contents: Contents, slot: Array, later: Array | int = 0) -> PyTree:
        """Returns the same env's item `later` steps after a slot, which is row * envs + env."""
        slot = (slot + later * self.num_envs) % (self.rows * self.num_envs)

        def get(like: Any, stored: Array) -> Array:
            flat = stored.reshape(self.rows * self.num_envs, *stored.shape[2:])
            x = jax.lax.dynamic_index_in_dim(flat, slot, keepdims=False)
            if _is_packed(like):
                return jnp.unpackbits(x, count=like.size).reshape(like.shape).astype(bool)
            return x

        return jax.tree.map(get, self.item, contents.arrays)

    def window(self, contents: Contents, slot: Array, length: int) -> PyTree:
        """Returns a slot's item and the next ones from the same env, [length, ...]."""
        return jax.vmap(lambda later: self.read(contents, slot, later))(jnp.arange(length))

    def age(self, contents: Contents, slot: Array) -> Array:
        """Returns how many rows are newer than a slot. It has data if that is below `filled`."""
        return (contents.head - 1 - slot // self.num_envs) % self.rows
