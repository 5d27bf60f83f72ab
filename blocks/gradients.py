"""Stop-gradients that still let meta-gradients through.

`jax.lax.stop_gradient` stops every derivative around it. A meta-gradient, such as that of a whole
run with respect to its discount, would then be 0, or lack some of its terms. Here a target is
constant only in the gradient with respect to the weights.

Examples:
  >>> import jax
  >>> from shoal.blocks import gradients
  >>> def loss(value, gamma):
  ...     target = gradients.constant(1 + 2 * gamma, prediction=value)
  ...     return (target - value) ** 2 / 2
  >>> gradient = jax.grad(loss)  # value - 1 - 2 * gamma
  >>> print(gradient(1.0, 0.5), jax.grad(gradient, argnums=1)(1.0, 0.5))
  -1.0 -2.0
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
def _constant(x: Array, *related: Array) -> Array:
    return jax.lax.stop_gradient(x)


@functools.partial(_constant.defjvp, symbolic_zeros=True)
def _constant_jvp(primals: tuple[Array, ...], tangents: Any) -> tuple[Array, Any]:
    # Outer derivatives differentiate this rule, not the function, and it returns x with no stop.
    return primals[0], jax.custom_derivatives.zero_from_primal(primals[0], symbolic_zeros=True)


def constant(target: PyTree, prediction: PyTree = ()) -> PyTree:
    """Stops the innermost derivative that reaches a target, and no derivative outside that one.

    Args:
      target: a pytree of arrays.
      prediction: what is fitted to the target. The derivative that is stopped is the innermost one
        that reaches either. Without this, a target that does not depend on the weights, such as a
        target network's, would stop the outer derivative.

    Returns:
      `target`, with the same values.
    """
    leaves = [jnp.asarray(x) for x in jax.tree.leaves((target, prediction))]
    return jax.tree.map(lambda x: _constant(jnp.asarray(x), *leaves), target)


def _without_stops(node: Any, cache: dict[int, Any]) -> Any:
    """Removes stop-gradients from a jaxpr or an equation's parameter. Reuses what is unchanged."""
    if type(node) is tuple:
        items = tuple(_without_stops(item, cache) for item in node)
        return node if all(a is b for a, b in zip(items, node, strict=True)) else items
    if isinstance(node, core.Jaxpr | core.ClosedJaxpr) and id(node) not in cache:
        old = node if isinstance(node, core.Jaxpr) else node.jaxpr
        equations = [_equation_without_stops(equation, cache) for equation in old.eqns]
        if all(a is b for a, b in zip(equations, old.eqns, strict=True)):
            cache[id(node)] = node
        else:
            new = old.replace(eqns=equations)
            cache[id(node)] = new if node is old else node.replace(jaxpr=new)
    return cache.get(id(node), node)


def _equation_without_stops(equation: core.JaxprEqn, cache: dict[int, Any]) -> core.JaxprEqn:
    if equation.primitive is core.primitives.stop_gradient_p:
        return equation.replace(primitive=core.primitives.copy_p)
    params = {name: _without_stops(value, cache) for name, value in equation.params.items()}
    if all(params[name] is value for name, value in equation.params.items()):
        return equation
    if equation.primitive is core.primitives.custom_jvp_call_p:  # Such as `constant`.
        body = {"call_jaxpr": params["call_jaxpr"]}
        return equation.replace(primitive=core.primitives.closed_call_p, params=body)
    return equation.replace(params=params)


def without_stops(jaxpr: T) -> T:
    """Returns a jaxpr, open or closed, with every stop-gradient in it removed."""
    return _without_stops(jaxpr, {})


def differentiable(fn: Callable[..., T]) -> Callable[..., T]:
    """Makes a function's derivatives agree with finite differences, despite its stop-gradients.

    Gradients that `fn` takes internally still respect `constant` and `jax.lax.stop_gradient`.
    Derivatives of `fn` itself pass through both.

    Args:
      fn: the function. It is traced, so its arguments and results must be pytrees of arrays.

    Returns:
      A function with the same arguments and results.
    """

    @functools.wraps(fn)
    def call(*args: PyTree, **kwargs: PyTree) -> T:
        traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*args, **kwargs)
        outputs = core.jaxpr_as_fun(without_stops(traced))(*jax.tree.leaves((args, kwargs)))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return call
