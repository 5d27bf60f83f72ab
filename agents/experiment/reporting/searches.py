"""`report_searches`: how some searches went, from their directories."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from shoal.agents.experiment.common import console, files, parsing
from shoal.agents.experiment.config.sweeps import ENV
from shoal.agents.experiment.reporting import labels, write
from shoal.agents.experiment.reporting.figures import searches as figures
from shoal.agents.experiment.reporting.figures import style
from shoal.agents.experiment.reporting.options import ReportOptions
from shoal.agents.experiment.reporting.write import Files
from shoal.agents.experiment.tuning import records, setups
from shoal.agents.experiment.tuning.analysis import importances, learning_curves
from shoal.agents.experiment.tuning.methods import BASELINE, pbt
from shoal.agents.experiment.tuning.outcomes import Search
from shoal.blocks.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False)
class SearchReport:
    """The tables that compare searches, by their column `search`. Printing it shows the winners.

    Attributes:
      winners: `name`, `task`, the `steps` and `seconds` of all its trials, and its winner's
        `trial`, `score`, `retest`, `low`, `high` and `settings`. Repeats of one search share a
        `name`.
      progress: after each batch, the `steps` and `seconds` so far, and the `best` score so far.
      trials: `trial`, `status`, `steps`, `score` and the searched settings, as in trials.csv.
      schedules: for `pbt`, each `trial`'s `score` and settings from each `start` step to each
        `stop`, and whether that round was part `of_winner`'s schedule.
      importances: each `setting`'s `importance`, for searches of at least 8 trials.
      curves: each `trial`'s training `return` at each `step`, as a mean over its seeds.
      spaces: each search's space.
      notes: everything irregular about the searches.
    """

    winners: pd.DataFrame
    progress: pd.DataFrame = dataclasses.field(repr=False)
    trials: pd.DataFrame = dataclasses.field(repr=False)
    schedules: pd.DataFrame = dataclasses.field(repr=False)
    spaces: dict[str, dict[str, Any]] = dataclasses.field(repr=False)
    notes: list[str]
    importances: pd.DataFrame = dataclasses.field(repr=False)
    curves: pd.DataFrame = dataclasses.field(repr=False)
    _options: ReportOptions = dataclasses.field(repr=False)

    def __str__(self) -> str:
        shown = self.winners.drop(columns=["name", "settings", "trial"]).to_dict("split")
        return write.with_notes(console.format_table(shown["columns"], shown["data"]), self.notes)

    def _draw(self) -> write.Figures:
        names = list(self.winners["name"].unique())
        chosen = style.Style(names, style.looks(names), {}, self._options.width)
        if len(self.progress):
            yield "progress", figures.progress(self.progress, self.winners, chosen), self.progress
        retested = self.winners.query("-inf < retest < inf").groupby("task", sort=False)
        for i, (_, winners) in enumerate(retested, start=1):
            yield f"retests_{i}", figures.retests(winners, chosen), winners
        for i, (search, space) in enumerate(self.spaces.items(), start=1):
            tables = self.trials, self.schedules, self.importances, self.curves
            trials, rounds, shares, curves = (table[table["search"] == search] for table in tables)
            if len(trials):
                yield f"settings_{i}", figures.settings(trials, space, chosen), trials
            if len(curves):
                winner = self.winners["trial"][i - 1]
                yield f"curves_{i}", figures.curves(curves, trials, winner, chosen), curves
            if len(shares):
                yield f"importances_{i}", figures.importances(shares, chosen), shares
            if len(rounds):
                yield f"schedules_{i}", figures.schedules(rounds, space, chosen), rounds

    def figures(self) -> dict[str, Figure]:
        """Draws the figures, for you to change or to save.

        Returns:
          Each matplotlib figure, under the name that its files have, such as "progress".
        """
        return {name: figure for name, figure, _ in write.draw(self._draw(), self._options.width)}

    def write(self, out: files.PathLike) -> Path:
        """Writes the page, the figures and the tables.

        Args:
          out: the directory. An earlier report in it is not overwritten.

        Returns:
          The page's path.
        """
        return write.publish(out, self._files)

    def _files(self) -> Files:
        tables = {f"{n}.csv": files.table_as_csv(getattr(self, n)) for n in ("winners", "progress")}
        drawn = write.draw(self._draw(), self._options.width)
        return write.render(drawn, tables, "searches.html", {"report": self}, self._options.formats)


def is_search(source: Any) -> bool:
    """Tells what `report_searches` takes from what `report` takes.

    Args:
      source: a path, a `Search` or `Runs`.

    Returns:
      Whether it is a `Search`, or a directory with a search.json.
    """
    if isinstance(source, str | os.PathLike):
        return Path(source, records.NAME).expanduser().is_file()
    return isinstance(source, Search)


def retest(source: Any) -> tuple[Path, int | None] | None:
    """Returns the re-test of a search, or of its folder `retest`, and the winner's configuration.

    The winner is None until the search has finished. For any other source it returns None.
    """
    if isinstance(source, str | os.PathLike) and not is_search(source):
        folder = Path(source).expanduser()
        if folder.resolve().name != records.RETEST or not is_search(folder.resolve().parent):
            return None
        search = _StoredSearch(folder.resolve().parent)
    elif is_search(source):
        search = _StoredSearch(source)
        folder = search.path / records.RETEST
    else:
        return None
    if search.arguments["method"] == "pbt":
        raise InputError(
            f"{search.path} found a schedule, whose re-test keeps no runs to compare. For the "
            "report on searches, give shoal-report only searches, or call report_searches."
        )
    return folder, search.winner and search.saved["winner"]


class _StoredSearch:
    """A search's directory, as rows of a report's tables."""

    def __init__(self, source: Any) -> None:
        if not is_search(source):
            raise InputError(f"{source} is not a search's directory: it has no {records.NAME}.")
        self.path = Path(getattr(source, "path", source)).expanduser()
        is_finished = (self.path / records.BEST).exists()
        self.saved = saved = records.read(self.path)
        self.arguments = saved["arguments"]
        self.batches = [[*map(records.result, batch["trials"])] for batch in saved["batches"]]
        self.winner = records.result(saved["finalists"][saved["winner"]]) if is_finished else None
        # Scores under different env settings cannot be compared.
        of_env = {n: v for n, v in sorted(self.arguments["settings"].items()) if n.startswith(ENV)}
        env = self.arguments["task"] or self.arguments["env"]
        self.task = ", ".join(filter(None, (env, parsing.label(of_env))))
        self.algorithm = self.arguments["algorithm"] or self.arguments["agent"]

    def progress(self) -> Iterator[dict[str, Any]]:
        reached: dict[int, int] = {}
        steps, seconds, best = 0, 0.0, -np.inf
        for results, batch in zip(self.batches, self.saved["batches"], strict=True):
            for result in results:
                start = reached.get(result.trial if result.parent is None else result.parent, 0)
                steps += max(result.steps - start, 0) * self.arguments["seeds"]
                best = max(best, result.score)
            reached |= {result.trial: result.steps for result in results}
            seconds += batch["seconds"]
            yield {"steps": steps, "seconds": seconds, "best": best if best > -np.inf else np.nan}

    def trials(self) -> Iterator[dict[str, Any]]:
        latest = {result.trial: result for results in self.batches for result in results}
        for trial, settings, steps, status, score, _ in map(latest.__getitem__, sorted(latest)):
            status = "pruned" if self.winner and status == "paused" else status
            yield {"trial": trial, "status": status, "steps": steps, "score": score} | settings

    def schedules(self) -> Iterator[dict[str, Any]]:
        won, start = set(), 0
        rounds = self.batches if self.arguments["method"] == "pbt" else []
        if rounds and self.winner and self.winner.trial != BASELINE:
            won = {(r.trial, r.stop) for r in pbt.schedule(rounds, self.winner.trial)}
        for results in rounds:
            for trial, settings, stop, _, score, _ in results:
                row = {"trial": trial, "start": start, "stop": max(stop, start), "score": score}
                yield row | {"of_winner": (trial, stop) in won} | settings
            start = max(result.steps for result in results)

    def winners(self) -> Iterator[dict[str, Any]]:
        *_, spent = {"steps": 0, "seconds": 0.0}, *self.progress()
        scores = dict.fromkeys(("score", "retest", "low", "high"), np.nan)
        source = self.path / records.FINALISTS
        if self.winner:
            try:
                table = pd.read_csv(source, dtype=str).set_index("trial")
                scores = {name: float(table.loc[str(self.winner.trial), name]) for name in scores}
            except (OSError, LookupError, ValueError):
                raise InputError(f"{source} is missing or damaged.") from None
        row = {"task": self.task, "steps": spent["steps"], "seconds": spent["seconds"]}
        settings = parsing.label(getattr(self.winner, "settings", {}))
        yield row | scores | {"settings": settings, "trial": getattr(self.winner, "trial", None)}

    def importances(self) -> list[dict[str, Any]]:
        return importances.of_search(self.saved).to_dict("records")

    def curves(self) -> list[dict[str, Any]]:
        return learning_curves.of_search(self.path, self.saved).to_dict("records")


def _notes(searches: Mapping[str, _StoredSearch]) -> Iterator[str]:
    by_task: dict[str, list[dict[str, Any]]] = {}
    for label, search in searches.items():
        by_task.setdefault(search.task, []).append(search.arguments)
        if not search.winner:
            yield f"{label} has not finished, so it has no winner."
        if search.arguments["own_storage"]:
            yield f"{label} used a shared storage. Only the trials that it trained are shown."
        if any(name.startswith(ENV) for name in search.arguments["space"]):
            yield f"{label} searched the env's settings, so its winner may have the easiest task."
        if search.winner and search.winner.trial == BASELINE:
            yield f"No trial of {label} beat the baseline: the settings that it started from."
        elif search.arguments["method"] == "pbt":
            yield f"{label} found a schedule. Its winner's settings are only the last of them."
    # Repeats differ in their seeds, and agents in their spaces, and can be compared all the same.
    free = ("agent", "first_seed", "eval_seed", "space", "tuned")
    for task, (first, *others) in by_task.items():
        compared = map(setups.scoring_arguments, (first, *others))
        names = dict.fromkeys(name for values in compared for name in values if name not in free)
        if differ := [name for name in names if any(x[name] != first[name] for x in others)]:
            yield f"The searches on {task} differ in {', '.join(differ)}. Compare them with care."


def report_searches(
    *searches: Any, out: files.PathLike | None = None, width: Any = None, formats: Any = None
) -> SearchReport:
    """Shows how searches went, beside one another. An unfinished one is shown so far.

    Args:
      *searches: `Search`es, their paths, lists of those, or dicts from your own names to them.
      out: a directory to write the report into, as `SearchReport.write` does.
      width: as in `report`.
      formats: as in `report`.

    Returns:
      The tables.
    """
    options = ReportOptions(width=width, formats=formats)
    write.check_free(out)
    if not (given := [(name, _StoredSearch(item)) for name, item in labels.flatten(searches)]):
        raise InputError("There is nothing to report. Give the directories of searches.")
    ids = [search.saved["id"] for _, search in given]
    for search in (search for _, search in given if ids.count(search.saved["id"]) > 1):
        raise InputError(f"The search in {search.path} comes twice.")
    form = "{0}, {1}" if len({search.algorithm for _, search in given}) > 1 else "{1}"
    names = [name or form.format(s.algorithm, s.arguments["method"]) for name, s in given]
    by_label = {
        name if names.count(name) == 1 else f"{name} in {search.path}": search
        for name, (_, search) in zip(names, given, strict=True)
    }

    def table(rows_of: Any, *columns: str) -> pd.DataFrame:
        rows = [{"search": label} | row for label, s in by_label.items() for row in rows_of(s)]
        return pd.DataFrame(rows) if rows else pd.DataFrame(columns=["search", *columns])

    result = SearchReport(
        winners=table(_StoredSearch.winners),
        progress=table(_StoredSearch.progress, "steps", "seconds", "best"),
        trials=table(_StoredSearch.trials, "trial", "status", "steps", "score"),
        schedules=table(_StoredSearch.schedules, "trial", "start", "stop", "score", "of_winner"),
        spaces={label: search.arguments["space"] for label, search in by_label.items()},
        notes=list(_notes(by_label)),
        importances=table(_StoredSearch.importances, "setting", "importance"),
        curves=table(_StoredSearch.curves, "trial", "step", "return"),
        _options=options,
    )
    result.winners.insert(1, "name", names)
    if out is not None:
        result.write(out)
    return result
