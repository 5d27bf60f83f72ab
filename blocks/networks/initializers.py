"""Weight initialisers."""

from collections.abc import Sequence
from typing import Any

import haiku as hk
import jax

from shoal.blocks.types import Array, Key


def orthogonal(gain: float = 1.0) -> hk.initializers.Initializer:
    """Creates an initialiser of random orthogonal weights that is safe under vmap and pmap.

    Use it instead of `hk.initializers.Orthogonal`. On a CPU, jaxlib's batched QR decomposition
    waits for a thread pool from inside that pool, and deadlocks when as many run at once as there
    are cores. So on a CPU this initialiser handles the elements of a vmap one at a time.

    See "Exact Solutions to the Nonlinear Dynamics of Learning in Deep Linear Neural Networks" (Saxe
    et al., 2014).

    Args:
      gain: the factor that multiplies the orthogonal matrix.

    Returns:
      A Haiku initialiser.
    """

    def init(shape: Sequence[int], dtype: Any) -> Array:
        def sample(key: Key) -> Array:
            return jax.nn.initializers.orthogonal(gain)(key, tuple(shape)).astype(dtype)

        sequential = jax.custom_batching.sequential_vmap(sample)
        return jax.lax.platform_dependent(hk.next_rng_key(), cpu=sequential, default=sample)

    return init
