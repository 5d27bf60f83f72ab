"""Testing a search's finalists again, on seeds and episodes that it never used."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shoal.agents.experiment.common import console, files
from shoal.agents.experiment.config.run_options import RunOptions
from shoal.agents.experiment.results import ranking
from shoal.agents.experiment.results.runs import measured
from shoal.agents.experiment.runners import evaluators, sources
from shoal.agents.experiment.storage import env_specs, manifests, policy_files
from shoal.agents.experiment.training import api as training
from shoal.agents.experiment.tuning import records
from shoal.agents.experiment.tuning.methods import BASELINE, Result, pbt
from shoal.agents.experiment.tuning.records import SearchRecord
from shoal.agents.experiment.tuning.setups import Setup
from shoal.agents.experiment.tuning.trainer import TrialTrainer
from shoal.agents.experiment.tuning.trials import Trial
from shoal.blocks import objectives


def interval(scores: np.ndarray) -> dict[str, float]:
    """Returns the IQM over seeds as `retest`, and the `low` and `high` ends of its 95% interval.

    That is Student's t interval for a trimmed mean, with the winsorised variance, as in "The
    two-sample trimmed t for unequal population variances" (Yuen, 1974). With up to three seeds
    nothing is trimmed, and it is the usual interval of the mean. Seeds that score alike do not
    show that the next one would, so the ends are then NaN.
    """
    from scipy import stats

    iqm, half, cut = ranking.score(scores), math.nan, len(scores) // 4
    middle = np.sort(scores)[cut : len(scores) - cut]
    if math.isfinite(iqm) and middle[0] < middle[-1]:
        squares = len(scores) * np.pad(middle, cut, "edge").var()
        error = math.sqrt(squares / (len(middle) * (len(middle) - 1)))
        half = float(stats.t.ppf(0.975, len(middle) - 1)) * error
    return {"retest": iqm, "low": iqm - half, "high": iqm + half}


def rank(trial: int, scores: Sequence[float]) -> Any:
    """A key that sorts finalists best first, as a report would. The baseline wins a tie."""
    return ranking.sort_key(scores), trial != BASELINE


def _row(finalist: Result, scores: Sequence[float], **more: float) -> dict[str, Any]:
    seeds = np.asarray(scores)
    found = interval(seeds) | {"mean": float(seeds.mean()), "diverged": int(np.isinf(seeds).sum())}
    return {"trial": finalist.trial, "score": finalist.score, **more, **found, **finalist.settings}


def retest_settings(setup: Setup, record: SearchRecord) -> tuple[list[dict[str, Any]], int]:
    """Trains the finalists into a run directory.

    Returns:
      The rows of finalists.csv, the winner's first; and the trial whose settings best.flags gets.
    """
    finalists, out = record.finalists(), record.path / records.RETEST
    given = {name: v for name, v in vars(setup.retest_options).items() if v is not None}
    del given["settings"]
    # One that has begun has its own settings, with the defaults that it began with.
    if not (out / manifests.NAME).exists():
        given["configs"] = [setup.in_use(finalist.settings) for finalist in finalists]
    runs = training.execute(given, out, True, None, False)
    scores = measured(runs, setup.options.measure).table["eval_return"].to_numpy(float)
    if setup.options.measure == "area":
        by_run = dict(list(runs.training.groupby("run")["return"]))
        curves = (np.asarray(by_run.get(run, [math.nan]), float) for run in runs.table["run"])
        scores = np.array([objectives.area(curve) for curve in curves])
    scores = objectives.or_last(scores, (runs.table["status"] == "ok").to_numpy())
    pairs = zip(finalists, scores.reshape(len(finalists), -1), strict=True)
    rows = [_row(*pair) for pair in sorted(pairs, key=lambda pair: rank(pair[0].trial, pair[1]))]
    return rows, rows[0]["trial"]


class _Tested(NamedTuple):
    """A finalist, its schedule's score on each new seed, and its policy's return and file."""

    finalist: Result
    schedule: list[pbt.Round]
    scores: Sequence[float]
    policy_return: float
    policy_file: bytes


def _best_policy(setup: Setup, number: int, trial: Trial) -> tuple[float, bytes]:
    """Returns the score on new episodes of a trial's best seed, and its policy's file."""
    if not trial.paused:
        return -math.inf, b""
    plan, seed = setup.trainer.plan([trial.settings]), int(np.argmax(trial.scores))
    (group,), params = plan.groups, setup.trainer.policy_params(trial, seed)
    options = setup.retest_options
    count = options.eval_episodes or RunOptions.eval_episodes
    options = dataclasses.replace(options, eval_episodes=count)
    snapshot = evaluators.Snapshot(0, trial.steps, params, group.env)
    say = console.say if setup.trainer.verbose else None
    evaluator = sources.evaluator(group.agent, snapshot, 1, options, plan.devices, say)
    ((_, episodes),) = evaluator.evaluate([snapshot])
    description = {name: setup.arguments[name] for name in ("agent", "env", "own_parts")} | {
        **{"run": number, "seed": plan.seed(seed), "step": trial.steps},
        "settings": plan.configurations[0].values,
        "spec": env_specs.spec_to_json(group.env.spec),
        "jax_modes": setup.jax_modes,
    }
    score = objectives.or_last(
        np.float64(evaluators.mean(objectives.measured(setup.options.measure, episodes)))
    )
    return float(score), policy_files.encode_policy(description, params)


def _test_schedules(setup: Setup, record: SearchRecord, retester: TrialTrainer) -> list[_Tested]:
    """Follows each finalist's schedule from the start, with the seeds of `retester`."""
    finalists = {result.trial: result for result in record.finalists()}
    baseline = finalists.pop(BASELINE, None)
    schedules = {number: pbt.schedule(record.batches, number) for number in finalists}
    trials: dict[int, Trial] = {}
    for rounds in zip(*schedules.values(), strict=True):
        changed = {
            number: trials[number].with_settings(part.settings) if trials else part.settings
            for number, part in zip(schedules, rounds, strict=True)
        }
        trials = retester.train(changed, rounds[0].stop)
        record.delete_unused_states(trials.values())
    tested = [
        _Tested(finalist, schedules[n], trials[n].scores, *_best_policy(setup, n, record.trials[n]))
        for n, finalist in finalists.items()
    ]
    if baseline:  # Its policy comes from the search's seeds, as the others' do.
        trial, retested = (t.train({0: baseline.settings})[0] for t in (setup.trainer, retester))
        constant = [pbt.Round(0, trial.steps, BASELINE, baseline.settings)]
        policy = _best_policy(setup, BASELINE, trial)
        scored = baseline._replace(score=trial.score)
        tested += [_Tested(scored, constant, retested.scores, *policy)]
    return tested


