"""Heads: the layers from an embedding to outputs, and to a distribution over actions."""

import math
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from shoal.blocks import distributions, spaces
from shoal.blocks.errors import InputError
from shoal.blocks.networks.layers import dense
from shoal.blocks.types import Array, EnvSpec

_MIN_LOG_STD, _MAX_LOG_STD = -5.0, 2.0


class Embedding(NamedTuple):
    """The output of a torso, and the input of a head.

    Attributes:
      vector: the embedding of the whole observation, [D].
      parts: an embedding of each item, cell, row or column that the actions choose among,
        [..., E], or None if they choose among no such thing.
    """

    vector: Array
    parts: Array | None = None


def action_scores(spec: EnvSpec, embedding: Embedding, size: int, gain: float, name: str) -> Array:
    """Computes logits, means or action values from an embedding.

    If the embedding has parts and `size` is `spaces.num_outputs(spec)`, shared layers score every
    part, as in "Pointer Networks" (Vinyals et al., 2015). Otherwise this is one linear layer.

    Args:
      spec: the env's spec.
      embedding: the torso's output.
      size: the number of outputs.
      gain: the scale of the last layer's initial weights.
      name: the last layer's name, and the prefix of the others'.

    Returns:
      The scores, [size].
    """
    vector, parts = embedding
    if parts is None:
        return dense(vector, size, gain, name)
    if size != spaces.num_outputs(spec):
        return dense(jnp.concatenate([vector, parts.ravel()]), size, gain, name)
    width = min(parts.shape[-1], vector.size)
    hidden = dense(parts, width, name=f"{name}_parts")
    hidden += jnp.broadcast_to(dense(vector, width, 1.0, f"{name}_whole"), hidden.shape)
    shape, named = spaces.outputs_shape(spec), [i for i, x in enumerate(spec.action_axes) if x]
    others = [n for i, n in enumerate(shape) if i not in named]
    scores = dense(jax.nn.relu(hidden), math.prod(others), gain, name)
    scores = scores.reshape(*parts.shape[:-1], *others)
    return jnp.moveaxis(scores, range(len(named)), named).ravel()


def policy_head(
    spec: EnvSpec,
    outputs: Array,
    mask: Array | None,
    *,
    squash: bool = False,
    initial_std: float = 1.0,
) -> distributions.Distribution:
    """Turns a network's outputs into the kind of distribution that suits an env's actions.

    Args:
      spec: the env's spec.
      outputs: logits, or means on a scale where the action bounds are -1 and 1,
        [`spaces.num_outputs(spec)`].
      mask: the observation's action mask, or None.
      squash: whether to bound continuous actions with tanh instead of clipping them.
      initial_std: the initial standard deviation, on the same scale as the means. It is a learned
        parameter that does not depend on the observation.

    Returns:
      A categorical distribution for discrete actions, or a Gaussian one for continuous actions.
    """
    if outputs.size != spaces.num_outputs(spec):
        raise InputError(
            f"The network gave policy outputs of shape {outputs.shape}, but these actions need "
            f"({spaces.num_outputs(spec)},)."
        )
    if not spaces.is_continuous(spec):
        return distributions.over_choices(spec, outputs, mask)

    shape = spec.action.shape
    low, high, bounded = spaces.bounds(spec)
    start = hk.initializers.Constant(math.log(initial_std))
    mean, std = outputs.reshape(shape), jnp.exp(hk.get_parameter("log_std", shape, init=start))
    if squash:
        if not bounded.all():
            raise InputError("Squashed actions need finite bounds, and these have none.")
        return distributions.SquashedGaussian(mean, std, jnp.asarray(low), jnp.asarray(high))
    bottom, top = np.where(bounded, low, -1), np.where(bounded, high, 1)
    centre, half_range = (top + bottom) / 2, (top - bottom) / 2
    return distributions.Gaussian(
        mean * half_range + centre, std * half_range, jnp.asarray(low), jnp.asarray(high)
    )


def squashed_gaussian_head(embedding: Array, size: int) -> distributions.SquashedGaussian:
    """SAC's policy head: a tanh-squashed Gaussian whose mean and spread depend on the observation.

    See "Soft Actor-Critic Algorithms and Applications" (Haarnoja et al., 2018), appendix C.

    Args:
      embedding: the torso's output, [D].
      size: the number of action dimensions.

    Returns:
      A distribution over actions in [-1, 1], [size]. Its log standard deviation is in (-5, 2).
    """
    mean, spread = dense(embedding, 2 * size, 0.01, "policy").reshape(2, -1)
    # Unlike clipping, a sigmoid keeps a gradient. The shift starts the standard deviation near 1.
    log_std = _MIN_LOG_STD + (_MAX_LOG_STD - _MIN_LOG_STD) * jax.nn.sigmoid(spread + 0.9)
    return distributions.SquashedGaussian(mean, jnp.exp(log_std))
