"""Reports on runs whose envs differ, in training or in a later evaluation."""

import importlib
import shutil
import sys
from pathlib import Path

import linear_agent
import pandas as pd
import pytest
from commands import LINEAR_FLAGS, resume_linear, run, stop_at, train_linear

from shoal.agents import experiment
from shoal.agents.experiment import InputError

pytestmark = pytest.mark.filterwarnings("ignore:Evaluation may take")
ODD = "import:own_envs.odd"


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """A weight w earns 16 w times the env's scale."""
    options = {"seeds": 2, "sweep": {"env.scale": [1, 10]}}
    return {
        name: train_linear(
            **options, settings={"weight": w}, out=tmp_path_factory.mktemp(name)
        ).path
        for name, w in (("light", 1), ("heavy", 2))
    }


def again(path, name, *flags):
    assert run("evaluate", path, *LINEAR_FLAGS, *flags, f"--out={path / name}") == 0


def scores(result):
    return {(row.algorithm, row.task): row.score for row in result.scores.itertuples()}


def test_a_swept_env_makes_tasks_unless_algorithms_are_asked_for(paths):
    plain = experiment.report(paths, env_sweeps="algorithms", resamples=10)
    assert any("differ in env.scale played different envs" in note for note in plain.notes)
    assert any("scored alike" in note for note in plain.notes)
    result = experiment.report(paths, resamples=10)
    assert scores(result) == {
        ("light", f"{ODD} (env.scale=1)"): 16,
        ("light", f"{ODD} (env.scale=10)"): 160,
        ("heavy", f"{ODD} (env.scale=1)"): 32,
        ("heavy", f"{ODD} (env.scale=10)"): 320,
    }
    assert result.improvement.iloc[0].tolist()[:3] == ["heavy", "light", 1]
    assert not any("different envs" in note for note in result.notes)


def test_the_task_is_the_env_that_a_later_evaluation_played(paths):
    again(paths["light"], "other.csv", "--set=env.scale=5")
    again(paths["heavy"], "other.csv", "--set=env.scale=0.5", "--runs=0,1")
    result = experiment.report(paths, evaluations="other.csv", resamples=10, out="out")
    assert scores(result) == {
        ("light (trained env.scale=1)", f"{ODD} (env.scale=5)"): 80,
        ("light (trained env.scale=10)", f"{ODD} (env.scale=5)"): 80,
        ("heavy (trained env.scale=1)", f"{ODD} (env.scale=0.5)"): 16,
    }
    assert any("No task is common" in note for note in result.notes)
    assert any("not evaluated again: run 2, 3" in note for note in result.notes)
    assert result.training_curves.empty


def test_another_env_and_the_settings_that_it_took_are_recorded(paths):
    runs = experiment.load(paths["light"], agent="import:linear_agent", env="import:own_envs.twin")
    episodes = runs.evaluate(eval_max_steps=2)
    episodes.to_csv(runs.path / "twin.csv", index=False)
    assert list(episodes)[6:] == ["env", "env.scale", "eval_max_steps"]
    result = experiment.report({"a": runs}, evaluations="twin.csv", resamples=10)
    assert scores(result) == {
        ("a (trained env.scale=1)", "import:own_envs.twin (env.scale=1)"): 4,
        ("a (trained env.scale=10)", "import:own_envs.twin (env.scale=10)"): 40,
    }


def test_evaluations_under_two_conditions_are_not_averaged(paths):
    runs = experiment.load(paths["light"], agent="import:linear_agent", env=ODD)
    both = pd.concat([runs.evaluate(), runs.evaluate(settings={"env.scale": 3})])
    both.to_csv(runs.path / "both.csv", index=False)
    with pytest.raises(InputError, match=r"mix several values of env\.scale"):
        experiment.report(runs, evaluations="both.csv")


