"""What a job is about to do, and what that will cost, as text for a terminal."""

import collections
import math
import shutil
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shoal.agents.experiment.common import console, parsing, pytrees, system
from shoal.agents.experiment.common.console import counted, format_size
from shoal.agents.experiment.config.planning import Plan
from shoal.agents.experiment.runners import advance, memory_plan
from shoal.agents.experiment.storage import manifests
from shoal.agents.experiment.training.trainer import Job

_STOPS = ("stop_return", "patience", "max_time")


def _most_evaluation_steps(plan: Plan) -> int | None:
    """The most steps that evaluation can take, if the envs bound it."""
    options, total = plan.options, 0
    for group in plan.groups:
        episodes = options.seeds * plan.num_snapshots(group) * options.eval_episodes
        for run in group.runs[:: options.seeds]:
            limits = (plan.configuration(run).env.spec.time_limit, options.eval_max_steps)
            if not any(limits):
                return None
            total += episodes * min(filter(None, limits))
    return total


def _episodes(plan: Plan) -> int:
    snapshots = sum(plan.num_snapshots(group) * len(group.runs) for group in plan.groups)
    return snapshots * plan.options.eval_episodes


def _checkpoint_bytes(job: Job) -> int:
    programs = (layout.program for layout in job.layouts)
    return sum(pytrees.num_bytes(p.stored_state) * len(p.group.runs) for p in programs)


def warn_of_costs(job: Job) -> None:
    """Warns if evaluation may take more steps than training, or checkpoints may fill the disk."""
    if not job.layouts:
        return
    plan, out = job.plan, (job.out or Path()).absolute()
    free = shutil.disk_usage(next(place for place in (out, *out.parents) if place.exists())).free
    if plan.options.checkpoint_every != 0 and _checkpoint_bytes(job) > free:
        warnings.warn(
            f"Checkpoints may take {format_size(_checkpoint_bytes(job))}, and the disk has "
            f"{format_size(free)} free. checkpoint_every = 0 keeps none.",
            stacklevel=4,
        )
    training, evaluation = plan.total_steps, _most_evaluation_steps(plan)
    if (evaluation or _episodes(plan)) > training and not plan.schema.rule.is_offline:
        amount = f"up to {evaluation:,}" if evaluation else f"at least {_episodes(plan):,}"
        warnings.warn(
            f"Evaluation may take {amount} steps, more than the {training:,} of training. For "
            f"less, lower eval_episodes{' or raise eval_every' * bool(plan.options.eval_every)}.",
            stacklevel=4,
        )


def _evaluation(job: Job) -> str:
    plan, options = job.plan, job.plan.options
    if not options.eval_episodes:
        return "off"
    when = "at the end"
    if options.eval_every:
        when = f"at step 0, every {options.eval_every:,} steps and at the end, "
        when += f"{options.eval_when} training"
    if (most := _most_evaluation_steps(plan)) is not None:
        cost = f"at most {most:,} steps in all"
    else:
        cost = (
            f"{_episodes(plan):,} episodes in all, of a length that the env does not state (any "
            f"that reaches {job.layouts[0].program.source.max_steps:,} steps may be cut, which is "
            "reported)"
        )
    cut = f", cut at {options.eval_max_steps:,} steps" if options.eval_max_steps else ""
    cut = f" with epsilon {options.eval_epsilon}{cut}" if options.eval_epsilon else cut
    episodes = counted(options.eval_episodes, f"{options.eval_actions} episode")
    return f"{episodes}{cut} {when}; {cost}"


def _memory(job: Job) -> str:
    largest = max(job.layouts, key=lambda layout: layout.peak)
    text = (
        f"about {format_size(largest.peak)}, of {format_size(job.manifest['memory']['limit'])} "
        f"allowed; {format_size(largest.footprint.state)} a run"
    )
    if largest.footprint.host:
        text += f", and {format_size(largest.footprint.host)} of replay on the host"
    waves = [(math.ceil(len(lay.program.group.runs) / lay.wave), lay.wave) for lay in job.layouts]
    if sizes := [size for count, size in waves if count > 1]:
        total = sum(count for count, _ in waves)
        text += f"; {total:,} waves of up to {counted(max(sizes), 'run')}"
    return text


def _checkpoints(job: Job) -> str:
    if (period := job.plan.options.checkpoint_every) == 0:
        return "only on SIGINT or SIGTERM"
    minutes = advance.SECONDS_BETWEEN_CHECKPOINTS // 60
    every = f"{period:,} steps" if period else f"{minutes} minutes"
    return f"every {every} and at the end; up to {format_size(_checkpoint_bytes(job))} on disk"


