"""Drawing the figures of reports. Call these, and save what they return, in `plots.context()`.

`labels` has the text for each algorithm or search that is shown, in the order of their colours.
"""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.results import plots, ranking

Labels = Mapping[str, str]

_WIDTH = 7.2  # That of a two-column page, in inches.
_GREY = "#999999"
_MAX_NAMED_LINES = 8


def _panels(count: int) -> tuple[Figure, list[Any]]:
    across = 2 if count == 4 else min(count, 3)
    down = math.ceil(count / across)
    fig = plots.figure(_WIDTH, 3.2 if count == 1 else 0.4 + 2.2 * down)
    return fig, [fig.add_subplot(down, across, i + 1) for i in range(count)]


def _bars(panels: list[pd.DataFrame], texts: list[str], colors: list, across: int = 1) -> Figure:
    """Draws each row's `estimate` as a tick on a bar from `low` to `high`, a table to a panel."""
    count, tallest = len(panels), max(text.count("\n") + 1 for text in texts)
    down = math.ceil(count / across)
    fig = plots.figure(_WIDTH, down * (0.9 + len(texts) * (0.14 + 0.15 * tallest)))
    fig.subplots(down, min(count, across), sharey=True, gridspec_kw={"wspace": 0.08})
    fig.axes[0].set_yticks(range(len(texts)), texts)
    for spare in fig.axes[count:]:
        spare.remove()
    for axes, rows in zip(fig.axes, panels, strict=True):
        for y, (row, color) in enumerate(zip(rows.itertuples(), colors, strict=True)):
            if not math.isnan(row.low):
                axes.barh(y, row.high - row.low, 0.6, row.low, color=plots.color(color), alpha=0.7)
            axes.plot([row.estimate] * 2, [y - 0.3, y + 0.3], color="black", linewidth=1.2)
        axes.use_sticky_edges = False
        axes.set(xmargin=0.08, ylim=(len(rows) - 0.4, -0.6))
        axes.grid(axis="y", visible=False)
        axes.tick_params(axis="y", length=0)
        axes.spines["left"].set_visible(False)
    return fig


def _bands(axes: Any, rows: pd.DataFrame, x: str, labels: Labels) -> None:
    for name, line in rows.groupby("algorithm", sort=False):
        index, at = [*labels].index(name), line[x].to_numpy(float)
        axes.fill_between(at, line["low"], line["high"], color=plots.color(index), alpha=0.18, lw=0)
        marker = "o" if len(line) < 16 else None
        axes.plot(at, line["estimate"], marker=marker, markersize=3, **plots.line(index))


def _legend(fig: Figure, labels: Labels, drawn: Iterable[str]) -> Figure:
    texts = {i: labels[name] for i, name in enumerate(labels) if name in set(drawn)}
    plots.legend(fig, [Line2D([], [], **plots.line(i)) for i in texts], [*texts.values()])
    return fig


def _label_steps(axes: Any, ticks: int) -> None:
    plots.label_steps(axes)
    axes.xaxis.set_major_locator(MaxNLocator(ticks))


def _place(axis: Any, values: Sequence, choices: Sequence | None, log: bool = False) -> np.ndarray:
    """Returns where a setting's values go, on an axis that is numeric or else lists `choices`."""
    if choices is not None:
        axis.set_ticks(range(len(choices)), [*map(parsing.text, choices)])
        axis.axes.set(**{f"{axis.axis_name}lim": (-0.5, len(choices) - 0.5)})
        return np.array([choices.index(value) for value in values], float)
    if log:
        axis.axes.set(**{f"{axis.axis_name}scale": "log"})
        axis.set_major_formatter("{x:g}")
        axis.set_minor_formatter("")
    return np.array(values, float)


def _place_swept(axis: Any, values: list) -> np.ndarray:
    distinct = list(dict.fromkeys(values))
    is_numeric = all(isinstance(v, numbers.Real) and math.isfinite(v) for v in distinct)
    if is_numeric and len(distinct) > 8:
        return _place(axis, values, None, log=0 < 10 * min(distinct) <= max(distinct))
    axis.set_tick_params(labelrotation=45 if len(distinct) > 4 else 0)
    return _place(axis, values, sorted(distinct) if is_numeric else distinct)


