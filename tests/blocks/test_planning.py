"""Searches over sampled actions, by a tree and by particles."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal.blocks import particle_search, planning, tree_search
from shoal.blocks.distributions import Categorical, Gaussian
from shoal.blocks.types import Observation
from shoal.envs import timesteps

KEY, OBS = jax.random.key(0), Observation(jnp.zeros(1))


def sampled(reward, **options):
    def step(key, state, action):
        return state, timesteps.transition(reward(action[0]), OBS, terminated=True)

    def evaluator(obs):
        return Gaussian(jnp.zeros(1), jnp.ones(1)), jnp.zeros(())

    search = functools.partial(tree_search.sampled, num_simulations=8, num_samples=8, **options)
    return jax.jit(lambda key: search(key, step, evaluator, (), OBS, 1.0))


def test_a_sampled_search_does_not_count_the_prior_twice():
    plan, samples = sampled(jnp.zeros_like)(KEY)
    assert len(np.unique(samples)) == 8
    np.testing.assert_allclose(plan.probs, 1 / 8, 1e-5)


def test_a_greedy_sampled_search_takes_the_best_of_the_mode_and_fixed_samples():
    search = sampled(lambda action: -abs(action - 1), greedy=True)
    (plan, samples), (_, again) = map(search, jax.random.split(KEY))
    assert samples[0] == 0 and (samples == again).all()
    np.testing.assert_allclose(plan.values, -abs(samples[:, 0] - 1), 1e-5)
    assert plan.choice == abs(samples - 1).argmin()


def test_the_loss_of_samples_is_their_weighted_likelihood():
    def loss(mean):
        return planning.loss(
            Gaussian(mean, jnp.ones(1)), jnp.array([0.25, 0.75]), jnp.array([[0.0], [4.0]])
        )

    assert jax.grad(loss)(jnp.ones(1)) == 1 - 3


def particles(ends, rounds, length, size=4000):
    """Action 1 pays 1 at once, and action 0 pays 4 on the next step. Every state's value is 2."""

    def step(key, state, action):
        time, first = state
        reward = jnp.where(time == 0, action, 4.0 * (first == 0) * (time == 1))
        return (time + 1, jnp.where(time == 0, action, first)), timesteps.transition(
            reward, OBS, *ends
        )

    def evaluator(obs):
        return Categorical(jnp.zeros(2)), jnp.float32(2)

    sizes = {"num_particles": size, "num_rounds": rounds, "round_length": length}
    state = jnp.int32(0), jnp.int32(0)
    return jax.jit(
        lambda: particle_search.search(KEY, step, evaluator, state, OBS, 0.5, 2.0, **sizes)
    )()


@pytest.mark.parametrize(
    ("ends", "expected"),
    [
        ((False, False), (2 + 0.5 - 2, 1 + 0.5 - 2)),
        ((True, False), (-2, -1)),
        ((False, True), (-1, 0)),
    ],
    ids=["two steps", "a termination", "a time limit"],
)
def test_a_particles_advantage_is_its_n_step_return_less_the_roots_value(ends, expected):
    found = particles(ends, rounds=1, length=2, size=8)
    np.testing.assert_allclose(found.advantages, np.array(expected)[found.samples])
    np.testing.assert_allclose(found.weights, jax.nn.softmax(found.advantages / 2), 1e-5)


def test_resampling_keeps_each_first_actions_share_of_the_weight():
    found = particles((False, False), rounds=2, length=1)
    # The returns differ by 0.5 * 4 - 1, and the temperature is 2.
    odds = np.exp(0.5) * np.sum(found.samples == 0) / np.sum(found.samples == 1)
    assert found.weights @ (found.samples == 0) == pytest.approx(float(odds / (1 + odds)), abs=0.01)
    assert found.best() == 0
