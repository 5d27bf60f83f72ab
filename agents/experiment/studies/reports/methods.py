"""A study's methods, as a paragraph for a paper."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import humanize

from shoal.agents.experiment.common import files, parsing
from shoal.agents.experiment.common.console import counted
from shoal.agents.experiment.reporting.options import ReportOptions
from shoal.agents.experiment.studies.records import FINAL, TUNING, Record
from shoal.blocks import objectives
from shoal.blocks.rollout import METRIC
from shoal.envs.catalog import SUITES

_PACKAGES = {"shoal-rl": "Shoal", "jax": "JAX", "python": "Python"}
_KINDS = {
    "log": "log-uniform from",
    "uniform": "uniform from",
    "int": "whole from",
    "choice": "one of",
}


def _joined(items: Iterable[Any], word: str = "and") -> str:
    *others, last = dict.fromkeys(map(str, items))
    return f"{', '.join(others)} {word} {last}" if others else last


def _by_task(values: Mapping[str, str]) -> str:
    """States one value, or else which tasks have which."""
    if len(kinds := dict.fromkeys(values.values())) == 1:
        return next(iter(kinds))
    return "; ".join(f"{x} on {_joined(t for t in values if values[t] == x)}" for x in kinds)


def _seeds(seeds: range) -> str:
    ends = f"{seeds[0]:,} to {seeds[-1]:,}" if len(seeds) > 1 else f"{seeds[0]:,}"
    return f"{counted(len(seeds), 'seed')} ({ends})"


def _budget(steps: int, least: int) -> str:
    rounded = f" (at least {least:,}, as each agent takes whole iterations)"
    return f"{steps:,} steps{rounded * (least < steps)}"


def _evaluation(manifest: Mapping[str, Any]) -> str:
    text = (
        counted(manifest["eval_episodes"], "episode") + f" with {manifest['eval_actions']} actions"
    )
    if epsilon := manifest["eval_epsilon"]:
        text += f" and a {epsilon:g} chance of a random one"
    return text + f", cut at {manifest['eval_max_steps']:,} steps" * bool(
        manifest["eval_max_steps"]
    )


def _dimension(name: str, text: str) -> str:
    kind, _, values = text.partition(":")
    return f"{name} {_KINDS[kind]} {values.replace(':', ' to ').replace(',', ', ')}"


def _variants(record: Record) -> Iterator[str]:
    """Says what each agent and task is, unless its name does."""
    for kind, entries in (("agent", record.saved["agents"]), ("env", record.saved["tasks"])):
        for entry in entries:
            values = entry["settings"] | entry.get("options", {})
            text = parsing.label({name: files.from_plain(value) for name, value in values.items()})
            if entry["name"] != entry[kind] + f" ({text})" * bool(text):
                yield f"{entry['name']} is {entry[kind]}{f' with {text}' * bool(text)}."


def _tuning(record: Record) -> Iterator[str]:
    agents, trials, known = record.saved["agents"], record.options["trials"], record.saved["known"]
    presets = ", with any preset that Shoal has for the task"
    has_presets = any(known[job.folder]["preset"] for job in record.jobs)
    yield f"Untuned results use each agent's defaults{presets * has_presets}."
    if not trials:
        return
    yield (
        f"For tuning, each agent had {counted(trials, 'candidate')} from a scrambled Sobol "
        f"sequence (seed {record.options['search_seed']}), the same on every task, and each "
        f"was trained with {_seeds(record.seeds(TUNING))}."
    )
    for agent in agents:
        space, count = (
            "; ".join(_dimension(*x) for x in agent["space"].items()),
            len(agent["candidates"]),
        )
        fewer = f", which has only {counted(count, 'point')}," * (count < trials)
        yield f"The space of {agent['name']}{fewer} was: {space}."
    if has_presets:
        atari = any(known[job.folder]["family"] for job in record.jobs)
        unless = ", except that for all of Atari" * atari
        yield f"A candidate's other settings were the defaults, with no preset{unless}."
    yield "Tuned results use, on each task, the candidate with the best interquartile mean there."
    if len(record.saved["tasks"]) > 1:
        yield (
            "Shared results use one candidate on all tasks: the best on average once each task's "
            "scores are normalised by their empirical distribution (Patterson et al., 2024)."
        )
    if held_out := [job.task for job in record.jobs if job.held_out]:
        yield f"No tuning run was trained on {_joined(held_out, 'or')}."


def _score(measure: str) -> str:
    name, sign = objectives.column(measure)
    return "negated " * (sign < 0) + name.removeprefix(METRIC)


def paragraph(record: Record, scale: str, options: ReportOptions) -> str:
    """Describes the budgets, seeds, statistics, versions and hardware, from the finished runs."""
    found = [(job, runs.manifest) for job, runs in record.finished_parts()]
    manifests = {job.task: manifest for job, manifest in found}
    taken: dict[str, set[int]] = collections.defaultdict(set)
    for job, manifest in found:
        taken[job.task] |= {group["steps"] for group in manifest["groups"]}
    steps = {task: _budget(m["steps"], min(taken[task])) for task, m in manifests.items()}
    used = {manifest["env"].partition(":")[0] for _, manifest in found}
    names = _PACKAGES | {suite: suite for suite in SUITES if suite in used}
    starts: Sequence[Any] = [start for _, m in found for start in (*m["earlier"], m)]
    versions = (
        f"{title} {_joined(numbers, 'or')}"
        for name, title in names.items()
        if (numbers := [s["packages"][name] for s in starts if name in s["packages"]])
    )
    seconds = sum(manifest["timing"]["train_seconds"] for _, manifest in found)
    hardware = _joined((x for job, _ in found for x in record.begun(job)[1]), "or")
    intervals = ", with 95% intervals from a stratified bootstrap (Agarwal et al., 2021)"
    if options.intervals == "expanded":
        intervals += ", widened for few runs as Student's t widens a normal interval"
    sentences = [
        f"We ran {_joined(agent['name'] for agent in record.saved['agents'])} on "
        f"{_joined(task['name'] for task in record.saved['tasks'])}.",
        *_variants(record),
        f"A run had a budget of {_by_task(steps)}.",
        *_tuning(record),
        f"Every final score comes from {_seeds(record.seeds(FINAL))}"
        + ", and from evaluation episodes, that had no part in tuning"
        * bool(record.options["trials"])
        + ".",
        f"A run's score is its final mean {_score(record.options['measure'])} over "
        f"{_by_task({task: _evaluation(m) for task, m in manifests.items()})}; the episodes are "
        "the same for all agents. A run that diverged counts as the lowest score on its task.",
        scale,
        f"We report interquartile means{intervals * (record.options['seeds'] > 1)}.",
        "Differences are paired by seed.",
        f"We used {_joined(versions)}, on {hardware}.",
        f"Training took {humanize.precisedelta(round(seconds, 1), format='%0.1f')}, without "
        "compilation and evaluation.",
    ]
    return " ".join(sentences)
