"""A search method of your own: it samples ever closer to the best point so far."""

from collections.abc import Sequence

import numpy as np

from shoal.agents import experiment
from shoal.agents.experiment import Problem, Proposal, Result


class HillClimbing:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.told = problem, 0
        self.best, self.centre = -np.inf, np.full(len(problem.space), 0.5)

    def unit_point(self, trial: int) -> np.ndarray:
        """Returns a point of the unit cube. It depends only on past results, so resuming works."""
        noise = np.random.default_rng([self.problem.seed, trial]).normal(size=len(self.centre))
        return np.clip(self.centre + 0.4 * (1 - self.told / self.problem.trials) * noise, 0, 1)

    def ask(self, count: int) -> list[Proposal]:
        trials = range(self.told, min(self.told + count, self.problem.trials))
        return [Proposal(trial, self.problem.point(self.unit_point(trial))) for trial in trials]

    def tell(self, results: Sequence[Result]) -> None:
        top = max(results, key=lambda result: result.score)
        if top.score > self.best:
            self.best, self.centre = top.score, self.unit_point(top.trial)
        self.told += len(results)


found = experiment.search(
    "ppo",
    "toy:match",
    steps=40_000,
    measure="area",
    method=HillClimbing,
    trials=16,
    trials_at_once=4,
)
print(f"The winner's re-test: {found.finalists['retest'][0]:.2f}")
