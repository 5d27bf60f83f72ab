"""The results of an experiment: its tables, its best runs and its policies."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from shoal.agents.experiment.common import files, jax_modes, outputs, system
from shoal.agents.experiment.config.options import accepts, given_options
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.results import policies, ranking, reevaluation
from shoal.agents.experiment.results.episodes import trajectories as recording
from shoal.agents.experiment.results.episodes import video
from shoal.agents.experiment.results.policies import Policy
from shoal.agents.experiment.storage.reader import Reader, mean_returns, metric_columns
from shoal.blocks import objectives
from shoal.blocks.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

EVALUATION_OPTIONS = {
    name: RunOptions.describe()[name] for name in RunOptions.names(evaluation=True)
}


@dataclasses.dataclass(eq=False, repr=False)
class Runs:
    """The runs of a run directory, or some of them. `train`, `resume` and `load` return one.

    Index it by position for one `Run`, or by a slice, a list or a mask for fewer runs, as in
    `runs[runs.table.learning_rate == 1e-3]`.
    """

    _reader: Reader
    _numbers: list[int]
    _specs: dict[int, Any]  # Subsets share it, so that a group's policy is compiled once.

    @property
    def path(self) -> Path:
        """The run directory."""
        return self._reader.path

    @property
    def manifest(self) -> dict[str, Any]:
        """The contents of manifest.json."""
        return self._reader.manifest

    @property
    def table(self) -> "pd.DataFrame":
        """These runs' rows of runs.csv: each one's seed, swept settings, status and returns."""
        return self._reader.table.iloc[self._numbers].reset_index(drop=True)

    @property
    def training(self) -> "pd.DataFrame":
        """These runs' rows of train.csv: returns and losses by step."""
        return self._rows(self._reader.training)

    @property
    def times(self) -> "pd.DataFrame":
        """These runs' rows of time.csv: the wall time and the speed at each row of train.csv."""
        return self._rows(self._reader.times)

    @property
    def evaluations(self) -> "pd.DataFrame":
        """These runs' rows of eval.csv: one for each evaluation episode."""
        return self._rows(self._reader.evaluations)

    @property
    def measure(self) -> str:
        """The column that ranks runs: `eval_return`, or `train_return` if evaluation was off."""
        evaluated = self.manifest["eval_episodes"] or self._reader.other_evaluations
        return "eval_return" if evaluated else "train_return"

    @property
    def ranking(self) -> "pd.DataFrame":
        """The configurations, ranked by the IQM of `measure` over seeds, as reports rank them.

        `iqm`, `mean`, `std`, `min` and `max` count a diverged run as the lowest return seen on its
        task. `seeds` is how many finished, and `diverged` how many did not. Configurations with
        other `env.NAME` values are another task: they follow, with a `rank` that starts again.
        """
        scores, table = self._scores(), self.table
        lowest = table["run"].map(lowest_returns(self)) if np.isinf(scores).any() else np.nan
        tasks = table["run"].map(self._reader.tasks)
        return ranking.configurations(table, self.manifest["varying"], scores, tasks, lowest)

    @property
    def snapshots(self) -> list[int]:
        """The steps at which all of these runs have a saved policy."""
        steps = {tuple(self._reader.snapshot_steps(run)) for run in self._numbers}
        return sorted(set.intersection(*map(set, steps)))

    def so_far(self, latest: bool = True) -> "Runs":
        """Treats each unfinished run as if it had ended at its latest snapshot.

        That snapshot is evaluated now, unless eval.csv has it or evaluation was off. No file is
        changed. The result can be ranked and reported, and its `table` has each run's `steps`.

        Args:
          latest: if False, a run that eval.csv has after step 0 ends at its last evaluation there.

        Returns:
          The same runs. Only those that have no snapshot are still unfinished.
        """
        reader, ends = self._reader, {}
        running = [run for run in self._numbers if reader.statuses[run] == "running"]
        if not running:
            return self
        if reader.other_evaluations:
            last = reader.evaluations.groupby("run")["step"].max().filter(running).to_dict()
            return Runs(reader.ended_at(last, None), self._numbers, self._specs)
        evaluated = set(reader.complete_means().index)
        for run in running:
            steps = [step for step in reader.snapshot_steps(run) if step]
            known = [] if latest else [step for step in steps if (run, step) in evaluated]
            if stop := reader.stopped_at(run):
                ends[run] = stop
            elif steps:
                ends[run] = (known or steps)[-1]
        missing = {run: [step] for run, step in ends.items() if (run, step) not in evaluated}
        more = None
        if missing and self.manifest["eval_episodes"]:
            with jax_modes.using(self.manifest["jax_modes"], all_threads=True):
                devices = system.use_devices()
                more = reevaluation.Evaluation(reader, missing, {}, {}).run([*missing], devices)
        return Runs(reader.ended_at(ends, more), self._numbers, self._specs)

    def best_steps(self) -> dict[int, int]:
        """Finds the snapshots that `step="best"` stands for.

        Returns:
          For each run that has a snapshot, by its number, the step with the highest mean return on
          the episodes of eval.csv. Snapshots that it lacks are evaluated on those now.
        """
        with jax_modes.using(self.manifest["jax_modes"], all_threads=True):
            return reevaluation.best_steps(self._reader, self._numbers)

    def by_task(self) -> dict[str, "Runs"]:
        """Splits these runs by task.

        Returns:
          The runs of each task, under the text of the `env.NAME` values that tell tasks apart.
        """
        tasks = self.table["run"].map(self._reader.tasks)
        return {task: self[rows.index] for task, rows in tasks.groupby(tasks, sort=False)}

    def best(self) -> "Run":
        """Finds the best run. Raises `InputError` if none finished, or if their tasks differ.

        Returns:
          The run with the highest `measure`. Having been chosen by it, its score is optimistic.
        """
        if not np.isfinite(scores := self._scores()).any():
            hint = " To rank them as they stand, use runs.so_far()." * (
                "running" in {*self.table["status"]}
            )
            raise InputError(
                f"No run here finished with a finite {self.measure}, so none is best.{hint}"
            )
        if len(tasks := [*self.by_task()]) > 1:
            raise InputError(
                f"These runs are of {len(tasks)} different tasks, such as {tasks[0]} and "
                f"{tasks[1]}. The highest return would only show which is easiest. Select one task "
                "first, as in runs[runs.table['env.NAME'] == VALUE]."
            )
        return self[int(scores.idxmax())]

    def best_configuration(self) -> "Runs":
        """Finds the best configuration. Raises `InputError` when `best` does.

        Returns:
          The runs of the first configuration in `ranking`.
        """
        self.best()
        return self[self.table["configuration"] == self.ranking["configuration"][0]]

    def policy(self, step: int | str | None = None) -> Policy:
        """Loads these runs' policies.

        Args:
          step: the step of a snapshot, or "best". By default, the last.

        Returns:
          A batch of policies, in the order of these runs.
        """
        steps: dict[int, Any] = dict.fromkeys(self._numbers, None if step == "best" else step)
        steps |= self.best_steps() if step == "best" else {}
        with jax_modes.using(self.manifest["jax_modes"]):
            return policies.restore(self._reader, self._specs, self._numbers, steps)

    @accepts(EVALUATION_OPTIONS, defaults=False)
    def evaluate(
        self,
        *,
        step: int | str | None = None,
        settings: Mapping[str, Any] | None = None,
        sweep: Mapping[str, Any] | None = None,
        devices: int | str | None = None,
        out: files.PathLike | None = None,
        trajectories: files.PathLike | None = None,
        verbose: bool = False,
        **options: Any,
    ) -> "pd.DataFrame":
        """Evaluates these runs' saved policies. Unfinished runs that saved none are left out.

        A diverged run is not evaluated. It has as many rows as the others, with a `length` of 0 and
        the lowest mean return seen on its task, so that it counts in any mean that you take.

        Args:
          step: the step of a snapshot, "all", or "best": see `best_steps`. By default, the last.
            The best is scored on fresh episodes, by default those of the next `eval_seed`.
          settings: `env.NAME` values to use in place of those of training.
          sweep: lists of values of `env.NAME` settings. Each run is evaluated at every point of
            their grid, on the same episodes, and in one batch if the settings are traced.
          devices: how many devices to use. By default, all.
          out: a new CSV file to write the table to.
          trajectories: a new .npz file to write every step of the episodes to.
          verbose: whether to print each run's mean return.
          **options: `train`'s options for evaluation. They default to what training used.

        Returns:
          A row for each episode, with the columns of eval.csv, and a column for the env, and for
          each setting or option, whose change makes returns measure something else. If a run
          diverged, the column `diverged` is 1 in its rows. A table of some runs, of one `step`, of
          a grid or of another number of episodes has its length in the column `rows`.
        """
        options, target = given_options(self.evaluate, options), out and outputs.check_new(out)
        steps = trajectories and recording.check_path(trajectories, sweep)
        # An env's suite may start JAX, so the devices come first.
        used = system.use_devices(devices)
        with jax_modes.using(self.manifest["jax_modes"], all_threads=True):
            evaluation = reevaluation.Evaluation(self._reader, step, settings or {}, options, sweep)
            episodes = evaluation.run(self._numbers, used)
            if steps:
                recorded = recording.record(evaluation.played(self._numbers), evaluation.options)
        if verbose:
            print(evaluation.format(self._numbers, episodes))
        if steps:
            outputs.create(steps, recorded)
        if target:
            outputs.create(target, files.table_as_csv(episodes))
        return episodes

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator["Run"]:
        return (self[position] for position in range(len(self)))

    @overload
    def __getitem__(self, index: int | np.integer) -> "Run": ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> "Runs": ...

    def __getitem__(self, index: Any) -> "Run | Runs":
        positions = policies.select(index, len(self))
        numbers = [self._numbers[position] for position in np.ravel(positions)]
        subset = Runs(self._reader, numbers, self._specs)
        if np.ndim(positions):
            return subset
        row, settings = self._reader.table.iloc[numbers[0]], self._reader.settings(numbers[0])
        outcome = row["status"], int(row["steps"]), float(row["eval_return"])
        return Run(numbers[0], int(row["seed"]), *outcome, settings, subset)

    def __repr__(self) -> str:
        return f"Runs({len(self)} of {self.manifest['agent']} on {self.manifest['env']})"

    def _rows(self, log: "pd.DataFrame") -> "pd.DataFrame":
        return log[log["run"].isin(self._numbers)].reset_index(drop=True)

    def _scores(self) -> "pd.Series":
        """As `ranking.scores`. A run that a file of later evaluations left out has no result."""
        table = self.table
        if name := self._reader.other_evaluations:
            steps = self.evaluations.groupby("run")["step"].agg(set)
            for run in table[table["status"] == "ok"].itertuples():
                if run.run not in steps:
                    table.loc[run.Index, "status"] = "running"
                elif run.steps not in steps[run.run] and "snapshot" not in self.evaluations:
                    raise InputError(
                        f"{name} in {self.path} has run {run.run} only before its last step, "
                        f"{run.steps:,}, and runs are compared by their final scores. Run "
                        "shoal-evaluate again, with --step=all or with no --step."
                    )
        return ranking.scores(table, self.measure)


