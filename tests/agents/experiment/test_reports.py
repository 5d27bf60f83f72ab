import html.parser
import json

import linear_agent
import numpy as np
import own_envs
import pandas as pd
import pytest
from commands import train_linear
from PIL import Image

from shoal.agents import experiment
from shoal.agents.experiment import InputError
from shoal.agents.experiment.reporting import figures, page

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take")


def table(*rows):
    return pd.DataFrame(
        rows, columns=["algorithm", "task", "seed", "score", "step"][: len(rows[0])]
    )


def grid(algorithm, **tasks):
    return [(algorithm, t, seed, x) for t, scores in tasks.items() for seed, x in enumerate(scores)]


def report(*runs, **options):
    return experiment.report(*runs, resamples=200, **options)


def estimates(result, metric="mean"):
    rows = result.summary[result.summary["metric"] == metric]
    return dict(zip(rows["algorithm"], rows["estimate"], strict=True))


def noted(result, text):
    return any(text in note for note in result.notes)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    options = {"seeds": 2, "sweep": {"weight": [1, 2]}, "settings": {"growth": 2}, "eval_every": 8}
    return train_linear(**options, out=tmp_path_factory.mktemp("sweep"))


def test_a_reference_normalises_each_task_and_the_arrays_have_rliables_shapes(tmp_path):
    finals = grid("a", x=[0, 1, 2, 3], y=[30, 32, 34, 210])
    rows = [(*row, 20) for row in finals] + [(*row[:3], 10, 8) for row in finals]
    reference = pd.DataFrame({"task": ["Y", "x"], "low": [10, 0], "high": [12, 1]})
    result = report(scores=table(*rows), reference=reference, out="out")
    summary = pd.read_csv(tmp_path / "out/summary.csv")
    assert list(summary) == ["algorithm", "metric", "estimate", "low", "high"]
    assert summary["metric"].tolist() == ["iqm", "mean", "median", "optimality_gap"]
    np.testing.assert_allclose(summary["estimate"], [6.5, 17.375, 17.375, 0.125])
    arrays = np.load(tmp_path / "out/scores.npz")
    assert arrays["final/a"].tolist() == [[0, 10], [1, 11], [2, 12], [3, 100]]
    assert arrays["frames/a"][3].tolist() == [[10, 3], [0, 100]]
    assert (arrays["steps/a"].tolist(), arrays["tasks/a"].tolist()) == ([8, 20], ["x", "y"])
    assert json.loads((tmp_path / "out/marl_eval.json").read_text())["shoal"]["y"]["a"][
        "seed_3"
    ] == {
        "step_1": {"step_count": 8, "return": [10]},
        "step_2": {"step_count": 20, "return": [210]},
        "absolute_metrics": {"return": [210]},
    }
    np.testing.assert_allclose(result.curves.query("task == ''")["estimate"], [5, 6.5])
    assert not result.notes


def test_each_configuration_is_an_algorithm_and_every_figure_is_written(sweep, tmp_path):
    result = report({"mine": sweep.path}, out="out")
    assert estimates(result) == {"mine (weight=1)": 256, "mine (weight=2)": 512}
    assert result.improvement.iloc[0].tolist() == ["mine (weight=2)", "mine (weight=1)", 1, 1, 1]
    assert result.curves["estimate"].tolist() == [128, 512, 64, 256]
    names = "aggregates performance_profiles improvement sample_efficiency training sweep_1"
    for name in names.split():
        assert Image.open(tmp_path / f"out/{name}.png").width > 1000
        assert (tmp_path / f"out/{name}.pdf").read_bytes().startswith(b"%PDF")
    with pytest.raises(InputError, match="already exists"):
        report(sweep, out="out")


