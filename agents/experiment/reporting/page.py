"""report.html: one file, with no script and nothing to fetch."""

import base64
import math
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from shoal.agents.experiment.reporting.figures import METRIC_TITLES

if TYPE_CHECKING:
    from shoal.agents.experiment.reporting.reports import Report


class Picture(NamedTuple):
    title: str
    caption: str
    png: bytes


def number(value: float, width: float = math.nan) -> str:
    """Four significant digits, or more if the whole ones or an interval's `width` need them."""
    if not math.isfinite(value):
        return "-"
    digits, size = 4, math.floor(math.log10(abs(value) or 1)) + 1
    if width > 1e-9 * abs(value):
        digits = max(digits, size - math.floor(math.log10(width)))
    return f"{value:,.{max(digits, size if size <= 12 else 0)}g}"


def aggregates(report: "Report") -> dict[str, list[tuple[str, str]]]:
    """For each algorithm, best first, the text of each metric's estimate and interval."""
    iqms = report.summary[report.summary["metric"] == "iqm"]
    order = iqms.sort_values("estimate", ascending=False, kind="stable")["algorithm"]
    cells: dict[str, list[tuple[str, str]]] = {algorithm: [] for algorithm in order}
    for row in report.summary.itertuples():
        estimate, low, high = (
            number(x, row.high - row.low) for x in (row.estimate, row.low, row.high)
        )
        cells[row.algorithm].append((estimate, "" if math.isnan(row.low) else f"[{low}, {high}]"))
    return cells


def render(template: str, pictures: Sequence[Picture], **values: Any) -> bytes:
    """A page, from one of this package's templates. Every label in it is escaped."""
    folder = resources.files(__package__)
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(lambda name: (folder / name).read_text(encoding="utf-8")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {
        "number": number,
        "base64": lambda data: base64.b64encode(data).decode(),
    }
    return environment.get_template(template).render(pictures=pictures, **values).encode()


def of_runs(report: "Report", pictures: Sequence[Picture]) -> bytes:
    """The page that compares algorithms."""
    by_task = report.scores.groupby(["task", "algorithm"], sort=False)["raw"]
    spread = by_task.agg(["size", "mean", "std", "min", "max"]).reset_index()
    return render(
        "runs.html",
        pictures,
        report=report,
        metrics=METRIC_TITLES.values(),
        aggregates=aggregates(report),
        by_task=spread.sort_values(["task", "mean"], ascending=[True, False]).to_dict("records"),
        tasks=report.scores["task"].nunique(),
    )
