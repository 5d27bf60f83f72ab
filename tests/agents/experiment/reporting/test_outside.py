"""Outside scores give the right numbers, or a message that names the cause."""

import collections
import json
from pathlib import Path

import hypothesis
import numpy as np
import pandas as pd
import pytest
from hypothesis import strategies as st

from shoal.agents import experiment
from shoal.agents.experiment import InputError, ReportOptions
from shoal.agents.experiment.reporting import outside
from shoal.agents.experiment.reporting.scores import collect

HEADER = "algorithm,task,seed,score\n"
A, B = "a,x,0,1\na,x,1,2\n", "b,x,0,3\nb,x,1,4\n"
BOTH = {("a", "x"): [1, 2], ("b", "x"): [3, 4]}
STEPS = "algorithm,task,seed,step,score\na,x,0,9,1\na,x,0,10,2\na,x,1,9,3\na,x,1,10,"


def saved(scores):
    if not isinstance(scores, str):
        return scores
    Path("s.csv").write_text(scores, encoding="utf-8")
    return "s.csv"


def report(scores, **options):
    return experiment.report(scores=saved(scores), resamples=2, **options)


def finals(scores, **options):
    final = collect([], ReportOptions(scores=saved(scores), **options), []).final
    return final.groupby(["algorithm", "task"])["score"].agg(list).to_dict()


@pytest.mark.parametrize(
    "scores",
    [
        HEADER + A + HEADER + B,
        HEADER + A + "\ufeffTask,Seed,Algorithm,Step,Score\nx,0,b,5,3\nx,1,b,5,4\n",
        "task,seed,a\nx,0,1\nx,1,2\n" + HEADER + B,
        HEADER + A + "a,x,mean,1.5\na,x,Std.,0.7\n" + B + "b,x,mean ± std,3.5 ± 0.7\nMean,,,2.5\n",
        "algorithm,task,seed,score,2024\n" + (A + B).replace("\n", ",z\n"),
        "Game;Seed;a;a std;b;Notes\nx;0;1,0;9;3;ok\nx;1;2;9;4;\nMedian HNS;;1,5;;3,5;\n",
        pd.DataFrame({"task": "x", "seed": [0, 1], "a": [1, 2], "b": [3, 4]}).set_index("task"),
        HEADER + A + B + "a,x,mean_of_2,9\na,x,std_2,9\na,x,CI95,9\nmean,x,0,9\na,Overall,0,9\n",
        HEADER + "a,x,brave-sun-1,1\na,x,abcdef,2\n" + B,
        "task;seed;step;a;b\nx;0;100.000;1,0;3\nx;1;100000;2;4\n",
        {"a": {"x": [1, 2], "mean": 1.5}, "b": {"x": [3, 4]}, "std": {"x": [1, 1]}},
        {"a": {"x": [1, 2]}, "b": pd.DataFrame({"x": [3, 4]})},
    ],
)
def test_the_same_scores_in_many_forms(scores):
    assert finals(scores) == BOTH


def test_a_papers_table_has_one_run_a_cell_and_may_be_its_own_reference():
    text = "Game,Random,Human,DQN,2024\nPong,-20,20,10,-\nAlien,0,100,50,200\nMean,,,0.6,2\n"
    got = finals(text, reference="s.csv", columns={"low": "random", "high": "Human"})
    assert got == {("DQN", "Pong"): [0.75], ("DQN", "Alien"): [0.5], ("2024", "Alien"): [2]}


def test_no_task_or_algorithm_is_dropped_for_its_name():
    tasks = ["Sum", "Count", "max", "Median Filter", "pick_and_place_se", "mean-field"]
    names = ["PPO-SE", "SAC-CI", "R-max"]
    frame = pd.DataFrame(1, tasks, names)
    for scores in (frame, frame.to_csv()):
        notes = []
        (table,) = outside.Reader(ReportOptions(scores=saved(scores)), notes).scores()
        assert len(table) == 18 and set(table["task"]) == set(tasks)
        assert "wide table of the algorithms PPO-SE, SAC-CI, R-max." in notes[0]


