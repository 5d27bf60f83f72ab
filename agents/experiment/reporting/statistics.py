"""Aggregates of scores over runs and tasks, with stratified bootstrap intervals.

See "Deep Reinforcement Learning at the Edge of the Statistical Precipice" (Agarwal et al., 2021).
Each function takes one array for each task, with that task's runs on the last axis. Tasks weigh the
same however many runs they have; with equal counts, the results are those of the paper.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats

METRICS = ("iqm", "mean", "median", "optimality_gap")
CONFIDENCE = 0.95
# Resamples are drawn in batches of about this many numbers.
_BATCH_SIZE = 2_000_000

Tasks = Sequence[np.ndarray]


class Interval(NamedTuple):
    """Estimates, and the ends of their intervals, which are NaN where none can be given."""

    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray


def iqm(tasks: Tasks) -> np.ndarray:
    """The mean of the middle half of all scores; the count cut from each end is rounded down."""
    pooled = np.concatenate(tasks, axis=-1)
    weights = np.concatenate([np.full(x.shape[-1], 1 / x.shape[-1]) for x in tasks]) / len(tasks)
    order, cut = np.argsort(pooled, axis=-1), (len(weights) // 4) / len(weights)
    # Rounding would leave a trace of weight on a score that is cut, which an outlier would show.
    reached = np.clip(np.cumsum(weights[order], axis=-1), cut, 1 - cut)
    kept = np.diff(reached, axis=-1, prepend=cut)
    kept[kept < 1e-12] = 0
    return np.average(np.take_along_axis(pooled, order, axis=-1), axis=-1, weights=kept)


def aggregates(tasks: Tasks) -> np.ndarray:
    """The `METRICS`, on a new first axis. The optimality gap is the mean shortfall below 1."""
    means = np.stack([x.mean(axis=-1) for x in tasks])
    gap = np.mean([np.maximum(1 - x, 0).mean(axis=-1) for x in tasks], axis=0)
    return np.stack([iqm(tasks), means.mean(axis=0), np.median(means, axis=0), gap])


def profile(tasks: Tasks, thresholds: np.ndarray) -> np.ndarray:
    """The share of runs that score above each threshold, on a new first axis."""
    shares = (np.less.outer(thresholds, x).mean(axis=-1) for x in tasks)
    return np.asarray(sum(shares)) / len(tasks)


def improvement(tasks: Tasks) -> np.ndarray:
    """The chance that X beats Y on a random task, with ties as halves.

    `tasks` holds X's tasks, and then Y's in the same order.
    """
    chances = []
    for x, y in zip(tasks[: len(tasks) // 2], tasks[len(tasks) // 2 :], strict=True):
        n, m = x.shape[-1], y.shape[-1]
        ranks = scipy.stats.rankdata(np.concatenate([x, y], axis=-1), axis=-1)
        chances.append((ranks[..., :n].sum(axis=-1) - n * (n + 1) / 2) / (n * m))
    return np.mean(chances, axis=0)


def interval(
    statistic: Callable[[Tasks], np.ndarray], tasks: Tasks, resamples: int, seed: int
) -> Interval:
    """A statistic with its percentile interval, from resampling the runs of each task.

    One run says nothing of the spread, so if any task has only one there is no interval.
    """
    estimate = np.asarray(statistic(tasks))
    if min(x.shape[-1] for x in tasks) < 2:
        return Interval(estimate, *np.full((2, *estimate.shape), np.nan))
    numbers = sum(x.shape[-1] for x in tasks) * estimate.size
    with warnings.catch_warnings():
        # Runs that all score the same have an interval of no width, which is no fault.
        warnings.simplefilter("ignore", scipy.stats.DegenerateDataWarning)
        result = scipy.stats.bootstrap(
            tasks,
            lambda *resampled, axis: statistic(resampled),
            n_resamples=resamples,
            batch=max(_BATCH_SIZE // numbers, 1),
            vectorized=True,
            axis=-1,
            confidence_level=CONFIDENCE,
            method="percentile",
            rng=np.random.default_rng(seed),
        )
    return Interval(estimate, *map(np.asarray, result.confidence_interval))
