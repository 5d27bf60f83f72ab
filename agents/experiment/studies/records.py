"""A study's directory: its jobs, which of their runs have been trained, and which are left.

study.json says which runs are wanted. A job's folder holds run directories, its parts, and
parts.json says which runs are in each. So a larger study needs only new parts.
"""

import collections
import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shoal.agents.experiment.common import files
from shoal.agents.experiment.results.runs import Runs, final_scores, load, measured
from shoal.agents.experiment.storage import manifests, schema, writer
from shoal.agents.experiment.studies import selection
from shoal.agents.experiment.studies.design import FIRST_TUNING_SEED
from shoal.blocks import objectives
from shoal.blocks.errors import InputError

NAME, JOBS, REPORT, EARLIER, SLURM = "study.json", "jobs", "report", "earlier-reports", "slurm"
TUNING, FINAL = STAGES = ("tuning", "final")
UNTUNED, TUNED, SHARED = ANSWERS = ("untuned", "tuned", "shared")

_PARTS = "parts.json"
_SCHEMA = schema.keys(
    **dict.fromkeys(("options", "jax_modes", "known"), dict),
    **dict.fromkeys(("agents", "tasks", "jobs"), list[dict]),
    fingerprint=str,
)
_PARTS_SCHEMA = schema.keys(parts=list[dict], hardware=list[str], fingerprint=str)

# A configuration: its settings that are in use and are not the defaults, as JSON holds them.
Row = dict[str, Any]


class Job(NamedTuple):
    """An agent on a task."""

    agent: str
    task: str
    folder: str
    untuned: Row
    candidates: list[Row]  # The agent's, as they are on this task.
    held_out: bool
    eval_every: int  # Of its final runs.

    def __str__(self) -> str:
        return f"{self.agent} on {self.task}"


class Part(NamedTuple):
    """One of a job's run directories: some configurations, each with the same seeds."""

    name: str
    stage: str
    rows: list[Row]
    first_seed: int
    num_seeds: int
    eval_every: int = 0

    @property
    def seeds(self) -> range:
        return range(self.first_seed, self.first_seed + self.num_seeds)

    @property
    def num_runs(self) -> int:
        return len(self.rows) * self.num_seeds


class Tuning(NamedTuple):
    """A job's tuning runs, each [candidates, seeds]: their scores, and their curves' heights."""

    scores: np.ndarray
    areas: np.ndarray


def is_study(path: files.PathLike) -> bool:
    """Tells a study's directory from other kinds.

    Args:
      path: any path.

    Returns:
      Whether it has a study.json.
    """
    return Path(path, NAME).expanduser().is_file()


def check_free(path: Path) -> None:
    """Raises `InputError` if starting a study there could lose anything."""
    for name in (JOBS, REPORT, EARLIER, SLURM, manifests.NAME, "search.json"):
        if os.path.lexists(path / name):
            raise InputError(
                f"{path} already holds {name}, and no study. Choose another directory."
            )


def _read(source: Path, form: Any, kind: str) -> dict[str, Any]:
    saved = schema.read(source.read_bytes(), form, source, kind)
    fingerprint = saved.pop("fingerprint")
    schema.check_fingerprint(saved, fingerprint, source)
    return saved


def _write(target: Path, data: Mapping[str, Any]) -> None:
    data = {**data, "format_version": schema.FORMAT_VERSION}
    files.replace(target, files.as_json(data | {"fingerprint": schema.fingerprint(data)}))


def read(path: Path) -> "Record":
    """Opens a study's directory. Raises `InputError` if it is none, or is damaged."""
    if not is_study(path):
        what = f"has no {NAME}" if path.exists() else "does not exist"
        raise InputError(f"{path} is not a study's directory: it {what}.")
    return Record(path, _read(path / NAME, _SCHEMA, "a study"))


