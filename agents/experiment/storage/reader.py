"""Reading a run directory."""

import functools
import io
import math
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shoal.agents.experiment.common import files, parsing
from shoal.agents.experiment.config.sweeps import ENV
from shoal.agents.experiment.storage import csv_logs, manifests, writer
from shoal.agents.experiment.storage.policy_files import SnapshotFiles
from shoal.blocks.errors import InputError
from shoal.blocks.types import PyTree

if TYPE_CHECKING:
    import pandas as pd

_STATUSES = ("running", "ok", "diverged")
_MEANS = ("return", "length", "eval_return", "train_return")


def mean_returns(episodes: "pd.DataFrame") -> "pd.Series":
    """The mean return by run and step, which is NaN if any episode's is."""
    returns = episodes.astype({"return": float}).groupby(["run", "step"])["return"]
    return returns.mean().where(returns.count() == returns.size())


def describe_cuts(episodes: "pd.DataFrame") -> list[str]:
    """A line about the evaluation episodes that a cap cut short, if any were."""
    cut = episodes[episodes["cut"] == 1]
    if cut.empty:
        return []
    return [
        f"{len(cut):,} of {len(episodes):,} evaluation episodes were cut at "
        f"{cut['length'].max():,} steps, before they ended, so their returns are partial."
    ]


