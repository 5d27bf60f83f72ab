"""Targets that are constant in the weights' gradient, and not in a gradient through training.

`jax.lax.stop_gradient` stops every derivative around it. A meta-gradient, such as that of a whole
run by its discount, would then be 0, or lack some of its terms.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core

from shoal.blocks.types import Array, PyTree

__all__ = ["constant", "differentiable"]

T = TypeVar("T")


@jax.custom_jvp
def _constant(x: Array, *beside: Array) -> Array:
    return jax.lax.stop_gradient(x)


@functools.partial(_constant.defjvp, symbolic_zeros=True)
def _constant_jvp(primals: tuple[Array, ...], tangents: Any) -> tuple[Array, Any]:
    # Outer derivatives see this rule in the function's place, and it returns x itself.
    return primals[0], jax.custom_derivatives.zero_from_primal(primals[0], symbolic_zeros=True)


def constant(target: PyTree, prediction: PyTree = ()) -> PyTree:
    """`target`, as a constant to one derivative and not to those that are taken of that one.

    Args:
      target: a pytree of arrays.
      prediction: what is fitted to the target. The derivative that is stopped is the innermost one
        that reaches either. Without this, a target that does not depend on the weights, such as a
        target network's, would stop the outer derivative.
    """
    leaves = [jnp.asarray(x) for x in jax.tree.leaves((target, prediction))]
    return jax.tree.map(lambda x: _constant(jnp.asarray(x), *leaves), target)


def _without_stops(node: Any, done: dict[int, Any]) -> Any:
    """A jaxpr, or an equation's parameter, with its stops removed. Unchanged ones are reused."""
    if type(node) is tuple:
        items = tuple(_without_stops(item, done) for item in node)
        return node if all(a is b for a, b in zip(items, node, strict=True)) else items
    if isinstance(node, core.Jaxpr | core.ClosedJaxpr) and id(node) not in done:
        old = node if isinstance(node, core.Jaxpr) else node.jaxpr
        equations = [_without_stop(equation, done) for equation in old.eqns]
        if all(a is b for a, b in zip(equations, old.eqns, strict=True)):
            done[id(node)] = node
        else:
            new = old.replace(eqns=equations)
            done[id(node)] = new if node is old else node.replace(jaxpr=new)
    return done.get(id(node), node)


def _without_stop(equation: core.JaxprEqn, done: dict[int, Any]) -> core.JaxprEqn:
    if equation.primitive is core.primitives.stop_gradient_p:
        return equation.replace(primitive=core.primitives.copy_p)
    params = {name: _without_stops(value, done) for name, value in equation.params.items()}
    if all(params[name] is value for name, value in equation.params.items()):
        return equation
    if equation.primitive is core.primitives.custom_jvp_call_p:  # As `constant` makes.
        body = {"call_jaxpr": params["call_jaxpr"]}
        return equation.replace(primitive=core.primitives.closed_call_p, params=body)
    return equation.replace(params=params)


def differentiable(fn: Callable[..., T]) -> Callable[..., T]:
    """`fn` with the same results, and with derivatives that agree with finite differences.

    Gradients that `fn` takes itself heed `constant` and `jax.lax.stop_gradient`. Derivatives of
    `fn` pass through both. It is traced, so its arguments and results are pytrees of arrays.
    """

    @functools.wraps(fn)
    def call(*args: PyTree, **kwargs: PyTree) -> T:
        traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args, **kwargs)
        outputs = core.jaxpr_as_fun(_without_stops(traced, {}))(*jax.tree.leaves((args, kwargs)))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return call
