"""Gathering scores, from run directories and from users' tables, into one long table."""

import math
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from shoal.agents.experiment import parsing, summary, tables
from shoal.agents.experiment.reporting.naming import Entrant
from shoal.agents.experiment.storage import stored
from shoal.blocks.errors import InputError, did_you_mean

RUN = ["algorithm", "task", "seed"]
# `status` is ok, diverged or unfinished. `step` is NaN where a table gives none.
COLUMNS = [*RUN, "step", "score", "status", "source"]
# An outside run that ends before this share of its fellows' steps was stopped early.
_FINISHED = 0.8


def _rows(table: Any, name: str, required: list[str], numeric: list[str]) -> list[tables.Row]:
    columns = [*dict.fromkeys(required + numeric)]
    if isinstance(table, str | os.PathLike):
        return tables.read(table, columns, required=required, numeric=numeric, ignore_others=True)
    frame = pd.DataFrame(table)
    if missing := [column for column in required if column not in frame]:
        raise InputError(f"{name} has no column {missing[0]!r}. It needs {', '.join(required)}.")
    return [
        tables.Row(f"{name}, row {i}", {k: parsing.text(v) for k, v in row.items() if pd.notna(v)})
        for i, row in enumerate(frame.filter(columns).to_dict("records"))
    ]


def _cell(row: tables.Row, name: str) -> str:
    if name not in row.cells:
        raise InputError(f"{row.where} has no {name}.")
    return row.cells[name]


def _number(row: tables.Row, name: str) -> float:
    text = _cell(row, name)
    try:
        return float(text)
    except ValueError:
        raise InputError(f"{row.where}: {name} = {text!r} is not a number.") from None


def from_table(table: Any) -> pd.DataFrame:
    """Outside scores. A run whose last score is empty, NaN or infinite counts as diverged."""
    rows, records = _rows(table, "scores", [*RUN, "score"], ["score", "step"]), {}
    stepped = {row.cells.get("algorithm") for row in rows if "step" in row.cells}
    for row in rows:
        algorithm, task, seed = (_cell(row, name) for name in RUN)
        # A spreadsheet may have turned the seed 3 into 3.0.
        seed, step = re.sub(r"^(\d+)[.,]0+$", r"\1", seed), None
        if algorithm in stepped:
            step = parsing.count(f"{row.where}: step", _cell(row, "step"))
        if (algorithm, task, seed, step) in records:
            raise InputError(
                f"{row.where} repeats {algorithm} on {task} with seed {seed}. Give a run one row, "
                "or one for each value in a column named step."
            )
        blank = row.cells.get("score", "NA").upper() in ("NA", "N/A", "#N/A")
        records[algorithm, task, seed, step] = math.nan if blank else _number(row, "score")
    frame = pd.DataFrame([(*key, score) for key, score in records.items()], columns=COLUMNS[:5])
    frame = frame.astype({"step": float, "score": float})
    last = frame.sort_values("step").groupby(RUN)[["step", "score"]].transform("last", skipna=False)
    last, longest = last.sort_index(), frame.groupby(RUN[:2])["step"].transform("max")
    status = pd.Series("ok", frame.index).mask(last["step"] < _FINISHED * longest, "unfinished")
    source = str(table) if isinstance(table, str | os.PathLike) else "scores"
    return frame.assign(status=status.where(np.isfinite(last["score"]), "diverged"), source=source)


def _long(entrant: Entrant, scores: pd.DataFrame) -> pd.DataFrame:
    """Rows of run, step and score as `COLUMNS`. A run with no rows gets an empty one."""
    runs, table = entrant.runs, entrant.runs.table
    final = table[runs.measure].astype(float)
    scored = final.notna()
    if runs.measure == "eval_return":
        # An evaluation that gave NaN did take place.
        scored = table["steps"] == table["run"].map(runs.evaluations.groupby("run")["step"].max())
    status = pd.Series("ok", table.index).where(np.isfinite(final), "diverged")
    status = status.where(scored & (table["status"] == "ok"), "unfinished")
    status = status.mask(table["status"] == "diverged", "diverged")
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
    notes += [f"{where}: {line}" for line in summary.of_cuts(episodes)]
    return _long(entrant, stored.mean_returns(episodes).rename("score").reset_index())


def check_apart(own: Sequence[Entrant], outside: Sequence[pd.DataFrame]) -> None:
    """Refuses outside scores that would be taken for more seeds of the user's own runs."""
    names = {entrant.algorithm for entrant in own}
    for table in outside:
        for name in names & set(table["algorithm"]):
            raise InputError(
                f"{name!r} names both an algorithm in {table['source'].iloc[0]} and some of your "
                "runs, and the two would be pooled. Name your runs, as in ours=DIR."
            )


def training(entrant: Entrant) -> pd.DataFrame:
    """The mean return of training episodes in each row of a configuration's train.csv."""
    rows = entrant.runs.training.rename(columns={"return": "score"})
    return _long(entrant, rows[["run", "step", "score"]])


def _spellings(task: str) -> set[str]:
    return {task.casefold(), task.casefold().partition(":")[2]} - {""}


def _same_task(task: str, known: Iterable[str]) -> str | None:
    """The one known name that is `task` but for letter case and a suite's prefix, if any."""
    if task in known:
        return task
    folded = task.casefold()
    near = [
        name for name in known if folded in _spellings(name) or name.casefold() in _spellings(task)
    ]
    return near[0] if len(near) == 1 else None


def join(parts: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """All scores together. A task takes its first spelling, and no run may come twice."""
    scores = pd.concat(parts, ignore_index=True)
    scores["part"] = np.repeat(range(len(parts)), [len(part) for part in parts])
    known: dict[str, str] = {}
    for task in scores["task"].unique():
        known[task] = _same_task(task, set(known.values())) or task
    scores["task"] = scores["task"].map(known)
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
    return scores.drop(columns="part")


def reference(table: Any, tasks: Iterable[str]) -> pd.DataFrame:
    """The `low` and `high` of each task, which normalise to 0 and 1."""
    given: dict[str, tuple[float, float]] = {}
    rows = _rows(table, "reference", ["task", "low", "high"], ["low", "high"])
    for row in rows:
        task, low, high = _cell(row, "task"), _number(row, "low"), _number(row, "high")
        if not (math.isfinite(high - low) and low != high):
            raise InputError(f"{row.where}: low and high must be finite, and must differ.")
        if given.setdefault(task, (low, high)) != (low, high):
            raise InputError(f"{row.where} gives {task} a second, different low and high.")
    found = {}
    for task in tasks:
        match = _same_task(task, given)
        if match is None:
            hint = did_you_mean(task, given, "Add one.")
            raise InputError(f"The reference has no row for the task {task!r}. {hint}")
        found[task] = given[match]
    return pd.DataFrame.from_dict(found, orient="index", columns=["low", "high"])
