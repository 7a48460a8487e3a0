"""Single-label metrics, checked against scikit-learn."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sklearn_metrics

from harness.metrics.classification import (
    INVALID_PREDICTION,
    compute_single_label_confusion_counts,
    compute_single_label_confusion_matrix,
)
from tests.metrics.estimation import estimate_metric, simulate_three_class_predictions

SKLEARN_METRICS = {
    "macro_f1": partial(sklearn_metrics.f1_score, labels=[0, 1, 2], average="macro"),
    "micro_f1": partial(sklearn_metrics.f1_score, labels=[0, 1, 2], average="micro"),
    "weighted_f1": partial(sklearn_metrics.f1_score, labels=[0, 1, 2], average="weighted"),
    "accuracy": sklearn_metrics.accuracy_score,
    "mcc": sklearn_metrics.matthews_corrcoef,
    "f1:c0": partial(sklearn_metrics.f1_score, labels=[0], average="macro"),
}
POLICIES = st.sampled_from(["error", "miss"])


@st.composite
def generate_predictions(draw, min_prediction=0, class_count=None):
    """Return the gold labels, the predicted labels and the number of classes."""
    class_count = class_count or draw(st.integers(2, 5))
    pair = st.tuples(st.integers(0, class_count - 1), st.integers(min_prediction, class_count - 1))
    gold, predicted = np.array(draw(st.lists(pair, min_size=1, max_size=40))).T
    return gold, predicted, class_count


def assert_matches_sklearn(counts, gold, predicted):
    labels = sorted({*gold})
    averages = {"macro": counts.compute_macro_average, "weighted": counts.compute_weighted_average}
    for name, average in averages.items():
        expected = sklearn_metrics.precision_recall_fscore_support(
            gold, predicted, labels=labels, average=name, zero_division=0
        )
        scores = [average(counts.precision), average(counts.recall), average(counts.f1)]
        assert scores == pytest.approx(expected[:3])
    expected_f1 = sklearn_metrics.f1_score(gold, predicted, labels=labels, average=None, zero_division=0)
    assert counts.f1[labels] == pytest.approx(expected_f1)
    assert counts.accuracy == pytest.approx(sklearn_metrics.accuracy_score(gold, predicted))


@given(generate_predictions(), POLICIES)
def test_scores_of_valid_predictions_match_sklearn(case, policy):
    gold, predicted, _ = case
    assert_matches_sklearn(compute_single_label_confusion_counts(*case, policy), gold, predicted)


@given(generate_predictions(), POLICIES)
def test_perfect_predictions_have_a_macro_f1_of_one(case, policy):
    gold, _, class_count = case
    assert compute_single_label_confusion_counts(gold, gold, class_count, policy).macro_f1 == 1


@given(generate_predictions(INVALID_PREDICTION))
def test_miss_policy_matches_sklearn_with_explicit_labels(case):
    gold, predicted, _ = case
    assert_matches_sklearn(compute_single_label_confusion_counts(*case, "miss"), gold, predicted)


@given(generate_predictions(INVALID_PREDICTION))
def test_confusion_matrix_counts_invalid_responses_in_its_last_column(case):
    gold, predicted, class_count = case
    labels = [*range(class_count), INVALID_PREDICTION]
    expected = sklearn_metrics.confusion_matrix(gold, predicted, labels=labels)[:-1]
    assert (compute_single_label_confusion_matrix(*case) == expected).all()


@given(generate_predictions(INVALID_PREDICTION))
def test_error_policy_never_scores_above_miss_policy(case):
    error_counts = compute_single_label_confusion_counts(*case, "error")
    miss_counts = compute_single_label_confusion_counts(*case, "miss")
    assert error_counts.macro_f1 <= miss_counts.macro_f1


@given(generate_predictions(INVALID_PREDICTION, class_count=2))
def test_invalid_response_in_a_binary_task_counts_as_the_incorrect_label(case):
    gold, predicted = (np.append(labels, [0, 1]) for labels in case[:2])
    counts = compute_single_label_confusion_counts(gold, predicted, 2)
    assert_matches_sklearn(counts, gold, np.where(predicted == INVALID_PREDICTION, 1 - gold, predicted))


def test_invalid_response_is_one_false_positive_divided_among_the_other_labels():
    gold, predicted = np.array([0, 0, 1, 2]), np.array([0, INVALID_PREDICTION, 1, 2])
    counts = compute_single_label_confusion_counts(gold, predicted, 3)
    assert counts.precision.tolist() == pytest.approx([1, 1 / 1.5, 1 / 1.5])
    assert counts.recall.tolist() == [0.5, 1, 1]


@pytest.mark.parametrize("metric", SKLEARN_METRICS)
def test_jackknife_excludes_unlabelled_rows(metric):
    gold, predicted, _ = simulate_three_class_predictions(0, 200)
    predicted[::9] = INVALID_PREDICTION
    gold[:20] = -1  # unlabelled
    result = estimate_metric(gold, predicted, metric, 3, policy="miss").jackknife_result
    assert result.value == pytest.approx(SKLEARN_METRICS[metric](gold[20:], predicted[20:]))
    assert not result.influence_values[:20].any()
