"""Which runs a report pools, and what it calls their algorithms and tasks."""

import itertools
import shutil
from pathlib import Path

import pandas as pd
import pytest
from commands import LINEAR, LINEAR_FLAGS, resume_linear, run

from shoal.agents import experiment
from shoal.agents.experiment import InputError, ReportOptions, RunOptions
from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.config.options import Effect
from shoal.agents.experiment.reporting import labels

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take")
AGENT, ODD = LINEAR["agent"], LINEAR["env"]
STORED = {name: option for name, option in RunOptions.describe().items() if option.stored}


def name(*sources, **options):
    """Returns the algorithm and the task of each configuration, and the notes."""
    notes = []
    given = [labels.Source(*item) for item in labels.flatten(sources)]
    series = labels.name_series(given, ReportOptions(**options), notes)
    return [s.algorithm for s in series], [s.task for s in series], " ".join(notes)


def algorithms(*sources, **options):
    return name(*sources, **options)[0]


def scores(*sources, **options):
    result = experiment.report(*sources, resamples=2, **options)
    return {(row.algorithm, row.task): row.score for row in result.scores.itertuples()}, result


@pytest.fixture
def path(trained):
    return shutil.copytree(trained.path, Path("copy"))


def another_value(option, value):
    if "|" in option.metavar:
        return next(word for word in option.metavar.split("|") if word != value)
    if isinstance(value, bool):
        return not value
    if option.metavar == "FILE,...":
        return ["other"]
    return (value or 0) + 1 if option.metavar in ("N", "X", "SIZE") else "other"


@pytest.mark.parametrize("key", STORED)
def test_exactly_the_options_that_change_learning_or_scoring_keep_runs_apart(derive, key):
    first = derive()
    value = another_value(STORED[key], first.manifest.get(key))
    names = algorithms({"a": [first, derive(**{key: value})]})
    if STORED[key].effect in (Effect.LEARNING, Effect.SCORING):
        assert names == [f"a ({key}={parsing.text(x)})" for x in (first.manifest[key], value)]
    else:
        assert names == ["a", "a"]


def test_directories_pool_only_where_their_settings_agree(derive):
    first, more = derive(seeds=2), derive(first_seed=2, settings={"weight": 1.0}, eval_seed=1)
    means, _ = scores({"a": [first, derive(settings={"weight": 3.0})]})
    assert means == {("a", ODD): 16, ("a (weight=3)", ODD): 48}
    result = scores({"a": [first, more]})[1]
    assert result.scores[["algorithm", "seed"]].to_numpy().tolist() == [["a", s] for s in "012"]
    assert f"a on {ODD} pools runs whose eval_seed differ." in result.notes
    with pytest.raises(InputError, match="with seed 0 comes twice"):
        experiment.report(first, first)


def test_a_name_does_not_depend_on_how_its_settings_were_given(derive):
    swept = derive(sweep={"weight": [1], "growth": [1, 2]})
    apart = [derive(sweep={"weight": [1]}, settings={"growth": g, "env.scale": 2}) for g in (1, 2)]
    names, tasks, _ = name({"a": [swept, *apart]})
    assert names == ["a (growth=1, weight=1)", "a (growth=2, weight=1)"] * 2
    assert tasks == [ODD, ODD, *[f"{ODD} (env.scale=2)"] * 2]


def test_the_manifests_labels_name_runs_unless_the_report_is_given_others(derive):
    ours = [
        derive(algorithm="ours", task="x", agent="python:linear_agent", env=f"python:<{env}>")
        for env in ("odd", "named")
    ]
    assert name(ours) == (["ours"] * 2, ["x"] * 2, "")
    assert name({"b": ours[0]}, ours[1], tasks={ours[1]: "y"})[:2] == (["b", "ours"], ["x", "y"])
    swept = derive(algorithm="ours", task="x", sweep={"weight": [2]}, settings={"env.scale": 3})
    assert name(swept)[:2] == (["ours (weight=2)"], ["x (env.scale=3)"])


def test_objects_passed_from_python_are_not_assumed_to_be_the_same(derive):
    envs = [derive(out, env="python:<Env>") for out in ("one", "two")]
    assert name(envs)[1] == ["python:<Env> in one", "python:<Env> in two"]
    assert name(envs, tasks={"one": "x", envs[1]: "x"})[1] == ["x", "x"]
    with pytest.raises(InputError, match="three, which is not among the run directories"):
        name(envs, tasks={"three": "x"})
    for entries in ({"agent": "python:linear_agent"}, {"own_parts": ["network"]}):
        ours = [derive(**entries), derive(**entries)]
        assert (len(set(algorithms(ours))), algorithms({"a": ours})) == (2, ["a", "a"])


def test_code_from_before_and_after_an_edit_is_not_pooled(derive):
    runs = [derive(), derive(), derive(sources={AGENT: "1234567890", ODD: "abcdefabcd"})]
    names, tasks, notes = name(runs)
    assert names[0] == names[1] != names[2] == f"{AGENT} (code=1234567)"
    assert tasks[0] == tasks[1] != tasks[2] == f"{ODD} (code=abcdefa)"
    assert "differs between directories" in notes and "was edited between directories" in notes
    *named, notes = name({"a": runs}, tasks=dict.fromkeys(runs, "x"))
    assert named == [["a"] * 3, ["x"] * 3] and "before and after its code was edited" in notes


