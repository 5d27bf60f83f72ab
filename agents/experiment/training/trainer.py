"""A job, which is a plan that fits in memory, and the training of it into a run directory."""

import dataclasses
import functools
import math
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import tqdm

from shoal.agents.experiment.common import console, files, jax_modes, outputs
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.config import inputs, planning, user_code
from shoal.agents.experiment.config.callbacks import Callback, Stop
from shoal.agents.experiment.config.options import missing_flags
from shoal.agents.experiment.config.planning import Plan
from shoal.agents.experiment.config.run_options import LABELS, RunOptions
from shoal.agents.experiment.runners import advance, memory_plan, metrics_log, sources
from shoal.agents.experiment.runners.distributed import leader
from shoal.agents.experiment.runners.metrics_log import MetricsLog
from shoal.agents.experiment.runners.programs import Compiled, Program
from shoal.agents.experiment.storage import manifests, tensorboard, writer
from shoal.agents.experiment.storage.reader import Reader
from shoal.agents.experiment.storage.writer import Writer
from shoal.agents.experiment.training import curves, resuming, weights_and_biases
from shoal.blocks.errors import InputError
from shoal.blocks.types import PyTree


@dataclasses.dataclass(frozen=True)
class Job:
    """An experiment that is ready to train. Nothing has been written or allocated for it yet."""

    plan: Plan  # The runs.
    out: Path | None  # The run directory, or None for a new one under `runs/`.
    saved: dict[str, Any] | None  # The manifest that is there, if this resumes.
    manifest: dict[str, Any]  # The one to train under.
    layouts: list[memory_plan.Layout]  # Each group's. There are none if every run has finished.
    # A study's directories share compiled programs, resume with it, and are never extended.
    in_study: bool = False


def _check_inputs(
    layouts: Sequence[memory_plan.Layout], out: Path | None, saved: Any, manifest: dict[str, Any]
) -> None:
    """Checks the dataset and the parents of each group, and records them in the manifest."""
    for (program, *_), entry in zip(layouts, manifest["groups"], strict=True):
        plan, runs = program.plan, program.group.runs
        unbegun = (part for part in entry["progress"] if not part["step"])
        seeds = {plan.seed(run) for part in unbegun for run in runs[part["start"] : part["stop"]]}
        found = program.inputs(sorted(seeds))
        if saved:
            resuming.check_inputs(out, entry.get("inputs", {}), found)
        elif found:
            entry["inputs"] = found


def _fit(
    plan: Plan, out: Path | None, saved: Any, manifest: dict[str, Any], verbose: bool, programs: Any
) -> Job:
    check_listeners(plan.options)
    start, limit = time.perf_counter(), memory_plan.limit(plan)
    title, hidden = "Planning the memory of each group", None if verbose else True
    groups = tqdm.tqdm(plan.groups, title, leave=False, delay=5, disable=hidden)
    lay_out: Any = memory_plan.lay_out if programs is None else memory_plan.lay_out_for_reuse
    layouts = [lay_out(sources.program(plan, group, programs), limit) for group in groups]
    _check_inputs(layouts, out, saved, manifest)
    manifest["timing"]["compile_seconds"] += time.perf_counter() - start
    manifest["memory"] = {"limit": limit, "estimate": max(layout.peak for layout in layouts)}
    return Job(plan, out, saved, manifest, layouts, programs is not None)


def new(plan: Plan, out: Path | None, verbose: bool, programs: Any = None) -> Job:
    """Returns the job for a plan. A study passes its cache of `programs`."""
    return _fit(plan, out, None, manifests.new(plan), verbose, programs)


def prepare(
    given: Mapping[str, Any], out: files.PathLike | None, resume: bool, verbose: bool = False
) -> Job:
    """Returns the job for some options. The others are the stored ones, or else the defaults."""
    if resume and out is None:
        raise InputError("To resume, name the run directory: --out=DIR --resume.")
    if out is not None and resume and ((path := Path(out).expanduser()) / manifests.NAME).exists():
        return resumed(path, given, verbose)
    if missing := missing_flags(RunOptions.describe(), given):
        nothing = f"There is no run in {out} to resume. To start one there, give"
        raise InputError(f"{nothing if resume else 'Give'} {missing}. See shoal-train --help.")
    folder = None if out is None else files.check_folder(out)
    if folder:
        outputs.check_idle(folder)
        writer.check_free(folder)
    return new(planning.plan(RunOptions.select(given)), folder, verbose)


