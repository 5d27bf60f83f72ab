"""Testing a search's finalists again, on seeds and episodes that it never used."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shoal.agents.experiment.results import ranking
from shoal.agents.experiment.storage import manifests
from shoal.agents.experiment.training import api
from shoal.agents.experiment.tuning import records
from shoal.agents.experiment.tuning.methods import BASELINE, Result
from shoal.agents.experiment.tuning.setups import Setup
from shoal.blocks import objectives


def interval(scores: np.ndarray) -> dict[str, float]:
    """The IQM over seeds as `retest`, and the ends of its 95% interval.

    That is Student's t interval for a trimmed mean, with the winsorised variance, as in "The
    two-sample trimmed t for unequal population variances" (Yuen, 1974). With up to three seeds
    nothing is trimmed, and it is the usual interval of the mean. Seeds that score alike do not
    show that the next one would, so the ends are then NaN.
    """
    from scipy import stats

    iqm, half, cut = ranking.score(scores), math.nan, len(scores) // 4
    middle = np.sort(scores)[cut : len(scores) - cut]
    if math.isfinite(iqm) and middle[0] < middle[-1]:
        squares = len(scores) * np.pad(middle, cut, "edge").var()
        error = math.sqrt(squares / (len(middle) * (len(middle) - 1)))
        half = float(stats.t.ppf(0.975, len(middle) - 1)) * error
    return {"retest": iqm, "low": iqm - half, "high": iqm + half}


def row(finalist: Result, scores: Sequence[float], **more: float) -> dict[str, Any]:
    """A row of finalists.csv, from each seed's score in the re-test."""
    seeds = np.asarray(scores)
    found = interval(seeds) | {"mean": float(seeds.mean()), "diverged": int(np.isinf(seeds).sum())}
    return {"trial": finalist.trial, "score": finalist.score, **more, **found, **finalist.settings}


def rank(trial: int, scores: Sequence[float]) -> Any:
    """Sorts finalists best first, as a report would. The baseline wins a tie."""
    return ranking.sort_key(scores), trial != BASELINE


def of_settings(setup: Setup, path: Path, finalists: Sequence[Result]) -> list[dict[str, Any]]:
    """Trains each into a run directory. Returns the rows of finalists.csv, the winner's first."""
    request, out = setup.retest([one.settings for one in finalists]), path / records.RETEST
    if (out / manifests.NAME).exists():
        del request["configs"]  # It has its own, with the defaults of the day that it began.
    runs = api.train(**request, out=out, resume=True, verbose=False)
    scores = runs.table["eval_return"].to_numpy(float)
    if setup.described["measure"] == "area":
        curves = dict(list(runs.training.groupby("run")["return"]))
        each = (np.asarray(curves.get(run, [math.nan]), float) for run in runs.table["run"])
        scores = np.array([objectives.area(curve) for curve in each])
    scores = objectives.or_last(scores, (runs.table["status"] == "ok").to_numpy())
    pairs = zip(finalists, scores.reshape(len(finalists), -1), strict=True)
    return [row(*pair) for pair in sorted(pairs, key=lambda pair: rank(pair[0].trial, pair[1]))]
