import functools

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
ALWAYS, NEVER, BOTH = np.ones((3, 2), bool), np.zeros((3, 2), bool), np.array([True, True])


@functools.partial(jax.jit, static_argnames="num_simulations")
def search(rewards, terminated, truncated, mask, value, discount, noise, num_simulations=32):
    """Searches an env that is given by tables [time, action], so that the tests compile once."""

    def step(key, time, action):
        obs, at = Observation(time + 1, mask), (jnp.minimum(time, 2), action)
        return time + 1, timesteps.transition(rewards[at], obs, terminated[at], truncated[at])

    start = jnp.int32(0), Observation(jnp.int32(0), mask)
    options = {"num_simulations": num_simulations, "noise": noise}
    return tree_search.gumbel(
        KEY, step, TWO, lambda _: (jnp.zeros(2), jnp.float32(value)), *start, discount, **options
    )


@pytest.mark.parametrize(("terminated", "expected"), [(ALWAYS, [1, 2]), (NEVER, [5, 6])])
def test_nothing_follows_an_episodes_end_and_a_time_limit_keeps_its_value(terminated, expected):
    rewards = np.array([[1, 2], [np.nan, np.nan], [np.nan, np.nan]])
    plan = search(rewards, terminated, ALWAYS, BOTH, value=8.0, discount=0.5, noise=0.0)
    np.testing.assert_allclose(plan.values, expected)


def test_illegal_actions_are_tried_neither_first_nor_later():
    rewards, mask = np.array([[100.0, 0]] * 3), np.array([False, True])
    plan = search(rewards, NEVER, NEVER, mask, value=0.0, discount=0.5, noise=1.0)
    assert (plan.choice, plan.probs.tolist(), plan.values.tolist()[1]) == (1, [0, 1], 0)


def test_more_simulations_find_a_later_and_larger_reward():
    # Action 0 ends the episode, and pays 1 at first. Three times action 1 pays 10.
    rewards = np.array([[1.0, 0], [0, 0], [0, 10]])
    env = rewards, np.array([[True, False], [True, False], [True, True]]), NEVER
    assert search(*env, None, value=0.0, discount=1.0, noise=0.0, num_simulations=2).choice == 0
    assert search(*env, BOTH, value=0.0, discount=1.0, noise=0.0).choice == 1


def test_the_key_that_jumanji_keeps_in_its_state_tells_the_search_nothing():
    env = envs.make("jumanji:Game2048-v1")
    state, timestep = jax.jit(env.init)(KEY, env.params)

    def evaluator(obs):
        return jnp.zeros(4), obs.features["board"].ravel() @ np.arange(16.0)

    @jax.jit
    def values(key, state):
        start = actions.Choices(env.spec), evaluator, state, timestep.observation
        return tree_search.gumbel(key, env.step, *start, 1.0, num_simulations=4, noise=0.0).values

    keys = list(jax.random.split(KEY, 4))
    got = np.array([[values(key, state.replace(key=kept)) for kept in keys] for key in keys])
    np.testing.assert_array_equal(got, np.repeat(got[:, :1], 4, axis=1))
    assert len(np.unique(got[:, 0], axis=0)) > 1
