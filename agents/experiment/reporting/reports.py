"""`report`: statistics over run directories and outside scores."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shoal.agents.experiment import parsing
from shoal.agents.experiment.reporting import exports, naming, samples, sources
from shoal.agents.experiment.reporting.analysis import Analysis
from shoal.agents.experiment.reporting.searches import is_search
from shoal.agents.experiment.runs import Runs, load
from shoal.agents.experiment.storage import files
from shoal.blocks.errors import InputError

MAX_SHOWN = 12


@dataclasses.dataclass(frozen=True, eq=False)
class Report:
    """A report's tables. `estimate` comes with `low` and `high`, the ends of its 95% interval.

    Attributes:
      summary: `algorithm`, `metric`: iqm, mean, median and optimality_gap.
      scores: `algorithm`, `task`, `seed`, `step`, `score`, `raw`: the final score of each run that
        counts, after and before normalisation.
      history: the same, for every step at which a run has a score.
      curves: `algorithm`, `task`, `step`: the IQM of `history`. An empty task means all of them.
      training_curves: the same, from the returns of training episodes.
      profiles: `algorithm`, `threshold`: the share of runs that score above it.
      improvement: `algorithm`, `other`: the chance that a run of the one beats one of the other.
      sweeps: `source`, `task`, `algorithm`, `setting`, `value`, `seed`, `raw`: each swept value
        of each run.
      tasks: those that each algorithm is aggregated over.
      shown: the algorithms in the figures, and so in the four tables behind them, best first.
      normalized: whether a reference normalised the scores.
      notes: everything irregular about the data, and what was done about it.
    """

    summary: pd.DataFrame
    scores: pd.DataFrame = dataclasses.field(repr=False)
    history: pd.DataFrame = dataclasses.field(repr=False)
    curves: pd.DataFrame = dataclasses.field(repr=False)
    training_curves: pd.DataFrame = dataclasses.field(repr=False)
    profiles: pd.DataFrame = dataclasses.field(repr=False)
    improvement: pd.DataFrame = dataclasses.field(repr=False)
    sweeps: pd.DataFrame = dataclasses.field(repr=False)
    tasks: dict[str, list[str]] = dataclasses.field(repr=False)
    shown: list[str] = dataclasses.field(repr=False)
    normalized: bool
    notes: list[str]

    def write(self, out: files.PathLike) -> Path:
        """Writes the page, the figures and the tables into a directory. Gives the page's path."""
        return exports.write(self, out)


def _directories(given: Iterable[Any], evaluations: Any) -> list[tuple[str | None, Runs]]:
    found: list[tuple[str | None, Runs]] = []
    for item in given:
        if isinstance(item, Runs) and evaluations is None:
            found.append((None, item))
        elif isinstance(item, Runs):
            found.append((None, load(item.path, evaluations=evaluations)[item.table["run"]]))
        elif is_search(item):
            raise InputError(
                f"{getattr(item, 'path', item)} is a search, and searches have a report of their "
                "own: give shoal-report only searches, or call report_searches. To compare its "
                "finalists with runs, give its folder retest."
            )
        elif isinstance(item, str | os.PathLike):
            found.append((None, load(item, evaluations=evaluations)))
        elif isinstance(item, Mapping):
            for label, named in item.items():
                found += [(label, runs) for _, runs in _directories([named], evaluations)]
        elif isinstance(item, list | tuple):
            found += _directories(item, evaluations)
        else:
            raise InputError(f"A report takes Runs and paths, not {item!r}. Tables go in scores=.")
    return found


def _evaluated(runs: Runs, notes: list[str]) -> Runs:
    """The configurations of which a run was evaluated again, or could not be."""
    table = runs.table
    counted = table["run"].isin(runs.evaluations["run"]) | (table["status"] != "ok")
    kept = counted.groupby(table["configuration"]).transform("any")
    if kept.all() or not kept.any():
        return runs
    absent = samples.listed(table["run"][~kept])
    notes.append(f"Left out of {runs.path}, as they were not evaluated again: run {absent}.")
    return runs[kept]


def _normalize(rows: pd.DataFrame, bounds: pd.DataFrame | None) -> pd.DataFrame:
    rows = rows.assign(raw=rows["score"])
    if bounds is not None:
        low, high = (rows["task"].map(bounds[end]).astype(float) for end in ("low", "high"))
        rows["score"] = (rows["raw"] - low) / (high - low)
    return rows


