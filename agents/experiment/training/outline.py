"""What a job is about to do, and what that will cost, as text for a terminal."""

import collections
import shutil
import warnings
from pathlib import Path

import jax

from shoal.agents.experiment.common import console, parsing, pytrees, system
from shoal.agents.experiment.common.console import counted
from shoal.agents.experiment.config.planning import Plan
from shoal.agents.experiment.runners import advance, evaluators
from shoal.agents.experiment.storage import manifests
from shoal.agents.experiment.training.trainer import Job


def _most_evaluation_steps(plan: Plan) -> int | None:
    """The most steps that evaluation can take, if the envs bound it."""
    evaluation = 0
    for group in plan.groups:
        for run in group.runs[:: len(plan.seeds)]:
            limits = (plan.configuration(run).env.spec.time_limit, plan.protocol.eval_max_steps)
            if not any(limits):
                return None
            episodes = len(plan.seeds) * plan.num_snapshots(group) * plan.protocol.eval_episodes
            evaluation += episodes * min(filter(None, limits))
    return evaluation


def _episodes(plan: Plan) -> int:
    snapshots = sum(plan.num_snapshots(group) * len(group.runs) for group in plan.groups)
    return snapshots * plan.protocol.eval_episodes


def _checkpoint_bytes(job: Job) -> int:
    programs = (layout.program for layout in job.layouts)
    copies = len(job.plan.scaling.replicas) or 1
    return copies * sum(pytrees.num_bytes(one.state) * len(one.group.runs) for one in programs)


def warn_of_costs(job: Job) -> None:
    """Warns if evaluation may take more steps than training, or checkpoints may fill the disk."""
    if not job.layouts:
        return
    plan, out = job.plan, (job.out or Path()).absolute()
    free = shutil.disk_usage(next(place for place in (out, *out.parents) if place.exists())).free
    if plan.checkpoint_every != 0 and _checkpoint_bytes(job) > free:
        warnings.warn(
            f"Checkpoints may take {console.format_size(_checkpoint_bytes(job))}, and the disk has "
            f"{console.format_size(free)} free. checkpoint_every = 0 keeps none.",
            stacklevel=4,
        )
    training, evaluation = plan.total_steps, _most_evaluation_steps(plan)
    if (evaluation or _episodes(plan)) > training:
        amount = f"up to {evaluation:,}" if evaluation else f"at least {_episodes(plan):,}"
        warnings.warn(
            f"Evaluation may take {amount} steps, more than the {training:,} of training. For "
            f"less, lower eval_episodes{' or raise eval_every' if plan.eval_every else ''}.",
            stacklevel=4,
        )


def _evaluation(plan: Plan) -> str:
    protocol = plan.protocol
    if not protocol.eval_episodes:
        return "off"
    when = "at the end"
    if plan.eval_every:
        when = f"every {plan.eval_every:,} steps and at the end, {plan.eval_when} training"
    most = _most_evaluation_steps(plan)
    if most is not None:
        cost = f"at most {most:,} steps in all"
    else:
        longest = max(evaluators.max_steps(group.env, protocol) for group in plan.groups)
        cost = (
            f"{_episodes(plan):,} episodes in all, of a length that the env does not state (any "
            f"that reaches {longest:,} steps may be cut, which is reported)"
        )
    cap = f", cut at {protocol.eval_max_steps:,} steps" if protocol.eval_max_steps else ""
    return (
        f"{counted(protocol.eval_episodes, f'{protocol.eval_actions} episode')}{cap} {when}; {cost}"
    )


