import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shoal import envs
from shoal.blocks import replay, rollout, spaces
from shoal.blocks.errors import InputError
from shoal.blocks.replay import sum_tree
from shoal.blocks.types import Actor, Transition
from shoal.envs import toy

KEY, DRAWS = jax.random.key(0), 4000
STEP = Transition(0, False, 0, 0.0, 0.0, False, 0, ())


@functools.cache
def compiled(kind, capacity, num_envs, **options):
    buffer = getattr(replay, kind)(STEP if kind == "n_step" else 0, capacity, num_envs, **options)
    sample = jax.jit(lambda state, *gamma: buffer.sample(KEY, state, DRAWS, *gamma))
    return buffer.init, jax.jit(buffer.add), sample, jax.jit(buffer.reprioritize)


def numbers(start, steps, num_envs):
    """Items that say where they belong: time * num_envs + env."""
    return np.arange(start * num_envs, (start + steps) * num_envs).reshape(steps, num_envs)


def assert_draws_follow(sample, drawn, weights):
    """`weights` maps all that may be drawn to its priority."""
    total = sum(weights.values())
    if not total:
        assert not sample.probabilities.any()
        return
    np.testing.assert_allclose(sample.probabilities, [weights[x] / total for x in drawn], rtol=1e-5)
    for item, weight in weights.items():
        chance = weight / total
        assert abs(drawn.count(item) / DRAWS - chance) <= 5 * (chance / DRAWS) ** 0.5


# Either a count of steps to add, or new priorities for draws that may by then be stale.
OPERATIONS = st.lists(
    st.sampled_from([1, 3, 7]) | st.lists(st.sampled_from([0.0, 0.5, 4.0]), min_size=3, max_size=3),
    max_size=10,
)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("uniform", {}),
        ("prioritized", {}),
        ("sequence", {"length": 3}),
        ("sequence", {"length": 3, "prioritized": True}),
    ],
)
@given(operations=OPERATIONS)
def test_a_buffer_draws_what_a_python_model_holds(kind, options, operations):
    rows, num_envs, length = 7, 3, options.get("length", 1)
    init, add, sample, reprioritize = compiled(kind, 23, num_envs, **options)
    weighted = kind == "prioritized" or "prioritized" in options
    state, time, highest, model = init(), 0, 1.0, {}
    slots = np.zeros(3, np.int32)
    for operation in [[0.5] * 3, *operations]:
        if isinstance(operation, int):
            state, time = add(state, numbers(time, operation, num_envs)), time + operation
            starts = range(max(time - rows, 0) * num_envs, (time - length + 1) * num_envs)
            model = {start: model.get(start, highest) for start in starts}
        else:
            state = reprioritize(state, slots, jnp.array(operation))
            for start in model if weighted else ():
                if new := [p for s, p in zip(slots, operation, strict=True) if s == start % 21]:
                    model[start], highest = max(new), max(highest, *new)
        got = jax.device_get(sample(state))
        windows = got.items.reshape(DRAWS, length)
        assert_draws_follow(got, windows[:, 0].tolist(), model)
        if sum(model.values()):
            assert (np.diff(windows) == num_envs).all()
        if not isinstance(operation, int):
            slots = got.slots[:3]


ROW = st.tuples(st.integers(-3, 3), st.sampled_from(["on", "on", "truncated", "terminated"]))


