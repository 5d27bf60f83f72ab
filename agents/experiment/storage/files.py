"""Writing files: never over a user's own, never half-way, and with exact floats."""

import contextlib
import csv
import io
import json
import math
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from shoal.agents.experiment import parsing
from shoal.blocks.errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return "" if math.isnan(value) else repr(float(value))
    if isinstance(value, str):
        # A spreadsheet would run this text as a formula. The apostrophe makes it text again.
        return f"'{value}" if value.startswith(_FORMULA_STARTS) else value
    return "" if value is None else parsing.text(value)


def as_csv(rows: Iterable[Sequence[Any]]) -> bytes:
    """Rows as UTF-8 CSV. None and NaN are empty cells."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode()


def table_as_csv(table: Any) -> bytes:
    """A DataFrame as `as_csv` writes it."""
    return as_csv([list(table.columns), *table.itertuples(index=False)])


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _strict(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def as_json(value: Any, indent: int | None = 1) -> bytes:
    """Strict JSON, in which infinities and NaN are the texts "inf", "-inf" and "nan"."""
    return f"{json.dumps(_strict(value), indent=indent, default=repr)}\n".encode()


def replace(path: Path, data: bytes) -> None:
    """Writes one of our own files, so that a reader sees all of the old or all of the new."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def check_folder(path: PathLike) -> Path:
    """The path of a directory to write in. Raises `InputError` if it could not be one."""
    if not os.fspath(path):
        raise InputError("The name of the output directory is empty.")
    folder = Path(path).expanduser()
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, where a directory is needed.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is read-only. Choose another place.")
    return folder


def check_new(path: PathLike) -> Path:
    """The path of a file that is yet to be written. Raises `InputError` if it is taken."""
    target = Path(path).expanduser()
    if target.exists():
        raise InputError(f"{target} already exists, and is not overwritten. Choose another name.")
    check_folder(target.parent)
    return target


def create(path: PathLike, data: bytes) -> None:
    """Writes a new file, and any folders that it needs. A failure leaves no part of it."""
    target = check_new(path)
    target.parent.mkdir(parents=True, exist_ok=True)
    file = target.open("xb")
    try:
        with file:
            file.write(data)
    except BaseException:
        with contextlib.suppress(OSError):
            target.unlink()
        raise
