import dataclasses
import html.parser
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from commands import LINEAR_FLAGS, run, train_linear
from matplotlib.text import Text
from PIL import Image

from shoal.agents import experiment
from shoal.agents.experiment import InputError, ReportOptions
from shoal.agents.experiment.reporting import write
from shoal.agents.experiment.reporting.scores import collect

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


def write_without_figures(result):
    """Saving figures is most of what writing costs."""
    empty = {name: getattr(result, name)[:0] for name in ("shown", "profiles", "curves")}
    tables = dataclasses.replace(result, **empty, improvement=result.improvement[:0])
    return tables.write("out").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def unstable(tmp_path_factory):
    """A run whose weight doubles, one whose weight overflows, and one whose return does."""
    configs = [{"weight": w, "growth": g} for w, g in ((1, 2), (1, 1e15), (2e36, 2))]
    return train_linear(configs=configs, eval_every=4, out=tmp_path_factory.mktemp("unstable"))


def test_a_reference_normalises_each_task_and_the_arrays_have_rliables_shapes(tmp_path):
    finals = grid("a", x=[0, 1, 2, 3], y=[30, 32, 34, 210])
    rows = [(*row, 20) for row in finals] + [(*row[:3], 10, 8) for row in finals]
    reference = pd.DataFrame({"task": ["Y", "x"], "low": [10, 0], "high": [12, 1]})
    result = report(scores=table(*rows), reference=reference)
    write_without_figures(result)
    summary = pd.read_csv(tmp_path / "out/summary.csv")
    assert " ".join(summary) == "algorithm metric estimate low high task rank runs diverged"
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
    assert len(result.notes) == 1 and noted(result, "fewer than 10 runs")


def test_each_configuration_is_an_algorithm_and_every_figure_is_written(derive, tmp_path):
    sweep = derive(seeds=2, sweep={"weight": [16, 32]})
    result = report({"mine": sweep.path}, out="out")
    assert estimates(result) == {"mine (weight=16)": 256, "mine (weight=32)": 512}
    assert result.improvement.iloc[0].tolist()[:3] == ["mine (weight=32)", "mine (weight=16)", 1]
    assert result.curves["estimate"].tolist() == [256, 512, 128, 256]
    names = "aggregates performance_profiles improvement sample_efficiency training sweep_1"
    for name in names.split():
        assert Image.open(tmp_path / f"out/{name}.png").width > 1000
        assert (tmp_path / f"out/{name}.pdf").read_bytes().startswith(b"%PDF")
    assert Path("out/report.html").read_text(encoding="utf-8").count("<img") == 6
    with pytest.raises(InputError, match="already exists"):
        report(sweep, out="out")


def test_a_sweeps_lines_are_named_by_their_other_settings(derive):
    runs = derive(sweep={"weight": [1, 3], "env.scale": [1, 2]})
    figure = report(runs).figures()["sweep_1"]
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


def test_outside_scores_join_on_an_envs_bare_id(derive):
    sweep = derive(sweep={"weight": [16, 32]})
    result = report(sweep, scores=table(*grid("theirs", **{"own_envs.odd": [300, 400]})))
    assert result.shown[1] == "theirs"
    assert result.scores["task"].nunique() == 1


def test_a_diverged_run_counts_as_the_lowest_unless_it_is_to_be_left_out():
    scores = table(*grid("a", x=[4, np.nan, 6]), *grid("b", x=[2, 3, 4]))
    assert report(scores=scores).scores["score"].tolist() == [4, 2, 6, 2, 3, 4]
    reference = {"task": ["x"], "low": -1, "high": 0}
    assert estimates(report(scores=scores, reference=reference)) == {"a": 4, "b": 4}
    omitted = report(scores=scores, diverged="omit")
    assert estimates(omitted) == {"a": 5, "b": 3}
    assert omitted.summary[["runs", "diverged"]].iloc[0].tolist() == [3, 1]
    assert noted(omitted, "a on x: 1 of 3 runs diverged, and are left out")