class Reader:
    """The files of a run directory, and the user's own code that goes with them."""

    def __init__(
        self,
        path: files.PathLike,
        agent: Any = None,
        env: Any = None,
        network: Any = None,
        evaluations: files.PathLike | None = None,
    ) -> None:
        self.path = Path(path).expanduser()
        # The user may change directory before a policy is asked for.
        self._root = self.path.absolute()
        self.agent, self.env, self.network = agent, env, network
        self.other_evaluations = evaluations
        self._snapshots: dict[int, SnapshotFiles] = {}
        self.manifest = manifests.read(self.path)

    def _read(self, name: files.PathLike, columns: tuple[str, ...]) -> "pd.DataFrame":
        import pandas as pd

        # Before 3.1, pandas read floats exactly only when asked. Since then, asking is deprecated.
        old = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
        exact = {"float_precision": "round_trip"} if old else {}
        try:
            data = (self._root / name).read_bytes()
            if name in self.manifest["rows"] and not manifests.is_finished(self.manifest):
                data = data[: data.rfind(b"\n") + 1]  # Its last row may be half written.
            table = pd.read_csv(io.BytesIO(data), **exact)
        except (OSError, ValueError) as error:
            raise InputError(f"{self.path / name} cannot be read: {error}") from None
        if missing := [column for column in columns if column not in table]:
            raise InputError(f"{self.path / name} is damaged: it lacks {', '.join(missing)}.")
        for column in columns if len(table) else ():
            kinds = "O" if column == "status" else "if" if column in _MEANS else "i"
            if table[column].dtype.kind not in kinds:
                raise InputError(
                    f"{self.path / name} is damaged: a cell under {column} is missing or wrong."
                )
        csv_logs.warn_if_short(self.path / name, len(table), self.manifest["rows"].get(name, 0))
        return table

    @functools.cached_property
    def table(self) -> "pd.DataFrame":
        """runs.csv."""
        table = self._read(writer.RUNS, ("run", "seed", *writer.UNFINISHED, "configuration"))
        expected = len(self.manifest["configurations"]) * self.manifest["seeds"]
        if sorted(table["run"]) != list(range(expected)):
            raise InputError(f"{self.path / writer.RUNS} is damaged: it needs {expected} runs.")
        for status in set(table["status"]) - set(_STATUSES):
            raise InputError(f"{self.path / writer.RUNS} is damaged: {status!r} is no status.")
        table = table.sort_values("run", ignore_index=True)
        # CSV cannot tell the sizes 64 from the number, or the text "NA" from a gap.
        settings = [self.settings(run) for run in range(expected)]
        for name in self.manifest["varying"]:
            values = (one[name] for one in settings)
            table[name] = [parsing.text(v) if isinstance(v, tuple) else v for v in values]
        if self.other_evaluations:
            self._check_other_evaluations(table)
            means = mean_returns(self.evaluations)
            ends = zip(table["run"], table["steps"], strict=True)
            table["eval_return"] = [means.get(end, math.nan) for end in ends]
        return table

    def _cut_short(self, name: files.PathLike, why: str) -> InputError:
        return InputError(
            f"{self.path / name} has been cut short or edited: {why}. To evaluate again: "
            f"shoal-evaluate {self.path} --out={self.path / 'NEW.csv'}, and then report with "
            "--evaluations=NEW.csv."
        )

    def _check_other_evaluations(self, table: "pd.DataFrame") -> None:
        episodes, name = self.evaluations, self.other_evaluations or ""
        counts = episodes.groupby(["run", "step"]).size()
        if "rows" in episodes:
            if episodes["rows"].dtype.kind != "i" or len(episodes) < episodes["rows"].max():
                raise self._cut_short(
                    name, f"it has {len(episodes):,} rows, and its column rows says more"
                )
        # Format version 1 had no such column, whichever runs and episodes were played.
        elif "migrated" not in self.manifest:
            expected = max(self.manifest["eval_episodes"], 1)
            for run in table[table["status"] == "ok"].itertuples():
                if (found := counts.get((run.run, run.steps), 0)) < expected:
                    why = f"it has {found:,} of the {expected:,} final episodes of run {run.run}"
                    raise self._cut_short(name, why)
        if counts.nunique() > 1:
            why = f"its evaluations have {counts.min():,} to {counts.max():,} episodes"
            raise self._cut_short(name, why)

    def check_evaluations(self) -> None:
        """Raises `InputError` if eval.csv is in use, and has lost rows."""
        found, written = len(self.evaluations), self.manifest["rows"][writer.EVAL]
        if not self.other_evaluations and found < written:
            why = f"it has {found:,} of the {written:,} rows that were written to it"
            raise self._cut_short(writer.EVAL, why)

    @functools.cached_property
    def tasks(self) -> "pd.Series":
        """Each run's task, as the text of the `env.NAME` values that differ among the runs."""
        table = self.table
        values = table[[name for name in self.manifest["varying"] if name.startswith(ENV)]]
        if self.other_evaluations:
            # A later evaluation may have played runs of several tasks on the same one.
            played = self.evaluations
            same = [
                n for n in values if (played[n].nunique() == 1 if n in played else "env" in played)
            ]
            values = values.drop(columns=same)
        records = values.to_dict("records") if values.columns.size else [{}] * len(table)
        return table.assign(task=[parsing.label(record) for record in records])["task"]

    @functools.cached_property
    def lowest_returns(self) -> "pd.Series":
        """What each run counts as if it diverges: the lowest mean return seen on its task.

        Training returns are included, since they begin with those of an untrained policy.
        """
        import pandas as pd

        table, training = self.table, self.training.set_index("run")["return"].astype(float)
        finished = training[training.index.isin(table["run"][table["status"] == "ok"])]
        seen = pd.concat([mean_returns(self.evaluations).droplevel("step"), finished])
        lowest = seen[np.isfinite(seen)].groupby(level=0).min().reindex(table["run"].to_numpy())
        return lowest.groupby(self.tasks).transform("min")

    @functools.cached_property
    def statuses(self) -> list[str]:
        """Each run's status."""
        return self.table["status"].tolist()

    @functools.cached_property
    def _steps(self) -> list[int]:
        return self.table["steps"].tolist()

    @functools.cached_property
    def training(self) -> "pd.DataFrame":
        """train.csv."""
        return self._read(writer.TRAIN, writer.TRAIN_COLUMNS).sort_values(["run", "step"])

    @functools.cached_property
    def evaluations(self) -> "pd.DataFrame":
        """eval.csv."""
        if self.other_evaluations and not (self._root / self.other_evaluations).exists():
            raise InputError(
                f"{self.path} has no {self.other_evaluations}. A file of evaluations is looked for "
                f"inside its run directory, so write it there: shoal-evaluate {self.path} "
                f"--out={self.path / Path(self.other_evaluations).name}"
            )
        table = self._read(self.other_evaluations or writer.EVAL, writer.EVAL_COLUMNS)
        if "diverged" in table:
            # Such a return only stands for a divergence, and the floor depends on what is compared.
            table["return"] = table["return"].mask(table["diverged"] == 1)
        return table.sort_values(["run", "step", "episode"])

    def _configuration(self, run: int) -> dict[str, Any]:
        return self.manifest["configurations"][run // self.manifest["seeds"]]

    def settings(self, run: int) -> dict[str, Any]:
        """Every setting of a run."""
        return manifests.settings(self.manifest, run // self.manifest["seeds"])

    @functools.cached_property
    def slots(self) -> list[tuple[int, int]]:
        """For each run, its group, and its row in that group's snapshots."""
        filled, slots = [0] * len(self.manifest["groups"]), []
        for run in range(len(self.table)):
            group = self._configuration(run)["group"]
            slots.append((group, filled[group]))
            filled[group] += 1
        return slots

    @functools.cached_property
    def _sound_manifest(self) -> dict[str, Any]:
        manifests.check_unchanged(self.manifest, self.path)
        return self.manifest

    def describe(self, run: int, step: int | None = None) -> dict[str, Any]:
        """The plain data from which a run's agent can be rebuilt, and which run and step it is."""
        keys = ("agent", "env", "own_parts", "jax_modes")
        names = {name: self._sound_manifest[name] for name in keys}
        spec = self.manifest["groups"][self.slots[run][0]]["spec"]
        origin = {"run": run, "seed": int(self.table["seed"][run]), "step": step}
        return names | origin | {"settings": self.settings(run), "spec": spec}

    def _of_group(self, group: int) -> SnapshotFiles:
        if group not in self._snapshots:
            self._snapshots[group] = SnapshotFiles(self._root, group, self.manifest["fingerprint"])
        return self._snapshots[group]

    def snapshot_steps(self, run: int) -> list[int]:
        """The steps at which a run's policy was saved."""
        group, row = self.slots[run]
        return self._of_group(group).steps(row)

    def find_step(self, run: int, step: Any) -> int:
        """The step of a run's snapshot: the given one if there is such, or by default the last."""
        saved = self.snapshot_steps(run)
        if step is None and self.statuses[run] == "ok" and saved[-1:] != [self._steps[run]]:
            raise InputError(f"{self.path} is damaged: the final policy of run {run} is missing.")
        if not saved:
            status = self.statuses[run]
            raise InputError(f"Run {run} of {self.path} has no saved policy. Its status: {status}.")
        wanted = saved[-1] if step is None else parsing.count("step", step)
        if wanted not in saved:
            nearest = sorted(sorted(saved, key=lambda known: abs(known - wanted))[:4])
            raise InputError(
                f"Run {run} has no snapshot at step {wanted}. The nearest are at "
                f"{', '.join(map(str, nearest))}."
            )
        return wanted

    def warn_if_unfinished(self, runs: Sequence[int], step: int) -> None:
        """Warns that the last snapshot of runs that were stopped is not a final policy."""
        if stopped := [run for run in runs if self.statuses[run] == "running"]:
            warnings.warn(
                f"Runs {stopped} did not finish. Their last snapshot is from step {step:,}.",
                stacklevel=3,
            )

    def diverged_by(self, run: int, step: int) -> bool:
        """Whether a run's weights had gone non-finite by a step."""
        return self.statuses[run] == "diverged" and self._steps[run] <= step

    def params(self, runs: Sequence[int], step: int, template: PyTree) -> Iterator[PyTree]:
        """The policy params of each of some runs of one group."""
        rows = (self.slots[run][1] for run in runs)
        return self._of_group(self.slots[runs[0]][0]).read(step, rows, template)
