"""Prevalence estimation by prediction-powered inference (PPI) with power tuning (Angelopoulos et al., 2023).

The prevalence among the annotated rows is corrected by the difference between the model's mean prediction on
the corpus and on those rows. The confidence interval is a score interval with a finite population correction.
It describes this corpus, so its width is zero if every row is annotated.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.metrics.confidence_intervals import SIGNIFICANCE_LEVEL

Z_CRITICAL_VALUE = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / 2)
MIN_ANNOTATED_ROWS = 30
MIN_ANNOTATED_ROWS_PER_GROUP = 20

_EPSILON = 1e-12
# Regression weights can be negative far from the corpus mean, so each row keeps at least this fraction of its
# inverse-probability weight.
_MIN_WEIGHT_FACTOR = 0.1
_SAMPLE_SIZE_GRID_SIZE = 400
_MULTIPLIER_BOUNDS = (1e-6, 1e14)
_BISECTION_STEPS = 32


@dataclass(frozen=True, eq=False)
class AnnotatedSample:
    """The annotated rows of a corpus.

    Each array broadcasts to the shape (..., rows). Any leading axes index labels or replications.

    Attributes:
        human_labels: Whether the annotator assigned the label.
        model_labels: Whether the model predicted the label.
        model_probabilities: The model's probability of the label, or 0 or 1 if it gives no probabilities.
        inclusion_probabilities: Each row's probability of being sampled for annotation.
    """

    human_labels: BoolArray
    model_labels: BoolArray
    model_probabilities: FloatArray
    inclusion_probabilities: FloatArray

    def take(self, rows: IntArray) -> AnnotatedSample:
        return AnnotatedSample(
            self.human_labels[..., rows],
            self.model_labels[..., rows],
            self.model_probabilities[..., rows],
            self.inclusion_probabilities[..., rows],
        )


@dataclass(frozen=True, eq=False)
class WeightedProportionSum:
    """A weighted sum of independent proportions, with its score interval and score test.

    For one proportion, the interval is the Wilson score interval. The variance is evaluated at the
    hypothesised value and not at the observed one. The interval therefore keeps its coverage on a sample with
    no positive row, or with no disagreement between the model and the annotator.

    Attributes:
        value: The point estimates, shape (...). Each element is a separate sum.
        weights: The weight of each proportion in the sum, shape (..., proportions).
        proportions: The observed proportions, shape (..., proportions).
        variance_scales: A proportion p adds `scale * p * (1 - p)` to the variance. Shape (..., proportions).
    """

    value: FloatArray
    weights: FloatArray
    proportions: FloatArray
    variance_scales: FloatArray

    def compute_confidence_interval(self) -> tuple[FloatArray, FloatArray]:
        """Return the lower and upper bounds of the 95% score interval, in the shape of `value`."""
        return self.value - self._compute_bound_distance(1), self.value + self._compute_bound_distance(-1)

    def compute_p_value(self) -> FloatArray:
        """Return the two-sided p-value of the score test for the null hypothesis that the sum is 0.

        It is below 0.05 exactly when the confidence interval excludes 0.
        """
        distance, direction = np.abs(self.value), np.where(self.value < 0, -1, 1)
        null_multiplier = self._find_min_multiplier(
            lambda multiplier: self._compute_displacement(direction * multiplier) >= distance
        )
        squared_z = null_multiplier * distance
        return np.asarray(np.vectorize(math.erfc)(np.sqrt(squared_z / 2)))

    def subtract(self, other: WeightedProportionSum) -> WeightedProportionSum:
        """Return this sum minus `other`, which must be estimated on independent samples."""
        return WeightedProportionSum(
            self.value - other.value,
            np.concatenate([self.weights, -other.weights], axis=-1),
            np.concatenate([self.proportions, other.proportions], axis=-1),
            np.concatenate([self.variance_scales, other.variance_scales], axis=-1),
        )

    def take(self, indices: IntArray) -> WeightedProportionSum:
        """Return the sums at `indices` along the first axis."""
        return WeightedProportionSum(
            self.value[indices],
            self.weights[indices],
            self.proportions[indices],
            self.variance_scales[indices],
        )

    @staticmethod
    def stack(sums: Sequence[WeightedProportionSum]) -> WeightedProportionSum:
        """Return `sums` stacked along a new first axis."""
        return WeightedProportionSum(
            np.stack([item.value for item in sums]),
            np.stack([item.weights for item in sums]),
            np.stack([item.proportions for item in sums]),
            np.stack([item.variance_scales for item in sums]),
        )

    def scale_variance(self, factor: FloatArray) -> WeightedProportionSum:
        """Return a copy whose variance is multiplied by `factor`, which broadcasts against `value`."""
        return replace(self, variance_scales=self.variance_scales * factor[..., None])

    def _compute_bound_distance(self, direction: int) -> FloatArray:
        """Return the distance from `value` to the lower bound (`direction` 1) or the upper bound (-1)."""

        def is_rejected(multiplier: FloatArray) -> BoolArray:
            squared_z = multiplier * self._compute_displacement(direction * multiplier)
            return squared_z >= Z_CRITICAL_VALUE**2

        return self._compute_displacement(direction * self._find_min_multiplier(is_rejected))

    def _compute_displacement(self, multiplier: FloatArray) -> FloatArray:
        """Return the absolute change in the sum under the constrained maximum-likelihood proportions.

        `multiplier` is the Lagrange multiplier of the constraint on the sum. A positive value lowers the sum.
        Each proportion solves `observed - constrained = coefficient * constrained * (1 - constrained)`.
        The absolute multiplier times the result is the square of the score statistic.
        """
        nonzero_weights = np.where(self.weights == 0, np.inf, self.weights)
        coefficient = multiplier[..., None] * self.variance_scales / nonzero_weights
        # An increase in p is solved as a decrease in 1 - p, for which the root is numerically stable.
        observed = np.where(coefficient < 0, 1 - self.proportions, self.proportions)
        coefficient = np.abs(coefficient)
        discriminant = (1 - coefficient) ** 2 + 4 * coefficient * (1 - observed)
        constrained = 2 * observed / (1 + coefficient + np.sqrt(discriminant))
        return np.asarray((np.abs(self.weights) * (observed - constrained)).sum(axis=-1))

    def _find_min_multiplier(self, predicate: Callable[[FloatArray], BoolArray]) -> FloatArray:
        """Return the smallest multiplier that satisfies a monotone `predicate`, by log-scale bisection."""
        low, high = (np.full(np.shape(self.value), bound) for bound in _MULTIPLIER_BOUNDS)
        for _ in range(_BISECTION_STEPS):
            middle = np.sqrt(low * high)
            is_satisfied = predicate(middle)
            low, high = np.where(is_satisfied, low, middle), np.where(is_satisfied, middle, high)
        return high


def estimate_ppi_prevalence(
    sample: AnnotatedSample, corpus_mean_prediction: FloatArray
) -> WeightedProportionSum:
    """Return the power-tuned PPI estimate of the prevalence, clipped to the range from 0 to 1.

    Its variance is the residual variance under Poisson sampling, with a degrees-of-freedom correction.

    Args:
        sample: The annotated rows, shape (..., rows).
        corpus_mean_prediction: The mean of `model_probabilities` over the whole corpus, shape (...).
    """
    fit = _fit_ppi(sample, corpus_mean_prediction)
    # A row that is certain to be annotated adds no variance, so it is not counted.
    row_count = np.maximum((sample.inclusion_probabilities < 1).sum(axis=-1, keepdims=True), 1)
    uses_model = fit.power_tuning_weight > 0
    row_scales = fit.weights**2 * (1 - sample.inclusion_probabilities)
    residual_degrees_of_freedom = np.maximum(row_count - (1 + uses_model), 1)
    residual_variance = (
        _sum_last_axis(row_scales * fit.residuals**2) * row_count / residual_degrees_of_freedom
    )

    # The asymmetry of the interval comes from the prevalence in three sets of rows: the predicted positives,
    # the predicted negatives, and all rows. The first two are called the strata below.
    is_predicted = sample.model_labels & uses_model
    row_masks = np.stack([is_predicted, ~is_predicted, np.ones_like(is_predicted)], axis=-2)

    def sum_by_mask(values: FloatArray) -> FloatArray:
        return np.asarray((row_masks * values[..., None, :]).sum(axis=-1))

    weights, stratum_scales = sum_by_mask(fit.weights), sum_by_mask(row_scales)[..., :2]
    proportions = np.clip(
        sum_by_mask(fit.weights * sample.human_labels) / np.maximum(weights, _EPSILON), 0, 1
    )
    bernoulli_variances = proportions * (1 - proportions)

    # The width comes from the residual variance, which also reflects the model's probabilities and unequal
    # inclusion probabilities. If it is below the stratified variance, the strata's scales shrink. The
    # variance of one model error is added to both, so that nothing shrinks if no error was observed. If it is
    # above the stratified variance, the proportion over all rows carries the excess.
    stratified_variance = _sum_last_axis(stratum_scales * bernoulli_variances[..., :2])
    one_error_variance = _sum_last_axis(row_scales) / row_count + _EPSILON**2
    variance_ratio = (residual_variance + one_error_variance) / (stratified_variance + one_error_variance)
    shrunk_scales = stratum_scales * np.minimum(variance_ratio, 1)
    excess_variance = np.maximum(residual_variance - stratified_variance, 0)
    excess_scale = excess_variance / np.maximum(bernoulli_variances[..., 2:], _EPSILON)

    prevalence = np.clip(fit.prevalence[..., 0], 0, 1)
    variance_scales = np.concatenate([shrunk_scales, excess_scale], axis=-1)
    return WeightedProportionSum(prevalence, weights, proportions, variance_scales)


def normalize_prevalences(prevalences: WeightedProportionSum) -> WeightedProportionSum:
    """Return the prevalences of mutually exclusive labels, shape (..., labels), adjusted to sum to 1.

    Each label is power-tuned separately, so the estimates need not sum to 1. The discrepancy is distributed
    in proportion to their variances. Negative values are then clipped to 0, and the rest are rescaled.
    """
    proportions = prevalences.proportions
    variances = (prevalences.variance_scales * proportions * (1 - proportions)).sum(axis=-1)
    variance_fractions = variances / np.maximum(_sum_last_axis(variances), _EPSILON**2)
    discrepancy = 1 - _sum_last_axis(prevalences.value)
    adjusted = np.maximum(prevalences.value + variance_fractions * discrepancy, 0)
    return replace(prevalences, value=adjusted / np.maximum(_sum_last_axis(adjusted), _EPSILON))


def compute_prevalence_confidence_interval(
    prevalence: WeightedProportionSum,
) -> tuple[FloatArray, FloatArray]:
    """Return the bounds of the 95% score interval, clipped to the range from 0 to 1."""
    low, high = prevalence.compute_confidence_interval()
    return np.clip(low, 0, 1), np.clip(high, 0, 1)


def compute_required_annotation_counts(
    prevalences: WeightedProportionSum, annotated_count: int, corpus_size: int, margin: float
) -> IntArray:
    """Return the total number of annotated rows that each label needs for a half-width of at most `margin`.

    `prevalences` has the shape (labels,) and was estimated from `annotated_count` rows. The search is over a
    geometric grid of sample sizes n, and takes the variance as proportional to 1 / n - 1 / `corpus_size`.
    """
    if annotated_count >= corpus_size:
        return np.full(len(prevalences.value), annotated_count)
    grid = np.geomspace(annotated_count, corpus_size, _SAMPLE_SIZE_GRID_SIZE)
    sample_sizes = np.unique(grid.round()).astype(np.intp)
    variance_factors = (1 / sample_sizes - 1 / corpus_size) / (1 / annotated_count - 1 / corpus_size)
    low, high = compute_prevalence_confidence_interval(prevalences.scale_variance(variance_factors[:, None]))
    return np.asarray(sample_sizes[(high - low <= 2 * margin).argmax(axis=0)])


@dataclass(frozen=True, eq=False)
class _PpiFit:
    prevalence: FloatArray  # shape (..., 1)
    power_tuning_weight: FloatArray  # λ, shape (..., 1). At 0, the model is ignored.
    residuals: FloatArray  # shape (..., rows)
    weights: FloatArray  # the weight of each annotation in `prevalence`, shape (..., rows)


def _fit_ppi(sample: AnnotatedSample, corpus_mean_prediction: FloatArray) -> _PpiFit:
    """Return the regression of the annotations on the predictions, with inverse-probability weights.

    The power-tuning weight λ is the least-squares slope, clipped to the range from 0 to an upper bound.
    """
    weights = 1 / sample.inclusion_probabilities / _sum_last_axis(1 / sample.inclusion_probabilities)
    sample_prevalence = _sum_last_axis(weights * sample.human_labels)
    sample_mean_prediction = _sum_last_axis(weights * sample.model_probabilities)
    centered_labels = sample.human_labels - sample_prevalence
    centered_predictions = sample.model_probabilities - sample_mean_prediction
    prediction_variance = np.maximum(_sum_last_axis(weights * centered_predictions**2), _EPSILON)
    slope = _sum_last_axis(weights * centered_labels * centered_predictions) / prediction_variance

    # The usual upper bound is 1. Underconfident probabilities may be scaled further, until their variance
    # equals that of the predicted labels.
    positive_rate = _sum_last_axis(weights * sample.model_labels)
    max_tuning_weight = np.sqrt(np.maximum(positive_rate * (1 - positive_rate) / prediction_variance, 1))
    tuning_weight = np.where(slope > _EPSILON**0.5, np.minimum(slope, max_tuning_weight), 0)
    mean_difference = corpus_mean_prediction[..., None] - sample_mean_prediction

    # The regression weights (g-weights) express the same estimate as a weighted mean of the annotations.
    slope_fraction = tuning_weight / np.maximum(slope, _EPSILON)
    adjustments = slope_fraction * mean_difference * centered_predictions / prediction_variance
    regression_weights = weights * np.maximum(1 + adjustments, _MIN_WEIGHT_FACTOR)
    return _PpiFit(
        prevalence=sample_prevalence + tuning_weight * mean_difference,
        power_tuning_weight=tuning_weight,
        residuals=centered_labels - tuning_weight * centered_predictions,
        weights=regression_weights / _sum_last_axis(regression_weights),
    )


def _sum_last_axis(values: FloatArray) -> FloatArray:
    """Return the sum over the last axis, shape (..., 1)."""
    return np.asarray(values.sum(axis=-1, keepdims=True))
