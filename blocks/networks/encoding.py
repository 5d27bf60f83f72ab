"""From an env's features, in its own dtypes, to floats."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from dm_env import specs

from shoal.blocks import spaces
from shoal.blocks.types import Array, EnvSpec, PyTree


def _marks(leaf: spaces.Feature, x: Array, sizes: Mapping[str, int]) -> Array:
    def mark(position: Array) -> Array:
        lines = (jax.nn.one_hot(position[i], sizes[axis]) for i, axis in enumerate(leaf.points_to))
        return functools.reduce(jnp.outer, lines)

    each = jax.vmap(mark, out_axes=-1)(jnp.reshape(x, (-1, len(leaf.points_to))))
    return jnp.stack([each[..., 0], each.max(-1)], -1) if leaf.route else each


def encode(spec: EnvSpec, features: PyTree) -> PyTree:
    """Features as floats: labels one-hot, pixels in [0, 1], and numbers as they are.

    Positions become marks on what they point to, [items, M] or [rows, columns, M]. Each has a mark
    of its own, except in a route. That has two, for its first entry and for any entry.
    """

    def encode_leaf(leaf: specs.Array, x: Array) -> Array:
        feature = spaces.as_feature(leaf)
        if feature.points_to:
            return _marks(feature, x, spaces.axis_sizes(spec))
        if feature.labels:
            return jax.nn.one_hot(jnp.int32(x) - feature.labels.start, len(feature.labels))
        x = jnp.asarray(x, jnp.float32)
        return x / 255 if spaces.is_pixels(leaf) else x

    return jax.tree.map(encode_leaf, spec.observation.features, features)
