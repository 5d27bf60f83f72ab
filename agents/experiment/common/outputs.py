"""Writing users' outputs: never over a file of theirs, all or none, and by one process at a time.

Each file is written under a hidden name, and renamed when all are whole. Until the last is renamed,
a hidden marker beside each holds its digest, so that a command that was killed can run again.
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

_HELD: dict[Path, bytes | None] = {}  # The files of the `write_together` blocks that are open.
_LOCK = ".lock"
_WAIT_SECONDS = 0.5  # Long enough to outwait a process that only checks whether the lock is held.


def _marker(path: Path) -> Path:
    return path.with_name(f".{path.name}.pending")


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def _write(path: Path, data: bytes, named: Path) -> None:
    with files.naming(named):
        path.write_bytes(data)
        files.fsync(path)


def check_new(path: files.PathLike) -> Path:
    """Returns the path of a file to create. Only what a killed `create_all` left may be there."""
    target = Path(path).expanduser()
    with contextlib.suppress(OSError):
        if target.is_file() and _marker(target).read_bytes() == _digest(target.read_bytes()):
            return target
    if target.exists():
        raise InputError(f"{target} already exists, and is not overwritten. Choose another name.")
    files.check_folder(target.parent)
    return target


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
    """Writes a new file: at once, or at the end of a `write_together` block that names it."""
    if (target := check_new(path).resolve()) in _HELD:
        _HELD[target] = data
    else:
        create_all({path: data})


@contextlib.contextmanager
def write_together(*paths: files.PathLike) -> Iterator[None]:
    """Makes the files that a `with` block saves appear together at its end, or not at all.

    Args:
      *paths: new files, for `Runs.evaluate`, `Run.save_video`, `Policy.save` or `Policy.export`
        to write. They are checked before the block starts.

    Yields:
      None.
    """
    targets = {check_new(path).resolve(): path for path in paths}
    if len(targets) < len(paths):
        raise InputError(f"The outputs {', '.join(map(str, paths))} must name different files.")
    _HELD.update(dict.fromkeys(targets))
    try:
        yield
    finally:
        held = {path: _HELD.pop(target, None) for target, path in targets.items()}
    create_all({path: data for path, data in held.items() if data is not None})


def create_folder(folder: Path, contents: Mapping[str, bytes]) -> None:
    """Writes new files in one folder. If the folder is new, they all appear in one rename."""
    if folder.exists() or folder.is_symlink():
        return create_all({folder / name: data for name, data in contents.items()})
    hidden = files.partial_path(folder)
    shutil.rmtree(hidden, ignore_errors=True)
    try:
        hidden.mkdir(parents=True)
        for name, data in contents.items():
            (hidden / name).parent.mkdir(exist_ok=True)
            _write(hidden / name, data, folder / name)
        hidden.rename(folder)
    finally:
        shutil.rmtree(hidden, ignore_errors=True)


@contextlib.contextmanager
def _locked(path: Path, wait: float = _WAIT_SECONDS) -> Iterator[None]:
    """Locks a directory. The system frees the lock when its process ends, even by a kill."""
    try:
        lock = filelock.FileLock(path / _LOCK).acquire(timeout=wait)
    except filelock.Timeout:
        raise InputError(
            f"Another process is training into {path}. Wait for it, stop it, or choose another "
            "directory."
        ) from None
    with lock:
        yield


def check_idle(path: Path, wait: float = _WAIT_SECONDS) -> None:
    """Raises `InputError` if another process is writing there, and still is after some seconds."""
    if (path / _LOCK).exists() and os.access(path / _LOCK, os.W_OK):
        with _locked(path, wait):
            pass


def is_locked(path: Path) -> bool:
    """Whether a process is writing there at this moment."""
    try:
        check_idle(path, 0)
    except InputError:
        return True
    return False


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
def lock_directory(out: Path | None, agent: str, env: str) -> Iterator[Path]:
    """Locks `out`, or else a new directory under `runs/`. One that is left empty is removed."""
    is_new = out is None or not out.exists()
    path = out or _new_under_runs(agent, env)
    path.mkdir(parents=True, exist_ok=True)
    with _locked(path):
        try:
            yield path
        finally:
            with contextlib.suppress(OSError):
                if [entry.name for entry in path.iterdir()] == [_LOCK]:
                    (path / _LOCK).unlink()
                    if is_new:
                        path.rmdir()
