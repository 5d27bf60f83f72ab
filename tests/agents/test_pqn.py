import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal import envs
from shoal.agents import pqn
from shoal.blocks import q_policy, rollout
from shoal.blocks.types import Clock


def test_the_loss_is_the_squared_error_of_the_action_taken():
    assert pqn.loss(jnp.array([9.0, 1.0]), jnp.int32(1), jnp.float32(4)) == {
        "loss": 4.5,
        "value": 1,
    }


@pytest.mark.parametrize("memory", ["none", "gru"])
def test_targets_from_the_actors_values_equal_those_from_every_next_observation(memory):
    env = envs.make("gymnax:CartPole-v1", max_steps_in_episode=14)
    sizes = {"num_envs": 4, "unroll_length": 40, "num_epochs": 1, "num_minibatches": 1}
    config = pqn.Config(**sizes, hidden_sizes=(8,), memory=memory, normalize_observations=False)
    hypers, clock = pqn.Hypers(discount=0.9, q_lambda=0.5), Clock(jnp.int32(0), jnp.float32(0))
    agent, model = pqn.make(env.spec, config), q_policy.model(env.spec, config)
    collector = rollout.collector(env, agent.actor, 4, 40)

    @jax.jit
    def once(key):
        state = agent.init(key, hypers)
        params = agent.policy(state, hypers, clock)
        _, played, _ = collector.step(key, collector.init(key, env.params), params)
        steps = played.steps
        memories, q = model.unroll(state.weights, None, played.memory.inner, steps.obs, steps.first)
        q_t = model.following(state.weights, None, memories, steps.next_obs)
        return steps, q, q_t.max(axis=-1), agent.step(key, state, played, hypers, clock)[1]["loss"]

    steps, q, v_t, loss = jax.device_get(once(jax.random.key(0)))
    assert {*steps.discount[:-1][steps.last[:-1]].tolist()} == {0, 1}
    target, errors = v_t[-1], []
    for t in reversed(range(40)):
        ahead = np.where(steps.last[t], v_t[t], 0.5 * v_t[t] + 0.5 * target)
        target = steps.reward[t] + 0.9 * steps.discount[t] * ahead
        errors.append(target - q[t, np.arange(4), steps.action[t]])
    assert loss == pytest.approx(0.5 * np.mean(np.square(errors)), rel=1e-5)
