"""A search's directory. Replacing search.json commits progress, and the tables follow from it."""

import collections
import dataclasses
import math
import os
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shoal.agents.experiment.common import files, parsing
from shoal.agents.experiment.config import sweeps
from shoal.agents.experiment.storage import checkpoints, manifests, migrations, schema, tensorboard
from shoal.agents.experiment.storage.csv_logs import CsvLog
from shoal.agents.experiment.storage.writer import EVAL, EVAL_COLUMNS, TRAIN, TRAIN_COLUMNS
from shoal.agents.experiment.tuning.methods import BASELINE, Result, optuna_study
from shoal.agents.experiment.tuning.setups import Setup
from shoal.agents.experiment.tuning.trials import DiskStore, Paused, RunProgress, Trial
from shoal.blocks.errors import InputError

NAME, TRIALS, FINALISTS, BEST = "search.json", "trials.csv", "finalists.csv", "best.flags"
RETEST, POLICY, SCHEDULE, LINEAGE = "retest", "best.safetensors", "schedule.csv", "lineage.csv"

_FIRST_FILES = (TRIALS, TRAIN, EVAL, optuna_study.FILE)
_LATER_FILES = (FINALISTS, BEST, RETEST, POLICY, SCHEDULE, LINEAGE, checkpoints.FOLDER)
_TRIAL_COLUMNS = ("trial", "status", "steps", "score")
_SCHEMA = schema.keys(id=str, arguments=dict, batches=list, finalists=list, fingerprint=str)


def check_free(path: Path) -> None:
    """Raises `InputError` if starting a search there could lose anything."""
    for name in (NAME, manifests.NAME, *_FIRST_FILES, *_LATER_FILES, tensorboard.FOLDER):
        if os.path.lexists(path / name):
            hint = " Add --resume to resume it." if name == NAME else ""
            raise InputError(f"{path} already holds {name}, which is not overwritten.{hint}")


def read(path: Path) -> dict[str, Any]:
    """Reads search.json, in today's format. Raises `InputError` if it is damaged."""
    source = path / NAME
    saved = schema.read(source.read_bytes(), _SCHEMA, source, "a search")
    fingerprint = saved.pop("fingerprint")
    schema.check_fingerprint(saved, fingerprint, source)
    return migrations.search(saved)


def result(entry: Mapping[str, Any]) -> Result:
    """Parses a trial of a batch, or a finalist, in search.json."""
    settings = {name: files.from_plain(value) for name, value in entry["settings"].items()}
    score = float(np.mean([*map(float, entry.get("scores") or [entry["score"]])]))
    return Result(entry["trial"], settings, entry["steps"], entry["status"], score, entry["parent"])


