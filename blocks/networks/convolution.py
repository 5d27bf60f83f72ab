"""A convolution that stays fast inside a compiled training loop."""

import functools
import math

import chex
import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks.networks.initializers import orthogonal
from shoal.blocks.types import Array

# From this many channels on, one matrix product per slice is faster than concatenating the slices.
_WIDE = 32


def _space_to_depth(x: Array, side: int) -> Array:
    """Folds each whole side x side patch of [H, W, C, ...] into the channels of one cell."""
    rows, columns, channels, rest = len(x) // side, x.shape[1] // side, x.shape[2], x.shape[3:]
    x = x[: rows * side, : columns * side].reshape(rows, side, columns, side * channels, *rest)
    return x.swapaxes(1, 2).reshape(rows, columns, side * side * channels, *rest)


def _xla_convolution(image: Array, w: Array, b: Array, stride: int) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    out = jax.lax.conv_general_dilated(
        image[None], w, (stride, stride), "VALID", dimension_numbers=layout
    )
    return out[0] + b[None, None]


def _matmul_convolution(image: Array, w: Array, b: Array, stride: int) -> Array:
    """The same convolution, as matrix products over shifted slices of the image."""
    if stride > 1 and len(w) % stride == 0:
        image, w, stride = _space_to_depth(image, stride), _space_to_depth(w, stride), 1
    kernel, _, depth, channels = w.shape

    def shifted(x: Array, axis: int) -> list[Array]:
        length = x.shape[axis] - kernel + 1
        return [jax.lax.slice_in_dim(x, i, i + length, stride, axis) for i in range(kernel)]

    if depth >= _WIDE:
        slices = (x for rows in shifted(image, 0) for x in shifted(rows, 1))
        pairs = zip(slices, w.reshape(-1, depth, channels), strict=True)
        return sum((x @ matrix for x, matrix in pairs), b[None, None])
    # One axis at a time, so that memory is copied in fewer and longer pieces.
    for axis in (1, 0):
        image = jnp.concatenate(shifted(image, axis), axis=-1)
    return image @ w.reshape(-1, channels) + b[None, None]


class Conv(hk.Module):
    """An unpadded 2-D convolution of one image, with the same parameters as `hk.Conv2D`.

    On a CPU, the gradient of XLA's convolution is many times slower inside `lax.scan` than outside
    it, so there this module uses matrix products instead. Both implementations compute the same
    function of the same parameters, so a policy trained with one loads with the other.

    Args:
      channels: the number of output channels.
      kernel: the side of the square kernel.
      stride: the stride along both axes.
      gain: the scale of the orthogonal initial weights.
      centered: whether to subtract from each output cell its mean over the channels. This is done
        on the weights, so it is nearly free.
      as_product: True for matrix products, False for XLA's convolution. By default the platform
        that the program is compiled for decides.
      name: the Haiku module's name.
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
        super().__init__(name=name)
        self._channels, self._kernel, self._stride, self._gain = channels, kernel, stride, gain
        self._centered, self._as_product = centered, as_product

    def __call__(self, image: Array) -> Array:
        """Convolves one image.

        Args:
          image: the input, [H, W, C].

        Returns:
          The output, [(H - kernel) // stride + 1, (W - kernel) // stride + 1, channels].
        """
        chex.assert_rank(image, 3)
        shape = (self._kernel, self._kernel, image.shape[-1], self._channels)
        w = hk.get_parameter("w", shape, init=orthogonal(self._gain))
        b = hk.get_parameter("b", (self._channels,), init=jnp.zeros)
        if self._centered:
            w, b = (x - x.mean(axis=-1, keepdims=True) for x in (w, b))
        matmul = functools.partial(_matmul_convolution, stride=self._stride)
        xla = functools.partial(_xla_convolution, stride=self._stride)
        if self._as_product is None:
            return jax.lax.platform_dependent(image, w, b, cpu=matmul, default=xla)
        return (matmul if self._as_product else xla)(image, w, b)
