"""Loops that `jax.grad` can pass, in memory that grows with the logarithm of their length.

Each is JAX's own loop until it is differentiated. Then it becomes nested scans of fixed length,
whose steps the backward pass computes again (`jax.checkpoint`). As with `gradients.differentiable`,
its derivatives pass through any stop-gradients in its body.

Examples:
  >>> import jax
  >>> from shoal.blocks import rematerialization
  >>> def square_until_large(x):
  ...     return rematerialization.while_loop(lambda x: x < 10, lambda x: x * x, x, max_steps=5)
  >>> print(square_until_large(2.0), jax.grad(square_until_large)(2.0))  # x^4, and 4 x^3
  16.0 32.0
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from shoal.blocks import gradients, trees
from shoal.blocks.types import Array, PyTree

__all__ = ["scan", "while_loop"]

# The backward pass holds this many carries for each level of nesting, and each level costs one more
# forward pass.
_MAX_WIDTH = 32


def _hoisted(fn: Callable[..., PyTree], *examples: PyTree) -> tuple[Callable[..., PyTree], Any]:
    """Returns `fn` as a function that first takes the arrays that it closed over, and those."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*examples)
    jaxpr, structure = gradients.without_stops(traced.jaxpr), jax.tree.structure(shapes)

    def call(constants: Any, *args: PyTree) -> PyTree:
        outputs = core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, constants))(*jax.tree.leaves(args))
        return jax.tree.unflatten(structure, outputs)

    return call, [*traced.consts]


def _nested_scan(
    step: Callable[[PyTree, Array], tuple[PyTree, PyTree]], carry: PyTree, length: int
) -> tuple[PyTree, PyTree]:
    """Scans over the integers up to `length`, and perhaps a few more, which `step` must skip."""
    levels = max(math.ceil(math.log(length, _MAX_WIDTH)), 1)
    width = math.ceil(length ** (1 / levels))
    shape = (math.ceil(length / width ** (levels - 1)), *(width,) * (levels - 1))

    def level(carry: PyTree, indices: Array) -> tuple[PyTree, PyTree]:
        inner = step if indices.ndim == 1 else level
        return jax.lax.scan(jax.checkpoint(inner, prevent_cse=False), carry, indices)

    carry, outputs = level(carry, jnp.arange(math.prod(shape)).reshape(shape))
    return carry, jax.tree.map(lambda x: jax.lax.collapse(x, 0, levels)[:length], outputs)


def _with_derivatives_of(nested: Callable[..., PyTree], plain: Callable[..., PyTree]) -> Any:
    """Returns `plain`, which is differentiated as `nested` is."""

    def rule(primals: PyTree, tangents: PyTree) -> PyTree:
        leaves, structure = jax.tree.flatten(primals)
        # An infinite input that is held fixed would make a derivative NaN, as 0 times infinity.
        moving = {
            i: tangent
            for i, tangent in enumerate(jax.tree.leaves(tangents))
            if not isinstance(tangent, jax.custom_derivatives.SymbolicZero)
        }

        def of_moving(values: dict[int, Array]) -> PyTree:
            given = (values.get(i, leaf) for i, leaf in enumerate(leaves))
            return nested(*jax.tree.unflatten(structure, given))

        return jax.jvp(of_moving, ({i: leaves[i] for i in moving},), (moving,))

    function = jax.custom_jvp(plain)
    function.defjvp(rule, symbolic_zeros=True)
    return function


def scan(
    fn: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]], carry: PyTree, inputs: PyTree
) -> tuple[PyTree, PyTree]:
    """Like `lax.scan`, whose backward pass would hold the intermediate values of every step.

    This one's holds those of one step, and at most 32 carries for each factor of 32 in the length.

    Args:
      fn: (carry, one step's inputs) -> (carry, that step's outputs).
      carry: the initial carry.
      inputs: a pytree with leaves [T, ...].

    Returns:
      The last carry, and the outputs, with leaves [T, ...].
    """
    carry, inputs = trees.as_arrays((carry, inputs))
    length = len(jax.tree.leaves(inputs)[0])
    example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), inputs)
    body, closed_over = _hoisted(fn, carry, example)

    def plain(constants: Any, carry: PyTree, inputs: PyTree) -> PyTree:
        return jax.lax.scan(lambda *args: body(constants, *args), carry, inputs)

    def nested(constants: Any, carry: PyTree, inputs: PyTree) -> PyTree:
        _, shapes = jax.eval_shape(body, constants, carry, example)

        def step(carry: PyTree, i: Array) -> tuple[PyTree, PyTree]:
            return jax.lax.cond(
                i < length,
                lambda: body(constants, carry, trees.take(inputs, i)),
                lambda: (carry, jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)),
            )

        return _nested_scan(step, carry, length)

    return _with_derivatives_of(nested, plain)(closed_over, carry, inputs)


def while_loop(
    condition: Callable[[PyTree], Array],
    fn: Callable[[PyTree], PyTree],
    carry: PyTree,
    max_steps: int,
) -> PyTree:
    """Like `lax.while_loop`, which reverse mode cannot pass.

    Args:
      condition: carry -> whether to take another step.
      fn: carry -> the next carry.
      carry: the initial carry.
      max_steps: a number of steps by which `condition` is sure to be false. A derivative takes time
        in proportion to it.

    Returns:
      The last carry.
    """
    carry = trees.as_arrays(carry)
    (continues, body), closed_over = zip(
        *(_hoisted(f, carry) for f in (condition, fn)), strict=True
    )

    def plain(constants: Any, carry: PyTree) -> PyTree:
        return jax.lax.while_loop(
            lambda x: continues(constants[0], x), lambda x: body(constants[1], x), carry
        )

    def nested(constants: Any, carry: PyTree) -> PyTree:
        def step(carry: PyTree, _: Array) -> tuple[PyTree, None]:
            branches = (lambda: body(constants[1], carry)), (lambda: carry)
            return jax.lax.cond(continues(constants[0], carry), *branches), None

        return _nested_scan(step, carry, max_steps)[0]

    return _with_derivatives_of(nested, plain)(closed_over, carry)
