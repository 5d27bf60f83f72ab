"""A search's outer loop: ask the method, train the batch, record it, and tell the method."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from shoal.agents.experiment.common import console
from shoal.agents.experiment.config.callbacks import Callback
from shoal.agents.experiment.storage import schema
from shoal.agents.experiment.tuning import setups, spaces
from shoal.agents.experiment.tuning.methods import Method, Result, optuna_study, pbt, sampling
from shoal.agents.experiment.tuning.records import SearchRecord
from shoal.agents.experiment.tuning.setups import Setup
from shoal.agents.experiment.tuning.trials import Trial
from shoal.blocks.errors import InputError


def _method(setup: Setup, record: SearchRecord) -> Method:
    method, problem = setup.options.method, setup.problem
    if method == "tpe" or optuna_study.is_from_optuna(method):
        # What is set and also searched is for the baseline, and changes no trial's score.
        scoring = setups.scoring_arguments(setup.arguments)
        scoring["settings"] = setup.example.choices.fixed
        names = schema.fingerprint(scoring), str(record.id)
        return optuna_study.Study(problem, setup.options, record.path, *names)
    if method == "pbt":
        return pbt.Population(problem, setup.example.groups[0].budget, setup.options.pbt_rounds)
    return (sampling.METHODS[method] if isinstance(method, str) else method)(problem)


def _train(
    setup: Setup, record: SearchRecord, proposals: Sequence[Any], callbacks: Sequence[Callback]
) -> dict[int, Trial]:
    """Returns each proposal's trial. One that cannot be trained is invalid, and stops nothing."""
    trainer, trials, by_steps, checked = setup.trainer, {}, dict[int, dict[int, Any]](), {}
    if len({proposal.trial for proposal in proposals}) < len(proposals):
        raise InputError("The method proposed two trials with one number.")
    for number, raw, steps, parent in proposals:
        number, settings = int(number), setup.example.schema.values(raw)
        spaces.check_one_task(settings.keys() - setup.problem.space.keys())
        if number < 0:
            raise InputError(f"The method proposed trial {number}. Trials are numbered from 0.")
        before = record.trials.get(number)
        if parent is not None:
            if parent not in record.trials:
                raise InputError(f"The method gave trial {number} the unknown parent {parent}.")
            before = (before or record.trials[parent]).with_agent_of(record.trials[parent])
        if before and before.status != "paused":
            raise InputError(f"The method proposed trial {number} again, which is {before.status}.")
        try:
            budget = trainer.check(settings).budget
        except InputError as error:
            warnings.warn(f"Trial {number} is invalid, and ranks last. {error}", stacklevel=4)
            trials[number] = Trial(settings, 0, "invalid", (-math.inf,))
            continue
        least = (before.steps if before else 0) + budget.steps_per_iteration
        steps = min(max(steps or setup.problem.steps, least), setup.problem.steps)
        trial = before.with_settings(settings) if before else settings
        by_steps.setdefault(steps, {})[number] = trial
        checked[number] = settings, steps, parent
    record.begin_batch(checked)
    for steps, some in by_steps.items():
        trials |= trainer.train(some, steps, callbacks, record)
    return dict(sorted(trials.items()))


def explore(setup: Setup, record: SearchRecord, callbacks: Sequence[Callback]) -> list[Result]:
    """Runs the method to its end, and returns the trials that reached the end of the budget."""
    method, complete, count = _method(setup, record), list[Result](), setup.options.trials_at_once

    def tell(results: list[Result]) -> None:
        complete.extend(r for r in results if r.status == "ok" and math.isfinite(r.score))
        record.prune(method.tell(results) or ())

    for results in record.replay():
        tell(results)
    if (proposals := list(method.ask(count))) or setup.trainer.keeps_final_state:
        record.check_states()
    record.write_trials()
    while proposals:
        parents = {int(proposal.trial): proposal.parent for proposal in proposals}
        tell(results := record.end_batch(_train(setup, record, proposals, callbacks), parents))
        record.write_trials()
        if setup.trainer.verbose:
            best = max(results, key=lambda result: result.score)
            console.say(
                f"{len(record.trials):,} of {setup.problem.trials:,} trials begun. The best of "
                f"this batch has {best.score:.5g} at step {best.steps:,}."
            )
        proposals = list(method.ask(count))
    record.pending.clear()
    record.prune(list(record.trials))
    record.write_trials()
    return method.finished() if isinstance(method, optuna_study.Study) else complete
