"""Maps a function over many runs: pmap over devices, and vmap over slices of each device's runs.

Runs lie on one axis and never communicate. On the devices that axis is split in two, [device, run
on that device], and padded with copies of the last run. With an `axis_name`, each run's data is
split instead, and every device holds a replica of every run.

Examples:
  >>> import numpy as np
  >>> from shoal.blocks import parallel
  >>> placement = parallel.place(num_runs=3)
  >>> scale = parallel.over_runs(lambda x, factor: x * factor, placement)
  >>> print(placement.merge(scale(placement.split(np.array([1, 2, 3])), 10)))
  [10 20 30]
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from shoal.blocks import loops, platforms, trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import Loop, PyTree

__all__ = ["Mapped", "Placement", "Population", "in_slices", "over_runs", "place", "population"]


class Placement(NamedTuple):
    """How runs are laid out on devices. `place` makes one.

    Attributes:
      num_runs: the number of runs, without padding.
      devices: the devices that hold them.
      per_device: the number of runs on each device, with padding.
      width: how many runs a device vmaps over at once.
      axis_name: if not None, all devices hold the same runs, as replicas on this axis. The devices
        may then belong to several processes.
    """

    num_runs: int
    devices: tuple[Any, ...]
    per_device: int
    width: int
    axis_name: str | None = None

    @property
    def local_devices(self) -> tuple[Any, ...]:
        """The devices that belong to this process."""
        return tuple(d for d in self.devices if d.process_index == jax.process_index())

    def split(self, tree: PyTree) -> PyTree:
        """Lays out the runs' data for a `Mapped` function.

        Args:
          tree: a pytree with leaves [run, ...].

        Returns:
          The pytree with leaves [device, run on that device, ...].

        Raises:
          InputError: if a leaf's first axis is not over the runs.
        """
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
        """Joins this process's data with that of the other processes, for a `Mapped` function.

        Args:
          tree: a pytree with leaves [local device, ...].

        Returns:
          The pytree with leaves [device, ...]. With one process, it is `tree` itself.
        """
        if self.local_devices == self.devices:
            return tree
        join = functools.partial(jax.make_array_from_process_local_data, self.sharding)
        return jax.tree.map(join, tree)

    def fetch(self, tree: PyTree) -> PyTree:
        """Copies this process's part of some data to the host. It is the inverse of `put`.

        Args:
          tree: a pytree with leaves [device, ...].

        Returns:
          The pytree with NumPy leaves [local device, ...].
        """
        if self.local_devices == self.devices:
            return jax.device_get(tree)

        def local(leaf: jax.Array) -> np.ndarray:
            shards = {shard.device: shard.data for shard in leaf.addressable_shards}
            return np.concatenate([shards[device] for device in self.local_devices])

        return jax.tree.map(local, tree)

    def merge(self, tree: PyTree) -> PyTree:
        """Copies the runs' data to the host, without padding. It is the inverse of `split`.

        Args:
          tree: a pytree with leaves [device, run on that device, ...].

        Returns:
          The pytree with NumPy leaves [run, ...]. Of a run's replicas, it holds the first.
        """
        return trees.take(trees.merge_leading(self.fetch(tree)), slice(self.num_runs))

    @property
    def sharding(self) -> jax.NamedSharding:
        """The sharding of a leaf whose first axis is over the devices."""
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
      num_runs: the number of runs.
      devices: the devices that may be used; by default all local ones.
      width: how many runs a device vmaps over at once. On an accelerator the default is all of
        them. On a CPU it is 1: a run then stays in cache, which is faster, and its results are the
        same to the last bit whatever population it is in.
      axis_name: if not None, each run's data is split over all the devices, on this axis.

    Returns:
      The placement.
    """
    available = tuple(devices or jax.local_devices())
    per_device = num_runs if axis_name else math.ceil(num_runs / len(available))
    used = available if axis_name else available[: math.ceil(num_runs / per_device)]
    width = min(width or (per_device if platforms.is_accelerator(used[0]) else 1), per_device)
    return Placement(num_runs, used, math.ceil(per_device / width) * width, width, axis_name)


