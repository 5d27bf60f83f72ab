import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal.blocks import losses

CLIPPED = jax.jit(jax.value_and_grad(losses.clipped_surrogate, (0, 1, 2)))


def test_no_gradient_flows_into_a_value_target():
    grads = jax.grad(lambda v, next_v: losses.squared_error(v, 1 + 0.5 * next_v), (0, 1))(1.0, 2.0)
    np.testing.assert_allclose(grads, [-1, 0])


@pytest.mark.parametrize(
    "loss",
    [
        losses.squared_error,
        losses.policy_gradient,
        losses.approximate_kl,
        losses.huber,
        losses.categorical_kl,
        lambda a, b: losses.quantile_regression(a, a, b, 1.0),
        lambda a, b: losses.temperature_tuning(a, a, b),
        lambda a, b: losses.penalized_surrogate(a, a, b, 1.0),
        lambda a, b: losses.discovered_surrogate(a, a, b, 2.0, 0.6),
        lambda a, b: losses.clipped_surrogate(a, a, b, 0.2),
    ],
)
def test_a_row_against_a_column_is_a_shape_error(loss):
    with pytest.raises(AssertionError, match="shape"):
        loss(jnp.array([1.0, 2.0, 3.0]), jnp.array([[1.0], [2.0], [3.0]]))


@pytest.mark.parametrize(
    ("ratio", "advantage", "value", "slope"),
    [(1.5, 2, -2.4, 0), (1.5, -2, 3, 3), (0.5, 2, -1, -1), (0.5, -2, 1.6, 0), (1.1, 2, -2.2, -2.2)],
)
def test_the_surrogate_stops_rewarding_a_ratio_beyond_the_clip(ratio, advantage, value, slope):
    got, grads = CLIPPED(math.log(ratio) - 1, -1.0, float(advantage), 0.2)
    np.testing.assert_allclose([got, *grads], [value, slope, 0, 0], atol=1e-5)


def test_epsilon_may_be_traced_and_batched():
    clipped = jax.jit(jax.vmap(lambda e: losses.clipped_surrogate(math.log(2), 0.0, 1.0, e)))
    np.testing.assert_allclose(clipped(jnp.array([0.1, 0.5, 3.0])), [-1.1, -1.5, -2], rtol=1e-6)


def test_the_policy_gradient_weighs_log_probability_by_a_constant_advantage():
    got, grads = jax.jit(jax.value_and_grad(losses.policy_gradient, (0, 1)))(-2.0, 3.0)
    np.testing.assert_allclose([got, *grads], [6, -3, 0])


def test_the_kl_estimate_averages_to_the_kl():
    old, new = np.array([0.5, 0.5]), np.array([0.25, 0.75])
    estimates = jax.vmap(losses.approximate_kl)(np.log(new), np.log(old))
    assert old @ estimates == pytest.approx(0.5 * math.log(4 / 3), abs=1e-6)


def test_the_kl_penalty():
    # The ratio is 1.5, and the KL's estimate is 0.5 - ln 1.5.
    got = losses.penalized_surrogate(math.log(0.75), math.log(0.5), 2.0, kl_cost=4.0)
    assert got == pytest.approx(-3 + 4 * 0.094535, abs=1e-4)


@pytest.mark.parametrize(
    ("ratio", "advantage", "drift"),
    [
        (2.0, 2.0, 2 - 2 * 0.761594),  # x = 2, and tanh(1) = 0.761594
        (0.5, 2.0, 0.0),
        (math.exp(-0.6), -1.0, 0.6 - 0.6 * 0.761594),
        (2.0, -1.0, 0.0),
    ],
)
def test_dpo_drifts_only_where_the_policy_has_moved_the_way_of_the_advantage(
    ratio, advantage, drift
):
    got = jax.jit(losses.discovered_surrogate)(math.log(ratio), 0.0, advantage, alpha=2.0, beta=0.6)
    assert got == pytest.approx(drift - ratio * advantage, abs=1e-4)


def test_huber_takes_a_traced_delta():
    huber = jax.jit(jax.vmap(losses.huber, (None, None, 0)))
    np.testing.assert_allclose(huber(1.0, 4.0, jnp.array([1.0, 2.0, 5.0])), [2.5, 4, 4.5])


def test_the_categorical_loss_and_its_gradient():
    logits, target = jnp.log(jnp.array([0.25, 0.25, 0.5])), jnp.array([0.0, 0.5, 0.5])
    loss, grads = jax.jit(jax.value_and_grad(losses.categorical_kl, (0, 1)))(logits, target)
    assert loss == pytest.approx(0.5 * math.log(2))
    np.testing.assert_allclose(grads, [[0.25, -0.25, 0], [0, 0, 0]], atol=1e-6)


def test_the_quantile_loss_takes_a_traced_delta():
    quantiles, levels, targets = jnp.array([0.0, 2]), jnp.array([0.25, 0.75]), jnp.array([1.0, 4])
    # Errors 1 and 4 weigh 0.25; -1 weighs 0.25, and 2 weighs 0.75. Under delta 2: 0.5, 6, 0.5, 2.
    got = jax.jit(losses.quantile_regression)(quantiles, levels, targets, 2.0)
    assert got == pytest.approx((0.25 * 7 + 0.75 * 2) / 2 / 2)


def test_the_quantile_loss_is_least_at_the_quantiles():
    targets, levels = jnp.arange(101.0), jnp.array([0.1, 0.9])
    grads = jax.jit(jax.grad(losses.quantile_regression, (0, 2)))(
        jnp.array([10.0, 90]), levels, targets, 0.01
    )
    np.testing.assert_allclose(grads[0], 0, atol=0.01)
    assert not grads[1].any()


def test_the_temperature_falls_while_the_entropy_is_too_high():
    np.testing.assert_allclose(jax.grad(losses.temperature_tuning, (0, 1))(0.3, 2.0, 0.5), [1.5, 0])
