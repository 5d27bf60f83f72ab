import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from dm_env import specs

from shoal.agents import td3
from shoal.blocks import loops, replay, schedules
from shoal.blocks.types import ActorInput, EnvSpec, Observation
from shoal.envs import toy

KEY = jax.random.key(0)


def test_every_critic_learns_from_the_lowest_target():
    step = replay.NStep((), (), 1.0, 0.5, ())
    got = td3.loss(jnp.array([1.0, 4]), jnp.array([6.0, 2]), step)
    assert got == {"critic_loss": 0.5 + 2, "value": 1}


@pytest.mark.parametrize(
    ("iteration", "std"), [(0, 4 / 12**0.5), (1, 0.2)], ids=["warm-up", "noise"]
)
def test_exploration_is_centred_scaled_and_independent(iteration, std):
    spec = EnvSpec(
        Observation(specs.Array((1,), np.float32)), specs.BoundedArray((2,), np.float32, 0, 4)
    )
    agent = td3.make(spec, td3.Config(warmup_steps=8), network=lambda obs, action: jnp.zeros(1))
    hypers, seen = td3.Hypers(action_noise=0.1), ActorInput(Observation(jnp.ones(1)), True)
    params = agent.policy(agent.init(KEY, hypers), hypers, schedules.Budget(9, 8).clock(iteration))
    got = jax.vmap(lambda key: agent.actor.step(key, params, (), seen)[1])(
        jax.random.split(KEY, 10_000)
    )
    np.testing.assert_allclose(got.mean(axis=0), 2, atol=0.04 * std)
    np.testing.assert_allclose(got.std(axis=0), std, rtol=0.03)
    assert abs(np.corrcoef(got.T)[0, 1]) < 0.04


@pytest.mark.parametrize(("num_updates", "iterations"), [(1, 8), (8, 1)])
def test_a_delay_of_two_gives_four_actor_updates_in_eight(num_updates, iterations):
    env = toy.match("continuous")
    config = td3.Config(num_envs=4, num_updates=num_updates, warmup_steps=12, hidden_sizes=(4,))
    train = loops.whole_run(td3.make(env.spec, config), env, config, 12 + 4 * iterations)
    learner = jax.jit(train)(KEY, td3.Hypers()).state.agent.learner
    assert [optax.tree.get(part.opt_state, "count") for part in learner] == [4, 8]
