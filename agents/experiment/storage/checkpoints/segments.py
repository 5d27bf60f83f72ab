"""Large arrays, such as replay buffers, as files of a fixed size that are named by their SHA-256.

A segment that an earlier checkpoint has is linked, not written again. So saving a replay buffer
writes only what has changed, and neither saving nor loading holds a second copy of it.
"""

import concurrent.futures
import contextlib
import hashlib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shoal.agents.experiment.common import files, pytrees, system

FOLDER = "segments"
MIN_BYTES = 64 * 2**20
"""One run's array is stored in segments if it has this many bytes."""


def write(folder: Path, array: np.ndarray, earlier: Sequence[Path]) -> list[str]:
    """Stores an array in a checkpoint's folder, and returns the names of its segments in order."""
    data, size = np.ascontiguousarray(array).reshape(-1).view(np.uint8), pytrees.PIECE_BYTES
    parts = [data[start : start + size].data for start in range(0, len(data), size)]
    with concurrent.futures.ThreadPoolExecutor(system.cores()) as pool:
        names = list(pool.map(lambda part: hashlib.sha256(part).hexdigest(), parts))
    (folder / FOLDER).mkdir(exist_ok=True)
    for name, part in zip(names, parts, strict=True):
        path = folder / FOLDER / name
        for other in () if path.exists() else earlier:
            with contextlib.suppress(OSError):  # It is not there, or the disk has no hard links.
                os.link(other / FOLDER / name, path)
                break
        if not path.exists():
            with files.naming(folder.parent):
                path.write_bytes(part)
    return names


class Stored:
    """An array in segments. An integer index returns another, and a slice reads those rows."""

    def __init__(
        self, paths: Sequence[Path], shape: Sequence[int], dtype: Any, start: int = 0
    ) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self._paths, self._start = paths, start

    def __getitem__(self, index: int | slice) -> Any:
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        if isinstance(index, int):
            return Stored(self._paths, self.shape[1:], self.dtype, self._start + index * row_bytes)
        rows = range(self.shape[0])[index]
        out = np.empty((len(rows), *self.shape[1:]), self.dtype)
        data, at = out.reshape(-1).view(np.uint8), self._start + rows.start * row_bytes
        size = self._paths[0].stat().st_size
        while len(data):
            with self._paths[at // size].open("rb") as file:
                file.seek(at % size)
                count = file.readinto(data.data)
            if not count:
                raise OSError(f"{file.name} has been cut short")
            data, at = data[count:], at + count
        return out

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return self[:] if self.shape else Stored(self._paths, [1], self.dtype, self._start)[:][0]
