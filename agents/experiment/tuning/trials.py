"""A trial: one configuration's scores so far, and the states that it would resume from."""

import dataclasses
import itertools
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.storage import checkpoints
from shoal.blocks.errors import InputError


class Paused(NamedTuple):
    """What a trial resumes from. A state is named by its handle in the trainer's store."""

    trainer: object  # Whose trial it is.
    settings: dict[str, Any]  # Those that it had when it paused.
    states: Sequence[Any]  # One for each seed.
    # For each seed, the state whose agent it is to take; or else empty.
    parents: Sequence[Any] = ()

    def check_trainer(self, trainer: object) -> None:
        if trainer is not self.trainer:
            raise InputError("That trial belongs to another objective.")


class RunProgress(NamedTuple):
    """How far one run of a trial has got in the current batch. It has a `score` when it is done."""

    step: int = 0
    state: Any = None
    parent: Any = None
    score: float | None = None
    is_finite: bool = True


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """One configuration, trained with each of an objective's seeds.

    Attributes:
      settings: those that it was given.
      steps: how far its runs have been trained.
      status: `ok` at the end of the budget, `paused` before it, or `diverged` if any run has.
      scores: each seed's, which is minus infinity if it diverged or has no return.
      paused: what it would resume from, or None. Only its objective can read this.
    """

    settings: dict[str, Any]
    steps: int
    status: str
    scores: tuple[float, ...]
    paused: Paused | None = dataclasses.field(default=None, repr=False)

    @property
    def score(self) -> float:
        """The mean of `scores`."""
        return float(np.mean(self.scores))

    def with_settings(self, settings: Mapping[str, Any]) -> "Trial":
        """Changes some of the agent's traced settings for the rest of the trial.

        Args:
          settings: the new values.

        Returns:
          The trial to pass to the objective.
        """
        return dataclasses.replace(self, settings=self.settings | dict(settings))

    def with_agent_of(self, parent: "Trial") -> "Trial":
        """Takes another trial's agents and settings, as in population-based training.

        Each run keeps its own key and envs, unless this trial has diverged.

        Args:
          parent: a trial that is paused at the same step.

        Returns:
          The trial to pass to the objective.
        """
        if parent.status != "paused" or (self.status == "paused" and self.steps != parent.steps):
            raise InputError("A parent must be paused, and at the same step as its child.")
        assert parent.paused
        if self.status != "paused" or not self.paused:
            return parent
        parent.paused.check_trainer(self.paused.trainer)
        parents = parent.paused.parents or parent.paused.states
        return dataclasses.replace(parent, paused=self.paused._replace(parents=parents))


class MemoryStore:
    """Keeps paused runs on the host. A handle is the state, so it is freed with its trial."""

    def put(self, states: Iterable[Arrays]) -> Sequence[Any]:
        return [jax.tree.map(np.copy, state) for state in states]

    def get(self, handles: Iterable[Any]) -> Iterator[Arrays]:
        return map(dict, handles)


class DiskStore:
    """Keeps paused runs in checkpoints. A handle has a `checkpoint`, its `sha256` and a `row`."""

    def __init__(self, root: Path) -> None:
        self._root, self._checked = root.absolute(), set[str]()

    def put(self, states: Iterable[Arrays]) -> Sequence[Any]:
        name, rows = f"paused-{uuid.uuid4().hex[:12]}", itertools.count()
        counted = (state for state, _ in zip(states, rows, strict=False))
        sha256 = checkpoints.write(self._root / checkpoints.FOLDER / name, 0, counted)
        return [{"checkpoint": name, "sha256": sha256, "row": row} for row in range(next(rows))]

    def get(self, handles: Iterable[Any]) -> Iterator[Arrays]:
        """Rows of one checkpoint that come in order are read in one pass."""
        passes: list[list[Any]] = []
        for handle in handles:
            last = passes[-1][-1] if passes else None
            if not (last and last["sha256"] == handle["sha256"] and last["row"] < handle["row"]):
                passes.append([])
            passes[-1].append(handle)
        for first, *others in passes:
            folder = self._root / checkpoints.FOLDER / first["checkpoint"]
            if folder.name not in self._checked:
                checkpoints.check_digest(folder, first["sha256"], "Put back an intact copy.")
                self._checked.add(folder.name)
            wanted = {handle["row"] for handle in (first, *others)}
            rows = range(min(wanted), max(wanted) + 1)
            found = zip(rows, checkpoints.read(folder, rows), strict=True)
            yield from (state for row, state in found if row in wanted)
