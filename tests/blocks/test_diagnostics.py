import jax
import jax.numpy as jnp
import numpy as np

from shoal.blocks import diagnostics


def test_ratios_on_either_side_of_the_range_are_clipped():
    ratios = jnp.array([0.7, 0.9, 1.1, 1.3])
    assert diagnostics.is_clipped(jnp.log(ratios), 0.0, 0.2).tolist() == [1, 0, 0, 1]


def test_explained_variance_pools_replicas_and_is_nan_for_equal_targets():
    # The targets have a variance of 5, and the errors, 0, 0, 2 and 2, one of 1.
    targets, values = jnp.array([[1.0, 3], [5, 7]]), jnp.array([[1.0, 3], [3, 5]])
    pooled = jax.vmap(lambda *both: diagnostics.explained_variance(*both, "i"), axis_name="i")
    np.testing.assert_allclose(pooled(values, targets), 0.8, 1e-6)
    assert np.isnan(diagnostics.explained_variance(values, jnp.ones((2, 2))))
