"""Evaluating saved policies again, perhaps in an env with other parameters."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from shoal.agents.experiment.common import compilation, console, parsing, pytrees
from shoal.agents.experiment.config import planning, sweeps, user_code
from shoal.agents.experiment.config.options import Effect
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.results import policy_specs
from shoal.agents.experiment.runners import evaluators, sources
from shoal.agents.experiment.runners.evaluators import Snapshot
from shoal.agents.experiment.storage import env_specs, writer
from shoal.agents.experiment.storage.reader import Reader, mean_returns
from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.evaluation import Episodes
from shoal.blocks.types import Agent, Env, EnvSpec, HostEnv
from shoal.envs import catalog as env_catalog

_DEFAULT_EPISODES = 128


def protocol(stored: Reader, **given: Any) -> RunOptions:
    """The protocol that training used, except where an argument is not None."""
    saved = stored.manifest | {
        "eval_episodes": stored.manifest["eval_episodes"] or _DEFAULT_EPISODES
    }
    chosen = RunOptions.from_manifest(saved, **given)
    if not chosen.eval_episodes:
        raise InputError("eval_episodes = 0 leaves nothing to evaluate.")
    return chosen


def _shapes(spec: EnvSpec) -> dict[str, Any]:
    shapes = {name: leaf.shape for name, leaf in pytrees.by_name(spec.observation).items()}
    kind = "continuous actions" if spaces.is_continuous(spec) else "choices"
    return shapes | {kind: spec.action.shape if kind != "choices" else spaces.num_values(spec)}


class Stage:
    """Where a directory's policies play: the env of training or another, under `settings`."""

    def __init__(self, stored: Reader, settings: Mapping[str, Any]) -> None:
        given = {"agent": stored.agent, "env": stored.env, "network": stored.network}
        user_code.require(stored.path, stored.manifest, given)
        self.stored, trained_on = stored, stored.manifest["env"]
        self._recipe = env_catalog.factory(trained_on if stored.env is None else stored.env)
        for name in settings:
            if not name.startswith(sweeps.ENV):
                raise InputError(f"Only env.NAME settings can change after training, not {name!r}.")
        menu = sweeps.SettingsSchema(None, self._recipe)
        self._changes, self._is_same = menu.values(settings), self._recipe.name == trained_on
        # Another env takes those of the settings that it has.
        chosen = (*stored.manifest["given"], *stored.manifest["varying"])
        self._carried = [name for name in chosen if self._is_same or name in menu.settings]

    def _settings(self, run: int) -> dict[str, Any]:
        values = self.stored.settings(run)
        return {name: values[name] for name in self._carried} | self._changes

    def conditions(self, run: int, chosen: RunOptions) -> dict[str, Any]:
        """What makes a run's returns here measure something else than those in eval.csv do."""
        of_play = {name: getattr(chosen, name) for name in RunOptions.names(Effect.SCORING)}
        of_play = {name: v for name, v in of_play.items() if v != self.stored.manifest[name]}
        if self._is_same:
            return self._changes | of_play
        return {"env": self._recipe.name} | self._settings(run) | of_play

    def env(self, run: int) -> Env | HostEnv:
        """A run's env. Raises `InputError` unless its policy fits it."""
        saved = self.stored.describe(run)["spec"]
        env = self._recipe.make(**sweeps.env_settings(self._settings(run)))
        env = env_specs.as_trained(env, saved)
        trained = _shapes(env_specs.spec_from_json(saved))
        if env_specs.missed_mask(env, saved):  # Its policy can keep to the mask all the same.
            trained["action_mask"] = env.spec.observation.action_mask.shape
        if _shapes(env.spec) != trained:
            raise InputError(
                f"Run {run} was trained on {trained}; this env has {_shapes(env.spec)}."
            )
        return env


def _steps(stored: Reader, run: int, step: Any) -> list[int]:
    """The snapshots of a run that are to be played."""
    steps, status = stored.snapshot_steps(run), stored.statuses[run]
    # A diverged run's last sound snapshot is no final policy.
    if (step is None and status == "diverged") or (not steps and status != "ok"):
        return []
    steps = steps if step == "all" else [stored.find_step(run, step)]
    return [at for at in steps if not stored.diverged_by(run, at)]


