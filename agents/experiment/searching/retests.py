"""Testing a search's finalists again, on seeds and episodes that it never used."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shoal.agents.experiment import engines, evaluator, exporting, training
from shoal.agents.experiment.evaluator import Entry
from shoal.agents.experiment.searching import journals, populations
from shoal.agents.experiment.searching.journals import Journal
from shoal.agents.experiment.searching.methods import Result
from shoal.agents.experiment.searching.scoring import Scorer
from shoal.agents.experiment.searching.setups import OF_RUNS, Setup
from shoal.agents.experiment.searching.trials import Trial
from shoal.agents.experiment.storage import files, serialization
from shoal.blocks import objectives


def interval(scores: np.ndarray) -> dict[str, float]:
    """The mean over seeds as `retest`, and the ends of its 95% interval by Student's t."""
    from scipy import stats

    mean, half = float(scores.mean()), math.nan
    if math.isfinite(mean):
        half = float(stats.t.ppf(0.975, len(scores) - 1) * scores.std(ddof=1) / len(scores) ** 0.5)
    return {"retest": mean, "low": mean - half, "high": mean + half}


def _row(finalist: Result, found: dict[str, float]) -> dict[str, Any]:
    return {"trial": finalist.trial, "score": finalist.score, **found, **finalist.settings}


def of_settings(setup: Setup, path: Path, finalists: Sequence[Result]) -> list[dict[str, Any]]:
    """Trains each into a run directory. Gives the rows of finalists.csv, the winner's first."""
    request = setup.retest([one.settings for one in finalists])
    runs = training.train(**request, out=path / journals.RETEST, resume=True, verbose=False)
    scores = runs.table["eval_return"].to_numpy(float)
    if setup.described["measure"] == "area":
        curves = dict(list(runs.training.groupby("run")["return"]))
        each = (np.asarray(curves.get(run, [math.nan]), float) for run in runs.table["run"])
        scores = np.array([objectives.area(curve) for curve in each])
    scores = objectives.or_last(scores, (runs.table["status"] == "ok").to_numpy())
    rows = map(_row, finalists, map(interval, scores.reshape(len(finalists), -1)))
    return sorted(rows, key=lambda row: -row["retest"])


def _best_policy(setup: Setup, finalist: Result, trial: Trial, fresh: Any) -> tuple[float, bytes]:
    """The return on new episodes of the policy of a trial's best seed, and that policy's file."""
    plan, seed = setup.scorer.plan([trial.settings]), int(np.argmax(trial.scores))
    (group,), params = plan.groups, setup.scorer.params(trial, seed)
    protocol = dataclasses.replace(
        plan.protocol,
        eval_seed=fresh["eval_seed"],
        eval_episodes=plan.protocol.eval_episodes or 128,
    )
    entry = Entry(0, trial.steps, params, group.env)
    ((_, episodes),) = engines.evaluator(group.agent, entry, 1, protocol, plan.devices).play(
        [entry]
    )
    description = {name: setup.described[name] for name in ("agent", "env", "own_parts")} | {
        **{"run": finalist.trial, "seed": plan.seed(seed), "step": trial.steps},
        "settings": plan.configurations[0].values,
        "spec": serialization.spec_to_json(group.env.spec),
    }
    score = objectives.or_last(np.float64(evaluator.mean(episodes.returns)))
    return float(score), exporting.to_safetensors(description, params)


def of_schedules(
    setup: Setup, journal: Journal, finalists: Sequence[Result]
) -> list[dict[str, Any]]:
    """As `of_settings`, for population-based training, whose winner has the best policy.

    Each finalist's schedule is followed from the start with new seeds. The winner's policy and
    schedule are written, with the whole population's lineage.
    """
    fresh = setup.retest([])
    request = {name: fresh[name] for name in OF_RUNS} | {"settings": setup.arguments["settings"]}
    again = Scorer(**request, measure=setup.described["measure"])
    lines = [populations.schedule(journal.batches, one.trial) for one in finalists]
    again.shelf, trials = journal.shelf, list[Any]({} for _ in finalists)
    for stretches in zip(*lines, strict=True):
        changed = [
            trial.with_settings(one.settings) if trial else one.settings
            for trial, one in zip(trials, stretches, strict=True)
        ]
        trials = list(again(changed, stretches[0].stop))
        journal.tidy(also=trials)
    policies = [_best_policy(setup, one, journal.trials[one.trial], fresh) for one in finalists]
    rows = [
        _row(one, {"policy": policy[0], **interval(np.array(trial.scores))})
        for one, policy, trial in zip(finalists, policies, trials, strict=True)
    ]
    order = sorted(range(len(rows)), key=lambda i: -rows[i]["policy"])
    files.replace(journal.path / journals.POLICY, policies[order[0]][1])
    schedule = (
        {"start": one.start, "stop": one.stop, "trial": one.trial, **one.settings}
        for one in lines[order[0]]
    )
    journal.write_table(journals.SCHEDULE, schedule)
    lineage = (
        {"trial": one.trial, "step": one.steps, "parent": one.parent, "score": one.score}
        | one.settings
        for results in journal.batches
        for one in results
    )
    journal.write_table(journals.LINEAGE, lineage)
    return [rows[i] for i in order]