@pytest.mark.parametrize("prioritized", [False, True])
@given(
    rows=st.lists(st.tuples(ROW, ROW), min_size=1, max_size=14), gamma=st.sampled_from([0, 0.5, 1])
)
def test_n_step_draws_what_a_python_model_works_out(prioritized, rows, gamma):
    init, add, sample, _ = compiled("n_step", 10, 2, n=3, prioritized=prioritized)
    state = init()
    for time, row in enumerate(rows):
        reward, ending = (np.array([column]) for column in zip(*row, strict=True))
        obs, discount = numbers(time, 1, 2), np.float32(ending != "terminated")
        state = add(
            state,
            Transition(
                obs, None, -obs, np.float32(reward), discount, ending != "on", obs + 100, ()
            ),
        )
    model = {}
    for start in range(max(len(rows) - 5, 0) * 2, len(rows) * 2):
        total, discount = 0, 1
        for time in range(start // 2, min(start // 2 + 3, len(rows))):
            reward, ending = rows[time][start % 2]
            total, discount = total + discount * reward, discount * gamma * (ending != "terminated")
            if ending != "on":
                break
        model[start, -start, total, discount, 100 + 2 * time + start % 2] = 1
    got = jax.device_get(sample(state, float(gamma)))
    assert_draws_follow(got, list(zip(*(x.tolist() for x in got.items), strict=True)), model)


@pytest.mark.parametrize(
    ("last", "discount", "wanted"), [(False, 1, 4), (True, 1, 5), (True, 0, 2)]
)
def test_n_step_discounts_by_the_steps_taken_and_stops_at_an_ending(last, discount, wanted):
    init, add, sample, _ = compiled("n_step", 3, 1, n=3)
    # An observation is its own value.
    columns = [
        [0, 1, 2],
        [0, 0, 0],
        [1.0, 2, 4],
        [1.0, discount, 1],
        [False, last, False],
        [99, 12, 8],
    ]
    obs, *rest = (jnp.array(column)[:, None] for column in columns)
    got = sample(add(init(), Transition(obs, None, *rest, ())), 0.5).items
    assert set((got.reward + got.discount * got.next_obs)[got.obs == 0].tolist()) == {wanted}


@pytest.mark.parametrize(
    ("last", "discount", "wanted"),
    [
        (False, 1, [10 / 2 + 100 / 4, 100 / 2, 0]),
        (True, 1, [10 / 2, 0, 0]),
        (True, 0, [10 / 2, 0, 0]),
    ],
)
def test_inner_steps_earn_discounted_bonuses_until_an_ending_or_the_newest_step(
    last, discount, wanted
):
    init, add, sample, _ = compiled("n_step", 3, 1, n=3, inner_steps=True)
    columns = (
        [0, 1, 2],
        [1, 10, 100],
        [0.0] * 3,
        [1.0, discount, 1],
        [False, last, False],
        [1, 2, 3],
    )
    obs, *rest = (jnp.array(column)[:, None] for column in columns)
    windows = sample(add(init(), Transition(obs, None, *rest, ())), 0.5).items
    # An action is its own bonus. That of observation 0, which is never an inner one, is infinite.
    bonuses = jnp.where(windows.obs == 0, jnp.inf, windows.action)
    got = jax.vmap(replay.Window.with_bonuses)(windows, bonuses)
    assert dict(zip(got.obs.tolist(), got.reward.tolist(), strict=True)) == dict(enumerate(wanted))


def test_replay_keeps_the_observation_that_a_time_limit_cut_off():
    env = toy.counter(length=3)
    init, step = rollout.collector(env, Actor(tuple, lambda *_: ((), jnp.int32(0), ())), 1, 4)
    buffer = replay.n_step(spaces.transition(env.spec), 4, n=1)
    state = buffer.add(buffer.init(), step(KEY, init(KEY, env.params), ())[1].steps)
    got = buffer.sample(KEY, state, 100, 0.5)
    times = (
        x.tolist()
        for x in (got.slots, got.items.obs.features["time"], got.items.next_obs.features["time"])
    )
    assert set(zip(*times, strict=True)) == {(0, 0, 1), (1, 1, 2), (2, 2, 3), (3, 0, 1)}


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("stride", [1, 3])
def test_a_sequence_never_spans_the_write_position(stride, prioritized):
    init, add, sample, _ = compiled("sequence", 4, 1, length=2, prioritized=prioritized)
    state = init()
    for start in range(0, 6, stride):
        state = add(state, numbers(start, stride, 1))
    assert set(map(tuple, sample(state).items.tolist())) == {(2, 3), (3, 4), (4, 5)}


def test_priorities_do_not_drift_and_an_empty_slot_is_never_drawn():
    init, add, sample, reprioritize = compiled("prioritized", 4, 1)
    state = add(init(), numbers(0, 3, 1))
    for priority in (1e8, 1.0):
        state = reprioritize(state, jnp.array([0]), jnp.array([priority]))
    assert sum_tree.total(state.priorities) == 3
    got = sample(state)
    assert_draws_follow(got, got.slots.tolist(), {0: 1, 1: 1, 2: 1})


@settings(max_examples=10)
@given(
    st.dictionaries(st.integers(0, 4999), st.sampled_from([0.25, 1.0, 3.0]), min_size=4, max_size=4)
)
def test_a_deep_tree_draws_in_proportion(priorities):
    init, add, sample, reprioritize = compiled("prioritized", 5000, 1)
    state = reprioritize(add(init(), numbers(0, 5000, 1)), jnp.arange(5000), jnp.zeros(5000))
    got = sample(reprioritize(state, jnp.array([*priorities]), jnp.array([*priorities.values()])))
    assert_draws_follow(got, got.items.tolist(), priorities)


def test_a_priority_that_is_not_finite_counts_as_the_highest():
    init, add, sample, reprioritize = compiled("prioritized", 4, 1)
    state = reprioritize(
        add(init(), numbers(0, 3, 1)), jnp.arange(3), jnp.array([np.nan, np.inf, 2])
    )
    got = sample(add(state, numbers(3, 1, 1)))
    assert_draws_follow(got, got.items.tolist(), {0: 1, 1: 1, 2: 2, 3: 2})


def test_importance_weights():
    got = jax.jit(replay.importance_weights)(jnp.array([0.1, 0.4, 0.0]), 0.5)
    np.testing.assert_allclose(got, [1, 0.5, 0])
    assert not replay.importance_weights(jnp.zeros(2), 0.0).any()


def test_any_pytree_comes_back_exactly_under_scan_and_vmap():
    def item(key):
        bits = jax.random.bits(key, (3, 7), jnp.uint8)
        return {
            "flags": bits > 127,
            "rest": (bits, bits[0, 0] > 127, bits[0] / jnp.bfloat16(3), key, None),
        }

    buffer = replay.uniform(item(KEY), 3)

    def run(key):
        items = jax.vmap(jax.vmap(jax.vmap(item)))(jax.random.split(key, (5, 1, 1)))
        state, _ = jax.lax.scan(lambda state, x: (buffer.add(state, x), None), buffer.init(), items)
        got = buffer.sample(key, state, 20).items
        return got, jax.vmap(item)(got["rest"][3])

    chex.assert_trees_all_equal(*jax.jit(jax.vmap(run))(jax.random.split(KEY, 2)), strict=True)


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize("runs", [(), (2,)])
def test_a_large_buffer_is_updated_in_place_and_no_step_touches_all_of_it(prioritized, runs):
    buffer = replay.n_step(STEP, 2**20, 4, n=3, prioritized=prioritized)
    steps = jax.tree.map(lambda x: jnp.full((2, 4), x), STEP)

    def turn(state, key):
        state = buffer.add(state, steps)
        got = buffer.sample(key, state, 8, 0.9)
        return buffer.reprioritize(state, got.slots, got.items.reward), got.items

    def run(state):
        return jax.lax.scan(turn, state, jax.random.split(KEY, 5))

    state = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(runs + x.shape, x.dtype), jax.eval_shape(buffer.init)
    )
    program = jax.jit(jax.vmap(run) if runs else run, donate_argnums=0).lower(state).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2**17
    assert program.cost_analysis()["flops"] < 2**18


