"""A group's training loop as XLA programs, and the shapes of what they hold."""

import collections
import concurrent.futures
import copy
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import jax
import jax.extend
import numpy as np

from shoal.agents.experiment.common import compilation, pytrees
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.config.planning import Group, Plan
from shoal.agents.experiment.runners import warm_starts
from shoal.agents.experiment.storage import datasets
from shoal.blocks import offline, parallel
from shoal.blocks.loops import RunState
from shoal.blocks.parallel import Placement
from shoal.blocks.types import Key, PyTree

# The most iterations in a chunk, and the most runs times iterations, whose metrics it holds.
_MAX_CHUNK, _MAX_METRICS = 256, 2**16
# A run whose state has fewer bytes is initialised in a moment, even by code that is not optimised.
_SMALL_STATE = 2**20

# Each run's state, as `Wave.states` yields it; or None, for runs that have not begun.
States: TypeAlias = Iterator[Arrays] | None


def longest_chunk(num_runs: int) -> int:
    """Returns the most iterations that some runs take in one call."""
    return max(min(_MAX_CHUNK, _MAX_METRICS // num_runs), 1)


class Compiled(NamedTuple):
    """A group's programs for batches of one size."""

    program: "Program"  # What they were compiled from, with the plan and the group.
    placement: Placement  # Where a batch's runs are.
    init: Any  # ((seeds, hypers, env params), ()) -> states.
    step: Any  # (states, what the source feeds it) -> (states, metrics).
    policy: Any  # (states, clock) -> policy params.
    extras: Any  # Whatever else the source has compiled.
    evaluator: Any = None  # The evaluator of its snapshots, if it has one.


class Wave(Protocol):
    """Some of a group's runs, in memory and all at the same iteration."""

    num_batches: int  # How many calls of the compiled program an iteration takes.
    can_overlap: bool  # Whether `advance` leaves the host idle, and may run in another thread.
    seconds: collections.Counter[str]  # Any finer timers than the manifest always has.

    def advance(
        self, start: int, stop: int, should_stop: Callable[[], bool] = bool
    ) -> dict[str, np.ndarray]:
        """Trains through these iterations, and returns their metrics, each [run, iteration].

        It may end early, as when `should_stop` is true, and returns no metrics if it did nothing.
        """

    def policies(self, iteration: int) -> Iterator[PyTree]:
        """Yields each run's policy params."""

    def states(self) -> Iterator[Arrays]:
        """Yields each run's state, like `Program.stored_state`. The next `advance` may reuse it."""

    def close(self) -> None:
        """Stops any threads and simulators."""


class Source(Protocol):
    """Where one group's rollouts come from. `sources` chooses it."""

    # Whether a run's state holds its envs, so that episodes continue after a pause.
    saves_envs: bool
    one_batch: bool  # Whether a wave's runs must all be in one batch.
    max_steps: int  # Where evaluation cuts an episode if neither the env nor the user sets a limit.

    def init(self, key: Key, hypers: Any, env_params: PyTree) -> RunState:
        """Returns one run's first state."""

    def step(self, program: "Program", placement: Placement) -> tuple[parallel.Mapped, Any]:
        """Returns the step of a batch, and examples of its arguments after the states."""

    def compile_extras(self, program: "Program", placement: Placement, states: PyTree) -> Any:
        """Compiles what else its waves need, given the shapes of a batch's states."""

    def host_state(self, program: "Program") -> dict[str, Any]:
        """Returns the shapes, by name, of any part of a run's state that stays on the host."""

    def rollout_bytes(self, program: "Program") -> int:
        """Returns the memory that one run's rollouts take outside the step."""

    def describe(self, plan: Plan, placement: Placement) -> dict[str, str]:
        """Returns what the printed plan should add to its lines, by their names."""

    def wave(self, compiled: Compiled, runs: Sequence[int], states: States) -> Wave:
        """Starts or restores some runs. Close the wave afterwards."""


def _largest_array(jaxpr: Any) -> int:
    made = (var.aval for equation in jaxpr.eqns for var in equation.outvars)
    sizes = [pytrees.num_bytes(aval) for aval in made if hasattr(aval, "shape")]
    return max([0, *sizes, *map(_largest_array, jax.extend.core.subjaxprs(jaxpr))])


def _one_run(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), shapes)


class Program:
    """Traces and compiles one group's loop, each part when it is first needed.

    Shapes come from a trace of one run on each device. JAX keeps that trace, and uses it for any
    number of runs on the same devices.

    Attributes:
      evaluators: a cache for those that have been compiled for this program.
    """

    def __init__(self, plan: Plan, group: Group, source: Source, at_least: int = 1) -> None:
        """`at_least` is how many runs to expect later, if the group has fewer."""
        self.plan, self.group, self.source = plan, group, source
        self._seeded = jax.jit(lambda seed, *rest: source.init(jax.random.key(seed), *rest))
        used = plan.scaling.place(max(len(group.runs), at_least)).devices
        self.one_per_device = plan.scaling.place(1 if plan.scaling.replicas else len(used))
        self._compiled: dict[Placement, list[Any]] = {}
        self._filling: dict[Placement, parallel.Mapped] = {}
        self.evaluators: dict[tuple[int, int], Any] = {}

    def for_runs(self, plan: Plan, group: Group) -> "Program":
        """Returns this program, as far as it is compiled, for other runs with its `program_key`."""
        other = copy.copy(self)
        other.plan, other.group = plan, group
        return other

    def arguments(self, runs: Sequence[int], placement: Placement) -> PyTree:
        """Returns what `init` takes for some runs, which need not fill the placement."""
        chosen = [(np.uint32(self.plan.seed(run)), self.plan.configuration(run)) for run in runs]
        stacked = pytrees.stack([(seed, c.hypers, c.env.params) for seed, c in chosen])
        return placement._replace(num_runs=len(runs)).split(stacked)

    @functools.cached_property
    def parents(self) -> warm_starts.Parents:
        """The runs' parents, if there is an `init_from`."""
        return warm_starts.Parents(self.plan, self.group, self.state)

    @functools.cached_property
    def dataset(self) -> datasets.Dataset:
        """The option `dataset`, if there is one."""
        return datasets.load(self.plan.options.dataset or (), self.group.env.spec)

    def filling(self, placement: Placement) -> parallel.Mapped:
        """Returns the function (states, dataset) -> (states with it in their replay, ())."""

        def fill(state: RunState, dataset: PyTree) -> tuple[RunState, tuple[()]]:
            filled = offline.fill_replay(agent, state.agent, dataset, state.hypers)
            return state._replace(agent=filled), ()

        agent = self.group.agent
        return self._filling.setdefault(placement, parallel.stepping(fill, placement))

    def inputs(self, seeds: Iterable[int]) -> dict[str, Any]:
        """Checks any dataset, and the parents of some seeds. Returns what identifies them."""
        found: dict[str, Any] = {}
        if self.plan.options.dataset:
            steps = self.dataset.steps
            found["dataset"] = {"transitions": len(steps.last), "sha256": self.dataset.sha256}
        if self.plan.fills_replay:
            jax.eval_shape(self.filling(self.one_per_device), self._init_trace[1], steps)
        if self.plan.options.init_from and (seeds := [*seeds]):
            found["parents"] = {str(seed): self.parents.inherited(seed)[1] for seed in seeds}
        return found

    def _policy(self, placement: Placement) -> parallel.Mapped:
        policy = self.group.agent.policy
        return parallel.over_runs(lambda s, clock: policy(s.agent, s.hypers, clock), placement)

    def _init(self, placement: Placement) -> parallel.Mapped:
        return parallel.over_runs(lambda per_run, _: self._seeded(*per_run), placement)

    @functools.cached_property
    def _init_trace(self) -> tuple[Any, PyTree]:
        arguments = self.arguments(self.group.runs[:1], self.one_per_device)
        return jax.make_jaxpr(self._init(self.one_per_device), return_shape=True)(arguments, ())

    @functools.cached_property
    def _step_trace(self) -> tuple[Any, PyTree]:
        step, arguments = self.source.step(self, self.one_per_device)
        return jax.make_jaxpr(step, return_shape=True)(self._init_trace[1], *arguments)

    @functools.cached_property
    def state(self) -> PyTree:
        """The shapes of one run's state, or of each of its replicas'."""
        return _one_run(self._init_trace[1])

    @functools.cached_property
    def stored_state(self) -> dict[str, Any]:
        """A run's state by name, with keys as integers, and a first axis over any replicas."""
        state = pytrees.by_name(jax.eval_shape(pytrees.without_keys, self.state))
        state |= self.source.host_state(self)
        if count := len(self.plan.scaling.replicas):
            state = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), state)
        return state

    @functools.cached_property
    def metrics(self) -> dict[str, Any]:
        """The shapes of one run's metrics from a chunk."""
        return _one_run(self._step_trace[1][1])

    @functools.cached_property
    def params(self) -> PyTree:
        """The shapes of one run's policy params."""
        policy, clock = self._policy(self.one_per_device), self.group.budget.clock(0)
        return _one_run(jax.eval_shape(policy, self._init_trace[1], clock))

    @functools.cached_property
    def first_memory(self) -> PyTree:
        """The actor's memory at the start of an episode, on the host."""
        return jax.device_get(self.group.agent.actor.init())

    @functools.cached_property
    def largest_array(self) -> int:
        """The bytes of the largest array that one run's step names. XLA may never make it."""
        (call,) = (e for e in self._step_trace[0].eqns if "jaxpr" in e.params)
        return max(map(_largest_array, jax.extend.core.subjaxprs(call.params["jaxpr"].jaxpr)))

    def compile(self, placement: Placement, meanwhile: Callable[[], Any] = tuple) -> Compiled:
        """Compiles for a placement, once, in other threads. This one calls `meanwhile`."""
        if placement in self._compiled:
            meanwhile()
            return Compiled(self, placement, *self._compiled[placement])
        compilation.make_room_for_programs()
        (step, arguments), clock = self.source.step(self, placement), self.group.budget.clock(0)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            build: Any = compilation.build
            init = self._init(placement).lower(self.arguments(self.group.runs[:1], placement), ())
            jobs = [pool.submit(build, init, pytrees.num_bytes(self.state) >= _SMALL_STATE)]
            jobs.append(pool.submit(build, step.lower(init.out_info, *arguments)))
            jobs.append(pool.submit(build, self._policy(placement).lower(init.out_info, clock)))
            extras = self.source.compile_extras(self, placement, init.out_info)
            meanwhile()
            programs: list[Any] = [*(job.result() for job in jobs), extras]
        self._compiled[placement] = programs
        return Compiled(self, placement, *programs)
