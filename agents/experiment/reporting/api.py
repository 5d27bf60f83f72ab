"""`report`: comparing algorithms over tasks and seeds, from run directories and outside scores."""

import dataclasses
import functools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from shoal.agents.experiment.common import console, files
from shoal.agents.experiment.config.options import accepts, given_options
from shoal.agents.experiment.reporting import analysis, labels, scores, searches, statistics, write
from shoal.agents.experiment.reporting.figures import runs as figures
from shoal.agents.experiment.reporting.figures import style, sweeps
from shoal.agents.experiment.reporting.options import ReportOptions
from shoal.agents.experiment.reporting.write import Files, tables
from shoal.agents.experiment.results import provenance, ranking
from shoal.agents.experiment.results.runs import (
    Runs,
    as_they_stand,
    by_point,
    final_metrics,
    load,
    measured,
    unfinished_steps,
)
from shoal.blocks.errors import InputError

_SWEPT = ["source", "task", "algorithm", "setting", "value", "seed", "raw", "diverged"]
_WHOLE_CURVE = 0.95
_WINNERS = (
    "Each search is shown by the re-test of its winner. That was the best of a few on these seeds, "
    "so it is a little optimistic. --finalists=all shows the others."
)
ALL_TASKS, _ENDS = "All tasks, normalised", ["estimate", "low", "high"]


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
      metrics: `task`, `algorithm`, `metric`: the mean over runs of each of the env's episode
        metrics, at the final evaluation. Of its `runs`, those that `diverged` have no value.
      tasks: the tasks that each algorithm is compared on.
      shown: the algorithms that have colours in the figures, in order. With over 12, those are the
        best 6 and the worst 2. Only they are in `improvement`, and have intervals in curves.
      sources: for each run directory, what was run there, in words.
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
    metrics: pd.DataFrame = dataclasses.field(repr=False)
    tasks: dict[str, list[str]] = dataclasses.field(repr=False)
    shown: list[str] = dataclasses.field(repr=False)
    normalized: bool
    notes: list[str]
    intervals: str
    sources: dict[str, dict[str, str]] = dataclasses.field(repr=False)
    _style: style.Style = dataclasses.field(repr=False)
    _options: ReportOptions = dataclasses.field(repr=False)
    _analysis: analysis.Analysis = dataclasses.field(repr=False)

    def __str__(self) -> str:
        parts = []
        for rows in filter(None, (self._summary_cells(), self._metric_cells())):
            cells = [[text.replace("\n[", " [") for text in row.values()] for row in rows]
            parts.append(console.format_table([*rows[0]], cells))
        notes = map(self._style.with_labels, self.notes)
        return write.with_notes("\n\n".join(parts), notes)

    def _metric_cells(self) -> list[dict[str, str]]:
        label = self._style.label
        return [
            {"Task": label(row.task), "Algorithm": label(row.algorithm), "Metric": row.metric}
            | {"Mean": write.interval(row.estimate, row.low, row.high)}
            | {"Diverged": f"{row.diverged} of {row.runs}"}
            for row in self.metrics.itertuples()
        ]

    def _summary_cells(self) -> list[dict[str, str]]:
        """Formats a row for each algorithm, best first. An interval is a cell's second line."""
        titles, rows, label = statistics.metrics(self.normalized), [], self._style.label
        for task, table in self.summary.groupby("task", sort=False):
            table = table[table["metric"].isin(titles)].sort_values("rank", kind="stable")
            for name, metrics in table.groupby("algorithm", sort=False):
                cells = ({"Task": label(task)} if task else {}) | {"Algorithm": label(name)}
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

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        """`task`, `algorithm`: the IQM of the raw final scores of the algorithms that are `shown`.

        Where `task` is empty it is that of the normalised scores on all tasks. Of its `runs`, some
        `diverged`.
        """
        counts = self._by_task().rename(columns={"size": "runs"})
        rows = self._analysis.raw_iqms(self.shown).merge(counts, on=["algorithm", "task"])
        rows.loc[rows["iqm"].isna(), _ENDS] = math.nan
        if rows["task"].nunique() > 1:
            overall = self.summary.query("metric == 'iqm' and task == ''")
            rows = pd.concat([rows, overall[overall["algorithm"].isin(self.shown)]])
        return rows[["task", "algorithm", *_ENDS, "runs", "diverged"]].reset_index(drop=True)

    def _table_files(self) -> dict[str, bytes]:
        if not (cells := table_cells(self)):
            return {}
        columns = [(end, name) for name in self.shown for end in (*_ENDS, "diverged")]
        wide = self.table.pivot(index="task", columns="algorithm")
        wide = wide.reindex(self.table["task"].unique(), columns=columns)
        label = self._style.label
        titles = [f"{label(name)} {end}".removesuffix(" estimate") for end, name in columns]
        rows = ([label(task) or ALL_TASKS, *row] for task, *row in wide.itertuples())
        return {
            "table.csv": files.as_csv([["task", *titles], *rows]),
            "table.md": tables.markdown(cells).encode(),
            "table.tex": tables.latex(cells, "" in wide.index).encode(),
        }

    def _draw(self) -> write.Figures:
        """Draws every figure that there is data for."""
        unit, summary = "Normalised score" if self.normalized else "Score", self.summary
        chosen = figure_style(self)
        if chosen.drawn:
            titles = statistics.metrics(self.normalized)
            metrics = ["iqm"] if (summary["task"] != "").any() else titles
            rows = summary[
                summary["algorithm"].isin(chosen.drawn) & summary["metric"].isin(metrics)
            ]
            yield "aggregates", figures.aggregates(rows, titles, chosen, unit), rows
        if len(rows := self.profiles):
            yield "performance_profiles", figures.profiles(rows, chosen, unit), rows
        if len(rows := self.improvement):
            yield "improvement", figures.improvement(rows, chosen), rows
        for name, rows in (("sample_efficiency", self.curves), ("training", self.training_curves)):
            axis = f"{unit} in training" if name == "training" else unit
            for i, (_, part) in enumerate(rows.groupby(rows["task"] != "")):
                if part.duplicated(["algorithm", "task"]).any():
                    yield f"{name}_by_task" if i else name, figures.curves(part, chosen, axis), part
        iqms = self._analysis.raw_iqms(self.sweeps["algorithm"].unique())
        for i, (_, rows) in enumerate(self.sweeps.groupby("source", sort=False), start=1):
            figure = sweeps.by_setting(rows, iqms, chosen)
            yield f"sweep_{i}", figure, rows.merge(iqms, on=["algorithm", "task"])
            if len(cells := sweeps.cells(rows)):
                yield f"heat_map_{i}", sweeps.heat_maps(cells, rows, chosen), cells

    def figures(self) -> dict[str, Figure]:
        """Draws the figures, for you to change or to save.

        Returns:
          Each matplotlib figure, under the name that its files have, such as "aggregates".
        """
        return {name: figure for name, figure, _ in write.draw(self._draw(), self._options.width)}

    def write(self, out: files.PathLike) -> Path:
        """Writes the page, the figures and the tables.

        Args:
          out: the directory. An earlier report in it is not overwritten.

        Returns:
          The page's path.
        """
        return write.publish(out, self._files)

    def _files(self) -> Files:
        contents = self._table_files() | {
            "summary.csv": files.table_as_csv(self.summary),
            "improvement.csv": files.table_as_csv(self.improvement),
            "final_scores.csv": files.table_as_csv(self.scores),
            "scores.npz": write.rliable_arrays(self.history, self.scores, self.tasks),
            "marl_eval.json": files.as_json(write.marl_eval(self.history, self.scores)),
        }
        if len(self.metrics):
            contents["metrics.csv"] = files.table_as_csv(self.metrics)
        values = {
            "report": self,
            "metrics": self._metric_cells(),
            "summary": self._summary_cells(),
            "by_task": self._by_task(),
        }
        values |= {"label": self._style.label, "smooth": self._options.smooth // 2 * 2 + 1}
        values["notes"] = [*map(self._style.with_labels, self.notes)]
        drawn = write.draw(self._draw(), self._options.width)
        return write.render(drawn, contents, "runs.html", values, self._options.formats)


def figure_style(report: Report) -> style.Style:
    """Returns a report's style, with labels that say what a figure alone would hide."""
    iqms, curves = report.summary[report.summary["metric"] == "iqm"], report.curves
    counts = iqms.groupby("algorithm")[["diverged", "runs"]].sum()
    texts = {
        name: f"{report._style.label(name)} [{failed} of {runs} diverged]"
        for name, failed, runs in counts[counts["diverged"] > 0].itertuples()
    }
    ends = curves.groupby(["algorithm", curves["task"] == ""])["step"].max().groupby(level=0)
    if (ends.min() < _WHOLE_CURVE * ends.max()).any():
        texts[""] = "All tasks, up to the shortest budget"
    return dataclasses.replace(report._style, labels={**report._style.labels, **texts})


def render(report: Report) -> Files:
    """Returns all of a report's files."""
    return report._files()


def table_cells(report: Report) -> list[dict[str, str]]:
    """Formats `Report.table`, with a row for each task and a column for each algorithm."""
    label, cells = report._style.label, []
    for task, rows in report.table.groupby("task", sort=False):
        texts = {row.algorithm: write.counted_interval(row) for row in rows.itertuples()}
        by_name = {label(name): texts.get(name, "-") for name in report.shown}
        cells.append({"": label(task) or ALL_TASKS} | by_name)
    return cells


def _with_unfinished(runs: Runs, notes: list[str]) -> Runs:
    try:
        runs = as_they_stand(runs)
    except InputError as error:
        notes.append(f"The unfinished runs in {runs.path} could not be evaluated. {error}")
    if steps := unfinished_steps(runs):
        notes.append(
            f"{console.counted(len(steps), 'run')} in {runs.path} did not finish. Each is scored "
            f"at the step in its name, of the {runs.manifest['steps']:,} that its schedules span."
        )
    return runs


def _sources(
    label: str | None, source: Any, options: ReportOptions, notes: list[str]
) -> list[labels.Source]:
    """Opens a run directory, or a search's re-test, with a part for each point of any grid."""
    folder, winner = searches.retest(source) or (source, None)
    is_winner = folder is not source and options.finalists == "winner"
    if is_winner and winner is None:
        raise InputError(
            f"The search in {folder.parent} has no winner yet. Resume it, or give --finalists=all."
        )
    runs = _open(folder, options.evaluations, notes)
    if is_winner:
        runs = runs[runs.table["configuration"] == winner]
        notes += [_WINNERS] * (_WINNERS not in notes)
    return [labels.Source(label, measured(x, options.measure), is_winner) for x in by_point(runs)]


def _open(source: Any, evaluations: files.PathLike | None, notes: list[str]) -> Runs:
    """Opens some runs. With `evaluations`, drops the configurations that those left out."""
    if not isinstance(source, Runs | str | os.PathLike):
        raise InputError(f"A report takes Runs and paths, not {source!r}. Tables go in scores=.")
    if evaluations is None:
        return _with_unfinished(source if isinstance(source, Runs) else load(source), notes)
    runs = load(source.path if isinstance(source, Runs) else source, evaluations=evaluations)
    runs = _with_unfinished(runs[source.table["run"]] if isinstance(source, Runs) else runs, notes)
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


def _metric_values(all_series: Sequence[labels.Series]) -> pd.DataFrame:
    """Returns each finished run's `value` of each episode `metric`, with its algorithm and task."""
    rows = [
        (series.task, series.algorithm, name, value)
        for series in all_series
        for name, values in final_metrics(series.runs).items()
        for value in values
    ]
    return pd.DataFrame(rows, columns=["task", "algorithm", "metric", "value"])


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
    if chosen.measure != "final":
        notes.append(f"The scores of your runs are their {chosen.measure}, in place of returns.")
    sources = [part for item in labels.flatten(runs) for part in _sources(*item, chosen, notes)]
    result = compare(labels.name_series(sources, chosen, notes), chosen, notes)
    if chosen.out is not None:
        result.write(chosen.out)
    return result


def compare(
    all_series: Sequence[labels.Series],
    chosen: ReportOptions,
    notes: list[str],
    floors: Mapping[str, float] = {},
) -> Report:
    """Returns the report on runs that have their names, and on any outside scores."""
    data = scores.collect(all_series, chosen, notes, floors)
    measures = analysis.Analysis(data, chosen)
    ranked = analysis.best_first(summary := measures.summary())
    given, tasks = ([*data.runs[name].unique()] for name in ("algorithm", "task"))
    looks = style.choose(ranked, given, tasks, chosen)
    drawn, shown, swept = looks.drawn, [*looks.looks], _sweeps(all_series, data.final)
    if len(shown) < len(drawn):
        some = "" if len(drawn) == len(ranked) else f" {len(drawn)} of all {len(ranked)} are drawn."
        notes.append(
            f"The figures give colours to {len(shown)} algorithms, the best and the worst, and "
            f"draw the others in grey.{some} To choose, give --show."
        )
    elif len(drawn) < len(ranked):
        notes.append(
            f"The figures show the {len(drawn)} of {len(ranked)} algorithms that were chosen."
        )
    notes += measures.caveats(summary)
    if len(parts := write.marl_environments(data.final)) > 1:
        notes.append(
            "marl-eval needs the same number of runs for every algorithm and task, so "
            f"marl_eval.json has them in {len(parts)} environments: {labels.listed(parts)}."
        )
    return Report(
        summary=summary,
        scores=data.final,
        history=data.history,
        curves=measures.curves(data.history, drawn, shown),
        training_curves=measures.curves(data.training, drawn, shown),
        profiles=measures.profiles(drawn, shown),
        improvement=measures.improvement(shown),
        sweeps=swept,
        metrics=measures.episode_metrics(_metric_values(all_series)),
        tasks=data.tasks,
        shown=shown,
        normalized=data.normalized,
        notes=notes,
        intervals=chosen.intervals,
        sources={str(s.runs.path): provenance.describe(s.runs.manifest) for s in all_series},
        _style=looks,
        _options=chosen,
        _analysis=measures,
    )
