"""`report`: statistics over run directories and outside scores."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from shoal.agents.experiment.common import files, parsing
from shoal.agents.experiment.reporting import early_stops as stops
from shoal.agents.experiment.reporting import (
    exports,
    figures,
    marl_eval,
    naming,
    samples,
    score_arrays,
    sources,
    statistics,
)
from shoal.agents.experiment.reporting.analysis import Analysis, best_first
from shoal.agents.experiment.reporting.score_tables import Reader, listed
from shoal.agents.experiment.reporting.searches import is_search
from shoal.agents.experiment.results.runs import Runs, load
from shoal.blocks.errors import InputError

MAX_SHOWN = 12
_FEW_RUNS = 10


@dataclasses.dataclass(frozen=True, eq=False)
class Report:
    """A report's tables. `estimate` comes with `low` and `high`, the ends of its 95% interval.

    Attributes:
      summary: `algorithm`, `metric`: iqm, mean, median and optimality_gap. `task` is empty if they
        are over all tasks, and `rank` is by the IQM. Of its `runs`, some `diverged` or crashed.
      scores: `algorithm`, `task`, `seed`, `step`, `score`, `raw`, `diverged`: the final score of
        each run that counts, after and before normalisation.
      history: the same, for every step at which a run has a score.
      curves: `algorithm`, `task`, `step`: the IQM of `history`. An empty task means all of them.
      training_curves: the same, from the returns of training episodes.
      profiles: `algorithm`, `threshold`: the share of runs that score above it.
      improvement: `algorithm`, `other`: the chance that a run of the one beats one of the other.
        `diverged` and `other_diverged` count such runs of each.
      sweeps: `source`, `task`, `algorithm`, `setting`, `value`, `seed`, `raw`, `diverged`: each
        swept value of each run.
      tasks: those that each algorithm is compared on.
      shown: the algorithms in the figures, and so in the four tables behind them, best first.
      normalized: whether the scores of all tasks are on one scale.
      intervals: the method of the intervals.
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
    intervals: str = "expanded"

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
    played, lost = table["run"].isin(runs.evaluations["run"]), table["status"] != "ok"
    by = table["configuration"]
    kept = played.groupby(by).transform("any") | lost.groupby(by).transform("all")
    if kept.all() or not kept.any():
        return runs
    absent = listed(table["run"][~kept])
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
            (
                str(one.runs.path),
                one.task,
                one.algorithm,
                name,
                value,
                run.seed,
                run.raw,
                run.diverged,
            )
            for name, value in one.swept.items()
            for run in own.itertuples()
        ]
    columns = ["source", "task", "algorithm", "setting", "value", "seed", "raw", "diverged"]
    return pd.DataFrame(rows, columns=columns, dtype=object).astype(
        {"raw": float, "diverged": bool}
    )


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


def _check_any(everything: pd.DataFrame, history: pd.DataFrame) -> None:
    if "unfinished" in (statuses := set(everything["status"])) and "ok" not in statuses:
        raise InputError(
            "No run has finished with a score, so there is nothing to report. To resume one: "
            "shoal-train --out=DIR --resume"
        )
    if history.empty:
        raise InputError("No run has a finite final score, so there is nothing to report.")


def _note_doubts(result: Report, notes: list[str]) -> None:
    """Says where the intervals and the files tell less than they seem to."""
    iqms = result.summary[(result.summary["metric"] == "iqm") & (result.summary["runs"] > 1)]
    iqms = iqms[iqms["estimate"].notna() & (iqms["diverged"] < iqms["runs"])]
    fewest = result.scores.groupby(["algorithm", "task"]).size().groupby("algorithm").min()
    alike = iqms[~(iqms["low"] < iqms["high"]) & (iqms["algorithm"].map(fewest) > 1)]
    if len(alike):
        notes.append(
            f"The runs of {listed(alike['algorithm'].unique())} scored alike, which leaves no "
            "spread to make an interval of. That does not show that another seed would."
        )
    blank = result.summary[result.summary["estimate"].isna() & result.summary["rank"].notna()]
    if len(blank := blank[blank["metric"].isin(figures.metrics(result))]):
        notes.append(
            f"Some aggregates of {listed(blank['algorithm'].unique())} are left blank. With only "
            "final scores, a diverged run counts as the worst run that finished, which would "
            "flatter. Give --reference, whose low sets a true bottom."
        )
    ordered = result.summary[result.summary["metric"] == "iqm"].sort_values("rank")
    demoted = ordered[ordered["estimate"] > ordered.groupby("task")["estimate"].cummin()]
    if len(demoted := demoted[demoted["diverged"] > 0]):
        notes.append(
            f"So many runs of {listed(demoted['algorithm'].unique())} diverged that they are part "
            "of the IQM, and the lowest score seen may flatter them. Such an algorithm ranks below "
            "any that lost fewer. A reference's low can set a truer bottom."
        )
    if result.intervals == "percentile":
        notes.append(
            "These are rliable's percentile intervals. They cover less than 95% when a task has "
            "few runs: about 75% for three runs on one task."
        )
    elif (iqms["runs"][iqms["low"].notna()] < _FEW_RUNS).any():
        notes.append(
            f"Some intervals rest on fewer than {_FEW_RUNS} runs. They are widened for that, but "
            "cannot allow for a kind of failure that none of those runs had."
        )
    if len(parts := marl_eval.environments(result.scores)) > 1:
        notes.append(
            "marl-eval needs the same number of runs for every algorithm and task, so "
            f"marl_eval.json has them in {len(parts)} environments: {listed(parts)}."
        )