def test_an_agent_that_mostly_diverges_loses_to_a_steady_one_and_every_output_says_so():
    scores = table(*grid("wild", x=[200, 200, *[np.nan] * 8]), *grid("steady", x=[100] * 10))
    result = report(scores=scores)
    assert result.shown == ["steady", "wild"]
    row = result.improvement.iloc[0]
    assert row.drop(["other", "low", "high"]).tolist() == ["steady", 0.8, 0, 8]
    write_without_figures(result)
    summary = pd.read_csv("out/summary.csv").query("metric == 'iqm'")
    assert summary[["rank", "runs", "diverged"]].to_numpy().tolist() == [[2, 10, 8], [1, 10, 0]]
    assert pd.read_csv("out/final_scores.csv")["diverged"].sum() == 8
    assert np.load("out/scores.npz")["diverged/wild"].ravel().tolist() == [0, 0, *[1] * 8]
    assert result.profiles.query("algorithm == 'wild'")["estimate"].max() == 0.2
    for figure in result.figures().values():
        texts = (text.get_text() for text in figure.findobj(Text))
        assert "wild [8 of 10 diverged]" in map(str.strip, texts)


def test_an_aggregate_that_another_runs_final_score_would_flatter_is_blank():
    wild, steady = grid("wild", x=[508, 509, *[np.nan] * 8]), grid("steady", x=range(400, 410))
    result = report(scores=table(*wild, *steady))
    assert estimates(result, "iqm") == {"wild": 400, "steady": 404.5}
    for metric in ("mean", "median"):
        np.testing.assert_equal(estimates(result, metric), {"wild": np.nan, "steady": 404.5})
    assert (result.shown, result.improvement["estimate"][0]) == (["steady", "wild"], 0.8)
    assert noted(result, "Give --reference") and "421.7" not in write_without_figures(result)
    alone = report(scores=table(*wild))
    assert "aggregates" in alone.figures()
    assert alone.summary["estimate"].isna().all() and not noted(alone, "alike")
    reference = {"task": ["x"], "low": 0, "high": 1}
    assert estimates(report(scores=table(*wild), reference=reference)) == {"wild": 101.7}
    # The lowest quarter is cut, so this IQM is the same whatever a diverged run counts as.
    assert estimates(report(scores=table(*grid("a", x=[np.nan, 2, 4, 9]))), "iqm") == {"a": 3}


def test_a_task_on_which_every_run_diverged_is_said_to_have_no_score():
    result = report(scores=table(*grid("a", x=[1, 2], y=[np.nan, np.nan])))
    assert noted(result, "a on y: 2 of 2 runs diverged, and the task has no finite score")
    assert not noted(result, "alike") and not noted(result, "left out")


def test_an_iqm_that_rests_on_the_lowest_score_does_not_win():
    finals = [*grid("wild", x=[9, np.nan]), *grid("steady", x=[1, 3])]
    result = report(scores=table(*((*row, step) for row in finals for step in (1, 2))))
    assert (estimates(result, "iqm"), result.shown) == (
        {"wild": 5, "steady": 2},
        ["steady", "wild"],
    )
    assert noted(result, "So many runs of wild diverged")


def test_the_lowest_score_is_below_the_survivors_and_holds_in_curves(unstable):
    # A weight of 1 that doubles earns about 16 in training at first, and 256 in the end.
    runs = unstable[:2]
    lowest = runs[[0]].training["return"].min()
    result, wild = report({"a": runs}), "algorithm == 'a (growth=1000000000000000, weight=1)'"
    assert lowest < 32
    assert result.scores["score"].tolist() == [256, lowest] == runs.ranking["iqm"].tolist()
    assert result.curves.query(wild)["estimate"].tolist()[3:] == [lowest, lowest]
    assert result.training_curves.query(wild)["estimate"].iloc[-1] == lowest
    assert report(runs, diverged="omit").summary["estimate"].iloc[4:].isna().all()


def test_an_infinite_final_evaluation_is_a_divergence_and_no_earlier_one_stands_in(unstable):
    result = report(unstable[[0, 2]])
    assert result.scores["diverged"].tolist() == [False, True]
    assert result.scores["score"][1] < 32
    assert noted(result, "1 of 1 runs diverged")


