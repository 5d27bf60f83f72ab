"""Naming the algorithm and the task of each configuration in some run directories.

Runs with one name on one task are pooled as seeds. So the names must tell apart any two
configurations that differ, and yet match across tasks whose presets differ.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.config.options import Effect
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.config.sweeps import ENV
from shoal.agents.experiment.results.runs import Runs
from shoal.blocks.errors import InputError
from shoal.envs.catalog import is_anonymous

_TRAINED = "trained "
_CODE = "code"


@dataclasses.dataclass
class Entrant:
    """The runs of one configuration.

    Attributes:
      runs: those runs.
      stem: the agent's name, or the user's label for the directory.
      task: the env's name, with the env settings that were set for all runs or for evaluation.
      env: the env's name, with all of its settings.
      facts: all that could make its scores differ from another's.
      chosen: the names of the facts that the user chose.
      shown: the names of those that go into its algorithm's name.
      swept: the values that tell it from its directory's other configurations.
      trained_here: whether it was trained on its task, and not only evaluated there.
    """

    runs: Runs
    stem: str
    task: str
    env: str
    facts: dict[str, Any]
    chosen: set[str]
    shown: set[str]
    swept: dict[str, Any]
    trained_here: bool

    @property
    def algorithm(self) -> str:
        return _named(self.stem, {n: self.facts[n] for n in sorted(self.shown & self.facts.keys())})


def _named(stem: str, values: dict[str, Any]) -> str:
    return f"{stem} ({parsing.label(values)})" if values else stem


def _conditions(runs: Runs) -> dict[str, Any]:
    """What was changed when a configuration was evaluated again, from the columns that say so."""
    episodes, found = runs.evaluations, {}
    for name in (
        n for n in episodes if n in ("env", *RunOptions.names(Effect.SCORING)) or n.startswith(ENV)
    ):
        values = episodes[name].drop_duplicates().tolist()
        if len(values) > 1:
            raise InputError(
                f"The evaluations in {runs.path} mix several values of {name}. Give each its own "
                "file, and a report of its own."
            )
        if values:
            found[name] = values[0]
    return found


def _digests(runs: Runs, part: str) -> str:
    """The start of each digest that the agent's or the env's code had during training."""
    manifest = runs.manifest
    each = (one["sources"].get(manifest[part]) for one in (*manifest["earlier"], manifest))
    return "+".join(dict.fromkeys(str(digest)[:7] for digest in each if digest))


def _code(runs: Runs) -> dict[str, Any]:
    """What tells the code of two directories apart, unless the user gives them one name."""
    manifest = runs.manifest
    # Objects have no file to take a digest of.
    own = [*manifest["own_parts"], *["agent"] * manifest["agent"].startswith("python:")]
    found = {f"own_{part}": str(runs.path) for part in own}
    found["shoal"] = manifest["packages"].get("shoal-rl")
    found |= (
        {"format_version": manifest["migrated"]["from_version"]} if "migrated" in manifest else {}
    )
    return found | ({_CODE: digests} if (digests := _digests(runs, "agent")) else {})


def _entrant(label: str | None, runs: Runs, env: str, env_sweeps: str) -> Entrant:
    manifest, settings, changed = runs.manifest, runs[0].settings, _conditions(runs)
    about = {
        name: changed.get(name, manifest[name])
        for name in ("agent", "preset", "steps", "loop", *RunOptions.names(Effect.SCORING))
    }
    about["measure"] = runs.measure
    about |= {"x64": True} if manifest["jax_modes"].get("jax_enable_x64") else {}
    # Schedules span the budget, so a run whose budget changed is not one that had it all along.
    if budgets := [
        one["steps"] for one in manifest["earlier"] if one["steps"] != manifest["steps"]
    ]:
        about["extended_from"] = "+".join(map(str, dict.fromkeys(budgets)))
    about |= _code(runs) if label is None else {}
    # An env or a setting that evaluation replaced now describes the agent's past, and not its task.
    past = {n for n in settings if n.startswith(ENV) and (n in changed or "env" in changed)}
    about |= {f"{_TRAINED}env": env} if "env" in changed else {}
    known_as = {name: _TRAINED * (name in past) + name for name in settings}
    fixed = manifest["given"] + (manifest["varying"] if env_sweeps == "tasks" else [])
    values = {name: settings[name] for name in fixed if name not in past} | changed
    of_task = {name: values[name] for name in sorted(values) if name.startswith(ENV)}
    shared = {
        n: settings[n] for n in settings if n.startswith(ENV) and n not in manifest["varying"]
    }
    played = {n: value for n, value in shared.items() if n not in past} | of_task
    swept = {known_as[n]: settings[n] for n in manifest["varying"]}
    return Entrant(
        runs,
        label or manifest["agent"],
        _named(changed.get("env", env), of_task),
        _named(changed.get("env", env), dict(sorted(played.items()))),
        {known_as[name]: value for name, value in settings.items()} | about,
        {*(known_as[name] for name in manifest["given"] + manifest["varying"]), *about},
        swept.keys() - of_task.keys(),
        swept,
        trained_here=not past and "env" not in changed,
    )


def _differing(entrants: Sequence[Entrant]) -> set[str]:
    names = {name for entrant in entrants for name in entrant.facts}
    return {n for n in names if len({repr(entrant.facts.get(n)) for entrant in entrants}) > 1}


def _grouped(entrants: Sequence[Entrant], *by: str) -> Iterable[list[Entrant]]:
    groups: dict[Any, list[Entrant]] = {}
    for entrant in entrants:
        groups.setdefault(tuple(getattr(entrant, name) for name in by), []).append(entrant)
    return groups.values()


def _envs(directories: Sequence[Runs], tasks: Mapping[Any, str], notes: list[str]) -> list[str]:
    """The name of each directory's env."""
    places = [runs.path.resolve() for runs in directories]
    given = {Path(getattr(key, "path", key)).resolve(): task for key, task in tasks.items()}
    for stray in given.keys() - set(places):
        raise InputError(f"tasks names {stray}, which is not among the run directories.")
    names = [
        given.get(p, runs.manifest["env"]) for p, runs in zip(places, directories, strict=True)
    ]
    unnamed = [i for i, place in enumerate(places) if place not in given and is_anonymous(names[i])]
    if len({places[i] for i in unnamed}) > 1:
        notes.append(
            "Envs that were passed as objects have no names, so each directory's is a task of its "
            "own. To say which are the same, call experiment.report with tasks={DIR: NAME}."
        )
        for i in unnamed:
            names[i] += f" in {directories[i].path}"
    code = {i: _digests(directories[i], "env") for i, p in enumerate(places) if p not in given}
    edited = [i for i in code if len({code[j] for j in code if names[j] == names[i]}) > 1]
    for env in dict.fromkeys(names[i] for i in edited):
        notes.append(
            f"The code of {env} was edited between directories, so each version is a task of its "
            "own. If the env is unchanged, give --task=NAME=DIR for each, with one NAME."
        )
    for i in edited:
        names[i] = _named(names[i], {_CODE: code[i]})
    return names


