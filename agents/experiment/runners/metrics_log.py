"""From the metrics of each iteration to the rows of train.csv, on the host."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from shoal.agents.experiment.common.pytrees import Arrays
from shoal.blocks.rollout import METRIC
from shoal.blocks.schedules import Budget

_EPISODE_METRICS = ("episodes", "return", "length")


def _add_in_order(total: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Sums one iteration at a time, so that where chunks end cannot change the last digit."""
    return np.add.accumulate(np.concatenate([total[None], parts]))[-1]


def columns(metrics: Collection[str]) -> list[str]:
    """Returns those of a loop's metrics that are the agent's columns of train.csv."""
    return sorted({*metrics} - {*_EPISODE_METRICS, "finite"})


def present(row: Mapping[str, Any]) -> dict[str, float]:
    """Returns a row's metrics, without any means over no episodes."""
    means = ("return", "length", *(name for name in row if name.startswith(METRIC)))
    absent = ("run", "step", *(() if row.get("episodes", 1) else means))
    return {name: value for name, value in row.items() if name not in absent}


def initial_sums(metrics: Collection[str]) -> Arrays:
    """Returns all that the log remembers of a new run, under the names that checkpoints use."""
    return {
        # The number of iterations that left the run non-finite, or 0.
        "log/diverged_at": np.zeros((), np.int64),
        # Its mean return in the last chunk in which an episode ended.
        "log/latest_return": np.full((), np.nan),
        # The sums for its next row.
        "log/pending": np.zeros(len(_EPISODE_METRICS) + 2 * len(columns(metrics))),
        # Its episodes and their total return in the budget's last tenth, and where that starts.
        "log/tail": np.zeros(2),
        "log/tail_starts": np.zeros((), np.int64),
    }


class MetricsLog:
    """Follows runs that train together.

    Attributes:
      runs: their numbers in the rows.
      iteration: how many iterations they have done.
      diverged_at: for each, the number of iterations that left it non-finite, or 0.
      stopped_at: for each, the step at which it ended early, or 0. Nothing later counts.
    """

    def __init__(
        self, runs: Sequence[int], budget: Budget, period: int, metrics: Collection[str] = ()
    ) -> None:
        self.runs, self._budget, self._period, self.iteration = runs, budget, period, 0
        self._sums = {name: np.stack([x] * len(runs)) for name, x in initial_sums(metrics).items()}
        # These are the arrays of `_sums`, and are only changed in place.
        self.diverged_at, self._latest, self._pending, self._tail, starts = self._sums.values()
        self.stopped_at = np.zeros(len(runs), np.int64)
        starts[:] = self._tail_starts = budget.iterations * 9 // 10

    def restore(self, iteration: int, states: Iterable[Arrays]) -> Iterator[Arrays]:
        """Resumes at an iteration. Each run's sums are taken out of its state as that is read."""
        self.iteration = iteration

        def without_sums(position: int, state: Arrays) -> Arrays:
            saved = {name: state.pop(name) for name in self._sums if name in state}
            if saved.pop("log/tail_starts", None) != self._tail_starts:
                saved.pop("log/tail", None)  # It was the tail of another budget.
            for name, value in saved.items():
                self._sums[name][position] = value
            return state

        return map(without_sums, range(len(self.runs)), states)

    def with_sums(self, states: Callable[[], Iterable[Arrays]]) -> Iterator[Arrays]:
        """Yields each run's state with its sums. `states` is called only if they are read."""
        for position, state in enumerate(states()):
            yield state | {name: x[position, ...] for name, x in self._sums.items()}

    def active_at(self, step: int, with_failure: bool = False) -> list[int]:
        """Returns the positions of the runs that had not diverged by a step, or stopped before it.

        `with_failure` keeps those that diverged at that very step.
        """
        diverged = self.diverged_at * self._budget.steps_per_iteration
        is_finite = (diverged == 0) | (diverged + with_failure > step)
        return np.flatnonzero(
            is_finite & ((self.stopped_at == 0) | (self.stopped_at >= step))
        ).tolist()

    @property
    def has_ended(self) -> np.ndarray:
        """Whether each run has diverged or stopped."""
        return (self.diverged_at > 0) | (self.stopped_at > 0)

    @property
    def mean_latest_return(self) -> float:
        returns = self._latest[~self.has_ended & ~np.isnan(self._latest)]
        return float(returns.mean()) if returns.size else np.nan

    @property
    def final_returns(self) -> np.ndarray:
        """Each run's mean return over the episodes that ended in the last tenth of the budget."""
        with np.errstate(invalid="ignore"):
            return np.where(self.stopped_at, np.nan, self._tail[:, 1] / self._tail[:, 0])

    def add(self, metrics: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
        """Takes the next iterations' metrics, each [run, iteration]. Returns the rows now due."""
        names = [*_EPISODE_METRICS, *columns(metrics)]
        failed = ~metrics["finite"]
        fresh = failed.any(axis=1) & ~self.has_ended
        self.diverged_at[fresh] = self.iteration + failed.argmax(axis=1)[fresh] + 1

        with np.errstate(invalid="ignore", divide="ignore"):
            # [iteration, run, name], with the means over episodes turned back into sums.
            parts = np.stack([metrics[name].T for name in names], axis=-1).astype(np.float64)
            parts[..., 1:3] = np.where(parts[..., :1] > 0, parts[..., :1] * parts[..., 1:3], 0)
            episodes, total = parts[..., :2].sum(axis=0).T
            self._latest[:] = np.where(episodes > 0, total / episodes, self._latest)
            tail_starts = max(self._tail_starts - self.iteration, 0)
            self._tail[:] = _add_in_order(self._tail, parts[tail_starts:, :, :2])
            # While a run is finite, an agent's NaN is missing data. Counts of the rest follow.
            missing = np.isnan(values := parts[..., 3:]) & ~failed.T[..., None]
            # The env's metrics are means over episodes, and not over iterations.
            counts = np.where([n.startswith(METRIC) for n in names[3:]], parts[..., :1], ~missing)
            parts[..., 3:] = np.where(counts > 0, counts * values, 0)
            return self._rows(names, np.concatenate([parts, counts], axis=-1))

    def _rows(self, names: list[str], parts: np.ndarray) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        while len(parts):
            due = self._budget.next_due(self.iteration, self._period)
            taken, parts = np.split(parts, [due - self.iteration])
            self._pending[:] = sums = _add_in_order(self._pending, taken)
            self.iteration += len(taken)
            if self.iteration < due:
                break
            totals, counts = np.split(sums[:, 3:], 2, axis=1)
            means = np.hstack([sums[:, 1:3] / sums[:, :1], totals / counts])
            step = due * self._budget.steps_per_iteration
            rows += [
                {"run": self.runs[i], "step": step, "episodes": int(sums[i, 0])}
                | dict(zip(names[1:], means[i].tolist(), strict=True))
                for i in self.active_at(step, with_failure=True)
            ]
            self._pending[:] = 0
        return rows
