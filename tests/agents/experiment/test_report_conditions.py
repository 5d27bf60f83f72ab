"""Reports on runs whose envs differ, in training or in a later evaluation."""

import pandas as pd
import pytest
from commands import LINEAR_FLAGS, run, stop_at, train_linear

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


def test_a_swept_env_is_warned_of_and_may_make_tasks(paths):
    plain = experiment.report(paths, resamples=10)
    assert any("differ in env.scale played different envs" in note for note in plain.notes)
    assert any("have no width" in note for note in plain.notes)
    result = experiment.report(paths, env_sweeps="tasks", resamples=10)
    assert scores(result) == {
        ("light", f"{ODD} (env.scale=1)"): 16,
        ("light", f"{ODD} (env.scale=10)"): 160,
        ("heavy", f"{ODD} (env.scale=1)"): 32,
        ("heavy", f"{ODD} (env.scale=10)"): 320,
    }
    assert result.improvement.iloc[0].tolist() == ["heavy", "light", 1, 1, 1]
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


def test_mistakes_say_what_to_do(paths):
    with pytest.raises(InputError, match=r"inside its run directory.*--out=.*absent\.csv"):
        experiment.report(paths, evaluations="absent.csv")
    with pytest.raises(KeyboardInterrupt):
        train_linear(callback=stop_at(4), out="stopped")
    with pytest.raises(InputError, match=r"No run has finished.*--resume"):
        experiment.report("stopped")
