import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import types
from pathlib import Path

import jax
import linear_agent
import numpy as np
import pandas as pd
import pytest
from commands import LINEAR, LINEAR_FLAGS, contents, resume_linear, run, stop_at, train_linear
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from shoal.agents import experiment
from shoal.agents.experiment import InputError
from shoal.agents.experiment.runners import advance, evaluators
from shoal.agents.experiment.training import trainer

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Evaluation may take")]

# Two groups of six runs, with noisy episodes that span iterations, and a third that diverge.
SWEEP = {
    "steps": 32,
    "seeds": 2,
    "sweep": {"growth": [1.5, 1e9, 0.5], "counts": [False, True]},
    "settings": {"env.length": 6, "env.noise": 1, "normalize_observations": True},
    "log_every": 12,
    "eval_every": 16,
    "eval_episodes": 2,
    "checkpoint_every": 8,
}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train_linear(**SWEEP, out=tmp_path_factory.mktemp("unbroken"))


@pytest.fixture(scope="module")
def _stopped(tmp_path_factory):
    out = tmp_path_factory.mktemp("stopped")
    with pytest.raises(KeyboardInterrupt):
        train_linear(**SWEEP, out=out, callback=stop_at(24))
    return out


@pytest.fixture
def stopped(_stopped, tmp_path):
    return shutil.copytree(_stopped, tmp_path / "my runs, déjà vu")


def assert_same(runs, other):
    for table in ("table", "training", "evaluations"):
        pd.testing.assert_frame_equal(*(getattr(r, table) for r in (runs, other)), check_exact=True)
    assert runs.snapshots == other.snapshots
    sound = runs.table["status"] == "ok"
    for step in runs.snapshots:
        leaves = (jax.tree.leaves(one[sound].policy(step)) for one in (runs, other))
        np.testing.assert_equal(*map(jax.device_get, leaves))


def test_a_sweep_goes_on_to_the_same_end_on_other_devices_and_says_from_where(
    stopped, unbroken, capsys
):
    assert run("train", f"--out={stopped}", "--resume", "--devices=1", *LINEAR_FLAGS) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "6 runs from step 24; 6 runs from step 0, having no checkpoint" in said
    resumed = experiment.load(stopped, **LINEAR)
    assert resumed.table["status"].tolist() == ["ok"] * 4 + ["diverged"] * 4 + ["ok"] * 4
    assert_same(resumed, unbroken)
    assert [len(one["devices"]) for one in (*resumed.manifest["earlier"], resumed.manifest)] == [
        2,
        1,
    ]


def test_a_wave_is_split_if_there_is_less_memory_on_resuming(stopped, unbroken):
    two_runs = trainer.prepare(LINEAR | SWEEP | {"sweep": {"counts": [True]}}, None, False)
    with pytest.raises(KeyboardInterrupt):
        limit = 1.1 * two_runs.layouts[0].peak
        resume_linear(stopped, memory_limit=limit, callback=stop_at(32, run=8))
    spans = experiment.load(stopped).manifest["groups"][0]["progress"]
    assert [(one["stop"], one["evaluated"]) for one in spans] == [(2, 32), (4, 32), (6, 16)]
    assert_same(resume_linear(stopped, memory_limit="1GiB"), unbroken)


@pytest.mark.parametrize("when", ["during", pytest.param("after", marks=pytest.mark.exhaustive)])
def test_whatever_a_kill_leaves_goes_on_to_the_same_files(when, tmp_path):
    """A copy taken in a callback is what a kill at that moment would leave, but for a torn row."""
    copies = []

    def copy(records):
        copies.append(shutil.copytree("whole", tmp_path / f"copy-{len(copies)}"))

    options = SWEEP | {"sweep": {"growth": [1.5, 1e9]}, "eval_when": when, "tensorboard": True}
    options |= {"log_every": 8, "checkpoint_every": 12}
    whole = train_linear(**options, out="whole", callback=copy)
    assert len(copies) == 7

    def events(folder):
        board = EventAccumulator(str(*folder.glob("tensorboard/run-1,*"))).Reload()
        return {
            tag: [(e.step, e.value) for e in board.Scalars(tag)] for tag in ("loss", "eval_return")
        }

    def results(folder):
        kinds = (".csv", ".safetensors", ".png")
        found = {name: data for name, data in contents(folder).items() if name.endswith(kinds)}
        return found | {"time.csv": experiment.load(folder).times[["run", "step"]].values.tolist()}

    for folder in copies:
        for log in (*folder.glob("[te]*.csv"), *folder.rglob("events.*")):
            log.write_bytes(log.read_bytes() + b"0,4,1")
        assert len(experiment.load(folder).training) % 2 == 0
        resume_linear(folder)
        assert results(folder) == results(whole.path)
        assert events(folder) == events(whole.path)
        assert [path.name for path in folder.glob("checkpoint/*")] == ["group-0.step-32.rows-0-3"]


