"""The picture of learning curves that every run directory gets."""

from typing import Any

import numpy as np
import pandas as pd

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.results import plots, ranking
from shoal.agents.experiment.results.runs import Runs, lowest_returns

_MAX_CURVES = 8


def _with_diverged(rows: pd.DataFrame, runs: Runs) -> pd.DataFrame:
    """The rows, in which each diverged run stays at its task's lowest return from then on."""
    table, rows = runs.table, rows[["run", "step", "return"]]
    lost = table.loc[table["status"] == "diverged", ["run", "steps"]]
    if lost.empty:
        return rows
    later = lost.merge(rows[["step"]].drop_duplicates(), how="cross").query("step >= steps")
    later = later.assign(**{"return": later["run"].map(lowest_returns(runs))})
    return pd.concat([rows, later[[*rows]]]).drop_duplicates(["run", "step"], keep="last")


def _band(axes: Any, rows: pd.DataFrame, index: int) -> Any:
    # A run with no finished episode in a stretch is missing from it, not zero.
    returns = rows[np.isfinite(rows["return"].astype(float))].groupby("step")["return"]
    by_step = returns.agg([ranking.score, "min", "max"])
    steps = by_step.index.to_numpy(float)
    low, high = by_step["min"].to_numpy(float), by_step["max"].to_numpy(float)
    axes.fill_between(steps, low, high, color=plots.color(index), alpha=0.15, linewidth=0)
    marker = "o" if len(steps) < 3 else None
    return axes.plot(steps, by_step["score"].to_numpy(float), marker=marker, **plots.line(index))[0]


def to_png(runs: Runs) -> bytes:
    """A PNG of return against steps for the best configurations: the IQM and range over seeds."""
    manifest, table, ranked = runs.manifest, runs.table, runs.ranking
    panels = {"Training episodes": runs.training}
    evaluations = runs.evaluations
    if manifest["eval_every"] and len(evaluations):
        means = evaluations.groupby(["run", "step"], as_index=False)["return"].mean()
        panels["Evaluation"] = means
    shown = ranked.nsmallest(_MAX_CURVES, "rank").to_dict("records")

    with plots.context():
        fig = plots.figure(3.2 + 4 * len(panels), 3.8)
        all_axes = fig.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, rows) in zip(all_axes, panels.items(), strict=True):
            handles = []
            for index, one in enumerate(shown):
                members = runs[table["configuration"] == one["configuration"]]
                own = rows[rows["run"].isin(members.table["run"])]
                handles.append(_band(axes, _with_diverged(own, members), index))
            axes.set_title(title)
            plots.label_steps(axes)
        all_axes[0].set_ylabel(f"Return (IQM and range, {manifest['seeds']} seeds)")
        best = f": best {len(shown)} of {len(ranked)}" if len(ranked) > len(shown) else ""
        fig.suptitle(f"{manifest['agent']} on {manifest['env']}{best}")
        labels = [
            (parsing.label({name: one[name] for name in manifest["varying"]}) or manifest["agent"])
            + (f" ({one['diverged']} diverged)" if one["diverged"] else "")
            for one in shown
        ]
        plots.legend(fig, handles, labels)
        return plots.encode(fig, "png")
