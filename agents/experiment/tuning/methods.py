"""What a search method is, and those that need no library of their own."""

import collections
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from shoal.agents.experiment.tuning import spaces

# Each rung of successive halving keeps one trial in this many, for as many times the steps.
_FACTOR, _RUNGS = 3, 3
FIRST_RUNG = _FACTOR ** (_RUNGS - 1)
"""The budget is this many times the steps of successive halving's first rung."""

BASELINE = -1
"""The trial number of the settings that the user had before the search, which are a finalist."""


class Problem(NamedTuple):
    """What a method is made from.

    Attributes:
      space: each searched setting's `Dimension`.
      trials: how many to try.
      steps: the budget of each.
      warmup_steps: how many of those pass before the agent learns anything.
      seed: for the method's own randomness.
    """

    space: spaces.Space
    trials: int
    steps: int
    warmup_steps: int
    seed: int

    def point(self, shares: Iterable[float]) -> dict[str, Any]:
        """The settings at a point of the unit cube, with an axis for each name of the space."""
        return spaces.point(self.space, shares)


class Proposal(NamedTuple):
    """A trial to train.

    Attributes:
      trial: its number. That of a paused trial makes it go on from where it stopped.
      settings: those that are searched.
      steps: where to pause it, counted from its start; or None for the whole budget.
      parent: a paused trial whose agent this one takes first, as `Trial.with_agent_of`.
    """

    trial: int
    settings: dict[str, Any]
    steps: int | None = None
    parent: int | None = None


class Result(NamedTuple):
    """What came of a proposal.

    Attributes:
      trial: its number.
      settings: those that were searched.
      steps: how many each of its runs has taken.
      status: `ok`, `paused`, `diverged`, or `invalid` if it could not be trained.
      score: higher is better. It is minus infinity for the last two statuses.
      parent: that of the proposal.
    """

    trial: int
    settings: dict[str, Any]
    steps: int
    status: str
    score: float
    parent: int | None = None


class Method(Protocol):
    """A search method. When a search is resumed, a new one is told all earlier results, in their
    batches, and is asked for none of them. So it must learn only from what it is told.
    """

    def ask(self, count: int) -> Sequence[Proposal]:
        """At most `count` proposals, which are trained together. None ends the search."""

    def tell(self, results: Sequence[Result]) -> Iterable[int] | None:
        """Takes the results of a batch. May give paused trials to prune, freeing their states."""


def _random(problem: Problem) -> np.ndarray:
    return np.random.default_rng(problem.seed).random((problem.trials, len(problem.space)))


def sobol(problem: Problem) -> np.ndarray:
    """A point of the unit cube for each trial, evenly spread."""
    from scipy.stats import qmc

    # The first 2^k points are the most even, but any number of them beats independent draws.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return qmc.Sobol(len(problem.space), rng=problem.seed).random(problem.trials)


class Rungs:
    """Trains given points to a budget, keeps the best, and goes on to the next budget.

    With one rung that is plain sampling. With more it is successive halving: see "Non-stochastic
    Best Arm Identification and Hyperparameter Optimization" (Jamieson and Talwalkar, 2016).
    """

    def __init__(self, problem: Problem, points: np.ndarray, rungs: int) -> None:
        self._problem, self._points = problem, points
        shares = ((problem.steps - problem.warmup_steps) // _FACTOR**n for n in range(rungs)[::-1])
        self._budgets = collections.deque(problem.warmup_steps + share for share in shares)
        self._waiting = dict.fromkeys(range(len(points)))
        self._paused: list[Result] = []

    def ask(self, count: int) -> list[Proposal]:
        numbers = list(self._waiting)[:count]
        return [
            Proposal(n, self._problem.point(self._points[n]), self._budgets[0]) for n in numbers
        ]

    def tell(self, results: Sequence[Result]) -> list[int]:
        for result in results:
            del self._waiting[result.trial]
        self._paused += [result for result in results if result.status == "paused"]
        if self._waiting:
            return []
        ranked = [one.trial for one in sorted(self._paused, key=lambda one: -one.score)]
        self._budgets.popleft()
        kept = -(-len(ranked) // _FACTOR)
        self._waiting, self._paused = dict.fromkeys(sorted(ranked[:kept])), []
        return ranked[kept:]


BUILT_IN: dict[str, Callable[[Problem], Method]] = {
    "random": lambda problem: Rungs(problem, _random(problem), 1),
    "sobol": lambda problem: Rungs(problem, sobol(problem), 1),
    "halving": lambda problem: Rungs(problem, _random(problem), _RUNGS),
}
