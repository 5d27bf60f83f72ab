import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
from commands import run, stop_at
from own_simulators import Count

from shoal import envs
from shoal.agents import experiment
from shoal.agents.experiment import InputError
from shoal.agents.experiment.training import trainer
from shoal.blocks.types import HostEnv

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Evaluation may take")]

SUPPORT = Path(__file__).parents[3] / "support"
COUNT = {"agent": "import:linear_agent", "env": "import:own_simulators.count"}
SMALL = {"num_envs": 4, "unroll_length": 8, "hidden_sizes": 8}
REPLAY = SMALL | {"warmup_steps": 32, "replay_capacity": 256, "batch_size": 8, "num_updates": 2}
RECURRENT = SMALL | {"num_minibatches": 2, "memory_size": 4, "network": "mlp"}


def train(**options):
    return experiment.train(**COUNT | {"steps": 16, "eval_episodes": 2, "verbose": False} | options)


def after_four_iterations(agent, env, settings, **options):
    request = {"agent": agent, "env": env, "steps": 128, "settings": settings, "seeds": 3}
    (layout,) = trainer.prepare(request | options, None, resume=False).layouts
    wave = layout.program.source.wave(layout.program.compile(layout.placement), range(3), None)
    metrics = [wave.advance(0, 1), wave.advance(1, 4)]
    wave.close()
    states = [{n: x for n, x in one.items() if "collector" not in n} for one in wave.states()]
    return states, metrics


