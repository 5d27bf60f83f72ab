"""Live logs: what a callback is given."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias


class Record(NamedTuple):
    """One run's metrics at one step.

    Attributes:
      run: its number in runs.csv.
      seed: its seed.
      step: the environment steps that it had taken.
      settings: all of its settings, by name.
      metrics: a row of train.csv less `run` and `step`; or `eval_return` and `eval_length`, the
        means of an evaluation. Missing values are left out.
    """

    run: int
    seed: int
    step: int
    settings: dict[str, Any]
    metrics: dict[str, float]


Callback: TypeAlias = Callable[[list[Record]], object]


def present(row: dict[str, Any]) -> dict[str, float]:
    """A row's metrics, less the means over no episodes."""
    absent = ("run", "step", *(() if row.get("episodes", 1) else ("return", "length")))
    return {name: value for name, value in row.items() if name not in absent}
