"""A search's directory. search.json is replaced after each batch, and the tables follow from it."""

import dataclasses
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shoal.agents.experiment import parsing
from shoal.agents.experiment.searching import shelves, studies
from shoal.agents.experiment.searching.methods import Result
from shoal.agents.experiment.searching.setups import Setup
from shoal.agents.experiment.searching.trials import Paused, Trial
from shoal.agents.experiment.storage import checkpoints, files, manifests, migrations, schema
from shoal.blocks.errors import InputError

NAME, TRIALS, FINALISTS, BEST = "search.json", "trials.csv", "finalists.csv", "best.flags"
RETEST, POLICY, SCHEDULE, LINEAGE = "retest", "best.safetensors", "schedule.csv", "lineage.csv"

_CONTENTS = (
    *(TRIALS, FINALISTS, BEST, RETEST, POLICY, SCHEDULE, LINEAGE),
    *(studies.FILE, checkpoints.FOLDER, manifests.NAME),
)
_TRIAL_COLUMNS = ("trial", "status", "steps", "score")
_FORM = {"id": str, "arguments": dict, "batches": list, "finalists": list, "fingerprint": str}


def check_free(path: Path) -> None:
    """Raises `InputError` if starting a search there could lose anything."""
    for name in (NAME, *_CONTENTS):
        if os.path.lexists(path / name):
            hint = " Add --resume to go on with it." if name == NAME else ""
            raise InputError(f"{path} already holds {name}, which is not overwritten.{hint}")


def read(path: Path) -> dict[str, Any]:
    """search.json, if it is sound."""
    source = path / NAME
    saved = schema.read(source.read_bytes(), _FORM, source, "a search")
    fingerprint = saved.pop("fingerprint")
    schema.check_fingerprint(saved, fingerprint, source)
    return migrations.search(saved)


class Journal:
    """All that a search has found.

    Attributes:
      path: its directory, which this process has claimed.
      id: a name that no other search has.
      batches: the results of each.
      shelf: where paused states are.
      trials: the latest of each, by its number. Pruned and invalid ones have those statuses.
    """

    def __init__(self, path: Path, setup: Setup, saved: dict[str, Any] | None) -> None:
        blank = {"format_version": schema.FORMAT_VERSION, "id": uuid.uuid4().hex}
        self._saved: dict[str, Any] = saved or blank | {"batches": [], "finalists": []}
        self._saved["arguments"] = setup.described
        self.path, self._setup = path, setup
        self.id = str(self._saved["id"])
        self.batches: list[list[Result]] = []
        self.trials: dict[int, Trial] = {}
        setup.scorer.shelf = self.shelf = shelves.OnDisk(path)

    def _take(self, batch: Mapping[str, Any]) -> list[Result]:
        results = []
        for one in batch["trials"]:
            settings = self._setup.example.menu.values(one["settings"])
            paused = one["paused"] and Paused(self._setup.scorer, settings, one["paused"])
            scores = tuple(map(float, one["scores"]))
            self.trials[one["trial"]] = trial = Trial(
                settings, one["steps"], one["status"], scores, paused
            )
            results.append(
                Result(
                    one["trial"], settings, trial.steps, trial.status, trial.score, one["parent"]
                )
            )
        self.batches.append(results)
        return results

    def replay(self) -> Iterator[list[Result]]:
        """The results of each batch so far."""
        return map(self._take, self._saved["batches"])

    def add(
        self, trials: Mapping[int, Trial], parents: Mapping[int, int | None], seconds: float
    ) -> list[Result]:
        """Makes a batch's results last, and gives them as `replay` would."""
        stored = [
            {"trial": number, "settings": one.settings, "steps": one.steps, "status": one.status}
            | {
                "scores": one.scores,
                "paused": one.paused and one.paused.tickets,
                "parent": parents[number],
            }
            for number, one in trials.items()
        ]
        self._saved["batches"].append(files.plain({"seconds": seconds, "trials": stored}))
        self.save()
        return self._take(self._saved["batches"][-1])

    def save(self) -> None:
        fingerprint = schema.fingerprint(self._saved)
        files.replace(self.path / NAME, files.as_json(self._saved | {"fingerprint": fingerprint}))

    def discard_if_unused(self) -> None:
        """Removes what was written if no trial has trained, so that the path can be used again."""
        for name in () if self._saved["batches"] else (TRIALS, studies.FILE, NAME):
            (self.path / name).unlink(missing_ok=True)

    def prune(self, numbers: Iterable[int]) -> None:
        """Marks those of some trials that are paused."""
        for number in numbers:
            if number in self.trials and self.trials[number].status == "paused":
                pruned = dataclasses.replace(self.trials[number], status="pruned", paused=None)
                self.trials[number] = pruned

    def write_table(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Writes rows that have some columns of their own, and then the searched settings."""
        listed, names = list(rows), list(self._setup.problem.space)
        header = dict.fromkeys([*(listed[0] if listed else _TRIAL_COLUMNS), *names])
        files.replace(
            self.path / name,
            files.as_csv([[*header], *([*map(row.get, header)] for row in listed)]),
        )

    def tidy(self, also: Iterable[Trial] = ()) -> None:
        """Brings trials.csv up to date, and deletes the states of all but these and `trials`."""
        rows = (
            dict(zip(_TRIAL_COLUMNS, (n, one.status, one.steps, one.score), strict=True))
            | one.settings
            for n, one in sorted(self.trials.items())
        )
        self.write_table(TRIALS, rows)
        paused = (one.paused for one in (*self.trials.values(), *also))
        self.shelf.keep_only(ticket for one in paused if one for ticket in one.tickets)

    def finalists(self, candidates: Sequence[Result]) -> list[Result]:
        """The best few that differ, chosen once: other processes may add to a study later."""
        if not self._saved["finalists"]:
            distinct: dict[str, Result] = {}
            for one in sorted(candidates, key=lambda one: -one.score):
                if len(distinct) < self._setup.described["finalists"]:
                    distinct.setdefault(parsing.label(self._setup.in_use(one.settings)), one)
            self._saved["finalists"] = files.plain([one._asdict() for one in distinct.values()])
            self.save()
        parse = self._setup.example.menu.values
        return [
            Result(**one | {"settings": parse(one["settings"])}) for one in self._saved["finalists"]
        ]

    @property
    def winner(self) -> int:
        """The winner's place among `finalists`. Setting it saves."""
        return self._saved["winner"]

    @winner.setter
    def winner(self, place: int) -> None:
        self._saved["winner"] = place
        self.save()

    def write_best(self, settings: Mapping[str, Any]) -> None:
        """Writes the flagfile for `shoal-train`. It is the last file, so it marks the end."""
        flags = [
            (name, self._setup.described[name]) for name in ("agent", "env", "steps", "preset")
        ]
        flags += [("set", f"{name}={parsing.text(value)}") for name, value in settings.items()]
        texts = ((name, str(value)) for name, value in flags)
        lines = (f'--{n}="{v}"\n' if re.search(r"\s", v) else f"--{n}={v}\n" for n, v in texts)
        files.replace(self.path / BEST, "".join(lines).encode())
