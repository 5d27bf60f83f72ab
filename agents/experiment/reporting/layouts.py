"""The panels, rows and axes that the figures of every report are made of."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.results import plots

# The width of a two-column page, in inches.
PAGE = 7.2


class Plate(NamedTuple):
    """A figure, with the stem of its files' names and its text for the page."""

    name: str
    title: str
    caption: str
    figure: Figure


def bars(axes: Any, rows: pd.DataFrame, colors: Sequence[str]) -> None:
    """Draws each row's `estimate` as a tick, on a bar from its `low` to its `high`."""
    for y, (row, color) in enumerate(zip(rows.itertuples(), colors, strict=True)):
        if not math.isnan(row.low):
            axes.barh(y, row.high - row.low, 0.6, row.low, color=color, alpha=0.7)
        axes.plot([row.estimate] * 2, [y - 0.3, y + 0.3], color="black", linewidth=1.2)
    axes.use_sticky_edges = False
    axes.margins(x=0.08)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.grid(axis="y", visible=False)
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)


def with_rows(labels: Sequence[str], count: int, across: int = 4) -> tuple[Figure, list[Any]]:
    """A figure of panels that share labelled rows, up to `across` side by side."""
    tallest, down = max(label.count("\n") + 1 for label in labels), -(-count // across)
    fig = plots.figure(PAGE, down * (0.9 + len(labels) * (0.14 + 0.15 * tallest)))
    grid = fig.subplots(
        down, min(count, across), sharey=True, squeeze=False, gridspec_kw={"wspace": 0.08}
    )
    grid[0, 0].set_yticks(range(len(labels)), labels)
    for spare in grid.flat[count:]:
        spare.remove()
    return fig, list(grid.flat[:count])


def panels(count: int) -> tuple[Figure, list[Any]]:
    """A figure with a grid of panels."""
    across = count if count <= 3 else 2 if count == 4 else 3
    down = -(-count // across)
    fig = plots.figure(PAGE, 3.2 if count == 1 else 0.4 + 2.2 * down)
    return fig, [fig.add_subplot(down, across, i + 1) for i in range(count)]


def positions(axes: Any, values: Sequence[Any]) -> dict[Any, float]:
    """Where each value of a setting goes: on a linear, a logarithmic or a labelled axis."""
    distinct = list(dict.fromkeys(values))
    numeric = all(isinstance(v, numbers.Real) and math.isfinite(v) for v in distinct)
    if numeric and len(distinct) > 8:
        if min(distinct) > 0 and max(distinct) >= 10 * min(distinct):
            axes.set_xscale("log")
            axes.xaxis.set_major_formatter("{x:g}")
            axes.xaxis.set_minor_formatter("")
        return {value: float(value) for value in distinct}
    distinct = sorted(distinct) if numeric else distinct
    axes.set_xticks(range(len(distinct)), map(parsing.text, distinct))
    axes.tick_params(axis="x", labelrotation=45 if len(distinct) > 4 else 0)
    axes.set_xlim(-0.5, len(distinct) - 0.5)
    return {value: float(i) for i, value in enumerate(distinct)}
