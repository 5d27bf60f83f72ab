"""shoal-report: statistics, figures and a page, from run directories and outside scores."""

import inspect
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal.agents import experiment
from shoal.agents.bin import repeats
from shoal.agents.bin.command import Command
from shoal.agents.experiment.common import console
from shoal.agents.experiment.reporting import page, searches
from shoal.blocks.errors import InputError

_USAGE = """
    Compares algorithms over tasks and seeds, with stratified bootstrap intervals.

      shoal-report runs/cartpole runs/acrobot --reference=bounds.csv --out=report

    Each configuration of a sweep is an algorithm of its own. Write NAME=DIR to name one yourself.
    Given the directories of searches, it shows how each went.
"""

_OPTIONS = {
    "reference": ("TABLE", "The columns task, low and high, which normalise to 0 and 1."),
    "evaluations": ("FILE.csv", "A file of shoal-evaluate's in each DIR, in place of eval.csv."),
    "blank_scores": ("refuse|skip|diverged", "What a run's blank last score in a table means."),
    "early_stops": ("infer|crashed|finished", "What it means that an outside run ends early."),
    "env_sweeps": ("tasks|algorithms", "What the values of a swept env.NAME count as."),
    "diverged": ("lowest|omit", "Gives diverged runs their task's lowest score, or omits them."),
    "intervals": ("expanded|percentile", "Widened for few runs, or as rliable makes them."),
    "resamples": ("N", "For each bootstrap interval."),
    "bootstrap_seed": ("N", "Of the resampling."),
}


def _command() -> Command:
    command = Command("shoal-report", _USAGE)
    command.text("out", "DIR", "Where the report is written. Required.")
    command.repeated(
        "scores",
        "TABLE",
        "The columns algorithm, task, seed, score and maybe step; or task, and one for each "
        "algorithm; or rliable's arrays, as .npz or .json.",
    )
    command.repeated("columns", "NAME=TITLE,...", "Your tables' titles, as in score=return.")
    command.switch("normalized", "The scores are on one scale already, so tasks can be pooled.")
    command.repeated("task", "NAME=DIR", "Your own name for a directory's env.")
    command.parameters(_OPTIONS, inspect.signature(experiment.report))
    return command


def _source(argument: str) -> Any:
    name, equals, path = argument.partition("=")
    return {name: path} if name and equals and not Path(argument).exists() else argument


def _is_search(source: Any) -> bool:
    return searches.is_search(*source.values() if isinstance(source, dict) else [source])


def _of_searches(flags: Any, sources: list[Any]) -> tuple[str, list[str]]:
    for name in ("scores", "columns", "normalized", "task", *_OPTIONS):
        if flags[name].present:
            raise InputError(f"--{name} is for run directories, and these are searches.")
    report = experiment.report_searches(*sources, out=flags.out)
    shown = report.winners.drop(columns=["name", "settings"]).to_dict("split")
    return console.format_table(shown["columns"], shown["data"]), report.notes


def _tasks(items: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for item in items:
        ((name, path),) = repeats.assignments("task", [item]).items()
        if found.setdefault(path, name) != name:
            raise InputError(f"--task gives {path} two names: {found[path]} and {name}.")
    return found


def _of_runs(flags: Any, sources: list[Any]) -> tuple[str, list[str]]:
    options = {name: flags[name].value for name in ("scores", "normalized", "out", *_OPTIONS)}
    # A title may have a comma in it, so only one before the next NAME= ends it.
    pairs = [pair for item in flags.columns for pair in re.split(r",(?=\s*\w+\s*=)", item)]
    columns = repeats.assignments("columns", pairs)
    report = experiment.report(*sources, columns=columns, tasks=_tasks(flags.task), **options)
    header, cells = page.aggregates(report)
    rows = [[" ".join(filter(None, cell)) for cell in row] for row in cells]
    return console.format_table(header, rows), report.notes


def _report(flags: Any, others: list[str]) -> int:
    if not flags.out:
        raise InputError("Give --out=DIR. See shoal-report --help.")
    sources = [*map(_source, others)]
    make = _of_searches if sources and all(map(_is_search, sources)) else _of_runs
    table, notes = make(flags, sources)
    print(table, end="\n\n")
    for note in notes:
        print(f"Note: {note}")
    print(f"Wrote {Path(flags.out, 'report.html')}, with its figures and tables beside it.")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the binary, and gives its exit status."""
    return _command().run(arguments, _report)


if __name__ == "__main__":
    sys.exit(main())
