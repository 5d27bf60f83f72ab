"""`report`: comparing algorithms over tasks and seeds, from run directories and outside scores."""

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from shoal.agents.experiment.common import console, files
from shoal.agents.experiment.config.options import accepts, given_options
from shoal.agents.experiment.reporting import analysis, figures, labels, scores, statistics, write
from shoal.agents.experiment.reporting.options import ReportOptions
from shoal.agents.experiment.reporting.searches import is_search
from shoal.agents.experiment.results import ranking
from shoal.agents.experiment.results.runs import Runs, load
from shoal.blocks.errors import InputError

MAX_SHOWN = 12
_SWEPT = ["source", "task", "algorithm", "setting", "value", "seed", "raw", "diverged"]


@dataclasses.dataclass(frozen=True, eq=False)
class Report:
    """The tables that compare algorithms. Printing it shows the summary and the notes.

    Each `estimate` comes with `low` and `high`, the ends of its 95% interval.

    Attributes:
      summary: `algorithm`, `metric`: iqm, mean, median and optimality_gap. `task` is empty if they
        are over all tasks, and `rank` is by the IQM. Of its `runs`, some `diverged` or crashed.
      scores: `algorithm`, `task`, `seed`, `step`, `score`, `raw`, `diverged`: the final score of
        each run that counts, after and before normalisation.
      history: the same, for every step at which a run has a score.
      curves: `algorithm`, `task`, `step`: the IQM of `history`. An empty task means all of them.
      training_curves: the same, from the returns of training episodes.
      profiles: `algorithm`, `threshold`: the share of runs that score above it.
      improvement: `algorithm`, `other`: the chance that a run of the first beats one of the other.
        `diverged` and `other_diverged` count such runs of each.
      sweeps: `source`, `task`, `algorithm`, `setting`, `value`, `seed`, `raw`, `diverged`: each
        swept value of each run.
      tasks: the tasks that each algorithm is compared on.
      shown: the algorithms in the figures, and so in the four tables behind them, best first.
      normalized: whether the scores of all tasks are on one scale.
      notes: everything irregular about the data, and what was done about it.
      intervals: the method of the intervals.
    """

    summary: pd.DataFrame
    scores: pd.DataFrame = dataclasses.field(repr=False)
    history: pd.DataFrame = dataclasses.field(repr=False)
    curves: pd.DataFrame = dataclasses.field(repr=False)
    training_curves: pd.DataFrame = dataclasses.field(repr=False)
    profiles: pd.DataFrame = dataclasses.field(repr=False)
    improvement: pd.DataFrame = dataclasses.field(repr=False)
    sweeps: pd.DataFrame = dataclasses.field(repr=False)
    tasks: dict[str, list[str]] = dataclasses.field(repr=False)
    shown: list[str] = dataclasses.field(repr=False)
    normalized: bool
    notes: list[str]
    intervals: str = "expanded"

    def __str__(self) -> str:
        rows = self._summary_cells()
        cells = [[text.replace("\n[", " [") for text in row.values()] for row in rows]
        return write.with_notes(console.format_table([*rows[0]], cells), self.notes)

    def _summary_cells(self) -> list[dict[str, str]]:
        """Formats a row for each algorithm, best first. An interval is a cell's second line."""
        titles, rows = statistics.metrics(self.normalized), []
        for task, table in self.summary.groupby("task", sort=False):
            table = table[table["metric"].isin(titles)].sort_values("rank", kind="stable")
            for name, metrics in table.groupby("algorithm", sort=False):
                cells = ({"Task": task} if task else {}) | {"Algorithm": name}
                for row in metrics.itertuples():
                    cells[titles[row.metric]] = write.interval(row.estimate, row.low, row.high)
                rows.append(cells | {"Diverged": f"{row.diverged} of {row.runs}"})
        return rows

    def _by_task(self) -> pd.DataFrame:
        """Describes the raw final scores of each algorithm on each task."""
        measures = {name: ("raw", name) for name in ("size", "mean", "std", "min", "max")}
        by_task = self.scores.groupby(["task", "algorithm"], sort=False, as_index=False)
        table = by_task.agg(iqm=("raw", ranking.score), diverged=("diverged", "sum"), **measures)
        table = table.sort_values(["task", "iqm"], ascending=[True, False])
        # What the summary leaves blank would flatter here too.
        for row in self.summary.query("estimate.isna() and metric in ('iqm', 'mean')").itertuples():
            blank = (table["algorithm"] == row.algorithm) & (table["diverged"] > 0)
            table.loc[blank & ((table["task"] == row.task) | (not row.task)), row.metric] = math.nan
        return table

    def _figures(self) -> write.Figures:
        """Draws every figure that there is data for."""
        unit = "Normalised score" if self.normalized else "Score"
        counts = self.summary[self.summary["metric"] == "iqm"].groupby("algorithm")
        texts = {
            name: f"{name} [{failed} of {runs} diverged]" if failed else name
            for name, failed, runs in counts[["diverged", "runs"]]
            .sum()
            .loc[self.shown]
            .itertuples()
        }
        if self.shown:
            titles = statistics.metrics(self.normalized)
            yield "aggregates", figures.aggregates(self.summary, titles, texts, unit)
        if len(self.profiles):
            yield "performance_profiles", figures.profiles(self.profiles, texts, unit)
        if len(self.improvement):
            yield "improvement", figures.improvement(self.improvement, texts)
        for name, rows in (("sample_efficiency", self.curves), ("training", self.training_curves)):
            axis = f"{unit} in training" if name == "training" else unit
            for i, (_, part) in enumerate(rows.groupby(rows["task"] != "")):
                if part.duplicated(["algorithm", "task"]).any():
                    yield f"{name}_by_task" if i else name, figures.curves(part, texts, axis)
        for i, (_, rows) in enumerate(self.sweeps.groupby("source", sort=False), start=1):
            yield f"sweep_{i}", figures.sweep(rows)

    def write(self, out: files.PathLike) -> Path:
        """Writes the page, the figures and the tables.

        Args:
          out: the directory. An earlier report in it is not overwritten.

        Returns:
          The page's path.
        """
        tables = {
            "summary.csv": files.table_as_csv(self.summary),
            "improvement.csv": files.table_as_csv(self.improvement),
            "final_scores.csv": files.table_as_csv(self.scores),
            "scores.npz": write.rliable_arrays(self.history, self.scores, self.tasks),
            "marl_eval.json": files.as_json(write.marl_eval(self.history, self.scores)),
        }
        values = {"report": self, "summary": self._summary_cells(), "by_task": self._by_task()}
        return write.publish(out, self._figures(), tables, "runs.html", values)


