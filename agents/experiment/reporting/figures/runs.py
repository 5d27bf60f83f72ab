"""The figures that compare algorithms: aggregates, improvement, profiles and curves."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shoal.agents.experiment.reporting.figures import panels
from shoal.agents.experiment.reporting.figures.style import Style
from shoal.agents.experiment.results import plots

_FEW = 5


def _bands(axes: Any, rows: pd.DataFrame, x: str, style: Style) -> None:
    alpha = 0.16 if len(style.looks) <= _FEW else 0.06
    for name, line in rows.groupby("algorithm", sort=False):
        look, at = style.look(name), line[x].to_numpy(float)
        axes.fill_between(at, line["low"], line["high"], color=look["color"], alpha=alpha, lw=0)
        marker = "o" if len(line) < (16 if name in style.looks else 2) else None
        axes.plot(at, line["estimate"], marker=marker, markersize=2.5, **look)
    low, high = rows["estimate"].min(), rows["estimate"].max()
    if len(style.looks) > _FEW and low < high:  # A few wide bands would flatten all.
        bottom, top = axes.get_ylim()
        axes.set_ylim(max(bottom, low - (high - low) / 10), min(top, high + (high - low) / 10))


def aggregates(rows: pd.DataFrame, titles: Mapping[str, str], style: Style, unit: str) -> Figure:
    """Draws a panel for each metric; or, if the rows name tasks, for the IQM on each."""
    by_task = (rows["task"] != "").any()
    parts = dict(iter(rows.groupby("task" if by_task else "metric", sort=False)))
    tables = [part.set_index("algorithm").reindex(style.drawn) for part in parts.values()]
    share = 0.5 if len(style.drawn) > len(plots.COLORS) else 0.33
    texts = [style.wrap(style.label(name), share) for name in style.drawn]
    across = min(style.across(1.6), 3 if by_task else 4)
    fig = panels.bars(tables, texts, [style.look(n)["color"] for n in style.drawn], style, across)
    for axes, name in zip(fig.axes, parts, strict=True):
        title = style.label(name) if by_task else titles[name]
        axes.set_title(style.wrap(title, (1 - share) / min(across, len(parts))))
        if len(axes.get_xticks()):
            axes.xaxis.set_major_locator(MaxNLocator(3 if share < 0.5 and across > 2 else 2))
            axes.ticklabel_format(axis="x", useOffset=False)
    fig.supxlabel(f"{unit} (IQM)" if by_task else unit, fontsize="medium")
    return fig


def improvement(rows: pd.DataFrame, style: Style) -> Figure:
    """Draws all pairs; or, with over five algorithms, only the first against the others."""
    if len(style.looks) > _FEW:
        rows = rows[rows["algorithm"] == rows["algorithm"].iloc[0]]
    left, right = (
        [style.wrap(style.label(n), 0.3) for n in rows[x]] for x in ("algorithm", "other")
    )
    padded = [
        text + "\n" * (other.count("\n") - text.count("\n"))
        for text, other in zip(left, right, strict=True)
    ]
    fig = panels.bars(
        [rows], padded, [style.look(name)["color"] for name in rows["algorithm"]], style
    )
    fig.axes[0].set_yticks(range(len(left)), left)
    others = fig.axes[0].secondary_yaxis("right")
    others.set_yticks(range(len(right)), right)
    others.tick_params(length=0)
    others.spines["right"].set_visible(False)
    fig.axes[0].axvline(0.5, color="#777777", linewidth=0.8, linestyle="--")
    fig.axes[0].set(xlim=(-0.02, 1.02), xlabel="P(left beats right)")
    return fig


def profiles(rows: pd.DataFrame, style: Style, unit: str) -> Figure:
    """Draws the performance profiles."""
    fig, (axes,) = panels.grid(1, style)
    _bands(axes, rows, "threshold", style)
    axes.set(xlabel=f"{unit} \u03c4", ylabel="Share of runs above \u03c4", ylim=(-0.02, 1.02))
    return panels.legend(fig, style, rows["algorithm"])


def curves(rows: pd.DataFrame, style: Style, unit: str, x: str = "step") -> Figure:
    """Draws the IQM against each `step`, or else against `seconds`, with a panel for each task."""
    fig, all_axes = panels.grid(rows["task"].nunique(), style)
    across = all_axes[0].get_gridspec().ncols
    for axes, (task, lines) in zip(all_axes, rows.groupby("task", sort=False), strict=True):
        _bands(axes, lines, x, style)
        axes.set_title(style.wrap(style.label(task) or "All tasks", 0.75 / across))
        if x == "step":
            plots.label_steps(axes, 7 if style.width / across > 5 else 4)
        else:
            axes.set(xlabel="Seconds of training a run", xlim=0)
    for axes in all_axes[::across]:
        axes.set_ylabel(f"{unit} (IQM)")
    return panels.legend(fig, style, rows["algorithm"])
