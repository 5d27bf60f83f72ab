"""The figures of a report on searches. Draw and save them inside `style.context()`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.reporting import layouts
from shoal.agents.experiment.reporting.layouts import Plate
from shoal.agents.experiment.results import plots

if TYPE_CHECKING:
    from shoal.agents.experiment.reporting.searches import SearchReport

_GREY = "#999999"


def _progress(report: "SearchReport", names: Sequence[str]) -> Figure:
    by_task = list(report.winners.groupby("task", sort=False))
    fig = plots.figure(layouts.PAGE, 0.3 + 2.5 * len(by_task))
    grid = fig.subplots(len(by_task), 2, sharey="row", squeeze=False)
    for (by_steps, by_seconds), (task, searches) in zip(grid, by_task, strict=True):
        for search, name in zip(searches["search"], searches["name"], strict=True):
            own = report.progress[report.progress["search"] == search]
            look = {"drawstyle": "steps-post", "marker": "o", "ms": 2.5}
            for axes, x in ((by_steps, "steps"), (by_seconds, "seconds")):
                axes.plot(own[x], own["best"], **look, **plots.line(names.index(name)))
        plots.label_steps(by_steps)
        by_steps.xaxis.set_major_locator(MaxNLocator(5))
        by_steps.set_ylabel("Best score so far")
        by_steps.set_title(plots.wrap(task, 45), loc="left")
        by_seconds.set_xlabel("Seconds")
        by_seconds.set_xlim(left=0)
    plots.legend(fig, [Line2D([], [], **plots.line(i)) for i in range(len(names))], list(names))
    return fig


def _retests(rows: pd.DataFrame, names: Sequence[str]) -> Figure:
    fig, (axes,) = layouts.with_rows([plots.wrap(label, 40) for label in rows["search"]], 1)
    colors = [plots.color(names.index(name)) for name in rows["name"]]
    layouts.bars(axes, rows.rename(columns={"retest": "estimate"}), colors)
    axes.plot(rows["score"], range(len(rows)), "x", color="black")
    axes.set_xlabel("Score in the re-test (bar), and in the search (cross)")
    return fig


def _places(axis: Any, dimension: Any, values: pd.Series) -> np.ndarray:
    """Where some values of a setting go, on an axis that is made to suit its range or choices."""
    along = axis.axis_name
    if isinstance(dimension, str):
        if dimension.startswith("log:"):
            axis.axes.set(**{f"{along}scale": "log"})
            axis.set_major_formatter("{x:g}")
            low, high = map(float, dimension.split(":")[1:])
            axis.set_minor_formatter("{x:g}" if high < 5 * low else "")
        return values.to_numpy(float)
    choices = [tuple(one) if isinstance(one, list) else one for one in dimension]
    axis.set_ticks(range(len(choices)), [*map(parsing.text, choices)])
    axis.axes.set(**{f"{along}lim": (-0.5, len(choices) - 0.5)})
    return np.array([choices.index(value) for value in values], float)


def _settings(trials: pd.DataFrame, space: Mapping[str, Any]) -> Figure:
    fig, all_axes = layouts.panels(len(space))
    scores = trials["score"].to_numpy(float)
    failed = ~np.isfinite(scores)
    whole = (trials["status"] == "ok").to_numpy() & ~failed
    for axes, (name, dimension) in zip(all_axes, space.items(), strict=True):
        x, early = _places(axes.xaxis, dimension, trials[name]), ~whole & ~failed
        axes.plot(x[early], scores[early], "o", color=_GREY, fillstyle="none", ms=4)
        axes.plot(x[whole], scores[whole], "o", color=plots.color(0), ms=4)
        on_the_axis = {
            "transform": axes.get_xaxis_transform(),
            "clip_on": False,
            "in_layout": False,
        }
        axes.plot(x[failed], np.zeros(failed.sum()), "x", color=plots.color(1), **on_the_axis)
        axes.set_xlabel(name)
    all_axes[0].set_ylabel("Score")
    return fig


def _schedules(rows: pd.DataFrame, space: Mapping[str, Any]) -> Figure:
    fig, all_axes = layouts.panels(len(space) + 1)
    won = rows["of_winner"].to_numpy(bool)
    spans = rows[["start", "stop"]].to_numpy(float)
    for axes, name in zip(all_axes, [*space, "score"], strict=True):
        if name in space:
            y = _places(axes.yaxis, space[name], rows[name])
            axes.hlines(y, *spans.T, color=_GREY, linewidth=0.8)
            axes.plot(spans[won].ravel(), y[won].repeat(2), color=plots.color(0), linewidth=2)
        else:
            axes.plot(rows["stop"], rows["score"], ".", color=_GREY)
            axes.plot(rows["stop"][won], rows["score"][won], "o-", color=plots.color(0), ms=4)
        axes.set_ylabel(name)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        plots.label_steps(axes)
    return fig


def plates(report: "SearchReport") -> Iterator[Plate]:
    """Every figure that the report has data for."""
    names = list(report.winners["name"].unique())
    if len(report.progress):
        caption = (
            "The best score of any trial after each batch, however far that trial had trained. "
            "Steps are summed over trials and seeds, and seconds include compilation."
        )
        yield Plate("progress", "Best score so far", caption, _progress(report, names))
    finished = report.winners[np.isfinite(report.winners["retest"])]
    for number, (task, rows) in enumerate(finished.groupby("task", sort=False), start=1):
        caption = (
            "Each winner on new seeds, with a 95% interval. The cross is the score that chose it."
        )
        yield Plate(f"retests_{number}", f"Re-tests on {task}", caption, _retests(rows, names))
    for number, (search, space) in enumerate(report.spaces.items(), start=1):
        trials, rounds = (x[x["search"] == search] for x in (report.trials, report.schedules))
        if len(trials):
            caption = (
                "Each trial's last score and settings. Blue ones trained to the end, hollow ones "
                "stopped sooner, and crosses on the axis have no finite score."
            )
            title = f"Score against each setting: {search}"
            yield Plate(f"settings_{number}", title, caption, _settings(trials, space))
        if len(rounds):
            caption = "Grey is the population. Blue follows the winner back through its parents."
            title = f"Schedules: {search}"
            yield Plate(f"schedules_{number}", title, caption, _schedules(rounds, space))
