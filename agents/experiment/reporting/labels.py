"""Naming the algorithm and the task of each configuration, and matching the names of tasks.

Runs with one name on one task are pooled as seeds. So names must tell apart any two configurations
that differ, and yet match across tasks whose presets differ.
"""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.config.options import Effect
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.config.sweeps import ENV
from shoal.agents.experiment.reporting.options import ReportOptions
from shoal.agents.experiment.results.runs import Runs, unfinished_steps
from shoal.blocks.errors import InputError
from shoal.envs.catalog import SUITES, is_anonymous
from shoal.envs.wrappers import settings as wrapper_settings

# The columns that identify a run in a report's tables.
RUN = ["algorithm", "task", "seed"]
_UNFINISHED = "unfinished_at"


@dataclasses.dataclass
class Series:
    """The runs of one configuration, and what a report calls them."""

    runs: Runs
    name: str  # The user's label, or else the agent's name.
    task: str  # The env's name, with the env settings that the user chose.
    env: str  # The env's name, with all of its settings.
    facts: dict[str, Any]  # All that could make its scores differ from another's.
    chosen: set[str]  # The facts that the user chose.
    shown: set[str]  # The facts that go into the name of its algorithm.
    swept: dict[str, Any]  # What tells it from its directory's other configurations.
    trained_on_task: bool  # False if it was only evaluated there.

    @property
    def algorithm(self) -> str:
        return _describe(self.name, {n: self.facts[n] for n in self.shown & self.facts.keys()})


class Source(NamedTuple):
    """Some runs of one directory, and the user's name for them, if any."""

    label: str | None
    runs: Runs
    is_winner: bool = False  # Of a search. Its settings are then no part of its name.


def named(runs: Runs, algorithm: str, task: str) -> Series:
    """Returns runs of one configuration under the very names given."""
    return Series(runs, algorithm, task, task, {}, set(), set(), {}, True)


def listed(items: Iterable[object], most: int = 8) -> str:
    """Joins the first few items for a sentence, and counts the rest."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def flatten(sources: Any, label: str | None = None) -> Iterator[tuple[str | None, Any]]:
    """Yields each item of nested lists and dicts, with its dict's key as a label."""
    if isinstance(sources, Mapping):
        for key, item in sources.items():
            yield from flatten(item, label or key)
    elif isinstance(sources, list | tuple):
        for item in sources:
            yield from flatten(item, label)
    else:
        yield label, sources


def _describe(name: str, values: Mapping[str, Any]) -> str:
    return f"{name} ({parsing.label(dict(sorted(values.items())))})" if values else name


def _evaluation_changes(runs: Runs) -> dict[str, Any]:
    """Returns what was changed when a configuration was evaluated again."""
    episodes, changeable = runs.evaluations, ("env", "snapshot", *RunOptions.names(Effect.SCORING))
    rows = episodes[[n for n in episodes if n in changeable or n.startswith(ENV)]]
    for name in (name for name in rows if rows[name].nunique(dropna=False) > 1):
        raise InputError(
            f"The evaluations in {runs.path} mix several values of {name}. Give each its own file, "
            "and a report of its own."
        )
    first: dict[str, Any] = next(iter(rows.head(1).to_dict("records")), {})
    # An empty cell is a setting whose value is None.
    return {name: None if value != value else value for name, value in first.items()}


def _digests(runs: Runs, part: str) -> str:
    """Returns the start of each digest that the agent's or the env's code had during training."""
    manifest = runs.manifest
    digests = (start["sources"].get(manifest[part]) for start in (*manifest["earlier"], manifest))
    return "+".join(dict.fromkeys(str(digest)[:7] for digest in digests if digest))


