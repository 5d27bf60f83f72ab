"""Evaluating saved policies again, perhaps with other options or in another env."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from shoal.agents.experiment.common import compilation, console, parsing, pytrees, system
from shoal.agents.experiment.config import planning, sweeps, user_code
from shoal.agents.experiment.config.options import Effect
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.results import policy_specs
from shoal.agents.experiment.runners import evaluators, sources
from shoal.agents.experiment.runners.evaluators import Snapshot
from shoal.agents.experiment.storage import env_specs, writer
from shoal.agents.experiment.storage.reader import (
    Reader,
    describe_cuts,
    lowest_on_task,
    mean_returns,
    metric_columns,
)
from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import Agent, Env, EnvSpec, HostEnv, PyTree
from shoal.envs import catalog as env_catalog

if TYPE_CHECKING:
    import pandas as pd


def _shapes(spec: EnvSpec) -> dict[str, Any]:
    shapes = {name: leaf.shape for name, leaf in pytrees.by_name(spec.observation).items()}
    if spaces.is_continuous(spec):
        return shapes | {"continuous actions": spec.action.shape}
    return shapes | {"choices": spaces.num_values(spec)}


def fitted(env: Env | HostEnv, saved: Mapping[str, Any], subject: str) -> Env | HostEnv:
    """Returns an env as a policy with a saved spec reads it, or raises `InputError`."""
    env = env_specs.as_trained(env, saved)
    trained, shapes = _shapes(env_specs.spec_from_json(saved)), _shapes(env.spec)
    if env_specs.missed_mask(env, saved):  # Its policy can obey the mask all the same.
        trained["action_mask"] = shapes["action_mask"]
    if shapes != trained:
        raise InputError(f"{subject} was trained on {trained}; this env has {shapes}.")
    return env


def grid(schema: sweeps.SettingsSchema, settings: Any, sweep: Any, runs: int = 1) -> sweeps.Choices:
    """Parses the env settings to evaluate under, and the grid of any that are swept."""
    for name in (*(settings or {}), *(sweep or {})):
        if not name.startswith(sweeps.ENV):
            raise InputError(f"Only env.NAME settings can change after training, not {name!r}.")
    choices = sweeps.choose(schema, settings, sweep, None, runs)
    if len({*map(parsing.label, choices.rows)}) < len(choices.rows):
        raise InputError("A value comes twice in that sweep.")
    return choices


def play(
    agent: Agent,
    size: int,
    snapshots: Iterator[Snapshot],
    options: RunOptions,
    devices: Sequence[Any],
) -> "pd.DataFrame":
    """Evaluates snapshots that share a program. Returns rows of eval.csv, indexed by `point`."""
    import pandas as pd

    compilation.make_room_for_programs()
    first, rows = next(snapshots), list[Any]()
    evaluator = sources.evaluator(agent, first, size, options, devices, console.say)
    for snapshot, episodes in evaluator.evaluate(itertools.chain([first], snapshots)):
        rows += ((snapshot.point, *row) for row in evaluators.episode_rows(snapshot, episodes))
    columns = "point", *writer.EVAL_COLUMNS, *evaluators.metrics(episodes)
    return pd.DataFrame(rows, columns=columns).set_index("point")


def means(episodes: "pd.DataFrame", by: Sequence[str]) -> "pd.DataFrame":
    """Returns the mean return, length and metrics of each group of episodes, for a terminal."""
    groups = episodes.groupby([*by], sort=False, dropna=False)
    table = groups.size().to_frame("episodes")
    for name in ("return", "length", *metric_columns(episodes)):
        table[name] = groups[name].agg(lambda values: values.mean(skipna=False))
    table.insert(2, "std error", groups["return"].sem())
    if "diverged" in episodes:
        table["diverged"] = groups["diverged"].max().map({0: "no", 1: "yes"})
        table.loc[table["diverged"] == "yes", ["std error", "length"]] = np.nan
    return table.reset_index()


def shown_options(options: RunOptions) -> dict[str, Any]:
    """Returns the options that say what an evaluation measured."""
    names = RunOptions.names(Effect.SAMPLING, Effect.SCORING, evaluation=True)
    return {n: getattr(options, n) for n in names if n != "eval_epsilon" or options.eval_epsilon}


def best_steps(reader: Reader, runs: Sequence[int]) -> dict[int, int]:
    """Returns the step of each run's best snapshot, on the episodes of training's evaluations.

    Snapshots that eval.csv lacks are evaluated now. Of equal ones, the latest is best.
    """
    if unknown := [run for run in runs if run not in reader.best_steps]:
        reader.best_steps |= _find_best_steps(reader, unknown)
    return {run: reader.best_steps[run] for run in runs if run in reader.best_steps}


def _find_best_steps(reader: Reader, runs: Sequence[int]) -> dict[int, int]:
    import pandas as pd

    if reader.other_evaluations:
        reader = Reader(reader.path, reader.agent, reader.env, reader.network)
    finite = {
        run: [s for s in reader.snapshot_steps(run) if not reader.diverged_by(run, s)]
        for run in runs
    }
    known = reader.complete_means()
    missing = {
        run: [s for s in steps if (run, s) not in known]
        for run, steps in finite.items()
        if len(steps) > 1
    }
    if any(missing.values()):
        episodes = Evaluation(reader, missing, {}, {}).run([*missing], system.use_devices())
        known = pd.concat([x for x in (known, mean_returns(episodes)) if len(x)])
    scores = known.dropna().to_dict()
    return {
        run: max(steps, key=lambda s: (scores.get((run, s), -np.inf), s))
        for run, steps in finite.items()
        if steps
    }


class Evaluation:
    """One evaluation of a run directory's policies.

    The arguments are `Runs.evaluate`'s, but `step` may also map each run to a list of steps.
    """

    def __init__(
        self,
        reader: Reader,
        step: Any,
        settings: Mapping[str, Any],
        options: Mapping[str, Any],
        sweep: Any = None,
    ) -> None:
        self._reader, manifest = reader, reader.manifest
        is_named = isinstance(step, Mapping) or step in (None, "all", "best")
        self._step = step if is_named else parsing.count("step", step)
        # If evaluation was off in training, None stands for the default number of episodes.
        trained = manifest | {"eval_episodes": manifest["eval_episodes"] or None}
        trained |= {"stop_return": None, "patience": None}
        if step == "best":
            trained["eval_seed"] = (manifest["eval_seed"] + 1) % 2**32
        self.options = RunOptions.from_manifest(trained, **options)
        if step == "best" and self.options.eval_seed == manifest["eval_seed"]:
            raise InputError(
                "The best snapshot is chosen on the episodes of eval_seed = "
                f"{manifest['eval_seed']}, so its score on them would be optimistic. Leave "
                "eval_seed out, or give another."
            )
        self._best: dict[int, int] = {}
        code = {"agent": reader.agent, "env": reader.env, "network": reader.network}
        user_code.require(reader.path, manifest, code)
        env = manifest["env"] if reader.env is None else reader.env
        self._factory = env_catalog.factory(env, self.options.episode_metrics)
        schema = sweeps.SettingsSchema(None, self._factory)
        self._grid = grid(schema, settings, sweep)
        self._envs: dict[Any, Env | HostEnv] = {}
        self._is_same_env = self._factory.name == manifest["env"]
        # Another env inherits those of the settings that it has.
        chosen = (*manifest["given"], *manifest["varying"])
        self._inherited = [name for name in chosen if self._is_same_env or name in schema.settings]

    def _changes(self, point: int) -> dict[str, Any]:
        return self._grid.fixed | self._grid.rows[point]

    def _settings(self, run: int, point: int) -> dict[str, Any]:
        trained = self._reader.settings(run)
        return {name: trained[name] for name in self._inherited} | self._changes(point)

    def _conditions(self, run: int, point: int) -> dict[str, Any]:
        """Returns the changes that make a run's returns measure something else than eval.csv's."""
        scoring = {name: getattr(self.options, name) for name in RunOptions.names(Effect.SCORING)}
        changed = {name: v for name, v in scoring.items() if v != self._reader.manifest[name]}
        changed |= {"snapshot": "best"} if self._step == "best" else {}
        if self._is_same_env:
            return self._changes(point) | changed
        return {"env": self._factory.name} | self._settings(run, point) | changed

    def _env(self, run: int, point: int) -> Env | HostEnv:
        """Makes a run's env. Raises `InputError` unless its policy fits that env."""
        settings = sweeps.env_settings(self._settings(run, point))
        if (key := (self._reader.group(run), repr(settings))) not in self._envs:
            spec = self._reader.describe(run)["spec"]
            self._envs[key] = fitted(self._factory.make(**settings), spec, f"Run {run}")
        return self._envs[key]

    def _steps(self, run: int) -> list[int]:
        """Returns the steps of a run's snapshots that are to be evaluated."""
        reader, step = self._reader, self._step
        if isinstance(step, Mapping):
            return step[run]
        if step == "best":
            return [self._best[run]] if run in self._best else []
        saved = reader.snapshot_steps(run)
        if step == "all" or (not saved and reader.statuses[run] != "ok"):
            return [at for at in saved if not reader.diverged_by(run, at)]
        # A diverged run's last finite snapshot is not a final policy.
        diverged = reader.diverged_by(run, np.inf if step is None else step)
        return [] if diverged else [reader.find_step(run, step)]

    def batches(self, runs: Sequence[int]) -> Iterator[tuple[Agent, int, Iterator[Snapshot]]]:
        """Groups snapshots by program. Yields each group's agent, count and snapshots."""
        reader, batches = self._reader, dict[Any, list[Snapshot]]()
        if self._step == "best" and not self._best:
            self._best = best_steps(reader, runs)
        for run, point in itertools.product(sorted(set(runs)), range(len(self._grid.rows))):
            env = self._env(run, point)
            batch = batches.setdefault((reader.group(run), planning.env_key(env)), [])
            batch += [Snapshot(run, step, None, env, point) for step in self._steps(run)]
        for batch in filter(None, batches.values()):
            description = reader.describe(batch[0].run)
            spec = policy_specs.rebuild(description, reader.agent, reader.network, batch[0].env)
            yield spec.agent, len(batch), self._with_params(batch, spec.template)

    def _with_params(self, batch: list[Snapshot], template: PyTree) -> Iterator[Snapshot]:
        for step, same in itertools.groupby(sorted(batch, key=lambda s: s.step), lambda s: s.step):
            by_run = {run: [*some] for run, some in itertools.groupby(same, lambda s: s.run)}
            if self._step is None:
                self._reader.warn_if_unfinished([*by_run], step)
            read = self._reader.params([*by_run], step, template)
            for snapshots, params in zip(by_run.values(), read, strict=True):
                yield from (snapshot._replace(params=params) for snapshot in snapshots)

    def _diverged_steps(self, run: int, evaluated: set[int]) -> list[int]:
        """Returns the steps at which a run would have been evaluated, had it not diverged."""
        if isinstance(self._step, Mapping) or run in self._best:
            return []
        end = self._reader.manifest["groups"][self._reader.group(run)]["steps"]
        steps = (
            {end, *evaluated}
            if self._step == "all"
            else {end if self._step in (None, "best") else self._step}
        )
        return [step for step in steps if step <= end and self._reader.diverged_by(run, step)]

    def run(self, runs: Sequence[int], devices: Sequence[Any]) -> "pd.DataFrame":
        """Evaluates some runs, and returns the table of `Runs.evaluate`."""
        import pandas as pd

        reader, count = self._reader, self.options.eval_episodes
        if not count:
            raise InputError("eval_episodes = 0 leaves nothing to evaluate.")
        if not (played := [play(*batch, self.options, devices) for batch in self.batches(runs)]):
            raise InputError("These runs diverged, or saved no policy: nothing to evaluate.")
        by_point = pd.concat(played).groupby("point")
        table = pd.concat([self._completed(rows, runs, point) for point, rows in by_point])
        if "diverged" in table:
            table["diverged"] = table["diverged"].fillna(0).astype(int)
        # The manifest says how long a whole table is. Any other says so itself, so a cut shows.
        whole = len(reader.table), reader.manifest["eval_episodes"], 1
        if isinstance(self._step, int) or (len({*runs}), count, len(by_point)) != whole:
            table["rows"] = len(table)
        return table.sort_values(["run", "step"], kind="stable", ignore_index=True)

    def _completed(self, table: "pd.DataFrame", runs: Sequence[int], point: int) -> "pd.DataFrame":
        """Adds the rows of diverged runs to one point's, and the columns of its conditions."""
        import pandas as pd

        reader, evaluated = self._reader, {*table["step"]}
        conditions = {run: self._conditions(run, point) for run in runs}
        rows = [
            (run, step, episode, np.nan, 0, 0)
            for run in conditions
            for step in self._diverged_steps(run, evaluated)
            for episode in range(self.options.eval_episodes)
        ]
        more = [pd.DataFrame(rows, columns=writer.EVAL_COLUMNS)] if rows else []
        table = pd.concat([table, *more], ignore_index=True)
        # pandas would skip a NaN, and so take the mean of the survivors.
        failed = (~np.isfinite(table["return"])).groupby([table.run, table.step]).transform("any")
        if failed.any():
            settings = {run: reader.settings(run) | conditions[run] for run in set(table["run"])}
            tasks = pd.Series(settings).map(sweeps.env_settings).map(parsing.label)
            lowest = table["run"].map(lowest_on_task(table, reader.lowest_returns, tasks))
            table["return"] = table["return"].mask(failed, lowest)
            table["diverged"] = failed.astype(int)
        return table.merge(pd.DataFrame({"run": r} | c for r, c in conditions.items()), on="run")

    def played(self, runs: Sequence[int]) -> Iterator[tuple[Agent, Snapshot]]:
        """Yields each snapshot that `run` evaluates, with its agent."""
        return ((agent, one) for agent, _, snapshots in self.batches(runs) for one in snapshots)

    def format(self, runs: Sequence[int], episodes: "pd.DataFrame") -> str:
        """Tabulates each run's mean return, with its standard error over episodes."""
        used = shown_options(self.options) | self._grid.fixed
        about = self._reader.table.loc[runs, ["run", "seed", *self._reader.manifest["varying"]]]
        about = about.rename(
            columns={name: f"trained {name}" for name in (*used, *self._grid.varying)}
        )
        notes = []
        if self._step == "best":
            seed = self._reader.manifest["eval_seed"]
            notes.append(
                f"Each run's best snapshot was chosen on other episodes, those of eval_seed={seed}."
            )
        if "diverged" in episodes:
            notes.append("A diverged run counts as the lowest return seen on its task.")
        if absent := sorted(set(runs) - set(episodes["run"])):
            notes.append(f"Left out, having saved no policy: run {', '.join(map(str, absent))}.")
        shown = about.merge(
            means(episodes, ["run", "step", *self._grid.varying]), on="run"
        ).to_dict("split")
        title = f"Evaluated with {parsing.label(used)}:"
        table = console.format_table(shown["columns"], shown["data"])
        return "\n".join([title, table, *notes, *describe_cuts(episodes)])