def resumed(
    path: Path, given: Mapping[str, Any], verbose: bool, schema: Any = None, programs: Any = None
) -> Job:
    """Returns the job that resumes a directory. A study passes its `schema` and `programs`."""
    outputs.check_idle(path)
    saved = manifests.read(path)
    with jax_modes.using(saved["jax_modes"], all_threads=True):
        plan = resuming.plan(path, saved, given, schema)
        manifest = resuming.manifest(path, saved, plan)
        if manifests.is_finished(manifest):
            return Job(plan, path, saved, saved | {name: manifest[name] for name in LABELS}, [])
        job = _fit(plan, files.check_folder(path), saved, manifest, verbose, programs)
        for group, (program, *_) in zip(plan.groups, job.layouts, strict=True):
            like = program.stored_state | metrics_log.initial_sums(program.metrics)
            resuming.verify(path, saved, group.number, group.budget.steps, like)
    return job


class _WaveStore:
    """An `advance.Store` for some rows of a group, in a run directory."""

    def __init__(
        self,
        out: Writer,
        program: Program,
        rows: range,
        redraw: Callable[[], None],
        keeps_final_state: bool,
    ) -> None:
        self._out, self._program, self._group, self._rows = out, program, program.group, rows
        self._redraw, self.keeps_final_state = redraw, keeps_final_state
        self.add_episodes, self.add_times = out.evaluations.append, out.times.append_by_name
        self.save_snapshots = functools.partial(out.add_snapshots, self._group.number, rows)
        self.commit = functools.partial(out.commit, self._group.number, rows)

    def start(self) -> advance.Start:
        number, rows = self._group.number, self._rows
        part = manifests.within(manifests.progress(self._out.manifest, number), rows)[0]
        if not part.step:
            return advance.Start(wall_time=0.0)
        saved = self._out.snapshots[number].steps(rows.start)
        waiting = [step for step in saved if step > (part.evaluated or -1)]
        reader, runs = Reader(self._out.root), self._group.runs[rows.start : rows.stop]
        options = self._program.plan.options
        has_rule = options.stop_return is not None or options.patience is not None
        returns = {run: reader.returns(run) for run in runs if has_rule}
        times = reader.times.loc[reader.times["run"].isin(runs), "wall_time"]
        # Format version 1 has rows of train.csv, but no times to continue from.
        is_known = len(times) or not reader.training["run"].isin(runs).any()
        wall_time = float(max(times, default=0.0)) if is_known else None
        states = self._out.states(number, rows)
        return advance.Start(part.step, states, part.evaluated, waiting, returns, wall_time)

    def save_latest(self, step: int, params: Iterable[PyTree]) -> None:
        self._out.add_latest(self._group.number, self._rows, step, params)

    def add_training(self, rows: Sequence[dict], _: Arrays, log: MetricsLog) -> None:
        self._out.training.append_by_name(rows)
        ends = zip(log.runs, log.diverged_at.tolist(), log.stopped_at.tolist(), strict=True)
        for run, diverged_at, stopped_at in ends:
            steps = (diverged_at or log.iteration) * self._group.budget.steps_per_iteration
            status = "diverged" if diverged_at else "running"
            self._out.outcomes[run].update(status=status, steps=stopped_at or steps)
        self._out.save(only_if_stale=True)
        self._redraw()

    def load_snapshots(self, step: int, positions: Sequence[int]) -> Iterable[PyTree]:
        rows = [self._rows[i] for i in positions]
        return self._out.snapshots[self._group.number].read(step, rows, self._program.params)

    def finish(self, eval_returns: Mapping[int, float], log: MetricsLog) -> None:
        ends = zip(log.runs, log.final_returns.tolist(), log.stopped_at.tolist(), strict=True)
        for run, train_return, stopped_at in ends:
            if (outcome := self._out.outcomes[run])["status"] == "running":
                steps = stopped_at or outcome["steps"]
                outcome.update(status="ok", steps=steps, train_return=train_return)
            outcome["eval_return"] = eval_returns.get(run, outcome["eval_return"])


def compile_group(layout: memory_plan.Layout, sinks: advance.Sinks, in_study: bool) -> Compiled:
    """Compiles a group, and its evaluator."""
    plan, group = layout.program.plan, layout.program.group
    snapshots = plan.num_snapshots(group) if plan.options.eval_when == "after" else 1
    at_once = layout.placement.num_runs if in_study else snapshots * layout.wave
    return advance.prepare(layout, at_once if plan.options.eval_episodes else 0, sinks)


