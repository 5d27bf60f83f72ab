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
    right = statistics.interval(statistics.iqm, list(RUNS_BY_TASKS.T), 5000, 0, expand=False)
    swapped = statistics.interval(statistics.iqm, list(RUNS_BY_TASKS), 5000, 0, expand=False)
    # The middle half is always two runs of each task, so it cannot fall below (0 + 10) / 2.
    assert right[0] == swapped[0]
    assert right[1] >= 5 > swapped[1]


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
    got = statistics.interval(lambda x: statistics.aggregates(x)[1], tasks, 5000, 0, True)
    error = np.sqrt(sum(x.var() / 200 for x in tasks)) / 2
    np.testing.assert_allclose(got[1:] - got[0], [-1.96 * error, 1.96 * error], 0.06)


def test_the_seed_decides_the_interval():
    tasks = [np.random.default_rng(0).normal(size=20)]
    first, again, other = (
        statistics.interval(statistics.iqm, tasks, 50, s, True) for s in (0, 0, 1)
    )
    assert first.tolist() == again.tolist() != other.tolist()


@pytest.mark.parametrize("runs", [[1, 4], [1, 2, 3], [0, 2, 3, 4, 6]])
def test_the_interval_of_a_mean_of_few_runs_is_students(runs):
    got = statistics.interval(
        lambda x: x[0].mean(axis=-1), [np.array(runs, float)], 20_000, 0, True
    )
    students = scipy.stats.ttest_1samp(runs, 0).confidence_interval()
    np.testing.assert_allclose(abs(got[1:] - got[0]), (students.high - students.low) / 2, rtol=0.1)


@pytest.mark.parametrize(("tasks", "runs"), [(1, 3), (1, 8), (5, 3)])
def test_intervals_cover_the_truth_where_percentiles_do_not(tasks, runs):
    def covered(expand):
        _, low, high = statistics.interval(statistics.iqm, scores, 200, 0, expand)
        return np.mean((low < 0) & (high > 0))

    # In 1,000 experiments, whose tasks differ in spread. By symmetry the true IQM is 0.
    rng = np.random.default_rng(0)
    scores = [rng.normal(0, 1 + task, (1000, runs)) for task in range(tasks)]
    assert covered(False) < 0.93 < covered(True) < 0.99


def test_with_many_runs_the_interval_is_the_percentile_one():
    tasks = list(np.random.default_rng(0).lognormal(size=(4, 100)))
    wide, plain = (
        statistics.interval(statistics.iqm, tasks, 5000, 0, expand) for expand in (True, False)
    )
    np.testing.assert_allclose(wide, plain, atol=0.05 * (plain[2] - plain[1]))


def test_three_wins_of_three_are_no_certainty():
    tasks = [np.array([4.0, 5, 6]), np.array([1.0, 2, 3])]
    got = statistics.interval(statistics.improvement, tasks, 100, 0, True, trials=3)
    np.testing.assert_allclose(got, [1, *scipy.stats.binomtest(3, 3).proportion_ci()])


def test_neither_equal_runs_nor_a_single_run_have_an_interval():
    got = statistics.interval(statistics.iqm, [np.full(3, 0.1)], 10, 0, True)
    np.testing.assert_allclose(got, [0.1, np.nan, np.nan])
    got = statistics.interval(statistics.iqm, [np.ones(1), np.ones(3)], 10, 0, True)
    np.testing.assert_allclose(got, [1, np.nan, np.nan])


def test_a_profile_is_the_share_of_runs_strictly_above():
    got = statistics.profile(list(RUNS_BY_TASKS.T), np.array([-1, 2, 11, 100]))
    assert got.tolist() == [1, 5 / 8, 2 / 8, 0]


def test_improvement_counts_ties_as_halves_and_averages_over_tasks():
    x, y = [np.array([1, 3]), np.array([5, 5])], [np.array([1, 2, 4]), np.array([0, 0, 0])]
    assert statistics.improvement(x + y) == pytest.approx((2.5 / 6 + 1) / 2)
