"""Weight initialisers."""

from collections.abc import Sequence
from typing import Any

import haiku as hk
import jax

from shoal.blocks.types import Array, Key


def orthogonal(gain: float = 1.0) -> hk.initializers.Initializer:
    """Random orthogonal weights with this `gain`, safe under vmap and pmap.

    Use this in place of `hk.initializers.Orthogonal`. On a CPU, jaxlib's batched QR decomposition
    waits for a pool of threads from inside that pool, and hangs for good when as many run at once
    as there are cores. So there the runs of a vmap take turns.
    """

    def init(shape: Sequence[int], dtype: Any) -> Array:
        def draw(key: Key) -> Array:
            return jax.nn.initializers.orthogonal(gain)(key, tuple(shape)).astype(dtype)

        on_cpu = jax.default_backend() == "cpu"
        return (jax.custom_batching.sequential_vmap(draw) if on_cpu else draw)(hk.next_rng_key())

    return init