@pytest.mark.parametrize(
    ("agent", "name", "settings", "split"),
    [
        ("ppo", "gymnax:CartPole-v1", SMALL | {"num_minibatches": 2}, "runs"),
        pytest.param("impala", "toy:masked", SMALL, "data", marks=pytest.mark.exhaustive),
        pytest.param(
            "ppo",
            "import:own_envs.small_snake",
            RECURRENT | {"memory": "gru"},
            "runs",
            marks=pytest.mark.exhaustive,
        ),
        ("pqn", "toy:counter", RECURRENT | {"memory": "lstm"}, "data"),
        pytest.param(
            "r2d2",
            "toy:counter",
            REPLAY | {"sequence_length": 3, "burn_in": 1},
            "runs",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(
            "dqn",
            "toy:counter",
            REPLAY | {"n_step": 3, "prioritized": True},
            "data",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param("sac", "gymnax:Pendulum-v1", REPLAY, "runs", marks=pytest.mark.exhaustive),
        ("import:linear_agent", "import:own_envs.odd", {"counts": True, "num_envs": 2}, "runs"),
    ],
)
def test_the_synchronous_loop_reaches_the_state_of_the_loop_on_the_device(
    agent, name, settings, split
):
    env = envs.make(name)
    expected = after_four_iterations(agent, env, settings, split=split)
    got = after_four_iterations(agent, envs.on_host(env), settings, split=split)
    for ours, theirs in zip([*got[0], *got[1]], [*expected[0], *expected[1]], strict=True):
        assert ours.keys() == theirs.keys()
        for key, x in ours.items():
            np.testing.assert_allclose(x, theirs[key], rtol=1e-4, atol=1e-5, err_msg=key)


def test_evaluation_on_the_host_plays_the_episodes_that_the_device_would():
    options = {"agent": "ppo", "steps": 32, "settings": SMALL, "eval_actions": "sampled"}
    runs = train(**options, env="gymnax:CartPole-v1", eval_episodes=130, eval_max_steps=30, out="a")
    hosted = experiment.load("a", env=envs.on_host(envs.make("gymnax:CartPole-v1")))
    assert 0 < runs.evaluations["cut"].mean() < 0.5
    pd.testing.assert_frame_equal(hosted.evaluate().drop(columns="env"), runs.evaluate())


@pytest.mark.parametrize(
    ("loop", "weights"), [("synchronous", [1, 2, 4, 8]), ("pipelined", [1, 1, 2, 4])]
)
def test_the_pipelined_loop_acts_with_the_weights_of_one_update_ago(loop, weights):
    # An episode shows 0 and then 1, so it pays its weight, and a little noise.
    runs = train(loop=loop, sweep={"weight": [1e6, 2e6]}, settings={"growth": 2}, eval_every=4)
    rows = runs.training
    returns = rows.pivot(index="run", columns="step", values="return")
    np.testing.assert_allclose(returns, np.outer([1e6, 2e6], weights), rtol=1e-4)
    assert set(rows["length"]) == set(rows["episodes"]) == {2}
    assert runs.table["eval_return"].tolist() == [16e6, 32e6]
    timing = runs.manifest["timing"]
    parts = ("simulator", "inference", "learning", "waiting")
    assert min(timing[f"{part}_seconds"] for part in parts) > 0


def test_a_run_is_the_same_in_any_company_and_on_any_devices():
    options = {"agent": "ppo", "env": "envpool:CartPole-v1", "steps": 256, "loop": "pipelined"}
    options |= {"settings": SMALL, "eval_episodes": 3}
    together = train(**options, seeds=3, actor_devices="0,1", eval_every=96)
    alone = train(**options, first_seed=2, learner_devices=[1])
    rows = together.training.query("run == 2").drop(columns="run").reset_index(drop=True)
    pd.testing.assert_frame_equal(rows, alone.training.drop(columns="run"), check_exact=True)
    assert together[2].eval_return == alone[0].eval_return


@pytest.mark.parametrize("split", ["runs", "data"])
def test_every_env_of_every_run_has_a_stream_of_its_own_and_a_new_one_after_resuming(split):
    inner, starts = envs.make("envpool:CartPole-v1"), []

    def watched(keys, threads):
        pool = inner.open(keys, threads)
        starts.extend(map(tuple, pool.obs.features))
        return pool

    own = {"agent": "a2c", "env": HostEnv(inner.spec, watched), "verbose": False}
    options = {"settings": SMALL, "seeds": 2, "eval_episodes": 0}
    with pytest.raises(KeyboardInterrupt):
        train(**own | options, steps=128, split=split, callback=stop_at(32), out="a")
    assert len(set(starts)) == len(starts) == 8
    runs = experiment.resume("a", **own)
    assert len(set(starts)) == len(starts) == 16
    assert runs.training["step"].tolist() == [32, 64, 96, 128] * 2


def test_no_action_is_illegal_even_in_an_evaluation_env_that_has_finished():
    runs = train(
        agent="a2c", env="import:own_simulators.Picky", steps=32, settings=SMALL, eval_episodes=8
    )
    assert runs.evaluations["length"].nunique() > 1
    assert (runs.evaluations["length"] == runs.evaluations["return"]).all()


def test_a_long_episodes_return_is_summed_exactly():
    # Summed in float32, 5,000 times 0.1 is 500.02.
    options = {"env": lambda: gymnasium.wrappers.TransformReward(Count(5000), lambda _: 0.1)}
    runs = train(**options, steps=5000, settings={"unroll_length": 1000}, eval_episodes=1)
    assert runs.training["return"].dropna().tolist() == runs.evaluations["return"].tolist() == [500]


def test_evaluation_with_no_time_limit_ends_soon_shows_progress_and_says_so(monkeypatch, capsys):
    monkeypatch.setattr("shoal.agents.experiment.common.console.SECONDS_BETWEEN_LINES", 0.01)
    runs = train(settings={"env.length": -1}, verbose=True)
    assert runs.evaluations[["length", "cut"]].to_numpy().tolist() == [[5000, 1]] * 2
    out, err = capsys.readouterr()
    assert "reaches 5,000 steps may be cut" in " ".join(out.split())
    assert "Evaluating run 0: 0 of 2 episodes have ended" in err


def test_long_episodes_that_end_by_themselves_are_played_whole():
    runs = train(settings={"env.length": 5001})
    assert runs.evaluations[["length", "cut"]].to_numpy().tolist() == [[5001, 0]] * 2


def test_statistics_that_evaluation_would_lack_are_refused():
    env = gymnasium.wrappers.NormalizeObservation(Count())
    with pytest.raises(InputError, match="NormalizeObservation or NormalizeReward"):
        train(env=env)
    env.update_running_mean = False
    assert train(env=env).table["status"].tolist() == ["ok"]


def test_a_diverged_run_gives_the_simulator_no_nan_and_stops_no_other():
    runs = train(sweep={"growth": [1e30, 1]}, checkpoint_every=4)
    assert runs.table["status"].tolist() == ["diverged", "ok"]


@pytest.mark.parametrize("loop", ["synchronous", "pipelined"])
def test_a_simulators_error_ends_it_with_the_cause_and_it_resumes(loop, monkeypatch):
    with pytest.raises(ZeroDivisionError, match="gearbox"):
        train(settings={"env.breaks_at": 11}, loop=loop, checkpoint_every=4, out="a")
    assert not [one for one in threading.enumerate() if one.name == "shoal actor"]
    assert pd.read_csv("a/train.csv")["step"].tolist() == [4, 8]
    monkeypatch.setenv("REPAIRED", "")
    runs = experiment.resume("a", **COUNT, verbose=False)
    assert runs.training["step"].tolist() == [4, 8, 12, 16]


@pytest.mark.parametrize("steps", [16, 8], ids=["in training", "in evaluation"])
def test_ctrl_c_saves_and_exits_though_a_simulator_is_stuck(steps):
    flags = [f"--{name}={value}" for name, value in COUNT.items()]
    flags += [f"--steps={steps}", "--set=env.breaks_at=11", "--set=env.hangs=true"]
    flags += ["--set=env.length=20", "--out=a"]
    command = [sys.executable, "-m", "shoal.agents.bin.train", *flags]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(SUPPORT)}) as process:
        try:
            for _ in range(1000):
                if Path("stuck").exists() or process.poll() is not None:
                    break
                time.sleep(0.1)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert pd.read_csv("a/train.csv")["step"].tolist() == [4, 8]
    assert [path.name for path in Path("a/checkpoint").iterdir()] == ["group-0.step-8.rows-0-0"]


