"""`train`: from a user's arguments to a finished run directory."""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shoal.agents.experiment import callbacks, planning, runtime, summary
from shoal.agents.experiment.host_loop import HostLoop
from shoal.agents.experiment.progress import Progress
from shoal.agents.experiment.runs import Runs, load
from shoal.agents.experiment.storage import directory, files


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
    devices: int | str | None = None,
    out: files.PathLike | None = None,
    tensorboard: bool = False,
    callback: callbacks.Callback | None = None,
    verbose: bool = True,
) -> Runs:
    """Trains every configuration with every seed, batched, and writes a run directory.

    Bad input raises `InputError` before anything is compiled or written.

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
      devices: how many to use. By default every accelerator, or one for each CPU core.
      out: the run directory. By default a new one under `runs/`.
      tensorboard: whether to write live logs to `out/tensorboard`, which needs that extra.
      callback: gets a list of the new `Record`s after each chunk of training and each evaluation.
      verbose: whether to show the plan, the progress and the results.
    """
    request = dict(locals())
    for name in ("out", "tensorboard", "callback", "verbose"):
        del request[name]
    path = None if out is None else directory.check_free(out)
    if tensorboard:
        callbacks.check_tensorboard()
    plan = planning.plan(**request)
    summary.warn_of_costs(plan)

    runtime.use_cache()
    written = directory.Directory(plan, path)
    listeners = [] if callback is None else [callback]
    if tensorboard:
        listeners.append(callbacks.TensorBoard(written.path / directory.TENSORBOARD))
    _execute(plan, written, listeners, verbose)

    runs = load(written.path, agent=agent, env=env, network=network)
    _draw_curves(runs)
    if verbose:
        print(summary.of_results(runs), flush=True)
    return runs


def _execute(
    plan: planning.Plan,
    written: directory.Directory,
    listeners: list[callbacks.Callback],
    verbose: bool,
) -> None:
    progress = Progress(plan.total_steps, verbose)
    try:
        if verbose:
            print(summary.of_plan(plan, written.path), end="\n\n", flush=True)
        for group in plan.groups:
            HostLoop(plan, group, written, progress, listeners).run()
            written.save()
    except BaseException:
        progress.close()
        if not written.discard_if_unused():
            written.save()
            print(f"Stopped early. The logs so far are in {written.path}.", file=sys.stderr)
        raise
    progress.close()


def _draw_curves(runs: Runs) -> None:
    # Imported here so that `--help` and refusals do not wait for matplotlib.
    from shoal.agents.experiment import curves

    files.replace(runs.path / directory.CURVES, curves.picture(runs))
