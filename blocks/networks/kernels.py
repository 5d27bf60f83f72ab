"""GPU kernels for a chain of layers, in Pallas's Triton backend. No other module imports that.

A block of threads takes rows of one group, a tile at a time, and keeps every activation on the
chip. Triton needs sizes that are powers of two, so arrays are padded with zeros as they are loaded.

The backward kernel computes the activations again. Each block sums the parameters' gradients over
its own tiles, and XLA adds the blocks' sums. There are no atomic additions, so results repeat.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from shoal.blocks.networks import chains, products
from shoal.blocks.networks.chains import Chain
from shoal.blocks.types import Array

# Enough blocks to give each multiprocessor of a large card two.
_BLOCKS = 256
# The most numbers in a tile of activations, and a block's warps. With twice the tile, or half the
# warps and layer normalisation, ptxas spills the backward kernel's registers for a 64x64 network.
_TILE_SIZE, _WARPS = 2048, 8


def _window(shape: Sequence[int], first_row: Any = 0, rows: int = 0) -> tuple[Array, Array, Array]:
    """Returns the row and column indices of a padded part of an array, and which lie inside it.

    A vector counts as a matrix with one row, which is not padded.
    """
    height, rows = (1, 1) if len(shape) == 1 else (shape[0], rows or chains.padded(shape[0]))
    row = first_row + jnp.arange(rows, dtype=jnp.int32)[:, None]
    column = jnp.arange(chains.padded(shape[-1]), dtype=jnp.int32)[None]
    return row, column, (row < height) & (column < shape[-1])


def _load(ref: Any, first_row: Any = 0, rows: int = 0) -> Array:
    row, column, inside = _window(ref.shape, first_row, rows)
    index = (column,) if len(ref.shape) == 1 else (row, column)
    return triton.load(ref.at[index], mask=inside, other=jnp.float32(0))


def _store(ref: Any, tile: Array, first_row: Any) -> None:
    row, column, inside = _window(ref.shape, first_row, len(tile))
    triton.store(ref.at[row, column], tile, mask=inside)


def _dot(chain: Chain, interpret: bool, a: Array, b: Array, axes: Sequence[int] = (1, 0)) -> Array:
    if chain.precision == "bfloat16":
        a, b = (products.to_bfloat16(x) if interpret else x.astype(jnp.bfloat16) for x in (a, b))
    dimensions = ((axes[0],), (axes[1],)), ((), ())
    return jax.lax.dot_general(a, b, dimensions, chain.matmul_precision or "default", jnp.float32)


def _product_gradients(dot: Callable[..., Array], x: Array, w: Array, g: Array) -> list[Array]:
    """JAX's own rule would transpose that of `w`, which costs a pass through shared memory."""
    return [dot(g, w, (1, 1)), dot(x, g, (0, 0))]


def _normalize(width: int, x: Array, scale: Array) -> Array:
    """Layer normalisation of the first `width` columns. The others are zero, and stay so."""
    is_real = jnp.arange(x.shape[1], dtype=jnp.int32)[None] < width
    centered = jnp.where(is_real, x - x.sum(axis=1, keepdims=True) / width, 0)
    variance = (centered * centered).sum(axis=1, keepdims=True) / width
    return scale * jax.lax.rsqrt(variance + chains.LAYER_NORM_EPSILON) * centered


def _forward(
    chain: Chain, interpret: bool, refs: Sequence[Any], x: Array
) -> tuple[Array, list[Callable[..., Any]]]:
    """Returns a tile's outputs, and for each operation the function that takes gradients back."""
    pullbacks: list[Callable[..., Any]] = []
    for name, ref in chain.operations(refs):
        if ref is None:
            x, pullback = jax.vjp(chains.ACTIVATIONS[name], x)
        elif name == chains.MULTIPLY:
            dot, w = functools.partial(_dot, chain, interpret), _load(ref)
            x, pullback = dot(x, w), functools.partial(_product_gradients, dot, x, w)
        else:
            is_sum, width = name == chains.ADD, ref.shape[0]
            fn: Any = jnp.add if is_sum else functools.partial(_normalize, width)
            x, pullback = jax.vjp(fn, x, _load(ref))
        pullbacks.append(pullback)
    return x, pullbacks