def test_an_evaluation_of_an_earlier_step_does_not_leave_only_the_diverged_to_rank(unstable):
    early = unstable.path / "early.csv"
    assert run("evaluate", unstable.path, *LINEAR_FLAGS, "--step=8", f"--out={early}") == 0
    with pytest.raises(InputError, match=r"run 0 only before its last step, 16.*--step=all"):
        report(unstable.path, evaluations=early.name)


def test_an_outside_run_that_crashed_counts_at_the_bottom():
    rows = [("a", "x", seed, step, step) for seed in (0, 1) for step in (100, 500, 1000)]
    crashed = table(("a", "x", 2, 400, 100), ("a", "x", 2, 900, 500))
    result = report(scores=[table(*rows), crashed])
    assert result.curves["estimate"].tolist() == pytest.approx([200, 1900 / 3, 700])
    assert result.summary["diverged"][0] == 1
    assert noted(result, "1 of 3 runs stopped early")


def ending(**ends):
    """Curves that end at some steps, for each of some names such as a_x: algorithm a on task x."""
    runs = [row for name, steps in ends.items() for row in grid(name[0], **{name[2]: steps})]
    return table(*((*run, step, step) for *run, end in runs for step in (10, end)))


def lost(scores, **options):
    rows = collect([], ReportOptions(scores=scores, **options), []).final.query("diverged")
    return (rows["algorithm"] + "_" + rows["task"]).value_counts().to_dict()


FULL = [1000] * 3


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ({"a_x": [200] * 8 + [1000] * 2, "b_x": FULL}, {"a_x": 8}),
        ({"a_x": [200, 300, 1000], "a_y": FULL}, {"a_x": 2}),
        ({"a_x": [1000] * 4 + [2000], "b_x": FULL}, {}),
        ({"a_x": [200, *FULL, 2000], "b_x": FULL}, {"a_x": 1}),
        ({"a_x": FULL, "a_y": [200] * 3, "b_x": FULL, "b_y": FULL}, {"a_y": 3}),
        ({"a_x": FULL, "a_y": [200] * 3, "b_x": FULL, "b_y": [200] * 3}, {}),
        ({"a_x": [200] * 3, "a_y": [200] * 3, "b_x": FULL, "b_y": FULL}, {}),
    ],
)
def test_the_other_algorithms_and_tasks_tell_a_crash_from_a_budget(ends, expected):
    assert lost(ending(**ends)) == expected


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        (ending(a_x=[1000] * 4 + [2000]), 4),
        (ending(a_x=[100, 200, 300], b_x=FULL), 3),
        (ending(a_x=[210, 350, 500], b_x=[500] * 3).query("step > 10"), 2),
    ],
)
def test_early_stops_that_could_be_either_are_refused_until_the_user_says(scores, expected):
    with pytest.raises(InputError, match=r"runs of a on x end early.*--early_stops=crashed"):
        report(scores=scores)
    assert lost(scores, early_stops="crashed") == {"a_x": expected}
    assert lost(scores, early_stops="finished") == {}


def test_raw_scores_of_different_tasks_are_not_pooled():
    finals = [
        *grid("a", x=[1, 3], y=[1, 3], z=[900, 900]),
        *grid("b", x=[4, 6], y=[4, 6], z=[0, 2]),
    ]
    scores = table(*((*row, step) for row in finals for step in (1, 2)))
    result = report(scores=scores)
    assert [axes.get_title() for axes in result.figures()["aggregates"].axes] == [*"xyz"]
    assert str(result).split()[:2] == ["Task", "Algorithm"]
    iqms = result.summary.query("metric == 'iqm'")
    assert iqms["task"].tolist() == [*"xxyyzz"]
    assert iqms["estimate"].tolist() == [2, 5, 2, 5, 900, 1]
    assert result.shown == ["b", "a"]
    assert result.improvement["estimate"].tolist() == pytest.approx([2 / 3])
    assert result.profiles.empty and set(result.curves["task"]) == {*"xyz"}
    assert result.summary.query("metric == 'optimality_gap'")["estimate"].isna().all()
    assert estimates(report(scores=scores, normalized=True), "iqm") == {"a": 226.75, "b": 4}


def test_outside_scores_are_not_taken_for_more_seeds(derive):
    with pytest.raises(InputError, match="would be pooled"):
        report({"a": derive()}, scores=table(("a", "own_envs.odd", 42, 100)))


