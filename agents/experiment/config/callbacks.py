"""Live logs: what a callback receives, and how it stops training."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias


class Record(NamedTuple):
    """One run's metrics at one step.

    Attributes:
      run: its number in the logs. In a search, run r is seed r % seeds of trial r // seeds.
      seed: its seed.
      step: the environment steps that it had taken.
      settings: all of its settings, by name.
      metrics: a row of train.csv and of time.csv, without `run` and `step`; or the means of an
        evaluation: `eval_return`, `eval_length` and each `eval_metric.NAME`.
        Missing values are left out.
    """

    run: int
    seed: int
    step: int
    settings: dict[str, Any]
    metrics: dict[str, float]


class Stop(Exception):
    """Raise it in a callback to stop all runs. `train` then saves them, and returns them."""


Callback: TypeAlias = Callable[[list[Record]], object]
