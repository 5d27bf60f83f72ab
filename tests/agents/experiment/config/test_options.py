import dataclasses
import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import LINEAR, contents, run, train_linear

from shoal.agents import experiment
from shoal.agents.experiment import Effect, InputError, RunOptions, SearchOptions

ROOT = Path(__file__).parents[4]
REQUIRED = {"agent": "ppo", "env": "toy:match", "steps": "2e3"}


def test_text_is_parsed_none_is_the_default_and_parsing_again_changes_nothing():
    options = RunOptions(**REQUIRED, seeds=None, memory_limit="2KiB", actor_devices="1,0")
    found = options.steps, options.seeds, options.memory_limit, options.actor_devices
    assert found == (2000, 1, 2048, (1, 0))
    assert dataclasses.replace(options) == options


def test_options_are_selected_by_their_declarations():
    pooled = RunOptions.names(Effect.LEARNING, Effect.SCORING, stored=True)
    assert {*pooled} == {"agent", "steps", "preset", "loop", "eval_actions", "eval_max_steps"} | {
        "stop_return",
        "patience",
        "eval_epsilon",
        "replay",
        "init_from",
        "dataset",
    }
    assert SearchOptions.names(resumable=True) == ["trials", "trials_at_once", "storage"]


def test_of_the_options_that_change_results_only_the_budget_can_change_on_resuming():
    harmless = RunOptions.names(Effect.OUTPUT, Effect.RESOURCES)
    # A dataset may move, but its digest must stay.
    assert {*RunOptions.names(resumable=True)} - {*harmless} == {"steps", "dataset"}


@pytest.mark.parametrize("binary", ["train", "search"])
def test_each_option_is_in_the_signature_the_docstring_and_the_flags(binary, capsys):
    function, declared = getattr(experiment, binary), RunOptions.describe()
    if binary == "search":
        declared |= SearchOptions.describe()
        for name in ("sweep", "configs", "stop_return", "patience", "max_time"):
            del declared[name]
    assert run(binary, "--help") == 0
    help_text = " ".join(capsys.readouterr().out.split())
    for name, option in declared.items():
        assert inspect.signature(function).parameters[name].default == option.default
        assert f"  {name}: " in function.__doc__
        assert (option.help in help_text) == (option.metavar is not None)


def test_an_unknown_option_is_refused_by_name():
    with pytest.raises(InputError, match=r"train has no option 'seed'\. Did you mean 'seeds'"):
        experiment.train(**REQUIRED, seed=3)
    with pytest.raises(InputError, match="search has no option 'sweep'"):
        experiment.search(**REQUIRED, sweep={"discount": [0.5]})
    with pytest.raises(InputError, match="Objective has no option 'tensorboard'"):
        experiment.Objective(**REQUIRED, tensorboard=True)


NEW_OPTION = """
    action_repeat: int = count("Repeats each action.", Effect.LEARNING, 4, low=1, former=1)
    # fmt: on
"""
USES_IT = """
import json
from commands import LINEAR_FLAGS, run
from shoal.agents import experiment

common = *LINEAR_FLAGS, "--steps=8", "--eval_episodes=1", "--checkpoint_every=0"
run("train", "--help")
run("train", *common, "--action_repeat=0")
run("train", *common, "--out=four")
run("train", *common, "--out=two", "--action_repeat=2")
run("train", *common, "--out=two", "--action_repeat=3", "--resume")
run("report", "two", "four", "--out=report")
run("search", *common, "--space=weight=choice:2", "--trials=1", "--action_repeat=2", "--out=search")
print("stored:", experiment.load("old").manifest["action_repeat"])
"""


@pytest.mark.slow
def test_one_declaration_reaches_flags_manifests_resuming_reports_and_searches(monkeypatch):
    for folder in ("agents", "blocks", "envs"):
        shutil.copytree(ROOT / folder, f"shoal/{folder}")
    source = Path("shoal/agents/experiment/config/run_options.py")
    source.write_text(source.read_text().replace("\n    # fmt: on\n", NEW_OPTION))
    shutil.copytree(ROOT / "tests/saved/version-1/run", "old")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support"))
    done = subprocess.run([sys.executable, "-c", USES_IT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--action_repeat=N         Repeats each action. Default: 4." in done.stdout
    assert "action_repeat = 0 must be at least 1" in done.stderr
    assert json.loads(Path("four/manifest.json").read_text())["action_repeat"] == 4
    assert "trained with action_repeat = 2, and this has 3" in done.stderr
    assert all(f"{LINEAR['agent']} (action_repeat={n})" in done.stdout for n in (2, 4))
    assert "--action_repeat=2\n" in Path("search/best.flags").read_text()
    assert "stored: 1" in done.stdout


def test_a_finished_experiment_takes_new_labels_and_keeps_its_results():
    path = train_linear(algorithm="first").path
    before = contents(path)
    experiment.resume(path, **LINEAR, task="doubling", verbose=False)
    manifest, after = experiment.load(path).manifest, contents(path)
    assert (manifest["algorithm"], manifest["task"]) == ("first", "doubling")
    assert {name for name in before if before[name] != after[name]} == {"manifest.json"}
