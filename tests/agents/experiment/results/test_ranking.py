"""One statistic ranks configurations, in training's summary and in reports."""

import numpy as np
import pandas as pd
import pytest
from commands import train_linear

from shoal.agents import experiment
from shoal.agents.experiment import InputError
from shoal.agents.experiment.results import ranking

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take")
LOST = np.nan


@pytest.mark.parametrize(
    ("seeds", "order", "iqms"),
    [
        # The first has the better mean, by one lucky seed.
        ([[1, 1, 1, 100], [2, 2, 2, 2]], [1, 0], [2, 1]),
        ([[9, LOST], [1, 3], [4, 4]], [2, 1, 0], [4, 2, 5]),
        ([[LOST, 5, 5, 5], [5, 5, 5, 5], [4, 4, 4, 4]], [1, 0, 2], [5, 5, 4]),
        ([[LOST, LOST, LOST], [LOST, LOST, 8], [LOST, 2, 5]], [2, 1, 0], [3, 4, 2]),
    ],
)
def test_training_and_reports_rank_alike(seeds, order, iqms):
    rows = [(c, seed, x) for c, scores in enumerate(seeds) for seed, x in enumerate(scores)]
    table = pd.DataFrame(rows, columns=["configuration", "seed", "eval_return"])
    table["status"] = np.where(table["eval_return"].isna(), "diverged", "ok")
    scores = ranking.scores(table, "eval_return")
    ranked = ranking.configurations(table, [], scores, "task", table["eval_return"].min())
    assert (ranked["configuration"].tolist(), ranked["iqm"].tolist()) == (order, iqms)
    columns = {"algorithm": "configuration", "score": "eval_return"}
    # Like training, a table with curves shows a lowest return that aggregates can rest on.
    curves = pd.concat([table.assign(task="x", step=step) for step in (1, 2)])
    result = experiment.report(scores=curves, columns=columns, resamples=2)
    assert result.shown == [*map(str, order)]
    assert result.summary.query("metric == 'iqm'").sort_values("rank")["estimate"].tolist() == iqms


def test_the_easiest_task_does_not_win():
    runs = train_linear(sweep={"env.scale": [1, 10], "weight": [1, 2]})
    assert runs.ranking[["env.scale", "weight", "rank"]].to_numpy().tolist() == [
        [1, 2, 1],
        [1, 1, 2],
        [10, 2, 1],
        [10, 1, 2],
    ]
    for choose in (runs.best, runs.best_configuration):
        with pytest.raises(InputError, match=r"2 different tasks, such as env\.scale=1 and"):
            choose()
    assert runs[runs.table["env.scale"] == 1].best().eval_return == 32
    runs.evaluate(settings={"env.scale": 3}).to_csv(runs.path / "same.csv", index=False)
    assert experiment.load(runs.path, evaluations="same.csv").best().eval_return == 96


def test_a_new_evaluation_counts_a_diverged_run_from_then_on():
    runs = train_linear(configs=[{"weight": 2}, {"growth": 1e15}], eval_every=4)
    lowest = 16  # That of the untrained policy of weight 1.
    assert (
        runs.evaluate()["return"].tolist()
        == [32, lowest]
        == runs.evaluate(step=12)["return"].tolist()
    )
    every = runs.evaluate(step="all").query("run == 1")
    assert every[["step", "diverged"]].to_numpy().tolist() == [
        [0, 0],
        [4, 0],
        [8, 0],
        [12, 1],
        [16, 1],
    ]
    assert "diverged" not in runs.evaluate(step=8)
