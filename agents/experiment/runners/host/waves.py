"""Rollouts that come from actors on the host."""

import collections
import concurrent.futures
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from shoal.agents.experiment.common import compilation, pytrees, system
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.config.planning import Group, Plan
from shoal.agents.experiment.runners.device import DeviceWave
from shoal.agents.experiment.runners.host import replay
from shoal.agents.experiment.runners.host.actors import POLL_SECONDS, Actor, Collected
from shoal.agents.experiment.runners.host.transfers import Transfers
from shoal.agents.experiment.runners.programs import Compiled, Program, States
from shoal.blocks import loops, parallel, trees
from shoal.blocks.errors import InputError
from shoal.blocks.parallel import Placement
from shoal.blocks.types import Clock, HostEnv, Key, PyTree
from shoal.envs.host import simulators, workers

# The one being collected, the one before it, and that one as the learner has it.
_COPIES_OF_A_ROLLOUT = 3


class HostWave:
    """A `Wave` in one batch, so that its runs act together. Its arguments are `Source.wave`'s.

    In the pipelined loop, rollout i + 1 starts just before rollout i is learned from. So each
    except the first has the weights of exactly one update ago, however fast either side is.
    """

    num_batches, can_overlap = 1, False

    def __init__(self, compiled: Compiled, runs: Sequence[int], states: States) -> None:
        self._program, self._compiled, placement = compiled.program, compiled, compiled.placement
        transfers, self._actor_inputs, actor_programs, replay_programs = compiled.extras
        slots = np.arange(len(placement.local_devices) * placement.per_device)
        self._replay = None
        if replay_programs:
            by_run = (
                slots.reshape(-1, placement.per_device).T if placement.axis_name else slots[:, None]
            )
            saved = list(itertools.islice(states, len(runs))) if states else None
            self._replay = replay.HostReplay(
                replay_programs, placement, by_run[: len(runs)].tolist(), saved
            )
            states = iter(saved) if saved else None
        self._learner = DeviceWave(compiled, runs, states)
        self.policies = self._learner.policies
        self.seconds: collections.Counter[str] = collections.Counter()
        used = slots[(slots % placement.per_device if placement.axis_name else slots) < len(runs)]
        size = actor_programs[0].slots
        self._slots = [used[i : i + size] for i in range(0, len(used), size)]
        keys = self._by_slot(pytrees.without_keys(self._learner.batches[0].collector))
        threads = max(system.cores() // len(self._slots), 1)
        env = workers.in_workers(self._program.group.env, self._program.plan.options.env_workers)  # type: ignore[arg-type]
        self._actors = [
            Actor(env, transfers, programs, keys[slots], threads)
            for programs, slots in zip(actor_programs, self._slots, strict=False)
        ]
        self._pending: list[concurrent.futures.Future[Collected]] = []

    def states(self) -> Iterator[Arrays]:
        buffers = self._replay.states() if self._replay else itertools.repeat({})
        return (
            state | buffer for state, buffer in zip(self._learner.states(), buffers, strict=False)
        )

    def _by_slot(self, leaf: jax.Array) -> np.ndarray:
        return trees.merge_leading(self._compiled.placement.fetch(leaf))

    def _start_rollout(self, iteration: int, ahead: bool) -> None:
        shared = self._program.group.budget.clock(iteration), np.bool_(ahead)
        inputs = self._by_slot(self._actor_inputs(self._learner.batches[0], shared))
        pairs = zip(self._actors, self._slots, strict=True)
        self._pending = [actor.collect(inputs[slots]) for actor, slots in pairs]

    def _wait(self, should_stop: Callable[[], bool]) -> list[Collected] | None:
        start, waiting = time.perf_counter(), set(self._pending)
        while waiting and not should_stop():
            done, waiting = concurrent.futures.wait(
                waiting, POLL_SECONDS, concurrent.futures.FIRST_EXCEPTION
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

    def _gather(self, parts: Sequence[Collected]) -> PyTree:
        """Returns the rows and the memory of every slot, [local device, slot on it, ...]."""
        placement = self._compiled.placement
        shape = len(placement.local_devices), placement.per_device

        def gather(*by_actor: np.ndarray) -> np.ndarray:
            if len(self._slots[0]) == math.prod(shape):  # One actor has every slot, in order.
                return by_actor[0].reshape(*shape, *by_actor[0].shape[1:])
            whole = np.zeros((math.prod(shape), *by_actor[0].shape[1:]), by_actor[0].dtype)
            for slots, array in zip(self._slots, by_actor, strict=True):
                whole[slots] = array[: len(slots)]
            return whole.reshape(*shape, *whole.shape[1:])

        return jax.tree.map(gather, *((part.rows, part.memory) for part in parts))

    def _learn(self, clock: Clock, rollouts: PyTree) -> dict[str, np.ndarray]:
        placement, batches = self._compiled.placement, self._learner.batches
        requests = self._replay and self._replay.requests(batches[0])
        batches[0], metrics = self._compiled.step(batches[0], clock, placement.put(rollouts))
        if self._replay:  # The device is learning meanwhile.
            batches[0] = self._replay.serve(batches[0], requests, trees.merge_leading(rollouts[0]))
        return placement.merge(metrics)

    def advance(
        self, start: int, stop: int, should_stop: Callable[[], bool] = bool
    ) -> dict[str, np.ndarray]:
        budget, rows = self._program.group.budget, []
        for iteration in range(start, stop):
            if not self._pending:
                self._start_rollout(iteration, ahead=False)
            if (parts := self._wait(should_stop)) is None:
                break
            began = time.perf_counter()
            if self._program.plan.options.loop == "pipelined" and iteration + 1 < budget.iterations:
                self._start_rollout(iteration + 1, ahead=True)
            rollouts = self._gather(parts)
            del parts
            rows.append(self._learn(budget.clock(iteration), rollouts))
            self.seconds.update({"learning_seconds": time.perf_counter() - began})
        if not rows:
            return {}
        return jax.tree.map(lambda *xs: np.stack(xs, axis=1)[: self._learner.num_runs], *rows)

    def close(self) -> None:
        for actor in self._actors:
            actor.close()


def _actor_devices(plan: Plan, placement: Placement) -> Sequence[Any]:
    """The user's choice; or else one device, which in the pipelined loop is an idle one."""
    allowed = jax.local_devices() if plan.devices[0].platform == "cpu" else plan.devices
    idle = [device for device in allowed if device not in placement.devices]
    overlaps = idle and plan.options.loop == "pipelined"
    return plan.scaling.actors or (idle if overlaps else plan.devices)[:1]


class HostSource:
    """A `Source` for a `HostEnv`."""

    saves_envs, one_batch, max_steps = False, True, simulators.FALLBACK_MAX_STEPS
    wave = HostWave

    def __init__(self, plan: Plan, group: Group) -> None:
        if group.env.spec.num_players > 1 and getattr(group.config, "self_play", False):
            raise InputError(
                "Self-play needs an env in JAX. Give the env itself, or set self_play=false to "
                "train on the host against its own opponent."
            )
        self._loop = loops.fed(group.agent, group.config, plan.scaling.axis_name)
        self._cached: Transfers | None = None
        self._prefetcher = group.agent.prefetcher if plan.options.replay == "host" else None
        if plan.options.replay == "host" and not self._prefetcher:
            raise InputError(
                f"replay=host is for agents with replay, and {plan.names['agent']} has none. An "
                "agent of your own gives its trainer's prefetcher to Agent."
            )

    def _transfers(self, program: Program) -> Transfers:
        if self._cached is None:
            group = program.group
            shape = group.config.unroll_length, len(program.state.collector)
            assert isinstance(group.env, HostEnv)
            self._cached = Transfers(
                self._loop, group.agent.actor, group.env, program.params, shape
            )
            self._learn = jax.jit(self._cached.learn)
            scaling = program.plan.scaling
            axis = scaling.axis_name or "", len(scaling.replicas)
            self._replay = self._prefetcher and replay.ReplayPrograms(
                self._prefetcher, self._cached, axis
            )
        return self._cached

    def init(self, key: Key, hypers: Any, env_params: PyTree) -> loops.RunState:
        state = self._loop.init(key, hypers)
        return replay.with_mailbox(self._prefetcher, state) if self._prefetcher else state

    def host_state(self, program: Program) -> dict[str, Any]:
        self._transfers(program)
        shapes = pytrees.by_name(self._replay.shapes) if self._replay else {}
        return {replay.PREFIX + name: like for name, like in shapes.items()}

    def step(self, program: Program, placement: Placement) -> tuple[parallel.Mapped, Any]:
        arguments = program.group.budget.clock(0), self._transfers(program).rollouts(placement)
        return parallel.stepping(self._learn, placement), arguments

    def compile_extras(self, program: Program, placement: Placement, states: PyTree) -> Any:
        transfers, shared = self._transfers(program), (program.group.budget.clock(0), np.False_)
        inputs = parallel.over_runs(transfers.actor_inputs, placement).lower(states, shared)
        slots = placement.num_runs * (len(placement.local_devices) if placement.axis_name else 1)
        actors = transfers.compile_actors(slots, _actor_devices(program.plan, placement))
        return transfers, compilation.build(inputs), actors, self._replay and self._replay.compile()

    def rollout_bytes(self, program: Program) -> int:
        transfers = self._transfers(program)
        return _COPIES_OF_A_ROLLOUT * math.prod(transfers.shape) * transfers.row_bytes

    def describe(self, plan: Plan, placement: Placement) -> dict[str, str]:
        actors = _actor_devices(plan, placement)
        numbers = ",".join(str(jax.local_devices().index(device)) for device in actors)
        devices = f"the {plan.options.loop} loop, acting on device {numbers}"
        if plan.options.loop == "pipelined" and {*actors} & {*placement.devices}:
            devices += ", which also learns, so the two will hardly overlap"
        if plan.options.env_workers:
            devices += f"; simulators step in up to {plan.options.env_workers} worker processes"
        return {
            "resuming": "the simulator's episodes start again",
            "memory": "the simulators' own is not counted",
            "devices": devices,
        }
