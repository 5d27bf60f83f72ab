"""`report_searches`: how some searches went, from their directories."""

import collections
import dataclasses
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from shoal.agents.experiment.common import files, parsing
from shoal.agents.experiment.config import sweeps
from shoal.agents.experiment.reporting import exports, page, search_figures
from shoal.agents.experiment.tuning import populations, records, setups
from shoal.agents.experiment.tuning.methods import BASELINE, Result
from shoal.agents.experiment.tuning.outcomes import Search
from shoal.blocks.errors import InputError

_OF_A_WINNER = ("score", "retest", "low", "high")
_OF_A_SCHEDULE = ["search", "trial", "start", "stop", "score", "of_winner"]


@dataclasses.dataclass(frozen=True, eq=False)
class SearchReport:
    """The tables of a report on searches. Each has the column `search`, which tells them apart.

    Attributes:
      winners: `name`, `task`, the `steps` and `seconds` of all its trials, and its winner's
        `score`, `retest`, `low`, `high` and `settings`. Repeats of one search share a `name`.
      progress: after each batch, the `steps` and `seconds` so far, and the `best` score so far.
      trials: `trial`, `status`, `steps`, `score` and the searched settings, as in trials.csv.
      schedules: for `pbt`, each `trial`'s `score` and settings from each `start` step to each
        `stop`, and whether that stretch was part `of_winner`'s schedule.
      spaces: each search's space.
      notes: everything irregular about the searches.
    """

    winners: pd.DataFrame
    progress: pd.DataFrame = dataclasses.field(repr=False)
    trials: pd.DataFrame = dataclasses.field(repr=False)
    schedules: pd.DataFrame = dataclasses.field(repr=False)
    spaces: dict[str, dict[str, Any]] = dataclasses.field(repr=False)
    notes: list[str]

    def write(self, out: files.PathLike) -> Path:
        """Writes the page, the figures and the tables into a directory. Gives the page's path."""
        tables = {f"{n}.csv": files.table_as_csv(getattr(self, n)) for n in ("winners", "progress")}
        values = {"report": self, "rows": self.winners.to_dict("records")}
        return exports.publish(
            out,
            search_figures.plates(self),
            tables,
            lambda pictures: page.render("searches.html", pictures, **values),
        )


class _Found(NamedTuple):
    """A search's directory, its search.json, each batch's results, and its winner if it has one."""

    path: Path
    saved: dict[str, Any]
    batches: list[list[Result]]
    winner: Result | None


def is_search(thing: Any) -> bool:
    """Whether this is a `Search`, or the path of one."""
    if isinstance(thing, str | os.PathLike):
        return (Path(thing).expanduser() / records.NAME).is_file()
    return isinstance(thing, Search)


def _result(stored: Mapping[str, Any]) -> Result:
    settings = {n: tuple(v) if isinstance(v, list) else v for n, v in stored["settings"].items()}
    score = float(np.mean([*map(float, stored.get("scores") or [stored["score"]])]))
    return Result(
        stored["trial"], settings, stored["steps"], stored["status"], score, stored["parent"]
    )


def _read(given: Iterable[Any], name: str | None = None) -> Iterator[tuple[str | None, _Found]]:
    for item in given:
        if isinstance(item, Mapping):
            for label, named in item.items():
                yield from _read([named], label)
        elif isinstance(item, list | tuple):
            yield from _read(item, name)
        elif is_search(item):
            path = item.path if isinstance(item, Search) else Path(item).expanduser()
            is_finished = (path / records.BEST).exists()
            saved = records.read(path)
            batches = [[*map(_result, batch["trials"])] for batch in saved["batches"]]
            winner = _result(saved["finalists"][saved["winner"]]) if is_finished else None
            yield name, _Found(path, saved, batches, winner)
        else:
            raise InputError(f"{item} is not the directory of a search: it has no {records.NAME}.")


def _labels(given: list[tuple[str | None, _Found]]) -> list[tuple[str, str]]:
    """Each search's name, which repeats share, and a label that is its own."""
    agents = {one.saved["arguments"]["agent"] for _, one in given}
    form = "{method}" if len(agents) == 1 else "{agent}, {method}"
    names = [name or form.format(**one.saved["arguments"]) for name, one in given]
    counts = collections.Counter(names)
    return [
        (name, name if counts[name] == 1 else f"{name} in {one.path}")
        for name, (_, one) in zip(names, given, strict=True)
    ]


def _progress(one: _Found) -> Iterator[dict[str, Any]]:
    reached: dict[int, int] = {}
    steps, seconds, best = 0, 0.0, -math.inf
    for results, stored in zip(one.batches, one.saved["batches"], strict=True):
        for result in results:
            start = reached.get(result.trial if result.parent is None else result.parent, 0)
            steps += max(result.steps - start, 0) * one.saved["arguments"]["seeds"]
            best = max(best, result.score)
        reached |= {result.trial: result.steps for result in results}
        seconds += stored["seconds"]
        yield {"steps": steps, "seconds": seconds, "best": best if best > -math.inf else math.nan}


