import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from shoal.blocks import optimizers

GRADS = {"a": jnp.array([3.0]), "b": jnp.array([-4.0])}


def update(optimizer, learning_rate, max_grad_norm):
    chain = optimizers.clipped(optimizer, learning_rate, max_grad_norm)
    updates, _ = chain.update(GRADS, chain.init(GRADS), GRADS)
    return jnp.concatenate([updates["a"], updates["b"]])


def test_the_global_norm_is_clipped_and_not_each_entry():
    got = jax.jit(jax.vmap(lambda norm: update(optax.sgd, 0.1, norm)))(jnp.array([1, 10, np.inf]))
    np.testing.assert_allclose(got, [[-0.06, 0.08], [-0.3, 0.4], [-0.3, 0.4]], rtol=1e-6)


def test_adams_first_step_is_the_learning_rate():
    got = jax.vmap(lambda rate: update(optimizers.adam, rate, 10.0))(jnp.array([0.1, 2.0]))
    np.testing.assert_allclose(got, [[-0.1, 0.1], [-2, 2]], rtol=1e-4)


@pytest.mark.parametrize(
    # A first gradient of 2 gives Adam 2 / (2 + 1), and RMSProp 2 / sqrt(0.2 - 0.1^2 + 1).
    ("name", "step"),
    [("adam", 2 / 3), ("rmsprop", 2 / 1.19**0.5)],
)
def test_settings_choose_the_optimiser_unless_a_user_has(name, step):
    config = types.SimpleNamespace(optimizer_name=name, optimizer_epsilon=1.0)
    optimizer, weights = optimizers.configured(optimizers.adam, config)(1.0), jnp.zeros(1)
    new, _ = optimizers.apply_gradients(optimizer, weights + 2, weights, optimizer.init(weights))
    assert new[0] == pytest.approx(-step, rel=1e-4)
    assert optimizers.configured(optax.sgd, config) is optax.sgd


def test_the_logged_norm_is_that_of_the_replicas_mean_gradient_before_clipping(each_platform):
    def step(slope):
        optimizer, weights = optimizers.clipped(optax.sgd, 1.0, 1.0, "i"), {"w": jnp.zeros(2)}
        update = optimizers.gradient_step(optimizer, lambda x: (x["w"] @ slope, {}), with_norm=True)
        return update((weights, optimizer.init(weights)))[1]["grad_norm"]

    assert jax.vmap(step, axis_name="i")(jnp.array([[6.0, 0], [0, 8]])).tolist() == [5, 5]
