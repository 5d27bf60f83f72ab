"""Driving a wave to its end: compiled chunks, logs, snapshots, evaluation and checkpoints."""

import contextlib
import itertools
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from shoal.agents.experiment.common import interrupts, pytrees, system
from shoal.agents.experiment.common.console import Progress
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.runners import evaluators, metrics_log, sources
from shoal.agents.experiment.runners.distributed import leader
from shoal.agents.experiment.runners.evaluators import Evaluator, Snapshot
from shoal.agents.experiment.runners.memory_plan import Layout
from shoal.agents.experiment.runners.programs import MAX_CHUNK, Compiled, Program
from shoal.agents.experiment.storage import manifests
from shoal.agents.experiment.storage.writer import Directory
from shoal.blocks import trees
from shoal.blocks.evaluation import Episodes

SECONDS_BETWEEN_CHECKPOINTS = 300

# Chunks are sized to take about this long, which keeps progress and signals prompt; or, in a wave
# of many batches, long enough that calling each costs little.
_CHUNK_SECONDS, _SECONDS_A_BATCH = 0.5, 0.025
# The most runs times iterations in a chunk, which bounds the memory that logging takes.
_MAX_METRICS = 2**16
_LOG = "log"


class Outlets(NamedTuple):
    """Where all that happens goes."""

    directory: Directory
    progress: Progress
    listeners: Sequence[metrics_log.Callback]


def checkpoint_shapes(program: Program) -> dict[str, Any]:
    """What a checkpoint holds for one run."""
    tally = trees.take(metrics_log.blank(1, program.metrics), 0)
    state = jax.eval_shape(pytrees.without_keys, program.state)
    if count := len(program.plan.scaling.replicas):
        state = jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), state)
    return pytrees.by_name(state) | pytrees.by_name({_LOG: tally})


def train_group(layout: Layout, outlets: Outlets) -> None:
    """Compiles a group, and trains and evaluates its unfinished runs."""
    program, out = layout.program, outlets.directory
    plan, group = program.plan, program.group
    unfinished = manifests.waves(out.spans(group.number), group.budget.steps, layout.wave)
    if not unfinished:
        return
    judge = None

    def prepare_evaluation() -> None:
        nonlocal judge
        if plan.protocol.eval_episodes:
            snapshots = plan.num_snapshots(group) if plan.eval_when == "after" else 1
            like, at_once = Snapshot(0, 0, program.params, group.env), snapshots * layout.wave
            judge = sources.evaluator(
                group.agent, like, at_once, plan.protocol, plan.devices, outlets.progress.say
            )
            judge.compile()

    outlets.progress.say(f"Compiling group {group.number + 1} of {len(plan.groups)}")
    batch = layout.placement.num_runs
    with out.timed("compile_seconds"), leader.together("compile", group=group.number, batch=batch):
        compiled = program.compile(layout.placement, meanwhile=prepare_evaluation)
    needed_later = ["pandas"] if plan.checkpoint_every == 0 else ["orbax.checkpoint", "pandas"]
    # Users' callbacks and simulators might import the same modules at the same time.
    alone = not (outlets.listeners or program.is_hosted)
    with system.importing(needed_later if alone else (), busy=len(layout.placement.devices)):
        for rows in unfinished:
            Driver(program, compiled, judge, rows, outlets).run()


