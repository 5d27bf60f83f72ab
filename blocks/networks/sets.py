"""A permutation-equivariant encoder of sets and graphs."""

from collections.abc import Callable, Sequence

import haiku as hk
import jax.numpy as jnp

from shoal.blocks.networks.initializers import orthogonal
from shoal.blocks.networks.layers import dense, layer_norm
from shoal.blocks.types import Array


def _means(weights: Array, items: Array) -> Array:
    """Returns the mean of items [N, D] under each row of weights [M, N]; 0 for a row of zeros."""
    total = jnp.abs(weights).sum(axis=1, keepdims=True)
    return weights / jnp.where(total > 0, total, 1) @ items


def marked(items: Array, marks: Array) -> Array:
    """Returns the mean of the items [N, D] that each of the marks [N, M] selects, [M, D]."""
    return _means(marks.T, items)


def offsets(points: Array, marks: Array) -> Array:
    """Returns the vector and the distance from each marked point to each of the points [N, D]."""
    apart = points[:, None] - marked(points, marks)[None]
    length = jnp.sqrt(jnp.square(apart).sum(axis=-1, keepdims=True) + 1e-12)
    return jnp.concatenate([apart, length], axis=-1).reshape(len(points), -1)


def item_blocks(
    items: Array,
    activate: Callable[[Array], Array],
    num_blocks: int = 2,
    num_heads: int = 0,
    edges: Sequence[Array] = (),
) -> Array:
    """Applies residual blocks in which the items of a set exchange information.

    Each item sees the mean of all items, as in "Deep Sets" (Zaheer et al., 2017), which takes time
    linear in N, and the mean of its neighbours in each graph. With heads it also attends to the
    other items, as in "Attention, Learn to Solve Routing Problems!" (Kool et al., 2019).

    Args:
      items: an embedding of each item, [N, D].
      activate: the activation function.
      num_blocks: the number of residual blocks.
      num_heads: the number of self-attention heads, which must divide D, or 0 for no attention.
      edges: adjacency matrices, each [N, N], which may be weighted.

    Returns:
      The new embeddings, [N, D]. Reordering the items only reorders these.
    """
    width = items.shape[1]
    for _ in range(num_blocks):
        hidden = dense(items, width) + dense(items.mean(axis=0, keepdims=True), width, 1.0)
        for adjacent in edges:
            hidden += dense(_means(adjacent, items), width, 1.0)
        if num_heads:
            attend = hk.MultiHeadAttention(num_heads, width // num_heads, w_init=orthogonal())
            normed = layer_norm(items)
            hidden += attend(normed, normed, normed)
        items += dense(activate(hidden), width, 0.5)
    return items
