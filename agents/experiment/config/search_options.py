"""The options that a search has besides those of its runs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from shoal.agents.experiment.config.options import Effect, Options, count, option
from shoal.agents.experiment.config.run_options import MAX_RUNS, MAX_SEED


# fmt: off
@dataclasses.dataclass(frozen=True, kw_only=True)
class SearchOptions(Options):
    """The options of `search` and `shoal-search` that `RunOptions` lacks, checked and typed."""

    space: Mapping[str, Any] | None = option(
        "The values of one of the agent's settings: log:LOW:HIGH, uniform:LOW:HIGH, int:LOW:HIGH "
        "or choice:A,B. From Python, also a list. Each agent has a default space.",
        "NAME=RANGE", Effect.LEARNING, None, repeated_flag="space")
    method: Any = option(
        "random, sobol, halving, pbt, or tpe, which needs the optuna extra. From Python, also an "
        "Optuna sampler or study, or a class that is made from a Problem and is a Method.",
        "NAME", Effect.SAMPLING, "sobol")
    trials: int = count(
        "How many configurations are tried, each with all of the seeds. A larger number on "
        "resuming extends the search.", Effect.SAMPLING, 64, 1, MAX_RUNS, resumable=True)
    pruner: Any = option(
        "For tpe or an Optuna sampler: none, median or hyperband. From Python, also an Optuna "
        "pruner. A study has its own.", "NAME", Effect.SAMPLING, "none")
    pruner_checks: int | None = count(
        "How often a trial is paused and scored for the pruner, evenly over its budget. By "
        "default 8.", Effect.SAMPLING, None, 0, 1000)
    trials_at_once: int = count(
        "The most trials that the method is asked for, and that train, together.",
        Effect.RESOURCES, 16, 1, MAX_RUNS, resumable=True)
    measure: str = option(
        "A run's score: final, the mean return of an evaluation where it stops; area, the mean "
        "height of its learning curve; or that evaluation's mean of an episode metric, as "
        "metric.NAME, or -metric.NAME if less is better.", "NAME", Effect.SCORING, "final")
    finalists: int = count(
        "How many of the best trials are trained again.", Effect.SAMPLING, 3, 1, MAX_RUNS)
    retest_seeds: int = count(
        "How many new seeds each finalist gets.", Effect.SAMPLING, 8, 2, MAX_RUNS)
    pbt_rounds: int = count(
        "How many rounds pbt trains for. It replaces the worst trials between rounds.",
        Effect.SAMPLING, 10, 1, MAX_RUNS)
    search_seed: int = count("The seed of the method.", Effect.SAMPLING, 0, high=MAX_SEED)
    # It is not stored, because a URL may hold a password.
    storage: str | None = option(
        "A database for Optuna, which several processes can share.",
        "URL", Effect.RESOURCES, None, stored=False, resumable=True)
    # fmt: on
