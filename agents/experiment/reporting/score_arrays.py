"""Reading scores in rliable's form: a dict from each algorithm to an array [runs, tasks]."""

import collections
import json
import math
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from shoal.agents.experiment.common import tables
from shoal.agents.experiment.reporting.score_tables import RUN, Reader
from shoal.blocks.errors import InputError

SUFFIXES = (".npz", ".json")
# The name of a column that has none, before its number.
UNNAMED = "column "
# Human-normalised Atari scores pass this on a game or two at most.
_LARGE = 100


def _numbers(value: Any, where: str) -> np.ndarray:
    """An array, in which None and JSON's null are masked."""
    try:
        return np.ma.array(np.asarray(value, float), mask=np.asarray(value) == np.array(None))
    except (TypeError, ValueError):
        raise InputError(f"{where} is not an array of numbers.") from None


def _of_npz(path: Path) -> tuple[dict[str, Any], list[str]]:
    """The arrays of a file from `np.savez` or of a report's scores.npz, and any names of tasks."""
    try:
        with np.load(path.expanduser()) as file:
            arrays = dict(file)
    except (OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} cannot be read as arrays: {error}.") from None
    names = [str(name) for name in np.ravel(arrays.pop("tasks", ()))]
    found: dict[str, Any] = {}
    for name in (key.removeprefix("tasks/") for key in arrays if key.startswith("tasks/")):
        final = arrays.get(f"final/{name}", np.empty((0, 0)))
        lost = arrays.get(f"diverged/{name}", np.zeros(final.shape, bool))
        columns = zip(arrays[f"tasks/{name}"], final.T, lost.T, strict=False)
        found[name] = {str(t): np.where(d, np.nan, x)[~np.isnan(x)] for t, x, d in columns}
    return found or arrays, names


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"the key {key!r} comes {count} times in one object.")
    return dict(pairs)


def _of_json(path: Path, notes: list[str]) -> Mapping[str, Any]:
    text = tables.read_text(path)
    try:
        found = json.loads(text, object_pairs_hook=_without_repeats)
    except ValueError as error:
        raise InputError(f"{path} cannot be read as JSON: {error}") from None
    if not isinstance(found, dict):
        raise InputError(f"{path} must hold an object, whose keys are algorithms or tasks.")
    items = (x for one in found.values() for x in (one if isinstance(one, list) else [one]))
    if not any(isinstance(x, list | dict) for x in items):
        notes.append(f"{path} is read as one algorithm, {path.stem}, with a list for each task.")
        return {path.stem: found}
    return found


def _by_task(value: Any, names: Sequence[str], where: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, Mapping | pd.DataFrame):
        for task, runs in value.items():
            scores = np.ma.atleast_1d(_numbers(runs, f"{where} on {task}"))
            if scores.ndim > 1:
                raise InputError(f"{where} on {task} must be a list, with a score for each run.")
            yield str(task), scores
        return
    array = _numbers(value, f"{where}, which has no column named task beside it,")
    if array.ndim not in (2, 3) or not array.size:
        raise InputError(
            f"{where} has the shape {array.shape}. Give an array [runs, tasks], or a table with "
            "the columns algorithm, task, seed and score."
        )
    if names and len(names) != array.shape[1]:
        raise InputError(f"{where} has {array.shape[1]} columns, and tasks has {len(names)} names.")
    final = array if array.ndim == 2 else array[..., -1]
    for column, scores in enumerate(final.T):
        yield names[column] if names else f"{UNNAMED}{column}", scores


def scores(given: Any, reader: Reader, names: Sequence[str], notes: list[str]) -> pd.DataFrame:
    """A dict or a file of arrays, in the form of `Reader.scores`.

    Args:
      given: a dict, or a .npz or .json file of one. An algorithm has an array [runs, tasks]; or
        [runs, tasks, frames], whose last frame is taken; or a dict from tasks to lists of scores.
      reader: settles summaries and blank scores.
      names: of the arrays' columns, if they have any.
      notes: gets a sentence if a file is taken for a single algorithm.
    """
    source = "scores" if isinstance(given, Mapping) else Path(given)
    if isinstance(source, Path) and source.suffix.casefold() == ".npz":
        given, own = _of_npz(source)
        names = own or names
    elif isinstance(source, Path):
        given = _of_json(source, notes)
    rows = [
        (str(source), str(algorithm), task, str(seed), math.nan, score, blank)
        for algorithm, value in given.items()
        for task, runs in _by_task(value, names, f"{algorithm} in {source}")
        if not reader.is_summary(f"in {source}", {"algorithm": str(algorithm), "task": task})
        for seed, (score, blank) in enumerate(
            zip(np.asarray(runs), np.ma.getmaskarray(runs), strict=True)
        )
    ]
    found = pd.DataFrame(rows, columns=["where", *RUN, "step", "score", "blank"])
    if not rows or (found := reader.without_blanks(found)).empty:
        raise InputError(f"{source} has no scores.")
    return found


def check_widths(scores: pd.DataFrame) -> None:
    """Raises `InputError` unless all arrays with unnamed columns have equally many."""
    unnamed = scores[scores["task"].str.startswith(UNNAMED)]
    widths = unnamed.groupby("algorithm")["task"].nunique()
    if widths.nunique() > 1:
        raise InputError(
            f"The arrays of {widths.idxmin()} and {widths.idxmax()} differ in their numbers of "
            "columns, so their tasks cannot be matched. Give each algorithm a dict from tasks to "
            "lists of scores."
        )


def look_normalized(scores: pd.DataFrame) -> bool:
    """Whether all scores are from arrays with unnamed columns, and of the size of rliable's."""
    large = scores["score"].abs().between(_LARGE, math.inf, inclusive="neither")
    return bool(scores["task"].str.startswith(UNNAMED).all() and large.mean() <= 0.1)