@pytest.mark.exhaustive
def test_real_kills_lose_nothing():
    script = Path(__file__).parents[4] / "benchmarks" / "kills.py"
    done = subprocess.run([sys.executable, script, "--kills=4"], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("| equal |")) == (0, 3), done.stdout + done.stderr


def test_a_signal_in_the_middle_of_an_evaluation_loses_no_row_and_repeats_none(
    monkeypatch, unbroken
):
    rows = evaluators.episode_rows

    def signalling(entry, episodes):
        if (entry.run, entry.step) == (1, 32):
            os.kill(os.getpid(), signal.SIGTERM)
        return rows(entry, episodes)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(evaluators, "episode_rows", signalling)
        train_linear(**SWEEP | {"checkpoint_every": 0}, out="out")
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert experiment.load("out").evaluations["step"].max() == 16
    seen = []
    assert_same(resume_linear("out", callback=seen.extend), unbroken)
    assert [one.step for one in seen if one.run == 0] == [32]
    assert not list(Path("out/checkpoint").iterdir())


def test_a_programs_own_handler_runs_after_the_checkpoint_and_may_let_training_go_on():
    found = []
    before = signal.signal(signal.SIGTERM, lambda *_: found.extend(os.listdir("out/checkpoint")))  # noqa: PTH208
    try:
        runs = train_linear(
            out="out", callback=lambda new: new[0].step == 4 and signal.raise_signal(signal.SIGTERM)
        )
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (found, runs[0].status) == (["group-0.step-4.rows-0-0"], "ok")