class Driver:
    """Takes one wave from where it last got to, to its end."""

    def __init__(
        self,
        program: Program,
        compiled: Compiled,
        judge: Evaluator | None,
        rows: range,
        outlets: Outlets,
    ) -> None:
        self._plan, self._group, self._template = program.plan, program.group, program.params
        self._evaluator, self._rows = judge, rows
        self._out, self._progress, self._listeners = outlets
        group = self._group
        self._runs, self._snapshots = (
            group.runs[rows.start : rows.stop],
            self._out.snapshots[group.number],
        )
        span = manifests.within(self._out.spans(group.number), rows)[0]
        self._evaluated = span.evaluated
        self._unevaluated = [s for s in self._snapshots.steps(rows.start) if s > span.evaluated]
        tallies: list[metrics_log.Tally] = []

        def restored() -> Iterator[Arrays]:
            for saved in self._out.states(group.number, rows):
                tallies.append(
                    metrics_log.Tally(
                        *(saved.pop(f"{_LOG}/{n}") for n in metrics_log.Tally._fields)
                    )
                )
                yield saved

        with self._out.timed("checkpoint_seconds" if span.step else "train_seconds"):
            self._wave = leader.wave(
                program, compiled, self._runs, restored() if span.step else None
            )
        tally = metrics_log.blank(len(rows), program.metrics)
        if tallies:
            tally = jax.tree.map(lambda *each: np.stack(each), *tallies)
        done = span.step // group.budget.steps_per_iteration
        self._log = metrics_log.Log(self._runs, group.budget, group.log_period, tally, done)
        self._length, self._saved_at = 1, time.monotonic()

    @property
    def _step(self) -> int:
        return self._log.done * self._group.budget.steps_per_iteration

    def run(self) -> None:
        """Trains and evaluates. A signal, or a callback's error, ends it with a checkpoint."""
        plan, budget, log = self._plan, self._group.budget, self._log
        self._make_up_for_missing_snapshots()
        with contextlib.closing(self._wave), interrupts.deferred() as self._signals:
            while log.done < budget.iterations:
                if plan.eval_when == "during":
                    self._evaluate()
                snapshot = budget.next_due(log.done, plan.eval_every)
                checkpoint = budget.next_due(log.done, plan.checkpoint_every or 0)
                with self._out.timed("train_seconds"):
                    rows = self._train(min(snapshot, checkpoint))
                    if log.done == snapshot:
                        self._snapshot()
                    with self._out.timed("log_seconds"):
                        self._tell(rows)
                    self._pause(checkpoint_is_due=log.done == checkpoint < budget.iterations)
            self._wave.close()
            self._pause(checkpoint_is_due=plan.checkpoint_every != 0)
            if self._evaluator and plan.eval_when == "after":
                self._progress.say(f"Evaluating {len(self._unevaluated):,} snapshots")
            self._evaluate()
            self._commit()

    def _snapshot(self) -> None:
        params = self._wave.policies(self._log.done)
        self._out.add_snapshot(self._group.number, self._rows, self._step, params)
        self._unevaluated.append(self._step)

    def _make_up_for_missing_snapshots(self) -> None:
        """Of those that were deleted before they were evaluated, only the latest can be remade."""
        budget, period, present = self._group.budget, self._plan.eval_every, {*self._unevaluated}
        due, lost = self._evaluated // budget.steps_per_iteration, 0
        while due < self._log.done and (due := budget.next_due(due, period)) <= self._log.done:
            if due * budget.steps_per_iteration in present:
                continue
            if due == self._log.done:
                self._snapshot()
            else:
                lost += 1
        if lost:
            warnings.warn(f"Snapshots that are gone cannot be evaluated: {lost:,}.", stacklevel=2)

    def _pause(self, checkpoint_is_due: bool = False) -> None:
        """A point at which training can stop, and go on from later."""
        by_clock = self._plan.checkpoint_every is None
        is_late = by_clock and time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS
        if self._signals.caught:
            self._progress.say("Saving a checkpoint. Ctrl-C now stops without it.")
            self._commit()
            self._signals.deliver()
        elif checkpoint_is_due or is_late:
            self._commit()

    def _commit(self) -> None:
        tally = self._log.tally
        states: Iterable[Arrays] | None = (
            state | pytrees.by_name({_LOG: trees.take(tally, np.s_[i, ...])})
            for i, state in enumerate(self._wave.states())
        )
        if self._evaluated == self._group.budget.steps and self._plan.checkpoint_every == 0:
            states = None
        with self._out.timed("checkpoint_seconds"):
            self._out.commit(self._group.number, self._rows, self._step, self._evaluated, states)
        self._saved_at = time.monotonic()

    def _train(self, due: int) -> list[dict[str, Any]]:
        """Runs a chunk that ends by iteration `due`. Gives the rows that it added to train.csv."""
        log, per_iteration = self._log, self._group.budget.steps_per_iteration
        if log.diverged_at.all():
            self._progress.skip((due - log.done) * per_iteration * len(self._runs))
            log.done = due
            return []
        count, start = min(self._length, due - log.done), time.perf_counter()
        metrics = self._wave.advance(log.done, log.done + count, lambda: bool(self._signals.caught))
        self._out.add_seconds(self._wave.seconds)
        self._wave.seconds.clear()
        if not metrics:
            return []
        count = metrics["finite"].shape[1]
        with self._out.timed("log_seconds"):
            rows = log.add(metrics)
            columns = self._out.training.columns
            self._out.training.append([row.get(name) for name in columns] for row in rows)
            for run, failed in zip(self._runs, log.diverged_at.tolist(), strict=True):
                self._out.outcomes[run].update(
                    status="diverged" if failed else "running",
                    steps=(failed or log.done) * per_iteration,
                )
            self._out.save_if_stale()
        seconds = time.perf_counter() - start
        wanted = max(_CHUNK_SECONDS, _SECONDS_A_BATCH * self._wave.num_batches)
        longest = min(MAX_CHUNK, _MAX_METRICS // len(self._runs))
        self._length = max(min(int(count * wanted / seconds), longest), 1)

        returns = log.latest_return[log.diverged_at == 0]
        returns = returns[~np.isnan(returns)]
        current = float(returns.mean()) if returns.size else np.nan
        self._progress.advance(count * per_iteration * len(self._runs), seconds, current)
        return rows

    def _tell(self, rows: Sequence[dict[str, Any]]) -> None:
        try:
            for listener in self._listeners if rows else ():
                listener([self._as_record(row) for row in rows])
        except BaseException:
            self._commit()
            raise

    def _as_record(self, row: dict[str, Any]) -> metrics_log.Record:
        run, plan = row["run"], self._plan
        settings = dict(plan.configuration(run).values)
        return metrics_log.Record(
            run, plan.seed(run), row["step"], settings, metrics_log.present(row)
        )

    def _sound_rows(self, step: int) -> list[int]:
        """The rows that had not diverged by this step."""
        failed = self._log.diverged_at * self._group.budget.steps_per_iteration
        return (self._rows.start + np.flatnonzero((failed == 0) | (failed > step))).tolist()

    def _entries(self, steps: Sequence[int]) -> Iterator[Snapshot]:
        for step in steps:
            rows = self._sound_rows(step)
            for row, own in zip(
                rows, self._snapshots.read(step, rows, self._template), strict=True
            ):
                run = self._group.runs[row]
                yield Snapshot(run, step, own, self._plan.configuration(run).env)

    def _evaluate(self) -> None:
        """Plays the snapshots that are still to be evaluated. That of the last step ends a run."""
        steps, self._unevaluated = self._unevaluated, []
        judge = self._evaluator
        played = judge.evaluate(self._entries(steps), self._pause) if judge else iter(())
        for step in steps:
            means = []
            if self._evaluator:
                with self._out.timed("eval_seconds"):
                    means = self._write(itertools.islice(played, len(self._sound_rows(step))))
            self._evaluated = step
            if step == self._group.budget.steps:
                self._finish(means)
            self._tell(means)

    def _write(self, played: Iterable[tuple[Snapshot, Episodes]]) -> list[dict[str, Any]]:
        """Adds one snapshot's episodes to eval.csv, all or none. Gives each run's means."""
        means = []

        def rows() -> Iterator[tuple[Any, ...]]:
            for entry, episodes in played:
                yield from evaluators.episode_rows(entry, episodes)
                means.append(
                    {"run": entry.run, "step": entry.step}
                    | {"eval_return": evaluators.mean(episodes.returns)}
                    | {"eval_length": evaluators.mean(episodes.lengths)}
                )

        self._out.evaluations.append(rows())
        return means

    def _finish(self, means: Sequence[dict[str, Any]]) -> None:
        outcomes = self._out.outcomes
        for run, final in zip(self._runs, self._log.final_return.tolist(), strict=True):
            if outcomes[run]["status"] == "running":
                outcomes[run].update(status="ok", train_return=final)
        for one in means:
            outcomes[one["run"]]["eval_return"] = one["eval_return"]
