"""The plan of an experiment: every run, checked, and grouped by the program that it needs."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from shoal.agents import presets
from shoal.agents.experiment.common import files, parsing, system
from shoal.agents.experiment.config import registry, scaling, sweeps
from shoal.agents.experiment.config.registry import Rule
from shoal.agents.experiment.config.run_options import MAX_SEED, RunOptions
from shoal.agents.experiment.config.scaling import Scaling
from shoal.agents.experiment.config.sweeps import ENV, Choices, Menu
from shoal.agents.experiment.storage import env_specs
from shoal.blocks import schedules
from shoal.blocks.errors import ActionSpaceError, InputError
from shoal.blocks.settings.common import OF_NETWORK
from shoal.blocks.types import Agent, Env, HostEnv
from shoal.envs import catalog as env_catalog
from shoal.envs import parameters
from shoal.envs.factories import EnvFactory

MAX_GROUPS = 1000

_DEFAULT_ROWS = 100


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
    log_period: int


@dataclasses.dataclass(frozen=True)
class Plan:
    """All that is decided before training. Run r is seed r % S of configuration r // S."""

    rule: Rule
    menu: Menu
    env_name: str
    steps: int
    seeds: range
    preset: str
    tuned: dict[str, Any]
    choices: Choices
    configurations: list[Configuration]
    groups: list[Group]
    parts: dict[str, Any]
    protocol: RunOptions
    log_every: int | None
    eval_every: int
    eval_when: str
    checkpoint_every: int | None
    memory_limit: int | None
    tensorboard: bool
    scaling: Scaling

    @property
    def devices(self) -> Sequence[Any]:
        """This process's devices that learn and evaluate."""
        return self.scaling.learners

    @property
    def num_runs(self) -> int:
        return len(self.configurations) * len(self.seeds)

    @property
    def total_steps(self) -> int:
        """The steps of training, over all runs."""
        return sum(group.budget.steps * len(group.runs) for group in self.groups)

    def seed(self, run: int) -> int:
        return self.seeds[run % len(self.seeds)]

    def configuration(self, run: int) -> Configuration:
        return self.configurations[run // len(self.seeds)]

    def varying(self, run: int) -> dict[str, Any]:
        """The run's values of the settings that are swept or come from a table."""
        return {name: self.configuration(run).values[name] for name in self.choices.varying}

    def uses(self, configuration: int, name: str) -> bool:
        """Whether a setting has any effect in a configuration."""
        one, only = self.configurations[configuration], self.menu.settings[name].only
        return not only or only.test(one.config, one.env.spec)

    def num_snapshots(self, group: Group) -> int:
        """How often a group's policies are saved and evaluated, the end included."""
        budget = group.budget
        before_last = budget.steps - budget.steps_per_iteration
        crossings = before_last // self.eval_every if self.eval_every else 0
        return min(crossings + 1, budget.iterations)


def program(env: Env | HostEnv) -> Any:
    """A key that envs share if one compiled program serves them, given their parameters."""
    if isinstance(env, HostEnv):
        return env.open
    leaves, structure = jax.tree.flatten(env.params)
    bounds = (np.asarray(x).tobytes() for x in (env.spec.action.minimum, env.spec.action.maximum))
    return env.init, structure, tuple(map(np.shape, leaves)), *bounds


def kind(config: Any, env: Env | HostEnv) -> Any:
    """A key that runs share if one compiled program trains them."""
    return repr(config), program(env)


def resolve(agent: Any, env: Any, devices: int | str | None) -> tuple[Rule, EnvFactory]:
    """What the names of an agent and an env stand for."""
    # First, because a user's module or an env suite may start JAX as it is imported.
    system.use_devices(devices)
    return registry.rule(agent), env_catalog.factory(env)


def _configure(
    rule: Rule, recipe: EnvFactory, menu: Menu, preset: Mapping[str, Any], choices: Choices
) -> list[Configuration]:
    """Builds each configuration: the defaults, then the preset, then the user's choices."""
    defaults = {name: setting.default for name, setting in menu.settings.items()}
    built = []
    common = menu.values(preset) | choices.fixed
    for row in choices.rows:
        chosen = common | row
        config, hypers = rule.split(chosen)
        env = recipe.make(**sweeps.of_env(chosen))
        actual = {ENV + name: value for name, value in parameters.scalars(env.params).items()}
        values = defaults | actual | chosen
        built.append(Configuration(values, config, hypers, env))
    return built


def _check_distinct(built: Sequence[Configuration], varying: Sequence[str]) -> None:
    labels = (parsing.label({name: one.values[name] for name in varying}) for one in built)
    label, count = collections.Counter(labels).most_common(1)[0]
    if count > 1:
        raise InputError(f"The configuration {label} comes twice. Use more seeds to repeat it.")


def _former_defaults(rule: Rule, manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The agent's settings that all of an experiment's runs have, and that are not the default."""
    shared = manifest["settings"]
    return {
        name: shared[name]
        for name, setting in rule.settings.items()
        if name in shared and shared[name] != files.plain(setting.default)
    }


def _as_trained(built: Sequence[Configuration], manifest: Mapping[str, Any]) -> list[Configuration]:
    if not manifest["groups"]:  # A search stores no specs.
        return list(built)
    specs = (manifest["groups"][one["group"]]["spec"] for one in manifest["configurations"])
    return [one._replace(env=env_specs.to_resume(one.env, next(specs))) for one in built]


def _check_env(
    recipe: EnvFactory, choices: Choices, built: Sequence[Configuration], protocol: RunOptions
) -> None:
    """Refuses an env whose scores would not be those of the task that it names."""
    for name, why in recipe.required.items():
        if not all(ENV + name in choices.fixed | row for row in choices.rows):
            raise InputError(f"{recipe.name} needs {ENV}{name}. {why}")
    envs = (one.env for one in built if isinstance(one.env, HostEnv))
    if protocol.eval_episodes and any(env.running_statistics for env in envs):
        raise InputError(
            f"{recipe.name} is inside NormalizeObservation or NormalizeReward, whose statistics "
            "no new copy has, so evaluation and saved policies would be wrong. Leave the wrapper "
            "out and use the agent's own normalisation, or freeze it with update_running_mean = "
            "False. With eval_episodes = 0 it trains as it is."
        )


def _check_in_use(
    rule: Rule, choices: Choices, built: Sequence[Configuration], own_network: bool, sampled: bool
) -> None:
    """Refuses a setting that the user gave and that no configuration would heed."""
    for name, setting in rule.settings.items():
        if name not in (*choices.fixed, *choices.varying):
            continue
        if own_network and name in OF_NETWORK:
            raise InputError(f"{name} shapes the built-in network, and you passed your own.")
        only = setting.only
        if only and sampled and {*re.findall(r"\w+", only.when)} & {*choices.varying}:
            continue
        if only and not any(only.test(c.config, c.env.spec) for c in built):
            raise InputError(f"{name} would have no effect here. It needs {only.when}.")


def _group(
    rule: Rule,
    env_name: str,
    built: Sequence[Configuration],
    num_seeds: int,
    steps: int,
    log_every: int | None,
    parts: Mapping[str, Any],
) -> list[Group]:
    """Puts together the runs that can share a program."""
    members: dict[Any, list[int]] = {}
    for index, one in enumerate(built):
        members.setdefault(kind(one.config, one.env), []).append(index)
    if len(members) > MAX_GROUPS:
        raise InputError(
            f"That makes {len(members):,} programs to compile, and the limit is {MAX_GROUPS:,}. "
            "Settings that are not traced, such as hidden_sizes, need one for each value."
        )
    groups = []
    for number, indices in enumerate(members.values()):
        _, config, _, env = built[indices[0]]
        runs = tuple(i * num_seeds + seed for i in indices for seed in range(num_seeds))
        try:
            agent = rule.build(env.spec, config, env, **parts)
        except ActionSpaceError as error:
            *others, last = registry.able_to_act(env)
            raise InputError(
                f"{rule.name} needs {error.needs}, but {env_name} has {error.has}. "
                f"Try {', '.join(others)} or {last}."
            ) from None
        budget = schedules.budget(steps, config)
        period = -(-budget.steps // _DEFAULT_ROWS) if log_every is None else log_every
        groups.append(Group(number, runs, config, env, agent, budget, period))
    return groups


def plan(
    agent: Any,
    env: Any,
    *,
    steps: int | float | str,
    seeds: int | str,
    first_seed: int | str,
    settings: Mapping[str, Any] | None,
    sweep: Mapping[str, Iterable[Any]] | None,
    configs: Any,
    preset: str,
    network: Callable[..., Any] | None,
    optimizer: Callable[..., Any] | None,
    log_every: int | float | str | None,
    eval_every: int | float | str,
    eval_when: str,
    eval_episodes: int | str,
    eval_seed: int | str,
    eval_actions: str,
    eval_max_steps: int | str,
    checkpoint_every: int | float | str | None,
    memory_limit: int | float | str | None,
    tensorboard: bool,
    devices: int | str | None,
    split: str,
    loop: str,
    learner_devices: Any,
    actor_devices: Any,
    earlier: Mapping[str, Any] | None = None,
    named: tuple[Rule, EnvFactory] | None = None,
    sampled: bool = False,
) -> Plan:
    """Checks the arguments of `train` and works out the runs. Nothing is compiled or written.

    `earlier` is the manifest of the experiment that this goes on with. Its defaults and its preset
    hold, in place of today's. `named` is from `resolve`, for plans that are to share programs.
    `sampled` is for a search's batch, which may repeat a configuration, and may by chance have
    none that turns a setting on.
    """
    steps = parsing.count("steps", steps, 1)
    seeds = parsing.count("seeds", seeds, 1, sweeps.MAX_RUNS)
    first_seed = parsing.count("first_seed", first_seed, 0, MAX_SEED + 1 - seeds)
    log_every = None if log_every is None else parsing.count("log_every", log_every)
    eval_every = parsing.count("eval_every", eval_every)
    if checkpoint_every is not None:
        checkpoint_every = parsing.count("checkpoint_every", checkpoint_every)
    memory_limit = None if memory_limit is None else parsing.size("memory_limit", memory_limit)
    parsing.check_choice("eval_when", eval_when, ("during", "after"))
    parsing.check_choice("preset", preset, ("auto", "none"))
    protocol = RunOptions(
        agent=agent,
        env=env,
        steps=steps,
        eval_episodes=eval_episodes,
        eval_seed=eval_seed,
        eval_actions=eval_actions,
        eval_max_steps=eval_max_steps,
    )

    spread = scaling.choose(split, loop, devices, learner_devices, actor_devices)
    rule, recipe = named or resolve(agent, env, devices)
    menu = sweeps.Menu(rule, recipe)
    choices = sweeps.choose(menu, settings or {}, sweep or {}, configs, seeds)
    tuned = presets.lookup(rule.name, recipe.name, recipe.family) if preset == "auto" else {}
    tuned = {k: v for k, v in tuned.items() if network is None or k not in OF_NETWORK}
    tuned, kept = (earlier["tuned"], _former_defaults(rule, earlier)) if earlier else (tuned, {})
    built = _configure(rule, recipe, menu, tuned | kept, choices)
    if earlier:
        built = _as_trained(built, earlier)
    else:
        _check_env(recipe, choices, built, protocol)
    if not sampled:
        _check_distinct(built, choices.varying)
    _check_in_use(rule, choices, built, network is not None, sampled)
    parts = {"network": network, "optimizer": optimizer}
    for name, chosen in {
        "loop=pipelined": loop == "pipelined",
        "actor_devices": spread.actors,
    }.items():
        if chosen and not isinstance(built[0].env, HostEnv):
            raise InputError(f"{name} is for a simulator on the host, and {recipe.name} is in JAX.")
    arguments = parts | {"axis_name": spread.axis_name}
    groups = _group(rule, recipe.name, built, seeds, steps, log_every, arguments)
    if earlier:
        periods = (group["log_every"] for group in earlier["groups"])
        groups = [one._replace(log_period=next(periods, 0)) for one in groups]
    return Plan(
        rule=rule,
        menu=menu,
        env_name=recipe.name,
        steps=steps,
        seeds=range(first_seed, first_seed + seeds),
        preset=preset,
        tuned=tuned,
        choices=choices,
        configurations=built,
        groups=groups,
        parts={name: part for name, part in parts.items() if part is not None},
        protocol=protocol,
        log_every=log_every,
        eval_every=eval_every,
        eval_when=eval_when,
        checkpoint_every=checkpoint_every,
        memory_limit=memory_limit,
        tensorboard=bool(tensorboard),
        scaling=spread,
    )
