"""Choosing what the figures show, and the page's account of what was run."""

import json
import shlex
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from commands import run, train_linear
from matplotlib.colors import to_hex
from PIL import Image

from shoal.agents import experiment
from shoal.agents.experiment import InputError
from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.reporting import analysis

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take")


def table(means, steps=(1,)):
    rows = (
        {"algorithm": name, "task": "t", "seed": seed, "step": step, "score": mean * step + seed}
        for name, mean in means.items()
        for seed in range(3)
        for step in steps
    )
    return pd.DataFrame(rows)


def report(*runs, **options):
    return experiment.report(*runs, resamples=20, **options)


def rows_of(result):
    """The text and the colour of each row of the aggregates."""
    axes = result.figures()["aggregates"].axes[0]
    texts = [label.get_text() for label in axes.get_yticklabels()]
    return dict(zip(texts, (to_hex(bar.get_facecolor()) for bar in axes.patches), strict=True))


def test_a_colour_stays_with_its_algorithm_through_ranks_subsets_and_other_reports():
    first = rows_of(report(scores=table({"ppo": 1, "dqn": 2, "mine": 3})))
    second = rows_of(report(scores=table({"mine": 0, "sac": 5, "ppo": 9}), show=["mine", "p*"]))
    assert ([*first], [*second]) == (["mine", "dqn", "ppo"], ["mine", "ppo"])
    assert len({*first.values()}) == 3
    assert second.items() <= first.items()


def test_flags_choose_labels_order_colours_width_and_formats():
    table({"a (x=1)": 1, "b": 2, "c": 3}, steps=(1, 2)).to_csv("scores.csv", index=False)
    flags = "--label=a (x=1)=$z=1$", "--color=b=red", "--order=name", "--width=column"
    assert run("report", "--scores=scores.csv", *flags, "--formats=svg,png", "--out=page") == 0
    assert Image.open("page/aggregates.png").width == 3.4 * 300
    assert ElementTree.parse("page/aggregates.svg").getroot().get("width") == f"{3.4 * 72:g}pt"
    assert "#ff0000" in Path("page/sample_efficiency.svg").read_text()
    assert not list(Path("page").glob("*.pdf"))
    assert "$z=1$" in Path("page/report.html").read_text()
    numbers = pd.read_csv("page/sample_efficiency.csv")
    assert numbers["algorithm"].unique().tolist() == ["a (x=1)", "b", "c"]
    assert numbers["estimate"].tolist() == [2, 3, 3, 5, 4, 7]
    assert all(Path(path).with_suffix(".csv").exists() for path in Path("page").glob("*.svg"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"show": "pp0"}, "Did you mean 'ppo'"),
        ({"labels": {"pp0": "x"}}, "Did you mean 'ppo'"),
        ({"labels": {"ppo": "dqn"}}, "two algorithms one label"),
        ({"colors": {"ppo": "rde"}}, "Use a colour such as"),
        ({"formats": "jpg"}, "formats cannot be 'jpg'"),
        ({"width": "wide"}, "must be a finite number from 2 to 30"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(InputError, match=message):
        report(scores=table({"ppo": 1, "dqn": 2}), **options)


def test_with_many_algorithms_the_worst_are_named_and_all_are_drawn():
    result = report(scores=table({f"a{i}": i for i in range(15)}, steps=(1, 2)))
    assert result.shown == ["a14", "a13", "a12", "a11", "a10", "a9", "a1", "a0"]
    figures = result.figures()
    assert len(figures["aggregates"].axes[0].patches) == 15
    assert len(figures["sample_efficiency"].axes[0].lines) == 15
    assert figures["sample_efficiency"].legends[0].get_texts()[-1].get_text() == " 7 others"


def test_smoothing_is_centred_and_leaves_the_ends_and_final_scores():
    curve = np.array([[0.0], [3], [0], [9], [6]])
    assert analysis.smoothed(curve, 3).ravel().tolist() == [0, 1, 4, 5, 6]
    scores = pd.DataFrame({"algorithm": "a", "task": "t", "step": range(5), "score": curve.ravel()})
    result = report(scores=scores, smooth=3)
    assert result.curves["estimate"].tolist() == [0, 1, 4, 5, 6]
    assert result.scores["raw"].tolist() == [6]


def test_labels_have_three_digits_or_as_many_as_tell_them_apart():
    long = ["a (x=0.30000000000000004, y=-1.23456e-05)", "b (n=1234.5678, env=Pong-v5.1234)"]
    short = ["a (x=0.3, y=-1.23e-05)", "b (n=1235, env=Pong-v5.1234)"]
    assert [*parsing.shortened(long).values()] == short
    assert [*parsing.shortened(["0.12341", "0.12349"]).values()] == ["0.1234", "0.1235"]


def test_a_sweep_has_intervals_and_a_heat_map(derive):
    runs = derive(sweep={"weight": [1.0, 2.0], "growth": [1.0, 2.0, 3.0]}, seeds=2)
    episodes = pd.read_csv(runs.path / "eval.csv")
    episodes["return"] += episodes["run"]
    episodes.to_csv(runs.path / "eval.csv", index=False)
    report(runs.path, out="page")
    cells = pd.read_csv("page/heat_map_1.csv")
    # Configuration c has runs 2c and 2c + 1.
    assert cells["iqm"].tolist() == [16.5, 18.5, 20.5, 38.5, 40.5, 42.5]
    assert cells["y_value"].tolist() == [1, 2, 3] * 2
    points = pd.read_csv("page/sweep_1.csv")
    assert ((points["low"] < points["estimate"]) & (points["estimate"] < points["high"])).all()


def test_the_pages_command_trains_the_same_runs():
    runs = train_linear(
        seeds=2,
        sweep={"weight": [1, 1 / 3], "tag": ["a b", "<i>"]},
        settings={"env.noise": 1},
        eval_seed=5,
    )
    result = report(runs, out="page")
    (facts,) = result.sources.values()
    assert run("train", *shlex.split(facts["Command"])[1:], "--out=again") == 0
    pd.testing.assert_frame_equal(experiment.load("again").table, runs.table)
    page = Path("page/report.html").read_text()
    assert "<i>" not in page
    assert all(text in page for text in ("16 a run", "1 greedy episode of eval_seed 5", "jaxlib"))


def test_atari_is_a_reference_however_a_game_is_spelt(derive):
    ours = derive(env="envpool:Breakout-v5")
    theirs = {"Breakout": [30.5], "bank_heist": [14.2], "ALE/MsPacman-v5": [6951.6 * 2 - 307.3]}
    Path("paper.json").write_text(json.dumps(theirs))
    scores = report(ours, scores="paper.json", reference="atari").scores
    assert scores["task"].tolist() == [*["envpool:Breakout-v5"] * 2, "BankHeist", "MsPacman"]
    np.testing.assert_allclose(scores["score"], [14.3 / 28.8, 1, 0, 2], atol=1e-12)
    with pytest.raises(InputError, match="57 games"):
        report(derive(), reference="atari")
