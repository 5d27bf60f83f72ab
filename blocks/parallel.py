"""All mapping over runs: pmap over devices, and vmap in slices within each.

Runs lie on one flat axis and never communicate. On the devices that axis is split in two, [device,
run on that device], and padded with copies of the last run. Or else each run's data is split, and
then every device holds a replica of every run.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shoal.blocks import loops, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Loop, PyTree

__all__ = ["Mapped", "Placement", "Population", "in_slices", "over_runs", "place", "population"]


class Placement(NamedTuple):
    """Where runs live: `per_device` on each of `devices`, computed `width` at a time.

    With an `axis_name`, all devices hold the same runs, and may belong to several processes.
    """

    num_runs: int
    devices: tuple[Any, ...]
    per_device: int
    width: int
    axis_name: str | None = None

    @property
    def local_devices(self) -> tuple[Any, ...]:
        """Those that this process can reach."""
        return tuple(one for one in self.devices if one.process_index == jax.process_index())

    def split(self, tree: PyTree) -> PyTree:
        """From leaves [run, ...] to leaves [device, run on that device, ...]."""
        slots = np.arange(len(self.local_devices) * self.per_device).reshape(-1, self.per_device)
        for leaf in jax.tree.leaves(tree):
            if np.shape(leaf)[:1] != (self.num_runs,):
                raise InputError(
                    f"Every leaf needs a first axis of {self.num_runs} runs, but one has shape "
                    f"{np.shape(leaf)}."
                )
        slots = slots % self.per_device if self.axis_name else slots
        return self.put(trees.take(tree, np.minimum(slots, self.num_runs - 1)))

    def put(self, tree: PyTree) -> PyTree:
        """From leaves [local device, ...] to arguments for a function that is mapped over all."""
        if self.local_devices == self.devices:
            return tree
        join = functools.partial(jax.make_array_from_process_local_data, self.sharding)
        return jax.tree.map(join, tree)

    def fetch(self, tree: PyTree) -> PyTree:
        """The inverse of `put`, onto the host."""
        if self.local_devices == self.devices:
            return jax.device_get(tree)

        def local(leaf: jax.Array) -> np.ndarray:
            shards = {shard.device: shard.data for shard in leaf.addressable_shards}
            return np.concatenate([shards[device] for device in self.local_devices])

        return jax.tree.map(local, tree)

    def merge(self, tree: PyTree) -> PyTree:
        """The inverse of `split`, onto the host. Of a run's replicas it takes the first."""
        return trees.take(trees.merge_leading(self.fetch(tree)), slice(self.num_runs))

    @property
    def sharding(self) -> jax.NamedSharding:
        """That of a leaf whose first axis is over the devices."""
        name = self.axis_name or "devices"
        return jax.NamedSharding(jax.sharding.Mesh(np.array(self.devices), name), jax.P(name))


def place(
    num_runs: int,
    devices: Sequence[Any] | None = None,
    width: int | None = None,
    axis_name: str | None = None,
) -> Placement:
    """Spreads any number of runs evenly over devices.

    Args:
      num_runs: how many runs there are.
      devices: those to use; by default all local ones.
      width: how many runs a device vmaps over at once. The default is all of them on an
        accelerator. On a CPU it is one: a run then stays in cache, which is faster, and its
        arithmetic is the same to the last bit whatever population it is in.
      axis_name: if there is one, each run is spread over all the devices, which get that name.
    """
    available = tuple(devices or jax.local_devices())
    per_device = num_runs if axis_name else -(-num_runs // len(available))
    used = available if axis_name else available[: -(-num_runs // per_device)]
    width = min(width or (1 if used[0].platform == "cpu" else per_device), per_device)
    return Placement(num_runs, used, -(-per_device // width) * width, width, axis_name)


class Mapped:
    """A pmapped function of (what is split, what all devices share, any more that is split)."""

    def __init__(self, fn: Callable[..., Any], placement: Placement, donate: bool) -> None:
        self._fn, self._placement, self._donated = fn, placement, (0,) if donate else ()
        self._forms: dict[tuple[int | None, ...], Any] = {}

    def _across_processes(self, axes: tuple[int | None, ...]) -> Any:
        """What pmap is built on. Among processes, pmap itself cannot be compiled ahead of time."""

        def on_one_device(own: PyTree, shared: PyTree, *more: PyTree) -> PyTree:
            out = self._fn(trees.take(own, 0), shared, *trees.take(more, 0))
            return jax.tree.map(lambda x: jnp.expand_dims(x, 0), out)

        split = self._placement.sharding
        specs = tuple(jax.P() if axis is None else split.spec for axis in axes)
        mapped = jax.shard_map(
            on_one_device, mesh=split.mesh, in_specs=specs, out_specs=split.spec, check_vma=False
        )
        return jax.jit(
            mapped,
            in_shardings=tuple(jax.NamedSharding(split.mesh, spec) for spec in specs),
            out_shardings=split,
            donate_argnums=self._donated,
        )

    def _for(self, shared: PyTree, more: Sequence[PyTree]) -> Any:
        # Given two leaves in all, pmap takes in_axes=(0, None) to mean one axis for each leaf, even
        # if both belong to the first argument.
        axes = (0, None if jax.tree.leaves(shared) else 0, *(0 for _ in more))
        if axes not in self._forms and jax.process_count() > 1:
            self._forms[axes] = self._across_processes(axes)
        elif axes not in self._forms:
            self._forms[axes] = jax.pmap(
                self._fn,
                self._placement.axis_name,
                in_axes=axes,
                devices=self._placement.devices,
                donate_argnums=self._donated,
            )
        return self._forms[axes]

    def __call__(self, per_run: PyTree, shared: PyTree, *more: PyTree) -> PyTree:
        return self._for(shared, more)(per_run, shared, *more)

    def lower(self, per_run: PyTree, shared: PyTree, *more: PyTree) -> jax.stages.Lowered:
        """Traces it, for compiling ahead of time."""
        return self._for(shared, more).lower(per_run, shared, *more)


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

    return Mapped(on_one_device, placement, donate=False)


def stepping(fn: Callable[..., Any], placement: Placement) -> Mapped:
    """`over_runs` for `fn(state, shared, *own inputs)` -> (new state, outputs).

    The states are donated and changed in place, where `lax.map` would build a second copy of them
    all, replay buffers included.
    """
    width = placement.width

    def on_one_device(states: PyTree, shared: PyTree, *inputs: PyTree) -> PyTree:
        def one(own: PyTree) -> PyTree:
            return fn(own[0], shared, *own[1:])

        def advance(states: PyTree, start: Any) -> PyTree:
            cut = functools.partial(
                jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=width
            )
            some = jax.tree.map(cut, (states, *inputs))
            if width == 1:
                some, out = jax.tree.map(lambda x: x[None], one(trees.take(some, 0)))
            else:
                some, out = jax.vmap(one)(some)
            put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
            return jax.tree.map(put, states, some), out

        states, out = jax.lax.scan(advance, states, np.arange(0, placement.per_device, width))
        return states, trees.merge_leading(out)

    return Mapped(on_one_device, placement, donate=True)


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
    step = stepping(lambda state, span: loops.chunk(loop, state, *span), placement)
    return Population(init, step)