def lowest_returns(runs: Runs) -> "pd.Series":
    """Returns what each run counts as if it diverges, by its number."""
    return runs._reader.lowest_returns


def lowest_seen(runs: Runs) -> float:
    """As `lowest_returns`, from these runs alone. It is infinite if they have no finite return."""
    table, training = runs.table, runs.training
    finished = training["return"][training["run"].isin(table["run"][table["status"] == "ok"])]
    seen = np.concatenate([x.to_numpy(float) for x in (mean_returns(runs.evaluations), finished)])
    return float(seen.min(initial=np.inf, where=np.isfinite(seen)))


def measured(runs: Runs, measure: str) -> Runs:
    """Returns the runs, with the episode metric that a measure may name in place of returns."""
    if measure in objectives.MEASURES:
        return runs
    return Runs(runs._reader.measuring(measure), runs._numbers, runs._specs)


def by_point(runs: Runs) -> list[Runs]:
    """Returns the runs as evaluated at each point of any grid of env settings."""
    return [Runs(reader, runs._numbers, runs._specs) for reader in runs._reader.by_point()]


def final_metrics(runs: Runs) -> "pd.DataFrame":
    """Returns each finished run's mean of each episode metric, over its final evaluation."""
    episodes, table = runs.evaluations, runs.table.set_index("run")
    is_final = episodes["step"] == episodes["run"].map(table["steps"][table["status"] == "ok"])
    final = episodes if "snapshot" in episodes else episodes[is_final]
    by_run = final[metric_columns(final)].astype(float).groupby(final["run"])
    return by_run.agg(lambda values: values.mean(skipna=False))


