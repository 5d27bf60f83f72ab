"""shoal-search: searches for an agent's best settings."""

import inspect
import sys
from collections.abc import Sequence
from typing import Any

from shoal.agents import experiment
from shoal.agents.bin import train
from shoal.agents.bin.command import Command

_USAGE = """
    Searches for the best settings in batches of trials, and trains the best few again on new seeds.

      shoal-search --agent=ppo --env=gymnax:CartPole-v1 --steps=100_000 --seeds=2 \\
          --method=halving --space=learning_rate=log:1e-5:1e-2 --space=hidden_sizes=choice:32,64x64

    A setting with both --set and --space is searched, and the value that is set is the one to beat.
    --eval_every and --eval_when apply only to the re-test.
"""


def _options() -> dict[str, experiment.Option]:
    declared = experiment.SearchOptions.describe() | experiment.RunOptions.describe()
    taken = inspect.signature(experiment.search).parameters
    return {name: option for name, option in declared.items() if name in taken}


def _search(flags: Any, given: dict[str, Any]) -> int:
    is_follower = train.start_process(flags, given)
    if flags.dry_run and is_follower:
        experiment.follow()
    elif flags.dry_run:
        print(experiment.describe_search(out=flags.out, resume=flags.resume, **given))
    else:
        stored_or_default: dict[str, Any] = dict.fromkeys(_options())
        experiment.search(**stored_or_default | given, out=flags.out, resume=flags.resume)
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the binary, and returns its exit status."""
    command = Command("shoal-search", _USAGE, only_flags=True)
    command.options(_options())
    train.add_common_flags(
        command, "The search's directory.", "Resumes DIR from its last checkpoint."
    )
    return command.run(
        arguments, lambda flags, _: _search(flags, command.given()), train.settings_help
    )


if __name__ == "__main__":
    sys.exit(main())