def test_an_extended_run_is_not_pooled_with_plain_or_resumed_ones(derive, path):
    extended = resume_linear(path, steps=32)[[0]]
    resumed = derive(steps=32, earlier=[extended.manifest["earlier"][0] | {"steps": 32}])
    names = algorithms({"a": [derive(steps=32), extended, resumed]})
    assert names == ["a", "a (extended_from=16)", "a"]


def test_a_swept_env_makes_tasks_unless_algorithms_are_asked_for(trained, derive):
    runs = {"light": trained, "heavy": derive(sweep={"env.scale": [1, 10]}, settings={"weight": 2})}
    names, tasks, notes = name(runs, env_sweeps="algorithms")
    assert names[:2] == ["light (env.scale=1)", "light (env.scale=10)"] and set(tasks) == {ODD}
    assert "differ in env.scale ran in different envs" in notes
    means, result = scores(runs)
    assert means == {
        ("light", f"{ODD} (env.scale=1)"): 16,
        ("light", f"{ODD} (env.scale=10)"): 160,
        ("heavy", f"{ODD} (env.scale=1)"): 32,
        ("heavy", f"{ODD} (env.scale=10)"): 320,
    }
    assert result.improvement.iloc[0].tolist()[:3] == ["heavy", "light", 1]
    assert "runs of light scored alike" in str(result) and "different envs" not in str(result)


def test_an_env_setting_at_its_default_makes_no_other_task(trained, derive):
    tasks = name(derive(), derive(settings={"env.scale": 1}), trained)[1]
    assert tasks == [ODD, ODD, ODD, f"{ODD} (env.scale=10)"]


def test_the_task_is_the_env_of_a_later_evaluation(path):
    other = shutil.copytree(path, Path("other"))
    for folder, flags in ((path, ["5"]), (other, ["0.5", "--runs=0,1"])):
        options = [f"--set=env.scale={flags[0]}", *flags[1:], f"--out={folder}/again.csv"]
        assert run("evaluate", folder, *LINEAR_FLAGS, *options) == 0
    means, result = scores({"a": path, "b": other}, evaluations="again.csv")
    assert means == {
        ("a (trained env.scale=1)", f"{ODD} (env.scale=5)"): 80,
        ("a (trained env.scale=10)", f"{ODD} (env.scale=5)"): 80,
        ("b (trained env.scale=1)", f"{ODD} (env.scale=0.5)"): 8,
    }
    assert "No task is common" in str(result) and "not evaluated again: run 2, 3" in str(result)
    assert result.training_curves.empty
    episodes = pd.read_csv(path / "again.csv")
    both = pd.concat([episodes.assign(eval_max_steps=limit) for limit in (3, 4)])
    both.to_csv(path / "both.csv", index=False)
    with pytest.raises(InputError, match="mix several values of eval_max_steps"):
        experiment.report(path, evaluations="both.csv")


def test_another_env_and_the_settings_that_it_took_are_recorded(path):
    runs = experiment.load(path, agent=AGENT, env="import:own_envs.twin")
    episodes = runs.evaluate(eval_max_steps=2)
    episodes.to_csv(path / "twin.csv", index=False)
    assert list(episodes)[6:] == ["env", "env.scale", "eval_max_steps"]
    assert scores({"a": runs}, evaluations="twin.csv")[0] == {
        ("a (trained env.scale=1)", "import:own_envs.twin (env.scale=1)"): 4,
        ("a (trained env.scale=10)", "import:own_envs.twin (env.scale=10)"): 40,
    }


@pytest.mark.filterwarnings("ignore:.*cut short")
@pytest.mark.parametrize("flags", [None, [], ["--runs=0,1"], ["--eval_episodes=2"], ["--step=all"]])
def test_evaluations_that_were_cut_short_anywhere_are_refused(path, flags):
    other = None if flags is None else "again.csv"
    if other:
        assert run("evaluate", path, *LINEAR_FLAGS, *flags, f"--out={path / other}") == 0
    assert scores(path, evaluations=other)[0]
    file = path / (other or "eval.csv")
    lines = file.read_text().splitlines(keepends=True)
    for kept in range(1, len(lines)):
        file.write_text("".join(lines[:kept]))
        with pytest.raises(InputError, match="cut short"):
            experiment.report(path, evaluations=other)


@pytest.mark.parametrize(
    "names", [*itertools.permutations(["walk", "quadruped:walk", "walker:walk"])]
)
def test_a_prefix_that_is_no_suite_is_part_of_the_name(names):
    assert labels.unify_tasks([], names) == {name: name for name in names}
    assert labels.find_task("walker:walk", [n for n in names if n != "walker:walk"]) is None


def test_a_bare_name_joins_a_suites_only_if_there_is_one():
    for outside in itertools.permutations(["pong", "Pong", "envpool:Pong"]):
        assert set(labels.unify_tasks([], outside).values()) == {"envpool:Pong"}
    with pytest.raises(InputError, match="could be 'envpool:A' or 'gymnax:A'"):
        labels.unify_tasks(["gymnax:A", "envpool:A"], ["A"])
    assert labels.find_task("gymnax:A", ["a", "envpool:A"]) == "a"
