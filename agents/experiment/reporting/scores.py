"""Joining all scores into one long table, deciding which count, and noting what is irregular."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from shoal.agents.experiment.reporting import atari, outside
from shoal.agents.experiment.reporting.labels import RUN, Series, listed, unify_tasks
from shoal.agents.experiment.reporting.options import ReportOptions
from shoal.agents.experiment.results.runs import final_scores, stopped_early
from shoal.agents.experiment.storage import reader
from shoal.blocks.errors import InputError

# A run has reached a step if it got this share of the way.
_REACHED = 0.8
# Rounding to whole iterations makes budgets differ by so little.
_SAME_BUDGET = 0.99
# Human-normalised Atari scores pass this on a game or two at most.
_LARGE = 100
_FAILURES = {"diverged": "diverged", "crashed": "stopped early, before 80% of the others' steps"}

Tasks = dict[str, list[str]]


class Scores(NamedTuple):
    """The scores that count. Their tables have the columns of `Report.scores`."""

    history: pd.DataFrame
    final: pd.DataFrame
    training: pd.DataFrame
    runs: pd.DataFrame  # The `status` of every run: ok, diverged, crashed or unfinished.
    tasks: Tasks  # Those that each algorithm is compared on.
    normalized: bool  # Whether all tasks are on one scale.
    pooled: bool  # Whether aggregates are over all of an algorithm's tasks, and not for each.
    unbounded: set[str]  # The tasks whose lowest score is only another run's final one.


def _with_runs(series: Series, rows: pd.DataFrame, score: str) -> pd.DataFrame:
    """Adds names and statuses to rows of `run`, `step` and a score. Every run gets a row."""
    table, final = series.runs.table, final_scores(series.runs)
    status = np.select([np.isinf(final), np.isnan(final)], ["diverged", "unfinished"], "ok")
    runs = pd.DataFrame({"run": table["run"], "seed": table["seed"].astype(str), "status": status})
    rows = rows[["run", "step", score]].astype({"run": int, "step": float, score: float})
    names = {"algorithm": series.algorithm, "task": series.task, "source": str(series.runs.path)}
    rows = runs.merge(rows.rename(columns={score: "score"}), how="left", on="run")
    return rows.assign(**names, trained_on_task=series.trained_on_task)


def _evaluations(series: Series, notes: list[str]) -> pd.DataFrame:
    runs, where = series.runs, f"{series.algorithm} on {series.task}"
    if runs.measure == "train_return":
        notes.append(f"{where} was not evaluated. Its scores are training returns near the end.")
        return _with_runs(series, runs.table.rename(columns={"steps": "step"}), "train_return")
    notes += [f"{where}: {line}" for line in reader.describe_cuts(runs.evaluations)]
    return _with_runs(series, reader.mean_returns(runs.evaluations).reset_index(), "return")


def _is_among(step: float, budgets: Iterable[float]) -> bool:
    return any(min(step, other) >= _REACHED * max(step, other) for other in budgets)


def _budget(ends: pd.Series, here: Sequence[float], elsewhere: Sequence[float]) -> float | None:
    """Returns the step that runs with some last steps were to reach, or None if that is unclear.

    `here` has the other algorithms' budgets on this task, and `elsewhere` this one's on others.
    """
    longest, usual, peers = ends.max(), ends.quantile(0.5, "lower"), here or elsewhere
    lower = min(max(here, default=0), max(elsewhere, default=0))
    if longest < _REACHED * lower and not _is_among(longest, here):
        return next((budget for budget in here if _is_among(budget, elsewhere)), None)
    if _is_among(usual, [longest]):
        early = ends[ends < _REACHED * longest]
        is_clear = _is_among(longest, peers) or not any(_is_among(end, peers) for end in early)
        return longest if is_clear else None
    shared = [step for step in (longest, usual) if _is_among(step, peers)]
    return shared[0] if len(shared) == 1 else None


def _crashed(scores: pd.DataFrame, early_stops: str) -> Iterator[tuple[str, str, str]]:
    """Yields the outside runs that crashed. Raises `InputError` where the steps do not show it."""
    by_run = scores[scores["status"] != "unfinished"].sort_values("step").groupby(RUN)
    runs = by_run.last().assign(rows=by_run.size(), ok=lambda runs: runs["status"] == "ok")
    # Where a run diverged says nothing of its budget, unless it got as far as the others.
    far = runs["end"] >= _REACHED * runs.groupby(RUN[:2])["end"].transform("max")
    telling = runs[runs["end"].notna() & (runs["ok"] | far)].groupby(RUN[:2])
    pools = {key: pool for key, pool in telling if pool["ok"].any()}
    budgets = {key: end for key in pools if (end := _budget(pools[key]["end"], [], [])) is not None}
    for (algorithm, task), pool in pools.items():
        here = [end for (a, t), end in budgets.items() if t == task and a != algorithm]
        elsewhere = [end for (a, t), end in budgets.items() if a == algorithm and t != task]
        ends, longest = pool["end"], max([*pool["end"], *here])
        budget = _budget(ends, here, elsewhere)
        is_early = ends < _REACHED * (longest if budget is None else budget)
        early = ends[pool["ok"] & is_early & pool["outside"].all()]
        # Beside a final score alone, the step may well be the one at which the task was solved.
        if len(early) and early_stops == "infer" and (budget is None or pool["rows"].max() == 1):
            raise InputError(
                f"{len(early)} of {len(pool)} runs of {algorithm} on {task} end early, such as at "
                f"step {early.min():,.0f} where another reaches {longest:,.0f}, and the scores do "
                "not show why. Give --early_stops=crashed to count such runs at the bottom, or "
                "--early_stops=finished to take their last scores."
            )
        yield from early.index


def _join(ours: list[pd.DataFrame], theirs: list[pd.DataFrame], early_stops: str) -> pd.DataFrame:
    """Joins the scores of run directories and outside ones. No run may come twice."""
    parts = [part.assign(end=part["step"], outside=False) for part in ours]
    parts += [part.assign(status="ok", outside=True) for part in theirs]
    scores = pd.concat([part.assign(part=i) for i, part in enumerate(parts)], ignore_index=True)
    trained, others = scores[~scores["outside"]], scores[scores["outside"]]
    for row in others[others["algorithm"].isin(trained["algorithm"])].itertuples():
        raise InputError(
            f"{row.algorithm!r} names both an algorithm in {row.source} and some of your runs, and "
            "the two would be pooled. Name your runs, as in ours=DIR."
        )
    unnamed = others[others["task"].str.startswith(outside.UNNAMED)]
    if (widths := unnamed.groupby("algorithm")["task"].nunique()).nunique() > 1:
        raise InputError(
            f"The arrays of {widths.idxmin()} and {widths.idxmax()} differ in their numbers of "
            "columns, so their tasks cannot be matched. Give each algorithm a dict from tasks to "
            "lists of scores."
        )
    spellings = unify_tasks(set(trained["task"]), others["task"].unique())
    scores["task"] = scores["task"].mask(scores["outside"], scores["task"].map(spellings))
    runs = scores.drop_duplicates([*RUN, "part"])
    twice = runs[runs.duplicated(RUN, keep=False)], scores[scores.duplicated([*RUN, "step"], False)]
    for (algorithm, task, seed), rows in pd.concat(twice).groupby(RUN):
        raise InputError(
            f"{algorithm} on {task} with seed {seed} comes twice, from {rows['source'].iloc[0]} "
            f"and {rows['source'].iloc[1]}. A repeated seed is no new evidence. Leave one out, or "
            "give them names of their own, as NAME=DIR."
        )
    by_run = scores.assign(finite=np.isfinite(scores["score"])).sort_values("step").groupby(RUN)
    scores.loc[scores["outside"] & ~by_run["finite"].transform("last"), "status"] = "diverged"
    if theirs and early_stops != "finished":
        crashed = pd.MultiIndex.from_frame(scores[RUN]).isin([*_crashed(scores, early_stops)])
        scores.loc[crashed, "status"] = "crashed"
    return scores


def _drop_to(lowest: pd.Series, run: pd.DataFrame, steps: np.ndarray) -> pd.DataFrame:
    """Keeps a failed run's finite scores, and gives it `lowest` at later steps and at the last."""
    before = run[np.isfinite(run["score"]) & (run["step"] < steps[-1])]
    later = steps[steps > before["step"].max()] if len(before) else steps
    return pd.concat([before, run.iloc[[0] * len(later)].assign(step=later, **lowest)])


