"""Reading the tables and text files that users bring."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from shoal.agents.experiment.common.files import PathLike
from shoal.blocks.errors import InputError, did_you_mean

MAX_CHARACTERS = 256 * 2**20
MAX_ROWS = 2_000_000
_HEADER_WITHIN = 50

_SPACES = re.compile(r"(?<=\d)[ \u00a0\u202f'](?=\d{3}\b)")
_TAIL = r"(?:[eE][-+]?\d+)?"
# A number in each convention, keyed by its decimal mark. "1,000" and "1.000" fit both.
_NUMBER = {
    ".": re.compile(rf"[-+]?(?:\d*|[1-9]\d{{0,2}}(?:,\d{{3}})+)(?:\.\d+)?{_TAIL}"),
    ",": re.compile(rf"[-+]?(?:\d*|[1-9]\d{{0,2}}(?:\.\d{{3}})+)(?:,\d+)?{_TAIL}"),
}

Names = Collection[str]


class Row(NamedTuple):
    """A row's place, for messages, and its cells by column. Empty cells are left out."""

    where: str
    cells: dict[str, str]


class Part(NamedTuple):
    """A header's place and titles, and the place and cells of each row under it."""

    where: str
    titles: Sequence[str]
    records: list[tuple[str, Sequence[str]]]
    delimiter: str = ","


def read_text(path: PathLike) -> str:
    """Reads a text file in UTF-8."""
    try:
        with Path(path).expanduser().open(encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if re.search("[\0\udc80-\udcff]", text):  # A NUL, or a byte that could not be decoded.
        advice = "Save it as UTF-8; from a spreadsheet, as CSV UTF-8."
        raise InputError(f"{path} is not UTF-8 text. {advice}")
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"{path} is longer than the limit of {MAX_CHARACTERS:,} characters.")
    return text


def fold(title: str) -> str:
    """Returns a column's title in lower case, with `_` for spaces and hyphens."""
    return re.sub(r"[\s-]+", "_", title.strip().casefold())


def _names(record: Sequence[str]) -> set[str]:
    return {fold(cell) for cell in record if cell}


def _numbers(record: Sequence[str]) -> int:
    """Counts the cells that are numbers."""
    return sum(any(form.fullmatch(cell) for form in _NUMBER.values()) for cell in record if cell)


def _records(text: str, delimiter: str) -> Iterator[tuple[int, tuple[str, ...]]]:
    """Yields the line number and the cells of each record that is not empty."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    stripped = (tuple(map(str.strip, record)) for record in reader)
    return ((reader.line_num, record) for record in stripped if any(record))


def _likeliest_header(text: str, known: Names) -> tuple[str, int]:
    """Returns the delimiter and the index of the record that names most known columns."""
    best, found = (0, 0), (",", 0)
    for delimiter in ",;\t":
        first = itertools.islice(_records(text, delimiter), _HEADER_WITHIN)
        for index, (_, record) in enumerate(first):
            names = _names(record)
            # Among rows with no known name, the widest with no number is the misspelt header.
            quality = (sum(name in known for name in names), len(names))
            if quality > best and (quality[0] or not _numbers(record)):
                best, found = quality, (delimiter, index)
    return found


def _check_title(above: Sequence[tuple[str, Sequence[str]]], header: Part) -> None:
    """Raises `InputError` if the lines above the header, which are skipped, look like rows."""
    with_numbers = [(where, record) for where, record in above if _numbers(record)]
    for where, record in with_numbers:
        filled, wide = sum(map(bool, record)), min(len(_names(header.titles)), 3)
        if filled >= wide or _numbers(record) == filled or len(with_numbers) > 1:
            raise InputError(
                f"{where} looks like a row, but the first header is at {header.where}. Give it a "
                "header with the right names, or delete it."
            )


def _begins_a_part(record: Sequence[str], current: Part, where: str) -> bool:
    """Whether a record with a header's names is one, and not a row with such a word in it."""
    shared = _names(record) & _names(current.titles)
    # A lone word may well be a value: a setting's choice can be another setting's name.
    only_words = len(_names(record)) > 1 and not _numbers(record)
    if not (len(shared) > 1 or only_words or fold(record[0]) in shared):
        return False
    width = len(current.titles)
    if len(record) > width and _numbers(record[:width]) and not _names(record[:width]) & shared:
        raise InputError(f"{where} has a row and then a header. Put a line break between them.")
    return True


