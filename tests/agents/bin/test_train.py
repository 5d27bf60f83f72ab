import os
import pty
import select
import signal
import subprocess
import sys
from pathlib import Path

import own_envs
import pytest
from commands import LINEAR_FLAGS, run

from shoal.agents import experiment

PPO = ["--agent=ppo", "--env=gymnax:CartPole-v1", "--steps=1e6"]
LINEAR = [*LINEAR_FLAGS, "--steps=18", "--eval_episodes=1", "--out=out"]
SCRIPT = Path(sys.executable).with_name("shoal-train")


@pytest.fixture
def support_on_path(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2] / "support"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--agent=ppoo", "Unknown agent 'ppoo'. Did you mean 'ppo'?"),
        ("--agent=import:math", "lacks Config, Hypers, make"),
        ("--env=CartPole", "Did you mean 'gymnax:CartPole-v1'?"),
        ("--set=learnig_rate=1", "'learnig_rate' for ppo. Did you mean 'learning_rate'?"),
        ("--set=gravity=1", "Did you mean 'env.gravity'?"),
        ("--sweep=env.gravty=1,2", "Did you mean 'env.gravity'?"),
        ("--set=discount=1.5", "discount = 1.5 is out of range"),
        ("--sweep=discount=0.9,nan", "discount = nan is out of range"),
        ("--set=env.gravity=nan", "env.gravity = nan is out of range"),
        ("--set=hidden_sizes=64,64", "sizes such as 64x64"),
        ("--sweep=entropy_cost=0,01", "seems to have decimal commas"),
        ("--sweep=discount=0,9;0,99", "seems to have decimal commas"),
        ("--set=unroll_length=1e9 --steps=1e12", "steps in one iteration, and the limit is"),
        ("--set=discount", "--set=NAME=VALUE"),
        ("--sweep=num_minibatches=4,3", "does not divide into num_minibatches = 3"),
        ("--sweep=discount=0.5,.50", "discount=0.5 comes twice"),
        ("--sweep=discount=0.5 --set=discount=1", "both set and swept"),
        ("--set=conv_channels=8", "It needs network=cnn"),
        ("--set=initial_std=0.5", "It needs continuous actions"),
        ("--steps=100", "less than one iteration"),
        ("--steps=", "Give --steps"),
        ("--seeds=0", "at least 1"),
        ("--seeds=1e12", "at most 100,000"),
        ("--seeds=1e5 --sweep=discount=0.9,1", "200,000 runs, and the limit is 100,000"),
        ("--memory_limit=plenty", "not a size such as 4GiB"),
        ("--checkpoint_every=5min", "not a whole number"),
        ("--resume", "--out=DIR --resume"),
        ("--first_seed=5e9", "at most 4,294,967,295"),
        ("--eval_when=later", "Did you mean 'after'?"),
        ("--devices=3", "JAX has 2"),
        ("--configs=absent.csv", "Cannot read absent.csv"),
        ("--sead=1", "Did you mean '--seeds'?"),
        ("--entropy_cost=1", "--set=entropy_cost=VALUE"),
        ("stray", "Unexpected argument 'stray'"),
    ],
)
def test_a_mistake_gets_a_short_message_and_nothing_is_written(flags, message, capsys, tmp_path):
    changed = {flag.partition("=")[0] for flag in flags.split()}
    kept = (flag for flag in PPO if flag.partition("=")[0] not in changed)
    assert run("train", *kept, *flags.split()) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert (printed.out, printed.err.count("\n"), list(tmp_path.iterdir())) == ("", 1, [])


@pytest.mark.parametrize("name", ["out/manifest.json", "out/train.csv", "out"])
def test_nothing_is_overwritten(name, tmp_path, capsys):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("kept")
    assert run("train", *LINEAR) == 2
    assert "out" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["kept"]


def test_it_prints_the_plan_plain_progress_and_the_ranking(tmp_path, capsys):
    (tmp_path / "table.csv").write_text("Weight;Growth\n0,5;1\n1;1e15\n2;\n")
    (tmp_path / "more.flags").write_text("# Two seeds\r\n--seeds=2\r\n", encoding="utf-8-sig")
    assert run("train", *LINEAR, "--configs=table.csv", "--flagfile=more.flags") == 0
    out, err = capsys.readouterr()
    assert "3 configurations x 2 seeds (from 0) = 6, in 1 compiled group" in out
    assert "16 a run (18 rounded down to whole iterations)" in out
    assert [line.split()[:4] for line in out.splitlines() if line.endswith(" of 2")] == [
        ["1", "2", "1", "32"],
        ["2", "0.5", "1", "8"],
        ["-", "1", "1000000000000000", "-"],
    ]
    assert "2 of 6 runs diverged" in out
    assert "run 2 at step 12" in out
    assert "100% 96 steps" in err
    assert "\r" not in err


