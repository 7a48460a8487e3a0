"""Calibration, evaluated on held-out samples."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from harness.metrics.calibration import (
    fit_multilabel_calibration,
    fit_single_label_calibration,
    sweep_confusion_counts,
)
from harness.metrics.classification import compute_single_label_confusion_counts
from harness.metrics.probabilities import compute_expected_calibration_error, sigmoid, softmax


def test_single_label_calibration_removes_a_label_bias():
    rng = np.random.default_rng(0)
    gold = rng.integers(3, size=3000)
    probabilities = softmax(3 * (1.5 * np.eye(3)[gold] + rng.normal(size=(3000, 3)) + [3, 0, 0]))
    calibration = fit_single_label_calibration(gold[:1000], probabilities[:1000])
    test_gold, uncalibrated = gold[1000:], probabilities[1000:]
    calibrated = calibration.calibrate_probabilities(uncalibrated)
    assert compute_single_label_confusion_counts(test_gold, uncalibrated.argmax(1), 3).macro_f1 < 0.4
    assert compute_single_label_confusion_counts(test_gold, calibrated.argmax(1), 3).macro_f1 > 0.72
    assert compute_expected_calibration_error(test_gold, calibrated) < 0.05


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(0, 5)), min_size=1))
def test_swept_confusion_counts_match_the_predictions_at_each_step(rows):
    gold, predicted, switch_steps = np.array(rows).T
    expected = [
        f1_score(gold, np.where(switch_steps <= step, 2, predicted), labels=np.unique(gold), average="macro")
        for step in (0, 4)
    ]
    counts = sweep_confusion_counts(gold, predicted, 2, switch_steps, 5, 4)
    assert counts.macro_f1[[0, 4]] == pytest.approx(expected)


def predict_held_out_labels(gold, logits, validation_size):
    """Return the predictions for the rows after the first `validation_size`, which fit the calibration."""
    calibration = fit_multilabel_calibration(gold[:validation_size], sigmoid(logits[:validation_size]))
    return calibration.calibrate_probabilities(sigmoid(logits[validation_size:])) > 0.5


def simulate_rare_labels(seed, separations):
    """Return gold labels and logits. A label's entry in `separations` is added to its positives' logits.

    Each label has about 3 positives in the first 400 rows, and even their probabilities are below 0.5.
    """
    rng = np.random.default_rng(seed)
    gold = (rng.random((2400, len(separations))) < 0.008).astype(int)
    return gold, gold * separations + rng.normal(size=gold.shape) - 8


@pytest.mark.parametrize("seed", range(3))
def test_label_with_uninformative_scores_is_rarely_predicted(seed):
    gold, logits = simulate_rare_labels(seed, [5] * 80 + [0] * 20)
    predicted = predict_held_out_labels(gold, logits, 400)
    assert predicted.mean(axis=0).max() < 0.05
    assert f1_score(gold[400:], predicted, average="micro") > 0.7


def test_label_absent_from_validation_is_still_predicted():
    gold, logits = simulate_rare_labels(0, [6] * 100)
    is_absent = ~gold[:400].any(axis=0)
    assert is_absent.any()
    predicted = predict_held_out_labels(gold, logits, 400)
    assert f1_score(gold[400:, is_absent], predicted[:, is_absent], average="micro") > 0.8


def test_multilabel_calibration_removes_the_bias_even_of_a_label_without_positives():
    rng = np.random.default_rng(0)
    gold = (rng.random((600, 4)) < [0.3, 0.1, 0.05, 0]).astype(int)
    logits = 2 * gold + 0.1 * rng.normal(size=gold.shape) + [-6, 0, 9, 12]
    accuracies = (predict_held_out_labels(gold, logits, 100) == gold[100:]).mean(axis=0)
    assert accuracies.min() > 0.97


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("gold", [[[0, 0, 0], [0, 0, 0]], [[1, 0, 1], [1, 1, 0]]])
def test_label_with_a_constant_probability_gets_no_offset(gold):
    for probabilities in ([[0, 1, 0.2], [0, 1, 0.2]], [[0, 1, 0.3], [0, 1, 0.2]]):
        assert fit_multilabel_calibration(np.array(gold), np.array(probabilities)).offsets[:2] == [0, 0]
