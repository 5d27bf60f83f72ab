"""Dense layers, layer normalisation and activations, with the parameters of Haiku's own."""

import math
from collections.abc import Sequence
from typing import Any

import haiku as hk
import jax.numpy as jnp

from shoal.blocks.networks import chains, fusion
from shoal.blocks.networks.chains import ADD, MULTIPLY, NORMALIZE, Operation
from shoal.blocks.networks.initializers import orthogonal
from shoal.blocks.types import Array

_RELU_GAIN = math.sqrt(2)


class _Linear(hk.Module):
    def __call__(self, inputs: int, outputs: int, gain: float, dtype: Any) -> list[Operation]:
        w = hk.get_parameter("w", (inputs, outputs), dtype, orthogonal(gain))
        b = hk.get_parameter("b", (outputs,), dtype, jnp.zeros)
        return [Operation(MULTIPLY, w), Operation(ADD, b)]


class _LayerNorm(hk.Module):
    def __call__(self, size: int, dtype: Any) -> list[Operation]:
        scale = hk.get_parameter("scale", (size,), dtype, jnp.ones)
        offset = hk.get_parameter("offset", (size,), dtype, jnp.zeros)
        return [Operation(NORMALIZE, scale), Operation(ADD, offset)]


def _activation(name: str, layer_norm: bool, size: int, dtype: Any) -> list[Operation]:
    return [*(_LayerNorm("layer_norm")(size, dtype) if layer_norm else ()), Operation(name)]


def layer_norm(x: Array) -> Array:
    """Applies layer normalisation to the last axis."""
    return chains.apply(x, _LayerNorm("layer_norm")(x.shape[-1], x.dtype))


def activate(x: Array, activation: str, layer_norm: bool = False) -> Array:
    """Applies an activation function, after any layer normalisation of the last axis."""
    return fusion.apply(x, _activation(activation, layer_norm, x.shape[-1], x.dtype))


def dense(x: Array, size: int, gain: float = _RELU_GAIN, name: str | None = None) -> Array:
    """Applies a linear layer with orthogonal initial weights and zero initial biases.

    On a GPU, if `x` is the result of `mlp` or of `dense`, this layer joins their kernel.

    Args:
      x: the input, [..., D].
      size: the number of outputs.
      gain: the scale of the initial weights.
      name: the Haiku module's name.

    Returns:
      The output, [..., size].
    """
    return fusion.apply(x, _Linear(name or "linear")(x.shape[-1], size, gain, x.dtype))


def hidden(
    x: Array, sizes: Sequence[int], activation: str, layer_norm: bool = False, name: str = "linear"
) -> Array:
    """Applies dense layers that each end in `activate`. `name` may have {} for a layer's number."""
    operations = []
    for i, (inputs, size) in enumerate(zip((x.shape[-1], *sizes), sizes, strict=False)):
        operations += _Linear(name.replace("{}", str(i)))(inputs, size, _RELU_GAIN, x.dtype)
        operations += _activation(activation, layer_norm, size, x.dtype)
    return fusion.apply(x, operations)
