"""A report's figures. Draw and save them inside `style.context()`."""

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from shoal.agents.experiment import parsing, style

if TYPE_CHECKING:
    from shoal.agents.experiment.reporting.reports import Report

METRIC_TITLES = {
    "iqm": "IQM",
    "mean": "Mean",
    "median": "Median",
    "optimality_gap": "Optimality gap",
}
# The width of a two-column page, in inches.
_PAGE = 7.2
_ALL_PAIRS_UP_TO = 5


class Plate(NamedTuple):
    """A figure, with the stem of its files' names and its text for the page."""

    name: str
    title: str
    caption: str
    figure: Figure


def _bars(axes: Any, rows: pd.DataFrame, colors: Sequence[str]) -> None:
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


def _with_rows(labels: Sequence[str], panels: int) -> tuple[Figure, Any]:
    """A figure of panels side by side that share labelled rows."""
    tallest = max(label.count("\n") + 1 for label in labels)
    fig = style.figure(_PAGE, 0.9 + len(labels) * (0.14 + 0.15 * tallest))
    all_axes = fig.subplots(1, panels, sharey=True, squeeze=False, gridspec_kw={"wspace": 0.08})[0]
    all_axes[0].set_yticks(range(len(labels)), labels)
    return fig, all_axes


def _aggregates(report: "Report", unit: str) -> Figure:
    fig, all_axes = _with_rows([style.wrap(name, 30) for name in report.shown], len(METRIC_TITLES))
    for axes, (metric, title) in zip(all_axes, METRIC_TITLES.items(), strict=True):
        rows = report.summary[report.summary["metric"] == metric].set_index("algorithm")
        _bars(axes, rows.loc[report.shown], [*map(style.color, range(len(report.shown)))])
        axes.set_title(title)
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.ticklabel_format(axis="x", useOffset=False)
    fig.supxlabel(unit, fontsize="medium")
    return fig


def _improvement(report: "Report") -> Figure:
    rows = report.improvement
    if len(report.shown) > _ALL_PAIRS_UP_TO:
        rows = rows[rows["algorithm"] == rows["algorithm"].iloc[0]]
    left, right = ([style.wrap(name, 30) for name in rows[side]] for side in ("algorithm", "other"))
    fig, (axes,) = _with_rows(left, 1)
    _bars(axes, rows, [style.color(report.shown.index(name)) for name in rows["algorithm"]])
    others = axes.secondary_yaxis("right")
    others.set_yticks(range(len(right)), right)
    others.tick_params(length=0)
    others.spines["right"].set_visible(False)
    axes.axvline(0.5, color="#777777", linewidth=0.8, linestyle="--")
    axes.set(xlim=(-0.02, 1.02), xlabel="P(left beats right)")
    return fig


def _lines(axes: Any, rows: pd.DataFrame, x: str, shown: Sequence[str]) -> None:
    for name, own in rows.groupby("algorithm", sort=False):
        index, at = shown.index(name), own[x].to_numpy(float)
        axes.fill_between(at, own["low"], own["high"], color=style.color(index), alpha=0.18, lw=0)
        marker = "o" if len(own) < 16 else None
        axes.plot(at, own["estimate"], marker=marker, markersize=3, **style.line(index))


def _legend(fig: Figure, rows: pd.DataFrame, shown: Sequence[str]) -> None:
    drawn = {name: i for i, name in enumerate(shown) if name in set(rows["algorithm"])}
    style.legend(fig, [Line2D([], [], **style.line(i)) for i in drawn.values()], list(drawn))


def _profiles(report: "Report", unit: str) -> Figure:
    fig = style.figure(_PAGE, 3.2)
    axes = fig.subplots()
    _lines(axes, report.profiles, "threshold", report.shown)
    axes.set(xlabel=f"{unit} \u03c4", ylabel="Share of runs above \u03c4", ylim=(-0.02, 1.02))
    _legend(fig, report.profiles, report.shown)
    return fig


