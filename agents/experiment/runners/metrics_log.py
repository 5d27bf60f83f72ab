"""From the metrics of each iteration to the rows of train.csv, on the host."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shoal.blocks.schedules import Budget

_EPISODE_METRICS = ("episodes", "return", "length")


class Record(NamedTuple):
    """One run's metrics at one step.

    Attributes:
      run: its number in runs.csv.
      seed: its seed.
      step: the environment steps that it had taken.
      settings: all of its settings, by name.
      metrics: a row of train.csv less `run` and `step`; or `eval_return` and `eval_length`, the
        means of an evaluation. Missing values are left out.
    """

    run: int
    seed: int
    step: int
    settings: dict[str, Any]
    metrics: dict[str, float]


Callback: TypeAlias = Callable[[list[Record]], object]


def _add_in_order(total: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """Sums one iteration at a time, so that where chunks end cannot change the last digit."""
    return np.add.accumulate(np.concatenate([total[None], parts]))[-1]


def columns(metrics: Collection[str]) -> list[str]:
    """Those of a loop's metrics that are the agent's columns of train.csv."""
    return sorted({*metrics} - {*_EPISODE_METRICS, "finite"})


class Tally(NamedTuple):
    """All that a `Log` remembers, with a first axis over its runs.

    Attributes:
      diverged_at: the count of iterations that left a run non-finite, or 0.
      latest_return: its mean return in the last chunk in which an episode ended.
      pending: the sums for its next row.
      tail: its episodes in the last tenth of the budget, and the sum of their returns.
      tail_starts: the iteration at which that tenth starts.
    """

    diverged_at: np.ndarray
    latest_return: np.ndarray
    pending: np.ndarray
    tail: np.ndarray
    tail_starts: np.ndarray


def blank(num_runs: int, metrics: Collection[str]) -> Tally:
    """The tally of runs that have not begun."""
    pending = np.zeros((num_runs, len(_EPISODE_METRICS) + 2 * len(columns(metrics))))
    counts, tail = np.zeros(num_runs, np.int64), np.zeros((num_runs, 2))
    return Tally(counts, np.full(num_runs, np.nan), pending, tail, counts.copy())


class Log:
    """Follows runs that train together.

    Attributes:
      done: the iterations seen.
      diverged_at: as in `Tally`.
      latest_return: as in `Tally`.
    """

    def __init__(
        self, runs: Sequence[int], budget: Budget, period: int, tally: Tally, done: int = 0
    ) -> None:
        self._runs, self._budget, self._period, self.done = runs, budget, period, done
        self.diverged_at, self.latest_return, self._pending, tail, tail_starts = tally
        self._tail_starts = budget.iterations * 9 // 10
        # The tail of another budget counts for nothing in this one.
        self._tail = np.where(tail_starts[:, None] == self._tail_starts, tail, 0.0)

    @property
    def tally(self) -> Tally:
        starts = np.full(len(self._runs), self._tail_starts, np.int64)
        return Tally(self.diverged_at, self.latest_return, self._pending, self._tail, starts)

    @property
    def final_return(self) -> np.ndarray:
        """Each run's mean return over the episodes that ended in the last tenth of the budget."""
        with np.errstate(invalid="ignore"):
            return self._tail[:, 1] / self._tail[:, 0]

    def add(self, metrics: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
        """Takes the next iterations' metrics, each [run, iteration]. Gives the rows now due."""
        names = [*_EPISODE_METRICS, *columns(metrics)]
        failed = ~metrics["finite"]
        fresh = failed.any(axis=1) & (self.diverged_at == 0)
        self.diverged_at[fresh] = self.done + failed.argmax(axis=1)[fresh] + 1

        with np.errstate(invalid="ignore", divide="ignore"):
            # [iteration, run, name], with the means over episodes turned back into sums.
            parts = np.stack([metrics[name].T for name in names], axis=-1).astype(np.float64)
            parts[..., 1:3] = np.where(parts[..., :1] > 0, parts[..., :1] * parts[..., 1:3], 0)
            episodes, total = parts[..., :2].sum(axis=0).T
            self.latest_return = np.where(episodes > 0, total / episodes, self.latest_return)
            tail_starts = max(self._tail_starts - self.done, 0)
            self._tail = _add_in_order(self._tail, parts[tail_starts:, :, :2])
            # While a run is sound, an agent's NaN is missing data. Counts of the rest follow.
            missing = np.isnan(parts[..., 3:]) & ~failed.T[..., None]
            parts[..., 3:][missing] = 0
            return self._rows(names, np.concatenate([parts, ~missing], axis=-1))

    def _rows(self, names: list[str], parts: np.ndarray) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        while len(parts):
            due = self._budget.next_due(self.done, self._period)
            taken, parts = np.split(parts, [due - self.done])
            self._pending = sums = _add_in_order(self._pending, taken)
            self.done += len(taken)
            if self.done < due:
                break
            totals, counts = np.split(sums[:, 3:], 2, axis=1)
            means = np.hstack([sums[:, 1:3] / sums[:, :1], totals / counts])
            step = due * self._budget.steps_per_iteration
            alive = (self.diverged_at == 0) | (self.diverged_at >= due)
            rows += [
                {"run": self._runs[i], "step": step, "episodes": int(sums[i, 0])}
                | dict(zip(names[1:], means[i].tolist(), strict=True))
                for i in np.flatnonzero(alive).tolist()
            ]
            self._pending = np.zeros_like(sums)
        return rows


def present(row: dict[str, Any]) -> dict[str, float]:
    """A row's metrics, less the means over no episodes."""
    absent = ("run", "step", *(() if row.get("episodes", 1) else ("return", "length")))
    return {name: value for name, value in row.items() if name not in absent}