def _facts(runs: Runs, changes: Mapping[str, Any], is_labelled: bool) -> dict[str, Any]:
    """Returns all that must agree for runs to be pooled, besides their settings."""
    manifest = runs.manifest
    options = RunOptions.names(Effect.LEARNING, Effect.SCORING, stored=True)
    facts = {name: changes.get(name, manifest[name]) for name in options}
    inputs = manifest["groups"][0].get("inputs", {})
    if "dataset" in inputs:  # Data is known by its contents, wherever it is.
        facts["dataset"] = inputs["dataset"]["sha256"][:7]
    # Schedules span the budget, so a run whose budget changed is not one that had it all along.
    budgets = dict.fromkeys(start["steps"] for start in manifest["earlier"])
    more = {
        "measure": runs.measure,
        "snapshot": changes.get("snapshot"),
        _UNFINISHED: "+".join(map(str, sorted({*unfinished_steps(runs).values()}))),
        "x64": manifest["jax_modes"].get("jax_enable_x64"),
        "extended_from": "+".join(str(steps) for steps in budgets if steps != manifest["steps"]),
    }
    if not is_labelled:  # A label says that the code is the same.
        # Objects have no file to take a digest of.
        objects = [*manifest["own_parts"], *["agent"] * manifest["agent"].startswith("python:")]
        more |= {f"own_{part}": str(runs.path) for part in objects}
        more |= {"shoal": manifest["packages"].get("shoal-rl"), "code": _digests(runs, "agent")}
        more["format_version"] = manifest.get("migrated", {}).get("from_version")
    return facts | {name: value for name, value in more.items() if value}


def _series(source: Source, env: str, env_sweeps: str) -> Series:
    label, runs, is_winner = source
    manifest, changes = runs.manifest, _evaluation_changes(runs)
    # A wrapper's setting is stored only where it was chosen.
    settings = {ENV + name: x for name, x in wrapper_settings.DEFAULTS.items()} | runs[0].settings
    given, varying, label = manifest["given"], manifest["varying"], label or manifest["algorithm"]
    given, varying = (given + varying, []) if is_winner else (given, varying)
    facts = _facts(runs, changes, label is not None)
    # An env or a setting that evaluation replaced now describes the agent's past, and not its task.
    facts |= {"trained env": env} if "env" in changes else {}
    past = {n for n in settings if n.startswith(ENV) and (n in changes or "env" in changes)}
    renamed = {name: f"trained {name}" if name in past else name for name in settings}
    current = {n: value for n, value in settings.items() if n.startswith(ENV) and n not in past}
    in_task = {n: current[n] for n in given + varying * (env_sweeps == "tasks") if n in current}
    in_task |= {name: value for name, value in changes.items() if name.startswith(ENV)}
    shared = {name: value for name, value in current.items() if name not in varying}
    return Series(
        runs,
        name=label or manifest["agent"],
        task=_describe(changes.get("env", env), in_task),
        env=_describe(changes.get("env", env), shared | in_task),
        facts={renamed[name]: value for name, value in settings.items()} | facts,
        chosen={renamed[name] for name in given + varying} | facts.keys(),
        shown={renamed[name] for name in varying} - in_task.keys() | {_UNFINISHED},
        swept={renamed[name]: settings[name] for name in varying},
        trained_on_task=not past and "env" not in changes,
    )


def _env_names(directories: Sequence[Runs], tasks: Mapping[Any, str], notes: list[str]) -> dict:
    """Returns the name of each directory's env, by its resolved path."""
    by_path = {runs.path.resolve(): runs for runs in directories}
    labels = {path: runs.manifest["task"] for path, runs in by_path.items()}
    labels |= {Path(getattr(key, "path", key)).resolve(): task for key, task in tasks.items()}
    for stray in labels.keys() - by_path.keys():
        raise InputError(f"tasks names {stray}, which is not among the run directories.")
    names = {path: runs.manifest["env"] for path, runs in by_path.items() if labels[path] is None}
    if len(anonymous := [path for path in names if is_anonymous(names[path])]) > 1:
        notes.append(
            "Envs that were passed as objects have no names, so each directory's is a task of its "
            "own. To say which are the same, call experiment.report with tasks={DIR: NAME}."
        )
        names |= {path: f"{names[path]} in {by_path[path].path}" for path in anonymous}
    for env in dict.fromkeys(names.values()):
        code = {path: _digests(by_path[path], "env") for path in names if names[path] == env}
        if len(set(code.values())) > 1:
            notes.append(
                f"The code of {env} was edited between directories, so each version is a task of "
                "its own. If the env is unchanged, give --task=NAME=DIR for each, with one NAME."
            )
            names |= {path: _describe(env, {"code": digest}) for path, digest in code.items()}
    return labels | names


def _differing(pool: Sequence[Series]) -> set[str]:
    names = {name for series in pool for name in series.facts}
    return {name for name in names if len({repr(series.facts.get(name)) for series in pool}) > 1}


def _pools(all_series: Sequence[Series], *by: str) -> Iterable[list[Series]]:
    pools: dict[Any, list[Series]] = {}
    for series in all_series:
        pools.setdefault(tuple(getattr(series, name) for name in by), []).append(series)
    return pools.values()


