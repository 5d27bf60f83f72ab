"""The one statistic that ranks results, in training, searches and reports: the IQM over seeds.

A score that is not finite is that of a diverged run, which is worse than any that finished.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd


def iqm(tasks: Sequence[np.ndarray]) -> np.ndarray:
    """The interquartile mean: that of the middle half of all scores, with tasks weighted equally.

    The count that is cut from each end is rounded down, so up to three scores give their mean.

    Args:
      tasks: for each task, its runs' scores, [..., runs].

    Returns:
      The IQM, [...]. It is -inf where more runs diverged than are cut from the bottom.
    """
    pooled = np.concatenate(tasks, axis=-1)
    pooled = np.where(np.isfinite(pooled), pooled, -np.inf)
    weights = np.concatenate([np.full(x.shape[-1], 1 / x.shape[-1]) for x in tasks]) / len(tasks)
    order, cut = np.argsort(pooled, axis=-1), (len(weights) // 4) / len(weights)
    reached = np.clip(np.cumsum(weights[order], axis=-1), cut, 1 - cut)
    kept = np.diff(reached, axis=-1, prepend=cut)
    # Rounding would leave a trace of weight on a score that is cut, which an outlier would show.
    kept[kept < 1e-12] = 0
    middle = np.where(kept > 0, np.take_along_axis(pooled, order, axis=-1), 0)
    # Equal weights are made exactly 1, so that equal scores give that very score.
    return np.average(middle, axis=-1, weights=np.round(kept / weights.max(), 12))


def score(seeds: Any) -> float:
    """The IQM of one configuration's scores on one task, or -inf as in `iqm`."""
    return float(iqm([np.asarray(seeds, float)]))


def sort_key(*tasks: Any) -> tuple[float, float, float]:
    """Sorts configurations best first, given the scores of one configuration on each task.

    The IQM decides. Ties go to the smaller share of diverged runs, and then to the better IQM of
    the runs that finished. So the order never depends on what number stands for a diverged run.
    """
    arrays = [np.asarray(scores, float) for scores in tasks]
    finished = [x[np.isfinite(x)] for x in arrays if np.isfinite(x).any()]
    share = np.mean([1 - np.isfinite(x).mean() for x in arrays])
    return -float(iqm(arrays)), float(share), -float(iqm(finished)) if finished else np.inf


def scores(table: "pd.DataFrame", measure: str) -> "pd.Series":
    """Each run's `measure`: -inf if the run diverged, and NaN if it has no result."""
    values, ended = table[measure].astype(float), table["status"] == "ok"
    # A training return is also NaN if no episode ended in time.
    broken = np.isinf(values) if measure == "train_return" else ~np.isfinite(values)
    return values.where(ended).mask((table["status"] == "diverged") | (ended & broken), -np.inf)


def configurations(
    table: "pd.DataFrame",
    varying: Sequence[str],
    measure: str,
    tasks: "pd.Series | None" = None,
    floors: "pd.Series | None" = None,
) -> "pd.DataFrame":
    """A row for each configuration: task by task, and best first.

    Args:
      table: rows of runs.csv.
      varying: the settings that tell configurations apart.
      measure: the column to rank by.
      tasks: each row's task. Returns on different tasks are not compared. By default there is one.
      floors: what each row counts as if it diverged. By default, the lowest score on its task.
    """
    rows = table.assign(_score=scores(table, measure), _task="" if tasks is None else tasks)
    finite = rows["_score"].where(np.isfinite(rows["_score"]))
    floors = finite.groupby(rows["_task"]).transform("min") if floors is None else floors
    lost = np.isinf(rows["_score"])
    rows = rows.assign(_finite=finite, _lost=lost, _counted=finite.mask(lost, floors))
    ranked = rows.groupby("configuration").agg(
        **{name: (name, "first") for name in varying},
        iqm=("_counted", lambda x: score(x.dropna()) if x.count() else np.nan),
        **{name: ("_counted", name) for name in ("mean", "std", "min", "max")},
        seeds=("_finite", "count"),
        diverged=("_lost", "sum"),
    )
    order: list[int] = []
    ranks: list[int] = []
    for _, task in rows.groupby("_task", sort=False):
        keys = {
            number: sort_key(own.dropna()) if own.count() else (np.inf,) * 3
            for number, own in task.groupby("configuration")["_score"]
        }
        order += sorted(keys, key=keys.__getitem__)
        ranks += range(1, len(keys) + 1)
    return ranked.loc[order].assign(rank=ranks).reset_index()
