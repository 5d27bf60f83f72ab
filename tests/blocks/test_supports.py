import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.blocks import supports
from shoal.blocks.action_values import Atoms, Backup

UPDATE = jax.jit(supports.update)
STEP = st.tuples(st.sampled_from([0.0, 1e-4, -1.0, 1.0, 3e5]), st.sampled_from([1.0, 1.0, 0.0]))


@given(st.lists(STEP, min_size=12, max_size=12), st.sampled_from([0.0, 0.5, 0.99, 1.0]))
def test_the_bound_covers_every_discounted_return(steps, gamma):
    bounds = supports.init(1)
    for part in np.split(np.array(steps, np.float32), 3):
        bounds = UPDATE(bounds, part[:, :1], part[:, 1:], gamma)
    later = 0.0
    for reward, continues in reversed(steps):
        later = reward + gamma * continues * later
        assert abs(later) <= bounds.online


@pytest.mark.parametrize(("continues", "wanted"), [(0.0, 2 * 4), (1.0, 2 * (4 + 2 + 1))])
def test_sums_restart_after_a_termination_and_the_bound_never_falls(continues, wanted):
    bounds = UPDATE(supports.init(1), jnp.full((3, 1), -4.0), jnp.full((3, 1), continues), 0.5)
    assert UPDATE(bounds, jnp.zeros((3, 1)), jnp.ones((3, 1)), 0.5).online == wanted


def test_replicas_share_the_largest_bound():
    def bound(reward):
        bounds = supports.init(2, "data")
        return supports.update(bounds, reward, jnp.ones((1, 1)), 0.5, axis_name="data").online

    bounds = jax.jit(jax.vmap(bound, axis_name="data"))(np.array([[[1.0]], [[3.0]]]))
    assert bounds.tolist() == [6, 6]


@pytest.mark.parametrize(
    ("low", "high", "wanted"),
    [
        (-math.inf, math.inf, [-8, 0, 8]),
        (-100.0, 100.0, [-100, 0, 100]),
        (0.0, math.inf, [0, 4, 8]),
        (10.0, math.inf, [10, 15, 20]),
        (-math.inf, -10.0, [-20, -15, -10]),
    ],
)
def test_only_an_infinite_end_follows_the_bound(low, high, wanted):
    assert supports.atoms(low, high, 3, 8.0).tolist() == wanted


def test_a_target_network_keeps_its_own_atoms():
    online = Atoms(jnp.zeros((1, 3)), jnp.array([-8.0, 0, 8]))
    target = Atoms(jnp.array([[-99.0, -99, 0]]), jnp.array([-1.0, 0, 1]))
    backup = Backup(jnp.int32(0), jnp.float32(3), jnp.float32(1), jnp.ones(1))
    # The return is 3 + 1, which is half-way between the online atoms 0 and 8.
    assert jax.jit(Atoms.loss)(online, target, backup, 1.0)[0] == pytest.approx(math.log(1.5))
