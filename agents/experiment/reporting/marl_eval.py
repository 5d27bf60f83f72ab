"""A report's raw scores in marl-eval's nesting: environment, task, algorithm, run, step.

marl-eval takes the keys of an environment's first run for those of all, and a step's index for its
time. It also lowers every key's case, and refuses algorithms with commas in their names.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from shoal.agents.experiment.reporting import samples
from shoal.agents.experiment.reporting.score_tables import RUN


def _keys(names: Iterable[str]) -> dict[str, str]:
    """A key for each name, with no comma, that differs from the others in more than case."""
    keys: dict[str, str] = {}
    for name in names:
        key = name.replace(",", ";")
        while key.lower() in map(str.lower, keys.values()):
            key += "'"
        keys[name] = key
    return keys


def environments(final: pd.DataFrame) -> dict[str, tuple[list[str], list[str]]]:
    """Splits the runs into sets of algorithms and tasks, each with one number of runs throughout.

    The one with the most runs is `shoal`, and any others are `shoal_2` and so on.
    """
    counts = final.groupby(RUN[:2], sort=False).size().rename("runs").reset_index()
    tasks: dict[tuple[int, tuple[str, ...]], list[str]] = {}
    for (task, runs), rows in counts.groupby(["task", "runs"], sort=False):
        tasks.setdefault((runs, tuple(sorted(rows["algorithm"]))), []).append(task)
    order = sorted(tasks, key=lambda key: -key[0] * len(key[1]) * len(tasks[key]))
    return {
        f"shoal_{number}" if number > 1 else "shoal": ([*key[1]], tasks[key])
        for number, key in enumerate(order, start=1)
    }


def _grid(rows: pd.DataFrame) -> np.ndarray | None:
    """Evenly spaced steps in the range that all of these runs cover, if there is one."""
    grid = samples.common_steps([own.to_numpy() for _, own in rows.groupby(RUN)["step"]])
    return None if grid is None else np.linspace(grid[0], grid[-1], len(grid)).round()


def _run(rows: pd.DataFrame, grid: np.ndarray | None) -> dict[str, Any]:
    steps, scores = rows.sort_values("step")[["step", "raw"]].fillna(0).to_numpy().T
    grid = steps[-1:] if grid is None else grid
    run: dict[str, Any] = {
        f"step_{i}": {"step_count": int(step), "return": [float(np.interp(step, steps, scores))]}
        for i, step in enumerate(grid, start=1)
    }
    return run | {"absolute_metrics": {"return": [float(scores[-1])]}}


def nested(history: pd.DataFrame, final: pd.DataFrame) -> dict[str, Any]:
    """The contents of marl_eval.json."""
    of_algorithm, of_task = (_keys(final[name].unique()) for name in RUN[:2])
    found: dict[str, Any] = {}
    for name, (algorithms, tasks) in environments(final).items():
        rows = history[history["algorithm"].isin(algorithms) & history["task"].isin(tasks)]
        grid, environment = _grid(rows), found.setdefault(name, {})
        for (algorithm, task, _), own in rows.groupby(RUN, sort=False):
            runs = environment.setdefault(of_task[task], {}).setdefault(of_algorithm[algorithm], {})
            runs[f"seed_{len(runs)}"] = _run(own, grid)
    return found
