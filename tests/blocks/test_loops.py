import chex
import jax
import linear_agent
import numpy as np
import own_envs
import pytest

from shoal.blocks import loops, schedules
from shoal.blocks.errors import InputError

ENV, CONFIG = own_envs.odd(), linear_agent.Config()
AGENT = linear_agent.make(ENV.spec, CONFIG)
LOOP = loops.on_device(AGENT, ENV, CONFIG)
CLOCKS = schedules.budget(16, CONFIG).clock(np.arange(4))
KEY = jax.random.key(0)
TRAIN = jax.jit(loops.whole_run(AGENT, ENV, CONFIG, steps=19))


def test_a_whole_run_keeps_to_its_budget_and_returns_the_final_policy():
    trained = TRAIN(KEY, linear_agent.Hypers(weight=3.0, growth=2.0))
    assert trained.metrics["loss"].tolist() == [6, 12, 24, 48]
    assert trained.metrics["progress"].tolist() == [0, 0.25, 0.5, 0.75]
    assert trained.policy["weight"] == 48


def test_equal_seeds_make_equal_runs_and_the_key_advances():
    runs = [TRAIN(jax.random.key(seed), linear_agent.Hypers()) for seed in (0, 1, 0)]
    returns = [run.metrics["return"] for run in runs]
    np.testing.assert_array_equal(returns[0], returns[2])
    assert len(np.unique(returns[:2])) == 8


def test_overflow_is_noticed_on_the_iteration_that_causes_it():
    trained = TRAIN(KEY, linear_agent.Hypers(growth=1e15))
    assert trained.metrics["finite"].tolist() == [True, True, False, False]


def test_a_metric_may_not_take_a_reserved_name():
    agent = AGENT._replace(step=lambda key, state, *_: (state, {"return": 0.0}))
    with pytest.raises(InputError, match="'return'"):
        jax.eval_shape(loops.whole_run(agent, ENV, CONFIG, 16), KEY, linear_agent.Hypers())


def test_where_chunks_end_changes_nothing():
    chunk = jax.jit(lambda state, clocks, count: loops.chunk(LOOP, state, clocks, count))
    start = jax.jit(LOOP.init)(KEY, linear_agent.Hypers(growth=2))
    whole, _ = chunk(start, CLOCKS, 4)
    part, metrics = chunk(start, CLOCKS, 1)
    rest, _ = chunk(part, jax.tree.map(lambda x: np.roll(x, -1), CLOCKS), 3)
    assert metrics["loss"].tolist() == [2, 0, 0, 0]
    chex.assert_trees_all_equal(rest, whole)
