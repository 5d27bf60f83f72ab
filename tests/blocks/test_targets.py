import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal.blocks import distributions, targets
from shoal.blocks.action_values import Atoms, Backup, Means, Quantiles

Q, MASK = jnp.array([9.0, 3, 1]), jnp.array([False, True, True])


@jax.jit
def explore_and_back_up(mask, discount):
    policy = distributions.epsilon_greedy(Q, mask, 0.2)
    samples = jax.vmap(policy.sample)(jax.random.split(jax.random.key(0), 1000))
    return policy.probs(), samples, targets.expected(1.0, discount, Q, targets.greedy(Q, mask))


def test_an_illegal_action_is_neither_explored_nor_backed_up():
    probs, samples, target = explore_and_back_up(MASK, 0.5)
    np.testing.assert_allclose(probs, [0, 0.9, 0.1], atol=1e-6)
    assert set(samples.tolist()) == {1, 2}
    assert target == 2.5


def test_with_nothing_legal_exploring_and_targets_stay_finite():
    probs, _, target = explore_and_back_up(np.zeros(3, bool), 0.0)
    assert sum(probs.tolist()) == pytest.approx(1)
    assert target == 1


def test_the_greedy_policy_tells_apart_values_that_are_nearly_equal():
    assert targets.greedy(jnp.array([1e-9, 2e-9])).tolist() == [0, 1]


def test_no_gradient_flows_into_a_target():
    assert not np.any(
        jax.jit(jax.grad(lambda q: targets.expected(1.0, 0.5, q, jnp.ones(3) / 3)))(Q)
    )


@pytest.mark.parametrize(
    ("reward", "discount", "wanted"),
    [(1.0, 1.0, [0, 0.2, 0.8]), (0.0, 0.5, [0.1, 0.65, 0.25]), (-0.25, 0.0, [0.25, 0.75, 0])],
)
def test_the_projection_keeps_all_the_mass(reward, discount, wanted):
    got = jax.jit(targets.categorical)(
        reward, discount, jnp.array([-1.0, 0, 1]), jnp.array([0.2, 0.3, 0.5])
    )
    np.testing.assert_allclose(got, wanted, atol=1e-6)


@pytest.mark.parametrize(("clip", "log_policy"), [(9.0, 2 * math.log(0.25)), (1.0, -1)])
def test_munchausens_target_is_the_soft_value_plus_the_clipped_log_policy(clip, log_policy):
    q = 2 * jnp.log(jnp.array([100.0, 1, 3]))
    policy = distributions.Categorical(q / 2, MASK)
    extra = jax.jit(targets.munchausen)(policy, jnp.int32(1), policy, 0.5, 2.0, 0.9, clip)
    # The soft value is 2 ln(1 + 3).
    wanted = 1 + 0.9 * log_policy + 0.5 * 2 * math.log(4)
    assert targets.expected(1 + extra, 0.5, q, policy.probs()) == pytest.approx(wanted, abs=1e-5)


def test_a_smoothed_action_has_clipped_noise_and_stays_in_bounds():
    keys, action = jax.random.split(jax.random.key(0), 1000), jnp.array([0.0, 0.9])
    got = np.asarray(
        jax.jit(jax.vmap(lambda key: targets.smoothed_action(key, action, 1.0, 0.5)))(keys)
    )
    np.testing.assert_allclose(
        [got.min(axis=0), got.max(axis=0)], [[-0.5, 0.4], [0.5, 1]], atol=1e-6
    )
    assert abs(np.corrcoef(got.T)[0, 1]) < 0.1


# Action 0 paid 1, and the next policy takes action 1.
BACKUP = Backup(jnp.int32(0), jnp.float32(1), jnp.float32(1), jnp.array([0.0, 1]))


def test_the_loss_of_means():
    got = jax.jit(Means.loss)(Means(jnp.array([1.0, 50])), Means(jnp.array([50.0, 3])), BACKUP, 1.0)
    np.testing.assert_allclose(got, [2.5, 3])


def test_the_loss_of_atoms():
    atoms = Atoms(jnp.log(jnp.array([[0.5, 0.1, 0.4], [0.2, 0.3, 0.5]])), jnp.array([-1.0, 0, 1]))
    np.testing.assert_allclose(atoms.means(), [-0.1, 0.3], atol=1e-6)
    np.testing.assert_allclose(atoms.edge_mass(), [0.9, 0.7], atol=1e-6)
    # The target [0, 0.2, 0.8] is twice the prediction wherever it has mass.
    np.testing.assert_allclose(
        jax.jit(Atoms.loss)(atoms, atoms, BACKUP, 1.0), math.log(2), atol=1e-6
    )


def test_the_loss_of_quantiles():
    quantiles = Quantiles(jnp.array([[0.0, 2], [0, 3]]), jnp.array([0.25, 0.75]))
    np.testing.assert_allclose(quantiles.means(), [1, 1.5])
    # Against [1, 4]: errors 1 and 4 weigh 0.25; -1 weighs 0.25, and 2 weighs 0.75.
    wanted = (0.25 * (0.5 + 3.5 + 0.5) + 0.75 * 1.5) / 2
    np.testing.assert_allclose(jax.jit(Quantiles.loss)(quantiles, quantiles, BACKUP, 1.0), wanted)
