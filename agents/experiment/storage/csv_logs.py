"""train.csv and eval.csv: tables that grow by whole rows, and can go back to a checkpoint."""

import contextlib
import csv
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shoal.agents.experiment.common import files
from shoal.blocks.errors import InputError

_ROWS_AT_ONCE = 4096


def warn_if_short(path: Path, found: int, written: int) -> None:
    """Warns if a log has fewer rows than the manifest says were written to it."""
    if found < written:
        warnings.warn(
            f"{path} has {found:,} of the {written:,} rows that were written to it. It has been "
            "cut short or edited, and results from it are incomplete.",
            stacklevel=2,
        )


class CsvLog:
    """A CSV file whose first two columns are `run` and `step`.

    Attributes:
      path: where it is.
      columns: its header.
      count: the rows written to it by the calls of `append` that have ended.
    """

    def __init__(self, path: Path, columns: Sequence[str], count: int = 0) -> None:
        self.path, self.columns, self.count = path, tuple(columns), count

    def _lines(self) -> Iterator[bytes]:
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            yield from file

    def append(self, rows: Iterable[Sequence[Any]]) -> None:
        """Adds all of the rows or, if anything is raised meanwhile, none of them."""
        size, added, remaining = self.path.stat().st_size, 0, iter(rows)
        try:
            while some := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
                with files.naming(self.path), self.path.open("ab") as file:
                    file.write(files.as_csv(some))
                added += len(some)
        except BaseException:
            with contextlib.suppress(OSError):
                os.truncate(self.path, size)
            raise
        self.count += added

    def append_by_name(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """As `append`, for rows with the same keys. A new key becomes a new column."""
        if new := [name for name in (rows[0] if rows else ()) if name not in self.columns]:
            self.columns += tuple(new)
            old = itertools.islice(self._lines(), 1, None)
            wider = (line.rstrip(b"\r\n") + b"," * len(new) + b"\n" for line in old)
            files.replace(self.path, itertools.chain([files.as_csv([self.columns])], wider))
        self.append([*map(row.get, self.columns)] for row in rows)

    def keep_added_columns(self) -> None:
        """Takes on any columns that `append_by_name` added to the file earlier."""
        header = next(csv.reader(line.decode(errors="replace") for line in self._lines()), [])
        self.columns += tuple(header[len(self.columns) :])

    def roll_back(self, last_steps: Mapping[int, int]) -> None:
        """Keeps each run's rows up to its last step. A file that is not there is created."""
        header, written = files.as_csv([self.columns]), self.count
        kept = found = 0

        def lines(old: Iterator[bytes]) -> Iterator[bytes]:
            nonlocal kept, found
            first = next(old, header).decode("utf-8-sig", "replace").rstrip()
            if first != header.decode().rstrip():
                raise InputError(
                    f"{self.path} has the columns {first:.200}, and this agent now logs "
                    f"{header.decode().rstrip()}. Put the file, or the agent, back as it was."
                )
            yield header
            for found, line in enumerate(old, start=1):
                is_committed = _is_committed(line, last_steps)
                # What came after the last checkpoint may have been torn by the kill.
                if is_committed is None and found <= written:
                    raise InputError(f"{self.path} is damaged at line {found + 1}.")
                if is_committed:
                    kept += 1
                    yield line

        files.replace(self.path, lines(self._lines()))
        warn_if_short(self.path, found, written)
        self.count = kept + max(written - found, 0)  # Rows that were lost stay counted.


def _is_committed(line: bytes, last_steps: Mapping[int, int]) -> bool | None:
    """Whether a row is from its run's last step or before; or None, if it is not a whole row."""
    try:
        run, step, _ = line.split(b",", 2)
        return int(step) <= last_steps[int(run)] if line.endswith(b"\n") else None
    except (ValueError, KeyError):
        return None
