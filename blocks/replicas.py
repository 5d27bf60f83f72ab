"""Data parallelism: each replica of a run has part of its data and a copy of its agent.

`axis_name` names the `pmap` or `vmap` over the replicas. With None there is one replica, and
nothing is exchanged.

Examples:
  >>> import jax
  >>> import jax.numpy as jnp
  >>> from shoal.blocks import replicas
  >>> average = jax.vmap(lambda x: replicas.mean(x, "data"), axis_name="data")
  >>> print(average(jnp.array([1.0, 3.0])))
  [2. 2.]
"""

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from shoal.blocks.errors import InputError
from shoal.blocks.types import Array, Key, PyTree

__all__ = ["count", "mean", "moments", "own_key", "share", "total"]


def count(axis_name: str | None) -> int:
    """Counts the replicas.

    Args:
      axis_name: the replicas' axis, or None.

    Returns:
      Their number, as a Python integer.
    """
    return 1 if axis_name is None else jax.lax.axis_size(axis_name)


def share(name: str, size: int, axis_name: str | None) -> int:
    """Divides a size, such as the number of envs, equally among the replicas.

    Args:
      name: what the size is called, for the error message.
      size: the size for the whole run.
      axis_name: the replicas' axis, or None.

    Returns:
      The size for one replica.

    Raises:
      InputError: if the size does not divide equally.
    """
    replicas = count(axis_name)
    if size % replicas:
        raise InputError(
            f"{name} = {size:,} does not divide among {replicas} devices. Make it a multiple of "
            f"{replicas}, or use another number of devices."
        )
    return size // replicas


def positions(size: int, axis_name: str | None) -> Array:
    """Returns where this replica's `size` envs are among those of all replicas."""
    return jnp.arange(size) + (0 if axis_name is None else size * jax.lax.axis_index(axis_name))


def own_key(key: Key, axis_name: str | None) -> Key:
    """Derives a different key for each replica from one that they share.

    Args:
      key: the shared key.
      axis_name: the replicas' axis, or None.

    Returns:
      This replica's key.
    """
    return key if axis_name is None else jax.random.fold_in(key, jax.lax.axis_index(axis_name))


def total(tree: PyTree, axis_name: str | None) -> PyTree:
    """Sums each leaf over the replicas.

    Args:
      tree: this replica's pytree of arrays.
      axis_name: the replicas' axis, or None.

    Returns:
      The sums, in the same structure and shapes.
    """
    return tree if axis_name is None else jax.lax.psum(tree, axis_name)


def minimum(tree: PyTree, axis_name: str | None) -> PyTree:
    """Returns each leaf's minimum over the replicas."""
    return tree if axis_name is None else jax.lax.pmin(tree, axis_name)


def mean(tree: PyTree, axis_name: str | None) -> PyTree:
    """Averages each leaf over the replicas, in one exchange for the whole tree.

    Args:
      tree: this replica's pytree of arrays.
      axis_name: the replicas' axis, or None.

    Returns:
      The means, in the same structure and shapes.
    """
    if axis_name is None:
        return tree
    vector, unravel = ravel_pytree(jax.tree.map(lambda x: x * jnp.float32(1), tree))
    return unravel(jax.lax.pmean(vector, axis_name))


def moments(batch: Array, axis_name: str | None) -> tuple[Array, Array]:
    """Computes the mean and the variance of all the replicas' batches together.

    Args:
      batch: this replica's examples, [N, ...].
      axis_name: the replicas' axis, or None.

    Returns:
      The mean and the population variance, each in the shape of one example.
    """
    local, variance = batch.mean(axis=0), batch.var(axis=0)
    if axis_name is None:
        return local, variance
    overall = mean(local, axis_name)
    return overall, mean(variance + (local - overall) ** 2, axis_name)
