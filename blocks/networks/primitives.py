"""A chain of layers as JAX primitives, which become kernels when they are compiled for a GPU.

Their operands have a first axis over G groups, each of which has N rows and its own parameters.
`vmap` over examples adds rows, and `vmap` over runs or over an ensemble adds groups. A gradient is
one more kernel. Every other derivative is that of the plain form, and so is every export.
"""

import concurrent.futures
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from shoal.blocks.networks import chains
from shoal.blocks.networks.chains import Chain
from shoal.blocks.types import Array

# Of the primals (x, *params), `wanted` says which have a tangent, or are to get a gradient.
_forward_p = core.Primitive("fused_mlp")  # (*primals) -> [y]
_tangent_p = core.Primitive("fused_mlp_tangent")  # (*primals, *their tangents) -> [y's tangent]
_backward_p = core.Primitive("fused_mlp_backward")  # (y's gradient, *primals) -> their gradients

# The check's groups and rows make the backward kernel use several blocks, tiles and a ragged end.
_CHECKED_GROUPS, _CHECKED_ROWS = 128, 150
# A GPU's products have ten bits or fewer. Near a relu's kink that can switch a whole gradient off.
_OUTPUT_TOLERANCE, _GRADIENT_TOLERANCE = 0.03, 0.1


def apply(chain: Chain, x: Array, params: Sequence[Array]) -> Array:
    """Applies a chain to the last axis of `x`."""
    (y,) = _forward_p.bind(x.reshape(1, -1, x.shape[-1]), *(p[None] for p in params), chain=chain)
    return y.reshape(*x.shape[:-1], y.shape[-1])


def _of_wanted(chain: Chain, primals: Sequence[Array], wanted: Sequence[bool]) -> tuple[Any, Any]:
    """Returns the plain form as a function of only the wanted primals, and those primals."""

    def fn(*some: Array) -> Array:
        given = iter(some)
        merged = (next(given) if want else x for x, want in zip(primals, wanted, strict=True))
        return chains.apply_to_groups(chain, *merged)

    return fn, tuple(itertools.compress(primals, wanted))


def _plain_forward(*primals: Array, chain: Chain) -> list[Array]:
    return [chains.apply_to_groups(chain, *primals)]


def _plain_tangent(*operands: Array, chain: Chain, wanted: Sequence[bool]) -> list[Array]:
    primals, tangents = operands[: len(wanted)], operands[len(wanted) :]
    return [jax.jvp(*_of_wanted(chain, primals, wanted), tangents)[1]]


def _plain_backward(g: Array, *primals: Array, chain: Chain, wanted: Sequence[bool]) -> list[Array]:
    fn, some = _of_wanted(chain, primals, wanted)
    return [*jax.vjp(fn, *some)[1](g)]


_PLAIN: dict[Any, Callable[..., list[Array]]] = {
    _forward_p: _plain_forward,
    _tangent_p: _plain_tangent,
    _backward_p: _plain_backward,
}


def _kernel(
    *operands: Array, interpret: bool, chain: Chain, wanted: Sequence[bool] = ()
) -> list[Array]:
    """Computes `_backward_p` if it has `wanted`, and otherwise `_forward_p`."""
    from shoal.blocks.networks import kernels

    if wanted:
        return kernels.backward(chain, interpret, wanted, *operands)
    return kernels.forward(chain, interpret, *operands)


def _check_kernels(chain: Chain, shapes: Sequence[tuple[int, ...]]) -> None:
    """Runs both kernels on the default device, and raises unless they match the plain form."""
    rng, kernel = np.random.default_rng(0), functools.partial(_kernel, interpret=_has_no_gpu())
    rows = [(_CHECKED_ROWS, shapes[i][-1]) for i in (-1, 0)]
    g, x = (rng.standard_normal((_CHECKED_GROUPS, *shape), np.float32) for shape in rows)
    params = [rng.standard_normal((len(x), *s), np.float32) / s[0] ** 0.5 for s in shapes[1:]]

    @jax.jit
    def results(g: Array, *primals: Array) -> Any:
        wanted = [True] * len(primals)
        return [
            [*forward(*primals, chain=chain), *backward(g, *primals, chain=chain, wanted=wanted)]
            for forward, backward in ((kernel, kernel), (_plain_forward, _plain_backward))
        ]

    for i, (got, plain) in enumerate(zip(*jax.device_get(results(g, x, *params)), strict=True)):
        error = np.linalg.norm(got - plain) / (np.linalg.norm(plain) + 1e-3)
        if not error < (_GRADIENT_TOLERANCE if i else _OUTPUT_TOLERANCE):
            raise FloatingPointError(f"its results differ from theirs by {error:.0%}")


@functools.cache
def _kernels_work(chain: Chain, shapes: tuple[tuple[int, ...], ...]) -> bool:
    try:
        # Another thread is outside whatever this one is tracing or lowering.
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(_check_kernels, chain, shapes).result()
    except Exception as error:  # JAX may lack the backend, and a card may lack what it needs.
        cause = f"{error}\n".splitlines()[0]
        warnings.warn(
            f"The fused MLP kernel does not work here, so plain layers are used: {cause}",
            stacklevel=2,
        )
        return False
    return True


