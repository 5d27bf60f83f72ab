"""The plan and the results, as text for a terminal."""

import math
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.agents.experiment import parsing, runtime
from shoal.agents.experiment.planning import Plan
from shoal.agents.experiment.protocol import FALLBACK_MAX_STEPS
from shoal.agents.experiment.runs import Runs
from shoal.agents.experiment.storage import directory

if TYPE_CHECKING:
    import pandas as pd

_MAX_ROWS = 20


def counted(number: int, noun: str) -> str:
    """Such as "1 run" or "1,024 runs"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def columns(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """A table of aligned text. Floats get five significant digits."""

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return "-" if math.isnan(value) else f"{value:.5g}"
        return str(value)

    cells = [header, *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)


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


def warn_of_costs(plan: Plan) -> None:
    """Warns if evaluation may take more steps than training."""
    training, evaluation = plan.total_steps, _most_evaluation_steps(plan)
    if (evaluation or _episodes(plan)) > training:
        amount = f"up to {evaluation:,}" if evaluation else f"at least {_episodes(plan):,}"
        warnings.warn(
            f"Evaluation may take {amount} steps, more than the {training:,} of training. For "
            f"less, lower eval_episodes{' or raise eval_every' if plan.eval_every else ''}.",
            stacklevel=3,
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
        cost = (
            f"{_episodes(plan):,} episodes in all, of a length that the env does not state (any "
            f"that reaches {FALLBACK_MAX_STEPS:,} steps is cut, and reported)"
        )
    cap = f", cut at {protocol.eval_max_steps:,} steps" if protocol.eval_max_steps else ""
    return (
        f"{counted(protocol.eval_episodes, f'{protocol.eval_actions} episode')}{cap} {when}; {cost}"
    )


def of_plan(plan: Plan, out: Path | None) -> str:
    """What is about to happen."""
    budgets = sorted({group.budget.steps for group in plan.groups})
    steps = " or ".join(f"{steps:,}" for steps in budgets) + " a run"
    if budgets != [plan.steps]:
        steps += f" ({plan.steps:,} rounded down to whole iterations)"
    devices = f"{len(plan.devices)} x {plan.devices[0].device_kind}"
    if plan.devices[0].platform == "cpu" and runtime.started_with_too_few():
        devices += (
            f" for {runtime.cores()} cores, because JAX had already started. To use them all, call "
            "experiment.use_devices() at the top of your script"
        )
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
        "devices": devices,
        "out": str(out or ""),
    }
    body = (
        textwrap.fill(
            text,
            100,
            initial_indent=f"  {name:<12}",
            subsequent_indent=" " * 14,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for name, text in lines.items()
        if text
    )
    return "\n".join([f"Training {plan.rule.name} on {plan.env_name}", *body])


def of_cuts(episodes: "pd.DataFrame") -> list[str]:
    """A line about the evaluation episodes that a cap cut short, if any were."""
    cut = episodes[episodes["cut"] == 1]
    if cut.empty:
        return []
    return [
        f"{len(cut):,} of {len(episodes):,} evaluation episodes were cut at "
        f"{cut['length'].max():,} steps, before they ended, so their returns are partial."
    ]


def of_results(runs: Runs) -> str:
    """The configurations, ranked; then what went wrong, the speed, and where the files are."""
    ranked, table, manifest = runs.ranking, runs.table, runs.manifest
    varying, measures = manifest["varying"], ["mean", "std", "min", "max"]
    rows = [
        [rank if row["seeds"] else "-"]
        + [parsing.text(row[name]) for name in varying]
        + [row[name] for name in measures]
        + [f"{row['seeds']} of {manifest['seeds']}"]
        for rank, row in enumerate(ranked.head(_MAX_ROWS).to_dict("records"), start=1)
    ]
    title = "Evaluation return"
    if runs.measure != "eval_return":
        title = "Training return in the last tenth of the steps (evaluation was off)"
    lines = [f"{title}, over seeds:", columns(["rank", *varying, *measures, "seeds"], rows)]
    if len(ranked) > _MAX_ROWS:
        lines.append(f"and {len(ranked) - _MAX_ROWS:,} more in {directory.RUNS}.")
    lines.append("")

    diverged = table[table["status"] == "diverged"]
    if len(diverged):
        some = [f"run {r.run} at step {r.steps:,}" for r in diverged.head(8).itertuples()]
        lines.append(
            f"{len(diverged):,} of {counted(len(table), 'run')} diverged, with a non-finite loss "
            f"or weights, and went unranked: {', '.join(some)}{', ...' * (len(diverged) > 8)}."
        )
    if unscored := len(table) - len(diverged) - ranked["seeds"].sum():
        lines.append(f"{counted(unscored, 'run')} had no finite {runs.measure}, and went unranked.")
    lines += of_cuts(runs.evaluations)
    timing = manifest["timing"]
    seconds = timing["train_seconds"]
    lines += [
        f"Compiled in {timing['compile_seconds']:.1f} s, trained in {seconds:.1f} s "
        f"({table['steps'].sum() / seconds:,.0f} steps/s) and evaluated in "
        f"{timing['eval_seconds']:.1f} s.",
        f"The runs are in {runs.path}, and their learning curves in {directory.CURVES} there.",
    ]
    return "\n".join(lines)


def of_episodes(runs: Runs, episodes: "pd.DataFrame", conditions: Mapping[str, Any]) -> str:
    """The mean return of each run in a new evaluation, with its standard error over episodes."""
    about = runs.table.set_index("run")[["seed", *runs.manifest["varying"]]]
    about = about.rename(columns=lambda name: f"trained {name}" if name in conditions else name)
    means = episodes.groupby(["run", "step"], as_index=False).agg(
        episodes=("return", "size"),
        mean=("return", lambda returns: returns.mean(skipna=False)),
        error=("return", "sem"),
        length=("length", "mean"),
    )
    table = about.join(means.set_index("run"), how="inner").reset_index()
    header = [{"mean": "return", "error": "std error"}.get(name, name) for name in table]
    lines = [
        f"Evaluated with {parsing.label(dict(conditions))}:",
        columns(header, [[*row.values()] for row in table.to_dict("records")]),
    ]
    if absent := sorted(set(about.index) - set(means["run"])):
        lines.append(
            f"Left out, having diverged or saved no policy: run {', '.join(map(str, absent))}."
        )
    return "\n".join(lines + of_cuts(episodes))
