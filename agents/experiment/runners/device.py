"""Runs on the devices: rollouts from an env in JAX, and states going to and from the host."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents.experiment.common import pytrees
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.config.planning import Group, Plan
from shoal.agents.experiment.runners.programs import Compiled, Program, States, longest_chunk
from shoal.blocks import evaluation, loops, parallel, platforms, trees
from shoal.blocks.errors import InputError
from shoal.blocks.parallel import Placement
from shoal.blocks.types import Clock, Env, PyTree


def _runs_on(device: Any, batch: PyTree, placement: Placement) -> Iterator[PyTree]:
    """Yields what one device holds of a batch. On a CPU these are views, and nothing is copied."""

    def on_host(leaf: jax.Array) -> np.ndarray:
        (shard,) = (shard for shard in leaf.addressable_shards if shard.device == device)
        return np.asarray(shard.data)[0]

    runs = jax.tree.map(on_host, batch)
    return (trees.take(runs, np.s_[i, ...]) for i in range(placement.per_device))


def _unbatch(batch: PyTree, placement: Placement, count: int, replicas: bool) -> Iterator[PyTree]:
    """Yields a batch's first runs, with an axis over this process's `replicas` or else without."""
    batch = pytrees.without_keys(batch)
    by_device = (_runs_on(device, batch, placement) for device in placement.local_devices)
    if not replicas:
        return itertools.islice(itertools.chain.from_iterable(by_device), count)
    runs = itertools.islice(zip(*by_device, strict=True), count)
    return (jax.tree.map(lambda *copies: np.stack(copies), *run) for run in runs)


@functools.partial(jax.jit, donate_argnums=0)
def _with_rows(block: jax.Array, rows: jax.Array, start: tuple[int, ...]) -> jax.Array:
    rows = jnp.expand_dims(rows, range(block.ndim - rows.ndim))
    return jax.lax.dynamic_update_slice(block, rows, start + (0,) * (block.ndim - len(start)))


def put(arrays: Sequence[Any], device: Any, leading: tuple[int, ...]) -> jax.Array:
    """Stacks arrays of a checkpoint on a device, [*leading, ...]. Large ones go in pieces."""
    first, size = arrays[0], pytrees.num_bytes(arrays[0])
    if size <= pytrees.PIECE_BYTES:
        block = np.stack(arrays).reshape(leading + first.shape)
        return jax.device_put(block, device, may_alias=False).block_until_ready()
    sharding = jax.sharding.SingleDeviceSharding(device)
    whole = jax.jit(lambda: jnp.zeros(leading + first.shape, first.dtype), out_shardings=sharding)()
    rows = max(pytrees.PIECE_BYTES * first.shape[0] // size, 1)
    for place, array in zip(np.ndindex(leading), arrays, strict=True):
        for row in range(0, first.shape[0], rows):
            whole = _with_rows(whole, array[row : row + rows], (*place, row)).block_until_ready()
    return whole


def _to_devices(runs: list[Arrays], placement: Placement, name: str, like: Any) -> jax.Array:
    """Builds one leaf of a batch. It is taken out of `runs`, which frees the host's copy."""
    per_device, arrays = placement.per_device, [run.pop(name) for run in runs]
    arrays += arrays[-1:] * (per_device * (1 if placement.axis_name else like.shape[0]) - len(runs))
    shards = []
    for i, device in enumerate(placement.local_devices):
        if placement.axis_name:
            share = [replicas[i] for replicas in arrays]
        else:
            share, arrays = arrays[:per_device], arrays[per_device:]
        shards.append(put(share, device, (1, per_device)))
    shape = (like.shape[0], *shards[0].shape[1:])
    leaf = jax.make_array_from_single_device_arrays(shape, like.sharding, shards)
    return jax.random.wrap_key_data(leaf, dtype=like.dtype) if trees.is_key(like) else leaf


def chunk(group: Group, placement: Placement, start: int, stop: int) -> tuple[Clock, np.int32]:
    """Returns what the step takes for as many of some iterations as fit in a chunk."""
    iterations = np.minimum(start + np.arange(longest_chunk(placement.num_runs)), stop - 1)
    return group.budget.clock(iterations), np.int32(min(stop - start, len(iterations)))


