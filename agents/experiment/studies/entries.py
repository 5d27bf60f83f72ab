"""A design's entries as agents and tasks: found, named, and checked each on its own."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from shoal.agents.experiment.common import parsing, system
from shoal.agents.experiment.config import registry, scaling, user_code
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.config.sweeps import ENV, SettingsSchema
from shoal.agents.experiment.storage import schema
from shoal.agents.experiment.studies.design import Design, Entry, Mistakes
from shoal.agents.experiment.tuning import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.rollout import METRIC
from shoal.envs import catalog
from shoal.envs.factories import EnvFactory


class TaskEntry(NamedTuple):
    """An env, and its settings as `env.NAME`."""

    entry: Entry
    name: str
    factory: EnvFactory
    settings: dict[str, Any]


class AgentEntry(NamedTuple):
    """An agent, its settings, and a digest of all that the user said of it."""

    entry: Entry
    name: str
    rule: registry.Rule
    settings: dict[str, Any]
    identity: str


def identity(entry: Entry, name: str, **values: Any) -> dict[str, Any]:
    """Returns what tells an agent or a task from others. An object is known by its entry's name."""
    has_objects = any(not isinstance(entry.values.get(part, ""), str) for part in user_code.PARTS)
    return values | {"version": str(entry.values.get("version", "")), "name": name * has_objects}


def _task(entry: Entry, shared: Mapping[str, Any]) -> TaskEntry:
    options = RunOptions.select({**shared, "agent": ""} | entry.run_options())
    factory = catalog.factory(options.env, options.episode_metrics)
    raw = dict(entry.values.get("settings", {}))
    raw |= raw.pop("env") if isinstance(raw.get("env"), Mapping) else {}  # TOML's env.NAME.
    prefixed = {ENV + str(name).removeprefix(ENV): value for name, value in raw.items()}
    settings = SettingsSchema(None, factory).values(prefixed)
    if not options.eval_episodes:
        raise InputError("A study compares evaluations, so eval_episodes cannot be 0.")
    name = f"{factory.name} ({parsing.label(settings)})" if settings else factory.name
    return TaskEntry(entry, entry.values.get("name", name), factory, settings)


def _agent(entry: Entry, task: TaskEntry, search_seed: int) -> AgentEntry:
    rule = registry.rule(entry.values["agent"])
    given, space = (entry.values.get(key, {}) for key in ("settings", "space"))
    for name in (n for n in (*given, *space) if n == "env" or str(n).startswith(ENV)):
        raise InputError(f"{name} would change the task. Set it in an entry of envs.")
    known = SettingsSchema(rule, task.factory)
    settings = known.values(given)
    space = {name: str(spaces.parse(known, name, raw)) for name, raw in space.items()}
    fixed = parsing.label({name: value for name, value in settings.items() if name not in space})
    name = entry.values.get("name", f"{rule.name} ({fixed})" if fixed else rule.name)
    own = [part for part in ("network", "optimizer") if part in entry.values]
    named = identity(entry, name, agent=rule.name, settings=settings, space=space, own=own)
    return AgentEntry(
        entry, name, rule, settings, schema.fingerprint(named | {"seed": search_seed})
    )


def _check_names(
    kind: str, items: Sequence[AgentEntry] | Sequence[TaskEntry], mistakes: Mistakes
) -> None:
    first: dict[str, Entry] = {}
    for item in items:
        with mistakes.at(item.entry.where):
            if (other := first.setdefault(item.name, item.entry)) is not item.entry:
                raise InputError(
                    f'It has the name of {other.where}. Give each {kind} its own, as name = "...".'
                )


def _bounds(tasks: Sequence[TaskEntry], reference: Any) -> dict[str, list[float]]:
    """Returns the `low` and `high` of each task that has them, from its entry or the reference."""
    entries = {task.name: task.entry.values for task in tasks}
    found = {name: [e["low"], e["high"]] for name, e in entries.items() if "low" in e}
    if reference is not None and (others := [task for task in tasks if task.name not in found]):
        from shoal.agents.experiment.reporting import outside
        from shoal.agents.experiment.reporting.options import ReportOptions

        options = ReportOptions(reference=reference)
        names = [task.factory.name if options.is_atari else task.name for task in others]
        table = outside.Reader(options, []).reference(names)
        found |= {t.name: table.loc[name].tolist() for t, name in zip(others, names, strict=True)}
    return found


def resolve(design: Design) -> tuple[list[AgentEntry], list[TaskEntry], dict[str, list[float]]]:
    """Returns the agents, the tasks, and the `low` and `high` of each task that has them."""
    options, mistakes = design.options, Mistakes(design.source)
    placeholders = {"agent": "", "env": "", "steps": 1}
    every = (placeholders | design.shared | entry.run_options() for entry in design.agents)
    system.split_cpu(max(scaling.cpu_devices_needed(RunOptions.select(given)) for given in every))
    tasks, agents = list[TaskEntry](), list[AgentEntry]()
    for entry in design.envs:
        with mistakes.at(entry.where):
            tasks.append(_task(entry, design.shared))
    for entry in design.agents:
        with mistakes.at(entry.where):
            registry.rule(entry.values["agent"])
            agents += [_agent(entry, task, options.search_seed) for task in tasks[:1]]
    _check_names("agent", agents, mistakes)
    _check_names("task", tasks, mistakes)
    with mistakes.at(""):
        if options.measure != "final" and not options.measure.removeprefix("-").startswith(METRIC):
            raise InputError(f"measure must be final or metric.NAME, not {options.measure!r}.")
        if options.trials and all(entry.values.get("held_out") for entry in design.envs):
            raise InputError("Every task is held out, which leaves none to tune on.")
    with mistakes.at("reference"):
        bounds = _bounds(tasks, options.reference)
    mistakes.check()

    return agents, tasks, bounds