def _note_code(entrants: Sequence[Entrant], notes: list[str]) -> None:
    for family in _grouped(entrants, "stem"):
        if any(one.shown & {_CODE, "shoal", "format_version"} for one in family):
            notes.append(
                f"The code of {family[0].stem} differs between directories, so each version is an "
                "algorithm of its own. If nothing changed, give each as NAME=DIR, with one NAME."
            )
    for same in _grouped(entrants, "algorithm"):
        if len({_digests(one.runs, "agent") for one in same}) > 1:
            notes.append(
                f"{same[0].algorithm} pools runs from before and after its code was edited."
            )


def name(
    directories: Sequence[tuple[str | None, Runs]],
    tasks: Mapping[Any, str],
    env_sweeps: str,
    notes: list[str],
) -> list[Entrant]:
    """The configurations of some directories, each with an optional label, named."""
    envs = _envs([runs for _, runs in directories], tasks, notes)
    entrants = [
        _entrant(label, runs[rows.index.to_numpy()], env, env_sweeps)
        for (label, runs), env in zip(directories, envs, strict=True)
        for _, rows in runs.table.groupby("configuration")
    ]
    # A setting that was given at its default makes no other task.
    for same in _grouped(entrants, "env"):
        task = min(sorted(one.task for one in same), key=len)
        for entrant in same:
            entrant.task = task
    if unlike := sorted({n for one in entrants for n in one.shown if n.startswith(ENV)}):
        notes.append(
            f"Algorithms that differ in {', '.join(unlike)} played different envs, and an easier "
            "env flatters. To compare like with like, leave out --env_sweeps=algorithms."
        )
    for family in _grouped(entrants, "stem"):
        telling = set().union(*map(_differing, _grouped(family, "task")))
        # Presets may differ from task to task, but edited code is another algorithm everywhere.
        telling |= _differing(family) & {_CODE}
        for entrant in family:
            entrant.shown |= telling & entrant.chosen
    # What is left differs by no one's choice, as when a preset changed between two runs.
    for namesakes in _grouped(entrants, "algorithm", "task"):
        for entrant in namesakes:
            entrant.shown |= _differing(namesakes)
    for pooled in _grouped(entrants, "algorithm", "task"):
        if (
            len({(e.runs.manifest["eval_seed"], e.runs.manifest["eval_episodes"]) for e in pooled})
            > 1
        ):
            notes.append(
                f"{pooled[0].algorithm} on {pooled[0].task} pools runs whose eval_seed or "
                "eval_episodes differ."
            )
    for same in _grouped(entrants, "algorithm"):
        chosen = set().union(*(entrant.chosen for entrant in same))
        names = [n for n in sorted(_differing(same) & chosen) if not n.startswith((ENV, "own_"))]
        if names:
            notes.append(f"{same[0].algorithm} differs from task to task in: {', '.join(names)}.")
    _note_code(entrants, notes)
    return entrants