def _notes(all_series: Sequence[Series]) -> Iterator[str]:
    sampling = RunOptions.names(Effect.SAMPLING, evaluation=True)
    for pool in _pools(all_series, "algorithm", "task"):
        if names := [n for n in sampling if len({s.runs.manifest[n] for s in pool}) > 1]:
            yield f"{pool[0].algorithm} on {pool[0].task} pools runs whose {listed(names)} differ."
    for pool in _pools(all_series, "algorithm"):
        chosen = _differing(pool) & {name for series in pool for name in series.chosen}
        if names := sorted(name for name in chosen if not name.startswith((ENV, "own_"))):
            yield f"{pool[0].algorithm} differs from task to task in: {', '.join(names)}."
        if len({_digests(series.runs, "agent") for series in pool}) > 1:
            yield f"{pool[0].algorithm} pools runs from before and after its code was edited."
    for pool in _pools(all_series, "name"):
        if any(series.shown & {"code", "shoal", "format_version"} for series in pool):
            yield (
                f"The code of {pool[0].name} differs between directories, so each version is an "
                "algorithm of its own. If nothing changed, give each as NAME=DIR, with one NAME."
            )


def name_series(
    sources: Sequence[Source], options: ReportOptions, notes: list[str]
) -> list[Series]:
    """Names each configuration of some directories."""
    envs = _env_names([source.runs for source in sources], options.tasks or {}, notes)
    all_series, winners = [], []
    for source in sources:
        for _, rows in source.runs.table.groupby("configuration"):
            one = source._replace(runs=source.runs[rows.index.to_numpy()])
            all_series.append(_series(one, envs[one.runs.path.resolve()], options.env_sweeps))
            winners += all_series[-1:] * source.is_winner
    untuned = {s.name for s in all_series if not any(s is winner for winner in winners)}
    for series in winners:
        series.name += ", tuned" * (series.name in untuned)
    # A setting that was given at its default makes no other task.
    for pool in _pools(all_series, "env"):
        for series in pool:
            series.task = min(sorted(other.task for other in pool), key=len)
    if names := sorted({n for series in all_series for n in series.shown if n.startswith(ENV)}):
        notes.append(
            f"Algorithms that differ in {', '.join(names)} ran in different envs, and an easier "
            "env flatters. To compare like with like, leave out --env_sweeps=algorithms."
        )
    for pool in _pools(all_series, "name"):
        # Presets may differ from task to task, but edited code is another algorithm everywhere.
        differing = (_differing(pool) & {"code"}).union(*map(_differing, _pools(pool, "task")))
        for series in pool:
            series.shown |= differing & series.chosen
    # What is left differs by no one's choice, as when a preset changed between two runs.
    for pool in _pools(all_series, "algorithm", "task"):
        for series in pool:
            series.shown |= _differing(pool)
    notes += _notes(all_series)
    return all_series


def _without_suite(task: str) -> str:
    """Folds a task's case, and drops the prefix of one of Shoal's suites. Other prefixes stay."""
    suite, _, rest = task.casefold().partition(":")
    return rest if rest and suite in (*SUITES, "import", "python") else task.casefold()


def _match(task: str, spelling: str, known: Iterable[str], add_suite: bool = False) -> str | None:
    """Returns the one known name with a spelling in any case, or with a suite before it."""
    fold = _without_suite if add_suite else str.casefold
    known = [name for name in known if not add_suite or fold(name) != name.casefold()]
    if len(matches := sorted(name for name in known if fold(name) == spelling.casefold())) > 1:
        either = " or ".join(map(repr, matches))
        raise InputError(f"The task {task!r} could be {either}. Spell it as the one that it is.")
    return next(iter(matches), None)


def unify_tasks(ours: Collection[str], outside: Collection[str]) -> dict[str, str]:
    """Returns one spelling for each outside task, whatever their order: ours, if we have it."""
    first = {task.casefold(): task for task in sorted(outside, reverse=True)}
    names = {t: t if t in ours else _match(t, t, ours) or first[t.casefold()] for t in outside}
    known = {*ours, *names.values()}
    return {task: _match(task, name, known, add_suite=True) or name for task, name in names.items()}


def find_task(task: str, known: Collection[str]) -> str | None:
    """Returns the name that a reference has for a task, if any."""
    if task in known:
        return task
    match = _match(task, task, known) or _match(task, _without_suite(task), known)
    return match or _match(task, task, known, add_suite=True)
