"""The saved policies of a group: a file for each step and each stretch of its rows."""

import bisect
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shoal.agents.experiment.storage import files, serialization
from shoal.blocks import trees
from shoal.blocks.errors import InputError
from shoal.blocks.types import PyTree

FOLDER = "policies"

_NAME = re.compile(r"step-([0-9]+)\.rows-([0-9]+)-([0-9]+)\.safetensors")


class Snapshots:
    """Reads and writes one group's files. It knows those that were there when it was made."""

    def __init__(self, root: Path, group: int, fingerprint: str) -> None:
        self._folder = root / FOLDER / f"group-{group}"
        self._owner = {"fingerprint": fingerprint, "group": group}
        self._steps: dict[range, list[int]] = {}
        for path in self._folder.glob("*.safetensors"):
            if match := _NAME.fullmatch(path.name):
                step, first, last = map(int, match.groups())
                bisect.insort(self._steps.setdefault(range(first, last + 1), []), step)

    def path(self, step: int, rows: range) -> Path:
        return self._folder / f"step-{step}.rows-{rows[0]}-{rows[-1]}.safetensors"

    def _identity(self, step: int, rows: range) -> dict[str, Any]:
        return self._owner | {"step": step, "start": rows.start, "stop": rows.stop}

    def steps(self, row: int) -> list[int]:
        """The steps at which a row has snapshots, in order."""
        return sorted(itertools.chain(*(s for rows, s in self._steps.items() if row in rows)))

    def write(self, step: int, start: int, params: Iterable[PyTree]) -> list[Path]:
        """Saves the policy params of the rows from `start` on. Gives the files, not yet synced."""
        self._folder.mkdir(parents=True, exist_ok=True)
        written = []
        for rows, arrays in serialization.stretches(start, map(serialization.by_name, params)):
            data = serialization.to_bytes(arrays, self._identity(step, rows))
            written.append(self.path(step, rows))
            files.replace(written[-1], data, sync=False)
            if step not in self._steps.setdefault(rows, []):
                bisect.insort(self._steps[rows], step)
        return written

    def read(self, step: int, wanted: Iterable[int], template: PyTree) -> Iterator[PyTree]:
        """The params of each wanted row, in the template's structure. One file is held at once."""
        having = [rows for rows, steps in self._steps.items() if step in steps]
        rows, held = range(0), None
        for row in wanted:
            if row not in rows:
                rows = next((rows for rows in having if row in rows), range(0))
                if not rows:
                    raise InputError(f"{self._folder} lacks the file of row {row} at step {step}.")
                held = self._open(step, rows, template)
            yield trees.take(held, row - rows.start)

    def _open(self, step: int, rows: range, template: PyTree) -> PyTree:
        path = self.path(step, rows)
        description, arrays = serialization.read(path, {"fingerprint": str}, "a snapshot")
        if not self._identity(step, rows).items() <= description.items():
            raise InputError(f"{path} belongs to another experiment, or it has been renamed.")
        return serialization.fill(template, arrays, (len(rows),), path)

    def roll_back(self, last_steps: Sequence[int]) -> None:
        """Deletes each row's snapshots from after its last step, and any half-written files."""
        for rows, steps in list(self._steps.items()):
            earliest = min(last_steps[rows.start : rows.stop], default=math.inf)
            while steps and steps[-1] > earliest:
                step = steps.pop()
                self._keep(
                    step, rows, [last >= step for last in last_steps[rows.start : rows.stop]]
                )
        files.remove_partial(self._folder)

    def _keep(self, step: int, rows: range, kept: list[bool]) -> None:
        """Deletes a file, once those of its rows that are kept have files of their own."""
        for is_kept, alike in itertools.groupby(range(len(kept)), kept.__getitem__):
            if is_kept:
                indices = list(alike)
                arrays = serialization.read(self.path(step, rows), {}, "a snapshot")[1]
                own = (trees.take(arrays, np.s_[i, ...]) for i in indices)
                for path in self.write(step, rows[indices[0]], own):
                    files.to_disk(path)
        self.path(step, rows).unlink()
