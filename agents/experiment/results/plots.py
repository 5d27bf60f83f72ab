"""The style that all figures share."""

import io
import math
import textwrap
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

# Paul Tol's and Okabe and Ito's colours, which stay apart under colour blindness.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#332288", "#777777")
_DASHES = ("-", "--", ":", "-.")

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
    # Users' labels are text, whatever dollar signs they hold.
    "text.parse_math": False,
    "text.usetex": False,
}


def context() -> Any:
    """Applies the style within a block. Plot and save inside it."""
    return matplotlib.rc_context(_RC)


def figure(width: float, height: float) -> Figure:
    """Makes a figure without pyplot, so that it needs no display and no closing."""
    return Figure((width, height), layout="constrained")


def color(index: int) -> str:
    return _COLORS[index % len(_COLORS)]


def line(index: int) -> dict[str, Any]:
    """Returns the colour and dashes of the nth series. Dashes keep tied series visible."""
    dashes = _DASHES[(index + index // len(_COLORS)) % len(_DASHES)]
    return {"color": color(index), "linestyle": dashes}


def wrap(label: str, width: int = 48) -> str:
    return textwrap.fill(label, width, break_on_hyphens=False)


def label_steps(axes: Any) -> None:
    """Makes the x axis one of environment steps."""
    axes.set_xlabel("Environment steps")
    axes.xaxis.set_major_formatter(EngFormatter(sep="", useMathText=False))
    axes.set_xlim(left=0)


def legend(fig: Figure, handles: list[Any], labels: list[str]) -> None:
    """Puts a legend under the plots, and makes the figure taller to hold it."""
    # matplotlib would hide a label that starts with an underscore.
    texts = [f" {wrap(label, 70)}" for label in labels]
    widest = max(len(row) for text in texts for row in text.splitlines())
    per_row = max(1, min(len(texts), int(fig.get_figwidth() / (0.068 * widest + 0.55))))
    tallest = max(text.count("\n") + 1 for text in texts)
    fig.set_figheight(fig.get_figheight() + 0.19 * tallest * math.ceil(len(texts) / per_row))
    fig.legend(handles, texts, loc="outside lower center", ncols=per_row)


def encode(fig: Figure, kind: str) -> bytes:
    """Encodes a figure as "png" or "pdf", with no date, so that equal figures are equal files."""
    buffer, metadata = io.BytesIO(), {"CreationDate": None} if kind == "pdf" else {}
    fig.savefig(buffer, format=kind, dpi=160, metadata=metadata)
    return buffer.getvalue()
