"""An encoder of sets and graphs. Reordering the items reorders its output, and no more."""

from collections.abc import Callable, Sequence

import haiku as hk
import jax.numpy as jnp

from shoal.blocks.networks.heads import dense
from shoal.blocks.networks.initializers import orthogonal
from shoal.blocks.types import Array


def _means(weights: Array, items: Array) -> Array:
    """For each row of weights [M, N], the weighted mean of items [N, D], or 0 if all are 0."""
    total = jnp.abs(weights).sum(axis=1, keepdims=True)
    return weights / jnp.where(total > 0, total, 1) @ items


def marked(items: Array, marks: Array) -> Array:
    """From items [N, D] and marks [N, M], the mean of those that bear each mark, [M, D]."""
    return _means(marks.T, items)


def offsets(points: Array, marks: Array) -> Array:
    """How each of the points [N, D] lies from each `marked` one: the vector, and its length."""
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
    """Residual blocks over embeddings [N, D], in each of which an item learns of the others.

    It sees their mean, as in "Deep Sets" (Zaheer et al., 2017), which takes time in proportion to
    N; its neighbours' mean in each graph; and, if there are heads, what it attends to, as in
    "Attention, Learn to Solve Routing Problems!" (Kool et al., 2019).

    Args:
      items: the embeddings.
      activate: the non-linearity.
      num_blocks: the depth.
      num_heads: of self-attention. They must divide D.
      edges: adjacency matrices, [N, N], which may be weighted.
    """
    width = items.shape[1]
    for _ in range(num_blocks):
        hidden = dense(items, width) + dense(items.mean(axis=0, keepdims=True), width, 1.0)
        for adjacent in edges:
            hidden += dense(_means(adjacent, items), width, 1.0)
        if num_heads:
            attend = hk.MultiHeadAttention(num_heads, width // num_heads, w_init=orthogonal())
            normed = hk.LayerNorm(-1, create_scale=True, create_offset=True)(items)
            hidden += attend(normed, normed, normed)
        items += dense(activate(hidden), width, 0.5)
    return items
