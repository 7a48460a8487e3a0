"""L2-regularized logistic regression on fixed features, with C chosen on the validation split.

A model is saved as plain arrays, so it loads under any version of scikit-learn, and without importing it.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from harness.core.array_types import FloatArray, IntArray
from harness.core.files import write_atomically
from harness.core.process_state import limit_native_threads
from harness.tasks.kind import TaskKind
from harness.tasks.shapes import MULTI_LABEL_SHAPE, SINGLE_LABEL_SHAPE, LabelShape
from harness.training.classifier import FitRequest
from harness.training.estimators.conjugate_gradient import (
    FeatureMatrix,
    SigmoidTargets,
    SoftmaxTargets,
    Targets,
    fit_regularization_path,
)

_WEIGHTS_FILENAME = "weights.safetensors"
_MAX_LBFGS_LABEL_COUNT = 20  # a task with more labels uses the conjugate-gradient solver


@dataclass(frozen=True)
class LinearModel:
    """One task's weights. The field names are keys of weights.safetensors, so they must not change."""

    coefficients: FloatArray  # shape (features, labels)
    intercepts: FloatArray  # shape (labels,)

    def predict_proba(self, features: FeatureMatrix, kind: TaskKind) -> FloatArray:
        logits = features @ self.coefficients + self.intercepts
        return kind.shape.compute_probabilities(logits)


def fit_tuned_regression(
    request: FitRequest,
    task: str,
    train_features: FeatureMatrix,
    validation_features: FeatureMatrix,
    c_values: Sequence[float],
) -> LinearModel:
    """Return the model with the best validation macro-F1, and record its C in `request.log`.

    `c_values` are the candidates for C, the inverse regularization strength, in ascending order.
    """
    rows, kind = request.train.get_task_rows(task), request.train.kinds[task]
    gold, class_weights = request.train.gold[task].labels[rows], request.compute_class_weights(task)
    if len(kind.labels) > _MAX_LBFGS_LABEL_COUNT:
        models = fit_with_conjugate_gradient(train_features[rows], gold, class_weights, c_values, kind.shape)
    else:
        models = _SOLVERS[kind.shape].fit_with_lbfgs(train_features[rows], gold, class_weights, c_values)

    def score_candidate(candidate: tuple[float, LinearModel]) -> float:
        _, model = candidate
        return request.compute_validation_f1({task: model.predict_proba(validation_features, kind)})

    best_c_value, best_model = max(zip(c_values, models, strict=True), key=score_candidate)
    request.log.setdefault("C", {})[task] = best_c_value
    return best_model


def fit_with_conjugate_gradient(
    features: FeatureMatrix,
    gold: IntArray,
    class_weights: FloatArray,
    c_values: Sequence[float],
    shape: LabelShape,
) -> Iterator[LinearModel]:
    """Yield a model for each of `c_values`, from the solver for many labels."""
    label_count, targets_class = len(class_weights), _SOLVERS[shape].targets_class
    coefficient_shape = features.shape[1], label_count
    indicators = shape.encode_indicators(gold, label_count)
    # A label that no training row has gets probability 0, and one that every row has gets probability 1.
    is_fitted = indicators.any(axis=0) & ~indicators.all(axis=0)
    constant_intercepts = np.where(indicators[0], targets_class.certain_intercept, -np.inf)
    if not is_fitted.any():
        yield from [LinearModel(np.zeros(coefficient_shape), constant_intercepts)] * len(c_values)
        return
    row_weights = targets_class.gather_weights(gold, class_weights, is_fitted)
    targets = targets_class(indicators[:, is_fitted].astype(np.float32), row_weights.astype(np.float32))
    for coefficients, intercepts in fit_regularization_path(features, targets, c_values):
        model = LinearModel(np.zeros(coefficient_shape, np.float32), constant_intercepts.copy())
        model.coefficients[:, is_fitted] = coefficients
        model.intercepts[is_fitted] = intercepts
        yield model


def _fit_multinomial(
    features: FeatureMatrix, gold: IntArray, class_weights: FloatArray, c_values: Sequence[float]
) -> Iterator[LinearModel]:
    """Yield a model for each of `c_values`, from scikit-learn's L-BFGS with warm starts."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    estimator = LogisticRegression(max_iter=200, warm_start=True)
    label_count, classes = len(class_weights), np.unique(gold)
    for c_value in c_values:
        # A label that the training split lacks gets probability 0. Of two labels, the first has logit 0.
        model = LinearModel(np.zeros((features.shape[1], label_count)), np.full(label_count, -np.inf))
        model.intercepts[classes] = 0
        if len(classes) > 1:
            estimator.set_params(alpha=1 / c_value)
            # L-BFGS operates on single vectors, where threads only add contention.
            with (
                limit_native_threads(),
                warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
            ):
                estimator.fit(features, gold, sample_weight=class_weights[gold])
            fitted_classes = classes[-len(estimator.coef_) :]
            model.coefficients[:, fitted_classes] = estimator.coef_.T
            model.intercepts[fitted_classes] = estimator.intercept_
        yield model


def _fit_binary_relevance(
    features: FeatureMatrix, gold: IntArray, class_weights: FloatArray, c_values: Sequence[float]
) -> Iterator[LinearModel]:
    """Yield a model for each of `c_values`, which combines one binary regression per label."""
    path_by_label = [
        _fit_multinomial(features, indicators, class_weights[label], c_values)
        for label, indicators in enumerate(gold.T)
    ]
    for binary_models in zip(*path_by_label, strict=True):
        yield LinearModel(
            np.stack([model.coefficients[:, 1] for model in binary_models], axis=1),
            np.array([model.intercepts[1] - model.intercepts[0] for model in binary_models]),
        )


class _Solver(NamedTuple):
    fit_with_lbfgs: Callable[[FeatureMatrix, IntArray, FloatArray, Sequence[float]], Iterator[LinearModel]]
    targets_class: type[Targets]  # for the conjugate-gradient solver


_SOLVERS = {
    SINGLE_LABEL_SHAPE: _Solver(_fit_multinomial, SoftmaxTargets),
    MULTI_LABEL_SHAPE: _Solver(_fit_binary_relevance, SigmoidTargets),
}


def save_array_dataclasses(directory: Path, *groups: Sequence[Any]) -> None:
    """Write weights.safetensors. Each group is a list of dataclasses of one type, whose fields are arrays."""
    arrays = {
        f"{name}.{index}": np.ascontiguousarray(array)
        for group in groups
        for index, instance in enumerate(group)
        for name, array in vars(instance).items()
    }
    with write_atomically(directory / _WEIGHTS_FILENAME) as temporary_path:
        temporary_path.write_bytes(save(arrays))


def load_array_dataclasses[T](directory: Path, dataclass_type: type[T]) -> list[T]:
    """Return the group of `dataclass_type` that `save_array_dataclasses` wrote to `directory`."""
    names = [field.name for field in fields(dataclass_type)]  # type: ignore[arg-type]
    with safe_open(directory / _WEIGHTS_FILENAME, "np") as file:
        stored_keys = set(file.keys())
        indices = takewhile(lambda index: f"{names[0]}.{index}" in stored_keys, count())
        return [dataclass_type(*(file.get_tensor(f"{name}.{index}") for name in names)) for index in indices]
