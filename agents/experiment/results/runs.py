"""The results of an experiment: its tables, its best runs and its policies."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents.experiment.common import files, jax_modes, outputs, pytrees, system
from shoal.agents.experiment.results import policies, policy_specs, ranking
from shoal.agents.experiment.results.policies import Policy
from shoal.agents.experiment.storage.reader import Reader
from shoal.blocks.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


class Runs:
    """The runs of a directory, or some of them.

    Index it by position for one `Run`, or by a slice, a list or a mask for fewer runs, as in
    `runs[runs.table.learning_rate == 1e-3]`.
    """

    def __init__(self, stored: Reader, numbers: Sequence[int], specs: dict[int, Any]) -> None:
        self._stored, self._numbers, self._specs = stored, list(numbers), specs

    @property
    def path(self) -> Path:
        """The run directory."""
        return self._stored.path

    @property
    def manifest(self) -> dict[str, Any]:
        """manifest.json."""
        return self._stored.manifest

    @property
    def table(self) -> "pd.DataFrame":
        """These runs' rows of runs.csv."""
        return self._stored.table.iloc[self._numbers].reset_index(drop=True)

    @property
    def training(self) -> "pd.DataFrame":
        """These runs' rows of train.csv."""
        return self._own(self._stored.training)

    @property
    def evaluations(self) -> "pd.DataFrame":
        """These runs' rows of eval.csv."""
        return self._own(self._stored.evaluations)

    def _own(self, rows: "pd.DataFrame") -> "pd.DataFrame":
        return rows[rows["run"].isin(self._numbers)].reset_index(drop=True)

    @property
    def measure(self) -> str:
        """The column that ranks runs: `eval_return`, or `train_return` if evaluation was off."""
        evaluated = self.manifest["eval_episodes"] or self._stored.other_evaluations
        return "eval_return" if evaluated else "train_return"

    @property
    def ranking(self) -> "pd.DataFrame":
        """The configurations, ranked by the IQM of `measure` over seeds, as reports rank them.

        `iqm`, `mean`, `std`, `min` and `max` count a diverged run as the lowest return seen on its
        task. `seeds` is how many finished, and `diverged` how many did not. Configurations with
        other `env.NAME` values are another task: they follow, with a `rank` that starts again.
        """
        table, floors = self._results(), None
        if np.isinf(ranking.scores(table, self.measure)).any():
            floors = table["run"].map(self._stored.lowest_returns)
        tasks = table["run"].map(self._stored.tasks)
        return ranking.configurations(table, self.manifest["varying"], self.measure, tasks, floors)

    def _results(self) -> "pd.DataFrame":
        """`table`, in which a run that a later evaluation left out has not finished."""
        table = self.table
        if self._stored.other_evaluations:
            played = set(zip(self.evaluations["run"], self.evaluations["step"], strict=True))
            absent = [end not in played for end in zip(table["run"], table["steps"], strict=True)]
            left_out = (table["status"] == "ok") & np.array(absent, bool)
            for run in table[left_out & table["run"].isin(self.evaluations["run"])].itertuples():
                raise InputError(
                    f"{self._stored.other_evaluations} in {self.path} has run {run.run} only "
                    f"before its last step, {run.steps:,}, and runs are compared by their final "
                    "scores. Run shoal-evaluate again, with --step=all or with no --step."
                )
            table.loc[left_out, "status"] = "running"
        return table

    @property
    def snapshots(self) -> list[int]:
        """The steps at which all of these runs have a saved policy."""
        each = {tuple(self._stored.snapshot_steps(run)) for run in self._numbers}
        return sorted(set.intersection(*map(set, each)))

    def __len__(self) -> int:
        return len(self._numbers)

    def __iter__(self) -> Iterator["Run"]:
        return (self[position] for position in range(len(self)))

    @overload
    def __getitem__(self, index: int | np.integer) -> "Run": ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> "Runs": ...

    def __getitem__(self, index: Any) -> "Run | Runs":
        picked = policies.positions(index, len(self))
        if np.ndim(picked):
            return Runs(self._stored, [self._numbers[position] for position in picked], self._specs)
        number = self._numbers[picked]
        row = self._stored.table.iloc[number]
        return Run(
            number,
            int(row["seed"]),
            row["status"],
            int(row["steps"]),
            float(row["eval_return"]),
            self._stored.settings(number),
            Runs(self._stored, [number], self._specs),
        )

    def __repr__(self) -> str:
        return f"Runs({len(self)} of {self.manifest['agent']} on {self.manifest['env']})"

    def _scores(self) -> "pd.Series":
        scores = ranking.scores(self._results(), self.measure)
        if not np.isfinite(scores).any():
            raise InputError(f"No run here finished with a finite {self.measure}, so none is best.")
        if len(tasks := self.by_task()) > 1:
            first, second, *_ = tasks
            raise InputError(
                f"These runs played {len(tasks)} different tasks, such as {first} and {second}. "
                "The highest return would only show which is easiest. Select one task first, as in "
                "runs[runs.table['env.NAME'] == VALUE]."
            )
        return scores

    def best(self) -> "Run":
        """The run with the highest `measure`. Being chosen by it, its own score is optimistic.

        Raises:
          InputError: if none finished, or if the runs differ in an `env.NAME` setting.
        """
        return self[int(self._scores().idxmax())]

    def best_configuration(self) -> "Runs":
        """The runs of the first configuration in `ranking`. Raises `InputError` as `best` does."""
        self._scores()
        return self[self.table["configuration"] == self.ranking["configuration"][0]]

    def policy(self, step: int | None = None) -> Policy:
        """One batched policy for these runs, from the snapshot at `step`, or else the last."""
        with jax_modes.using(self.manifest["jax_modes"]):
            return self._policy(step)

    def _policy(self, step: int | None) -> Policy:
        stored = self._stored
        # Only in an experiment that was stopped do a group's runs end at different steps.
        places: dict[tuple[int, int], list[int]] = {}
        for position, run in enumerate(self._numbers):
            places.setdefault((stored.slots[run][0], stored.find_step(run, step)), []).append(
                position
            )
        params, origins, parts = [], [], []
        for (group, at), positions in places.items():
            members = [self._numbers[position] for position in positions]
            if group not in self._specs:
                self._specs[group] = policy_specs.for_group(stored, members[0])
            blueprint = self._specs[group]
            indices = [(run, stored.snapshot_steps(run).index(at)) for run in members]
            origins.append(np.array(indices, np.int32))
            if step is None:
                stored.warn_if_unfinished(members, at)
            if lost := [run for run in members if stored.diverged_by(run, at)]:
                warnings.warn(f"Runs {lost} diverged, so their actions mean nothing.", stacklevel=3)
            in_order = sorted(set(members))
            own = dict(zip(in_order, stored.params(in_order, at, blueprint.template), strict=True))
            params.append(jax.tree.map(jnp.asarray, pytrees.stack([own[run] for run in members])))
            parts.append(policies.Part(blueprint, tuple(positions)))
        return Policy(tuple(params), tuple(origins), tuple(parts), len(self))

    def evaluate(
        self,
        *,
        step: int | str | None = None,
        settings: Mapping[str, Any] | None = None,
        eval_episodes: int | str | None = None,
        eval_seed: int | str | None = None,
        eval_actions: str | None = None,
        eval_max_steps: int | str | None = None,
        devices: int | str | None = None,
    ) -> "pd.DataFrame":
        """Plays these runs' policies again. Unfinished runs that saved none are left out.

        A diverged run is not played. It has as many rows as the others, with a `length` of 0 and
        the lowest mean return seen on its task, so that it counts in any mean that you take.

        Args:
          step: the snapshot to play: a step, "all", or by default the last.
          settings: `env.NAME` values to play under, in place of those of training.
          eval_episodes: as in `train`. This and the next three default to what training used.
          eval_seed: as in `train`.
          eval_actions: as in `train`.
          eval_max_steps: as in `train`.
          devices: as in `train`.

        Returns:
          A row for each episode, with the columns of eval.csv; and one for each of `env`, its
          settings, `eval_actions` and `eval_max_steps` that was changed. If a run diverged, the
          column `diverged` is 1 in its rows. A table of only some runs, of one `step` or of another
          number of episodes has its length in the column `rows`. Nothing is written.
        """
        from shoal.agents.experiment.results import reevaluation

        protocol = reevaluation.protocol(
            self._stored,
            eval_episodes=eval_episodes,
            eval_seed=eval_seed,
            eval_actions=eval_actions,
            eval_max_steps=eval_max_steps,
        )
        # An env's suite may start JAX, so the devices come first.
        used = system.use_devices(devices)
        with jax_modes.using(self.manifest["jax_modes"], all_threads=True):
            stage = reevaluation.Stage(self._stored, settings or {})
            return reevaluation.episode_table(stage, self._numbers, step, protocol, used)

    def by_task(self) -> dict[str, "Runs"]:
        """Splits these runs by task.

        Returns:
          The runs of each task, under the text of the `env.NAME` values that tell tasks apart.
        """
        tasks = self.table["run"].map(self._stored.tasks)
        return {task: self[tasks == task] for task in tasks.unique()}


