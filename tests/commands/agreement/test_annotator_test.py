from statistics import fmean

import numpy as np
import pytest
from pytest import approx
from scipy.stats import false_discovery_control, ttest_1samp

from harness.commands.agreement.annotator_test import run_alt_test
from harness.metrics.significance import apply_benjamini_yekutieli_correction
from perf.agreement import simulate_winning_rates
from tests.commands.agreement.synthetic_votes import count_votes, make_votes, select_rows_with_multiple_votes


def run_reference_alt_test(votes, predictions, epsilon):
    """Yield (annotator index, p-value, model's advantage probability), from a plain loop and SciPy."""
    for annotator in range(votes.shape[1]):
        wins = []
        for row, prediction in zip(votes.tolist(), predictions.tolist(), strict=True):
            other_votes = [vote for index, vote in enumerate(row) if index != annotator and vote >= 0]
            if row[annotator] >= 0:
                annotator_score, model_score = (
                    other_votes.count(row[annotator]),
                    other_votes.count(prediction),
                )
                wins.append((int(annotator_score >= model_score), int(model_score >= annotator_score)))
        if len(wins) >= 30:
            differences = [annotator_win - model_win for annotator_win, model_win in wins]
            p_value = ttest_1samp(differences, epsilon, alternative="less").pvalue
            yield annotator, p_value, fmean(model_win for _, model_win in wins)


@pytest.mark.parametrize("seed", range(10))
def test_alt_test_matches_reference_implementation(seed):
    votes, rng, epsilon = make_votes(seed, 150), np.random.default_rng(seed), 0.1 + seed % 2 / 10
    if votes.shape[1] > 3:
        votes[25:, 0] = -1  # This annotator has too few rows to be tested.
        votes = select_rows_with_multiple_votes(votes)
    counts = count_votes(votes)
    is_random = rng.random(len(votes)) < seed / 15
    predictions = np.where(is_random, rng.integers(-1, 3, len(votes)), counts.argmax(1))

    statistics = run_alt_test(votes, counts, predictions, epsilon)

    annotators, p_values, advantages = zip(*run_reference_alt_test(votes, predictions, epsilon), strict=True)
    adjusted_p_values = false_discovery_control(p_values, method="by")
    comparisons = statistics.comparisons
    assert tuple(comparison.annotator_index for comparison in comparisons) == annotators
    assert [comparison.p_value for comparison in comparisons] == approx(p_values)
    assert [comparison.adjusted_p_value for comparison in comparisons] == approx(adjusted_p_values.tolist())
    assert statistics.winning_rate == approx(fmean(adjusted_p_values <= 0.05))
    assert statistics.advantage_probability == approx(fmean(advantages))


def test_clustering_controls_the_type_i_error_rate():
    unclustered_rate, clustered_rate = simulate_winning_rates(rows=1000, groups=50, error_rate=0.1, draws=300)
    assert unclustered_rate > 0.15
    assert clustered_rate < 0.1


def test_clustered_alt_test_keeps_its_power():
    _, power = simulate_winning_rates(rows=1000, groups=50, error_rate=0.05, draws=100)
    assert power > 0.9


def test_benjamini_yekutieli_correction_handles_ties_and_extremes():
    p_values = [0.0, 1.0, 0.01, 0.01, 0.011, 0.4]
    expected = false_discovery_control(p_values, method="by").tolist()
    assert apply_benjamini_yekutieli_correction(p_values) == approx(expected)


@pytest.mark.parametrize(
    ("prediction", "epsilon", "p_value"), [(0, 0.1, 0), (0, 0, 1), (1, 0.2, 1), (-1, 0.2, 1)]
)
def test_zero_variance_gives_a_p_value_of_zero_or_one(prediction, epsilon, p_value):
    votes = np.zeros((30, 3), dtype=int)
    counts = count_votes(votes, choice_count=1 + (prediction > 0))
    statistics = run_alt_test(votes, counts, np.full(30, prediction), epsilon)
    assert [comparison.p_value for comparison in statistics.comparisons] == [p_value] * 3
    assert statistics.is_passing == (p_value == 0)


@pytest.mark.parametrize(("prediction", "epsilon"), [(0, 0.1), (0, 0), (1, 0.2), (-1, 0.2)])
def test_alt_test_needs_thirty_rows(prediction, epsilon):
    votes = np.zeros((29, 3), dtype=int)
    assert run_alt_test(votes, count_votes(votes), np.full(29, prediction), epsilon) is None
