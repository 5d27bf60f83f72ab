"""A report's figures. Draw and save them inside `style.context()`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.reporting import layouts
from shoal.agents.experiment.reporting.layouts import Plate
from shoal.agents.experiment.results import plots, ranking

if TYPE_CHECKING:
    from shoal.agents.experiment.reporting.reports import Report

METRIC_TITLES = {
    "iqm": "IQM",
    "mean": "Mean",
    "median": "Median",
    "optimality_gap": "Optimality gap",
}
_ALL_PAIRS_UP_TO = 5
_NAMED_LINES_UP_TO = 8


def metrics(report: "Report") -> dict[str, str]:
    """The titles of the metrics that a report has. Raw scores have no optimality gap."""
    return {m: t for m, t in METRIC_TITLES.items() if report.normalized or m != "optimality_gap"}


def _iqms(report: "Report") -> pd.DataFrame:
    summary = report.summary
    return summary[(summary["metric"] == "iqm") & summary["algorithm"].isin(report.shown)]


def _labels(report: "Report") -> dict[str, str]:
    """The name of each algorithm that is shown, with how many of its runs diverged if any did."""
    counts = _iqms(report).groupby("algorithm")[["diverged", "runs"]].sum().loc[report.shown]
    return {
        name: f"{name} [{lost} of {runs} diverged]" if lost else name
        for name, lost, runs in counts.itertuples()
    }


def _aggregates(report: "Report", unit: str) -> Figure:
    """A panel for each metric; or, if tasks are not pooled, one for the IQM on each task."""
    summary, labels = report.summary, [plots.wrap(text, 30) for text in _labels(report).values()]
    panels = {title: summary[summary["metric"] == m] for m, title in metrics(report).items()}
    if by_task := (summary["task"] != "").any():
        panels = dict(iter(_iqms(report).groupby("task", sort=False)))
    fig, all_axes = layouts.with_rows(labels, len(panels), 3 if by_task else 4)
    for axes, (title, own) in zip(all_axes, panels.items(), strict=True):
        rows = own.set_index("algorithm").reindex(report.shown)
        layouts.bars(axes, rows, [*map(plots.color, range(len(report.shown)))])
        axes.set_title(plots.wrap(title, 22))
        axes.xaxis.set_major_locator(MaxNLocator(3))
        axes.ticklabel_format(axis="x", useOffset=False)
    fig.supxlabel(f"{unit} (IQM)" if by_task else unit, fontsize="medium")
    return fig


def _improvement(report: "Report") -> Figure:
    rows, labels = report.improvement, _labels(report)
    if len(report.shown) > _ALL_PAIRS_UP_TO:
        rows = rows[rows["algorithm"] == rows["algorithm"].iloc[0]]
    left, right = (
        [plots.wrap(labels[n], 30) for n in rows[side]] for side in ("algorithm", "other")
    )
    fig, (axes,) = layouts.with_rows(left, 1)
    layouts.bars(axes, rows, [plots.color(report.shown.index(name)) for name in rows["algorithm"]])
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
        axes.fill_between(at, own["low"], own["high"], color=plots.color(index), alpha=0.18, lw=0)
        marker = "o" if len(own) < 16 else None
        axes.plot(at, own["estimate"], marker=marker, markersize=3, **plots.line(index))


def _legend(fig: Figure, rows: pd.DataFrame, report: "Report") -> None:
    labels = enumerate(_labels(report).items())
    drawn = {i: label for i, (name, label) in labels if name in set(rows["algorithm"])}
    plots.legend(fig, [Line2D([], [], **plots.line(i)) for i in drawn], list(drawn.values()))


def _profiles(report: "Report", unit: str) -> Figure:
    fig = plots.figure(layouts.PAGE, 3.2)
    axes = fig.subplots()
    _lines(axes, report.profiles, "threshold", report.shown)
    axes.set(xlabel=f"{unit} \u03c4", ylabel="Share of runs above \u03c4", ylim=(-0.02, 1.02))
    _legend(fig, report.profiles, report)
    return fig


def _curves(rows: pd.DataFrame, report: "Report", unit: str) -> Figure:
    by_task = list(rows.groupby("task", sort=False))
    fig, all_axes = layouts.panels(len(by_task))
    for axes, (task, own) in zip(all_axes, by_task, strict=True):
        _lines(axes, own, "step", report.shown)
        axes.set_title(plots.wrap(task or "All tasks", 70 // min(len(by_task), 3)))
        axes.xaxis.set_major_locator(MaxNLocator(4 if len(by_task) > 1 else 8))
        plots.label_steps(axes)
    all_axes[0].set_ylabel(f"{unit} (IQM)")
    _legend(fig, rows, report)
    return fig


def _sweep(rows: pd.DataFrame) -> Figure:
    key = ["algorithm", "task"]
    values = rows.drop_duplicates([*key, "setting"]).pivot(
        index=key, columns="setting", values="value"
    )
    runs, names = rows.drop_duplicates([*key, "seed"]), list(rows["setting"].unique())
    iqms = runs.groupby(key)["raw"].agg(ranking.score)
    fig, all_axes = layouts.panels(len(names))
    named: dict[str, Line2D] = {}
    for axes, name in zip(all_axes, names, strict=True):
        own = rows[rows["setting"] == name]
        place = layouts.positions(axes, list(own["value"]))
        for lost, some in own.groupby("diverged"):
            at = [place[value] for value in some["value"]]
            axes.plot(at, some["raw"], "x" if lost else ".", color="#999999", alpha=0.6)
        lines: dict[str, list[tuple[float, float]]] = {}
        for configuration, settings in values.iterrows():
            others = parsing.label(settings.drop(name).to_dict())
            lines.setdefault(others, []).append((place[settings[name]], iqms[configuration]))
        with_names = len(names) > 1 and len(named) + len(lines) <= _NAMED_LINES_UP_TO
        for others, points in lines.items():
            look = plots.line(len(named)) if with_names else {"color": "#444444"}
            (drawn,) = axes.plot(*np.transpose(sorted(points)), marker="o", ms=4, lw=1, **look)
            if with_names:
                named[others] = drawn
        axes.set_xlabel(name)
    if named:
        plots.legend(fig, list(named.values()), list(named))
    all_axes[0].set_ylabel("Final return")
    title = Path(rows["source"].iloc[0]).name
    title += f": {rows['task'].iloc[0]}" if rows["task"].nunique() == 1 else ""
    title += f" [{lost} of {len(runs)} diverged]" if (lost := runs["diverged"].sum()) else ""
    fig.suptitle(plots.wrap(title, 80), fontsize=10)
    return fig


def plates(report: "Report") -> Iterator[Plate]:
    """Every figure that the report has data for."""
    unit = "Normalised score" if report.normalized else "Score"
    if report.shown:
        caption = "Final scores. Bars are 95% intervals, from a stratified bootstrap."
        yield Plate("aggregates", "Aggregates", caption, _aggregates(report, unit))
    if len(report.profiles):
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
                figure = _curves(own, report, unit + " in training" * (name == "training"))
                yield Plate(name + suffix.replace(" ", "_"), title + suffix, caption, figure)
    sweeps = report.sweeps.groupby("source", sort=False)
    for number, (source, rows) in enumerate(sweeps, start=1):
        caption = (
            "Small dots are runs, crosses are diverged runs, and large dots are the IQMs of "
            "configurations. A line joins configurations that differ in that setting alone. Where "
            "lines are few, the legend gives their other settings."
        )
        yield Plate(f"sweep_{number}", f"The sweep in {source}", caption, _sweep(rows))
