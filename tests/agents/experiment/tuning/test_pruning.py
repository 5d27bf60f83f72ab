"""Extending a search, Optuna's pruners, and what the trials show. A run scores by its weight."""

from pathlib import Path

import numpy as np
import optuna
import pandas as pd
import pytest
from commands import LINEAR, LINEAR_FLAGS, contents, run, stop_at

from shoal.agents import experiment
from shoal.agents.experiment import InputError
from shoal.agents.experiment.tuning.analysis import importances

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take")

COMMON = LINEAR | {"steps": 36, "eval_episodes": 1, "verbose": False, "retest_seeds": 2}
COMMON |= {"space": {"weight": "uniform:1:2"}, "finalists": 1, "out": "out"}


def search(**options):
    return experiment.search(**COMMON | options)


@pytest.mark.slow
def test_more_trials_extend_a_finished_search_and_its_earlier_result_is_kept():
    search(trials=2)
    before, seen = contents("out/retest"), []
    assert run("search", "--out=out", "--resume", "--trials=5", *LINEAR_FLAGS) == 0
    at_once = search(trials=5, out="other")
    for name in ("trials.csv", "finalists.csv", "best.flags"):
        assert Path("out", name).read_text() == (at_once.path / name).read_text()
    assert contents("out/after-2-trials/retest") == before
    assert len(search(resume=True, callback=seen.extend).trials) == 5
    assert not seen
    with pytest.raises(InputError, match="can only be raised"):
        search(resume=True, trials=3)


@pytest.mark.slow
def test_the_trials_that_extend_successive_halving_are_halved_among_themselves():
    first = search(method="halving", trials=3).trials
    trials = search(method="halving", trials=6, resume=True).trials
    pd.testing.assert_frame_equal(trials[:3], first)
    assert trials[3:].sort_values("weight")["steps"].tolist() == [4, 4, 36]


@pytest.mark.slow
def test_a_studys_pruner_is_told_each_check_and_obeyed_also_through_a_resume():
    def study():
        made = optuna.create_study(direction="maximize", pruner=optuna.pruners.ThresholdPruner(10))
        for weight, growth in [(1, 1), (0.5, 1), (8, 0.5)]:
            made.enqueue_trial({"weight": weight, "growth": growth})
        return made

    space = {"weight": "uniform:0:9", "growth": "uniform:0.5:1"}
    options = {"method": study(), "trials": 3, "pruner_checks": 2, "space": space}
    with pytest.raises(KeyboardInterrupt):
        search(**options, callback=stop_at(24))
    trials = search(**options, resume=True).trials
    # After 3 and 6 iterations the last has weights 1 and 1/8, and a weight earns 16 times itself.
    assert trials[["status", "steps", "score"]].to_numpy().tolist() == [
        ["ok", 36, 16], ["pruned", 12, 8], ["pruned", 24, 2],
    ]  # fmt: skip
    stored = [(t.state.name, t.intermediate_values) for t in options["method"].trials]
    assert stored == [("COMPLETE", {1: 16, 2: 16}), ("PRUNED", {1: 8}), ("PRUNED", {1: 16, 2: 2})]


@pytest.mark.slow
@pytest.mark.parametrize("pruner", ["median", "hyperband"])
def test_tpe_prunes_worse_trials_in_batches(pruner):
    batches = []

    def watch(records):
        batches.append(len({record.run for record in records}))

    found = search(method="tpe", pruner=pruner, trials=12, trials_at_once=6, callback=watch)
    trials = found.trials.groupby("status")["weight"]
    assert max(batches) == 6
    assert trials.max()["pruned"] < trials.max()["ok"] == found.settings["weight"]
    ends = found.curves.groupby("trial")["step"].max()
    assert ends.tolist() == found.trials["steps"].tolist()
    assert found.importances["importance"][0] > 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pruner": "median"}, "pruner is for the method tpe"),
        ({"method": "tpe", "pruner": "medain"}, "Did you mean 'median'"),
        ({"pruner_checks": 3}, "It needs a pruner"),
    ],
)
def test_a_pruner_that_would_be_ignored_is_refused(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        search(**options)
    assert not list(tmp_path.iterdir())


def test_importances_are_the_shares_of_the_variance():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.random((200, 3)), rng.integers(2, size=200)])
    # The variances are 4/12, 1/12, 0 and 1/4, and the noise has 1/3, of 1 in all.
    y = 2 * x[:, 0] + x[:, 1] + x[:, 3] + rng.normal(0, 3**-0.5, 200)
    is_choice = np.arange(4) == 3
    got = importances.total_effects(x, is_choice, y)
    np.testing.assert_allclose(got, [1 / 3, 1 / 12, 0, 1 / 4], atol=0.07)
    assert importances.total_effects(x[:64], is_choice, rng.normal(size=64)).max() < 0.1


def test_a_narrow_peak_among_few_trials_is_not_taken_for_noise():
    rng = np.random.default_rng(0)
    x = rng.random((24, 3))
    y = np.exp(-(((x[:, 0] - 0.5) / 0.12) ** 2)) + rng.normal(0, 0.2, 24)
    peak, *others = importances.total_effects(x, np.zeros(3, bool), y)
    assert peak > 0.3 and max(others) < 0.1


def test_settings_that_matter_only_together_are_both_important():
    x = np.random.default_rng(0).random((100, 3))
    got = importances.total_effects(x, np.zeros(3, bool), (x[:, 0] - 0.5) * (x[:, 1] - 0.5))
    np.testing.assert_allclose(got, [1, 1, 0], atol=0.15)