class DeviceWave:
    """A `Wave` in `batches` of the compiled size. Its arguments are those of `Source.wave`."""

    def __init__(
        self, compiled: Compiled, runs: Sequence[int], states: States, *shared: PyTree
    ) -> None:
        """`shared` are any further inputs of the step that are the same for all runs."""
        self._shared = shared
        self._program, self._compiled, self.num_runs = compiled.program, compiled, len(runs)
        size = compiled.placement.num_runs
        self._runs = [runs[i : i + size] for i in range(0, len(runs), size)]
        self.batches = [self._start(batch, states) for batch in self._runs]
        self.num_batches, self.seconds = len(self.batches), collections.Counter[str]()
        self.can_overlap = platforms.is_accelerator()

    def _start(self, runs: Sequence[int], states: States) -> PyTree:
        init, placement = self._compiled.init, self._compiled.placement
        if states is None:
            return jax.block_until_ready(
                self._with_inputs(init(self._program.arguments(runs, placement), ()), runs)
            )
        saved, shapes = list(itertools.islice(states, len(runs))), pytrees.by_name(init.out_info)
        leaves = {name: _to_devices(saved, placement, name, like) for name, like in shapes.items()}
        return pytrees.from_names(init.out_info, leaves)

    def _with_inputs(self, batch: PyTree, runs: Sequence[int]) -> PyTree:
        """Puts in a new batch whatever its runs take from their parents, and from a dataset."""
        program, placement, plan = self._program, self._compiled.placement, self._program.plan
        if plan.options.init_from:
            copies = len(placement.local_devices) if placement.axis_name else 0
            given = [program.parents.inherited(plan.seed(run))[0] for run in runs]
            given = jax.tree.map(lambda x: np.stack([x] * copies) if copies else x, given)
            leaves = pytrees.by_name(batch)
            for name in [*given[0]]:
                leaves[name] = _to_devices(given, placement, name, leaves[name])
            batch = pytrees.from_names(batch, leaves)
        if plan.fills_replay:
            batch, _ = program.filling(placement)(batch, program.dataset.steps)
        return batch

    def advance(
        self, start: int, stop: int, should_stop: Callable[[], bool] = bool
    ) -> dict[str, np.ndarray]:
        clocks, count = chunk(self._program.group, self._compiled.placement, start, stop)
        results = []
        for i, state in enumerate(self.batches):
            self.batches[i], metrics = self._compiled.step(state, (clocks, count, *self._shared))
            results.append(metrics)
        merged = map(self._compiled.placement.merge, results)
        parts = [trees.take(metrics, np.s_[:, :count]) for metrics in merged]
        return jax.tree.map(lambda *columns: np.concatenate(columns)[: self.num_runs], *parts)

    def policies(self, iteration: int) -> Iterator[PyTree]:
        clock, placement = self._program.group.budget.clock(iteration), self._compiled.placement
        for state, runs in zip(self.batches, self._runs, strict=True):
            yield from _unbatch(self._compiled.policy(state, clock), placement, len(runs), False)

    def states(self) -> Iterator[Arrays]:
        placement = self._compiled.placement
        for state, runs in zip(self.batches, self._runs, strict=True):
            unbatched = _unbatch(state, placement, len(runs), bool(placement.axis_name))
            yield from map(pytrees.by_name, unbatched)

    def close(self) -> None:
        """It has nothing to stop."""


def simulator_options(plan: Plan) -> list[str]:
    """Returns those options in use that only a simulator can have."""
    in_use = {
        "loop=pipelined": plan.options.loop == "pipelined",
        "actor_devices": plan.scaling.actors,
        "replay=host": plan.options.replay == "host",
        "env_workers": plan.options.env_workers,
    }
    return [name for name, is_used in in_use.items() if is_used]


class DeviceSource:
    """A `Source` for an env in JAX, which steps inside the compiled program (Anakin)."""

    saves_envs, one_batch, max_steps = True, False, evaluation.FALLBACK_MAX_STEPS
    wave = DeviceWave

    def __init__(self, plan: Plan, group: Group) -> None:
        for name in simulator_options(plan):
            raise InputError(
                f"{name} is for a simulator on the host, and {plan.names['env']} is in JAX."
            )
        assert isinstance(group.env, Env)
        self._loop = loops.on_device(group.agent, group.env, group.config, plan.scaling.axis_name)
        self.init = self._loop.init

    def step(self, program: Program, placement: Placement) -> tuple[parallel.Mapped, Any]:
        example = chunk(program.group, placement, 0, 1)
        return parallel.population(self._loop, placement).step, (example,)

    def compile_extras(self, program: Program, placement: Placement, states: PyTree) -> None:
        return None

    def host_state(self, program: Program) -> dict[str, Any]:
        return {}

    def rollout_bytes(self, program: Program) -> int:
        return 0

    def describe(self, plan: Plan, placement: Placement) -> dict[str, str]:
        return {}