def _counted(scores: pd.DataFrame, lowest: pd.DataFrame | None, notes: list[str]) -> pd.DataFrame:
    """Returns the rows that count. Failed runs get their task's `lowest`, or are left out."""
    finished = scores[scores["status"] == "ok"]
    kept = [finished[np.isfinite(finished["score"])]]
    for (algorithm, task), rows in scores.groupby(RUN[:2], sort=False):
        runs = rows.drop_duplicates("seed")
        for status, seeds in runs[runs["status"] != "ok"].groupby("status")["seed"]:
            if status not in _FAILURES:
                fate = "did not finish, or have no final score, and are left out"
            elif lowest is None:
                fate = f"{_FAILURES[status]}, and are left out, which flatters any others"
            elif task not in lowest.index:
                fate = f"{_FAILURES[status]}, and the task has no finite score to count them as"
            else:
                low = lowest.loc[task]
                fate = f"{_FAILURES[status]}, and count as {low.raw:.6g}, the task's lowest score"
                # The steps are those of its finished runs, or failing those, of others on the task.
                others = (x[x["task"] == task] for x in (finished, scores))
                peers = rows[rows["status"] == "ok"], *others
                steps = np.unique(next(filter(len, peers))["step"])
                steps = steps[~np.isnan(steps)] if len(steps) > 1 else steps
                kept += [_drop_to(low, rows[rows["seed"] == seed], steps) for seed in seeds]
            count = f"{len(seeds)} of {len(runs)} runs"
            notes.append(f"{algorithm} on {task}: {count} {fate} (seed {listed(seeds)}).")
    # Runs stay in their first order, so that no array has all of the diverged ones at its end.
    rows = scores[RUN].drop_duplicates().merge(pd.concat(kept, ignore_index=True), on=RUN)
    return rows[[*RUN, "step", "score", "raw"]].assign(diverged=rows["status"] != "ok")


