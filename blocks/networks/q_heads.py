"""Heads of Q-networks: noisy layers, dueling streams and IQN's embedding of quantile levels."""

import math
import zlib
from collections.abc import Callable, Sequence

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks.networks.layers import activate, dense, hidden
from shoal.blocks.types import Array, Key

_COSINES = 64


def noisy_dense(key: Key | None, x: Array, size: int, name: str, sigma: float = 0.5) -> Array:
    """Applies a linear layer with learned, factorised Gaussian noise on its weights.

    See "Noisy Networks for Exploration" (Fortunato et al., 2018), equations 10 and 11.

    Args:
      key: the random key for the noise. With None, only the mean weights are used.
      x: the input, [..., D].
      size: the number of outputs.
      name: the Haiku module's name.
      sigma: the initial scale of the noise, the paper's sigma_0.

    Returns:
      The output, [..., size].
    """
    bound = 1 / math.sqrt(x.shape[-1])
    mean, spread = (
        hk.initializers.RandomUniform(-bound, bound),
        hk.initializers.Constant(sigma * bound),
    )
    out = hk.Linear(size, w_init=mean, b_init=mean, name=name)(x)
    if key is None:
        return out
    normal = jax.random.normal(key, (x.shape[-1] + size,))
    before, after = jnp.split(jnp.sign(normal) * jnp.sqrt(jnp.abs(normal)), [x.shape[-1]])
    noise = hk.Linear(size, w_init=spread, b_init=spread, name=f"{name}_noise")
    return out + noise(x * jnp.broadcast_to(before, x.shape)) * jnp.broadcast_to(after, out.shape)


def noisy_layers(key: Key | None, sigma: float = 0.5) -> Callable[[Array, int, str], Array]:
    """Adapts `noisy_dense` to the `layer` argument of `q_head`.

    Args:
      key: the random key for the noise, or None for none. Each layer folds its name into it.
      sigma: the initial scale of the noise.

    Returns:
      A Haiku function (input [..., D], size, name) -> output [..., size].
    """

    def layer(x: Array, size: int, name: str) -> Array:
        layer_key = None if key is None else jax.random.fold_in(key, zlib.crc32(name.encode()) >> 1)
        return noisy_dense(layer_key, x, size, name, sigma)

    return layer


def with_levels(embedding: Array, levels: Array) -> Array:
    """Multiplies an embedding by IQN's cosine embedding of each quantile level.

    See "Implicit Quantile Networks for Distributional Reinforcement Learning" (Dabney et al.,
    2018), equation 4.

    Args:
      embedding: the torso's output, [D].
      levels: quantile levels between 0 and 1, [N].

    Returns:
      One embedding for each level, [N, D].
    """
    cosines = jnp.cos(jnp.pi * jnp.outer(levels, jnp.arange(_COSINES)))
    return embedding[None] * jax.nn.relu(dense(cosines, embedding.size, 1.0, "levels"))


def dueling_values(
    value: Array, advantages: Array, axis: int = -1, *, center_first: bool = False
) -> Array:
    """Combines a state's value with its actions' advantages: Q = V + A - mean(A).

    See "Dueling Network Architectures for Deep Reinforcement Learning" (Wang et al., 2016),
    equation 9.

    Args:
      value: the state's value, shaped like `advantages` but with a size of 1 along `axis`.
      advantages: the advantages, such as [A].
      axis: the axis of the actions.
      center_first: whether to subtract the mean before adding the value. Only the rounding
        differs, but that is enough to change what a seed learns.

    Returns:
      The action values, shaped like `advantages`.

    Examples:
      >>> dueling_values(jnp.array([10.0]), jnp.array([1.0, 2.0, 6.0])).tolist()
      [8.0, 9.0, 13.0]
    """
    if center_first:
        return advantages - advantages.mean(axis, keepdims=True) + value
    return value + advantages - advantages.mean(axis, keepdims=True)


def q_head(
    embedding: Array,
    shape: tuple[int, int],
    hidden_sizes: Sequence[int] = (),
    activation: str = "relu",
    *,
    dueling: bool = False,
    layer: Callable[[Array, int, str], Array] | None = None,
    layer_norm: bool = False,
) -> Array:
    """Computes N numbers, such as logits or quantiles, for each of A actions.

    Args:
      embedding: the torso's output, [..., D].
      shape: (A, N).
      hidden_sizes: the widths of the head's hidden layers.
      activation: their activation function.
      dueling: whether to compute a value and advantages in separate streams of layers, and combine
        them with `dueling_values`.
      layer: a Haiku function (input, size, name) -> output that replaces the linear layers.
      layer_norm: whether to normalise each hidden layer before its activation.

    Returns:
      The outputs, [..., A, N].
    """

    def stream(name: str, rows: int) -> Array:
        x, outputs = embedding, rows * shape[1]
        if layer:
            for i, size in enumerate(hidden_sizes):
                x = activate(layer(x, size, f"{name}_hidden{i}"), activation, layer_norm)
            x = layer(x, outputs, name)
        else:
            x = hidden(x, hidden_sizes, activation, layer_norm, name=name + "_hidden{}")
            x = dense(x, outputs, 0.1, name)
        return x.reshape(*embedding.shape[:-1], rows, shape[1])

    outputs = stream("actions", shape[0])
    return dueling_values(stream("value", 1), outputs, axis=-2) if dueling else outputs
