import chex
import jax
import jax.numpy as jnp
import linear_agent
import numpy as np
import own_envs
import pytest

from shoal import envs
from shoal.blocks import loops, pbt, schedules, trees
from shoal.blocks.errors import InputError

KEYS = jax.random.split(jax.random.key(0), 200)
SELECT = jax.jit(jax.vmap(pbt.select, (0, None, None)))


def parents_seen(scores, fraction):
    parents = np.asarray(SELECT(KEYS, np.array(scores, np.float32), fraction))
    return [set(column.tolist()) for column in parents.T]


def test_the_worst_copy_the_best_and_the_rest_stay():
    assert parents_seen([5, 0, 9, 4, 1, 8, 3], 0.3) == [{0}, {2, 5}, {2}, {3}, {2, 5}, {5}, {6}]


def test_a_diverged_run_is_always_replaced_and_is_never_a_parent():
    assert parents_seen([np.nan, -7, np.inf, -np.inf], 0.5) == [{1}] * 4
    assert parents_seen([np.nan] * 4, 0.5) == [{0}, {1}, {2}, {3}]


def test_no_run_is_replaced_by_one_that_is_no_better():
    assert parents_seen([3, 3, 3, 3], 0.25) == [{0}, {1}, {2}, {3}]


def test_each_named_value_moves_up_or_down_by_itself_and_stays_in_its_range():
    ranges = {"weight": pbt.Range(1, 100, log=True), "growth": pbt.Range(0, 10)}
    hypers = linear_agent.Hypers(weight=6)
    moved = jax.jit(jax.vmap(lambda key: pbt.perturb(key, hypers, ranges, 0.5)))(KEYS)
    pairs = np.round([moved.weight, moved.growth], 4).T.tolist()
    assert set(map(tuple, pairs)) == {(4, 0), (4, 6), (9, 0), (9, 6)}
    with pytest.raises(InputError, match="'num_envs' is no traced setting"):
        pbt.perturb(KEYS[0], linear_agent.Hypers(), {"num_envs": pbt.Range(1, 2)})


def test_a_child_takes_the_agent_keeps_its_key_and_envs_resets_its_memory_and_needs_no_new_trace():
    env, config = envs.adapt(own_envs.odd()), linear_agent.Config(unroll_length=3, counts=True)
    agent = linear_agent.make(env.spec, config)
    loop, clock = loops.on_device(agent, env, config), schedules.Budget(9, 3).clock(0)
    chex.clear_trace_counter()
    train = jax.jit(jax.vmap(chex.assert_max_traces(loop.step, 1), (0, None)))
    hypers = linear_agent.Hypers(weight=jnp.array([1.0, 2, 3]), growth=jnp.array([1.0, 1, 4]))
    before, _ = train(jax.jit(jax.vmap(loop.init))(KEYS[:3], hypers), clock)
    ranges = {"growth": pbt.Range(4, 5, log=True)}
    after, parents = jax.jit(
        lambda key, states: pbt.step(key, states, jnp.arange(3), agent.actor, ranges, strength=1)
    )(KEYS[3], before)
    assert parents.tolist() == [2, 1, 2]
    chex.assert_trees_all_equal(*(trees.take(states, slice(1, 3)) for states in (after, before)))
    assert (after.agent["weight"][0], after.hypers.weight[0]) == (12, 3)
    assert after.hypers.growth[0] in (4, 5)
    assert after.collector.lanes.memory.ravel().tolist() == [0, 3, 3]
    kept = [(run.key, run.collector.lanes._replace(memory=None)) for run in (after, before)]
    chex.assert_trees_all_equal(*kept)
    assert train(after, clock)[0].agent["weight"][0] in (48, 60)
