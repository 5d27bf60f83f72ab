import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal.blocks import evaluation, rollout, sums
from shoal.blocks.types import Actor
from shoal.envs import toy

KEY = jax.random.key(0)
STILL = Actor(tuple, lambda key, params, memory, inputs: (memory, jnp.int32(0), ()))


@jax.jit
def total(xs):
    zero = jnp.float32(0)
    return jax.lax.scan(lambda so_far, x: (sums.add(*so_far, x), None), (zero, zero), xs)[0][0]


@pytest.mark.parametrize(
    "xs",
    [
        np.random.default_rng(0).lognormal(0, 3, 100_000),
        np.random.default_rng(0).normal(0, 1e3, 100_000),
        [2**24, *[1] * 1000],
        [1e8, 1, -1e8],
        [1, math.inf, 1],
    ],
    ids=["skewed", "signed", "ones", "cancelling", "infinite"],
)
def test_the_total_is_the_exact_sum_rounded_once(xs):
    xs = np.asarray(xs, np.float32)
    assert total(xs) == np.float32(math.fsum(xs))


@pytest.mark.parametrize("level", [1, 3])
def test_an_evaluation_of_100_000_tenths_returns_10_000_however_it_is_optimised(level):
    env, keys = toy.constant(reward=0.1, length=100_000), jax.random.split(KEY, 2)
    play = jax.jit(
        lambda: evaluation.evaluate(keys, env, STILL, (), env.params, 10**6).returns,
        compiler_options={"xla_backend_optimization_level": level},
    )
    assert play().tolist() == [10_000] * 2


@pytest.mark.parametrize(("length", "num_envs"), [(100_000, 1), (1, 4)])
def test_training_returns_and_their_means_are_exact_across_rollouts(length, num_envs):
    env = toy.constant(reward=0.1, length=length)
    collector = rollout.collector(env, STILL, num_envs, 50_000)

    def step(state, _):
        state, _, metrics = collector.step(KEY, state, ())
        return state, metrics["return"]

    means = jax.jit(lambda: jax.lax.scan(step, collector.init(KEY, env.params), length=4)[1])()
    np.testing.assert_allclose(means[1::2], length / 10, rtol=1e-6)
