"""From a design to jobs: every agent and task checked, the candidates sampled, and each job named.

A job's folder is named after all that decides its results. So a changed agent or task is a new
job, and a renamed one is not. What a later Shoal could change (defaults, presets, default spaces,
the candidates) is kept in study.json under `known`, and is used again from there.
"""

import contextlib
import inspect
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shoal.agents import presets
from shoal.agents.experiment.common import files, jax_modes, parsing
from shoal.agents.experiment.config import user_code
from shoal.agents.experiment.config.planning import Planner
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.config.sweeps import Choices, SettingsSchema
from shoal.agents.experiment.runners import sources
from shoal.agents.experiment.storage import manifests, schema
from shoal.agents.experiment.studies import entries, records
from shoal.agents.experiment.studies.design import Design, Mistakes
from shoal.agents.experiment.studies.entries import AgentEntry, TaskEntry
from shoal.agents.experiment.studies.jobs import JobSpec, JobTrainer
from shoal.agents.experiment.studies.records import FINAL, TUNING, Job, Record, Row
from shoal.agents.experiment.training import trainer
from shoal.agents.experiment.tuning import methods, spaces
from shoal.agents.experiment.tuning.methods import sampling
from shoal.blocks import objectives, rollout
from shoal.blocks.errors import InputError

_EVALUATIONS = 10
# A space of choices repeats its points, so this many are sampled for each that is needed.
_SAMPLES_PER_TRIAL = 32
_STORED = ("seeds", "first_seed", "trials", "tuning_seeds", "search_seed", "measure")


class Setup(NamedTuple):
    """A study that is ready to run. Nothing has been written for it yet."""

    record: Record
    trainers: dict[str, JobTrainer]  # By the job's folder.


def _code(options: RunOptions) -> dict[str, str]:
    """Returns a digest of each part that is the user's own code, if its source can be found."""
    parts = {part: getattr(options, part) for part in user_code.PARTS}
    found = user_code.digests(name for name in parts.values() if isinstance(name, str))
    for part, code in parts.items():
        with contextlib.suppress(OSError, TypeError):
            found[f"your {part}"] = schema.fingerprint(inspect.getsource(code))
    return found


def _candidates(
    space: spaces.Space, fixed: Collection[str], stored: list[Row], trials: int, seed: int
) -> list[Row]:
    """Returns the stored candidates, and further points of the Sobol sequence that they lack.

    Settings that are `fixed` are sampled too and then dropped, so that an ablation has the other
    values of the agent that it is compared with.
    """
    if len(stored) >= trials:
        return stored
    problem = methods.Problem(space, trials * _SAMPLES_PER_TRIAL, 0, 0, seed)
    points = (files.plain(problem.point(shares)) for shares in sampling.sobol(problem))
    new = [{name: x for name, x in point.items() if name not in fixed} for point in points]
    return records.distinct(stored + new)[:trials]