def test_a_sweeps_lines_are_named_by_their_other_settings():
    runs = train_linear(sweep={"weight": [1, 3], "env.scale": [1, 2]})
    figure = {plate.name: plate.figure for plate in figures.plates(report(runs))}["sweep_1"]
    (legend,) = figure.legends
    lines = [line for axes in figure.axes for line in axes.lines[1:]]
    heights = {line.get_color(): line.get_ydata().tolist() for line in lines}
    shown = {
        text.get_text().strip(): heights[key.get_color()]
        for text, key in zip(legend.get_texts(), legend.legend_handles, strict=True)
    }
    # A return is 16 times the weight times the scale.
    assert shown == {
        "env.scale=1": [16, 48],
        "env.scale=2": [32, 96],
        "weight=1": [16, 32],
        "weight=3": [48, 96],
    }


def test_directories_pool_only_where_nothing_but_the_seed_differs():
    first, more = train_linear(seeds=2), train_linear(first_seed=2, settings={"weight": 1})
    heavier, longer = train_linear(settings={"weight": 3}), train_linear(steps=32)
    other_task = train_linear(settings={"env.scale": 2})
    assert report({"a": [first, more]}).scores["algorithm"].tolist() == ["a"] * 3
    assert estimates(report({"a": [first, heavier]})) == {"a": 16, "a (weight=3)": 48}
    assert list(estimates(report({"a": [first, longer]}))) == ["a (steps=16)", "a (steps=32)"]
    assert estimates(report({"a": [first, other_task]})) == {"a": 24}
    with pytest.raises(InputError, match="with seed 0 comes twice"):
        report(first, first)


def test_outside_scores_join_on_an_envs_bare_id(sweep):
    result = report(sweep, scores=table(*grid("theirs", **{"own_envs.odd": [300, 400]})))
    assert result.shown[1] == "theirs"
    assert result.scores["task"].nunique() == 1


def test_a_diverged_run_is_said_and_may_count_as_the_lowest():
    runs = train_linear(configs=[{"growth": 1e15}, {"weight": 2}], eval_every=4)
    assert noted(report(runs), "(growth=1000000000000000, weight=1) has no aggregates")
    scores = table(*grid("a", x=[4, np.nan, 6]), *grid("b", x=[2, 3, 4]))
    assert estimates(report(scores=scores)) == {"a": 5, "b": 3}
    assert noted(report(scores=scores), "a on x: 1 of 3 runs diverged, and are left out")
    assert estimates(report(scores=scores, diverged="lowest")) == {"a": 4, "b": 3}
    assert list(estimates(report(runs, diverged="lowest")).values()) == [32, 32]


def test_the_lowest_score_is_the_worst_where_lower_is_better():
    scores, reference = table(*grid("a", x=[1, np.nan])), {"task": ["x"], "low": 10, "high": 0}
    result = report(scores=scores, reference=reference, diverged="lowest")
    assert result.scores[["score", "raw"]].to_numpy().tolist() == [[0.9, 1], [0, 10]]
    assert noted(result, "diverged, and count as 10")


def test_an_infinite_final_evaluation_is_a_divergence_and_no_earlier_one_stands_in():
    result = report(train_linear(sweep={"weight": [1, 2e36]}, settings={"growth": 2}, eval_every=4))
    assert result.scores["score"].tolist() == [256]
    assert noted(result, "1 of 1 runs diverged")


def test_an_outside_run_that_stopped_early_is_unfinished():
    rows = [("a", "x", seed, step, step) for seed in (0, 1) for step in (100, 1000)]
    result = report(scores=table(*rows, ("a", "x", 2, 100, 100)))
    assert estimates(result) == {"a": 1000}
    assert noted(result, "1 of 3 runs did not finish")


def test_outside_scores_are_not_taken_for_more_seeds():
    with pytest.raises(InputError, match="would be pooled"):
        report({"a": train_linear()}, scores=table(("a", "own_envs.odd", 42, 100)))


def test_objects_passed_from_python_are_not_assumed_to_be_the_same():
    one = train_linear(env=own_envs.odd(), out="one")
    two = train_linear(env=own_envs.named(), first_seed=1, out="two")
    assert report(one, two).scores["task"].nunique() == 2
    assert report(one, two, tasks={"one": "x", two: "x"}).scores["task"].tolist() == ["x", "x"]
    ours = [train_linear(agent=linear_agent, first_seed=i, out=f"{i}/same") for i in (0, 1)]
    assert (len(report(ours).shown), report({"a": ours}).shown) == (2, ["a"])


