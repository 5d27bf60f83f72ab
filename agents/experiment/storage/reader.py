"""Reading a run directory: its tables and its snapshots, checked for damage."""

import copy
import functools
import io
import itertools
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shoal.agents.experiment.common import files, parsing
from shoal.agents.experiment.config.sweeps import ENV
from shoal.agents.experiment.storage import csv_logs, manifests, migrations, writer
from shoal.agents.experiment.storage.policy_files import SnapshotFiles
from shoal.blocks import objectives, stopping
from shoal.blocks.errors import InputError
from shoal.blocks.rollout import METRIC
from shoal.blocks.types import PyTree

if TYPE_CHECKING:
    import pandas as pd

_MEANS = ("return", "length", "eval_return", "train_return", "wall_time", "steps_per_second")


def mean_returns(episodes: "pd.DataFrame") -> "pd.Series":
    """Returns the mean return by run and step, which is NaN if any episode's is."""
    returns = episodes.astype({"return": float}).groupby(["run", "step"])["return"]
    return returns.mean().where(returns.count() == returns.size())


def metric_columns(table: "pd.DataFrame") -> list[str]:
    """Returns the names of a log's columns that hold episode metrics."""
    return [name for name in table if name.startswith(METRIC)]


def check_present(metric: str, values: Any) -> None:
    """Raises `InputError` if some episodes, whose returns are finite, lack the metric to score."""
    if missing := np.isnan(np.asarray(values, float)).sum():
        raise InputError(
            f"{metric} cannot be a score: {missing:,} of {len(values):,} episodes have no value "
            "for it. Have the env report it in every episode, or take NAME:sum, which is then 0."
        )


def lowest_on_task(episodes: "pd.DataFrame", others: "pd.Series", tasks: "pd.Series") -> Any:
    """Returns what each run counts as if it diverges: the lowest finite return on its task.

    Args:
      episodes: rows like those of eval.csv, whose means by run and step count.
      others: more returns that count, indexed by run.
      tasks: the task of each run, indexed by run, as the result is.
    """
    import pandas as pd

    returns = pd.concat([mean_returns(episodes).droplevel("step"), others])
    lowest = returns[np.isfinite(returns)].groupby(level=0).min().reindex(tasks.index)
    return lowest.groupby(tasks).transform("min")


def describe_cuts(episodes: "pd.DataFrame") -> list[str]:
    """Returns a line about the evaluation episodes that were cut short, if any were."""
    if (cut := episodes[episodes["cut"] == 1]).empty:
        return []
    return [
        f"{len(cut):,} of {len(episodes):,} evaluation episodes were cut at "
        f"{cut['length'].max():,} steps, before they ended, so their returns are partial."
    ]


