"""Aggregates of scores over runs and tasks, with stratified bootstrap intervals.

See "Deep Reinforcement Learning at the Edge of the Statistical Precipice" (Agarwal et al., 2021).
Each function takes one array for each task, with that task's runs on the last axis. Tasks weigh the
same however many runs they have; with equal counts, the estimates are those of the paper.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import scipy.stats

from shoal.agents.experiment.results.ranking import iqm

METRICS = {"iqm": "IQM", "mean": "Mean", "median": "Median", "optimality_gap": "Optimality gap"}
_TAIL = (1 - 0.95) / 2  # Intervals are of 95%, as scipy's are by default.
# The jackknife only weighs tasks against each other, and this many runs of each are enough.
_LEFT_OUT = 32
# Resamples are made in batches of about this many numbers.
_BATCH_SIZE = 2_000_000

Tasks = Sequence[np.ndarray]
Statistic = Callable[[Tasks], np.ndarray]


def metrics(normalized: bool) -> dict[str, str]:
    """Returns the titles of the `METRICS` that apply. Raw scores have no optimality gap."""
    return {m: title for m, title in METRICS.items() if normalized or m != "optimality_gap"}


def aggregates(tasks: Tasks) -> np.ndarray:
    """Returns the `METRICS` on a new first axis. The gap is the mean shortfall below 1."""
    means = np.stack([x.mean(axis=-1) for x in tasks])
    gap = np.mean([np.maximum(1 - x, 0).mean(axis=-1) for x in tasks], axis=0)
    return np.stack([iqm(tasks), means.mean(axis=0), np.median(means, axis=0), gap])


def profile(tasks: Tasks, thresholds: np.ndarray) -> np.ndarray:
    """Returns the share of runs that score above each threshold, on a new first axis."""
    return np.asarray(sum(np.less.outer(thresholds, x).mean(axis=-1) for x in tasks)) / len(tasks)


def improvement(tasks: Tasks) -> np.ndarray:
    """Returns P(X beats Y), with ties as halves. `tasks` has X's tasks, and then Y's."""
    chances = []
    for x, y in zip(tasks[: len(tasks) // 2], tasks[len(tasks) // 2 :], strict=True):
        n, m = x.shape[-1], y.shape[-1]
        ranks = scipy.stats.rankdata(np.concatenate([x, y], axis=-1), axis=-1)
        chances.append((ranks[..., :n].sum(axis=-1) - n * (n + 1) / 2) / (n * m))
    return np.mean(chances, axis=0)


def difference(tasks: Tasks) -> np.ndarray:
    """Returns X's IQM minus Y's. A task's array is [2, ..., runs]: X and Y, paired by seed."""
    first, second = iqm(tasks)
    return first - second


def _jackknife_variance(statistic: Statistic, tasks: Tasks, index: int) -> np.ndarray:
    """Returns the part of a statistic's variance that comes from the runs of one task."""
    runs = tasks[index].shape[-1]
    left_out = np.linspace(0, runs - 1, min(runs, _LEFT_OUT)).round().astype(int)
    others = np.arange(runs - 1) + (np.arange(runs - 1) >= left_out[:, None])
    samples = [np.repeat(x[..., None, :], len(left_out), axis=-2) for x in tasks]
    samples[index] = tasks[index][..., others]
    return (runs - 1) * np.var(statistic(samples), axis=-1)


def _student_factor(statistic: Statistic, tasks: Tasks) -> np.ndarray:
    """Returns how many bootstrap standard errors make half of an interval.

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
    statistic: Statistic, tasks: Tasks, resamples: int, seed: int, expand: bool, trials: int = 0
) -> np.ndarray:
    """Computes a statistic and its 95% interval, by resampling the runs of each task.

    Args:
      statistic: one of this module's functions, or another of their form.
      tasks: for each task, its runs' scores, [..., runs].
      resamples: how many the bootstrap makes.
      seed: the seed of the resampling.
      expand: whether to widen rliable's percentile interval to Student's. The former is too narrow
        for few runs: for three it is their range. With many runs the two agree.
      trials: if the statistic is a probability, the number of runs that it rests on. An expanded
        interval then allows for outcomes that none of them had, as Clopper and Pearson's does.

    Returns:
      The estimate and the ends, [3, ...]. The ends are NaN if a task has a single run, or for an
      expanded interval of no width: runs that all score alike do not show that the next one would.
    """
    estimate = np.asarray(statistic(tasks))
    if min(x.shape[-1] for x in tasks) < 2:
        return np.array([estimate, *np.full((2, *estimate.shape), np.nan)])
    # Runs that all score the same have an interval of no width, which is no fault.
    with warnings.catch_warnings(action="ignore", category=scipy.stats.DegenerateDataWarning):
        result = scipy.stats.bootstrap(
            tasks,
            lambda *resampled, axis: statistic(resampled),
            n_resamples=resamples,
            batch=max(_BATCH_SIZE // (sum(x.shape[-1] for x in tasks) * estimate.size), 1),
            axis=-1,
            method="percentile",
            rng=np.random.default_rng(seed),
        )
    low, high = result.confidence_interval
    if not expand:
        return np.array([estimate, low, high])
    # The error is taken about the estimate, so that it includes a median's or an IQM's bias.
    error = np.sqrt(np.mean((result.bootstrap_distribution - estimate[..., None]) ** 2, axis=-1))
    sides = np.array([estimate - low, high - estimate]) / scipy.stats.norm.isf(_TAIL)
    below, above = _student_factor(statistic, tasks) * np.maximum(sides, error)
    if trials:
        unseen = 1 - _TAIL ** (1 / trials)
        below, above = np.hypot(below, unseen * estimate), np.hypot(above, unseen * (1 - estimate))
        return np.array([estimate, *np.clip([estimate - below, estimate + above], 0, 1)])
    width = np.where(below + above > 1e-12 * np.abs(estimate), [below, above], np.nan)
    return np.array([estimate, estimate - width[0], estimate + width[1]])