def _open(source: Any, evaluations: files.PathLike | None, notes: list[str]) -> Runs:
    """Opens some runs. With `evaluations`, drops the configurations that those left out."""
    if is_search(source):
        raise InputError(
            f"{getattr(source, 'path', source)} is a search, and searches have a report of their "
            "own: give shoal-report only searches, or call report_searches. To compare its "
            "finalists with runs, give its folder retest."
        )
    if not isinstance(source, Runs | str | os.PathLike):
        raise InputError(f"A report takes Runs and paths, not {source!r}. Tables go in scores=.")
    if evaluations is None:
        return source if isinstance(source, Runs) else load(source)
    runs = load(source.path if isinstance(source, Runs) else source, evaluations=evaluations)
    runs = runs[source.table["run"]] if isinstance(source, Runs) else runs
    table, by = runs.table, runs.table["configuration"]
    evaluated, failed = table["run"].isin(runs.evaluations["run"]), table["status"] != "ok"
    kept = evaluated.groupby(by).transform("any") | failed.groupby(by).transform("all")
    if kept.all() or not kept.any():
        return runs
    absent = labels.listed(table["run"][~kept])
    notes.append(f"Left out of {runs.path}, as they were not evaluated again: run {absent}.")
    return runs[kept]


def _sweeps(all_series: Sequence[labels.Series], final: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for series in all_series:
        runs = final[(final["algorithm"] == series.algorithm) & (final["task"] == series.task)]
        runs = runs[runs["seed"].isin(series.runs.table["seed"].astype(str))]
        names, scored = (str(series.runs.path), series.task, series.algorithm), runs[_SWEPT[-3:]]
        rows += [(*names, *item, *run) for item in series.swept.items() for run in scored.values]
    return pd.DataFrame(rows, columns=_SWEPT, dtype=object).astype({"raw": float, "diverged": bool})


@accepts(ReportOptions.describe())
def report(*runs: Any, **options: Any) -> Report:
    """Compares algorithms over tasks and seeds. Each configuration is an algorithm of its own.

    See "Deep Reinforcement Learning at the Edge of the Statistical Precipice"
    (Agarwal et al., 2021).

    Args:
      *runs: `Runs`, paths of run directories, lists of those, or dicts from your own names to them.
      **options: the fields of `ReportOptions`, such as `scores`, `reference` and `out`.

    Returns:
      The tables. With `out`, they are also written there, with figures and a page.
    """
    chosen = ReportOptions(**given_options(report, options))
    write.check_free(chosen.out)
    other = chosen.evaluations
    notes = [] if other is None else [f"Evaluations come from {other}, in place of eval.csv."]
    directories = [(label, _open(source, other, notes)) for label, source in labels.flatten(runs)]
    all_series = labels.name_series(directories, chosen, notes)
    data = scores.collect(all_series, chosen, notes)
    tables = analysis.Analysis(data, chosen)
    ranked = analysis.best_first(summary := tables.summary())
    if len(shown := ranked[:MAX_SHOWN]) < len(ranked):
        notes.append(f"The figures show the best {MAX_SHOWN} of {len(ranked)} algorithms.")
    notes += tables.caveats(summary)
    if len(parts := write.marl_environments(data.final)) > 1:
        notes.append(
            "marl-eval needs the same number of runs for every algorithm and task, so "
            f"marl_eval.json has them in {len(parts)} environments: {labels.listed(parts)}."
        )
    result = Report(
        summary=summary,
        scores=data.final,
        history=data.history,
        curves=tables.curves(data.history, shown),
        training_curves=tables.curves(data.training, shown),
        profiles=tables.profiles(shown),
        improvement=tables.improvement(shown),
        sweeps=_sweeps(all_series, data.final),
        tasks=data.tasks,
        shown=shown,
        normalized=data.normalized,
        notes=notes,
        intervals=chosen.intervals,
    )
    if chosen.out is not None:
        result.write(chosen.out)
    return result
