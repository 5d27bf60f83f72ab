"""Writing a report's files."""

import functools
import io
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shoal.agents.experiment import style
from shoal.agents.experiment.reporting import figures, page, samples
from shoal.agents.experiment.reporting.layouts import Plate
from shoal.agents.experiment.storage import files

if TYPE_CHECKING:
    from shoal.agents.experiment.reporting.reports import Report

PAGE = "report.html"


def check_free(out: files.PathLike) -> Path:
    """The report's directory. Raises `InputError` if it holds a report already."""
    folder = files.check_folder(out)
    files.check_new(folder / PAGE)
    return folder


def _npz(report: "Report") -> bytes:
    arrays: dict[str, Any] = {}
    for algorithm, tasks in report.tasks.items():
        final = samples.by_task(report.scores[report.scores["algorithm"] == algorithm], tasks)
        runs = min(map(len, final))
        arrays[f"final/{algorithm}"] = np.stack([x[:runs] for x in final], axis=1)
        arrays[f"tasks/{algorithm}"] = np.array(tasks, str)
        if found := samples.frames(report.history[report.history["algorithm"] == algorithm], tasks):
            arrays[f"frames/{algorithm}"] = np.stack([x.T[:runs] for x in found.tasks], axis=1)
            arrays[f"steps/{algorithm}"] = found.steps
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    return buffer.getvalue()


def _marl_eval(report: "Report") -> bytes:
    """Raw scores in marl-eval's nesting: suite, task, algorithm, run, step. It normalises them."""
    tasks: dict[str, Any] = {}
    for (task, algorithm, seed), rows in report.history.groupby(
        ["task", "algorithm", "seed"], sort=False
    ):
        points = rows.sort_values("step")[["step", "raw"]].fillna(0).to_numpy().tolist()
        run: dict[str, Any] = {
            f"step_{i}": {"step_count": int(step), "return": [score]}
            for i, (step, score) in enumerate(points, start=1)
        }
        run["absolute_metrics"] = {"return": [points[-1][1]]}
        tasks.setdefault(task, {}).setdefault(algorithm, {})[f"seed_{seed}"] = run
    return files.as_json({"shoal": tasks})


def publish(
    out: files.PathLike,
    plates: Iterable[Plate],
    tables: Mapping[str, bytes],
    render: Callable[[list[page.Picture]], bytes],
) -> Path:
    """Writes figures, tables and the page, all or none. Gives the page's path."""
    folder, contents, pictures = check_free(out), dict(tables), []
    with style.context():
        for plate in plates:
            for kind in ("png", "pdf"):
                contents[f"{plate.name}.{kind}"] = style.encode(plate.figure, kind)
            pictures.append(page.Picture(plate.title, plate.caption, contents[f"{plate.name}.png"]))
    contents[PAGE] = render(pictures)
    files.create_all({folder / name: data for name, data in contents.items()})
    return folder / PAGE


def write(report: "Report", out: files.PathLike) -> Path:
    """Publishes a report on runs."""
    tables = {
        "summary.csv": files.table_as_csv(report.summary),
        "improvement.csv": files.table_as_csv(report.improvement),
        "scores.npz": _npz(report),
        "marl_eval.json": _marl_eval(report),
    }
    return publish(out, figures.plates(report), tables, functools.partial(page.of_runs, report))
