"""Small operations on pytrees of arrays."""

import functools

import jax
import jax.numpy as jnp

from shoal.blocks.types import Array, PyTree

__all__ = ["all_finite", "merge_leading", "select", "take"]


def select(condition: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    """One of two trees of the same structure, by a scalar condition."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def take(tree: PyTree, index: PyTree) -> PyTree:
    """Each leaf indexed along its first axis."""
    return jax.tree.map(lambda x: x[index], tree)


def merge_leading(tree: PyTree) -> PyTree:
    """Each leaf's first two axes, such as [T, B], as one."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def as_arrays(tree: PyTree) -> PyTree:
    """Each leaf as an array of a fixed dtype. Weak types would make a loop's state trace twice."""
    return jax.tree.map(lambda x: jnp.asarray(x, jnp.asarray(x).dtype), tree)


def is_key(leaf: object) -> bool:
    """Whether a leaf is a typed random key, or the shape of one."""
    return jax.dtypes.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def as_key(key: Array) -> Array:
    """A typed random key, from one or from its plain integers."""
    return key if is_key(key) else jax.random.wrap_key_data(key)


def all_finite(tree: PyTree) -> Array:
    """Whether no float in the tree is NaN or infinite."""
    floats = [x for x in jax.tree.leaves(as_arrays(tree)) if jnp.issubdtype(x.dtype, jnp.inexact)]
    checks = (jnp.isfinite(x).all() for x in floats)
    return functools.reduce(jnp.logical_and, checks, jnp.array(True))
