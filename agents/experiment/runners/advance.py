"""The training loop, for `train`, searches and re-tests alike.

It advances a wave in compiled chunks, and between them logs, takes snapshots, evaluates, and saves
checkpoints. It writes nothing itself: all of that goes to a `Store`. An accelerator trains the next
chunk while the host logs this one, unless a snapshot or a checkpoint lies between them.
"""

import contextlib
import itertools
import math
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

from shoal.agents.experiment.common import interrupts
from shoal.agents.experiment.common.console import Progress
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.config.callbacks import Callback, Record, Stop
from shoal.agents.experiment.runners import evaluators, metrics_log, sources
from shoal.agents.experiment.runners.distributed import leader
from shoal.agents.experiment.runners.evaluators import Snapshot
from shoal.agents.experiment.runners.memory_plan import Layout
from shoal.agents.experiment.runners.metrics_log import MetricsLog
from shoal.agents.experiment.runners.programs import Compiled, longest_chunk
from shoal.blocks import loops, stopping
from shoal.blocks.types import PyTree

SECONDS_BETWEEN_CHECKPOINTS = 300
SECONDS_BETWEEN_LATEST = 30

# Chunks are sized to take about this long, which keeps progress and signals prompt; or, in a wave
# of many batches, long enough that calling each costs little.
_CHUNK_SECONDS, _SECONDS_PER_BATCH = 0.5, 0.025


class Store(Protocol):
    """Keeps what one wave produces, in a run directory or for a search's trials."""

    keeps_final_state: bool  # Whether the runs' states are saved where they stop.

    def add_training(self, rows: Sequence[dict], metrics: Arrays, log: MetricsLog) -> None:
        """Takes a chunk's rows of train.csv, its metrics [run, iteration], and the log after it."""

    def add_times(self, rows: Sequence[dict]) -> None:
        """Takes that chunk's rows of time.csv."""

    def add_episodes(self, rows: Iterable[Sequence[Any]]) -> None:
        """Takes one step's rows of eval.csv, all or none."""

    def save_snapshots(self, step: int, params: Iterable[PyTree]) -> None:
        """Takes each run's policy params."""

    def save_latest(self, step: int, params: Iterable[PyTree]) -> None:
        """Takes policy params that are not to be evaluated, and that later ones replace."""

    def load_snapshots(self, step: int, positions: Sequence[int]) -> Iterable[PyTree]:
        """Returns the policy params that the runs at some positions in the wave had at a step."""

    def finish(self, eval_returns: Mapping[int, float], log: MetricsLog) -> None:
        """Takes each run's last mean evaluation return, by its number. A `commit` follows."""

    def commit(self, step: int, evaluated: int, states: Iterable[Arrays] | None) -> None:
        """Commits the runs' progress, with a checkpoint of `states` unless this step has one."""


class Sinks(NamedTuple):
    """Who is told what happens. Seconds are added to `timing`, under the manifest's names."""

    progress: Progress
    callbacks: Sequence[Callback]
    timing: dict[str, float]
    deadline: float = math.inf  # The `time.monotonic` at which to raise `Stop`.

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add_seconds(name, time.perf_counter() - start)

    def add_seconds(self, name: str, seconds: float) -> None:
        self.timing[name] = self.timing.get(name, 0.0) + seconds


class Start(NamedTuple):
    """Where a wave resumes from."""

    step: int = 0  # The steps that each run has taken.
    states: Iterable[Arrays] = ()  # Each run's state there, as `Store.commit` got it.
    evaluated: int = 0  # The step of the last snapshot that has been evaluated.
    snapshots: Sequence[int] = ()  # The steps of the later snapshots that the store has.
    # For the rules that stop runs: their mean evaluation returns so far, by number and step.
    returns: Mapping[int, Mapping[int, float]] = {}
    wall_time: float | None = None  # The seconds that they have trained, if time is to be logged.


