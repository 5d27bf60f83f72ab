"""Writing a report's files."""

import functools
import io
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shoal.agents.experiment.common import files, outputs
from shoal.agents.experiment.reporting import figures, marl_eval, page, samples
from shoal.agents.experiment.reporting.layouts import Plate
from shoal.agents.experiment.results import plots

if TYPE_CHECKING:
    from shoal.agents.experiment.reporting.reports import Report

PAGE = "report.html"


def check_free(out: files.PathLike) -> Path:
    """The report's directory. Raises `InputError` if it holds a report already."""
    folder = files.check_folder(out)
    outputs.check_new(folder / PAGE)
    return folder


def _padded(tasks: list[np.ndarray]) -> np.ndarray:
    """Arrays [runs, ...] as one [runs, tasks, ...], with NaN where a task has fewer runs."""
    stacked = np.full((max(map(len, tasks)), len(tasks), *tasks[0].shape[1:]), np.nan)
    for column, runs in enumerate(tasks):
        stacked[: len(runs), column] = runs
    return stacked


def _npz(report: "Report") -> bytes:
    arrays: dict[str, Any] = {}
    for algorithm, tasks in report.tasks.items():
        final = report.scores[report.scores["algorithm"] == algorithm]
        arrays[f"final/{algorithm}"] = _padded(samples.by_task(final, tasks))
        arrays[f"diverged/{algorithm}"] = _padded(samples.by_task(final, tasks, "diverged")) == 1
        arrays[f"tasks/{algorithm}"] = np.array(tasks, str)
        if found := samples.frames(report.history[report.history["algorithm"] == algorithm], tasks):
            arrays[f"frames/{algorithm}"] = _padded([x.T for x in found.tasks])
            arrays[f"steps/{algorithm}"] = found.steps
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def publish(
    out: files.PathLike,
    plates: Iterable[Plate],
    tables: Mapping[str, bytes],
    render: Callable[[list[page.Picture]], bytes],
) -> Path:
    """Writes figures, tables and the page, all or none. Gives the page's path."""
    folder, contents, pictures = check_free(out), dict(tables), []
    with plots.context():
        for plate in plates:
            for kind in ("png", "pdf"):
                contents[f"{plate.name}.{kind}"] = plots.encode(plate.figure, kind)
            pictures.append(page.Picture(plate.title, plate.caption, contents[f"{plate.name}.png"]))
    contents[PAGE] = render(pictures)
    outputs.create_folder(folder, contents)
    return folder / PAGE


def write(report: "Report", out: files.PathLike) -> Path:
    """Publishes a report on runs."""
    tables = {
        "summary.csv": files.table_as_csv(report.summary),
        "improvement.csv": files.table_as_csv(report.improvement),
        "final_scores.csv": files.table_as_csv(report.scores),
        "scores.npz": _npz(report),
        "marl_eval.json": files.as_json(marl_eval.nested(report.history, report.scores)),
    }
    return publish(out, figures.plates(report), tables, functools.partial(page.of_runs, report))
