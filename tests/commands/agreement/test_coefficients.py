from itertools import combinations, permutations
from statistics import fmean

import numpy as np
import pytest
from pytest import approx
from sklearn.metrics import cohen_kappa_score
from statsmodels.stats.inter_rater import fleiss_kappa

from harness.commands.agreement.coefficients import (
    compute_agreement_with_others,
    compute_alpha_confidence_interval,
    compute_fleiss_kappa,
    compute_krippendorff_alpha,
    compute_leave_one_out_alphas,
    compute_pairwise_agreements,
)
from tests.commands.agreement.synthetic_votes import (
    count_votes,
    make_votes,
    select_rows_with_multiple_votes,
    simulate_votes,
)


def compute_reference_alpha(votes):
    """Return Krippendorff's alpha from its definition, by enumerating all pairs of votes."""
    rows = [[vote for vote in row if vote >= 0] for row in votes.tolist()]
    all_votes = [vote for row in rows for vote in row]
    disagreement = sum((a != b) / (len(row) - 1) for row in rows for a, b in permutations(row, 2))
    expected_disagreement = fmean(a != b for a, b in permutations(all_votes, 2))
    return 1 - disagreement / len(all_votes) / expected_disagreement


@pytest.mark.parametrize("seed", range(8))
def test_alpha_matches_its_definition(seed):
    votes = make_votes(seed)
    assert compute_krippendorff_alpha(count_votes(votes)) == approx(compute_reference_alpha(votes))


@pytest.mark.parametrize("seed", range(8))
def test_leave_one_out_alpha_is_alpha_without_the_annotator(seed):
    votes = make_votes(seed)
    other_votes = select_rows_with_multiple_votes(votes[:, 1:])
    expected = approx(compute_reference_alpha(other_votes)) if len(other_votes) else None
    assert compute_leave_one_out_alphas(votes, count_votes(votes))[0] == expected


@pytest.mark.parametrize("seed", range(8))
def test_alpha_interval_contains_the_estimate(seed):
    counts = count_votes(make_votes(seed))
    low, high = compute_alpha_confidence_interval(counts)
    assert -1 <= low < compute_krippendorff_alpha(counts) < high <= 1


@pytest.mark.parametrize("seed", range(8))
def test_alpha_interval_ignores_order_and_rows_without_two_votes(seed):
    counts = count_votes(make_votes(seed))
    equivalent_counts = np.vstack([counts[::-1, ::-1], np.eye(3), np.zeros((1, 3))])
    expected = compute_alpha_confidence_interval(counts)
    assert compute_alpha_confidence_interval(equivalent_counts) == approx(expected)


@pytest.mark.parametrize(
    ("row_count", "annotator_count", "prevalence", "alpha", "group_count"),
    [
        (20, 2, 0.5, 0.5, 0),
        (100, 3, 0.5, 0.98, 0),
        (100, 10, 0.01, 0.05, 0),
        (500, 3, 0.02, 0.4, 0),
        (600, 3, 0.5, 0.3, 20),
    ],
)
def test_alpha_interval_has_near_nominal_coverage(row_count, annotator_count, prevalence, alpha, group_count):
    rng, is_covered = np.random.default_rng(0), []
    group_indices = np.arange(row_count) % group_count if group_count else None
    for _ in range(120):
        reliability = alpha**0.5
        if group_count:  # In each group, the votes are either all correct or all random.
            reliability = (rng.random((group_count, 1)) < alpha)[group_indices]
        votes = simulate_votes(rng, row_count, annotator_count, [1 - prevalence, prevalence], reliability)
        if interval := compute_alpha_confidence_interval(count_votes(votes), group_indices):
            is_covered.append(interval[0] <= alpha <= interval[1])
    assert fmean(is_covered) >= 0.9


@pytest.mark.parametrize("seed", range(4))
def test_pairwise_cohen_kappa_matches_scikit_learn(seed):
    votes = make_votes(seed)
    pairs = compute_pairwise_agreements(votes)
    assert list(pairs) == list(combinations(range(votes.shape[1]), 2))
    for (a, b), agreement in pairs.items():
        shared_rows = votes[(votes[:, [a, b]] >= 0).all(axis=1)]
        assert agreement.row_count == len(shared_rows)
        assert agreement.cohen_kappa == approx(cohen_kappa_score(shared_rows[:, a], shared_rows[:, b]))


@pytest.mark.parametrize("seed", range(4))
def test_kappa_with_other_annotators_matches_scikit_learn(seed):
    votes = make_votes(seed)
    rows = [[vote for vote in row if vote >= 0] for row in votes.tolist() if row[0] >= 0]
    weighted_pairs = [(row[0], other_vote, 1 / (len(row) - 1)) for row in rows for other_vote in row[1:]]
    annotator_votes, other_votes, weights = zip(*weighted_pairs, strict=True)
    expected = cohen_kappa_score(annotator_votes, other_votes, sample_weight=weights)
    assert compute_agreement_with_others(votes[:, 0], count_votes(votes)).cohen_kappa == approx(expected)


def test_fleiss_kappa_matches_statsmodels():
    counts = count_votes(simulate_votes(np.random.default_rng(0), 80, 4, [0.5, 0.3, 0.2], 0.7))
    assert compute_fleiss_kappa(counts) == approx(fleiss_kappa(counts))


def test_fleiss_kappa_weights_rows_equally():
    # The rows have agreements of 1 and 1/3, and the mean fractions of the choices are 3/4 and 1/4.
    assert compute_fleiss_kappa(np.array([[2.0, 0], [2, 2]])) == approx((2 / 3 - 5 / 8) / (1 - 5 / 8))


@pytest.mark.parametrize("counts", [np.zeros((0, 2)), np.array([[3.0, 0], [2, 0]])])
def test_coefficients_are_undefined_without_two_distinct_choices(counts):
    assert compute_krippendorff_alpha(counts) is None
    assert compute_alpha_confidence_interval(counts) is None
    assert compute_fleiss_kappa(counts) is None
