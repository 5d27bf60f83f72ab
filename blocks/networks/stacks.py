"""Dense stacks other than the plain MLP: SimBa's two, and MLPs with dropout or renormalisation."""

import math
from collections.abc import Sequence

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks.networks import layers, modes
from shoal.blocks.networks.initializers import orthogonal
from shoal.blocks.types import Array, PyTree

_EXPANSION, _SHIFT = 4, 3.0
# The name of the matrices whose columns `project` keeps at length 1.
_UNIT = "unit_w"
# Those of CrossQ's authors.
_MOMENTUM, _EPSILON, _MAX_RATIO, _MAX_SHIFT = 0.99, 1e-3, 3.0, 5.0


def flatten(features: PyTree) -> Array:
    """Concatenates all features of one example, as floats."""
    return jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(features)])


def simba(features: PyTree, width: int, num_blocks: int, activation: str = "relu") -> Array:
    """Applies SimBa: a linear layer, pre-norm residual MLP blocks, and a last layer normalisation.

    It expects standardised features. See "SimBa: Simplicity Bias for Scaling Up Parameters in Deep
    Reinforcement Learning" (Lee et al., 2025).

    Args:
      features: any pytree of arrays, for one example.
      width: that of the residual stream. Each block's hidden layer is four times as wide.
      num_blocks: the number of blocks.
      activation: the activation function inside each block.

    Returns:
      The embedding, [width].
    """
    x = layers.dense(flatten(features), width, 1.0)
    for _ in range(num_blocks):
        inner = layers.hidden(layers.layer_norm(x), [_EXPANSION * width], activation)
        x = x + layers.dense(inner, width, 1.0)
    return layers.layer_norm(x)


def _unit(x: Array, axis: int = -1) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).sum(axis, keepdims=True) + 1e-16)


class _UnitLinear(hk.Module):
    """A linear layer with no bias, each of whose outputs has weights of length 1."""

    def __call__(self, x: Array, size: int) -> Array:
        w = hk.get_parameter(
            _UNIT, (len(x), size), init=lambda *form: _unit(orthogonal(1.0)(*form), 0)
        )
        return x @ w


class _Scaler(hk.Module):
    """Multiplies by a vector that starts at `start`. Adam moves it faster the lower `scale` is."""

    def __call__(self, x: Array, start: float, scale: float) -> Array:
        return (
            x
            * hk.get_parameter("scale", x.shape, init=hk.initializers.Constant(scale))
            * (start / scale)
        )


def simba_v2(features: PyTree, width: int, num_blocks: int, activation: str = "relu") -> Array:
    """Applies SimbaV2, whose features and weights stay on the unit sphere.

    It expects standardised features, and `project` after each step of the optimiser, which
    `optimizers.apply_gradients` does. See "Hyperspherical Normalization for Scalable Deep
    Reinforcement Learning" (Lee et al., 2025).

    Args:
      features: any pytree of arrays, for one example.
      width: that of the residual stream. Each block's hidden layer is four times as wide.
      num_blocks: the number of blocks.
      activation: the activation function inside each block.

    Returns:
      The embedding, [width]. It is scaled to a root mean square of 1, as a linear head expects.
    """
    gain, inner_gain = math.sqrt(2 / width), math.sqrt(2 / (_EXPANSION * width))
    # Without the added constant, normalising would lose the input's length.
    x = _unit(jnp.append(flatten(features), _SHIFT))
    x = _unit(_Scaler()(_UnitLinear()(x, width), gain, gain))
    for _ in range(num_blocks):
        inner = _Scaler()(_UnitLinear()(x, _EXPANSION * width), inner_gain, inner_gain)
        goal = _unit(_UnitLinear()(layers.activate(inner, activation) + 1e-8, width))
        x = _unit(x + _Scaler()(goal - x, 1 / (num_blocks + 1), 1 / math.sqrt(width)))
    return x * math.sqrt(width)


def project(weights: PyTree) -> PyTree:
    """Puts the weights of any `simba_v2` back on the unit sphere, and leaves all others alone.

    Args:
      weights: a network's or an ensemble's weights, or a pytree of several.

    Returns:
      The projected weights.
    """

    def on_sphere(path: tuple[object, ...], x: Array) -> Array:
        return _unit(x, -2) if path[-1:] == (jax.tree_util.DictKey(_UNIT),) else x

    return jax.tree.map_with_path(on_sphere, weights)


class BatchRenorm(hk.Module):
    """Batch renormalisation of one example's vector, over the batch `BATCH`.

    In training it standardises by the batch's moments, and then corrects towards the running ones,
    which it uses alone otherwise. See "Batch Renormalization" (Ioffe, 2017).

    Args:
      warmup: the number of updates for which it is plain batch normalisation.
      name: the Haiku module's name.
    """

    def __init__(self, warmup: int, name: str | None = None) -> None:
        super().__init__(name=name)
        self._warmup = warmup

    def __call__(self, x: Array) -> Array:
        """Normalises a vector.

        Args:
          x: one example's, [D].

        Returns:
          The output, [D].
        """
        mean = hk.get_state("mean", x.shape, init=jnp.zeros)
        variance = hk.get_state("variance", x.shape, init=jnp.ones)
        updates, std = hk.get_state("updates", (), init=jnp.zeros), jnp.sqrt(variance + _EPSILON)
        if modes.uses_batch_statistics() and not hk.running_init():
            batch_mean = jax.lax.pmean(x, modes.BATCH)
            batch_variance = jax.lax.pmean(jnp.square(x - batch_mean), modes.BATCH)
            batch_std, is_warm = jnp.sqrt(batch_variance + _EPSILON), updates >= self._warmup
            ratio = jnp.where(is_warm, jnp.clip(batch_std / std, 1 / _MAX_RATIO, _MAX_RATIO), 1)
            shift = jnp.where(
                is_warm, jnp.clip((batch_mean - mean) / std, -_MAX_SHIFT, _MAX_SHIFT), 0
            )
            ratio, shift = jax.lax.stop_gradient((ratio, shift))
            x = (x - batch_mean) / batch_std * ratio + shift
            hk.set_state("mean", batch_mean + _MOMENTUM * (mean - batch_mean))
            hk.set_state("variance", batch_variance + _MOMENTUM * (variance - batch_variance))
            hk.set_state("updates", updates + 1)
        else:
            x = (x - mean) / std
        scale = hk.get_parameter("scale", x.shape, init=jnp.ones)
        return x * scale + hk.get_parameter("offset", x.shape, init=jnp.zeros)


def regularized_mlp(
    features: PyTree,
    hidden_sizes: Sequence[int],
    activation: str = "relu",
    layer_norm: bool = False,
    *,
    dropout: float = 0.0,
    renorm_warmup: int | None = None,
) -> Array:
    """Applies an MLP with DroQ's dropout, or with CrossQ's batch renormalisation, or both.

    Args:
      features: any pytree of arrays, for one example.
      hidden_sizes: the widths of the dense layers.
      activation: the activation function after every layer.
      layer_norm: whether to apply layer normalisation before each activation.
      dropout: the rate of dropout, which comes straight after each dense layer.
      renorm_warmup: that of a `BatchRenorm` of the input and of each activation; or None for none.

    Returns:
      The last layer's output, [hidden_sizes[-1]].
    """

    def renormalized(x: Array) -> Array:
        return x if renorm_warmup is None else BatchRenorm(renorm_warmup)(x)

    x = renormalized(flatten(features))
    for size in hidden_sizes:
        x = layers.dense(x, size)
        x = modes.dropout(x, dropout) if dropout else x
        x = renormalized(layers.activate(x, activation, layer_norm))
    return x
