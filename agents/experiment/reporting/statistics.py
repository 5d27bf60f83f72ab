"""Aggregates of scores over runs and tasks, with stratified bootstrap intervals.

See "Deep Reinforcement Learning at the Edge of the Statistical Precipice" (Agarwal et al., 2021).
Each function takes one array for each task, with that task's runs on the last axis. Tasks weigh the
same however many runs they have; with equal counts, the estimates are those of the paper.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy.stats

from shoal.agents.experiment.results.ranking import iqm

METRICS = ("iqm", "mean", "median", "optimality_gap")
CONFIDENCE = 0.95
INTERVALS = ("expanded", "percentile")
_TAIL = (1 - CONFIDENCE) / 2
# The jackknife only weighs tasks against each other, and this many runs of each are enough.
_LEFT_OUT = 32
# Resamples are drawn in batches of about this many numbers.
_BATCH_SIZE = 2_000_000

Tasks = Sequence[np.ndarray]
Statistic = Callable[[Tasks], np.ndarray]


class Interval(NamedTuple):
    """Estimates, and the ends of their intervals, which are NaN where none can be given."""

    estimate: np.ndarray
    low: np.ndarray
    high: np.ndarray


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


def _jackknife_variance(statistic: Statistic, tasks: Tasks, index: int) -> np.ndarray:
    """The part of a statistic's variance that comes from the runs of one task."""
    runs = tasks[index].shape[-1]
    left_out = np.linspace(0, runs - 1, min(runs, _LEFT_OUT)).round().astype(int)
    others = np.arange(runs - 1) + (np.arange(runs - 1) >= left_out[:, None])
    each = [np.repeat(x[..., None, :], len(left_out), axis=-2) for x in tasks]
    each[index] = tasks[index][..., others]
    return (runs - 1) * np.var(statistic(each), axis=-1)


def _student_factor(statistic: Statistic, tasks: Tasks) -> np.ndarray:
    """How many bootstrap standard errors make half of an interval.

    The bootstrap's variance over n runs is too small by (n - 1) / n, and is itself uncertain. This
    corrects the first, and takes Student's t for the second, with Welch and Satterthwaite's
    degrees of freedom. See "What Teachers Should Know About the Bootstrap" (Hesterberg, 2015).
    """
    runs = np.array([x.shape[-1] for x in tasks])
    parts = np.stack([_jackknife_variance(statistic, tasks, i) for i in range(len(tasks))], -1)
    # Where no single run moves the statistic, the task with the fewest runs stands for all.
    parts = np.where(parts.any(axis=-1, keepdims=True), parts, np.eye(len(runs))[runs.argmin()])
    shares = parts / parts.sum(axis=-1, keepdims=True)
    freedom = 1 / np.sum(shares**2 / (runs - 1), axis=-1)
    return scipy.stats.t.isf(_TAIL, freedom) / np.sqrt(np.sum(shares * (runs - 1) / runs, axis=-1))


def interval(
    statistic: Statistic,
    tasks: Tasks,
    resamples: int,
    seed: int,
    method: str = "expanded",
    trials: int | None = None,
) -> Interval:
    """A statistic with its 95% interval, from resampling the runs of each task.

    Args:
      statistic: one of this module's functions, or another of their form.
      tasks: for each task, its runs' scores, [..., runs].
      resamples: of the bootstrap.
      seed: of the resampling.
      method: `percentile` is rliable's interval, which is too narrow for few runs: for three it is
        their range. `expanded` widens it to Student's, and nears it as the runs grow many.
      trials: if the statistic is a probability, the number of runs that it rests on. An expanded
        interval then allows for outcomes that none of them had, as Clopper and Pearson's does.

    Returns:
      The estimate and the ends. The ends are NaN if any task has a single run, and in place of an
      expanded interval of no width: runs that all score alike do not show that the next one would.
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
    low, high = map(np.asarray, result.confidence_interval)
    if method == "percentile":
        return Interval(estimate, low, high)
    # The error is taken about the estimate, so that it includes a median's or an IQM's bias.
    error = np.sqrt(np.mean((result.bootstrap_distribution - estimate[..., None]) ** 2, axis=-1))
    sides = np.array([estimate - low, high - estimate]) / scipy.stats.norm.isf(_TAIL)
    below, above = _student_factor(statistic, tasks) * np.maximum(sides, error)
    if trials:
        unseen = 1 - _TAIL ** (1 / trials)
        below, above = np.hypot(below, unseen * estimate), np.hypot(above, unseen * (1 - estimate))
        return Interval(estimate, *np.clip([estimate - below, estimate + above], 0, 1))
    has_width = below + above > 1e-12 * np.abs(estimate)
    return Interval(estimate, *np.where(has_width, [estimate - below, estimate + above], np.nan))
