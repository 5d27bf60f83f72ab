"""What is shown on standard error while runs train."""

import math
import shutil
import sys
import textwrap
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import tqdm

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 10


def say(text: str) -> None:
    """Prints a line on standard error."""
    print(text, file=sys.stderr, flush=True)


def slowly(items: Sequence[T], what: str, shown: bool) -> Iterable[T]:
    """The items, with a bar on a terminal if going through them takes a while."""
    return tqdm.tqdm(items, what, leave=False, delay=5, disable=None if shown else True)


class Progress:
    """A bar on a terminal, and otherwise a plain line every few seconds."""

    def __init__(self, total_steps: int, shown: bool) -> None:
        self._total, self._shown = total_steps, shown
        self._done, self._trained, self._seconds, self._last_line = 0, 0, 0.0, -math.inf
        size = shutil.get_terminal_size()
        self._bar = tqdm.tqdm(
            total=total_steps,
            delay=1e-9,  # Nothing is drawn until there is something to say.
            disable=not (shown and sys.stderr.isatty()),
            bar_format="{percentage:3.0f}% |{bar}| {desc}",
            # Left to itself, tqdm draws nothing on a terminal that reports no size.
            ncols=size.columns - 1,
            nrows=size.lines,
            leave=False,
        )

    def say(self, text: str) -> None:
        """Says what is going on while no steps are being taken."""
        if not self._bar.disable:
            self._bar.set_description_str(text)
        elif self._shown:
            say(text)

    def advance(self, steps: int, seconds: float, mean_return: float) -> None:
        """Notes that `steps`, summed over runs, took `seconds`."""
        self._done, self._trained = self._done + steps, self._trained + steps
        self._seconds += seconds
        rate = self._trained / max(self._seconds, 1e-9)
        left = tqdm.tqdm.format_interval((self._total - self._done) / rate)
        current = "none yet" if math.isnan(mean_return) else f"{mean_return:.4g}"
        text = f"{self._done:,} steps, {rate:,.0f} steps/s, {left} left, return {current}"
        now = time.monotonic()
        if not self._bar.disable:
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(self._done - self._bar.n)
        elif now - self._last_line >= SECONDS_BETWEEN_LINES or self._done == self._total:
            self._last_line = now
            self.say(f"{100 * self._done // self._total:3d}% {text}")

    def skip(self, steps: int) -> None:
        """Notes steps that will not be taken."""
        self._done += steps

    def close(self) -> None:
        self._bar.close()


def counted(number: int, noun: str) -> str:
    """Such as "1 run" or "1,024 runs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """A table of aligned text. Floats get five significant digits."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return "-" if math.isnan(value) else f"{value:.5g}"
        return str(value)

    cells = [header, *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)


def format_listing(title: str, lines: dict[str, str]) -> str:
    """A title over named lines, less the empty ones."""
    body = (
        textwrap.fill(
            text,
            100,
            initial_indent=f"  {name:<12}",
            subsequent_indent=" " * 14,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for name, text in lines.items()
        if text
    )
    return "\n".join([title, *body])


class Record(NamedTuple):
    """One run's metrics at one step.

    Attributes:
      run: its number in runs.csv.
      seed: its seed.
      step: the environment steps that it had taken.
      settings: all of its settings, by name.
      metrics: a row of train.csv less `run` and `step`; or `eval_return` and `eval_length`, the
        means of an evaluation. Missing values are left out.
    """

    run: int
    seed: int
    step: int
    settings: dict[str, Any]
    metrics: dict[str, float]


Callback: TypeAlias = Callable[[list[Record]], object]
