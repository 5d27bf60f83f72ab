"""Writing a command's results, so that one which is killed leaves no part of any and can run again.

Each file is written under a hidden name, and renamed when all are whole. Until the last is renamed,
a hidden marker beside each holds its digest, by which a later command knows that it may replace it.
"""

import contextlib
import hashlib
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shoal.agents.experiment.storage import files


def _marker(path: Path) -> Path:
    return path.with_name(f".{path.name}.pending")


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def _write(path: Path, data: bytes, named: Path) -> None:
    with files.naming(named):
        path.write_bytes(data)
        files.to_disk(path)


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
            _write(files.partial(target), data, target)
        for target, data in targets.items():
            check_new(target).unlink(missing_ok=True)
            _write(_marker(target), _digest(data), target)
            renamed.append(target)
            files.partial(target).replace(target)
    except BaseException:
        for path in (*renamed, *map(files.partial, targets), *map(_marker, renamed)):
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
    hidden = files.partial(folder)
    shutil.rmtree(hidden, ignore_errors=True)
    try:
        hidden.mkdir(parents=True)
        for name, data in contents.items():
            _write(hidden / name, data, folder / name)
        hidden.rename(folder)
    finally:
        shutil.rmtree(hidden, ignore_errors=True)
