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


def test_the_actors_loss_climbs_the_critic_through_the_action():
    def loss(weight):
        return td3.actor_loss(lambda obs: weight * obs, lambda obs, action: obs - action**2, 2.0)

    # The action is 3, so Q = 2 - 9, and its slope by the weight is -2 * 3 * 2.
    assert jax.value_and_grad(loss)(1.5) == (7, 12)


@pytest.mark.parametrize(
    ("iteration", "std"), [(0, 4 / 12**0.5), (1, 0.2)], ids=["warm-up", "noise"]
)
def test_exploration_is_centred_scaled_and_independent(iteration, std):
    spec = EnvSpec(
        Observation(specs.Array((1,), np.float32)), specs.BoundedArray((2,), np.float32, 0, 4)
    )
    agent = td3.make(spec, td3.Config(warmup_steps=8), network=lambda obs, action: jnp.zeros(1))
    hypers, inputs = td3.Hypers(action_noise=0.1), ActorInput(Observation(jnp.ones(1)), True)
    state = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(agent.init, KEY, hypers)
    )
    params = agent.policy(state, hypers, schedules.Budget(9, 8).clock(iteration))
    act = jax.jit(jax.vmap(lambda key: agent.actor.step(key, params, (), inputs)[1]))
    got = np.asarray(act(jax.random.split(KEY, 10_000)))
    np.testing.assert_allclose(got.mean(axis=0), 2, atol=0.04 * std)
    np.testing.assert_allclose(got.std(axis=0), std, rtol=0.03)
    assert abs(np.corrcoef(got.T)[0, 1]) < 0.04


def test_the_policy_delay_counts_updates_across_iterations():
    env = toy.match("continuous")
    config = td3.Config(num_envs=4, num_updates=3, warmup_steps=12, hidden_sizes=())
    train = loops.whole_run(td3.make(env.spec, config), env, config, 12 + 4 * 3)
    learner = jax.jit(train)(KEY, td3.Hypers()).state.agent.learner
    # A count that restarted in each iteration would update the actor three times.
    assert [optax.tree.get(part.opt_state, "count") for part in learner] == [4, 9]
