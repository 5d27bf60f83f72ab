"""The states of runs that train together: on the devices, and on their way to and from the host."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from shoal.agents.experiment.programs import Compiled, Program
from shoal.agents.experiment.storage import serialization
from shoal.agents.experiment.storage.serialization import Arrays
from shoal.blocks import trees
from shoal.blocks.types import PyTree


def without_keys(tree: PyTree) -> PyTree:
    """A tree with the plain integers of each random key in its place."""
    return jax.tree.map(lambda x: jax.random.key_data(x) if trees.is_key(x) else x, tree)


def _each_run(batch: PyTree, count: int) -> Iterator[PyTree]:
    """The first runs of a batch, on the host. On a CPU these are views, and nothing is copied."""
    leaves, structure = jax.tree.flatten(without_keys(batch))
    per_device = leaves[0].shape[1] if leaves else count
    for run in range(count):
        device, slot = divmod(run, per_device)
        if slot == 0:
            shards = [_on_host(leaf, device) for leaf in leaves]
        yield jax.tree.unflatten(structure, [shard[slot, ...] for shard in shards])


def _on_host(leaf: jax.Array, device: int) -> np.ndarray:
    (shard,) = (one for one in leaf.addressable_shards if (one.index[0].start or 0) == device)
    return np.asarray(shard.data)[0]


def _onto_devices(runs: list[Arrays], name: str, like: Any) -> jax.Array:
    """One leaf of a batch. It is taken out of `runs`, so that the host's copy is freed at once."""
    per_device, arrays = like.shape[1], [run.pop(name) for run in runs]
    arrays += arrays[-1:] * (like.shape[0] * per_device - len(arrays))
    shards = []
    for device in like.sharding.mesh.devices.flat:
        own, arrays = arrays[:per_device], arrays[per_device:]
        block = np.stack(own) if per_device > 1 else np.asarray(own[0])[None]
        shards.append(jax.device_put(block[None], device, may_alias=False).block_until_ready())
    shape = (like.shape[0], *shards[0].shape[1:])
    leaf = jax.make_array_from_single_device_arrays(shape, like.sharding, shards)
    return jax.random.wrap_key_data(leaf, dtype=like.dtype) if trees.is_key(like) else leaf


class Wave:
    """Some of a group's runs, all at the same iteration, in batches of the compiled size."""

    def __init__(
        self,
        program: Program,
        compiled: Compiled,
        runs: Sequence[int],
        saved: Iterator[Arrays] | None,
    ) -> None:
        """Starts the runs; or, given what `states` gave for each, puts them back as they were."""
        self._program, self._compiled = program, compiled
        size = compiled.placement.num_runs
        self._batches = [runs[i : i + size] for i in range(0, len(runs), size)]
        self._states = [self._begin(batch, saved) for batch in self._batches]

    def _begin(self, runs: Sequence[int], saved: Iterator[Arrays] | None) -> PyTree:
        init = self._compiled.init
        if saved is None:
            arguments = self._program.arguments(runs, self._compiled.placement)
            return jax.block_until_ready(init(arguments, ()))
        own, shapes = list(itertools.islice(saved, len(runs))), init.out_info
        leaves = [_onto_devices(own, *leaf) for leaf in serialization.by_name(shapes).items()]
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    @property
    def num_batches(self) -> int:
        return len(self._batches)

    def advance(self, start: int, stop: int) -> dict[str, np.ndarray]:
        """Trains through these iterations. Gives their metrics, each [run, iteration]."""
        span, results = self._program.span(start, stop), []
        for i, state in enumerate(self._states):
            self._states[i], metrics = self._compiled.step(state, span)
            results.append(metrics)
        placement, num_runs = self._compiled.placement, sum(map(len, self._batches))
        parts = [trees.take(placement.merge(one), np.s_[:, : stop - start]) for one in results]
        return jax.tree.map(lambda *columns: np.concatenate(columns)[:num_runs], *parts)

    def policies(self, iteration: int) -> Iterator[PyTree]:
        """Each run's policy params."""
        clock = self._program.group.budget.clock(iteration)
        for state, runs in zip(self._states, self._batches, strict=True):
            yield from _each_run(self._compiled.policy(state, clock), len(runs))

    def states(self) -> Iterator[Arrays]:
        """Each run's whole state, by name. Let go of them before the next `advance`."""
        for state, runs in zip(self._states, self._batches, strict=True):
            yield from map(serialization.by_name, _each_run(state, len(runs)))
