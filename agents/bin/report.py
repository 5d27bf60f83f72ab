"""shoal-report: statistics, figures and a page, from run directories and outside scores."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal.agents import experiment
from shoal.agents.bin import repeats
from shoal.agents.bin.command import Command
from shoal.agents.experiment import InputError

_USAGE = """
    Compares algorithms over tasks and seeds, with stratified bootstrap intervals.

      shoal-report runs/cartpole runs/acrobot --reference=bounds.csv --out=report

    Each configuration of a sweep is an algorithm of its own. Write NAME=DIR to name one yourself.
    Given only searches, it shows how each went; their folders retest compare the winners. Given a
    study, it draws that study's report again. --out is required.
"""


def _command() -> Command:
    command = Command("shoal-report", _USAGE)
    command.repeated(
        "scores",
        "TABLE",
        "The columns algorithm, task, seed, score and maybe step; or task, and one for each "
        "algorithm; or rliable's arrays, as .npz or .json.",
    )
    command.repeated("columns", "NAME=TITLE,...", "Your tables' titles, as in score=return.")
    command.repeated("task", "NAME=DIR", "Your own name for a directory's env.")
    command.repeated(
        "show", "NAME", "An algorithm for the figures, in order. It may have wildcards."
    )
    command.repeated("label", "NAME=TEXT", "What the figures call an algorithm or a task.")
    command.repeated("color", "NAME=COLOR", "An algorithm's colour, such as red or #0072B2.")
    command.options(experiment.ReportOptions.describe())
    return command


def _name_and_path(argument: str) -> tuple[str | None, str]:
    name, equals, path = argument.partition("=")
    return (name, path) if name and equals and not Path(argument).exists() else (None, argument)


def _tasks(items: list[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for item in items:
        ((name, path),) = repeats.assignments("task", [item]).items()
        if names.setdefault(path, name) != name:
            raise InputError(f"--task gives {path} two names: {names[path]} and {name}.")
    return names


def _columns(items: list[str]) -> dict[str, str]:
    # A title may have a comma in it, so only one before the next NAME= ends it.
    pairs = [pair for item in items for pair in re.split(r",(?=\s*\w+\s*=)", item)]
    return repeats.assignments("columns", pairs)


def _report(flags: Any, arguments: list[str], options: dict[str, Any]) -> int:
    if not flags.out:
        raise InputError("Give --out=DIR. See shoal-report --help.")
    named = [*map(_name_and_path, arguments)]
    sources = [{name: path} if name else path for name, path in named]
    if any(experiment.is_study(path) for _, path in named):
        if len(named) > 1 or named[0][0]:
            raise InputError("A study has a report of its own. Give its directory alone, unnamed.")
        lists = {"scores": "scores", "columns": "columns", "task": "tasks", "label": "labels"}
        lists |= {"show": "show", "color": "colors"}
        options |= {name: flags[flag].value for flag, name in lists.items() if flags[flag].present}
        print(experiment.load_study(named[0][1]).report(**options))
    elif named and all(experiment.is_search(path) for _, path in named):
        for name in ("scores", "columns", "task", "show", "label", "color", *options):
            if name not in ("out", "width", "formats") and flags[name].present:
                raise InputError(f"--{name} is for run directories, and these are searches.")
        print(experiment.report_searches(*sources, **options))
    else:
        options |= {"columns": _columns(flags.columns), "tasks": _tasks(flags.task)}
        options |= {"show": flags.show, "labels": flags.label, "colors": flags.color}
        print(experiment.report(*sources, scores=flags.scores, **options))
    print(f"Wrote {Path(flags.out, 'report.html')}, with its figures and tables beside it.")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the binary, and returns its exit status."""
    command = _command()
    return command.run(arguments, lambda flags, others: _report(flags, others, command.given()))


if __name__ == "__main__":
    sys.exit(main())