def _starts(job: Job) -> str:
    """Where the runs of a resumed job start from."""
    runs = collections.Counter[str]()
    for group in job.plan.groups:
        for part in manifests.progress(job.manifest, group.number):
            start = f"from step {part.step:,}{'' if part.step else ', having no checkpoint'}"
            is_finished = part.evaluated == group.budget.steps
            runs["finished already" if is_finished else start] += len(part.rows)
    return "; ".join(f"{counted(count, 'run')} {start}" for start, count in runs.items())


def _extension(job: Job) -> str:
    """What a larger budget does to the run that is furthest on."""
    before = job.saved or job.manifest
    shares = [
        (part["step"] / old["steps"], part["step"] / new["steps"])
        for old, new in zip(before["groups"], job.manifest["groups"], strict=True)
        for part in new["progress"]
        if part["step"] and new["steps"] != old["steps"]
    ]
    if not shares:
        return ""
    was, now = max(shares)
    return (
        f"from {before['steps']:,} steps. Schedules now span the new budget, so a run that was "
        f"{was:.0%} through them is {now:.0%} through, and a learning rate or an epsilon that had "
        "decayed may rise again. The result is not that of a run begun with "
        f"{job.plan.options.steps:,}, unless every schedule is constant."
    )


def format_inputs(plan: Plan, inputs: Sequence[Mapping[str, Any]]) -> dict[str, str]:
    """Returns the lines about the dataset and the parents, given each group's `Program.inputs`."""
    lines, options = {}, plan.options
    if options.dataset:
        size = counted(inputs[0]["dataset"]["transitions"], "transition")
        lines["dataset"] = (
            f"{', '.join(options.dataset)}; {size}{', put in replay' * plan.fills_replay}"
        )
    if parents := [entry for group in inputs for entry in group.get("parents", {}).values()]:
        which = "each seed's own" if len({p["run"] for p in parents}) > 1 else "one parent for all"
        taken = {"agent": "all of its networks", "policy": "only its policy"}
        parts = " or ".join(sorted({taken[parent["takes"]] for parent in parents}))
        lines["init_from"] = f"{options.init_from}; {which}, and {parts}"
    return lines


def format_listing(
    title: str, lines: dict[str, str], layout: memory_plan.Layout, out: object
) -> str:
    """Lists a plan's lines, with its devices, what its source adds, and its directory."""
    plan = layout.program.plan
    devices = f"{len(plan.devices)} x {plan.devices[0].device_kind}"
    if plan.devices[0].platform == "cpu" and system.started_with_too_few():
        devices += (
            f" for {system.cores()} cores, because JAX had already started. To use them all, call "
            "experiment.use_devices() at the top of your script"
        )
    if system.has_unused_gpu():
        devices += '. This machine has an NVIDIA card. To use it: pip install "shoal-rl[cuda]"'
    if system.processes() > 1:
        devices += f" in each of {system.processes()} processes"
    if plan.scaling.replicas:
        devices += f"; each run's data is split over all {len(plan.scaling.replicas)}"
    lines = lines | {"devices": devices, "out": str(out or "")}
    for name, more in layout.program.source.describe(plan, layout.placement).items():
        lines[name] = lines[name] and f"{lines[name]}; {more}"
    return console.format_listing(f"{title} {' on '.join(plan.names.values())}", lines)


def format_plan(job: Job, out: Path | None) -> str:
    """Says what is about to happen."""
    if not job.layouts:
        return f"Every run in {out} has finished. To train them further, give more steps."
    plan, options, choices = job.plan, job.plan.options, job.plan.choices
    budgets = sorted({group.budget.steps for group in plan.groups})
    steps = " or ".join(f"{steps:,}" for steps in budgets) + " a run"
    if budgets != [options.steps]:
        steps += f" ({options.steps:,} rounded down to whole iterations)"
    overridden = {*choices.fixed, *set.intersection(*map(set, choices.rows))}
    lines = {
        "runs": f"{counted(len(plan.configurations), 'configuration')} x "
        f"{counted(options.seeds, 'seed')} (from {options.first_seed}) = {plan.num_runs:,}, in "
        f"{counted(len(plan.groups), 'compiled group')}",
        "steps": f"{steps}, {plan.total_steps:,} in all",
        "preset": parsing.label({k: v for k, v in plan.preset.items() if k not in overridden}),
        "set": parsing.label(choices.fixed),
        "varying": ", ".join(choices.varying),
        **format_inputs(plan, [group.get("inputs", {}) for group in job.manifest["groups"]]),
        "evaluation": _evaluation(job),
        "stopping": parsing.label({n: v for n in _STOPS if (v := getattr(options, n)) is not None}),
        "resuming": _starts(job) if job.saved else "",
        "extended": _extension(job),
        "memory": _memory(job),
        "checkpoints": _checkpoints(job),
    }
    return format_listing("Training", lines, job.layouts[0], out)
