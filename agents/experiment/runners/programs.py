"""A group's loop as XLA programs, and the shapes of what they hold."""

import concurrent.futures
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend
import numpy as np

from shoal.agents.experiment.common import compilation, pytrees
from shoal.agents.experiment.config.planning import Group, Plan
from shoal.agents.experiment.runners.host.transfers import Acting, Wiring
from shoal.blocks import loops, parallel
from shoal.blocks.parallel import Placement
from shoal.blocks.types import Clock, HostEnv, PyTree

# A chunk's metrics wait on the device in a buffer of this many iterations.
MAX_CHUNK = 256
# A run whose state has fewer bytes is initialised in a moment, even by code that is not optimised.
_SMALL = 2**20


class Compiled(NamedTuple):
    """The `init` and `step` of a `parallel.Population`, and (states, clock) -> policy params.

    For a host env, `step` is (states, clock, feed) -> (states, metrics), for one iteration. The
    feed comes from `actors`, which `brief` gives their weights: (states, (clock, ahead)) -> briefs.
    """

    placement: Placement
    init: Any
    step: Any
    policy: Any
    brief: Any = None
    actors: Sequence[Acting] = ()


def _largest_array(jaxpr: Any) -> int:
    """The bytes of the largest array that a traced function makes."""
    made = (var.aval for equation in jaxpr.eqns for var in equation.outvars)
    sizes = [pytrees.num_bytes(one) for one in made if hasattr(one, "shape")]
    return max([0, *sizes, *map(_largest_array, jax.extend.core.subjaxprs(jaxpr))])


def _of_one_run(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), shapes)