def test_a_name_does_not_depend_on_how_its_settings_were_given():
    swept = train_linear(sweep={"weight": [1], "growth": [1, 2]})
    apart = [
        train_linear(sweep={"weight": [1]}, settings={"growth": growth, "env.scale": 2})
        for growth in (1, 2)
    ]
    assert estimates(report({"a": [swept, *apart]})) == {
        "a (growth=1, weight=1)": 24,
        "a (growth=2, weight=1)": 384,
    }


@pytest.mark.parametrize(
    ("value", "width", "text"),
    [
        (0.123456, 0.1, "0.1235"),
        (1000.023, 0.02, "1,000.02"),
        (123456.7, np.nan, "123,457"),
        (0, 0, "0"),
    ],
)
def test_a_number_has_the_digits_that_its_interval_needs(value, width, text):
    assert page.number(value, width) == text


def test_unequal_seed_counts_use_every_run(tmp_path):
    result = report(scores=table(*grid("a", x=[0, 0, 3], y=[2, 4])), out="out")
    assert estimates(result) == {"a": 2}
    assert noted(result, "a has 2 to 3 runs a task")
    assert np.load(tmp_path / "out/scores.npz")["final/a"].tolist() == [[0, 2], [0, 4]]


def test_a_single_seed_has_no_interval():
    result = report(scores=table(*grid("a", x=[1]), *grid("b", x=[2])), out="out")
    assert result.summary[["low", "high"]].isna().all(axis=None)
    assert noted(result, "single run on x, so it has no intervals")


def test_unequal_step_grids_are_interpolated_and_never_extrapolated():
    rows = [("a", "x", 0, step, step) for step in (10, 20, 50)]
    rows += [("a", "x", 1, 3 * step, step) for step in (4, 8, 16, 18, 24, 48)]
    result = report(scores=table(*rows))
    assert result.curves[["step", "estimate"]].to_numpy().tolist() == [[10, 20], [20, 40]]
    assert noted(result, "interpolated")
    assert noted(result, "different budgets: 48 to 50")


def test_aggregates_cover_the_tasks_that_all_algorithms_have():
    result = report(scores=table(*grid("a", x=[1, 1], y=[9, 9]), *grid("b", x=[2, 2])))
    assert estimates(result) == {"a": 1, "b": 2}
    assert noted(result, "Shown by task alone: y")


def test_labels_stay_text_and_the_page_fetches_nothing(tmp_path):
    labels = ["<script>alert(1)</script>", "=1+1", "$\\oops{$", "_hidden", "../up"]
    report(scores=table(*(r for a in labels for r in grid(a, **{"<b>": [1, 2]}))), out="out")
    tags, texts, reader = [], [], html.parser.HTMLParser()
    reader.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    reader.handle_data = texts.append
    reader.feed((tmp_path / "out/report.html").read_text(encoding="utf-8"))
    assert {*labels, "<b>"} <= set(texts)
    assert not {"script", "b"} & {tag for tag, _ in tags}
    links = [value for _, named in tags for name, value in named.items() if name in ("src", "href")]
    assert len(links) > 3
    assert all(link.startswith("data:") for link in links)
    assert "\n'=1+1,iqm," in (tmp_path / "out/summary.csv").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to report"),
        ({"scores": table(("a", "x", 0))}, "no column 'score'"),
        ({"scores": table(("a", "x", 0, "high"))}, "'high' is not a number"),
        ({"scores": table(("a", "x", 0, 1), ("a", "x", 0, 2))}, "repeats a on x with seed 0"),
        ({"scores": table(("a", "x", 0, np.nan))}, "No run has a finite final score"),
        (
            {
                "scores": table(("a", "Pong", 0, 1)),
                "reference": {"task": ["Pang"], "low": 0, "high": 1},
            },
            "no row for the task 'Pong'. Did you mean 'Pang'",
        ),
        (
            {"scores": table(("a", "x", 0, 1)), "reference": {"task": ["x"], "low": 1, "high": 1}},
            "must differ",
        ),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        report(**options, out="out")
    assert not list(tmp_path.iterdir())
