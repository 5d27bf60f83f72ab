"""From the arguments of `search`, and any that were stored, to a search that has been checked."""

import dataclasses
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shoal.agents.experiment.common import files, jax_modes, parsing
from shoal.agents.experiment.config import planning, sweeps
from shoal.agents.experiment.config.options import Effect
from shoal.agents.experiment.config.planning import Plan
from shoal.agents.experiment.config.run_options import MAX_SEED, RunOptions
from shoal.agents.experiment.training import api, resuming
from shoal.agents.experiment.tuning import methods, optuna_method, spaces
from shoal.agents.experiment.tuning.scoring import Scorer
from shoal.blocks.errors import InputError
from shoal.blocks.types import HostEnv

# These are arguments of the objective and of the re-test; and the next are of the re-test alone.
OF_RUNS = (
    *("agent", "env", "steps", "seeds", "first_seed", "settings", "preset", "network", "optimizer"),
    *("eval_episodes", "eval_seed", "eval_actions", "eval_max_steps", "memory_limit", "devices"),
)
_OF_RETEST = ("log_every", "eval_every", "eval_when", "checkpoint_every", "tensorboard")
# What decides whether two scores can be compared.
OF_SCORES = (
    *("agent", "env", "own_parts", "steps", "seeds", "first_seed", "settings", "preset", "measure"),
    *("eval_episodes", "eval_seed", "eval_actions", "eval_max_steps", "space", "tuned"),
)
_OF_PLAY = ("eval_episodes", *RunOptions.names(Effect.SCORING))
_MAY_CHANGE = ("memory_limit", "checkpoint_every", "tensorboard", "trials_at_once")
_POINTS_TRIED = 64
_EPISODES_A_STRETCH = 4


