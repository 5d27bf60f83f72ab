"""A group's loop as XLA programs, and the shapes of what they hold."""

import concurrent.futures
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.extend
import numpy as np

from shoal.agents.experiment import planning
from shoal.agents.experiment.planning import Group, Plan
from shoal.agents.experiment.storage import serialization
from shoal.blocks import loops, parallel
from shoal.blocks.parallel import Placement
from shoal.blocks.types import Clock, PyTree

# A chunk's metrics wait on the device in a buffer of this many iterations.
MAX_CHUNK = 256


class Compiled(NamedTuple):
    """The `init` and `step` of a `parallel.Population`, and (states, clock) -> policy params."""

    placement: Placement
    init: Any
    step: Any
    policy: Any


def _largest_array(jaxpr: Any) -> int:
    """The bytes of the largest array that a traced function makes."""
    made = (var.aval for equation in jaxpr.eqns for var in equation.outvars)
    sizes = [serialization.size(one) for one in made if hasattr(one, "shape")]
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
        loop = loops.on_device(group.agent, group.env, group.config)
        seeded = jax.jit(lambda seed, *rest: loop.init(jax.random.key(seed), *rest))
        self._loop = loop._replace(init=seeded)
        used = parallel.place(max(len(group.runs), at_least), plan.devices).devices
        self.one_on_each = parallel.place(len(used), used)
        self._compiled: dict[Placement, Compiled] = {}

    def for_runs(self, plan: Plan, group: Group) -> "Program":
        """This program, as far as it is traced and compiled, for other runs of its kind."""
        other = copy.copy(self)
        other.plan, other.group = plan, group
        return other

    def arguments(self, runs: Sequence[int], placement: Placement) -> PyTree:
        """What `init` takes for some runs, which need not fill the placement."""
        chosen = [(np.uint32(self.plan.seed(run)), self.plan.configuration(run)) for run in runs]
        own = planning.stack([(seed, one.hypers, one.env.params) for seed, one in chosen])
        return placement._replace(num_runs=len(runs)).split(own)

    def span(self, start: int, stop: int) -> tuple[Clock, np.int32]:
        """What `step` takes for these iterations, of which there are at most `MAX_CHUNK`."""
        iterations = np.minimum(start + np.arange(MAX_CHUNK), stop - 1)
        return self.group.budget.clock(iterations), np.int32(stop - start)

    def _policy(self, placement: Placement) -> parallel.Mapped:
        policy = self.group.agent.policy
        return parallel.over_runs(lambda s, clock: policy(s.agent, s.hypers, clock), placement)

    @functools.cached_property
    def _init_trace(self) -> tuple[Any, PyTree]:
        init = parallel.population(self._loop, self.one_on_each).init
        arguments = self.arguments(self.group.runs[:1], self.one_on_each)
        return jax.make_jaxpr(init, return_shape=True)(arguments, ())

    @functools.cached_property
    def _step_trace(self) -> tuple[Any, PyTree]:
        step = parallel.population(self._loop, self.one_on_each).step
        return jax.make_jaxpr(step, return_shape=True)(self._init_trace[1], self.span(0, 1))

    @functools.cached_property
    def state(self) -> PyTree:
        """The shapes of one run's state."""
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
        population = parallel.population(self._loop, placement)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            init = population.init.lower(self.arguments(self.group.runs[:1], placement), ())
            jobs = [pool.submit(init.compile)]
            jobs.append(pool.submit(population.step.lower(init.out_info, self.span(0, 1)).compile))
            policy = self._policy(placement).lower(init.out_info, self.group.budget.clock(0))
            jobs.append(pool.submit(policy.compile))
            meanwhile()
            self._compiled[placement] = Compiled(placement, *(job.result() for job in jobs))
        return self._compiled[placement]
