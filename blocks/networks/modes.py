"""Networks that learn in another mode than they act in, as with dropout and batch normalisation.

Such a network's weights also hold its state, such as running statistics, and a placeholder for a
random key. So the state is saved, exported and copied to target networks with them. A network acts
in evaluation mode unless `training` has put a key in that place. The weights of any other network
have neither, and the functions here leave them as they are.
"""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

from shoal.blocks import replicas
from shoal.blocks.types import Array, Key, PyTree, Scalar

BATCH = "shoal_batch"
"""The `axis_name` of the vmap over a batch that a network is given in training mode."""

_MODE, _STATE = "~mode", "~state/"
# Splitting a key is folding in small numbers. Large ones cannot collide.
_FIRST_STREAM = 2**31 + 2**20


@dataclasses.dataclass
class _Mode:
    is_training: bool = False
    batch_statistics: bool = False
    was_read: bool = False


_CURRENT = contextvars.ContextVar[_Mode]("mode")


def _read() -> _Mode:
    mode = _CURRENT.get(_Mode())
    mode.was_read = True
    return mode


def is_training() -> bool:
    """Tells a network's layers which mode they are in.

    Returns:
      True while the network is initialised or learns. Only then does `hk.next_rng_key` work, with
      other keys for each example and each gradient step.
    """
    return _read().is_training


def uses_batch_statistics() -> bool:
    """Tells a normalisation layer of your own whether to use the batch's statistics.

    Returns:
      True in training mode, except in a pass that only evaluates the network for another loss, as
      a critic is for the actor's. The batch is the axis `BATCH`, for `jax.lax.pmean`.
    """
    return _read().batch_statistics


def dropout(x: Array, rate: Scalar) -> Array:
    """Applies dropout in training mode, and otherwise does nothing.

    See "Dropout: A Simple Way to Prevent Neural Networks from Overfitting" (Srivastava et al.,
    2014).

    Args:
      x: the input, of any shape.
      rate: the probability that an element is set to 0. The others are scaled to keep the mean.

    Returns:
      The output, in the same shape.
    """
    return hk.dropout(hk.next_rng_key(), rate, x) if is_training() else x  # type: ignore[arg-type]


def _batch_norm(call: Callable[..., Any], args: Any, kwargs: Any, context: hk.MethodContext) -> Any:
    """Makes `hk.BatchNorm`, which is given one example, normalise over the batch."""
    if not (isinstance(context.module, hk.BatchNorm) and context.method_name == "__call__"):
        return call(*args, **kwargs)
    context.module.cross_replica_axis = BATCH
    named = dict(zip(("inputs", "is_training", "test_local_stats"), args, strict=False)) | kwargs
    return call(**named | {"is_training": uses_batch_statistics() and named["is_training"]})


@contextlib.contextmanager
def _using(mode: _Mode) -> Iterator[_Mode]:
    token = _CURRENT.set(mode)
    try:
        with hk.intercept_methods(_batch_norm):
            yield mode
    finally:
        _CURRENT.reset(token)


def _has_mode(node: Any) -> bool:
    return isinstance(node, Mapping) and _MODE in node


def has_modes(tree: PyTree) -> bool:
    """Returns whether a pytree holds the weights of a network with a training mode."""
    return any(map(_has_mode, jax.tree.leaves(tree, is_leaf=_has_mode)))


def training(weights: PyTree, key: Key, *, batch_statistics: bool = True) -> PyTree:
    """Puts networks in training mode. Apply them under `jax.vmap(..., axis_name=BATCH)`.

    Call it inside the loss, since the result holds keys, which have no gradient.

    Args:
      weights: a network's or an ensemble's weights, or a pytree of several.
      key: a random key. It may have other uses, since each network derives a key of its own.
      batch_statistics: False for a pass with dropout that keeps to the running statistics.

    Returns:
      The weights to apply the networks with.
    """
    streams = itertools.count(_FIRST_STREAM + batch_statistics, 2)

    def with_key(node: Any) -> Any:
        if not _has_mode(node):
            return node
        (placeholder,) = node[_MODE].values()
        own = jax.random.fold_in(key, jnp.uint32(next(streams)))
        name = "batch_statistics" if batch_statistics else "running_statistics"
        return {**node, _MODE: {name: jax.random.split(own, placeholder.shape)}}

    return jax.tree.map(with_key, weights, is_leaf=_has_mode) if has_modes(weights) else weights


def keep_state(new: PyTree, old: PyTree) -> PyTree:
    """Undoes whatever an optimiser, as by weight decay, has done to the state in some weights."""

    def keep(before: Any, after: Any) -> Any:
        if not _has_mode(before):
            return after
        return {**after, **{n: x for n, x in before.items() if n.startswith((_STATE, _MODE))}}

    return jax.tree.map(keep, old, new, is_leaf=_has_mode) if has_modes(old) else new


def _as_weights(state: hk.State) -> dict[str, Any]:
    """Names a state's entries as weights, all of which must be floats."""
    return {_STATE + name: jax.tree.map(jnp.float32, dict(part)) for name, part in state.items()}


class Transformed:
    """The pure functions of a Haiku function, in either mode."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._pure: Any = hk.transform_with_state(fn)

    def init(self, key: Key, *inputs: Any) -> hk.Params:
        """Returns the initial weights."""
        with _using(_Mode(True, True)) as mode:
            weights, state = jax.vmap(
                lambda: self._pure.init(key, *inputs), axis_name=BATCH, axis_size=1, out_axes=None
            )()
        if not (state or mode.was_read):
            return weights
        for name, part in state.items():
            # Haiku's running variance starts at 0, which would blow up the first rollout's inputs.
            if name.endswith("/var_ema"):
                part["average"] = jnp.ones_like(part["average"])
        return weights | _as_weights(state) | {_MODE: {"evaluation": jnp.zeros(())}}

    def _run(self, weights: hk.Params, *inputs: Any) -> tuple[Any, hk.State]:
        """Returns the outputs, and those entries of the state that have changed."""
        if not _has_mode(weights):
            return self._pure.apply(weights, {}, None, *inputs)
        ((name, key),) = weights[_MODE].items()
        mode = _Mode(name != "evaluation", name == "batch_statistics")
        rng = jax.random.fold_in(key, jax.lax.axis_index(BATCH)) if mode.is_training else None
        state = {n.removeprefix(_STATE): x for n, x in weights.items() if n.startswith(_STATE)}
        state = jax.lax.stop_gradient(state)
        with _using(mode):
            outputs, new = self._pure.apply(weights, state, rng, *inputs)
        return outputs, hk.data_structures.filter(lambda m, n, x: x is not state[m][n], new)

    def apply(self, weights: hk.Params, *inputs: Any) -> Any:
        """Returns the outputs for one example."""
        return self._run(weights, *inputs)[0]

    def update_state(
        self, key: Key, weights: hk.Params, shared: Any, *batch: Any, axis_name: str | None = None
    ) -> hk.Params:
        """Returns the weights with the state after a pass over a batch. `shared` is not batched."""
        if not any(name.startswith(_STATE) for name in weights):
            return weights

        def new_state(*inputs: Any) -> hk.State:
            # A layer that has not averaged its update over the batch gets that mean here.
            state = _as_weights(self._run(training(weights, key), shared, *inputs)[1])
            return jax.lax.pmean(state, BATCH)

        state = jax.vmap(new_state, axis_name=BATCH, out_axes=None)(*batch)
        return hk.data_structures.merge(weights, replicas.mean(state, axis_name))
