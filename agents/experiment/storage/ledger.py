"""How far a group's runs have got for good: the point to which a resumed experiment goes back.

A run's row is its position in its group. Spans cover a group's rows in order, with no gaps.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple


class Span(NamedTuple):
    """Rows from `start` up to `stop`, which have all got equally far.

    Attributes:
      start: the first row.
      stop: the row after the last.
      step: the steps that they have trained for. Their logs and snapshots are whole up to here.
      evaluated: the step of their last snapshot whose evaluation is whole.
      checkpoint: the name of the folder that holds their state at `step`, if it was kept.
      sha256: the digest of that folder.
    """

    start: int
    stop: int
    step: int = 0
    evaluated: int = 0
    checkpoint: str | None = None
    sha256: str | None = None

    @property
    def rows(self) -> range:
        return range(self.start, self.stop)


def overlap(one: range, other: range) -> range:
    """The rows that are in both."""
    return range(max(one.start, other.start), min(one.stop, other.stop))


def within(spans: Sequence[Span], rows: range) -> list[Span]:
    """The spans, cut down to these rows."""
    common = ((span, overlap(span.rows, rows)) for span in spans)
    return [span._replace(start=part.start, stop=part.stop) for span, part in common if part]


def mark(spans: Sequence[Span], rows: range, **changes: Any) -> list[Span]:
    """The spans after a change to some rows. Neighbours that then agree are joined."""
    changed = [span._replace(**changes) for span in within(spans, rows)]
    before, after = range(rows.start), range(rows.stop, spans[-1].stop)
    joined = []
    every = [*within(spans, before), *changed, *within(spans, after)]
    for _, alike in itertools.groupby(every, lambda span: span[2:]):
        first, *rest = alike
        joined.append(first._replace(stop=rest[-1].stop) if rest else first)
    return joined


def waves(spans: Sequence[Span], last_step: int, size: int) -> list[range]:
    """The unfinished rows, at most `size` at a time. Only rows that are equally far share one."""
    found = []
    for (_, evaluated), alike in itertools.groupby(spans, lambda span: (span.step, span.evaluated)):
        level = list(alike)
        rows = range(level[0].start, level[-1].stop)
        if evaluated < last_step:
            found += [rows[i : i + size] for i in range(0, len(rows), size)]
    return found
