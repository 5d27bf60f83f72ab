"""What a search method is. The modules here are the built-in ones."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from shoal.agents.experiment.tuning import spaces

BASELINE = -1
"""The trial number of the settings that the user had before the search, which are a finalist."""


class Problem(NamedTuple):
    """What a method is made from.

    Attributes:
      space: each searched setting's `Dimension`.
      trials: how many to try.
      steps: the budget of each.
      warmup_steps: how many of those pass before the agent learns anything.
      seed: for the method's own randomness.
      extended_from: if the search has been extended, each number of `trials` that it had before.
    """

    space: spaces.Space
    trials: int
    steps: int
    warmup_steps: int
    seed: int
    extended_from: tuple[int, ...] = ()

    def point(self, shares: Iterable[float]) -> dict[str, Any]:
        """Maps a point of the unit cube to settings.

        Args:
          shares: a number from 0 to 1 for each name of the space.

        Returns:
          The settings by name.
        """
        return spaces.point(self.space, shares)


class Proposal(NamedTuple):
    """A trial to train.

    Attributes:
      trial: its number. That of a paused trial resumes it.
      settings: those that are searched.
      steps: where to pause it, counted from its start; or None for the whole budget.
      parent: a paused trial whose agent this one takes first, as `Trial.with_agent_of`.
    """

    trial: int
    settings: dict[str, Any]
    steps: int | None = None
    parent: int | None = None


class Result(NamedTuple):
    """What came of a proposal.

    Attributes:
      trial: its number.
      settings: those that were searched.
      steps: how many each of its runs has taken.
      status: `ok`, `paused`, `diverged`, or `invalid` if it could not be trained.
      score: higher is better. It is minus infinity for the last two statuses.
      parent: that of the proposal.
    """

    trial: int
    settings: dict[str, Any]
    steps: int
    status: str
    score: float
    parent: int | None = None


class Method(Protocol):
    """A search method. When a search is resumed, a new one is told all earlier results, in their
    batches, and is asked for none of them. So it must learn only from what it is told.
    """

    def ask(self, count: int) -> Sequence[Proposal]:
        """Proposes the next batch.

        Args:
          count: the most trials that it should have.

        Returns:
          The trials to train together. An empty list ends the search.
        """

    def tell(self, results: Sequence[Result]) -> Iterable[int] | None:
        """Learns from a batch.

        Args:
          results: one for each proposal.

        Returns:
          The numbers of any paused trials to prune, which frees their states; or None.
        """
