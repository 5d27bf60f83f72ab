"""shoal-evaluate: plays, films and exports the policies of a run directory."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal.agents import experiment
from shoal.agents.bin.command import Command
from shoal.agents.experiment import parsing, summary, video
from shoal.agents.experiment.protocol import ACTIONS
from shoal.agents.experiment.storage import files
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


def _select(runs: experiment.Runs, which: str) -> experiment.Runs:
    if which == "all":
        return runs
    if which == "best":
        return runs[[runs.best().number]]
    try:
        numbers = [parsing.count("run", text, 0, len(runs) - 1) for text in which.split(",")]
    except InputError as error:
        raise InputError(f"--runs must be all, best, or numbers such as 3,5: {error}") from None
    return runs[list(dict.fromkeys(numbers))]


def _check_outputs(flags: Any) -> None:
    paths = [files.check_new(path) for path in (flags.out, flags.video, flags.export) if path]
    if len({path.resolve() for path in paths}) < len(paths):
        raise InputError("--out, --video and --export must name different files.")
    if flags.eval_actions:
        parsing.check_choice("eval_actions", flags.eval_actions, ACTIONS)
    if flags.video:
        video.check_path(flags.video)
    if flags.export and Path(flags.export).suffix not in (".safetensors", ".jax"):
        raise InputError(
            "--export must end in .safetensors, for weights that Shoal loads, or in .jax, for a "
            "jax.export artifact that runs without it."
        )


def _evaluate(flags: Any, others: list[str]) -> int:
    if len(others) != 1:
        raise InputError("Give one run directory, as in: shoal-evaluate runs/first")
    _check_outputs(flags)
    experiment.use_devices(flags.devices)
    of_one = flags.video or flags.export
    runs = experiment.load(others[0], agent=flags.agent, env=flags.env)
    runs = _select(runs, flags.runs or ("best" if of_one else "all"))
    if of_one and (len(runs) > 1 or flags.step == "all"):
        raise InputError("--video and --export take one policy. Choose one by --runs and --step.")
    if of_one and runs[0].status == "diverged" and flags.step is None:
        raise InputError(f"Run {runs[0].number} diverged. Choose another, or an earlier --step.")
    protocol = {name: flags[name].value or runs.manifest[name] for name in _EPISODES}
    settings = parsing.assignments("set", flags.set)
    options = {"step": flags.step, "settings": settings, **protocol}
    plays = flags.out or not of_one or parsing.count("eval_episodes", flags.eval_episodes or 1)
    if settings and not (plays or flags.video):
        raise InputError("--set changes the env, and with --eval_episodes=0 none is played.")

    # The video comes first, so that an env that cannot be drawn costs no evaluation.
    if flags.video:
        runs[0].save_video(flags.video, **options)
    if plays:
        episodes = runs.evaluate(
            **options, eval_episodes=flags.eval_episodes, devices=flags.devices
        )
        print(summary.of_episodes(runs, episodes, protocol | settings))
    if flags.out:
        files.create(flags.out, files.table_as_csv(episodes))
    if flags.export and flags.export.endswith(".jax"):
        sampled = protocol["eval_actions"] == "sampled"
        runs[0].policy(flags.step).export(flags.export, sampled=sampled)
    elif flags.export:
        runs[0].policy(flags.step).save(flags.export)
    for path in filter(None, (flags.out, flags.video, flags.export)):
        print(f"Wrote {path}")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the binary, and gives its exit status."""
    return _command().run(arguments, _evaluate)


if __name__ == "__main__":
    sys.exit(main())