def _tile_rows(x: Array, params: Sequence[Array]) -> int:
    widest = chains.padded(max(array.shape[-1] for array in (x, *params)))
    return min(chains.padded(x.shape[1]), chains.padded(_TILE_SIZE // widest))


def _of_group(array: Any) -> pl.BlockSpec:
    """Gives each block the whole of its group's part of an array."""
    return pl.BlockSpec((None, *array.shape[1:]), lambda group, _: (group, *[0] * (array.ndim - 1)))


def _launch(
    kernel: Callable[..., None],
    inputs: Sequence[Array],
    shapes: Sequence[tuple[int, ...]],
    blocks: int,
    interpret: bool,
) -> list[Array]:
    outputs = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    return pl.pallas_call(
        kernel,
        outputs,
        grid=(len(inputs[0]), blocks),
        in_specs=[*map(_of_group, inputs)],
        out_specs=[*map(_of_group, outputs)],
        compiler_params=triton.CompilerParams(num_warps=_WARPS, num_stages=1),
        interpret=interpret,
    )(*inputs)


def forward(chain: Chain, interpret: bool, x: Array, *params: Array) -> list[Array]:
    """Computes `chains.apply_to_groups` in one kernel, and returns a list of its result."""
    rows = _tile_rows(x, params)

    def mlp_forward(x_ref: Any, *refs: Any) -> None:
        first_row = pl.program_id(1) * rows
        out, _ = _forward(chain, interpret, refs[:-1], _load(x_ref, first_row, rows))
        _store(refs[-1], out, first_row)

    shape = (*x.shape[:2], params[-1].shape[-1])
    return _launch(mlp_forward, (x, *params), [shape], pl.cdiv(x.shape[1], rows), interpret)


def backward(
    chain: Chain, interpret: bool, wanted: Sequence[bool], g: Array, x: Array, *params: Array
) -> list[Array]:
    """Returns the `wanted` ones of the gradients for (x, *params), given that for the outputs."""
    rows, (groups, length, _) = _tile_rows(x, params), x.shape
    tiles = pl.cdiv(pl.cdiv(length, rows), pl.cdiv(_BLOCKS, groups))
    blocks = pl.cdiv(length, rows * tiles)
    # The parameters' gradients lie side by side, so that one kernel adds the blocks' sums.
    shapes = [param.shape[1:] for param in itertools.compress(params, wanted[1:])]
    starts = [0, *itertools.accumulate(map(math.prod, shapes))]

    def mlp_backward(g_ref: Any, x_ref: Any, *refs: Any) -> None:
        block, out_refs = pl.program_id(1), refs[len(params) :]

        def add_tile(tile: Array, sums: list[Array]) -> list[Array]:
            first_row = (block * tiles + tile) * rows
            _, pullbacks = _forward(
                chain, interpret, refs[: len(params)], _load(x_ref, first_row, rows)
            )
            g, grads = _load(g_ref, first_row, rows), list[Array]()
            for pullback in reversed(pullbacks):
                g, *grad = pullback(g)
                grads = grad + grads
            if wanted[0]:
                _store(out_refs[0], g, first_row)
            return [*map(jnp.add, sums, itertools.compress(grads, wanted[1:]))]

        windows = [*map(_window, shapes)]
        zeros = [jnp.zeros(inside.shape, jnp.float32) for *_, inside in windows]
        sums = jax.lax.fori_loop(jnp.int32(0), jnp.int32(tiles), add_tile, zeros)
        for i, (row, column, inside) in enumerate(windows):
            index = block * starts[-1] + starts[i] + row * shapes[i][-1] + column
            triton.store(out_refs[-1].at[index], sums[i], mask=inside)

    outputs = [x.shape] * wanted[0] + [(groups, blocks * starts[-1])] * bool(shapes)
    results = _launch(mlp_backward, (g, x, *params), outputs, blocks, interpret)
    if not shapes:
        return results
    parts = jnp.split(results[-1].reshape(groups, blocks, -1).sum(axis=1), starts[1:-1], axis=1)
    return [*results[:-1], *(p.reshape(groups, *s) for p, s in zip(parts, shapes, strict=True))]