def test_the_user_may_say_which_columns_are_algorithms():
    got = finals("game,PPO,PPO-SE,time\nx,1,2,3\n", columns={"algorithms": "PPO,PPO-SE"})
    assert got == {("PPO", "x"): [1], ("PPO-SE", "x"): [2]}


def test_a_column_that_splits_a_task_is_not_passed_over():
    text = "algorithm,domain,task,seed,score\na,walker,walk,0,9\na,dog,walk,1,1\n"
    with pytest.raises(InputError, match=r"walker, dog.*--columns=domain=domain"):
        report(text)
    got = finals(text, columns={"domain": "domain"})
    assert got == {("a", "walker:walk"): [9], ("a", "dog:walk"): [1]}
    assert (
        "column body (walker, dog), and are pooled"
        in report(text.replace("domain", "body")).notes[0]
    )


def test_only_the_rows_of_a_reference_that_are_used_must_be_valid():
    reference = {"task": ["x", "cost"], "low": [0, 9], "high": [2, 1]}
    assert finals(HEADER + A, reference=reference) == {("a", "x"): [0.5, 1]}


def test_arrays_of_raw_returns_are_not_pooled():
    raw = {"a": [[20, 9000], [21, 9100]]}
    assert report(raw).summary.query("metric == 'iqm'")["estimate"].tolist() == [20.5, 9050]
    assert report(raw, normalized=True).summary["estimate"][0] == 4510.5
    assert report({"a": [[1, 40], [2, 50]]}).summary["estimate"][0] == 21


def test_json_loses_no_entry_and_its_null_is_a_blank():
    path = Path("s.json")
    path.write_text('{"a": {"x": [1]}, "a": {"x": [2]}}')
    with pytest.raises(InputError, match="the key 'a' comes 2 times"):
        report(path)
    path.write_text('{"a": {"x": [1, null, 3]}}')
    with pytest.raises(InputError, match=r"seed 1 is blank.*--blank_scores"):
        report(path)
    assert finals(path, blank_scores="skip") == {("a", "x"): [1, 3]}
    assert finals(path, blank_scores="diverged") == {("a", "x"): [1, 1, 3]}


def test_two_spellings_of_a_task_make_one_run_with_one_last_score():
    assert finals(STEPS.replace("a,x,0,9,1", "a,gymnax:x,0,9,nan") + "4") == {
        ("a", "gymnax:x"): [2, 4]
    }


def test_a_mapped_title_comes_before_our_own():
    text = "agent,task,run,score,return\na,x,0,9,1\na,x,1,9,2\n"
    columns = {"algorithm": "agent", "seed": "run", "score": "return"}
    assert finals(text, columns=columns) == {("a", "x"): [1, 2]}


def test_a_blank_score_is_no_divergence_unless_the_user_says_so():
    assert finals(STEPS, blank_scores="skip") == {("a", "x"): [2, 3]}
    assert finals(STEPS.replace(",9,", ",1,"), blank_scores="skip") == {("a", "x"): [2, 3]}
    assert finals(STEPS, blank_scores="diverged") == finals(STEPS + "nan") == {("a", "x"): [2, 1]}
    assert finals(STEPS + "\na,x,1,10,5\na,x,1,5,NA") == {("a", "x"): [2, 5]}


def test_rliables_arrays_are_pooled_as_rliable_pools_them():
    array = np.array([[0, 10], [1, 11], [2, 12], [3, 100]])
    np.savez("s.npz", a=array)
    Path("s.json").write_text(json.dumps({"a": array.tolist()}))
    frames = np.stack([0 * array, array], axis=-1)
    for scores in ({"a": array}, {"a": frames}, Path("s.npz"), Path("s.json")):
        assert report(scores).summary["estimate"].tolist() == [6.5, 17.375, 17.375, 0.125]
    reference = {"task": ["y", "x"], "low": [10, 0], "high": [12, 2]}
    expected = {("a", "x"): [0, 0.5, 1, 1.5], ("a", "y"): [0, 0.5, 1, 45]}
    assert finals({"a": array}, array_tasks=["x", "y"], reference=reference) == expected
    Path("a.json").write_text(json.dumps(dict(zip("xy", array.T.tolist(), strict=True))))
    assert finals(Path("a.json"), reference=reference) == expected