@contextlib.contextmanager
def _deleting_helps(folder: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        cause = str(error).partition(" To evaluate again")[0]
        raise InputError(
            f"{cause} Put back a copy, or delete {folder} to train it again."
        ) from None


def _key(row: Row) -> str:
    return repr(sorted(row.items()))


def distinct(rows: Sequence[Row]) -> list[Row]:
    """Returns each configuration once, in order."""
    return [*{_key(row): row for row in rows}.values()]


def _ranges(numbers: Sequence[int]) -> Iterator[range]:
    """Yields the consecutive stretches of some sorted numbers."""
    for _, same in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        stretch = [number for _, number in same]
        yield range(stretch[0], stretch[-1] + 1)


class Record:
    """A study as it stands on the disk. It imports no code, and only a job's owner writes to it.

    Attributes:
      path: the directory.
      saved: the contents of study.json.
      options: its `StudyOptions` that are plain data.
      jobs: agent by agent, and then task by task.
    """

    def __init__(self, path: Path, saved: Mapping[str, Any]) -> None:
        self.path, self.saved, self.options = path, saved, saved["options"]
        self.jobs = [Job(**entry) for entry in saved["jobs"]]
        self._root = path.absolute()  # The user's code may change directory.
        self._finished: dict[Path, Runs] = {}
        self._tuning: dict[str, Tuning] = {}

    def save(self) -> None:
        _write(self._root / NAME, self.saved)

    def folder(self, job: Job) -> Path:
        return self._root / JOBS / job.folder

    def error_file(self, job: Job, stage: str) -> Path:
        """The file that has the traceback, if the last try at a stage failed."""
        return self.folder(job) / f"{stage}-error.txt"

    def begun(self, job: Job) -> tuple[list[Part], list[str]]:
        """Returns every part that a job has ever begun, and the hardware that trained them."""
        folder = self.folder(job)
        # It is written before any part, so it is looked for after them.
        has_parts = any(folder.glob(f"*/{manifests.NAME}"))
        with _deleting_helps(folder):
            if (folder / _PARTS).exists():
                saved = _read(folder / _PARTS, _PARTS_SCHEMA, "a job's parts")
                return [Part(**entry) for entry in saved["parts"]], saved["hardware"]
            if has_parts:
                raise InputError(f"{folder / _PARTS} is missing.")
        return [], []

    def damage(self, job: Job, stage: str) -> str | None:
        """Says what is wrong with a stage's files, if anything. It then has no usable runs."""
        try:
            for part in (part for part in self.begun(job)[0] if part.stage == stage):
                self.finished(job, part)
        except InputError as error:
            return str(error)
        return None

    def begin(self, job: Job, part: Part, hardware: str) -> None:
        """Records that a part is about to train, in a folder that this process has locked."""
        parts, machines = self.begun(job)
        entries = {one.name: one._asdict() for one in (*parts, part)}
        saved = {"parts": [*entries.values()], "hardware": [*dict.fromkeys([*machines, hardware])]}
        _write(self.folder(job) / _PARTS, saved)

    def seeds(self, stage: str) -> range:
        if stage == TUNING:
            return range(FIRST_TUNING_SEED, FIRST_TUNING_SEED + self.options["tuning_seeds"])
        return range(self.options["first_seed"], self.options["first_seed"] + self.options["seeds"])

    def answers(self, job: Job) -> tuple[str, ...]:
        """Returns the answers that a job is to give."""
        if not job.candidates:
            return (UNTUNED,)
        return (UNTUNED, SHARED) if job.held_out else ANSWERS

    def tuned_jobs(self, agent: str) -> list[Job]:
        """Returns the jobs whose tuning runs choose an agent's one setting for all tasks."""
        return [job for job in self.jobs if job.agent == agent and TUNED in self.answers(job)]

    def chosen(self, job: Job) -> dict[str, int]:
        """Returns the candidate of each answer that has one, as far as tuning has finished."""
        found = {}
        if own := self.tuning(job):
            found[TUNED] = selection.best_for_task(*own)
        others = self.tuned_jobs(job.agent)
        if others and all(map(self.tuning, others)):
            tasks = (self._tuning[other.folder] for other in others)
            found[SHARED] = selection.best_for_all(*zip(*tasks, strict=True))
        return found

    def final_rows(self, job: Job) -> dict[str, Row]:
        """Returns the configuration of each answer that is known."""
        chosen = {answer: job.candidates[i] for answer, i in self.chosen(job).items()}
        return {UNTUNED: job.untuned} | chosen

    def rows(self, job: Job, stage: str) -> list[Row]:
        """Returns the configurations that a stage is known to need."""
        if stage == TUNING:
            return [] if job.held_out else distinct(job.candidates)
        return distinct([*self.final_rows(job).values()])

    def parts(self, job: Job, stage: str, rows: Sequence[Row] | None = None) -> list[Part]:
        """Returns the parts that hold a stage's runs: any that have begun, and then new ones.

        An unfinished part is resumed only if all of its runs are still wanted.
        """
        if self.damage(job, stage):
            return []
        rows, seeds = self.rows(job, stage) if rows is None else rows, self.seeds(stage)
        begun = [part for part in self.begun(job)[0] if part.stage == stage]
        missing, found = {_key(row): {*seeds} for row in rows}, []
        every = job.eval_every * (stage == FINAL)
        alike = (part for part in begun if part.eval_every == every)
        for part in sorted(alike, key=lambda part: not self.finished(job, part)):
            wanted = [missing.get(_key(row), set()) for row in part.rows]
            count = sum(len(left.intersection(part.seeds)) for left in wanted)
            if count == part.num_runs or (count and self.finished(job, part)):
                found.append(part)
                for left in wanted:
                    left.difference_update(part.seeds)
        new: dict[range, list[Row]] = collections.defaultdict(list)
        for row in rows:
            for some in _ranges(sorted(missing[_key(row)])):
                new[some].append(row)
        return found + [
            Part(f"{stage}-{number}", stage, new[some], some.start, len(some), every)
            for number, some in enumerate(new, start=len(begun) + 1)
        ]

    def finished(self, job: Job, part: Part) -> Runs | None:
        """Returns a part's runs, if they have all finished. Raises `InputError` for damage."""
        path = self.folder(job) / part.name
        if path not in self._finished and (path / manifests.NAME).exists():
            with _deleting_helps(path):
                if manifests.is_finished(manifests.read(path)):
                    final_scores(runs := load(path))
                    if len(runs.times) < len(runs.training):
                        raise InputError(f"{path / writer.TIME} is missing, or has been cut short.")
                    self._finished[path] = runs
        return self._finished.get(path)

    def finished_parts(self) -> list[tuple[Job, Runs]]:
        """Returns the runs of each finished part that the study uses."""
        parts = ((job, part) for job in self.jobs for s in STAGES for part in self.parts(job, s))
        return [(job, runs) for job, part in parts if (runs := self.finished(job, part))]

    def unfinished(self, job: Job, stage: str) -> list[Part]:
        return [part for part in self.parts(job, stage) if not self.finished(job, part)]

    def is_done(self, job: Job, stage: str) -> bool:
        is_known = stage == TUNING or len(self.final_rows(job)) == len(self.answers(job))
        return is_known and not (self.damage(job, stage) or self.unfinished(job, stage))

    def runs(self, job: Job, stage: str, rows: Sequence[Row]) -> list[list[Runs]] | None:
        """Returns each configuration's runs, part by part; or None if any is unfinished."""
        found: dict[str, list[Runs]] = collections.defaultdict(list)
        seeds = self.seeds(stage)
        for part in sorted(self.parts(job, stage, distinct(rows)), key=lambda x: x.first_seed):
            if not (runs := self.finished(job, part)):
                return None
            kept = np.array([i for i, seed in enumerate(part.seeds) if seed in seeds])
            for number, row in enumerate(part.rows):
                found[_key(row)].append(runs[number * part.num_seeds + kept])
        return [found[_key(row)] for row in rows] if found else None

    def tuning(self, job: Job) -> Tuning | None:
        """Returns the results of a job's tuning, if it has any and they are complete."""
        is_needed = job.folder not in self._tuning and self.rows(job, TUNING)
        if is_needed and (candidates := self.runs(job, TUNING, job.candidates)):
            results = [np.hstack([*map(self._results, parts)]) for parts in candidates]
            self._tuning[job.folder] = Tuning(*np.stack(results, axis=1))
        return self._tuning.get(job.folder)

    def _results(self, runs: Runs) -> np.ndarray:
        runs = measured(runs, self.options["measure"])
        by_run = dict(list(runs.training.groupby("run")["return"]))
        curves = (np.asarray(by_run.get(run, [np.nan]), float) for run in runs.table["run"])
        areas = np.array([objectives.area(curve) for curve in curves])
        return objectives.or_last(np.stack([final_scores(runs).to_numpy(float), areas]))
