"""The side of every process except 0: it trains its share of whatever the leader orders."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax

from shoal.agents.experiment.common import interrupts, jax_modes, pytrees, system
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.config.planning import Plan
from shoal.agents.experiment.runners import sources
from shoal.agents.experiment.runners.distributed import channels, cluster
from shoal.agents.experiment.runners.programs import Program, Wave
from shoal.blocks.errors import InputError

_ORDERS = (
    "plan",
    "compile",
    "connect_replicas",
    "keep",
    "start",
    "advance",
    "policies",
    "states",
    "next",
)


def is_follower() -> bool:
    return system.processes() > 1 and jax.process_index() > 0


class _Follower:
    """Each method in `_ORDERS` takes an order's arrays, and returns those of the reply."""

    def __init__(self, make_plan: Callable[..., Plan], until_the_end: contextlib.ExitStack) -> None:
        self._make_plan, self._until_the_end = make_plan, until_the_end
        self._programs: dict[Any, Program] = {}
        self._kept: list[Arrays] = []
        self._wave: Wave | None = None
        self._stream: Iterator[Any] = iter(())

    def plan(self, _: Arrays, manifest: dict[str, Any], learners: list[int]) -> None:
        self._until_the_end.enter_context(jax_modes.using(manifest["jax_modes"], all_threads=True))
        self._plan = self._make_plan(manifest, learners)

    def compile(self, _: Arrays, group: int, batch: int, reused: bool) -> None:
        cache = self._programs if reused else None
        program = sources.program(self._plan, self._plan.groups[group], cache)
        self._compiled = program.compile(self._plan.scaling.place(batch))

    def connect_replicas(self, _: Arrays) -> None:
        cluster.connect_replicas(self._plan.scaling.place(1))

    def keep(self, state: Arrays) -> None:
        self._kept.append(state)

    def start(self, _: Arrays, runs: list[int]) -> None:
        self.close()
        states, self._kept = iter(self._kept) if self._kept else None, []
        self._wave = self._compiled.program.source.wave(self._compiled, runs, states)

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


def _carry_out_orders(follower: _Follower, signals: interrupts.DeferredSignals) -> dict[str, Any]:
    channel, reported = channels.to(0), set[int]()
    while True:
        order, arrays = channel.receive()
        if (name := order.pop("do")) == "end":
            return order
        try:
            if name not in _ORDERS:
                raise InputError(f"It got the unknown order {name!r}. Is every Shoal one version?")
            reply = getattr(follower, name)(arrays, **order)
        except Exception as error:
            is_input = isinstance(error, InputError)
            cause = str(error) if is_input else f"{type(error).__name__}: {error}"
            channel.send({"error": cause, "is_input": is_input})
            raise
        # On hearing of a signal, the leader saves a checkpoint and then stops them all.
        new = signals.caught.keys() - reported
        reported |= new
        channel.send({"signals": sorted(map(int, new))}, reply)


def serve(make_plan: Callable[[dict[str, Any], list[int]], Plan]) -> dict[str, Any]:
    """Follows the leader to the end, and returns what it put in `leader.leading`'s dict.

    `make_plan` takes the leader's manifest and the numbers of the devices that learn.
    """
    try:
        with interrupts.deferred() as signals, contextlib.ExitStack() as stack:
            follower = stack.enter_context(contextlib.closing(_Follower(make_plan, stack)))
            end = _carry_out_orders(follower, signals)
        if "error" in end:
            kind = InputError if end["is_input"] else ConnectionAbortedError
            raise kind(f"Process 0 has stopped. {end['error']}")
    except BaseException:
        cluster.limit_wait_at_exit()
        raise
    return end