@dataclasses.dataclass(frozen=True)
class Setup:
    """A search that is ready to run.

    Attributes:
      scorer: what trains its trials.
      problem: what its method is made from.
      arguments: all those of `search`, less the `settings` that are searched.
      described: those that are plain data, checked, as they are stored.
      example: the plan of one trial.
      jax_modes: those under which it trains.
      outdated: the settings whose preset or default has changed since it began, as they were.
    """

    scorer: Scorer
    problem: methods.Problem
    arguments: dict[str, Any]
    described: dict[str, Any]
    example: Plan
    jax_modes: dict[str, Any]
    outdated: dict[str, Any]

    @property
    def meaning_of_scores(self) -> Any:
        # What is set and also searched is for the baseline, and changes no trial's score.
        own = self.described | {"settings": self.example.choices.fixed}
        return {name: own[name] for name in OF_SCORES}

    def in_use(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """What is set for all trials and some searched settings, less those with no effect."""
        plan = self.scorer.plan([settings])
        chosen = self.outdated | plan.choices.fixed | plan.choices.rows[0]
        return {name: value for name, value in chosen.items() if plan.uses(0, name)}

    def baseline(self) -> dict[str, Any] | None:
        """The values that the searched settings have with no search, unless they cannot train."""
        menu = self.example.menu
        had = self.described["defaults"] | self.described["tuned"] | self.described["settings"]
        try:
            settings = menu.values(
                {name: had.get(name, menu.settings[name].default) for name in self.problem.space}
            )
            plan = self.scorer.plan([settings])
            self.scorer.lay_out(plan, plan.groups[0])
        except InputError as error:
            warnings.warn(
                f"Your settings cannot be trained without the search's, so no baseline is among "
                f"the finalists. {error}",
                stacklevel=5,
            )
            return None
        return settings

    def retest(self, finalists: list[Mapping[str, Any]]) -> dict[str, Any]:
        """The arguments of `train` for some trials, on seeds and episodes that none has had."""
        own = self.described
        return {name: self.arguments[name] for name in (*OF_RUNS, *_OF_RETEST)} | {
            "settings": None,
            "configs": [self.in_use(settings) for settings in finalists],
            "seeds": own["retest_seeds"],
            "first_seed": own["first_seed"] + own["seeds"],
            "eval_seed": (own["eval_seed"] + 1) % 2**32,
        }

    def after(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Plain arguments of `train`, on seeds and episodes that played no part in the search."""
        own, defaults = self.described, api.defaults()
        changed = {name: own[name] for name in _OF_PLAY if own[name] not in (0, defaults[name])}
        return {name: own[name] for name in ("agent", "env", "steps", "preset")} | {
            "first_seed": own["first_seed"] + own["seeds"] + own["retest_seeds"],
            "eval_seed": (own["eval_seed"] + 2) % 2**32,
            **changed,
            "settings": {n: v for n, v in self.in_use(settings).items() if v is not None},
        }


def _example(scorer: Scorer, space: spaces.Space) -> Plan:
    """The plan of some point of the space. Not every point need have settings that go together."""
    errors = []
    for shares in np.random.default_rng(0).random((_POINTS_TRIED, len(space))):
        try:
            return scorer.plan([spaces.point(space, shares)])
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _method_name(method: Any, storage: str | None) -> str:
    if isinstance(method, str):
        parsing.check_choice("method", method, (*methods.BUILT_IN, "tpe", "pbt"))
    elif not (callable(method) or optuna_method.is_optunas(method)):
        raise InputError(
            "method must be a name, an Optuna sampler or study, or a class that is made from a "
            f"Problem and has ask and tell. It is {method!r}."
        )
    if method == "tpe":
        optuna_method.check()
    elif storage and not optuna_method.is_optunas(method):
        raise InputError("storage is Optuna's. It needs the method tpe, or an Optuna sampler.")
    own = getattr(method, "__name__", type(method).__name__)
    return method if isinstance(method, str) else f"python:{own}"


def _warn_of_pauses(example: Plan, pauses: str, steps: int) -> None:
    """A simulator starts new episodes after each pause, so short stretches never see their ends."""
    group = example.groups[0]
    each, limit = steps // group.config.num_envs, group.env.spec.time_limit
    if isinstance(group.env, HostEnv) and (limit is None or each < _EPISODES_A_STRETCH * limit):
        warnings.warn(
            f"{pauses} pauses trials after about {each:,} steps of each env, and a simulator then "
            "starts new episodes. Unless episodes are much shorter than that, their ends are "
            "seldom trained on or scored. Use more steps, or another method.",
            stacklevel=5,
        )


def _keep_settings(scorer: Scorer, today: Plan, saved: Mapping[str, Any]) -> dict[str, Any]:
    """Gives a scorer a stored search's preset and defaults. Returns those that differ today."""
    defaults = {name: v for name, v in saved["defaults"].items() if name not in saved["tuned"]}
    scorer.earlier = {"tuned": saved["tuned"], "settings": defaults, "groups": []}
    (then,), (now,) = scorer.plan(today.choices.rows).configurations, today.configurations
    return {name: value for name, value in then.values.items() if value != now.values[name]}


def new(arguments: dict[str, Any], saved: Mapping[str, Any] | None = None) -> Setup:
    """Checks every argument of `search`. Nothing is trained or written.

    Args:
      arguments: all those of `search`.
      saved: the stored arguments, if this resumes a search. Its preset and defaults hold.
    """
    method = _method_name(arguments["method"], arguments["storage"])
    counts = {
        name: parsing.count(name, arguments[name], at_least, sweeps.MAX_RUNS)
        for name, at_least in {
            "trials": 1,
            "trials_at_once": 1,
            "finalists": 1,
            "retest_seeds": 2,
            "pbt_rounds": 1,
        }.items()
    }
    seed = parsing.count("search_seed", arguments["search_seed"], 0, MAX_SEED)
    settings, searched = arguments["settings"] or {}, arguments["space"] or {}
    arguments = arguments | {"settings": {n: v for n, v in settings.items() if n not in searched}}
    scorer = Scorer(**{name: arguments[name] for name in (*OF_RUNS, "measure")})
    menu = sweeps.Menu(*scorer.named)
    if searched:
        space = {name: spaces.parse(menu, name, raw) for name, raw in searched.items()}
    else:
        space = spaces.default(scorer.plan([{}]))
    try:
        spaces.check_one_task(space)
    except InputError as error:
        if saved is None:
            raise
        warnings.warn(
            f"The winner of this search may just have the easiest task. {error}", stacklevel=5
        )
    outdated = _keep_settings(scorer, _example(scorer, space), saved) if saved else {}
    example = _example(scorer, space)
    defaults = {name: setting.default for name, setting in example.rule.settings.items()}
    traced = vars(example.configurations[0].hypers)
    for name in space.keys() - traced.keys() if method == "pbt" else ():
        raise InputError(
            f"pbt changes settings while runs train, and {name} cannot change then. Set it, or "
            f"use another method. pbt can search {', '.join(traced)}."
        )
    scorer.keeps_ends = method == "pbt"
    described = {
        **{"agent": example.rule.name, "env": example.env_name, "own_parts": [*example.parts]},
        **{"steps": example.steps, "seeds": len(example.seeds), "first_seed": example.seeds.start},
        **{
            "preset": example.preset,
            "settings": menu.values(settings),
        },
        **{n: getattr(example.protocol, n) for n in RunOptions.names(evaluation=True)},
        **{"measure": arguments["measure"], "method": method, "search_seed": seed, **counts},
        "space": {n: one.values if one.kind == "choice" else str(one) for n, one in space.items()},
        "tuned": example.tuned,
        "defaults": files.plain(defaults) | (saved["defaults"] if saved else {}),
        # A database's URL may hold a password.
        "own_storage": bool(arguments["storage"]),
    }
    warmup = getattr(example.groups[0].config, "warmup_steps", 0)
    problem = methods.Problem(space, counts["trials"], example.steps, warmup, seed)
    stretches = {"pbt": counts["pbt_rounds"], "halving": methods.FIRST_RUNG}
    if stretches.get(method, 1) > 1:
        _warn_of_pauses(example, method, example.steps // stretches[method])
    setup = Setup(scorer, problem, arguments, described, example, jax_modes.current(), outdated)
    retest = planning.plan(**api.defaults() | setup.retest([example.choices.rows[0]]))
    described |= {name: getattr(retest, name) for name in (*_OF_RETEST, "memory_limit")}
    scorer.lay_out(example, example.groups[0])
    return setup


def resumed(path: Path, saved: Mapping[str, Any], given: Mapping[str, Any], defaults: Any) -> Setup:
    """The stored search. Raises `InputError` if `given` would make it another."""
    resuming.check_own_code(path, saved, given)
    if saved["method"].startswith("python:") and "method" not in given:
        raise InputError(f"{path} was searched by your own method. Give it again, from Python.")
    if saved["own_storage"] and "storage" not in given:
        raise InputError(f"{path} was searched with a storage of your own. Give it again.")
    if space := given.get("space"):  # Its order says which axis of the unit cube is whose.
        given = {
            **given,
            "space": {name: space[name] for name in saved["space"] if name in space} | space,
        }
    setup = new(
        defaults | {name: v for name, v in saved.items() if name in defaults} | given, saved
    )
    for name, now in files.plain(setup.described).items():
        if name not in (*_MAY_CHANGE, "defaults") and now != saved[name]:
            raise InputError(
                f"{path} was searched with {name} = {saved[name]}, and this has {now}. Only "
                f"devices, {', '.join(_MAY_CHANGE)} can change."
            )
    return setup
