import copy
import json
import math
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import LINEAR, contents, run

from shoal.agents import experiment
from shoal.agents.experiment import InputError, Proposal
from shoal.agents.experiment.reporting import searches
from shoal.agents.experiment.results import plots

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take")


class Scripted:
    """Two trials pause after one iteration, and one resumes. Then a third diverges."""

    def __init__(self, problem):
        self.batches = [
            [Proposal(n, {"weight": w, "tag": "<b>"}, 4) for n, w in enumerate((2, 6))],
            [Proposal(0, {"weight": 2, "tag": "<b>"})],
            [Proposal(2, {"weight": 3e38, "tag": "$a$"})],
        ]

    def ask(self, count):
        return self.batches[0] if self.batches else []

    def tell(self, results):
        self.batches.pop(0)


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    """An episode pays 16 times the weight, which each of three iterations doubles."""
    root = tmp_path_factory.mktemp("searches")
    common = LINEAR | {"steps": 12, "seeds": 2, "eval_episodes": 1, "settings": {"growth": 2}}
    common |= {"retest_seeds": 2, "finalists": 1, "verbose": False}
    space = {"weight": "log:0.5:3e38", "tag": ["<b>", "$a$"]}
    return (
        experiment.search(**common, method=Scripted, space=space, out=root / "own"),
        experiment.search(
            **common, method="pbt", trials=4, space={"weight": "uniform:1:2"}, out=root / "pbt"
        ),
    )


def test_progress_counts_each_step_of_each_seed_once(found):
    report = experiment.report_searches({"own": found[0]}, found[1].path)
    own, pbt = (rows for _, rows in report.progress.groupby("search", sort=False))
    assert own["steps"].tolist() == [16, 32, 56]
    assert own["best"].tolist() == [192, 256, 256]
    assert pbt["steps"].tolist() == [32, 64, 96]
    batches = json.loads((found[0].path / "search.json").read_text())["batches"]
    np.testing.assert_allclose(own["seconds"], np.cumsum([batch["seconds"] for batch in batches]))
    winner = report.winners.iloc[0]
    assert winner[["search", "steps", "score", "retest"]].tolist() == ["own", 56, 256, 256]
    trials = report.trials[report.trials["search"] == "own"]
    assert trials["status"].tolist() == ["ok", "pruned", "diverged"]
    assert trials["score"].tolist() == [256, 192, -math.inf]


def test_the_figures_draw_the_trials_and_the_winners_schedule(found):
    report = experiment.report_searches(*found)
    with plots.context():
        figures = report.figures()
    assert [*figures] == [
        "progress",
        "retests_1",
        "settings_1",
        "curves_1",
        "settings_2",
        "curves_2",
        "schedules_2",
    ]
    assert [len(axes.lines) for axes in figures["progress"].axes] == [2, 2]
    weights = figures["settings_1"].axes[0]
    early, whole, failed = (line.get_xydata().tolist() for line in weights.lines)
    assert (early, whole, failed) == ([[6, 192]], [[2, 256]], [[3e38, 0]])
    assert weights.get_xscale() == "log"
    figures["settings_2"].draw_without_rendering()
    assert figures["settings_2"].axes[0].get_position().width > 0.8
    schedule = found[1].schedule
    x, y = figures["schedules_2"].axes[0].lines[0].get_data()
    assert x.tolist() == [0, 4, 4, 8, 8, 12]
    np.testing.assert_allclose(y, schedule["weight"].repeat(2))


def test_the_command_writes_a_page_in_which_labels_stay_text(found, capsys):
    before = contents(found[0].path)
    assert run("report", f"<i>={found[0].path}", found[1].path, "--out=page") == 0
    assert "found a schedule" in capsys.readouterr().out
    html = Path("page/report.html").read_text()
    assert "&lt;i&gt;" in html
    assert "<i>" not in html
    assert "<b>" not in html
    assert html.count("<img") == len(list(Path("page").glob("*.pdf"))) == 7
    assert pd.read_csv("page/winners.csv")["retest"][0] == 256
    assert contents(found[0].path) == before


def test_an_unfinished_search_is_shown_so_far(found):
    shutil.copytree(found[1].path, "early")
    Path("early/best.flags").unlink()
    report = experiment.report_searches("early")
    assert "pbt has not finished, so it has no winner." in report.notes
    assert report.winners["retest"].isna().all()
    assert not report.schedules["of_winner"].any()
    assert [*report.figures()] == ["progress", "settings_1", "curves_1", "schedules_1"]


def test_searches_that_were_scored_differently_are_noted():
    saved = Path(__file__).parents[3] / "saved/version-2/search"
    search = searches._StoredSearch(saved)
    other = copy.copy(search)
    other.arguments = search.arguments | {"steps": 7, "first_seed": 9}
    notes = " ".join(searches._notes({"a": search, "b": other}))
    assert "differ in steps. Compare them with care." in notes


def test_repeats_share_a_name_and_keep_apart(found):
    report = experiment.report_searches({"same": list(found)})
    assert report.winners["name"].tolist() == ["same", "same"]
    assert report.winners["search"].tolist() == [f"same in {search.path}" for search in found]


def test_mistakes_are_refused_by_name(found, derive, capsys):
    runs = derive("runs")
    sources = (runs, "runs", "absent", found[0], found[0].path)
    assert [*map(experiment.is_search, sources)] == [False, False, False, True, True]
    with pytest.raises(InputError, match="comes twice"):
        experiment.report_searches(found[0], found[0].path)
    with pytest.raises(InputError, match="runs is not a search's directory"):
        experiment.report_searches("runs")
    assert run("report", runs.path, found[1].path, "--out=page") != 0
    assert "found a schedule" in capsys.readouterr().err
    assert run("report", found[0].path, "--bootstrap_seed=3", "--out=page") != 0
    assert "--bootstrap_seed is for run directories" in capsys.readouterr().err
    assert not Path("page").exists()


def test_retests_are_shown_agent_by_agent(found):
    common = LINEAR | {"steps": 4, "eval_episodes": 1, "verbose": False, "algorithm": "mine"}
    for scale in (1, -1):
        common["settings"], space = {"env.scale": scale}, {"weight": [-2, 3]}
        experiment.search(**common, space=space, trials=2, retest_seeds=2, out=f"on{scale}")
    report = experiment.report("on1/retest", "on-1/retest")
    assert (
        report.scores[["algorithm", "raw"]].values.tolist()
        == [["mine", 48]] * 2 + [["mine", 32]] * 2
    )
    assert "a little optimistic" in " ".join(report.notes)
    assert experiment.report("on1/retest", finalists="all").scores["algorithm"].nunique() == 3
    runs = experiment.train(**common)
    assert {*experiment.report("on-1", runs).scores["algorithm"]} == {"mine", "mine, tuned"}
    Path("on1/best.flags").unlink()
    with pytest.raises(InputError, match="has no winner yet"):
        experiment.report("on1/retest")
