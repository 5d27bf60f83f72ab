"""Writing a command's results, so that one which is killed leaves no part of any and can run again.

Each file is written under a hidden name, and renamed when all are whole. Until the last is renamed,
a hidden marker beside each holds its digest, by which a later command knows that it may replace it.
"""

import contextlib
import datetime
import hashlib
import itertools
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from shoal.agents.experiment.common import files
from shoal.blocks.errors import InputError


def _marker(path: Path) -> Path:
    return path.with_name(f".{path.name}.pending")


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def _write(path: Path, data: bytes, named: Path) -> None:
    with files.naming(named):
        path.write_bytes(data)
        files.fsync(path)


def check_new(path: files.PathLike) -> Path:
    """As `files.check_new`, except that what an unfinished `create_all` left may be replaced."""
    target = Path(path).expanduser()
    with contextlib.suppress(OSError):
        if target.is_file() and _marker(target).read_bytes() == _digest(target.read_bytes()):
            return target
    return files.check_new(target)


def create_all(contents: Mapping[Any, bytes]) -> None:
    """Writes new files, and any folders that they need. A failure leaves no part of any."""
    targets, renamed = {check_new(path): data for path, data in contents.items()}, []
    try:
        for target, data in targets.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            _write(files.partial_path(target), data, target)
        for target, data in targets.items():
            check_new(target).unlink(missing_ok=True)
            _write(_marker(target), _digest(data), target)
            renamed.append(target)
            files.partial_path(target).replace(target)
    except BaseException:
        for path in (*renamed, *map(files.partial_path, targets), *map(_marker, renamed)):
            with contextlib.suppress(OSError):
                path.unlink()
        raise
    for target in targets:
        _marker(target).unlink()


def create(path: files.PathLike, data: bytes) -> None:
    """`create_all` for one file."""
    create_all({path: data})


def create_folder(folder: Path, contents: Mapping[str, bytes]) -> None:
    """`create_all` for the files of one folder. If that is new, they all appear in one rename."""
    if folder.exists() or folder.is_symlink():
        return create_all({folder / name: data for name, data in contents.items()})
    hidden = files.partial_path(folder)
    shutil.rmtree(hidden, ignore_errors=True)
    try:
        hidden.mkdir(parents=True)
        for name, data in contents.items():
            _write(hidden / name, data, folder / name)
        hidden.rename(folder)
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


_LOCK = ".lock"


# Long enough to outwait a process that only looks whether the lock is held.
_WAIT_SECONDS = 0.5


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system frees this lock when its process ends, so a kill never leaves it held."""
    try:
        lock = filelock.FileLock(path / _LOCK).acquire(timeout=_WAIT_SECONDS)
    except filelock.Timeout:
        raise InputError(
            f"Another process is training into {path}. Wait for it, stop it, or choose another "
            "directory."
        ) from None
    with lock:
        yield


def check_idle(path: Path) -> None:
    """Raises `InputError` if another process is writing there."""
    if (path / _LOCK).exists() and os.access(path / _LOCK, os.W_OK):
        with _locked(path):
            pass


def _new_under_runs(agent: str, env: str) -> Path:
    words = (f"{datetime.datetime.now():%Y%m%d-%H%M%S}", agent, env)
    stem = "-".join(word.rpartition(":")[2] for word in words)
    stem = "".join(c if c.isalnum() or c in "-_." else "_" for c in stem)
    files.check_folder("runs").mkdir(exist_ok=True)
    for copy in itertools.count(1):
        path = Path("runs", stem if copy == 1 else f"{stem}-{copy}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


@contextlib.contextmanager
def claim(out: Path | None, agent: str, env: str) -> Iterator[Path]:
    """Holds `out`, or else a new directory under `runs/`. One that is left empty is removed."""
    is_new = out is None or not out.exists()
    path = out or _new_under_runs(agent, env)
    path.mkdir(parents=True, exist_ok=True)
    with _locked(path):
        try:
            yield path
        finally:
            with contextlib.suppress(OSError):
                if [one.name for one in path.iterdir()] == [_LOCK]:
                    (path / _LOCK).unlink()
                    if is_new:
                        path.rmdir()
