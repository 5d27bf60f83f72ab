import jax
import jax.numpy as jnp
import numpy as np
import optax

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