class _Planning:
    """Plans the jobs of one study, agent by agent."""

    def __init__(self, design: Design, known: Mapping[str, Any]) -> None:
        self.design, self.known = design, dict(known)
        self.jobs: list[Job] = []
        self.trainers: dict[str, JobTrainer] = {}
        self._in_use: set[tuple[str, str]] = set()

    def _planner(self, agent: AgentEntry, task: TaskEntry, **changes: Any) -> Planner:
        given = self.design.shared | task.entry.run_options() | agent.entry.run_options()
        options = RunOptions.select(given | {"settings": task.settings} | changes)
        return Planner(options, SettingsSchema(agent.rule, task.factory))

    def describe_agent(self, agent: AgentEntry, task: TaskEntry) -> dict[str, Any]:
        """Returns an agent's entry in study.json. Its default space is found on one task."""
        options, planner = self.design.options, self._planner(agent, task, preset="none")
        defaults = {name: s.default for name, s in agent.rule.settings.items()}
        new = {"defaults": files.plain(defaults), "space": {}, "candidates": []}
        known = self.known[agent.identity] = dict(self.known.get(agent.identity, new))
        given = dict(sorted(agent.entry.values.get("space", {}).items()))
        raw, fixed = known["space"] or given, agent.settings.keys() - given.keys()
        space = {name: spaces.parse(planner.schema, name, text) for name, text in raw.items()}
        if options.trials and not space:
            choices = Choices(task.settings, (*agent.settings,), [agent.settings])
            space = spaces.default(planner.plan(choices, planner.configure(choices, {})))
        searched = {name: str(dimension) for name, dimension in space.items() if name not in fixed}
        if options.trials and not searched:
            raise InputError("Its settings leave nothing to search. Give it a space.")
        known["space"] = {n: d.values if d.kind == "choice" else str(d) for n, d in space.items()}
        known["candidates"] = _candidates(
            space, fixed, known["candidates"], options.trials, options.search_seed
        )
        about = {"name": agent.name, "agent": agent.rule.name, "settings": agent.settings}
        return about | {"space": searched, "candidates": known["candidates"][: options.trials]}

    def _row(self, agent: AgentEntry, job_trainer: JobTrainer, raw: Mapping[str, Any]) -> Row:
        """Checks a configuration, and leaves out its defaults and what has no effect here."""
        plan = job_trainer.plan(FINAL, [files.plain(dict(raw))], range(1))
        used = {name: v for name, v in plan.choices.rows[0].items() if plan.uses(0, name)}
        self._in_use |= {(agent.name, name) for name in used}
        defaults = job_trainer.spec.defaults
        return {n: v for n, v in files.plain(used).items() if n not in defaults or v != defaults[n]}

    def _folder(
        self, agent: AgentEntry, task: TaskEntry, job_trainer: JobTrainer, preset: str
    ) -> str:
        options, declared = job_trainer.planner.options, RunOptions.describe()
        names = (*RunOptions.names(stored=True, resumable=False), "steps")
        values = {n: v for n in names if (v := getattr(options, n)) != declared[n].default}
        values |= {"agent": agent.identity, "env": task.factory.name, "preset": preset}
        plan = job_trainer.plan(FINAL, [files.plain(agent.settings)], range(1))
        if options.dataset:  # Data is known by its contents, wherever it is.
            values["dataset"] = sources.program(plan, plan.groups[0]).dataset.sha256
        digest = schema.fingerprint(
            entries.identity(task.entry, task.name, **values, set=task.settings)
        )
        words = (name.rpartition(":")[2][-40:] for name in plan.names.values())
        return re.sub(r"[^A-Za-z0-9.-]", "_", "-".join([*words, digest[:10]]))

    def add_job(self, agent: AgentEntry, task: TaskEntry, candidates: Sequence[Row]) -> None:
        """Checks all that an agent would train on a task, except for the memory that it needs."""
        planner = self._planner(agent, task)
        options, named = planner.options, {"algorithm": agent.name, "task": task.name}
        given = self.design.shared | task.entry.run_options() | agent.entry.run_options()
        given = {"eval_every": max(options.steps // _EVALUATIONS, 1)} | given | named
        given |= {"preset": "none", "settings": task.settings}
        spec = JobSpec(given, self.known[agent.identity]["defaults"])
        job_trainer = JobTrainer(spec, planner.schema)
        folder = self._folder(agent, task, job_trainer, options.preset)
        for other in (job for job in self.jobs if job.folder == folder):
            raise InputError(f"It would train the very runs of {other}. Leave one of them out.")
        # A preset for one env is earlier tuning on that task, so no candidate starts from it.
        family = (
            presets.lookup(agent.rule.name, "", task.factory.family, options.preset)
            if options.preset != "none"
            else {}
        )
        new = {
            "preset": planner.preset,
            "family": {n: v for n, v in family.items() if n in planner.preset},
        }
        known = self.known[folder] = self.known.get(folder, files.plain(new)) | {
            "code": _code(options)
        }
        untuned = self._row(agent, job_trainer, known["preset"] | agent.settings)
        rows = []
        for candidate in candidates:
            try:
                rows.append(
                    self._row(agent, job_trainer, known["family"] | agent.settings | candidate)
                )
            except InputError as error:
                raise InputError(
                    f"Its space has {parsing.label(candidate)}, which cannot be trained. {error}"
                ) from None
        plan = job_trainer.plan(TUNING, [untuned, *rows], range(1))
        choices = Choices(agent.settings, (*(candidates[0] if candidates else ()),), [])
        planner.check_not_replaced(choices)
        for group in plan.groups:
            sources.program(plan, group)
        metrics = [name.removeprefix(rollout.METRIC) for name in plan.groups[0].metrics]
        objectives.check_measure(self.design.options.measure, metrics)
        trainer.check_listeners(options)
        is_held_out = task.entry.values.get("held_out", False)
        self.jobs.append(Job(agent.name, task.name, folder, untuned, rows, is_held_out))
        self.trainers[folder] = job_trainer

    def check_in_use(self, agent: AgentEntry) -> None:
        """Refuses a setting that the user gave and that has no effect on any task."""
        searched = agent.entry.values.get("space", {}) if self.design.options.trials else ()
        for name in (
            n for n in (*agent.settings, *searched) if (agent.name, n) not in self._in_use
        ):
            only: Any = agent.rule.settings[name].only
            raise InputError(f"{name} would have no effect on any task. It needs {only.when}.")


def _check_code(record: Record, before: Mapping[str, Any], mistakes: Mistakes) -> None:
    """Refuses to add to runs that other code trained."""
    for job in record.jobs:
        old, new = (
            known.get(job.folder, {}).get("code", {}) for known in (before, record.saved["known"])
        )
        paths = record.folder(job).glob(f"*/{manifests.NAME}")
        groups = (group for path in paths for group in manifests.read(path.parent)["groups"])
        if old != new and any(part["step"] for group in groups for part in group["progress"]):
            with mistakes.at(""):
                name = min(name for name in (*old, *new) if old.get(name) != new.get(name))
                raise InputError(
                    f"The code of {name} has been edited since {record.path} trained with it. To "
                    "train it again, give its entry a new version, as in version = 2. If the edit "
                    "changes no result, add --keep_runs."
                )


def plan(design: Design, path: Path, saved: Mapping[str, Any], keep_runs: bool) -> Setup:
    """Checks all of a study's jobs, given any study.json that is there. Nothing is written."""
    options, mistakes = design.options, Mistakes(design.source)
    agents, tasks, bounds = entries.resolve(design)
    planning, described = _Planning(design, saved.get("known", {})), list[dict[str, Any]]()
    for agent in agents:
        about: dict[str, Any] = {}
        for task in tasks:
            with mistakes.at(f"{agent.entry.where} on {task.entry.where}"):
                about = about or planning.describe_agent(agent, task)
                planning.add_job(agent, task, about["candidates"])
        described.append(about)
    mistakes.check()
    for agent in agents:
        with mistakes.at(agent.entry.where):
            planning.check_in_use(agent)
    study = {
        "options": {name: getattr(options, name) for name in _STORED}
        | {"is_atari": isinstance(options.reference, str) and options.reference == "atari"},
        "agents": described,
        "tasks": [
            {"name": t.name, "env": t.factory.name, "bounds": bounds.get(t.name)} for t in tasks
        ],
        "jobs": [job._asdict() for job in planning.jobs],
        "jax_modes": jax_modes.current(),
        "known": planning.known,
    }
    record = Record(path, files.plain(study))
    if not keep_runs:
        _check_code(record, saved.get("known", {}), mistakes)
    mistakes.check()
    return Setup(record, planning.trainers)
