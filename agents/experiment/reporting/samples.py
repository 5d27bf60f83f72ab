"""From the long table of scores to the arrays that statistics take, saying what is irregular."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from shoal.agents.experiment.reporting.sources import RUN
from shoal.blocks.errors import InputError


def listed(items: Iterable[object], most: int = 8) -> str:
    """The first few items, for a sentence."""
    texts = [str(item) for item in items]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def usable(scores: pd.DataFrame, floors: pd.DataFrame | None, notes: list[str]) -> pd.DataFrame:
    """The rows that count, each with a finite score.

    Args:
      scores: all rows.
      floors: the `score` and `raw` score, by task, that diverged runs get from then on; or None to
        leave them out.
      notes: gets a sentence for each irregularity.
    """
    finite = scores[np.isfinite(scores["score"])]
    kept = [finite[finite["status"] == "ok"]]
    for (algorithm, task), rows in scores.groupby(RUN[:2], sort=False):
        runs = rows.drop_duplicates("seed")
        for status, lost in runs[runs["status"] != "ok"].groupby("status"):
            fate = "diverged, and are left out, which flatters the rest"
            if status == "unfinished":
                fate = "did not finish, or have no final score, and are left out"
            elif floors is not None and task in floors.index:
                floor = floors.loc[task]
                fate = f"diverged, and count as {floor['raw']:.6g}, except in training curves"
                kept.append(_at_floor(rows, lost, scores[scores["task"] == task], floor))
            notes.append(
                f"{algorithm} on {task}: {len(lost)} of {len(runs)} runs {fate} (seed "
                f"{listed(lost['seed'])})."
            )
    counted = pd.concat(kept, ignore_index=True)
    if counted.empty and (scores["status"] == "unfinished").all():
        raise InputError(
            "No run has finished, so there is nothing to report. To go on with one: shoal-train "
            "--out=DIR --resume"
        )
    if counted.empty:
        raise InputError("No run has a finite final score, so there is nothing to report.")
    return counted


def lowest(scores: pd.DataFrame, bounds: pd.DataFrame | None) -> pd.DataFrame:
    """The lowest `score` seen on each task, or the reference's 0 if lower, and its `raw`."""
    seen = scores.loc[np.isfinite(scores["score"]), ["task", "score", "raw"]]
    if bounds is not None:
        seen = pd.concat(
            [seen, pd.DataFrame({"task": bounds.index, "score": 0.0, "raw": bounds["low"]})]
        )
    return seen.sort_values("score").drop_duplicates("task").set_index("task")


def _at_floor(
    rows: pd.DataFrame, lost: pd.DataFrame, task: pd.DataFrame, floor: pd.Series
) -> pd.DataFrame:
    """Rows for lost runs at the steps of their finished fellows, or failing those, of any run."""
    fellows = (rows[rows["status"] == "ok"], task[task["status"] == "ok"], task)
    steps = next(some for some in fellows if len(some))[["step"]].drop_duplicates()
    grid = lost.drop(columns=["step", "score", "raw"]).merge(steps, how="cross")
    filled = grid.merge(rows[["seed", "step", "score", "raw"]], how="left", on=["seed", "step"])
    valid = np.isfinite(filled["score"]) & (filled["step"] < filled["step"].max())
    return filled.assign(**{name: filled[name].where(valid, floor[name]) for name in floor.index})


def finals(counted: pd.DataFrame) -> pd.DataFrame:
    """Each run's last row, with the runs in their first order."""
    order = counted.groupby(RUN, sort=False).ngroup()
    ordered = counted.assign(_order=order).sort_values(["_order", "step"])
    return ordered.drop_duplicates(RUN, keep="last").drop(columns="_order").reset_index(drop=True)


def comparable(scores: pd.DataFrame, final: pd.DataFrame, notes: list[str]) -> dict[str, list[str]]:
    """The tasks that each algorithm is aggregated over. One that cannot be is left out."""
    tried = {a: list(rows["task"].unique()) for a, rows in scores.groupby("algorithm", sort=False)}
    every = list(scores["task"].unique())
    common = [task for task in every if all(task in own for own in tried.values())]
    if not common:
        notes.append(
            "No task is common to all algorithms, so each is aggregated over its own tasks, and "
            "the aggregates cannot be compared."
        )
    elif len(common) < len(every):
        notes.append(
            f"Aggregates cover only the {len(common)} of {len(every)} tasks that every algorithm "
            f"has. Shown by task alone: {listed(t for t in every if t not in common)}."
        )
    counts, tasks = final.groupby(RUN[:2]).size(), {}
    for algorithm, own in tried.items():
        runs = {task: counts.get((algorithm, task), 0) for task in common or own}
        if empty := [task for task, count in runs.items() if not count]:
            notes.append(f"{algorithm} has no aggregates, having no result on {listed(empty)}.")
            continue
        tasks[algorithm] = list(runs)
        fewest, most = min(runs.values()), max(runs.values())
        if fewest < most:
            notes.append(
                f"{algorithm} has {fewest} to {most} runs a task. All are used, and tasks weigh "
                f"the same; but scores.npz needs one count, and has the first {fewest} of each."
            )
        if fewest == 1:
            single = listed(task for task, count in runs.items() if count == 1)
            notes.append(f"{algorithm} has a single run on {single}, so it has no intervals.")
    for task, rows in final.groupby("task", sort=False):
        if rows["step"].nunique() > 1:
            notes.append(
                f"Final scores on {task} come from different budgets: {rows['step'].min():,.0f} to "
                f"{rows['step'].max():,.0f} steps."
            )
    sizes = {algorithm: counts[algorithm][own].min() for algorithm, own in tasks.items()}
    if len(set(sizes.values())) > 1:
        each = listed(f"{algorithm} has {size}" for algorithm, size in sizes.items())
        notes.append(f"The algorithms have unequal numbers of runs a task: {each}.")
    return tasks


def by_task(rows: pd.DataFrame, tasks: Sequence[str]) -> list[np.ndarray]:
    """One algorithm's final scores, as an array [runs] for each task."""
    return [rows["score"][rows["task"] == task].to_numpy(float) for task in tasks]


class Frames(NamedTuple):
    """Scores over training: the steps, an array [steps, runs] a task, and whether all are exact."""

    steps: np.ndarray
    tasks: list[np.ndarray]
    exact: bool


def frames(rows: pd.DataFrame, tasks: Sequence[str]) -> Frames | None:
    """One algorithm's runs on one grid of steps, or None if they have no range in common.

    The grid is that of the run with the fewest scores in the range that all runs cover. Other runs
    are interpolated onto it linearly, and none is extrapolated.
    """
    runs = [
        [
            run.sort_values("step")[["step", "score"]].to_numpy(float).T
            for _, run in rows[rows["task"] == task].groupby("seed", sort=False)
        ]
        for task in tasks
    ]
    grids = [steps for task in runs for steps, _ in task]
    if not all(runs) or any(np.isnan(steps).any() for steps in grids):
        return None
    first, last = max(steps[0] for steps in grids), min(steps[-1] for steps in grids)
    grid = min((steps[(first <= steps) & (steps <= last)] for steps in grids), key=len)
    if not grid.size:
        return None
    arrays = [np.stack([np.interp(grid, *run) for run in task], axis=-1) for task in runs]
    return Frames(grid.astype(np.int64), arrays, all(np.array_equal(s, grid) for s in grids))
