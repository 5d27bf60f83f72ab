import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dm_env import specs

from shoal import envs
from shoal.blocks import actions, tree_search
from shoal.blocks.types import EnvSpec, Observation
from shoal.envs import timesteps

KEY = jax.random.key(0)
TWO = actions.Choices(EnvSpec(Observation(specs.Array((), np.int32)), specs.DiscreteArray(2)))


def search(step, obs=None, value=0.0, discount=0.5, **options):
    obs = obs or Observation(jnp.int32(0))

    def judge(_):
        return jnp.zeros(2), jnp.float32(value)

    options = {"num_simulations": 16, "noise": 0.0} | options
    return jax.jit(
        lambda: tree_search.gumbel(KEY, step, TWO, judge, jnp.int32(0), obs, discount, **options)
    )()


@pytest.mark.parametrize(("terminated", "expected"), [(True, [1, 2]), (False, [5, 6])])
def test_nothing_follows_an_ending_and_a_time_limit_keeps_its_value(terminated, expected):
    def step(key, time, action):
        reward = jnp.where(time == 0, 1.0 + action, jnp.nan)
        return time + 1, timesteps.transition(reward, Observation(time + 1), terminated, True)

    np.testing.assert_allclose(search(step, value=8.0).values, expected)


def test_illegal_actions_are_tried_neither_first_nor_later():
    def seen(time):
        return Observation(time, jnp.array([False, True]))

    def step(key, time, action):
        reward = jnp.where(action == 1, 0.0, 100.0)
        return time + 1, timesteps.transition(reward, seen(time + 1), False)

    plan = search(step, seen(jnp.int32(0)), noise=1.0)
    assert (plan.choice, plan.probs.tolist(), plan.values[1]) == (1, [0, 1], 0)


@pytest.mark.parametrize(("num_simulations", "choice"), [(2, 0), (32, 1)])
def test_more_simulations_find_a_later_and_larger_reward(num_simulations, choice):
    def step(key, ones, action):
        reward = jnp.where(action == 0, 1.0 * (ones == 0), 10.0 * (ones == 2))
        ended = (action == 0) | (ones == 2)
        return ones + 1, timesteps.transition(reward, Observation(ones), ended)

    assert search(step, discount=1.0, num_simulations=num_simulations).choice == choice


def test_the_key_that_jumanji_keeps_in_its_state_tells_the_search_nothing():
    env = envs.make("jumanji:Game2048-v1")
    state, timestep = env.init(KEY, env.params)
    weights = jnp.arange(16.0).reshape(4, 4)

    def judge(obs):
        return jnp.zeros(4), (obs.features["board"] * weights).sum()

    def values(key, kept):
        start = actions.Choices(env.spec), judge, state.replace(key=kept), timestep.observation
        return tree_search.gumbel(key, env.step, *start, 1.0, num_simulations=4, noise=0.0).values

    keys = jax.random.split(KEY, 4)
    got = jax.jit(jax.vmap(jax.vmap(values, (None, 0)), (0, None)))(keys, keys)
    np.testing.assert_array_equal(got, np.repeat(got[:, :1], 4, axis=1))
    assert len(np.unique(got[:, 0], axis=0)) > 1
