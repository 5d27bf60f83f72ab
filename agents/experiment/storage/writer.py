"""Writing a run directory.

Replacing the manifest is what commits progress. All that the manifest describes is on the disk
before then, and whatever else is found there on resuming is rolled back.
"""

import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from math import inf, nan
from pathlib import Path
from typing import Any

from shoal.agents.experiment.common import files, parsing
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.config.planning import Plan
from shoal.agents.experiment.storage import checkpoints, manifests, policy_files, tensorboard
from shoal.agents.experiment.storage.csv_logs import CsvLog
from shoal.blocks.errors import InputError
from shoal.blocks.types import PyTree

RUNS, TRAIN, EVAL, CURVES = "runs.csv", "train.csv", "eval.csv", "curves.png"
TIME, TIME_COLUMNS = "time.csv", ("run", "step", "wall_time", "steps_per_second")
TRAIN_COLUMNS = ("run", "step", "episodes", "return", "length")
EVAL_COLUMNS = ("run", "step", "episode", "return", "length", "cut")
UNFINISHED: Any = {"status": "running", "steps": 0, "eval_return": nan, "train_return": nan}

_FOLDERS = (policy_files.FOLDER, checkpoints.FOLDER, tensorboard.FOLDER)
_SECONDS_BETWEEN_SAVES = 30


def check_free(path: Path) -> None:
    """Raises `InputError` if starting an experiment there could lose anything."""
    if (path / manifests.NAME).exists():
        raise InputError(
            f"{path} already holds a run, which is not overwritten. Add --resume to resume it, or "
            "choose another directory."
        )
    for name in (manifests.NAME, RUNS, TRAIN, EVAL, TIME, CURVES, *_FOLDERS):
        if os.path.lexists(path / name):
            raise InputError(f"{path} already holds {name}, which is not overwritten.")


