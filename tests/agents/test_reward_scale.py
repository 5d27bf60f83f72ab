"""Q-learning is as good at any scale of reward, and reports values in the env's units."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest

from shoal.agents import dqn, pqn
from shoal.blocks import loops
from shoal.blocks.types import ActorInput, Observation
from shoal.envs import toy

REPLAY = {"warmup_steps": 0, "batch_size": 16, "target_period": 160, "hidden_sizes": (8,)}


@pytest.mark.parametrize(
    ("module", "config"),
    [
        (dqn, dqn.Config(**REPLAY)),
        (pqn, pqn.Config(num_envs=16, unroll_length=4, hidden_sizes=(8,))),
        pytest.param(dqn, dataclasses.replace(dqn.QRDQN, **REPLAY), marks=pytest.mark.exhaustive),
        pytest.param(dqn, dataclasses.replace(dqn.IQN, **REPLAY), marks=pytest.mark.exhaustive),
    ],
    ids=["dqn", "pqn", "qrdqn", "iqn"],
)
def test_values_of_any_size_are_learned(module, config):
    env = toy.constant()
    agent = module.make(env.spec, config)
    train = loops.whole_run(agent, env, config, 12_000)

    @jax.jit
    def values(reward):
        hypers = module.Hypers(learning_rate=0.02, discount=0.8)
        trained = train(jax.random.key(0), hypers, env.params._replace(reward=reward))
        inputs = ActorInput(Observation(jnp.ones(1)), jnp.array(True))
        predicted = agent.predict(trained.policy, agent.eval_actor.init(), inputs)
        return [trained.metrics["value"][-10:].mean(), predicted["value"]]

    for reward in (1e-5, 1e3, -1e7):
        assert jax.device_get(values(reward)) == pytest.approx([5 * reward] * 2, rel=0.03)
