import tomllib
from importlib import resources

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from commands import run, train_linear

from shoal.agents import experiment, presets
from shoal.agents.experiment.common import parsing
from shoal.agents.experiment.config import planning
from shoal.blocks.settings import Setting
from shoal.envs import catalog

EXAMPLES = {
    "gymnax:*-MinAtar": "gymnax:Breakout-MinAtar",
    "envpool:HalfCheetah-*": "envpool:HalfCheetah-v5",
    "playground:Cartpole*": "playground:CartpoleSwingup",
    "atari": "envpool:Pong-v5",
    "playground": "playground:CartpoleSwingup",
    "minigrid": "xminigrid:MiniGrid-DoorKey-5x5",
    "craftax": "craftax:Craftax-Classic-Symbolic-v1",
    "two_players": "pgx:tic_tac_toe",
    "*": "gymnax:Pendulum-v1",
}
TUNED = [
    (file.name.removesuffix(".toml"), EXAMPLES.get(env, env))
    for file in sorted(resources.files(presets).iterdir(), key=str)
    if file.name.endswith(".toml")
    for env in tomllib.loads(file.read_text())
]


@pytest.mark.parametrize("text", ["200000", "200_000", "2e5", "2.0E5", 2e5, np.int64(200_000)])
def test_a_count_may_be_written_in_many_ways(text):
    assert parsing.count("steps", text) == 200_000


@pytest.mark.parametrize("text", ["", "1.5", "nan", "inf", "200k", "-1", "1e999999999", True])
def test_anything_else_is_no_count(text):
    with pytest.raises(experiment.InputError, match="steps"):
        parsing.count("steps", text)


@pytest.mark.parametrize(
    "value", [0.1 + 0.2, 1e-300, 3.0, 2**31 - 1, False, (64,), (8, 4), (), "a b"]
)
def test_a_value_reads_back_from_its_text(value):
    assert parsing.value(Setting("x", value), parsing.text(value)) == value


def test_values_may_come_from_numpy_jax_and_pandas():
    configs = pd.DataFrame({"num_envs": [1], "counts": [False]})
    runs = train_linear(sweep={"weight": jnp.array([0.5]), "growth": np.ones(1)}, configs=configs)
    assert runs[0].eval_return == 8


@pytest.mark.parametrize(("agent", "env"), TUNED)
@pytest.mark.slow
def test_every_preset_is_valid_for_its_env(agent, env):
    # Given as settings too, one that would have no effect is refused.
    family, _, name = env.partition(":")
    env, name = (EXAMPLES[family], name) if name in ("100k", "paper", "gtrxl") else (env, "auto")
    tuned = presets.lookup(agent, env, catalog.factory(env).family, name)
    options = {"agent": agent, "env": env, "steps": 10**7, "settings": tuned, "preset": name}
    plan = planning.plan(experiment.RunOptions(**options))
    assert plan.preset == tuned
    assert tuned.keys() == plan.choices.fixed.keys()


@pytest.mark.parametrize(
    ("flag", "tuned"),
    [("--preset=auto", True), ("--preset=none", False), ("--set=learning_rate=1", False)],
)
def test_a_preset_gives_way(flag, tuned, capsys):
    run("train", "--agent=ppo", "--env=Acrobot-v1", "--steps=1e6", "--dry_run", flag)
    assert ("learning_rate=0.003" in capsys.readouterr().out) == tuned


def test_a_setting_of_the_built_in_network_is_refused_beside_your_own():
    with pytest.raises(experiment.InputError, match="hidden_sizes shapes the built-in network"):
        experiment.train("ppo", "toy:match", steps=1e4, settings={"hidden_sizes": 8}, network=print)


def test_sokobans_toy_levels_are_played_only_when_asked_for(capsys):
    assert run("train", "--agent=ppo", "--env=jumanji:Sokoban-v0", "--steps=1e5") == 2
    assert "needs env.levels" in capsys.readouterr().err
