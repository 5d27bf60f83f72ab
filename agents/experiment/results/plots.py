"""The style that all figures share."""

import io
import math
import re
import textwrap
from collections.abc import Sequence
from typing import Any, TypeVar

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator

T = TypeVar("T")

# From Okabe and Ito's and Paul Tol's colours, which stay apart under colour blindness.
COLORS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9"),
    *("#332288", "#882255", "#999933", "#222222", "#EE3377", "#8C564B"),
)
# The look of the series that have no colour of their own.
BACKGROUND: dict[str, Any] = {"color": "#b5b5b5", "linestyle": "-", "linewidth": 0.6, "zorder": 1}
_DASHES = ("-", "--", ":", "-.")
_MAX_SERIES = 100
# A figure that is narrower, in inches, is for one column of a page, and has smaller text.
_NARROW = 5

_RC: Any = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    # Publishers refuse the default Type 3 fonts.
    "pdf.fonttype": 42,
    "svg.hashsalt": "shoal",
    # Users' labels are text, whatever dollar signs they hold.
    "text.parse_math": False,
    "text.usetex": False,
}
_RC_NARROW: Any = {"font.size": 7, "axes.titlesize": 7.5, "lines.linewidth": 1.1}


def context(width: float = math.inf) -> Any:
    """Applies the style within a block, for figures of some width. Plot inside it."""
    return matplotlib.rc_context(_RC | (_RC_NARROW if width < _NARROW else {}))


class _Figure(Figure):
    """Keeps its style when it is saved: matplotlib reads fonts and makes ticks only then."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with context(self.get_figwidth()):
            super().savefig(*arguments, **options)


def figure(width: float, height: float) -> Figure:
    """Makes a figure without pyplot, so that it needs no display and no closing."""
    return _Figure((width, height), layout="constrained")


def spread(ranked: Sequence[T], kept: int = 0) -> list[T]:
    """Thins out more series than can be drawn, evenly from the first `kept` on to the very last."""
    if len(ranked) <= _MAX_SERIES:
        return list(ranked)
    places = np.linspace(kept, len(ranked) - 1, _MAX_SERIES - kept).round().astype(int)
    return [*ranked[:kept], *(ranked[i] for i in places)]


def color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def line(index: int) -> dict[str, Any]:
    """Returns the colour and dashes of the nth series. Dashes keep tied series visible."""
    dashes = _DASHES[(index + index // len(COLORS)) % len(_DASHES)]
    return {"color": color(index), "linestyle": dashes}


def wrap(label: str, width: int = 48) -> str:
    """Breaks a label into lines, but not within a remark in square brackets."""
    joined = re.sub(r"\[.*?\]", lambda remark: remark[0].replace(" ", "\0"), label)
    return textwrap.fill(joined, width, break_on_hyphens=False).replace("\0", " ")


def label_steps(axes: Any, ticks: int = 6) -> None:
    """Makes the x axis one of environment steps."""
    axes.set_xlabel("Environment steps")
    axes.xaxis.set_major_locator(MaxNLocator(ticks, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axes.xaxis.set_major_formatter(EngFormatter(sep="", useMathText=False))
    axes.set_xlim(0, max(axes.get_xlim()[1], 1))


def explain_if_empty(axes: Any, why: str, steps: float) -> None:
    """Writes a reason in a panel of steps that has nothing to show."""
    if not any(np.isfinite(np.asarray(line.get_ydata(), float)).any() for line in axes.lines):
        axes.text(0.5, 0.5, wrap(why, 36), ha="center", va="center", transform=axes.transAxes)
        axes.set_xlim(0, max(steps, 1))
        axes.grid(False)


def legend(fig: Figure, looks: Sequence[dict[str, Any]], labels: Sequence[str]) -> None:
    """Puts a legend of lines under the plots, and makes the figure taller to hold it."""
    scale = matplotlib.rcParams["font.size"] / 9
    per_inch = 1 / (0.068 * scale)
    # matplotlib would hide a label that starts with an underscore.
    texts = [
        f" {wrap(label, min(70, int((fig.get_figwidth() - 0.7) * per_inch)))}" for label in labels
    ]
    widest = max(len(row) for text in texts for row in text.splitlines())
    per_row = max(1, min(len(texts), int(fig.get_figwidth() / (widest / per_inch + 0.65 * scale))))
    rows = max(text.count("\n") + 1 for text in texts) * math.ceil(len(texts) / per_row)
    fig.set_figheight(fig.get_figheight() + 0.19 * scale * rows)
    handles = [Line2D([], [], **look) for look in looks]
    fig.legend(handles, texts, loc="outside lower center", ncols=per_row)


def encode(fig: Figure, kind: str) -> bytes:
    """Encodes a figure as "png", "pdf" or "svg", with no date, so that equal figures are equal."""
    metadata = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}.get(kind, {})
    dpi = 160 if fig.get_figwidth() >= _NARROW else 300
    fig.savefig(buffer := io.BytesIO(), format=kind, dpi=dpi, metadata=metadata)
    return buffer.getvalue()
