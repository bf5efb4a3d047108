"""Test the coverage of accuracy intervals in simulation, and Student's quantile against SciPy."""

import numpy as np
import pytest
from scipy import stats

from lmppl.metrics.choice_accuracy import compute_accuracy_difference, compute_accuracy_interval
from lmppl.metrics.confidence_intervals import BootstrapSample, compute_macro_average
from lmppl.metrics.statistics import SufficientStats
from lmppl.metrics.student_t import compute_t_quantile

TRIAL_COUNT = 400


def create_sample(is_correct):
    records = SufficientStats(choice_records=np.ones(len(is_correct)), correct_choices=is_correct)
    indices = np.arange(len(is_correct))
    sample = BootstrapSample()
    sample.add_documents(records, indices)
    sample.add_blocks(records, 40 * indices)
    return sample


@pytest.mark.parametrize(
    ("record_count", "accuracy", "other_accuracy", "topic_count"),
    [
        (10, 0.5, 0.7, None),
        (30, 0.95, 0.9, None),
        (100, 0.25, 0.25, None),
        (1000, 0.994, 0.997, None),
        (3000, 0.6, 0.62, None),
        (2000, 0.6, 0.65, 30),
    ],
)
def test_intervals_cover_the_true_accuracy_and_difference(
    record_count, accuracy, other_accuracy, topic_count
):
    """With `topic_count`, adjacent records share a topic, whose difficulty differs for each model."""
    rng, covered_counts = np.random.default_rng(record_count), np.zeros(2)
    for _ in range(TRIAL_COUNT):
        draws = np.tile(rng.random(record_count), (2, 1))
        draws[1] = np.where(rng.random(record_count) < 0.3, rng.random(record_count), draws[1])
        if topic_count:
            draws += rng.uniform(-0.3, 0.3, (2, topic_count))[
                :, np.sort(rng.integers(topic_count, size=record_count))
            ]
        base, other = create_sample(draws[0] < accuracy), create_sample(draws[1] < other_accuracy)
        low, high = compute_accuracy_interval(base, "choice_accuracy")
        _, (difference_low, difference_high) = compute_accuracy_difference(base, other, "choice_accuracy")
        assert 0 <= low < high <= 1
        covered_counts += (
            low <= accuracy <= high,
            difference_low <= other_accuracy - accuracy <= difference_high,
        )
    assert min(covered_counts) / TRIAL_COUNT >= 0.93


def test_an_interval_of_independent_records_is_close_to_the_binomial_one():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(100):
        is_correct = rng.random(1000) < 0.3
        expected = stats.binomtest(is_correct.sum(), 1000).proportion_ci(method="wilson")
        ratios.append(
            np.ptp(compute_accuracy_interval(create_sample(is_correct), "choice_accuracy")) / np.ptp(expected)
        )
    assert 1 <= min(ratios) <= np.median(ratios) <= 4 / 3


@pytest.mark.parametrize("degrees_of_freedom", [1, 1.01, 1.5, 2, 3.7, 7, 30, 511, 60_000])
def test_t_quantile_matches_scipy(degrees_of_freedom):
    assert compute_t_quantile(degrees_of_freedom) == pytest.approx(
        stats.t.ppf(0.975, degrees_of_freedom), rel=1e-8
    )


def test_the_macro_average_of_one_small_group_has_students_interval():
    losses, sample = np.array([2.0, 3.0, 5.0]), BootstrapSample()
    sample.add_documents(SufficientStats(nats=losses, tokens=np.ones(3), num_bytes=np.ones(3)), np.arange(3))
    _, interval = compute_macro_average([[(1, sample)]], "tokens")
    assert interval == pytest.approx(stats.ttest_1samp(losses, 0).confidence_interval())
