from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dm_env import specs

from shoal.agents import experiment
from shoal.blocks import exploration
from shoal.blocks.types import Actor, ActorInput, EnvSpec, Observation

FEATURES = specs.Array((), np.float32)
BOX = EnvSpec(Observation(FEATURES), specs.BoundedArray((), np.float32, 1, 2))
MASKED = EnvSpec(Observation(FEATURES, specs.Array((3,), bool)), specs.DiscreteArray(3))
STEPS = 100_000


class Params(NamedTuple):
    epsilon: float


def play(spec, epsilon, max_repeat, first=False, mask=None):
    """Wraps an actor that counts its steps, and whose action is the epsilon that it was given."""

    def act(key, params, count, inputs):
        return count + 1, jnp.asarray(params.epsilon, spec.action.dtype), count

    actor = exploration.repeating(Actor(lambda: 0, act), spec, max_repeat, exploration.by_epsilon)

    def step(memory, inputs):
        key, first, mask = inputs
        given = ActorInput(Observation(0.0, mask), first)
        memory, action, extras = actor.step(key, Params(jnp.float32(epsilon)), memory, given)
        return memory, (action, extras)

    inputs = jax.random.split(jax.random.key(0), STEPS), jnp.broadcast_to(first, STEPS), mask
    actions, counts = jax.lax.scan(step, actor.init(), inputs)[1]
    np.testing.assert_array_equal(counts, np.arange(STEPS))
    return np.asarray(actions)


def lengths(actions):
    return np.diff(np.flatnonzero(np.diff(actions)))


@pytest.mark.parametrize("epsilon", [0, 0.1, 0.5, 1])
def test_the_share_of_random_steps_is_still_epsilon(epsilon):
    np.testing.assert_allclose(np.mean(play(BOX, epsilon, 10) != 0), epsilon, rtol=0.05)


def test_an_action_lasts_n_steps_or_more_with_probability_one_over_n():
    found = lengths(play(BOX, 1, 4))
    at_least = [np.mean(found >= n) for n in range(1, 6)]
    np.testing.assert_allclose(at_least, [1, 1 / 2, 1 / 3, 1 / 4, 0], atol=0.01)


def test_no_action_is_repeated_into_another_episode():
    first = np.arange(STEPS) % 5 == 0
    actions = play(BOX, 1, 100, first)
    assert (np.diff(actions)[first[1:]] != 0).all()


def test_an_action_is_not_repeated_once_it_is_illegal():
    illegal = np.arange(STEPS) // 4 % 3
    actions = play(MASKED, 1, 100, mask=illegal[:, None] != np.arange(3))
    assert (actions != illegal).all()


@pytest.mark.slow
def test_a_saved_policy_samples_with_no_memory():
    settings = {"hidden_sizes": 4, "epsilon_end": 1.0, "max_repeat": 100}
    runs = experiment.train("pqn", "toy:match", steps=1024, settings=settings, eval_episodes=0)
    policy = runs[0].policy()
    assert not jax.tree.leaves(policy.init())
    assert {int(policy(np.ones(1), key=jax.random.key(i))) for i in range(30)} == {0, 1, 2}
