import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal.blocks import rollout
from shoal.blocks.types import Actor
from shoal.envs import toy


def count(key, params, memory, seen):
    memory = jnp.where(seen.first, 0, memory) + 1
    return memory, jnp.int32(0), (memory, jax.random.uniform(key))


def collect(env, unroll_length, num_envs=1, times=1):
    init, step = rollout.collector(env, Actor(lambda: jnp.int32(0), count), num_envs, unroll_length)
    state, results = init(jax.random.key(0), env.params), []
    for i in range(times):
        state, *result = jax.jit(step)(jax.random.key(i + 1), state, ())
        results.append(result)
    return results[0] if times == 1 else results


def ragged():
    """`counter`, with episodes of 1 to 4 steps."""
    env = toy.counter()

    def init(key, params):
        length = jax.random.randint(jax.random.fold_in(key, 1), (), 1, 5)
        return env.init(key, params._replace(length=length))

    return env._replace(init=init)


def test_the_next_observation_is_from_before_the_reset():
    (steps, _), _ = collect(toy.counter(length=3), 4)
    assert steps.obs.features["time"].ravel().tolist() == [0, 1, 2, 0]
    assert steps.next_obs.features["time"].ravel().tolist() == [1, 2, 3, 1]
    assert steps.first.ravel().tolist() == [True, False, False, True]


@pytest.mark.parametrize(("terminates", "discounts"), [(False, [1, 1, 1]), (True, [1, 0, 1])])
def test_only_a_termination_zeroes_the_discount(terminates, discounts):
    (steps, _), _ = collect(toy.counter(length=2, terminates=terminates), 3)
    assert steps.last.ravel().tolist() == [False, True, False]
    assert steps.discount.ravel().tolist() == discounts


def test_every_episode_starts_afresh_and_every_step_has_new_noise():
    (steps, _), _ = collect(toy.counter(length=1), 8, num_envs=2)
    assert len(np.unique(steps.obs.features["draw"])) == 16
    assert len(np.unique(steps.extras[1])) == 16


def test_returns_do_not_run_on_across_a_time_limit():
    _, metrics = collect(toy.constant(length=3), 6)
    assert metrics == {"episodes": 2, "return": 3, "length": 3}


def test_episodes_span_rollouts_and_a_rollout_with_no_ending_is_missing_data():
    (_, before), (second, after) = collect(toy.constant(reward=2.0, length=3), 2, times=2)
    assert before["episodes"] == 0
    assert np.isnan([before["return"], before["length"]]).all()
    assert after == {"episodes": 1, "return": 6, "length": 3}
    assert second.memory.tolist() == [2]
    assert second.steps.extras[0].ravel().tolist() == [3, 1]


def test_env_parameters_may_be_traced_and_batched():
    env = toy.constant()
    init, step = rollout.collector(env, Actor(lambda: jnp.int32(0), count), 2, 6)

    def mean_return(reward, length):
        params = env.params._replace(reward=reward, length=length)
        return step(jax.random.key(1), init(jax.random.key(0), params), ())[2]["return"]

    got = jax.jit(jax.vmap(mean_return))(jnp.array([1.0, 5.0]), jnp.array([3, 2]))
    np.testing.assert_allclose(got, [3, 10])


@pytest.mark.parametrize("runs", [1, 3])
def test_resetting_only_the_envs_that_ended_changes_nothing(runs):
    def rollouts(env):
        init, step = rollout.collector(env, Actor(lambda: jnp.int32(0), count), 19, 12)
        keys = jax.random.split(jax.random.key(0), (2, runs))
        return jax.jit(jax.vmap(lambda one, other: step(one, init(other, env.params), ())))(*keys)

    cheap = ragged()
    got, expected = rollouts(cheap._replace(costly_reset=True)), rollouts(cheap)
    chex.assert_trees_all_equal(got, expected)
    steps = got[1].steps
    starts = np.asarray(steps.obs.features["draw"])[np.asarray(steps.first)]
    assert len(np.unique(starts)) == len(starts) > 3 * 19 * runs


def test_a_costly_reset_is_computed_only_when_an_episode_ends_even_under_vmap():
    plain, resets = toy.counter(length=5), []

    def start(key, params):
        jax.debug.callback(lambda _: resets.append(1), jax.random.key_data(key))
        return plain.init(key, params)

    env = plain._replace(init=start, costly_reset=True)
    init, step = rollout.collector(env, Actor(lambda: jnp.int32(0), count), 8, 12)
    keys = jax.random.split(jax.random.key(0), 2)
    jax.jit(jax.vmap(lambda key: step(key, init(key, env.params), ())))(keys)
    jax.effects_barrier()
    # Each of 2 x 8 envs starts, and starts again after steps 5 and 10.
    assert len(resets) == 2 * 8 * 3