def _train_group(
    layout: memory_plan.Layout,
    out: Writer,
    sinks: advance.Sinks,
    redraw: Callable[[], None],
    in_study: bool,
) -> None:
    plan, group = layout.program.plan, layout.program.group
    progress = manifests.progress(out.manifest, group.number)
    if not (waves := manifests.waves(progress, group.budget.steps, layout.wave)):
        return
    if not in_study:
        sinks.progress.say(f"Compiling group {group.number + 1} of {len(plan.groups)}")
    compiled = compile_group(layout, sinks, in_study)
    keeps_final_state = plan.options.checkpoint_every != 0 and not in_study
    for rows in waves:
        store = _WaveStore(out, layout.program, rows, redraw, keeps_final_state)
        runs, sinks.progress.eval_return = group.runs[rows.start : rows.stop], None
        runner = advance.Runner(compiled, {run: run for run in runs}, store.start(), store, sinks)
        runner.run(group.budget.iterations)
        del runner  # The next wave needs its memory.


def _check_unchanged(job: Job, path: Path) -> None:
    """Raises `InputError` if another process has written there since the job was prepared."""
    if job.saved is None:
        writer.check_free(path)
    elif manifests.read(path) != job.saved:
        raise InputError(f"Another process has just trained in {path}. Resume again.")


def relabel(job: Job, path: Path) -> None:
    """Stores the new labels of a finished experiment, in a directory that is locked."""
    _check_unchanged(job, path)
    files.replace(path / manifests.NAME, files.as_json(job.manifest))


def _open(job: Job, path: Path) -> Writer:
    """Returns the directory, ready for the next step."""
    _check_unchanged(job, path)
    metrics = (name for lay in job.layouts for name in metrics_log.columns(lay.program.metrics))
    out = Writer(path, job.plan, job.manifest, [*dict.fromkeys(metrics)])
    begun = any(part["step"] for group in job.manifest["groups"] for part in group["progress"])
    out.begin(Reader(path).table.to_dict("records") if begun else ())
    return out


def _how_to_resume(plan: Plan, path: Path) -> str:
    if plan.own_parts or any(name.startswith("python:") for name in plan.names.values()):
        return f"experiment.resume({str(path)!r}), with your own code again"
    if any(source.startswith(inputs.IN_MEMORY) for source in plan.options.dataset or ()):
        return f"experiment.resume({str(path)!r}), with your dataset again"
    flags = [f"--{flag}={name}" for flag, name in plan.names.items() if user_code.is_imported(name)]
    return shlex.join(["shoal-train", f"--out={path}", "--resume", *flags])


def check_listeners(options: RunOptions) -> None:
    """Raises `InputError` if live logs could not go where the options say."""
    if options.tensorboard:
        tensorboard.check()
    if options.wandb:
        weights_and_biases.check()


@contextmanager
def listeners(
    plan: Plan, varying: Sequence[str], path: Path, callback: Callback | None, resumes: bool
) -> Iterator[list[Callback]]:
    """Yields what is to receive live logs: TensorBoard, W&B and the user's callback."""
    root, found = path.absolute(), list[Callback]()
    with ExitStack() as stack:
        if plan.options.tensorboard:
            found.append(tensorboard.Board(root, varying))
        if plan.options.wandb:
            tracker = weights_and_biases.Tracker(plan, varying, root, resumes)
            found.append(stack.enter_context(closing(tracker)))
        yield found if callback is None else [*found, callback]


def run(job: Job, path: Path, callback: Callback | None, verbose: bool, began: float) -> None:
    """Trains every unfinished run, in a directory that this process has locked.

    `max_time` counts from `began`, a `time.monotonic`. Then, or on `Stop`, it returns early.
    """
    plan, manifest = job.plan, job.manifest
    with jax_modes.using(manifest["jax_modes"], all_threads=True):
        leader.send_plan(plan, manifest)
        out, progress = _open(job, path), console.Progress(plan.total_steps, verbose)
        listening = listeners(plan, plan.choices.varying, path, callback, job.saved is not None)
        deadline = began + (plan.options.max_time or math.inf)
        redraw = curves.Redrawer(out.root)
        parts = (part for group in manifest["groups"] for part in group["progress"])
        progress.skip(sum(part["step"] * (part["stop"] - part["start"]) for part in parts))
        try:
            with listening as callbacks, closing(progress):
                sinks = advance.Sinks(progress, callbacks, manifest["timing"], deadline)
                while job.layouts:  # Each group's programs are freed when it is done.
                    _train_group(job.layouts.pop(0), out, sinks, redraw, job.in_study)
        except BaseException as error:
            is_asked = isinstance(error, Stop)
            failed_at_once = isinstance(error, Exception) and job.saved is None and not is_asked
            if not (failed_at_once and out.discard_if_unused()):
                with suppress(OSError):
                    out.save()
                if not isinstance(error, Exception):
                    redraw(now=True)
                if verbose and not job.in_study:
                    console.say(f"Stopped early. To resume: {_how_to_resume(plan, path)}")
            if not is_asked:
                raise