def _stopped(all_series: Sequence[Series]) -> dict[tuple[str, str, str], int]:
    """Returns the budget of each run that a stopping rule ended, by its `RUN` columns."""
    return {
        (series.algorithm, series.task, str(seed)): series.runs.manifest["steps"]
        for series in all_series
        for seed in series.runs.table.set_index("run")["seed"][stopped_early(series.runs)]
    }


def _held(rows: pd.DataFrame, budgets: Mapping[tuple[str, str, str], int]) -> pd.DataFrame:
    """Repeats some runs' last rows at their algorithms' later steps, up to their budgets."""
    steps, parts = rows.groupby("algorithm")["step"].unique(), []
    for key, run in rows.groupby(RUN, sort=False):
        known = np.sort(steps[key[0]])
        later = known[(known > run["step"].max()) & (known <= budgets.get(key, -1))]
        parts += [run, run.sort_values("step").iloc[[-1] * len(later)].assign(step=later)]
    return pd.concat(parts or [rows], ignore_index=True)


def _comparable(runs: pd.DataFrame, final: pd.DataFrame, common: list[str], notes: list) -> Tasks:
    """Returns the tasks that each algorithm is compared on. One that cannot be is left out."""
    if not common:
        notes.append("No task is common to all algorithms, so each task is shown alone.")
    elif alone := [task for task in runs["task"].unique() if task not in common]:
        notes.append(
            f"Comparisons over tasks cover only the {len(common)} of {len(common + alone)} tasks "
            f"that every algorithm has. Shown by task alone: {listed(alone)}."
        )
    tasks, fewest = {}, {}
    for algorithm, tried in runs.groupby("algorithm", sort=False)["task"]:
        counts = final["task"][final["algorithm"] == algorithm].value_counts()
        counts = counts.reindex(common or tried.unique(), fill_value=0)
        if empty := listed(counts.index[counts == 0]):
            notes.append(f"{algorithm} has no aggregates, having no result on {empty}.")
            continue
        tasks[algorithm], fewest[algorithm] = list(counts.index), counts.min()
        if counts.nunique() > 1:
            notes.append(
                f"{algorithm} has {counts.min()} to {counts.max()} runs a task. All are used, and "
                "tasks weigh the same. In scores.npz they are padded with NaN, which rliable "
                "cannot use."
            )
        if single := listed(counts.index[counts == 1]):
            notes.append(f"{algorithm} has a single run on {single}, so it has no intervals.")
    for task, steps in final.groupby("task", sort=False)["step"]:
        if steps.min() < _SAME_BUDGET * steps.max():
            budgets = f"{steps.min():,.0f} to {steps.max():,.0f} steps"
            notes.append(f"Final scores on {task} come from different budgets: {budgets}.")
    if len(set(fewest.values())) > 1:
        sizes = listed(f"{algorithm} has {size}" for algorithm, size in fewest.items())
        notes.append(f"The algorithms have unequal numbers of runs a task: {sizes}.")
    return tasks


