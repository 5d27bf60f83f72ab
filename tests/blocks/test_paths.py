import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse import csgraph

from shoal.blocks.networks import paths


def dijkstra(costs, sources):
    """An edge leads from a cell to its neighbour, and costs what it does to leave the neighbour."""
    places = np.indices(costs.shape).reshape(2, -1).T
    adjacent = np.abs(places[:, None] - places[None]).sum(axis=-1) == 1
    edges, starts = adjacent * costs.ravel()[None], np.flatnonzero(sources)
    return csgraph.dijkstra(edges, indices=starts, min_only=True).reshape(costs.shape)


@pytest.mark.parametrize("shape", [(5, 8), (1, 6), (6, 1)])
def test_distances_are_those_of_dijkstra(shape):
    rng = np.random.default_rng(0)
    costs, sources = np.float32(rng.lognormal(size=shape)), np.zeros(shape, bool)
    sources.flat[[0, 4]] = True
    np.testing.assert_allclose(paths.distances(costs, sources), dijkstra(costs, sources), 1e-5)


def test_a_distance_has_a_gradient_on_its_path_which_equal_paths_share():
    source = np.array([[1, 0, 0], [0, 0, 0]], bool)
    gradient = jax.grad(lambda costs: paths.distances(costs, source)[1, 2])
    # The first must go around the 9. In the second, the top and the bottom cost the same.
    np.testing.assert_array_equal(
        gradient(jnp.array([[1.0, 9, 1], [1, 1, 1]])), [[0, 0, 0], [1, 1, 1]]
    )
    np.testing.assert_array_equal(
        gradient(jnp.array([[1.0, 2, 1], [1, 2, 1]])), [[0, 0.5, 0.5], [0.5, 0.5, 1]]
    )


def test_the_way_leads_around_a_costly_wall_whatever_all_cells_cost():
    walls = np.float32([[0, 1, 0], [0, 0, 0]])[..., None]
    goal = np.float32([[1, 0, 0], [0, 0, 0]])[..., None]
    planner = hk.without_apply_rng(hk.transform(paths.shortest_paths))

    def ways(wall, bias):
        weights = {"costs": {"w": jnp.full((1, 1), wall), "b": jnp.full(1, bias)}}
        return planner.apply(weights, walls, goal)[0, 2, 1:]

    # From the top right, the cell below is 3 steps from the goal, and the one to the left is 1.
    level = np.array([0, np.exp(-2), 1, 0]) / (np.exp(-2) + 1)
    np.testing.assert_allclose([ways(0.0, 0.0), ways(0.0, 0.2)], [level, level], atol=1e-6)
    np.testing.assert_allclose(ways(1.0, 0.0), [0, 1, 0, 0], atol=1e-6)
    assert jax.grad(lambda wall: ways(wall, 0.0)[1])(0.0) > 0
