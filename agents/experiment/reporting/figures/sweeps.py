"""The figures of one directory's sweep: returns against each setting, and against each pair."""

import itertools
import math
import numbers
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.reporting.figures import panels
from shoal.agents.experiment.reporting.figures.style import Style
from shoal.agents.experiment.results import plots, ranking

_KEY = ["algorithm", "task"]
_MAX_NAMED_LINES = 8
# A heat map is drawn for pairs of settings that have at most this many values each.
_MAX_CELLS_A_SIDE, _MAX_HEAT_MAPS = 16, 6


def _is_numeric(values: Sequence) -> bool:
    return all(isinstance(v, numbers.Real) and math.isfinite(v) for v in values)


def _ordered(values: Sequence) -> list:
    distinct = list(dict.fromkeys(values))
    return sorted(distinct) if _is_numeric(distinct) else distinct


def _place(axis: Any, values: list) -> np.ndarray:
    distinct = _ordered(values)
    if _is_numeric(distinct) and len(distinct) > _MAX_CELLS_A_SIDE:
        return panels.place(axis, values, None, log=0 < 10 * min(distinct) <= max(distinct))
    axis.set_tick_params(labelrotation=90 if len(distinct) > 4 else 0)
    return panels.place(axis, values, distinct)


def _settings(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns a row for each configuration, with a column for each swept setting."""
    values = rows.drop_duplicates([*_KEY, "setting"]).set_index([*_KEY, "setting"])["value"]
    return values.unstack()[rows["setting"].unique()]


def _title(fig: Figure, rows: pd.DataFrame, style: Style) -> Figure:
    runs, title = rows.drop_duplicates([*_KEY, "seed"]), Path(rows["source"].iloc[0]).name
    title += f": {style.label(rows['task'].iloc[0])}" if rows["task"].nunique() == 1 else ""
    title += f" [{failed} of {len(runs)} diverged]" if (failed := runs["diverged"].sum()) else ""
    fig.suptitle(style.wrap(title, 0.85), fontsize="large")
    return fig


def by_setting(rows: pd.DataFrame, intervals: pd.DataFrame, style: Style) -> Figure:
    """Draws final returns against each setting. `intervals` has each configuration's IQM."""
    values, ends = _settings(rows), intervals.set_index(_KEY)[["estimate", "low", "high"]]
    fig, all_axes = panels.grid(len(values.columns), style)
    fig.set_figheight(1.3 * fig.get_figheight())  # Upright labels take room.
    named: dict[str, dict[str, Any]] = {}
    for axes, (name, dots) in zip(all_axes, rows.groupby("setting", sort=False), strict=True):
        dots = dots.assign(x=_place(axes.xaxis, [*dots["value"]]))
        for diverged, some in dots.groupby("diverged"):
            axes.plot(
                some["x"], some["raw"], "x" if diverged else ".", color=panels.GREY, ms=4, alpha=0.6
            )
        others = values.drop(columns=name).to_dict("index")
        points = dots.groupby(_KEY)[["x"]].first().join(ends)
        lines = points.groupby([parsing.label(others[i]) for i in points.index], sort=False)
        has_names = len(all_axes) > 1 and len(named) + lines.ngroups <= _MAX_NAMED_LINES
        for label, line in lines:
            line = line.sort_values(["x", "estimate"])
            look = plots.line(len(named)) if has_names else {"color": "#444444"}
            axes.plot(line["x"], line["estimate"], marker="o", ms=3.5, lw=1, **look)
            axes.vlines(line["x"], line["low"], line["high"], look["color"], lw=2.5, alpha=0.3)
            named |= {label: look} if has_names else {}
        axes.set_xlabel(name)
        # A few seeds give intervals that would flatten everything else.
        if (span := dots["raw"].max() - dots["raw"].min()) > 0:
            low, high = axes.get_ylim()
            axes.set_ylim(
                max(low, dots["raw"].min() - span / 4), min(high, dots["raw"].max() + span / 4)
            )
    if named:
        plots.legend(fig, [*named.values()], [*parsing.shortened(named).values()])
    all_axes[0].set_ylabel("Final return")
    return _title(fig, rows, style)


def cells(rows: pd.DataFrame) -> pd.DataFrame:
    """Returns the IQM of all the runs that share each pair of values of each pair of settings."""
    values, runs, found = _settings(rows), rows.drop_duplicates([*_KEY, "seed"]), []
    few = [name for name in values if 1 < len(_ordered([*values[name]])) <= _MAX_CELLS_A_SIDE]
    chosen = values.loc[pd.MultiIndex.from_frame(runs[_KEY])]
    for x, y in itertools.islice(itertools.combinations(few, 2), _MAX_HEAT_MAPS):
        for pair in itertools.product(_ordered([*values[x]]), _ordered([*values[y]])):
            here = runs[[both == pair for both in zip(chosen[x], chosen[y], strict=True)]]
            iqm = ranking.score(here["raw"]) if len(here) else math.nan
            found.append((x, y, *map(parsing.text, pair), iqm, len(here), here["diverged"].sum()))
    return pd.DataFrame(found, columns=["x", "y", "x_value", "y_value", "iqm", "runs", "diverged"])


def heat_maps(table: pd.DataFrame, rows: pd.DataFrame, style: Style) -> Figure:
    """Draws the `cells` of some rows, with a panel for each pair of settings."""
    pairs, low, high = table.groupby(["x", "y"], sort=False), table["iqm"].min(), table["iqm"].max()
    fig, all_axes = panels.grid(pairs.ngroups, style, panel_width=3.3)
    for axes, ((x, y), part) in zip(all_axes, pairs, strict=True):
        columns, lines = [*part["x_value"].unique()], [*part["y_value"].unique()]
        iqms = part["iqm"].to_numpy(float).reshape(len(columns), len(lines)).T
        image = axes.imshow(iqms, "viridis", aspect="auto", origin="lower", vmin=low, vmax=high)
        places = (
            panels.place(axes.xaxis, part["x_value"], columns),
            panels.place(axes.yaxis, part["y_value"], lines),
        )
        has_room = style.width / axes.get_gridspec().ncols / len(columns) > 0.45
        for cell, *at in zip(
            part.dropna().itertuples(), *(p[part["iqm"].notna()] for p in places), strict=True
        ):
            text = f"{float(f'{cell.iqm:.3g}'):g}" * has_room + "\u2020" * bool(cell.diverged)
            ink = "black" if cell.iqm > (low + high) / 2 else "white"
            axes.text(*at, text, ha="center", va="center", color=ink, fontsize="small")
        axes.set(xlabel=x, ylabel=y)
        axes.tick_params(axis="x", labelrotation=90 if len(columns) > 4 else 0)
        axes.grid(False)
    fig.colorbar(image, ax=all_axes, label="Final return (IQM)")
    return _title(fig, rows, style)
