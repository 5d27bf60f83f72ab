import dataclasses
import functools
import math

import chex
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal.agents import dqn
from shoal.blocks import actions, loops, replay, schedules
from shoal.blocks.action_values import Means, Quantiles
from shoal.blocks.types import ActorInput, Observation
from shoal.envs import toy

KEY = jax.random.key(0)
TINY = dqn.Config(num_envs=4, num_updates=1, batch_size=8, warmup_steps=0, hidden_sizes=())
SOFT = math.log(math.exp(3) + math.exp(1))


@pytest.mark.parametrize(
    ("settings", "target"),
    [
        ({"double_q": False}, 1 + 0.5 * 3),
        ({"double_q": True}, 1 + 0.5 * 1),
        # Only action 0 was legal before, so its log-probability is 0.
        ({"munchausen": True}, 1 + 0.5 * SOFT),
    ],
)
def test_the_target_respects_the_next_mask(settings, target):
    before, after = (Observation((), jnp.array(m, bool)) for m in ([1, 0, 0], [0, 1, 1]))
    got = dqn.loss(
        jax.random.split(KEY),
        lambda obs, key: Means(jnp.array([7.0, 0, 5])),
        lambda obs, key: Means(jnp.array([9.0, 3, 1])),
        replay.NStep(before, jnp.int32(0), jnp.float32(1), jnp.float32(0.5), after),
        actions.Choices(toy.masked().spec),
        dqn.Config(**settings),
        dqn.Hypers(huber_delta=10.0, munchausen_temperature=1.0),
    )
    assert got == pytest.approx({"loss": (7 - target) ** 2 / 2, "error": 7 - target, "value": 7})


@pytest.mark.parametrize("munchausen", [False, True])
def test_iqns_target_takes_no_maximum_over_its_own_noise(munchausen):
    def predict(obs, key):
        """Each of three actions has returns uniform on -1 to 1, seen in opposite orders."""
        levels = jnp.array([0.5]) if key is None else jax.random.uniform(key, (1,))
        return Quantiles(jnp.outer(jnp.array([1.0, -1, 1]), 2 * levels - 1), levels)

    def slope(keys):
        def loss(shift):
            obs, choices = Observation(()), actions.Choices(toy.match().spec)
            step = replay.NStep(obs, jnp.int32(0), jnp.float32(0), jnp.float32(1), obs)
            config = dataclasses.replace(dqn.IQN, munchausen=munchausen)
            hypers = dqn.Hypers(munchausen_temperature=1e-3, quantile_delta=2.0)
            median = Quantiles(jnp.full((3, 1), shift), jnp.array([0.5]))
            return dqn.loss(keys, lambda *_: median, predict, step, choices, config, hypers)["loss"]

        return jax.grad(loss)(0.0)

    # The slope is -target / 4. The maximum's mean would be 0.5, and the right one is 0.
    slopes = jax.jit(jax.vmap(slope))(jax.random.split(KEY, (4000, 2)))
    assert np.mean(slopes) == pytest.approx(0, abs=0.02)


def history(config, hypers, iterations):
    """Returns the state and the metrics after each iteration, for a network of only biases."""
    env = toy.constant(reward=9.0, terminates=True)
    agent = dqn.make(env.spec, config, network=lambda obs: jnp.zeros(1))
    loop = loops.on_device(agent, env, config)

    def step(state, clock):
        state, metrics = loop.step(state, clock)
        return state, (state.agent, metrics)

    clocks = schedules.Budget(iterations, 4).clock(np.arange(iterations))
    return jax.device_get(jax.jit(lambda: jax.lax.scan(step, loop.init(KEY, hypers), clocks)[1])())


def biases(state):
    return state.learner.weights["actions"]["b"], state.learner.target["actions"]["b"]


@pytest.fixture(scope="module")
def with_warm_up():
    config = dataclasses.replace(TINY, warmup_steps=10, num_updates=2, target_period=10)
    return history(config, dqn.Hypers(), 13)


@pytest.fixture(scope="module")
def with_polyak_and_priorities():
    settings = {"batch_size": 64, "replay_capacity": 16, "normalize_rewards": False}
    config = dataclasses.replace(TINY, **settings, target_update="polyak", prioritized=True)
    return history(config, dqn.Hypers(polyak_rate=0.25), 3)[0]


def test_the_target_is_copied_on_the_iteration_that_crosses_its_period(with_warm_up):
    online, target = biases(with_warm_up[0])
    steps = 4 * (np.flatnonzero((online == target).all(axis=1)) + 1)
    assert steps[steps > 12].tolist() == [20, 32, 40, 52]


def test_nothing_is_learned_in_the_warm_up_and_its_losses_are_missing_not_diverged(with_warm_up):
    states, metrics = with_warm_up
    assert metrics["updates"].tolist() == [0] * 3 + [2] * 10
    learned = biases(states)[0].any(axis=1).tolist()
    assert learned == np.isfinite(metrics["loss"]).tolist() == [False] * 3 + [True] * 10
    assert metrics["finite"].all()


def test_a_polyak_target_moves_a_fraction_of_the_way(with_polyak_and_priorities):
    online, target = biases(with_polyak_and_priorities)
    assert online.any()
    np.testing.assert_allclose(target[1:], 0.75 * target[:-1] + 0.25 * online[1:], rtol=1e-5)


