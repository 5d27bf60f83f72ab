"""A search's loop: ask the method, train the batch, record it, and tell the method."""

import math
import sys
import time
import warnings
from collections.abc import Sequence
from typing import Any

from shoal.agents.experiment.storage import schema
from shoal.agents.experiment.tuning import methods, optuna_method, populations, spaces
from shoal.agents.experiment.tuning.methods import Method, Proposal, Result
from shoal.agents.experiment.tuning.records import Journal
from shoal.agents.experiment.tuning.setups import Setup
from shoal.agents.experiment.tuning.trials import Trial
from shoal.blocks.errors import InputError


def _method(setup: Setup, journal: Journal) -> Method:
    chosen, storage = setup.arguments["method"], setup.arguments["storage"]
    if chosen == "tpe" or optuna_method.is_optunas(chosen):
        names = schema.fingerprint(setup.meaning_of_scores), journal.id
        return optuna_method.Study(setup.problem, chosen, storage, journal.path, names)
    if chosen == "pbt":
        budget = setup.example.groups[0].budget
        return populations.Population(setup.problem, budget, setup.described["pbt_rounds"])
    return (methods.BUILT_IN[chosen] if isinstance(chosen, str) else chosen)(setup.problem)


def _train(setup: Setup, journal: Journal, proposals: Sequence[Proposal]) -> dict[int, Trial]:
    """Each proposal's trial. One that cannot be trained is invalid, and stops nothing."""
    scorer, trials, by_steps = setup.scorer, {}, dict[int, dict[int, Any]]()
    if len({proposal.trial for proposal in proposals}) < len(proposals):
        raise InputError("The method proposed two trials with one number.")
    for number, raw, steps, parent in proposals:
        number, settings = int(number), setup.example.menu.values(raw)
        spaces.check_one_task(settings.keys() - setup.problem.space.keys())
        if number < 0:
            raise InputError(f"The method proposed trial {number}. Trials are numbered from 0.")
        before = journal.trials.get(number)
        if parent is not None:
            if parent not in journal.trials:
                raise InputError(f"The method gave trial {number} the unknown parent {parent}.")
            before = (before or journal.trials[parent]).with_agent_of(journal.trials[parent])
        if before and before.status != "paused":
            raise InputError(f"The method proposed trial {number} again, which is {before.status}.")
        try:
            plan = scorer.plan([settings])
            scorer.lay_out(plan, plan.groups[0])
        except InputError as error:
            warnings.warn(f"Trial {number} is invalid, and ranks last. {error}", stacklevel=4)
            trials[number] = Trial(settings, 0, "invalid", (-math.inf,))
            continue
        least = (before.steps if before else 0) + plan.groups[0].budget.steps_per_iteration
        steps = min(max(steps or plan.steps, least), plan.steps)
        trial = before.with_settings(settings) if before else settings
        by_steps.setdefault(steps, {})[number] = trial
    for steps, some in by_steps.items():
        trials |= zip(some, scorer(some.values(), steps), strict=True)
    return dict(sorted(trials.items()))


def explore(setup: Setup, journal: Journal, verbose: bool) -> list[Result]:
    """Runs the method to its end. Gives the trials that reached the end of the budget."""
    method, complete = _method(setup, journal), list[Result]()

    def tell(results: list[Result]) -> None:
        complete.extend(one for one in results if one.status == "ok" and math.isfinite(one.score))
        journal.prune(method.tell(results) or ())

    for results in journal.replay():
        tell(results)
    start, count = time.perf_counter(), setup.described["trials_at_once"]
    proposals = list(method.ask(count))
    if proposals or setup.scorer.keeps_ends:
        journal.shelf.check_present(journal.tickets())
    journal.tidy()
    while proposals:
        parents = {int(one.trial): one.parent for one in proposals}
        results = journal.add(
            _train(setup, journal, proposals), parents, time.perf_counter() - start
        )
        start = time.perf_counter()
        tell(results)
        journal.tidy()
        if verbose:
            best = max(results, key=lambda one: one.score)
            print(
                f"{len(journal.trials):,} of {setup.problem.trials:,} trials begun. The best of "
                f"this batch has {best.score:.5g} at step {best.steps:,}.",
                file=sys.stderr,
            )
        proposals = list(method.ask(count))
    journal.prune(list(journal.trials))
    journal.tidy()
    return method.finished() if isinstance(method, optuna_method.Study) else complete
