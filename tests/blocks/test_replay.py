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
from shoal.blocks.replay import prefetch, sum_tree
from shoal.blocks.types import Actor, Transition
from shoal.envs import toy

KEY, SAMPLES = jax.random.key(0), 4000
STEP = Transition(0, False, 0, 0.0, 0.0, False, 0, ())


@functools.cache
def compiled(kind, capacity, num_envs, **options):
    buffer = getattr(replay, kind)(STEP if kind == "n_step" else 0, capacity, num_envs, **options)
    jitted = jax.jit(buffer.sample, static_argnums=2)

    def sample(state, *gamma):
        return jax.device_get(jitted(KEY, state, SAMPLES, *gamma))

    return (
        jax.jit(buffer.init),
        jax.jit(buffer.add),
        sample,
        jax.jit(buffer.reprioritize),
    )


def numbers(start, steps, num_envs):
    """Items that say where they belong: time * num_envs + env."""
    return np.arange(start * num_envs, (start + steps) * num_envs).reshape(steps, num_envs)


def assert_samples_follow(sample, sampled, weights):
    """`weights` maps all that may be sampled to its priority."""
    total = sum(weights.values())
    if not total:
        assert not sample.probabilities.any()
        return
    np.testing.assert_allclose(
        sample.probabilities, [weights[x] / total for x in sampled], rtol=1e-5
    )
    for item, weight in weights.items():
        chance = weight / total
        assert abs(sampled.count(item) / SAMPLES - chance) <= 5 * (chance / SAMPLES) ** 0.5


