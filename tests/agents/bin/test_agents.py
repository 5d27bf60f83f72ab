"""Each learning rule through the binaries."""

import jax
import numpy as np
import pandas as pd
import pytest
from commands import run

from shoal.agents import experiment

SMALL = ("--set=hidden_sizes=16x16", "--eval_episodes=16", "--steps=8192", "--seeds=2")


@pytest.mark.parametrize(
    ("agent", "kind"),
    [
        pytest.param("rainbow", "joint", marks=pytest.mark.exhaustive),
        ("pqn", "discrete"),
        pytest.param("sac", "continuous", marks=pytest.mark.exhaustive),
        pytest.param("ddpg", "continuous", marks=pytest.mark.exhaustive),
    ],
)
def test_an_agent_is_swept_evaluated_exported_and_loaded(agent, kind):
    flags = (f"--agent={agent}", "--env=toy:match", f"--set=env.actions={kind}", *SMALL)
    if agent == "rainbow":
        flags += ("--set=min_value=-1", "--set=max_value=1", "--set=num_atoms=5")
    assert (
        run("train", *flags, "--sweep=learning_rate=0,0.01", "--eval_every=4096", "--out=out") == 0
    )
    runs = experiment.load("out")
    assert (runs.table["status"] == "ok").all()
    assert (runs.table["eval_return"][2:] > 0.9).all()
    assert (
        run(
            "evaluate",
            "out",
            "--runs=3",
            "--eval_episodes=16",
            "--out=again.csv",
            "--export=p.safetensors",
        )
        == 0
    )
    assert pd.read_csv("again.csv")["return"].mean() == pytest.approx(runs[3].eval_return)
    np.testing.assert_allclose(experiment.load_policy("p.safetensors")([1.0]), 2, atol=0.1)
    assert len(runs.policy()([1.0], key=jax.random.key(0))) == 4


def test_the_warm_ups_metrics_are_missing_and_do_not_dilute_a_row():
    def rows(log_every):
        settings = {"warmup_steps": 48, "hidden_sizes": 4}
        runs = experiment.train(
            "dqn", "toy:match", steps=64, settings=settings, log_every=log_every, eval_episodes=0
        )
        assert runs.table["status"].tolist() == ["ok"]
        return pd.read_csv(runs.path / "train.csv")

    separate, whole = rows(16), rows(64)
    assert separate["loss"].isna().tolist() == [True, True, True, False]
    assert whole["loss"].tolist() == separate["loss"].tolist()[-1:]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--agent=td3 --env=CartPole-v1",
            "td3 needs continuous actions, but gymnax:CartPole-v1 has 2 discrete ones. "
            "Try ppo, a2c, reinforce, impala, vmpo, dqn, dqn_reg, c51, qrdqn, iqn, rainbow, pqn, "
            "r2d2, alphazero, muzero, spo, sac, redq, droq, simba, mpo or awr.",
        ),
        (
            "--agent=c51 --env=Pendulum-v1",
            "c51 needs discrete actions, but gymnax:Pendulum-v1 has continuous ones. "
            "Try ppo, a2c, reinforce, impala, vmpo, alphazero, muzero, spo, sac, redq, droq, tqc, "
            "crossq, simba, td3, ddpg, d4pg, fasttd3, reppo, mpo or awr.",
        ),
        ("--agent=sac --env=JobShop-v0", "Try ppo, a2c, reinforce, impala or vmpo."),
        ("--agent=sac --set=warmup_steps=1e4", "would all go on the warm-up"),
        ("--agent=dqn --set=replay_capacity=15", "less than num_envs * unroll_length = 16"),
        ("--agent=rainbow --set=replay_capacity=47", "less than num_envs * n_step = 48"),
        ("--agent=c51 --set=min_value=0 --set=max_value=0", "must be below max_value"),
        ("--agent=dqn --sweep=num_atoms=11,21", "It needs head=categorical."),
        ("--agent=rainbow --set=epsilon_end=0", "It needs noisy=false."),
        ("--agent=a2c --set=clip_epsilon=0.1", "It needs objective=clip."),
        ("--agent=sac --env=Pendulum-v1 --set=target_entropy=1", "at most 0.68"),
        ("--agent=sac --set=target_entropy=0", "It needs learn_temperature=true and continuous"),
    ],
)
def test_a_mistake_is_refused_at_set_up(flags, message, capsys, tmp_path):
    env = () if "--env" in flags else ("--env=toy:match",)
    assert run("train", *flags.split(), *env, "--steps=1e4") != 0
    assert message in " ".join(capsys.readouterr().err.split())
    assert not list(tmp_path.iterdir())
