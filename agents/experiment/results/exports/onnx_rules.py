"""Translates a jaxpr into ONNX, primitive by primitive.

Whatever does not depend on the inputs is computed here, and stored as a constant. jax2onnx does
this for more primitives, but it needs an older Orbax than checkpoints do.
"""

import itertools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax.extend import core
from onnx import helper

from shoal.agents.experiment.results.exports import onnx_graph
from shoal.agents.experiment.results.exports.onnx_graph import Graph, Tensor, code, storage
from shoal.blocks.errors import InputError

_SAME_NAME = "abs acos add asin atan ceil cos cosh div erf exp floor log max min mul neg pow round "
_SAME_NAME += "sign sin sinh sqrt sub tan tanh"
_ELEMENTWISE = {name: name.capitalize() for name in _SAME_NAME.split()} | {
    **{"add_any": "Add", "logistic": "Sigmoid", "eq": "Equal", "lt": "Less", "gt": "Greater"},
    **{
        "le": "LessOrEqual",
        "ge": "GreaterOrEqual",
        "copy": "Identity",
        "stop_gradient": "Identity",
    },
}
_LOGIC = ("and", "or", "not", "xor")
_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}
_CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")


def _ints(values: Any) -> np.ndarray:
    return np.array(values, np.int64)


def _after_batch(axes: Any) -> list[int]:
    return [int(axis) + 1 for axis in axes]


def _elementwise(g: Graph, name: str, out: Any, inputs: Sequence[Any], params: Any) -> str | None:
    """Returns the result of a primitive that works element by element, or None for any other."""
    xs, dtype = [g.operand(x, out.ndim) for x in inputs], inputs[-1].dtype

    def number(value: float) -> np.ndarray:
        return np.array(value, storage(dtype))

    def select() -> str:
        which, result = g.cast(xs[0], np.int32), xs[1]
        for i, case in enumerate(xs[2:], start=1):
            result = g.where(g.node("Equal", which, np.int32(i)), case, result, dtype)
        return result

    def power() -> str:
        product = g.constant(number(1))
        for _ in range(abs(params["y"])):
            product = g.node("Mul", product, xs[0])
        return g.node("Reciprocal", product) if params["y"] < 0 else product

    if name in _LOGIC:
        return g.node(f"{'' if dtype == np.bool_ else 'Bitwise'}{name.capitalize()}", *xs)
    if name == "pow" and inputs[0].dtype != dtype:
        xs[1] = g.cast(xs[1], storage(inputs[0].dtype))
    if name in _ELEMENTWISE and dtype == np.bool_ and name != "eq":
        numbers = (g.cast(x, np.int32) for x in xs)
        return g.cast(g.node(_ELEMENTWISE[name], *numbers), bool)
    if name in _ELEMENTWISE:
        return g.node(_ELEMENTWISE[name], *xs)
    composite: dict[str, Callable[[], str]] = {
        "convert_element_type": lambda: g.cast(xs[0], storage(out.dtype)),
        "select_n": select,
        "integer_pow": power,
        "ne": lambda: g.node("Not", g.node("Equal", *xs)),
        "square": lambda: g.node("Mul", xs[0], xs[0]),
        "rsqrt": lambda: g.node("Reciprocal", g.node("Sqrt", *xs)),
        "log1p": lambda: g.node("Log", g.node("Add", *xs, number(1))),
        "expm1": lambda: g.node("Sub", g.node("Exp", *xs), number(1)),
        "erfc": lambda: g.node("Sub", number(1), g.node("Erf", *xs)),
        "is_finite": lambda: g.node("Less", g.node("Abs", *xs), number(np.inf)),
        "clamp": lambda: g.node("Min", g.node("Max", xs[1], xs[0]), xs[2]),
        "rem": lambda: g.node("Mod", *xs, fmod=1),
    }
    return composite[name]() if name in composite else None


def _dot(g: Graph, out: Any, x: Any, y: Any, params: Any) -> str:
    (summed_x, summed_y), (paired_x, paired_y) = params["dimension_numbers"]
    is_dense = not paired_x and (summed_x, summed_y) == ((len(x.shape) - 1,), (0,))
    if is_dense and not isinstance(y, Tensor) and y.ndim == 2:
        return g.node("MatMul", x.name, np.asarray(y, storage(x.dtype)))
    letters = iter(string.ascii_lowercase[1:])
    of_x, of_y = ([next(letters) for _ in value.shape] for value in (x, y))
    for i, j in zip((*summed_x, *paired_x), (*summed_y, *paired_y), strict=True):
        of_y[j] = of_x[i]
    free = [c for c in of_x + of_y if (c in of_x) != (c in of_y)]
    terms, operands = [], []
    for value, axes in ((x, of_x), (y, of_y)):
        is_batched = isinstance(value, Tensor)
        terms.append("a" * is_batched + "".join(axes))
        operand = value.name if is_batched else g.constant(np.asarray(value, storage(value.dtype)))
        operands.append(g.cast(operand, storage(out.dtype)))
    result = "".join(["a", *(of_x[i] for i in paired_x), *free])
    return g.node("Einsum", *operands, equation=f"{','.join(terms)}->{result}")


