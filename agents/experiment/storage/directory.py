"""Writing a run directory. docs/run-directory.md gives its format."""

import datetime
import itertools
import math
import os
import platform
import shutil
import time
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from shoal.agents.experiment.planning import Plan
from shoal.agents.experiment.storage import files, serialization
from shoal.blocks.errors import InputError
from shoal.blocks.types import PyTree

MANIFEST, RUNS, TRAIN, EVAL, CURVES = (
    "manifest.json",
    "runs.csv",
    "train.csv",
    "eval.csv",
    "curves.png",
)
POLICIES, TENSORBOARD = "policies", "tensorboard"
TRAIN_COLUMNS = ("run", "step", "episodes", "return", "length")
EVAL_COLUMNS = ("run", "step", "episode", "return", "length", "cut")

_SECONDS_BETWEEN_SAVES = 30
_OURS = (MANIFEST, RUNS, TRAIN, EVAL, CURVES, POLICIES, TENSORBOARD)
_PACKAGES = ("shoal-rl", "jax", "jaxlib", "dm-haiku", "optax", "rlax", "gymnax", "jumanji", "numpy")


def snapshot_path(root: Path, group: int, step: int) -> Path:
    """The file that holds the policies of one group's runs at one step."""
    return root / POLICIES / f"group-{group}" / f"step-{step}.safetensors"


def snapshot_steps(root: Path, group: int) -> list[int]:
    """The steps at which a group has snapshots, in order."""
    stems = (path.stem for path in snapshot_path(root, group, 0).parent.glob("step-*.safetensors"))
    return sorted(int(stem[5:]) for stem in stems if stem[5:].isdigit())


def read_snapshot(root: Path, group: int, step: int, template: PyTree) -> PyTree:
    """The policy params of all of a group's runs, in the structure of one run's template."""
    path = snapshot_path(root, group, step)
    return serialization.fill(template, serialization.read_arrays(path)[0], 1, path)


def check_free(out: files.PathLike) -> Path:
    """The path of a run directory. Raises `InputError` if writing there could lose anything."""
    path = files.check_folder(out)
    if (path / MANIFEST).exists():
        raise InputError(f"{path} already holds a run, which is not overwritten. Choose another.")
    for name in _OURS:
        if os.path.lexists(path / name):
            raise InputError(f"{path} already holds {name}, which is not overwritten.")
    return path


def _new_under_runs(plan: Plan) -> Path:
    words = (f"{datetime.datetime.now():%Y%m%d-%H%M%S}", plan.rule.name, plan.env_name)
    stem = "-".join(word.rpartition(":")[2] for word in words)
    stem = "".join(c if c.isalnum() or c in "-_." else "_" for c in stem)
    Path("runs").mkdir(exist_ok=True)
    for copy in itertools.count(1):
        path = Path("runs", stem if copy == 1 else f"{stem}-{copy}")
        try:
            path.mkdir()
            break
        except FileExistsError:
            continue
    return path


def _describe(plan: Plan) -> dict[str, Any]:
    choices, num_seeds = plan.choices, len(plan.seeds)
    group_of = {run: group.number for group in plan.groups for run in group.runs}
    first = plan.configurations[0].values
    same = [n for n in first if all(c.values[n] == first[n] for c in plan.configurations)]
    shared = {name: first[name] for name in same if name not in choices.varying}
    return {
        "format_version": serialization.FORMAT_VERSION,
        "agent": plan.rule.name,
        "env": plan.env_name,
        "steps": plan.steps,
        "seeds": num_seeds,
        "first_seed": plan.seeds.start,
        "preset": plan.preset,
        "own_parts": plan.own_parts,
        "log_every": plan.log_every,
        "eval_every": plan.eval_every,
        "eval_when": plan.eval_when,
        **vars(plan.protocol),
        "settings": shared,
        "given": [*choices.fixed],
        "varying": choices.varying,
        "configurations": [
            {
                "group": group_of[index * num_seeds],
                "settings": {k: v for k, v in configuration.values.items() if k not in shared},
            }
            for index, configuration in enumerate(plan.configurations)
        ],
        "groups": [
            {
                "steps": group.budget.steps,
                "iterations": group.budget.iterations,
                "log_every": plan.log_period(group),
                "spec": serialization.spec_to_json(group.env.spec),
            }
            for group in plan.groups
        ],
        "packages": {"python": platform.python_version()}
        | {name: metadata.version(name) for name in _PACKAGES},
        "devices": [f"{device.platform}: {device.device_kind}" for device in plan.devices],
    }


