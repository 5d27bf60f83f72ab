"""Loops and branches, each in the form that is fastest on the current platform.

An accelerator launches a kernel for every array that a loop's turn writes. It also waits for its
host whenever a traced value decides a branch, or whether a loop has ended. A CPU does neither.
"""

import collections
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from shoal.blocks import platforms, trees
from shoal.blocks.types import Array, PyTree

__all__ = ["cond", "linear_recurrence", "scan"]

# Joining larger arrays would cost more in memory traffic than it saves in kernels.
_MAX_JOINED_SIZE = 4096


def cond(predicate: Array, if_true: Callable[[], PyTree], if_false: Callable[[], PyTree]) -> PyTree:
    """Like `lax.cond`, except that an accelerator computes both sides and selects one.

    Args:
      predicate: a boolean scalar; may be traced.
      if_true: a function of no arguments.
      if_false: another, whose result has the same structure and shapes.

    Returns:
      The result of the side that the predicate chooses.
    """
    if platforms.is_accelerator():
        return trees.select(predicate, if_true(), if_false())
    return jax.lax.cond(predicate, if_true, if_false)


def _join(tree: PyTree) -> tuple[list[Array], Callable[[list[Array]], PyTree]]:
    """Concatenates small leaves of one dtype. The inverse takes a further leading axis."""
    leaves, structure = jax.tree.flatten(trees.as_arrays(tree))
    by_dtype: dict[Any, list[int]] = collections.defaultdict(list)
    for i, leaf in enumerate(leaves):
        is_small = leaf.size <= _MAX_JOINED_SIZE and not trees.is_key(leaf)
        by_dtype[str(leaf.dtype).replace("bool", "int32") if is_small else i].append(i)
    groups, types = [*by_dtype.values()], [(leaf.shape, leaf.dtype) for leaf in leaves]

    def split(joined: list[Array]) -> PyTree:
        parts = {}
        for group, rows in zip(groups, joined, strict=True):
            sizes = [math.prod(types[i][0]) for i in group]
            for i, part in zip(group, jax.lax.split(rows, sizes, axis=1), strict=True):
                parts[i] = part.reshape(len(rows), *types[i][0]).astype(types[i][1])
        return jax.tree.unflatten(structure, [parts[i] for i in sorted(parts)])

    return [jnp.concatenate([leaves[i].ravel() for i in group]) for group in groups], split


def scan(
    fn: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]], carry: PyTree, inputs: PyTree
) -> tuple[PyTree, PyTree]:
    """Like `lax.scan`, except that an accelerator writes a step's small outputs in one kernel.

    Args:
      fn: (carry, one step's inputs) -> (carry, that step's outputs).
      carry: the initial carry.
      inputs: a pytree with leaves [T, ...].

    Returns:
      The last carry, and the outputs, with leaves [T, ...].
    """
    if not platforms.is_accelerator():
        return jax.lax.scan(fn, carry, inputs)
    splits = []

    def step(carry: PyTree, step_inputs: PyTree) -> tuple[PyTree, list[Array]]:
        carry, outputs = fn(carry, step_inputs)
        joined, split = _join(outputs)
        splits.append(split)
        return carry, joined

    carry, joined = jax.lax.scan(step, carry, inputs)
    return carry, splits[-1](joined)


def linear_recurrence(factors: Array, terms: Array, reverse: bool = False) -> Array:
    """Solves x[t] = terms[t] + factors[t] * x[t - 1] by a parallel scan, starting from 0.

    See "Prefix Sums and Their Applications" (Blelloch, 1990), section 1.4.

    Args:
      factors: the coefficients, [T, ...].
      terms: what each step adds, [T, ...].
      reverse: whether x[t] depends on x[t + 1] instead, as a return does.

    Returns:
      x, [T, ...].

    Examples:
      >>> linear_recurrence(jnp.full(3, 0.5), jnp.array([1.0, 2.0, 4.0]), reverse=True).tolist()
      [3.0, 4.0, 4.0]
    """

    def compose(first: tuple[Array, Array], then: tuple[Array, Array]) -> tuple[Array, Array]:
        return first[0] * then[0], then[1] + then[0] * first[1]

    return jax.lax.associative_scan(compose, (factors, terms), reverse=reverse)[1]
