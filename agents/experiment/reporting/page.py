"""report.html: one file, with no script and nothing to fetch."""

import base64
import math
from collections.abc import Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any, NamedTuple

import jinja2

from shoal.agents.experiment.reporting import figures
from shoal.agents.experiment.results import ranking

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


def aggregates(report: "Report") -> tuple[list[str], list[list[tuple[str, str]]]]:
    """The summary as text: a header, and for each algorithm, best first, a row of cells.

    A cell is a text and its interval. The task comes first, if there are rows for each.
    """
    metrics, summary = figures.metrics(report), report.summary
    labels = ["task", "algorithm"] if (summary["task"] != "").any() else ["algorithm"]
    rows = []
    for _, task in summary[summary["metric"].isin(metrics)].groupby("task", sort=False):
        for _, own in task.sort_values("rank", kind="stable").groupby("algorithm", sort=False):
            first = own.iloc[0]
            cells = [(first[label], "") for label in labels]
            for row in own.itertuples():
                ends = (row.estimate, row.low, row.high)
                estimate, low, high = (number(x, row.high - row.low) for x in ends)
                cells.append((estimate, "" if math.isnan(row.low) else f"[{low}, {high}]"))
            rows.append([*cells, (f"{first['diverged']} of {first['runs']}", "")])
    return [*map(str.title, labels), *metrics.values(), "Diverged"], rows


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
    by_task = report.scores.groupby(["task", "algorithm"], sort=False)
    measures = {name: ("raw", name) for name in ("size", "mean", "std", "min", "max")}
    spread = by_task.agg(iqm=("raw", ranking.score), diverged=("diverged", "sum"), **measures)
    spread = spread.reset_index().sort_values(["task", "iqm"], ascending=[True, False])
    # What the summary leaves blank would flatter here too.
    for row in report.summary[report.summary["estimate"].isna()].itertuples():
        if row.metric in ("iqm", "mean"):
            own = (spread["algorithm"] == row.algorithm) & (spread["diverged"] > 0)
            spread.loc[own & ((spread["task"] == row.task) | (not row.task)), row.metric] = math.nan
    header, rows = aggregates(report)
    return render(
        "runs.html",
        pictures,
        report=report,
        header=header,
        labels=header.index("Algorithm") + 1,
        rows=rows,
        by_task=spread.to_dict("records"),
    )
