"""Drawing slots in proportion to their priorities, in logarithmic time.

A tree is a tuple of levels [nodes, FANOUT], from the slots up to the root. A parent is always added
up afresh from its children, never adjusted by a difference, so rounding cannot build up.
"""

from typing import TypeAlias

import jax
import jax.numpy as jnp

from shoal.blocks.types import Array, Key

Tree: TypeAlias = tuple[Array, ...]

# Wide nodes make a shallow tree, and each level costs a round of small operations.
FANOUT = 16


def init(size: int) -> Tree:
    """A tree of `size` slots, all of priority 0."""
    nodes = -(-size // FANOUT)
    return (jnp.zeros((nodes, FANOUT)), *(init(nodes) if nodes > 1 else ()))


def total(tree: Tree) -> Array:
    """The sum of all priorities."""
    return tree[-1].sum()


def update(tree: Tree, slots: Array, priorities: Array) -> Tree:
    """Sets the priorities [N] of slots [N]. A slot that comes twice gets the larger one."""
    nodes, children = jnp.divmod(slots, FANOUT)
    levels = [tree[0].at[nodes, children].set(0.0).at[nodes, children].max(priorities)]
    for level in tree[1:]:
        sums = levels[-1][nodes].sum(axis=1)
        nodes, children = jnp.divmod(nodes, FANOUT)
        levels.append(level.at[nodes, children].set(sums))
    return tuple(levels)


def draw(key: Key, tree: Tree) -> tuple[Array, Array]:
    """One slot and its priority. That is 0 only if all are."""
    node = jnp.int32(0)
    # One number for the whole descent would be too coarse, in float32, for millions of slots.
    for level, share in zip(reversed(tree), jax.random.uniform(key, (len(tree),)), strict=True):
        children = level[node]
        ends = jnp.cumsum(children)
        starts = jnp.concatenate([jnp.zeros(1), ends[:-1]])
        reached = (children > 0) & (starts <= share * ends[-1])
        child = jnp.where(reached, jnp.arange(FANOUT), 0).max()
        node = node * FANOUT + child
    return node, children[child]
