"""Shortest paths over the cells of a grid, under costs that a network learns."""

import functools

import jax
import jax.numpy as jnp

from shoal.blocks.networks.layers import dense
from shoal.blocks.types import Array

# The distance of whatever is outside the grid, or not yet reached.
_FAR = 1e20
# A wall must come to cost as much as a long detour, and this takes it there in few updates.
_GAIN = 8.0
_MAX_LOG_COST = 6.0


def _neighbours(cells: Array, width: int, outside: float) -> list[Array]:
    """Returns what is above, below, left and right of each cell, in rows laid end to end."""
    padded = jnp.pad(cells, width, constant_values=outside)
    return [padded[start : start + cells.size] for start in (0, 2 * width, width - 1, width + 1)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _distances(costs: Array, start: Array, width: int, num_steps: int) -> Array:
    """Bellman-Ford. `start` is 0 at a source, and `_FAR` elsewhere."""

    def relax(found: Array, _: None) -> tuple[Array, None]:
        nearest = functools.reduce(jnp.minimum, _neighbours(found, width, _FAR))
        return jnp.minimum(start, costs + nearest), None

    return jax.lax.scan(relax, start, length=num_steps)[0]


@_distances.defjvp
def _along_paths(
    width: int, num_steps: int, inputs: tuple[Array, Array], changes: tuple[Array, Array]
) -> tuple[Array, Array]:
    """A distance changes as the costs on its path do, so no step of the search need be stored."""
    found = _distances(*inputs, width, num_steps)
    around, moves = _neighbours(found, width, _FAR), jnp.float32((found > 0) & (found < _FAR))
    nearest = functools.reduce(jnp.minimum, around)
    ties = [jnp.float32(x == nearest) for x in around]
    num_ties = sum(ties)
    shares = [moves * tie / num_ties for tie in ties]

    def follow(total: Array, _: None) -> tuple[Array, None]:
        onward = zip(shares, _neighbours(total, width, 0.0), strict=True)
        return sum((share * x for share, x in onward), moves * changes[0]), None

    return found, jax.lax.scan(follow, moves * changes[0], length=num_steps)[0]


def distances(costs: Array, sources: Array) -> Array:
    """Finds the cost of the cheapest path from each cell to a source, by steps along the axes.

    Args:
      costs: the cost of leaving each cell, above 0, [H, W].
      sources: flags, [H, W].

    Returns:
      The distances, [H, W]. The paths may be long enough to wind through half of the cells.
    """
    height, width = costs.shape
    # One long axis suits a CPU's vector units. A further column keeps the rows apart.
    costs, start = (
        jnp.pad(x, ((0, 0), (0, 1)), constant_values=_FAR).ravel()
        for x in (costs, jnp.where(sources, 0.0, _FAR))
    )
    found = _distances(costs, start, width + 1, max(height * width // 2, height + width))
    return found.reshape(height, -1)[:, :-1]


def shortest_paths(cells: Array, marks: Array) -> Array:
    """Learns what it costs to cross each cell, and plans the way to each mark.

    It is value iteration within a network, as in "Value Propagation Networks" (Nardelli et al.,
    2019), with the goals given.

    Args:
      cells: the features from which each cell's cost is learned, [H, W, C].
      marks: flags of the cells that positions point to, [H, W, M].

    Returns:
      For each mark, how near it is, and a softmax over the four ways towards it, [H, W, 5 * M].
    """
    log_costs = _GAIN * dense(cells, 1, 0.01, "costs")[..., 0]
    costs = jnp.exp(_MAX_LOG_COST * jnp.tanh(log_costs / _MAX_LOG_COST))

    def plan(sources: Array) -> Array:
        found = distances(costs, sources > 0)
        padded = jnp.pad(found, 1, constant_values=_FAR)
        around = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
        nearest = functools.reduce(jnp.minimum, around)
        # Each cell measures in its own cost, so that a policy gains nothing if all costs grow.
        ways = [jnp.exp((nearest - x) / costs) for x in around]
        total, nearness = sum(ways), jnp.exp(-found / costs / sum(found.shape))
        return jnp.stack([nearness, *(x / total for x in ways)], axis=-1)

    return jnp.concatenate([plan(marks[..., i]) for i in range(marks.shape[-1])], axis=-1)
