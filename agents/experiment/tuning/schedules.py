"""The re-test of population-based training, which finds policies and schedules."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shoal.agents.experiment.common import files
from shoal.agents.experiment.runners import evaluators, sources
from shoal.agents.experiment.runners.evaluators import Snapshot
from shoal.agents.experiment.storage import env_specs, policy_files
from shoal.agents.experiment.tuning import populations, records, retests
from shoal.agents.experiment.tuning.methods import BASELINE, Result
from shoal.agents.experiment.tuning.populations import Stretch
from shoal.agents.experiment.tuning.records import Journal
from shoal.agents.experiment.tuning.scoring import Scorer
from shoal.agents.experiment.tuning.setups import OF_RUNS, Setup
from shoal.agents.experiment.tuning.trials import Trial
from shoal.blocks import objectives


class _Tested(NamedTuple):
    """A finalist, its schedule's score on each new seed, and its policy's return and file."""

    finalist: Result
    schedule: list[Stretch]
    scores: Sequence[float]
    policy_return: float
    policy_file: bytes


def _best_policy(setup: Setup, number: int, trial: Trial) -> tuple[float, bytes]:
    """The return on new episodes of the policy of a trial's best seed, and that policy's file."""
    if not trial.paused:
        return -math.inf, b""
    plan, seed = setup.scorer.plan([trial.settings]), int(np.argmax(trial.scores))
    (group,), params = plan.groups, setup.scorer.params(trial, seed)
    protocol = dataclasses.replace(
        plan.protocol,
        eval_seed=setup.retest([])["eval_seed"],
        eval_episodes=plan.protocol.eval_episodes or 128,
    )
    entry = Snapshot(0, trial.steps, params, group.env)
    player = sources.evaluator(group.agent, entry, 1, protocol, plan.devices, setup.scorer.say)
    ((_, episodes),) = player.evaluate([entry])
    description = {name: setup.described[name] for name in ("agent", "env", "own_parts")} | {
        **{"run": number, "seed": plan.seed(seed), "step": trial.steps},
        "settings": plan.configurations[0].values,
        "spec": env_specs.spec_to_json(group.env.spec),
        "jax_modes": setup.jax_modes,
    }
    score = objectives.or_last(np.float64(evaluators.mean(episodes.returns)))
    return float(score), policy_files.encode_policy(description, params)


def _follow(
    setup: Setup, journal: Journal, again: Scorer, finalists: Sequence[Result]
) -> list[_Tested]:
    """Follows each finalist's schedule from the start, with the seeds of `again`."""
    lines = [populations.schedule(journal.batches, one.trial) for one in finalists]
    trials = list[Any]({} for _ in finalists)
    for stretches in zip(*lines, strict=True):
        changed = [
            trial.with_settings(one.settings) if trial else one.settings
            for trial, one in zip(trials, stretches, strict=True)
        ]
        trials = list(again(changed, stretches[0].stop))
        journal.tidy(also=trials)
    return [
        _Tested(one, line, trial.scores, *_best_policy(setup, one.trial, journal.trials[one.trial]))
        for one, line, trial in zip(finalists, lines, trials, strict=True)
    ]


def _baseline(setup: Setup, again: Scorer, finalist: Result) -> _Tested:
    """Its schedule is constant, and its policy comes from the search's seeds, as the others' do."""
    (trial,), (retested,) = setup.scorer([finalist.settings]), again([finalist.settings])
    schedule = [Stretch(0, trial.steps, BASELINE, finalist.settings)]
    policy = _best_policy(setup, BASELINE, trial)
    return _Tested(finalist._replace(score=trial.score), schedule, retested.scores, *policy)


def _write(journal: Journal, schedule: Sequence[Stretch], policy_file: bytes) -> None:
    files.replace(journal.path / records.POLICY, policy_file)
    stretches = (
        {"start": one.start, "stop": one.stop, "trial": one.trial, **one.settings}
        for one in schedule
    )
    journal.write_table(records.SCHEDULE, stretches)
    lineage = (
        {"trial": one.trial, "step": one.steps, "parent": one.parent, "score": one.score}
        | one.settings
        for results in journal.batches
        for one in results
    )
    journal.write_table(records.LINEAGE, lineage)


def retest(
    setup: Setup, journal: Journal, finalists: Sequence[Result]
) -> tuple[list[dict[str, Any]], int]:
    """Tests the finalists, and writes the best policy, the winner's schedule and the lineage.

    The winner has the best policy, among the baseline and those whose schedules beat it.

    Returns:
      The rows of finalists.csv, the winner's first; and the trial whose settings best.flags gets.
      That is the baseline unless the winner's last settings beat it when they are held fixed.
    """
    fresh = setup.retest([])
    request = {name: fresh[name] for name in OF_RUNS} | {"settings": setup.arguments["settings"]}
    again = Scorer(**request, measure=setup.described["measure"])
    again.shelf, again.earlier, again.say = journal.shelf, setup.scorer.earlier, setup.scorer.say
    tested = _follow(setup, journal, again, [one for one in finalists if one.trial != BASELINE])
    baselines = [_baseline(setup, again, one) for one in finalists if one.trial == BASELINE]

    def loses(trial: int, scores: Sequence[float]) -> bool:
        return any(
            retests.rank(trial, scores) > retests.rank(BASELINE, b.scores) for b in baselines
        )

    ranked = sorted(
        [*tested, *baselines],
        key=lambda one: (
            loses(one.finalist.trial, one.scores),
            -one.policy_return,
            retests.rank(one.finalist.trial, one.scores),
        ),
    )
    _write(journal, ranked[0].schedule, max(ranked, key=lambda one: one.policy_return).policy_file)
    best, settings = ranked[0].finalist.trial, ranked[0].finalist.settings
    if baselines and best != BASELINE and loses(best, again([settings])[0].scores):
        best = BASELINE
    return [retests.row(one.finalist, one.scores, policy=one.policy_return) for one in ranked], best
