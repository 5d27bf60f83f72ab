"""What was run, in words, from a run directory's manifest."""

import itertools
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from shoal.agents.experiment.common import files, parsing
from shoal.agents.experiment.common.console import counted
from shoal.agents.experiment.config.options import AFFECT_RESULTS
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.config.sweeps import flag_text
from shoal.agents.experiment.storage import manifests


def _flags(manifest: Mapping[str, Any]) -> Iterator[str]:
    declared = RunOptions.describe()
    for name in (*RunOptions.names(*AFFECT_RESULTS, stored=True), "eval_every", "episode_metrics"):
        if manifest[name] != declared[name].default:
            text = ",".join(manifest[name]) if name == "dataset" else parsing.text(manifest[name])
            yield f"--{name}={text}"
    chosen = [manifests.settings(manifest, i) for i in range(len(manifest["configurations"]))]
    yield from (f"--set={name}={flag_text(name, chosen[0][name])}" for name in manifest["given"])
    rows = [
        tuple(flag_text(name, values[name]) for name in manifest["varying"]) for values in chosen
    ]
    axes = [[*dict.fromkeys(column)] for column in zip(*rows, strict=True)]
    if rows == [*itertools.islice(itertools.product(*axes), len(rows) + 1)]:
        for name, values in zip(manifest["varying"], axes, strict=True):
            yield f"--sweep={name}={','.join(values)}"
    else:
        yield "--configs=TABLE"


def describe(manifest: Mapping[str, Any]) -> dict[str, str]:
    """Returns a command that trains the same runs, and their settings, steps and versions."""
    steps = " or ".join(f"{n:,}" for n in sorted({group["steps"] for group in manifest["groups"]}))
    every = manifest["eval_every"]
    episodes = counted(manifest["eval_episodes"], f"{manifest['eval_actions']} episode")
    episodes += f" of eval_seed {manifest['eval_seed']}, " + f"every {every:,} steps and " * bool(
        every
    )
    settings = {name: files.from_plain(value) for name, value in manifest["settings"].items()}
    lines = {
        "Command": shlex.join(["shoal-train", *_flags(manifest)]),
        "Own code": ", ".join(manifest["own_parts"]),
        "Runs": f"{counted(len(manifest['configurations']), 'configuration')} x "
        f"{counted(manifest['seeds'], 'seed')}, from seed {manifest['first_seed']}",
        "Steps": f"{steps} a run" + ", unfinished" * (not manifests.is_finished(manifest)),
        "Evaluation": f"{episodes}at the end" if manifest["eval_episodes"] else "off",
        "Varying": ", ".join(manifest["varying"]),
        "Settings": parsing.label(settings),
        "Versions": ", ".join(f"{name} {v}" for name, v in manifest["packages"].items()),
        "Devices": ", ".join(f"{n} x {kind}" for kind, n in Counter(manifest["devices"]).items()),
    }
    return {name: text for name, text in lines.items() if text}
