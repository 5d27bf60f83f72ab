import sys

import gymnax
import jax
import jax.numpy as jnp
import jumanji
import numpy as np
import own_envs
import own_gymnax
import pytest

from shoal import envs
from shoal.blocks import spaces
from shoal.blocks.errors import InputError

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)


def episode(env, choose, most=600):
    state, timestep = env.init(KEY, env.params)
    step, states, timesteps = jax.jit(env.step), [state], [timestep]
    while not timesteps[-1].last() and len(states) <= most:
        state, timestep = step(KEY, state, choose(timesteps[-1].observation))
        states.append(state)
        timesteps.append(timestep)
    return states, timesteps


def first_legal(obs):
    return jnp.argmax(obs.action_mask)


def test_gymnax_steps_are_the_suites_own_with_the_true_last_observation():
    raw, params = gymnax.make("CartPole-v1")
    states, timesteps = episode(envs.make("gymnax:CartPole-v1"), lambda _: 1)
    for before, timestep in zip(states, timesteps[1:], strict=False):
        _, _, reward, terminated, _, info = raw.step(KEY, before.inner, 1, params)
        np.testing.assert_allclose(timestep.observation.features, info["final_observation"], 1e-5)
        assert (timestep.reward, timestep.discount) == (reward, 1 - terminated)
    assert timesteps[-1].discount == 0


@pytest.mark.parametrize(
    ("name", "limit", "choose"),
    [
        ("gymnax:Pendulum-v1", {"max_steps_in_episode": 3}, lambda _: jnp.zeros(1)),
        ("gymnax:Freeway-MinAtar", {"max_steps_in_episode": 3}, lambda _: 0),
        ("jumanji:Snake-v1", {"time_limit": 3}, first_legal),
        ("jumanji:Maze-v0", {"time_limit": 3}, first_legal),
        ("jumanji:RubiksCube-v0", {"time_limit": 3}, lambda _: jnp.zeros(3, int)),
    ],
)
def test_a_time_limit_is_not_a_termination(name, limit, choose):
    env = envs.make(name, **limit)
    _, timesteps = episode(env, choose)
    assert (len(timesteps) - 1, env.spec.time_limit, timesteps[-1].discount) == (3, 3, 1)


def test_a_jumanji_termination_on_the_last_step_is_still_one():
    env = envs.make("jumanji:Snake-v1", num_rows=2, num_cols=2, time_limit=1)
    _, (_, last) = episode(env, lambda obs: jnp.argmin(obs.action_mask))
    assert last.discount == 0


def test_jumanji_draws_from_the_key_that_it_is_given():
    env = envs.make("jumanji:Game2048-v1")
    state, timestep = env.init(KEY, env.params)
    action = first_legal(timestep.observation)
    _, after = jax.vmap(lambda key: env.step(key, state, action))(jax.random.split(KEY, 16))
    assert len(np.unique(after.observation.features["board"], axis=0)) > 4


@pytest.mark.parametrize(
    ("name", "joint", "choices", "mask"),
    [
        ("Tetris-v0", True, (4, 10), (4, 10)),
        ("Cleaner-v0", False, (4, 4, 4), (3, 4)),
        ("MultiCVRP-v0", False, (21, 21), (2, 21)),
    ],
)
def test_joint_and_per_row_masks_are_told_apart(name, joint, choices, mask):
    spec = envs.make(name).spec
    got = spec.joint_mask, spaces.num_values(spec), spec.observation.action_mask.shape
    assert got == (joint, choices, mask)


def test_a_parameter_carries_what_follows_from_it():
    assert envs.make("CartPole-v1", masscart=2.0).params.total_mass == pytest.approx(2.1)
    assert envs.make("Pendulum-v1", max_torque=5.0).spec.action.maximum == 5


