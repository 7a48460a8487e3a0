"""Paired significance tests, checked against SciPy's exact tests, and Holm's correction."""

import numpy as np
import pytest
from scipy import stats

from harness.metrics.significance import apply_holm_correction
from tests.metrics.estimation import (
    compute_accuracy_difference,
    compute_difference_distribution,
    simulate_three_class_predictions,
)


@pytest.mark.parametrize("sample_count", [80, 2000])
def test_accuracy_p_value_approximates_the_exact_mcnemar_test(sample_count):
    discordant_counts = [(4, 0), (5, 0), (6, 0), (7, 1), (9, 1), (12, 4), (15, 5), (30, 18), (50, 30)]
    for fixed_count, regressed_count in discordant_counts:
        expected = stats.binomtest(fixed_count, fixed_count + regressed_count).pvalue
        p_value = compute_accuracy_difference(sample_count, fixed_count, regressed_count).compute_p_value()
        assert p_value == pytest.approx(expected, abs=0.012)
        assert (p_value < 0.05) == (expected < 0.05)


def test_p_value_is_resolved_below_one_in_a_million():
    assert 0 < compute_accuracy_difference(2000, 90, 30).compute_p_value() < 1e-6


@pytest.mark.parametrize("metric", ["macro_f1", "f1:c2"])
@pytest.mark.parametrize("rare_count", [1, 2, 3, 4, 5, 6, 9])
def test_difference_on_a_rare_label_agrees_with_the_sign_test(rare_count, metric):
    gold = np.array([2] * rare_count + [0, 1] * 100)
    p_value = compute_difference_distribution(gold, gold % 2, gold, metric, 3).compute_p_value()
    expected = stats.binomtest(0, rare_count).pvalue
    assert p_value > 0.9 * expected
    assert (p_value < 0.05) == (expected < 0.05)


@pytest.mark.parametrize("seed", range(3))
def test_macro_f1_p_value_approximates_a_monte_carlo_permutation_test(seed):
    gold, before, _ = simulate_three_class_predictions(seed, 300)
    rng = np.random.default_rng(seed + 10)
    is_replaced = rng.random(300) < 0.2
    replacements = np.where(rng.random(300) < 0.65, gold, rng.integers(3, size=300))
    after = np.where(is_replaced, replacements, before)

    def compute_macro_f1(predicted, axis):
        f1_scores = []
        for label in range(3):
            true_positives = ((predicted == label) & (gold == label)).sum(axis)
            f1_scores.append(2 * true_positives / ((predicted == label).sum(axis) + (gold == label).sum()))
        return np.mean(f1_scores, axis=0)

    def compute_difference(first, second, axis):
        return compute_macro_f1(second, axis) - compute_macro_f1(first, axis)

    expected = stats.permutation_test(
        (before, after), compute_difference, permutation_type="samples", random_state=0
    ).pvalue
    p_value = compute_difference_distribution(gold, before, after, "macro_f1", 3).compute_p_value()
    assert p_value == pytest.approx(expected, rel=0.35, abs=0.01)


def test_holm_correction_adjusts_p_values_in_their_original_order():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.5]) == pytest.approx([0.09, 0.04, 0.09, 0.5])


def test_holm_correction_accepts_an_empty_family():
    assert apply_holm_correction([]) == []
