"""The table of a new evaluation, in which diverged runs count at the bottom."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from shoal.agents.experiment import configurations, evaluator, parsing, reevaluation
from shoal.agents.experiment.protocol import Protocol
from shoal.agents.experiment.storage import directory
from shoal.agents.experiment.storage.stored import Stored, mean_returns
from shoal.blocks.errors import InputError


def _lost_steps(stored: Stored, run: int, step: int | str | None, played: set[int]) -> list[int]:
    """The steps at which a run would have been played, had it not diverged."""
    group = stored.slots[run][0]
    end = stored.manifest["groups"][group]["steps"]
    steps = {end, *played} if step == "all" else {end if step is None else int(step)}
    return sorted(at for at in steps if at <= end and stored.diverged_by(run, at))


def _floors(stage: reevaluation.Stage, chosen: Protocol, table: pd.DataFrame) -> pd.Series:
    """For each run, the lowest mean return on its task, in training or in this evaluation."""
    stored, tasks = stage.stored, {}
    for run in table["run"].unique():
        played = stored.settings(run) | stage.conditions(run, chosen)
        tasks[run] = parsing.label(configurations.of_env(played))
    means = mean_returns(table)
    lowest = means[np.isfinite(means)].groupby("run").min().reindex([*tasks])
    return np.fmin(lowest, stored.floors[[*tasks]]).groupby(tasks).transform("min")


def play(
    stage: reevaluation.Stage,
    runs: Sequence[int],
    step: int | str | None,
    chosen: Protocol,
    devices: Sequence[Any],
) -> pd.DataFrame:
    """Plays some runs, and returns the table of `Runs.evaluate`."""
    stored, runs = stage.stored, list(dict.fromkeys(runs))
    is_one_step = step not in (None, "all")
    step = parsing.count("step", step) if is_one_step else step
    alive = [run for run in runs if not (is_one_step and stored.diverged_by(run, int(step or 0)))]
    played = reevaluation.play(stage, alive, step, chosen, devices)
    rows = [row for entry, episodes in played for row in evaluator.rows(entry, episodes)]
    if not rows:
        raise InputError("These runs diverged, or saved no policy: there is nothing to evaluate.")
    steps = {row[1] for row in rows}
    rows += [
        (run, at, episode, np.nan, 0, 0)
        for run in runs
        for at in _lost_steps(stored, run, step, steps)
        for episode in range(chosen.eval_episodes)
    ]
    table = pd.DataFrame(rows, columns=directory.EVAL_COLUMNS)
    # pandas would skip a NaN, and so give the mean of the survivors.
    lost = (~np.isfinite(table["return"])).groupby([table["run"], table["step"]]).transform("any")
    if lost.any():
        floors = table["run"].map(_floors(stage, chosen, table))
        table["return"], table["diverged"] = table["return"].mask(lost, floors), lost.astype(int)
    conditions = ({"run": run} | stage.conditions(run, chosen) for run in runs)
    table = table.merge(pd.DataFrame(conditions), on="run")
    # The manifest says what a whole table has. Any other must say so itself, or a cut would hide.
    usual = (
        len(runs) == len(stored.table) and chosen.eval_episodes == stored.manifest["eval_episodes"]
    )
    if is_one_step or not usual:
        table["rows"] = len(table)
    return table.sort_values(["run", "step", "episode"], ignore_index=True)
