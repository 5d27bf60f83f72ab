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
    """Each run's `measure`, or NaN if the run did not finish with a finite one."""
    values = table[measure].astype(float)
    return values.where((table["status"] == "ok") & np.isfinite(values))


def configurations(table: "pd.DataFrame", varying: Sequence[str], measure: str) -> "pd.DataFrame":
    """A row for each configuration, best first.

    Those that lost seeds come after those that lost fewer: the mean of the survivors flatters them.
    """
    marked = table.assign(_score=scores(table, measure), _diverged=table["status"] == "diverged")
    ranked = marked.groupby("configuration").agg(
        **{name: (name, "first") for name in varying},
        mean=("_score", "mean"),
        std=("_score", "std"),
        min=("_score", "min"),
        max=("_score", "max"),
        seeds=("_score", "count"),
        diverged=("_diverged", "sum"),
    )
    kept = ranked["seeds"] / marked.groupby("configuration").size()
    order = np.lexsort((-ranked["mean"].fillna(-np.inf), -kept))
    return ranked.iloc[order].reset_index()
