"""The tables of a report, from the scores that count."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from shoal.agents.experiment.reporting import samples, statistics

_ENDS = ["estimate", "low", "high"]
_THRESHOLDS = 101
# Curves, profiles and comparisons have many points each, and are read by eye.
_FEWER = 5


@dataclasses.dataclass(frozen=True)
class Analysis:
    """Measures algorithms over their tasks.

    Attributes:
      final: each run's final score.
      tasks: the tasks that each algorithm is aggregated over.
      resamples: for each interval of an aggregate.
      seed: of the resampling. Every interval starts from it, so none depends on the others.
    """

    final: pd.DataFrame
    tasks: dict[str, list[str]]
    resamples: int
    seed: int

    def arrays(self, algorithm: str, tasks: Sequence[str] | None = None) -> list[np.ndarray]:
        """An algorithm's final scores by task."""
        rows = self.final[self.final["algorithm"] == algorithm]
        return samples.by_task(rows, tasks or self.tasks[algorithm])

    def _rough(self, statistic: Callable[..., Any], tasks: statistics.Tasks) -> statistics.Interval:
        return statistics.interval(statistic, tasks, max(self.resamples // _FEWER, 2), self.seed)

    def summary(self, algorithms: Iterable[str]) -> pd.DataFrame:
        """The four aggregates of each algorithm. They are NaN for one that has none."""
        rows = []
        for algorithm in algorithms:
            ends: Any = np.full((3, len(statistics.METRICS)), np.nan)
            if algorithm in self.tasks:
                ends = statistics.interval(
                    statistics.aggregates, self.arrays(algorithm), self.resamples, self.seed
                )
            rows += [(algorithm, *row) for row in zip(statistics.METRICS, *ends, strict=True)]
        return pd.DataFrame(rows, columns=["algorithm", "metric", *_ENDS])

    def profiles(self, algorithms: Sequence[str]) -> pd.DataFrame:
        """The share of runs above each of a range of scores."""
        rows = []
        if algorithms:
            pooled = np.concatenate([x for name in algorithms for x in self.arrays(name)])
            # A few huge scores would squeeze all the others into a corner.
            bottom, top = np.quantile(pooled, [0.05, 0.95])
            reach = top - bottom or np.inf
            low, high = max(pooled.min(), bottom - reach), min(pooled.max(), top + reach)
            margin = 0.02 * (high - low) or 0.5
            grid = np.linspace(low - margin, high + margin, _THRESHOLDS)
        for algorithm in algorithms:
            ends = self._rough(lambda x: statistics.profile(x, grid), self.arrays(algorithm))
            rows += [(algorithm, *row) for row in zip(grid, *ends, strict=True)]
        return pd.DataFrame(rows, columns=["algorithm", "threshold", *_ENDS])

    def improvement(self, algorithms: Sequence[str]) -> pd.DataFrame:
        """For each pair that shares a task, the chance that a run of one beats one of the other."""
        rows = []
        for one, other in itertools.combinations(algorithms, 2):
            if shared := [task for task in self.tasks[one] if task in self.tasks[other]]:
                both = self.arrays(one, shared) + self.arrays(other, shared)
                rows.append((one, other, *map(float, self._rough(statistics.improvement, both))))
        return pd.DataFrame(rows, columns=["algorithm", "other", *_ENDS])

    def curves(self, counted: pd.DataFrame, algorithms: Iterable[str]) -> pd.DataFrame:
        """The IQM against steps, on each task, and over all of them where `task` is empty."""
        rows = []
        for algorithm in algorithms:
            own = counted[counted["algorithm"] == algorithm]
            spans = {task: [task] for task in own["task"].unique()}
            if len(self.tasks.get(algorithm, ())) > 1:
                spans[""] = self.tasks[algorithm]
            for name, tasks in spans.items():
                if found := samples.frames(own, tasks):
                    ends = self._rough(statistics.iqm, found.tasks)
                    rows += [
                        (algorithm, name, *row) for row in zip(found.steps, *ends, strict=True)
                    ]
        return pd.DataFrame(rows, columns=["algorithm", "task", "step", *_ENDS])
