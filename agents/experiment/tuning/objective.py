"""`Objective`: training and scoring batches of trials, for a search loop of the user's own."""

from collections.abc import Iterable, Mapping
from typing import Any

from shoal.agents.experiment.common import system
from shoal.agents.experiment.config.callbacks import Callback
from shoal.agents.experiment.config.options import Effect, accepts, given_options
from shoal.agents.experiment.config.planning import Planner
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.tuning.trainer import TrialTrainer
from shoal.agents.experiment.tuning.trials import Trial
from shoal.blocks.errors import InputError

# Trials take the place of a sweep, and a method decides where they stop.
_NOT_FOR_TRIALS = ("sweep", "configs", "stop_return", "patience", "max_time")
TRIAL_OPTIONS = {n: d for n, d in RunOptions.describe().items() if n not in _NOT_FOR_TRIALS}
_OPTIONS = {
    n: d
    for n, d in TRIAL_OPTIONS.items()
    if d.effect != Effect.OUTPUT or n in ("log_every", "episode_metrics")
}


class Objective:
    """Trains and scores batches of configurations. It writes no file.

    Each program is compiled once, for all calls. A trial's runs are those of `train` with the same
    settings and seeds, wherever it was paused.

    Args:
      agent: as in `train`.
      env: as in `train`.
      measure: `final` is the mean return of an evaluation where the trial stops. `area` is the
        mean height of its learning curve so far, and needs no evaluation. `metric.NAME` is
        the evaluation's mean of an episode metric, and `-metric.NAME` is minus that.
      callback: as in `train`. In its records, trials are numbered by their place in the call.
      **options: `RunOptions`, except those for sweeps and files. `steps` is a run's whole budget,
        which schedules span also in a trial that is paused.
    """

    @accepts(_OPTIONS)
    def __init__(
        self,
        agent: Any,
        env: Any,
        *,
        measure: str = "final",
        callback: Callback | None = None,
        **options: Any,
    ) -> None:
        given = given_options(Objective, options | {"agent": agent, "env": env})
        if system.processes() > 1:
            raise InputError("An Objective trains in one process. `search` can use several.")
        self._trainer = TrialTrainer(Planner(RunOptions(**given)), measure)
        self._callbacks = [] if callback is None else [callback]

    def __call__(
        self, trials: Iterable[Mapping[str, Any] | Trial], steps: int | float | str | None = None
    ) -> list[Trial]:
        """Trains trials in as few batches as their shapes and the memory allow.

        Args:
          trials: for each, the settings of a new one, or a `Trial` to resume. That one is left as
            it is, so it can be resumed again. A paused trial holds its state on the host.
          steps: where to pause them, counted from their start. By default, the end of the budget.

        Returns:
          A `Trial` for each, in order. One that had diverged or had got there comes back as it is.
        """
        return [*self._trainer.train(dict(enumerate(trials)), steps, self._callbacks).values()]