def _place_searched(axis: Any, values: Sequence, dimension: str | list) -> np.ndarray:
    if not isinstance(dimension, str):
        return _place(axis, values, [tuple(v) if isinstance(v, list) else v for v in dimension])
    kind, *ends = dimension.split(":")
    places = _place(axis, values, None, log=kind == "log")
    if kind == "log" and float(ends[1]) < 5 * float(ends[0]):
        axis.set_minor_formatter("{x:g}")
    return places


def aggregates(summary: pd.DataFrame, titles: Labels, labels: Labels, unit: str) -> Figure:
    """Draws a panel for each metric; or, if tasks are not pooled, for the IQM on each task."""
    panels = {title: summary[summary["metric"] == metric] for metric, title in titles.items()}
    if by_task := (summary["task"] != "").any():
        iqms = summary[(summary["metric"] == "iqm") & summary["algorithm"].isin(labels)]
        panels = dict(iter(iqms.groupby("task", sort=False)))
    tables = [rows.set_index("algorithm").reindex([*labels]) for rows in panels.values()]
    texts = [plots.wrap(text, 30) for text in labels.values()]
    fig = _bars(tables, texts, [*range(len(labels))], across=3 if by_task else 4)
    for axes, title in zip(fig.axes, panels, strict=True):
        axes.set_title(plots.wrap(title, 22))
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.ticklabel_format(axis="x", useOffset=False)
    fig.supxlabel(f"{unit} (IQM)" if by_task else unit, fontsize="medium")
    return fig


def improvement(rows: pd.DataFrame, labels: Labels) -> Figure:
    """Draws all pairs; or, with over five algorithms, only the best against the others."""
    rows = rows[rows["algorithm"] == rows["algorithm"].iloc[0]] if len(labels) > 5 else rows
    left, right = ([plots.wrap(labels[n], 30) for n in rows[x]] for x in ("algorithm", "other"))
    fig = _bars([rows], left, [*map([*labels].index, rows["algorithm"])])
    others = fig.axes[0].secondary_yaxis("right")
    others.set_yticks(range(len(right)), right)
    others.tick_params(length=0)
    others.spines["right"].set_visible(False)
    fig.axes[0].axvline(0.5, color="#777777", linewidth=0.8, linestyle="--")
    fig.axes[0].set(xlim=(-0.02, 1.02), xlabel="P(left beats right)")
    return fig


def profiles(rows: pd.DataFrame, labels: Labels, unit: str) -> Figure:
    """Draws the performance profiles."""
    fig, (axes,) = _panels(1)
    _bands(axes, rows, "threshold", labels)
    axes.set(xlabel=f"{unit} \u03c4", ylabel="Share of runs above \u03c4", ylim=(-0.02, 1.02))
    return _legend(fig, labels, rows["algorithm"])


