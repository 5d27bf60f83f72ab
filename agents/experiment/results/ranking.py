"""The one statistic that ranks results, in training, searches and reports: the IQM over seeds.

A score that is not finite is that of a diverged run, which is worse than any that finished.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd


def iqm(tasks: Sequence[np.ndarray]) -> np.ndarray:
    """Computes the interquartile mean: that of the middle half, with tasks weighted equally.

    The count that is cut from each end is rounded down, so for up to three scores it is the mean.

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
    # Equal weights are made exactly 1, so that the IQM of equal scores is that very score.
    return np.average(middle, axis=-1, weights=np.round(kept / weights.max(), 12))


def score(seeds: Any) -> float:
    """Returns the IQM of one configuration's scores on one task, or -inf as in `iqm`."""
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
    """Returns each run's `measure`: -inf if the run diverged, and NaN if it has no result."""
    values, ended = table[measure].astype(float), table["status"] == "ok"
    # A training return is also NaN if no episode ended in time.
    bad = np.isinf(values) if measure == "train_return" else ~np.isfinite(values)
    return values.where(ended).mask((table["status"] == "diverged") | (ended & bad), -np.inf)


def configurations(
    table: "pd.DataFrame", varying: Sequence[str], scores: "pd.Series", tasks: Any, lowest: Any
) -> "pd.DataFrame":
    """Returns a row for each configuration: task by task, and best first.

    Args:
      table: rows of runs.csv.
      varying: the settings that tell configurations apart.
      scores: each row's score, as the function `scores` returns them.
      tasks: each row's task. Returns on different tasks are not compared.
      lowest: what each row counts as if it diverged.
    """
    finite, diverged = np.isfinite(scores), np.isinf(scores)
    counted = scores.mask(diverged, lowest)
    rows = table.assign(_task=tasks, _score=scores, _counted=counted, _ok=finite, _failed=diverged)
    ranked = rows.groupby("configuration").agg(
        **{name: (name, "first") for name in varying},
        iqm=("_counted", lambda x: score(x.dropna()) if x.count() else np.nan),
        **{name: ("_counted", name) for name in ("mean", "std", "min", "max")},
        seeds=("_ok", "sum"),
        diverged=("_failed", "sum"),
    )
    ranks: dict[Any, int] = {}
    for _, task in rows.groupby("_task", sort=False):
        seeds = task.groupby("configuration")["_score"]
        keys = {number: sort_key(x.dropna()) if x.count() else (np.inf,) * 3 for number, x in seeds}
        ranks |= {number: i + 1 for i, number in enumerate(sorted(keys, key=keys.__getitem__))}
    return ranked.loc[[*ranks]].assign(rank=[*ranks.values()]).reset_index()