def _convolution(g: Graph, out: Any, x: Any, w: Any, params: Any) -> str | None:
    if isinstance(w, Tensor) or set(params["lhs_dilation"]) != {1}:
        return None
    image_axes, kernel_axes, out_axes = params["dimension_numbers"]
    own_batch, *image = (x.shape[axis] for axis in image_axes)
    images = g.node("Transpose", x.name, perm=[0, *_after_batch(image_axes)])
    convolved = g.node(
        "Conv",
        g.node("Reshape", images, _ints([-1, *image])),
        np.asarray(w, storage(x.dtype)).transpose(kernel_axes),
        strides=params["window_strides"],
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
        pads=_ints(params["padding"]).T.ravel().tolist(),
    )
    sizes = [-1, own_batch, *(out.shape[axis] for axis in out_axes[1:])]
    convolved = g.node("Reshape", convolved, _ints(sizes))
    return g.node("Transpose", convolved, perm=[0, *_after_batch(np.argsort(out_axes))])


def _places(equation: Any, shape: Sequence[int], *others: Any, **changes: Any) -> np.ndarray:
    """Runs a primitive that only moves elements, to find where in its input each comes from."""
    numbered = jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
    return _ints(equation.primitive.bind(numbered, *others, **equation.params | changes))


def _indexed(g: Graph, equation: Any, out: Any, x: Any, indices: Sequence[Any]) -> str:
    """gather and dynamic_slice: the places for an index of 0, plus each index times its stride."""
    params, strides = equation.params, np.cumprod([1, *x.shape[:0:-1]])[::-1]
    is_gather, sizes = equation.primitive.name == "gather", params["slice_sizes"]
    zeros = [jnp.zeros(index.shape, index.dtype) for index in indices]
    clipped = {"mode": jax.lax.GatherScatterMode.CLIP, "fill_value": None} if is_gather else {}
    places: Any = _places(equation, x.shape, *zeros, **clipped)[None]
    axes = [*range(len(x.shape))]
    if is_gather:
        numbers = params["dimension_numbers"]
        axes, starts = [*numbers.start_index_map], g.cast(g.batched(indices[0]), np.int64)
        spread = [1 if i in numbers.offset_dims else n for i, n in enumerate(out.shape)]
    else:
        columns = (g.reshape(g.cast(g.batched(index), np.int64), [1]) for index in indices)
        starts, spread = g.node("Concat", *columns, axis=1), [1] * out.ndim
    highest = _ints([x.shape[axis] - sizes[axis] for axis in axes])
    within = g.node("Min", g.node("Max", starts, _ints(0)), highest)

    def summed(name: str) -> str:
        return g.reshape(g.node("ReduceSum", name, _ints([-1]), keepdims=0), spread)

    places = g.node("Add", summed(g.node("Mul", within, _ints(strides[axes]))), places)
    taken = g.take(x, places, out.shape)
    if not is_gather or params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
        return taken
    is_outside = g.cast(summed(g.node("Abs", g.node("Sub", starts, within))), bool)
    fill = g.operand(np.array(params["fill_value"], out.dtype), out.ndim)
    return g.where(is_outside, fill, taken, out.dtype)


def _pad(g: Graph, equation: Any, out: Any, x: Any, value: Any) -> str:
    config = _ints(equation.params["padding_config"]).reshape(-1, 3)
    if isinstance(x, Tensor) and not isinstance(value, Tensor) and not config[:, 2].any():
        pads = _ints([0, *config[:, 0], 0, *config[:, 1]])
        return g.node("Pad", x.name, pads, np.asarray(value, storage(x.dtype)))
    places = _places(equation, x.shape, jnp.int32(-1))
    taken = g.take(Tensor(g.batched(x), x.shape, x.dtype), places, out.shape)
    return g.where(g.constant(places[None] < 0), g.operand(value, out.ndim), taken, out.dtype)


