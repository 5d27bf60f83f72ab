"""Computing a report's tables from the scores that count."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pandas as pd

from shoal.agents.experiment.reporting import scores, statistics
from shoal.agents.experiment.reporting.labels import listed
from shoal.agents.experiment.reporting.options import ReportOptions
from shoal.agents.experiment.reporting.statistics import METRICS, Statistic
from shoal.agents.experiment.results import ranking

_ENDS = ["estimate", "low", "high"]
_FEW_RUNS = 10


def smoothed(curves: np.ndarray, window: int) -> np.ndarray:
    """Returns the centred moving average of curves [steps, runs].

    The window narrows towards both ends, so a curve does not lag, and its ends stay where they are.
    """
    steps = np.arange(len(curves))
    reach = np.minimum(window // 2, np.minimum(steps, steps[::-1]))
    return np.stack([curves[i - n : i + n + 1].mean(axis=0) for i, n in enumerate(reach)])


class Analysis:
    """Measures algorithms over their tasks. Every interval starts from the same seed."""

    def __init__(self, data: scores.Scores, options: ReportOptions) -> None:
        self._data, self._options = data, options
        score, diverged, task = (data.final[name] for name in ("score", "diverged", "task"))
        far_below = -2 * score.abs().groupby(data.final["algorithm"]).transform("max") - 1
        self._final = data.final.assign(
            ordinal=score.mask(diverged, -np.inf),  # Never ties with a run that finished.
            lowered=score.mask(diverged & task.isin(data.unbounded), far_below),
        )

    def _arrays(self, algorithm: str, tasks: Sequence[str], column: str = "score") -> list:
        return scores.by_task(self._final, algorithm, tasks, column)

    def _count(self, algorithm: str, tasks: Sequence[str] | None) -> tuple[int, int]:
        """Counts the runs that ended on some tasks or on all, and those that failed."""
        runs = self._data.runs[self._data.runs["status"] != "unfinished"]
        runs = runs[(runs["algorithm"] == algorithm) & (tasks is None or runs["task"].isin(tasks))]
        return len(runs), int((runs["status"] != "ok").sum())

    def interval(self, statistic: Statistic, tasks: list, trials: int = 0) -> np.ndarray:
        """As `statistics.interval`, with the report's options."""
        options, resamples = self._options, self._options.resamples
        if statistic is not statistics.aggregates:
            resamples = max(resamples // 5, 2)  # These have many points, and are read by eye.
        seed, expand = options.bootstrap_seed, options.intervals == "expanded"
        return statistics.interval(statistic, tasks, resamples, seed, expand, trials)

    def episode_metrics(self, values: pd.DataFrame) -> pd.DataFrame:
        """Returns the mean `value` over runs, with its interval, by task, algorithm and metric."""
        names, rows = ["task", "algorithm", "metric"], []
        for (task, algorithm, name), x in values.groupby(names, sort=False)["value"]:
            ends = np.full(3, np.nan)
            if np.isfinite(x).all():
                ends = self.interval(statistics.aggregates, [x.to_numpy()])[
                    :, [*METRICS].index("mean")
                ]
            rows.append((task, algorithm, name, *ends, *self._count(algorithm, [task])))
        return pd.DataFrame(rows, columns=[*names, *_ENDS, "runs", "diverged"])

    def _aggregates(self, compared: scores.Tasks) -> dict[str, np.ndarray]:
        """Returns each algorithm's estimates and ends, [3, metrics], with NaN where they flatter.

        One that rests on an unbounded task's lowest score is only an upper bound. It is kept if it
        is no better than any that does not, since its place is then right.
        """
        ends, is_exact = {}, {}
        for name, tasks in compared.items():
            ends[name] = self.interval(statistics.aggregates, self._arrays(name, tasks))
            lowered = statistics.aggregates(self._arrays(name, tasks, "lowered"))
            is_exact[name] = np.isclose(ends[name][0], lowered, rtol=1e-9, atol=0)
            # The shortfall below 1 cannot be negative, and means nothing on a task's own scale.
            ends[name][:, -1] = ends[name][:, -1].clip(0) if self._data.normalized else np.nan
        quality = {name: ends[name][0] * [1, 1, 1, -1] for name in compared}
        exact = [np.where(is_exact[name], quality[name], np.nan) for name in compared]
        worst = np.fmin.reduce(exact, initial=np.nan)
        return {n: np.where(is_exact[n] | (quality[n] <= worst), ends[n], np.nan) for n in compared}

    def summary(self) -> pd.DataFrame:
        """Returns `Report.summary`. An algorithm that has no aggregates gets NaN."""
        data, rows = self._data, []
        by_task = data.runs.groupby("task", sort=False)
        for task, runs in [("", data.runs)] if data.pooled else by_task:
            scored = data.final["algorithm"][data.final["task"] == task]
            compared = data.tasks if data.pooled else {name: [task] for name in scored}
            keys = {n: ranking.sort_key(*self._arrays(n, compared[n], "ordinal")) for n in compared}
            ranks = {name: i for i, name in enumerate(sorted(keys, key=keys.__getitem__), start=1)}
            aggregates = self._aggregates(compared)
            for name in runs["algorithm"].unique():
                ends = aggregates.get(name, np.full((3, len(METRICS)), np.nan))
                counts = self._count(name, [task] if task else compared.get(name))
                about = (task, ranks.get(name, math.nan), *counts)
                rows += [(name, *row, *about) for row in zip(METRICS, *ends, strict=True)]
        columns = ["algorithm", "metric", *_ENDS, "task", "rank", "runs", "diverged"]
        return pd.DataFrame(rows, columns=columns)

    def _estimate(
        self, statistic: Statistic, tasks: list, with_interval: bool, trials: int = 0
    ) -> np.ndarray:
        if with_interval:
            return self.interval(statistic, tasks, trials)
        estimate = statistic(tasks)
        return np.array([estimate, *np.full((2, *estimate.shape), np.nan)])

    def profiles(self, algorithms: Sequence[str], with_intervals: Collection[str]) -> pd.DataFrame:
        """Returns the share of runs above each of a range of scores, if the tasks are pooled."""
        rows, tasks = [], self._data.tasks
        if algorithms and self._data.pooled:
            pooled = np.concatenate([x for a in algorithms for x in self._arrays(a, tasks[a])])
            # A few huge scores would squeeze all the others into a corner.
            bottom, top = np.quantile(pooled, [0.05, 0.95])
            reach = top - bottom or np.inf
            low, high = max(pooled.min(), bottom - reach), min(pooled.max(), top + reach)
            margin = 0.02 * (high - low) or 0.5
            grid = np.linspace(low - margin, high + margin, 101)
            for name in algorithms:
                x = self._arrays(name, tasks[name], "ordinal")
                ends = self._estimate(
                    lambda x: statistics.profile(x, grid),
                    x,
                    name in with_intervals,
                    sum(map(len, x)),
                )
                rows += [(name, *row) for row in zip(grid, *ends, strict=True)]
        return pd.DataFrame(rows, columns=["algorithm", "threshold", *_ENDS])

    def improvement(self, algorithms: Sequence[str]) -> pd.DataFrame:
        """Returns the probability of improvement for each pair that shares a task."""
        rows, tasks = [], self._data.tasks
        for pair in itertools.combinations([name for name in algorithms if name in tasks], 2):
            if shared := [task for task in tasks[pair[0]] if task in tasks[pair[1]]]:
                x, y = (self._arrays(name, shared, "ordinal") for name in pair)
                trials = min(sum(map(len, x)), sum(map(len, y)))
                ends = self.interval(statistics.improvement, x + y, trials)
                rows.append((*pair, *ends, *(self._count(name, shared)[1] for name in pair)))
        columns = ["algorithm", "other", *_ENDS, "diverged", "other_diverged"]
        return pd.DataFrame(rows, columns=columns)

    def curves(
        self, history: pd.DataFrame, algorithms: Sequence[str], with_intervals: Collection[str]
    ) -> pd.DataFrame:
        """Returns the IQM against steps on each task, and over all, where `task` is empty."""
        rows = []
        for name in algorithms:
            scopes = {task: [task] for task in history["task"][history["algorithm"] == name]}
            if self._data.pooled and len(self._data.tasks.get(name, ())) > 1:
                scopes[""] = self._data.tasks[name]
            for task, tasks in scopes.items():
                steps, arrays = scores.frames(history, name, tasks)
                arrays = [smoothed(x, self._options.smooth) for x in arrays]
                ends = (
                    self._estimate(statistics.iqm, arrays, name in with_intervals) if arrays else ()
                )
                rows += [(name, task, *row) for row in zip(steps, *ends, strict=True)]
        return pd.DataFrame(rows, columns=["algorithm", "task", "step", *_ENDS])

    def raw_iqms(self, algorithms: Collection[str]) -> pd.DataFrame:
        """Returns the IQM of some algorithms' raw final scores on each task, with its interval."""
        final = self._final[self._final["algorithm"].isin(algorithms)]
        by_task = final.groupby(["algorithm", "task"], sort=False)["raw"]
        rows = [(*key, *self.interval(statistics.iqm, [x.to_numpy(float)])) for key, x in by_task]
        return pd.DataFrame(rows, columns=["algorithm", "task", *_ENDS])

    def caveats(self, summary: pd.DataFrame) -> Iterator[str]:
        """Yields a note for each way in which the summary tells less than it seems to."""
        iqms, final = summary[summary["metric"] == "iqm"].sort_values("rank"), self._data.final
        scored = iqms[iqms["estimate"].notna() & (iqms["diverged"] < iqms["runs"])].sort_index()
        fewest = final.groupby(["algorithm", "task"]).size().groupby("algorithm").min()
        alike = scored[~(scored["low"] < scored["high"]) & (scored["algorithm"].map(fewest) > 1)]
        if names := listed(alike["algorithm"].unique()):
            yield (
                f"The runs of {names} scored alike, which leaves no spread to make an interval of. "
                "That does not show that another seed would."
            )
        shown = summary["metric"].isin(statistics.metrics(self._data.normalized))
        blank = summary[shown & summary["estimate"].isna() & summary["rank"].notna()]
        if names := listed(blank["algorithm"].unique()):
            yield (
                f"Some aggregates of {names} are left blank. With only final scores, a diverged "
                "run counts as the worst run that finished, which would flatter. Give --reference, "
                "whose low sets a true bottom."
            )
        demoted = iqms["estimate"] > iqms.groupby("task")["estimate"].cummin()
        if names := listed(iqms["algorithm"][demoted & (iqms["diverged"] > 0)].unique()):
            yield (
                f"So many runs of {names} diverged that they are part of the IQM, and the lowest "
                "score seen may flatter them. Such an algorithm ranks below any that lost fewer. A "
                "reference's low can set a truer bottom."
            )
        if self._options.intervals == "percentile":
            yield (
                "These are rliable's percentile intervals. They cover less than 95% when a task "
                "has few runs: about 75% for three runs on one task."
            )
        elif (scored["runs"][scored["low"].notna()] < _FEW_RUNS).any():
            yield (
                f"Some intervals rest on fewer than {_FEW_RUNS} runs. They are widened for that, "
                "but cannot allow for a kind of failure that none of those runs had."
            )


def best_first(summary: pd.DataFrame) -> list[str]:
    """Orders the algorithms that have a rank by it, or over several tasks by its mean."""
    rows = summary[summary["metric"] == "iqm"].dropna(subset="rank")
    places = (rows["rank"] - 0.5) / rows.groupby("task")["rank"].transform("size")
    return [*places.groupby(rows["algorithm"], sort=False).mean().sort_values(kind="stable").index]
