"""shoal-train: trains a population of agents."""

import inspect
import signal
import sys
from collections.abc import Sequence
from typing import Any

from shoal.agents import experiment
from shoal.agents.bin.command import Command, entry

_USAGE = """
    Trains every configuration with every seed, batched, and writes a run directory.

      shoal-train --agent=ppo --env=gymnax:CartPole-v1 --steps=200_000 --seeds=4 \\
          --sweep=learning_rate=3e-4,1e-3

    Counts may be written 200000, 200_000 or 2e5. Add --agent or --env to --help for their settings.
"""

_MACHINES = {
    "coordinator": ("HOST:PORT", "For several processes: where process 0 listens."),
    "num_processes": ("N", "How many run this command together. By default 1, or SLURM's tasks."),
    "process_id": ("N", "This one's number, from 0."),
}


def add_common_flags(command: Command, out: str, resume: str) -> None:
    """Defines the flags that shoal-train and shoal-search have besides their options."""
    command.parameters(_MACHINES, inspect.signature(experiment.use_machines))
    command.text("out", "DIR", f"{out} By default a new one under runs/.")
    command.switch("resume", resume)
    command.switch("dry_run", "Prints the plan, with the memory that it needs, and stops.")


def listen_for_interrupts() -> None:
    """Undoes the ignoring of SIGINT that a script starts its background commands with."""
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def start_process(flags: Any, given: dict[str, Any]) -> int:
    """Joins any other processes, and returns this one's number."""
    listen_for_interrupts()
    options = {name: given[name] for name in experiment.RunOptions.describe() if name in given}
    return experiment.use_machines(**{name: flags[name].value for name in _MACHINES}, **options)


def settings_help(flags: Any) -> str:
    """Lists the agents, and the settings of any that --agent and --env name."""
    return _listing(experiment.describe_settings(flags.agent, flags.env))


def _listing(sections: dict[str, dict[str, str]]) -> str:
    lines = []
    for heading, entries in sections.items():
        lines += ["", f"{heading}:", *(entry(name, text) for name, text in entries.items())]
    return "\n".join(lines)


def _train(flags: Any, given: dict[str, Any]) -> int:
    if flags.list is not None:
        print(_listing(experiment.describe_catalog(flags.list, flags.agent)).lstrip())
        return 0
    if start_process(flags, given):
        experiment.follow(**given)
        return 0
    if flags.dry_run:
        print(experiment.describe_training(out=flags.out, resume=flags.resume, **given))
        return 0
    stored_or_default: dict[str, Any] = dict.fromkeys(experiment.RunOptions.describe())
    runs = experiment.train(**stored_or_default | given, out=flags.out, resume=flags.resume)
    if (runs.table["status"] == "diverged").all():
        print("shoal-train: Every run diverged. Try a lower learning_rate.", file=sys.stderr)
        return 1
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the binary, and returns its exit status."""
    command = Command("shoal-train", _USAGE, only_flags=True)
    command.options(experiment.RunOptions.describe())
    resume = "Resumes DIR from its last checkpoint. A larger --steps extends it."
    add_common_flags(command, "The run directory.", resume)
    command.text("list", "agents|presets|envs|SUITE", "Lists those, and stops.")
    return command.run(arguments, lambda flags, _: _train(flags, command.given()), settings_help)


if __name__ == "__main__":
    sys.exit(main())
