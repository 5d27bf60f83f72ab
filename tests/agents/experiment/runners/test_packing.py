import jax
import jax.numpy as jnp
import numpy as np

from shoal.agents.experiment.runners.host.packing import Packer

TREE = {
    "flags": np.array([True, False, True]),
    "half": np.array(1.5, jnp.bfloat16),
    "nothing": np.zeros((0, 2), np.float32),
    "numbers": (np.float32([[0.25, -3]]), np.int32(-7), np.int8([-1]), np.uint8([255, 0])),
}


def test_what_a_device_packs_the_host_reads():
    packer = Packer(TREE | {"key": jax.random.key(0)})
    row = np.asarray(jax.jit(packer.pack)(TREE | {"key": jax.random.key(9)}))
    assert row.size == packer.size == 7 * 8
    jax.tree.map(np.testing.assert_array_equal, packer.views(row), TREE | {"key": np.array([0, 9])})


def test_what_the_host_writes_in_part_of_a_row_a_device_reads():
    packer = Packer(TREE)
    rows = np.zeros((2, 3, 8 + packer.size), np.uint8)
    views = packer.views(rows[:, 1:, 8:])
    jax.tree.map(lambda view, x: view.__setitem__((1, 0), x), views, TREE)
    got = jax.jit(packer.unpack)(rows[..., 8:])
    for leaf, x in zip(jax.tree.leaves(got), jax.tree.leaves(TREE), strict=True):
        np.testing.assert_array_equal(leaf[1, 1], x, strict=True)
        assert not leaf[0].any()
