"""Training trials in batches, pausing them, and going on with them."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from shoal.agents.experiment.common import parsing, pytrees, system
from shoal.agents.experiment.common.pytrees import Arrays
from shoal.agents.experiment.config import planning
from shoal.agents.experiment.config.planning import Group, Plan
from shoal.agents.experiment.runners import evaluators, memory_plan, sources
from shoal.agents.experiment.runners.evaluators import Evaluator, Snapshot
from shoal.agents.experiment.runners.programs import MAX_CHUNK, Program
from shoal.agents.experiment.training import api
from shoal.agents.experiment.tuning import shelves
from shoal.agents.experiment.tuning.trials import Paused, Trial, check_same
from shoal.blocks import objectives, parallel, pbt, schedules, trees
from shoal.blocks.errors import InputError
from shoal.blocks.loops import RunState
from shoal.blocks.types import PyTree

# Beside a paused run's state lies its mean return in each iteration so far.
_CURVE = "curve"


class _Batch(NamedTuple):
    """Trials, by their positions, that share a program and go from one iteration to another."""

    layout: memory_plan.Layout
    trials: list[int]
    start: int
    stop: int


class _Outcome(NamedTuple):
    score: float
    is_sound: bool
    iterations: int
    ticket: Any


class Scorer:
    """What does the work of an `Objective`, and of a search.

    Attributes:
      named: the agent's rule and the env's recipe.
      shelf: where the states of paused trials wait.
      keeps_ends: whether a trial keeps its state at the end of the budget too, for `params`.
      say: what is told how far a slow evaluation has got, or None.
      earlier: for a stored search, the `earlier` of `planning.plan`, with its preset and defaults.
    """

    def __init__(self, measure: str = "final", **arguments: Any) -> None:
        """The arguments are an `Objective`'s."""
        request = api.defaults() | arguments
        parsing.check_choice("measure", measure, objectives.MEASURES)
        parsing.count("eval_episodes", request["eval_episodes"], int(measure == "final"))
        self._measure, self._request = measure, request
        if system.processes() > 1:
            raise InputError("A search trains in one process. Several can share an Optuna storage.")
        self.named = planning.resolve(request["agent"], request["env"], request["devices"])
        self.shelf: shelves.Shelf = shelves.InMemory()
        self.keeps_ends = False
        self.say: Callable[[str], None] | None = None
        self.earlier: Mapping[str, Any] | None = None
        self._programs: dict[Any, Program] = {}
        self._evaluators: dict[Any, Evaluator] = {}

    def plan(self, rows: Sequence[Mapping[str, Any]]) -> Plan:
        """The runs of trials with these settings. Raises `InputError` if any cannot be trained."""
        request: dict[str, Any] = self._request | {"configs": rows}
        return planning.plan(**request, earlier=self.earlier, named=self.named, sampled=True)

    def __call__(
        self, trials: Iterable[Mapping[str, Any] | Trial], steps: int | float | str | None = None
    ) -> list[Trial]:
        """As `Objective.__call__`."""
        if not (given := list(trials)):
            return []
        plan = self.plan([one.settings if isinstance(one, Trial) else one for one in given])
        steps = plan.steps if steps is None else parsing.count("steps", steps, 1, plan.steps)
        found = {i: one for i, one in enumerate(given) if isinstance(one, Trial)}
        # Every refusal comes before any training.
        batches = [batch for one in plan.groups for batch in self._batches(plan, one, found, steps)]
        seeds = len(plan.seeds)
        for batch in batches:
            runs = [i * seeds + seed for i in batch.trials for seed in range(seeds)]
            paused = filter(None, (found[i].paused for i in batch.trials if i in found))
            tickets = [
                pair for one in paused for pair in itertools.zip_longest(one.tickets, one.donors)
            ]
            outcomes: list[_Outcome] = []
            for first in range(0, len(runs), batch.layout.wave):
                part = slice(first, first + batch.layout.wave)
                outcomes += self._train(batch, runs[part], tickets[part])
            for place, i in enumerate(batch.trials):
                found[i] = self._trial(batch, i, outcomes[place * seeds : (place + 1) * seeds])
        return [found[i] for i in range(len(given))]

    def _check_can_go_on(self, paused: Paused, plan: Plan, position: int) -> None:
        check_same(paused.scorer, self)
        before, now = plan.menu.values(paused.settings), plan.choices.rows[position]
        for name in (before.keys() | now.keys()) - vars(plan.configurations[0].hypers).keys():
            if before.get(name) != now.get(name):
                raise InputError(
                    f"{name} cannot change while a trial trains. Only the agent's traced "
                    "settings can."
                )

    def _batches(
        self, plan: Plan, group: Group, earlier: Mapping[int, Trial], steps: int
    ) -> Iterator[_Batch]:
        per_iteration = group.budget.steps_per_iteration
        if not (stop := steps // per_iteration):
            schedules.budget(steps, group.config)
        by_start: dict[int, list[int]] = {}
        for i in (run // len(plan.seeds) for run in group.runs[:: len(plan.seeds)]):
            if i not in earlier:
                by_start.setdefault(0, []).append(i)
            elif paused := earlier[i].paused:
                self._check_can_go_on(paused, plan, i)
                if (start := earlier[i].steps // per_iteration) < stop:
                    by_start.setdefault(start, []).append(i)
        for start, trials in by_start.items():
            yield _Batch(self.lay_out(plan, group), trials, start, stop)

    def lay_out(self, plan: Plan, group: Group) -> memory_plan.Layout:
        """How a group's runs are trained. Raises `InputError` if one does not fit in memory."""
        kind = planning.kind(group.config, group.env)
        known = self._programs.get(kind) or Program(plan, group, len(plan.devices))
        self._programs[kind] = known.for_runs(plan, group)
        layout = memory_plan.lay_out(
            self._programs[kind], memory_plan.limit(plan), len(plan.devices)
        )
        if plan.devices[0].platform != "cpu" or known.is_hosted:
            return layout
        # One run on each device serves batches of every size, and a call costs little here.
        devices = plan.devices[: layout.wave]
        return layout._replace(placement=parallel.place(len(devices), devices))

    def _train(self, batch: _Batch, runs: list[int], tickets: list[Any]) -> list[_Outcome]:
        program, before = batch.layout.program, []
        blank = program.first_memory

        def restored() -> Iterator[Arrays]:
            like = pytrees.by_name(jax.eval_shape(pytrees.without_keys, program.state))
            owns = self.shelf.get(own for own, _ in tickets)
            donors = self.shelf.get(donor for _, donor in tickets if donor)
            for run, state, (_, donor) in zip(runs, owns, tickets, strict=True):
                shapes = {name: x for name, x in state.items() if name != _CURVE}
                pytrees.check_shapes(shapes, like, (), Path("A paused trial's state"))
                if donor:
                    state = _inherit(program, state, next(donors), blank)
                before.append(state.pop(_CURVE))
                hypers = jax.tree.map(np.float32, program.plan.configuration(run).hypers)
                state.update(pytrees.by_name({"hypers": hypers}))
                yield state

        compiled = program.compile(batch.layout.placement)
        wave = sources.wave(program, compiled, runs, restored() if tickets else None)
        parts = [np.array(before, np.float32).reshape(len(runs), batch.start)]
        sound = np.ones(len(runs), bool)
        with contextlib.closing(wave):
            for start in range(batch.start, batch.stop, MAX_CHUNK):
                metrics = wave.advance(start, min(start + MAX_CHUNK, batch.stop))
                parts.append(metrics["return"])
                sound &= metrics["finite"].all(axis=1)
                if not sound.any():
                    break
        curves = np.concatenate(parts, axis=1)
        if self._measure == "area":
            scores = np.array([objectives.area(curve.astype(float)) for curve in curves])
        else:
            scores = self._evaluate(batch.layout, runs, wave.policies(batch.stop), sound)
        kept: Sequence[Any] = [None] * len(runs)
        if sound.any() and (self.keeps_ends or batch.stop < program.group.budget.iterations):
            states = zip(wave.states(), curves, strict=True)
            kept = self.shelf.put(state | {_CURVE: curve} for state, curve in states)
        each = zip(objectives.or_last(scores, sound).tolist(), sound, kept, strict=True)
        return [_Outcome(score, ok, curves.shape[1], ticket) for score, ok, ticket in each]

    def _evaluate(
        self, layout: memory_plan.Layout, runs: list[int], params: Iterable[Any], sound: np.ndarray
    ) -> np.ndarray:
        plan, group = layout.program.plan, layout.program.group
        key = planning.kind(group.config, group.env), layout.placement
        if key not in self._evaluators:
            like, size = Snapshot(0, 0, layout.program.params, group.env), layout.placement.num_runs
            self._evaluators[key] = sources.evaluator(
                group.agent, like, size, plan.protocol, plan.devices, self.say
            )
        entries = (
            Snapshot(i, 0, own, plan.configuration(runs[i]).env)
            for i, own in enumerate(params)
            if sound[i]
        )
        scores = np.full(len(runs), np.nan)
        for entry, episodes in self._evaluators[key].evaluate(entries):
            scores[entry.run] = evaluators.mean(episodes.returns)
        return scores

    def _trial(self, batch: _Batch, position: int, runs: list[_Outcome]) -> Trial:
        program = batch.layout.program
        settings, budget = dict(program.plan.choices.rows[position]), program.group.budget
        steps = max(run.iterations for run in runs) * budget.steps_per_iteration
        scores = tuple(run.score for run in runs)
        if not all(run.is_sound for run in runs):
            return Trial(settings, steps, "diverged", scores)
        paused = Paused(self, dict(settings), [run.ticket for run in runs])
        status = "ok" if batch.stop == budget.iterations else "paused"
        return Trial(settings, steps, status, scores, paused if runs[0].ticket else None)

    def params(self, trial: Trial, seed: int) -> PyTree:
        """The policy params of one run, by its place among the seeds, of a trial with its state."""
        if not trial.paused:
            raise InputError(f"A trial that is {trial.status} keeps no state.")
        plan = self.plan([trial.settings])
        program, budget = self.lay_out(plan, plan.groups[0]).program, plan.groups[0].budget
        (arrays,) = self.shelf.get([(trial.paused.donors or trial.paused.tickets)[seed]])
        state, clock = (
            _state(program, arrays),
            budget.clock(trial.steps // budget.steps_per_iteration),
        )

        def policy(state: RunState) -> PyTree:
            return program.group.agent.policy(state.agent, state.hypers, clock)

        def typed(like: Any, x: Any) -> Any:
            return jax.random.wrap_key_data(x, dtype=like.dtype) if trees.is_key(like) else x

        return jax.device_get(jax.jit(policy)(jax.tree.map(typed, program.state, state)))


def _state(program: Program, arrays: Arrays) -> RunState:
    """A run's state from its arrays, with the plain integers of each key."""
    leaves = [arrays[name] for name in pytrees.by_name(program.state)]
    return jax.tree.unflatten(jax.tree.structure(program.state), leaves)


def _inherit(program: Program, own: Arrays, parent: Arrays, blank: PyTree) -> Arrays:
    actor = program.group.agent.actor._replace(init=lambda: blank)
    child = pbt.inherit(_state(program, own), _state(program, parent), actor)
    return pytrees.by_name(child) | {_CURVE: parent[_CURVE]}
