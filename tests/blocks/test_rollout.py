import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal.blocks import rollout
from shoal.blocks.types import Actor
from shoal.envs import toy


def count(key, params, memory, inputs):
    """Counts the episode's steps, and reports that count and a word of its key."""
    memory = jnp.where(inputs.first, 0, memory) + 1
    return memory, jnp.int32(0), (memory, jax.random.key_data(key)[0])


ENV, ACTOR = toy.counter(), Actor(lambda: jnp.int32(0), count)
KEYS = jax.random.split(jax.random.key(0), 3)
INIT, STEP = map(jax.jit, rollout.collector(ENV, ACTOR, num_envs=2, unroll_length=6))


def rollouts(**params):
    """Yields (rollout, metrics) twice. The env's params are traced, so this compiles once."""
    state = INIT(KEYS[0], ENV.params._replace(**params))
    for key in KEYS[1:]:
        state, *result = STEP(key, state, ())
        yield jax.device_get(result)


def test_the_next_observation_is_from_before_the_reset():
    (steps, _), _ = next(rollouts(length=4))
    assert steps.obs.features["time"][:, 0].tolist() == [0, 1, 2, 3, 0, 1]
    assert steps.next_obs.features["time"][:, 0].tolist() == [1, 2, 3, 4, 1, 2]
    assert steps.first[:, 0].tolist() == [True, False, False, False, True, False]


@pytest.mark.parametrize(("terminates", "discounts"), [(False, [1, 1, 1]), (True, [1, 0, 1])])
def test_only_a_termination_zeroes_the_discount(terminates, discounts):
    (steps, _), _ = next(rollouts(length=2, terminates=terminates))
    assert steps.last[:3, 0].tolist() == [False, True, False]
    assert steps.discount[:3, 0].tolist() == discounts


def test_every_episode_and_every_action_gets_a_new_key():
    (steps, _), _ = next(rollouts(length=1))
    assert len(np.unique(steps.obs.features["draw"])) == 12
    assert len(np.unique(steps.extras[1])) == 12


def test_a_return_stops_at_a_time_limit():
    _, metrics = next(rollouts(length=3))
    assert metrics == {"episodes": 4, "return": 3, "length": 3}


def test_episodes_span_rollouts_and_a_rollout_with_no_episode_end_is_missing_data():
    (_, before), (second, after) = rollouts(reward=2.0, length=9)
    assert before["episodes"] == 0
    assert np.isnan([before["return"], before["length"]]).all()
    assert after == {"episodes": 2, "return": 18, "length": 9}
    assert second.memory.tolist() == [6, 6]
    assert second.steps.extras[0][:, 0].tolist() == [7, 8, 9, 1, 2, 3]


def test_env_parameters_may_be_batched():
    def mean_return(reward, length):
        params = ENV.params._replace(reward=reward, length=length)
        return STEP(KEYS[1], INIT(KEYS[0], params), ())[2]["return"]

    got = jax.jit(jax.vmap(mean_return))(np.array([1.0, 5.0]), np.array([3, 2]))
    np.testing.assert_allclose(got, [3, 10])


def uneven_collector(costly_reset, num_envs):
    """Collects episodes of 1 to 4 steps. Each shows a part of the key that started it."""

    def init(key, params):
        word = (jax.random.key_data(key)[0] >> 8).astype(int)
        state, timestep = ENV.init(key, params)
        state = state._replace(draw=word.astype(float), params=params._replace(length=1 + word % 4))
        return state, timestep

    env = ENV._replace(init=init, costly_reset=costly_reset)
    return rollout.collector(env, ACTOR, num_envs, 12)


def test_every_way_of_resetting_collects_the_same_rollouts():
    states = jax.jit(jax.vmap(uneven_collector(False, 19).init, (0, None)))(KEYS, ENV.params)
    arguments = jax.random.split(jax.random.key(1), len(KEYS)), states, ()

    def collect(costly_reset, platform):
        step = jax.vmap(uneven_collector(costly_reset, 19).step)
        # An accelerator's program for this env is plain enough to run on any platform.
        exported = jax.export.export(
            jax.jit(step),
            platforms=[platform],
            disabled_checks=[jax.export.DisabledSafetyCheck.platform()],
        )
        return jax.device_get(jax.jit(exported(*arguments).call)(*arguments))

    expected = collect(False, "tpu")
    for form in [(False, "cpu"), (True, "cpu"), (True, "tpu")]:
        chex.assert_trees_all_equal(collect(*form), expected)
    steps = expected[1].steps
    starts = steps.next_obs.features["draw"][steps.first]
    assert len(np.unique(starts)) == len(starts) > 3 * 19 * len(KEYS)


def test_the_way_of_resetting_follows_the_platform_that_is_compiled_for():
    def programs(costly_reset):
        init, step = uneven_collector(costly_reset, 40)
        traced = jax.jit(step).trace(KEYS[0], jax.eval_shape(init, KEYS[0], ENV.params), ())
        return [traced.lower(lowering_platforms=(name,)).as_text() for name in ("cpu", "tpu")]

    # Only a CPU has a branch around its resets, and only a CPU resets 40 / 8 envs at a time.
    cpu, tpu = programs(costly_reset=False)
    assert cpu.count("stablehlo.case") == tpu.count("stablehlo.case") + 1
    assert ["tensor<5xf32>" in text for text in programs(costly_reset=True)] == [True, False]


def test_a_costly_reset_is_computed_only_when_an_episode_ends_even_under_vmap():
    resets = []

    def start(key, params):
        jax.debug.callback(lambda _: resets.append(1), jax.random.key_data(key))
        return ENV.init(key, params._replace(length=5))

    init, step = rollout.collector(ENV._replace(init=start, costly_reset=True), ACTOR, 8, 12)
    jax.jit(jax.vmap(lambda key: step(key, init(key, ENV.params), ())[2]))(KEYS)
    jax.effects_barrier()
    # Each of 3 x 8 envs starts, and is reset after steps 5 and 10.
    assert len(resets) == 3 * 8 * 3
