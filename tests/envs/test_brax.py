import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from episodes import play_episode, quick_jit

from shoal import envs
from shoal.agents import experiment
from shoal.blocks import rollout, spaces
from shoal.blocks.errors import InputError
from shoal.blocks.types import Actor
from shoal.envs.suites import brax as brax_adapter

KEY = jax.random.key(0)
pytestmark = pytest.mark.filterwarnings("ignore:::brax", "ignore:::jaxopt")


@pytest.fixture(scope="module")
def brax():
    from brax import envs

    return envs


@pytest.fixture(scope="module")
def pendulum_factory():
    return brax_adapter.factory("inverted_pendulum")


def test_the_ids_are_braxs_tasks(brax):
    assert {*brax_adapter.ids(), "fast"} == set(brax._envs)


def test_a_time_limit_is_not_a_termination(brax):
    env = envs.with_params(envs.adapt(brax.get_environment("fast")), episode_length=3)
    _, timesteps = play_episode(env, lambda _: np.ones(1))
    assert (len(timesteps) - 1, env.spec.time_limit, timesteps[-1].discount) == (3, 3, 1)


@pytest.mark.slow
def test_every_episode_has_a_new_start_and_a_fall_is_a_termination(pendulum_factory):
    env = pendulum_factory.make()
    push = Actor(tuple, lambda key, force, memory, seen: (memory, jnp.full(1, force), ()))
    init, step = rollout.collector(env, push, 2, 30)
    play = quick_jit(
        lambda force, limit: step(KEY, init(KEY, brax_adapter.Params(limit)), force)[1].steps
    )

    calm = jax.device_get(play(0.0, 3))
    assert (calm.last == (np.arange(30) % 3 == 2)[:, None]).all()
    assert calm.discount.all()
    assert len(np.unique(calm.obs.features[calm.first], axis=0)) == 20

    pushed = jax.device_get(play(1.0, 1000))
    fallen = np.abs(pushed.next_obs.features[..., 1]) > 0.2
    assert fallen.any()
    chex.assert_trees_all_equal(pushed.last, pushed.discount == 0, fallen)


def test_a_step_matches_braxs_own_and_leaves_its_input_unchanged(brax):
    raw = brax.get_environment("fast")
    raw.step = lambda state, action, step=raw.step: (
        state.info.update(seen=action[0]) or step(state, action)
    )
    raw.reset = lambda key, reset=raw.reset: reset(key).replace(info={"seen": 0.0})
    env = envs.adapt(raw)
    state, _ = env.init(KEY, env.params)
    _, timestep = env.step(KEY, state, jnp.ones(1))
    assert state.inner.info == {"seen": 0}
    # From rest, the speed becomes dt and the position dt^2, which is the reward.
    np.testing.assert_allclose(timestep.observation.features, [0.0004, 0.02], rtol=1e-6)
    assert timestep.reward == pytest.approx(0.0004)


@pytest.mark.parametrize(
    ("name", "settings", "observed", "motors"),
    [
        ("halfcheetah", {}, 17, 6),
        ("inverted_pendulum", {"backend": "generalized"}, 4, 1),
        ("inverted_pendulum", {"backend": "positional"}, 4, 1),
        ("inverted_pendulum", {"backend": "mjx"}, 4, 1),
    ],
)
@pytest.mark.exhaustive
def test_a_task_is_made_quietly_on_each_backend(name, settings, observed, motors, capfd, tmp_path):
    env = envs.make(name, episode_length=7, **settings)
    spec = env.spec
    assert (spec.observation.features.shape, spec.action.shape) == ((observed,), (motors,))
    assert spec.time_limit == 7
    state, _ = jax.eval_shape(env.init, KEY, env.params)
    assert jax.eval_shape(env.step, KEY, state, spaces.zeros(spec.action))[0] == state
    assert settings.get("backend", "spring") in type(state.inner.pipeline_state).__module__
    assert capfd.readouterr() == ("", "")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_population_trains_and_is_evaluated_under_each_runs_own_limit(brax):
    runs = experiment.train(
        "a2c",
        lambda: brax.get_environment("fast"),
        steps=256,
        sweep={"env.episode_length": [2, 3]},
        eval_episodes=2,
    )
    assert runs.evaluations["length"].tolist() == [2, 2, 3, 3]
    assert pd.read_csv(runs.path / "train.csv")["length"].round().tolist() == [2, 3, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "message"),
    [({"backend": "sprung"}, "Did you mean 'spring'"), ({"episode_length": 0}, "at least 1")],
)
def test_a_bad_setting_is_refused(pendulum_factory, settings, message):
    with pytest.raises(InputError, match=message):
        pendulum_factory.make(**settings)


@pytest.mark.slow
def test_the_swimmer_says_why_it_cannot_run():
    with pytest.raises(InputError, match="model of fluids"):
        envs.make("brax:swimmer")


def test_training_wrappers_that_cannot_be_honoured_are_refused(brax):
    with pytest.raises(InputError, match="Wrapper may expect a batch"):
        envs.adapt(brax.Wrapper(brax.create("fast", batch_size=2)))
    with pytest.raises(InputError, match="EpisodeWrapper ends episodes after 5 steps"):
        envs.with_params(envs.adapt(brax.create("fast", episode_length=5)), episode_length=6)


def test_without_the_extra_the_message_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "brax", None)  # Importing it now fails.
    with pytest.raises(InputError, match=r'pip install "shoal-rl\[brax\]"'):
        envs.make("brax:ant")