def test_mistakes_with_directories_say_what_to_do(derive):
    runs = derive()
    with pytest.raises(InputError, match=r"inside its run directory.*--out=.*absent\.csv"):
        report(runs, evaluations="absent.csv")
    runs.table.assign(status="running").to_csv(runs.path / "runs.csv", index=False)
    with pytest.raises(InputError, match=r"No run has a snapshot.*--resume"):
        report(runs.path)
    with pytest.raises(InputError, match="Tables go in scores="):
        report(table(("a", "x", 0, 1)))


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
    assert write.number(value, width) == text


def test_unequal_seed_counts_use_every_run(tmp_path):
    result = report(scores=table(*grid("a", x=[0, 0, 3], y=[2, 4])), normalized=True)
    write_without_figures(result)
    assert estimates(result) == {"a": 2}
    assert noted(result, "a has 2 to 3 runs a task")
    final = np.load(tmp_path / "out/scores.npz")["final/a"]
    np.testing.assert_array_equal(final, [[0, 2], [0, 4], [3, np.nan]])
    assert estimates(report(scores="out/scores.npz", normalized=True)) == {"a": 2}


def test_marl_eval_gets_the_same_keys_and_steps_for_every_run():
    rows = [("a, 1", "x", seed, step, step) for seed in (7, 8) for step in (10, 20, 30, 40)]
    rows += [("A; 1", "x", seed, 2 * step, step) for seed in (0, 1) for step in (20, 40)]
    rows += [("b", "x", 0, 5, 40)]
    result = report(scores=table(*rows))
    nested = write.marl_eval(result.history, result.scores)

    def entry(first, last):
        return {
            "step_1": {"step_count": 20, "return": [first]},
            "step_2": {"step_count": 40, "return": [last]},
            "absolute_metrics": {"return": [last]},
        }

    assert nested["shoal"]["x"] == {
        "a; 1": {"seed_0": entry(20, 40), "seed_1": entry(20, 40)},
        "A; 1'": {"seed_0": entry(40, 80), "seed_1": entry(40, 80)},
    }
    assert list(nested["shoal_2"]["x"]) == ["b"]
    assert noted(result, "2 environments: shoal, shoal_2")


def test_a_single_seed_has_no_interval():
    result = report(scores=table(*grid("a", x=[1]), *grid("b", x=[2])))
    assert not any(axes.patches for axes in result.figures()["aggregates"].axes)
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
    result = report(
        scores=table(*grid("a", x=[1, 1], y=[9, 9]), *grid("b", x=[2, 2])), normalized=True
    )
    assert estimates(result) == {"a": 1, "b": 2}
    assert noted(result, "Shown by task alone: y")


def test_labels_stay_text_and_the_page_fetches_nothing(tmp_path):
    labels = ["<script>alert(1)</script>", "=1+1", "$\\oops{$", "_hidden", "../up"]
    result = report(scores=table(*(r for a in labels for r in grid(a, **{"<b>": [1, 2]}))))
    dataclasses.replace(result, improvement=result.improvement[:0]).write("out")
    tags, texts, reader = [], [], html.parser.HTMLParser()
    reader.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    reader.handle_data = texts.append
    reader.feed((tmp_path / "out/report.html").read_text(encoding="utf-8"))
    assert {*labels, "<b>"} <= set(texts)
    assert not {"script", "b"} & {tag for tag, _ in tags}
    links = [value for _, named in tags for name, value in named.items() if name in ("src", "href")]
    assert len(links) == 3
    assert all(link.startswith("data:") for link in links)
    assert "\n'=1+1,iqm," in (tmp_path / "out/summary.csv").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to report"),
        ({"resample": 3}, "no option 'resample'. Did you mean 'resamples'"),
        ({"intervals": "wide"}, "expanded"),
        ({"normalized": True, "reference": "r.csv"}, "need no reference"),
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
        (
            {"scores": table(("a", "x", 0, 1)), "reference": {"task": ["x"], "low": 9, "high": 1}},
            "low = 9 is above high = 1",
        ),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        report(**options, out="out")
    assert not list(tmp_path.iterdir())
