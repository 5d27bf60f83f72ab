"""Optuna as a search method, asked for a batch at a time."""

import contextlib
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.tuning.methods import Problem, Proposal, Result
from shoal.agents.experiment.tuning.spaces import Dimension
from shoal.blocks.errors import InputError
from shoal.envs.catalog import is_from_package

FILE, STUDY = "optuna.db", "shoal"

_OBJECTIVE, _WORKER = "shoal_objective", "shoal_worker"


def check() -> None:
    """Raises `InputError` unless the extra is installed."""
    if importlib.util.find_spec("optuna") is None:
        raise InputError("The method tpe needs the optuna extra: pip install optuna")


def is_from_optuna(method: Any) -> bool:
    """Whether this is a sampler or a study, without importing Optuna."""
    return is_from_package("optuna", method)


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
def _open(method: Any, storage: str | None, root: Path) -> Any:
    import optuna
    import sqlalchemy

    if isinstance(method, optuna.Study):
        return method
    in_file = sqlalchemy.URL.create("sqlite", database=str(root.absolute() / FILE))
    sampler = None if method == "tpe" else method
    try:
        url = storage or in_file.render_as_string()
        options: Any = {"study_name": STUDY, "direction": "maximize", "load_if_exists": True}
        return optuna.create_study(storage=url, sampler=sampler, **options)
    except (ImportError, sqlalchemy.exc.SQLAlchemyError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise InputError(f"Optuna's storage cannot be opened: {cause}.") from None


class Study:
    """A study that other processes may be working on too. `trials` counts theirs as well."""

    def __init__(
        self,
        problem: Problem,
        method: Any,
        storage: str | None,
        root: Path,
        objective: str,
        worker: str,
    ) -> None:
        """Opens or makes the study of a `method`, which is `tpe`, a sampler or a study.

        It is in `storage`, or else in a file under `root`. `objective` is a digest of what a score
        means, and `worker` is the name of this directory's search.
        """
        self._problem, self._study = problem, _open(method, storage, root)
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

    def ask(self, count: int) -> list[Proposal]:
        import optuna

        trials = self._begun()
        running = [t for t in trials if t.state.name == "RUNNING"]
        # Any of this search's own were being trained when it was killed.
        if ours := [t for t in running if t.user_attrs.get(_WORKER) == self._worker]:
            return [Proposal(t.number, self._settings(t.params)) for t in ours[:count]]
        if self._is_seeded:
            seed = np.random.SeedSequence([self._problem.seed, len(trials)]).generate_state(1)[0]
            self._study.sampler = optuna.samplers.TPESampler(seed=int(seed), constant_liar=True)
        distributions = {name: _distribution(d) for name, d in self._problem.space.items()}
        proposals = []
        for _ in range(0 if self._is_exhausted else min(count, self._problem.trials - len(trials))):
            trial = self._study.ask(distributions)
            trial.set_user_attr(_WORKER, self._worker)
            proposals.append(Proposal(trial.number, self._settings(trial.params)))
        return proposals

    def tell(self, results: Sequence[Result]) -> None:
        """A diverged trial is complete, with the worst score, so that samplers learn from it."""
        import optuna

        trials = self._study.get_trials(deepcopy=False)
        with _quiet():
            for result in results:
                known = trials[result.trial] if result.trial < len(trials) else None
                if not known or known.user_attrs.get(_WORKER) != self._worker:
                    raise InputError(f"The study lacks this search's trial {result.trial}.")
                try:
                    self._study.tell(result.trial, result.score, skip_if_finished=True)
                except RuntimeError:
                    # A sampler that has used up its grid says so thus, once the trial is stored.
                    samplers = optuna.samplers.GridSampler, optuna.samplers.BruteForceSampler
                    if not isinstance(self._study.sampler, samplers):
                        raise
                    self._is_exhausted = True

    def finished(self) -> list[Result]:
        """Returns the finite trials of every process that has worked on the study."""
        return [
            Result(t.number, self._settings(t.params), self._problem.steps, "ok", t.value)
            for t in self._begun()
            if t.state.name == "COMPLETE" and np.isfinite(t.value)
        ]
