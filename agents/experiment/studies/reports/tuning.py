"""The tables about a study's tuning: the chosen settings, sensitivity, and score by budget."""

import collections

import numpy as np
import pandas as pd

from shoal.agents.experiment.common import files, parsing
from shoal.agents.experiment.results.runs import lowest_seen, measured
from shoal.agents.experiment.studies import selection
from shoal.agents.experiment.studies.records import TUNING, UNTUNED, Job, Record

# Each agent's normalised tuning scores [candidates, seeds] on each task.
Scores = dict[str, dict[str, np.ndarray]]


def normalized_scores(record: Record) -> Scores:
    """Returns the scores of the agents whose tuning has finished on every task."""
    names = (agent["name"] for agent in record.saved["agents"])
    complete = [name for name in names if all(map(record.tuning, record.tuned_jobs(name)))]
    by_task: Scores = collections.defaultdict(dict)
    lowest: dict[str, float] = {}
    for job in record.jobs:
        if job.agent in complete and (tuning := record.tuning(job)):
            by_task[job.task][job.agent] = tuning.scores
            parts = (runs for row in record.runs(job, TUNING, job.candidates) or () for runs in row)
            seen = (lowest_seen(measured(runs, record.options["measure"])) for runs in parts)
            lowest[job.task] = min(lowest.get(job.task, np.inf), *seen)
    found: Scores = collections.defaultdict(dict)
    for task, agents in by_task.items():
        for name, scores in zip(
            agents, selection.by_percentiles([*agents.values()], lowest[task]), strict=True
        ):
            found[name][task] = scores
    return found


def sensitivity(scores: Scores) -> pd.DataFrame:
    """Returns `StudyReport.sensitivity`, which needs two tasks."""
    rows = [
        (name, *selection.sensitivity(np.stack([x.mean(axis=1) for x in tasks.values()], axis=1)))
        for name, tasks in scores.items()
        if len(tasks) > 1
    ]
    return pd.DataFrame(rows, columns=["algorithm", "score", "sensitivity"])


def budgets(scores: Scores) -> pd.DataFrame:
    """Returns `StudyReport.budgets`."""
    rows = []
    for name, tasks in scores.items():
        curves = {task: np.array(selection.by_budget(x)) for task, x in tasks.items()}
        curves = ({"": np.mean([*curves.values()], axis=0)} if len(tasks) > 1 else {}) | curves
        rows += [(name, t, n, *x) for t, c in curves.items() for n, x in enumerate(c.T, start=1)]
    return pd.DataFrame(rows, columns=["algorithm", "task", "trials", "estimate", "optimistic"])


def _label(settings: dict) -> str:
    return parsing.label({name: files.from_plain(value) for name, value in settings.items()})


def settings(record: Record) -> pd.DataFrame:
    """Returns `StudyReport.settings`."""

    def trial(job: Job, answer: str) -> int | None:
        return None if answer == UNTUNED else record.chosen(job)[answer]

    rows = [
        (job.agent, job.task, answer, trial(job, answer), _label(row))
        for job in record.jobs
        for answer, row in record.final_rows(job).items()
    ]
    return pd.DataFrame(
        rows, columns=["algorithm", "task", "answer", "trial", "settings"], dtype=object
    )


def trials(record: Record) -> pd.DataFrame:
    """Returns `StudyReport.trials`."""
    rows = [
        (job.agent, job.task, number, seed, score, _label(job.candidates[number]))
        for job in record.jobs
        if (tuning := record.tuning(job))
        for number, scores in enumerate(tuning.scores)
        for seed, score in zip(record.seeds(TUNING), scores, strict=True)
    ]
    return pd.DataFrame(rows, columns=["algorithm", "task", "trial", "seed", "score", "settings"])
