"""The conjugate-gradient solver for many labels, compared with scikit-learn."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from harness.metrics.probabilities import sigmoid, softmax
from harness.tasks.shapes import MULTI_LABEL_SHAPE, SINGLE_LABEL_SHAPE
from harness.training.estimators.logistic_regression import fit_with_conjugate_gradient
from tests.helpers import write_csv

C_VALUES = (0.25, 16.0)
ROW_COUNT = 400
FEATURE_COUNT = 60


def make_classification_data(rng, label_count):
    """Return mostly zero features and their gold labels. The classes are imbalanced, and class 0 is empty."""
    gold = 1 + (rng.random(ROW_COUNT) ** 2 * (label_count - 1)).astype(int)
    shape = ROW_COUNT, FEATURE_COUNT
    features = rng.random(shape) * (rng.random(shape) < 6 / FEATURE_COUNT)
    features[np.arange(ROW_COUNT), gold] += rng.random(ROW_COUNT)
    return features, gold


def compute_reference_probabilities(features, gold, class_weights, c_value):
    estimator = LogisticRegression(alpha=1 / c_value, tol=1e-7, max_iter=2000)
    return estimator.fit(features, gold, sample_weight=class_weights[gold]).predict_proba(features)


@pytest.mark.parametrize(("seed", "to_matrix"), [(0, sparse.csr_array), (1, np.asarray)])
def test_single_label_probabilities_match_scikit_learn(seed, to_matrix):
    rng = np.random.default_rng(seed)
    features, gold = make_classification_data(rng, 25)
    class_weights = rng.uniform(0.3, 5, 25)
    # The list shows that a later fit does not overwrite an earlier model.
    models = list(
        fit_with_conjugate_gradient(to_matrix(features), gold, class_weights, C_VALUES, SINGLE_LABEL_SHAPE)
    )
    for c_value, model in zip(C_VALUES, models, strict=True):
        probabilities = softmax(features @ model.coefficients + model.intercepts)
        expected = compute_reference_probabilities(features, gold, class_weights, c_value)
        assert not probabilities[:, 0].any()
        assert probabilities[:, 1:] == pytest.approx(expected, abs=0.02)


def test_multi_label_probabilities_match_scikit_learn():
    rng = np.random.default_rng(2)
    features, classes = make_classification_data(rng, 6)
    # Label 0 is in no row, label 6 is in one row, and label 7 is in every row.
    columns = [classes[:, None] == np.arange(6), np.arange(ROW_COUNT) == 0, np.ones(ROW_COUNT)]
    gold = np.column_stack(columns).astype(int)
    class_weights = rng.uniform(0.3, 20, (8, 2))
    matrix = sparse.csr_array(features)
    models = fit_with_conjugate_gradient(matrix, gold, class_weights, C_VALUES, MULTI_LABEL_SHAPE)
    for c_value, model in zip(C_VALUES, models, strict=True):
        probabilities = sigmoid(features @ model.coefficients + model.intercepts)
        assert not probabilities[:, 0].any()
        assert (probabilities[:, 7] == 1).all()
        for label in range(1, 7):
            expected = compute_reference_probabilities(
                features, gold[:, label], class_weights[label], c_value
            )
            assert probabilities[:, label] == pytest.approx(expected[:, 1], abs=0.02)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("gold", "expected"), [([1, 1, 1, 1], [0, 1, 0]), ([0, 1, 1, 1], [0.25, 0.75, 0])])
def test_zero_features_give_label_distribution(gold, expected):
    features = sparse.csr_array((4, 5))
    for model in fit_with_conjugate_gradient(
        features, np.array(gold), np.ones(3), C_VALUES, SINGLE_LABEL_SHAPE
    ):
        assert softmax(model.intercepts) == pytest.approx(expected, abs=1e-4)


def test_200_labels_train_in_memory_proportional_to_model_size(cli):
    letters = np.random.default_rng(0).choice(list("abcdefghijklmnop"), (900, 9))
    words = ["".join(word_letters) for word_letters in letters]
    rows = [
        {"text": f"{words[index % 200]} {words[200 + index % 700]} n{index}", "label": f"topic {index % 200}"}
        for index in range(1200)
    ]
    write_csv("topics/train.csv", rows[:1000])
    write_csv("topics/validation.csv", rows[1000:1010])
    write_csv("topics/test.csv", rows[1010:])
    tracemalloc.start()
    try:
        [run] = cli.json("train --model tfidf --data topics --offsets none")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    [weights_file] = Path("runs").rglob("weights.safetensors")
    assert peak_bytes < 12 * weights_file.stat().st_size
    assert all(scores["accuracy"] > 0.9 for scores in run["tasks"].values())
