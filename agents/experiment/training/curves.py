"""curves.png, the learning curves that every run directory gets."""

import contextlib
import time
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shoal.agents.experiment.common import files, parsing
from shoal.agents.experiment.results import ranking
from shoal.agents.experiment.results.runs import Runs, load, lowest_returns, stopped_early
from shoal.agents.experiment.storage import writer
from shoal.blocks.errors import InputError

if TYPE_CHECKING:  # Drawing imports these, so that `--help` and refusals do not wait for them.
    import pandas as pd
    from matplotlib.figure import Figure

SECONDS_BETWEEN_DRAWINGS = 60
_MAX_NAMED = 8
_WHY_EMPTY = {
    "Training episodes": "No training episode has ended.",
    "Evaluation": "No snapshot has been evaluated.",
}


def _with_diverged(rows: "pd.DataFrame", runs: Runs) -> "pd.DataFrame":
    """Selects some runs' rows. A diverged run's curve continues at its task's lowest return."""
    import pandas as pd

    table = runs.table
    rows = rows.loc[rows["run"].isin(table["run"]), ["run", "step", "return"]]
    failed = table.loc[table["status"] == "diverged", ["run", "steps"]]
    if failed.empty:
        return rows
    later = failed.merge(rows[["step"]].drop_duplicates(), how="cross").query("step >= steps")
    later = later.assign(**{"return": later["run"].map(lowest_returns(runs))})
    return pd.concat([rows, later[[*rows]]]).drop_duplicates(["run", "step"], keep="last")


def _by_step(rows: "pd.DataFrame", stopped: list[int]) -> np.ndarray:
    """Returns the steps, and the IQM, lowest and highest return at each, [4, steps].

    The runs that `stopped` early keep their last returns, or the curve would fall as the best left.
    """
    # A run with no finished episode since its last row is missing at that step, not zero.
    rows = rows[np.isfinite(rows["return"].astype(float))]
    by_step = rows.pivot_table("return", "step", "run").astype(float)
    held = by_step.filter(stopped)
    by_step = by_step.fillna(held.ffill().where(held.bfill().isna()))
    iqm = [ranking.score(returns[~np.isnan(returns)]) for returns in by_step.to_numpy()]
    return np.array([by_step.index, iqm, by_step.min(axis=1), by_step.max(axis=1)], float)


def plot_curves(runs: Runs) -> "Figure":
    """Plots return against steps, as curves.png does, also for runs that have not finished.

    The best eight configurations have the IQM and the range of their seeds. The rest are grey.

    Args:
      runs: the runs.

    Returns:
      A matplotlib figure.
    """
    from shoal.agents.experiment.results import plots

    manifest, table, training = runs.manifest, runs.table, runs.training
    panels = {"Training episodes": training}
    if manifest["eval_every"] and manifest["eval_episodes"]:
        panels["Evaluation"] = runs.evaluations.groupby(["run", "step"], as_index=False)[
            "return"
        ].mean()
    ranked = runs.ranking.sort_values("rank", kind="stable")
    if not ranked["seeds"].any():  # Nothing has finished, so the latest training returns decide.
        latest = training.groupby("run")["return"].last().astype(float)
        order = table["run"].map(latest).groupby(table["configuration"]).mean()
        ranked = ranked.iloc[
            np.argsort(-ranked["configuration"].map(order).to_numpy(), stable=True)
        ]
    configurations = ranked.to_dict("records")

    with plots.context():
        fig = plots.figure(3.2 + 4 * len(panels), 3.8)
        all_axes = fig.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, rows) in zip(all_axes, panels.items(), strict=True):
            for index, row in enumerate(plots.spread(configurations, _MAX_NAMED)):
                seeds = runs[table["configuration"] == row["configuration"]]
                steps, iqm, low, high = _by_step(_with_diverged(rows, seeds), stopped_early(seeds))
                look = plots.line(index) if index < _MAX_NAMED else plots.BACKGROUND
                if index < _MAX_NAMED:
                    axes.fill_between(steps, low, high, color=look["color"], alpha=0.15, lw=0)
                axes.plot(steps, iqm, marker="o" if len(steps) < 3 else None, **look)
            axes.set_title(title)
            plots.label_steps(axes)
            plots.explain_if_empty(axes, _WHY_EMPTY[title], table["steps"].max())
        all_axes[0].set_ylabel(f"Return (IQM and range, {manifest['seeds']} seeds)")
        unfinished = " (unfinished)" if (table["status"] == "running").any() else ""
        fig.suptitle(f"{manifest['agent']} on {manifest['env']}{unfinished}")
        named, others = configurations[:_MAX_NAMED], configurations[_MAX_NAMED:]
        exact = [parsing.label({n: row[n] for n in manifest["varying"]}) for row in configurations]
        names = map(parsing.shortened(exact).get, exact)
        looks: list[Any] = [*map(plots.line, range(len(named)))]
        labels = [
            (name or manifest["agent"], row["diverged"])
            for name, row in zip(names, named, strict=False)
        ]
        if others:
            looks.append(plots.BACKGROUND)
            labels.append((f"{len(others):,} others", sum(row["diverged"] for row in others)))
        plots.legend(fig, looks, [f"{text} ({n} diverged)" if n else text for text, n in labels])
        return fig


def draw(runs: Runs) -> None:
    """Writes curves.png."""
    from shoal.agents.experiment.results import plots

    files.replace(runs.path / writer.CURVES, plots.encode(plot_curves(runs), "png"))


class Redrawer:
    """Keeps curves.png current during training, in at most a hundredth of the time."""

    def __init__(self, root: Path) -> None:
        self._root, self._due = root, time.monotonic() + SECONDS_BETWEEN_DRAWINGS

    def __call__(self, now: bool = False) -> None:
        if now or time.monotonic() > self._due:
            began = time.monotonic()
            # A picture is not worth ending a run for.
            with contextlib.suppress(InputError, OSError), warnings.catch_warnings(action="ignore"):
                draw(load(self._root))
            self._due = began + max(SECONDS_BETWEEN_DRAWINGS, 100 * (time.monotonic() - began))
