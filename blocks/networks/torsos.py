"""Torsos: the layers from any pytree of features to one embedding."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from shoal.blocks import platforms, spaces
from shoal.blocks.errors import InputError
from shoal.blocks.networks import layers, stacks, structured, vision
from shoal.blocks.networks.chains import LAYER_NORM_EPSILON
from shoal.blocks.networks.convolution import Conv
from shoal.blocks.networks.encoding import encode
from shoal.blocks.networks.heads import Embedding, action_scores
from shoal.blocks.networks.layers import dense
from shoal.blocks.networks.memory import Remember
from shoal.blocks.networks.protocols import (
    DenseSettings,
    LayerNormSettings,
    TorsoSettings,
    check_nothing_ignored,
)
from shoal.blocks.types import Array, EnvSpec, Observation, PyTree

_RESIDUAL = {"simba": stacks.simba, "simba_v2": stacks.simba_v2}
_GRIDS = ("grid", "shortest_paths")
_FEW_CHANNELS = 16
# Images with sides this long get strided convolutions.
_LARGE_SIDE = 64


def _divide_by_rms(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + LAYER_NORM_EPSILON)


def _divide_by_rms_unrolled(x: Array) -> Array:
    """`_divide_by_rms` with no reduction or broadcast, which are slow on a CPU for a short axis."""
    size = x.shape[-1]
    factor = jax.lax.rsqrt(sum(jnp.split(x * x, size, axis=-1)) / size + LAYER_NORM_EPSILON)
    return x * jax.lax.concatenate([factor] * size, x.ndim - 1)


class _CenteredLayerNorm(hk.Module):
    """`hk.LayerNorm`, with the same parameters, for inputs whose mean is already 0."""

    def __call__(self, x: Array) -> Array:
        scale = hk.get_parameter("scale", x.shape[-1:], init=jnp.ones)
        offset = hk.get_parameter("offset", x.shape[-1:], init=jnp.zeros)
        if x.shape[-1] <= _FEW_CHANNELS:
            x = jax.lax.platform_dependent(x, cpu=_divide_by_rms_unrolled, default=_divide_by_rms)
        else:
            x = _divide_by_rms(x)
        return x * jnp.broadcast_to(scale, x.shape) + jnp.broadcast_to(offset, x.shape)


def mlp(
    features: PyTree,
    hidden_sizes: Sequence[int],
    activation: str = "tanh",
    layer_norm: bool = False,
) -> Array:
    """Flattens and concatenates all features, then applies a multi-layer perceptron.

    On a GPU it runs as one kernel, together with any `dense` head, if its sizes suit that.

    Args:
      features: any pytree of arrays, for one example.
      hidden_sizes: the widths of the dense layers.
      activation: the activation function after every layer, the last one included.
      layer_norm: whether to apply layer normalisation before each activation.

    Returns:
      The last layer's output, [hidden_sizes[-1]], or the flat features if there is no layer.
    """
    return layers.hidden(stacks.flatten(features), hidden_sizes, activation, layer_norm)


def _channels_last(layout: str, x: Any) -> Any:
    """Rearranges an image to [H, W, C]. Stacked frames become channels."""
    if not layout:
        return x
    x = x.transpose([layout.index(axis) for axis in "HWTC" if axis in layout])
    return x.reshape(*x.shape[:2], -1)


def _shapes(spec: EnvSpec) -> list[tuple[int, ...]]:
    """Returns the shape of each feature, with images as [H, W, C]."""
    pairs = zip(spaces.image_layouts(spec), jax.tree.leaves(spec.observation.features), strict=True)
    return [_channels_last(layout, np.empty(leaf.shape, bool)).shape for layout, leaf in pairs]


def torso_kind(spec: EnvSpec, network: str) -> str:
    """Resolves `auto` to the kind of torso that suits the spec. Other kinds are unchanged."""
    if network != "auto":
        return network
    if sizes := spaces.axis_sizes(spec):
        return "set" if "item" in sizes else "grid"
    leaves, sides = jax.tree.leaves(spec.observation.features), [0]
    for leaf, layout, shape in zip(leaves, spaces.image_layouts(spec), _shapes(spec), strict=True):
        sides.append(min(shape[:2]) if len(shape) == 3 else 0)
        if sides[-1] >= _LARGE_SIDE and (layout or spaces.is_pixels(leaf)):
            return "nature"
    return "cnn" if max(sides) >= spaces.MIN_IMAGE_SIDE else "mlp"


@dataclasses.dataclass(frozen=True)
class Torso:
    """The built-in torso: `encode`, then an encoder of images, a grid or a set, then `mlp`.

    The convolutions apply to every image (see `spaces.image_layouts`), and to every other feature
    of shape [H, W] or [H, W, C], if it is large enough for them.

    Attributes:
      spec: the env's spec.
      network: the encoder: "auto", "mlp", "cnn", "nature", "data_efficient", "resnet", "grid",
        "shortest_paths" or "set"; or "simba" or "simba_v2", which replace `mlp`, with a block for
        each hidden size.
      hidden_sizes: the widths of the dense layers.
      conv_channels: the channels of each convolution of "cnn".
      activation: the activation function: "tanh", "relu", "swish", "elu" or "gelu".
      layer_norm: whether to apply layer normalisation before each activation.
      conv_scale: multiplies the channels of "nature", "data_efficient" and "resnet".
      embedding_size: the width of each cell's or item's embedding, in a grid or a set.
      num_blocks: the number of residual blocks over a grid or a set.
      num_heads: the number of self-attention heads of "set".

    Examples:
      >>> from dm_env import specs
      >>> pixels = specs.BoundedArray((84, 84, 4), np.uint8, 0, 255)
      >>> Torso(EnvSpec(Observation(pixels), specs.DiscreteArray(6))).kind
      'nature'
    """

    spec: EnvSpec
    network: str = "auto"
    hidden_sizes: Sequence[int] = (64, 64)
    conv_channels: Sequence[int] = (16,)
    activation: str = "tanh"
    layer_norm: bool = False
    conv_scale: float = 1.0
    embedding_size: int = 32
    num_blocks: int = 2
    num_heads: int = 0

    @classmethod
    def of(cls, spec: EnvSpec, config: DenseSettings) -> Self:
        """Creates the torso that an agent's `Config` describes.

        Args:
          spec: the env's spec.
          config: a `TorsoSettings`, as a subclass of `settings.TorsoConfig` is, or a `Config` that
            sets only `hidden_sizes`. Either may also be a `LayerNormSettings`.

        Returns:
          The torso.

        Raises:
          InputError: if `config` lacks `hidden_sizes`, has only some of the other torso settings,
            or seems to misspell one.
        """
        values: dict[str, Any] = {}
        if isinstance(config, DenseSettings):
            values["hidden_sizes"] = config.hidden_sizes
        if isinstance(config, LayerNormSettings):
            values["layer_norm"] = config.layer_norm
        if isinstance(config, TorsoSettings):
            values.update(
                network=config.network,
                conv_channels=config.conv_channels,
                conv_scale=config.conv_scale,
                embedding_size=config.embedding_size,
                num_blocks=config.num_blocks,
                num_heads=config.num_heads,
                activation=config.activation,
            )
        names = [field.name for field in dataclasses.fields(cls)[1:]]
        check_nothing_ignored(config, [name for name in names if name not in values])
        if "hidden_sizes" not in values:
            raise InputError(
                "Torso.of needs a Config with the setting hidden_sizes. Derive the Config from "
                "settings.TorsoConfig, or pass values to networks.Torso yourself."
            )
        return cls(spec, **values)

    def __post_init__(self) -> None:
        shapes = [leaf.shape for leaf in jax.tree.leaves(self.spec.observation.features)]
        if self.kind == "set":
            if "item" not in spaces.axis_sizes(self.spec):
                raise InputError(
                    "network=set needs features whose spec is a spaces.Feature with the axis "
                    "'item', and this env has none. Use network=auto."
                )
            if self.embedding_size % (self.num_heads or 1):
                raise InputError(
                    f"embedding_size = {self.embedding_size} does not divide into num_heads = "
                    f"{self.num_heads}."
                )
        elif self.kind in _GRIDS:
            if "row" not in spaces.axis_sizes(structured.with_grid(self.spec)):
                raise InputError(
                    f"network={self.kind} needs a feature with two or three axes that are not "
                    f"items, but the features have shapes {', '.join(map(str, shapes))}. Use "
                    "network=auto."
                )
        elif self.kind in _RESIDUAL:
            if len({*self.hidden_sizes}) > 1:
                raise InputError(
                    f"network={self.kind} has a residual block for each hidden size, so they must "
                    f"be equal, and they are {', '.join(map(str, self.hidden_sizes))}."
                )
        elif self.kind != "mlp" and not any(map(self._is_image, _shapes(self.spec))):
            raise InputError(
                f"network={self.kind} needs a grid of at least {self._side}x{self._side}, but the "
                f"features have shapes {', '.join(map(str, shapes))}. Use network=mlp."
            )

    @property
    def kind(self) -> str:
        """The encoder in use: `network`, with `auto` resolved for this env."""
        return torso_kind(self.spec, self.network)

    @property
    def _side(self) -> int:
        sides = {"nature": vision.NATURE_SIDE, "data_efficient": 25, "resnet": 3}
        return sides.get(self.kind, 2 * len(self.conv_channels) + 1)

    def _is_image(self, shape: tuple[int, ...]) -> bool:
        return len(shape) in (2, 3) and min(shape[:2]) >= self._side

    def _activate(self, x: Array) -> Array:
        return layers.activate(x, self.activation, self.layer_norm)

    def _convolve(self, layout: str, shape: tuple[int, ...], x: Array) -> Array:
        if not self._is_image(shape):
            return x
        x = _channels_last(layout, x)
        x = x.reshape(*x.shape[:2], -1)
        if self.kind != "cnn":
            standard = {
                "nature": vision.nature,
                "data_efficient": vision.data_efficient,
                "resnet": vision.resnet,
            }
            return standard[self.kind](x, self._activate, self.conv_scale)
        for channels in self.conv_channels:
            # Outside a GPU's fused kernel, centring the weights is cheaper than centring each cell.
            if self.layer_norm and platforms.current() != "gpu":
                x = _CenteredLayerNorm(name="layer_norm")(Conv(channels, centered=True)(x))
                x = layers.activate(x, self.activation)
            else:
                x = self._activate(Conv(channels)(x))
        return x

    def _read(self, obs: Observation, by_parts: bool) -> tuple[PyTree, Array | None]:
        """Runs the encoder. Returns the input of the `mlp`, and the `Embedding`'s parts."""
        spec, sizes = self.spec, (self.embedding_size, self.num_blocks)
        if self.kind == "set":
            x, rest, positional = structured.read_set(
                spec, obs, self._activate, *sizes, self.num_heads
            )
        elif self.kind in _GRIDS:
            x, rest, positional = structured.read_grid(
                spec, obs, self._activate, *sizes, plan=self.kind != "grid"
            )
        elif self.kind in ("mlp", *_RESIDUAL):
            return encode(spec, obs.features), None
        else:
            features = jax.tree.leaves(encode(spec, obs.features))
            return [*map(self._convolve, spaces.image_layouts(spec), _shapes(spec), features)], None
        parts = structured.chosen_among(spec, x)
        # Pooling loses the order, so pool only if the parts or the offsets preserve it.
        if not (positional if parts is None else by_parts):
            return (x, rest), None
        elements = x.reshape(-1, self.embedding_size)
        return (elements.mean(axis=0), elements.max(axis=0), rest), parts

    @property
    def is_residual(self) -> bool:
        """Whether each of `hidden_sizes` is a residual block, which has its own normalisation."""
        return self.kind in _RESIDUAL

    def _dense(self, features: PyTree) -> Array:
        if self.is_residual and (sizes := self.hidden_sizes):
            return _RESIDUAL[self.kind](features, sizes[0], len(sizes), self.activation)
        return mlp(features, self.hidden_sizes, self.activation, self.layer_norm)

    def embed(self, obs: Observation, name: str = "torso") -> Embedding:
        """Embeds one observation for `action_scores`, which can score items or cells one by one.

        Args:
          obs: the observation.
          name: the Haiku scope of the parameters.

        Returns:
          The embedding of the whole observation, [D], and of any parts that actions choose among.
        """
        with hk.name_scope(name):
            whole, parts = self._read(obs, by_parts=True)
            return Embedding(self._dense(whole), parts)

    def __call__(
        self,
        obs: Observation,
        name: str = "torso",
        action: Array | None = None,
        **regularization: Any,
    ) -> Array:
        """Embeds one observation as a single vector, which suits any head.

        Args:
          obs: the observation.
          name: the Haiku scope of the parameters.
          action: a critic's action, which becomes a further input of the dense layers.
          **regularization: any keywords of `regularized_mlp`, which then replaces the `mlp`.

        Returns:
          The embedding, [D].
        """
        with hk.name_scope(name):
            whole, _ = self._read(obs, by_parts=False)
            if not regularization:
                return self._dense((whole, action))
            sizes = self.hidden_sizes, self.activation, self.layer_norm
            return stacks.regularized_mlp((whole, action), *sizes, **regularization)


def actor_critic(
    torso: Torso, shared: bool = False
) -> Callable[[Observation, int, Remember], tuple[Array, Array]]:
    """Creates the built-in network with a policy head and a value head.

    Args:
      torso: the torso.
      shared: whether the two heads share one torso. Otherwise each has a copy with its own weights.

    Returns:
      A Haiku function (observation, num_outputs, optional `Remember`) -> (policy outputs
      [num_outputs], a scalar value).
    """

    def network(
        obs: Observation, num_outputs: int, remember: Remember = lambda x: x
    ) -> tuple[Array, Array]:
        names = ["torso"] if shared else ["policy_torso", "value_torso"]
        embeddings = [torso.embed(obs, name) for name in names]
        vectors = remember([embedding.vector for embedding in embeddings])
        for_policy = embeddings[0]._replace(vector=vectors[0])
        # Small policy weights make the initial policy nearly uniform.
        outputs = action_scores(torso.spec, for_policy, num_outputs, 0.01, "policy")
        return outputs, dense(vectors[-1], 1, 1.0, "value")[0]

    return network
