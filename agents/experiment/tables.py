"""Reading the tables and text files that users bring, however they were saved."""

import codecs
import csv
import io
import itertools
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from shoal.blocks.errors import InputError, did_you_mean

MAX_BYTES = 256 * 2**20
MAX_ROWS = 2_000_000
_HEADER_WITHIN = 50

_SPACES = re.compile(r"(?<=\d)[ \u00a0\u202f'](?=\d{3}\b)")
_TAIL = r"(?:[eE][-+]?\d+)?"
# A number in each convention, keyed by its decimal mark. "1,000" and "1.000" fit both.
_NUMBER = {
    ".": re.compile(rf"[-+]?(?:\d*|[1-9]\d{{0,2}}(?:,\d{{3}})+)(?:\.\d+)?{_TAIL}"),
    ",": re.compile(rf"[-+]?(?:\d*|[1-9]\d{{0,2}}(?:\.\d{{3}})+)(?:,\d+)?{_TAIL}"),
}


class Row(NamedTuple):
    """A row's place, for messages, and its cells by column. Empty cells are left out."""

    where: str
    cells: dict[str, str]


def read_text(path: str | os.PathLike[str]) -> str:
    """A text file in UTF-8, in UTF-16 with a byte-order mark, or in Windows-1252."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES // 2**20} MiB.")
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ("utf-16",) if wide else ("utf-8-sig", "cp1252"):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise InputError(f"{path} is not a text file. If it is a spreadsheet, save it as CSV.")


def _fold(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def _records(text: str, delimiter: str) -> Any:
    lines = io.StringIO(text, newline="")
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _find_header(text: str, known: Collection[str]) -> tuple[str, int]:
    """The delimiter, and the index of the record, under which most known columns are named."""
    best, found = (0, 0), (",", 0)
    for delimiter in ",;\t":
        for index, record in zip(range(_HEADER_WITHIN), _records(text, delimiter), strict=False):
            names = [_fold(cell) for cell in record if cell.strip()]
            # Among rows with no known name, the widest is most likely the misspelt header.
            merit = (sum(name in known for name in names), len(names))
            if merit > best and not any(_NUMBER["."].fullmatch(name) for name in names):
                best, found = merit, (delimiter, index)
    return found


def _with_decimal_points(rows: list[Row], numeric: Collection[str], delimiter: str) -> None:
    """Rewrites numbers as Python reads them, by the one convention that the whole table fits."""
    readings = []
    for row in rows:
        for name in row.cells.keys() & numeric:
            cell = _SPACES.sub("", row.cells[name]).replace("\u2212", "-")
            marks = {mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell)}
            if marks:
                readings.append((row, name, cell, marks))
    proven = {mark for *_, marks in readings if len(marks) == 1 for mark in marks}
    for row, name, cell, marks in readings:
        if len(marks) == 2 and len(proven) == 1:
            marks = proven
        elif len(marks) == 2 and ("," in cell or ("." in cell and delimiter == ";")):
            raise InputError(
                f"{row.where}: {name} = {cell} could have a decimal mark or a thousands separator. "
                "Write numbers with a decimal point, and with no separators."
            )
        point = "." in marks
        row.cells[name] = (
            cell.replace(",", "") if point else cell.replace(".", "").replace(",", ".")
        )


def read(
    path: str | os.PathLike[str],
    columns: Collection[str],
    *,
    required: Collection[str] = (),
    numeric: Collection[str] = (),
    ignore_others: bool = False,
    max_rows: int = MAX_ROWS,
) -> list[Row]:
    """The rows of a table whose cells are split by commas, semicolons or tabs.

    Args:
      path: the file. Titles above the header, and empty rows, are skipped.
      columns: the names that the header may have, in any letter case and with spaces for `_`.
      required: those that it must have.
      numeric: those that hold numbers, which may have decimal commas.
      ignore_others: whether a column of another name is skipped, in place of being refused.
      max_rows: the most rows that it may have.
    """
    text, known = read_text(path), {_fold(name): name for name in columns}
    try:
        delimiter, start = _find_header(text, known)
        reader = _records(text, delimiter)
        stripped = (tuple(map(str.strip, one)) for one in itertools.islice(reader, start, None))
        filled = ((reader.line_num, record) for record in stripped if any(record))
        records = list(itertools.islice(filled, max_rows + 2))
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as a table: {error}.") from None
    if not records:
        raise InputError(f"{path} is empty.")
    if len(records) > max_rows + 1:
        raise InputError(f"{path} has more than the limit of {max_rows:,} rows.")

    titles = records[0][1]
    header = [known.get(_fold(title)) for title in titles]
    for name in required:
        if name not in header:
            raise InputError(
                f"{path} has no column {name!r}. It needs {', '.join(required)}, and it has "
                f"{', '.join(filter(None, titles))}."
            )
    for title, column in zip(titles, header, strict=True):
        if title and column is None and not ignore_others:
            raise InputError(f"{path}: unknown column {title!r}. {did_you_mean(title, columns)}")
        if column and header.count(column) > 1:
            raise InputError(f"{path} has the column {column!r} twice.")

    rows = []
    for line, record in records[1:]:
        if record == titles:
            continue
        where = f"{path}, line {line}"
        untitled = [cell for i, cell in enumerate(record) if i >= len(titles) or not titles[i]]
        # pandas writes its index under an empty title.
        if any(untitled if titles[0] else untitled[1:]):
            raise InputError(
                f"{where} has more cells than the header has names. A cell with "
                f"{delimiter!r} in it, such as a number with a decimal comma, needs quotes."
            )
        if len(record) < len(titles) and any(titles[len(record) :]):
            raise InputError(f"{where} has {len(record)} cells, and the header has {len(titles)}.")
        cells = zip(header, record, strict=False)
        rows.append(Row(where, {column: cell for column, cell in cells if column and cell}))
    if not rows:
        raise InputError(f"{path} has a header and no rows.")
    _with_decimal_points(rows, numeric, delimiter)
    return rows
