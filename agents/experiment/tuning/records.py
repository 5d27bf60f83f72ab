"""A search's directory. search.json is replaced after each batch, and the tables follow from it."""

import dataclasses
import math
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shoal.agents.experiment.common import files, parsing
from shoal.agents.experiment.storage import checkpoints, manifests, migrations, schema
from shoal.agents.experiment.tuning import optuna_method, shelves
from shoal.agents.experiment.tuning.methods import BASELINE, Result
from shoal.agents.experiment.tuning.setups import Setup
from shoal.agents.experiment.tuning.trials import Paused, Trial
from shoal.blocks.errors import InputError

NAME, TRIALS, FINALISTS, BEST = "search.json", "trials.csv", "finalists.csv", "best.flags"
RETEST, POLICY, SCHEDULE, LINEAGE = "retest", "best.safetensors", "schedule.csv", "lineage.csv"

_CONTENTS = (
    *(TRIALS, FINALISTS, BEST, RETEST, POLICY, SCHEDULE, LINEAGE),
    *(optuna_method.FILE, checkpoints.FOLDER, manifests.NAME),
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
    saved = schema.read(source.read_bytes(), dict, source, "a search")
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
        self._saved |= {"arguments": setup.described, "jax_modes": setup.jax_modes}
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
        for name in () if self._saved["batches"] else (TRIALS, optuna_method.FILE, NAME):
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
        self.shelf.keep_only(self.tickets(also))

    def tickets(self, also: Iterable[Trial] = ()) -> list[Any]:
        """Those of the paused states of `trials` and of some others."""
        paused = (one.paused for one in (*self.trials.values(), *also))
        return [ticket for one in paused if one for ticket in one.tickets]

    def _choose_finalists(self, candidates: Sequence[Result]) -> list[Result]:
        setup, own = self._setup, self._setup.described

        def label(settings: Mapping[str, Any]) -> str:
            return parsing.label(setup.in_use(settings))

        had = setup.baseline()
        # A schedule that ends on the baseline's values is still another schedule.
        same = None if had is None or own["method"] == "pbt" else label(had)
        distinct: dict[str | None, Result] = {}
        for one in sorted(candidates, key=lambda one: -one.score):
            if len(distinct.keys() - {same}) < own["finalists"]:
                distinct.setdefault(label(one.settings), one)
        score = distinct.pop(same).score if same in distinct else math.nan
        baseline = [] if had is None else [Result(BASELINE, had, own["steps"], "ok", score)]
        return [*distinct.values(), *baseline]

    def finalists(self, candidates: Sequence[Result]) -> list[Result]:
        """The best few that differ, and then the baseline.

        They are chosen once: other processes may add to a study later.
        """
        if candidates and not self._saved["finalists"]:
            chosen = self._choose_finalists(candidates)
            self._saved["finalists"] = files.plain([one._asdict() for one in chosen])
            self.save()
        parse = self._setup.example.menu.values
        return [
            Result(**one | {"settings": parse(one["settings"]), "score": float(one["score"])})
            for one in self._saved["finalists"]
        ]

    @property
    def winner(self) -> int:
        """The winner's place among `finalists`."""
        return self._saved["winner"]

    @property
    def best(self) -> Result:
        """The finalist whose settings are to be used. Only for `pbt` can that be another."""
        return self.finalists(())[self._saved.get("best", self.winner)]

    def finish(self, winner: int, best: int) -> None:
        """Saves `winner` and `best` by trial number. The last file, best.flags, marks the end."""
        numbers = [one.trial for one in self.finalists(())]
        self._saved |= {"winner": numbers.index(winner), "best": numbers.index(best)}
        self.save()
        request = self._setup.after(self.best.settings)
        settings = request.pop("settings").items()
        flags = [*request.items(), *(("set", f"{n}={parsing.text(v)}") for n, v in settings)]
        lines = (f"--{name}={parsing.quoted(str(value))}\n" for name, value in flags)
        files.replace(self.path / BEST, "".join(lines).encode())
