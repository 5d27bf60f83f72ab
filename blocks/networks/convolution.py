"""A convolution that stays fast inside a compiled training loop."""

import functools
import math

import chex
import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import platforms
from shoal.blocks.networks import fusion, products
from shoal.blocks.networks.chains import ADD, MULTIPLY, Operation
from shoal.blocks.networks.initializers import orthogonal
from shoal.blocks.types import Array

# With this many channels, one matrix product per slice is faster than concatenating the slices,
# unless the image has few cells.
_WIDE, _FEW_CELLS = 32, 81
# The most numbers in a patch that a GPU treats as a dense layer's input: 3x3, with 16 channels.
_SMALL_PATCH = 144


def _xla_convolution(image: Array, w: Array, b: Array, stride: int) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    if products.precision() == "bfloat16":  # cuDNN still sums in float32.
        image, w = image.astype(jnp.bfloat16), w.astype(jnp.bfloat16)
    out = jax.lax.conv_general_dilated(
        image[None], w, (stride, stride), "VALID", dimension_numbers=layout
    )
    return out[0] + b[None, None]


def _shifted(kernel: int, stride: int, x: Array, axis: int) -> list[Array]:
    """Returns what each position of a kernel sees of `x`, along one axis."""
    length = x.shape[axis] - kernel + 1
    return [jax.lax.slice_in_dim(x, i, i + length, stride, axis) for i in range(kernel)]


def _views(kernel: int, stride: int, image: Array) -> list[Array]:
    """Returns what each position of a kernel sees of an image, row by row."""
    rows = _shifted(kernel, stride, image, 0)
    return [view for row in rows for view in _shifted(kernel, stride, row, 1)]


def _dense_on_patches(image: Array, w: Array, b: Array, stride: int) -> Array:
    """The same convolution as a dense layer, which can be fused with the layers that follow it."""
    patches = jnp.concatenate(_views(len(w), stride, image), axis=-1)
    return fusion.apply(patches, [Operation(MULTIPLY, w.reshape(-1, len(b))), Operation(ADD, b)])


def _strided_convolution(image: Array, w: Array, b: Array, stride: int) -> Array:
    """The same convolution, for a stride that divides the kernel, as one wide matrix product.

    Each `stride` columns become one cell, which copies nothing. The product is with every such part
    of the kernel at once, and the results are then shifted and added.
    """
    kernel, parts, cells = len(w), len(w) // stride, image.shape[1] // stride
    image = image[:, : cells * stride].reshape(len(image), cells, -1)
    patches = jnp.concatenate(_shifted(kernel, stride, image, 0), axis=-1)
    by_part = w.reshape(kernel, parts, -1, len(b)).swapaxes(1, 2).reshape(-1, parts * len(b))
    results = jnp.split(products.dot(patches, by_part), parts, axis=-1)
    return sum((_shifted(parts, 1, x, 1)[i] for i, x in enumerate(results)), b[None, None])


def _matmul_convolution(image: Array, w: Array, b: Array, stride: int) -> Array:
    """The same convolution, as matrix products over shifted slices of the image."""
    kernel, _, depth, channels = w.shape
    if stride > 1 and kernel % stride == 0:
        return _strided_convolution(image, w, b, stride)
    if depth >= _WIDE and len(image) * image.shape[1] > _FEW_CELLS:
        pairs = zip(_views(kernel, stride, image), w.reshape(-1, depth, channels), strict=True)
        return sum((products.dot(*pair) for pair in pairs), b[None, None])
    # One axis at a time, so that memory is copied in fewer and longer pieces.
    for axis in (1, 0):
        image = jnp.concatenate(_shifted(kernel, stride, image, axis), axis=-1)
    return products.dot(image, w.reshape(-1, channels)) + b[None, None]


class Conv(hk.Module):
    """An unpadded 2-D convolution of one image, with the same parameters as `hk.Conv2D`.

    On a CPU, the gradient of XLA's convolution is many times slower inside `lax.scan` than outside
    it, so there this module uses matrix products instead. A GPU does so for up to 16 channels in a
    3x3 patch, since under `vmap` over runs XLA's would be a grouped convolution of tiny groups.
    All compute one function of the same parameters, so a policy trained with one loads with any.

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
        is_small = math.prod(shape[:3]) <= _SMALL_PATCH
        if self._as_product is None and is_small and platforms.current() == "gpu":
            return _dense_on_patches(image, w, b, self._stride)
        if self._as_product is None:
            return jax.lax.platform_dependent(image, w, b, cpu=matmul, default=xla)
        return (matmul if self._as_product else xla)(image, w, b)