class Reader:
    """The files of a run directory, and the user's own code. The arguments are `load`'s."""

    def __init__(
        self,
        path: files.PathLike,
        agent: Any = None,
        env: Any = None,
        network: Any = None,
        evaluations: files.PathLike | None = None,
    ) -> None:
        self.path, self.other_evaluations = Path(path).expanduser(), evaluations
        self.agent, self.env, self.network = agent, env, network
        self._root = self.path.absolute()  # The user may change directory later.
        self.manifest = manifests.read(self.path)
        self.unfinished: dict[int, int] = {}  # See `ended_at`.
        self.best_steps: dict[int, int] = {}  # Those found so far, which may have cost evaluations.

    def ended_at(self, steps: Mapping[int, int], more: "pd.DataFrame | None") -> "Reader":
        """Returns a reader for which unfinished runs ended at some steps, with more evaluations."""
        import pandas as pd

        other, episodes = copy.copy(self), self.evaluations
        table = self.table.astype({"eval_return": float, "train_return": float})
        if more is not None:
            # A step whose rows were still being written is replaced.
            replaced = pd.MultiIndex.from_frame(more[["run", "step"]])
            kept = episodes[~pd.MultiIndex.from_frame(episodes[["run", "step"]]).isin(replaced)]
            episodes = pd.concat([x for x in (kept, more.filter([*kept])) if len(x)])
        ends = pd.Series(steps, dtype=float)
        episodes, training = (
            x[~(x["step"] > x["run"].map(ends))] for x in (episodes, self.training)
        )
        means = mean_returns(episodes)
        for run, step in steps.items():
            tail = training[(training["run"] == run) & (training["step"] > 0.9 * step)]
            total, count = (tail["return"] * tail["episodes"]).sum(), tail["episodes"].sum()
            returns = means.get((run, step), math.nan), total / count if count else math.nan
            table.loc[run, [*writer.UNFINISHED]] = "ok", step, *returns
        for name in ("statuses", "_steps", "lowest_returns"):
            vars(other).pop(name, None)
        other.table, other.training, other.unfinished = (
            table,
            training,
            self.unfinished | dict(steps),
        )
        other.best_steps = {}
        other.evaluations = episodes.sort_values(["run", "step", "episode"])
        return other

    def measuring(self, measure: str) -> "Reader":
        """Returns a reader that has an episode metric, or minus one, wherever this has returns."""
        known = [name.removeprefix(METRIC) for name in metric_columns(self.evaluations)]
        if not known:
            raise InputError(
                f"{self.path} has no evaluations with episode metrics, so no {measure}."
            )
        objectives.check_measure(measure, known)
        _ = self._means_by_run  # Where runs stopped is still decided by their returns.
        (name, sign), other = objectives.column(measure), copy.copy(self)
        episodes = self.evaluations
        check_present(name, episodes[name][np.isfinite(episodes["return"].astype(float))])
        other.evaluations, other.training = (
            log.assign(**{"return": sign * log[name] if name in log else math.nan})
            for log in (self.evaluations, self.training)
        )
        other.table = self.table.assign(
            eval_return=other.final_means(self.table), train_return=math.nan
        )
        vars(other).pop("lowest_returns", None)
        return other

    def by_point(self) -> list["Reader"]:
        """Returns a reader for each point of any grid of env settings that was evaluated."""
        episodes, readers = self.evaluations, []
        swept = (
            episodes.filter(regex=f"^{re.escape(ENV)}")
            .groupby(episodes["run"])
            .nunique(dropna=False)
            .max()
        )
        if not (names := [*swept.index[swept > 1]]):
            return [self]
        for _, rows in episodes.groupby(names, sort=False, dropna=False):
            readers.append(other := copy.copy(self))
            other.evaluations = rows
            other.table = self.table.assign(eval_return=other.final_means(self.table))
            for name in ("tasks", "lowest_returns"):
                vars(other).pop(name, None)
        return readers

    def final_means(self, table: "pd.DataFrame") -> list[float]:
        """Returns the mean return of the final evaluation of each run in a table, or NaN."""
        means, ends = mean_returns(self.evaluations), table["steps"]
        if "snapshot" in self.evaluations:  # Each run has one evaluation: its best snapshot's.
            ends = table["run"].map(dict(means.index))
        return [means.get(end, math.nan) for end in zip(table["run"], ends, strict=True)]

    def _damaged(self, name: files.PathLike, why: str) -> InputError:
        return InputError(f"{self.path / name} is damaged: {why}.")

    def _read(self, name: files.PathLike, columns: tuple[str, ...]) -> "pd.DataFrame":
        import pandas as pd

        # Before 3.1, pandas read floats exactly only when asked. Since then, asking is deprecated.
        old = tuple(map(int, pd.__version__.split(".")[:2])) < (3, 1)
        exact = {"float_precision": "round_trip"} if old else {}
        try:
            data = (self._root / name).read_bytes()
            if name in (writer.TRAIN, writer.EVAL, writer.TIME) and not manifests.is_finished(
                self.manifest
            ):
                data = data[: data.rfind(b"\n") + 1]  # Its last row may be half written.
            table = pd.read_csv(io.BytesIO(data), **exact)
        except (OSError, ValueError) as error:
            raise InputError(f"{self.path / name} cannot be read: {error}") from None
        if missing := [column for column in columns if column not in table]:
            raise self._damaged(name, f"it lacks {', '.join(missing)}")
        for column in columns if len(table) else ():
            kinds = "O" if column == "status" else "if" if column in _MEANS else "i"
            if table[column].dtype.kind not in kinds:
                raise self._damaged(name, f"a cell under {column} is missing or wrong")
        csv_logs.warn_if_short(self.path / name, len(table), self.manifest["rows"].get(name, 0))
        return table

    @functools.cached_property
    def table(self) -> "pd.DataFrame":
        """runs.csv, indexed by run."""
        table = self._read(writer.RUNS, ("run", "seed", *writer.UNFINISHED, "configuration"))
        expected = len(self.manifest["configurations"]) * self.manifest["seeds"]
        if sorted(table["run"]) != list(range(expected)):
            raise self._damaged(writer.RUNS, f"it needs {expected} runs")
        for status in set(table["status"]) - {"running", "ok", "diverged"}:
            raise self._damaged(writer.RUNS, f"{status!r} is not a status")
        table = table.sort_values("run", ignore_index=True)
        # CSV cannot tell the sizes 64 from the number, or the text "NA" from a gap.
        settings = [self.settings(run) for run in range(expected)]
        for name in self.manifest["varying"]:
            values = (chosen[name] for chosen in settings)
            table[name] = [parsing.brief(v) if isinstance(v, tuple) else v for v in values]
        if self.other_evaluations:
            self._check_other_evaluations(table)
            table["eval_return"] = self.final_means(table)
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
                why = f"it has {len(episodes):,} rows, and its column rows says more"
                raise self._cut_short(name, why)
        # Format version 1 had no such column, whichever runs and episodes were evaluated.
        elif not migrations.began_in_version_1(self.manifest) and "snapshot" not in episodes:
            expected = max(self.manifest["eval_episodes"], 1)
            for run in table[table["status"] == "ok"].itertuples():
                if (found := counts.get((run.run, run.steps), 0)) < expected:
                    why = f"it has {found:,} of the {expected:,} final episodes of run {run.run}"
                    raise self._cut_short(name, why)
        if counts.nunique() > 1:
            why = f"its evaluations have {counts.min():,} to {counts.max():,} episodes"
            raise self._cut_short(name, why)

    def complete_means(self) -> "pd.Series":
        """As `mean_returns`, without an evaluation whose rows are still being written."""
        counts = self.evaluations.groupby(["run", "step"]).size()
        return mean_returns(self.evaluations)[counts >= self.manifest["eval_episodes"]]

    @functools.cached_property
    def _means_by_run(self) -> dict[int, dict[int, float]]:
        means = (Reader(self._root) if self.other_evaluations else self).complete_means()
        return {run: x.droplevel("run").to_dict() for run, x in means.groupby("run")}

    def returns(self, run: int) -> dict[int, float]:
        """Returns a run's mean return in eval.csv, by step."""
        return self._means_by_run.get(run, {})

    def stopped_at(self, run: int) -> int | None:
        """Returns the step at which `stop_return` or `patience` has ended a run, if one has."""
        rule = self.manifest["stop_return"], self.manifest["patience"]
        return None if rule == (None, None) else stopping.last_step(self.returns(run), *rule)

    def check_evaluations(self) -> None:
        """Raises `InputError` if eval.csv is in use, and has lost rows."""
        found, written = len(self.evaluations), self.manifest["rows"][writer.EVAL]
        if not (self.other_evaluations or self.unfinished) and found < written:
            why = f"it has {found:,} of the {written:,} rows that were written to it"
            raise self._cut_short(writer.EVAL, why)

    @functools.cached_property
    def tasks(self) -> "pd.Series":
        """Each run's task, as the text of the `env.NAME` values that differ among the runs."""
        names = [name for name in self.manifest["varying"] if name.startswith(ENV)]
        if self.other_evaluations:
            # A later evaluation may have put runs of several tasks on the same one.
            new, same_env = self.evaluations, "env" not in self.evaluations
            names = [
                n for n in names if (new[n].nunique(dropna=False) != 1 if n in new else same_env)
            ]
        records = self.table[names].to_dict("records") or [{}] * len(self.table)
        return self.table.assign(task=[*map(parsing.label, records)])["task"]

    @functools.cached_property
    def lowest_returns(self) -> "pd.Series":
        """As `lowest_on_task`. Training returns count, as they begin with an untrained policy."""
        finished = self.training["run"].map(self.table["status"]) == "ok"
        training = self.training[finished].set_index("run")["return"].astype(float)
        return lowest_on_task(self.evaluations, training, self.tasks)

    @functools.cached_property
    def statuses(self) -> list[str]:
        return self.table["status"].tolist()

    @functools.cached_property
    def _steps(self) -> list[int]:
        return self.table["steps"].tolist()

    @functools.cached_property
    def training(self) -> "pd.DataFrame":
        """train.csv."""
        return self._read(writer.TRAIN, writer.TRAIN_COLUMNS).sort_values(["run", "step"])

    @functools.cached_property
    def times(self) -> "pd.DataFrame":
        """time.csv, which is empty for format version 1."""
        import pandas as pd

        if not (self._root / writer.TIME).exists():
            return pd.DataFrame(columns=writer.TIME_COLUMNS)
        return self._read(writer.TIME, writer.TIME_COLUMNS).sort_values(["run", "step"])

    @functools.cached_property
    def evaluations(self) -> "pd.DataFrame":
        """eval.csv, or the file that was given in its place."""
        if self.other_evaluations and not (self._root / self.other_evaluations).exists():
            raise InputError(
                f"{self.path} has no {self.other_evaluations}. A file of evaluations is looked for "
                f"inside its run directory, so write it there: shoal-evaluate {self.path} "
                f"--out={self.path / Path(self.other_evaluations).name}"
            )
        table = self._read(self.other_evaluations or writer.EVAL, writer.EVAL_COLUMNS)
        if "diverged" in table:
            # Such a return only stands for divergence, whose value depends on what is compared.
            table["return"] = table["return"].mask(table["diverged"] == 1)
        return table.sort_values(["run", "step", "episode"])

    def settings(self, run: int) -> dict[str, Any]:
        return manifests.settings(self.manifest, run // self.manifest["seeds"])

    def group(self, run: int) -> int:
        return self.manifest["configurations"][run // self.manifest["seeds"]]["group"]

    @functools.cached_property
    def _rows(self) -> list[int]:
        """Each run's position in its group."""
        return self.table.groupby(self.group).cumcount().tolist()

    def row(self, run: int) -> int:
        return self._rows[run]

    @functools.cached_property
    def _files(self) -> list[list[SnapshotFiles]]:
        """For each group, its snapshots, and then its latest ones."""
        return [
            [
                SnapshotFiles(self._root, group, self.manifest["fingerprint"], x)
                for x in (False, True)
            ]
            for group in range(len(self.manifest["groups"]))
        ]

    @functools.cached_property
    def _shared_description(self) -> dict[str, Any]:
        manifests.check_unchanged(self.manifest, self.path)
        return {name: self.manifest[name] for name in ("agent", "env", "own_parts", "jax_modes")}

    def describe(self, run: int, step: int | None = None) -> dict[str, Any]:
        """Returns which run and step this is, and the plain data that rebuilds its agent."""
        origin = {"run": run, "seed": int(self.table["seed"][run]), "step": step}
        shared, spec = self._shared_description, self.manifest["groups"][self.group(run)]["spec"]
        return shared | origin | {"settings": self.settings(run), "spec": spec}

    def snapshot_steps(self, run: int) -> list[int]:
        saved = {s for files in self._files[self.group(run)] for s in files.steps(self._rows[run])}
        # A run that ended early is still in its wave's later files.
        end = self._steps[run] if self.statuses[run] == "ok" else self.stopped_at(run)
        return sorted(s for s in saved if end is None or s <= end)

    def find_step(self, run: int, step: Any) -> int:
        """Returns `step` if a run has a snapshot there, or its last snapshot's step for None."""
        saved, status = self.snapshot_steps(run), self.statuses[run]
        if step is None and status == "ok" and saved[-1:] != [self._steps[run]]:
            raise self._damaged("", f"the final policy of run {run} is missing")
        if not saved:
            raise InputError(f"Run {run} of {self.path} has no saved policy. Its status: {status}.")
        wanted = saved[-1] if step is None else parsing.count("step", step)
        if wanted not in saved:
            nearest = sorted(sorted(saved, key=lambda known: abs(known - wanted))[:4])
            hint = f"The nearest are at {', '.join(map(str, nearest))}."
            raise InputError(f"Run {run} has no snapshot at step {wanted}. {hint}")
        return wanted

    def warn_if_unfinished(self, runs: Sequence[int], step: int) -> None:
        """Warns that the last snapshot of runs that were stopped is not a final policy."""
        if stopped := [
            run for run in runs if self.statuses[run] == "running" and not self.stopped_at(run)
        ]:
            text = f"Runs {stopped} did not finish. Their last snapshot is from step {step:,}."
            warnings.warn(text, stacklevel=4)

    def diverged_by(self, run: int, step: float) -> bool:
        """Returns whether a run's weights were no longer finite by a step."""
        return self.statuses[run] == "diverged" and self._steps[run] <= step

    def params(self, runs: Sequence[int], step: int, template: PyTree) -> Iterator[PyTree]:
        """Yields the policy params of some runs of one group."""
        regular, latest = self._files[self.group(runs[0])]
        rows = (self._rows[run] for run in runs)
        for is_regular, some in itertools.groupby(rows, lambda row: step in regular.steps(row)):
            yield from (regular if is_regular else latest).read(step, some, template)
