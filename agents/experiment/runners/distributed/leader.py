"""Process 0's side: its orders, and a wave that lies in all of the processes."""

import contextlib
import itertools
import math
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from shoal.agents.experiment.common import pytrees, system
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.config.planning import Plan
from shoal.agents.experiment.runners.distributed import channels, cluster
from shoal.agents.experiment.runners.programs import Compiled, States, Wave
from shoal.agents.experiment.storage import manifests
from shoal.blocks.errors import InputError
from shoal.blocks.types import PyTree


def _followers() -> range:
    return range(1, system.processes())


def _order(processes: Iterable[int], do: str, arrays: Arrays | None = None, **details: Any) -> None:
    for process in processes:
        channels.to(process).send(
            {"do": do, **details}, arrays and jax.tree.map(np.asarray, arrays)
        )


def _replies(processes: Iterable[int]) -> list[Arrays]:
    """Waits for each one's reply. Its error, or a signal that it got, is raised here."""
    replies = []
    for process in processes:
        reply, arrays = channels.to(process).receive()
        if "error" in reply:
            kind = InputError if reply["is_input"] else RuntimeError
            raise kind(f"Process {process} failed: {reply['error']}")
        for number in reply["signals"]:
            signal.raise_signal(number)
        replies.append(arrays)
    return replies


def _ask(process: int, do: str, arrays: Arrays | None = None) -> Arrays:
    _order([process], do, arrays)
    return _replies([process])[0]


@contextlib.contextmanager
def together(do: str, **details: Any) -> Iterator[None]:
    """Has any followers carry out an order while the block runs here."""
    _order(_followers(), do, **details)
    yield
    _replies(_followers())


def send_plan(plan: Plan, manifest: Mapping[str, Any] | None = None) -> None:
    """Has any followers make the same plan, from its manifest."""
    if _followers():
        learners = [jax.local_devices().index(device) for device in plan.devices]
        _order(_followers(), "plan", manifest=manifest or manifests.new(plan), learners=learners)
        _replies(_followers())


@contextlib.contextmanager
def leading() -> Iterator[dict[str, Any]]:
    """However the block ends, any followers are told. They get what it puts in the dict."""
    result: dict[str, Any] = {}
    try:
        yield result
    except BaseException as error:
        if _followers():
            cluster.limit_wait_at_exit()
            cause = str(error) if isinstance(error, Exception) else "It was told to stop."
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                _order(_followers(), "end", error=cause, is_input=isinstance(error, InputError))
        raise
    _order(_followers(), "end", **result)


def _concatenate(parts: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


class DistributedWave:
    """A `Wave` of which each process has some runs, or else its replicas of all of them."""

    can_overlap = False

    def __init__(self, compiled: Compiled, runs: Sequence[int], states: States) -> None:
        program = compiled.program
        scaling, self._params = program.plan.scaling, program.params
        self._has_replicas, size = (
            bool(scaling.replicas),
            math.ceil(len(runs) / scaling.processes_per_wave),
        )
        self._runs = [runs[i : i + size] for i in range(0, len(runs), size)]
        if self._has_replicas:
            self._runs *= jax.process_count()
            with together("connect_replicas"):
                cluster.connect_replicas(scaling.place(1))
            states = states and self._send_replicas(states)
        self._others = range(1, len(self._runs))
        self._local = program.source.wave(compiled, self._runs[0], states)
        self.num_batches, self.seconds = self._local.num_batches, self._local.seconds
        for process in self._others:
            if states and not self._has_replicas:
                for state in itertools.islice(states, len(self._runs[process])):
                    _ask(process, "keep", state)
            _order([process], "start", runs=self._runs[process])
        _replies(self._others)

    def _send_replicas(self, states: Iterator[Arrays]) -> Iterator[Arrays]:
        for state in states:
            parts = {name: np.split(np.asarray(x), len(self._runs)) for name, x in state.items()}
            for process in self._others:
                _ask(process, "keep", {name: x[process] for name, x in parts.items()})
            yield {name: x[0] for name, x in parts.items()}

    def advance(
        self, start: int, stop: int, should_stop: Callable[[], bool] = bool
    ) -> dict[str, np.ndarray]:
        """All must get equally far, so it never stops early."""
        _order(self._others, "advance", start=start, stop=stop)
        local, remote = self._local.advance(start, stop), _replies(self._others)
        return local if self._has_replicas else _concatenate([local, *remote])

    def _remote_runs(self) -> Iterator[Arrays]:
        for process in () if self._has_replicas else self._others:
            yield from (_ask(process, "next") for _ in self._runs[process])

    def policies(self, iteration: int) -> Iterator[PyTree]:
        _order(self._others, "policies", iteration=iteration)
        _replies(self._others)
        yield from self._local.policies(iteration)
        yield from (pytrees.from_names(self._params, arrays) for arrays in self._remote_runs())

    def states(self) -> Iterator[Arrays]:
        _order(self._others, "states")
        _replies(self._others)
        for state in self._local.states():
            replicas = [_ask(process, "next") for process in self._others if self._has_replicas]
            yield _concatenate([state, *replicas]) if replicas else state
        yield from self._remote_runs()

    def close(self) -> None:
        self._local.close()


def start_wave(compiled: Compiled, runs: Sequence[int], states: States) -> Wave:
    """As `Source.wave`, over however many processes there are."""
    wave = DistributedWave if _followers() else compiled.program.source.wave
    return wave(compiled, runs, states)
