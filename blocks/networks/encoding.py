"""Converts an env's features from their own dtypes to floats."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from dm_env import specs

from shoal.blocks import spaces
from shoal.blocks.types import Array, EnvSpec, PyTree


def _marks(leaf: spaces.Feature, x: Array, sizes: Mapping[str, int]) -> Array:
    """One-hot encodes positions over the items or cells that they point to."""

    def mark(position: Array) -> Array:
        lines = (jax.nn.one_hot(position[i], sizes[axis]) for i, axis in enumerate(leaf.points_to))
        return functools.reduce(jnp.outer, lines)

    marks = jax.vmap(mark, out_axes=-1)(jnp.reshape(x, (-1, len(leaf.points_to))))
    return jnp.stack([marks[..., 0], marks.max(-1)], -1) if leaf.route else marks


def encode(spec: EnvSpec, features: PyTree) -> PyTree:
    """Converts the features of one observation to floats that a network can take.

    Labels become one-hot vectors, pixels are scaled to [0, 1], and other numbers keep their values.
    A feature of M positions becomes M one-hot *marks* over the items or cells that they point to,
    [items, M] or [rows, columns, M]. A route has two marks: its first entry, and all its entries.

    Args:
      spec: the env's spec.
      features: a pytree of arrays that matches `spec.observation.features`.

    Returns:
      A pytree of float32 arrays with the same structure.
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
