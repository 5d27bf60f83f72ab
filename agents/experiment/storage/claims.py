"""Choosing a run directory, and keeping every other process out of it."""

import contextlib
import datetime
import itertools
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from shoal.agents.experiment.storage import directory, files, manifests
from shoal.blocks.errors import InputError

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


def check_free(path: Path) -> None:
    """Raises `InputError` if starting an experiment there could lose anything."""
    if (path / manifests.NAME).exists():
        raise InputError(
            f"{path} already holds a run, which is not overwritten. Add --resume to go on with "
            "it, or choose another directory."
        )
    for name in directory.CONTENTS:
        if os.path.lexists(path / name):
            raise InputError(f"{path} already holds {name}, which is not overwritten.")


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
