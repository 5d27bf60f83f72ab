"""Writing a run directory.

Replacing the manifest is the one act that makes progress count. All that it speaks of is on the
disk before then, and whatever else is found there on resuming is rolled back.
"""

import contextlib
import math
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.agents.experiment.common import files
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.storage import checkpoints, manifests, policy_files, tensorboard
from shoal.agents.experiment.storage.csv_logs import LogFile
from shoal.blocks.errors import InputError
from shoal.blocks.types import PyTree

if TYPE_CHECKING:
    from shoal.agents.experiment.config.planning import Plan

RUNS, TRAIN, EVAL, CURVES = "runs.csv", "train.csv", "eval.csv", "curves.png"
CONTENTS = (
    *(manifests.NAME, RUNS, TRAIN, EVAL, CURVES),
    *(policy_files.FOLDER, checkpoints.FOLDER, tensorboard.FOLDER),
)
TRAIN_COLUMNS = ("run", "step", "episodes", "return", "length")
EVAL_COLUMNS = ("run", "step", "episode", "return", "length", "cut")
UNFINISHED = {"status": "running", "steps": 0, "eval_return": math.nan, "train_return": math.nan}

_SECONDS_BETWEEN_SAVES = 30


class Directory:
    """A run directory while it is being written.

    Attributes:
      outcomes: each run's entries of `UNFINISHED`, until `save`.
      training: train.csv.
      evaluations: eval.csv.
      snapshots: each group's saved policies.
    """

    def __init__(
        self, path: Path, plan: "Plan", manifest: dict[str, Any], metrics: Sequence[str]
    ) -> None:
        """Writes nothing until `begin`.

        Args:
          path: a directory that this process has claimed.
          plan: the experiment.
          manifest: its description, with the progress to go on from.
          metrics: the agent's columns of train.csv.
        """
        self._root, self._plan, self._manifest = path.absolute(), plan, manifest
        self.outcomes: list[dict[str, Any]] = [dict(UNFINISHED) for _ in range(plan.num_runs)]
        counts = manifest["rows"]
        self.training = LogFile(self._root / TRAIN, (*TRAIN_COLUMNS, *metrics), counts[TRAIN])
        self.evaluations = LogFile(self._root / EVAL, EVAL_COLUMNS, counts[EVAL])
        self.snapshots = [
            policy_files.SnapshotFiles(self._root, group.number, manifest["fingerprint"])
            for group in plan.groups
        ]
        self._unsynced: list[Path] = []
        self._saved_at = time.monotonic()

    def spans(self, group: int) -> list[manifests.Span]:
        """How far a group's runs have got for good."""
        return manifests.spans(self._manifest, group)

    def begin(self, outcomes: Sequence[dict[str, Any]] = ()) -> None:
        """Makes the files say what the manifest says, given the rows of any earlier runs.csv."""
        trained, evaluated = [0] * len(self.outcomes), [0] * len(self.outcomes)
        for group in self._plan.groups:
            for span in self.spans(group.number):
                for run in group.runs[span.start : span.stop] if span.step else ():
                    trained[run], evaluated[run] = span.step, span.evaluated
                    old = outcomes[run]
                    lost = old["status"] == "diverged" and old["steps"] <= span.step
                    if lost or span.evaluated == group.budget.steps:
                        self.outcomes[run] = {name: old[name] for name in UNFINISHED}
                    else:
                        self.outcomes[run]["steps"] = span.step
        if not (self._root / manifests.NAME).exists():
            self._write_manifest(self._manifest)
        self._prune()
        self.training.roll_back(trained)
        self.evaluations.roll_back(evaluated)
        for group, own in zip(self._plan.groups, self.snapshots, strict=True):
            own.roll_back([trained[run] for run in group.runs])
        tensorboard.roll_back(self._root, trained, evaluated)
        (self._root / CURVES).unlink(missing_ok=True)
        # The manifest goes first here: until it has the new budget, the old outcomes are final.
        self._write_manifest(self._manifest | {"rows": self._counts()})
        self._write_outcomes()

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Adds the time that a block takes to one of the manifest's timers."""
        start = time.perf_counter()
        try:
            yield
        finally:
            self._manifest["timing"][name] += time.perf_counter() - start

    def add_seconds(self, seconds: Mapping[str, float]) -> None:
        """Adds to timers that only some experiments have."""
        timing = self._manifest["timing"]
        timing.update({name: timing.get(name, 0.0) + more for name, more in seconds.items()})

    def _counts(self) -> dict[str, int]:
        return {TRAIN: self.training.count, EVAL: self.evaluations.count}

    def _write_manifest(self, manifest: dict[str, Any]) -> None:
        files.replace(self._root / manifests.NAME, files.as_json(manifest))
        self._manifest = manifest

    def _write_outcomes(self) -> None:
        plan, self._saved_at = self._plan, time.monotonic()
        rows = [
            {"run": run, "seed": plan.seed(run), "status": outcome["status"]}
            | {"steps": outcome["steps"], **plan.varying(run)}
            | {name: outcome[name] for name in ("eval_return", "train_return")}
            | {"configuration": run // len(plan.seeds)}
            for run, outcome in enumerate(self.outcomes)
        ]
        files.replace(self._root / RUNS, files.as_csv([[*rows[0]], *([*r.values()] for r in rows)]))

    def save(self) -> None:
        """Brings runs.csv and the timers up to date."""
        self._write_outcomes()
        self._write_manifest(self._manifest)

    def save_if_stale(self) -> None:
        """Saves now and then, so that a run that is killed leaves nearly current files."""
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.save()

    def add_snapshot(self, group: int, rows: range, step: int, params: Iterable[PyTree]) -> None:
        """Saves the policy params of each of some rows."""
        self._unsynced += self.snapshots[group].write(step, rows.start, params)

    def states(self, group: int, rows: range) -> Iterator[Arrays]:
        """The state of each of some rows, from their last checkpoints."""
        for span in manifests.within(self.spans(group), rows):
            folder = self._root / checkpoints.FOLDER / str(span.checkpoint)
            yield from checkpoints.read(folder, span.rows)

    def commit(
        self, group: int, rows: range, step: int, evaluated: int, states: Iterable[Arrays] | None
    ) -> None:
        """Makes some rows' progress last, with their states, which are taken only if they are new.

        With no states, the rows can go no further, and their earlier checkpoints are deleted.
        """
        spans = self.spans(group)
        changes: dict[str, Any] = {"step": step, "evaluated": evaluated}
        if states is None:
            changes |= {"checkpoint": None, "sha256": None}
        elif manifests.within(spans, rows)[0].step < step:
            name = checkpoints.name_for(group, step, rows)
            digest = checkpoints.write(self._root / checkpoints.FOLDER / name, rows.start, states)
            changes |= {"checkpoint": name, "sha256": digest}
        written = [self.training.path, self.evaluations.path, *self._unsynced]
        for path in (*written, *{path.parent for path in written}):
            files.fsync(path)
        self._unsynced = []
        groups = list(self._manifest["groups"])
        progress = [span._asdict() for span in manifests.mark(spans, rows, **changes)]
        groups[group] = groups[group] | {"progress": progress}
        self._write_outcomes()
        self._write_manifest(self._manifest | {"groups": groups, "rows": self._counts()})
        self._prune()

    def _prune(self) -> None:
        spans = (span for group in self._manifest["groups"] for span in group["progress"])
        checkpoints.prune(self._root, (span["checkpoint"] for span in spans))

    def discard_if_unused(self) -> bool:
        """Removes what was written if no run took a step, so that the path can be used again."""
        if any(outcome["steps"] for outcome in self.outcomes):
            return False
        shutil.rmtree(self._root / tensorboard.FOLDER, ignore_errors=True)
        for name in (RUNS, TRAIN, EVAL, manifests.NAME):
            (self._root / name).unlink(missing_ok=True)
        return True


def check_free(path: Path) -> None:
    """Raises `InputError` if starting an experiment there could lose anything."""
    if (path / manifests.NAME).exists():
        raise InputError(
            f"{path} already holds a run, which is not overwritten. Add --resume to go on with "
            "it, or choose another directory."
        )
    for name in CONTENTS:
        if os.path.lexists(path / name):
            raise InputError(f"{path} already holds {name}, which is not overwritten.")
