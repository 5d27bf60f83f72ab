from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from shoal.blocks import schedules
from shoal.blocks.errors import InputError


def budget(steps, num_envs, unroll_length):
    return schedules.budget(steps, SimpleNamespace(num_envs=num_envs, unroll_length=unroll_length))


def test_the_budget_is_rounded_down():
    assert budget(100, 4, 8).steps == 96
    with pytest.raises(InputError, match="less than one iteration"):
        budget(20, 4, 8)


def test_steps_do_not_overflow():
    long = budget(2**32, 2**15, 2**15)
    assert long.steps == 4_294_967_296
    assert long.next_due(0, 3_221_225_472) == 3
    assert schedules.linear(long.clock(3).progress, 1.0) == 0.25


def test_a_period_is_exact_where_a_float_would_round():
    long = schedules.Budget(2**31 - 1, 2**30)
    assert long.next_due(0, 2**60 + 1) == 2**30 + 1


def test_a_linear_schedule_counts_iterations():
    clocks = budget(128, 4, 8).clock(np.arange(4))
    np.testing.assert_allclose(schedules.linear(clocks.progress, 1.0), [1, 0.75, 0.5, 0.25])


@pytest.mark.parametrize("decay", schedules.DECAYS.values())
def test_the_last_iteration_of_a_long_run_still_learns(decay):
    assert decay(budget(2**31 - 1, 1, 1).clock(2**31 - 2).progress, 1.0) > 0


def test_a_period_fires_on_the_iteration_that_crosses_it():
    run, done, fired = budget(40, 4, 1), 0, []
    while done < run.iterations:
        done = run.next_due(done, 10)
        fired.append(4 * done)
    assert fired == [12, 20, 32, 40]


@pytest.mark.parametrize(("name", "share"), [("constant", 1), ("linear", 2 / 3), ("cosine", 0.75)])
def test_the_starting_value_may_be_traced_and_batched(name, share):
    decay = jax.jit(jax.vmap(schedules.DECAYS[name], (None, 0)))
    np.testing.assert_allclose(decay(1 / 3, jnp.array([1.0, 4.0])), [share, 4 * share], rtol=1e-6)


def test_a_period_fires_at_the_same_steps_on_the_device():
    shape = SimpleNamespace(num_envs=4, unroll_length=1)
    due = schedules.crosses(schedules.Budget(10, 4).clock(np.arange(10)), shape, 10)
    assert (4 * (np.flatnonzero(due) + 1)).tolist() == [12, 20, 32, 40]


@pytest.mark.parametrize("period", [1, 4096, 100_003, 2**31 - 1])
def test_a_period_holds_beyond_32_bits_of_steps(period):
    shape, iterations = (
        SimpleNamespace(num_envs=1000, unroll_length=33),
        range(2**31 - 70_000, 2**31 - 1),
    )
    got = schedules.crosses(
        schedules.Budget(2**31 - 1, 33_000).clock(np.array(iterations)), shape, period
    )
    assert got.tolist() == [(i + 1) * 33_000 // period > i * 33_000 // period for i in iterations]


def test_a_budget_must_outlast_the_warm_up():
    shape = SimpleNamespace(num_envs=4, unroll_length=1, warmup_steps=10)
    assert schedules.budget(16, shape).iterations == 4
    with pytest.raises(InputError, match="Lower warmup_steps, or raise steps to 16"):
        schedules.budget(15, shape)
