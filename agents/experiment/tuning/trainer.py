"""Training trials in batches through the training loop, pausing them, and resuming them."""

import collections
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from shoal.agents.experiment.common import console, parsing, pytrees
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.config import sweeps
from shoal.agents.experiment.config.callbacks import Callback
from shoal.agents.experiment.config.planning import Group, Plan, Planner
from shoal.agents.experiment.runners import advance, evaluators, memory_plan, sources
from shoal.agents.experiment.runners.distributed import leader
from shoal.agents.experiment.runners.metrics_log import MetricsLog
from shoal.agents.experiment.runners.programs import Program
from shoal.agents.experiment.storage import reader
from shoal.agents.experiment.storage.csv_logs import CsvLog
from shoal.agents.experiment.storage.writer import EVAL_COLUMNS
from shoal.agents.experiment.tuning.trials import DiskStore, MemoryStore, Paused, RunProgress, Trial
from shoal.blocks import objectives, pbt, rollout, schedules
from shoal.blocks.errors import InputError
from shoal.blocks.types import PyTree

# A paused run's state is stored with its mean return in each iteration so far, and its log's sums.
_CURVE = "curve"
_RETURN = EVAL_COLUMNS.index("return")
_BESIDE = (_CURVE, "log/")


class TrialLogs(Protocol):
    """A search's logs, and the `pending` runs of its batch by number, which `commit` saves."""

    training: CsvLog
    evaluations: CsvLog
    pending: dict[int, RunProgress]

    def commit(self) -> None: ...


class _Work(NamedTuple):
    """Runs of one group to train to step `stop`. `runs` maps numbers in the logs to the plan's."""

    layout: memory_plan.Layout
    runs: Mapping[int, int]
    stop: int
    pending: dict[int, RunProgress]
    logs: TrialLogs | None = None


