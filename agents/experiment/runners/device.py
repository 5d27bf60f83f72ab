"""The states of runs that train together: on the devices, and on their way to and from the host."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from shoal.agents.experiment.common import pytrees
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.runners.programs import Compiled, Program
from shoal.blocks import trees
from shoal.blocks.parallel import Placement
from shoal.blocks.types import PyTree


def _on_host(leaf: jax.Array, device: Any) -> np.ndarray:
    (shard,) = (one for one in leaf.addressable_shards if one.device == device)
    return np.asarray(shard.data)[0]


def _each_slot(batch: PyTree, placement: Placement, device: Any) -> Iterator[PyTree]:
    """What one device holds of a batch. On a CPU these are views, and nothing is copied."""
    own = jax.tree.map(lambda leaf: _on_host(leaf, device), batch)
    return (trees.take(own, np.s_[slot, ...]) for slot in range(placement.per_device))


def _each_run(batch: PyTree, placement: Placement, count: int) -> Iterator[PyTree]:
    """The first runs of a batch, on the host; of replicas, those of the first device."""
    batch = pytrees.without_keys(batch)
    slots = (_each_slot(batch, placement, device) for device in placement.local_devices)
    return itertools.islice(itertools.chain.from_iterable(slots), count)


def _each_replicated_run(batch: PyTree, placement: Placement, count: int) -> Iterator[PyTree]:
    """As `_each_run`, with a first axis over this process's replicas."""
    batch = pytrees.without_keys(batch)
    slots = [_each_slot(batch, placement, device) for device in placement.local_devices]
    for replicas in itertools.islice(zip(*slots, strict=True), count):
        yield jax.tree.map(lambda *each: np.stack(each), *replicas)


def _onto_devices(runs: list[Arrays], placement: Placement, name: str, like: Any) -> jax.Array:
    """One leaf of a batch. It is taken out of `runs`, so that the host's copy is freed at once."""
    per_device, arrays = placement.per_device, [run.pop(name) for run in runs]
    arrays += arrays[-1:] * (per_device * (1 if placement.axis_name else like.shape[0]) - len(runs))
    shards = []
    for i, device in enumerate(placement.local_devices):
        if placement.axis_name:
            own = [replicas[i] for replicas in arrays]
        else:
            own, arrays = arrays[:per_device], arrays[per_device:]
        block = np.stack(own) if per_device > 1 else np.asarray(own[0])[None]
        shards.append(jax.device_put(block[None], device, may_alias=False).block_until_ready())
    shape = (like.shape[0], *shards[0].shape[1:])
    leaf = jax.make_array_from_single_device_arrays(shape, like.sharding, shards)
    return jax.random.wrap_key_data(leaf, dtype=like.dtype) if trees.is_key(like) else leaf


class Wave(Protocol):
    """Some of a group's runs, all at the same iteration."""

    @property
    def num_batches(self) -> int:
        """How many calls of the compiled program an iteration takes."""

    @property
    def seconds(self) -> collections.Counter[str]:
        """Where the time has gone, by the manifest's names, as far as that is known."""

    def advance(
        self, start: int, stop: int, should_stop: Callable[[], bool] = bool
    ) -> dict[str, np.ndarray]:
        """Trains through these iterations. Gives their metrics, each [run, iteration].

        It may end early once `should_stop` is true, and gives no metrics if it did nothing.
        """

    def policies(self, iteration: int) -> Iterator[PyTree]:
        """Each run's policy params."""

    def states(self) -> Iterator[Arrays]:
        """Each run's whole state, by name, with a first axis over its replicas if it has any.

        Let go of them before the next `advance`.
        """

    def close(self) -> None:
        """Stops any threads and simulators."""


class DeviceWave:
    """A `Wave` in batches of the compiled size.

    Attributes:
      batches: the states of each, on the devices.
    """

    def __init__(
        self,
        program: Program,
        compiled: Compiled,
        runs: Sequence[int],
        saved: Iterator[Arrays] | None,
    ) -> None:
        """Starts the runs; or, given what `states` gave for each, puts them back as they were."""
        self._program, self._compiled, self.num_runs = program, compiled, len(runs)
        size = compiled.placement.num_runs
        self._runs = [runs[i : i + size] for i in range(0, len(runs), size)]
        self.batches = [self._begin(batch, saved) for batch in self._runs]
        self.num_batches, self.seconds = len(self.batches), collections.Counter[str]()

    def _begin(self, runs: Sequence[int], saved: Iterator[Arrays] | None) -> PyTree:
        init, placement = self._compiled.init, self._compiled.placement
        if saved is None:
            return jax.block_until_ready(init(self._program.arguments(runs, placement), ()))
        own, shapes = list(itertools.islice(saved, len(runs))), init.out_info
        named = pytrees.by_name(shapes).items()
        leaves = [_onto_devices(own, placement, *leaf) for leaf in named]
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    def advance(
        self, start: int, stop: int, should_stop: Callable[[], bool] = bool
    ) -> dict[str, np.ndarray]:
        span, results, placement = self._program.span(start, stop), [], self._compiled.placement
        for i, state in enumerate(self.batches):
            self.batches[i], metrics = self._compiled.step(state, span)
            results.append(metrics)
        parts = [trees.take(placement.merge(one), np.s_[:, : stop - start]) for one in results]
        return jax.tree.map(lambda *columns: np.concatenate(columns)[: self.num_runs], *parts)

    def policies(self, iteration: int) -> Iterator[PyTree]:
        clock, placement = self._program.group.budget.clock(iteration), self._compiled.placement
        for state, runs in zip(self.batches, self._runs, strict=True):
            yield from _each_run(self._compiled.policy(state, clock), placement, len(runs))

    def states(self) -> Iterator[Arrays]:
        placement = self._compiled.placement
        each = _each_replicated_run if placement.axis_name else _each_run
        for state, runs in zip(self.batches, self._runs, strict=True):
            yield from map(pytrees.by_name, each(state, placement, len(runs)))

    def close(self) -> None:
        """It has nothing to stop."""