ODD_CELLS = st.sampled_from(["", "nan", "1e400", "1,5", "-", "mean", '"', "\0"])
CELL = st.integers(2, 9).map(str) | ODD_CELLS | st.text(max_size=4)


@pytest.mark.parametrize("header", [HEADER, "task,seed,a,b\n", "task,low,high\n"])
def test_a_table_with_any_one_cell_replaced_is_read_or_refused_with_a_sentence(header):
    outcomes = collections.Counter()
    rows = {HEADER: A, "task,seed,a,b\n": "x,0,1,3\nx,1,2,4\n"}.get(header, "x,0,1\ny,0,2\n")

    @hypothesis.settings(max_examples=40)
    @hypothesis.given(CELL, st.integers(0, 2), st.sampled_from(",;\t"))
    def check(cell, column, delimiter):
        first, second = (row.split(",") for row in rows.split())
        second[column - 3] = cell
        lines = (header.strip().split(","), first, second)
        Path("t.csv").write_text("\n".join(map(delimiter.join, lines)), encoding="utf-8")
        reader = outside.Reader(ReportOptions(scores="t.csv", reference="t.csv"), [])
        try:
            table = reader.reference(["x"]) if "low" in header else reader.scores()[0]
        except InputError as error:
            assert str(error).endswith((".", "?"))
            outcomes["refused"] += 1
        else:
            # The row that was left alone is read right.
            assert table.iloc[0]["high" if "low" in header else "score"] == 1
            outcomes["read"] += 1

    check()
    assert outcomes["read"] >= 10, outcomes


@pytest.mark.parametrize(
    ("scores", "options", "message"),
    [
        (STEPS, {}, "line 5: the last score of a on x with seed 1 is blank"),
        (HEADER + A + "a,x,Mittel,1.5", {}, "line 4 has the seed 'Mittel' among numbered ones"),
        (HEADER + "0,a,x,0,1," + HEADER + B, {}, "line 2 has a row and then a header"),
        (HEADER + A.strip() + HEADER + B, {}, "line 3 has a row and then a header"),
        ("algorithm,tsak,seed,score\n" + A + HEADER + B, {}, "line 2 looks like a row"),
        (HEADER + A + (HEADER + B).replace(",", ";"), {}, "line 4 has 1 cells"),
        ("algorithm,env,seed,score\n" + A, {}, "give --columns=task=TITLE"),
        ("agent,task,seed,return\n" + A, {}, "--columns=algorithm=TITLE,score=TITLE"),
        (HEADER + A, {"columns": {"score": "retrun"}}, "No table has the column 'retrun'"),
        (HEADER + A, {"columns": {"return": "score"}}, "'return' is no NAME"),
        ({"a": np.ones((2, 2)), "b": np.ones((2, 3))}, {}, "differ in their numbers of columns"),
        ([{"a": np.ones((2, 2))}, {"b": np.ones((2, 3))}], {}, "differ in their numbers of"),
        ("task,seed,return,length,wall_time\nx,0,1,2,3", {}, "return, length, wall_time may be no"),
        ("task,steps,a\nx,1,2", {}, "steps may be no algorithms.*--columns"),
        ("game,seed0,seed1\nx,1,2", {}, "seed0, seed1 may be no"),
        ("game,a_mean,a_max,a_n,a_stderr\nx,1,2,3,4", {}, "a_max, a_n may be no"),
        ("game,PPO,PPO-SE\nx,1,2", {}, "PPO-SE may be no.*--columns=algorithms="),
        ({"a": np.ones(3)}, {}, r"has the shape \(3,\)"),
        ({"a": np.ones((2, 2))}, {"array_tasks": ["x"]}, "2 columns, for 1 names of tasks"),
        ({"a": np.ones((2, 2))}, {"array_tasks": ["x", "x"]}, "with seed 0 comes twice"),
        ({"a": np.ones((2, 2))}, {"tasks": ["x", "y"]}, "For arrays: array_tasks"),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_cause(scores, options, message):
    with pytest.raises(InputError, match=message):
        report(scores, **options)
