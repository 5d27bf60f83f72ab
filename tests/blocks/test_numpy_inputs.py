"""Losses, returns and targets give the same results for NumPy's arrays as for JAX's."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal.blocks import losses, returns, targets
from shoal.blocks.distributions import Categorical

FUNCTIONS = [getattr(m, name) for m in (losses, returns, targets) for name in m.__all__]
PROBABILITIES = np.array([0.2, 0.3, 0.5])


def argument(function, parameter, rng):
    name, is_one_step = parameter.name, function.__module__ == targets.__name__
    known = {
        "key": jax.random.key(0),
        "n": 2,
        "a_tm1": np.int64(1),
        "last_t": np.array([False, True, False]),
        "mask_t": np.array([True, False, True]),
        "support": np.array([-1.0, 0, 1]),
        "onto": np.array([-2.0, 0, 2]),
    }
    if name in known:
        return known[name]
    if name.startswith("policy"):
        return Categorical(rng.random(3))
    is_scalar = "float" in str(parameter.annotation) or (is_one_step and name == "r_t")
    return PROBABILITIES if "probs" in name else np.array(rng.random(() if is_scalar else 3))


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_numpy_arrays_give_the_result_of_jaxs(function, each_platform):
    rng = np.random.default_rng(0)
    given = [argument(function, p, rng) for p in inspect.signature(function).parameters.values()]
    converted = jax.tree.map(lambda x: x if isinstance(x, int) else jnp.asarray(x), given)
    np.testing.assert_allclose(function(*given), function(*converted), rtol=1e-4, atol=1e-6)


def test_a_masked_distribution_of_numpys_doubles_has_a_finite_entropy():
    policy = Categorical(np.zeros(3), np.array([True, False, True]))
    assert policy.entropy() == pytest.approx(np.log(2))
