"""Consecutive layers as a list of operations, and the plain way to compute them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from shoal.blocks import platforms
from shoal.blocks.networks import products
from shoal.blocks.types import Array

# The kernels pad with zeros, and so need each of these to map 0 to 0.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "tanh": jnp.tanh,
    "relu": jax.nn.relu,
    "swish": jax.nn.swish,
    "elu": jax.nn.elu,
    "gelu": jax.nn.gelu,
}
MULTIPLY, ADD, NORMALIZE = "multiply", "add", "normalize"
LAYER_NORM_EPSILON = 1e-5

_NARROW = 8


class Operation(NamedTuple):
    """`MULTIPLY` by a matrix, `ADD` a vector, `NORMALIZE` and scale by one, or an activation."""

    name: str
    param: Array | None = None


class Chain(NamedTuple):
    """Some operations without their parameters."""

    names: tuple[str, ...]
    precision: str  # One of `products.PRECISIONS`.
    matmul_precision: str | None  # JAX's option, which says whether float32 may use TF32.

    def operations(self, params: Iterable[Array]) -> Iterator[Operation]:
        """Pairs the names with their parameters."""
        remaining = iter(params)
        return (Operation(n, None if n in ACTIVATIONS else next(remaining)) for n in self.names)


def params(operations: Iterable[Operation]) -> list[Array]:
    """Returns the parameters of those operations that have one."""
    return [param for _, param in operations if param is not None]


def _transposed_product(x: Array, w: Array) -> Array:
    """`x @ w`, arranged so that on a CPU the gradient of a narrow `w` is five times as fast."""
    # The barrier keeps XLA from undoing the transpose.
    return jnp.inner(x, jax.lax.optimization_barrier(w.T))


def _mean(x: Array) -> Array:
    """The mean of the last axis, as a product, which a CPU computes far sooner than a reduction."""
    weights = jnp.full(x.shape[-1], 1 / x.shape[-1], x.dtype)
    return jnp.dot(x, weights, precision="highest")[..., None]


def _standardized_and_factor(x: Array) -> tuple[Array, Array]:
    centered = x - _mean(x)
    factor = jax.lax.rsqrt(_mean(centered * centered) + LAYER_NORM_EPSILON)
    return centered * factor, factor


@jax.custom_jvp
def _standardized(x: Array) -> Array:
    return _standardized_and_factor(x)[0]


@_standardized.defjvp
def _standardized_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (y, factor), (dx,) = _standardized_and_factor(*primals), tangents
    return y, factor * (dx - _mean(dx) - y * _mean(y * dx))


def _normalized(x: Array, scale: Array) -> Array:
    """Layer normalisation, without its offset."""
    if not platforms.is_accelerator():
        return scale * _standardized(x)
    mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
    return scale * jax.lax.rsqrt(variance + LAYER_NORM_EPSILON) * (x - mean)


def apply(x: Array, operations: Iterable[Operation]) -> Array:
    """Applies operations to the last axis of `x`, one at a time."""
    for name, param in operations:
        if param is None:
            x = ACTIVATIONS[name](x)
        elif name == ADD:
            x += jnp.broadcast_to(param, x.shape)
        elif name == NORMALIZE:
            x = _normalized(x, jnp.broadcast_to(param, x.shape))
        elif 1 < param.shape[1] <= _NARROW < len(param) and products.precision() == "float32":
            x = jax.lax.platform_dependent(x, param, cpu=_transposed_product, default=jnp.dot)
        else:
            x = products.dot(x, param)
    return x


def apply_to_groups(chain: Chain, x: Array, *params: Array) -> Array:
    """Applies a chain to G groups of N rows, [G, N, D]. Each group has its own parameters."""

    def apply_to_group(x: Array, params: Sequence[Array]) -> Array:
        return apply(x, chain.operations(params))

    with (
        products.with_precision(chain.precision),
        jax.default_matmul_precision(chain.matmul_precision),
    ):
        return jax.vmap(apply_to_group)(x, params)


def padded(size: int) -> int:
    """Returns the size that an axis has in a kernel: a power of two, and at least 16."""
    return max(16, 1 << (size - 1).bit_length())