class SearchRecord:
    """All that a search has found, in a directory that this process has locked.

    Attributes:
      path: the directory.
      id: a name that no other search has.
      batches: the results of each batch.
      trials: the latest of each trial, by its number. Pruned and invalid ones have those statuses.
      pending: how far each run of the unfinished batch has got, by its number in the logs.
      training: the trials' train.csv.
      evaluations: their eval.csv.
    """

    def __init__(self, path: Path, setup: Setup, saved: dict[str, Any] | None) -> None:
        new = {"format_version": schema.FORMAT_VERSION, "id": uuid.uuid4().hex}
        self._saved: dict[str, Any] = saved or new | {"batches": [], "finalists": []}
        self._saved |= {"arguments": setup.arguments, "jax_modes": setup.jax_modes}
        self.path, self._root, self._setup = path, path.absolute(), setup
        self.id = self._saved["id"]
        self.batches: list[list[Result]] = []
        self.trials: dict[int, Trial] = {}
        pending: Any = self._saved.pop("pending", {"seconds": 0, "proposals": [], "runs": []})
        self.pending = {number: RunProgress(*fields) for number, *fields in pending["runs"]}
        self._proposals, self._logs_agree = dict(pending["proposals"]), False
        self._batch_began = time.perf_counter() - pending["seconds"]
        self.training = CsvLog(self._root / TRAIN, TRAIN_COLUMNS)
        self.training.keep_added_columns()
        self.evaluations = CsvLog(
            self._root / EVAL, (*EVAL_COLUMNS, *setup.example.groups[0].metrics)
        )
        setup.trainer.store = DiskStore(path)

    def _runs(self, trial: int) -> range:
        seeds = self._setup.run_options.seeds
        return range(trial * seeds, (trial + 1) * seeds)

    def _forget_pending(self, trials: Iterable[int]) -> None:
        for trial in trials:
            self._proposals.pop(trial, None)
            for run in self._runs(trial):
                self.pending.pop(run, None)

    def _result(self, entry: Mapping[str, Any]) -> Result:
        return result(entry)._replace(settings=self._setup.example.schema.values(entry["settings"]))

    def _load_batch(self, batch: Mapping[str, Any]) -> list[Result]:
        results = [*map(self._result, batch["trials"])]
        for entry, r in zip(batch["trials"], results, strict=True):
            paused = entry["paused"] and Paused(self._setup.trainer, r.settings, entry["paused"])
            scores = tuple(map(float, entry["scores"]))
            self.trials[r.trial] = Trial(r.settings, r.steps, r.status, scores, paused)
        self.batches.append(results)
        return results

    def replay(self) -> Iterator[list[Result]]:
        """Yields the results of each batch so far."""
        return map(self._load_batch, self._saved["batches"])

    def begin_batch(self, proposals: Mapping[int, Any]) -> None:
        """Drops what is pending for other proposals, and rows of logs that are not committed."""
        proposals = files.plain(dict(proposals))
        changed = [n for n, new in proposals.items() if self._proposals.get(n, new) != new]
        self._forget_pending(changed)
        self._proposals |= proposals
        if changed or not self._logs_agree:
            # A paused trial that is then found invalid has 0 steps, and keeps its rows.
            results = (r for batch in self.batches for r in batch if r.steps)
            steps = {run: r.steps for r in results for run in self._runs(r.trial)}
            trained, evaluated = (collections.defaultdict(int, steps) for _ in range(2))
            for run, progress in self.pending.items():
                trained[run] = progress.step
                evaluated[run] = max(evaluated[run], progress.step - (progress.score is None))
            self.training.roll_back(trained)
            self.evaluations.roll_back(evaluated)
            tensorboard.roll_back(self._root, trained, evaluated)
            self._logs_agree = True

    def commit(self) -> None:
        """Commits the pending runs and their logs."""
        for log in (self.training, self.evaluations):
            files.fsync(log.path)
        self.save()
        self.delete_unused_states()

    def end_batch(
        self, trials: Mapping[int, Trial], parents: Mapping[int, int | None]
    ) -> list[Result]:
        """Commits a batch, and returns its results as `replay` would."""
        entries = [
            {"trial": number, "settings": t.settings, "steps": t.steps, "status": t.status}
            | {"scores": t.scores, "paused": t.paused and t.paused.states}
            | {"parent": parents[number]}
            for number, t in trials.items()
        ]
        began, self._batch_began = self._batch_began, time.perf_counter()
        batch = files.plain({"seconds": self._batch_began - began, "trials": entries})
        self._saved["batches"].append(batch)
        self._forget_pending(trials)
        self.save()
        return self._load_batch(batch)

    def save(self) -> None:
        saved = dict(self._saved)
        if runs := [[number, *progress] for number, progress in self.pending.items()]:
            seconds, proposals = time.perf_counter() - self._batch_began, [*self._proposals.items()]
            saved["pending"] = {"seconds": seconds, "proposals": proposals, "runs": runs}
        saved["fingerprint"] = schema.fingerprint(saved)
        files.replace(self._root / NAME, files.as_json(saved))

    def reopen(self, name: str) -> None:
        """Forgets the finalists, for more trials. Their files move to a new folder of that name."""
        present = [n for n in (BEST, FINALISTS, RETEST) if (self._root / n).exists()]
        folder = self._root / name
        while any((folder / n).exists() for n in present):  # An earlier try was killed.
            folder = folder.with_name(f"{folder.name}-again")
        for n in present:
            folder.mkdir(exist_ok=True)
            (self._root / n).rename(folder / n)
        self._saved["finalists"] = []
        for key in ("winner", "best"):
            self._saved.pop(key, None)

    def discard_if_unused(self) -> None:
        """Removes what was written if no trial has trained, so that the path can be used again."""
        if not (self._saved["batches"] or any(run.step for run in self.pending.values())):
            shutil.rmtree(self._root / tensorboard.FOLDER, ignore_errors=True)
            for name in (*_FIRST_FILES, NAME):
                (self._root / name).unlink(missing_ok=True)

    def prune(self, numbers: Iterable[int]) -> None:
        """Marks some trials as pruned, if they are paused."""
        for number in numbers:
            if number in self.trials and self.trials[number].status == "paused":
                pruned = dataclasses.replace(self.trials[number], status="pruned", paused=None)
                self.trials[number] = pruned

    def write_table(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        """Writes rows that have some columns of their own, and then the searched settings."""
        rows = list(rows)
        first = rows[0] if rows else _TRIAL_COLUMNS
        header = [*dict.fromkeys([*first, *self._setup.problem.space])]
        cells = ([*map(row.get, header)] for row in rows)
        files.replace(self._root / name, files.as_csv([header, *cells]))

    def write_trials(self) -> None:
        """Writes trials.csv, and deletes the states that no trial needs."""
        rows = (
            dict(zip(_TRIAL_COLUMNS, (n, t.status, t.steps, t.score), strict=True)) | t.settings
            for n, t in sorted(self.trials.items())
        )
        self.write_table(TRIALS, rows)
        self.delete_unused_states()

    def _checkpoints(self, others: Iterable[Trial] = ()) -> set[str]:
        trials = (trial.paused for trial in (*self.trials.values(), *others))
        handles = [handle for paused in trials if paused for handle in paused.states]
        handles += [handle for run in self.pending.values() for handle in (run.state, run.parent)]
        return {handle["checkpoint"] for handle in handles if handle}

    def delete_unused_states(self, others: Iterable[Trial] = ()) -> None:
        """Deletes the checkpoints that are not for `trials`, `pending` or some other trials."""
        checkpoints.prune(self._root, self._checkpoints(others))

    def check_states(self) -> None:
        """Raises `InputError` if the checkpoint of a paused trial or a pending run is missing."""
        if missing := self._checkpoints() - checkpoints.present(self._root):
            raise InputError(
                f"{self._root} cannot be resumed: {checkpoints.FOLDER}/{min(missing)} is missing, "
                "and unfinished trials need it. Nothing was changed. Put back an intact copy, or "
                "search again into another directory."
            )

    def _choose_finalists(self, candidates: Sequence[Result]) -> list[Result]:
        setup, baseline = self._setup, self._setup.baseline()
        # A schedule that ends on the baseline's values is still another schedule.
        is_schedule = setup.options.method == "pbt"
        same = None if baseline is None or is_schedule else parsing.label(setup.in_use(baseline))
        distinct: dict[str | None, Result] = {}
        for r in sorted(candidates, key=lambda r: -r.score):
            if len(distinct.keys() - {same}) < setup.options.finalists:
                distinct.setdefault(parsing.label(setup.in_use(r.settings)), r)
        score = distinct.pop(same).score if same in distinct else math.nan
        last = Result(BASELINE, baseline or {}, setup.problem.steps, "ok", score)
        return [*distinct.values(), *([] if baseline is None else [last])]

    def finalists(self, candidates: Sequence[Result] = ()) -> list[Result]:
        """Returns the best few that differ, and then the baseline.

        They are chosen once, because other processes may add to a study later.
        """
        if candidates and not self._saved["finalists"]:
            chosen = self._choose_finalists(candidates)
            self._saved["finalists"] = files.plain([finalist._asdict() for finalist in chosen])
            self.save()
        return [*map(self._result, self._saved["finalists"])]

    @property
    def winner(self) -> int:
        """The winner's place among `finalists`."""
        return self._saved["winner"]

    @property
    def best(self) -> Result:
        """The finalist whose settings are to be used. Only for `pbt` can that be another."""
        return self.finalists()[self._saved.get("best", self.winner)]

    def finish(self, winner: int, best: int) -> None:
        """Saves `winner` and `best` by trial number. The last file, best.flags, marks the end."""
        numbers = [finalist.trial for finalist in self.finalists()]
        self._saved |= {"winner": numbers.index(winner), "best": numbers.index(best)}
        self.save()
        arguments = self._setup.train_arguments(self.best.settings)
        settings = arguments.pop("settings").items()
        texts = ((name, sweeps.flag_text(name, value)) for name, value in settings)
        if "dataset" in arguments:
            arguments["dataset"] = ",".join(arguments["dataset"])
        flags = [*arguments.items(), *(("set", f"{name}={text}") for name, text in texts)]
        lines = (f"--{name}={parsing.quoted(str(value))}\n" for name, value in flags)
        files.replace(self._root / BEST, "".join(lines).encode())
