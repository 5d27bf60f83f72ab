"""Telling outside runs that crashed from those that had a smaller budget."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from shoal.agents.experiment.reporting.score_tables import RUN
from shoal.blocks.errors import InputError

CHOICES = ("infer", "crashed", "finished")
# A run has reached a step if it got this share of the way.
_REACHED = 0.8


def _among(step: float, budgets: Iterable[float]) -> bool:
    return any(min(step, other) >= _REACHED * max(step, other) for other in budgets)


def _usual(ends: pd.Series) -> float:
    """The last step that more than half of some runs reached."""
    return ends.quantile(0.5, interpolation="lower")


def _budget(ends: pd.Series, here: list[float], elsewhere: list[float]) -> float | None:
    """The step that an algorithm's runs on a task were to reach, or None if that is unclear.

    Args:
      ends: the last step of each of them.
      here: the budgets of the other algorithms on this task.
      elsewhere: those of this algorithm on the other tasks.
    """
    longest, usual, peers = ends.max(), _usual(ends), here or elsewhere
    lower = min(max(here, default=0), max(elsewhere, default=0))
    if longest < _REACHED * lower and not _among(longest, here):
        return next((budget for budget in here if _among(budget, elsewhere)), None)
    if _among(usual, [longest]):
        early = ends[ends < _REACHED * longest]
        is_clear = _among(longest, peers) or not any(_among(end, peers) for end in early)
        return longest if is_clear else None
    shared = [step for step in (longest, usual) if _among(step, peers)]
    return shared[0] if len(shared) == 1 else None


def crashed(runs: pd.DataFrame, choice: str) -> pd.Series:
    """Whether each run crashed. Raises `InputError` where the steps do not show it.

    Args:
      runs: a row for each, with its last step in `end`, its number of `scores`, and a `status`
        that is `ok` or `diverged`. Only those that are `outside` are judged.
      choice: one of `CHOICES`.
    """
    found = pd.Series(False, runs.index)
    # Where a run diverged says nothing of its budget, unless it got as far as the others.
    far = runs["end"] >= _REACHED * runs.groupby(RUN[:2])["end"].transform("max")
    ok = runs["status"] == "ok"
    telling = runs[runs["end"].notna() & (ok | far)]
    groups = {key: own for key, own in telling.groupby(RUN[:2]) if ok[own.index].any()}
    budgets = {
        key: own["end"].max()
        for key, own in groups.items()
        if _among(_usual(own["end"]), [own["end"].max()])
    }
    for (algorithm, task), own in groups.items():
        if choice == "finished" or not own["outside"].all():
            continue
        here = [end for (a, t), end in budgets.items() if t == task and a != algorithm]
        elsewhere = [end for (a, t), end in budgets.items() if a == algorithm and t != task]
        ends, longest = own["end"], np.max([*own["end"], *here])
        budget = _budget(ends, here, elsewhere)
        early = ends[ok[own.index] & (ends < _REACHED * (longest if budget is None else budget))]
        # Beside a final score alone, the step may well be the one at which the task was solved.
        if len(early) and choice == "infer" and (budget is None or own["scores"].max() == 1):
            raise InputError(
                f"{len(early)} of {len(own)} runs of {algorithm} on {task} end early, such as at "
                f"step {early.min():,.0f} where another reaches {longest:,.0f}, and the scores do "
                "not show why. Give --early_stops=crashed to count such runs at the bottom, or "
                "--early_stops=finished to take their last scores."
            )
        found[early.index] = True
    return found