def curves(rows: pd.DataFrame, labels: Labels, unit: str) -> Figure:
    """Draws the IQM against steps, with a panel for each task."""
    fig, panels = _panels(rows["task"].nunique())
    for axes, (task, lines) in zip(panels, rows.groupby("task", sort=False), strict=True):
        _bands(axes, lines, "step", labels)
        axes.set_title(plots.wrap(task or "All tasks", 70 // min(len(panels), 3)))
        _label_steps(axes, 4 if len(panels) > 1 else 8)
    panels[0].set_ylabel(f"{unit} (IQM)")
    return _legend(fig, labels, rows["algorithm"])


def sweep(rows: pd.DataFrame) -> Figure:
    """Draws one directory's final returns against each swept setting."""
    key = ["algorithm", "task"]
    values = rows.drop_duplicates([*key, "setting"]).set_index([*key, "setting"])["value"].unstack()
    runs = rows.drop_duplicates([*key, "seed"])
    iqms = runs.groupby(key)["raw"].agg(ranking.score)
    fig, panels = _panels(rows["setting"].nunique())
    named: dict[str, Line2D] = {}
    for axes, (name, dots) in zip(panels, rows.groupby("setting", sort=False), strict=True):
        dots = dots.assign(x=_place_swept(axes.xaxis, [*dots["value"]]))
        for diverged, some in dots.groupby("diverged"):
            axes.plot(some["x"], some["raw"], "x" if diverged else ".", color=_GREY, alpha=0.6)
        others = values.drop(columns=name).to_dict("index")
        points = dots.groupby(key)[["x"]].first().assign(iqm=iqms)
        lines = points.groupby([parsing.label(others[i]) for i in points.index], sort=False)
        has_names = len(panels) > 1 and len(named) + lines.ngroups <= _MAX_NAMED_LINES
        for label, line in lines:
            line = line.sort_values(["x", "iqm"])
            look = plots.line(len(named)) if has_names else {"color": "#444444"}
            (drawn,) = axes.plot(*line.T.to_numpy(), marker="o", ms=4, lw=1, **look)
            named |= {label: drawn} if has_names else {}
        axes.set_xlabel(name)
    if named:
        plots.legend(fig, list(named.values()), list(named))
    panels[0].set_ylabel("Final return")
    title = Path(rows["source"].iloc[0]).name
    title += f": {rows['task'].iloc[0]}" if rows["task"].nunique() == 1 else ""
    title += f" [{failed} of {len(runs)} diverged]" if (failed := runs["diverged"].sum()) else ""
    fig.suptitle(plots.wrap(title, 80), fontsize=10)
    return fig


def progress(rows: pd.DataFrame, winners: pd.DataFrame, names: list[str]) -> Figure:
    """Draws each search's best score so far against steps and seconds, with a row for each task."""
    by_task = winners.groupby("task", sort=False)
    fig = plots.figure(_WIDTH, 0.3 + 2.5 * len(by_task))
    grid = fig.subplots(len(by_task), 2, sharey="row", squeeze=False)
    for (by_steps, by_seconds), (task, searches) in zip(grid, by_task, strict=True):
        for search, name in zip(searches["search"], searches["name"], strict=True):
            line, look = rows[rows["search"] == search], plots.line(names.index(name))
            for axes, x in ((by_steps, "steps"), (by_seconds, "seconds")):
                axes.step(line[x], line["best"], where="post", marker="o", ms=2.5, **look)
        _label_steps(by_steps, 5)
        by_steps.set_ylabel("Best score so far")
        by_steps.set_title(plots.wrap(task, 45), loc="left")
        by_seconds.set(xlabel="Seconds", xlim=(0, None))
    return _legend(fig, {name: name for name in names}, names)


def retests(winners: pd.DataFrame, names: list[str]) -> Figure:
    """Draws the winners' scores in the re-test and in the search."""
    rows, texts = winners.assign(estimate=winners["retest"]), winners["search"]
    fig = _bars([rows], [plots.wrap(text, 40) for text in texts], [*map(names.index, rows["name"])])
    fig.axes[0].plot(winners["score"], range(len(winners)), "x", color="black")
    fig.axes[0].set_xlabel("Score in the re-test (bar), and in the search (cross)")
    return fig


def settings(trials: pd.DataFrame, space: Mapping[str, Any]) -> Figure:
    """Draws each trial's score against each searched setting."""
    fig, panels = _panels(len(space))
    y = trials["score"].to_numpy(float)
    failed, ok = ~np.isfinite(y), (trials["status"] == "ok").to_numpy()
    for axes, (name, dimension) in zip(panels, space.items(), strict=True):
        x = _place_searched(axes.xaxis, trials[name], dimension)
        axes.plot(x[~ok & ~failed], y[~ok & ~failed], "o", color=_GREY, fillstyle="none", ms=4)
        axes.plot(x[ok & ~failed], y[ok & ~failed], "o", color=plots.color(0), ms=4)
        on_axis = {"transform": axes.get_xaxis_transform(), "clip_on": False, "in_layout": False}
        axes.plot(x[failed], np.zeros(failed.sum()), "x", color=plots.color(1), **on_axis)
        axes.set_xlabel(name)
    panels[0].set_ylabel("Score")
    return fig


def schedules(rows: pd.DataFrame, space: Mapping[str, Any]) -> Figure:
    """Draws a population's settings and scores against steps, and the winner's in colour."""
    fig, panels = _panels(len(space) + 1)
    won, steps = rows["of_winner"].to_numpy(bool), rows[["start", "stop"]].to_numpy(float)
    for axes, (name, dimension) in zip(panels, space.items(), strict=False):
        y = _place_searched(axes.yaxis, rows[name], dimension)
        axes.hlines(y, *steps.T, color=_GREY, linewidth=0.8)
        axes.plot(steps[won].ravel(), y[won].repeat(2), color=plots.color(0), linewidth=2)
    panels[-1].plot(rows["stop"], rows["score"], ".", color=_GREY)
    panels[-1].plot(rows["stop"][won], rows["score"][won], "o-", color=plots.color(0), ms=4)
    for axes, name in zip(panels, [*space, "score"], strict=True):
        axes.set_ylabel(name)
        _label_steps(axes, 4)
    return fig
