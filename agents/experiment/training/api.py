"""`train` and `resume`, and the dry run and the follower's side of them."""

import time
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from shoal.agents.experiment.common import files, outputs
from shoal.agents.experiment.config.callbacks import Callback
from shoal.agents.experiment.config.options import accepts, given_options
from shoal.agents.experiment.config.planning import Plan
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.results import summary
from shoal.agents.experiment.results.runs import Runs, load
from shoal.agents.experiment.runners.distributed import follower, leader
from shoal.agents.experiment.storage import writer
from shoal.agents.experiment.training import curves, outline, resuming, trainer
from shoal.blocks.errors import InputError


@accepts(RunOptions.describe())
def train(
    agent: Any,
    env: Any,
    *,
    out: files.PathLike | None = None,
    resume: bool = False,
    callback: Callback | None = None,
    verbose: bool = True,
    **options: Any,
) -> Runs:
    """Trains every configuration with every seed, batched, and writes a run directory.

    Bad input raises `InputError` before anything is allocated or written. After `use_machines`,
    every process calls this alike, and must be able to read the directory that process 0 writes.

    Args:
      agent: a built-in name, `import:MODULE`, or anything that has `Config`, `Hypers` and `make`.
      env: a name that `envs.make` takes, anything that `envs.adapt` takes, or a factory of one.
      out: the run directory. By default a new one under `runs/`.
      resume: if `out` holds this experiment already, resume it, as `experiment.resume` does.
      callback: gets a list of the new `Record`s after each chunk of training and each evaluation.
        It can raise `Stop`.
      verbose: whether to show the plan, the progress and the results.
      **options: `steps`, and any other `RunOptions`.

    Returns:
      The runs. After `max_time` or `Stop`, some are unfinished: see `Runs.so_far`.
    """
    given = given_options(train, options | {"agent": agent, "env": env}, with_defaults=True)
    return _train(given, out, resume, callback, verbose)


@accepts(RunOptions.describe(), defaults=False)
def resume(
    out: files.PathLike, *, callback: Callback | None = None, verbose: bool = True, **options: Any
) -> Runs:
    """Resumes a run directory from its last checkpoints. A finished one only takes new labels.

    No code that the directory names is imported, so pass your own `agent`, `env`, `network` and
    `optimizer` again. A larger `steps` extends the runs, and their schedules with them.

    Args:
      out: the run directory. If it holds no experiment, the options start one.
      callback: as in `train`. It gets again any records from after the last checkpoint.
      verbose: as in `train`.
      **options: `RunOptions`, which default to the stored ones. Only those that are declared
        `resumable` can change. The number of devices can too, unless data is split.

    Returns:
      The runs.
    """
    return _train(given_options(resume, options), out, True, callback, verbose)


@accepts(RunOptions.describe(), defaults=False)
def describe_training(
    *, out: files.PathLike | None = None, resume: bool = False, **options: Any
) -> str:
    """Checks and plans an experiment, and trains and writes nothing. This is `--dry_run`.

    Args:
      out: as in `train`.
      resume: as in `train`.
      **options: `RunOptions`.

    Returns:
      The plan as `train` prints it, with the memory that it needs.
    """
    with leader.leading():
        job = trainer.prepare(given_options(describe_training, options), out, resume, True)
    outline.warn_of_costs(job)
    return outline.format_plan(job, job.out)


@accepts(RunOptions.describe(), defaults=False)
def follow(**options: Any) -> None:
    """In a process other than 0, trains its share of an experiment, and reads no run directory.

    Args:
      **options: `RunOptions`, which must not contradict those of process 0.
    """
    serve(given_options(follow, options))


def serve(given: Mapping[str, Any]) -> dict[str, Any]:
    """Follows the leader, and returns its result."""
    schema = None

    def make_plan(manifest: dict[str, Any], learners: list[int]) -> Plan:
        nonlocal schema
        placed = {**given, "devices": None, "learner_devices": learners}
        plan = resuming.plan(Path("Process 0's experiment"), manifest, placed, schema)
        if (steps := plan.options.steps) != manifest["steps"]:
            raise InputError(f"It has steps = {steps:,}, and process 0 has {manifest['steps']:,}.")
        schema = plan.schema
        return plan

    return follower.serve(make_plan)


def _load(path: files.PathLike, given: Mapping[str, Any]) -> Runs:
    return load(path, **{name: given.get(name) for name in ("agent", "env", "network")})


def _train(given: Mapping[str, Any], out: Any, resume: bool, callback: Any, verbose: bool) -> Runs:
    if follower.is_follower():
        return _load(serve(given)["path"], given)
    with leader.leading() as result:
        runs = execute(given, out, resume, callback, verbose)
        result["path"] = str(runs.path.absolute())
    return runs


def execute(
    given: Mapping[str, Any], out: Any, resume: bool, callback: Callback | None, verbose: bool
) -> Runs:
    """Trains whatever is left of an experiment, in the only process or in the leader."""
    began = time.monotonic()
    job = trainer.prepare(given, out, resume, verbose)
    outline.warn_of_costs(job)
    # A job that was killed just before its end lacks only its learning curves.
    is_done = job.out and job.manifest == job.saved and (job.out / writer.CURVES).exists()
    names = job.plan.names.values()
    with nullcontext(job.out) if is_done else outputs.lock_directory(job.out, *names) as path:
        assert path
        if verbose:
            print(outline.format_plan(job, path), end="\n\n", flush=True)
        if job.layouts:
            trainer.run(job, path, callback, verbose, began)
        elif job.manifest != job.saved:
            trainer.relabel(job, path)
        runs = _load(path, given)
        if not is_done:
            curves.draw(runs)
    if verbose:
        print(summary.format_results(runs), flush=True)
    return runs
