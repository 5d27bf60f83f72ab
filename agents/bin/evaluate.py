"""shoal-evaluate: evaluates, renders and exports the policies of a run directory."""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shoal.agents import experiment
from shoal.agents.bin import repeats
from shoal.agents.bin.command import Command
from shoal.agents.experiment import InputError, RunOptions

_USAGE = """
    Evaluates the policies of a run directory again, and renders or exports one of them.

      shoal-evaluate runs/first --runs=best --eval_episodes=1000 --eval_seed=1

    The eval_ flags default to what training used, so with none it repeats the final evaluation.
"""


def _command() -> Command:
    command, declared = Command("shoal-evaluate", _USAGE), RunOptions.describe()
    command.text(
        "runs", "all|best|3,5", "Which runs. By default all; best for --video or --export."
    )
    command.text("step", "N|all", "Which snapshot. By default the last.")
    command.options({n: declared[n] for n in RunOptions.names(evaluation=True)}, defaults=False)
    command.repeated("set", "env.NAME=VALUE", "An env setting, in place of that of training.")
    command.text("env", "NAME", "Another env; or the import: name that training used.")
    command.text("agent", "NAME", "The import: name that training used.")
    command.text("devices", "N", "How many devices to use. By default all.")
    command.text("out", "FILE.csv", "Writes a row for each episode, with the columns of eval.csv.")
    command.text("video", "FILE.gif", "Renders one run's first episode.")
    command.text("export", "FILE", "Writes one run's policy: FILE.safetensors, or FILE.jax.")
    return command


def _best_of_each_task(runs: experiment.Runs, single: bool) -> list[int]:
    finished = (runs.table["status"] == "ok") & np.isfinite(runs.table[runs.measure].astype(float))
    tasks = (runs[finished] if finished.any() else runs).by_task()
    best = {task: subset.best().number for task, subset in tasks.items()}
    if single and len(best) > 1:
        choices = [f"--runs={run} for {task}" for task, run in best.items()][:8]
        raise InputError(
            "These runs are of different tasks, so no one run is the best. Choose the best of "
            f"one: {'; '.join(choices)}."
        )
    return [*best.values()]


def _numbers(text: str, num_runs: int) -> list[int]:
    for word in text.split(","):
        if not (word.strip().isdecimal() and int(word) < num_runs):
            raise InputError(
                f"--runs must be all, best, or numbers such as 3,5: {word!r} is not a whole number "
                f"of at least 0 and at most {num_runs - 1:,}."
            )
    return list(dict.fromkeys(map(int, text.split(","))))


def _select(runs: experiment.Runs, flags: Any, single: bool) -> experiment.Runs:
    """Returns the runs that --runs names. If `single`, they must amount to one policy."""
    which = flags.runs or ("best" if single else "all")
    if which == "best":
        runs = runs[_best_of_each_task(runs, single)]
    elif which != "all":
        runs = runs[_numbers(which, len(runs))]
    if single and (len(runs) > 1 or flags.step == "all"):
        raise InputError("--video and --export take one policy. Choose one by --runs and --step.")
    if single and runs[0].status == "diverged" and flags.step is None:
        raise InputError(f"Run {runs[0].number} diverged. Choose another, or an earlier --step.")
    return runs


def _evaluate(command: Command, flags: Any, others: list[str]) -> int:
    if len(others) != 1:
        raise InputError("Give one run directory, as in: shoal-evaluate runs/first")
    if flags.export and Path(flags.export).suffix not in (".safetensors", ".jax"):
        raise InputError(
            "--export must end in .safetensors, for weights that Shoal loads, or in .jax, for a "
            "jax.export artifact that runs without it."
        )
    paths = [path for path in (flags.video, flags.out, flags.export) if path]
    single, settings = bool(flags.video or flags.export), repeats.assignments("set", flags.set)
    with experiment.write_together(*paths):
        experiment.use_devices(flags.devices)
        runs = _select(experiment.load(others[0], agent=flags.agent, env=flags.env), flags, single)
        options = RunOptions.from_manifest(runs.manifest, **command.given())
        only_saves = single and not flags.out and flags.eval_episodes and not options.eval_episodes
        if settings and only_saves and not flags.video:
            raise InputError("--set changes the env, and with --eval_episodes=0 none is used.")
        arguments = {"step": flags.step, "settings": settings, **command.given()}
        # The video comes first, so that an env that cannot be rendered costs no evaluation.
        if flags.video:
            runs[0].save_video(flags.video, **arguments)
        if not only_saves:
            runs.evaluate(**arguments, devices=flags.devices, out=flags.out, verbose=True)
        if flags.export and flags.export.endswith(".jax"):
            sampled = options.eval_actions == "sampled"
            runs[0].policy(flags.step).export(flags.export, sampled=sampled)
        elif flags.export:
            runs[0].policy(flags.step).save(flags.export)
    for path in paths:
        print(f"Wrote {path}")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the binary, and returns its exit status."""
    command = _command()
    return command.run(arguments, functools.partial(_evaluate, command))


if __name__ == "__main__":
    sys.exit(main())
