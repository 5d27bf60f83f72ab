import math

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cases import quick_for

from shoal import envs
from shoal.agents import ppo
from shoal.blocks import distributions, loops, rollout, schedules
from shoal.blocks.errors import InputError
from shoal.envs import toy

KEY = jax.random.key(0)
ONE_UPDATE = {"num_epochs": 1, "num_minibatches": 1, "hidden_sizes": (), "shared_torso": True}


def test_the_loss_of_one_sample():
    policy = distributions.Categorical(jnp.log(jnp.array([0.25, 0.75])))
    sample = ppo.Sample(raw_action=jnp.int32(1), log_prob=math.log(0.5), advantage=2.0, target=3.0)
    hypers = ppo.Hypers(clip_epsilon=0.2, value_cost=0.5, entropy_cost=0.1)
    # The ratio 1.5 is clipped to 1.2; the value is 2 short; the entropy is 0.5623.
    got = ppo.loss(policy, jnp.float32(1), sample, hypers)["loss"]
    assert got == pytest.approx(-2.4 + 0.5 * 2 - 0.05623, abs=1e-4)


def test_a_users_network_and_optimiser_are_used_with_the_schedule():
    def table(obs, num_outputs):
        return jnp.zeros(num_outputs), hk.get_parameter("value", (), init=jnp.zeros)

    env = toy.constant(reward=8.0, terminates=True)
    config = ppo.Config(**ONE_UPDATE, num_envs=2, unroll_length=1, normalize_returns=False)
    agent = ppo.make(env.spec, config, network=table, optimizer=optax.sgd)
    hypers = ppo.Hypers(learning_rate=1.0, value_cost=0.5, max_grad_norm=math.inf)
    trained = jax.jit(loops.whole_run(agent, env, config, 4))(KEY, hypers)
    # Half of the way from 0 to 8, and then at half the rate, a quarter of what is left.
    assert trained.policy.weights["~"]["value"] == pytest.approx(5)


@pytest.mark.parametrize("kind", ["discrete", "continuous"])
def test_the_first_ratio_is_one_although_the_normaliser_moves(kind):
    env, config = toy.counter(kind), ppo.Config(**ONE_UPDATE, num_envs=4, unroll_length=8)
    train = loops.whole_run(ppo.make(env.spec, config), env, config, 128)
    assert jax.jit(train)(KEY, ppo.Hypers(learning_rate=0.1)).metrics["approx_kl"].max() < 1e-9


@pytest.mark.parametrize(
    "name", quick_for(["Knapsack-v1"], ["Snake-v1", "Game2048-v1", "Knapsack-v1"])
)
def test_no_illegal_action_is_picked_in_jumanji(name):
    env, hypers = envs.make(name), ppo.Hypers()
    agent = ppo.make(env.spec, ppo.Config(**ONE_UPDATE, network="mlp"))

    @jax.jit
    def play():
        params = agent.policy(agent.init(KEY, hypers), hypers, schedules.Budget(1, 1).clock(0))
        init, step = rollout.collector(env, agent.actor, 8, 100)
        return step(KEY, init(KEY, env.params), params)[1].steps

    steps = jax.device_get(play())
    assert not steps.obs.action_mask.all()
    assert np.take_along_axis(steps.obs.action_mask, steps.action[..., None], -1).all()


def test_sizes_that_could_not_learn_are_rejected():
    with pytest.raises(InputError, match="Use 1, 2, 5 or 10"):
        ppo.Config(num_envs=2, unroll_length=5, num_minibatches=3)
    with pytest.raises(InputError, match="minibatch of one sample"):
        ppo.Config(num_envs=2, unroll_length=2, num_minibatches=4)


def test_a_loss_of_your_own_replaces_the_objective_and_must_be_a_scalar():
    env = toy.constant()
    config = ppo.Config(num_envs=2, unroll_length=2, num_minibatches=1, num_epochs=1)

    def trained(loss):
        agent = ppo.make(env.spec, config, loss=loss, optimizer=optax.sgd)
        train = loops.whole_run(agent, env, config, 4)
        return jax.jit(train)(jax.random.key(0), ppo.Hypers(learning_rate=0.25, max_grad_norm=9e9))

    # The value's slope by its own bias is 1, and nothing here reaches the policy.
    result = trained(lambda policy, value, sample, hypers: {"loss": -2 * value, "own": 7.0})
    assert result.policy.weights["value"]["b"] == 0.5
    assert not result.policy.weights["policy"]["b"].any()
    assert result.metrics["own"] == 7
    with pytest.raises(InputError, match="is a scalar"):
        trained(lambda policy, *_: {"loss": policy.logits})
