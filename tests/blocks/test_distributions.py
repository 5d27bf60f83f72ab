import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.integrate
import scipy.stats

from shoal.blocks import distributions, spaces
from shoal.blocks.types import EnvSpec, Observation

LOGITS, MASK = jnp.array([0, math.log(3), 5]), jnp.array([True, True, False])
KEYS = jax.random.split(jax.random.key(0), 20_000)
SAMPLE = jax.jit(jax.vmap(lambda key, policy: policy.action(policy.sample(key)), (0, None)))


def sample_actions(policy):
    return np.asarray(SAMPLE(KEYS, policy))


@jax.jit
def summary(policy, sample):
    return {"log_prob": policy.log_prob(sample), "entropy": policy.entropy(), "mode": policy.mode()}


def test_a_masked_action_leaves_entropy_and_its_gradient_finite():
    entropy, grad = jax.jit(
        jax.value_and_grad(lambda x: distributions.Categorical(x, MASK).entropy())
    )(LOGITS)
    np.testing.assert_allclose(
        distributions.Categorical(LOGITS, MASK).probs(), [0.25, 0.75, 0], 1e-6
    )
    np.testing.assert_allclose([entropy, *grad], [0.5623, 0.2060, -0.2060, 0], atol=1e-4)


def test_a_masked_action_is_never_sampled_nor_the_mode():
    policy = distributions.Categorical(LOGITS, MASK)
    shares = np.bincount(sample_actions(policy), minlength=3) / 20_000
    np.testing.assert_allclose(shares[:2], [0.25, 0.75], atol=0.01)
    assert shares[2] == 0
    assert policy.mode() == 1


def test_an_empty_mask_makes_a_uniform_choice_and_no_nan():
    def measure(logits):
        policy = distributions.Categorical(logits, jnp.zeros(3, bool))
        return policy.entropy() + 2 * policy.log_prob(jnp.int32(1))

    value, grad = jax.jit(jax.value_and_grad(measure))(LOGITS)
    np.testing.assert_allclose([value, *grad], [-math.log(3), 0, 0, 0], atol=1e-6)
    assert set(sample_actions(distributions.Categorical(LOGITS, jnp.zeros(3, bool)))) == {0, 1, 2}


def test_rows_of_a_multi_discrete_action_are_independent_and_keep_to_their_sizes():
    spec = EnvSpec(Observation(()), spaces.multi_discrete((2, 3)))
    policy = distributions.over_choices(spec, jnp.array([0, math.log(3), 9, 0, 0, 0]), None)
    got = summary(policy, np.array([1, 2]))
    assert got["log_prob"] == pytest.approx(math.log(0.75 / 3))
    assert got["entropy"] == pytest.approx(0.5623 + math.log(3), abs=1e-4)
    sampled = sample_actions(policy)
    np.testing.assert_array_equal(sampled.max(axis=0), [1, 2])
    assert abs(np.corrcoef(sampled.T)[0, 1]) < 0.03


def test_a_joint_mask_forbids_combinations():
    spec = EnvSpec(Observation(()), spaces.multi_discrete((2, 3)), joint_mask=True)
    mask = jnp.array([[False, False, True], [True, False, False]])
    policy = distributions.over_choices(spec, jnp.array([9, 9, 0, math.log(3), 9, 9]), mask)
    assert {tuple(pair) for pair in sample_actions(policy).tolist()} == {(0, 2), (1, 0)}
    got = summary(policy, np.array([0, 2]))
    np.testing.assert_array_equal(got["mode"], [1, 0])
    assert got["log_prob"] == pytest.approx(math.log(0.25))


def test_a_gaussian_scores_the_sample_and_clips_the_action():
    policy = distributions.Gaussian(jnp.array([0.0, 1.0]), jnp.array([1.0, 2.0]), -1.0, 2.0)
    normal, sample = scipy.stats.norm([0, 1], [1, 2]), jnp.array([-3.0, 1.5])
    got = summary(policy, sample)
    assert got["log_prob"] == pytest.approx(normal.logpdf(sample).sum())
    assert got["entropy"] == pytest.approx(normal.entropy().sum())
    np.testing.assert_allclose(policy.action(sample), [-1, 1.5])


def test_gaussian_noise_is_scaled_and_independent():
    sampled = sample_actions(distributions.Gaussian(jnp.full(2, 2.0), jnp.full(2, 0.2)))
    np.testing.assert_allclose([sampled.mean(0), sampled.std(0)], [[2, 2], [0.2, 0.2]], atol=0.01)
    assert abs(np.corrcoef(sampled.T)[0, 1]) < 0.03


def test_a_saturated_squashed_gaussian_has_a_finite_log_prob_and_gradients():
    def log_prob(mean, std, sample):
        return distributions.SquashedGaussian(mean, std).log_prob(sample)

    value, grads = jax.jit(jax.value_and_grad(log_prob, (0, 1, 2)))(
        *np.array([[10.0], [1.0], [10.0]])
    )
    assert value == pytest.approx(17.6948, abs=1e-4)
    np.testing.assert_allclose(np.ravel(grads), [0, -1, 2], atol=1e-5)


def test_a_squashed_gaussian_counts_the_stretch_to_its_bounds():
    policy = distributions.SquashedGaussian(jnp.zeros(1), jnp.ones(1), -2.0, 2.0)
    np.testing.assert_allclose(policy.action(jnp.ones(1)), [1.5232], atol=1e-4)
    assert summary(policy, np.ones(1))["log_prob"] == pytest.approx(-1.2445, abs=1e-4)


@pytest.mark.parametrize(("mean", "std"), [(0, 0.1), (0, 1), (0, 2), (0.6, 2), (3, 0.5)])
def test_squashed_entropy_agrees_with_numerical_integration(mean, std):
    normal = scipy.stats.norm(mean, std)
    slope, _ = scipy.integrate.quad(
        lambda x: normal.pdf(x) * np.log(2 / np.cosh(x) ** 2), mean - 9 * std, mean + 9 * std
    )
    policy = distributions.SquashedGaussian(
        np.full(1, mean, float), np.full(1, std, float), -2.0, 2.0
    )
    entropy = summary(policy, np.ones(1))["entropy"]
    assert entropy == pytest.approx(normal.entropy() + slope, abs=1e-3)


def test_distributions_pass_through_vmap():
    policies = jax.vmap(lambda mean: distributions.Gaussian(mean, jnp.ones(1)))(jnp.eye(2)[:, :1])
    got = jax.jit(jax.vmap(lambda policy: policy.log_prob(jnp.zeros(1))))(policies)
    np.testing.assert_allclose(got, scipy.stats.norm.logpdf([1, 0]), rtol=1e-6)