# Either a count of steps to add, or new priorities for samples that may by then be stale.
OPERATIONS = st.lists(
    st.sampled_from([1, 3, 7]) | st.lists(st.sampled_from([0.0, 0.5, 4.0]), min_size=3, max_size=3),
    min_size=3,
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
def test_a_buffer_samples_what_a_python_model_holds(kind, options, operations):
    rows, num_envs, length = 7, 3, options.get("length", 1)
    init, add, sample, reprioritize = compiled(kind, 23, num_envs, **options)
    weighted = kind == "prioritized" or "prioritized" in options
    state, time, highest, model = init(), 0, 1.0, {}
    slots = np.zeros(3, np.int32)
    for operation in [[0.5] * 3, *operations, 3]:
        if isinstance(operation, int):
            state, time = add(state, numbers(time, operation, num_envs)), time + operation
            starts = range(max(time - rows, 0) * num_envs, (time - length + 1) * num_envs)
            model = {start: model.get(start, highest) for start in starts}
        else:
            state = reprioritize(state, slots, np.array(operation))
            for start in model if weighted else ():
                if new := [p for s, p in zip(slots, operation, strict=True) if s == start % 21]:
                    model[start], highest = max(new), max(highest, *new)
        got = sample(state)
        windows = got.items.reshape(SAMPLES, length)
        assert_samples_follow(got, windows[:, 0].tolist(), model)
        if sum(model.values()):
            assert (np.diff(windows) == num_envs).all()
        if not isinstance(operation, int):
            slots = got.slots[:3]
    # The last three steps leave every kind of buffer with something to sample.
    assert sum(model.values())


ROW = st.tuples(st.integers(-3, 3), st.sampled_from(["on", "on", "truncated", "terminated"]))


@pytest.mark.parametrize("prioritized", [False, True])
@given(
    rows=st.lists(st.tuples(ROW, ROW), min_size=1, max_size=14), gamma=st.sampled_from([0, 0.5, 1])
)
def test_n_step_samples_what_a_python_model_works_out(prioritized, rows, gamma):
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
    got = sample(state, float(gamma))
    assert_samples_follow(got, list(zip(*(x.tolist() for x in got.items), strict=True)), model)


@pytest.mark.parametrize(
    ("last", "discount", "wanted"), [(False, 1, 4), (True, 1, 5), (True, 0, 2)]
)
def test_n_step_discounts_by_the_steps_taken_and_stops_at_an_episodes_end(last, discount, wanted):
    init, add, sample, _ = compiled("n_step", 3, 1, n=3, inner_steps=True)
    # An observation is its own value.
    columns = [
        [0, 1, 2],
        [0, 0, 0],
        [1.0, 2, 4],
        [1.0, discount, 1],
        [False, last, False],
        [99, 12, 8],
    ]
    obs, *rest = (np.array(column)[:, None] for column in columns)
    got = sample(add(init(), Transition(obs, None, *rest, ())), 0.5).items.step
    assert set((got.reward + got.discount * got.next_obs)[got.obs == 0].tolist()) == {wanted}


@pytest.mark.parametrize(
    ("last", "discount", "wanted"),
    [
        (False, 1, [10 / 2 + 100 / 4, 100 / 2, 0]),
        (True, 1, [10 / 2, 0, 0]),
        (True, 0, [10 / 2, 0, 0]),
    ],
)
def test_inner_steps_earn_discounted_bonuses_until_an_episodes_end_or_the_newest_step(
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
    obs, *rest = (np.array(column)[:, None] for column in columns)
    windows = sample(add(init(), Transition(obs, None, *rest, ())), 0.5).items
    # An action is its own bonus. That of observation 0, which is never an inner one, is infinite.
    bonuses = np.where(windows.obs == 0, np.inf, windows.action)
    got = jax.jit(jax.vmap(replay.Window.with_bonuses))(windows, bonuses)
    assert dict(zip(got.obs.tolist(), got.reward.tolist(), strict=True)) == dict(enumerate(wanted))


def test_replay_keeps_the_observation_that_a_time_limit_cut_off():
    env = toy.counter(length=3)
    init, step = rollout.collector(env, Actor(tuple, lambda *_: ((), jnp.int32(0), ())), 1, 4)
    buffer = replay.n_step(spaces.transition(env.spec), 4, n=1)

    def collect_and_sample():
        state = buffer.add(buffer.init(), step(KEY, init(KEY, env.params), ())[1].steps)
        return buffer.sample(KEY, state, 100, 0.5)

    got = jax.jit(collect_and_sample)()
    times = (
        x.tolist()
        for x in (got.slots, got.items.obs.features["time"], got.items.next_obs.features["time"])
    )
    assert set(zip(*times, strict=True)) == {(0, 0, 1), (1, 1, 2), (2, 2, 3), (3, 0, 1)}


@pytest.mark.parametrize("options", [{}, {"prioritized": True}])
@pytest.mark.parametrize("stride", [1, 3])
def test_a_sequence_never_spans_the_write_position(stride, options):
    init, add, sample, _ = compiled("sequence", 23, 3, length=3, **options)
    state = init()
    for start in range(0, 9, stride):
        state = add(state, numbers(start, stride, 3))
    # Of the times 0 to 8, the seven rows keep 2 to 8.
    times = sample(state).items // 3
    assert set(map(tuple, times.tolist())) == {(t, t + 1, t + 2) for t in range(2, 7)}


def test_priorities_do_not_drift_and_an_empty_slot_is_never_sampled():
    init, add, sample, reprioritize = compiled("prioritized", 23, 3)
    state = add(init(), numbers(0, 1, 3))
    for priority in (1e8, 1.0):
        state = reprioritize(state, np.zeros(3, int), np.full(3, priority))
    assert sum_tree.total(jax.device_get(state.priorities)) == 3
    got = sample(state)
    assert_samples_follow(got, got.slots.tolist(), {0: 1, 1: 1, 2: 1})


@settings(max_examples=10)
@given(
    st.dictionaries(st.integers(0, 4999), st.sampled_from([0.25, 1.0, 3.0]), min_size=4, max_size=4)
)
def test_a_deep_tree_samples_in_proportion(priorities):
    init, add, sample, reprioritize = compiled("prioritized", 5000, 1)
    state = reprioritize(add(init(), numbers(0, 5000, 1)), np.arange(5000), np.zeros(5000))
    # Repeating the four slots keeps the shapes, so that this compiles nothing more.
    slots, values = np.resize([*priorities], 5000), np.resize([*priorities.values()], 5000)
    got = sample(reprioritize(state, slots, values))
    assert_samples_follow(got, got.items.tolist(), priorities)


def test_a_priority_that_is_not_finite_counts_as_the_highest():
    init, add, sample, reprioritize = compiled("prioritized", 23, 3)
    state = reprioritize(add(init(), numbers(0, 1, 3)), np.arange(3), np.array([np.nan, np.inf, 2]))
    got = sample(add(state, numbers(1, 1, 3)))
    assert_samples_follow(got, got.items.tolist(), {0: 1, 1: 1, 2: 2, 3: 2, 4: 2, 5: 2})


def test_importance_weights():
    got = jax.jit(replay.importance_weights)(jnp.array([0.1, 0.4, 0.0]), 0.5)
    np.testing.assert_allclose(got, [1, 0.5, 0])
    assert not np.any(jax.jit(replay.importance_weights)(np.zeros(3), 0.0))


def test_any_pytree_comes_back_exactly_under_scan_and_vmap():
    def item(key):
        bits = jax.random.bits(key, (3, 7), jnp.uint8)
        return {
            "flags": bits > 127,
            "rest": (bits, bits[0, 0] > 127, bits[0] / jnp.bfloat16(3), key, None),
        }

    buffer = replay.uniform(jax.eval_shape(item, KEY), 3)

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
    steps = jax.tree.map(lambda x: np.full((2, 4), x), STEP)

    def iterate(state, key):
        state = buffer.add(state, steps)
        got = buffer.sample(key, state, 8, 0.9)
        return buffer.reprioritize(state, got.slots, got.items.reward), got.items

    def run(state, keys):
        return jax.lax.scan(iterate, state, keys)

    state = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(runs + x.shape, x.dtype), jax.eval_shape(buffer.init)
    )
    run = jax.jit(jax.vmap(run, (0, None)) if runs else run, donate_argnums=0)
    # XLA plans its buffers before LLVM optimises, so skipping that changes no figure here.
    lowered = run.lower(state, jax.random.split(KEY, 5))
    program = lowered.compile({"xla_backend_optimization_level": 0})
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
            {"x": np.zeros((1, 2))},
            "items['x'] is float32[1, 2], but this buffer takes int32[1, 2]",
        ),
        ({"x": np.zeros(2, int)}, "with axes [time, env, ...]"),
        ({"y": np.zeros((1, 2), int)}, "The buffer holds items like"),
        ({"x": np.zeros((3, 2), int)}, "3 steps of 2 envs do not fit a capacity of 4"),
    ],
)
def test_items_that_would_not_fit_are_refused(items, message):
    buffer = replay.uniform({"x": 0}, 5, 2)
    with pytest.raises(InputError, match=re.escape(message)):
        jax.eval_shape(lambda: buffer.add(buffer.init(), items))


