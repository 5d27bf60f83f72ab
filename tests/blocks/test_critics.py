import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dm_env import specs

from shoal.blocks import soft_policy
from shoal.blocks.critics import Critics
from shoal.blocks.distributions import Categorical, Gaussian
from shoal.blocks.types import EnvSpec, Observation

KEY, OBS = jax.random.key(0), Observation(np.ones(1, np.float32))
DISCRETE = EnvSpec(Observation(specs.Array((1,), np.float32)), specs.DiscreteArray(2))
CONTINUOUS = DISCRETE._replace(action=specs.BoundedArray((2,), np.float32, -1, 1))


def test_a_discrete_policys_value_is_its_exact_mean_of_the_lowest_critic():
    critics = Critics(DISCRETE, lambda obs, action: obs.features, 2)
    weights = {"value": {"w": np.float32([[[1, 8]], [[5, 4]]]), "b": np.zeros((2, 2), np.float32)}}
    assert critics.values(weights, None, OBS, 1).tolist() == [8, 4]
    assert critics.first_value(weights, None, OBS, 1) == 8
    got = critics.policy_value(KEY, weights, None, OBS, Categorical(jnp.zeros(2)))
    assert got == pytest.approx(((1 + 4) / 2, math.log(2)))


def test_a_continuous_policys_value_has_a_gradient_for_the_policy_and_not_for_the_critics():
    critics = Critics(CONTINUOUS, lambda obs, action: action, 2)
    w = np.float32([[[5], [5]], [[1], [2]]])
    weights = {"value": {"w": w, "b": np.zeros((2, 1), np.float32)}}

    def value(weights, mean):
        return critics.policy_value(
            KEY, weights, None, OBS, Gaussian(mean, jnp.full(2, 1e-6))
        ).value

    got, (by_weights, by_mean) = jax.jit(jax.value_and_grad(value, (0, 1)))(weights, np.ones(2))
    assert got == pytest.approx(3, abs=1e-4)
    assert by_mean.tolist() == [1, 2]
    assert not by_weights["value"]["w"].any()


def test_the_target_entropy_counts_dimensions_or_legal_actions():
    assert soft_policy.target_entropy(CONTINUOUS, OBS, -1.5, 0.5) == -3
    spec = DISCRETE._replace(action=specs.DiscreteArray(3))
    obs = OBS._replace(action_mask=jnp.array([True, False, True]))
    assert soft_policy.target_entropy(spec, obs, -1.5, 0.5) == pytest.approx(0.5 * math.log(2))
