"""Jackknife confidence intervals and power analysis, checked against SciPy and simulation."""

import numpy as np
import pytest
from scipy import stats

from harness.core.config import METRIC_NAMES
from harness.metrics.confidence_intervals import average_independent_distributions
from harness.metrics.estimates import PairingKey, average_over_repeats
from harness.metrics.sampling_design import SamplingDesign
from harness.metrics.significance import PairedPermutationTest
from tests.metrics.estimation import (
    compute_accuracy_difference,
    compute_score_distribution,
    estimate_metric,
    flip_labels,
    simulate_three_class_predictions,
)

ACCURACIES_A = [0.7, 0.75, 0.8]
ACCURACIES_B = [0.74, 0.8, 0.86]


def compute_interval(*arguments):
    return compute_score_distribution(*arguments).compute_confidence_interval(0, 1)


@pytest.mark.parametrize("metric", [*METRIC_NAMES, "f1:c0"])
def test_standard_error_matches_the_variation_between_test_sets(metric):
    distributions = []
    for seed in range(150):
        gold, predicted, probabilities = simulate_three_class_predictions(seed, 1000)
        distributions.append(compute_score_distribution(gold, predicted, metric, 3, probabilities))
    standard_error = np.sqrt(np.mean([distribution.variance for distribution in distributions]))
    expected = np.std([distribution.value for distribution in distributions], ddof=1)
    assert standard_error == pytest.approx(expected, rel=0.15)


@pytest.mark.parametrize(
    ("correct_count", "sample_count"), [(0, 3), (6, 8), (0, 20), (20, 20), (47, 50), (700, 900)]
)
def test_accuracy_interval_approximates_the_clopper_pearson_interval(correct_count, sample_count):
    gold = np.arange(sample_count) % 2
    expected = tuple(stats.binomtest(correct_count, sample_count).proportion_ci())
    interval = compute_interval(gold, flip_labels(gold, slice(correct_count, None)))
    assert interval == pytest.approx(expected, abs=0.5 / sample_count + 0.01)


def test_interval_has_positive_width_if_every_prediction_is_incorrect():
    gold = np.arange(30) % 2
    low, high = compute_interval(gold, 1 - gold, "macro_f1")
    assert low == 0
    assert 0.08 < high < 0.2


def test_interval_has_positive_width_if_every_prediction_is_correct():
    gold = np.arange(30) % 2
    low, high = compute_interval(gold, gold, "macro_f1")
    assert 0.8 < low < 0.92
    assert high == 1


def test_upper_bound_is_below_one_if_a_single_sample_label_is_misclassified():
    gold = np.array([0] * 25 + [1] * 24 + [2])
    _, high = compute_interval(gold, np.minimum(gold, 1), "macro_f1", 3)
    assert high < 1


def test_single_sample_has_a_wide_interval():
    low, high = compute_interval([0], [0], "macro_f1")
    assert low < 0.5
    assert high == 1


def test_interval_excludes_zero_exactly_when_the_p_value_is_significant():
    for fixed_count in range(20):
        difference = compute_accuracy_difference(60, fixed_count, 5)
        low, high = difference.compute_confidence_interval(-1, 1)
        assert (difference.compute_p_value() < 0.05) == (low > 0 or high < 0)


def test_equal_sized_groups_give_the_t_interval_of_the_group_means():
    rng = np.random.default_rng(0)
    group_indices, gold = np.arange(12_000) // 1000, np.arange(12_000) % 2
    is_correct = rng.random(12_000) < rng.uniform(0.4, 0.9, 12)[group_indices]
    estimate = estimate_metric(gold, flip_labels(gold, ~is_correct))
    distribution = SamplingDesign(group_indices).compute_score_distribution(estimate)
    expected = stats.ttest_1samp(is_correct.reshape(12, -1).mean(axis=1), 0).confidence_interval()
    assert distribution.compute_confidence_interval(0, 1) == pytest.approx(expected, abs=0.001)


