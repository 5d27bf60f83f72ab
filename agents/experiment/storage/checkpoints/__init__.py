"""The whole state of some of a group's runs, as a folder that Orbax writes.

Orbax copies what it is given, so a state goes to it in pieces of a bounded size. Rows are stored
with no trace of the devices that they were on, and any of them can be read without the rest.
Large arrays are stored beside the pieces, as `segments`.
"""

import contextlib
import hashlib
import logging
import math
import os
import re
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from shoal.agents.experiment.common import files, pytrees
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.storage import schema
from shoal.agents.experiment.storage.checkpoints import segments
from shoal.blocks.errors import InputError

FOLDER = "checkpoint"
NAME = re.compile(r"group-[0-9]+\.step-[0-9]+\.rows-[0-9]+-[0-9]+|paused-[0-9a-f]+")

# When one of Orbax's writes fails, the others continue, and would put back a deleted folder.
_SECONDS_TO_SETTLE = 1.0
_ONE_AT_A_TIME = threading.Lock()
_PLAIN = re.compile(r"[\w .,=/-]*")
_CONTENTS = "contents.json"
_SCHEMA = schema.keys(
    arrays=schema.list_of(name=str, shape=list[int], dtype=str),
    stretches=schema.list_of(start=int, stop=int, pieces=int),
)

# The arrays that version 1 lacks, and which start at zero, by the array whose shape each has.
_SINCE_VERSION_2 = {"collector/lanes/episode_return": "collector/lanes/return_remainder"}


def name_for(group: int, step: int, rows: range) -> str:
    return f"group-{group}.step-{step}.rows-{rows[0]}-{rows[-1]}"


def _orbax() -> Any:
    # Imported here so that `--help` and refusals do not wait for it.
    import orbax.checkpoint

    return orbax.checkpoint


def _checkpointer() -> Any:
    """One that waits for no other process. Only the first saves, and any may read a parent."""
    orbax, this = _orbax(), jax.process_index()
    options = orbax.options.MultiprocessingOptions(primary_host=this, active_processes={this})
    alone = {"multiprocessing_options": options}
    return orbax.Checkpointer(orbax.PyTreeCheckpointHandler(use_ocdbt=True, **alone), **alone)


def _piece(folder: Path, rows: range, number: int) -> Path:
    return folder.resolve() / f"rows-{rows[0]}-{rows[-1]}.piece-{number}"


def _cut(arrays: Arrays, number: int, pieces: int) -> Arrays:
    """Views of one of some equal shares of every row's elements. Orbax refuses empty arrays."""
    views = {}
    for index, array in enumerate(arrays.values()):
        size = math.prod(array.shape[1:])
        start, stop = size * number // pieces, size * (number + 1) // pieces
        if start < stop:
            views[str(index)] = array.reshape(len(array), size)[:, start:stop]
    return views