class Directory:
    """A run directory while it is being written.

    Attributes:
      path: where it is.
      outcomes: each run's `status`, `steps`, `eval_return` and `train_return`, until `save`.
      timing: seconds spent, until `save`.
    """

    def __init__(self, plan: Plan, out: Path | None) -> None:
        self._plan, self._manifest = plan, _describe(plan)
        self._made = out is None or not out.exists()
        self.path = out or _new_under_runs(plan)
        self.outcomes: list[dict[str, Any]] = [
            {"status": "running", "steps": 0, "eval_return": math.nan, "train_return": math.nan}
            for _ in range(plan.num_runs)
        ]
        self.timing = {f"{part}_seconds": 0.0 for part in ("compile", "train", "log", "eval")}
        # Creating the manifest claims the directory against any other process.
        files.create(self.path / MANIFEST, files.as_json(self._manifest | {"timing": self.timing}))
        self._metrics: list[str] = []
        files.create(self.path / TRAIN, files.as_csv([TRAIN_COLUMNS]))
        files.create(self.path / EVAL, files.as_csv([EVAL_COLUMNS]))
        self.save()

    def save(self) -> None:
        """Brings runs.csv and the manifest up to date."""
        plan, self._saved_at = self._plan, time.monotonic()
        rows = [
            {"run": run, "seed": plan.seed(run), "status": outcome["status"]}
            | {"steps": outcome["steps"], **plan.varying(run)}
            | {name: outcome[name] for name in ("eval_return", "train_return")}
            | {"configuration": run // len(plan.seeds)}
            for run, outcome in enumerate(self.outcomes)
        ]
        files.replace(self.path / RUNS, files.as_csv([[*rows[0]], *([*r.values()] for r in rows)]))
        files.replace(self.path / MANIFEST, files.as_json(self._manifest | {"timing": self.timing}))

    def save_if_stale(self) -> None:
        """Saves now and then, so that a run that is killed leaves nearly current files."""
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self.save()

    def _append(self, name: str, rows: Iterable[Sequence[Any]]) -> None:
        with (self.path / name).open("ab") as file:
            file.write(files.as_csv(rows))

    def add_training(self, rows: Sequence[dict[str, Any]]) -> None:
        """Appends rows that have the same names. Metrics not seen before widen the file."""
        new = [name for name in rows[0] if name not in (*TRAIN_COLUMNS, *self._metrics)]
        if new:
            self._metrics += new
            _, *old = (self.path / TRAIN).read_bytes().splitlines()
            widened = b"".join(line + b"," * len(new) + b"\n" for line in old)
            header = files.as_csv([(*TRAIN_COLUMNS, *self._metrics)])
            files.replace(self.path / TRAIN, header + widened)
        columns = (*TRAIN_COLUMNS, *self._metrics)
        self._append(TRAIN, ([row.get(name) for name in columns] for row in rows))

    def add_evaluation(self, rows: Iterable[Sequence[Any]]) -> None:
        """Appends rows of `EVAL_COLUMNS`."""
        self._append(EVAL, rows)

    def add_snapshot(self, group: int, step: int, params: PyTree) -> None:
        """Saves the policy params of a group's runs."""
        path = snapshot_path(self.path, group, step)
        path.parent.mkdir(parents=True, exist_ok=True)
        files.replace(path, serialization.tree_to_bytes(params))

    def discard_if_unused(self) -> bool:
        """Removes what was written if no run took a step, so that `out` can be used again."""
        if any(outcome["steps"] for outcome in self.outcomes):
            return False
        for name in (MANIFEST, RUNS, TRAIN, EVAL):
            (self.path / name).unlink(missing_ok=True)
        shutil.rmtree(self.path / TENSORBOARD, ignore_errors=True)
        if self._made and not any(self.path.iterdir()):
            self.path.rmdir()
        return True
