import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from shoal.agents import sac
from shoal.blocks import loops, replay, schedules
from shoal.blocks.errors import ActionSpaceError
from shoal.envs import toy

SMALL = sac.Config(num_envs=16, batch_size=64, warmup_steps=0, hidden_sizes=(16,))
FIXED = dataclasses.replace(SMALL, learn_temperature=False, n_step=5, hidden_sizes=())


def test_the_critic_loss_sums_over_the_critics_and_holds_its_target_constant():
    def loss(q, v_t, temperature):
        return sac.critic_loss(q, v_t, replay.NStep((), (), 1.0, 0.5, ()), temperature)

    # The target is 1 + 0.5 * (4 + 2 * 1) = 4.
    inputs = jnp.array([3.0, 6]), sac.PolicyValue(4.0, 1.0), 2.0
    got, grads = jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(*inputs)
    assert got == 1 / 2 + 2**2 / 2
    assert np.hstack(jax.tree.leaves(grads)).tolist() == [-1, 2, 0, 0, 0]


def test_the_actor_loss_is_minus_the_soft_value_and_leaves_the_temperature_alone():
    got = jax.value_and_grad(sac.actor_loss, (0, 1))(sac.PolicyValue(5.0, 0.5), 2.0)
    assert got == (-6, ((-1, -2), 0))


def test_the_temperature_loss_lowers_the_temperature_while_the_entropy_is_above_its_target():
    assert jax.value_and_grad(sac.temperature_loss, (0, 1))(2.0, 0.5, -1.0) == (3, (1.5, 0))


def test_the_loss_of_one_step_and_where_its_gradients_go():
    def loss(q, v_tm1, v_t, log_temperature):
        step = replay.NStep((), (), 1.0, 0.5, ())
        return sac.loss(q, v_tm1, v_t, step, log_temperature, -1.0)["loss"]

    # The target is 1 + 0.5 * (4 + 2 * 1) = 4.
    inputs = jnp.array([3.0, 6]), sac.PolicyValue(5.0, 0.5), sac.PolicyValue(4.0, 1.0), math.log(2)
    total, grads = jax.jit(jax.value_and_grad(loss, (0, 1, 2, 3)))(*inputs)
    assert total == pytest.approx((0.5 + 2) - (5 + 2 * 0.5) + math.log(2) * 1.5)
    np.testing.assert_allclose(jnp.hstack(jax.tree.leaves(grads)), [-1, 2, -1, -2, 0, 0, 1.5])


@functools.cache
def training(make_env, kind, config):
    env = make_env(kind)
    return jax.jit(loops.whole_run(sac.make(env.spec, config), env, config, 8000))


def final(train, env_params, **hypers):
    metrics = train(jax.random.key(0), sac.Hypers(learning_rate=0.02, **hypers), env_params).metrics
    return {name: np.mean(column[-50:]) for name, column in jax.device_get(metrics).items()}


@pytest.mark.parametrize(("kind", "entropy"), [("continuous", -1), ("discrete", 0.5 * math.log(3))])
def test_the_temperature_steers_the_entropy_to_its_target(kind, entropy):
    got = final(
        training(toy.match, kind, SMALL), (), target_entropy=-1.0, target_entropy_fraction=0.5
    )
    assert got["entropy"] == pytest.approx(entropy, abs=0.05)


def test_a_fixed_temperature_adds_its_entropy_to_later_rewards():
    train, params = training(toy.constant, "discrete", FIXED), toy.constant(reward=1.0).params
    got = final(train, params, temperature=2.0, discount=0.5, polyak_rate=0.1)
    assert got["temperature"] == pytest.approx(2)
    # Q = 1 + 0.5 * (Q + 2 ln 3).
    assert got["value"] == pytest.approx(2 + 2 * math.log(3), abs=0.02)


# Long episodes, so that most windows have all five steps and some are cut by the time limit.
@pytest.mark.parametrize(
    ("kind", "entropy"),
    # With no reward the best policy is uniform: ln 2 = 0.693. A squashed Gaussian reaches 0.683.
    [("discrete", math.log(3)), pytest.param("continuous", 0.683, marks=pytest.mark.slow)],
)
def test_an_n_step_target_keeps_the_entropy_bonuses_inside_its_window(kind, entropy):
    config = FIXED if kind == "discrete" else dataclasses.replace(FIXED, hidden_sizes=(16,))
    params = toy.constant(kind, reward=0.0, length=20).params
    got = final(
        training(toy.constant, kind, config), params, temperature=1.0, discount=0.8, polyak_rate=0.1
    )
    # Q = 0.8 * (Q + entropy), which for three actions is 4.394.
    assert got["value"] == pytest.approx(4 * entropy, abs=0.01 if kind == "discrete" else 0.05)


def test_the_quantile_loss_is_a_mean_over_quantiles_and_a_sum_over_critics():
    # The targets are 1 + 0.5 * ([0, 4] + 2 * 1) = [2, 4], and the levels are 1/4 and 3/4.
    q, v_t = jnp.array([[2.0, 2.0], [4.0, 4.0]]), sac.PolicyValue(jnp.array([0.0, 4.0]), 1.0)
    got = sac.critic_loss(q, v_t, replay.NStep((), (), 1.0, 0.5, ()), 2.0)
    # Half of the errors are 2, whose Huber loss is 1.5, and the two levels' weights sum to 1.
    assert got == 2 * (1.5 / 2) / 2


@pytest.mark.slow
def test_with_a_delay_the_critics_step_on_every_update_and_the_others_on_every_third():
    config = dataclasses.replace(SMALL, policy_delay=3, num_updates=1, hidden_sizes=(4,))
    env = toy.match("continuous")
    loop = loops.on_device(sac.make(env.spec, config), env, config)
    state, step, moved = jax.jit(loop.init)(jax.random.key(0), sac.Hypers()), jax.jit(loop.step), []
    for iteration in range(6):
        before, (state, _) = state, step(state, schedules.Budget(99, 16).clock(iteration))
        pairs = zip(before.agent.learner.weights, state.agent.learner.weights, strict=True)
        moved.append([bool((ravel_pytree(a)[0] != ravel_pytree(b)[0]).any()) for a, b in pairs])
    assert moved == [[False, True, False], [False, True, False], [True, True, True]] * 2


@pytest.mark.parametrize("config", [sac.TQC, sac.CROSSQ])
def test_tqc_and_crossq_refuse_discrete_actions(config):
    with pytest.raises(ActionSpaceError, match="continuous"):
        sac.make(toy.match().spec, config)
