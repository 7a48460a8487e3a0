import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from harness.metrics.probabilities import compute_expected_calibration_error, jackknife_auroc, softmax


@given(st.integers(0, 1000))
def test_auroc_with_ties_matches_sklearn(seed):
    rng = np.random.default_rng(seed)
    gold, probabilities = np.arange(30) % 3, softmax(rng.integers(0, 3, (30, 3)).astype(float))
    indicators = gold[:, None] == np.arange(3)
    result = jackknife_auroc(indicators, probabilities, gold >= 0, mutually_exclusive=True)
    assert result.value == pytest.approx(roc_auc_score(gold, probabilities, multi_class="ovr"))


def test_expected_calibration_error_is_confidence_minus_accuracy():
    gold, probabilities = np.array([0, 0, 0, 1]), np.array([[0.95, 0.05]] * 4)
    assert compute_expected_calibration_error(gold, probabilities) == pytest.approx(0.2)