def _memory(job: Job) -> str:
    largest = max(job.layouts, key=lambda layout: layout.peak)
    waves = sum(-(-len(one.program.group.runs) // one.wave) for one in job.layouts)
    text = (
        f"about {console.format_size(largest.peak)}, of {console.format_size(job.limit)} allowed; "
        f"{console.format_size(largest.footprint.state)} a run"
    )
    if largest.program.is_hosted:
        text += "; the simulators' own is not counted"
    if waves > len(job.layouts):
        split = (one.wave for one in job.layouts if one.wave < len(one.program.group.runs))
        text += f"; {waves:,} waves of up to {counted(max(split), 'run')}"
    return text


def _checkpoints(job: Job) -> str:
    period = job.plan.checkpoint_every
    if period == 0:
        return "only on SIGINT or SIGTERM"
    every = (
        f"{period:,} steps" if period else f"{advance.SECONDS_BETWEEN_CHECKPOINTS // 60} minutes"
    )
    return (
        f"every {every} and at the end; up to {console.format_size(_checkpoint_bytes(job))} on disk"
    )


def _starts(job: Job) -> str:
    """Where the runs of a resumed job go on from."""
    runs: collections.Counter[int] = collections.Counter()
    for group in job.plan.groups:
        for span in manifests.spans(job.manifest, group.number):
            runs[-1 if span.evaluated == group.budget.steps else span.step] += len(span.rows)
    words = {-1: "finished already", 0: "from step 0, having no checkpoint"}
    again = ["the simulator's episodes start again"] if job.layouts[0].program.is_hosted else []
    starts = (
        f"{counted(count, 'run')} {words.get(step, f'from step {step:,}')}"
        for step, count in runs.items()
    )
    return "; ".join([*starts, *again])


def _extension(job: Job) -> str:
    """What a larger budget does to the run that is furthest on."""
    before = (job.saved or job.manifest)["groups"]
    shares = [
        (span["step"] / old["steps"], span["step"] / new["steps"])
        for old, new in zip(before, job.manifest["groups"], strict=True)
        for span in new["progress"]
        if span["step"] and new["steps"] != old["steps"]
    ]
    if not (shares and job.saved):
        return ""
    was, now = max(shares)
    return (
        f"from {job.saved['steps']:,} steps. Schedules now span the new budget, so a run that was "
        f"{was:.0%} through them is {now:.0%} through, and a learning rate or an epsilon that had "
        f"decayed may rise again. The result is not that of a run begun with {job.plan.steps:,}, "
        "unless every schedule is constant."
    )


def of_job(job: Job, out: Path | None) -> str:
    """What is about to happen."""
    plan = job.plan
    if not job.layouts:
        return f"Every run in {out} has finished. To train them further, give more steps."
    budgets = sorted({group.budget.steps for group in plan.groups})
    steps = " or ".join(f"{steps:,}" for steps in budgets) + " a run"
    if budgets != [plan.steps]:
        steps += f" ({plan.steps:,} rounded down to whole iterations)"
    devices = f"{len(plan.devices)} x {plan.devices[0].device_kind}"
    if plan.devices[0].platform == "cpu" and system.started_with_too_few():
        devices += (
            f" for {system.cores()} cores, because JAX had already started. To use them all, call "
            "experiment.use_devices() at the top of your script"
        )
    if system.processes() > 1:
        devices += f" in each of {system.processes()} processes"
    if plan.scaling.replicas:
        devices += f"; each run's data is split over all {len(plan.scaling.replicas)}"
    if job.layouts[0].program.is_hosted:
        actors = plan.scaling.actors_beside(job.layouts[0].placement)
        numbers = ",".join(str(jax.local_devices().index(one)) for one in actors)
        devices += f"; the {plan.scaling.loop} loop, acting on device {numbers}"
        if plan.scaling.loop == "pipelined" and {*actors} & {*job.layouts[0].placement.devices}:
            devices += ", which also learns, so the two will hardly overlap"
    seeds = plan.seeds
    overridden = {*plan.choices.fixed, *set.intersection(*map(set, plan.choices.rows))}
    lines = {
        "runs": f"{counted(len(plan.configurations), 'configuration')} x "
        f"{counted(len(seeds), 'seed')} (from {seeds.start}) = {plan.num_runs:,}, in "
        f"{counted(len(plan.groups), 'compiled group')}",
        "steps": f"{steps}, {plan.total_steps:,} in all",
        "preset": parsing.label({k: v for k, v in plan.tuned.items() if k not in overridden}),
        "set": parsing.label(plan.choices.fixed),
        "varying": ", ".join(plan.choices.varying),
        "evaluation": _evaluation(plan),
        "resuming": _starts(job) if job.saved else "",
        "extended": _extension(job),
        "memory": _memory(job),
        "checkpoints": _checkpoints(job),
        "devices": devices,
        "out": str(out or ""),
    }
    return console.format_listing(f"Training {plan.rule.name} on {plan.env_name}", lines)
