"""A sum tree, which samples slots in proportion to their priorities in logarithmic time.

A tree is a tuple of levels [nodes, FANOUT], from the slots up to the root. A parent is always
recomputed from its children, never adjusted by a difference, so rounding errors cannot build up.
"""

import math
from typing import TypeAlias

import jax
import jax.numpy as jnp

from shoal.blocks.types import Array, Key

Tree: TypeAlias = tuple[Array, ...]

# Wide nodes make a shallow tree, and each level costs a round of small operations.
FANOUT = 16


def init(size: int) -> Tree:
    """Returns a tree of `size` slots, all of priority 0."""
    nodes = math.ceil(size / FANOUT)
    return (jnp.zeros((nodes, FANOUT)), *(init(nodes) if nodes > 1 else ()))


def total(tree: Tree) -> Array:
    """Returns the sum of all priorities."""
    return tree[-1].sum()


def read(tree: Tree, slots: Array) -> Array:
    """Returns the priorities of slots [N]."""
    return tree[0][jnp.divmod(slots, FANOUT)]


def update(tree: Tree, slots: Array, priorities: Array) -> Tree:
    """Sets the priorities [N] of slots [N]. A slot that appears twice gets the larger one."""
    nodes, children = jnp.divmod(slots, FANOUT)
    levels = [tree[0].at[nodes, children].set(0.0).at[nodes, children].max(priorities)]
    for level in tree[1:]:
        sums = levels[-1][nodes].sum(axis=1)
        nodes, children = jnp.divmod(nodes, FANOUT)
        levels.append(level.at[nodes, children].set(sums))
    return tuple(levels)


def sample(key: Key, tree: Tree) -> tuple[Array, Array]:
    """Returns one random slot and its priority, which is 0 only if all priorities are."""
    node = jnp.int32(0)
    # One random float32 for the whole descent would be too coarse for millions of slots.
    for level, share in zip(reversed(tree), jax.random.uniform(key, (len(tree),)), strict=True):
        children = level[node]
        ends = jnp.cumsum(children)
        starts = jnp.concatenate([jnp.zeros(1), ends[:-1]])
        reached = (children > 0) & (starts <= share * ends[-1])
        child = jnp.where(reached, jnp.arange(FANOUT), 0).max()
        node = node * FANOUT + child
    return node, children[child]