def test_priorities_become_the_errors_to_their_exponent(with_polyak_and_priorities):
    after_one_iteration = with_polyak_and_priorities.buffer.priorities[0][0, 0]
    np.testing.assert_allclose(after_one_iteration, [3] * 4 + [0] * 12, atol=1e-5)


def test_noisy_layers_explore_with_no_random_actions_and_evaluation_has_no_noise():
    env, config = toy.match(), dataclasses.replace(TINY, noisy=True)
    agent, hypers = dqn.make(env.spec, config), dqn.Hypers()
    params = agent.policy(jax.jit(agent.init)(KEY, hypers), hypers, schedules.Budget(1, 4).clock(0))
    assert params.epsilon == 0

    @functools.partial(jax.jit, static_argnums=0)
    def act(actor, params):
        inputs = ActorInput(Observation(jnp.ones(1)), True)
        return jax.vmap(lambda key: actor.step(key, params, actor.init(), inputs)[1])(
            jax.random.split(KEY, 200)
        )

    assert len(set(act(agent.actor, params).tolist())) > 1
    quiet = hk.data_structures.map(lambda layer, _, x: x * ("noise" not in layer), params.weights)
    chex.assert_trees_all_equal(
        act(agent.eval_actor, params), act(agent.actor, params._replace(weights=quiet))
    )


@pytest.mark.parametrize(
    "config",
    [dataclasses.replace(dqn.C51, min_value=-1.0, max_value=1.0), dqn.QRDQN, dqn.IQN],
    ids=["c51", "qrdqn", "iqn"],
)
def test_a_distribution_of_returns_has_the_right_mean(config):
    # The network ignores the observation, so each action pays 1 or -1 evenly, or always 0.
    env = toy.match()
    config = dataclasses.replace(config, warmup_steps=0, num_updates=1, batch_size=128)
    agent = dqn.make(env.spec, config, network=lambda obs: jnp.ones(16))
    hypers = dqn.Hypers(learning_rate=0.02, epsilon_end=1.0, quantile_delta=0.05)
    metrics = jax.jit(loops.whole_run(agent, env, config, 8000))(KEY, hypers).metrics
    assert metrics["value"][-50:].mean() == pytest.approx(0, abs=0.06)
    # A single value, the mean, would leave a KL of infinity, and a quantile loss of N / 3.
    assert metrics["loss"][-50:].mean() < (
        0.55 if config.head == "categorical" else 0.22 * config.num_quantiles
    )


def learned_value(config, env, **hypers):
    """Returns a function from the env's reward to the value that is learned."""
    config = dataclasses.replace(config, warmup_steps=0, batch_size=16, target_period=160)
    train = loops.whole_run(dqn.make(env.spec, config), env, config, 12_000)

    def value(reward):
        params = env.params._replace(reward=reward)
        return (
            train(KEY, dqn.Hypers(learning_rate=0.02, **hypers), params)
            .metrics["value"][-10:]
            .mean()
        )

    return jax.jit(value)


SMALL = {"hidden_sizes": (8,), "num_atoms": 21}


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"head": "categorical"}, marks=pytest.mark.exhaustive)], ids=str
)
def test_munchausens_n_step_target_keeps_the_terms_inside_its_window(settings):
    config = dqn.Config(munchausen=True, n_step=5, **SMALL, **settings)
    hypers = {"munchausen_temperature": 1.0, "munchausen_scale": 0.5, "munchausen_clip": 2.0}
    value = learned_value(config, toy.constant(length=20), discount=0.8, **hypers)
    # The policy is uniform, so Q = -0.5 ln 3 + 0.8 * (Q + ln 3).
    assert value(0.0) == pytest.approx(1.5 * math.log(3), abs=0.02)


@pytest.mark.parametrize(
    "config",
    [
        dqn.C51,
        pytest.param(dqn.RAINBOW, marks=pytest.mark.exhaustive),
        pytest.param(
            dataclasses.replace(dqn.C51, target_update="polyak"), marks=pytest.mark.exhaustive
        ),
    ],
    ids=["c51", "rainbow", "polyak"],
)
def test_the_default_support_holds_returns_of_any_size(config):
    config = dataclasses.replace(config, **SMALL)
    value = learned_value(config, toy.constant(), discount=0.8, polyak_rate=0.1)
    for reward in (1e-5, 0.0, 1e3, -1e7):
        assert value(reward) == pytest.approx(5 * reward, rel=0.03, abs=1e-9)


@pytest.mark.slow
def test_a_bound_that_is_given_clips_and_the_other_follows_the_returns():
    config = dataclasses.replace(dqn.C51, max_value=100.0, **SMALL)
    value = learned_value(config, toy.constant(), discount=0.8)
    assert [value(1e3), value(-1e3)] == pytest.approx([100, -5e3], rel=0.03)


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_residual_torso_gets_a_block_for_each_hidden_size(blocks):
    agent = dqn.make(toy.match().spec, dqn.Config(network="simba", hidden_sizes=(5,) * blocks))
    weights = jax.eval_shape(agent.init, jax.random.key(0), dqn.Hypers()).learner.weights
    assert [x.shape for x in jax.tree.leaves(weights)].count((5, 20)) == blocks  # Four times wider.