def _sweeps(entrants: list[naming.Entrant], final: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for one in entrants:
        own = final[(final["algorithm"] == one.algorithm) & (final["task"] == one.task)]
        own = own[own["seed"].isin(one.runs.table["seed"].astype(str))]
        rows += [
            (str(one.runs.path), one.task, one.algorithm, name, value, run.seed, run.raw)
            for name, value in one.swept.items()
            for run in own.itertuples()
        ]
    columns = ["source", "task", "algorithm", "setting", "value", "seed", "raw"]
    return pd.DataFrame(rows, columns=columns, dtype=object).astype({"raw": float})


def _note_grids(history: pd.DataFrame, tasks: dict[str, list[str]], notes: list[str]) -> None:
    for algorithm, own in tasks.items():
        rows = history[history["algorithm"] == algorithm]
        if not rows.duplicated(sources.RUN).any():
            continue
        found = samples.frames(rows, own)
        if found is None:
            notes.append(f"{algorithm}'s runs share no range of steps, so it has no overall curve.")
        elif not found.exact:
            notes.append(
                f"{algorithm}'s runs were scored at different steps. Its curves, and its frames in "
                f"scores.npz, are interpolated onto the coarsest grid, over the {found.steps[0]:,} "
                f"to {found.steps[-1]:,} steps that all cover."
            )


def report(
    *runs: Any,
    scores: Any = None,
    reference: Any = None,
    evaluations: files.PathLike | None = None,
    tasks: Mapping[Any, str] | None = None,
    env_sweeps: str = "algorithms",
    diverged: str = "omit",
    resamples: int | str = 10_000,
    bootstrap_seed: int | str = 0,
    out: files.PathLike | None = None,
) -> Report:
    """Compares algorithms over tasks and seeds. Each configuration is an algorithm of its own.

    Args:
      *runs: `Runs`, paths of run directories, lists of those, or dicts from your own names to them.
      scores: outside scores, as a file or a DataFrame, or a list of those, with the columns
        `algorithm`, `task`, `seed`, `score` and optionally `step`.
      reference: a file or a DataFrame with `task`, `low` and `high`, which normalise to 0 and 1.
      evaluations: a file of `shoal-evaluate`'s, in each directory, to use in place of eval.csv.
      tasks: your own names for the envs of some directories, by their paths.
      env_sweeps: whether the values of a swept `env.NAME` make other `algorithms` or other `tasks`.
      diverged: `omit` leaves diverged runs out, and `lowest` gives them their task's lowest score.
      resamples: for each bootstrap interval of an aggregate. Those in curves get a fifth as many.
      bootstrap_seed: of the resampling.
      out: a directory to write the report into, as `Report.write` does.
    """
    parsing.check_choice("diverged", diverged, ("omit", "lowest"))
    parsing.check_choice("env_sweeps", env_sweeps, ("algorithms", "tasks"))
    resamples = parsing.count("resamples", resamples, 2, 10**7)
    seed = parsing.count("bootstrap_seed", bootstrap_seed)
    if out is not None:
        exports.check_free(out)
    notes: list[str] = []
    directories = _directories(runs, evaluations)
    if evaluations is not None:
        notes.append(f"Evaluations come from {evaluations}, in place of eval.csv.")
        directories = [(label, _evaluated(own, notes)) for label, own in directories]
    entrants = naming.name(directories, tasks or {}, env_sweeps, notes)
    tables = scores if isinstance(scores, list) else [] if scores is None else [scores]
    outside = [sources.from_table(table) for table in tables]
    sources.check_apart(entrants, outside)
    parts = [sources.evaluations(one, notes) for one in entrants] + outside
    if not parts:
        raise InputError("There is nothing to report. Give run directories, or a table of scores.")
    everything = sources.join(parts)
    bounds = (
        None if reference is None else sources.reference(reference, everything["task"].unique())
    )
    if bounds is None:
        notes.append(
            "No reference was given, so scores are as they came. The optimality gap, which is the "
            "shortfall below 1, and aggregates over several tasks mean little unless they came "
            "normalised."
        )
    everything = _normalize(everything, bounds)
    floors = samples.lowest(everything, bounds) if diverged == "lowest" else None
    history = samples.usable(everything, floors, notes)[[*sources.RUN, "step", "score", "raw"]]
    final = samples.finals(history)
    spans = samples.comparable(everything, final, notes)
    _note_grids(history, spans, notes)

    analysis = Analysis(final, spans, resamples, seed)
    summary = analysis.summary(everything["algorithm"].unique())
    theirs = {name for table in outside for name in table["algorithm"]}
    iqms = summary[summary["metric"] == "iqm"].dropna(subset="estimate")
    ranked = list(iqms.sort_values("estimate", ascending=False, kind="stable")["algorithm"])
    shown = ranked[:MAX_SHOWN]
    if len(sure := iqms[(iqms["low"] == iqms["high"]) & ~iqms["algorithm"].isin(theirs)]):
        notes.append(
            f"The intervals of {samples.listed(sure['algorithm'])} have no width, as the runs "
            "scored alike. They all played the same episodes, whose luck no interval shows."
        )
    if len(ranked) > MAX_SHOWN:
        notes.append(
            f"The figures show the {MAX_SHOWN} of {len(ranked)} algorithms with the best IQM."
        )
    logged = everything[:0]
    if trained := [sources.training(one) for one in entrants if one.trained_here]:
        logged = sources.join(trained)
    logged = _normalize(logged[(logged["status"] == "ok") & np.isfinite(logged["score"])], bounds)
    result = Report(
        summary=summary,
        scores=final,
        history=history,
        curves=analysis.curves(history, shown),
        training_curves=analysis.curves(logged, shown),
        profiles=analysis.profiles(shown),
        improvement=analysis.improvement(shown),
        sweeps=_sweeps(entrants, final),
        tasks=spans,
        shown=shown,
        normalized=bounds is not None,
        notes=notes,
    )
    if out is not None:
        result.write(out)
    return result
