import gymnax
import jax
import numpy as np
import own_gymnax
import pytest
from episodes import play_episode

from shoal import envs
from shoal.blocks import spaces
from shoal.blocks.errors import InputError
from shoal.envs.suites import minatar


def test_steps_match_gymnaxs_own_and_keep_the_final_observation():
    raw, params = gymnax.make("CartPole-v1")
    states, timesteps = play_episode(envs.make("gymnax:CartPole-v1"), lambda _: 1)
    for before, timestep in zip(states, timesteps[1:], strict=False):
        _, _, reward, terminated, _, info = jax.device_get(
            raw.step(jax.random.key(0), before.inner, 1, params)
        )
        np.testing.assert_allclose(timestep.observation.features, info["final_observation"], 1e-5)
        assert (timestep.reward, timestep.discount) == (reward, 1 - terminated)
    assert timesteps[-1].discount == 0


@pytest.mark.parametrize(("name", "action"), [("Pendulum-v1", np.zeros(1)), ("Freeway-MinAtar", 0)])
def test_a_time_limit_is_not_a_termination(name, action):
    env = envs.make(f"gymnax:{name}", max_steps_in_episode=3)
    _, timesteps = play_episode(env, lambda _: action)
    assert (len(timesteps) - 1, env.spec.time_limit, timesteps[-1].discount) == (3, 3, 1)


def test_a_parameter_updates_the_values_and_bounds_that_depend_on_it():
    assert envs.make("CartPole-v1", masscart=2.0).params.total_mass == pytest.approx(2.1)
    assert envs.make("Pendulum-v1", max_torque=5.0).spec.action.maximum == 5


def test_a_wrapper_that_batches_is_refused():
    with pytest.raises(InputError, match="Batched has had its `step` replaced"):
        envs.adapt(own_gymnax.Batched(own_gymnax.Drift()))


def test_a_state_needs_no_time_field():
    _, endless = play_episode(envs.adapt(own_gymnax.Timeless), lambda _: 0, max_steps=5)
    assert (len(endless), endless[-1].last()) == (6, False)
    env = envs.adapt(own_gymnax.Timeless(own_gymnax.Params(3)))
    _, timesteps = play_episode(env, lambda _: 0)
    assert (len(timesteps) - 1, env.spec.time_limit, timesteps[-1].discount) == (3, 3, 1)
    features = env.spec.observation.features
    assert (features["parity"].num_values, spaces.is_pixels(features["screen"])) == (2, True)


def test_a_wrapped_envs_parameters_can_be_set():
    env = envs.adapt(own_gymnax.Fined(own_gymnax.OldDrift()))
    env = envs.with_params(env, max_steps_in_episode=2, edge=9.0)
    _, timesteps = play_episode(env, lambda _: 1)
    assert (len(timesteps) - 1, timesteps[-1].discount) == (2, 1)


@pytest.mark.parametrize(
    "name",
    [
        *("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"),
        "Breakout-MinAtar",
    ],
)
def test_an_episodes_frames_differ(name):
    env = envs.make(f"gymnax:{name}")
    states, _ = play_episode(env, lambda _: np.ones(env.spec.action.shape), max_steps=8)
    (first, last), _ = env.render([states[0], states[-1]])
    assert (first.dtype, first.shape[-1]) == (np.uint8, 3)
    assert (first != last).any()


def test_each_of_minatars_ten_channels_has_its_own_color():
    grid = np.eye(11, 10)[None]  # Cell i has channel i, and the last cell is empty.
    colors = minatar.video([grid]).frames[0].reshape(-1, 3)
    assert len(np.unique(colors[: 11 * 28], axis=0)) == 11
