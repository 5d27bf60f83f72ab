import jax
import numpy as np
import pytest
import scipy.stats

from shoal.blocks import minibatches
from shoal.blocks.errors import InputError


def orders(n, count):
    keys = jax.random.split(jax.random.key(0), count)
    return np.asarray(jax.jit(jax.vmap(lambda key: minibatches.permutation(key, n)))(keys))


def test_leftover_samples_are_rejected_with_sizes_that_work():
    with pytest.raises(InputError, match=r"num_minibatches = 3\. Use 1, 2, 5 or 10\."):
        minibatches.indices(jax.random.key(0), 10, 3)


def test_each_epoch_takes_each_sample_once_in_its_own_order():
    first, second = minibatches.indices(jax.random.key(0), 12, 3, 2).reshape(2, 12).tolist()
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second


@pytest.mark.parametrize("n", [1, 2, 7, 100, 2049])
def test_any_size_is_permuted(n):
    np.testing.assert_array_equal(np.sort(orders(n, 4)), np.tile(np.arange(n), (4, 1)))


def test_all_orders_of_four_are_equally_likely():
    _, counts = np.unique(orders(4, 24_000), axis=0, return_counts=True)
    assert len(counts) == 24
    assert scipy.stats.chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("gap", [1, 32, 1024])
def test_neighbours_share_a_minibatch_no_more_than_by_chance(gap):
    minibatch_of = np.argsort(orders(2048, 200), axis=1) // 512
    together = (minibatch_of[:, gap:] == minibatch_of[:, :-gap]).mean(axis=1)
    assert together.mean() == pytest.approx(511 / 2047, abs=0.004)
    # An affine shuffle is right on average, but keeps all neighbours together or all apart.
    assert together.std() < 0.02