class Writer:
    """A run directory that this process has locked. Nothing is written until `begin`.

    Attributes:
      root: the directory.
      manifest: the manifest, with the progress that has been committed.
      outcomes: each run's entries of `UNFINISHED`, which `save` writes to runs.csv.
      training: train.csv, with the agent's `metrics` as columns.
      evaluations: eval.csv.
      times: time.csv.
      snapshots: each group's saved policies.
    """

    def __init__(
        self, path: Path, plan: Plan, manifest: dict[str, Any], metrics: Sequence[str]
    ) -> None:
        self.root, self._plan, self.manifest = path.absolute(), plan, manifest
        self.outcomes: list[dict[str, Any]] = [dict(UNFINISHED) for _ in range(plan.num_runs)]
        counts = manifest["rows"]
        self.training = CsvLog(self.root / TRAIN, (*TRAIN_COLUMNS, *metrics), counts[TRAIN])
        self.evaluations = CsvLog(
            self.root / EVAL, (*EVAL_COLUMNS, *plan.groups[0].metrics), counts[EVAL]
        )
        self.times = CsvLog(self.root / TIME, TIME_COLUMNS)
        self.snapshots, self._latest = (
            [
                policy_files.SnapshotFiles(self.root, group.number, manifest["fingerprint"], latest)
                for group in plan.groups
            ]
            for latest in (False, True)
        )
        self._unsynced: list[Path] = []
        self._saved_at = time.monotonic()

    def begin(self, outcomes: Sequence[dict[str, Any]] = ()) -> None:
        """Makes the files agree with the manifest, given the rows of any earlier runs.csv."""
        trained, evaluated = {}, {}
        for group in self._plan.groups:
            for part in manifests.progress(self.manifest, group.number):
                for run in group.runs[part.start : part.stop]:
                    # What is from step 0 counts as committed only together with a later step.
                    trained[run], evaluated[run] = part.step or -1, part.evaluated or -1
                    old = outcomes[run] if part.step else UNFINISHED
                    diverged = old["status"] == "diverged" and old["steps"] <= part.step
                    if diverged or part.evaluated == group.budget.steps:
                        self.outcomes[run] = {name: old[name] for name in UNFINISHED}
                    else:
                        self.outcomes[run]["steps"] = part.step
        if not (self.root / manifests.NAME).exists():
            self._write_manifest()
        self._prune()
        self.training.roll_back(trained)
        self.times.roll_back(trained)
        self.evaluations.roll_back(evaluated)
        for group in self._plan.groups:
            for snapshots in (self.snapshots[group.number], self._latest[group.number]):
                snapshots.roll_back([trained[run] for run in group.runs])
        tensorboard.roll_back(self.root, trained, evaluated)
        (self.root / CURVES).unlink(missing_ok=True)
        # The manifest goes first here: until it has the new budget, the old outcomes are final.
        self._write_manifest(rows=self._counts())
        self._write_outcomes()

    def _counts(self) -> dict[str, int]:
        return {TRAIN: self.training.count, EVAL: self.evaluations.count}

    def _write_manifest(self, **changes: Any) -> None:
        files.replace(self.root / manifests.NAME, files.as_json(self.manifest | changes))
        self.manifest = self.manifest | changes

    def _write_outcomes(self) -> None:
        plan, self._saved_at, varying = self._plan, time.monotonic(), self._plan.choices.varying

        def cell(value: Any) -> Any:
            is_long = isinstance(value, tuple) and parsing.brief(value) != parsing.text(value)
            return parsing.brief(value) if is_long else value

        header = ["run", "seed", "status", "steps", *varying]
        rows = [
            [run, plan.seed(run), outcome["status"], outcome["steps"]]
            + [cell(plan.configuration(run).values[name]) for name in varying]
            + [outcome["eval_return"], outcome["train_return"], run // plan.options.seeds]
            for run, outcome in enumerate(self.outcomes)
        ]
        header += ["eval_return", "train_return", "configuration"]
        files.replace(self.root / RUNS, files.as_csv([header, *rows]))

    def save(self, only_if_stale: bool = False) -> None:
        """Writes runs.csv and the timers, so that a kill leaves nearly current files."""
        if not only_if_stale or time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._write_outcomes()
            self._write_manifest()

    def add_snapshots(self, group: int, rows: range, step: int, params: Iterable[PyTree]) -> None:
        """Saves the policy params of each of some rows."""
        self._unsynced += self.snapshots[group].write(step, rows.start, params)

    def add_latest(self, group: int, rows: range, step: int, params: Iterable[PyTree]) -> None:
        """Saves some rows' latest policy params. The ones before stay, for whoever is reading."""
        latest = self._latest[group]
        before = max(latest.steps(rows.start), default=0)
        for path in latest.write(step, rows.start, params):
            files.fsync(path)
        latest.delete_before(before, rows)
        self.save()

    def states(self, group: int, rows: range) -> Iterator[Arrays]:
        """Yields the state of each of some rows, from their last checkpoints."""
        for part in manifests.within(manifests.progress(self.manifest, group), rows):
            folder = self.root / checkpoints.FOLDER / str(part.checkpoint)
            yield from checkpoints.read(folder, part.rows)

    def commit(
        self, group: int, rows: range, step: int, evaluated: int, states: Iterable[Arrays] | None
    ) -> None:
        """Commits these runs' progress to disk. Writes a checkpoint unless this step has one.

        With no `states`, the runs cannot be trained further, and their checkpoints are deleted.
        """
        ranges = manifests.progress(self.manifest, group)
        changes: dict[str, Any] = {"step": step, "evaluated": evaluated}
        if states is None:
            changes |= {"checkpoint": None, "sha256": None}
        elif manifests.within(ranges, rows)[0].step < step:
            name = checkpoints.name_for(group, step, rows)
            digest = checkpoints.write(self.root / checkpoints.FOLDER / name, rows.start, states)
            changes |= {"checkpoint": name, "sha256": digest}
        written = [self.training.path, self.evaluations.path, self.times.path, *self._unsynced]
        for path in (*written, *{path.parent for path in written}):
            files.fsync(path)
        self._unsynced, groups = [], list(self.manifest["groups"])
        progress = [part._asdict() for part in manifests.update(ranges, rows, **changes)]
        groups[group] = groups[group] | {"progress": progress}
        if evaluated == self._plan.groups[group].budget.steps:
            self._latest[group].delete_before(inf, rows)
            (self.root / CURVES).unlink(missing_ok=True)  # It would pass for the final curves.
        self._write_outcomes()
        self._write_manifest(groups=groups, rows=self._counts())
        self._prune()

    def _prune(self) -> None:
        parts = (part for group in self.manifest["groups"] for part in group["progress"])
        checkpoints.prune(self.root, (part["checkpoint"] for part in parts))

    def discard_if_unused(self) -> bool:
        """Removes what was written if no run took a step, so that the path can be used again."""
        if any(outcome["steps"] for outcome in self.outcomes):
            return False
        for folder in _FOLDERS:
            shutil.rmtree(self.root / folder, ignore_errors=True)
        for name in (RUNS, TRAIN, EVAL, TIME, manifests.NAME):
            (self.root / name).unlink(missing_ok=True)
        return True