def _reduce_window(g: Graph, equation: Any, out: Any, x: Any) -> str:
    """Pooling, as a reduction over the places in each window."""
    params, kind = equation.params, equation.primitive.name.removeprefix("reduce_window_")
    size = math.prod(x.shape)
    numbered = np.pad(np.arange(size).reshape(x.shape), params["padding"], constant_values=size)
    windows = np.lib.stride_tricks.sliding_window_view(numbered, params["window_dimensions"])
    windows = windows[tuple(slice(None, None, step) for step in params["window_strides"])]
    neutral = np.array({"max": -np.inf, "min": np.inf, "sum": 0}[kind], storage(x.dtype))
    flat = g.node("Pad", g.reshape(x.name, [size]), _ints([0, 0, 0, 1]), neutral)
    gathered = g.node("Gather", flat, _ints(windows.reshape(*out.shape, -1)), axis=1)
    return g.node(f"Reduce{_REDUCTIONS[kind]}", gathered, _ints([-1]), keepdims=0)


def _slice(g: Graph, x: Any, starts: Any, ends: Any, steps: Any = None) -> str:
    axes = _after_batch(range(len(x.shape)))
    return g.node("Slice", x.name, *map(_ints, (starts, ends, axes, steps or [1] * len(axes))))


def _translate(g: Graph, equation: Any, inputs: Sequence[Any]) -> str | list[str] | None:
    """Returns the names of a primitive's results, or None if it has no rule."""
    name, params, out, x = (
        equation.primitive.name,
        equation.params,
        equation.outvars[0].aval,
        inputs[0],
    )
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return g.reshape(x.name, out.shape)
    if name == "transpose":
        return g.node("Transpose", x.name, perm=[0, *_after_batch(params["permutation"])])
    if name == "broadcast_in_dim":
        sizes = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
        aligned = g.reshape(x.name, [sizes.get(axis, 1) for axis in range(out.ndim)])
        return g.node("Expand", aligned, _ints([1, *out.shape]))
    if name in ("concatenate", "stack"):
        axis = params.get("dimension", params.get("axis"))
        parts = [g.batched(part) for part in inputs if math.prod(part.shape)]
        if name == "stack":
            parts = [g.node("Unsqueeze", part, _ints([axis + 1])) for part in parts]
        return g.node("Concat", *parts, axis=axis + 1)
    if name == "slice":
        return _slice(g, x, params["start_indices"], params["limit_indices"], params["strides"])
    if name in ("split", "unstack"):
        axis = params["axis"]
        ends = np.cumsum([0, *params.get("sizes", [1] * x.shape[axis])])
        bounds = (map(_ints, ([a], [b], [axis + 1])) for a, b in itertools.pairwise(ends))
        parts = [g.node("Slice", x.name, *given) for given in bounds]
        return parts if name == "split" else [g.reshape(part, out.shape) for part in parts]
    if name in ("rev", "tile", "reshape"):
        return g.take(x, _places(equation, x.shape), out.shape)
    if name in ("gather", "dynamic_slice"):
        return _indexed(g, equation, out, x, inputs[1:])
    if name == "pad":
        return _pad(g, equation, out, *inputs)
    if name == "dot_general":
        return _dot(g, out, *inputs, params)  # type: ignore[call-arg]
    if name == "conv_general_dilated":
        return _convolution(g, out, *inputs, params)  # type: ignore[call-arg]
    if name.startswith("reduce_window_") and {
        *params["base_dilation"],
        *params["window_dilation"],
    } == {1}:
        return _reduce_window(g, equation, out, x)
    if (kind := name.removeprefix("reduce_")) != name and kind in _REDUCTIONS:
        numbers, axes = (
            g.cast(x.name, np.int32) if x.dtype == np.bool_ else x.name,
            _after_batch(params["axes"]),
        )
        reduced = g.node(
            f"Reduce{_REDUCTIONS[kind]}", numbers, _ints(axes), keepdims=0, noop_with_empty_axes=1
        )
        return g.cast(reduced, storage(out.dtype))
    if name in ("argmax", "argmin"):
        numbers, axis = (
            g.cast(x.name, np.int32) if x.dtype == np.bool_ else x.name,
            params["axes"][0] + 1,
        )
        found = g.node(f"Arg{name[3:].capitalize()}", numbers, axis=axis, keepdims=0)
        return g.cast(found, storage(out.dtype))
    if name == "cumsum":
        return g.node("CumSum", x.name, _ints(params["axis"] + 1), reverse=int(params["reverse"]))
    if name == "optimization_barrier":
        return [g.batched(value) for value in inputs]
    return _elementwise(g, name, out, inputs, params)


def _rounded(g: Graph, name: str, aval: Any) -> Tensor:
    """Rounds a result, or wraps it around, as its own dtype would."""
    if storage(aval.dtype) != aval.dtype:
        name = g.cast(g.cast(name, aval.dtype), storage(aval.dtype))
    return Tensor(name, aval.shape, aval.dtype)


def _run_closed(g: Graph, closed: Any, inputs: Sequence[Any]) -> list[Any]:
    if isinstance(closed, core.Jaxpr):
        return _run(g, closed, getattr(closed, "consts", ()), inputs)
    return _run(g, closed.jaxpr, closed.consts, inputs)