def test_an_import_is_found_in_the_current_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [path for path in sys.path if path])
    (tmp_path / "local_env.py").write_text("from shoal.envs.toy import counter as make\n")
    assert envs.make("import:local_env.make", length=5).spec.time_limit == 5


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gymnax:Cartpole-v0", "Did you mean 'gymnax:CartPole-v1'"),
        ("gymnax:Snake-v1", "Did you mean 'jumanji:Snake-v1'"),
        ("gymnx:CartPole-v1", "Did you mean 'gymnax'"),
        ("import:own_envs.od", "Did you mean 'odd'"),
        ("import:no_such_module.make", "no module 'no_such_module'"),
        ("import:own envs", "import:MODULE.NAME"),
        ("import:math.pi", "must be a Shoal Env"),
    ],
)
def test_a_bad_name_gets_a_suggestion(name, message):
    with pytest.raises(InputError, match=message):
        envs.make(name)


def test_mmst_is_not_drawn_blank():
    env = envs.make("MMST-v0")
    state = jax.device_get(jax.jit(env.init)(KEY, env.params)[0])
    assert env.render([state, state]).frames[0].std() > 10


def test_wrappers_that_expect_a_batch_are_refused():
    batched = jumanji.wrappers.VmapWrapper(own_envs.small_snake())
    with pytest.raises(InputError, match="without AutoResetWrapper and VmapWrapper"):
        envs.adapt(jumanji.wrappers.MultiToSingleWrapper(batched))
    with pytest.raises(InputError, match="Batched has had its `step` replaced"):
        envs.adapt(own_gymnax.Batched(own_gymnax.Drift()))


def test_a_gymnax_state_needs_no_time():
    _, endless = episode(envs.adapt(own_gymnax.Timeless), lambda _: 0, most=5)
    assert (len(endless), endless[-1].last()) == (6, False)
    env = envs.adapt(own_gymnax.Timeless(own_gymnax.Params(3)))
    _, timesteps = episode(env, lambda _: 0)
    assert (len(timesteps) - 1, env.spec.time_limit, timesteps[-1].discount) == (3, 3, 1)
    features = env.spec.observation.features
    assert (features["parity"].num_values, spaces.is_pixels(features["screen"])) == (2, True)


def test_a_wrapped_envs_parameters_can_be_set():
    env = envs.adapt(own_gymnax.Fined(own_gymnax.OldDrift()))
    _, timesteps = episode(envs.with_params(env, max_steps_in_episode=2, edge=9.0), lambda _: 1)
    assert (len(timesteps) - 1, timesteps[-1].discount) == (2, 1)


def test_a_users_jumanji_env_has_its_discrete_arrays_seen_as_labels():
    class Dial(jumanji.Environment):
        observation_spec = jumanji.specs.DiscreteArray(5)
        action_spec = jumanji.specs.DiscreteArray(2)

        def reset(self, key):
            return (), jumanji.types.restart(jnp.int32(0))

        def step(self, state, action):
            return (), jumanji.types.termination(jnp.float32(1), jnp.int32(4))

    assert envs.adapt(Dial()).spec.observation.features.labels == range(5)


def test_an_env_that_breaks_its_spec_is_refused():
    with pytest.raises(InputError, match="observation has shapes"):
        envs.adapt(own_envs.odd()._replace(spec=own_envs.named().spec))


@pytest.mark.parametrize(
    "name",
    [
        *("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"),
        *("Breakout-MinAtar", "Seaquest-MinAtar", "Maze-v0", "Knapsack-v1"),
    ],
)
def test_an_episode_can_be_drawn_and_moves(name):
    env = envs.make(name)
    masked = env.spec.observation.action_mask is not None
    push = first_legal if masked else lambda _: jnp.ones(env.spec.action.shape)
    states, _ = episode(env, push, most=3 if masked else 8)
    frames, _ = env.render(states)
    assert (frames[0].dtype, frames[0].shape[-1]) == (np.uint8, 3)
    assert len(np.unique(frames, axis=0)) > 1
