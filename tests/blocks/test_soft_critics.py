"""The critics of SAC's variants, on networks whose values can be worked out by hand."""

import collections

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from shoal.blocks import critics, distributions, networks, optimizers, replay, soft_critics
from shoal.blocks.errors import InputError
from shoal.blocks.soft_critics import CriticsConfig, SoftCritics
from shoal.blocks.types import Observation
from shoal.envs import toy

KEY, SPEC = jax.random.key(0), toy.match("continuous").spec
OBS, NEXT_OBS = (Observation(jnp.array(x)) for x in ([[0.0], [2.0]], [[4.0], [6.0]]))
STEPS = replay.NStep(OBS, jnp.ones((2, 1)), jnp.zeros(2), jnp.ones(2), NEXT_OBS)


def policy(obs):
    return distributions.SquashedGaussian(jnp.zeros(1), jnp.ones(1))


def build(embed, slope, bias, **settings):
    """Returns critics whose outputs are slope * embed(obs) + bias, and their weights."""
    made = SoftCritics(SPEC, lambda obs, _: embed(obs.features), CriticsConfig(**settings))
    weights = jax.jit(made.init)(KEY, None)
    w, b = weights["value"]["w"], weights["value"]["b"]
    return made, weights | {
        "value": {"w": jnp.full_like(w, slope), "b": jnp.reshape(jnp.array(bias, float), b.shape)}
    }


def bellman(made, weights, key=KEY):
    held = networks.training(weights, key, batch_statistics=False)
    learning, keys = networks.training(weights, key), jax.random.split(key)
    return made.bellman(key, keys, learning, held, None, STEPS, policy)


def for_actor(made, weights):
    held = networks.training(weights, KEY, batch_statistics=False)
    value = jax.vmap(
        lambda obs: made.for_actor(KEY, held, None, obs, policy(obs)), axis_name=networks.BATCH
    )
    return value(OBS).value


def test_tqc_truncates_the_pool_for_its_targets_and_not_for_its_actor():
    quantiles = [[1, 2, 3], [10, 20, 30]]
    assert critics.truncated(jnp.array(quantiles), 1).tolist() == [1, 2, 3, 10]
    settings = {"critic_quantiles": 3, "dropped_quantiles": 1, "actor_value": "mean"}
    made, weights = build(lambda x: x, 0, quantiles, **settings)
    q, v_t = bellman(made, weights)
    assert (q.tolist(), v_t.value.tolist()) == ([quantiles] * 2, [[1, 2, 3, 10]] * 2)
    assert for_actor(made, weights).tolist() == [11, 11]


def test_redqs_targets_are_the_lowest_of_two_random_critics_and_its_actor_climbs_the_mean():
    settings = {"num_critics": 4, "critics_in_target": 2, "actor_value": "mean"}
    made, weights = build(lambda x: x, 0, [1, 2, 3, 10], **settings)
    targets = jax.jit(jax.vmap(lambda key: bellman(made, weights, key)[1].value))
    first, second = np.asarray(targets(jax.random.split(KEY, 1200))).T
    np.testing.assert_array_equal(first, second)
    # Of the six pairs, three have the lowest critic, two the next, and one the third.
    assert collections.Counter(first) == pytest.approx({1: 600, 2: 400, 3: 200}, abs=50)
    assert for_actor(made, weights).tolist() == [4, 4]


def test_droqs_dropout_is_in_the_targets_too_and_only_in_the_critics():
    config = CriticsConfig(hidden_sizes=(8,), critic_dropout=0.5, critic_layer_norm=True)
    of_actor, of_critics = soft_critics.embedders(SPEC, config)
    actor = networks.model(SPEC, lambda obs: of_actor(obs, None))
    assert [*jax.eval_shape(actor.init, KEY, None)] == ["torso/linear"]
    made = SoftCritics(SPEC, lambda obs, _: of_critics(obs, None), config)
    weights = jax.jit(made.init)(KEY, None)
    q, v_t = jax.jit(jax.vmap(lambda key: bellman(made, weights, key)))(jax.random.split(KEY, 8))
    assert len(np.unique(q[:, 1, 0])) > 4 < len(np.unique(v_t.value[:, 0]))


