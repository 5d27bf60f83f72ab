import itertools

import numpy as np
import pytest

from shoal.agents.experiment.reporting import statistics
from shoal.agents.experiment.studies import selection


def test_a_diverged_run_loses_a_task_and_a_tie_goes_to_the_quicker_learner():
    scores = np.array([[900, 900, -np.inf], [500, 500, 500], [500, 500, 500], [499, 500, 500]])
    areas = np.array([[9.0] * 3, [1.0] * 3, [2.0] * 3, [9.0] * 3])
    assert selection.best_for_task(scores, areas) == 2


def test_one_setting_for_all_is_not_chosen_by_the_task_with_the_largest_scores():
    # The ranks are 3 + 1 + 1, 2 + 3 + 2 and 1 + 2 + 3. By the mean score, the first would win.
    tasks = [np.array(x, float)[:, None] for x in ([9000, 10, 0], [0, 2, 1], [0, 1, 2])]
    assert selection.best_for_all(tasks, tasks) == 1
    tasks[0][1] = -np.inf  # Now they are 5, 6 and 7.
    assert selection.best_for_all(tasks, tasks) == 2
    level = [np.zeros((3, 1))] * 3
    assert selection.best_for_all(level, tasks) == 2


def test_percentiles_are_over_all_agents_and_count_diverged_runs_as_the_lowest():
    first, second = np.arange(10.0, 20).reshape(5, 2), np.arange(20.0, 31)[:, None]
    low, high = selection.by_percentiles([first, second], 0)  # They are 11 and 29.
    np.testing.assert_allclose([low[0, 0], low[0, 1], high[-1, 0]], [-1 / 18, 0, 19 / 18])
    (rare,) = selection.by_percentiles([np.array([[-np.inf, *[2.0] * 98, 6.0]])], 2)
    assert [rare[0, 0], rare[0, 1], rare[0, -1]] == [0, 0, 1]
    assert not selection.by_percentiles([np.full((2, 2), -np.inf)], np.inf)[0].any()
    for lowest in (0, 5):
        perfect_and_broken = [np.full((1, 2), 5.0), np.full((1, 2), -np.inf)]
        assert [x.mean() for x in selection.by_percentiles(perfect_and_broken, lowest)] == [1, 0]


def test_sensitivity_is_what_the_best_single_candidate_loses():
    means = np.array([[1.0, 0.0], [0.6, 0.6], [np.nan, 0.8]])
    assert selection.sensitivity(means) == pytest.approx((0.9, 0.3))


def test_the_score_by_budget_is_the_mean_over_every_set_of_that_many_candidates():
    scores = np.random.default_rng(0).integers(0, 3, (5, 3)).astype(float)  # It has ties.

    def expected(judged, scored, size):
        sets = map(list, itertools.combinations(range(5), size))
        return np.mean([scored[s][judged[s] == judged[s].max()].mean() for s in sets])

    means, others = scores.mean(1), scores.sum(1, keepdims=True) - scores
    for size, found in enumerate(zip(*selection.by_budget(scores), strict=True), start=1):
        left_out = np.mean([expected(others[:, i], scores[:, i], size) for i in range(3)])
        assert found == pytest.approx((left_out, expected(means, means, size)))


def test_tuning_on_pure_noise_is_expected_to_gain_nothing():
    noise = np.random.default_rng(0).normal(size=(150, 8, 3))
    estimate, optimistic = np.mean([selection.by_budget(x) for x in noise], axis=0)
    assert abs(estimate).max() < 0.15
    assert optimistic[-1] == pytest.approx(1.4236 / 3**0.5, abs=0.1)  # The best of eight normals.
    assert np.isnan(selection.by_budget(noise[0, :, :1])[0]).all()


@pytest.mark.parametrize("correlation", [0, 0.9])
def test_the_interval_of_a_paired_difference_covers_the_true_one(correlation):
    rng, shape = np.random.default_rng(0), (2, 200, 10)
    shared = correlation**0.5 * rng.normal(size=shape[1:])
    scores = shared + (1 - correlation) ** 0.5 * rng.normal(size=shape) + [[[0.5]], [[0.0]]]
    estimate, low, high = statistics.interval(statistics.difference, [scores], 200, 0, True)
    assert estimate.mean() == pytest.approx(0.5, abs=0.1)
    assert np.mean((low <= 0.5) & (high >= 0.5)) >= 0.93
    assert (np.mean(high - low) < 1.5) == bool(correlation)  # Pairing has used the correlation.
