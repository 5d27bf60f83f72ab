"""The one place that chooses where rollouts come from: the devices, simulators or a dataset."""

from collections.abc import Callable, Sequence
from typing import Any

from shoal.agents.experiment.config import planning
from shoal.agents.experiment.config.planning import Group, Plan
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.runners.device import DeviceSource
from shoal.agents.experiment.runners.evaluators import DeviceEvaluator, Evaluator, Snapshot
from shoal.agents.experiment.runners.host.evaluator import HostEvaluator
from shoal.agents.experiment.runners.host.waves import HostSource
from shoal.agents.experiment.runners.offline import DatasetSource
from shoal.agents.experiment.runners.programs import Program
from shoal.blocks.types import Agent, Env, HostEnv


def _choose(env: Env | HostEnv) -> tuple[Any, Any]:
    """Returns the classes of an env's `Source` and `Evaluator`."""
    if isinstance(env, HostEnv):
        return HostSource, HostEvaluator
    return DeviceSource, DeviceEvaluator


def program(plan: Plan, group: Group, cache: dict[Any, Program] | None = None) -> Program:
    """Returns a group's program. A `cache` shares it with the groups of later plans."""
    source = DatasetSource if plan.schema.rule.is_offline else _choose(group.env)[0]
    if cache is None:
        return Program(plan, group, source(plan, group))
    key = planning.program_key(group.config, group.env)
    known = cache.get(key) or Program(plan, group, source(plan, group), len(plan.devices))
    cache[key] = known.for_runs(plan, group)
    return cache[key]


def evaluator(
    agent: Agent,
    example: Snapshot,
    at_once: int,
    options: RunOptions,
    devices: Sequence[Any],
    say: Callable[[str], None] | None = None,
) -> Evaluator:
    """Returns an evaluator for `at_once` snapshots like the example. It may `say` how far it is."""
    return _choose(example.env)[1](agent, example, at_once, options, devices, say)
