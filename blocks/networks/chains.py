"""Consecutive layers as a list of operations, and the plain way to compute them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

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


def apply(x: Array, operations: Iterable[Operation]) -> Array:
    """Applies operations to the last axis of `x`, one at a time."""
    for name, param in operations:
        if param is None:
            x = ACTIVATIONS[name](x)
        elif name == ADD:
            x += jnp.broadcast_to(param, x.shape)
        elif name == NORMALIZE:
            mean, variance = x.mean(-1, keepdims=True), x.var(-1, keepdims=True)
            factor = jax.lax.rsqrt(variance + LAYER_NORM_EPSILON)
            x = jnp.broadcast_to(param, x.shape) * factor * (x - mean)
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
