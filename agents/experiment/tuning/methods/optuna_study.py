"""Optuna as a search method, asked for a batch at a time."""

import collections
import contextlib
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.config.search_options import SearchOptions
from shoal.agents.experiment.tuning.methods import Problem, Proposal, Result
from shoal.agents.experiment.tuning.spaces import Dimension
from shoal.blocks.errors import InputError
from shoal.envs.catalog import is_from_package

FILE, STUDY = "optuna.db", "shoal"
PRUNERS, DEFAULT_CHECKS = ("none", "median", "hyperband"), 8

_OBJECTIVE, _WORKER = "shoal_objective", "shoal_worker"


def check() -> None:
    """Raises `InputError` unless the extra is installed."""
    if importlib.util.find_spec("optuna") is None:
        raise InputError("The method tpe needs the optuna extra: pip install optuna")


def is_from_optuna(method: Any) -> bool:
    """Whether this is a sampler or a study, without importing Optuna."""
    return is_from_package("optuna", method)


def pruner_name(method: Any, pruner: Any) -> str:
    """Returns what a search stores for its pruner. Raises `InputError` if it cannot have that."""
    if isinstance(pruner, str):
        parsing.check_choice("pruner", pruner, PRUNERS)
    elif not (is_from_optuna(pruner) and hasattr(pruner, "prune")):
        raise InputError(
            f"pruner must be {', '.join(PRUNERS)} or an Optuna pruner, not {pruner!r}."
        )
    if pruner != "none" and (
        hasattr(method, "pruner") or not (method == "tpe" or is_from_optuna(method))
    ):
        raise InputError("pruner is for the method tpe or an Optuna sampler. A study has its own.")
    return pruner if isinstance(pruner, str) else f"python:{type(pruner).__name__}"


def num_checks(method: Any, pruner: Any, checks: int | None) -> int:
    """Returns how often a trial is paused for its pruner, which is never if there is none."""
    pruner = method.pruner if is_from_optuna(method) and hasattr(method, "pruner") else pruner
    if pruner != "none" and type(pruner).__name__ != "NopPruner":
        return DEFAULT_CHECKS if checks is None else checks
    if checks:
        raise InputError("pruner_checks would have no effect here. It needs a pruner.")
    return 0


def _pruner(pruner: Any, checks: int) -> Any:
    from optuna import pruners

    if pruner == "hyperband":
        return pruners.HyperbandPruner(min_resource=1, max_resource=checks + 1)
    return (
        {"none": pruners.NopPruner, "median": pruners.MedianPruner}[pruner]()
        if isinstance(pruner, str)
        else pruner
    )


def _stored(value: Any) -> Any:
    """Optuna's storage has no tuples."""
    return parsing.text(value) if isinstance(value, tuple) else value


def _distribution(dimension: Dimension) -> Any:
    from optuna import distributions

    if dimension.kind == "choice":
        return distributions.CategoricalDistribution([*map(_stored, dimension.values)])
    low, high = dimension.values
    if type(low) is int:
        return distributions.IntDistribution(low, high, log=dimension.kind == "log")
    return distributions.FloatDistribution(low, high, log=dimension.kind == "log")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    import optuna

    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


