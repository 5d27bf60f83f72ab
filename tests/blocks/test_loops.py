import chex
import jax
import jax.numpy as jnp
import linear_agent
import numpy as np
import own_envs
import pytest

from shoal.blocks import loops, parallel, schedules
from shoal.blocks.errors import InputError

ENV, CONFIG = own_envs.odd(), linear_agent.Config()
AGENT = linear_agent.make(ENV.spec, CONFIG)
LOOP = loops.on_device(AGENT, ENV, CONFIG)
CLOCKS = schedules.budget(16, CONFIG).clock(np.arange(4))


def test_a_whole_run_keeps_to_its_budget_and_gives_the_final_policy():
    train = jax.jit(loops.whole_run(AGENT, ENV, CONFIG, steps=19))
    trained = train(jax.random.key(0), linear_agent.Hypers(weight=3, growth=2))
    assert trained.metrics["loss"].tolist() == [6, 12, 24, 48]
    assert trained.metrics["progress"].tolist() == [0, 0.25, 0.5, 0.75]
    assert trained.policy["weight"] == 48


def test_equal_seeds_give_equal_runs_and_the_key_advances():
    train = jax.vmap(loops.whole_run(AGENT, ENV, CONFIG, steps=16), (0, None))
    keys = jax.vmap(jax.random.key)(jnp.array([0, 1, 0]))
    returns = train(keys, linear_agent.Hypers()).metrics["return"]
    np.testing.assert_array_equal(returns[0], returns[2])
    assert len(np.unique(returns[:2])) == 8


def test_overflow_is_noticed_on_the_iteration_that_causes_it():
    trained = loops.whole_run(AGENT, ENV, CONFIG, 16)(
        jax.random.key(0), linear_agent.Hypers(growth=1e15)
    )
    assert trained.metrics["finite"].tolist() == [True, True, False, False]


def test_a_metric_may_not_take_a_reserved_name():
    agent = AGENT._replace(step=lambda key, state, *_: (state, {"return": 0.0}))
    with pytest.raises(InputError, match="'return'"):
        loops.whole_run(agent, ENV, CONFIG, 16)(jax.random.key(0), linear_agent.Hypers())


def test_where_chunks_end_changes_nothing():
    chunk = jax.jit(lambda state, clocks, count: loops.chunk(LOOP, state, clocks, count))
    start = LOOP.init(jax.random.key(0), linear_agent.Hypers(growth=2))
    whole, _ = chunk(start, CLOCKS, 4)
    part, metrics = chunk(start, CLOCKS, 1)
    rest, _ = chunk(part, jax.tree.map(lambda x: np.roll(x, -1), CLOCKS), 3)
    assert metrics["loss"].tolist() == [2, 0, 0, 0]
    chex.assert_trees_all_equal(rest, whole)


@pytest.mark.parametrize(("runs", "width"), [(1, None), (3, None), (5, 2), (8, 4)])
def test_a_population_of_any_size_keeps_its_runs_apart_and_in_order(runs, width):
    placement = parallel.place(runs, width=width)
    init, step = parallel.population(LOOP, placement)
    weights = np.arange(runs, dtype=np.float32)
    hypers = linear_agent.Hypers(weights, np.full(runs, 2, np.float32))
    state = init(placement.split((jax.random.split(jax.random.key(0), runs), hypers)), ())
    _, metrics = step(state, (CLOCKS, 3))
    assert len(placement.devices) == min(runs, 2)
    np.testing.assert_array_equal(placement.merge(metrics)["loss"], np.outer(weights, [2, 4, 8, 0]))


def test_what_runs_share_stays_unbatched():
    placement = parallel.place(4, width=2)
    mapped = parallel.over_runs(
        lambda x, go: jax.lax.cond(go, jnp.sin, jnp.cos, x), placement
    ).lower(placement.split(np.zeros(4)), True)
    assert "stablehlo.case" in mapped.as_text()


@pytest.mark.parametrize("leaves", [1, 2, 3])
def test_every_leaf_is_mapped_when_nothing_is_shared(leaves):
    placement = parallel.place(4)
    mapped = parallel.over_runs(lambda own, _: sum(own), placement)
    got = placement.merge(mapped(placement.split([np.arange(4)] * leaves), ()))
    np.testing.assert_array_equal(got, leaves * np.arange(4))


def test_a_leaf_without_the_run_axis_is_refused():
    with pytest.raises(InputError, match="first axis of 3 runs"):
        parallel.place(3).split({"a": np.zeros(3), "b": np.zeros(2)})
