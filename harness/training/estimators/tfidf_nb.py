"""The `tfidf-nb` recipe: the n-grams of `tfidf`, weighted by how discriminative they are instead of by IDF.

The weight is the naive Bayes log-count ratio, as in Wang and Manning's NBSVM (2012).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, chain
from pathlib import Path

import numpy as np

from harness.core.array_types import BoolArray, FloatArray
from harness.data.ngrams import SparseMatrix, TfidfWeighting, stack_tfidf_features
from harness.tasks.kind import TaskKind
from harness.training.classifier import ClassifierInputs, FitRequest
from harness.training.estimators.logistic_regression import (
    LinearModel,
    fit_tuned_regression,
    load_array_dataclasses,
    save_array_dataclasses,
)
from harness.training.estimators.tfidf import count_ngrams

_C_VALUES = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0)
_SMOOTHING = 0.3  # added to each count
_MIN_WEIGHT = 1e-6  # keeps the norm of every text's vector above 0


@dataclass(frozen=True)
class TfidfNbClassifier:
    weightings: list[Sequence[TfidfWeighting]]  # by task, then by matrix of `count_ngrams`
    regressions: list[LinearModel]  # one per task

    def predict_proba(self, inputs: ClassifierInputs, kinds: Sequence[TaskKind]) -> list[FloatArray]:
        counts = count_ngrams(inputs)
        return [
            regression.predict_proba(stack_tfidf_features(weightings, counts), kind)
            for weightings, regression, kind in zip(self.weightings, self.regressions, kinds, strict=True)
        ]


def fit(request: FitRequest) -> TfidfNbClassifier:
    train_counts = count_ngrams(ClassifierInputs.from_split(request.train, request.context_fields))
    validation_counts = count_ngrams(ClassifierInputs.from_split(request.validation, request.context_fields))
    model = TfidfNbClassifier([], [])
    for task, class_count in zip(request.tasks, request.class_counts, strict=True):
        rows = request.train.get_task_rows(task)
        shape = request.train.kinds[task].shape
        indicators = shape.encode_indicators(request.train.gold[task].labels[rows], class_count)
        weightings = [fit_naive_bayes_weighting(counts[rows], indicators) for counts in train_counts]
        train_features = stack_tfidf_features(weightings, train_counts)
        validation_features = stack_tfidf_features(weightings, validation_counts)
        model.weightings.append(weightings)
        model.regressions.append(
            fit_tuned_regression(request, task, train_features, validation_features, _C_VALUES)
        )
    all_weightings = list(chain.from_iterable(model.weightings))
    save_array_dataclasses(request.output_directory, all_weightings, model.regressions)
    return model


def fit_naive_bayes_weighting(counts: SparseMatrix, indicators: BoolArray) -> TfidfWeighting:
    """Return weights that are each n-gram's largest absolute one-vs-rest log-count ratio over the labels.

    `counts` has shape (rows, n-grams), and `indicators` has shape (rows, labels).
    """
    features = TfidfWeighting.fit(counts).features
    binary_counts = (counts[:, features] > 0).astype(np.float64)
    total_counts = binary_counts.sum(axis=0)
    weights = np.full(len(features), _MIN_WEIGHT)
    for is_positive in indicators.T:
        if is_positive.any() and not is_positive.all():
            positive_counts = binary_counts[is_positive].sum(axis=0)
            negative_counts = total_counts - positive_counts
            log_ratios = _compute_log_frequencies(positive_counts) - _compute_log_frequencies(negative_counts)
            weights = np.maximum(weights, np.abs(log_ratios))
    return TfidfWeighting(features, weights)


def _compute_log_frequencies(counts: FloatArray) -> FloatArray:
    smoothed = counts + _SMOOTHING
    return np.log(smoothed / smoothed.sum())


def load(directory: Path) -> TfidfNbClassifier:
    weightings = load_array_dataclasses(directory, TfidfWeighting)
    regressions = load_array_dataclasses(directory, LinearModel)
    weightings_per_task = len(weightings) // len(regressions)
    return TfidfNbClassifier(list(batched(weightings, weightings_per_task, strict=True)), regressions)