def parts(
    path: PathLike, known: Names, is_header: Callable[..., bool], max_rows: int = MAX_ROWS
) -> list[Part]:
    """Splits a table into its parts, each under a header, as `cat` makes them from several files.

    Cells are split by commas, semicolons or tabs. Titles above a header, and empty rows, are
    skipped. `known` has the folded names that a header may have, and `is_header` says whether some
    make one. If no record is a header, the likeliest is taken, for the caller to say what it lacks.
    """
    # Each of the files that were joined may have begun with a byte-order mark.
    text = read_text(path).replace("\ufeff", "")
    try:
        delimiter, start = _likeliest_header(text, known)
        some = itertools.islice(_records(text, delimiter), start + max_rows + 2)
        records = [(f"{path}, line {line}", record) for line, record in some]
    except csv.Error as error:
        raise InputError(f"{path} cannot be read as a table: {error}.") from None
    if not records:
        raise InputError(f"{path} is empty.")
    if len(records) > start + max_rows + 1:
        raise InputError(f"{path} has more than the limit of {max_rows:,} rows.")

    start = next((i for i in range(start) if is_header(_names(records[i][1]))), start)
    found = [Part(*records[start], [], delimiter)]
    _check_title(records[:start], found[0])
    for where, record in records[start + 1 :]:
        current, rows = found[-1], found[-1].records
        if is_header(_names(record)) and _begins_a_part(record, current, where):
            while rows and len(rows[-1][1]) < len(current.titles) and not _numbers(rows[-1][1]):
                rows.pop()  # The next part's title.
            found.append(Part(where, record, [], delimiter))
        else:
            rows.append((where, record))
    if not any(part.records for part in found):
        raise InputError(f"{path} has a header and no rows.")
    return [part for part in found if part.records]


def _normalize_numbers(rows: list[Row], numeric: Names, whole: Names, delimiter: str) -> None:
    """Rewrites numbers as Python reads them. Raises `InputError` for one with two readings."""
    readings, decimal, grouping = [], set(), set()
    for row in rows:
        for name in (name for name in row.cells if name in numeric):
            cell = _SPACES.sub("", row.cells[name]).replace("\u2212", "-")
            if marks := [mark for mark, form in _NUMBER.items() if form.fullmatch(cell)]:
                readings.append((row, name, cell, marks))
            if len(marks) == 1:
                decimal.update(marks)
                grouping.update({".", ","} & set(cell) - set(marks))
    # What is usual where commas split the cells needs less proof.
    usual = delimiter == "," and decimal == {"."}
    for row, name, cell, marks in readings:
        if len(marks) == 2 and (used := {".", ","} & set(cell)):
            if decimal == used or (not decimal and used == {"."} and delimiter != ";"):
                marks = list(used)
            elif usual or ((grouping == used or name in whole) and len(decimal) == 1):
                marks = list(decimal)
            else:
                raise InputError(
                    f"{row.where}: {name} = {cell} could have a decimal mark or a thousands "
                    "separator. Write all numbers with a decimal point, and with no separators."
                )
        row.cells[name] = (
            cell.replace(",", "") if marks[0] == "." else cell.replace(".", "").replace(",", ".")
        )


def name_cells(
    part: Part, header: Sequence[str | None], numeric: Names, whole: Names = ()
) -> list[Row]:
    """Returns a part's rows. `header` names each of its columns, or has None to skip one.

    The `numeric` columns may have decimal commas, and the `whole` ones among them hold counts.
    """
    titles, named = part.titles, []
    for column in (column for column in header if column and header.count(column) > 1):
        raise InputError(f"{part.where} has the column {column!r} twice.")
    for where, record in part.records:
        untitled = [cell for i, cell in enumerate(record) if i >= len(titles) or not titles[i]]
        # pandas writes its index under an empty title.
        if any(untitled if titles[0] else untitled[1:]):
            raise InputError(
                f"{where} has more cells than the header has names. A cell with "
                f"{part.delimiter!r} in it, such as a number with a decimal comma, needs quotes."
            )
        if any(titles[len(record) :]):
            raise InputError(
                f"{where} has {len(record)} cells, and the header has {len(titles)}, split by "
                f"{part.delimiter!r}."
            )
        cells = zip(header, record, strict=False)
        named.append(Row(where, {column: cell for column, cell in cells if column and cell}))
    _normalize_numbers(named, numeric, whole, part.delimiter)
    return named


def read(
    path: PathLike, columns: Names, numeric: Names = (), max_rows: int = MAX_ROWS
) -> list[Row]:
    """Reads the rows of all the `parts` of a table.

    A header may have any of the `columns`, in any letter case and with spaces for `_`.
    """
    known, table = {fold(name): name for name in columns}, []
    for part in parts(path, known, lambda names: names <= known.keys(), max_rows):
        for title in (title for title in part.titles if title and fold(title) not in known):
            raise InputError(f"{path}: unknown column {title!r}. {did_you_mean(title, columns)}")
        table += name_cells(part, [known.get(fold(title)) for title in part.titles], numeric)
    return table
