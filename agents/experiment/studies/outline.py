"""A study as text for a terminal: what it is about to train, at what cost, and how far it is."""

import collections
import shutil
import warnings
from collections.abc import Iterator
from typing import Any

from shoal.agents.experiment.common import console, outputs, pytrees
from shoal.agents.experiment.common.console import counted, format_size
from shoal.agents.experiment.results.runs import load
from shoal.agents.experiment.storage import manifests
from shoal.agents.experiment.studies import records
from shoal.agents.experiment.studies.design import Mistakes
from shoal.agents.experiment.studies.jobs import JobTrainer
from shoal.agents.experiment.studies.launchers import slurm
from shoal.agents.experiment.studies.planning import Setup
from shoal.agents.experiment.studies.records import FINAL, STAGES, TUNING, Job, Part, Record
from shoal.blocks.errors import InputError

# The usual sizes in bytes of a row of eval.csv, and of each number in train.csv and time.csv.
_EPISODE_BYTES, _NUMBER_BYTES = 26, 16


def _left(record: Record, job: Job) -> list[Part]:
    """Returns the parts left to train. Settings that are not chosen yet get a stand-in."""
    unknown = len(record.answers(job)) - len(record.final_rows(job))
    seeds, rows = record.seeds(FINAL), records.distinct(job.candidates)[:unknown]
    later = [Part("", FINAL, rows, seeds.start, len(seeds))] if rows else []
    return [part for stage in STAGES for part in record.unfinished(job, stage)] + later


def format_plan(record: Record) -> str:
    """Says what is about to happen."""
    options, agents = record.options, record.saved["agents"]
    held_out = {job.task for job in record.jobs if job.held_out}
    tasks = (t["name"] + " (held out)" * (t["name"] in held_out) for t in record.saved["tasks"])
    parts = [part for job in record.jobs for part in _left(record, job)]
    runs = {stage: sum(p.num_runs for p in parts if p.stage == stage) for stage in STAGES}
    bound = "at most " * any(not part.name for part in parts)
    seeds = {
        s: f"{counted(len(record.seeds(s)), 'seed')} (from {record.seeds(s).start:,})"
        for s in STAGES
    }
    answers = dict.fromkeys(answer for job in record.jobs for answer in record.answers(job))
    spaces = (
        f"{a['name']}: {', '.join(f'{n}={x}' for n, x in a['space'].items())}"
        + f" (only {counted(len(a['candidates']), 'point')})"
        * (len(a["candidates"]) < options["trials"])
        for a in agents
    )
    lines = {
        "agents": ", ".join(agent["name"] for agent in agents),
        "tasks": ", ".join(tasks),
        "tuning": f"{counted(options['trials'], 'trial')} x {seeds[TUNING]}"
        * bool(options["trials"]),
        "space": "; ".join(spaces) * bool(options["trials"]),
        "final": f"{seeds[FINAL]} for each of: {', '.join(answers)}",
        "runs": f"{runs[TUNING]:,} tuning and {bound}{runs[FINAL]:,} final runs are left to train",
        "out": str(record.path),
    }
    return console.format_listing(f"Study of {counted(len(record.jobs), 'job')}", lines)


def _costs(job_trainer: JobTrainer, part: Part) -> Iterator[tuple[int, int, int, int]]:
    """Yields each group's steps, peak memory, lasting bytes on the disk, and checkpoint's bytes."""
    for program, _, wave, _, peak in job_trainer.fit(part).layouts:
        plan, group, runs = program.plan, program.group, len(program.group.runs)
        snapshot = pytrees.num_bytes(program.params) + plan.options.eval_episodes * _EPISODE_BYTES
        rows = min(
            group.budget.steps // (group.log_every or group.budget.steps), group.budget.iterations
        )
        logs = rows * len(program.metrics) * _NUMBER_BYTES
        lasting = runs * (plan.num_snapshots(group) * snapshot + logs)
        checkpoint = min(wave, runs) * pytrees.num_bytes(program.stored_state)
        yield runs * group.budget.steps, peak, lasting, checkpoint


