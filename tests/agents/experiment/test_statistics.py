import hypothesis
import numpy as np
import pytest
import scipy.stats
from hypothesis import strategies as st

from shoal.agents.experiment.reporting import statistics

RUNS_BY_TASKS = np.array([[0, 10], [1, 11], [2, 12], [3, 100]], float)


def test_the_aggregates_of_a_small_table():
    got = statistics.aggregates(list(RUNS_BY_TASKS.T))
    np.testing.assert_allclose(got, [6.5, 17.375, 17.375, 1 / 8])


def test_runs_are_resampled_within_their_task():
    right = statistics.interval(statistics.iqm, list(RUNS_BY_TASKS.T), 5000, 0)
    swapped = statistics.interval(statistics.iqm, list(RUNS_BY_TASKS), 5000, 0)
    # The middle half is always two runs of each task, so it cannot fall below (0 + 10) / 2.
    assert right.estimate == swapped.estimate
    assert right.low >= 5 > swapped.low


@hypothesis.given(st.integers(0, 2**16), st.integers(1, 9), st.integers(1, 9))
def test_with_equal_counts_the_iqm_is_scipys_trimmed_mean(seed, runs, tasks):
    scores = np.random.default_rng(seed).standard_cauchy((tasks, runs)) ** 5
    assert statistics.iqm(list(scores)) == pytest.approx(
        scipy.stats.trim_mean(scores.ravel(), 0.25)
    )


def test_a_task_with_more_runs_does_not_weigh_more():
    got = statistics.aggregates([np.zeros(6), np.ones(2)])
    np.testing.assert_allclose(got, 0.5)


def test_the_interval_of_a_mean_agrees_with_the_normal_approximation():
    tasks = list(np.random.default_rng(0).normal([[0], [100]], [[1], [3]], (2, 200)))
    got = statistics.interval(lambda x: statistics.aggregates(x)[1], tasks, 5000, 0)
    error = np.sqrt(sum(x.var() / 200 for x in tasks)) / 2
    np.testing.assert_allclose(
        [got.low, got.high] - got.estimate, [-1.96 * error, 1.96 * error], 0.06
    )
    assert got == statistics.interval(lambda x: statistics.aggregates(x)[1], tasks, 5000, 0)


def test_equal_runs_have_a_point_for_an_interval_and_a_single_run_has_none():
    np.testing.assert_allclose(statistics.interval(statistics.iqm, [np.full(3, 5.0)], 10, 0), 5)
    got = statistics.interval(statistics.iqm, [np.ones(1), np.ones(3)], 10, 0)
    np.testing.assert_allclose(got, [1, np.nan, np.nan])


def test_a_profile_is_the_share_of_runs_strictly_above():
    got = statistics.profile(list(RUNS_BY_TASKS.T), np.array([-1, 2, 11, 100]))
    assert got.tolist() == [1, 5 / 8, 2 / 8, 0]


def test_improvement_counts_ties_as_halves_and_averages_over_tasks():
    x, y = [np.array([1, 3]), np.array([5, 5])], [np.array([1, 2, 4]), np.array([0, 0, 0])]
    assert statistics.improvement(x + y) == pytest.approx((2.5 / 6 + 1) / 2)
