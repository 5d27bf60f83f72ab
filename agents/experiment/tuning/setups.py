"""From the options of `search`, and any that were stored, to a search that has been checked."""

import dataclasses
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shoal.agents.experiment.common import files, jax_modes, parsing
from shoal.agents.experiment.config.options import AFFECT_RESULTS
from shoal.agents.experiment.config.planning import Plan, Planner
from shoal.agents.experiment.config.run_options import LABELS, RunOptions
from shoal.agents.experiment.config.search_options import SearchOptions
from shoal.agents.experiment.storage import manifests, migrations
from shoal.agents.experiment.training import resuming
from shoal.agents.experiment.tuning import methods, spaces
from shoal.agents.experiment.tuning.methods import optuna_study, sampling
from shoal.agents.experiment.tuning.trainer import TrialTrainer
from shoal.blocks import objectives
from shoal.blocks.errors import InputError

_POINTS_TRIED = 64
_EPISODES_BETWEEN_PAUSES = 4


def scoring_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of a search's stored arguments that decide whether scores can be compared.

    Newer options are left out at their former values, so that stored studies keep their digests.
    """
    names = (*RunOptions.names(*AFFECT_RESULTS, stored=True), "own_parts", "settings", "tuned")
    former = migrations.former_search_options().items()
    kept = (n for n in (*names, "measure", "space") if (n, arguments[n]) not in former)
    is_metric = arguments["measure"] not in objectives.MEASURES
    found = {name: arguments[name] for name in (*kept, *["episode_metrics"] * is_metric)}
    if inputs := arguments.get("inputs"):  # Data is known by its contents, wherever it is.
        found |= {name: None for name in ("dataset", "init_from") if name in found} | inputs
    return found


@dataclasses.dataclass(frozen=True)
class Setup:
    """A search that is ready to run."""

    options: SearchOptions  # Its own options.
    run_options: RunOptions  # Those of its runs, without the `settings` that are searched.
    # Both, as they are stored, with the preset and the defaults that it began with.
    arguments: dict[str, Any]
    trainer: TrialTrainer  # What trains its trials.
    problem: methods.Problem  # What its method is made from.
    example: Plan  # The plan of one trial.
    jax_modes: dict[str, Any]  # Those under which it trains.
    # The settings whose preset or default has changed since it began, as they were.
    outdated: dict[str, Any]

    def in_use(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a trial's settings and those of all trials, except any that have no effect."""
        plan = self.trainer.plan([settings])
        chosen = self.outdated | plan.choices.fixed | plan.choices.rows[0]
        return {name: value for name, value in chosen.items() if plan.uses(0, name)}

    def baseline(self) -> dict[str, Any] | None:
        """Returns the searched settings' values with no search, unless they cannot be trained."""
        schema, stored = self.example.schema, self.arguments
        baseline = {name: setting.default for name, setting in schema.settings.items()}
        baseline |= stored["defaults"] | stored["tuned"] | stored["settings"]
        try:
            settings = schema.values({name: baseline[name] for name in self.problem.space})
            self.trainer.check(settings)
        except InputError as error:
            warnings.warn(
                f"Your settings cannot be trained without the search's, so no baseline is among "
                f"the finalists. {error}",
                stacklevel=5,
            )
            return None
        return settings

    @property
    def retest_options(self) -> RunOptions:
        """The re-test's options, with seeds and episodes that no trial has used."""
        run = self.run_options
        first_seed, eval_seed = run.first_seed + run.seeds, (run.eval_seed + 1) % 2**32
        seeds = self.options.retest_seeds
        return dataclasses.replace(run, seeds=seeds, first_seed=first_seed, eval_seed=eval_seed)

    def train_arguments(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns plain arguments of `train`, with seeds and episodes that no trial has had."""
        retest, stored, declared = self.retest_options, self.arguments, RunOptions.describe()
        found = {name: stored[name] for name in ("agent", "env", "steps", "preset")}
        found["first_seed"] = retest.first_seed + retest.seeds
        found["eval_seed"] = (retest.eval_seed + 1) % 2**32
        for name in (*RunOptions.names(*AFFECT_RESULTS, stored=True), "episode_metrics", *LABELS):
            # How many seeds to train, and whether to evaluate at all, are for the user to say.
            if name not in (*found, "seeds") and stored[name] not in (0, declared[name].default):
                found[name] = stored[name]
        in_use = self.in_use(settings).items()
        return found | {"settings": {name: v for name, v in in_use if v is not None}}


def _example(trainer: TrialTrainer, space: spaces.Space) -> Plan:
    """Plans some point of the space. Not every point need have settings that go together."""
    errors = []
    for shares in np.random.default_rng(0).random((_POINTS_TRIED, len(space))):
        try:
            plan = trainer.plan([point := spaces.point(space, shares)])
            if plan.options.init_from or plan.options.dataset:
                trainer.check(point)
            return plan
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _method_name(method: Any, storage: str | None) -> str:
    if isinstance(method, str):
        parsing.check_choice("method", method, (*sampling.METHODS, "tpe", "pbt"))
    elif not (callable(method) or optuna_study.is_from_optuna(method)):
        raise InputError(
            "method must be a name, an Optuna sampler or study, or a class that is made from a "
            f"Problem and has ask and tell. It is {method!r}."
        )
    if method == "tpe":
        optuna_study.check()
    elif storage and not optuna_study.is_from_optuna(method):
        raise InputError("storage is Optuna's. It needs the method tpe, or an Optuna sampler.")
    name = getattr(method, "__name__", type(method).__name__)
    return method if isinstance(method, str) else f"python:{name}"


def _check_pauses(setup: Setup, method: str) -> None:
    """Checks that the trials can be paused, as `pbt`, `halving` and pruners do."""
    example, group = setup.example, setup.example.groups[0]
    traced = vars(example.configurations[0].hypers)
    for name in setup.problem.space.keys() - traced.keys() if method == "pbt" else ():
        raise InputError(
            f"pbt changes settings while runs train, and {name} cannot change then. Set it, or "
            f"use another method. pbt can search {', '.join(traced)}."
        )
    source = setup.trainer.lay_out(example).program.source
    options = setup.options
    checks = optuna_study.num_checks(options.method, options.pruner, options.pruner_checks)
    parts = {"pbt": options.pbt_rounds, "halving": sampling.FIRST_RUNG}.get(method, checks + 1)
    steps = example.options.steps // parts // group.config.num_envs
    limit = group.env.spec.time_limit
    are_short = limit is None or steps < _EPISODES_BETWEEN_PAUSES * limit
    if parts > 1 and are_short and not source.saves_envs:
        warnings.warn(
            f"{method} pauses trials after about {steps:,} steps of each env, and a simulator then "
            "starts new episodes. Unless episodes are much shorter than that, their ends are "
            "seldom trained on or scored. Use more steps, or another method.",
            stacklevel=5,
        )


def _outdated(trainer: TrialTrainer, example: Plan) -> dict[str, Any]:
    """Returns the settings to which a stored search gives other values than a new one would."""
    schema, chosen = example.schema, {*example.choices.fixed, *example.choices.varying}
    today = schema.values(Planner(example.options, schema).preset)
    names = {*today, *example.preset, *(trainer.defaults or ())} - chosen
    values = {n: v for n, v in example.configurations[0].values.items() if n in names}
    return {n: v for n, v in values.items() if v != today.get(n, schema.settings[n].default)}


def _extended_from(trials: int, saved: Mapping[str, Any] | None) -> list[int]:
    """Returns the numbers of trials that a search has had before this one."""
    if saved is None or trials == saved["trials"]:
        return saved["extended_from"] if saved else []
    if trials < saved["trials"] or saved["method"] == "pbt":
        why = "A population cannot grow" if saved["method"] == "pbt" else "It can only be raised"
        raise InputError(
            f"That search has trials = {saved['trials']:,}, and this has {trials:,}. {why}."
        )
    return [*saved["extended_from"], saved["trials"]]


def _inputs(trainer: TrialTrainer, example: Plan, options: SearchOptions) -> dict[str, Any]:
    """Checks any dataset, and the parents of the trials' and the re-test's seeds."""
    run = example.options
    if example.schema.rule.is_offline and options.measure == "area":
        raise InputError("An offline agent has no training returns, so no area. Use measure=final.")
    seeds = range(run.first_seed, run.first_seed + run.seeds + options.retest_seeds)
    return trainer.lay_out(example).program.inputs(seeds)


def _setup(options: SearchOptions, planner: Planner, saved: Mapping[str, Any] | None) -> Setup:
    method, schema = _method_name(options.method, options.storage), planner.schema
    settings, searched = planner.options.settings or {}, options.space or {}
    fixed = {name: value for name, value in settings.items() if name not in searched}
    planner = planner.with_options(settings=fixed)
    trainer = TrialTrainer(planner, options.measure)
    trainer.keeps_final_state = method == "pbt"
    if saved:
        defaults = {name: v for name, v in saved["defaults"].items() if name not in saved["tuned"]}
        trainer.defaults = planner.changed_defaults(defaults)
    space = {name: spaces.parse(schema, name, raw) for name, raw in searched.items()}
    space = space or spaces.default(trainer.plan([{}]))
    try:
        spaces.check_one_task(space)
    except InputError as error:
        if saved is None:
            raise
        warnings.warn(
            f"The winner of this search may just have the easiest task. {error}", stacklevel=5
        )
    example = _example(trainer, space)
    defaults = files.plain({name: s.default for name, s in schema.rule.settings.items()})
    arguments = {
        **manifests.stored_options(dataclasses.replace(example, options=planner.options)),
        **{name: getattr(options, name) for name in SearchOptions.names(stored=True)},
        "method": method,
        "pruner": optuna_study.pruner_name(options.method, options.pruner),
        "extended_from": _extended_from(options.trials, saved),
        "space": {name: d.values if d.kind == "choice" else str(d) for name, d in space.items()},
        "settings": schema.values(settings),
        "tuned": example.preset,
        "defaults": defaults | (saved["defaults"] if saved else {}),
        "own_storage": bool(options.storage),
    }
    arguments["inputs"] = _inputs(trainer, example, options)
    steps, warmup = arguments["steps"], getattr(example.groups[0].config, "warmup_steps", 0)
    problem = methods.Problem(
        space, options.trials, steps, warmup, options.search_seed, tuple(arguments["extended_from"])
    )
    outdated, modes = _outdated(trainer, example), jax_modes.current()
    setup = Setup(options, planner.options, arguments, trainer, problem, example, modes, outdated)
    _check_pauses(setup, method)
    _ = setup.retest_options  # Raises `InputError` now if its seeds are out of range.
    return setup


def new(given: Mapping[str, Any]) -> Setup:
    """Checks the options of a new search. Nothing is trained or written."""
    return _setup(SearchOptions.select(given), Planner(RunOptions.select(given)), None)


def resumed(path: Path, saved: Mapping[str, Any], given: Mapping[str, Any]) -> Setup:
    """Returns a stored search. Raises `InputError` if `given` would make it another."""
    for name in ("method", "pruner"):
        if saved[name].startswith("python:") and name not in given:
            raise InputError(f"{path} was searched by your own {name}. Give it again, from Python.")
    if saved["own_storage"] and "storage" not in given:
        raise InputError(f"{path} was searched with a storage of your own. Give it again.")
    # The order of the space says which axis of the unit cube is whose.
    space = given.get("space") or saved["space"]
    space = {name: space[name] for name in saved["space"] if name in space} | dict(space)
    planner = resuming.planner(path, saved, {"settings": saved["settings"], **given}, searched=True)
    setup = _setup(SearchOptions.select({**saved, **given, "space": space}), planner, saved)
    fixed = (*SearchOptions.names(resumable=False), "settings", "own_storage")
    resuming.check_same(path, saved, {name: setup.arguments[name] for name in fixed}, searched=True)
    resuming.check_inputs(path, saved.get("inputs", {}), setup.arguments["inputs"])
    return setup