def test_a_capacity_under_one_window_is_refused():
    with pytest.raises(InputError, match=r"cannot hold 3 steps of 4 envs\. Raise it to 12"):
        replay.n_step(STEP, 11, 4, n=3)


def test_an_n_step_window_stops_where_a_simulator_was_restarted():
    init, add, sample, _ = compiled("n_step", 10, 2, n=3, prioritized=False)
    state = init()
    for reward, first in [(1, True), (2, False), (4, True), (8, False)]:
        obs = np.full((1, 2), reward)
        firsts, ones = np.full((1, 2), first), np.ones((1, 2))
        state = add(
            state, Transition(obs, firsts, obs, ones * reward, ones, obs < 0, obs + 100, ())
        )
    items = sample(state, 0.5).items
    found = set(zip(*(x.tolist() for x in (items.obs, items.reward, items.next_obs)), strict=True))
    assert found == {(1, 2, 102), (2, 2, 102), (4, 8, 108), (8, 8, 108)}


def test_prefetched_batches_lag_by_a_rollout_and_a_replaced_item_keeps_the_highest_priority():
    buffer = replay.n_step(STEP, capacity=3, n=1, prioritized=True)
    host = prefetch.prefetcher(
        lambda: buffer, lambda key, *rest: buffer.sample(key, rest[0], 64, rest[1]), 2, None
    )
    state, request, step = host.init(), host.mailbox().request, jax.jit(host.step)

    def add(state, request, reward):
        steps = jax.tree.map(lambda x: jnp.asarray(x)[None, None], STEP._replace(reward=reward))
        return step(state, request, steps)

    for reward in (0.0, 1.0, 2.0, 3.0):  # The last replaces the first, in slot 0.
        state, batches = add(state, request, reward)
    assert batches.items.reward.shape == (2, 64)
    # These are the priorities of a batch from before that. Slot 1 is replaced now.
    slots = jnp.resize(jnp.arange(3), (2, 64))
    state, batches = add(
        state, request._replace(slots=slots, priorities=jnp.full((2, 64), 0.5)), 4.0
    )
    found = dict(
        zip(
            *(x.ravel().tolist() for x in (batches.items.reward, batches.probabilities)),
            strict=True,
        )
    )
    assert found == pytest.approx({2: 0.2, 3: 0.4, 4: 0.4})


def test_the_size_counts_all_envs_items_up_to_the_capacity():
    buffer = replay.uniform(0, capacity=9, num_envs=2)
    states = [buffer.init()]
    for _ in range(2):
        states.append(buffer.add(states[-1], jnp.zeros((3, 2), int)))
    assert [state.size for state in states] == [0, 6, 8]
    assert jax.tree.map(lambda *xs: jnp.stack(xs), *states).size.tolist() == [0, 6, 8]