class TrialTrainer:
    """Trains and scores trials, for an `Objective` or a search.

    Attributes:
      planner: has the runs' options, whose `settings` are for all trials.
      measure: as in `SearchOptions`.
      store: where the states of paused trials wait.
      keeps_final_state: whether a trial keeps its state at the end of the budget too.
      defaults: for a stored search, the agent's settings whose default has changed since it began.
      verbose: whether progress is shown.
    """

    def __init__(self, planner: Planner, measure: str) -> None:
        parsing.count("eval_episodes", planner.options.eval_episodes, int(measure != "area"))
        # A trial is evaluated only where it stops.
        self.planner, self.measure = planner.with_options(eval_every=0, eval_when="during"), measure
        self.store: MemoryStore | DiskStore = MemoryStore()
        self.keeps_final_state = self.verbose = False
        self.defaults: dict[str, Any] | None = None
        self._programs: dict[Any, Program] = {}

    def plan(self, rows: Sequence[Mapping[str, Any]]) -> Plan:
        """Plans trials with these settings. Raises `InputError` if any cannot be trained."""
        planner, options = self.planner, self.planner.options
        choices = sweeps.choose(planner.schema, options.settings, None, rows, options.seeds)
        configurations = planner.configure(choices, self.defaults or {})
        if self.defaults is None:
            planner.check_env(choices, configurations)
        planner.check_in_use(choices, configurations, sampled=True)
        plan = planner.plan(choices, configurations)
        metrics = [name.removeprefix(rollout.METRIC) for name in plan.groups[0].metrics]
        objectives.check_measure(self.measure, metrics)
        return plan

    def lay_out(self, plan: Plan, group: int = 0) -> memory_plan.Layout:
        """Fits a group into memory. Raises `InputError` if one run does not fit."""
        program = sources.program(plan, plan.groups[group], self._programs)
        return memory_plan.lay_out_for_reuse(program, memory_plan.limit(plan))

    def check(self, settings: Mapping[str, Any]) -> Group:
        """Returns a trial's group. Raises `InputError` if the trial cannot be trained."""
        program = self.lay_out(plan := self.plan([settings])).program
        program.inputs([plan.seed(0)])
        return program.group

    def _starts(
        self, plan: Plan, group: Group, trials: Sequence[Any], stop: int
    ) -> Iterator[tuple[int, RunProgress]]:
        """Yields each of a group's runs that has to train to step `stop`, and where it starts."""
        for run in group.runs:
            position, seed = divmod(run, plan.options.seeds)
            if not isinstance(trial := trials[position], Trial):
                yield run, RunProgress()
            elif paused := trial.paused:
                paused.check_trainer(self)
                before, now = plan.schema.values(paused.settings), plan.choices.rows[position]
                for name in {*before, *now} - vars(plan.configuration(run).hypers).keys():
                    if before.get(name) != now.get(name):
                        raise InputError(
                            f"{name} cannot change while a trial trains. Only the agent's traced "
                            "settings can."
                        )
                parent = paused.parents[seed] if paused.parents else None
                if trial.steps < stop:
                    yield run, RunProgress(trial.steps, paused.states[seed], parent)

    def train(
        self,
        trials: Mapping[int, Mapping[str, Any] | Trial],
        steps: int | float | str | None = None,
        callbacks: Sequence[Callback] = (),
        logs: TrialLogs | None = None,
    ) -> dict[int, Trial]:
        """As `Objective.__call__`, by trial number. With `logs`, it can resume after a stop."""
        numbers, given = [*trials], [*trials.values()]
        if not given:
            return {}
        plan = self.plan([t.settings if isinstance(t, Trial) else t for t in given])
        seeds, budget = plan.options.seeds, plan.options.steps
        steps = budget if steps is None else parsing.count("steps", steps, 1, budget)
        pending, work = logs.pending if logs else {}, []
        for group in plan.groups:  # Every refusal comes before any training.
            if not (stop := steps - steps % group.budget.steps_per_iteration):
                schedules.budget(steps, group.config)
            runs = {}
            for run, start in self._starts(plan, group, given, stop):
                runs[number := numbers[run // seeds] * seeds + run % seeds] = run
                pending.setdefault(number, start)
            if runs:
                work.append(_Work(self.lay_out(plan, group.number), runs, stop, pending, logs))

        found = {n: trial for n, trial in trials.items() if isinstance(trial, Trial)}
        total = sum(part.stop - pending[number].step for part in work for number in part.runs)
        leader.send_plan(plan)
        with contextlib.closing(console.Progress(total, self.verbose)) as progress:
            for part in work:
                self._train(part, advance.Sinks(progress, callbacks, {}))
                for first in [*part.runs][::seeds]:
                    found[first // seeds] = self._trial(part, range(first, first + seeds))
        return {number: found[number] for number in numbers}

    def _train(self, work: _Work, sinks: advance.Sinks) -> None:
        layout, by_step = work.layout, collections.defaultdict(list)
        for number, run in work.runs.items():
            if work.pending[number].score is None:
                by_step[work.pending[number].step].append((number, run))
        at_once = layout.placement.num_runs if self.measure != "area" else 0
        compiled = advance.prepare(layout, at_once, sinks, reused=True)
        for runs in by_step.values():
            for first in range(0, len(runs), layout.wave):
                wave = dict(runs[first : first + layout.wave])
                store = _WaveStore(self, work._replace(runs=wave))
                runner = advance.Runner(compiled, wave, store.start(), store, sinks)
                runner.run(store.iterations)
                del runner  # The next wave needs its memory.

    def _trial(self, work: _Work, numbers: range) -> Trial:
        program, runs = work.layout.program, [work.pending[number] for number in numbers]
        settings = program.plan.choices.rows[work.runs[numbers[0]] // len(numbers)]
        scores = tuple(float(run.score or 0) for run in runs)
        if not all(run.is_finite for run in runs):
            return Trial(dict(settings), work.stop, "diverged", scores)
        paused = Paused(self, dict(settings), [run.state for run in runs])
        status = "ok" if work.stop == program.group.budget.steps else "paused"
        return Trial(dict(settings), work.stop, status, scores, paused if runs[0].state else None)

    def policy_params(self, trial: Trial, seed: int) -> PyTree:
        """Returns the policy params of a trial's run with its nth seed. It must have a state."""
        assert trial.paused
        layout = self.lay_out(plan := self.plan([trial.settings]))
        pending = {seed: RunProgress(trial.steps, trial.paused.states[seed])}
        store = _WaveStore(self, _Work(layout, {seed: seed}, trial.steps, pending))
        leader.send_plan(plan)
        sinks = advance.Sinks(console.Progress(0, False), (), {})
        compiled = advance.prepare(layout, 0, sinks, reused=True)
        states = ({name: s[name] for name in layout.program.stored_state} for s in store.restore())
        with contextlib.closing(leader.start_wave(compiled, [seed], states)) as wave:
            (params,) = wave.policies(store.iterations)
        return params


class _WaveStore:
    """An `advance.Store` that scores a wave of trials' runs, and updates them in `pending`."""

    def __init__(self, trainer: TrialTrainer, work: _Work) -> None:
        layout, self._runs, self._stop, self._pending, self._logs = work
        self._trainer, self._program = trainer, (program := layout.program)
        budget, count = program.group.budget, len(work.runs)
        self.iterations = work.stop // budget.steps_per_iteration
        self.keeps_final_state = trainer.keeps_final_state or work.stop < budget.steps
        self._curves = np.full((count, self.iterations), np.nan, program.metrics["return"].dtype)
        self._is_finite = np.ones(count, bool)
        self._scores: list[float | None] = [None] * count
        self._means: dict[int, float] = {}
        self._memory = program.first_memory

    def start(self) -> advance.Start:
        return advance.Start(self._pending[next(iter(self._runs))].step, self.restore())

    def restore(self) -> Iterator[Arrays]:
        """Yields each run's state, with any parent's agent, and with its trial's settings now."""
        program, starts = self._program, [self._pending[number] for number in self._runs]
        states = self._trainer.store.get(start.state for start in starts)
        parents = self._trainer.store.get(start.parent for start in starts if start.parent)
        for i, (run, state) in enumerate(zip(self._runs.values(), states, strict=True)):
            like = program.stored_state | {n: state[n] for n in state if n.startswith(_BESIDE)}
            pytrees.check_shapes(state, like, (), Path("A paused trial's state"))
            if starts[i].parent:
                actor = program.group.agent.actor._replace(init=lambda: self._memory)
                parent = next(parents)
                child, donor = (pytrees.from_names(program.state, s) for s in (state, parent))
                state |= pytrees.by_name(pbt.inherit(child, donor, actor))
                state |= {n: parent[n] for n in (_CURVE, *program.source.host_state(program))}
            curve = state.pop(_CURVE)
            self._curves[i, : len(curve)] = curve
            hypers = program.plan.configuration(run).hypers
            for name, x in pytrees.by_name({"hypers": hypers}).items():
                state[name] = np.full_like(state[name], np.float32(x))
            yield state

    def add_training(self, rows: Sequence[dict], metrics: Arrays, log: MetricsLog) -> None:
        returns = metrics["return"]
        self._curves[:, log.iteration - returns.shape[1] : log.iteration] = returns
        self._is_finite = log.diverged_at == 0
        if self._logs:
            self._logs.training.append_by_name(rows)

    def add_times(self, rows: Sequence[dict]) -> None:
        """Trials are paused and batched anew, so they have no wall time of their own."""

    def add_episodes(self, rows: Iterable[Sequence[Any]]) -> None:
        name, sign = objectives.column(self._trainer.measure)
        place, rows = (*EVAL_COLUMNS, *self._program.group.metrics).index(name), [*rows]
        reader.check_present(name, [row[place] for row in rows if math.isfinite(row[_RETURN])])
        for run, episodes in itertools.groupby(rows, lambda row: row[0]):
            self._means[run] = sign * evaluators.mean([row[place] for row in episodes])
        if self._logs:
            self._logs.evaluations.append(rows)

    def save_snapshots(self, step: int, params: Iterable[PyTree]) -> None:
        self._params = list(params) if self._trainer.measure != "area" else []

    def save_latest(self, step: int, params: Iterable[PyTree]) -> None:
        """A trial's policies are needed only where it stops."""

    def load_snapshots(self, step: int, positions: Sequence[int]) -> Iterable[PyTree]:
        return [self._params[i] for i in positions]

    def finish(self, eval_returns: Mapping[int, float], log: MetricsLog) -> None:
        if self._trainer.measure == "area":
            scores = [objectives.area(curve.astype(float)) for curve in self._curves]
        else:
            scores = [self._means.get(number, np.nan) for number in self._runs]
        self._scores = objectives.or_last(np.array(scores), self._is_finite).tolist()

    def commit(self, step: int, evaluated: int, states: Iterable[Arrays] | None) -> None:
        before = [self._pending[number] for number in self._runs]
        if not (self._logs or evaluated == self._stop):
            return  # Nothing could resume from here.
        handles: Sequence[Any] = [(None, None)] * len(before)
        if states is not None and step == before[0].step:
            handles = [(run.state, run.parent) for run in before]
        elif states is not None and self._is_finite.any():
            curves = self._curves[:, : step // self._program.group.budget.steps_per_iteration]
            with_curves = (state | {_CURVE: c} for state, c in zip(states, curves, strict=True))
            handles = [(handle, None) for handle in self._trainer.store.put(with_curves)]
        for i, number in enumerate(self._runs):
            state, parent = handles[i]
            finite = RunProgress(step, state, parent, self._scores[i])
            diverged = RunProgress(step, score=-math.inf, is_finite=False)
            self._pending[number] = finite if self._is_finite[i] else diverged
        if self._logs:
            self._logs.commit()
