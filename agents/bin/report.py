"""shoal-report: statistics, figures and a page, from run directories and outside scores."""

import inspect
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal.agents import experiment
from shoal.agents.bin.command import Command
from shoal.agents.experiment import summary
from shoal.agents.experiment.reporting import figures, page, searches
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
    "env_sweeps": ("algorithms|tasks", "What the values of a swept env.NAME count as."),
    "diverged": (
        "omit|lowest",
        "Leaves diverged runs out, or gives them their task's lowest score.",
    ),
    "resamples": ("N", "For each bootstrap interval."),
    "bootstrap_seed": ("N", "Of the resampling."),
}


def _command() -> Command:
    command = Command("shoal-report", _USAGE)
    command.text("out", "DIR", "Where the report is written. Required.")
    command.repeated("scores", "TABLE", "The columns algorithm, task, seed, score and maybe step.")
    command.options(_OPTIONS, inspect.signature(experiment.report))
    return command


def _source(argument: str) -> Any:
    name, equals, path = argument.partition("=")
    return {name: path} if name and equals and not Path(argument).exists() else argument


def _is_search(source: Any) -> bool:
    return searches.is_search(*source.values() if isinstance(source, dict) else [source])


def _of_searches(flags: Any, sources: list[Any]) -> tuple[str, list[str]]:
    for name in ("scores", *_OPTIONS):
        if flags[name].present:
            raise InputError(f"--{name} is for run directories, and these are searches.")
    report = experiment.report_searches(*sources, out=flags.out)
    shown = report.winners.drop(columns=["name", "settings"]).to_dict("split")
    return summary.columns(shown["columns"], shown["data"]), report.notes


def _of_runs(flags: Any, sources: list[Any]) -> tuple[str, list[str]]:
    options = {name: flags[name].value for name in _OPTIONS}
    report = experiment.report(*sources, scores=flags.scores, out=flags.out, **options)
    rows = [
        [algorithm, *(" ".join(filter(None, cell)) for cell in cells)]
        for algorithm, cells in page.aggregates(report).items()
    ]
    return summary.columns(["Algorithm", *figures.METRIC_TITLES.values()], rows), report.notes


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
