"""How much each setting matters, by functional ANOVA on a Gaussian process of the trials' ranks.

See "An Efficient Approach for Assessing Hyperparameter Importance" (Hutter et al., 2014). Ranks,
and not scores, let pruned and diverged trials count, and keep one outlier from deciding.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shoal.agents.experiment.tuning import records
from shoal.agents.experiment.tuning.methods import Result

if TYPE_CHECKING:
    import pandas as pd

_MIN_TRIALS, _MAX_TRIALS, _SAMPLES = 8, 256, 64


def _distances(a: np.ndarray, b: np.ndarray, is_choice: np.ndarray) -> np.ndarray:
    """Returns the squared distances along each setting, [len(a), len(b), settings]."""
    differences = a[:, None] - b[None]
    return np.where(is_choice, differences != 0, differences**2)


def _surfaces(
    distances: np.ndarray, y: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Samples length scales and noise from their posterior. Yields 1 / scale^2, and the weights.

    With few trials the single most likely surface often blames the wrong setting, so many are
    averaged. The sampler is Metropolis's, a coordinate at a time.
    """
    from scipy import linalg

    def solved(logs: np.ndarray) -> tuple[float, np.ndarray]:
        kernel = np.exp(-0.5 * distances @ np.exp(logs[1:]))
        factor = linalg.cho_factor(kernel + (np.exp(logs[0]) + 1e-4) * np.eye(len(y)), lower=True)
        weights, prior = linalg.cho_solve(factor, y), 0.5 * np.sum(((logs - start) / 3) ** 2)
        return 0.5 * y @ weights + np.log(np.diag(factor[0])).sum() + prior, weights

    logs = start = np.append(-1.0, np.zeros(distances.shape[-1]))
    loss, weights = solved(logs)
    sweeps = 200 if len(y) < 64 else 60  # Many trials cost more, and leave less in doubt.
    for sweep in range(sweeps):
        for step in np.diag(1.5 * rng.normal(size=len(logs))):
            if (tried := solved(logs + step))[0] < loss + rng.exponential():
                logs, (loss, weights) = logs + step, tried
        if sweep >= sweeps // 3:
            yield np.exp(logs[1:]), weights


def total_effects(points: np.ndarray, is_choice: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Estimates the share of the outcomes' variance that each setting explains.

    It is Sobol's total effect, so it includes interactions. What no setting explains, such as the
    luck of the seeds, is in no share.

    Args:
      points: the trials' settings, [N, D]: numbers from 0 to 1, or for a choice any codes.
      is_choice: which settings are choices, [D].
      outcomes: the trials' outcomes, [N].

    Returns:
      The shares, [D], with each setting distributed as it is among the trials.
    """
    if not np.ptp(outcomes):
        return np.zeros(points.shape[1])
    y, rng = (outcomes - outcomes.mean()) / outcomes.std(), np.random.default_rng(0)
    effects, masks = [], np.eye(points.shape[1], dtype=bool)
    for scales, weights in _surfaces(_distances(points, points, is_choice), y, rng):
        first, other = np.stack([rng.choice(x, (2, _SAMPLES)) for x in points.T], axis=-1)
        before, *after = (
            np.exp(-0.5 * _distances(at, points, is_choice) @ scales) @ weights
            for at in (first, *(np.where(mask, other, first) for mask in masks))
        )
        effects.append(np.mean((before - np.array(after)) ** 2, axis=1) / 2)
    return np.minimum(np.mean(effects, axis=0), 1)


def _coordinates(values: Sequence[Any], dimension: str | list) -> np.ndarray:
    if not isinstance(dimension, str):
        texts = [*map(repr, values)]
        return np.array([texts.index(text) for text in texts], float)
    kind, *ends = dimension.split(":")
    low, high, *x = (np.log if kind == "log" else np.asarray)(np.array([*ends, *values], float))
    return (np.array(x) - low) / (high - low)


def _ranks(trials: Sequence[Sequence[Result]]) -> np.ndarray:
    """Returns how often each trial beats the others, from -1 to 1, given their results in order.

    Two are compared at the last pause that both reached, since one may have been pruned there. A
    comparison weighs as much as the number of that pause, since early scores say little.
    """
    scores = [[-np.inf] if t[-1].status == "diverged" else [r.score for r in t] for t in trials]
    weights = np.minimum.outer(*[[*map(len, scores)]] * 2)
    pairs = ([[*zip(a, b, strict=False)][-1] for b in scores] for a in scores)
    return np.average([[(x > y) - (x < y) for x, y in row] for row in pairs], 1, weights)


def of_search(saved: Mapping[str, Any]) -> "pd.DataFrame":
    """Returns each `setting`'s `importance` from search.json, or no rows if it has few trials."""
    import pandas as pd

    space = saved["arguments"]["space"]
    # After pbt's first round, a score is no longer that of one choice of settings.
    batches = saved["batches"][: 1 if saved["arguments"]["method"] == "pbt" else None]
    by_trial: dict[int, list[Result]] = {}
    for result in (records.result(entry) for batch in batches for entry in batch["trials"]):
        if result.status != "invalid" and result.settings.keys() >= space.keys():
            by_trial.setdefault(result.trial, []).append(result)
    if len(trials := [*by_trial.values()]) < _MIN_TRIALS:
        return pd.DataFrame(columns=["setting", "importance"])
    trials = [trials[i] for i in np.random.default_rng(0).permutation(len(trials))[:_MAX_TRIALS]]
    columns = (_coordinates([t[0].settings[name] for t in trials], d) for name, d in space.items())
    points, ranks = np.stack([*columns], axis=1), _ranks(trials)
    is_choice = np.array([not isinstance(dimension, str) for dimension in space.values()])
    table = pd.DataFrame(
        {"setting": [*space], "importance": total_effects(points, is_choice, ranks)}
    )
    return table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)
