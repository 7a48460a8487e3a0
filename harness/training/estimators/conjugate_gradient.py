"""A nonlinear conjugate-gradient solver for L2-regularized logistic regression with many labels.

It minimizes the same objective as scikit-learn. scikit-learn's L-BFGS keeps 25 copies of the coefficients in
double precision, and fits a multi-label task one label at a time. This solver keeps four copies in single
precision, and reads the features once for all labels.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.data.ngrams import SparseMatrix
from harness.metrics.probabilities import sigmoid, softmax

FeatureMatrix = SparseMatrix | FloatArray  # shape (rows, features)

_MAX_ITERATIONS = 200
_GRADIENT_TOLERANCE = 0.02  # the gradient's norm at convergence, relative to that of the penalty's gradient
_MAX_LINE_SEARCH_ITERATIONS = 8
_LINE_SEARCH_TOLERANCE = 0.1  # the relative change of the step size at which the line search stops
# The intercept is treated as the coefficient of a constant feature with this sum of squares. A value like
# that of a few rows makes it converge at the same rate as the other coefficients.
_INTERCEPT_SQUARED_NORM = 10.0


@dataclass(frozen=True)
class Targets(ABC):
    """The training targets, and the loss on them."""

    certain_intercept: ClassVar[float]  # gives probability 1 to a label that every row has

    indicators: FloatArray  # 0 or 1, of shape (rows, labels)
    weights: FloatArray  # shape (rows, labels), or (rows, 1) if a row's labels have the same weight

    @staticmethod
    @abstractmethod
    def gather_weights(gold: IntArray, class_weights: FloatArray, fitted_labels: BoolArray) -> FloatArray:
        """Return `weights` for the labels in `fitted_labels`."""

    @abstractmethod
    def compute_initial_intercepts(self) -> FloatArray:
        """Return the intercepts that minimize the loss when all coefficients are 0."""

    @abstractmethod
    def compute_probabilities(self, logits: FloatArray) -> FloatArray: ...

    @abstractmethod
    def compute_dot_product(self, left: FloatArray, right: FloatArray) -> Any:
        """Return the inner product within each independent optimization problem."""

    @abstractmethod
    def compute_curvature(self, probabilities: FloatArray, logit_direction: FloatArray) -> Any:
        """Return the loss's second derivative as the logits move along `logit_direction`."""


class SoftmaxTargets(Targets):
    """Multinomial regression: one problem over all labels."""

    certain_intercept = 0.0

    @staticmethod
    def gather_weights(gold: IntArray, class_weights: FloatArray, fitted_labels: BoolArray) -> FloatArray:
        return class_weights[gold, np.newaxis]

    def compute_initial_intercepts(self) -> FloatArray:
        intercepts: FloatArray = np.log((self.weights * self.indicators).sum(axis=0))
        return intercepts

    def compute_probabilities(self, logits: FloatArray) -> FloatArray:
        return softmax(logits)

    def compute_dot_product(self, left: FloatArray, right: FloatArray) -> Any:
        return np.einsum("ij,ij->j", left, right).sum()

    def compute_curvature(self, probabilities: FloatArray, logit_direction: FloatArray) -> Any:
        mean = (probabilities * logit_direction).sum(axis=1, keepdims=True)
        return self.compute_dot_product(self.weights * probabilities, (logit_direction - mean) ** 2)


class SigmoidTargets(Targets):
    """Binary relevance: an independent problem for each label."""

    certain_intercept = np.inf

    @staticmethod
    def gather_weights(gold: IntArray, class_weights: FloatArray, fitted_labels: BoolArray) -> FloatArray:
        return class_weights[np.arange(len(class_weights)), gold][:, fitted_labels]

    def compute_initial_intercepts(self) -> FloatArray:
        positive_weight = (self.weights * self.indicators).sum(axis=0)
        negative_weight = (self.weights * (1 - self.indicators)).sum(axis=0)
        intercepts: FloatArray = np.log(positive_weight / negative_weight)
        return intercepts

    def compute_probabilities(self, logits: FloatArray) -> FloatArray:
        return sigmoid(logits)

    def compute_dot_product(self, left: FloatArray, right: FloatArray) -> Any:
        return np.einsum("ij,ij->j", left, right)

    def compute_curvature(self, probabilities: FloatArray, logit_direction: FloatArray) -> Any:
        return self.compute_dot_product(
            self.weights * probabilities * (1 - probabilities), logit_direction**2
        )