def test_by_default_checkpoints_go_by_the_clock(monkeypatch):
    found = []
    monkeypatch.setattr(advance, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    train_linear(out="out", callback=lambda _: found.extend(Path("out").glob("checkpoint/*")))
    assert found[0].name == "group-0.step-4.rows-0-0"


def test_the_same_command_starts_resumes_and_then_changes_nothing(capsys):
    command = ["train", *LINEAR_FLAGS, "--sweep=weight=1,2", "--set=growth=2"]
    command += ["--eval_episodes=1", "--out=out", "--resume"]
    assert run(*command, "--steps=16") == 0

    def stamps():
        return {path: path.stat().st_mtime_ns for path in (Path("out"), *Path("out").rglob("*"))}

    before = contents("out"), stamps()
    assert run(*command, "--steps=16") == run(*command, "--steps=19") == 0
    assert capsys.readouterr().out.count("Every run in out has finished") == 2
    assert (contents("out"), stamps()) == before
    shutil.rmtree("out/checkpoint")
    assert resume_linear("out").table["eval_return"].tolist() == [256, 512]
    with pytest.raises(InputError, match="cannot be extended: its last checkpoint was deleted"):
        resume_linear("out", steps=32)
    assert experiment.load("out").table["status"].tolist() == ["ok", "ok"]


def test_more_steps_extend_a_finished_run_and_stretch_its_schedules(capsys):
    options = {"settings": {"growth": 2}, "sweep": {"weight": [1, 1e38]}, "log_every": 4}
    train_linear(steps=8, out="out", **options)
    runs = resume_linear("out", steps=80, verbose=True)
    assert "100% through them is 10% through" in " ".join(capsys.readouterr().out.split())
    first = runs[[0]].training
    assert first["loss"].tolist() == [2**i for i in range(1, 21)]
    np.testing.assert_allclose(first["progress"][:4], [0, 0.5, 0.1, 0.15], rtol=1e-6)
    assert runs.evaluations[["step", "return"]].to_numpy().tolist() == [[8, 64], [80, 2**24]]
    pd.testing.assert_frame_equal(runs.table, train_linear(steps=80, **options).table)


def test_with_its_checkpoint_missing_a_stopped_sweep_is_refused_and_loses_nothing(stopped):
    shutil.rmtree(stopped / "checkpoint")
    before = contents(stopped)
    assert any(name.startswith("policies/") for name in before)
    with pytest.raises(InputError, match=r"checkpoint/group-0\.step-24\.rows-0-5 is missing"):
        train_linear(**SWEEP, out=stopped, resume=True)
    assert contents(stopped) == before


def test_an_extension_can_be_lowered_and_a_small_one_has_a_training_return_of_its_own():
    options = {"settings": {"growth": 2, "weight": 1e3}, "log_every": 4, "out": "out"}
    train_linear(steps=80, **options)
    with pytest.raises(KeyboardInterrupt):
        resume_linear("out", steps=8000, callback=stop_at(84))
    with pytest.raises(InputError, match="only be raised above 84"):
        resume_linear("out", steps=84)
    resume_linear("out", steps=88)
    # The last iteration acts with a weight of 1000 * 2^22, and an episode pays 16 times that.
    assert resume_linear("out", steps=92).table["train_return"][0] == pytest.approx(16e3 * 2**22)


def test_deleted_snapshots_are_said_and_the_last_is_made_again():
    with pytest.raises(KeyboardInterrupt):
        train_linear(eval_every=4, eval_when="after", out="out", callback=stop_at(16))
    shutil.rmtree("out/policies")
    with pytest.warns(UserWarning, match="cannot be evaluated: 3"):
        assert resume_linear("out")[0].eval_return == 16


def test_empty_cells_odd_texts_and_functions_in_a_config_do_not_stand_in_the_way():
    def call():
        config = dataclasses.make_dataclass(
            "Config", [("squash", object, lambda x: x)], bases=(linear_agent.Config,), frozen=True
        )
        agent = types.SimpleNamespace(
            Config=config, Hypers=linear_agent.Hypers, make=linear_agent.make
        )
        table = [{"weight": 1, "env.limited": True}, {"weight": 2}]
        return train_linear(
            agent=agent, configs=table, settings={"tag": "inf"}, out="out", resume=True
        )

    assert call().table["eval_return"].tolist() == call().table["eval_return"].tolist() == [16, 32]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--set=weight=2", "weight = 1, and this has 2"),
        ("--set=env.noise=0", "env.noise = 1, and this has 0"),
        ("--set=growth=1.5", "growth = 1000000000, and this has 1.5"),
        ("--set=wieght=1", "Did you mean 'weight'"),
        ("--sweep=growth=1.5,0.5", "growth = 1.5,1000000000,0.5, and this has 1.5,0.5"),
        ("--sweep=growth=1.5,1e9,0.5", "counts = false,true, and this has no sweep of it"),
        ("--seeds=3", "seeds = 2, and this has 3"),
        ("--first_seed=1", "first_seed = 0, and this has 1"),
        ("--eval_episodes=9", "eval_episodes = 2, and this has 9"),
        ("--log_every=4", "log_every = 12, and this has 4"),
        ("--preset=none", "preset = auto, and this has none"),
        ("--agent=ppo", "agent = import:linear_agent, and this has ppo"),
        ("--env=toy:match", "env = import:own_envs.odd, and this has toy:match"),
        ("--steps=28", "steps can only be raised"),
        ("--noresume --steps=32", "Add --resume"),
    ],
)
def test_any_other_change_is_refused_by_name(stopped, flag, message, capsys):
    before = contents(stopped)
    Path("own.flags").write_text("\n".join(["--resume", *LINEAR_FLAGS]))
    assert run("train", f"--out={stopped}", "--flagfile=own.flags", *flag.split()) == 2
    assert message in capsys.readouterr().err
    assert contents(stopped) == before


def test_a_changed_default_does_not_reach_a_run_that_has_begun():
    def agent(hypers):
        return types.SimpleNamespace(
            Config=linear_agent.Config, Hypers=hypers, make=linear_agent.make
        )

    sweep = {"sweep": {"tag": ["begun", "not begun"]}}
    later = dataclasses.make_dataclass("Hypers", [("weight", float, 5.0), ("growth", float, 1.0)])
    with pytest.raises(KeyboardInterrupt):
        train_linear(agent=agent(linear_agent.Hypers), out="out", callback=stop_at(4), **sweep)
    runs = resume_linear("out", agent=agent(jax.tree_util.register_dataclass(later)))
    assert runs.table["eval_return"].tolist() == [16, 16]


def test_resuming_imports_nothing_on_the_directorys_say_so(stopped, capsys):
    assert run("train", f"--out={stopped}", "--resume") == 2
    assert f"Give it again: {' '.join(LINEAR_FLAGS)}" in capsys.readouterr().err
    Path("planted.py").write_text("open('ran', 'w').close()")
    manifest = json.loads((stopped / "manifest.json").read_text())
    planted = manifest | {"agent": "import:planted", "env": "import:planted.env"}
    (stopped / "manifest.json").write_text(json.dumps(planted))
    assert run("train", f"--out={stopped}", "--resume") == run("evaluate", stopped) == 2
    assert capsys.readouterr().err.count("Give it again: --") == 2
    assert not Path("ran").exists()


def test_there_is_nothing_to_resume_in_an_empty_place(capsys):
    assert run("train", "--out=out", "--resume") == 2
    assert "no run in out to resume. To start one there, give --agent" in capsys.readouterr().err
