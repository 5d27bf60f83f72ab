"""shoal-evaluate: evaluates, renders and exports trained policies, and evaluates baselines."""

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
      shoal-evaluate runs/first --step=best --export=best.onnx
      shoal-evaluate runs/first --sweep=env.length=0.25,0.5,1
      shoal-evaluate runs/first --policy=random
      shoal-evaluate best.safetensors --video=best.mp4

    The eval_ flags default to what training used, so with none it repeats the final evaluation.
    Runs that have not finished are taken at their latest snapshots.
"""
_EXPORTS = (".safetensors", ".jax", ".onnx")


def _command() -> Command:
    command, declared = Command("shoal-evaluate", _USAGE), RunOptions.describe()
    command.text(
        "runs",
        "all|best|3,5",
        "Which runs. best is the best seed of the best configuration. By default all; best for "
        "--video or --export.",
    )
    command.text(
        "step",
        "N|all|best",
        "Which snapshot. best is chosen on training's evaluation episodes, and is scored on fresh "
        "ones. By default the last.",
    )
    command.text(
        "policy",
        "NAME",
        "A policy to evaluate in place of the runs': random, FILE.safetensors, or "
        "import:MODULE.FUNCTION. With no run directory, give --env.",
    )
    command.options({n: declared[n] for n in RunOptions.names(evaluation=True)}, defaults=False)
    command.repeated("set", "env.NAME=VALUE", "An env setting, in place of that of training.")
    command.repeated("sweep", "env.NAME=V1,V2", "Values of an env setting. Several form a grid.")
    command.text("env", "NAME", "Another env; or the import: name that training used.")
    command.text("agent", "NAME", "The import: name that training used.")
    command.text("devices", "N", "How many devices to use. By default all.")
    command.text("out", "FILE.csv", "Writes a row for each episode, with the columns of eval.csv.")
    command.text("trajectories", "FILE.npz", "Writes every step of the episodes.")
    command.text("video", "FILE", "Renders one run's first episode: .gif, .mp4, or Brax's .html.")
    command.text("export", "FILE", "Writes one run's policy: .safetensors, .jax or .onnx.")
    return command


def _best_of_each_task(runs: experiment.Runs, single: bool) -> list[int]:
    """Returns the best seed of each task's best configuration, and says which those are."""
    if len(runs) == 1 and runs[0].status != "diverged":
        return [0]
    runs, best, lines = runs if (runs.table["status"] == "ok").any() else runs.so_far(), {}, []
    finished = (runs.table["status"] == "ok") & np.isfinite(runs.table[runs.measure].astype(float))
    for task, subset in runs.by_task().items():
        if finished.any() and not finished[subset.table["run"]].any():
            continue
        seeds = subset.best_configuration()
        run, ranked = seeds.best(), subset.ranking
        swept = ", ".join(f"{name}={seeds.table[name][0]}" for name in runs.manifest["varying"])
        lines.append(
            f"Took run {run.number}, seed {run.seed}: the best of {len(seeds):,} seeds"
            + f" of {swept}, which is the best of {len(ranked):,} configurations" * bool(swept)
            + f" (IQM of {runs.measure} over seeds: {ranked['iqm'][0]:.5g})."
        )
        best[task] = run.number
    if single and len(best) > 1:
        choices = [f"--runs={run} for {task}" for task, run in best.items()][:8]
        raise InputError(
            "These runs are of different tasks, so no one run is the best. Choose the best of "
            f"one: {'; '.join(choices)}."
        )
    print(*lines, sep="\n")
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


def _evaluates(given: dict[str, Any]) -> bool:
    """Checks the options, and returns whether they ask for any episodes."""
    declared = RunOptions.describe()
    return bool({n: declared[n].parse(n, raw) for n, raw in given.items()}.get("eval_episodes", 1))


def _export(policy: experiment.Policy, path: str, eval_actions: str | None) -> None:
    if Path(path).suffix == ".safetensors":
        policy.save(path)
    else:
        policy.export(path, sampled=eval_actions == "sampled" and Path(path).suffix == ".jax")


def _evaluate_runs(flags: Any, path: str, given: dict[str, Any]) -> None:
    single, settings = bool(flags.video or flags.export), repeats.assignments("set", flags.set)
    runs = _select(experiment.load(path, agent=flags.agent, env=flags.env), flags, single)
    only_saves = single and not (_evaluates(given) or flags.out or flags.trajectories)
    if flags.sweep and (flags.video or only_saves):
        raise InputError("--sweep is for evaluations. For a video, use --set.")
    if settings and only_saves and not flags.video:
        raise InputError("--set changes the env, and with --eval_episodes=0 none is used.")
    arguments = {"step": flags.step, "settings": settings, **given}
    # These come first, so that one that cannot be made costs no evaluation.
    if flags.video:
        runs[0].save_video(flags.video, **arguments)
    if flags.export:
        actions = given.get("eval_actions", runs.manifest["eval_actions"])
        _export(runs[0].policy(flags.step), flags.export, actions)
    if single:
        run = runs[0]
        step = (
            runs.best_steps()[run.number]
            if flags.step == "best"
            else flags.step or run.snapshots[-1]
        )
        print(
            f"The policy is that of run {run.number} at step {int(float(step)):,} "
            f"of {runs.manifest['steps']:,}."
        )
    if not only_saves:
        files = {"out": flags.out, "trajectories": flags.trajectories}
        runs.evaluate(
            **arguments,
            **files,
            sweep=repeats.assignments("sweep", flags.sweep),
            devices=flags.devices,
            verbose=True,
        )


def _evaluate_policy(flags: Any, policy: str, path: str | None, given: dict[str, Any]) -> None:
    if flags.step or (flags.runs and not path):
        raise InputError(
            f"--step and --runs choose among a run directory's policies, not {policy}."
        )
    if flags.export and (policy == "random" or policy.startswith("import:")):
        raise InputError(f"Only a trained policy can be exported, and not {policy}.")
    if flags.export:
        _export(experiment.load_policy(policy, agent=flags.agent), flags.export, flags.eval_actions)
    if flags.export and not (_evaluates(given) or flags.video or flags.out or flags.trajectories):
        return
    experiment.evaluate(
        policy,
        flags.env,
        like=_select(experiment.load(path), flags, single=False) if path else None,
        agent=flags.agent,
        settings=repeats.assignments("set", flags.set),
        sweep=repeats.assignments("sweep", flags.sweep),
        **{name: flags[name].value for name in ("out", "video", "trajectories")},
        **given,
        verbose=True,
    )


def _evaluate(command: Command, flags: Any, others: list[str]) -> int:
    policy, path = flags.policy, next(iter(others), None)
    if path and not policy and Path(path).expanduser().is_file():
        policy, path = path, None
    if len(others) > 1 or not (path or policy):
        raise InputError("Give one run directory or policy file, as in: shoal-evaluate runs/first")
    if flags.export and Path(flags.export).suffix not in _EXPORTS:
        raise InputError(
            "--export must end in .safetensors, for weights that Shoal loads, or in .jax or .onnx, "
            "for a jax.export artifact or an ONNX model, which run without it."
        )
    paths = [p for p in (flags.video, flags.out, flags.trajectories, flags.export) if p]
    with experiment.write_together(*paths):
        experiment.use_devices(flags.devices)
        if policy:
            _evaluate_policy(flags, policy, path, command.given())
        else:
            _evaluate_runs(flags, others[0], command.given())
    for written in paths:
        print(f"Wrote {written}")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the binary, and returns its exit status."""
    command = _command()
    return command.run(arguments, functools.partial(_evaluate, command))


if __name__ == "__main__":
    sys.exit(main())
