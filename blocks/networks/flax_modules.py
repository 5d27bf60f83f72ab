"""Flax's modules, Linen and NNX, as Haiku functions. Flax is imported only by whoever has one."""

import functools
import sys
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any

import haiku as hk
import jax

from shoal.blocks.errors import InputError
from shoal.blocks.networks import modes


def _parameter(name: str, value: Any) -> Any:
    return hk.get_parameter(name, value.shape, value.dtype, lambda *_: value)


def _state(name: str, value: Any) -> Any:
    """Returns an entry of the state, which is stored as floats, in the dtype of its first value."""
    stored = hk.get_state(name, value.shape, value.dtype, lambda *_: value)
    return (stored if value.dtype.kind == "f" else stored.round()).astype(value.dtype)


def _name(path: Sequence[Any]) -> str:
    """Joins the parts of a variable's path, which may have slashes of their own."""
    return "/".join(urllib.parse.quote(str(part), safe="") for part in path)


def _follow_mode(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    """Turns Linen's dropout and batch statistics off wherever the mode has none."""
    from flax import linen

    layer = context.module
    if context.method_name != "__call__" or not isinstance(layer, linen.Dropout | linen.BatchNorm):
        return call(*args, **kwargs)
    flag, is_allowed = "deterministic", modes.is_training()
    if isinstance(layer, linen.BatchNorm):
        flag, is_allowed = "use_running_average", modes.uses_batch_statistics()
        object.__setattr__(layer, "axis_name", modes.BATCH)
    is_off = any((getattr(layer, flag), *args[1:2], kwargs.pop(flag, None), not is_allowed))
    object.__setattr__(layer, flag, is_off)
    return call(*args[:1], None, *args[2:], **kwargs)


class _Linen(hk.Module):
    def __call__(self, module: Any, *inputs: Any, **keywords: Any) -> Any:
        from flax import linen, traverse_util

        # Linen derives any stream that it is not given, such as "dropout", from this one.
        keys = {"params": hk.next_rng_key()} if modes.is_training() else {}
        with linen.intercept_methods(_follow_mode):
            if hk.running_init():
                outputs, variables = module.init_with_output(keys, *inputs, **keywords)
                for path, value in traverse_util.flatten_dict(variables).items():
                    (_parameter if path[0] == "params" else _state)(_name(path), value)
                return outputs
            stored = {**self.params_dict(), **self.state_dict()}.items()
            flat = {name.removeprefix(f"{self.module_name}/"): value for name, value in stored}
            paths = (tuple(map(urllib.parse.unquote, name.split("/"))) for name in flat)
            variables = traverse_util.unflatten_dict(dict(zip(paths, flat.values(), strict=True)))
            mutable = [name for name in variables if name != "params"]
            outputs, state = module.apply(
                variables, *inputs, rngs=keys, mutable=mutable, **keywords
            )
        for path, value in traverse_util.flatten_dict(state).items():
            hk.set_state(_name(path), value)
        return outputs


@functools.cache
def _following_mode(batch_norm: Any) -> Any:
    """Returns a subclass of an NNX `BatchNorm` that follows the mode, whatever it is passed."""

    class BatchNorm(batch_norm):
        def __call__(self, x: Any, use_running_average: Any = None, **keywords: Any) -> Any:
            is_off = use_running_average if modes.uses_batch_statistics() else True
            return super().__call__(x, is_off, **keywords)

    return BatchNorm


class _Nnx(hk.Module):
    def __call__(self, cls: Any, *inputs: Any, **keywords: Any) -> Any:
        from flax import nnx

        # Except at first, the arrays that this initialises are replaced, and never computed.
        key = hk.next_rng_key() if modes.is_training() else jax.random.key(0)
        for_weights = hk.next_rng_key() if hk.running_init() else jax.random.key(0)
        module = cls(*inputs, rngs=nnx.Rngs(key, params=for_weights))
        changing: dict[Any, Any] = {}
        for path, node in [*nnx.iter_graph(module)]:
            if isinstance(node, nnx.Module):
                for name, value in vars(node).items():
                    if isinstance(value, jax.Array):  # A constant, such as a random projection.
                        vars(node)[name] = _state(_name((*path, name)), value)
            if isinstance(node, nnx.BatchNorm):
                node.axis_name = modes.BATCH
                object.__setattr__(node, "__class__", _following_mode(type(node)))
            is_stored = isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState)
            if is_stored and node.get_value() is not None:
                stored = _parameter if isinstance(node, nnx.Param) else _state
                node.set_value(stored(_name(path), node.get_value()))
                changing |= {_name(path): node} if stored is _state else {}
        if not modes.is_training():
            module.eval()
        outputs = module(*inputs, **keywords)
        for name, variable in changing.items():
            hk.set_state(name, variable.get_value())
        return outputs


def to_haiku(network: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Returns a network as a Haiku function, and a function with that one's signature."""
    linen, nnx = (sys.modules.get(f"flax.{name}") for name in ("linen", "nnx"))
    if linen and isinstance(network, linen.Module):
        return lambda *args, **kwargs: _Linen("flax")(network, *args, **kwargs), network.__call__
    if isinstance(network, type) and linen and issubclass(network, linen.Module):
        raise InputError(f"Give a Linen module itself, {network.__name__}(...), and not its class.")
    if nnx and isinstance(network, nnx.Module):
        raise InputError(
            "An NNX module holds its weights, with which every seed would start. Give its class, "
            "whose constructor takes the network's inputs, as examples, and rngs."
        )
    cls = getattr(network, "func", network)  # As in a `functools.partial`.
    if isinstance(cls, type) and nnx and issubclass(cls, nnx.Module):
        return lambda *args, **kw: _Nnx("flax")(network, *args, **kw), cls.__call__.__get__(cls)
    return network, network
