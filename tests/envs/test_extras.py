"""What the adapters for Playground, Craftax, XLand-MiniGrid and Navix add to their suites."""

import importlib
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from episodes import play_episode, quick_jit

from shoal import envs
from shoal.agents import experiment
from shoal.blocks import rollout, spaces
from shoal.blocks.errors import InputError

KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("playground", "mujoco_playground"),
        ("xminigrid", "xminigrid"),
        ("navix", "navix"),
        ("pgx", "pgx"),
    ],
)
def test_a_suite_that_is_not_installed_names_its_extra(name, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"shoal-rl\[{name}\]"):
        envs.make(f"{name}:anything")


def robot():
    """An env of Playground's kind, with no physics. A negative action makes its state NaN."""
    import mujoco_playground as playground
    from ml_collections import config_dict

    class Robot(playground.MjxEnv):
        xml_path, action_size, mj_model, mjx_model = "", 1, None, None

        def reset(self, rng):
            obs = {"state": jnp.ones(1), "privileged_state": jnp.zeros(2)}
            return playground.State((), obs, 0.0, 0.0, {}, {"rng": rng})

        def step(self, state, action):
            obs = state.obs | {"state": state.obs["state"] + jnp.sqrt(action)}
            return state.replace(obs=obs, reward=obs["state"][0])

    return Robot(config_dict.create(ctrl_dt=1, sim_dt=1, episode_length=6, action_repeat=2))


@pytest.mark.slow
def test_playground_keeps_its_limits_and_privileged_state_and_ends_an_episode_at_nan():
    env = envs.adapt(robot())
    assert (env.spec.time_limit, env.spec.critic_only) == (3, ("privileged_state",))
    states, steps = play_episode(env, lambda obs: jnp.ones(1))
    assert [step.reward for step in steps[1:]] == [2 + 3, 4 + 5, 6 + 7]
    assert (steps[-1].discount, env.metrics(states[-1])) == (1, {"unstable": 0})
    state, step = quick_jit(env.step)(KEY, states[1], -jnp.ones(1))
    assert (step.reward, step.discount, step.observation.features["state"]) == (0, 0, 3)
    assert env.metrics(state) == {"unstable": 1}


@pytest.mark.exhaustive
@pytest.mark.parametrize("suite", ["playground", "craftax", "xminigrid", "navix", "pgx"])
def test_every_id_can_be_made(suite):
    made = [
        envs.make(f"{suite}:{name}") for name in envs.catalog.ids(suite) if "Reacher" not in name
    ]
    assert made and all(spaces.num_outputs(env.spec) for env in made)
    assert not any(Path().iterdir())


@pytest.mark.exhaustive
def test_playgrounds_reacher_says_why_it_cannot_be_made():
    with pytest.raises(InputError, match="compares MuJoCo's version as text"):
        envs.make("playground:ReacherEasy")


@pytest.mark.exhaustive
def test_craftax_reports_each_achievement_as_a_flag():
    env = envs.make("craftax:Craftax-Classic-Symbolic-v1")
    state, _ = quick_jit(env.init)(KEY, env.params)
    state = state._replace(inner=state.inner.replace(achievements=jnp.arange(22) == 1))
    found = rollout.reported_metrics(env, state)
    assert len(found) == 22
    assert {name: x for name, x in found.items() if x} == {"achievement/place_table": 1}


@pytest.mark.slow
def test_xland_draws_each_episodes_rules_from_the_chosen_part_of_a_benchmark(tmp_path, monkeypatch):
    benchmarks = importlib.import_module("xminigrid.benchmarks")
    goals = np.zeros((4, 5), np.uint8)
    goals[:, 1] = range(4)
    arrays = {"rules": np.zeros((4, 1, 7), np.uint8), "init_tiles": np.ones((4, 1, 2), np.uint8)}
    file = tmp_path / benchmarks.NAME2HFFILENAME["trivial-21k"]
    benchmarks.save_bz2_pickle(arrays | {"goals": goals, "num_rules": np.zeros(4)}, str(file))
    monkeypatch.setattr(benchmarks, "DATA_PATH", str(tmp_path))
    name, chosen = (
        "xminigrid:XLand-MiniGrid-R1-9x9",
        {"benchmark": "trivial-21k", "first_ruleset": 1},
    )
    env = envs.make(name, num_rulesets=2, show_rules=True, **chosen)
    _, first = quick_jit(jax.vmap(env.init, (0, None)))(jax.random.split(KEY, 32), ())
    assert set(first.observation.features["goal_encoding"][:, 1].tolist()) == {1, 2}
    assert spaces.is_categorical(env.spec.observation.features["img"])
    with pytest.raises(InputError, match="has 4 rulesets"):
        envs.make(name, num_rulesets=4, **chosen)
    with pytest.raises(InputError, match=r"needs env\.benchmark"):
        experiment.describe_training(agent="ppo", env=name, steps=1e5)


@pytest.mark.exhaustive
def test_navix_takes_minigrids_penalty_for_time():
    env = envs.make("navix:Navix-Empty-5x5-v0", penalty_coeff=0.9, max_steps=10)
    moves = iter([2, 2, 1, 2, 2])  # Forward twice, right, and forward twice.
    _, steps = play_episode(env, lambda obs: next(moves))
    assert (steps[-1].reward, steps[-1].discount) == (pytest.approx(1 - 0.9 * 5 / 10), 0)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name",
    [
        "craftax:Craftax-Classic-Symbolic-v1",
        "xminigrid:MiniGrid-DoorKey-5x5",
        "navix:Navix-DoorKey-5x5-v0",
        "pgx:minatar-breakout",
    ],
)
def test_a_video_has_a_frame_for_each_state_and_they_differ(name):
    env = envs.make(name)
    states, _ = play_episode(env, lambda obs: 1, max_steps=2)
    frames = np.stack(env.render(states).frames)
    assert (frames.dtype, len(frames), frames.shape[3:]) == (np.uint8, 3, (3,))
    assert (frames[0] != frames[2]).any()
