import pytest

from shoal.agents import experiment, presets
from shoal.agents.experiment.config import registry
from shoal.agents.experiment.storage import migrations


def test_impalas_atari_clipping_is_the_papers_40_for_the_summed_loss():
    preset = presets.lookup("impala", "envpool:Pong-v5", "atari")
    assert preset["max_grad_norm"] * preset["num_envs"] * preset["unroll_length"] == 40


def test_a_search_of_version_1_keeps_the_defaults_that_it_began_with():
    saved = {"format_version": 1, "arguments": {"agent": "rainbow", "tuned": {"n_step": 10}}}
    assert migrations.search(saved)["arguments"]["defaults"] == {
        "precision": "float32",
        "min_value": -100,
        "max_value": 100,
        "optimizer_name": "adam",
        "optimizer_epsilon": 1e-5,
        "noise_scale": 0.5,
        "learning_rate": 2e-3,
        "epsilon_fraction": 0.2,
        "target_period": 500,
        "n_step": 3,
        "activation": "relu",
        "layer_norm": False,
        "max_repeat": 1,
        "normalize_observations": False,
        "normalize_rewards": False,
    }


def test_a_named_preset_builds_on_its_familys_and_is_refused_elsewhere():
    preset = presets.lookup("rainbow", "envpool:Pong-v5", "atari", "100k")
    assert (preset["n_step"], preset["max_value"]) == (20, 10)
    assert "n_step" not in presets.lookup("rainbow", "envpool:Pong-v5", "atari")
    with pytest.raises(experiment.InputError, match="dqn has no preset '100k'"):
        presets.lookup("dqn", "envpool:Pong-v5", "atari", "100k")


@pytest.mark.exhaustive
@pytest.mark.parametrize("agent", [a for a in registry.AGENTS if "*:paper" in presets.tables(a)])
def test_a_papers_preset_applies_alone_on_any_env(agent):
    env, paper = "gymnax:Pendulum-v1", presets.tables(agent)["*:paper"]
    assert presets.lookup(agent, env, name="paper") == paper != presets.lookup(agent, env)
    plan = experiment.describe_training(
        agent=agent, env=env, steps=1e7, preset="paper", memory_limit="64GiB"
    )
    assert f"learning_rate={paper['learning_rate']}" in plan


@pytest.mark.exhaustive
@pytest.mark.parametrize("agent", ["dqn", "c51", "qrdqn", "iqn", "rainbow", "r2d2"])
def test_atari_presets_fit_a_machine_of_ordinary_size(agent):
    limit = "20GiB" if agent == "r2d2" else "8GiB"
    plan = experiment.describe_training(
        agent=agent, env="envpool:Breakout-v5", steps=5e7, memory_limit=limit
    )
    assert "replay_capacity=1000000" in plan