def test_a_breakout_transition_takes_a_bit_for_each_cell():
    env = envs.make("gymnax:Breakout-MinAtar")
    arrays = jax.eval_shape(
        replay.n_step(spaces.transition(env.spec), 1000, n=1).init
    ).contents.arrays
    # Two grids of 400 flags, an action, a reward, a discount and a flag.
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(arrays)) == 1000 * (100 + 13)


@pytest.mark.parametrize(
    ("items", "message"),
    [
        (
            {"x": jnp.zeros((1, 2))},
            "items['x'] is float32[1, 2], but this buffer takes int32[1, 2]",
        ),
        ({"x": jnp.zeros(2, int)}, "with axes [time, env, ...]"),
        ({"y": jnp.zeros((1, 2), int)}, "The buffer holds items like"),
        ({"x": jnp.zeros((3, 2), int)}, "3 steps of 2 envs do not fit a capacity of 4"),
    ],
)
def test_items_that_would_not_be_kept_whole_are_refused(items, message):
    buffer = replay.uniform({"x": 0}, 5, 2)
    with pytest.raises(InputError, match=re.escape(message)):
        buffer.add(buffer.init(), items)


def test_a_capacity_under_one_window_is_refused():
    with pytest.raises(InputError, match=r"cannot hold 3 steps of 4 envs\. Raise it to 12"):
        replay.n_step(STEP, 11, 4, n=3)


def test_an_n_step_window_stops_where_a_simulator_was_started_again():
    def steps(rewards, first):
        ones, obs = jnp.ones((len(rewards), 1)), jnp.array(rewards)[:, None]
        return Transition(obs, jnp.array(first)[:, None], ones, obs, ones, ones < 0, obs + 100, ())

    buffer = replay.n_step(jax.tree.map(lambda x: x[0, 0], steps([0.0], [True])), 4, n=3)
    state = buffer.add(buffer.init(), steps([1.0, 2.0], [True, False]))
    state = buffer.add(state, steps([4.0, 8.0], [True, False]))
    drawn = buffer.sample(jax.random.key(0), state, 64, 0.5).items
    found = set(zip(*(x.tolist() for x in (drawn.obs, drawn.reward, drawn.next_obs)), strict=True))
    assert found == {(1, 2, 102), (2, 2, 102), (4, 8, 108), (8, 8, 108)}
