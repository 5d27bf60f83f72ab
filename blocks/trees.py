"""Small operations on pytrees of arrays."""

import functools

import jax
import jax.numpy as jnp

from shoal.blocks import platforms
from shoal.blocks.types import Array, PyTree

__all__ = ["all_finite", "merge_leading", "select", "take"]


def select(condition: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    """Chooses one of two pytrees, as `jnp.where` chooses between arrays.

    Args:
      condition: a boolean scalar; may be traced.
      if_true: a pytree of arrays.
      if_false: a pytree with the same structure and shapes.

    Returns:
      `if_true` if the condition holds, and otherwise `if_false`.
    """
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def take(tree: PyTree, index: PyTree) -> PyTree:
    """Indexes every leaf along its first axis.

    Args:
      tree: a pytree of arrays.
      index: an integer, a slice or an array of indices.

    Returns:
      The pytree of `leaf[index]`.
    """
    return jax.tree.map(lambda x: x[index], tree)


def merge_leading(tree: PyTree) -> PyTree:
    """Merges the first two axes of every leaf.

    Args:
      tree: a pytree with leaves [T, B, ...].

    Returns:
      The pytree with leaves [T * B, ...].
    """
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def as_arrays(tree: PyTree) -> PyTree:
    """Makes every leaf a strongly typed array. Weak types would make a loop trace twice."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), tree)


def is_key(leaf: object) -> bool:
    """Returns whether a leaf is a typed random key, or the `ShapeDtypeStruct` of one."""
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def as_key(key: Array) -> Array:
    """Returns a typed random key, from either a typed key or its raw integers."""
    return key if is_key(key) else jax.random.wrap_key_data(key)


def all_finite(tree: PyTree) -> Array:
    """Checks a pytree for NaN and infinity.

    Args:
      tree: a pytree of arrays. Leaves that are not floats are ignored.

    Returns:
      A boolean scalar: whether every float is finite.
    """
    floats = [x for x in jax.tree.leaves(as_arrays(tree)) if jnp.issubdtype(x.dtype, jnp.inexact)]
    if floats and platforms.is_accelerator():  # One kernel for all.
        return jnp.concatenate([jnp.isfinite(x).ravel() for x in floats]).all()
    checks = (jnp.isfinite(x).all() for x in floats)
    return functools.reduce(jnp.logical_and, checks, jnp.array(True))
