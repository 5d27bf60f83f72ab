"""What is shown on standard error while runs train."""

import math
import shutil
import sys
import time
from collections.abc import Iterable, Sequence
from typing import TypeVar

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
