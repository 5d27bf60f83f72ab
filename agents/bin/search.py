"""shoal-search: searches for an agent's best settings."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

from shoal.agents import experiment
from shoal.agents.bin import repeats, train
from shoal.agents.bin.command import Command
from shoal.agents.experiment.tuning import api

_USAGE = """
    Searches for the best settings in batches of trials, and trains the best few again on new seeds.

      shoal-search --agent=ppo --env=gymnax:CartPole-v1 --steps=100_000 --seeds=2 \\
          --method=halving --space=learning_rate=log:1e-5:1e-2 --space=hidden_sizes=choice:32,64x64

    The flags for logs, snapshots and checkpoints apply to the re-test.
"""

_OPTIONS = {
    "method": ("NAME", "random, sobol, halving, pbt, or tpe, which needs the optuna extra."),
    "trials": ("N", "How many configurations are tried, each with --seeds seeds."),
    "trials_at_once": ("N", "The most that are asked for, trained and saved together."),
    "measure": ("final|area", "A run's score: its last evaluation, or its learning curve's area."),
    "finalists": ("N", "How many of the best trials are trained again."),
    "retest_seeds": ("N", "With how many new seeds."),
    "pbt_rounds": ("N", "How many stretches pbt trains in, with a mutation between each two."),
    "search_seed": ("N", "Of the method's own randomness."),
    "storage": ("URL", "A database for tpe, which several processes can share."),
} | {name: about for name, about in train.OPTIONS.items() if name != "configs"}


def _command() -> Command:
    command = Command("shoal-search", _USAGE, only_flags=True)
    command.repeated(
        "space",
        "NAME=RANGE",
        "log:LOW:HIGH, uniform:LOW:HIGH, int:LOW:HIGH or choice:A,B. Each agent has a default.",
    )
    command.parameters(_OPTIONS, inspect.signature(experiment.search))
    command.repeated(
        "set", "NAME=VALUE", "A setting for all trials; with --space, the one to beat."
    )
    command.text("out", "DIR", "The search's directory. By default a new one under runs/.")
    command.switch("resume", "Goes on from DIR's last finished batch.")
    command.switch("tensorboard", "Writes live logs of the re-test. Needs that extra.")
    command.switch("dry_run", "Prints the plan and stops.")
    return command


def _search(flags: Any, _: list[str]) -> int:
    given = train.given(flags, _OPTIONS) | {
        "space": repeats.assignments("space", flags.space) or None
    }
    prepared = api.prepare(given, flags.out, flags.resume)
    if flags.dry_run:
        print(api.of_setup(*prepared))
    else:
        api.execute(*prepared, verbose=True)
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the binary, and gives its exit status."""
    return _command().run(arguments, _search, train.settings_help)


if __name__ == "__main__":
    sys.exit(main())