def as_they_stand(runs: Runs) -> Runs:
    """As `so_far` for a report, only for the configurations of which no run has finished.

    Seeds with different budgets are not pooled, so the others' unfinished runs stay unfinished.
    """
    table = runs.table
    has_finished = (table["status"] == "ok").groupby(table["configuration"]).transform("any")
    if has_finished.all():
        return runs
    return Runs(runs[~has_finished].so_far(latest=False)._reader, runs._numbers, runs._specs)


def unfinished_steps(runs: Runs) -> dict[int, int]:
    """Returns the step of each of these runs that `so_far` took as its end, by its number."""
    reader = runs._reader
    return {
        r: s
        for r, s in reader.unfinished.items()
        if r in runs._numbers and not reader.stopped_at(r)
    }


def stopped_early(runs: Runs) -> list[int]:
    """Returns the numbers of the runs that `stop_return` or `patience` ended early."""
    reader, groups = runs._reader, runs.manifest["groups"]
    ends = {run: reader.stopped_at(run) for run in runs._numbers}
    return [run for run, end in ends.items() if end and end < groups[reader.group(run)]["steps"]]


def final_scores(runs: Runs) -> "pd.Series":
    """As `ranking.scores`. Raises `InputError` if the evaluations behind them were cut short."""
    runs._reader.check_evaluations()
    return runs._scores()


