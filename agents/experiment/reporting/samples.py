"""From the long table of scores to the arrays that statistics take, saying what is irregular."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from shoal.agents.experiment.reporting.score_tables import RUN, listed

HISTORY = [*RUN, "step", "score", "raw", "diverged"]
_LOST = {"diverged": "diverged", "crashed": "stopped early, before 80% of the others' steps"}


def usable(scores: pd.DataFrame, floors: pd.DataFrame | None, notes: list[str]) -> pd.DataFrame:
    """The rows that count, each with a finite score, and with whether its run `diverged`.

    Args:
      scores: all rows.
      floors: the `score` and `raw` score, by task, that diverged and crashed runs get from then on;
        or None to leave them out.
      notes: gets a sentence for each irregularity.
    """
    finite = scores[np.isfinite(scores["score"])]
    kept = [finite[finite["status"] == "ok"].assign(diverged=False)]
    for (algorithm, task), rows in scores.groupby(RUN[:2], sort=False):
        runs = rows.drop_duplicates("seed")
        for status, lost in runs[runs["status"] != "ok"].groupby("status"):
            if status not in _LOST:
                fate = "did not finish, or have no final score, and are left out"
            elif floors is None:
                fate = f"{_LOST[status]}, and are left out, which flatters any others"
            elif task not in floors.index:
                fate = f"{_LOST[status]}, and the task has no finite score to count them as"
            else:
                floor = floors.loc[task]
                fate = f"{_LOST[status]}, and count as {floor['raw']:.6g}, the task's lowest score"
                steps = _steps(rows, scores[scores["task"] == task])
                kept += [
                    _at_floor(rows[rows["seed"] == seed], steps, floor) for seed in lost["seed"]
                ]
            notes.append(
                f"{algorithm} on {task}: {len(lost)} of {len(runs)} runs {fate} (seed "
                f"{listed(lost['seed'])})."
            )
    # Runs stay in their first order, so that no array has all of the diverged ones at its end.
    order = scores[RUN].drop_duplicates()
    return order.merge(pd.concat(kept, ignore_index=True), on=RUN)[HISTORY]


def lowest(scores: pd.DataFrame, bounds: pd.DataFrame | None) -> pd.DataFrame:
    """The lowest `score` seen on each task, or the reference's 0 if lower, and its `raw`."""
    seen = scores.loc[np.isfinite(scores["score"]), ["task", "score", "raw"]]
    if bounds is not None:
        seen = pd.concat(
            [seen, pd.DataFrame({"task": bounds.index, "score": 0.0, "raw": bounds["low"]})]
        )
    return seen.sort_values("score").drop_duplicates("task").set_index("task")


def without_bottom(scores: pd.DataFrame) -> list[str]:
    """The tasks that have only final scores, none of which need be near an untrained policy's."""
    finite = scores[np.isfinite(scores["score"])].reset_index()
    curves = finite.duplicated(RUN).groupby(finite["task"]).any()
    return list(curves.index[~curves])


def _steps(rows: pd.DataFrame, task: pd.DataFrame) -> np.ndarray:
    """The steps of an algorithm's finished runs on a task, or failing those, of any run there."""
    fellows = (rows[rows["status"] == "ok"], task[task["status"] == "ok"], task)
    steps = np.unique(next(some for some in fellows if len(some))["step"])
    return steps[~np.isnan(steps)] if len(steps) > 1 else steps


def _at_floor(run: pd.DataFrame, steps: np.ndarray, floor: pd.Series) -> pd.DataFrame:
    """A lost run's finite scores, and then the floor at each later step, and always at the last."""
    before = run[np.isfinite(run["score"]) & (run["step"] < steps[-1])]
    later = steps[steps > before["step"].max()] if len(before) else steps
    after = run.iloc[[0] * len(later)].assign(step=later, **floor)
    return pd.concat([before, after]).assign(diverged=True)


def finals(counted: pd.DataFrame) -> pd.DataFrame:
    """Each run's last row, with the runs in their first order."""
    order = counted.groupby(RUN, sort=False).ngroup()
    ordered = counted.assign(_order=order).sort_values(["_order", "step"])
    return ordered.drop_duplicates(RUN, keep="last").drop(columns="_order").reset_index(drop=True)


def common_tasks(scores: pd.DataFrame) -> list[str]:
    """The tasks that every algorithm has."""
    counts = scores.groupby("task", sort=False)["algorithm"].nunique()
    return list(counts.index[counts == scores["algorithm"].nunique()])


def comparable(scores: pd.DataFrame, final: pd.DataFrame, notes: list[str]) -> dict[str, list[str]]:
    """The tasks that each algorithm is compared on. One that cannot be is left out."""
    tried = {a: list(rows["task"].unique()) for a, rows in scores.groupby("algorithm", sort=False)}
    every, common = list(scores["task"].unique()), common_tasks(scores)
    if not common:
        notes.append("No task is common to all algorithms, so each task is shown alone.")
    elif len(common) < len(every):
        notes.append(
            f"Comparisons over tasks cover only the {len(common)} of {len(every)} tasks that "
            "every algorithm has. Shown by task alone: "
            f"{listed(t for t in every if t not in common)}."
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
                "the same. In scores.npz they are padded with NaN, which rliable cannot use."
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


def by_task(rows: pd.DataFrame, tasks: Sequence[str], column: str = "score") -> list[np.ndarray]:
    """One algorithm's final scores, as an array [runs] for each task."""
    return [rows[column][rows["task"] == task].to_numpy(float) for task in tasks]


class Frames(NamedTuple):
    """Scores over training: the steps, an array [steps, runs] a task, and whether all are exact."""

    steps: np.ndarray
    tasks: list[np.ndarray]
    exact: bool


def common_steps(grids: Sequence[np.ndarray]) -> np.ndarray | None:
    """The steps of the run with the fewest in the range that all runs cover, if it has any."""
    if any(np.isnan(steps).any() for steps in grids):
        return None
    first, last = max(map(np.min, grids)), min(map(np.max, grids))
    grid = min((steps[(first <= steps) & (steps <= last)] for steps in grids), key=len)
    return np.sort(grid) if grid.size else None


def frames(rows: pd.DataFrame, tasks: Sequence[str]) -> Frames | None:
    """One algorithm's runs on one grid of steps, or None if they have no range in common.

    Runs are interpolated linearly onto their `common_steps`, and none is extrapolated.
    """
    runs = [
        [
            run.sort_values("step")[["step", "score"]].to_numpy(float).T
            for _, run in rows[rows["task"] == task].groupby("seed", sort=False)
        ]
        for task in tasks
    ]
    grids = [steps for task in runs for steps, _ in task]
    if not all(runs) or (grid := common_steps(grids)) is None:
        return None
    arrays = [np.stack([np.interp(grid, *run) for run in task], axis=-1) for task in runs]
    return Frames(grid.astype(np.int64), arrays, all(np.array_equal(s, grid) for s in grids))
