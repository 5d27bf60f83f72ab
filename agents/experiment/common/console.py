"""What is shown in a terminal: tables, listings and progress."""

import math
import shutil
import sys
import textwrap
import time
from collections.abc import Mapping, Sequence
from typing import Any

import humanize
import tabulate
import tqdm

SECONDS_BETWEEN_LINES = 10


def say(text: str) -> None:
    """Prints a line on standard error."""
    print(text, file=sys.stderr, flush=True)


def counted(number: int, noun: str) -> str:
    """Returns text such as "1 run" or "1,024 runs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_size(num_bytes: float) -> str:
    """Returns text such as "1.5 GiB"."""
    return humanize.naturalsize(num_bytes, binary=True)


def format_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Aligns rows under a header. Floats get five significant digits, and text stays as it is."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return "-" if math.isnan(value) else f"{value:.5g}"
        return str(value)

    cells = [header, *([cell(value) for value in row] for row in rows)]
    return tabulate.tabulate(cells, tablefmt="plain", stralign="right", disable_numparse=True)


def format_listing(title: str, lines: Mapping[str, str]) -> str:
    """Puts a title over named lines, and leaves out the empty ones."""
    wrapper = textwrap.TextWrapper(
        100, "", " " * 14, break_long_words=False, break_on_hyphens=False
    )
    body = (wrapper.fill(f"  {name:<12}{text}") for name, text in lines.items() if text)
    return "\n".join([title, *body])


class Progress:
    """A bar on a terminal, and otherwise a plain line every few seconds."""

    def __init__(self, total_steps: int, verbose: bool) -> None:
        self._total, self._verbose = total_steps, verbose
        self._done, self._trained, self._seconds, self._last_line = 0, 0, 0.0, -math.inf
        self.eval_return: float | None = None  # The mean of the latest evaluation.
        size = shutil.get_terminal_size()
        self._bar = tqdm.tqdm(
            total=total_steps,
            delay=1e-9,  # Nothing is shown until there is something to say.
            disable=not (verbose and sys.stderr.isatty()),
            bar_format="{percentage:3.0f}% |{bar}| {desc}",
            # Left to itself, tqdm shows nothing on a terminal that reports no size.
            ncols=size.columns - 1,
            nrows=size.lines,
            leave=False,
        )

    def say(self, text: str) -> None:
        """Says what is happening while no steps are being taken."""
        if not self._bar.disable:
            self._bar.set_description_str(text)
        elif self._verbose:
            say(text)

    def advance(self, steps: int, seconds: float, mean_return: float) -> None:
        """Records that `steps`, summed over runs, took `seconds`."""
        self._done, self._trained = self._done + steps, self._trained + steps
        self._seconds += seconds
        rate = self._trained / max(self._seconds, 1e-9)
        left = tqdm.tqdm.format_interval((self._total - self._done) / rate)
        current = "none yet" if math.isnan(mean_return) else f"{mean_return:.4g}"
        text = f"{self._done:,} steps, {rate:,.0f} steps/s, {left} left, return {current}"
        text += "" if self.eval_return is None else f", evaluation {self.eval_return:.4g}"
        now = time.monotonic()
        if not self._bar.disable:
            self._bar.set_description_str(text, refresh=False)
            self._bar.update(self._done - self._bar.n)
        elif now - self._last_line >= SECONDS_BETWEEN_LINES or self._done == self._total:
            self._last_line = now
            self.say(f"{100 * self._done // self._total:3d}% {text}")

    def skip(self, steps: int) -> None:
        """Records steps that will not be taken."""
        self._done += steps

    def close(self) -> None:
        self._bar.close()
