"""A wave whose rollouts come from actors on the host."""

import collections
import concurrent.futures
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from shoal.agents.experiment.common import pytrees, system
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.runners import device
from shoal.agents.experiment.runners.host.actors import SECONDS_BETWEEN_LOOKS, Actor, Collected
from shoal.agents.experiment.runners.programs import Compiled, Program
from shoal.blocks import trees
from shoal.blocks.types import HostEnv, PyTree


class HostWave:
    """A `waves.Wave` for a `HostEnv`. Its runs are one batch, so that they act together.

    In the pipelined form, rollout i + 1 is briefed just before rollout i is learned from. So each
    but the first has the weights of exactly one update ago, however fast either side is.
    """

    num_batches = 1

    def __init__(
        self,
        program: Program,
        compiled: Compiled,
        runs: Sequence[int],
        saved: Iterator[Arrays] | None,
    ) -> None:
        self._program, self._compiled = program, compiled
        self._held = device.DeviceWave(program, compiled, runs, saved)
        self.policies, self.states = self._held.policies, self._held.states
        self.seconds: collections.Counter[str] = collections.Counter()
        placement, env = compiled.placement, program.group.env
        assert isinstance(env, HostEnv)
        slots = np.arange(len(placement.local_devices) * placement.per_device)
        in_use = (slots % placement.per_device if placement.axis_name else slots) < len(runs)
        size, members = compiled.actors[0].members, slots[in_use]
        self._shares = [members[i : i + size] for i in range(0, len(members), size)]
        keys = self._by_slot(pytrees.without_keys(self._held.batches[0].collector))
        threads = max(system.cores() // len(self._shares), 1)
        self._actors = [
            Actor(env, program.wiring, acting, keys[share], threads)
            for acting, share in zip(compiled.actors, self._shares, strict=False)
        ]
        self._pending: list[concurrent.futures.Future[Collected]] = []

    def _by_slot(self, leaf: jax.Array) -> np.ndarray:
        return trees.merge_leading(self._compiled.placement.fetch(leaf))

    def _brief(self, iteration: int, ahead: bool) -> None:
        shared = self._program.group.budget.clock(iteration), np.bool_(ahead)
        briefs = self._by_slot(self._compiled.brief(self._held.batches[0], shared))
        each = zip(self._actors, self._shares, strict=True)
        self._pending = [actor.collect(briefs[share]) for actor, share in each]

    def _wait(self, should_stop: Callable[[], bool]) -> list[Collected] | None:
        start, waiting = time.perf_counter(), set(self._pending)
        while waiting and not should_stop():
            done, waiting = concurrent.futures.wait(
                waiting, SECONDS_BETWEEN_LOOKS, concurrent.futures.FIRST_EXCEPTION
            )
            for future in done:
                future.result()
        self.seconds.update({"waiting_seconds": time.perf_counter() - start})
        if waiting:
            return None
        parts, self._pending = [future.result() for future in self._pending], []
        for part in parts:
            self.seconds.update({name: x / len(parts) for name, x in part.seconds.items()})
        return parts

    def _feed(self, parts: Sequence[Collected]) -> PyTree:
        placement = self._compiled.placement
        shape = len(placement.local_devices), placement.per_device

        def gather(*each: np.ndarray) -> np.ndarray:
            whole = np.zeros((shape[0] * shape[1], *each[0].shape[1:]), each[0].dtype)
            for share, own in zip(self._shares, each, strict=True):
                whole[share] = own[: len(share)]
            return whole.reshape(*shape, *whole.shape[1:])

        return placement.put(jax.tree.map(gather, *((one.rows, one.memory) for one in parts)))

    def advance(
        self, start: int, stop: int, should_stop: Callable[[], bool] = bool
    ) -> dict[str, np.ndarray]:
        budget, batches, rows = self._program.group.budget, self._held.batches, []
        for iteration in range(start, stop):
            if not self._pending:
                self._brief(iteration, ahead=False)
            if (parts := self._wait(should_stop)) is None:
                break
            began = time.perf_counter()
            if self._program.plan.scaling.loop == "pipelined" and iteration + 1 < budget.iterations:
                self._brief(iteration + 1, ahead=True)
            clock, feed = budget.clock(iteration), self._feed(parts)
            del parts
            batches[0], metrics = self._compiled.step(batches[0], clock, feed)
            rows.append(self._compiled.placement.merge(metrics))
            self.seconds.update({"learning_seconds": time.perf_counter() - began})
        if not rows:
            return {}
        return jax.tree.map(lambda *each: np.stack(each, axis=1)[: self._held.num_runs], *rows)

    def close(self) -> None:
        for actor in self._actors:
            actor.close()
