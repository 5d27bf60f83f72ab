"""shoal-study: tunes, trains and compares several agents on several tasks."""

import sys
from collections.abc import Sequence
from typing import Any

from shoal.agents import experiment
from shoal.agents.bin import train
from shoal.agents.bin.command import Command
from shoal.agents.experiment import InputError

_USAGE = """
    Tunes some agents on some tasks, trains them on new seeds, and writes a report.

      shoal-study study.toml --out=runs/study

    The smallest file is:

      agents = ["ppo", "pqn"]
      envs = ["gymnax:CartPole-v1", "gymnax:Acrobot-v1"]
      steps = 200_000

    The same command resumes a study. After the file has changed, it trains only what is new.
"""
_MACHINE = ("devices", "learner_devices", "actor_devices", "memory_limit")


def _study(flags: Any, files: list[str], given: dict[str, Any]) -> int:
    if not flags.out:
        raise InputError("Give --out=DIR. See shoal-study --help.")
    if flags.status:
        print(found := experiment.load_study(flags.out))
        return int((found.jobs["status"] == "failed").any())
    if len(files) != 1:
        raise InputError("Give one study file, as in: shoal-study study.toml --out=DIR")
    given |= {"out": flags.out, "keep_runs": flags.keep_runs}
    if flags.dry_run:
        print(experiment.describe_study(files[0], **given))
        return 0
    train.listen_for_interrupts()
    try:
        experiment.study(files[0], launcher=flags.launcher, **given)
    except experiment.StudyError as error:
        print(f"shoal-study: {error}", file=sys.stderr)
        return 1
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the binary, and returns its exit status."""
    command = Command("shoal-study", _USAGE)
    command.text("out", "DIR", "The study's directory. Required.")
    command.switch("dry_run", "Prints the runs, steps, memory and disk that are needed, and stops.")
    command.switch("status", "Prints how far each job in DIR is, and stops.")
    command.text("launcher", "local|slurm", "slurm submits the jobs, and returns at once.", "local")
    command.switch("keep_runs", "Keeps the runs that your own code trained before you edited it.")
    command.options({name: experiment.RunOptions.describe()[name] for name in _MACHINE})
    return command.run(arguments, lambda flags, files: _study(flags, files, command.given()))


if __name__ == "__main__":
    sys.exit(main())
