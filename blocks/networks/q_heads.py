"""The parts that DQN's descendants put after a torso: noisy layers, dueling and quantile inputs."""

import math
import zlib
from collections.abc import Callable, Sequence

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks.networks.heads import dense
from shoal.blocks.networks.torsos import ACTIVATIONS
from shoal.blocks.types import Array, Key

_COSINES = 64


def noisy_dense(key: Key | None, x: Array, size: int, name: str, sigma: float = 0.5) -> Array:
    """A linear layer with learned, factorised Gaussian noise on its weights.

    See "Noisy Networks for Exploration" (Fortunato et al., 2018), equations 10 and 11.

    Args:
      key: draws the noise. With None there is none, and the mean weights act.
      x: the input, [..., D].
      size: the number of outputs.
      name: where the parameters are kept.
      sigma: the paper's sigma_0, the noise's first size.
    """
    bound = 1 / math.sqrt(x.shape[-1])
    mean, spread = (
        hk.initializers.RandomUniform(-bound, bound),
        hk.initializers.Constant(sigma * bound),
    )
    out = hk.Linear(size, w_init=mean, b_init=mean, name=name)(x)
    if key is None:
        return out
    draws = jax.random.normal(key, (x.shape[-1] + size,))
    before, after = jnp.split(jnp.sign(draws) * jnp.sqrt(jnp.abs(draws)), [x.shape[-1]])
    noise = hk.Linear(size, w_init=spread, b_init=spread, name=f"{name}_noise")
    return out + noise(x * jnp.broadcast_to(before, x.shape)) * jnp.broadcast_to(after, out.shape)


def noisy_layers(key: Key | None) -> Callable[[Array, int, str], Array]:
    """`noisy_dense` as a `layer` for `q_head`. Each layer's name gives it a key of its own."""

    def layer(x: Array, size: int, name: str) -> Array:
        own = None if key is None else jax.random.fold_in(key, zlib.crc32(name.encode()) >> 1)
        return noisy_dense(own, x, size, name)

    return layer


def with_levels(embedding: Array, levels: Array) -> Array:
    """An embedding [D] as seen at each quantile level [N], giving [N, D].

    See "Implicit Quantile Networks for Distributional Reinforcement Learning" (Dabney et al.,
    2018), equation 4.
    """
    cosines = jnp.cos(jnp.pi * jnp.outer(levels, jnp.arange(_COSINES)))
    return embedding[None] * jax.nn.relu(dense(cosines, embedding.size, 1.0, "levels"))


def q_head(
    embedding: Array,
    shape: tuple[int, int],
    hidden_sizes: Sequence[int] = (),
    activation: str = "relu",
    *,
    dueling: bool = False,
    layer: Callable[[Array, int, str], Array] | None = None,
) -> Array:
    """From an embedding [..., D] to outputs [..., A, N]: N numbers for each of A actions.

    Args:
      embedding: what a torso gave.
      shape: (A, N).
      hidden_sizes: the widths of the dense layers on the way.
      activation: their non-linearity.
      dueling: whether the outputs are a value plus advantages of mean 0, each from layers of its
        own. See "Dueling Network Architectures" (Wang et al., 2016).
      layer: (input, size, name) -> output, in place of plain linear layers.
    """

    def stream(name: str, rows: int) -> Array:
        x = embedding
        for i, size in enumerate(hidden_sizes):
            own = f"{name}_hidden{i}"
            x = layer(x, size, own) if layer else dense(x, size, name=own)
            x = ACTIVATIONS[activation](x)
        size = rows * shape[1]
        x = layer(x, size, name) if layer else dense(x, size, 0.1, name)
        return x.reshape(*embedding.shape[:-1], rows, shape[1])

    outputs = stream("actions", shape[0])
    if dueling:
        return stream("value", 1) + outputs - outputs.mean(axis=-2, keepdims=True)
    return outputs