class Mapped:
    """A function that is pmapped over a placement's devices.

    Args:
      fn: the function for one device, `fn(per_run, shared, *more)`.
      placement: where the runs are.
      donate: whether a call donates the buffers of `per_run`.
    """

    def __init__(self, fn: Callable[..., Any], placement: Placement, donate: bool) -> None:
        self._fn, self._placement, self._donated = fn, placement, (0,) if donate else ()
        self._by_axes: dict[tuple[int | None, ...], Any] = {}

    def _across_processes(self, axes: tuple[int | None, ...]) -> Any:
        """Uses shard_map directly, since pmap across processes cannot be compiled ahead of time."""

        def on_one_device(per_run: PyTree, shared: PyTree, *more: PyTree) -> PyTree:
            out = self._fn(trees.take(per_run, 0), shared, *trees.take(more, 0))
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

    def _mapped(self, shared: PyTree, more: Sequence[PyTree]) -> Any:
        # Given two leaves in all, pmap takes in_axes=(0, None) to mean one axis for each leaf, even
        # if both belong to the first argument.
        axes = (0, None if jax.tree.leaves(shared) else 0, *(0 for _ in more))
        if axes not in self._by_axes and jax.process_count() > 1:
            self._by_axes[axes] = self._across_processes(axes)
        elif axes not in self._by_axes:
            self._by_axes[axes] = jax.pmap(
                self._fn,
                self._placement.axis_name,
                in_axes=axes,
                devices=self._placement.devices,
                donate_argnums=self._donated,
            )
        return self._by_axes[axes]

    def __call__(self, per_run: PyTree, shared: PyTree, *more: PyTree) -> PyTree:
        """Calls the function on every device.

        Args:
          per_run: a pytree with leaves [device, ...], as from `Placement.split`.
          shared: a pytree that every device gets whole.
          *more: further pytrees like `per_run`.

        Returns:
          The function's result, with leaves [device, ...].
        """
        return self._mapped(shared, more)(per_run, shared, *more)

    def lower(self, per_run: PyTree, shared: PyTree, *more: PyTree) -> jax.stages.Lowered:
        """Traces and lowers the function, for compiling ahead of time.

        Args:
          per_run: as for a call, or its shapes.
          shared: as for a call, or its shapes.
          *more: as for a call, or their shapes.

        Returns:
          The lowered function. Its `compile()` takes the same arguments as a call.
        """
        return self._mapped(shared, more).lower(per_run, shared, *more)


def in_slices(fn: Callable[[PyTree], PyTree], runs: PyTree, width: int | None = None) -> PyTree:
    """Maps a function over a first axis on one device, vmapping over `width` entries at a time.

    Args:
      fn: a function of one entry, such as one run.
      runs: a pytree with leaves [N, ...].
      width: how many entries to compute at once. The default is 1 on a CPU and N on an accelerator,
        by the platform that the program is compiled for. Both forms are then traced.

    Returns:
      The results, with leaves [N, ...].
    """
    if width is None:
        return jax.lax.platform_dependent(
            runs, cpu=functools.partial(jax.lax.map, fn), default=jax.vmap(fn)
        )
    return jax.lax.map(fn, runs, batch_size=None if width == 1 else width)


def over_runs(fn: Callable[..., Any], placement: Placement) -> Mapped:
    """Maps a function over all the runs of a placement.

    Args:
      fn: a function `fn(run, shared)` of one run's pytree, and of a pytree that all runs share. The
        shared one is never batched, so a `lax.cond` on it stays a branch.
      placement: where the runs are.

    Returns:
      The mapped function. Its first argument and its result are laid out as by `placement.split`.
    """

    def on_one_device(per_run: PyTree, shared: PyTree) -> PyTree:
        return in_slices(lambda run: fn(run, shared), per_run, placement.width)

    return Mapped(on_one_device, placement, donate=False)


def stepping(fn: Callable[..., Any], placement: Placement) -> Mapped:
    """Like `over_runs`, for a step `fn(state, shared, *inputs)` that returns (state, outputs).

    The states are donated and updated in place. `lax.map` would build a second copy of them all,
    replay buffers included.
    """
    width = placement.width

    def on_one_device(states: PyTree, shared: PyTree, *inputs: PyTree) -> PyTree:
        def step_run(run: PyTree) -> PyTree:
            return fn(run[0], shared, *run[1:])

        def step_slice(states: PyTree, start: Any) -> PyTree:
            read = functools.partial(
                jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=width
            )
            runs = jax.tree.map(read, (states, *inputs))
            if width == 1:
                runs, out = jax.tree.map(lambda x: x[None], step_run(trees.take(runs, 0)))
            else:
                runs, out = jax.vmap(step_run)(runs)
            write = functools.partial(
                jax.lax.dynamic_update_slice_in_dim, start_index=start, axis=0
            )
            return jax.tree.map(write, states, runs), out

        states, out = jax.lax.scan(step_slice, states, np.arange(0, placement.per_device, width))
        return states, trees.merge_leading(out)

    return Mapped(on_one_device, placement, donate=True)


class Population(NamedTuple):
    """A loop over many runs. Per-run arguments and results are laid out as by `Placement.split`.

    Attributes:
      init: (per-run arguments, shared arguments) -> states. Both are tuples, which together are the
        arguments of the loop's `init`.
      step: (states, (clocks, count)) -> (states, metrics for each run and clock), as `loops.chunk`.
        The states that are passed in are donated.
    """

    init: Mapped
    step: Mapped


def population(loop: Loop, placement: Placement) -> Population:
    """Batches a loop, including its initialisation, over the runs of a placement.

    Args:
      loop: the loop of one run, such as one from `loops.on_device`.
      placement: where the runs are.

    Returns:
      The batched `init` and `step`.
    """
    init = over_runs(lambda args, shared: loop.init(*args, *shared), placement)
    step = stepping(lambda state, shared: loops.chunk(loop, state, *shared), placement)
    return Population(init, step)