def retest_schedules(setup: Setup, record: SearchRecord) -> tuple[list[dict[str, Any]], int]:
    """As `retest_settings`, for `pbt`. It writes the best policy, the schedule and the lineage.

    The winner has the best policy, among the baseline and those whose schedules beat it. The
    baseline's settings are kept unless the winner's last ones beat them when they are held fixed.
    """
    trainer = setup.trainer
    planner = trainer.planner.with_options(**vars(setup.retest_options))
    retester = TrialTrainer(planner, trainer.measure)
    retester.store, retester.defaults, retester.verbose = (
        trainer.store,
        trainer.defaults,
        trainer.verbose,
    )
    tested = _test_schedules(setup, record, retester)
    baseline = [rank(BASELINE, t.scores) for t in tested if t.finalist.trial == BASELINE]

    def order(candidate: _Tested) -> Any:
        key = rank(candidate.finalist.trial, candidate.scores)
        return any(key > other for other in baseline), -candidate.policy_return, key

    winner, *_ = tested = sorted(tested, key=order)
    policy_file = max(tested, key=lambda candidate: candidate.policy_return).policy_file
    files.replace(record.path / records.POLICY, policy_file)
    rounds = (dict(zip(r._fields[:3], r, strict=False)) | r.settings for r in winner.schedule)
    record.write_table(records.SCHEDULE, rounds)
    lineage = (
        {"trial": r.trial, "step": r.steps, "parent": r.parent, "score": r.score, **r.settings}
        for results in record.batches
        for r in results
    )
    record.write_table(records.LINEAGE, lineage)
    best = winner.finalist.trial
    if baseline and best != BASELINE:
        fixed = retester.train({0: winner.finalist.settings})[0]
        best = BASELINE if rank(best, fixed.scores) > baseline[0] else best
    return [_row(t.finalist, t.scores, policy=t.policy_return) for t in tested], best
