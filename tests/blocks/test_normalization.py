import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dm_env import specs
from hypothesis import strategies as st

from shoal.blocks import normalization, spaces
from shoal.blocks.types import EnvSpec, Observation


def first_stats(features):
    return normalization.init_observations(EnvSpec(Observation(features), specs.DiscreteArray(2)))


def test_normalising_uses_the_moments_of_what_was_seen():
    moments = jax.jit(normalization.update_moments)(
        normalization.init_moments(), jnp.array([1, 3, 5, 7])
    )
    got = jax.jit(jax.vmap(normalization.normalize, (None, 0)))(moments, jnp.array([9.0, 1e6]))
    np.testing.assert_allclose(got, [2.2361, 10], atol=1e-4)


@hypothesis.given(st.integers(0, 2**16), st.lists(st.integers(1, 4), min_size=1, max_size=5))
def test_moments_do_not_depend_on_how_data_is_batched(seed, sizes):
    data = np.random.default_rng(seed).normal(100, 3, (sum(sizes), 2)).astype(np.float32)
    moments = normalization.init_moments((2,))
    for batch in np.split(data, np.cumsum(sizes)[:-1]):
        moments = jax.jit(normalization.update_moments)(moments, batch)
    np.testing.assert_allclose(moments.mean, data.mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(moments.variance, data.var(axis=0), atol=1e-3)


def test_flags_labels_and_pixels_are_left_alone():
    stats = first_stats(
        {
            "count": specs.Array((), np.int32),
            "flag": specs.Array((), bool),
            "label": specs.DiscreteArray(5),
            "pixel": specs.BoundedArray((), np.uint8, 0, 255),
        }
    )
    batch = dict.fromkeys(stats, jnp.array([0, 2]))
    stats = jax.jit(normalization.update_observations)(stats, batch)
    got = jax.jit(normalization.normalize_observations)(stats, dict.fromkeys(stats, jnp.int32(4)))
    assert got == {"count": 3, "flag": 4, "label": 4, "pixel": 4}


def test_discounted_sums_restart_with_each_episode():
    def scale(discount):
        rewards, last = jnp.full((3, 1), 2.0), jnp.array([[False], [True], [False]])
        stats = normalization.update_returns(normalization.init_returns(1), rewards, last, discount)
        return normalization.return_scale(stats)

    # The sums are 2, 3, 2 with a discount of 0.5, and 2, 2, 2 with none.
    got = jax.jit(jax.vmap(scale))(jnp.array([0.5, 0.0]))
    np.testing.assert_allclose(got, [np.sqrt(17 / 3), 2], rtol=1e-6)


@pytest.mark.parametrize(("batch", "expected"), [([1.0, 5.0], [-1, 1]), ([3.0, 3.0], [0, 0])])
def test_standardising(batch, expected):
    np.testing.assert_allclose(normalization.standardize(jnp.array(batch)), expected)


def test_items_share_their_moments_and_labels_positions_and_edges_have_none():
    features = {
        "size": spaces.Feature((2,), np.float32, ("item",)),
        "kind": spaces.Feature((2,), np.int32, ("item",), range(3)),
        "at": spaces.Feature((), np.int32, points_to=("item",)),
        "edges": spaces.Feature((2, 2), np.int32, ("item", "item")),
    }
    batch = jax.tree.map(lambda x: jnp.stack([x, x]), spaces.zeros(features))
    batch["size"] = jnp.array([[1.0, 3.0], [5.0, 7.0]])
    stats = jax.jit(normalization.update_observations)(first_stats(features), batch)
    assert [name for name, moments in stats.items() if moments] == ["size"]
    example = spaces.zeros(features) | {"size": jnp.array([9.0, 4.0])}
    got = jax.jit(normalization.normalize_observations)(stats, example)
    np.testing.assert_allclose(got["size"], [2.2361, 0], atol=1e-4)


def test_derivatives_are_finite_where_nothing_varies():
    def scale(reward):
        stats = normalization.init_returns(1)
        return normalization.return_scale(
            normalization.update_returns(stats, reward, jnp.zeros((2, 1), bool), 0.9)
        )

    assert not jax.jit(jax.grad(scale))(jnp.zeros((2, 1))).any()
    assert np.isfinite(
        jax.jit(jax.grad(lambda x: normalization.standardize(x)[0]))(jnp.ones(3))
    ).all()


@pytest.mark.parametrize(
    ("batches", "expected"),
    [
        ([[0, 0], [0, 0]], 1),
        ([[-1, 0], [1, 1]], 1),
        ([[0, 0, 0, 0, 0, 0, 0, 2], [0] * 8], 1),  # The root mean square is 0.5.
        ([[-10, 0], [0, 10 * 3**0.5]], 10),
        ([[-0.5, 0], [0.25, 0]], 0.5),
    ],
)
def test_the_scale_of_rewards_is_as_near_to_1_as_their_sizes_allow(batches, expected):
    stats = normalization.init_rewards()
    for batch in batches:
        stats = normalization.update_rewards(stats, jnp.array(batch))
    assert normalization.reward_scale(stats) == pytest.approx(expected, rel=1e-5)


def test_replicas_share_the_scale_of_rewards():
    def scale(r_t):
        stats = normalization.update_rewards(normalization.init_rewards(), r_t, "data")
        return normalization.reward_scale(stats)

    scales = jax.jit(jax.vmap(scale, axis_name="data"))
    np.testing.assert_allclose(scales(jnp.array([[0.0, 0.0], [0.0, -6.0]])), [3, 3], rtol=1e-5)
    np.testing.assert_allclose(scales(jnp.array([[0.0, 0.1], [0.0, -0.5]])), [0.5, 0.5])