def prepare(layout: Layout, at_once: int, sinks: Sinks, reused: bool = False) -> Compiled:
    """Compiles a group in every process, and an evaluator for `at_once` snapshots, unless 0.

    If the program is `reused` by later plans, followers keep it too.
    """
    program, placement = layout.program, layout.placement
    plan, group, key = program.plan, program.group, (at_once, program.plan.options.eval_seed)

    def compile_evaluator() -> None:
        if at_once and key not in program.evaluators:
            example, say = Snapshot(0, 0, program.params, group.env), sinks.progress.say
            program.evaluators[key] = sources.evaluator(
                group.agent, example, at_once, plan.options, plan.devices, say
            )
            program.evaluators[key].compile()

    order = leader.together("compile", group=group.number, batch=placement.num_runs, reused=reused)
    with sinks.timed("compile_seconds"), order:
        compiled = program.compile(placement, meanwhile=compile_evaluator)
    return compiled._replace(evaluator=program.evaluators.get(key))


class Runner:
    """Advances one wave."""

    def __init__(
        self, compiled: Compiled, runs: Mapping[int, int], start: Start, store: Store, sinks: Sinks
    ) -> None:
        """Starts or restores the runs. `runs` maps each one's number in the logs to its plan's."""
        program, self._evaluator = compiled.program, compiled.evaluator
        self._plan, self._budget = program.plan, program.group.budget
        self._runs, self._store, self._sinks = runs, store, sinks
        self._evaluated, self._unevaluated = start.evaluated, list(start.snapshots)
        iteration = start.step // self._budget.steps_per_iteration
        self._log = MetricsLog([*runs], self._budget, program.group.log_every, program.metrics)
        states = self._log.restore(iteration, start.states) if iteration else None
        with sinks.timed("checkpoint_seconds" if iteration else "train_seconds"):
            self._wave = leader.start_wave(compiled, [*runs.values()], states)
        self._chunk, self._saved_at, self._wall_time = 1, time.monotonic(), start.wall_time
        # A resumed wave has no latest snapshot yet, so its first is due at once.
        self._latest_due = self._saved_at + (0 if iteration else SECONDS_BETWEEN_LATEST)
        self._snapshot_step = max([-1, *start.snapshots])
        self._returns = {run: dict(start.returns.get(run, {})) for run in runs}
        self._rule = self._plan.options.stop_return, self._plan.options.patience
        self._apply_stopping_rules()
        self._thread = ThreadPoolExecutor(1)
        self._next_chunk: Future[Arrays] | None = None

    @property
    def _step(self) -> int:
        return self._log.iteration * self._budget.steps_per_iteration

    def run(self, stop: int) -> None:
        """Trains to iteration `stop`, and evaluates.

        A signal, an error in a callback or the deadline ends it early, with a checkpoint and a
        snapshot.
        """
        options, log, self._stop = self._plan.options, self._log, stop
        self._replace_missing_snapshot()
        if options.eval_every and not log.iteration:
            self._snapshot()
        with contextlib.closing(self._wave), interrupts.deferred() as self._signals, self._thread:
            while log.iteration < stop:
                if options.eval_when == "during":
                    self._evaluate()
                snapshot = self._next_due(log.iteration, options.eval_every)
                checkpoint = self._next_due(log.iteration, options.checkpoint_every or 0)
                if log.has_ended.all() and self._rule != (None, None):
                    snapshot = checkpoint = stop
                with self._sinks.timed("train_seconds"):
                    rows = self._train(min(snapshot, checkpoint))
                    if log.iteration == snapshot:
                        self._snapshot()
                    with self._sinks.timed("log_seconds"):
                        self._notify(rows)
                    self._pause(checkpoint_is_due=log.iteration == checkpoint < stop)
            self._wave.close()
            self._pause(checkpoint_is_due=self._store.keeps_final_state)
            if self._evaluator and options.eval_when == "after":
                self._sinks.progress.say(f"Evaluating {len(self._unevaluated):,} snapshots")
            self._evaluate()
            self._commit()

    def _next_due(self, iteration: int, period: int) -> int:
        return min(self._budget.next_due(iteration, period), self._stop)

    def _advance(self, start: int, due: int) -> Arrays:
        stop = min(start + self._chunk, due)
        return self._wave.advance(start, stop, lambda: bool(self._signals.caught))

    def _train(self, due: int) -> list[dict[str, Any]]:
        """Runs a chunk that ends by iteration `due`, and returns its rows of train.csv."""
        log, sinks, start = self._log, self._sinks, time.perf_counter()
        steps_per_iteration = self._budget.steps_per_iteration * len(self._runs)
        if self._next_chunk:
            metrics, self._next_chunk = self._next_chunk.result(), None
        elif log.has_ended.all():
            sinks.progress.skip((due - log.iteration) * steps_per_iteration)
            log.iteration = due
            return []
        else:
            metrics = self._advance(log.iteration, due)
        while self._wave.seconds:
            sinks.add_seconds(*self._wave.seconds.popitem())
        if not metrics:
            return []
        count = metrics["finite"].shape[1]
        is_needed = log.iteration + count < due and not log.has_ended.all()
        if self._wave.can_overlap and is_needed and not self._must_pause():
            self._next_chunk = self._thread.submit(self._advance, log.iteration + count, due)
        with sinks.timed("log_seconds"):
            rows = log.add(metrics)
            self._store.add_training(rows, metrics, log)
        seconds = time.perf_counter() - start
        wanted = max(_CHUNK_SECONDS, _SECONDS_PER_BATCH * self._wave.num_batches)
        size = max(min(int(count * wanted / seconds), longest_chunk(len(self._runs))), 1)
        self._chunk = size - size % loops.BLOCK or size
        sinks.progress.advance(count * steps_per_iteration, seconds, log.mean_latest_return)
        return self._with_times(rows, count * self._budget.steps_per_iteration, seconds)

    def _with_times(self, rows: list[dict], steps: int, seconds: float) -> list[dict[str, Any]]:
        """Logs when a chunk's rows were due, taking its steps to have been equally fast."""
        if self._wall_time is None:
            return rows
        self._wall_time += seconds
        times = [
            {"run": row["run"], "step": row["step"]}
            | {
                "wall_time": round(
                    self._wall_time - seconds * (self._step - row["step"]) / steps, 4
                )
            }
            | {"steps_per_second": round(steps / seconds, 2)}
            for row in rows
        ]
        self._store.add_times(times)
        return [row | more for row, more in zip(rows, times, strict=True)]

    def _notify(self, rows: Sequence[dict[str, Any]]) -> None:
        def record(row: dict[str, Any]) -> Record:
            run, metrics = self._runs[row["run"]], metrics_log.present(row)
            settings = dict(self._plan.configuration(run).values)
            return Record(row["run"], self._plan.seed(run), row["step"], settings, metrics)

        try:
            for callback in self._sinks.callbacks if rows else ():
                callback([*map(record, rows)])
        except BaseException:
            # The checkpoint includes a chunk that has begun, so its records cannot wait.
            rows = self._train(due=0) if self._next_chunk else []
            for callback in self._sinks.callbacks if rows else ():
                with contextlib.suppress(BaseException):
                    callback([*map(record, rows)])
            self._commit()
            raise

    def _is_late(self) -> bool:
        by_clock = self._plan.options.checkpoint_every is None
        return by_clock and time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS

    def _is_out_of_time(self) -> bool:
        return self._log.iteration < self._stop and time.monotonic() > self._sinks.deadline

    def _must_pause(self) -> bool:
        is_due = self._is_late() or self._is_out_of_time() or time.monotonic() > self._latest_due
        return bool(self._signals.caught) or is_due

    def _pause(self, checkpoint_is_due: bool = False) -> None:
        """A point at which training can stop, and be resumed from, unless a chunk has begun."""
        if self._next_chunk:
            return
        if self._signals.caught:
            self._sinks.progress.say("Saving a checkpoint. Ctrl-C now stops without it.")
            self._commit()
            self._signals.deliver()
        elif self._is_out_of_time():
            self._commit()
            raise Stop
        elif checkpoint_is_due or self._is_late():
            self._commit()
        elif time.monotonic() > self._latest_due:
            self._save_latest()

    def _save_latest(self) -> None:
        """Saves the policies as they are now, so that runs are of use before they finish."""
        began = time.monotonic()
        if self._snapshot_step < self._step and not self._log.has_ended.all():
            self._store.save_latest(self._step, self._wave.policies(self._log.iteration))
            self._snapshot_step = self._step
        self._latest_due = began + max(SECONDS_BETWEEN_LATEST, 100 * (time.monotonic() - began))

    def _commit(self) -> None:
        is_finished = self._evaluated == self._stop * self._budget.steps_per_iteration
        needed = self._store.keeps_final_state or not is_finished
        states = self._log.with_sums(self._wave.states) if needed else None
        with self._sinks.timed("checkpoint_seconds"):
            if not is_finished:
                self._save_latest()
            self._store.commit(self._step, self._evaluated, states)
        self._saved_at = time.monotonic()

    def _snapshot(self) -> None:
        if not self._log.stopped_at.all():
            self._store.save_snapshots(self._step, self._wave.policies(self._log.iteration))
        self._unevaluated.append(self._step)
        self._snapshot_step = self._step

    def _apply_stopping_rules(self) -> None:
        if self._rule != (None, None):
            steps = (stopping.last_step(known, *self._rule) for known in self._returns.values())
            self._log.stopped_at[:] = [step or 0 for step in steps]

    def _replace_missing_snapshot(self) -> None:
        """Of snapshots that were lost before they were evaluated, only the latest can be remade."""
        per_iteration, now = self._budget.steps_per_iteration, self._log.iteration
        due, missing, present = self._evaluated // per_iteration, 0, {*self._unevaluated}
        while due < now and (due := self._next_due(due, self._plan.options.eval_every)) <= now:
            if due * per_iteration not in present and due == now:
                self._snapshot()
            elif due * per_iteration not in present:
                missing += 1
        if missing:
            warnings.warn(
                f"Snapshots that are gone cannot be evaluated: {missing:,}.", stacklevel=2
            )

    def _snapshots(self, steps: Sequence[int]) -> Iterator[Snapshot]:
        runs = [*self._runs.items()]
        for step in steps:
            finite = self._log.active_at(step)
            for i, params in zip(finite, self._store.load_snapshots(step, finite), strict=True):
                yield Snapshot(runs[i][0], step, params, self._plan.configuration(runs[i][1]).env)

    def _evaluate(self) -> None:
        """Evaluates the snapshots that are waiting, in as few batches as they fit."""
        steps, self._unevaluated, evaluator = self._unevaluated, [], self._evaluator
        results = evaluator.evaluate(self._snapshots(steps), self._pause) if evaluator else ()
        means: list[dict[str, Any]] = []

        def rows(step: int) -> Iterator[Sequence[Any]]:
            for snapshot, episodes in itertools.islice(results, len(self._log.active_at(step))):
                yield from evaluators.episode_rows(snapshot, episodes)
                mean_return, mean_length = map(evaluators.mean, episodes[:2])
                row = {"run": snapshot.run, "step": step}
                means.append(row | {"eval_return": mean_return, "eval_length": mean_length})
                for name, values in evaluators.metrics(episodes).items():
                    means[-1][f"eval_{name}"] = evaluators.mean(values)

        for step in steps:
            means.clear()
            if evaluator:
                with self._sinks.timed("eval_seconds"):
                    self._store.add_episodes(rows(step))
            self._evaluated = max(step, self._evaluated)
            for row in means:
                self._returns[row["run"]][step] = row["eval_return"]
            if means:
                self._sinks.progress.eval_return = evaluators.mean(
                    [row["eval_return"] for row in means]
                )
            if step == self._stop * self._budget.steps_per_iteration:
                ends = zip(self._returns.items(), self._log.stopped_at.tolist(), strict=True)
                last = {
                    run: known[at or step] for (run, known), at in ends if (at or step) in known
                }
                self._store.finish(last, self._log)
            elif step:
                self._apply_stopping_rules()
            self._notify(means)
