"""`train` and `resume`: from a user's arguments to a finished run directory."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shoal.agents.experiment.common import files, outputs
from shoal.agents.experiment.results import summary
from shoal.agents.experiment.results.runs import Runs, load
from shoal.agents.experiment.runners import metrics_log
from shoal.agents.experiment.runners.distributed import follower, leader
from shoal.agents.experiment.storage import writer
from shoal.agents.experiment.training import outline, trainer
from shoal.blocks.errors import InputError

REQUIRED = ("agent", "env", "steps")
# The arguments of `train` that say nothing about the runs.
_OF_THE_CALL = ("out", "resume", "callback", "verbose")


def train(
    agent: Any,
    env: Any,
    *,
    steps: int | float | str,
    seeds: int | str = 1,
    first_seed: int | str = 0,
    settings: Mapping[str, Any] | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    configs: Any = None,
    preset: str = "auto",
    network: Callable[..., Any] | None = None,
    optimizer: Callable[..., Any] | None = None,
    log_every: int | float | str | None = None,
    eval_every: int | float | str = 0,
    eval_when: str = "during",
    eval_episodes: int | str = 128,
    eval_seed: int | str = 0,
    eval_actions: str = "greedy",
    eval_max_steps: int | str = 0,
    checkpoint_every: int | float | str | None = None,
    memory_limit: int | float | str | None = None,
    devices: int | str | None = None,
    split: str = "runs",
    loop: str = "synchronous",
    learner_devices: Iterable[int] | str | None = None,
    actor_devices: Iterable[int] | str | None = None,
    out: files.PathLike | None = None,
    resume: bool = False,
    tensorboard: bool = False,
    callback: metrics_log.Callback | None = None,
    verbose: bool = True,
) -> Runs:
    """Trains every configuration with every seed, batched, and writes a run directory.

    Bad input raises `InputError` before anything is allocated or written. After `use_machines`,
    every process calls this alike, and must be able to read the directory that process 0 writes.

    Args:
      agent: a built-in name, `import:MODULE`, or anything that has `Config`, `Hypers` and `make`.
      env: a name that `envs.make` takes, anything that `envs.adapt` takes, or a factory of one.
      steps: environment steps for each run, rounded down to whole iterations.
      seeds: how many seeds each configuration gets.
      first_seed: the first of them.
      settings: values by name, for all runs. The env's are named `env.NAME`.
      sweep: lists of values by name, which form a grid.
      configs: one configuration a row: a CSV file, a DataFrame or a list of dicts.
      preset: `auto` starts from the tuned settings for this agent and env, and `none` does not.
      network: your own Haiku network, for the agent's `make`.
      optimizer: your own function from a learning rate to an optax optimiser, likewise.
      log_every: steps between rows of train.csv. By default about 100 rows a run; 0 gives one.
      eval_every: steps between snapshots of the policies, each of which is evaluated. There is
        always one at the end.
      eval_when: whether snapshots are evaluated `during` training or `after` it.
      eval_episodes: episodes in each evaluation. 0 turns evaluation off.
      eval_seed: sets the episodes, which are the same for all runs and snapshots.
      eval_actions: `greedy`, or `sampled` as in training.
      eval_max_steps: cuts evaluation episodes short. 0 leaves them the task's own length.
      checkpoint_every: steps between checkpoints. By default there is one every five minutes. With
        0 there is one only on SIGINT or SIGTERM, and none is kept at the end.
      memory_limit: what the runs may take over all devices, such as "4GiB". Those that do not fit
        together train in waves. By default, most of what is free.
      devices: how many to use. By default every accelerator, or one for each CPU core.
      split: `runs` gives each device runs of its own, and `data` gives it a share of every run.
      loop: for a host env, `synchronous`; or `pipelined`, which collects each rollout while the one
        before is learned from, and so with the weights of one update ago.
      learner_devices: the numbers of those that learn, in place of `devices`.
      actor_devices: for a host env, the numbers of those that act, each with a thread of its own.
      out: the run directory. By default a new one under `runs/`.
      resume: if `out` holds this experiment already, go on with it, as `experiment.resume` does.
      tensorboard: whether to write live logs to `out/tensorboard`, which needs that extra.
      callback: gets a list of the new `Record`s after each chunk of training and each evaluation.
      verbose: whether to show the plan, the progress and the results.
    """
    given = {name: value for name, value in locals().items() if name not in _OF_THE_CALL}
    return _runs(given, out, resume, callback, verbose)


def resume(
    out: files.PathLike,
    *,
    steps: int | float | str | None = None,
    agent: Any = None,
    env: Any = None,
    network: Callable[..., Any] | None = None,
    optimizer: Callable[..., Any] | None = None,
    checkpoint_every: int | float | str | None = None,
    memory_limit: int | float | str | None = None,
    devices: int | str | None = None,
    learner_devices: Iterable[int] | str | None = None,
    actor_devices: Iterable[int] | str | None = None,
    tensorboard: bool | None = None,
    callback: metrics_log.Callback | None = None,
    verbose: bool = True,
) -> Runs:
    """Goes on with a run directory from its last checkpoints. A finished one is left as it is.

    No code that the directory names is imported: pass your own again.

    Args:
      out: the run directory.
      steps: a larger budget, over which schedules are then stretched.
      agent: your own agent, if it was trained with one.
      env: your own env, likewise.
      network: your own network, likewise.
      optimizer: your own optimiser, likewise.
      checkpoint_every: as in `train`. This and the next default to what was given before.
      memory_limit: as in `train`.
      devices: as in `train`. There need not be as many as before, unless data is split.
      learner_devices: as in `train`.
      actor_devices: as in `train`.
      tensorboard: as in `train`. By default, as before.
      callback: as in `train`. It gets again any records from after the last checkpoint.
      verbose: as in `train`.
    """
    given = {name: value for name, value in locals().items() if name not in _OF_THE_CALL}
    return _runs(given, out, True, callback, verbose)


def _own_code(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: given.get(name) for name in ("agent", "env", "network")}


def _runs(given: Mapping[str, Any], out: Any, resume: bool, callback: Any, verbose: bool) -> Runs:
    if follower.is_follower():
        return load(follower.serve(given), **_own_code(given))
    return lead(given, out, resume, callback, verbose)


def lead(
    given: Mapping[str, Any],
    out: files.PathLike | None,
    resume: bool,
    callback: metrics_log.Callback | None,
    verbose: bool,
) -> Runs:
    """`prepare` and then `execute`, in the only process or in the first of several."""
    with leader.dismissing() as news:
        runs = execute(prepare(given, out, resume, verbose), given, callback, verbose)
        news["path"] = str(runs.path.absolute())
    return runs


def defaults(function: Callable[..., Any] = train) -> dict[str, Any]:
    """Those of `train`'s arguments, or of `search`'s, that describe the runs."""
    known = inspect.signature(function).parameters
    return {name: one.default for name, one in known.items() if name not in _OF_THE_CALL}


def prepare(
    given: Mapping[str, Any], out: files.PathLike | None, resume: bool, verbose: bool = False
) -> trainer.Job:
    """The job for some of `train`'s arguments. The rest are as before, or else the defaults."""
    given = {name: v for name, v in given.items() if v is not None}
    missing = ", ".join(f"--{name}" for name in REQUIRED if name not in given)
    if resume and trainer.can_resume(out):
        assert out is not None
        return trainer.resumed(out, given, verbose)
    if resume and missing:
        raise InputError(f"There is no run in {out} to resume. To start one there, give {missing}.")
    if missing:
        raise InputError(f"Give {missing}. See shoal-train --help.")
    return trainer.new(out, defaults() | given, verbose)


def execute(
    job: trainer.Job, given: Mapping[str, Any], callback: metrics_log.Callback | None, verbose: bool
) -> Runs:
    """Trains whatever is left of a job, and gives its runs."""
    own = _own_code(given)
    outline.warn_of_costs(job)
    # A job that was killed just before its end lacks only its picture.
    if job.out and not job.layouts and (job.out / writer.CURVES).exists():
        runs = load(job.out, **own)
        if verbose:
            print(outline.of_job(job, job.out), end="\n\n")
    else:
        with outputs.claim(job.out, job.plan.rule.name, job.plan.env_name) as path:
            if verbose:
                print(outline.of_job(job, path), end="\n\n", flush=True)
            if job.layouts:
                trainer.run(job, path, callback, verbose)
            runs = load(path, **own)
            _draw_curves(runs)
    if verbose:
        print(summary.format_results(runs), flush=True)
    return runs


def _draw_curves(runs: Runs) -> None:
    # Imported here so that `--help` and refusals do not wait for matplotlib.
    from shoal.agents.experiment.training import curves

    files.replace(runs.path / writer.CURVES, curves.to_png(runs))
