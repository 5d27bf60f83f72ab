"""curves.png, the learning curves that every run directory gets."""

from typing import Any

import numpy as np
import pandas as pd

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.results import plots, ranking
from shoal.agents.experiment.results.runs import Runs, lowest_returns

_MAX_CURVES = 8


def _with_diverged(rows: pd.DataFrame, runs: Runs) -> pd.DataFrame:
    """Selects some runs' rows. A diverged run's curve continues at its task's lowest return."""
    table = runs.table
    rows = rows.loc[rows["run"].isin(table["run"]), ["run", "step", "return"]]
    failed = table.loc[table["status"] == "diverged", ["run", "steps"]]
    if failed.empty:
        return rows
    later = failed.merge(rows[["step"]].drop_duplicates(), how="cross").query("step >= steps")
    later = later.assign(**{"return": later["run"].map(lowest_returns(runs))})
    return pd.concat([rows, later[[*rows]]]).drop_duplicates(["run", "step"], keep="last")


def _band(axes: Any, rows: pd.DataFrame, index: int) -> Any:
    # A run with no finished episode since its last row is missing at that step, not zero.
    returns = rows[np.isfinite(rows["return"].astype(float))].groupby("step")["return"]
    by_step = returns.agg([ranking.score, "min", "max"])
    steps, iqm, low, high = by_step.reset_index().to_numpy(float).T
    axes.fill_between(steps, low, high, color=plots.color(index), alpha=0.15, linewidth=0)
    marker = "o" if len(steps) < 3 else None
    return axes.plot(steps, iqm, marker=marker, **plots.line(index))[0]


def to_png(runs: Runs) -> bytes:
    """Plots return against steps for the best configurations: the IQM and range over seeds."""
    manifest, table, ranked = runs.manifest, runs.table, runs.ranking
    panels = {"Training episodes": runs.training}
    if manifest["eval_every"] and len(episodes := runs.evaluations):
        panels["Evaluation"] = episodes.groupby(["run", "step"], as_index=False)["return"].mean()
    shown = ranked.nsmallest(_MAX_CURVES, "rank").to_dict("records")

    with plots.context():
        fig = plots.figure(3.2 + 4 * len(panels), 3.8)
        all_axes = fig.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, rows) in zip(all_axes, panels.items(), strict=True):
            handles = []
            for index, row in enumerate(shown):
                seeds = runs[table["configuration"] == row["configuration"]]
                handles.append(_band(axes, _with_diverged(rows, seeds), index))
            axes.set_title(title)
            plots.label_steps(axes)
        all_axes[0].set_ylabel(f"Return (IQM and range, {manifest['seeds']} seeds)")
        best = f": best {len(shown)} of {len(ranked)}" if len(ranked) > len(shown) else ""
        fig.suptitle(f"{manifest['agent']} on {manifest['env']}{best}")
        labels = [
            (parsing.label({name: row[name] for name in manifest["varying"]}) or manifest["agent"])
            + (f" ({row['diverged']} diverged)" if row["diverged"] else "")
            for row in shown
        ]
        plots.legend(fig, handles, labels)
        return plots.encode(fig, "png")
