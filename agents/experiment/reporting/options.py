"""The options of a report on runs. Its flags, its help and its signature follow from them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from shoal.agents.experiment.common.files import PathLike
from shoal.agents.experiment.config.options import Effect, Options, choice, count, option
from shoal.blocks.errors import InputError


# fmt: off
@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportOptions(Options):
    """The options of `report` and `shoal-report`, checked and typed. `describe()` lists them."""

    scores: Sequence[Any] = option(
        "Outside scores, or a list of several: a file or a DataFrame with algorithm, task, score "
        "and maybe seed and step, or with a column for each algorithm; or rliable's dict from "
        "algorithms to normalised scores [runs, tasks].", None, Effect.OUTPUT, (),
        parse=lambda name, raw: raw if isinstance(raw, list | tuple) else [raw])
    reference: Any = option(
        "A table with the columns task, low and high, which normalise to 0 and 1. Without one, "
        "each task has aggregates of its own.", "TABLE", Effect.OUTPUT, None)
    evaluations: PathLike | None = option(
        "A file of shoal-evaluate's in each directory, to use in place of eval.csv.",
        "FILE.csv", Effect.OUTPUT, None)
    tasks: Mapping[Any, str] | None = option(
        "Your own names for the envs of some directories, by path.", None, Effect.OUTPUT, None)
    env_sweeps: str = choice(
        "What the values of a swept env.NAME count as.", Effect.OUTPUT, "tasks", "algorithms")
    diverged: str = choice(
        "Counts diverged and crashed runs as their task's lowest score, or omits them, which "
        "flatters the rest.", Effect.OUTPUT, "lowest", "omit")
    resamples: int = count(
        "Bootstrap resamples for each aggregate. Curves get a fifth as many.",
        Effect.OUTPUT, 10_000, 2, 10**7)
    bootstrap_seed: int = count("The seed of the resampling.", Effect.OUTPUT, 0)
    out: PathLike | None = option("Where the report is written.", "DIR", Effect.OUTPUT, None)
    normalized: bool = option(
        "The scores are on one scale already, so tasks can be pooled.", "", Effect.OUTPUT, False)
    columns: Mapping[str, Any] | None = option(
        "Your tables' titles for our columns, as in {'score': 'gain'}.", None, Effect.OUTPUT, None)
    blank_scores: str = choice(
        "Whether a run whose last score in a table is blank is refused, loses that cell, or has "
        "diverged.", Effect.OUTPUT, "refuse", "skip", "diverged")
    intervals: str = choice(
        "Widened for few runs, or as rliable makes them.", Effect.OUTPUT, "expanded", "percentile")
    early_stops: str = choice(
        "What it means that an outside run ends early. infer goes by the other runs' steps, and "
        "refuses where they do not tell.", Effect.OUTPUT, "infer", "crashed", "finished")
    array_tasks: Sequence[str] = option(
        "The task of each column of the arrays in scores, which then hold raw scores.",
        None, Effect.OUTPUT, (), parse=lambda name, raw: tuple(raw))
    # fmt: on

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.normalized and self.reference is not None:
            raise InputError("Normalised scores need no reference. Give one of the two.")
        if not isinstance(self.tasks, Mapping | None):
            raise InputError("tasks is a dict from directories to names. For arrays: array_tasks.")