def report(
    *runs: Any,
    scores: Any = None,
    reference: Any = None,
    evaluations: files.PathLike | None = None,
    tasks: Mapping[Any, str] | Sequence[str] | None = None,
    env_sweeps: str = "tasks",
    diverged: str = "lowest",
    resamples: int | str = 10_000,
    bootstrap_seed: int | str = 0,
    out: files.PathLike | None = None,
    normalized: bool = False,
    columns: Mapping[str, Any] | None = None,
    blank_scores: str = "refuse",
    intervals: str = "expanded",
    early_stops: str = "infer",
) -> Report:
    """Compares algorithms over tasks and seeds. Each configuration is an algorithm of its own.

    Args:
      *runs: `Runs`, paths of run directories, lists of those, or dicts from your own names to them.
      scores: outside scores, or a list of several. Each is a file or a DataFrame with the columns
        `algorithm`, `task`, `score`, and optionally `seed` and `step`; or one with a column for
        each algorithm; or rliable's dict from algorithms to normalised scores [runs, tasks].
      reference: a file or a DataFrame with `task`, `low` and `high`, which normalise to 0 and 1.
        Without one, each task has aggregates of its own.
      evaluations: a file of `shoal-evaluate`'s, in each directory, to use in place of eval.csv.
      tasks: your own names for the envs of some directories, by their paths; or a list of the
        names of the arrays' columns, which are then taken to hold raw scores.
      env_sweeps: whether the values of a swept `env.NAME` make other `tasks` or other `algorithms`.
      diverged: `lowest` gives diverged and crashed runs their task's lowest score, and `omit`
        leaves them out, which flatters the rest.
      resamples: for each bootstrap interval of an aggregate. Those in curves get a fifth as many.
      bootstrap_seed: of the resampling.
      out: a directory to write the report into, as `Report.write` does.
      normalized: whether the scores are on one scale already, so that tasks can be pooled.
      columns: the titles that your tables have for our columns, as in `{"score": "return"}`.
      blank_scores: whether to `refuse` a run whose last score is blank, to `skip` that cell, or to
        count the run as `diverged`.
      intervals: `expanded` intervals allow for few runs. `percentile` ones are rliable's.
      early_stops: whether outside runs that end early `crashed` or `finished`. `infer` goes by the
        other runs' steps, and refuses where they do not tell.
    """
    parsing.check_choice("early_stops", early_stops, stops.CHOICES)
    parsing.check_choice("diverged", diverged, ("lowest", "omit"))
    parsing.check_choice("env_sweeps", env_sweeps, ("tasks", "algorithms"))
    parsing.check_choice("intervals", intervals, statistics.INTERVALS)
    if normalized and reference is not None:
        raise InputError("Scores that are normalised already need no reference. Give one of them.")
    resamples = parsing.count("resamples", resamples, 2, 10**7)
    seed = parsing.count("bootstrap_seed", bootstrap_seed)
    if out is not None:
        exports.check_free(out)
    notes: list[str] = []
    directories = _directories(runs, evaluations)
    if evaluations is not None:
        notes.append(f"Evaluations come from {evaluations}, in place of eval.csv.")
        directories = [(label, _evaluated(own, notes)) for label, own in directories]
    of_directories, of_arrays = (tasks, []) if isinstance(tasks, Mapping) else ({}, tasks or [])
    entrants = naming.name(directories, of_directories, env_sweeps, notes)
    reader = Reader(columns or {}, blank_scores, notes)
    tables = scores if isinstance(scores, list | tuple) else [] if scores is None else [scores]
    outside = [sources.outside(table, reader, list(of_arrays), notes) for table in tables]
    if not (entrants or outside):
        raise InputError("There is nothing to report. Give run directories, or a table of scores.")
    reader.note_summaries()
    ours = [sources.evaluations(one, notes) for one in entrants]
    everything = sources.join(ours, outside, early_stops)
    every_task = list(everything["task"].unique())
    bounds = None if reference is None else sources.bounds(reader.reference(reference), every_task)
    reader.check_columns()
    if bounds is None and score_arrays.look_normalized(everything):
        notes.append("Arrays with unnamed columns are taken to be normalised, as rliable's are.")
        normalized = True
    normalized = normalized or bounds is not None
    if not normalized and len(every_task) > 1:
        notes.append(
            "Raw scores of different tasks cannot be pooled, so each task is shown alone. For "
            "aggregates over tasks give --reference, or --normalized if the scores are already."
        )

    everything, logged = _normalize(everything, bounds), everything[:0]
    if entrants:
        logged = pd.concat(
            [sources.training(one).assign(here=one.trained_here) for one in entrants]
        )
    logged = _normalize(logged, bounds).reset_index(drop=True)
    seen = pd.concat([everything, logged[logged["status"] == "ok"]])
    floors = samples.lowest(seen, bounds) if diverged == "lowest" else None
    history = samples.usable(everything, floors, notes)
    _check_any(everything, history)
    final = samples.finals(history)
    spans = samples.comparable(everything, final, notes)
    _note_grids(history, spans, notes)
    logged = samples.usable(logged[logged["here"]] if entrants else logged, floors, [])

    pooled = len(every_task) == 1 or (normalized and bool(samples.common_tasks(everything)))
    runs_tried = everything.drop_duplicates(sources.RUN)
    bottomless = samples.without_bottom(seen) if bounds is None else []
    analysis = Analysis(
        final, runs_tried, spans, normalized, pooled, resamples, seed, intervals, bottomless
    )
    summary = analysis.summary(everything["algorithm"].unique())
    ranked = best_first(summary)
    shown = ranked[:MAX_SHOWN]
    if len(ranked) > MAX_SHOWN:
        notes.append(f"The figures show the best {MAX_SHOWN} of {len(ranked)} algorithms.")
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
        normalized=normalized,
        notes=notes,
        intervals=intervals,
    )
    _note_doubts(result, notes)
    if out is not None:
        result.write(out)
    return result
