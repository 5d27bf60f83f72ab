"""The parts that figures share: grids of panels, bars with intervals, and axes of settings."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.reporting.figures.style import Style
from shoal.agents.experiment.results import plots

GREY = "#999999"


def grid(count: int, style: Style, panel_width: float = 2.3) -> tuple[Figure, list[Any]]:
    """Returns a figure with some panels, in as many columns as fit."""
    across = min(2 if count == 4 else count, style.across(panel_width))
    down, height = math.ceil(count / across), min(0.62 * style.width / across + 0.7, 3.2)
    fig = plots.figure(style.width, 0.2 + (min(height, 2.4) if down > 1 else height) * down)
    return fig, [fig.add_subplot(down, across, i + 1) for i in range(count)]


def bars(
    tables: list[pd.DataFrame], texts: list[str], colors: list, style: Style, across: int = 1
) -> Figure:
    """Draws each row's `estimate` as a tick on a bar from `low` to `high`, a table to a panel."""
    count, tallest = len(tables), max(text.count("\n") + 1 for text in texts)
    down, is_long = math.ceil(count / across), len(texts) > len(plots.COLORS)
    row_height = 0.03 + 0.12 * tallest if is_long else 0.1 + 0.14 * tallest
    fig = plots.figure(style.width, 0.2 + down * (0.6 + len(texts) * row_height))
    fig.subplots(down, min(count, across), sharey=True, gridspec_kw={"wspace": 0.08})
    fig.axes[0].set_yticks(range(len(texts)), texts)
    for spare in fig.axes[count:]:
        spare.remove()
    for axes, rows in zip(fig.axes, tables, strict=True):
        for y, (row, color) in enumerate(zip(rows.itertuples(), colors, strict=True)):
            if not math.isnan(row.low):
                axes.barh(y, row.high - row.low, 0.6, row.low, color=color, alpha=0.7)
            axes.plot([row.estimate] * 2, [y - 0.3, y + 0.3], color="black", linewidth=1.2)
        if rows["estimate"].isna().all():
            axes.text(0.5, 0.5, "No result:\nsee the notes", ha="center", transform=axes.transAxes)
            axes.set_xticks([])
        axes.use_sticky_edges = False
        axes.set(xmargin=0.08, ylim=(len(rows) - 0.4, -0.6))
        axes.grid(axis="y", visible=False)
        axes.tick_params(axis="y", length=0, **({"labelsize": "small"} if is_long else {}))
        axes.spines["left"].set_visible(False)
    return fig


def legend(fig: Figure, style: Style, present: Iterable[str]) -> Figure:
    """Adds a legend of the algorithms that are present, with one entry for all the grey ones."""
    names = [name for name in style.drawn if name in set(present)]
    entries = [(style.looks[name], style.label(name)) for name in names if name in style.looks]
    if others := len(names) - len(entries):
        entries.append((plots.BACKGROUND, f"{others:,} others"))
    plots.legend(fig, *zip(*entries, strict=True))
    return fig


def place(axis: Any, values: Sequence, choices: Sequence | None, log: bool = False) -> np.ndarray:
    """Returns where a setting's values go, on an axis that is numeric or else lists `choices`."""
    if choices is not None:
        texts = [*map(parsing.text, choices)]
        axis.set_ticks(range(len(choices)), [*map(parsing.shortened(texts).get, texts)])
        axis.axes.set(**{f"{axis.axis_name}lim": (-0.5, len(choices) - 0.5)})
        return np.array([choices.index(value) for value in values], float)
    if log:
        axis.axes.set(**{f"{axis.axis_name}scale": "log"})
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    return np.array(values, float)