def format_costs(setup: Setup, source: str) -> str:
    """Lists what each job has left to train. Raises `InputError` for any that would not fit."""
    record, mistakes, table = setup.record, Mistakes(source), list[list[Any]]()
    for job in record.jobs:
        with mistakes.at(str(job)):
            parts, job_trainer = _left(record, job), setup.trainers[job.folder]
            costs = [cost for part in parts for cost in _costs(job_trainer, part)] or [(0,) * 4]
            steps, peak, lasting, saved = zip(*costs, strict=True)
            runs = sum(part.num_runs for part in parts)
            table.append(
                [job.agent, job.task, runs, sum(steps), max(peak), sum(lasting), max(saved)]
            )
            job_trainer.programs.clear()
    mistakes.check()
    _, _, counts, steps, peak, lasting, saved = zip(*table, strict=True)
    table.append(["all", "", sum(counts), sum(steps), max(peak), sum(lasting), max(saved)])
    place = next(p for p in (record.path.absolute(), *record.path.absolute().parents) if p.exists())
    if (needed := sum(table[-1][-2:])) > (free := shutil.disk_usage(place).free):
        text = (
            f"The study may take {format_size(needed)}, and the disk has {format_size(free)} free."
        )
        warnings.warn(text, stacklevel=3)
    cells = [[*row[:2], *(f"{n:,}" for n in row[2:4]), *map(format_size, row[4:])] for row in table]
    header = ["agent", "task", "runs", "steps", "memory", "disk", "checkpoint"]
    return console.format_table(header, cells)


def _share_done(record: Record, job: Job, stage: str) -> float:
    """Returns how much of a stage is trained. A running one saves that every half minute."""
    done = total = 0.0
    for part in record.parts(job, stage):
        total, path = total + part.num_runs, record.folder(job) / part.name
        if record.finished(job, part):
            done += part.num_runs
        elif (path / manifests.NAME).exists() and (path / "runs.csv").exists():
            runs = load(path)
            done += (runs.table["steps"] / runs.manifest["steps"]).sum()
    unknown = len(record.answers(job)) - len(record.final_rows(job)) if stage == FINAL else 0
    total += unknown * record.options["seeds"]
    return done / total if total else float("nan")


def _state(record: Record, job: Job, queue: dict, ids: dict, is_active: bool) -> tuple[str, str]:
    """Returns a job's status, and any detail."""
    if not (left := [stage for stage in STAGES if not record.is_done(job, stage)]):
        return "done", ""
    key, error = f"{job.folder}/{left[0]}", record.error_file(job, left[0])
    if key in queue:
        return "running" if queue[key][1] == "RUNNING" else "queued", f"SLURM job {queue[key][0]}"
    if damage := record.damage(job, left[0]):
        return "failed", damage
    if error.exists():
        summary = error.read_text(encoding="utf-8").partition("\n")[0]
        return "failed", f"{summary} (see {record.path / records.JOBS / job.folder / error.name})"
    if outputs.is_locked(record.folder(job)):
        return "running", ""
    if is_active:
        return "queued", ""
    if left == [FINAL] and not record.unfinished(job, FINAL):
        return "waiting", f"Its shared setting needs all of {job.agent}'s tuning."
    return (
        "stopped",
        f"See the log of job {ids[key]} in {record.path / records.SLURM}." if key in ids else "",
    )


def status(record: Record, has_ended: bool = False) -> list[dict[str, Any]]:
    """Returns the rows of `Study.jobs`. If the study `has_ended`, no job can be queued."""
    queue, ids, rows = {} if has_ended else slurm.in_queue(record), slurm.submitted(record), []
    is_active = not has_ended and outputs.is_locked(record.path)
    for job in record.jobs:
        try:
            shares = {stage: _share_done(record, job, stage) for stage in STAGES}
            state, detail = _state(record, job, queue, ids, is_active)
        except InputError as error:
            shares, state, detail = dict.fromkeys(STAGES, float("nan")), "failed", str(error)
        row = {"agent": job.agent, "task": job.task, "status": state, **shares}
        rows.append(
            row | {"folder": str(record.path / records.JOBS / job.folder), "detail": detail}
        )
    return rows


def format_status(rows: list[dict[str, Any]]) -> str:
    """Shows each job, and then how many there are of each status."""
    cells = [
        [row["agent"], row["task"], row["status"]]
        + [f"{row[stage]:.0%}" if row[stage] >= 0 else "-" for stage in STAGES]
        for row in rows
    ]
    details = (f"{row['agent']} on {row['task']}: {row['detail']}" for row in rows if row["detail"])
    counts = collections.Counter(row["status"] for row in rows)
    table = console.format_table(["agent", "task", "status", *STAGES], cells)
    return "\n".join(
        [table, "", *details, f"Jobs: {', '.join(f'{n} {s}' for s, n in counts.items())}."]
    )