def _is_normalized(scores: pd.DataFrame, options: ReportOptions, notes: list[str]) -> bool:
    if options.reference is not None:
        return True
    large = scores["score"].abs().between(_LARGE, math.inf, inclusive="neither")
    if scores["task"].str.startswith(outside.UNNAMED).all() and large.mean() <= 0.1:
        notes.append("Arrays with unnamed columns are taken to be normalised, as rliable's are.")
        return True
    if not options.normalized and scores["task"].nunique() > 1:
        notes.append(
            "Raw scores of different tasks cannot be pooled, so each task is shown alone. For "
            "aggregates over tasks give --reference, or --normalized if the scores are already."
        )
    return options.normalized


def collect(
    all_series: Sequence[Series],
    options: ReportOptions,
    notes: list[str],
    floors: Mapping[str, float] = {},
) -> Scores:
    """Reads, joins and normalises a report's scores. `notes` gets a line for each irregularity.

    `floors` has the lowest raw score seen elsewhere on any tasks of the reference.
    """
    tables = outside.Reader(options, notes)
    if not ((theirs := tables.scores()) or all_series):
        raise InputError("There is nothing to report. Give run directories, or a table of scores.")
    if options.is_atari:  # Papers name games, such as Pong, where runs name envs.
        notes.append(atari.CREDIT)
        ours = {series.task: atari.game(series.task) for series in all_series}
        names = {game: task for task, game in ours.items() if [*ours.values()].count(game) == 1}
        for table in theirs:
            games = table["task"].map(atari.game)
            table["task"] = (
                games.dropna().map(lambda game: names.get(game, game)).combine_first(table["task"])
            )
    scores = _join([_evaluations(s, notes) for s in all_series], theirs, options.early_stops)
    bounds = tables.reference(scores["task"].unique())
    tables.check_columns()
    normalized = _is_normalized(scores, options, notes)
    logs = [_with_runs(series, series.runs.training, "return") for series in all_series]
    training = pd.concat(logs or [scores[:0].assign(trained_on_task=True)], ignore_index=True)
    for rows in (scores, training):
        low, high = bounds.reindex(rows["task"]).fillna({"low": 0, "high": 1}).to_numpy(float).T
        rows["raw"], rows["score"] = rows["score"], (rows["score"] - low) / (high - low)

    seen = pd.concat([scores, training[training["status"] == "ok"]], ignore_index=True)
    seen = seen[np.isfinite(seen["score"])]
    # With only final scores and no reference, nothing need be as low as an untrained policy's.
    unbounded = {*seen["task"]} - {*seen["task"][seen.duplicated(RUN)], *bounds.index}
    bottom = np.fmin(bounds["low"], pd.Series(floors, bounds.index, float))
    score = (bottom - bounds["low"]) / (bounds["high"] - bounds["low"])
    zeros = pd.DataFrame({"task": bounds.index, "score": score, "raw": bottom})
    lowest = pd.concat([seen[[*zeros]], zeros]).sort_values("score").drop_duplicates("task")
    lowest = lowest.set_index("task") if options.diverged == "lowest" else None
    history, runs = _counted(scores, lowest, notes), scores.drop_duplicates(RUN)
    if "unfinished" in (statuses := set(runs["status"])) and "ok" not in statuses:
        raise InputError(
            "No run has a snapshot with a score yet, so there is nothing to report. To resume one: "
            "shoal-train --out=DIR --resume"
        )
    if history.empty:
        raise InputError("No run has a finite final score, so there is nothing to report.")

    final = history.sort_values("step").groupby(RUN).tail(1).sort_index(ignore_index=True)
    algorithms = runs.groupby("task", sort=False)["algorithm"].nunique()
    common = list(algorithms.index[algorithms == runs["algorithm"].nunique()])
    tasks = _comparable(runs, final, common, notes)
    training = _counted(training[training["trained_on_task"]], lowest, [])
    if stopped := _stopped(all_series):
        notes.append(
            f"{len(stopped):,} of the runs stopped early. In curves they keep their last scores."
        )
        history, training = _held(history, stopped), _held(training, stopped)
    notes += _grid_notes(history, tasks)
    pooled = len(algorithms) == 1 or (normalized and bool(common))
    return Scores(history, final, training, runs, tasks, normalized, pooled, unbounded)


