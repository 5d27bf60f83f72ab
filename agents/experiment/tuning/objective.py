"""A search's objective on the host: any settings, any part of the budget, and on from there."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shoal.agents.experiment.tuning.scoring import Scorer
from shoal.agents.experiment.tuning.trials import Trial


class Objective:
    """Trains and scores batches of configurations. It writes no file.

    Each kind of program is compiled once, for all calls. A trial's runs are those that `train`
    gives for the same settings and seeds, wherever it was paused.
    """

    def __init__(
        self,
        agent: Any,
        env: Any,
        *,
        steps: int | float | str,
        seeds: int | str = 1,
        first_seed: int | str = 0,
        settings: Mapping[str, Any] | None = None,
        preset: str = "auto",
        network: Callable[..., Any] | None = None,
        optimizer: Callable[..., Any] | None = None,
        measure: str = "final",
        eval_episodes: int | str = 128,
        eval_seed: int | str = 0,
        eval_actions: str = "greedy",
        eval_max_steps: int | str = 0,
        memory_limit: int | float | str | None = None,
        devices: int | str | None = None,
    ) -> None:
        """The arguments are those of `train`, and `measure`.

        Args:
          steps: the whole budget of a run. Schedules span it, also in a trial that is paused.
          settings: values for all trials.
          measure: `final` is the mean return of an evaluation where the trial stops. `area` is the
            mean height of its learning curve so far, and plays no episodes.
        """
        self._scorer = Scorer(**{name: v for name, v in locals().items() if name != "self"})

    def __call__(
        self, trials: Iterable[Mapping[str, Any] | Trial], steps: int | float | str | None = None
    ) -> list[Trial]:
        """Trains trials in as few batches as their shapes and the memory allow.

        Args:
          trials: for each, the settings of a new one, or a `Trial` to go on with. That one is left
            as it is, so it can be gone on with again. A paused trial holds its state on the host.
          steps: where to pause them, counted from their start. By default, the end of the budget.

        Returns:
          A `Trial` for each, in order. One that had diverged or had got there comes back as it is.
        """
        return self._scorer(trials, steps)
