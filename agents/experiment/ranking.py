"""Ordering runs and configurations by their results. A run with no finite result never ranks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import pandas as pd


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
