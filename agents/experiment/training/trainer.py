"""A job: an experiment that has been checked and fitted into memory, and is ready to train."""

import dataclasses
import shlex
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import jax

from shoal.agents.experiment.common import files, jax_modes, outputs
from shoal.agents.experiment.common.console import Progress
from shoal.agents.experiment.config import planning, user_code
from shoal.agents.experiment.config.planning import Plan
from shoal.agents.experiment.runners import advance, memory_plan, metrics_log
from shoal.agents.experiment.runners.distributed import leader
from shoal.agents.experiment.runners.programs import Program
from shoal.agents.experiment.storage import manifests, tensorboard, writer
from shoal.agents.experiment.storage.reader import Reader
from shoal.agents.experiment.storage.writer import Directory
from shoal.agents.experiment.training import resuming
from shoal.blocks.errors import InputError


@dataclasses.dataclass(frozen=True)
class Job:
    """Nothing has been written or allocated for it yet.

    Attributes:
      plan: the runs.
      out: the run directory, or None for a new one under `runs/`.
      saved: the manifest that is there, if this resumes.
      manifest: the one to train under.
      limit: the bytes of memory that it may take.
      layouts: each group's. There are none if every run has finished.
    """

    plan: Plan
    out: Path | None
    saved: dict[str, Any] | None
    manifest: dict[str, Any]
    limit: int
    layouts: list[memory_plan.Layout]


def can_resume(out: files.PathLike | None) -> bool:
    """Whether an experiment has been begun there."""
    if out is None:
        raise InputError("To resume, name the run directory: --out=DIR --resume.")
    return (Path(out).expanduser() / manifests.NAME).exists()


def _fit(plan: Plan, out: Path | None, saved: Any, manifest: dict[str, Any], verbose: bool) -> Job:
    if plan.tensorboard:
        tensorboard.check()
    start, limit = time.perf_counter(), memory_plan.limit(plan)
    groups = plan.groups
    layouts = [memory_plan.lay_out(Program(plan, group), limit) for group in groups]
    manifest["timing"]["compile_seconds"] += time.perf_counter() - start
    manifest["memory"] = {"limit": limit, "estimate": max(layout.peak for layout in layouts)}
    return Job(plan, out, saved, manifest, limit, layouts)


def new(out: files.PathLike | None, request: Mapping[str, Any], verbose: bool) -> Job:
    """A job that starts an experiment, from every argument of `planning.plan`."""
    path = None if out is None else files.check_folder(out)
    if path:
        outputs.check_idle(path)
        writer.check_free(path)
    plan = planning.plan(**request)
    return _fit(plan, path, None, manifests.describe(plan), verbose)


def resumed(out: files.PathLike, given: Mapping[str, Any], verbose: bool) -> Job:
    """A job that goes on with an experiment, from any arguments that were given again."""
    path = Path(out).expanduser()
    outputs.check_idle(path)
    saved = manifests.read(path)
    with jax_modes.using(saved["jax_modes"], all_threads=True):
        plan = resuming.plan(path, saved, given)
        manifest = resuming.manifest(path, saved, plan)
        if manifests.is_finished(manifest):
            return Job(plan, path, saved, saved, 0, [])
        job = _fit(plan, files.check_folder(path), saved, manifest, verbose)
        for number, layout in enumerate(job.layouts):
            shapes = advance.checkpoint_shapes(layout.program)
            resuming.verify(path, saved, manifest, number, shapes)
    return job


def _open(job: Job, path: Path) -> Directory:
    """The directory, ready for the next step. Another process may have got there meanwhile."""
    if job.saved is None:
        writer.check_free(path)
    elif manifests.read(path) != job.saved:
        raise InputError(f"Another process has just trained in {path}. Resume again.")
    metrics = (
        name for layout in job.layouts for name in metrics_log.columns(layout.program.metrics)
    )
    directory = Directory(path, job.plan, job.manifest, [*dict.fromkeys(metrics)])
    begun = any(span.step for one in job.plan.groups for span in directory.spans(one.number))
    outcomes = Reader(path).table.to_dict("records") if begun else ()
    directory.begin(outcomes)
    return directory


def _how_to_go_on(job: Job, path: Path) -> str:
    names = {"agent": job.plan.rule.name, "env": job.plan.env_name}
    if job.plan.parts or any(name.startswith("python:") for name in names.values()):
        return f"experiment.resume({str(path)!r}), with your own code again"
    own = [f"--{flag}={name}" for flag, name in names.items() if user_code.is_imported(name)]
    return shlex.join(["shoal-train", f"--out={path}", "--resume", *own])


def run(job: Job, path: Path, callback: metrics_log.Callback | None, verbose: bool) -> None:
    """Trains every unfinished run, in a directory that this process has claimed."""
    with jax_modes.using(job.manifest["jax_modes"], all_threads=True):
        _run(job, path, callback, verbose)


def _run(job: Job, path: Path, callback: metrics_log.Callback | None, verbose: bool) -> None:
    learners = [jax.local_devices().index(device) for device in job.plan.devices]
    leader.ask_all("plan", manifest=job.manifest, learners=learners)
    directory, plan = _open(job, path), job.plan
    listeners: list[metrics_log.Callback] = [] if callback is None else [callback]
    if plan.tensorboard:
        listeners.insert(0, partial(tensorboard.append, path.absolute()))
    progress = Progress(plan.total_steps, verbose)
    spans = (span for group in plan.groups for span in directory.spans(group.number))
    progress.skip(sum(span.step * len(span.rows) for span in spans))
    try:
        while job.layouts:  # Each group's programs are let go of when it is done.
            outlets = advance.Outlets(directory, progress, listeners)
            advance.train_group(job.layouts.pop(0), outlets)
    except BaseException as error:
        progress.close()
        is_mistake = isinstance(error, Exception) and job.saved is None
        if not (is_mistake and directory.discard_if_unused()):
            with suppress(OSError):
                directory.save()
            if verbose:
                print(f"Stopped early. To go on: {_how_to_go_on(job, path)}", file=sys.stderr)
        raise
    progress.close()
