"""The figures that only a study has."""

import itertools
from collections.abc import Mapping

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shoal.agents.experiment.reporting.figures import panels
from shoal.agents.experiment.reporting.figures.style import Style
from shoal.agents.experiment.results import plots

_UNIT = "Tuning score"
_FAINT = {"alpha": 0.35, "linewidth": 0.8}


def answers(rows: pd.DataFrame, titles: Mapping[str, str], style: Style) -> Figure:
    """Draws each agent's IQM, with a panel for each answer on one scale."""
    parts = dict(iter(rows.groupby("answer", sort=False)))
    tables = [part.set_index("algorithm").reindex(style.drawn) for part in parts.values()]
    texts = [style.wrap(style.label(name), 0.33) for name in style.drawn]
    colors = [style.look(name)["color"] for name in style.drawn]
    fig = panels.bars(tables, texts, colors, style, across := min(style.across(1.6), 3))
    limits = [limit for axes in fig.axes for limit in axes.get_xlim()]
    for axes, answer in zip(fig.axes, parts, strict=True):
        axes.set(title=style.wrap(titles[answer], 0.8 / across), xlim=(min(limits), max(limits)))
        axes.xaxis.set_major_locator(MaxNLocator(4))
        for row in parts[answer].query("diverged > 0").itertuples():
            place = 0.99, style.drawn.index(row.algorithm)
            text = f"{row.diverged} of {row.runs} diverged"
            axes.annotate(
                text,
                place,
                xycoords=("axes fraction", "data"),
                ha="right",
                va="center",
                size="x-small",
            )
    fig.supxlabel("Normalised score (IQM)", fontsize="medium")
    return fig


def sensitivity(rows: pd.DataFrame, style: Style) -> Figure:
    """Draws each agent's tuned score against its sensitivity. Up and to the left is better."""
    fig, (axes,) = panels.grid(1, style)
    looks = [
        {"color": style.look(name)["color"], "marker": marker, "linestyle": "", "markersize": 7}
        | {"markerfacecolor": "none", "markeredgewidth": 1.5}
        for name, marker in zip(rows["algorithm"], itertools.cycle("os^DvP"))
    ]
    for row, look in zip(rows.itertuples(), looks, strict=True):
        axes.plot(row.sensitivity, row.score, clip_on=False, **look)
    axes.margins(0.15)
    axes.set(xlabel="Hyperparameter sensitivity", ylabel=f"{_UNIT}, tuned for each task")
    axes.set_xlim(0, max(axes.get_xlim()[1], 0.1))  # So that noise does not fill the axis.
    plots.legend(fig, looks, [*map(style.label, rows["algorithm"])])
    return fig


def budgets(rows: pd.DataFrame, style: Style) -> Figure:
    """Draws the expected score against the number of trials, with a panel for each task."""
    fig, all_axes = panels.grid(rows["task"].nunique(), style)
    across = all_axes[0].get_gridspec().ncols
    for axes, (task, lines) in zip(all_axes, rows.groupby("task", sort=False), strict=True):
        for name, line in lines.groupby("algorithm", sort=False):
            look = style.look(name) | {"marker": "o" if len(line) == 1 else None}
            axes.plot(line["trials"], line["estimate"], **look)
            axes.plot(line["trials"], line["optimistic"], **look | _FAINT)
        axes.set(xlabel="Trials", title=style.wrap(style.label(task) or "All tasks", 0.75 / across))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    for axes in all_axes[::across]:
        axes.set_ylabel(f"Expected {_UNIT.lower()}")
    names = rows["algorithm"].unique()
    looks = [*map(style.look, names), {"color": "black"} | _FAINT]
    plots.legend(fig, looks, [*map(style.label, names), "on the seeds that chose (optimistic)"])
    return fig
