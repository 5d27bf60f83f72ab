"""Writing a report's files: figures, tables, arrays, and a page that fetches nothing."""

import base64
import io
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from shoal.agents.experiment.common import outputs, parsing
from shoal.agents.experiment.common.files import PathLike, check_folder, table_as_csv
from shoal.agents.experiment.reporting import scores
from shoal.agents.experiment.reporting.labels import RUN
from shoal.agents.experiment.results import plots

PAGE = "report.html"
# Each figure, with the stem of its files' names and the numbers that it shows.
Figures = Iterable[tuple[str, Figure, pd.DataFrame]]


class Files(NamedTuple):
    """A report's files by name, and each figure for a page: its PNG in base64, and its width."""

    contents: dict[str, bytes]
    images: dict[str, tuple[str, float]]


def check_free(out: PathLike | None) -> None:
    """Raises `InputError` if a report cannot be written there, or one is there already."""
    if out is not None:
        outputs.check_new(check_folder(out) / PAGE)


def number(value: float, width: float = math.nan) -> str:
    """Formats four significant digits, or more if the whole ones or an interval need them."""
    if not math.isfinite(value):
        return "-"
    digits, size = 4, math.floor(math.log10(abs(value) or 1)) + 1
    if width > 1e-9 * abs(value):
        digits = max(digits, size - math.floor(math.log10(width)))
    return f"{value:,.{max(digits, size if size <= 12 else 0)}g}"


def interval(estimate: float, low: float, high: float) -> str:
    """Formats an estimate, with its interval on a second line if it has one."""
    texts = [number(value, high - low) for value in (estimate, low, high)]
    return texts[0] if math.isnan(low) else "{}\n[{}, {}]".format(*texts)


def counted_interval(row: Any) -> str:
    """As `interval` for a table's row, with a third line if any of its runs `diverged`."""
    remark = f"\n({row.diverged} diverged)" if row.diverged else ""
    return interval(row.estimate, row.low, row.high) + remark


def _short(label: str) -> str:
    return parsing.shortened([label])[label]


def with_notes(table: str, notes: Iterable[str]) -> str:
    return "\n".join([table, "", *(f"Note: {note}" for note in notes)])


def _padded(tasks: list[np.ndarray]) -> np.ndarray:
    """Stacks arrays [runs, ...] as [runs, tasks, ...], with NaN where a task has fewer runs."""
    stacked = np.full((max(map(len, tasks)), len(tasks), *tasks[0].shape[1:]), np.nan)
    for column, runs in enumerate(tasks):
        stacked[: len(runs), column] = runs
    return stacked


def rliable_arrays(history: pd.DataFrame, final: pd.DataFrame, compared: scores.Tasks) -> bytes:
    """Returns scores.npz."""
    arrays: dict[str, Any] = {}
    for name, tasks in compared.items():
        arrays[f"final/{name}"] = _padded(scores.by_task(final, name, tasks, "score"))
        arrays[f"diverged/{name}"] = _padded(scores.by_task(final, name, tasks, "diverged")) == 1
        arrays[f"tasks/{name}"] = np.array(tasks, str)
        steps, frames = scores.frames(history, name, tasks)
        if frames:
            arrays |= {f"frames/{name}": _padded([x.T for x in frames]), f"steps/{name}": steps}
    np.savez(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()


def _marl_keys(names: Iterable[str]) -> dict[str, str]:
    """Returns a key for each name. marl-eval refuses commas, and lowers every key's case."""
    keys: dict[str, str] = {}
    for name in names:
        key = name.replace(",", ";")
        while key.lower() in map(str.lower, keys.values()):
            key += "'"
        keys[name] = key
    return keys


def marl_environments(final: pd.DataFrame) -> dict[str, tuple[tuple[str, ...], list[str]]]:
    """Splits the runs into sets of algorithms and tasks with one number of runs, largest first."""
    counts = final.groupby(RUN[:2], sort=False).size().reset_index(name="runs")
    tasks: dict[tuple[int, tuple[str, ...]], list[str]] = {}
    for (task, runs), algorithms in counts.groupby(["task", "runs"], sort=False)["algorithm"]:
        tasks.setdefault((runs, tuple(sorted(algorithms))), []).append(task)
    order = enumerate(sorted(tasks, key=lambda key: -key[0] * len(key[1]) * len(tasks[key])), 1)
    return {f"shoal_{i}" if i > 1 else "shoal": (key[1], tasks[key]) for i, key in order}


def marl_eval(history: pd.DataFrame, final: pd.DataFrame) -> dict[str, Any]:
    """Nests raw scores as marl-eval does: by environment, task, algorithm, run and step."""
    algorithm_keys, task_keys = (_marl_keys(final[name].unique()) for name in RUN[:2])
    nested: dict[str, Any] = {}
    for name, (algorithms, tasks) in marl_environments(final).items():
        rows = history[history["algorithm"].isin(algorithms) & history["task"].isin(tasks)]
        # It takes the first run's keys for those of all, and a step's index for its time.
        common = scores.common_steps(rows)
        grid = np.linspace(common[0], common[-1], len(common)).round() if len(common) else None
        for (algorithm, task, _), run in rows.groupby(RUN, sort=False):
            steps, raw = run.sort_values("step")[["step", "raw"]].fillna(0).to_numpy().T
            entry = {
                f"step_{i}": {"step_count": int(step), "return": [np.interp(step, steps, raw)]}
                for i, step in enumerate(steps[-1:] if grid is None else grid, start=1)
            }
            by_algorithm = nested.setdefault(name, {}).setdefault(task_keys[task], {})
            runs = by_algorithm.setdefault(algorithm_keys[algorithm], {})
            runs[f"seed_{len(runs)}"] = entry | {"absolute_metrics": {"return": [raw[-1]]}}
    return nested


def draw(figures: Figures, width: float) -> Figures:
    """Runs a generator of figures in the style for their width."""
    with plots.context(width):
        return list(figures)


def render(
    figures: Figures,
    tables: Mapping[str, bytes],
    template: str,
    values: dict,
    formats: Sequence[str] | None,
    parts: Mapping[str, Files] = {},
) -> Files:
    """Encodes figures, tables and the page. Each of `parts` goes in a folder of its name."""
    contents, images = dict(tables), dict[str, tuple[str, float]]()
    for folder, part in parts.items():
        contents |= {f"{folder}/{name}": data for name, data in part.contents.items()}
        images |= {f"{folder}/{name}": image for name, image in part.images.items()}
    for name, figure, numbers in figures:
        png = plots.encode(figure, "png")
        images[name] = base64.b64encode(png).decode(), figure.get_figwidth()
        contents[f"{name}.csv"] = table_as_csv(numbers)
        for kind in formats or ("png", "pdf"):
            contents[f"{name}.{kind}"] = png if kind == "png" else plots.encode(figure, kind)
    loader = jinja2.PackageLoader("shoal.agents.experiment.reporting")
    pages = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    page = pages.get_template(template).render(images=images, number=number, short=_short, **values)
    return Files(contents | {PAGE: page.encode()}, images)


def publish(out: PathLike, files: Callable[[], Files]) -> Path:
    """Writes a report's files, all or none, and returns the page's path."""
    check_free(out)
    outputs.create_folder(folder := Path(out).expanduser(), files().contents)
    return folder / PAGE
