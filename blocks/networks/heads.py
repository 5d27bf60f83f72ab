"""From an embedding to outputs, and from outputs to a distribution over actions."""

import math
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from shoal.blocks import distributions, spaces
from shoal.blocks.errors import InputError
from shoal.blocks.networks.initializers import orthogonal
from shoal.blocks.types import Array, EnvSpec

_NARROW = 8


class _NarrowLinear(hk.Module):
    """`hk.Linear`, with its parameters, for a few outputs.

    On a CPU, the product that gives the weights' gradient is five times as fast with its narrow
    side first. The barrier keeps XLA from turning it back.
    """

    def __init__(self, size: int, gain: float, name: str) -> None:
        super().__init__(name=name)
        self._size, self._gain = size, gain

    def __call__(self, x: Array) -> Array:
        w = hk.get_parameter("w", (x.shape[-1], self._size), x.dtype, orthogonal(self._gain))
        b = hk.get_parameter("b", (self._size,), x.dtype, jnp.zeros)
        out = jnp.inner(x, jax.lax.optimization_barrier(w.T))
        return out + jnp.broadcast_to(b, out.shape)


def dense(x: Array, size: int, gain: float = math.sqrt(2), name: str | None = None) -> Array:
    """A linear layer whose weights start orthogonal, with this `gain`."""
    if 1 < size <= _NARROW < x.shape[-1] and jax.default_backend() == "cpu":
        return _NarrowLinear(size, gain, name or "linear")(x)
    return hk.Linear(size, w_init=orthogonal(gain), name=name)(x)


class Embedding(NamedTuple):
    """What a torso gives a head.

    Attributes:
      vector: of the whole observation, [D].
      parts: of each item, cell, row or column that actions choose among, [..., E]; or None.
    """

    vector: Array
    parts: Array | None = None


def action_scores(spec: EnvSpec, embedding: Embedding, size: int, gain: float, name: str) -> Array:
    """`size` logits, means or values, from a last layer whose weights start with this `gain`.

    Where there are parts, and an output for each of the spec's, the same layers score every part
    beside the vector, as in "Pointer Networks" (Vinyals et al., 2015).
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
    """The distribution that suits an env's actions.

    Args:
      spec: the env's spec.
      outputs: `spaces.num_outputs(spec)` numbers: logits, or means on a scale where the bounds are
        -1 and 1.
      mask: the observation's action mask.
      squash: whether continuous actions pass through tanh, in place of being clipped.
      initial_std: where the learned, state-independent standard deviation starts, on that scale.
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
