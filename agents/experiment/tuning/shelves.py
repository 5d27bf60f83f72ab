"""Where the states of paused runs wait. Each is put away for a ticket, and fetched by it."""

import itertools
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np

from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.storage import checkpoints
from shoal.blocks.errors import InputError


class Shelf(Protocol):
    def put(self, states: Iterable[Arrays]) -> Sequence[Any]: ...

    def get(self, tickets: Iterable[Any]) -> Iterator[Arrays]: ...


class InMemory:
    """A ticket is the state itself, so it is freed with its trial."""

    def put(self, states: Iterable[Arrays]) -> Sequence[Any]:
        return [jax.tree.map(np.copy, state) for state in states]

    def get(self, tickets: Iterable[Any]) -> Iterator[Arrays]:
        return map(dict, tickets)


class OnDisk:
    """A ticket is plain data: a `checkpoint`, its `sha256`, and a `row` in it."""

    def __init__(self, root: Path) -> None:
        self._root, self._checked = root.absolute(), set[str]()

    def put(self, states: Iterable[Arrays]) -> Sequence[Any]:
        name, rows = f"paused-{uuid.uuid4().hex[:12]}", itertools.count()
        counted = (state for state, _ in zip(states, rows, strict=False))
        sha256 = checkpoints.write(self._root / checkpoints.FOLDER / name, 0, counted)
        return [{"checkpoint": name, "sha256": sha256, "row": row} for row in range(next(rows))]

    def get(self, tickets: Iterable[Any]) -> Iterator[Arrays]:
        """Rows of one checkpoint that come in order are read in one pass."""
        passes: list[list[Any]] = []
        for ticket in tickets:
            last = passes[-1][-1] if passes else None
            if not (last and last["sha256"] == ticket["sha256"] and last["row"] < ticket["row"]):
                passes.append([])
            passes[-1].append(ticket)
        for first, *others in passes:
            folder = self._root / checkpoints.FOLDER / first["checkpoint"]
            if folder.name not in self._checked:
                checkpoints.check_digest(folder, first["sha256"], "Put back a sound copy.")
                self._checked.add(folder.name)
            wanted = {ticket["row"] for ticket in (first, *others)}
            rows = range(min(wanted), max(wanted) + 1)
            found = zip(rows, checkpoints.read(folder, rows), strict=True)
            yield from (state for row, state in found if row in wanted)

    def check_present(self, tickets: Iterable[Any]) -> None:
        """Raises `InputError` if the checkpoint of any of these is missing."""
        if lost := {ticket["checkpoint"] for ticket in tickets} - checkpoints.present(self._root):
            raise InputError(
                f"{self._root} cannot be resumed: {checkpoints.FOLDER}/{min(lost)} is missing, and "
                "paused trials need it. Nothing was changed. Put back an intact copy, or search "
                "again into another directory."
            )

    def keep_only(self, tickets: Iterable[Any]) -> None:
        """Deletes the checkpoints that none of these is for."""
        checkpoints.prune(self._root, (ticket["checkpoint"] for ticket in tickets))
