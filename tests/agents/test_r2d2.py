import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dm_env import specs

from shoal.agents import r2d2
from shoal.blocks import actions, rollout, schedules
from shoal.blocks.errors import InputError
from shoal.blocks.types import EnvSpec, Observation, Transition
from shoal.envs import toy

KEY = jax.random.key(0)


def sequence(reward, first=(False, False)):
    obs = Observation(jnp.zeros(2), jnp.array([[False, True, True]] * 2))
    continuing = jnp.ones(2), jnp.zeros(2, bool)
    return Transition(
        obs, jnp.array(first), jnp.array([1, 2]), jnp.array(reward), *continuing, obs, ()
    )


def sequence_loss(online, target, steps, **settings):
    choices = actions.Choices(EnvSpec(Observation(()), specs.DiscreteArray(3)))
    config, hypers = r2d2.Config(**settings), r2d2.Hypers(discount=0.5)
    return jax.jit(lambda: r2d2.loss(online, target, steps, choices, config, hypers))()


@pytest.mark.parametrize(
    ("double_q", "first", "errors"),
    [(True, False, [2, 3]), (False, False, [3, 5]), (True, True, [2, 3]), (False, True, [4, 5])],
)
def test_the_targets_take_the_best_legal_action_and_n_steps(double_q, first, errors):
    # The next values are 4 by the online choice and 8 by the target's own. The rewards are 1 and 2.
    online = r2d2.Values(jnp.ones((2, 3)), jnp.array([[9.0, 3, 1]] * 2))
    target = r2d2.Values(None, jnp.array([[99.0, 4, 8]] * 2))
    steps = sequence([1.0, 2.0], (False, first))
    got = sequence_loss(online, target, steps, double_q=double_q, rescale_values=False)
    np.testing.assert_allclose(got["loss"], np.square(errors).mean() / 2)
    np.testing.assert_allclose(got["error"], 0.9 * max(errors) + 0.1 * np.mean(errors))


def test_it_rescales_its_targets():
    # h(x) = sqrt(x + 1) - 1 + x / 1000, so h(8) = 2.008, and h(11 + 8 / 2) = 3.015.
    values = r2d2.Values(jnp.zeros((2, 3)), jnp.full((2, 3), 2.008))
    got = sequence_loss(values, values, sequence([11.0, 11.0]), n_step=1)
    np.testing.assert_allclose(got["error"], 3.015, atol=1e-3)


@pytest.mark.slow
def test_it_starts_from_the_stored_memory_and_burns_in_without_learning():
    env = toy.counter(length=100)
    sizes = {"num_envs": 1, "unroll_length": 4, "warmup_steps": 4, "replay_capacity": 4}
    config = r2d2.Config(**sizes, sequence_length=2, burn_in=2, memory="gru", batch_size=1)
    agent, hypers, clock = (
        r2d2.make(env.spec, config),
        r2d2.Hypers(),
        schedules.Budget(9, 4).clock(1),
    )
    state, collector = jax.jit(agent.init)(KEY, hypers), rollout.collector(env, agent.actor, 1, 4)
    params, envs_state = agent.policy(state, hypers, clock), collector.init(KEY, env.params)
    collect = jax.jit(collector.step)
    for _ in range(2):
        envs_state, experience, _ = collect(KEY, envs_state, params)
    steps, learn = experience.steps, jax.jit(agent.step)

    def loss(**changes):
        changed = experience._replace(steps=steps._replace(**changes))
        return learn(KEY, state, changed, hypers, clock)[1]["loss"]

    (stored,) = steps.extras
    np.testing.assert_array_equal(stored[0], experience.memory.inner[0])
    assert loss(extras=(stored.at[1:].add(1),)) == loss() != loss(extras=(stored.at[0].add(1),))
    assert loss(reward=steps.reward.at[:2].add(1)) == loss() != loss(reward=steps.reward + 1)


def test_it_needs_a_whole_sequence_before_it_learns():
    with pytest.raises(InputError, match=r"warmup_steps = 100 is too few .* 320 or more"):
        r2d2.Config(warmup_steps=100)