class Program:
    """Traces and compiles one group's loop, each when it is first needed.

    Shapes come from a trace of one run on each device. JAX keeps that trace, and uses it for any
    number of runs on the same devices.
    """

    def __init__(self, plan: Plan, group: Group, at_least: int = 1) -> None:
        """`at_least` is how many runs to expect later, if the group has fewer."""
        self.plan, self.group = plan, group
        self.is_hosted, axis_name = isinstance(group.env, HostEnv), plan.scaling.axis_name
        self._loop: Any
        if isinstance(group.env, HostEnv):
            self._loop = fed = loops.fed(group.agent, group.config, axis_name)
            self._seeded = jax.jit(lambda seed, hypers, _: fed.init(jax.random.key(seed), hypers))
        else:
            self._loop = loop = loops.on_device(group.agent, group.env, group.config, axis_name)
            self._seeded = jax.jit(lambda seed, *rest: loop.init(jax.random.key(seed), *rest))
        used = plan.scaling.place(max(len(group.runs), at_least)).devices
        self.one_on_each = plan.scaling.place(1 if axis_name else len(used))
        self._compiled: dict[Placement, Compiled] = {}

    def for_runs(self, plan: Plan, group: Group) -> "Program":
        """This program, as far as it is traced and compiled, for other runs of its kind."""
        other = copy.copy(self)
        other.plan, other.group = plan, group
        return other

    def arguments(self, runs: Sequence[int], placement: Placement) -> PyTree:
        """What `init` takes for some runs, which need not fill the placement."""
        chosen = [(np.uint32(self.plan.seed(run)), self.plan.configuration(run)) for run in runs]
        own = pytrees.stack([(seed, one.hypers, one.env.params) for seed, one in chosen])
        return placement._replace(num_runs=len(runs)).split(own)

    def span(self, start: int, stop: int) -> tuple[Clock, np.int32]:
        """What `step` takes for these iterations, of which there are at most `MAX_CHUNK`."""
        iterations = np.minimum(start + np.arange(MAX_CHUNK), stop - 1)
        return self.group.budget.clock(iterations), np.int32(stop - start)

    def _policy(self, placement: Placement) -> parallel.Mapped:
        policy = self.group.agent.policy
        return parallel.over_runs(lambda s, clock: policy(s.agent, s.hypers, clock), placement)

    def _init(self, placement: Placement) -> parallel.Mapped:
        return parallel.over_runs(lambda own, _: self._seeded(*own), placement)

    def _step(self, placement: Placement) -> tuple[parallel.Mapped, tuple[PyTree, ...]]:
        """The step, and an example of what it takes after the states."""
        if not self.is_hosted:
            return parallel.population(self._loop, placement).step, (self.span(0, 1),)
        given = self.group.budget.clock(0), self.wiring.feed(placement)
        return parallel.stepping(self._learn, placement), given

    @functools.cached_property
    def _learn(self) -> Any:
        return jax.jit(self.wiring.learn)

    @functools.cached_property
    def wiring(self) -> Wiring:
        """For a host env, what passes between its actors and the learner."""
        shape = self.group.config.unroll_length, len(self.state.collector)
        return Wiring(self._loop, self.group.agent.actor, self.group.env.spec, self.params, shape)

    @functools.cached_property
    def _init_trace(self) -> tuple[Any, PyTree]:
        init = self._init(self.one_on_each)
        arguments = self.arguments(self.group.runs[:1], self.one_on_each)
        return jax.make_jaxpr(init, return_shape=True)(arguments, ())

    @functools.cached_property
    def _step_trace(self) -> tuple[Any, PyTree]:
        step, given = self._step(self.one_on_each)
        return jax.make_jaxpr(step, return_shape=True)(self._init_trace[1], *given)

    @functools.cached_property
    def state(self) -> PyTree:
        """The shapes of one run's state, or of each of its replicas'."""
        return _of_one_run(self._init_trace[1])

    @functools.cached_property
    def metrics(self) -> dict[str, Any]:
        """The shapes of one run's metrics from a chunk."""
        return _of_one_run(self._step_trace[1][1])

    @functools.cached_property
    def params(self) -> PyTree:
        """The shapes of one run's policy params."""
        policy, clock = self._policy(self.one_on_each), self.group.budget.clock(0)
        return _of_one_run(jax.eval_shape(policy, self._init_trace[1], clock))

    @functools.cached_property
    def first_memory(self) -> PyTree:
        """The actor's memory at the start of an episode, on the host."""
        return jax.device_get(self.group.agent.actor.init())

    @functools.cached_property
    def largest_array(self) -> int:
        """The bytes of the largest array that one run's step names. XLA may never make it."""
        (call,) = (e for e in self._step_trace[0].eqns if "jaxpr" in e.params)
        inner = jax.extend.core.subjaxprs(call.params["jaxpr"].jaxpr)
        return max(map(_largest_array, inner))

    def compile(self, placement: Placement, meanwhile: Callable[[], Any] = tuple) -> Compiled:
        """The programs for a placement. XLA compiles each on one core, so `meanwhile` is free."""
        if placement in self._compiled:
            meanwhile()
            return self._compiled[placement]
        compilation.make_room_for_programs()
        (step, given), clock = self._step(placement), self.group.budget.clock(0)
        actors: Sequence[Acting] = ()
        with concurrent.futures.ThreadPoolExecutor() as pool:
            init = self._init(placement).lower(self.arguments(self.group.runs[:1], placement), ())

            def start(lowered: jax.stages.Lowered, fleeting: bool = False) -> Any:
                return pool.submit(compilation.build, lowered, fleeting)

            states, jobs = init.out_info, [start(init, pytrees.num_bytes(self.state) < _SMALL)]
            jobs.append(start(step.lower(states, *given)))
            jobs.append(start(self._policy(placement).lower(states, clock)))
            if self.is_hosted:
                brief = parallel.over_runs(self.wiring.give_brief, placement)
                jobs.append(start(brief.lower(states, (clock, np.bool_(False)))))
                copies = len(placement.local_devices) if placement.axis_name else 1
                devices = self.plan.scaling.actors_beside(placement)
                actors = self.wiring.compile_actors(placement.num_runs * copies, devices)
            meanwhile()
            programs: list[Any] = [job.result() for job in jobs]
        compiled = Compiled(placement, *programs)._replace(actors=actors)
        self._compiled[placement] = compiled
        return compiled
