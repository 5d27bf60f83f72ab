"""shoal-train: trains a population of agents."""

import inspect
import signal
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from shoal.agents import experiment
from shoal.agents.bin import repeats
from shoal.agents.bin.command import Command, entry
from shoal.agents.experiment.config import help_text, scaling
from shoal.agents.experiment.runners.distributed import follower, leader
from shoal.agents.experiment.training import api, outline

_USAGE = """
    Trains every configuration with every seed, batched, and writes a run directory.

      shoal-train --agent=ppo --env=gymnax:CartPole-v1 --steps=200_000 --seeds=4 \\
          --sweep=learning_rate=3e-4,1e-3

    Counts may be written 200000, 200_000 or 2e5. Add --agent or --env to --help for their settings.
"""

# The flags that are arguments of `experiment.train` under the same name, and take its defaults.
OPTIONS = {
    "agent": ("NAME", "A built-in agent, or import:MODULE for your own. Required."),
    "env": (
        "NAME",
        "gymnax:ID, jumanji:ID, brax:ID, toy:ID, a bare id of those, envpool:ID, gymnasium:ID, or "
        "import:MODULE.FACTORY. Required.",
    ),
    "steps": ("N", "Environment steps for each run, rounded down to whole iterations. Required."),
    "seeds": ("N", "How many seeds each configuration gets."),
    "first_seed": ("N", "The first of them."),
    "configs": ("TABLE", "A CSV file with a configuration in each row, and settings as columns."),
    "preset": ("auto|none", "auto starts from the tuned settings for this agent and env, if any."),
    "log_every": ("N", "Steps between rows of train.csv. By default, about 100 rows a run."),
    "eval_every": ("N", "Steps between snapshots, each of which is evaluated; 0 for the end only."),
    "eval_when": ("during|after", "Whether snapshots are evaluated during training or after it."),
    "eval_episodes": ("N", "Episodes in each evaluation. 0 turns evaluation off."),
    "eval_seed": ("N", "Sets the episodes, which are the same for all runs and snapshots."),
    "eval_actions": ("greedy|sampled", "How evaluated policies choose their actions."),
    "eval_max_steps": ("N", "Cuts evaluation episodes short. 0 leaves them the task's own length."),
    "checkpoint_every": (
        "N",
        "Steps between checkpoints. By default, five minutes. With 0, only on SIGINT or SIGTERM.",
    ),
    "memory_limit": (
        "SIZE",
        "Such as 4GiB. Runs that do not fit train in waves. By default, 80% of what is free.",
    ),
    "devices": ("N", "How many to use. By default every accelerator, or one for each CPU core."),
}
_SCALING = {
    "split": ("runs|data", "Whether each device gets runs of its own, or a share of every run."),
    "loop": (
        "synchronous|pipelined",
        "For a simulator: pipelined collects while it learns, with the weights of one update ago.",
    ),
    "learner_devices": ("I,J", "The numbers of the devices that learn, in place of --devices."),
    "actor_devices": ("I,J", "For a simulator: those that act, each with a thread of its own."),
}
_MACHINES = {
    "coordinator": ("HOST:PORT", "For several processes: where process 0 listens."),
    "num_processes": ("N", "How many run this command together. By default 1, or SLURM's tasks."),
    "process_id": ("N", "This one's number, from 0."),
}


def _command() -> Command:
    command = Command("shoal-train", _USAGE, only_flags=True)
    command.parameters(OPTIONS | _SCALING, inspect.signature(experiment.train))
    command.parameters(_MACHINES, inspect.signature(experiment.use_machines))
    command.repeated("set", "NAME=VALUE", "A setting of the agent, or env.NAME of the env.")
    command.repeated("sweep", "NAME=V1,V2", "Values to try. Sweeps form a grid.")
    command.text("out", "DIR", "The run directory. By default a new one under runs/.")
    command.switch("resume", "Goes on from DIR's last checkpoint. A larger --steps extends it.")
    command.switch("tensorboard", "Writes live logs to DIR/tensorboard. Needs that extra.")
    command.switch("dry_run", "Prints the plan, with the memory that it needs, and stops.")
    return command


def settings_help(flags: Any) -> str:
    """The agents, and the settings of any that --agent and --env name."""
    lines = []
    for heading, entries in help_text.sections(flags.agent, flags.env).items():
        lines += ["", f"{heading}:", *(entry(name, text) for name, text in entries.items())]
    return "\n".join(lines)


def given(flags: Any, options: Iterable[str]) -> dict[str, Any]:
    """The arguments for the flags that were given, among some options, --set and --tensorboard."""
    named = {name: flags[name].value for name in (*options, "tensorboard") if flags[name].present}
    found = {name: text for name, text in named.items() if text or name not in api.REQUIRED}
    return found | {"settings": repeats.assignments("set", flags.set) or None}


def _train(flags: Any, _: list[str]) -> int:
    request = given(flags, OPTIONS | _SCALING) | {
        "sweep": repeats.assignments("sweep", flags.sweep)
    }
    # A script starts its background commands with SIGINT ignored, and may well send it to them.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    needed = scaling.devices_needed(
        flags.loop, flags.devices, flags.learner_devices, flags.actor_devices
    )
    if experiment.use_machines(**{name: flags[name].value for name in _MACHINES}, devices=needed):
        follower.serve(request)
        return 0
    if flags.dry_run:
        with leader.dismissing():
            job = api.prepare(request, flags.out, flags.resume, verbose=True)
        outline.warn_of_costs(job)
        print(outline.of_job(job, job.out))
        return 0
    runs = api.lead(request, flags.out, flags.resume, None, verbose=True)
    if (runs.table["status"] == "diverged").all():
        print("shoal-train: Every run diverged. Try a lower learning_rate.", file=sys.stderr)
        return 1
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the binary, and gives its exit status."""
    return _command().run(arguments, _train, settings_help)


if __name__ == "__main__":
    sys.exit(main())
