"""All mapping over runs: pmap over devices, and vmap in slices within each.

Runs lie on one flat axis and never communicate. On the devices that axis is split in two, [device,
run on that device], and padded with copies of the last run.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from shoal.blocks import loops, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Loop, PyTree

__all__ = ["Mapped", "Placement", "Population", "in_slices", "over_runs", "place", "population"]


class Placement(NamedTuple):
    """Where runs live: `per_device` on each of `devices`, computed `width` at a time."""

    num_runs: int
    devices: tuple[Any, ...]
    per_device: int
    width: int

    def split(self, tree: PyTree) -> PyTree:
        """From leaves [run, ...] to leaves [device, run on that device, ...]."""
        slots = np.arange(len(self.devices) * self.per_device).reshape(-1, self.per_device)
        for leaf in jax.tree.leaves(tree):
            if np.shape(leaf)[:1] != (self.num_runs,):
                raise InputError(
                    f"Every leaf needs a first axis of {self.num_runs} runs, but one has shape "
                    f"{np.shape(leaf)}."
                )
        return trees.take(tree, np.minimum(slots, self.num_runs - 1))

    def merge(self, tree: PyTree) -> PyTree:
        """The inverse of `split`, onto the host."""
        return trees.take(trees.merge_leading(jax.device_get(tree)), slice(self.num_runs))


def place(
    num_runs: int, devices: Sequence[Any] | None = None, width: int | None = None
) -> Placement:
    """Spreads any number of runs evenly over devices.

    Args:
      num_runs: how many runs there are.
      devices: those to use; by default all local ones.
      width: how many runs a device vmaps over at once. The default is all of them on an
        accelerator. On a CPU it is one: a run then stays in cache, which is faster, and its
        arithmetic is the same to the last bit whatever population it is in.
    """
    available = tuple(devices or jax.local_devices())
    per_device = -(-num_runs // len(available))
    used = available[: -(-num_runs // per_device)]
    width = min(width or (1 if used[0].platform == "cpu" else per_device), per_device)
    return Placement(num_runs, used, -(-per_device // width) * width, width)


class Mapped:
    """A pmapped function of (what is split over devices, what they all share)."""

    def __init__(self, fn: Callable[..., Any], devices: Sequence[Any], donate: bool) -> None:
        pmap = functools.partial(jax.pmap, devices=devices, donate_argnums=(0,) if donate else ())
        self._sharing, self._plain = pmap(fn, in_axes=(0, None)), pmap(fn)

    def _for(self, shared: PyTree) -> Any:
        # Given two leaves in all, pmap takes in_axes=(0, None) to mean one axis for each leaf, even
        # if both belong to the first argument.
        return self._sharing if jax.tree.leaves(shared) else self._plain

    def __call__(self, own: PyTree, shared: PyTree) -> PyTree:
        return self._for(shared)(own, shared)

    def lower(self, own: PyTree, shared: PyTree) -> jax.stages.Lowered:
        """Traces it, for compiling ahead of time."""
        return self._for(shared).lower(own, shared)


def in_slices(fn: Callable[[PyTree], PyTree], runs: PyTree, width: int | None = None) -> PyTree:
    """Maps `fn` over the runs of one device, `width` at a time. The default is as for `place`."""
    if width == 1 or (width is None and jax.default_backend() == "cpu"):
        return jax.lax.map(fn, runs)
    return jax.vmap(fn)(runs) if width is None else jax.lax.map(fn, runs, batch_size=width)


def over_runs(fn: Callable[..., Any], placement: Placement) -> Mapped:
    """Maps `fn(own, shared)` over runs.

    Args:
      fn: a function of one run's own pytree, and of a pytree that all runs share. The shared one is
        never batched, so a `lax.cond` on it stays a branch.
      placement: where the runs live.

    Returns:
      A pmapped function. Its first argument and its result are laid out by `placement.split`.
    """

    def on_one_device(own: PyTree, shared: PyTree) -> PyTree:
        return in_slices(lambda one: fn(one, shared), own, placement.width)

    return Mapped(on_one_device, placement.devices, donate=False)


def _stepping(fn: Callable[..., Any], placement: Placement) -> Mapped:
    """`over_runs` for a `fn` that gives (its new state, outputs), with the states changed in place.

    `lax.map` would build a second copy of them all, replay buffers included.
    """
    width = placement.width

    def on_one_device(states: PyTree, shared: PyTree) -> PyTree:
        def advance(states: PyTree, start: Any) -> PyTree:
            some = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, width), states)
            if width == 1:
                some, out = jax.tree.map(lambda x: x[None], fn(trees.take(some, 0), shared))
            else:
                some, out = jax.vmap(fn, (0, None))(some, shared)
            put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            return jax.tree.map(put, states, some), out

        states, out = jax.lax.scan(advance, states, np.arange(0, placement.per_device, width))
        return states, trees.merge_leading(out)

    return Mapped(on_one_device, placement.devices, donate=True)


class Population(NamedTuple):
    """A loop over many runs. Arguments and results are laid out by `Placement.split`.

    Attributes:
      init: (a tuple of each run's own arguments to the loop's init, a tuple of later ones that
        all share) -> states.
      step: (states, (clocks, count)) -> (states, metrics by run and clock), as `loops.chunk`. The
        states passed in are donated.
    """

    init: Mapped
    step: Mapped


def population(loop: Loop, placement: Placement) -> Population:
    """Batches a loop, its initialisation included, over the runs of a placement."""
    init = over_runs(lambda own, shared: loop.init(*own, *shared), placement)
    step = _stepping(lambda state, span: loops.chunk(loop, state, *span), placement)
    return Population(init, step)
