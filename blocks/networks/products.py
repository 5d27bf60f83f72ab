"""Matrix products whose operands are float32, or else are rounded to bfloat16."""

import contextlib
import functools

import jax
import jax.numpy as jnp

from shoal.blocks.errors import InputError
from shoal.blocks.types import Array

PRECISIONS = ("float32", "bfloat16")

_PRECISION = jax.make_user_context(PRECISIONS[0])


def precision() -> str:
    """Returns the one of `PRECISIONS` that `dot` now has."""
    return _PRECISION.value


def with_precision(name: str) -> contextlib.AbstractContextManager[None]:
    """Gives one of `PRECISIONS` to each `dot` in a block, and to its gradients."""
    if name not in PRECISIONS:
        raise InputError(f"precision must be {' or '.join(PRECISIONS)}, not {name!r}.")
    return _PRECISION(name)


def to_bfloat16(x: Array) -> Array:
    """Rounds to bfloat16's values, and keeps the dtype. XLA may skip a pair of casts."""
    return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


@jax.custom_jvp
def _round_value(x: Array) -> Array:
    return to_bfloat16(x)


@jax.custom_jvp
def _round_derivative(x: Array) -> Array:
    return x


_round_value.defjvp(lambda primals, tangents: (_round_value(*primals), tangents[0]))
_round_derivative.defjvp(lambda primals, tangents: (primals[0], to_bfloat16(tangents[0])))


def _emulated(x: Array, w: Array) -> Array:
    """Rounds what a GPU would, in both passes. XLA has no dependable bfloat16 product on a CPU."""
    return _round_derivative(jnp.dot(_round_value(x), _round_value(w)))


def dot(x: Array, w: Array) -> Array:
    """Returns `x @ w`, with sums and a result of the operands' own dtype."""
    if precision() == "float32":
        return jnp.dot(x, w)
    native = functools.partial(jnp.dot, precision=jax.lax.DotAlgorithmPreset.BF16_BF16_F32)
    return jax.lax.platform_dependent(x, w, cpu=_emulated, default=native)