def _panels(count: int) -> tuple[Figure, list[Any]]:
    across = count if count <= 3 else 2 if count == 4 else 3
    down = -(-count // across)
    fig = style.figure(_PAGE, 3.2 if count == 1 else 0.4 + 2.2 * down)
    return fig, [fig.add_subplot(down, across, i + 1) for i in range(count)]


def _curves(rows: pd.DataFrame, shown: Sequence[str], unit: str) -> Figure:
    by_task = list(rows.groupby("task", sort=False))
    fig, all_axes = _panels(len(by_task))
    for axes, (task, own) in zip(all_axes, by_task, strict=True):
        _lines(axes, own, "step", shown)
        axes.set_title(style.wrap(task or "All tasks", 70 // min(len(by_task), 3)))
        axes.xaxis.set_major_locator(MaxNLocator(4 if len(by_task) > 1 else 8))
        style.label_steps(axes)
    all_axes[0].set_ylabel(f"{unit} (IQM)")
    _legend(fig, rows, shown)
    return fig


def _positions(axes: Any, values: Sequence[Any]) -> dict[Any, float]:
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


def _sweep(rows: pd.DataFrame) -> Figure:
    values = rows.drop_duplicates(["algorithm", "setting"]).pivot(
        index="algorithm", columns="setting", values="value"
    )
    means, names = rows.groupby("algorithm")["raw"].mean(), list(rows["setting"].unique())
    fig, all_axes = _panels(len(names))
    for axes, name in zip(all_axes, names, strict=True):
        own = rows[rows["setting"] == name]
        place = _positions(axes, list(own["value"]))
        axes.plot([place[v] for v in own["value"]], own["raw"], ".", color="#999999", alpha=0.6)
        lines: dict[str, list[tuple[float, float]]] = {}
        for algorithm, settings in values.iterrows():
            others = repr(settings.drop(name).tolist())
            lines.setdefault(others, []).append((place[settings[name]], means[algorithm]))
        for points in lines.values():
            axes.plot(*np.transpose(sorted(points)), "o-", color=style.color(0), ms=4, lw=1)
        axes.set_xlabel(name)
    all_axes[0].set_ylabel("Final return")
    fig.suptitle(style.wrap(rows["task"].iloc[0], 80), fontsize=10)
    return fig


def plates(report: "Report") -> Iterator[Plate]:
    """Every figure that the report has data for."""
    unit = "Normalised score" if report.normalized else "Score"
    if report.shown:
        caption = "Final scores over runs and tasks. Bars are 95% stratified bootstrap intervals."
        yield Plate("aggregates", "Aggregates", caption, _aggregates(report, unit))
        caption = (
            "The share of runs, over all tasks, that end above each score, with 95% intervals."
        )
        yield Plate(
            "performance_profiles", "Performance profiles", caption, _profiles(report, unit)
        )
    if len(report.improvement):
        caption = "The chance that a run on the left beats one on the right, on a random task."
        yield Plate("improvement", "Probability of improvement", caption, _improvement(report))
    for name, title, what, rows in (
        ("sample_efficiency", "Sample efficiency", "scores", report.curves),
        (
            "training",
            "Training returns",
            "the returns of training episodes",
            report.training_curves,
        ),
    ):
        overall, by_task = rows[rows["task"] == ""], rows[rows["task"] != ""]
        caption = f"The interquartile mean of {what} against steps, with 95% intervals."
        parts = [overall, by_task] if len(overall) else [by_task]
        for own, suffix in zip(parts, ("", " by task"), strict=False):
            if own.duplicated(["algorithm", "task"]).any():
                figure = _curves(own, report.shown, unit)
                yield Plate(name + suffix.replace(" ", "_"), title + suffix, caption, figure)
    for number, (source, rows) in enumerate(report.sweeps.groupby("source", sort=False), start=1):
        caption = (
            "Grey dots are runs, and blue ones are the means of configurations. A line joins "
            "configurations that differ in that setting alone."
        )
        yield Plate(f"sweep_{number}", f"The sweep in {source}", caption, _sweep(rows))