@_quiet()
def _open(method: Any, pruner: Any, storage: str | None, root: Path) -> Any:
    import optuna
    import sqlalchemy

    if isinstance(method, optuna.Study):
        return method
    in_file = sqlalchemy.URL.create("sqlite", database=str(root.absolute() / FILE))
    sampler = None if method == "tpe" else method
    try:
        url = storage or in_file.render_as_string()
        options: Any = {"study_name": STUDY, "direction": "maximize", "load_if_exists": True}
        return optuna.create_study(storage=url, sampler=sampler, pruner=pruner, **options)
    except (ImportError, sqlalchemy.exc.SQLAlchemyError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise InputError(f"Optuna's storage cannot be opened: {cause}.") from None


class Study:
    """A study that other processes may be working on too. `trials` counts theirs as well.

    With a pruner, a batch's trials pause together at each check, and those that are kept resume
    together. The pruner's `step` is the number of the check, from 1.
    """

    def __init__(
        self,
        problem: Problem,
        options: SearchOptions,
        root: Path,
        objective: str,
        worker: str,
    ) -> None:
        """Opens or makes the study of the options' `method`: `tpe`, a sampler or a study.

        It is in their `storage`, or else in a file under `root`. `objective` is a digest of what a
        score means, and `worker` is the name of this directory's search.
        """
        method, storage = options.method, options.storage
        self._checks = num_checks(method, options.pruner, options.pruner_checks)
        self._results = collections.Counter[int]()  # How many it has been told of each trial.
        self._problem = problem
        self._study = _open(method, _pruner(options.pruner, self._checks), storage, root)
        # Processes that shared a seed would all begin with the same trials.
        self._is_seeded = method == "tpe" and storage is None
        self._worker = worker
        if [direction.name for direction in self._study.directions] != ["MAXIMIZE"]:
            raise InputError('A higher score is better, so the study needs direction="maximize".')
        if self._study.user_attrs.get(_OBJECTIVE, objective) != objective:
            raise InputError(
                "That study has trials of another agent, env, budget or space, whose scores cannot "
                "be compared with these. Use another."
            )
        self._study.set_user_attr(_OBJECTIVE, objective)
        self._is_exhausted = False
        if self._begun() and not self._is_seeded:
            self._study.sampler.reseed_rng()  # Or a seeded one would repeat its first trials.
        if self._study is not method and storage is None:
            for t in self._study.get_trials(deepcopy=False):
                # It was being asked for when the search was killed.
                if t.state.name == "RUNNING" and _WORKER not in t.user_attrs:
                    self._study.tell(t.number, state=type(t.state).FAIL)

    def _begun(self) -> list[Any]:
        """The trials that this or another of Shoal's searches has begun."""
        trials = self._study.get_trials(deepcopy=False)
        return [t for t in trials if _WORKER in t.user_attrs and t.state.name != "FAIL"]

    def _settings(self, params: dict[str, Any]) -> dict[str, Any]:
        space = self._problem.space
        return {
            name: next((v for v in dimension.values if _stored(v) == params[name]), params[name])
            for name, dimension in space.items()
        }

    def _proposal(self, number: int, params: dict[str, Any]) -> Proposal:
        steps, warmup, check = (
            self._problem.steps,
            self._problem.warmup_steps,
            self._results[number] + 1,
        )
        pause = warmup + (steps - warmup) * check // (self._checks + 1)
        return Proposal(number, self._settings(params), pause if check <= self._checks else None)

    def ask(self, count: int) -> list[Proposal]:
        import optuna

        trials = self._begun()
        running = [t for t in trials if t.state.name == "RUNNING"]
        # Any of this search's own are paused, or were being trained when it was killed.
        if ours := [t for t in running if t.user_attrs.get(_WORKER) == self._worker]:
            return [self._proposal(t.number, t.params) for t in ours[:count]]
        if self._is_seeded:
            seed = np.random.SeedSequence([self._problem.seed, len(trials)]).generate_state(1)[0]
            self._study.sampler = optuna.samplers.TPESampler(seed=int(seed), constant_liar=True)
        distributions = {name: _distribution(d) for name, d in self._problem.space.items()}
        proposals = []
        for _ in range(0 if self._is_exhausted else min(count, self._problem.trials - len(trials))):
            trial = self._study.ask(distributions)
            trial.set_user_attr(_WORKER, self._worker)
            proposals.append(self._proposal(trial.number, trial.params))
        return proposals

    def _end(self, number: int, **outcome: Any) -> None:
        import optuna

        try:
            self._study.tell(number, **outcome, skip_if_finished=True)
        except RuntimeError:
            # A sampler that has used up its grid says so thus, once the trial is stored.
            samplers = optuna.samplers.GridSampler, optuna.samplers.BruteForceSampler
            if not isinstance(self._study.sampler, samplers):
                raise
            self._is_exhausted = True

    @_quiet()
    def tell(self, results: Sequence[Result]) -> list[int]:
        """A diverged trial is complete, with the worst score, so that samplers learn from it."""
        import optuna

        trials, undecided, pruned = self._study.get_trials(deepcopy=False), [], []
        # The best come first, so that a pruner that decides on arrival knows them for the rest.
        for result in sorted(results, key=lambda result: -result.score if self._checks else 0):
            known = trials[result.trial] if result.trial < len(trials) else None
            if not known or known.user_attrs.get(_WORKER) != self._worker:
                raise InputError(f"The study lacks this search's trial {result.trial}.")
            self._results[result.trial] += 1
            check, reported = self._results[result.trial], known.last_step or 0
            if result.status != "paused":
                self._end(result.trial, values=result.score)
            elif known.state.name == "PRUNED" and check >= reported:
                pruned.append(result.trial)
            elif known.state.name == "RUNNING" and check >= reported:  # Else it is being replayed.
                # Optuna has no public way to take up a running trial in another process.
                undecided.append(trial := optuna.Trial(self._study, known._trial_id))
                if check > reported:
                    trial.report(result.score, check)
        for trial in (trial for trial in undecided if trial.should_prune()):
            self._end(trial.number, state=optuna.trial.TrialState.PRUNED)
            pruned.append(trial.number)
        return pruned

    def finished(self) -> list[Result]:
        """Returns the finite trials of every process that has worked on the study."""
        return [
            Result(t.number, self._settings(t.params), self._problem.steps, "ok", t.value)
            for t in self._begun()
            if t.state.name == "COMPLETE" and np.isfinite(t.value)
        ]