def _trials(one: _Found) -> Iterator[dict[str, Any]]:
    latest = {result.trial: result for results in one.batches for result in results}
    stopped = "pruned" if one.winner else "paused"
    for number, result in sorted(latest.items()):
        status = stopped if result.status == "paused" else result.status
        row = {"trial": number, "status": status, "steps": result.steps, "score": result.score}
        yield row | result.settings


def _schedules(one: _Found) -> Iterator[dict[str, Any]]:
    if one.saved["arguments"]["method"] != "pbt":
        return
    line = []
    if one.winner and one.winner.trial != BASELINE:
        line = populations.schedule(one.batches, one.winner.trial)
    won, start = {(stretch.trial, stretch.stop) for stretch in line}, 0
    for results in one.batches:
        for trial, settings, stop, _, score, _ in results:
            row = {"trial": trial, "start": start, "stop": max(stop, start), "score": score}
            yield row | {"of_winner": (trial, stop) in won} | settings
        start = max(result.steps for result in results)


def _task(arguments: Mapping[str, Any]) -> str:
    """The env with its settings. Scores on different ones cannot be compared."""
    own = {n: v for n, v in arguments["settings"].items() if n.startswith(sweeps.ENV)}
    return ", ".join(filter(None, (arguments["env"], parsing.label(dict(sorted(own.items()))))))


def _winner(one: _Found) -> dict[str, Any]:
    *_, spent = {"steps": 0, "seconds": 0.0}, *_progress(one)
    row = {"task": _task(one.saved["arguments"]), "steps": spent["steps"]}
    row |= {"seconds": spent["seconds"], **dict.fromkeys(_OF_A_WINNER, math.nan), "settings": ""}
    if one.winner:
        source = one.path / records.FINALISTS
        try:
            table = pd.read_csv(source, dtype=str).set_index("trial")
            row |= {name: float(table.loc[str(one.winner.trial), name]) for name in _OF_A_WINNER}
        except (OSError, LookupError, ValueError):
            raise InputError(f"{source} is missing or damaged.") from None
        row["settings"] = parsing.label(one.winner.settings)
    return row


def _notes(found: Mapping[str, _Found]) -> Iterator[str]:
    by_task: dict[str, list[dict[str, Any]]] = {}
    for label, one in found.items():
        arguments = one.saved["arguments"]
        by_task.setdefault(_task(arguments), []).append(arguments)
        if not one.winner:
            yield f"{label} has not finished, so it has no winner."
        if arguments["own_storage"]:
            yield f"{label} used a shared storage. Only the trials that it trained are shown."
        if any(name.startswith(sweeps.ENV) for name in arguments["space"]):
            yield f"{label} searched the env's settings, so its winner may have the easiest task."
        if one.winner and one.winner.trial == BASELINE:
            yield f"No trial of {label} beat the baseline: the settings that it started from."
        elif arguments["method"] == "pbt":
            yield f"{label} found a schedule. Its winner's settings are only the last of them."
    # Repeats differ in their seeds, and agents in their spaces, and can be compared all the same.
    free = ("agent", "first_seed", "eval_seed", "space", "tuned")
    for task, each in by_task.items():
        names = (name for name in setups.OF_SCORES if name not in free)
        if differ := [name for name in names if any(one[name] != each[0][name] for one in each)]:
            yield f"The searches on {task} differ in {', '.join(differ)}. Compare them with care."


def report_searches(*searches: Any, out: files.PathLike | None = None) -> SearchReport:
    """Shows how searches went, beside one another. One that is unfinished is shown so far.

    Args:
      *searches: `Search`es, their paths, lists of those, or dicts from your own names to them.
      out: a directory to write the report into, as `SearchReport.write` does.
    """
    if out is not None:
        exports.check_free(out)
    if not (given := list(_read(searches))):
        raise InputError("There is nothing to report. Give the directories of searches.")
    ids = [one.saved["id"] for _, one in given]
    for _, one in (pair for pair in given if ids.count(pair[1].saved["id"]) > 1):
        raise InputError(f"The search in {one.path} comes twice.")
    names, labels = zip(*_labels(given), strict=True)
    found = {label: one for label, (_, one) in zip(labels, given, strict=True)}

    def table(rows_of: Any, columns: list[str]) -> pd.DataFrame:
        rows = [{"search": label} | row for label, one in found.items() for row in rows_of(one)]
        return pd.DataFrame(rows) if rows else pd.DataFrame(columns=columns)

    winners = table(lambda one: [_winner(one)], [])
    winners.insert(1, "name", names)
    result = SearchReport(
        winners=winners,
        progress=table(_progress, ["search", "steps", "seconds", "best"]),
        trials=table(_trials, ["search", "trial", "status", "steps", "score"]),
        schedules=table(_schedules, _OF_A_SCHEDULE),
        spaces={label: one.saved["arguments"]["space"] for label, one in found.items()},
        notes=list(_notes(found)),
    )
    if out is not None:
        result.write(out)
    return result