@dataclasses.dataclass(frozen=True)
class Run:
    """One agent, trained with one configuration and one seed.

    Attributes:
      number: its number in the run directory's files.
      seed: its seed.
      status: "ok", "diverged", or "running" if it has not finished. One that `stop_return` or
        `patience` ended early is "ok".
      steps: how many env steps it has taken.
      eval_return: the mean return of its final evaluation, or NaN.
      settings: all of its settings, by name.
    """

    number: int
    seed: int
    status: str
    steps: int
    eval_return: float
    settings: dict[str, Any] = dataclasses.field(repr=False)
    _runs: Runs = dataclasses.field(repr=False, compare=False)

    @property
    def snapshots(self) -> list[int]:
        """The steps at which its policy was saved."""
        return self._runs.snapshots

    def policy(self, step: int | str | None = None) -> Policy:
        """Loads this run's policy.

        Args:
          step: the step of a snapshot, or "best". By default, the last.

        Returns:
          A single policy.
        """
        return self._runs.policy(step)[0]

    def evaluate(self, **options: Any) -> "pd.DataFrame":
        """Evaluates this run's saved policy.

        Args:
          **options: the arguments of `Runs.evaluate`.

        Returns:
          A row for each episode, as `Runs.evaluate` returns.
        """
        return self._runs.evaluate(**options)

    @accepts(EVALUATION_OPTIONS, defaults=False)
    def save_video(
        self,
        path: files.PathLike,
        *,
        step: int | str | None = None,
        settings: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        """Renders the first episode of `evaluate`, up to 500 steps in a GIF and else 3,000.

        Args:
          path: a new file: .gif, .mp4, which needs the video extra, or for Brax's viewer .html.
          step: the step of a snapshot, or "best". By default, the last.
          settings: `env.NAME` values to use in place of those of training.
          **options: `train`'s options for evaluation. They default to what training used.
        """
        options, target = given_options(self.save_video, options), video.check_path(path)
        with jax_modes.using(self._runs.manifest["jax_modes"], all_threads=True):
            evaluation = reevaluation.Evaluation(self._runs._reader, step, settings or {}, options)
            for agent, snapshot in evaluation.played([self.number]):
                return outputs.create(
                    target, video.render(agent, snapshot, evaluation.options, target)
                )
        raise InputError(f"Run {self.number} diverged, or saved no policy: there is no video.")


def load(
    path: files.PathLike,
    *,
    agent: Any = None,
    env: Any = None,
    network: Any = None,
    evaluations: files.PathLike | None = None,
) -> Runs:
    """Opens a run directory. No code that it names is imported: pass your own again.

    Args:
      path: the directory.
      agent: your own agent, if it was trained with one. Only policies need it.
      env: your own env, or another env to evaluate in. Only `evaluate` and `save_video` need it.
      network: your own network, if it was trained with one. Only policies need it.
      evaluations: a file that `shoal-evaluate` wrote, to use in place of eval.csv and of
        `eval_return`. A relative path is inside the directory.

    Returns:
      All of its runs.
    """
    reader = Reader(path, agent, env, network, evaluations)
    system.split_cpu()
    return Runs(reader, list(range(len(reader.table))), {})
