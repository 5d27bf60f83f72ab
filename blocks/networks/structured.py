"""Encodes an observation as a set or as a grid, following the axes that its spec declares."""

import collections
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from shoal.blocks import spaces, trees
from shoal.blocks.errors import InputError
from shoal.blocks.networks import paths, sets, vision
from shoal.blocks.networks.encoding import encode
from shoal.blocks.networks.layers import dense
from shoal.blocks.spaces import GRAPH, GRID, SET
from shoal.blocks.types import Array, EnvSpec, Observation, PyTree


class Encoded(NamedTuple):
    """The output of a set or grid encoder.

    Attributes:
      elements: an embedding of each item, [N, D], or of each cell, [H, W, D].
      rest: the features that describe the observation as a whole.
      positional: whether the embeddings encode their positions, so that pooling keeps those.
    """

    elements: Array
    rest: PyTree
    positional: bool = True


def with_grid(spec: EnvSpec) -> EnvSpec:
    """If the spec declares no grid, declares its largest feature of two or three axes as one."""
    features = spec.observation.features
    shapes = [leaf.shape[:2] for leaf in jax.tree.leaves(features) if len(leaf.shape) in (2, 3)]
    if "row" in spaces.axis_sizes(spec) or not shapes:
        return spec
    largest = max(shapes, key=lambda shape: shape[0] * shape[1])

    def declare(leaf: spaces.Feature) -> spaces.Feature:
        known = spaces.as_feature(leaf)
        if leaf.shape[:2] != largest or known.axes or known.points_to:
            return leaf
        return spaces.Feature(leaf.shape, leaf.dtype, GRID, known.labels)

    features = jax.tree.map(declare, features)
    return spec._replace(observation=spec.observation._replace(features=features))


def _by_axes(
    spec: EnvSpec, declared: EnvSpec, obs: Observation
) -> dict[tuple[str, ...], list[tuple[spaces.Feature, Array]]]:
    """Groups the encoded features and the mask by their declared axes, flattening the others."""
    found = collections.defaultdict(list)
    leaves = map(spaces.as_feature, jax.tree.leaves(declared.observation.features))
    for leaf, x in zip(leaves, jax.tree.leaves(encode(spec, obs.features)), strict=True):
        axes = leaf.axes or leaf.points_to
        found[axes].append((leaf, x.reshape(*x.shape[: len(axes)], -1)))
    if obs.action_mask is not None:
        named = [i for i, axis in enumerate(spec.action_axes) if axis]
        mask = jnp.moveaxis(jnp.float32(obs.action_mask), named, range(len(named)))
        flags = spaces.Feature((), bool), mask.reshape(*mask.shape[: len(named)], -1)
        found[tuple(filter(None, spec.action_axes))].append(flags)
    return found


def _marks(found: list[tuple[spaces.Feature, Array]], shape: tuple[int, ...]) -> Array:
    """Concatenates the marks of the features that are positions, [*shape, M]."""
    marks = [x for leaf, x in found if leaf.points_to]
    return jnp.concatenate([jnp.zeros((*shape, 0)), *marks], -1)


def _embed(elements: list[Array], rest: list[Array], width: int) -> Array:
    """Applies one linear layer to every element. For one-hot labels it is an embedding table."""
    x = dense(jnp.concatenate(elements, axis=-1), width)
    if rest:
        whole = dense(jnp.concatenate([leaf.ravel() for leaf in rest]), width, 1.0)
        x += jnp.broadcast_to(whole, x.shape)
    return x


def read_set(
    spec: EnvSpec,
    obs: Observation,
    activate: Callable[[Array], Array],
    width: int,
    num_blocks: int,
    num_heads: int,
) -> Encoded:
    """Embeds each item, along with its offsets from the items that positions point to."""
    found, size = _by_axes(spec, spec, obs), spaces.axis_sizes(spec)["item"]
    per_element, graphs = found.pop(SET, []), found.pop(GRAPH, [])
    rest = [x for group in found.values() for _, x in group]
    edges = [x[..., i] for _, x in graphs for i in range(x.shape[-1])]
    # An item's degree distinguishes it when it has no features of its own.
    items = [x for _, x in per_element] + [
        adjacent.mean(axis=1, keepdims=True) for adjacent in edges
    ]
    marks = _marks(per_element, (size,))
    if marks.size:
        points = [x for leaf, x in per_element if jnp.issubdtype(leaf.dtype, jnp.floating)]
        items += [sets.offsets(x, marks) for x in points]
    x = sets.item_blocks(
        activate(_embed(items, rest, width)), activate, num_blocks, num_heads, edges
    )
    return Encoded(x, (sets.marked(x, marks), rest))


def read_grid(
    spec: EnvSpec,
    obs: Observation,
    activate: Callable[[Array], Array],
    width: int,
    num_blocks: int,
    plan: bool = False,
) -> Encoded:
    """Embeds and convolves the cells, along with their offsets from the marked cells.

    With `plan`, each cell gets the way to each marked cell instead.
    """
    declared = with_grid(spec)
    found, sizes = _by_axes(spec, declared, obs), spaces.axis_sizes(declared)
    shape = sizes["row"], sizes["column"]
    per_element, rows, columns = (found.pop(axes, []) for axes in (GRID, GRID[:1], GRID[1:]))
    rest = [x for group in found.values() for _, x in group]
    cells = [x for _, x in per_element]
    cells += [jnp.repeat(x[:, None], shape[1], 1) for _, x in rows]
    cells += [jnp.repeat(x[None], shape[0], 0) for _, x in columns]
    marks, down, across = (
        _marks(per_element, shape),
        _marks(rows, shape[:1]),
        _marks(columns, shape[1:]),
    )
    if down.shape[1] == across.shape[1]:
        cells.append(down[:, None] * across[None])
        marks = jnp.concatenate([marks, cells[-1]], -1)
    if plan:
        if not (marks.size and per_element):
            raise InputError(
                "network=shortest_paths needs a feature for each cell, and a position in the grid: "
                "a spaces.Feature with points_to. Use network=grid."
            )
        terrain = jnp.concatenate([x for _, x in per_element], axis=-1)
        cells.append(paths.shortest_paths(terrain, marks))
    marks = trees.merge_leading(marks)
    # Given offsets too, a policy may follow those, and the costs then learn nothing.
    if marks.size and not plan:
        # Four units to a side keep the offsets about as large as the other features.
        places = jnp.indices(shape).reshape(2, -1).T * (4 / max(shape))
        cells.append(sets.offsets(places, marks).reshape(*shape, -1))
    x = activate(vision.cell_blocks(_embed(cells, rest, width), activate, num_blocks))
    return Encoded(
        x, (sets.marked(trees.merge_leading(x), marks), rest), positional=bool(marks.size)
    )


def chosen_among(spec: EnvSpec, elements: Array) -> Array | None:
    """Returns an embedding of each item, cell, row or column that actions choose, or None."""
    axes = tuple(filter(None, spec.action_axes))
    if not axes or (axes == SET) != (elements.ndim == 2):
        return None
    if axes in (SET, GRID):
        return elements
    lines = jnp.moveaxis(elements, GRID.index(axes[0]), 0)
    return lines.reshape(len(lines), -1)
