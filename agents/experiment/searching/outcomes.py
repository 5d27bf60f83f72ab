"""What a search found: its trials, and the re-test of the best of them."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shoal.agents.experiment import parsing, summary
from shoal.agents.experiment.runs import Runs
from shoal.agents.experiment.searching import journals
from shoal.agents.experiment.searching.methods import Result
from shoal.blocks import objectives

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True, eq=False)
class Search:
    """A finished search.

    Attributes:
      path: its directory.
      settings: the winner's, with those that were set for all trials, for `train`.
      runs: the winner's runs in the re-test, which have its policies.
      finalists: finalists.csv, with the winner first: `trial`, the optimistic `score` that made it
        a finalist, and its `retest` score with `low` and `high`, the ends of a 95% interval.
      trials: trials.csv.
    """

    path: Path
    settings: dict[str, Any]
    runs: Runs = dataclasses.field(repr=False)
    finalists: "pd.DataFrame" = dataclasses.field(repr=False)
    trials: "pd.DataFrame" = dataclasses.field(repr=False)

    def __str__(self) -> str:
        rows = self.finalists.to_dict("records")
        counts = self.trials["status"].value_counts()
        best, seeds = rows[0], len(self.runs)
        return "\n".join(
            [
                f"Trials: {', '.join(f'{count:,} {status}' for status, count in counts.items())}.",
                f"The best, trained again on {seeds} new seeds and evaluated on new episodes:",
                summary.columns([*best], [[*row.values()] for row in rows]),
                "",
                f"Trial {best['trial']} wins, with {best['retest']:.5g} (95% interval "
                f"{best['low']:.5g} to {best['high']:.5g}). Its score in the search, "
                f"{best['score']:.5g}, is optimistic.",
                f"Its flags for shoal-train are in {self.path / journals.BEST}, and its policies "
                f"in {self.path / journals.RETEST}.",
            ]
        )


def interval(scores: np.ndarray) -> tuple[float, float, float]:
    """The mean over seeds, and the ends of its 95% interval by Student's t."""
    from scipy import stats

    mean = float(scores.mean())
    if not math.isfinite(mean):
        return mean, math.nan, math.nan
    half = float(stats.t.ppf(0.975, len(scores) - 1) * scores.std(ddof=1) / len(scores) ** 0.5)
    return mean, mean - half, mean + half


def compare(finalists: Sequence[Result], retest: Runs, measure: str) -> "pd.DataFrame":
    """The finalists by their scores in the re-test, best first, indexed by their configurations."""
    import pandas as pd

    table = retest.table
    scores = table["eval_return"].to_numpy(float)
    if measure == "area":
        curves = dict(list(retest.training.groupby("run")["return"]))
        each = (np.asarray(curves.get(run, [math.nan]), float) for run in table["run"])
        scores = np.array([objectives.area(curve) for curve in each])
    scores = objectives.or_last(scores, (table["status"] == "ok").to_numpy())
    rows = [
        {"trial": one.trial, "score": one.score}
        | dict(zip(("retest", "low", "high"), interval(own), strict=True))
        | {name: parsing.text(v) if isinstance(v, tuple) else v for name, v in one.settings.items()}
        for one, own in zip(finalists, scores.reshape(len(finalists), -1), strict=True)
    ]
    return pd.DataFrame(rows).sort_values("retest", ascending=False, kind="stable")