def average_over_seeds(accuracies, seed_set):
    """Return the mean of runs on so many samples that their sampling variance is negligible."""
    gold = np.arange(100_000) % 2
    estimates = [
        estimate_metric(gold, flip_labels(gold, slice(round(100_000 * accuracy), None)))
        for accuracy in accuracies
    ]
    return average_over_repeats(estimates, PairingKey(seed_set))


@pytest.fixture(scope="module")
def mean_of_a():
    return average_over_seeds(ACCURACIES_A, "first seeds")


def compute_p_value(before, after):
    distribution = SamplingDesign().compute_difference_distribution(before, after, PairedPermutationTest())
    return distribution.compute_p_value()


def test_mean_over_seeds_has_the_one_sample_t_interval(mean_of_a):
    interval = SamplingDesign().compute_score_distribution(mean_of_a).compute_confidence_interval(0, 1)
    assert interval == pytest.approx(stats.ttest_1samp(ACCURACIES_A, 0).confidence_interval(), abs=0.002)


def test_shared_seeds_give_the_paired_t_test(mean_of_a):
    p_value = compute_p_value(mean_of_a, average_over_seeds(ACCURACIES_B, "first seeds"))
    assert p_value == pytest.approx(stats.ttest_rel(ACCURACIES_A, ACCURACIES_B).pvalue, rel=0.15)


def test_different_seeds_give_the_welch_t_test(mean_of_a):
    p_value = compute_p_value(mean_of_a, average_over_seeds(ACCURACIES_B, "other seeds"))
    expected = stats.ttest_ind(ACCURACIES_A, ACCURACIES_B, equal_var=False).pvalue
    assert p_value == pytest.approx(expected, rel=0.02)


def test_mean_over_benchmarks_has_the_wilson_interval_of_the_pooled_samples():
    gold = np.arange(3000) % 2
    predicted = flip_labels(gold, slice(None, None, 5))
    distributions = [
        compute_score_distribution(gold[start : start + 1000], predicted[start : start + 1000])
        for start in (0, 1000, 2000)
    ]
    interval = average_independent_distributions(distributions).compute_confidence_interval(0, 1)
    assert interval == pytest.approx(stats.binomtest(2400, 3000).proportion_ci(0.95, "wilson"), abs=0.001)


def test_mean_of_zero_variance_estimates_has_a_zero_width_interval():
    labels = np.zeros(5, dtype=int)
    distribution = compute_score_distribution(labels, labels, "mcc")
    assert distribution.variance == 0
    mean = average_independent_distributions([distribution, distribution])
    assert mean.compute_confidence_interval(-1, 1) == (0, 0)


def simulate_mcnemar_power(sample_count, fixed_probability, regressed_probability):
    probabilities = [fixed_probability, regressed_probability, 1 - fixed_probability - regressed_probability]
    counts = np.random.default_rng(0).multinomial(sample_count, probabilities, 4000)
    p_values = 2 * stats.binom.sf(counts[:, 0] - 1, counts[:, :2].sum(axis=1), 0.5)
    return np.mean(p_values < 0.05)


def test_minimum_detectable_effect_has_80_percent_power():
    half_effect = compute_accuracy_difference(1000, 60, 45).compute_minimum_detectable_effect() / 2
    power = simulate_mcnemar_power(1000, 0.0525 + half_effect, 0.0525 - half_effect)
    assert power == pytest.approx(0.8, abs=0.03)


def test_required_sample_size_has_80_percent_power():
    factor = compute_accuracy_difference(1000, 60, 45).compute_required_sample_size_factor()
    assert simulate_mcnemar_power(round(1000 * factor), 0.06, 0.045) == pytest.approx(0.8, abs=0.03)


def test_zero_difference_has_no_required_sample_size():
    assert compute_accuracy_difference(1000, 50, 50).compute_required_sample_size_factor() is None
