"""Finds the consecutive layers of a network that one GPU kernel can compute.

Each result remembers the chain of layers that made it. A layer that is given such a result extends
that chain, so a head is fused with its torso however the two are called. The compiler then removes
the shorter chain, unless its result has another use.
"""

import os
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from shoal.blocks import platforms
from shoal.blocks.networks import chains, primitives, products
from shoal.blocks.networks.chains import Chain, Operation
from shoal.blocks.types import Array

# After padding. A block of the backward kernel holds every weight in its shared memory, and every
# gradient in its registers. These allow two hidden layers of 128, which nearly fill the registers.
MAX_WIDTH, MAX_WEIGHTS = 256, 20_480

# By the `id` and the precision of each live result: its chain's input and operations.
_CHAINS: dict[tuple[int, Any], tuple[Array, list[Operation]]] = {}


def _precisions() -> tuple[str, str | None]:
    return products.precision(), jax.config.values["jax_default_matmul_precision"]


def _fits(x: Array, operations: Sequence[Operation]) -> bool:
    shapes = [[*map(chains.padded, param.shape)] for param in chains.params(operations)]
    weights = sum(shape[0] * shape[1] for shape in shapes if len(shape) == 2)
    return weights <= MAX_WEIGHTS and max([x.shape[-1], *map(max, shapes)]) <= MAX_WIDTH


def _compute(x: Array, operations: Sequence[Operation]) -> Array:
    names = tuple(name for name, _ in operations)
    # XLA has its own kernels for one product and whatever follows it element by element.
    if chains.MULTIPLY not in (names if chains.NORMALIZE in names else names[1:]):
        return chains.apply(x, operations)
    return primitives.apply(Chain(names, *_precisions()), x, chains.params(operations))


def _can_fuse(arrays: Sequence[Array]) -> bool:
    if platforms.current() != "gpu" or os.environ.get("SHOAL_FUSED_MLP") == "0":
        return False
    # The primitives have no rule for the types that `shard_map(check_vma=True)` gives its values.
    return all(
        isinstance(x, jax.Array)
        and x.dtype == jnp.float32
        and x.size
        and not jax.typeof(x).manual_axis_type.varying
        for x in arrays
    )


def apply(x: Array, operations: Sequence[Operation]) -> Array:
    """Applies operations to the last axis of `x`: on a GPU, in as few kernels as they fit."""
    if not (operations and _can_fuse([x, *chains.params(operations)])):
        return chains.apply(x, operations)
    start, chain = _CHAINS.get((id(x), _precisions()), (x, []))
    for i, operation in enumerate(operations):
        if not _fits(start, [*chain, operation]):
            start, chain = _compute(start, chain) if i else x, []
        if _fits(start, [*chain, operation]):
            chain = [*chain, operation]
        else:
            start = chains.apply(start, [operation])
    result = _compute(start, chain)
    if chain:
        _CHAINS[key := (id(result), _precisions())] = start, chain
        weakref.finalize(result, _CHAINS.pop, key, None)
    return result
