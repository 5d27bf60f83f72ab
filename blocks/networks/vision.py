"""Convolutional encoders of one image: residual blocks, and the standard Atari torsos."""

import functools
from collections.abc import Callable

import jax.numpy as jnp

from shoal.blocks.networks.convolution import Conv
from shoal.blocks.types import Array

NATURE_SIDE = 36
"""The side of the smallest image that `nature` takes."""


def _scaled(channels: int, scale: float) -> int:
    return max(round(channels * scale), 1)


def nature(image: Array, activate: Callable[[Array], Array], scale: float = 1.0) -> Array:
    """Applies DQN's three convolutions, with 32, 64 and 64 channels.

    See "Human-level Control through Deep Reinforcement Learning" (Mnih et al., 2015).

    Args:
      image: the input, [H, W, C], at least 36x36.
      activate: the activation function.
      scale: multiplies the number of channels.

    Returns:
      The last feature map, [H', W', 64 * scale].
    """
    for channels, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
        image = activate(Conv(_scaled(channels, scale), kernel, stride)(image))
    return image


def data_efficient(image: Array, activate: Callable[[Array], Array], scale: float = 1.0) -> Array:
    """Applies data-efficient Rainbow's two 5x5 convolutions of stride 5, with 32 and 64 channels.

    See "When to Use Parametric Models in Reinforcement Learning?" (van Hasselt et al., 2019).

    Args:
      image: the input, [H, W, C], at least 25x25.
      activate: the activation function.
      scale: multiplies the number of channels.

    Returns:
      The last feature map, [H // 25, W // 25, 64 * scale].
    """
    # The second convolution never reads what the first makes of the remaining rows and columns.
    image = image[: len(image) // 25 * 25, : image.shape[1] // 25 * 25]
    for channels in (32, 64):
        image = activate(Conv(_scaled(channels, scale), 5, 5)(image))
    return image


def max_pool(image: Array) -> Array:
    """Takes the maximum of each 3x3 window, at a stride of 2, with XLA's SAME padding."""
    for axis in (0, 1):
        image = jnp.moveaxis(image, axis, 0)
        size = len(image)
        padded = jnp.pad(image, ((size % 2, 1), (0, 0), (0, 0)), constant_values=-jnp.inf)
        # Slices have a much faster gradient on a CPU than `lax.reduce_window` has.
        shifted = (padded[i : i + size : 2] for i in range(3))
        image = jnp.moveaxis(functools.reduce(jnp.maximum, shifted), 0, axis)
    return image


def _same(image: Array, channels: int, gain: float = 1.0) -> Array:
    return Conv(channels, gain=gain)(jnp.pad(image, ((1, 1), (1, 1), (0, 0))))


def cell_blocks(cells: Array, activate: Callable[[Array], Array], num_blocks: int = 2) -> Array:
    """Applies residual blocks of two padded 3x3 convolutions.

    Args:
      cells: an embedding of each cell, [H, W, C].
      activate: the activation function.
      num_blocks: the number of residual blocks.

    Returns:
      The new embeddings, [H, W, C].
    """
    channels = cells.shape[-1]
    for _ in range(num_blocks):
        # A block starts close to the identity, so that depth does not magnify the features.
        cells += _same(activate(_same(activate(cells), channels)), channels, 0.1)
    return cells


def resnet(image: Array, activate: Callable[[Array], Array], scale: float = 1.0) -> Array:
    """Applies IMPALA's three stages, of 16, 32 and 32 channels, with two residual blocks in each.

    See "IMPALA: Scalable Distributed Deep-RL with Importance Weighted Actor-Learner Architectures"
    (Espeholt et al., 2018), figure 3.

    Args:
      image: the input, [H, W, C].
      activate: the activation function.
      scale: multiplies the number of channels.

    Returns:
      The last feature map, [H', W', 32 * scale].
    """
    for channels in (_scaled(n, scale) for n in (16, 32, 32)):
        image = cell_blocks(max_pool(_same(image, channels)), activate)
    return activate(image)
