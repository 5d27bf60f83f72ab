"""Gathering scores, from run directories and from users' tables, into one long table."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shoal.agents.experiment.common.tables import Row
from shoal.agents.experiment.reporting import early_stops, score_arrays, task_names
from shoal.agents.experiment.reporting.naming import Entrant
from shoal.agents.experiment.reporting.score_tables import RUN, Reader, low_and_high
from shoal.agents.experiment.results.runs import final_scores
from shoal.agents.experiment.storage import reader
from shoal.blocks.errors import InputError, did_you_mean

# `status` is ok, diverged, crashed or unfinished. `step` is NaN where a table gives none.
COLUMNS = [*RUN, "step", "score", "status", "source"]


def outside(given: Any, reader: Reader, names: Sequence[str], notes: list[str]) -> pd.DataFrame:
    """The scores in a table or in arrays, whose columns have the `names`. `join` adds `status`."""
    is_file = isinstance(given, str | os.PathLike)
    if is_file:
        has_arrays = Path(given).suffix.casefold() in score_arrays.SUFFIXES
    else:
        has_arrays = isinstance(given, Mapping) and not reader.has_task(given)
    found = score_arrays.scores(given, reader, names, notes) if has_arrays else reader.scores(given)
    return found.assign(source=str(given) if is_file else "scores")


def _long(entrant: Entrant, scores: pd.DataFrame) -> pd.DataFrame:
    """Rows of run, step and score as `COLUMNS`. A run with no rows gets an empty one."""
    runs, table, final = entrant.runs, entrant.runs.table, final_scores(entrant.runs)
    status = np.select([np.isinf(final), np.isnan(final)], ["diverged", "unfinished"], "ok")
    about = pd.DataFrame({"run": table["run"], "seed": table["seed"].astype(str), "status": status})
    names = {"algorithm": entrant.algorithm, "task": entrant.task, "source": str(runs.path)}
    joined = about.merge(scores.astype({"run": int}), how="left", on="run").assign(**names)
    return joined[COLUMNS].astype({"step": float, "score": float})


def evaluations(entrant: Entrant, notes: list[str]) -> pd.DataFrame:
    """The mean return of each evaluation of a configuration's runs."""
    runs, where = entrant.runs, f"{entrant.algorithm} on {entrant.task}"
    if runs.measure == "train_return":
        notes.append(f"{where} was not evaluated. Its scores are training returns near the end.")
        ends = runs.table[["run", "steps", "train_return"]]
        return _long(entrant, ends.set_axis(["run", "step", "score"], axis=1))
    episodes = runs.evaluations
    notes += [f"{where}: {line}" for line in reader.describe_cuts(episodes)]
    return _long(entrant, reader.mean_returns(episodes).rename("score").reset_index())


def training(entrant: Entrant) -> pd.DataFrame:
    """The mean return of training episodes in each row of a configuration's train.csv."""
    rows = entrant.runs.training.rename(columns={"return": "score"})
    return _long(entrant, rows[["run", "step", "score"]])


def _with_status(scores: pd.DataFrame, stops: str) -> pd.DataFrame:
    """Gives each outside run a status. It has diverged if its last score is not finite."""
    scores = scores.assign(scores=scores.groupby(RUN)["task"].transform("size"))
    runs = scores.sort_values("step").drop_duplicates(RUN, keep="last")
    outside = runs["status"].isna()
    status = np.where(np.isfinite(runs["score"]), "ok", "diverged")
    runs = runs.assign(outside=outside, status=runs["status"].mask(outside, status))
    crashed = early_stops.crashed(runs[runs["status"] != "unfinished"], stops)
    runs.loc[crashed.index[crashed], "status"] = "crashed"
    return scores.drop(columns="status").merge(runs[[*RUN, "status"]], how="left", on=RUN)


def _check_once(scores: pd.DataFrame) -> None:
    runs = scores.drop_duplicates([*RUN, "part"])
    twice = pd.concat(
        [
            runs[runs.duplicated(RUN, keep=False)],
            scores[scores.duplicated([*RUN, "step"], keep=False)],
        ]
    )
    for (algorithm, task, seed), rows in twice.groupby(RUN):
        raise InputError(
            f"{algorithm} on {task} with seed {seed} comes twice, from {rows['source'].iloc[0]} "
            f"and {rows['source'].iloc[1]}. A repeated seed is no new evidence. Leave one out, or "
            "give them names of their own, as NAME=DIR."
        )


def join(own: Sequence[pd.DataFrame], others: Sequence[pd.DataFrame], stops: str) -> pd.DataFrame:
    """The scores of the user's runs and outside ones together. No run may come twice."""
    parts = [part.assign(part=number) for number, part in enumerate([*own, *others])]
    parts, others = parts[: len(own)], parts[len(own) :]
    if others:
        theirs = pd.concat(others, ignore_index=True)
        ours = theirs[theirs["algorithm"].isin([part["algorithm"].iloc[0] for part in own])]
        for row in ours.itertuples():
            raise InputError(
                f"{row.algorithm!r} names both an algorithm in {row.source} and some of your "
                "runs, and the two would be pooled. Name your runs, as in ours=DIR."
            )
        score_arrays.check_widths(theirs)
        names = task_names.unify({part["task"].iloc[0] for part in own}, theirs["task"].unique())
        parts = [part.assign(end=part["step"]) for part in parts]
        parts.append(theirs.assign(task=theirs["task"].map(names), status=None))
    scores = pd.concat(parts, ignore_index=True)
    _check_once(scores)
    return (_with_status(scores, stops) if others else scores)[COLUMNS]


def bounds(given: Mapping[str, list[Row]], tasks: Iterable[str]) -> pd.DataFrame:
    """The `low` and `high` of each task, which normalise to 0 and 1, from a reference's."""
    found = {}
    for task in tasks:
        match = task_names.find(task, given)
        if match is None:
            hint = did_you_mean(task, given, "Add one.")
            if task.startswith(score_arrays.UNNAMED):
                hint = "Name the arrays' columns by tasks=[...], or by an array tasks in the .npz."
            raise InputError(f"The reference has no row for the task {task!r}. {hint}")
        found[task] = low_and_high(given[match])
    return pd.DataFrame.from_dict(found, orient="index", columns=["low", "high"])