@pytest.mark.parametrize(
    ("agent", "more"), [("ppo", ["--devices=1"]), ("impala", ["--split=data", "--loop=pipelined"])]
)
@pytest.mark.exhaustive
def test_pong_trains_evaluates_and_saves(agent, more):
    flags = ["--env=envpool:Pong-v5", "--steps=64", "--set=num_envs=2", "--set=unroll_length=16"]
    flags += ["--set=conv_scale=0.25", "--set=hidden_sizes=16", "--eval_episodes=1", "--out=a"]
    assert run("train", f"--agent={agent}", *flags, *more) == 0
    runs = experiment.load("a")
    assert -21 <= runs[0].eval_return <= -15
    assert runs.manifest["groups"][0]["spec"]["features"]["dtype"] == "uint8"
    assert runs[0].policy()(np.zeros((84, 84, 4), np.uint8)) in range(6)


def test_ataris_logged_returns_are_of_whole_games_and_are_not_clipped():
    settings = {"num_envs": 1, "unroll_length": 100, "conv_scale": 0.1, "hidden_sizes": 4}
    settings |= {"env.img_height": 36, "env.img_width": 36, "network": "nature"}
    runs = train(agent="impala", env="envpool:SpaceInvaders-v5", steps=1200, settings=settings)
    for rows in (runs.training.query("episodes > 0"), runs.evaluations):
        # Every invader pays a multiple of 5, and three lives take over 250 steps.
        assert len(rows) and (rows["return"] % 5 == 0).all() and (rows["length"] > 250).all()


@pytest.mark.parametrize("method", ["halving", "pbt"])
@pytest.mark.exhaustive
def test_a_search_works_in_a_simulator(method):
    options = {"steps": 36, "trials": 4, "retest_seeds": 2, "finalists": 1, "eval_episodes": 1}
    space = {"weight": "uniform:0:1"}
    with pytest.warns(UserWarning, match=f"{method} pauses trials after about [34] steps"):
        found = experiment.search(**COUNT, **options, method=method, space=space, verbose=False)
    # The baseline has the weight 1, above any in the space.
    assert found.finalists["retest"].tolist() == pytest.approx([1, found.trials["score"].max()])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env=toy:match --loop=pipelined", "loop=pipelined is for a simulator on the host"),
        ("--env=toy:match --actor_devices=1", "actor_devices is for a simulator on the host"),
        ("--actor_devices=2", "actor_devices has device 2, but JAX has 2"),
        ("--learner_devices=0,0", "each once"),
        ("--learner_devices=0 --devices=1", "Give one"),
        ("--devices=3 --split=data", "devices = 3, but JAX has 2"),
        ("--split=data --set=num_envs=3", "num_envs = 3 does not divide among 2 devices"),
        ("--split=data --set=num_minibatches=2048 --set=normalize_advantages=false", "= 1 does"),
        ("--split=data --agent=dqn --set=batch_size=7", "batch_size = 7 does not divide"),
        ("--split=data --agent=import:linear_agent", "split=data needs axis_name"),
        ("--split=envs", "split"),
        ("--num_processes=2", "need --coordinator and --process_id too"),
        ("--num_processes=2 --process_id=2 --coordinator=127.0.0.1:1", "process_id"),
        ("--num_processes=2 --process_id=0 --coordinator=127.0.0.1", "must be HOST:PORT"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(flags, message, capsys):
    usual = ("--agent=ppo", "--env=envpool:CartPole-v1", "--steps=1e5", "--out=a")
    usual = [flag for flag in usual if flag.split("=")[0] + "=" not in flags]
    assert run("train", *usual, *flags.split()) == 2
    assert message in capsys.readouterr().err
    assert not Path("a").exists()
