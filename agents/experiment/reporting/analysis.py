"""The tables of a report, from the scores that count."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from shoal.agents.experiment.reporting import samples, statistics
from shoal.agents.experiment.results import ranking

_ENDS = ["estimate", "low", "high"]
_THRESHOLDS = 101
# Curves, profiles and comparisons have many points each, and are read by eye.
_FEWER = 5


def _count(tasks: statistics.Tasks) -> int:
    return sum(map(len, tasks))


@dataclasses.dataclass(frozen=True)
class Analysis:
    """Measures algorithms over their tasks.

    Attributes:
      final: each run's final score.
      runs: each run's `status`, even if it is left out of `final`.
      tasks: the tasks that each algorithm is compared on.
      normalized: whether the scores of all tasks are on one scale.
      pooled: whether aggregates are over all of an algorithm's `tasks`, and not for each alone.
      resamples: for each interval of an aggregate.
      seed: of the resampling. Every interval starts from it, so none depends on the others.
      intervals: their method.
      bottomless: the tasks whose floor is only the final score of another run.
    """

    final: pd.DataFrame
    runs: pd.DataFrame
    tasks: dict[str, list[str]]
    normalized: bool
    pooled: bool
    resamples: int
    seed: int
    intervals: str
    bottomless: Sequence[str]

    def _arrays(self, algorithm: str, tasks: Sequence[str]) -> list[np.ndarray]:
        """An algorithm's final scores by task, with diverged runs at their floor."""
        return samples.by_task(self.final[self.final["algorithm"] == algorithm], tasks)

    def _ordinal(self, algorithm: str, tasks: Sequence[str]) -> list[np.ndarray]:
        """The same with diverged runs at -inf, so that they never tie with one that finished."""
        rows = self.final[self.final["algorithm"] == algorithm]
        return samples.by_task(
            rows.assign(score=rows["score"].mask(rows["diverged"], -np.inf)), tasks
        )

    def _tally(self, algorithm: str, tasks: Sequence[str] | None) -> tuple[int, int]:
        """How many runs ended on some tasks or on all, and how many diverged or crashed."""
        runs = self.runs[
            (self.runs["algorithm"] == algorithm) & (self.runs["status"] != "unfinished")
        ]
        status = runs["status"] if tasks is None else runs["status"][runs["task"].isin(tasks)]
        return len(status), int((status != "ok").sum())

    def _rough(
        self, statistic: statistics.Statistic, tasks: statistics.Tasks, trials: int | None = None
    ) -> statistics.Interval:
        resamples = max(self.resamples // _FEWER, 2)
        return statistics.interval(statistic, tasks, resamples, self.seed, self.intervals, trials)

    def _aggregates(self, algorithm: str, tasks: Sequence[str]) -> np.ndarray:
        """The estimate and the ends of each metric, [3, metrics]."""
        arrays, options = (
            self._arrays(algorithm, tasks),
            (self.resamples, self.seed, self.intervals),
        )
        ends = np.array(statistics.interval(statistics.aggregates, arrays, *options))
        # The shortfall below 1 means nothing on a task's own scale, and cannot be negative.
        ends[:, -1] = np.maximum(ends[:, -1], 0) if self.normalized else np.nan
        return ends

    def _rest_on_floor(self, algorithm: str, tasks: Sequence[str]) -> np.ndarray:
        """Whether each metric would change if the floors of `bottomless` tasks were lower."""
        rows = self.final[self.final["algorithm"] == algorithm]
        lost = rows["diverged"] & rows["task"].isin(self.bottomless)
        lower = rows["score"].mask(lost, -2 * rows["score"].abs().max() - 1)
        now, then = (
            statistics.aggregates(samples.by_task(some, tasks))
            for some in (rows, rows.assign(score=lower))
        )
        return ~np.isclose(now, then, rtol=1e-9, atol=0)

    def _unflattered(self, spans: dict[str, list[str]]) -> dict[str, np.ndarray]:
        """The `_aggregates` of algorithms that are compared, with NaN for those that may flatter.

        One that rests on a `bottomless` task's floor is only an upper bound. It is kept if it is no
        better than any that does not, since its place is then right.
        """
        ends = {name: self._aggregates(name, tasks) for name, tasks in spans.items()}
        unsure = {name: self._rest_on_floor(name, tasks) for name, tasks in spans.items()}
        for i, metric in enumerate(statistics.METRICS):
            sign = -1 if metric == "optimality_gap" else 1
            sure = [sign * ends[name][0, i] for name in spans if not unsure[name][i]]
            for name in spans:
                if unsure[name][i] and sign * ends[name][0, i] > min(sure, default=-math.inf):
                    ends[name][:, i] = np.nan
        return ends

    def summary(self, algorithms: Iterable[str]) -> pd.DataFrame:
        """The four aggregates of each algorithm. They are NaN for one that has none."""
        scopes = {"": self.tasks}
        if not self.pooled:
            by_task = self.final.groupby("task", sort=False)["algorithm"].unique()
            tried = self.runs.groupby("task", sort=False)["algorithm"].unique()
            scopes = {
                task: {name: [task] for name in by_task.get(task, ())} for task in tried.index
            }
        rows = []
        for task, spans in scopes.items():
            scores = {name: self._ordinal(name, tasks) for name, tasks in spans.items()}
            order = sorted(scores, key=lambda name: ranking.sort_key(*scores[name]))
            found = self._unflattered(spans)
            for name in algorithms if self.pooled else tried[task]:
                ends: Any = np.full((3, len(statistics.METRICS)), np.nan)
                rank = math.nan
                if name in spans:
                    ends, rank = found[name], order.index(name) + 1
                about = (task, rank, *self._tally(name, [task] if task else spans.get(name)))
                rows += [(name, *r, *about) for r in zip(statistics.METRICS, *ends, strict=True)]
        columns = ["algorithm", "metric", *_ENDS, "task", "rank", "runs", "diverged"]
        return pd.DataFrame(rows, columns=columns)

    def profiles(self, algorithms: Sequence[str]) -> pd.DataFrame:
        """The share of runs above each of a range of scores, if the tasks are pooled."""
        rows = []
        if algorithms and self.pooled:
            pooled = np.concatenate([x for a in algorithms for x in self._arrays(a, self.tasks[a])])
            # A few huge scores would squeeze all the others into a corner.
            bottom, top = np.quantile(pooled, [0.05, 0.95])
            reach = top - bottom or np.inf
            low, high = max(pooled.min(), bottom - reach), min(pooled.max(), top + reach)
            margin = 0.02 * (high - low) or 0.5
            grid = np.linspace(low - margin, high + margin, _THRESHOLDS)
            for algorithm in algorithms:
                own = self._ordinal(algorithm, self.tasks[algorithm])
                ends = self._rough(lambda x: statistics.profile(x, grid), own, _count(own))
                rows += [(algorithm, *row) for row in zip(grid, *ends, strict=True)]
        return pd.DataFrame(rows, columns=["algorithm", "threshold", *_ENDS])

    def improvement(self, algorithms: Sequence[str]) -> pd.DataFrame:
        """For each pair that shares a task, the chance that a run of one beats one of the other."""
        rows, tasks = [], self.tasks
        for one, other in itertools.combinations([a for a in algorithms if a in tasks], 2):
            if shared := [task for task in tasks[one] if task in tasks[other]]:
                x, y = self._ordinal(one, shared), self._ordinal(other, shared)
                ends = self._rough(statistics.improvement, x + y, min(_count(x), _count(y)))
                lost = (self._tally(name, shared)[1] for name in (one, other))
                rows.append((one, other, *map(float, ends), *lost))
        columns = ["algorithm", "other", *_ENDS, "diverged", "other_diverged"]
        return pd.DataFrame(rows, columns=columns)

    def curves(self, counted: pd.DataFrame, algorithms: Iterable[str]) -> pd.DataFrame:
        """The IQM against steps, on each task, and over all of them where `task` is empty."""
        rows = []
        for algorithm in algorithms:
            own = counted[counted["algorithm"] == algorithm]
            spans = {task: [task] for task in own["task"].unique()}
            if self.pooled and len(self.tasks.get(algorithm, ())) > 1:
                spans[""] = self.tasks[algorithm]
            for name, tasks in spans.items():
                if found := samples.frames(own, tasks):
                    ends = self._rough(statistics.iqm, found.tasks)
                    rows += [
                        (algorithm, name, *row) for row in zip(found.steps, *ends, strict=True)
                    ]
        return pd.DataFrame(rows, columns=["algorithm", "task", "step", *_ENDS])


def best_first(summary: pd.DataFrame) -> list[str]:
    """The algorithms that have a rank, in its order; for several tasks, in that of its mean."""
    rows = summary[summary["metric"] == "iqm"].dropna(subset="rank")
    places = (rows["rank"] - 0.5) / rows.groupby("task")["rank"].transform("size")
    return list(
        places.groupby(rows["algorithm"], sort=False).mean().sort_values(kind="stable").index
    )
