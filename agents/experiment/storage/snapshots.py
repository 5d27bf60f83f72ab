"""The saved policies of a group: a file for each step and each stretch of its rows."""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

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
            bisect.insort(self._steps.setdefault(rows, []), step)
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
        """Deletes the files from after each row's last step, and any that were half written."""
        for rows, steps in self._steps.items():
            while steps and rows.start < len(last_steps) and steps[-1] > last_steps[rows.start]:
                self.path(steps.pop(), rows).unlink()
        files.remove_partial(self._folder)
