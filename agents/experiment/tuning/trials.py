"""A trial: one configuration's scores so far, and what it would go on from."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shoal.blocks.errors import InputError


class Paused(NamedTuple):
    """What a trial goes on from: whose it is, its settings then, and a ticket for each run.

    `donors` has a ticket for each run whose agent it is to take, or else is empty.
    """

    scorer: object
    settings: dict[str, Any]
    tickets: Sequence[Any]
    donors: Sequence[Any] = ()


@dataclasses.dataclass(frozen=True, eq=False)
class Trial:
    """One configuration, trained with each of an objective's seeds.

    Attributes:
      settings: those that it was given.
      steps: how many each of its runs has taken.
      status: `ok` at the end of the budget, `paused` before it, or `diverged` if any run has.
      scores: each seed's, which is minus infinity if it diverged or has no return.
      paused: what it would go on from, or None. Only its objective can read this.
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
        """This trial, to go on under other values of some of the agent's traced settings."""
        return dataclasses.replace(self, settings=self.settings | dict(settings))

    def with_agent_of(self, parent: "Trial") -> "Trial":
        """This trial, to go on with the agents and settings of one that has paused where it has.

        Each run keeps its own key and envs, unless it has diverged and so has none worth keeping.
        """
        if parent.status != "paused" or (self.status == "paused" and self.steps != parent.steps):
            raise InputError("A parent must be paused, and at the same step as its child.")
        assert parent.paused
        if self.status != "paused" or not self.paused:
            return parent
        check_same(self.paused.scorer, parent.paused.scorer)
        donors = parent.paused.donors or parent.paused.tickets
        return dataclasses.replace(parent, paused=self.paused._replace(donors=donors))


def check_same(one: object, other: object) -> None:
    """Raises `InputError` unless two trials' scorers are one."""
    if one is not other:
        raise InputError("That trial belongs to another objective.")