def batches(
    stage: Stage, runs: Sequence[int], step: Any
) -> Iterator[tuple[Agent, int, Iterator[Snapshot]]]:
    """For each set of runs that share a program: the agent, how many entries, and the entries."""
    members: dict[Any, list[tuple[int, Env | HostEnv]]] = {}
    stored = stage.stored
    for run, env in zip(runs, map(stage.env, runs), strict=True):
        members.setdefault((stored.slots[run][0], planning.env_key(env)), []).append((run, env))

    def entries(template: Any, due: dict[int, dict[int, Env | HostEnv]]) -> Iterator[Snapshot]:
        for at, alive in sorted(due.items()):
            in_order = sorted(alive)
            for run, params in zip(in_order, stored.params(in_order, at, template), strict=True):
                yield Snapshot(run, at, params, alive[run])

    for batch in members.values():
        due: dict[int, dict[int, Env | HostEnv]] = {}
        for run, env in batch:
            for at in _steps(stored, run, step):
                due.setdefault(at, {})[run] = env
        for at, alive in due.items() if step is None else ():
            stored.warn_if_unfinished(list(alive), at)
        if due:
            first, env = batch[0]
            blueprint = policy_specs.rebuild(
                stored.describe(first), stored.agent, stored.network, env
            )
            yield blueprint.agent, sum(map(len, due.values())), entries(blueprint.template, due)


def play(
    stage: Stage, runs: Sequence[int], step: Any, chosen: RunOptions, devices: Sequence[Any]
) -> Iterator[tuple[Snapshot, Episodes]]:
    """The episodes of each run that had not diverged, at a step, at the last, or at "all"."""
    for agent, count, entries in batches(stage, runs, step):
        compilation.make_room_for_programs()
        first = next(entries)
        evaluator = sources.evaluator(agent, first, count, chosen, devices, console.say)
        yield from evaluator.evaluate(itertools.chain([first], entries))


def _lost_steps(stored: Reader, run: int, step: int | str | None, played: set[int]) -> list[int]:
    """The steps at which a run would have been played, had it not diverged."""
    group = stored.slots[run][0]
    end = stored.manifest["groups"][group]["steps"]
    steps = {end, *played} if step == "all" else {end if step is None else int(step)}
    return sorted(at for at in steps if at <= end and stored.diverged_by(run, at))


def _floors(stage: Stage, chosen: RunOptions, table: pd.DataFrame) -> pd.Series:
    """For each run, the lowest mean return on its task, in training or in this evaluation."""
    stored, tasks = stage.stored, {}
    for run in table["run"].unique():
        played = stored.settings(run) | stage.conditions(run, chosen)
        tasks[run] = parsing.label(sweeps.env_settings(played))
    means = mean_returns(table)
    lowest = means[np.isfinite(means)].groupby("run").min().reindex([*tasks])
    return np.fmin(lowest, stored.lowest_returns[[*tasks]]).groupby(tasks).transform("min")


def episode_table(
    stage: Stage,
    runs: Sequence[int],
    step: int | str | None,
    chosen: RunOptions,
    devices: Sequence[Any],
) -> pd.DataFrame:
    """Plays some runs, and returns the table of `Runs.evaluate`."""
    stored, runs = stage.stored, list(dict.fromkeys(runs))
    is_one_step = step not in (None, "all")
    step = parsing.count("step", step) if is_one_step else step
    alive = [run for run in runs if not (is_one_step and stored.diverged_by(run, int(step or 0)))]
    played = play(stage, alive, step, chosen, devices)
    rows = [row for entry, episodes in played for row in evaluators.episode_rows(entry, episodes)]
    if not rows:
        raise InputError("These runs diverged, or saved no policy: there is nothing to evaluate.")
    steps = {row[1] for row in rows}
    rows += [
        (run, at, episode, np.nan, 0, 0)
        for run in runs
        for at in _lost_steps(stored, run, step, steps)
        for episode in range(chosen.eval_episodes)
    ]
    table = pd.DataFrame(rows, columns=writer.EVAL_COLUMNS)
    # pandas would skip a NaN, and so give the mean of the survivors.
    lost = (~np.isfinite(table["return"])).groupby([table["run"], table["step"]]).transform("any")
    if lost.any():
        floors = table["run"].map(_floors(stage, chosen, table))
        table["return"], table["diverged"] = table["return"].mask(lost, floors), lost.astype(int)
    conditions = ({"run": run} | stage.conditions(run, chosen) for run in runs)
    table = table.merge(pd.DataFrame(conditions), on="run")
    # The manifest says what a whole table has. Any other must say so itself, or a cut would hide.
    usual = (
        len(runs) == len(stored.table) and chosen.eval_episodes == stored.manifest["eval_episodes"]
    )
    if is_one_step or not usual:
        table["rows"] = len(table)
    return table.sort_values(["run", "step", "episode"], ignore_index=True)
