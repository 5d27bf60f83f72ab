"""The host's loop over one group of runs: compiled chunks, logs, snapshots and evaluation."""

import concurrent.futures
import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from shoal.agents.experiment import callbacks, evaluator, planning
from shoal.agents.experiment.evaluator import Entry, Evaluator
from shoal.agents.experiment.logs import Log
from shoal.agents.experiment.planning import Group, Plan
from shoal.agents.experiment.progress import Progress
from shoal.agents.experiment.storage import directory
from shoal.blocks import loops, parallel, trees
from shoal.blocks.types import PyTree

# A chunk's metrics wait on the device in a buffer of this many iterations.
_MAX_CHUNK = 256
# Chunks are sized to take about this long, which keeps progress and Ctrl-C prompt.
_CHUNK_SECONDS = 0.5


class HostLoop:
    """Trains the runs of one group."""

    def __init__(
        self,
        plan: Plan,
        group: Group,
        out: directory.Directory,
        progress: Progress,
        listeners: Sequence[callbacks.Callback],
    ) -> None:
        self._plan, self._group, self._out = plan, group, out
        self._progress, self._listeners = progress, listeners
        self._placement = parallel.place(len(group.runs), plan.devices)
        self._log = Log(group.runs, group.budget, plan.log_period(group))
        self._evaluator: Evaluator | None = None

    def run(self) -> None:
        """Compiles, trains and evaluates."""
        self._progress.say(f"Compiling group {self._group.number + 1} of {len(self._plan.groups)}")
        with self._timed("compile_seconds"):
            self._compile()
        saved = []
        for step, params in self._snapshots():
            saved.append(step)
            if self._plan.eval_when == "during":
                self._evaluate(self._entries(step, params))
        if self._plan.eval_when == "after" and self._evaluator:
            self._progress.say(f"Evaluating {len(saved):,} snapshots")
            self._evaluate(e for step in saved for e in self._entries(step, self._read(step)))

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._out.timing[name] += time.perf_counter() - start

    def _span(self, start: int, stop: int) -> PyTree:
        iterations = np.minimum(start + np.arange(_MAX_CHUNK), stop - 1)
        return self._group.budget.clock(iterations), np.int32(stop - start)

    def _compile(self) -> None:
        plan, group, placement = self._plan, self._group, self._placement
        loop = loops.on_device(group.agent, group.env, group.config)
        seeded = loop._replace(init=lambda seed, *rest: loop.init(jax.random.key(seed), *rest))
        population = parallel.population(seeded, placement)
        policy = parallel.over_runs(
            lambda state, clock: group.agent.policy(state.agent, state.hypers, clock), placement
        )
        runs = [(np.uint32(plan.seed(run)), plan.configuration(run)) for run in group.runs]
        self._arguments = placement.split(
            planning.stack([(seed, one.hypers, one.env.params) for seed, one in runs])
        )
        # XLA compiles a program on one core, so the next is traced and compiled meanwhile.
        with concurrent.futures.ThreadPoolExecutor() as pool:
            init = population.init.lower(self._arguments, ())
            jobs = [pool.submit(init.compile)]
            jobs.append(pool.submit(population.step.lower(init.out_info, self._span(0, 1)).compile))
            lowered = policy.lower(init.out_info, group.budget.clock(0))
            jobs.append(pool.submit(lowered.compile))
            self._template = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), lowered.out_info
            )
            if plan.protocol.eval_episodes:
                snapshots = plan.num_snapshots(group) if plan.eval_when == "after" else 1
                like = Entry(0, 0, self._template, group.env)
                self._evaluator = Evaluator(
                    group.agent, like, snapshots * len(runs), plan.protocol, plan.devices
                )
                self._evaluator.compile()
            self._init, self._step, self._policy = (job.result() for job in jobs)

    def _snapshots(self) -> Iterator[tuple[int, PyTree]]:
        """Trains to the end, and yields the step and the policy params of each snapshot."""
        budget, log = self._group.budget, self._log
        with self._timed("train_seconds"):
            state = self._init(self._arguments, ())
        length = 1
        while log.done < budget.iterations and not log.diverged_at.all():
            due = budget.next_due(log.done, self._plan.eval_every)
            count = min(length, due - log.done)
            with self._timed("train_seconds"):
                start = time.perf_counter()
                state, metrics = self._step(state, self._span(log.done, log.done + count))
                metrics = self._placement.merge(metrics)
                with self._timed("log_seconds"):
                    self._record({name: column[:, :count] for name, column in metrics.items()})
                seconds = time.perf_counter() - start
                length = int(np.clip(count * _CHUNK_SECONDS / seconds, 1, _MAX_CHUNK))
                self._report(count, seconds)
                if log.done < due:
                    continue
                step = due * budget.steps_per_iteration
                params = self._placement.merge(self._policy(state, budget.clock(due)))
                self._out.add_snapshot(self._group.number, step, params)
            yield step, params
        self._progress.skip(self._steps_in(budget.iterations - log.done))
        for run, final in zip(self._group.runs, log.final_return.tolist(), strict=True):
            if self._out.outcomes[run]["status"] == "running":
                self._out.outcomes[run].update(status="ok", train_return=final)

    def _steps_in(self, iterations: int) -> int:
        return iterations * self._group.budget.steps_per_iteration * len(self._group.runs)

    def _record(self, metrics: dict[str, np.ndarray]) -> None:
        log, per_iteration = self._log, self._group.budget.steps_per_iteration
        rows = log.add(metrics)
        for run, failed in zip(self._group.runs, log.diverged_at.tolist(), strict=True):
            self._out.outcomes[run].update(
                status="diverged" if failed else "running",
                steps=(failed or log.done) * per_iteration,
            )
        if rows:
            self._out.add_training(rows)
            self._tell(rows)
        self._out.save_if_stale()

    def _report(self, iterations: int, seconds: float) -> None:
        returns = self._log.latest_return[self._log.diverged_at == 0]
        returns = returns[~np.isnan(returns)]
        current = float(returns.mean()) if returns.size else np.nan
        self._progress.advance(self._steps_in(iterations), seconds, current)

    def _tell(self, rows: Sequence[dict[str, Any]]) -> None:
        for listener in self._listeners if rows else ():
            listener([self._as_record(row) for row in rows])

    def _as_record(self, row: dict[str, Any]) -> callbacks.Record:
        run, plan = row["run"], self._plan
        settings = dict(plan.configuration(run).values)
        return callbacks.Record(run, plan.seed(run), row["step"], settings, callbacks.present(row))

    def _read(self, step: int) -> PyTree:
        return directory.read_snapshot(self._out.path, self._group.number, step, self._template)

    def _entries(self, step: int, params: PyTree) -> Iterator[Entry]:
        """The runs that had not diverged by this step."""
        for i, run in enumerate(self._group.runs):
            outcome = self._out.outcomes[run]
            if outcome["status"] != "diverged" or outcome["steps"] > step:
                yield Entry(run, step, trees.take(params, i), self._plan.configuration(run).env)

    def _evaluate(self, entries: Iterable[Entry]) -> None:
        if not self._evaluator:
            return
        means = []
        with self._timed("eval_seconds"):
            for entry, episodes in self._evaluator.play(entries):
                self._out.add_evaluation(evaluator.rows(entry, episodes))
                mean = evaluator.mean(episodes.returns)
                if entry.step == self._group.budget.steps:
                    self._out.outcomes[entry.run]["eval_return"] = mean
                means.append(
                    {"run": entry.run, "step": entry.step, "eval_return": mean}
                    | {"eval_length": evaluator.mean(episodes.lengths)}
                )
            self._tell(means)
