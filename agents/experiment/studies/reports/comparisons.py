"""Comparing a study's final runs: their scale, paired differences, and curves by wall time."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from shoal.agents.experiment.reporting import statistics
from shoal.agents.experiment.reporting.api import Report
from shoal.agents.experiment.reporting.labels import Series
from shoal.agents.experiment.reporting.options import ReportOptions
from shoal.agents.experiment.results.runs import Runs, lowest_seen
from shoal.agents.experiment.storage import reader

ENDS = ["estimate", "low", "high"]


def observed_bounds(all_series: Sequence[Series]) -> tuple[float, float]:
    """Returns the lowest and the highest mean of any evaluation, or else a range of 1."""
    means = np.concatenate([reader.mean_returns(s.runs.evaluations) for s in all_series])
    finite = means[np.isfinite(means)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
    return low, high if low < high else low + 1


def floors(all_series: Sequence[Series]) -> dict[str, float]:
    """Returns each task's lowest score, which a diverged run counts as under every answer."""
    found: dict[str, float] = {}
    for series in all_series:
        found[series.task] = min(found.get(series.task, np.inf), lowest_seen(series.runs))
    return found


def _paired(first: pd.DataFrame, second: pd.DataFrame, options: ReportOptions) -> Iterator[tuple]:
    """Yields the difference of two algorithms' IQMs over all tasks, and then on each."""
    both = first.merge(second, on=["task", "seed"], suffixes=("", "_other"))
    tasks = dict(iter(both.groupby("task", sort=False)))

    def interval(parts: Any, column: str) -> np.ndarray:
        arrays = [rows[[column, f"{column}_other"]].to_numpy(float).T for rows in parts]
        resamples, expand = max(options.resamples // 5, 2), options.intervals == "expanded"
        return statistics.interval(
            statistics.difference, arrays, resamples, options.bootstrap_seed, expand
        )

    if len(tasks) > 1:
        yield "", *interval(tasks.values(), "score")
    yield from ((task, *interval([rows], "raw")) for task, rows in tasks.items())


def _scores(report: Report, algorithm: str) -> pd.DataFrame:
    return report.scores[report.scores["algorithm"] == algorithm]


def differences(reports: Mapping[str, Report], options: ReportOptions) -> pd.DataFrame:
    """Returns `StudyReport.differences`."""
    rows = [
        (answer, *pair, *row)
        for answer, report in reports.items()
        for pair in itertools.combinations(report.shown, 2)
        for row in _paired(_scores(report, pair[0]), _scores(report, pair[1]), options)
    ]
    return pd.DataFrame(rows, columns=["answer", "algorithm", "other", "task", *ENDS])


def gains(
    reports: Mapping[str, Report], pairs: Sequence[tuple[str, str]], options: ReportOptions
) -> pd.DataFrame:
    """Returns `StudyReport.gains`, for some pairs of answers."""
    rows = [
        (name, answer, other, *row)
        for answer, other in pairs
        if answer in reports and other in reports
        for name in reports[answer].scores["algorithm"].unique()
        for row in _paired(_scores(reports[answer], name), _scores(reports[other], name), options)
    ]
    return pd.DataFrame(rows, columns=["algorithm", "answer", "other", "task", *ENDS])


def seconds_per_run(runs: Runs, directory: Runs) -> pd.DataFrame:
    """Returns the `seconds` that each `run` had taken at each `step`, as its share of its batch's.

    Runs that train together have the same rows in time.csv. Without that division, a run would
    seem slower for having had more beside it.
    """
    times = directory.times
    together = times.groupby(["step", "wall_time"])["run"].transform("size")
    taken = times.groupby("run")["wall_time"].diff().fillna(times["wall_time"]) / together
    times = times.assign(seconds=taken.groupby(times["run"]).cumsum())
    return times[times["run"].isin(runs.table["run"])]


def by_wall_time(
    curves: pd.DataFrame, times: Mapping[tuple[str, str], pd.DataFrame]
) -> pd.DataFrame:
    """Adds the mean `seconds` at each step to a report's curves, given the times of each job."""
    parts = []
    overall_first = curves.sort_values("task", key=lambda task: task != "", kind="stable")
    for (name, task), rows in overall_first.groupby(["algorithm", "task"], sort=False):
        seconds = []
        for logged in (
            x for (a, t), x in times.items() if a == name and task in (t, "") and len(x)
        ):
            means = logged.groupby("step")["seconds"].mean()
            seconds.append(np.interp(rows["step"], [0, *means.index], [0, *means]))
        parts += [rows.assign(seconds=np.mean(seconds, axis=0))] if seconds else []
    return pd.concat(parts or [curves[:0].assign(seconds=0.0)], ignore_index=True)
