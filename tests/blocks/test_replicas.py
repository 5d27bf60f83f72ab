import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from shoal.blocks import minibatches, normalization, optimizers, replay, replicas, rollout
from shoal.blocks.errors import InputError

SEEN = jnp.array([[1.0, 3.0], [5.0, 7.0]])
on_two = functools.partial(jax.pmap, axis_name="data")


def test_replicas_share_their_statistics():
    update = on_two(lambda x: normalization.update_moments(normalization.init_moments(), x, "data"))
    np.testing.assert_array_equal(update(SEEN), [[4, 4], [4, 4], [5, 5]])
    standard = on_two(lambda x: normalization.standardize(x, "data"))(SEEN)
    np.testing.assert_allclose(standard, (SEEN - 4) / 5**0.5, rtol=1e-6)


@pytest.mark.parametrize(("max_grad_norm", "step"), [(np.inf, -0.2), (1.5, -0.15)])
def test_gradients_are_averaged_and_only_then_clipped(max_grad_norm, step):
    chain = optimizers.clipped(optax.sgd, 0.1, max_grad_norm, "data")
    descend = on_two(lambda grad: optimizers.apply_gradients(chain, grad, 0.0, chain.init(0.0))[0])
    np.testing.assert_allclose(descend(jnp.array([1.0, 3.0])), [step, step], rtol=1e-6)


def test_episodes_weigh_the_same_on_whichever_replica_they_end():
    ended = jnp.array([[True, True], [False, True]])
    metrics = on_two(lambda last, x: rollout.episode_metrics(last, x, x, "data"))(ended, SEEN)
    np.testing.assert_allclose([metrics["episodes"], metrics["return"]], [[3, 3], [11 / 3] * 2])


def test_importance_weights_are_relative_to_the_rarest_sample_of_all():
    weights = on_two(lambda p: replay.importance_weights(p, 1.0, "data"))(SEEN / 16)
    np.testing.assert_allclose(weights, 1 / SEEN, rtol=1e-6)


def test_each_replica_has_its_own_key_and_its_share_of_each_minibatch():
    def order(_, num_minibatches=2):
        key = replicas.own_key(jax.random.key(0), "data")
        return minibatches.indices(key, 12, num_minibatches, 1, "data")

    first, second = on_two(order)(SEEN)
    assert first.shape == (2, 6)
    assert sorted(first.ravel()) == list(range(12))
    assert (first != second).any()
    with pytest.raises(InputError, match="num_minibatches = 3 does not divide among 2 devices"):
        on_two(functools.partial(order, num_minibatches=8))(SEEN)
