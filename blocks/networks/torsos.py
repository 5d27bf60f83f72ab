"""From any pytree of features to one embedding."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import haiku as hk
import jax
import jax.numpy as jnp
from dm_env import specs

from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.networks import vision
from shoal.blocks.networks.convolution import Conv
from shoal.blocks.networks.heads import dense
from shoal.blocks.types import Array, EnvSpec, Observation, PyTree

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "swish": jax.nn.swish,
    "elu": jax.nn.elu,
    "gelu": jax.nn.gelu,
}


def encode(spec: EnvSpec, features: PyTree) -> PyTree:
    """Features as floats: labels one-hot, pixels in [0, 1], and all others as they are."""

    def encode_leaf(leaf: specs.Array, x: Array) -> Array:
        if spaces.is_categorical(leaf):
            return jax.nn.one_hot(x, leaf.num_values)
        x = jnp.asarray(x, jnp.float32)
        return x / 255 if spaces.is_pixels(leaf) else x

    return jax.tree.map(encode_leaf, spec.observation.features, features)


def _activate(x: Array, activation: str, layer_norm: bool) -> Array:
    if layer_norm:
        x = hk.LayerNorm(-1, create_scale=True, create_offset=True)(x)
    return ACTIVATIONS[activation](x)


def mlp(
    features: PyTree,
    hidden_sizes: Sequence[int],
    activation: str = "tanh",
    layer_norm: bool = False,
) -> Array:
    """Dense layers, each with its activation, over all the features flattened and joined."""
    x = jnp.concatenate([jnp.ravel(leaf).astype(float) for leaf in jax.tree.leaves(features)])
    for size in hidden_sizes:
        x = _activate(dense(x, size), activation, layer_norm)
    return x


def torso_kind(network: str, spec: EnvSpec) -> str:
    """What `network` means for this env: itself, or for `auto` one of mlp, cnn and nature."""
    if network != "auto":
        return network
    images = [leaf for leaf in jax.tree.leaves(spec.observation.features) if len(leaf.shape) == 3]
    if any(spaces.is_pixels(leaf) and min(leaf.shape[:2]) >= 64 for leaf in images):
        return "nature"
    return "cnn" if any(min(leaf.shape[:2]) >= 8 for leaf in images) else "mlp"


@dataclasses.dataclass(frozen=True)
class Torso:
    """The built-in torso: `encode`, then convolutions over each grid if it has any, then `mlp`.

    A grid is a feature of shape [H, W] or [H, W, C] that is large enough for the convolutions.
    """

    spec: EnvSpec
    network: str = "auto"
    hidden_sizes: Sequence[int] = (64, 64)
    conv_channels: Sequence[int] = (16,)
    activation: str = "tanh"
    layer_norm: bool = False
    conv_scale: float = 1.0

    @classmethod
    def of(cls, spec: EnvSpec, config: Any) -> Self:
        """The torso that an agent's `Config` describes, by the fields that share these names."""
        names = [field.name for field in dataclasses.fields(cls)[1:]]
        return cls(spec, **{name: getattr(config, name) for name in names if hasattr(config, name)})

    def __post_init__(self) -> None:
        shapes = [leaf.shape for leaf in jax.tree.leaves(self.spec.observation.features)]
        if self._kind != "mlp" and not any(map(self._is_grid, shapes)):
            raise InputError(
                f"network={self._kind} needs a grid of at least {self._side}x{self._side}, but the "
                f"features have shapes {', '.join(map(str, shapes))}. Use network=mlp."
            )

    @property
    def _kind(self) -> str:
        return torso_kind(self.network, self.spec)

    @property
    def _side(self) -> int:
        sides = {"nature": vision.NATURE_SIDE, "resnet": 3}
        return sides.get(self._kind, 2 * len(self.conv_channels) + 1)

    def _is_grid(self, shape: tuple[int, ...]) -> bool:
        return len(shape) in (2, 3) and min(shape[:2]) >= self._side

    def _convolve(self, x: Array) -> Array:
        if not self._is_grid(x.shape):
            return x
        x = jnp.atleast_3d(x)
        activate = functools.partial(
            _activate, activation=self.activation, layer_norm=self.layer_norm
        )
        if self._kind != "cnn":
            standard = {"nature": vision.nature, "resnet": vision.resnet}
            return standard[self._kind](x, activate, self.conv_scale)
        for channels in self.conv_channels:
            x = activate(Conv(channels)(x))
        return x

    def __call__(self, features: PyTree, name: str = "torso", action: Array | None = None) -> Array:
        """The embedding, from parameters kept under `name`. A critic's `action` joins the `mlp`."""
        with hk.name_scope(name):
            features = encode(self.spec, features)
            if self._kind != "mlp":
                features = jax.tree.map(self._convolve, features)
            return mlp((features, action), self.hidden_sizes, self.activation, self.layer_norm)


def embedder(torso: Torso, own: Callable[..., Array] | None, *inputs: str) -> Callable[..., Array]:
    """A function from the named inputs to a vector: a user's `own` network, or else the torso.

    Args:
      torso: the built-in torso.
      own: the user's Haiku function, or None. Its output is flattened.
      *inputs: "obs", and perhaps "action".
    """
    if own is None:
        return lambda obs, action=None: torso(obs.features, action=action)
    wanted = f"This agent's network must be a function ({', '.join(inputs)}) -> one array"
    try:
        inspect.signature(own).bind(*inputs)
    except TypeError as error:
        raise InputError(f"{wanted}: {error}.") from None

    def embed(*given: Any) -> Array:
        out = own(*given)
        if not isinstance(out, jax.Array):
            raise InputError(f"{wanted}, but it gave a {type(out).__name__}.")
        return out.ravel()

    return embed


def actor_critic(
    torso: Torso, shared: bool = False
) -> Callable[[Observation, int], tuple[Array, Array]]:
    """A network from (observation, number of policy outputs) to (those outputs, a scalar value)."""

    def network(obs: Observation, num_outputs: int) -> tuple[Array, Array]:
        for_policy = torso(obs.features, "torso" if shared else "policy_torso")
        for_value = for_policy if shared else torso(obs.features, "value_torso")
        # Small policy weights make the first policy nearly uniform.
        return dense(for_policy, num_outputs, 0.01, "policy"), dense(for_value, 1, 1.0, "value")[0]

    return network
