"""From a design to jobs: every agent and task checked, the candidates sampled, and each job named.

A job's folder is named after all that decides its results. So a changed agent or task is a new
job, and a renamed one is not. What a later Shoal could change (defaults, presets, default spaces,
the candidates) is kept in study.json under `known`, and is used again from there.
"""

import contextlib
import functools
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
from shoal.agents.experiment.studies.design import OF_AGENTS, Design, Mistakes
from shoal.agents.experiment.studies.entries import AgentEntry, TaskEntry
from shoal.agents.experiment.studies.jobs import JobSpec, JobTrainer
from shoal.agents.experiment.studies.records import FINAL, TUNING, Job, Record, Row
from shoal.agents.experiment.training import trainer
from shoal.agents.experiment.tuning import methods, spaces
from shoal.agents.experiment.tuning.methods import sampling
from shoal.blocks import objectives
from shoal.blocks.errors import InputError

_EVALUATIONS = 10
# A space of choices repeats its points, so this many are sampled for each that is needed.
_SAMPLES_PER_TRIAL = 32
# Options that change no tuning run. Each part of the final runs knows its `eval_every`.
_NO_EFFECT = ("eval_when", "metrics", "eval_every")
_STORED = ("seeds", "first_seed", "trials", "tuning_seeds", "search_seed", "measure")


class Setup(NamedTuple):
    """A study that is ready to run. Nothing has been written for it yet."""

    record: Record
    trainers: dict[str, JobTrainer]  # By the job's folder.


def _source(code: Any) -> Any:
    """Returns an object's source, with the plain arguments of a partial; or None if it has none."""
    if isinstance(code, functools.partial):
        arguments = (*enumerate(code.args), *code.keywords.items())
        return _source(code.func), [x for x in arguments if isinstance(x[1], str | float | int)]
    with contextlib.suppress(OSError, TypeError):
        return inspect.getsource(code)
    return None


def _code(options: RunOptions, parts: Sequence[str] = user_code.PARTS) -> dict[str, str]:
    """Returns a digest of each part that is the user's own code, if its source can be found."""
    given = {part: getattr(options, part) for part in parts}
    found = user_code.digests(name for name in given.values() if isinstance(name, str))
    texts = {f"your {part}": _source(code) for part, code in given.items()}
    return found | {name: schema.fingerprint(text) for name, text in texts.items() if text}


def _candidates(
    space: spaces.Space, fixed: Collection[str], stored: list[Row], trials: int, seed: int
) -> list[Row]:
    """Returns the stored candidates, and further points of the Sobol sequence that they lack.

    Settings that are `fixed`, or unused, are sampled too and then dropped. So an ablation has the
    other values of the agent that it is compared with.
    """
    if len(stored) >= trials:
        return stored
    problem = methods.Problem(space, trials * _SAMPLES_PER_TRIAL, 0, 0, seed)
    points = (files.plain(problem.point(shares)) for shares in sampling.sobol(problem))
    new = [{name: x for name, x in point.items() if name not in fixed} for point in points]
    return records.distinct(stored + new)[:trials]


class _Planning:
    """Plans the jobs of one study, agent by agent."""

    def __init__(self, design: Design, known: Mapping[str, Any], keep_runs: bool) -> None:
        self.design, self.known, self._keep_runs = design, dict(known), keep_runs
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
        new: dict[str, Any] = {"defaults": files.plain(defaults), "space": {}, "candidates": []}
        known, code = self.known.get(agent.identity), _code(planner.options, ["agent"])
        # The user's own edits may be to the defaults.
        known = known if known and (known["code"] == code or self._keep_runs) else new
        known = self.known[agent.identity] = known | {"code": code}
        given = dict(sorted(agent.entry.values.get("space", {}).items()))
        space = {
            n: spaces.parse(planner.schema, n, x) for n, x in (known["space"] or given).items()
        }
        if options.trials and not space:
            choices = Choices(task.settings | agent.settings, (), [{}])
            plan = planner.plan(choices, planner.configure(choices, {}))
            space = spaces.of_agent(plan)
            known["fixed"] = sorted(space.keys() - spaces.default(plan).keys())
        fixed = known.get("fixed", ())
        known["space"] = {n: d.values if d.kind == "choice" else str(d) for n, d in space.items()}
        known["candidates"] = _candidates(
            space, fixed, known["candidates"], options.trials, options.search_seed
        )
        chosen = agent.entry.values.items()
        return {
            "name": agent.name,
            "agent": agent.rule.name,
            "settings": agent.settings,
            "options": {
                n: x if isinstance(x, str) else "our own" for n, x in chosen if n in OF_AGENTS
            },
            "space": {
                name: str(dimension) for name, dimension in space.items() if name not in fixed
            },
            "candidates": known["candidates"][: options.trials],
        }

    def _row(self, agent: AgentEntry, job_trainer: JobTrainer, raw: Mapping[str, Any]) -> Row:
        """Checks a configuration, and leaves out its defaults and what has no effect here."""
        plan = job_trainer.plan(FINAL, [files.plain(dict(raw))], range(1))
        used = {name: v for name, v in plan.choices.rows[0].items() if plan.uses(0, name)}
        self._in_use |= {(agent.name, name) for name in used}
        defaults = job_trainer.spec.defaults
        return {n: v for n, v in files.plain(used).items() if n not in defaults or v != defaults[n]}

    def _folder(
        self, agent: AgentEntry, task: TaskEntry, options: RunOptions, **values: Any
    ) -> str:
        declared = RunOptions.describe()
        names = {*RunOptions.names(stored=True, resumable=False), "steps"} - {*_NO_EFFECT}
        values = {n: v for n in names if (v := getattr(options, n)) != declared[n].default} | values
        values |= {"agent": agent.identity, "env": task.factory.name, "settings": task.settings}
        if options.split == "data":
            values["replicas"] = options.devices or len(options.learner_devices or ())
            if not values["replicas"]:
                raise InputError(
                    "With split = data, results depend on the devices. Give devices = N."
                )
        digest = schema.fingerprint(entries.identity(task.entry, task.name, **values))
        words = (name.rpartition(":")[2][-40:] for name in (agent.rule.name, task.factory.name))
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
        # Data is known by its contents, wherever it is.
        dataset = job_trainer.dataset_digest(files.plain(agent.settings))
        folder = self._folder(
            agent, task, job_trainer.planner.options, preset=options.preset, dataset=dataset
        )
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
        now = {"code": _code(options), "dataset": dataset}
        known = self.known[folder] = self.known.get(folder, files.plain(new)) | now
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
        measure, metrics = self.design.options.measure, plan.groups[0].metrics
        if measure != "final" and objectives.column(measure)[0] not in metrics:
            raise InputError(
                f"measure is {measure}, and the task reports {', '.join(metrics) or 'no metric'}. "
                'Ask the env for it, as in episode_metrics = ["NAME"].'
            )
        trainer.check_listeners(options)
        is_held_out = task.entry.values.get("held_out", False)
        every = job_trainer.planner.options.eval_every
        self.jobs.append(Job(agent.name, task.name, folder, untuned, rows, is_held_out, every))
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
        with mistakes.at(""):
            if old != new and any(part["step"] for group in groups for part in group["progress"]):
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
    planning, described = (
        _Planning(design, saved.get("known", {}), keep_runs),
        list[dict[str, Any]](),
    )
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
            {
                "name": t.name,
                "env": t.factory.name,
                "settings": t.settings,
                "bounds": bounds.get(t.name),
            }
            for t in tasks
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
