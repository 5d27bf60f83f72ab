"""The plan of an experiment: every run, checked, and grouped by the program that it needs."""

import collections
import copy
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from shoal.agents import presets
from shoal.agents.experiment.common import files, parsing
from shoal.agents.experiment.config import registry, scaling, sweeps
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.config.scaling import Scaling
from shoal.agents.experiment.config.sweeps import ENV, Choices, SettingsSchema
from shoal.blocks import rollout, schedules
from shoal.blocks.errors import ActionSpaceError, InputError
from shoal.blocks.settings.common import NETWORK_SETTINGS, OPTIMIZER_SETTINGS
from shoal.blocks.types import Agent, Env, HostEnv
from shoal.envs import catalog, parameters

MAX_GROUPS = 1000

_DEFAULT_LOG_ROWS = 100
_DIAGNOSTICS = ("grad_norm", "learning_rate", "clip_fraction", "explained_variance")


class Configuration(NamedTuple):
    """One choice of settings: all of their values by name, and the objects that they make."""

    values: dict[str, Any]
    config: Any
    hypers: Any
    env: Env | HostEnv


class Group(NamedTuple):
    """The runs that share one compiled program. They differ only in what is traced."""

    number: int
    runs: tuple[int, ...]
    config: Any
    env: Env | HostEnv
    agent: Agent
    budget: schedules.Budget
    log_every: int
    metrics: list[str]  # The columns of the env's episode metrics.


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that is decided before training. Run r is seed r % seeds of configuration r // seeds."""

    options: RunOptions
    scaling: Scaling
    schema: SettingsSchema
    preset: dict[str, Any]
    choices: Choices
    configurations: Sequence[Configuration]
    groups: list[Group]

    @property
    def devices(self) -> Sequence[Any]:
        """This process's devices that learn and evaluate."""
        return self.scaling.learners

    @property
    def names(self) -> dict[str, str]:
        """The full names of the `agent` and the `env`."""
        return {"agent": self.schema.rule.name, "env": self.schema.factory.name}

    @property
    def own_parts(self) -> dict[str, Any]:
        """The user's own `network` and `optimizer`, if they gave any."""
        parts = {"network": self.options.network, "optimizer": self.options.optimizer}
        return {name: part for name, part in parts.items() if part is not None}

    @property
    def fills_replay(self) -> bool:
        """Whether there is a dataset for an agent that also steps its env."""
        return bool(self.options.dataset) and not self.schema.rule.is_offline

    @property
    def num_runs(self) -> int:
        return len(self.configurations) * self.options.seeds

    @property
    def total_steps(self) -> int:
        """The steps of training, over all runs."""
        return sum(group.budget.steps * len(group.runs) for group in self.groups)

    def seed(self, run: int) -> int:
        return self.options.first_seed + run % self.options.seeds

    def configuration(self, run: int) -> Configuration:
        return self.configurations[run // self.options.seeds]

    def uses(self, configuration: int, name: str) -> bool:
        """Whether a setting has any effect in a configuration."""
        chosen, only = self.configurations[configuration], self.schema.settings[name].only
        return not only or only.test(chosen.config, chosen.env.spec)

    def num_snapshots(self, group: Group) -> int:
        """How often a group's policies are saved and evaluated, the start and end included."""
        budget, period = group.budget, self.options.eval_every
        crossings = (budget.steps - budget.steps_per_iteration) // period if period else 0
        return min(crossings + 1, budget.iterations) + bool(period)

    def build_agent(self, config: Any, env: Env | HostEnv) -> Agent:
        rule, axis_name = self.schema.rule, self.scaling.axis_name
        try:
            agent = rule.build(env.spec, config, env, **self.own_parts, axis_name=axis_name)
        except ActionSpaceError as error:
            *others, last = registry.able_to_act(env, rule.is_offline) or ["an online agent"]
            raise InputError(
                f"{rule.name} needs {error.needs}, but {self.names['env']} has {error.has}. "
                f"Try {', '.join(others)}{' or ' * bool(others)}{last}."
            ) from None
        if self.options.metrics != "basic" or rule.name not in registry.AGENTS:
            return agent

        def step(*arguments: Any) -> Any:
            state, metrics = agent.step(*arguments)
            return state, {name: x for name, x in metrics.items() if name not in _DIAGNOSTICS}

        return agent._replace(step=step)


def env_key(env: Env | HostEnv) -> Any:
    """Returns a key that envs share if one compiled program serves them, given their params."""
    leaves, structure = jax.tree.flatten(env.params)
    bounds = (np.asarray(x).tobytes() for x in (env.spec.action.minimum, env.spec.action.maximum))
    code = env.init if isinstance(env, Env) else env.open
    return code, structure, tuple(map(np.shape, leaves)), *bounds


def program_key(config: Any, env: Env | HostEnv) -> Any:
    """Returns a key that runs share if one compiled program trains them."""
    return repr(config), env_key(env)


class Planner:
    """Resolves the options' devices, agent, env and preset once, and then makes plans from them.

    Attributes:
      preset: the tuned settings that configurations start from.
    """

    def __init__(self, options: RunOptions, schema: SettingsSchema | None = None) -> None:
        """Plans share compiled programs if they share a `schema`."""
        self.options, self.scaling = options, scaling.choose(options)
        self.schema = schema or SettingsSchema(
            registry.rule(options.agent), catalog.factory(options.env, options.episode_metrics)
        )
        rule, factory = self.schema.rule, self.schema.factory
        self._replaced = dict.fromkeys(NETWORK_SETTINGS if options.network else (), "network")
        self._replaced |= dict.fromkeys(
            OPTIMIZER_SETTINGS if options.optimizer else (), "optimizer"
        )
        tuned = {}
        if options.preset != "none":
            tuned = presets.lookup(rule.name, factory.name, factory.family, options.preset)
        self.preset = {name: value for name, value in tuned.items() if name not in self._replaced}

    def with_options(self, **changes: Any) -> "Planner":
        """Returns a copy with other options, which leave the devices, agent and env as they are."""
        other = copy.copy(self)
        other.options = dataclasses.replace(self.options, **changes)
        return other

    def changed_defaults(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Returns those of some stored settings of the agent that are not today's defaults."""
        return {
            name: saved[name]
            for name, setting in self.schema.rule.settings.items()
            if name in saved and saved[name] != files.plain(setting.default)
        }

    def configure(self, choices: Choices, base: Mapping[str, Any]) -> list[Configuration]:
        """Builds each configuration from the defaults, the preset, `base` and then the choices."""
        unused = {ENV + name for name in self.schema.factory.optional_defaults()} - {
            *choices.varying
        }
        defaults = {n: s.default for n, s in self.schema.settings.items() if n not in unused}
        common, built = self.schema.values({**self.preset, **base}) | choices.fixed, []
        for row in choices.rows:
            chosen = common | row
            config, hypers = self.schema.rule.split(chosen)
            env = self.schema.factory.make(**sweeps.env_settings(chosen))
            derived = {ENV + name: value for name, value in parameters.scalars(env.params).items()}
            built.append(Configuration(defaults | derived | chosen, config, hypers, env))
        return built

    def plan(self, choices: Choices, configurations: Sequence[Configuration]) -> Plan:
        """Groups the configurations' runs. Nothing is compiled or written."""
        options, groups = self.options, dict[Any, list[int]]()
        plan = Plan(options, self.scaling, self.schema, self.preset, choices, configurations, [])
        for index, chosen in enumerate(configurations):
            groups.setdefault(program_key(chosen.config, chosen.env), []).append(index)
        if len(groups) > MAX_GROUPS:
            raise InputError(
                f"That makes {len(groups):,} programs to compile, and the limit is {MAX_GROUPS:,}. "
                "Settings that are not traced, such as hidden_sizes, need one for each value."
            )
        for number, indices in enumerate(groups.values()):
            _, config, _, env = configurations[indices[0]]
            runs = tuple(i * options.seeds + seed for i in indices for seed in range(options.seeds))
            agent, budget = plan.build_agent(config, env), schedules.budget(options.steps, config)
            period = options.log_every
            period = math.ceil(budget.steps / _DEFAULT_LOG_ROWS) if period is None else period
            metrics = [rollout.METRIC + name for name in rollout.metric_names(env)]
            plan.groups.append(Group(number, runs, config, env, agent, budget, period, metrics))
        for other in (g.metrics for g in plan.groups if g.metrics != plan.groups[0].metrics):
            raise InputError(
                f"Some of these envs report the episode metrics {plan.groups[0].metrics}, and "
                f"others {other}. Train them into separate directories."
            )
        return plan

    def check_env(self, choices: Choices, configurations: Sequence[Configuration]) -> None:
        """Refuses an env whose scores would not be those of the task that it names."""
        factory = self.schema.factory
        for name, why in factory.required.items():
            if not all(ENV + name in choices.fixed | row for row in choices.rows):
                raise InputError(f"{factory.name} needs {ENV}{name}. {why}")
        normalises = any(getattr(c.env, "running_statistics", False) for c in configurations)
        if normalises and self.options.eval_episodes:
            raise InputError(
                f"{factory.name} is inside NormalizeObservation or NormalizeReward, whose "
                "statistics no new copy has, so evaluation and saved policies would be wrong. "
                "Leave the wrapper out and use the agent's own normalisation, or freeze it with "
                "update_running_mean = False. With eval_episodes = 0 it trains as it is."
            )

    def check_not_replaced(self, choices: Choices) -> None:
        """Refuses a setting of the built-in network or optimiser, if the user gave their own."""
        for name in (*choices.fixed, *choices.varying):
            if part := self._replaced.get(name):
                raise InputError(f"{name} shapes the built-in {part}, and you passed your own.")

    def check_in_use(
        self, choices: Choices, configurations: Sequence[Configuration], sampled: bool = False
    ) -> None:
        """Refuses a setting that the user gave and that has no effect in any configuration.

        If the configurations were `sampled`, it may be chance that none turns a setting on.
        """
        self.check_not_replaced(choices)
        for name, setting in self.schema.rule.settings.items():
            if name not in (*choices.fixed, *choices.varying):
                continue
            if (only := setting.only) is None or (sampled and {*only.names} & {*choices.varying}):
                continue
            if not any(only.test(c.config, c.env.spec) for c in configurations):
                raise InputError(f"{name} would have no effect here. It needs {only.when}.")


def plan(options: RunOptions) -> Plan:
    """Checks and plans a new experiment. Nothing is compiled or written."""
    planner = Planner(options)
    choices = sweeps.choose(
        planner.schema, options.settings, options.sweep, options.configs, options.seeds
    )
    configurations = planner.configure(choices, {})
    planner.check_env(choices, configurations)
    labels = (parsing.label({n: c.values[n] for n in choices.varying}) for c in configurations)
    label, count = collections.Counter(labels).most_common(1)[0]
    if count > 1:
        raise InputError(f"The configuration {label} comes twice. Use more seeds to repeat it.")
    planner.check_in_use(choices, configurations)
    return planner.plan(choices, configurations)