def test_it_fails_if_every_run_diverges(capsys):
    assert run("train", *LINEAR, "--set=growth=1e30") == 1
    assert "Every run diverged" in capsys.readouterr().err


def test_the_plan_counts_evaluation_steps_and_warns_if_they_exceed_trainings(capsys, tmp_path):
    assert run("train", *PPO, "--eval_every=1e5", "--eval_episodes=100", "--dry_run") == 0
    out, err = capsys.readouterr()
    assert ("at most 550,000 steps" in " ".join(out.split()), err) == (True, "")
    run("train", *PPO, "--eval_every=1e4", "--eval_episodes=100", "--dry_run")
    assert "up to 5,050,000 steps, more than the 999,424 of training" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_help_lists_agents_and_settings_with_their_meaning(capsys):
    assert run("train", "--help") == 0
    assert "Proximal policy optimisation" in capsys.readouterr().out
    run("train", "--help", "--agent=ppo", "--env=Acrobot-v1")
    text = " ".join(capsys.readouterr().out.split())
    assert "discount=0.99* The discount factor, gamma." in text
    assert "Preset: 0.003" in text
    assert "env.max_steps_in_episode=500" in text


@pytest.mark.slow
def test_a_second_command_compiles_nothing_new(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def cached_after(*flags):
        command = [SCRIPT, "--agent=ppo", "--env=toy:match", "--eval_episodes=0", *flags]
        subprocess.run(command, capture_output=True, check=True)
        # Whether a tiny program is worth keeping depends on how long it happened to take.
        return {path for path in tmp_path.rglob("*-cache") if path.stat().st_size > 20_000}

    first = cached_after("--steps=2048")
    assert len(first) >= 2
    assert cached_after("--steps=4096", "--first_seed=9", "--set=learning_rate=0.1") == first


@pytest.mark.usefixtures("support_on_path")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda one: one.name)
@pytest.mark.slow
def test_a_terminal_gets_a_bar_others_are_kept_out_and_a_signal_saves(number, capsys):
    reader, writer = pty.openpty()
    command = [SCRIPT, *LINEAR_FLAGS, "--steps=4e9", "--eval_episodes=1", "--out=out"]
    with subprocess.Popen(command, stdout=writer, stderr=writer) as process:
        os.close(writer)
        try:
            shown = b""
            while b"left, return" not in shown:
                assert select.select([reader], [], [], 120)[0], shown
                shown += os.read(reader, 4096)
            assert run("train", *LINEAR) == run("train", *LINEAR, "--resume") == 2
            assert capsys.readouterr().err.count("Another process is training into out") == 2
            process.send_signal(number)
            assert process.wait(120) == 128 + number
        finally:
            process.kill()
            os.close(reader)
    assert b"\r  0% |" in shown
    steps = experiment.load("out")[0].steps
    assert run("train", *LINEAR_FLAGS, "--out=out", "--resume", "--dry_run") == 0
    assert f"1 run from step {steps:,}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("--list=envs", "  gymnax:CartPole-v1\n"),
        ("--list=envpool", "  envpool:Pong-v5\n"),
        ("--list=presets", "atari:100k"),
        ("--list=presets --agent=rainbow", "network=data_efficient"),
        ("--list=agents", "Soft actor-critic"),
    ],
)
def test_it_lists_what_there_is(flags, wanted, capsys):
    assert run("train", *flags.split()) == 0
    assert wanted in capsys.readouterr().out


def test_flags_may_have_hyphens(capsys, tmp_path):
    assert run("train", *LINEAR, "--dry-run", "--first-seed", "7") == 0
    assert "(from 7)" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_arguments_whose_defaults_are_none_or_tuples_are_set_swept_and_resumed():
    code = "--agent=import:linear_agent", "--env=import:own_envs.with_options", "--out=out"
    flags = "--set=env.bounds=-0.5xinf --set=env.size=(3,4) --sweep=env.goal=none,2.5,left,(1,2)"
    assert run("train", *code, "--steps=4", "--eval_episodes=1", *flags.split()) == 0
    wanted = {(goal, (-0.5, float("inf")), (3, 4)) for goal in (None, 2.5, "left", (1, 2))}
    assert wanted <= set(own_envs.MADE_WITH)
    own_envs.MADE_WITH.clear()
    assert run("train", *code, "--resume", "--steps=8") == 0
    assert wanted <= set(own_envs.MADE_WITH)