def _digest(folder: Path, is_new: bool = False) -> str:
    """The segments of a new folder have just been hashed, for their names."""
    total = hashlib.sha256()
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    # File managers and NFS leave hidden files of their own.
    for name in sorted(path.as_posix() for path in paths if not path.name.startswith(".")):
        if is_new and name.startswith(segments.FOLDER):
            digest = bytes.fromhex(Path(name).name)
        else:
            with (folder / name).open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").digest()
        total.update(os.fsencode(name) + digest)
    return total.hexdigest()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Orbax logs each step, and each failure from several threads. Errors are still raised."""
    with _ONE_AT_A_TIME:
        logger, sink, hook = logging.getLogger("absl"), logging.NullHandler(), sys.unraisablehook
        was_disabled, logger.disabled, sys.unraisablehook = logger.disabled, True, lambda _: None
        # Finding no handler, absl would set the program's logging up for it.
        logging.root.addHandler(sink)
        try:
            yield
        finally:
            logging.root.removeHandler(sink)
            logger.disabled, sys.unraisablehook = was_disabled, hook


@contextlib.contextmanager
def _plainly_named(path: Path) -> Iterator[Path]:
    """The path, or a link to it. Orbax reads one as a pattern, and under [x] it saves nothing."""
    if _PLAIN.fullmatch("/".join(path.parts[1:])):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "link").symlink_to(path.parent, target_is_directory=True)
        yield Path(folder, "link", path.name)


@_quiet()
def _save(path: Path, arrays: Arrays) -> None:
    try:
        with _plainly_named(path) as plain:
            _checkpointer().save(plain, arrays)
    except (OSError, ValueError):
        time.sleep(_SECONDS_TO_SETTLE)
        # TensorStore, under Orbax, has no errno. A plain write of this size shows any that applies.
        with files.naming(path.parents[1]), tempfile.TemporaryFile(dir=path.parent) as probe:
            probe.write(bytes(pytrees.num_bytes(arrays)))
            probe.flush()
        raise


@_quiet()
def _load(path: Path, names: Iterable[str]) -> Arrays:
    as_numpy = dict.fromkeys(names, _orbax().RestoreArgs(restore_type=np.ndarray))
    with _plainly_named(path) as plain:
        return _checkpointer().restore(plain, restore_args=as_numpy)


def write(folder: Path, start: int, states: Iterable[Arrays]) -> str:
    """Saves the state of each row from `start` on, whole or not at all. Returns its digest."""
    partial, parts = files.partial_path(folder), []
    earlier = [path for path in folder.parent.glob("*") if (path / segments.FOLDER).is_dir()]
    try:
        partial.mkdir(parents=True)
        for rows, arrays in pytrees.stack_in_pieces(start, states):
            large = {
                name: [segments.write(partial, x, earlier) for x in array]
                for name, array in arrays.items()
                if array[0].nbytes >= segments.MIN_BYTES
            }
            small = {name: x for name, x in arrays.items() if name not in large}
            pieces = math.ceil(pytrees.num_bytes(small) / pytrees.PIECE_BYTES)
            for number in range(pieces):
                _save(_piece(partial, rows, number), _cut(small, number, pieces))
            part = {"start": rows.start, "stop": rows.stop, "pieces": pieces}
            parts.append(part | ({"segments": large} if large else {}))
        shapes = [
            {"name": n, "shape": x.shape[1:], "dtype": str(x.dtype)} for n, x in arrays.items()
        ]
        contents = {"format_version": schema.FORMAT_VERSION, "arrays": shapes, "stretches": parts}
        files.replace(partial / _CONTENTS, files.as_json(contents))
        # Orbax writes the absolute path in these marks, and run directories get passed around.
        for mark in partial.glob("*/commit_success.txt"):
            mark.write_bytes(b"")
        for path in (*partial.rglob("*"), partial):
            files.fsync(path)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    files.fsync(folder.parent)
    return _digest(folder, is_new=True)


def _contents(folder: Path) -> dict[str, Any]:
    path = folder / _CONTENTS
    return schema.read(path.read_bytes(), _SCHEMA, path, "a checkpoint")


def _zeros(contents: Mapping[str, Any], *leading: int) -> Arrays:
    """Returns zeros like the saved arrays, and like any that version 1 lacks."""
    arrays = {a["name"]: np.zeros((*leading, *a["shape"]), a["dtype"]) for a in contents["arrays"]}
    for old, new in _SINCE_VERSION_2.items():
        if contents["format_version"] == 1 and old in arrays:
            arrays[new] = np.zeros_like(arrays[old])
    return arrays


def check_digest(folder: Path, sha256: str | None, remedy: str) -> None:
    """Raises `InputError` unless a folder is as it was written."""
    if _digest(folder) != sha256:
        raise InputError(
            f"The checkpoint {folder} is damaged, or belongs to another experiment. Nothing was "
            f"changed. {remedy}"
        )


def verify(folder: Path, sha256: str | None, like: Mapping[str, Any], remedy: str) -> None:
    """`check_digest`, and that the folder holds arrays like those of one run."""
    check_digest(folder, sha256, remedy)
    pytrees.check_shapes(_zeros(_contents(folder)), like, (), folder)


def _read_part(folder: Path, contents: Any, part: Any, wanted: range) -> list[Arrays]:
    rows, pieces = range(part["start"], part["stop"]), part["pieces"]
    if not (needed := range(max(rows.start, wanted.start), min(rows.stop, wanted.stop))):
        return []
    arrays: dict[str, Any] = _zeros(contents, len(rows))
    large = part.get("segments", {})
    saved = {a["name"]: arrays[a["name"]] for a in contents["arrays"] if a["name"] not in large}
    for number in range(pieces):
        views = _cut(saved, number, pieces)
        for key, array in _load(_piece(folder, rows, number), views).items():
            views[key][...] = array
    for name, by_row in large.items():
        like, root = arrays[name], folder / segments.FOLDER
        stored = (
            segments.Stored([root / n for n in row], like.shape[1:], like.dtype) for row in by_row
        )
        arrays[name] = list(stored)
    return [{name: x[row - rows.start] for name, x in arrays.items()} for row in needed]


def read(folder: Path, rows: range) -> Iterator[Arrays]:
    """Yields the state of each of some rows, from a verified folder, and keeps none of them.

    A large array comes as a `segments.Stored`, which is read only as it is used.
    """
    contents = _contents(folder)
    for part in contents["stretches"]:
        states = _read_part(folder, contents, part, rows)[::-1]
        while states:
            yield states.pop()


def present(root: Path) -> set[str]:
    """Returns the names of the checkpoints in a run directory."""
    return {path.name for path in (root / FOLDER).glob("*") if NAME.fullmatch(path.name)}


def prune(root: Path, kept: Iterable[str | None]) -> None:
    """Deletes every checkpoint of a run directory except the named ones, even if half written."""
    unwanted = (root / FOLDER / name for name in present(root) - set(kept))
    for path in (*unwanted, *(root / FOLDER).glob(files.partial_path(Path("*")).name)):
        shutil.rmtree(path, ignore_errors=True)