def lowest_returns(runs: Runs) -> "pd.Series":
    """What each run counts as if it diverges, by its number."""
    return runs._stored.lowest_returns


def final_scores(runs: Runs) -> "pd.Series":
    """As `ranking.scores`. Raises `InputError` if the evaluations behind them were cut short."""
    runs._stored.check_evaluations()
    return ranking.scores(runs._results(), runs.measure)


@dataclasses.dataclass(frozen=True)
class Run:
    """One run: its row of runs.csv, and all of its settings."""

    number: int
    seed: int
    status: str
    steps: int
    eval_return: float
    settings: dict[str, Any] = dataclasses.field(repr=False)
    _alone: Runs = dataclasses.field(repr=False, compare=False)

    @property
    def snapshots(self) -> list[int]:
        """The steps at which its policy was saved."""
        return self._alone.snapshots

    def policy(self, step: int | None = None) -> Policy:
        """Its policy, from the snapshot at `step`, or else the last."""
        return self._alone.policy(step)[0]

    def evaluate(self, **options: Any) -> "pd.DataFrame":
        """As `Runs.evaluate`."""
        return self._alone.evaluate(**options)

    def save_video(
        self,
        path: files.PathLike,
        *,
        step: int | None = None,
        settings: Mapping[str, Any] | None = None,
        eval_seed: int | str | None = None,
        eval_actions: str | None = None,
        eval_max_steps: int | str | None = None,
    ) -> None:
        """Writes episode 0 of `evaluate` to a new GIF file. The options are those of `evaluate`."""
        from shoal.agents.experiment.results import reevaluation, video

        stored, target = self._alone._stored, video.check_path(path)
        protocol = reevaluation.protocol(
            stored,
            eval_episodes=1,
            eval_seed=eval_seed,
            eval_actions=eval_actions,
            eval_max_steps=eval_max_steps,
        )
        with jax_modes.using(stored.manifest["jax_modes"], all_threads=True):
            stage = reevaluation.Stage(stored, settings or {})
            for agent, _, entries in reevaluation.batches(stage, [self.number], step):
                return outputs.create(target, video.gif(agent, next(entries), protocol))
        raise InputError(
            f"Run {self.number} diverged, or saved no policy: there is nothing to film."
        )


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
    """
    stored = Reader(path, agent, env, network, evaluations)
    system.split_cpu()
    return Runs(stored, range(len(stored.table)), {})