def _branch(g: Graph, equation: Any, index: Any, inputs: Sequence[Any]) -> list[Any]:
    branches, platforms = equation.params["branches"], equation.params.get("branches_platforms")
    if platforms:  # The default branch has the plain form.
        return _run_closed(g, branches[platforms.index(None) if None in platforms else 0], inputs)
    if not isinstance(index, Tensor):
        return _run_closed(g, branches[int(index)], inputs)
    by_output = zip(*(_run_closed(g, branch, inputs) for branch in branches), strict=True)
    avals = (var.aval for var in equation.outvars)
    return [
        Tensor(_elementwise(g, "select_n", aval, [index, *cases], {}) or "", aval.shape, aval.dtype)
        for aval, cases in zip(avals, by_output, strict=True)
    ]


def _only_carries(equation: Any) -> bool:
    """Whether an equation is a scan that slices no input and stacks no output."""
    if equation.primitive.name != "scan":
        return False
    body = equation.params["jaxpr"]
    pairs = zip(
        (*equation.invars, *equation.outvars), (*body.in_avals, *body.out_avals), strict=True
    )
    return all(outer.aval.shape == inner.shape for outer, inner in pairs)


def _unrolled(g: Graph, equation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    first = len(inputs) - len(equation.outvars)
    constants, carry = inputs[:first], inputs[first:]
    for _ in range(equation.params["length"]):
        carry = _run_closed(g, equation.params["jaxpr"], [*constants, *carry])
    return carry


def _apply(g: Graph, equation: Any, inputs: Sequence[Any]) -> Sequence[Any]:
    primitive, params, avals = (
        equation.primitive,
        equation.params,
        [v.aval for v in equation.outvars],
    )
    if primitive.name in _CALLS:
        return _run_closed(g, params.get("jaxpr") or params["call_jaxpr"], inputs)
    if primitive.name == "cond":
        return _branch(g, equation, inputs[0], inputs[1:])
    if _only_carries(equation):
        return _unrolled(g, equation, inputs)
    if not any(isinstance(x, Tensor) for x in inputs):
        results = primitive.bind(*inputs, **params)
        return results if primitive.multiple_results else [results]
    if not any(aval.size for aval in avals):
        return [np.zeros(aval.shape, aval.dtype) for aval in avals]
    if (names := _translate(g, equation, inputs)) is None:
        raise InputError(
            f"This policy uses JAX's operation {primitive.name}, which Shoal cannot write as ONNX. "
            "Export it to .jax."
        )
    names = [names] if isinstance(names, str) else names
    return [_rounded(g, name, aval) for name, aval in zip(names, avals, strict=True)]


def _run(g: Graph, jaxpr: Any, constants: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))

    def read(var: Any) -> Any:
        return jnp.asarray(var.val, var.aval.dtype) if hasattr(var, "val") else values[var]

    for equation in jaxpr.eqns:
        results = _apply(g, equation, [*map(read, equation.invars)])
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _needed(nodes: Sequence[Any], names: set[str]) -> list[Any]:
    """Returns the nodes that some values need, and adds those nodes' inputs to `names`."""
    kept = []
    for node in reversed(nodes):
        if node.output[0] in names:
            kept.append(node)
            names.update(node.input)
    return kept[::-1]


def to_model(closed: Any, input_names: Sequence[str], output_names: Sequence[str]) -> Any:
    """Translates a function of one example into a model with a first axis `batch` throughout."""

    def declared(names: Sequence[str], avals: Sequence[Any]) -> list[Any]:
        pairs = zip(names, avals, strict=True)
        return [
            helper.make_tensor_value_info(n, code(x.dtype), ["batch", *x.shape]) for n, x in pairs
        ]

    g = Graph(input_names[0])
    pairs = zip(input_names, closed.in_avals, strict=True)
    inputs = [Tensor(g.cast(name, storage(x.dtype)), x.shape, x.dtype) for name, x in pairs]
    for name, value in zip(output_names, _run_closed(g, closed, inputs), strict=True):
        g.nodes.append(helper.make_node("Cast", [g.batched(value)], [name], to=code(value.dtype)))
    nodes = _needed(g.nodes, used := set(output_names))
    ends = declared(input_names, closed.in_avals), declared(output_names, closed.out_avals)
    graph = helper.make_graph(nodes, "policy", *ends, [c for c in g.constants if c.name in used])
    opsets = [helper.make_opsetid("", onnx_graph.OPSET)]
    model = helper.make_model(
        graph, producer_name="shoal", opset_imports=opsets, ir_version=onnx_graph.IR_VERSION
    )
    onnx.checker.check_model(model, full_check=True)
    return model
