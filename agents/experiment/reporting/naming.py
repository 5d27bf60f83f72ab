"""Naming the algorithm and the task of each configuration in some run directories.

Runs with one name on one task are pooled as seeds. So the names must tell apart any two
configurations that differ, and yet match across tasks whose presets differ.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from shoal.agents.experiment import parsing
from shoal.agents.experiment.configurations import ENV
from shoal.agents.experiment.runs import Runs


@dataclasses.dataclass
class Entrant:
    """The runs of one configuration.

    Attributes:
      runs: those runs.
      stem: the agent's name, or the user's label for the directory.
      task: the env's name, with the env settings that were set for all runs.
      facts: all that could make its scores differ from another's.
      chosen: the names of the facts that the user chose.
      shown: the names of those that go into its algorithm's name.
    """

    runs: Runs
    stem: str
    task: str
    facts: dict[str, Any]
    chosen: set[str]
    shown: set[str]

    @property
    def algorithm(self) -> str:
        return _named(self.stem, {n: v for n, v in self.facts.items() if n in self.shown})


def _named(stem: str, values: dict[str, Any]) -> str:
    return f"{stem} ({parsing.label(values)})" if values else stem


def _entrants(label: str | None, runs: Runs) -> Iterable[Entrant]:
    manifest, table = runs.manifest, runs.table
    conditions = {
        "agent": manifest["agent"],
        **{name: manifest[name] for name in ("preset", "steps", "eval_actions", "eval_max_steps")},
        "measure": runs.measure,
        # Code is not saved, so two directories' own networks cannot be known to be the same.
        **{f"own_{part}": runs.path.resolve().name for part in manifest["own_parts"]},
    }
    for _, rows in table.groupby("configuration"):
        members = runs[rows.index.to_numpy()]
        settings = members[0].settings
        of_task = {n: settings[n] for n in sorted(manifest["given"]) if n.startswith(ENV)}
        yield Entrant(
            members,
            label or manifest["agent"],
            _named(manifest["env"], of_task),
            settings | conditions,
            {*manifest["given"], *manifest["varying"], *conditions},
            set(manifest["varying"]),
        )


def _differing(entrants: Sequence[Entrant]) -> set[str]:
    names = {name for entrant in entrants for name in entrant.facts}
    return {n for n in names if len({repr(entrant.facts.get(n)) for entrant in entrants}) > 1}


def _grouped(entrants: Sequence[Entrant], *by: str) -> Iterable[list[Entrant]]:
    groups: dict[Any, list[Entrant]] = {}
    for entrant in entrants:
        groups.setdefault(tuple(getattr(entrant, name) for name in by), []).append(entrant)
    return groups.values()


def name(directories: Sequence[tuple[str | None, Runs]], notes: list[str]) -> list[Entrant]:
    """The configurations of some directories, each with an optional label, named."""
    entrants = [entrant for label, runs in directories for entrant in _entrants(label, runs)]
    for family in _grouped(entrants, "stem"):
        telling = set().union(*map(_differing, _grouped(family, "task")))
        for entrant in family:
            entrant.shown |= telling & entrant.chosen
    # What is left differs by no one's choice, as when a preset changed between two runs.
    for namesakes in _grouped(entrants, "algorithm", "task"):
        for entrant in namesakes:
            entrant.shown |= _differing(namesakes)
    for same in _grouped(entrants, "algorithm"):
        chosen = set().union(*(entrant.chosen for entrant in same))
        names = [n for n in sorted(_differing(same) & chosen) if not n.startswith((ENV, "own_"))]
        if names:
            notes.append(f"{same[0].algorithm} differs from task to task in: {', '.join(names)}.")
    return entrants
