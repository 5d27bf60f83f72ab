"""A convolution that stays fast inside a compiled training loop."""

import math

import chex
import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks.networks.initializers import orthogonal
from shoal.blocks.types import Array


class Conv(hk.Module):
    """An unpadded 2-D convolution of one image, [H, W, C], with `hk.Conv2D`'s parameters.

    On a CPU, XLA's convolution gradient is many times slower inside `lax.scan` than outside it, so
    there this is one matrix product over shifted slices. Both forms give the same result from the
    same parameters, so a policy trained with one loads with the other.
    """

    def __init__(
        self,
        channels: int,
        kernel: int = 3,
        stride: int = 1,
        *,
        as_product: bool | None = None,
        name: str | None = None,
    ) -> None:
        """`as_product` picks the form; by default the backend does, at trace time."""
        super().__init__(name=name)
        self._channels, self._kernel, self._stride = channels, kernel, stride
        self._as_product = jax.default_backend() == "cpu" if as_product is None else as_product

    def __call__(self, image: Array) -> Array:
        chex.assert_rank(image, 3)
        kernel, stride = self._kernel, self._stride
        shape = (kernel, kernel, image.shape[-1], self._channels)
        w = hk.get_parameter("w", shape, init=orthogonal(math.sqrt(2)))
        b = hk.get_parameter("b", (self._channels,), init=jnp.zeros)
        if not self._as_product:
            layout = ("NHWC", "HWIO", "NHWC")
            out = jax.lax.conv_general_dilated(
                image[None], w, (stride, stride), "VALID", dimension_numbers=layout
            )
            return out[0] + b[None, None]
        rows, columns = (size - kernel + 1 for size in image.shape[:2])
        shifted = [
            jax.lax.slice(image, (i, j, 0), (i + rows, j + columns, shape[2]), (stride, stride, 1))
            for i in range(kernel)
            for j in range(kernel)
        ]
        return jnp.concatenate(shifted, axis=-1) @ w.reshape(-1, self._channels) + b[None, None]
