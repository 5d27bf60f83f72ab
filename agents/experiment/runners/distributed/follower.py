"""The side of every process but 0: it trains its part of whatever it is told to."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from shoal.agents.experiment.common import interrupts, jax_modes, parsing, pytrees, system
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.runners import sources
from shoal.agents.experiment.runners.device import Wave
from shoal.agents.experiment.runners.distributed import channels, cluster
from shoal.agents.experiment.runners.programs import Program
from shoal.agents.experiment.training import resuming
from shoal.blocks.errors import InputError


def is_follower() -> bool:
    return system.processes() > 1 and jax.process_index() > 0


class _Follower:
    """Each method in `ORDERS` takes an order's arrays, and returns those of the reply."""

    def __init__(self, given: Mapping[str, Any], until_the_end: contextlib.ExitStack) -> None:
        self._until_the_end = until_the_end
        self._given = {name: value for name, value in given.items() if value is not None}
        self._kept: list[Arrays] = []
        self._wave: Wave | None = None
        self._stream: Iterator[Any] = iter(())

    def plan(self, _: Arrays, manifest: dict[str, Any], learners: list[int]) -> None:
        steps = parsing.count("steps", self._given.get("steps", manifest["steps"]))
        if steps != manifest["steps"]:
            raise InputError(f"It has steps = {steps:,}, and process 0 has {manifest['steps']:,}.")
        self._until_the_end.enter_context(jax_modes.using(manifest["jax_modes"], all_threads=True))
        given = self._given | {"devices": None, "learner_devices": learners}
        self._plan = resuming.plan(Path("Process 0's experiment"), manifest, given)

    def compile(self, _: Arrays, group: int, batch: int) -> None:
        self._program = Program(self._plan, self._plan.groups[group])
        self._compiled = self._program.compile(self._plan.scaling.place(batch))

    def meet(self, _: Arrays) -> None:
        cluster.meet(self._plan.scaling.place(1))

    def keep(self, state: Arrays) -> None:
        self._kept.append(state)

    def begin(self, _: Arrays, runs: list[int]) -> None:
        self.close()
        kept, self._kept = self._kept, []
        self._wave = sources.wave(self._program, self._compiled, runs, iter(kept) if kept else None)

    def advance(self, _: Arrays, start: int, stop: int) -> Arrays:
        assert self._wave
        self._stream = iter(())
        return self._wave.advance(start, stop)

    def policies(self, _: Arrays, iteration: int) -> None:
        assert self._wave
        self._stream = iter([*map(pytrees.by_name, self._wave.policies(iteration))])

    def states(self, _: Arrays) -> None:
        assert self._wave
        self._stream = self._wave.states()

    def next(self, _: Arrays) -> Arrays:
        return next(self._stream)

    def close(self) -> None:
        if self._wave:
            self._wave.close()
        self._wave, self._stream = None, iter(())


ORDERS: dict[str, Callable[..., Arrays | None]] = {
    "plan": _Follower.plan,
    "compile": _Follower.compile,
    "meet": _Follower.meet,
    "keep": _Follower.keep,
    "begin": _Follower.begin,
    "advance": _Follower.advance,
    "policies": _Follower.policies,
    "states": _Follower.states,
    "next": _Follower.next,
}


def _obey(follower: _Follower, signals: interrupts.DeferredSignals) -> dict[str, Any]:
    """Gives the last order."""
    line, told = channels.to(0), set[int]()
    while True:
        order, arrays = line.receive()
        if (do := order.pop("do")) == "end":
            return order
        try:
            if do not in ORDERS:
                raise InputError(f"It got the unknown order {do!r}. Is every Shoal one version?")
            answer = ORDERS[do](follower, arrays, **order)
        except Exception as error:
            is_mistake = isinstance(error, InputError)
            cause = str(error) if is_mistake else f"{type(error).__name__}: {error}"
            line.send({"error": cause, "is_mistake": is_mistake})
            raise
        # The leader saves a checkpoint, and then stops them all.
        news = signals.caught.keys() - told
        told |= news
        line.send({"signals": sorted(map(int, news))}, answer)


def serve(given: Mapping[str, Any]) -> Path:
    """Follows process 0 to the end of an experiment, and gives the path of its run directory.

    `given` is this process's own arguments of `train`, which must not contradict the leader's.
    """
    try:
        with interrupts.deferred() as signals, contextlib.ExitStack() as stack:
            follower = stack.enter_context(contextlib.closing(_Follower(given, stack)))
            end = _obey(follower, signals)
        if "error" in end:
            kind = InputError if end["is_mistake"] else ConnectionAbortedError
            raise kind(f"Process 0 has stopped. {end['error']}")
    except BaseException:
        cluster.leave_soon()
        raise
    return Path(end.get("path", ""))
