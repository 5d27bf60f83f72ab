"""What tuning runs say: which candidate to choose, and how much an agent depends on the choice.

An agent's scores on a task are an array [candidates, seeds], with -inf for a run that diverged.
"""

from collections.abc import Sequence

import numpy as np

from shoal.agents.experiment.results import ranking

_PERCENTILES = (5, 95)


def best_for_task(scores: np.ndarray, areas: np.ndarray) -> int:
    """Returns the candidate that a report would rank first. A tie goes to the quicker learner.

    `areas` are the mean heights of the runs' learning curves, in the shape of `scores`.
    """
    return min(range(len(scores)), key=lambda i: (ranking.sort_key(scores[i]), -areas[i].mean()))


def _mean_ranks(tasks: Sequence[np.ndarray]) -> np.ndarray:
    """Returns each candidate's mean share of a task's runs that its runs beat. Ties are halves."""
    from scipy import stats

    shares = [(stats.rankdata(x).reshape(x.shape) - 0.5) / x.size for x in tasks]
    return np.mean(shares, axis=(0, 2)).round(12)


def best_for_all(scores: Sequence[np.ndarray], areas: Sequence[np.ndarray]) -> int:
    """Returns the one candidate for several tasks, each normalised by its empirical distribution.

    See "The Cross-environment Hyperparameter Setting Benchmark for Reinforcement Learning"
    (Patterson et al., 2024). The distribution is that of this agent's runs alone, so that its
    choice does not depend on what it is compared with.
    """
    if len(scores) == 1:
        return best_for_task(scores[0], areas[0])
    return int(np.lexsort([-_mean_ranks(areas), -_mean_ranks(scores)])[0])


def by_percentiles(agents: Sequence[np.ndarray], lowest: float) -> list[np.ndarray]:
    """Normalises all agents' scores on one task, so that its 5th percentile is 0 and its 95th is 1.

    A diverged run counts as `lowest`, the task's lowest score at any step. If those percentiles are
    equal, as when few runs ever find a reward, the ends of the scores' range take their place. If
    those are equal too, a run that finished has 1, and one that diverged has 0.
    """
    counted = [np.maximum(x, lowest) for x in agents]
    pooled = np.concatenate([x.ravel() for x in counted])
    if pooled.min() == pooled.max():
        return [np.isfinite(x).astype(float) for x in agents]
    low, high = np.percentile(pooled, _PERCENTILES)
    low, high = (low, high) if low < high else (pooled.min(), pooled.max())
    return [(x - low) / (high - low) for x in counted]


def sensitivity(means: np.ndarray) -> tuple[float, float]:
    """Computes the score with tuning for each task, and how much of it one setting for all loses.

    See "A Method for Evaluating Hyperparameter Sensitivity in Reinforcement Learning"
    (Adkins et al., 2024).

    Args:
      means: normalised mean scores, [candidates, tasks]. A candidate with a NaN on some task can
        still be the best on another.

    Returns:
      The mean of each task's best score; and that minus the best candidate's mean over tasks.
    """
    tuned = float(np.nanmax(means, axis=0).mean())
    return tuned, tuned - float(np.nanmax(means.mean(axis=1)))


def _expected_best(judged: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """For each n, the mean `scored` of the best `judged` of n candidates, over all sets of n."""
    from scipy import stats

    values, place, counts = np.unique(judged, return_inverse=True, return_counts=True)
    means, total = np.bincount(place, scored) / counts, len(judged)
    # The chance that none of n candidates is above each value.
    sizes = np.arange(1, total + 1)[:, None]
    at_most = stats.hypergeom.pmf(0, total, total - counts.cumsum(), sizes)
    return np.diff(at_most, prepend=0).reshape(total, len(values)) @ means


def by_budget(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Computes the score to expect from the best of 1, 2, 3 and so on of the candidates.

    Args:
      scores: finite scores, [candidates, seeds].

    Returns:
      The score on a seed that had no part in the choice, averaged over which seed that is, or NaN
      with one seed. And the score on the seeds that chose, which is optimistic, as in "Show Your
      Work" (Dodge et al., 2019). Both are [candidates].
    """
    means, seeds = scores.mean(axis=1), range(scores.shape[1])
    if len(seeds) == 1:
        return np.full(len(scores), np.nan), _expected_best(means, means)
    left_out = [_expected_best(np.delete(scores, i, 1).mean(axis=1), scores[:, i]) for i in seeds]
    return np.mean(left_out, axis=0), _expected_best(means, means)
