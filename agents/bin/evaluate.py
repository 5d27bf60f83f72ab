"""shoal-evaluate: plays, films and exports the policies of a run directory."""

import functools
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shoal.agents import experiment
from shoal.agents.bin import repeats
from shoal.agents.bin.command import Command
from shoal.agents.experiment.common import files, outputs, parsing
from shoal.agents.experiment.results import ranking, summary
from shoal.blocks.errors import InputError

_USAGE = """
    Plays the policies of a run directory again, and films or exports one of them.

      shoal-evaluate runs/first --runs=best --eval_episodes=1000 --eval_seed=1

    The eval_ flags default to what training used, so with none it repeats the final evaluation.
"""

_EPISODES = ("eval_seed", "eval_actions", "eval_max_steps")


def _command() -> Command:
    command = Command("shoal-evaluate", _USAGE)
    command.text(
        "runs", "all|best|3,5", "Which runs. By default all; best for --video or --export."
    )
    command.text("step", "N|all", "Which snapshot. By default the last.")
    command.text("eval_episodes", "N", "Episodes for each policy. 0 only films or exports.")
    command.text("eval_seed", "N", "Sets the episodes, which are the same for all runs.")
    command.text("eval_actions", "greedy|sampled", "How policies choose their actions.")
    command.text("eval_max_steps", "N", "Cuts episodes short. 0 leaves them the task's own length.")
    command.repeated("set", "env.NAME=VALUE", "An env setting, in place of that of training.")
    command.text("env", "NAME", "Another env; or the import: name that training used.")
    command.text("agent", "NAME", "The import: name that training used.")
    command.text("devices", "N", "How many to use. By default all.")
    command.text("out", "FILE.csv", "Writes a row for each episode, with the columns of eval.csv.")
    command.text("video", "FILE.gif", "Films one run's first episode.")
    command.text("export", "FILE", "Writes one run's policy: FILE.safetensors, or FILE.jax.")
    return command


def _best_of_each_task(runs: experiment.Runs) -> dict[str, int]:
    finished = np.isfinite(ranking.scores(runs.table, runs.measure))
    tasks = (runs[finished] if finished.any() else runs).by_task()
    return {task: own.best().number for task, own in tasks.items()}


def _select(runs: experiment.Runs, which: str, of_one: bool) -> experiment.Runs:
    if which == "all":
        return runs
    if which == "best":
        best = _best_of_each_task(runs)
        if of_one and len(best) > 1:
            some = [f"--runs={run} for {task}" for task, run in best.items()][:8]
            raise InputError(
                "These runs played different tasks, so no one run is the best. Choose the best of "
                f"one: {'; '.join(some)}."
            )
        return runs[[*best.values()]]
    try:
        numbers = [parsing.count("run", text, 0, len(runs) - 1) for text in which.split(",")]
    except InputError as error:
        raise InputError(f"--runs must be all, best, or numbers such as 3,5: {error}") from None
    return runs[list(dict.fromkeys(numbers))]


def _check_outputs(flags: Any) -> None:
    paths = [outputs.check_new(path) for path in (flags.out, flags.video, flags.export) if path]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("--out, --video and --export must name different files.")
    if flags.eval_actions:
        parsing.check_choice("eval_actions", flags.eval_actions, ("greedy", "sampled"))
    if flags.video and Path(flags.video).suffix.casefold() != ".gif":
        raise InputError(f"--video={flags.video} must end in .gif.")
    if flags.export and Path(flags.export).suffix not in (".safetensors", ".jax"):
        raise InputError(
            "--export must end in .safetensors, for weights that Shoal loads, or in .jax, for a "
            "jax.export artifact that runs without it."
        )


def _in_memory(name: str, save: Callable[[Path], None]) -> bytes:
    """What a function would write to a file, so that all outputs can appear together."""
    with tempfile.TemporaryDirectory() as folder:
        save(path := Path(folder, Path(name).name))
        return path.read_bytes()


def _evaluate(flags: Any, others: list[str]) -> int:
    if len(others) != 1:
        raise InputError("Give one run directory, as in: shoal-evaluate runs/first")
    _check_outputs(flags)
    experiment.use_devices(flags.devices)
    of_one = flags.video or flags.export
    runs = experiment.load(others[0], agent=flags.agent, env=flags.env)
    runs = _select(runs, flags.runs or ("best" if of_one else "all"), bool(of_one))
    if of_one and (len(runs) > 1 or flags.step == "all"):
        raise InputError("--video and --export take one policy. Choose one by --runs and --step.")
    if of_one and runs[0].status == "diverged" and flags.step is None:
        raise InputError(f"Run {runs[0].number} diverged. Choose another, or an earlier --step.")
    protocol = {name: flags[name].value or runs.manifest[name] for name in _EPISODES}
    settings = repeats.assignments("set", flags.set)
    options = {"step": flags.step, "settings": settings, **protocol}
    plays = flags.out or not of_one or parsing.count("eval_episodes", flags.eval_episodes or 1)
    if settings and not (plays or flags.video):
        raise InputError("--set changes the env, and with --eval_episodes=0 none is played.")

    # The video comes first, so that an env that cannot be drawn costs no evaluation.
    contents = {}
    if flags.video:
        contents[flags.video] = _in_memory(flags.video, lambda p: runs[0].save_video(p, **options))
    if plays:
        episodes = runs.evaluate(
            **options, eval_episodes=flags.eval_episodes, devices=flags.devices
        )
        print(summary.format_evaluation(runs, episodes, protocol | settings))
    if flags.out:
        contents[flags.out] = files.table_as_csv(episodes)
    if flags.export:
        policy, sampled = runs[0].policy(flags.step), protocol["eval_actions"] == "sampled"
        export = functools.partial(policy.export, sampled=sampled)
        save = export if flags.export.endswith(".jax") else policy.save
        contents[flags.export] = _in_memory(flags.export, save)
    outputs.create_all(contents)
    for path in contents:
        print(f"Wrote {path}")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the binary, and gives its exit status."""
    return _command().run(arguments, _evaluate)


if __name__ == "__main__":
    sys.exit(main())
