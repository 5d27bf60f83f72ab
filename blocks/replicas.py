"""One run spread over devices, each with a share of the data and a copy of what is learned.

`axis_name` is that of the `pmap` or `vmap` over those replicas. With None there is only one, and
every function here gives back what it was given.
"""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Key, PyTree

__all__ = ["count", "mean", "moments", "own_key", "share", "total"]


def count(axis_name: str | None) -> int:
    """How many replicas there are."""
    return 1 if axis_name is None else jax.lax.axis_size(axis_name)


def share(name: str, size: int, axis_name: str | None) -> int:
    """Each replica's part of a size. Raises `InputError`, with its name, if parts would differ."""
    replicas = count(axis_name)
    if size % replicas:
        raise InputError(
            f"{name} = {size:,} does not divide among {replicas} devices. Make it a multiple of "
            f"{replicas}, or use another number of devices."
        )
    return size // replicas


def own_key(key: Key, axis_name: str | None) -> Key:
    """From a key that all replicas have, one that no other has."""
    return key if axis_name is None else jax.random.fold_in(key, jax.lax.axis_index(axis_name))


def total(tree: PyTree, axis_name: str | None) -> PyTree:
    """Each leaf's sum over the replicas."""
    return tree if axis_name is None else jax.lax.psum(tree, axis_name)


def least(tree: PyTree, axis_name: str | None) -> PyTree:
    """Each leaf's minimum over the replicas."""
    return tree if axis_name is None else jax.lax.pmin(tree, axis_name)


def mean(tree: PyTree, axis_name: str | None) -> PyTree:
    """Each leaf's mean over the replicas, in one exchange for the whole tree."""
    if axis_name is None:
        return tree
    vector, unravel = ravel_pytree(jax.tree.map(lambda x: x * jnp.float32(1), tree))
    return unravel(jax.lax.pmean(vector, axis_name))


def moments(batch: Array, axis_name: str | None) -> tuple[Array, Array]:
    """The mean and the variance along the first axis of all the replicas' batches together."""
    own, variance = batch.mean(axis=0), batch.var(axis=0)
    if axis_name is None:
        return own, variance
    overall = mean(own, axis_name)
    return overall, mean(variance + (own - overall) ** 2, axis_name)
