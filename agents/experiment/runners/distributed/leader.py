"""Process 0's side: its orders, and a wave that lies in all of the processes."""

import contextlib
import itertools
import signal
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from shoal.agents.experiment.common import system
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.runners import sources
from shoal.agents.experiment.runners.device import Wave
from shoal.agents.experiment.runners.distributed import channels, cluster
from shoal.agents.experiment.runners.programs import Compiled, Program
from shoal.blocks.errors import InputError
from shoal.blocks.types import PyTree


def followers() -> range:
    return range(1, system.processes())


def _order(processes: Iterable[int], do: str, arrays: Arrays | None = None, **details: Any) -> None:
    for process in processes:
        channels.to(process).send({"do": do, **details}, arrays)


def _replies(processes: Iterable[int]) -> list[Arrays]:
    """Each one's answer to its last order. Its error, or a signal that it got, becomes ours."""
    found = []
    for process in processes:
        reply, arrays = channels.to(process).receive()
        if "error" in reply:
            kind = InputError if reply["is_mistake"] else RuntimeError
            raise kind(f"Process {process} failed: {reply['error']}")
        for number in reply["signals"]:
            signal.raise_signal(number)
        found.append(arrays)
    return found


def ask_all(do: str, **details: Any) -> None:
    """Has any followers carry out an order, and waits until they have."""
    _order(followers(), do, **details)
    _replies(followers())


@contextlib.contextmanager
def together(do: str, **details: Any) -> Iterator[None]:
    """Has any followers carry out an order while the block runs here."""
    _order(followers(), do, **details)
    yield
    _replies(followers())


@contextlib.contextmanager
def dismissing() -> Iterator[dict[str, Any]]:
    """However the block ends, any followers are told. They get what it puts in the dict."""
    news: dict[str, Any] = {}
    try:
        yield news
    except BaseException as error:
        if followers():
            cluster.leave_soon()
            cause = str(error) if isinstance(error, Exception) else "It was told to stop."
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                _order(followers(), "end", error=cause, is_mistake=isinstance(error, InputError))
        raise
    _order(followers(), "end", **news)


class SpreadWave:
    """A `waves.Wave` of which each process has some runs, or else its replicas of all of them."""

    def __init__(
        self,
        program: Program,
        compiled: Compiled,
        runs: Sequence[int],
        saved: Iterator[Arrays] | None,
    ) -> None:
        self._has_replicas = bool(program.plan.scaling.replicas)
        size = -(-len(runs) // program.plan.scaling.teams)
        self._parts = [runs[i : i + size] for i in range(0, len(runs), size)]
        if self._has_replicas:
            self._parts *= jax.process_count()
            with together("meet"):
                cluster.meet(program.plan.scaling.place(1))
        self._others = range(1, len(self._parts))
        own = saved and self._hand_out_replicas(saved) if self._has_replicas else saved
        self._own = sources.wave(program, compiled, self._parts[0], own)
        self.num_batches, self.seconds = self._own.num_batches, self._own.seconds
        for process in self._others:
            if saved and not self._has_replicas:
                for state in itertools.islice(saved, len(self._parts[process])):
                    self._ask(process, "keep", state)
            _order([process], "begin", runs=self._parts[process])
        _replies(self._others)

    def _ask(self, process: int, do: str, arrays: Arrays | None = None) -> Arrays:
        _order([process], do, arrays)
        return _replies([process])[0]

    def _hand_out_replicas(self, saved: Iterator[Arrays]) -> Iterator[Arrays]:
        for state in saved:
            shares = {name: np.split(x, len(self._parts)) for name, x in state.items()}
            for process in self._others:
                self._ask(process, "keep", {name: x[process] for name, x in shares.items()})
            yield {name: x[0] for name, x in shares.items()}

    def advance(
        self, start: int, stop: int, should_stop: Callable[[], bool] = bool
    ) -> dict[str, np.ndarray]:
        """All must get equally far, so it never stops early."""
        _order(self._others, "advance", start=start, stop=stop)
        own, theirs = self._own.advance(start, stop), _replies(self._others)
        return own if self._has_replicas else _joined([own, *theirs])

    def _gather(self, own: Iterator[Any], do: str, **details: Any) -> Iterator[Any]:
        _order(self._others, do, **details)
        _replies(self._others)
        for mine in own:
            if self._has_replicas and do == "states":
                mine = _joined([mine, *(self._ask(process, "next") for process in self._others)])
            yield mine
        for process in () if self._has_replicas else self._others:
            yield from (self._ask(process, "next") for _ in self._parts[process])

    def policies(self, iteration: int) -> Iterator[PyTree]:
        """Those of followers come as their arrays by name."""
        return self._gather(self._own.policies(iteration), "policies", iteration=iteration)

    def states(self) -> Iterator[Arrays]:
        return self._gather(self._own.states(), "states")

    def close(self) -> None:
        self._own.close()


def _joined(parts: Sequence[Mapping[str, np.ndarray]]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def wave(
    program: Program, compiled: Compiled, runs: Sequence[int], saved: Iterator[Arrays] | None
) -> Wave:
    """As `engines.wave`, over however many processes there are."""
    return (SpreadWave if followers() else sources.wave)(program, compiled, runs, saved)
