"""Random and Sobol sampling, and successive halving."""

import collections
import itertools
import math
import warnings
from collections.abc import Callable, Sequence

import numpy as np

from shoal.agents.experiment.tuning.methods import Method, Problem, Proposal, Result

# Each rung of successive halving keeps one trial in this many, for as many times the steps.
_FACTOR, _RUNGS = 3, 3
FIRST_RUNG = _FACTOR ** (_RUNGS - 1)
"""The budget is this many times the steps of successive halving's first rung."""


def _random(problem: Problem) -> np.ndarray:
    return np.random.default_rng(problem.seed).random((problem.trials, len(problem.space)))


def sobol(problem: Problem) -> np.ndarray:
    """Returns a point of the unit cube for each trial, evenly spread."""
    from scipy.stats import qmc

    # The first 2^k points are the most even, but any number of them beats independent samples.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return qmc.Sobol(len(problem.space), rng=problem.seed).random(problem.trials)


class Halving:
    """Trains given points to a budget, keeps the best, and trains those to the next.

    With one rung that is plain sampling. With more it is successive halving: see "Non-stochastic
    Best Arm Identification and Hyperparameter Optimization" (Jamieson and Talwalkar, 2016).
    """

    def __init__(self, problem: Problem, points: np.ndarray, rungs: int) -> None:
        self._problem, self._points, self._rungs = problem, points, rungs
        # The trials that an extension adds are halved among themselves, as in Hyperband's brackets.
        ends = (0, *(problem.extended_from if rungs > 1 else ()), len(points))
        self._brackets = collections.deque(itertools.starmap(range, itertools.pairwise(ends)))
        self._paused: list[Result] = []
        self._start_bracket()

    def _start_bracket(self) -> None:
        steps, warmup = self._problem.steps, self._problem.warmup_steps
        shares = ((steps - warmup) // _FACTOR**n for n in range(self._rungs)[::-1])
        self._budgets = collections.deque(warmup + share for share in shares)
        self._waiting = dict.fromkeys(self._brackets.popleft())

    def ask(self, count: int) -> list[Proposal]:
        numbers = list(self._waiting)[:count]
        point, budgets = self._problem.point, self._budgets
        return [Proposal(n, point(self._points[n]), budgets[0]) for n in numbers]

    def tell(self, results: Sequence[Result]) -> list[int]:
        for result in results:
            del self._waiting[result.trial]
        self._paused += [result for result in results if result.status == "paused"]
        if self._waiting:
            return []
        ranked = [r.trial for r in sorted(self._paused, key=lambda r: -r.score)]
        self._budgets.popleft()
        kept = math.ceil(len(ranked) / _FACTOR)
        self._waiting, self._paused = dict.fromkeys(sorted(ranked[:kept])), []
        if not self._waiting and self._brackets:
            self._start_bracket()
        return ranked[kept:]


METHODS: dict[str, Callable[[Problem], Method]] = {
    "random": lambda problem: Halving(problem, _random(problem), 1),
    "sobol": lambda problem: Halving(problem, sobol(problem), 1),
    "halving": lambda problem: Halving(problem, _random(problem), _RUNGS),
}