def test_crossq_normalises_both_observations_together_and_its_actor_by_running_statistics():
    made, weights = build(
        lambda x: networks.BatchRenorm(9, "norm")(x), 1, [0, 1], target_network=False
    )
    # The four observations have the mean 3 and the variance 5.
    expected = np.array([-3, -1, 1, 3]) / 5.001**0.5
    q, v_t = jax.jit(lambda: bellman(made, weights))()
    np.testing.assert_allclose(q, expected[:2, None] + [0, 1], 1e-5)
    np.testing.assert_allclose(v_t.value, expected[2:], 1e-5)
    np.testing.assert_allclose(for_actor(made, weights), np.array([0, 2]) / 1.001**0.5, 1e-5)
    state = jax.jit(lambda: made.update_state(KEY, weights, None, STEPS, policy))()["~state/norm"]
    found = [state["mean"][0, 0], state["variance"][0, 0], state["updates"][0]]
    np.testing.assert_allclose(found, [0.03, 0.99 + 0.05, 1], 1e-5)


@pytest.mark.parametrize(
    ("features", "expected"),
    # The second batch's deviation is 10 times the running one, and its mean is 20 of those away.
    [([0.0, 2.0], [0, 2]), ([10.0, 30.0], [5 - 3, 5 + 3])],
)
def test_after_its_warm_up_batch_renormalisation_follows_the_running_moments_within_limits(
    features, expected
):
    model = networks.model(SPEC, lambda obs: networks.BatchRenorm(0)(obs.features))
    weights = networks.training(model.init(KEY, None), KEY)
    apply = jax.vmap(
        lambda x: model.apply(weights, None, Observation(x[None])), axis_name=networks.BATCH
    )
    np.testing.assert_allclose(apply(jnp.array(features)).ravel(), expected, atol=2e-3)
    # The correction is a constant, so as in batch normalisation a shift of all has no gradient.
    assert abs(jax.grad(lambda x: apply(x).sum())(jnp.array(features))).max() < 1e-5


def test_simba_adds_each_block_to_its_stream_and_normalises_before_it():
    pure = hk.without_apply_rng(hk.transform(lambda x: networks.simba(x, 4, 1)))
    x, rng = np.array([1.0, -2, 3], np.float32), np.random.default_rng(0)
    weights = jax.tree.map(lambda w: rng.normal(size=w.shape), jax.eval_shape(pure.init, KEY, x))

    def linear(name, x):
        return x @ weights[name]["w"] + weights[name]["b"]

    def norm(name, x):
        return (x - x.mean()) / x.std() * weights[name]["scale"] + weights[name]["offset"]

    stream = linear("linear", x)
    inner = np.maximum(linear("linear_1", norm("layer_norm", stream)), 0)
    assert inner.shape == (16,)
    expected = norm("layer_norm_1", stream + linear("linear_2", inner))
    np.testing.assert_allclose(pure.apply(weights, x), expected, 1e-4)


def test_weight_decay_is_decoupled_and_spares_a_temperature():
    optimizer, weights = optimizers.adamw(0.5, 0.1)(0.5), (jnp.array([10.0]), jnp.array(10.0))
    state = optimizer.init(weights)
    for gradient in (1.0, -1.0):
        updates, state = optimizer.update(
            (jnp.full(1, gradient), jnp.array(gradient)), state, weights
        )
        weights = optax.apply_updates(weights, updates)
    # With b1 = 0.5 the corrected moments are 1 and then -1/3.
    np.testing.assert_allclose(np.hstack(weights), [9 * 0.95 + 0.5 / 3, 9.5 + 0.5 / 3], 1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"critics_in_target": 3}, "more than num_critics = 2"),
        ({"critic_quantiles": 2}, "would leave none"),
        ({"network": "simba", "batch_renorm": True}, "has no critic_dropout or batch_renorm"),
        ({"network": "simba", "critic_hidden_sizes": (4, 8)}, "must be equal"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        soft_critics.check(config := CriticsConfig(**settings))
        soft_critics.embedders(SPEC, config)