def test_code_from_before_and_after_an_edit_is_not_pooled(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    texts = {
        "edited_agent": Path(linear_agent.__file__).read_text(),
        "edited_env": "import own_envs\n\ndef make():\n    return own_envs.odd()\n",
    }
    for seed, ending in enumerate(["", "", "EDITED = True\n"]):
        for name, text in texts.items():
            (tmp_path / f"{name}.py").write_text(text + ending)
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        own = {"agent": "import:edited_agent", "env": "import:edited_env.make"}
        train_linear(**own, first_seed=seed, out=f"run{seed}")
    folders = ["run0", "run1", "run2"]
    apart = experiment.report(folders, resamples=10).scores
    for name in ("algorithm", "task"):
        assert apart[name][0] == apart[name][1] != apart[name][2]
    named = experiment.report({"a": folders}, tasks=dict.fromkeys(folders, "x"), resamples=10)
    assert scores(named) == {("a", "x"): 16}
    assert any("before and after its code was edited" in note for note in named.notes)


def test_extended_and_pipelined_runs_are_not_pooled_with_plain_ones():
    train_linear(out="plain")
    train_linear(steps=8, first_seed=1, out="extended")
    resume_linear("extended", steps=16)
    with pytest.raises(KeyboardInterrupt):
        train_linear(first_seed=2, callback=stop_at(4), out="resumed")
    resume_linear("resumed")
    result = experiment.report({"a": ["plain", "extended", "resumed"]}, resamples=10)
    assert result.scores["algorithm"].tolist() == ["a", "a (extended_from=8)", "a"]
    other = shutil.copytree("plain", Path("pipelined")) / "manifest.json"
    other.write_text(other.read_text().replace("synchronous", "pipelined"))
    result = experiment.report({"a": ["resumed", "pipelined"]}, resamples=10)
    assert result.scores["algorithm"].tolist() == ["a (loop=synchronous)", "a (loop=pipelined)"]


@pytest.mark.filterwarnings("ignore:.*cut short")
@pytest.mark.parametrize("flags", [None, [], ["--runs=0,1"], ["--eval_episodes=3"], ["--step=all"]])
def test_evaluations_that_were_cut_short_anywhere_are_refused(paths, flags):
    path = shutil.copytree(paths["light"], Path("copy"))
    name = None if flags is None else "again.csv"
    if name:
        again(path, name, *flags)
    assert len(experiment.report(path, evaluations=name, resamples=2).scores)
    file = path / (name or "eval.csv")
    lines = file.read_text().splitlines(keepends=True)
    for kept in range(1, len(lines)):
        file.write_text("".join(lines[:kept]))
        with pytest.raises(InputError, match="cut short"):
            experiment.report(path, evaluations=name)


def test_an_evaluation_of_an_earlier_step_does_not_leave_only_the_diverged_to_rank():
    path = train_linear(configs=[{"growth": 2}, {"growth": 1e15}], eval_every=4, out="d").path
    again(path, "early.csv", "--step=8")
    with pytest.raises(InputError, match=r"run 0 only before its last step, 16.*--step=all"):
        experiment.report(path, evaluations="early.csv")


def test_an_env_setting_at_its_default_makes_no_other_task(paths):
    runs = {"unset": train_linear(), "set": train_linear(settings={"env.scale": 1})}
    assert scores(experiment.report(runs, {"swept": paths["light"]}, resamples=10)) == {
        ("unset", ODD): 16,
        ("set", ODD): 16,
        ("swept", ODD): 16,
        ("swept", f"{ODD} (env.scale=10)"): 160,
    }


def test_mistakes_say_what_to_do(paths):
    with pytest.raises(InputError, match=r"inside its run directory.*--out=.*absent\.csv"):
        experiment.report(paths, evaluations="absent.csv")
    with pytest.raises(KeyboardInterrupt):
        train_linear(callback=stop_at(4), out="stopped")
    with pytest.raises(InputError, match=r"No run has finished.*--resume"):
        experiment.report("stopped")