def by_task(rows: pd.DataFrame, algorithm: str, tasks: Sequence[str], column: str) -> list:
    """Returns a column of an algorithm's final scores, as an array [runs] for each task."""
    rows = rows[rows["algorithm"] == algorithm]
    return [rows[column][rows["task"] == task].to_numpy(float) for task in tasks]


def common_steps(rows: pd.DataFrame) -> np.ndarray:
    """Returns the steps of the run with the fewest in the range that all cover. It may be empty."""
    by_run = rows.groupby(RUN, sort=False)["step"]
    first, last = by_run.min().max(skipna=False), by_run.max().min()
    return np.sort(min((steps[steps.between(first, last)] for _, steps in by_run), key=len))


def frames(rows: pd.DataFrame, algorithm: str, tasks: Sequence[str]) -> tuple[np.ndarray, list]:
    """Returns an algorithm's `common_steps`, and its interpolated scores [steps, runs] by task."""
    parts = [rows[(rows["algorithm"] == algorithm) & (rows["task"] == task)] for task in tasks]
    if not (all(map(len, parts)) and len(steps := common_steps(pd.concat(parts)))):
        return np.empty(0), []
    runs = [[run.sort_values("step") for _, run in p.groupby("seed", sort=False)] for p in parts]
    curves = [[np.interp(steps, run["step"], run["score"]) for run in task] for task in runs]
    return steps.astype(np.int64), [np.stack(task, axis=-1) for task in curves]


def _grid_notes(history: pd.DataFrame, tasks: Tasks) -> Iterator[str]:
    for algorithm, compared in tasks.items():
        rows = history[history["algorithm"] == algorithm]
        if not rows.duplicated(RUN).any():
            continue
        steps, _ = frames(rows, algorithm, compared)
        by_run = rows[rows["task"].isin(compared)].groupby(RUN)["step"]
        if not len(steps):
            yield f"{algorithm}'s runs share no range of steps, so it has no overall curve."
        elif any(set(run) != set(steps) for _, run in by_run):
            yield (
                f"{algorithm}'s runs were scored at different steps. Its curves, and its frames in "
                f"scores.npz, are interpolated onto the coarsest grid, over the {steps[0]:,} to "
                f"{steps[-1]:,} steps that all cover."
            )