def fit_regularization_path(
    features: FeatureMatrix, targets: Targets, c_values: Sequence[float]
) -> Iterator[tuple[FloatArray, FloatArray]]:
    """Yield the coefficients and intercepts for each inverse regularization strength in `c_values`.

    Each fit is warm-started from the previous one, and overwrites its coefficients in place.
    """
    solver = _ConjugateGradientSolver(features.astype(np.float32, copy=False), targets)
    for c_value in c_values:
        solver.minimize(1 / c_value)
        yield solver.coefficients, solver.intercepts - solver.feature_means @ solver.coefficients


class _Gradient(NamedTuple):
    coefficients: FloatArray
    intercepts: FloatArray
    squared_norm: Any  # one value per independent problem


class _ConjugateGradientSolver:
    """Centers the features implicitly, which removes the direction that slows convergence most."""

    def __init__(self, features: FeatureMatrix, targets: Targets) -> None:
        self._features, self._targets = features, targets
        self.feature_means = np.asarray(features.mean(axis=0), np.float32)
        self.coefficients = np.zeros((features.shape[1], targets.indicators.shape[1]), np.float32)
        self.intercepts = targets.compute_initial_intercepts()  # for the centered features
        self._logits = np.zeros_like(targets.indicators) + self.intercepts

    def minimize(self, penalty: float) -> None:
        """Minimize the loss with an L2 `penalty`, by the Polak-Ribière method with restarts (PR+)."""
        targets, dot = self._targets, self._targets.compute_dot_product
        intercept_scale = _INTERCEPT_SQUARED_NORM / len(self._logits)
        direction, intercept_direction = np.zeros_like(self.coefficients), np.zeros_like(self.intercepts)
        previous: _Gradient | None = None
        for _ in range(_MAX_ITERATIONS):
            residuals = targets.weights * (targets.compute_probabilities(self._logits) - targets.indicators)
            intercept_gradient = residuals.sum(axis=0, keepdims=True)
            gradient = self._features.T @ (residuals - intercept_gradient / len(residuals))
            gradient += penalty * self.coefficients
            intercept_term = intercept_scale * dot(intercept_gradient, intercept_gradient)
            squared_norm = dot(gradient, gradient) + intercept_term
            threshold = (_GRADIENT_TOLERANCE * penalty) ** 2 * dot(self.coefficients, self.coefficients)
            if np.all(squared_norm <= threshold):
                return
            beta = 0.0
            if previous:
                intercept_overlap = intercept_scale * dot(intercept_gradient, previous.intercepts)
                overlap = dot(gradient, previous.coefficients) + intercept_overlap
                beta = np.maximum(0, _divide_or_zero(squared_norm - overlap, previous.squared_norm))
            previous = _Gradient(gradient, intercept_gradient, squared_norm)
            direction *= beta
            direction -= gradient
            intercept_direction = beta * intercept_direction - intercept_scale * intercept_gradient[0]
            self._take_step(direction, intercept_direction, penalty)

    def _take_step(self, direction: FloatArray, intercept_direction: FloatArray, penalty: float) -> None:
        """Move to the minimum along `direction`, by a Newton line search that is safeguarded by bisection.

        Its iterations are cheap, since they need only the logits and not the features.
        """
        targets, dot = self._targets, self._targets.compute_dot_product
        logit_direction = self._features @ direction
        logit_direction += intercept_direction - logit_direction.mean(axis=0)
        penalty_curvature = penalty * dot(direction, direction)
        penalty_slope = penalty * dot(direction, self.coefficients)
        step_size = lower = np.zeros_like(penalty_curvature)
        upper = np.full_like(penalty_curvature, np.inf)
        for _ in range(_MAX_LINE_SEARCH_ITERATIONS):
            probabilities = targets.compute_probabilities(self._logits + step_size * logit_direction)
            loss_slope = dot(targets.weights * (probabilities - targets.indicators), logit_direction)
            slope = loss_slope + penalty_slope + step_size * penalty_curvature
            curvature = targets.compute_curvature(probabilities, logit_direction) + penalty_curvature
            lower = np.where(slope < 0, step_size, lower)
            upper = np.where(slope > 0, step_size, upper)
            previous_step_size = step_size
            step_size = step_size - _divide_or_zero(slope, curvature)
            step_size = np.where((step_size < lower) | (step_size > upper), (lower + upper) / 2, step_size)
            if np.all(abs(step_size - previous_step_size) <= _LINE_SEARCH_TOLERANCE * abs(step_size)):
                break
        self.coefficients += step_size * direction
        self.intercepts += step_size * intercept_direction
        self._logits += step_size * logit_direction


def _divide_or_zero(numerator: Any, denominator: Any) -> Any:
    """Return the quotient, or 0 where `denominator` is 0 because that problem is solved exactly."""
    return np.divide(numerator, denominator, out=np.zeros_like(numerator), where=denominator > 0)
