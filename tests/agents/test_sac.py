import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal.agents import sac
from shoal.blocks import loops, replay
from shoal.envs import toy

SMALL = sac.Config(num_envs=16, batch_size=64, warmup_steps=0, hidden_sizes=(16,))


def test_the_loss_of_one_step_and_where_its_gradients_go():
    def loss(q, now, following, log_temperature):
        step = replay.NStep((), (), 1.0, 0.5, ())
        return sac.loss(q, now, following, step, log_temperature, -1.0)["loss"]

    # The target is 1 + 0.5 * (4 + 2 * 1) = 4.
    inputs = jnp.array([3.0, 6]), sac.Outlook(5.0, 0.5), sac.Outlook(4.0, 1.0), math.log(2)
    total, grads = jax.value_and_grad(loss, (0, 1, 2, 3))(*inputs)
    assert total == pytest.approx((0.5 + 2) - (5 + 2 * 0.5) + math.log(2) * 1.5)
    np.testing.assert_allclose(jnp.hstack(jax.tree.leaves(grads)), [-1, 2, -1, -2, 0, 0, 1.5])


def final(env, config, **hypers):
    train = loops.whole_run(sac.make(env.spec, config), env, config, 8000)
    metrics = jax.jit(train)(jax.random.key(0), sac.Hypers(0.02, **hypers)).metrics
    return {name: column[-50:].mean() for name, column in metrics.items()}


@pytest.mark.parametrize(("kind", "entropy"), [("continuous", -1), ("discrete", 0.5 * math.log(3))])
def test_the_temperature_steers_the_entropy_to_its_target(kind, entropy):
    got = final(toy.match(kind), SMALL, target_entropy=-1.0, target_entropy_fraction=0.5)
    assert got["entropy"] == pytest.approx(entropy, abs=0.05)


def test_a_fixed_temperature_adds_its_entropy_to_later_rewards():
    config = dataclasses.replace(SMALL, learn_temperature=False)
    got = final(toy.constant(reward=1.0), config, temperature=2.0, discount=0.5, polyak_rate=0.1)
    assert got["temperature"] == pytest.approx(2)
    # Q = 1 + 0.5 * (Q + 2 ln 3).
    assert got["value"] == pytest.approx(2 + 2 * math.log(3), abs=0.02)


# Long episodes, so that most windows have all five steps and some are cut by the time limit.
@pytest.mark.parametrize(
    ("kind", "entropy"),
    # With no reward the best policy is uniform. A squashed Gaussian gets to 0.683 of ln 2 = 0.693.
    [("discrete", math.log(3)), pytest.param("continuous", 0.683, marks=pytest.mark.slow)],
)
def test_an_n_step_target_keeps_the_entropy_bonuses_inside_its_window(kind, entropy):
    config = dataclasses.replace(SMALL, learn_temperature=False, n_step=5)
    env = toy.constant(kind, reward=0.0, length=20)
    got = final(env, config, temperature=1.0, discount=0.8, polyak_rate=0.1)
    # Q = 0.8 * (Q + entropy), which for three actions is 4.394.
    assert got["value"] == pytest.approx(4 * entropy, abs=0.01 if kind == "discrete" else 0.05)
