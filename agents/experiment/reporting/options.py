"""The options of a report on runs. Its flags, its help and its signature follow from them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.common.files import PathLike
from shoal.agents.experiment.config.options import Effect, Options, choice, count, option
from shoal.agents.experiment.reporting import atari
from shoal.blocks.errors import InputError
from shoal.blocks.rollout import METRIC

PAGE_WIDTH, _COLUMN_WIDTH = 7.2, 3.4


def _several(name: str, raw: Any) -> Any:
    return [raw] if isinstance(raw, str) else raw


def _width(name: str, raw: Any) -> float:
    return parsing.number(name, {"column": _COLUMN_WIDTH, "page": PAGE_WIDTH}.get(raw, raw), 2, 30)


def _formats(name: str, raw: Any) -> tuple[str, ...]:
    kinds = tuple(
        kind.strip().casefold() for kind in (raw.split(",") if isinstance(raw, str) else raw)
    )
    for kind in kinds:
        parsing.check_choice(name, kind, ("png", "pdf", "svg"))
    return kinds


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
        "A table with the columns task, low and high, which normalise to 0 and 1; or atari, for "
        "the published random and human scores. Without one, each task has aggregates of its own.",
        "TABLE|atari", Effect.OUTPUT, None)
    evaluations: PathLike | None = option(
        "A file of shoal-evaluate's in each directory, to use in place of eval.csv.",
        "FILE.csv", Effect.OUTPUT, None)
    tasks: Mapping[Any, str] | None = option(
        "Your own names for the envs of some directories, by path.", None, Effect.OUTPUT, None)
    env_sweeps: str = choice(
        "What the values of a swept env.NAME count as.", Effect.OUTPUT, "tasks", "algorithms")
    finalists: str = choice(
        "Whether a search's re-test counts as its winner alone, under the agent's name, or as all "
        "of its finalists.", Effect.OUTPUT, "winner", "all")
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
    show: Sequence[str] = option(
        "The algorithms in the figures, in this order. A name may have wildcards. By default, all.",
        None, Effect.OUTPUT, (), parse=_several)
    order: str = choice(
        "The order of the algorithms in the figures: best first, by name, or as they were given.",
        Effect.OUTPUT, "score", "name", "given")
    labels: Any = option(
        "What the figures and the page call some algorithms or tasks, by their names.",
        None, Effect.OUTPUT, (), parse=_several)
    colors: Any = option(
        "The colours of some algorithms, by their names. By default a name has the same colour in "
        "every report, unless another there has it.", None, Effect.OUTPUT, (), parse=_several)
    width: float = option(
        "The figures' width in inches, or column for 3.4 or page for 7.2.",
        "INCHES", Effect.OUTPUT, PAGE_WIDTH, parse=_width)
    smooth: int = count(
        "Curves show each run's mean over this many points around each, rounded up to an odd "
        "number. Final scores are never smoothed.",
        Effect.OUTPUT, 1, low=1)
    measure: str = option(
        "What is compared: final, the evaluation return; or an episode metric, as metric.NAME, or "
        "-metric.NAME if less is better.", "NAME", Effect.OUTPUT, "final")
    formats: Sequence[str] = option(
        "The kinds of file that each figure is written as: png, pdf or svg. By default png,pdf.",
        "KIND,...", Effect.OUTPUT, None, parse=_formats)
    # fmt: on

    @property
    def is_atari(self) -> bool:
        """Whether `reference` names the published scores of Atari."""
        return isinstance(self.reference, str) and self.reference == atari.NAME

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.measure != "final" and not self.measure.removeprefix("-").startswith(METRIC):
            raise InputError(f"measure must be final or metric.NAME, not {self.measure!r}.")
        if self.normalized and self.reference is not None:
            raise InputError("Normalised scores need no reference. Give one of the two.")
        if not isinstance(self.tasks, Mapping | None):
            raise InputError("tasks is a dict from directories to names. For arrays: array_tasks.")
