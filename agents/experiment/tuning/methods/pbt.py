"""Population-based training as a search method, and the schedules that it finds."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from shoal.agents.experiment.common import compilation
from shoal.agents.experiment.tuning.methods import Problem, Proposal, Result, sampling
from shoal.blocks import pbt
from shoal.blocks.schedules import Budget


class Population:
    """All trials train a round at a time. After each, the worst copy the best, perturbed.

    See "Population Based Training of Neural Networks" (Jaderberg et al., 2017).

    A setting that is searched by `choice` is inherited, and is not perturbed.
    """

    def __init__(self, problem: Problem, budget: Budget, rounds: int) -> None:
        self._problem, rounds = problem, min(rounds, budget.iterations)
        ends = (budget.iterations * (n + 1) // rounds for n in range(rounds))
        self._ends = [end * budget.steps_per_iteration for end in ends]
        self._told: list[Sequence[Result]] = []
        self._ranges = {
            name: pbt.Range(dimension.values[0], dimension.values[1], log=dimension.kind == "log")
            for name, dimension in problem.space.items()
            if dimension.kind != "choice"
        }
        blank = np.zeros(problem.trials, np.float32)
        arguments = np.uint32(0), 0, blank, dict.fromkeys(self._ranges, blank)
        self._compiled = compilation.build(jax.jit(self._mutate).lower(*arguments))

    def _mutate(self, seed: Any, round: Any, scores: Any, values: dict[str, Any]) -> Any:
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), round), 1 + len(scores))
        parents = pbt.select(keys[0], scores)
        inherited = {name: column[parents] for name, column in values.items()}
        perturb = jax.vmap(functools.partial(pbt.perturb, ranges=self._ranges))
        return parents, perturb(keys[1:], inherited)

    def ask(self, count: int) -> list[Proposal]:
        """A whole round, whatever `count` is, since a child needs its parent as it is now."""
        problem, done = self._problem, len(self._told)
        if not done:
            points = enumerate(sampling.sobol(problem))
            return [Proposal(n, problem.point(shares), self._ends[0]) for n, shares in points]
        if done == len(self._ends):
            return []
        latest = {r.trial: r for results in self._told for r in results}
        population = [latest[n] for n in range(problem.trials)]
        scores = np.array([r.score for r in population], np.float32)
        values = {n: np.array([r.settings[n] for r in population], "f4") for n in self._ranges}
        seed = np.uint32(problem.seed)
        parents, moved = jax.device_get(self._compiled(seed, done, scores, values))
        proposals = []
        for n, parent in enumerate(parents.tolist()):
            if parent != n:
                new = {name: problem.space[name].nearest(float(x[n])) for name, x in moved.items()}
                settings = population[parent].settings | new
                proposals.append(Proposal(n, settings, self._ends[done], parent))
            elif population[n].status == "paused":
                proposals.append(Proposal(n, population[n].settings, self._ends[done]))
        return proposals

    def tell(self, results: Sequence[Result]) -> None:
        self._told.append(results)


class Round(NamedTuple):
    """From step `start` to `stop`, an agent was trained as this trial, with these settings."""

    start: int
    stop: int
    trial: int
    settings: dict[str, Any]


def schedule(rounds: Sequence[Sequence[Result]], trial: int) -> list[Round]:
    """Returns the settings that a trial's agent was trained with, through its ancestors."""
    ancestors = []
    for results in reversed(rounds):
        ancestors.append(next(r for r in results if r.trial == trial))
        trial = trial if ancestors[-1].parent is None else ancestors[-1].parent
    starts = [0, *(r.steps for r in ancestors[::-1])]
    pairs = zip(starts, ancestors[::-1], strict=False)
    return [Round(start, r.steps, r.trial, r.settings) for start, r in pairs]
