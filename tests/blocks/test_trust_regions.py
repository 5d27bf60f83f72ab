import math
import types

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal.agents import mpo, vmpo
from shoal.blocks import trust_regions
from shoal.blocks.distributions import Categorical, Gaussian, MultiCategorical, SquashedGaussian

HALVES = jnp.log(jnp.full((1, 2), 0.5))
# The KL of (0.25, 0.75) from (0.5, 0.5), which values of (0, 1) have at a temperature of 1 / ln 3.
EPSILON = 0.25 * math.log(0.5) + 0.75 * math.log(1.5)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-3, 0), (1e3, -1e4)])
def test_the_temperature_meets_its_bound_at_any_scale_of_values(scale, shift):
    values = shift + scale * jnp.array([[0.0, 1.0]])
    found = jax.jit(trust_regions.temperature)(values, HALVES, EPSILON)
    assert found == pytest.approx(scale / math.log(3), rel=1e-3)
    np.testing.assert_allclose(trust_regions.weights(values, HALVES, found), [[0.25, 0.75]], 1e-3)


def test_the_temperature_has_the_derivative_of_the_exact_root():
    # d KL / d eta = -Var(values) / eta^3, and the variance under (0.25, 0.75) is 3 / 16.
    slope = jax.jit(jax.grad(trust_regions.temperature, 2))(
        jnp.array([[0.0, 1.0]]), HALVES, EPSILON
    )
    assert slope == pytest.approx(-16 / 3 / math.log(3) ** 3, rel=0.03)


def test_equal_values_keep_the_prior_and_an_illegal_action_gets_no_weight():
    prior = Categorical(jnp.log(jnp.array([1.0, 3.0, 1.0])), jnp.array([True, True, False]))
    values, log_prior = jnp.array([[2.0, 2.0, 100.0]]), prior.log_probs()[None]
    found = trust_regions.weights(values, log_prior, 1.0)
    np.testing.assert_allclose(found, [[0.25, 0.75, 0]], 1e-5)
    values = values.at[0, 0].set(3.0)
    found = trust_regions.weights(
        values, log_prior, jax.jit(trust_regions.temperature)(values, log_prior, 10.0)
    )
    np.testing.assert_allclose(found, [[1, 0, 0]], atol=1e-6)


def test_kl_is_from_the_old_policy_to_the_new_one():
    old, new = (jnp.array([0.0, 1.0]), jnp.array([1.0, 2.0])), (jnp.ones(2), jnp.full(2, 0.5))
    expected = distrax.Normal(*old).kl_divergence(distrax.Normal(*new)).sum().item()
    for kind in (Gaussian, SquashedGaussian):
        assert trust_regions.kl(kind(*old), kind(*new)) == pytest.approx(expected, rel=1e-5)
    mask = jnp.array([[True, True, False]] * 2)
    rows = MultiCategorical(jnp.log(jnp.array([[1.0, 3.0, 9.0]] * 2)), mask)
    assert trust_regions.kl(rows, rows._replace(logits=jnp.zeros((2, 3)))) == pytest.approx(
        2 * EPSILON, rel=1e-5
    )


def test_a_gaussians_mean_and_deviation_are_fitted_and_bounded_apart():
    def fit(mean, std):
        old, log_multipliers = Gaussian(jnp.zeros(1), jnp.ones(1)), jnp.log(jnp.array([2.0, 4.0]))
        found = trust_regions.fit(
            Gaussian(mean, std), old, jnp.array([[4.0]]), jnp.ones(1), log_multipliers
        )
        return found["policy_loss"], found

    grads, found = jax.jit(jax.grad(fit, (0, 1), has_aux=True))(jnp.ones(1), jnp.full(1, 2.0))
    np.testing.assert_allclose([found["kl"], found["std_kl"]], [0.5, math.log(2) - 3 / 8], 1e-5)
    # The mean's is (1 - 4) / 1 + 2 * 1. The deviation's is 1 / 2 - 16 / 8 + 4 * (1 / 2 - 1 / 8).
    np.testing.assert_allclose(grads, [[-1], [0]], atol=1e-5)


def test_each_multiplier_follows_its_own_bound():
    hypers = types.SimpleNamespace(policy_kl=0.1, std_kl=0.01, dual_rate=0.5)
    found = trust_regions.adapt(jnp.zeros(2), {"kl": 0.05, "std_kl": 0.05}, hypers)
    np.testing.assert_allclose(found, [-0.25, 0.5], 1e-5)


def test_vmpo_weights_only_the_better_half_against_each_other():
    weights, _ = jax.jit(vmpo.e_step)(jnp.array([[5.0, -1.0], [6.0, 4.0]]), EPSILON)
    np.testing.assert_allclose(weights, [[1, 0], [3, 0]], atol=1e-3)


def test_mpo_weights_discrete_actions_by_the_policy_and_samples_equally():
    key = jax.random.key(0)
    samples, log_prior = mpo.candidates(key, Categorical(jnp.log(jnp.array([1.0, 3.0]))), 8)
    np.testing.assert_allclose([samples, jnp.exp(log_prior)], [[0, 1], [0.25, 0.75]], 1e-5)
    samples, log_prior = mpo.candidates(key, SquashedGaussian(jnp.zeros(1), jnp.ones(1)), 4)
    assert len(np.unique(samples)) == 4
    np.testing.assert_allclose(jnp.exp(log_prior), 0.25, 1e-5)