def _has_no_gpu() -> bool:
    return jax.local_devices()[0].platform != "gpu"


def _lower(primitive: Any, platform: str, context: Any, *operands: Any, **params: Any) -> Any:
    """Lowers to a kernel if it can be. With no GPU, a CPU interprets it, for `platforms.assume`."""
    module = context.module_context
    x, *others = context.avals_in[primitive is _backward_p :]
    # XLA cannot partition a kernel. Under pmap and shard_map it has no need to.
    is_partitioned = getattr(module.axis_context, "num_devices", 1) > 1
    is_here = platform == ("cpu" if _has_no_gpu() else "cuda")
    shapes = x.shape[2:], *(param.shape[1:] for param in others)
    # JAX has deprecated the kernels' backend, which is for Shoal to deal with, and not its users.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if module.lowering_parameters.for_export or is_partitioned:
            is_usable = False
        else:  # What is compiled for a GPU that is not here cannot be checked, nor run.
            is_usable = _kernels_work(params["chain"], shapes) if is_here else platform == "cuda"
        kernel = functools.partial(_kernel, interpret=platform == "cpu")
        fn = kernel if is_usable else _PLAIN[primitive]
        return mlir.lower_fun(fn)(context, *operands, **params)


def _output_shape(x: Any, *others: Any, chain: Chain, wanted: Sequence[bool] = ()) -> list[Any]:
    last = others[len(wanted) - 2] if wanted else others[-1]
    return [x.update(shape=(*x.shape[:2], last.shape[-1]), weak_type=False)]


def _gradient_shapes(_: Any, *primals: Any, chain: Chain, wanted: Sequence[bool]) -> list[Any]:
    return [x.update(weak_type=False) for x in itertools.compress(primals, wanted)]


def _forward_jvp(primals: Any, tangents: Any, chain: Chain) -> Any:
    wanted = tuple(type(tangent) is not ad.Zero for tangent in tangents)
    given = itertools.compress(tangents, wanted)
    y = _forward_p.bind(*primals, chain=chain)
    return y, _tangent_p.bind(*primals, *given, chain=chain, wanted=wanted)


def _plain_jvp(primitive: Any, primals: Any, tangents: Any, **params: Any) -> Any:
    fn = functools.partial(_PLAIN[primitive], **params)
    return jax.jvp(fn, tuple(primals), tuple(map(ad.instantiate_zeros, tangents)))


def _transpose(cotangents: Any, *operands: Any, chain: Chain, wanted: Sequence[bool]) -> Any:
    (g,), primals, tangents = cotangents, operands[: len(wanted)], operands[len(wanted) :]
    if type(g) is ad.Zero:
        return [None] * len(operands)
    grads = _backward_p.bind(g, *primals, chain=chain, wanted=wanted)
    pairs = zip(grads, map(ad.is_undefined_primal, tangents), strict=True)
    return [None] * len(primals) + [grad if is_linear else None for grad, is_linear in pairs]


def _batch(primitive: Any, operands: Any, axes: Any, **params: Any) -> Any:
    if primitive is _tangent_p:
        return jax.vmap(functools.partial(_plain_tangent, **params), tuple(axes))(*operands), [0]
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    split = 2 if primitive is _backward_p else 1
    # A parameter's gradient is a sum over rows, so examples that each want one must be groups.
    as_rows = {*axes[split:]} == {None} and not any(params.get("wanted", ())[1:])
    merged, place = list(operands), int(as_rows)
    for i in range(split if as_rows else len(operands)):
        x = jnp.moveaxis(batching.bdim_at_front(operands[i], axes[i], size), 0, place)
        merged[i] = jax.lax.collapse(x, place, place + 2)
    outputs = [
        y.reshape(*y.shape[:place], size, y.shape[place] // size, *y.shape[place + 1 :])
        for y in primitive.bind(*merged, **params)
    ]
    return outputs, [place] * len(outputs)


def _register(primitive: Any, shapes: Callable[..., Any]) -> None:
    primitive.multiple_results = True
    primitive.def_impl(_PLAIN[primitive])
    primitive.def_abstract_eval(shapes)
    ad.primitive_jvps[primitive] = functools.partial(_plain_jvp, primitive)
    batching.primitive_batchers[primitive] = functools.partial(_batch, primitive)
    mlir.register_lowering(primitive, mlir.lower_fun(_PLAIN[primitive]))
    for platform in () if primitive is _tangent_p else ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(_lower, primitive, platform), platform)


_register(_forward_p, _output_shape)
_register(_tangent_p, _output_shape)
_register(_backward_p, _gradient_shapes)
ad.primitive_jvps[_forward_p], ad.primitive_transposes[_tangent_p] = _forward_jvp, _transpose
