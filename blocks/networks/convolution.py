"""A convolution that stays fast inside a compiled training loop."""

import math

import chex
import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks.networks.initializers import orthogonal
from shoal.blocks.types import Array

# With this many channels, a product for each slice beats copying them side by side for one.
_WIDE = 32


def _space_to_depth(x: Array, side: int) -> Array:
    """[H, W, C, ...] with each whole square of side x side cells as one cell of more channels."""
    rows, columns, channels, rest = len(x) // side, x.shape[1] // side, x.shape[2], x.shape[3:]
    x = x[: rows * side, : columns * side].reshape(rows, side, columns, side * channels, *rest)
    return x.swapaxes(1, 2).reshape(rows, columns, side * side * channels, *rest)


class Conv(hk.Module):
    """An unpadded 2-D convolution of one image, [H, W, C], with `hk.Conv2D`'s parameters.

    On a CPU, XLA's convolution gradient is many times slower inside `lax.scan` than outside it, so
    there this is matrix products over shifted slices. Both forms give the same result from the
    same parameters, so a policy trained with one loads with the other.
    """

    def __init__(
        self,
        channels: int,
        kernel: int = 3,
        stride: int = 1,
        *,
        gain: float = math.sqrt(2),
        centered: bool = False,
        as_product: bool | None = None,
        name: str | None = None,
    ) -> None:
        """`gain` scales the first weights. `as_product` picks the form, or the backend does.

        If `centered`, each cell's outputs have their mean taken away, which costs next to nothing.
        """
        super().__init__(name=name)
        self._channels, self._kernel, self._stride, self._gain = channels, kernel, stride, gain
        self._centered = centered
        self._as_product = jax.default_backend() == "cpu" if as_product is None else as_product

    def __call__(self, image: Array) -> Array:
        chex.assert_rank(image, 3)
        kernel, stride = self._kernel, self._stride
        shape = (kernel, kernel, image.shape[-1], self._channels)
        w = hk.get_parameter("w", shape, init=orthogonal(self._gain))
        b = hk.get_parameter("b", (self._channels,), init=jnp.zeros)
        if self._centered:
            w, b = (x - x.mean(axis=-1, keepdims=True) for x in (w, b))
        if not self._as_product:
            layout = ("NHWC", "HWIO", "NHWC")
            out = jax.lax.conv_general_dilated(
                image[None], w, (stride, stride), "VALID", dimension_numbers=layout
            )
            return out[0] + b[None, None]
        if stride > 1 and kernel % stride == 0:
            image, w = _space_to_depth(image, stride), _space_to_depth(w, stride)
            kernel, stride = kernel // stride, 1
        depth = image.shape[2]

        def shifted(x: Array, axis: int) -> list[Array]:
            span = x.shape[axis] - kernel + 1
            return [jax.lax.slice_in_dim(x, i, i + span, stride, axis) for i in range(kernel)]

        if depth >= _WIDE:
            slices = (x for rows in shifted(image, 0) for x in shifted(rows, 1))
            each = zip(slices, w.reshape(-1, depth, self._channels), strict=True)
            return sum((x @ own for x, own in each), b[None, None])
        # One axis at a time, so that what is copied comes in fewer and longer pieces.
        for axis in (1, 0):
            image = jnp.concatenate(shifted(image, axis), axis=-1)
        return image @ w.reshape(-1, self._channels) + b[None, None]
