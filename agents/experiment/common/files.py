"""Encoding CSV and JSON with exact floats, and replacing files atomically."""

import contextlib
import csv
import io
import json
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from shoal.agents.experiment.common import parsing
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
    """Encodes rows as UTF-8 CSV. None and NaN are empty cells."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in rows)
    return text.getvalue().encode()


def table_as_csv(table: Any) -> bytes:
    """Encodes a DataFrame as `as_csv` does."""
    return as_csv([list(table.columns), *table.itertuples(index=False)])


def plain(value: Any) -> Any:
    """Converts a value to what JSON can hold: lists for tuples, and text for other objects."""
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if isinstance(value, str | int | float | None) else repr(value)


def from_plain(value: Any) -> Any:
    """The inverse of `plain`, for the value of a setting."""
    if isinstance(value, list):
        return tuple(map(from_plain, value))
    return float(value) if value in ("inf", "-inf", "nan") else value


def as_json(value: Any, indent: int | None = 1) -> bytes:
    """Encodes strict JSON, in which infinities and NaN are the texts "inf", "-inf" and "nan"."""
    return f"{json.dumps(plain(value), indent=indent)}\n".encode()


@contextlib.contextmanager
def naming(path: Path) -> Iterator[None]:
    """Adds a file's name to any `OSError`. That of a write to a full disk has none."""
    try:
        yield
    except OSError as error:
        error.filename = str(path)
        raise


def fsync(path: Path) -> None:
    """Waits until a file, or the names in a folder, would outlast a power cut."""
    # Some systems cannot open or sync a folder.
    with contextlib.suppress(OSError) if path.is_dir() else naming(path):
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def partial_path(path: Path) -> Path:
    """Returns the hidden name that a file or folder has while it is being written."""
    return path.with_name(f".{path.name}.partial")


def remove_partial(folder: Path) -> None:
    """Deletes the files that a killed process was in the middle of writing."""
    for path in folder.glob(partial_path(Path("*")).name):
        path.unlink()


def replace(path: Path, data: bytes | Iterable[bytes], sync: bool = True) -> None:
    """Replaces one of Shoal's own files atomically; with `sync`, even across a power cut."""
    new = partial_path(path)
    try:
        with naming(path), new.open("wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
        if sync:
            fsync(new)
        new.replace(path)
    finally:
        new.unlink(missing_ok=True)
    if sync:
        fsync(path.parent)


def check_folder(path: PathLike) -> Path:
    """Returns the path of a directory to write in. Raises `InputError` if it could not be one."""
    if not os.fspath(path):
        raise InputError("The name of the output directory is empty.")
    folder = Path(path).expanduser()
    nearest = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    if not nearest.is_dir():
        raise InputError(f"{nearest} is a file, where a directory is needed.")
    if not os.access(nearest, os.W_OK):
        raise InputError(f"{nearest} is read-only. Choose another place.")
    return folder
