"""The figures of searches."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from shoal.agents.experiment.reporting.figures import panels
from shoal.agents.experiment.reporting.figures.style import Style
from shoal.agents.experiment.results import plots


def _place_searched(axis: Any, values: Sequence, dimension: str | list) -> np.ndarray:
    if not isinstance(dimension, str):
        return panels.place(
            axis, values, [tuple(v) if isinstance(v, list) else v for v in dimension]
        )
    kind, *ends = dimension.split(":")
    places = panels.place(axis, values, None, log=kind == "log")
    if kind == "log" and float(ends[1]) < 5 * float(ends[0]):
        axis.set_minor_formatter("{x:g}")
    return places


def progress(rows: pd.DataFrame, winners: pd.DataFrame, style: Style) -> Figure:
    """Draws each search's best score so far against steps and seconds, with a row for each task."""
    by_task = winners.groupby("task", sort=False)
    fig = plots.figure(style.width, 0.3 + 2.5 * len(by_task))
    grid = fig.subplots(len(by_task), 2, sharey="row", squeeze=False)
    for (by_steps, by_seconds), (task, searches) in zip(grid, by_task, strict=True):
        for search, name in zip(searches["search"], searches["name"], strict=True):
            line, look = rows[rows["search"] == search], style.look(name)
            for axes, x in ((by_steps, "steps"), (by_seconds, "seconds")):
                axes.step(line[x], line["best"], where="post", marker="o", ms=2.5, **look)
        plots.label_steps(by_steps, 5)
        by_steps.set_ylabel("Best score so far")
        by_steps.set_title(plots.wrap(task, 45), loc="left")
        by_seconds.set(xlabel="Seconds", xlim=(0, None))
    return panels.legend(fig, style, style.drawn)


def retests(winners: pd.DataFrame, style: Style) -> Figure:
    """Draws the winners' scores in the re-test and in the search."""
    rows, texts = winners.assign(estimate=winners["retest"]), winners["search"]
    colors = [style.look(name)["color"] for name in rows["name"]]
    fig = panels.bars([rows], [plots.wrap(text, 40) for text in texts], colors, style)
    fig.axes[0].plot(winners["score"], range(len(winners)), "x", color="black")
    fig.axes[0].set_xlabel("Score in the re-test (bar), and in the search (cross)")
    return fig


def settings(trials: pd.DataFrame, space: Mapping[str, Any], style: Style) -> Figure:
    """Draws each trial's score against each searched setting."""
    fig, all_axes = panels.grid(len(space), style)
    y = trials["score"].to_numpy(float)
    failed, ok = ~np.isfinite(y), (trials["status"] == "ok").to_numpy()
    for axes, (name, dimension) in zip(all_axes, space.items(), strict=True):
        x = _place_searched(axes.xaxis, trials[name], dimension)
        axes.plot(
            x[~ok & ~failed], y[~ok & ~failed], "o", color=panels.GREY, fillstyle="none", ms=4
        )
        axes.plot(x[ok & ~failed], y[ok & ~failed], "o", color=plots.color(0), ms=4)
        on_axis = {"transform": axes.get_xaxis_transform(), "clip_on": False, "in_layout": False}
        axes.plot(x[failed], np.zeros(failed.sum()), "x", color=plots.color(1), **on_axis)
        axes.set_xlabel(name)
    all_axes[0].set_ylabel("Score")
    return fig


def schedules(rows: pd.DataFrame, space: Mapping[str, Any], style: Style) -> Figure:
    """Draws a population's settings and scores against steps, and the winner's in colour."""
    fig, all_axes = panels.grid(len(space) + 1, style)
    won, steps = rows["of_winner"].to_numpy(bool), rows[["start", "stop"]].to_numpy(float)
    for axes, (name, dimension) in zip(all_axes, space.items(), strict=False):
        y = _place_searched(axes.yaxis, rows[name], dimension)
        axes.hlines(y, *steps.T, color=panels.GREY, linewidth=0.8)
        axes.plot(steps[won].ravel(), y[won].repeat(2), color=plots.color(0), linewidth=2)
    all_axes[-1].plot(rows["stop"], rows["score"], ".", color=panels.GREY)
    all_axes[-1].plot(rows["stop"][won], rows["score"][won], "o-", color=plots.color(0), ms=4)
    for axes, name in zip(all_axes, [*space, "score"], strict=True):
        axes.set_ylabel(name)
        plots.label_steps(axes, 4)
    return fig


def importances(rows: pd.DataFrame, style: Style) -> Figure:
    """Draws the share of the variance that each setting explains."""
    fig = plots.figure(style.width, 0.8 + 0.28 * len(rows))
    axes = fig.subplots()
    bars = axes.barh(range(len(rows)), rows["importance"], 0.6, color=plots.color(0))
    axes.bar_label(bars, fmt="{:.2f}", padding=3)
    axes.set_yticks(range(len(rows)), rows["setting"])
    axes.set(
        xlim=(0, 1.1),
        ylim=(len(rows) - 0.4, -0.6),
        xlabel="Share of the variance of the trials' ranks",
    )
    axes.grid(axis="y", visible=False)
    return fig


def curves(rows: pd.DataFrame, trials: pd.DataFrame, winner: int | None, style: Style) -> Figure:
    """Draws each trial's training returns, with a dot where it was stopped before the end."""
    fig, (axes,) = panels.grid(1, style)
    looks = {
        "Trained to the end": {"color": plots.color(5), "linewidth": 0.7, "zorder": 2},
        "Stopped sooner": plots.BACKGROUND,
        "Winner": {"color": plots.color(1), "linewidth": 2, "zorder": 3},
    }
    statuses, used = trials.set_index("trial")["status"], set()
    for trial, line in rows.dropna().groupby("trial"):
        is_complete = statuses.get(trial) == "ok"
        used.add(kind := [*looks][2 if trial == winner else 0 if is_complete else 1])
        end = {} if is_complete else {"marker": "o", "markevery": [-1], "markersize": 2.5}
        axes.plot(line["step"], line["return"], **looks[kind], **end)
    axes.set_ylabel("Training return (mean of seeds)")
    plots.label_steps(axes)
    plots.explain_if_empty(axes, "No training episode has ended.", trials["steps"].max())
    if shown := {kind: look for kind, look in looks.items() if kind in used}:
        plots.legend(fig, [*shown.values()], [*shown])
    return fig
