import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal.blocks import losses


def test_no_gradient_flows_into_a_value_target():
    grads = jax.grad(lambda v, next_v: losses.squared_error(v, 1 + 0.5 * next_v), (0, 1))(1.0, 2.0)
    np.testing.assert_allclose(grads, [-1, 0])


@pytest.mark.parametrize(
    "loss",
    [
        losses.squared_error,
        losses.policy_gradient,
        losses.approximate_kl,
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
    got, grads = jax.value_and_grad(losses.clipped_surrogate, (0, 1, 2))(
        math.log(ratio) - 1, -1.0, float(advantage), 0.2
    )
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
