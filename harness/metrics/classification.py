"""Classification metrics as functions of per-class confusion counts, and their single-label estimators.

The counts are sufficient statistics and are sums over samples, so the jackknife deletes a sample by
subtracting its counts. In this module, `gold` and `predicted` are label indices of shape (samples,). A
`metric` is either a key of `COUNT_METRICS` or the index of the class whose F1 is the metric.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.core.config import InvalidPolicy
from harness.metrics.jackknife import PSEUDO_COUNT_PAIRS, CountPatterns, JackknifeResult, compute_jackknife
from harness.metrics.significance import compute_mean_gradient

INVALID_PREDICTION = -1  # This replaces the predicted label's index if the response is invalid.


@dataclass(frozen=True)
class ConfusionCounts:
    """Per-class counts of shape (..., classes). Each metric keeps the leading axes.

    A ratio whose denominator is zero is defined as 0.

    Attributes:
        true_positives: The correct predictions of each class.
        valid_prediction_counts: The valid predictions of each class, correct or not.
        support: The samples that have each class as their gold label.
        invalid_counts: The invalid responses, by gold label. They are always false negatives.
        invalid_policy: With "error", invalid responses are also false positives. With "miss", they are not.
        is_present: The classes that macro averages include, which are those with a gold sample. They never
            depend on the predictions, so all systems on the same samples are averaged over the same classes.
    """

    true_positives: FloatArray
    valid_prediction_counts: FloatArray
    support: FloatArray
    invalid_counts: FloatArray
    invalid_policy: InvalidPolicy
    is_present: BoolArray

    @property
    def predicted_positives(self) -> FloatArray:
        """TP + FP per class. With "error", an invalid response is one FP split over the non-gold classes."""
        if self.invalid_policy == "miss":
            return self.valid_prediction_counts
        class_count = self.true_positives.shape[-1]
        invalid_in_other_classes = self.invalid_counts.sum(axis=-1, keepdims=True) - self.invalid_counts
        predicted: FloatArray = self.valid_prediction_counts + invalid_in_other_classes / (class_count - 1)
        return predicted

    @property
    def precision(self) -> FloatArray:
        return divide_or_zero(self.true_positives, self.predicted_positives)

    @property
    def recall(self) -> FloatArray:
        return divide_or_zero(self.true_positives, self.support)

    @property
    def f1(self) -> FloatArray:
        return divide_or_zero(2 * self.true_positives, self.support + self.predicted_positives)

    @property
    def accuracy(self) -> FloatArray:
        return self.compute_weighted_average(self.recall)

    @property
    def macro_f1(self) -> FloatArray:
        return self.compute_macro_average(self.f1)

    @property
    def micro_f1(self) -> FloatArray:
        return divide_or_zero(
            2 * self.true_positives.sum(axis=-1), (self.support + self.predicted_positives).sum(axis=-1)
        )

    @property
    def micro_precision(self) -> FloatArray:
        return divide_or_zero(self.true_positives.sum(axis=-1), self.predicted_positives.sum(axis=-1))

    @property
    def micro_recall(self) -> FloatArray:
        return divide_or_zero(self.true_positives.sum(axis=-1), self.support.sum(axis=-1))

    @property
    def mcc(self) -> FloatArray:
        """The multiclass Matthews correlation coefficient. With "miss", invalid is a predicted class."""
        sample_count, predicted = self.support.sum(axis=-1), self.predicted_positives
        unassigned_count = sample_count - predicted.sum(axis=-1)
        covariance = self.true_positives.sum(axis=-1) * sample_count - (predicted * self.support).sum(axis=-1)
        gold_variance = sample_count**2 - (self.support**2).sum(axis=-1)
        predicted_variance = sample_count**2 - (predicted**2).sum(axis=-1) - unassigned_count**2
        return divide_or_zero(covariance, np.sqrt(np.maximum(gold_variance * predicted_variance, 0)))

    def compute_macro_average(self, per_class: FloatArray) -> FloatArray:
        """Return the unweighted mean of `per_class`, shape (..., classes), over the present classes."""
        return divide_or_zero((per_class * self.is_present).sum(axis=-1), self.is_present.sum(axis=-1))

    def compute_weighted_average(self, per_class: FloatArray) -> FloatArray:
        """Return the mean of `per_class`, shape (..., classes), weighted by support."""
        return divide_or_zero((per_class * self.support).sum(axis=-1), self.support.sum(axis=-1))


def divide_or_zero(numerator: FloatArray, denominator: FloatArray | IntArray) -> FloatArray:
    """Return the elementwise quotient, with 0 where `denominator` is not positive."""
    return np.divide(numerator, denominator, out=np.zeros(np.shape(numerator)), where=denominator > 0)


# The keys are the values of `--metric`.
COUNT_METRICS: dict[str, Callable[[ConfusionCounts], FloatArray]] = {
    "macro_f1": lambda counts: counts.macro_f1,
    "micro_f1": lambda counts: counts.micro_f1,
    "weighted_f1": lambda counts: counts.compute_weighted_average(counts.f1),
    "accuracy": lambda counts: counts.accuracy,
    "mcc": lambda counts: counts.mcc,
}


def compute_count_metric(counts: ConfusionCounts, metric: str | int) -> FloatArray:
    """Return the metric named `metric`, or the F1 of class `metric` if it is an index."""
    return counts.f1[..., metric] if isinstance(metric, int) else COUNT_METRICS[metric](counts)


def compute_single_label_confusion_matrix(gold: IntArray, predicted: IntArray, class_count: int) -> IntArray:
    """Return counts of shape (classes, classes + 1), by gold label and predicted label.

    The last column counts the invalid responses.
    """
    cell_indices = gold * (class_count + 1) + predicted % (class_count + 1)
    return np.bincount(cell_indices, minlength=class_count * (class_count + 1)).reshape(class_count, -1)


def compute_single_label_confusion_counts(
    gold: IntArray, predicted: IntArray, class_count: int, policy: InvalidPolicy = "error"
) -> ConfusionCounts:
    """Return the per-class counts. A class is present if it has a gold sample."""
    totals = _sum_counts(compute_single_label_confusion_matrix(gold, predicted, class_count))
    return _unpack_counts(totals, policy, _find_present_classes(totals))


def jackknife_single_label_metric(
    metric: str | int,
    gold: IntArray,
    predicted: IntArray,
    is_included: BoolArray,
    class_count: int,
    policy: InvalidPolicy,
) -> JackknifeResult:
    """Return `metric` on the samples in the mask `is_included`, with their jackknife influence values."""
    gold, predicted = gold[is_included], predicted[is_included]
    matrix = compute_single_label_confusion_matrix(gold, predicted, class_count)
    is_present = _find_present_classes(_sum_counts(matrix))

    # The samples in one cell of the confusion matrix have equal counts, so each nonzero cell is a pattern.
    rows, columns = matrix.nonzero()
    pattern_by_cell = np.zeros_like(matrix)
    pattern_by_cell[rows, columns] = np.arange(len(rows))
    frequencies = matrix[rows, columns].astype(np.float64)
    observed_counts = CountPatterns(_compute_sample_counts(rows, columns, class_count), frequencies)

    if isinstance(metric, int):
        pseudo_counts = _build_class_pseudo_counts(metric, class_count)
    else:
        pseudo_counts = _build_uniform_pseudo_counts(is_present)
    statistic = _build_statistic(metric, policy, is_present)
    pattern_indices = pattern_by_cell[gold, predicted]
    return compute_jackknife(statistic, observed_counts, pseudo_counts, pattern_indices, is_included)


def compute_single_label_permutation_effects(
    metric: str | int,
    gold: IntArray,
    before: Sequence[IntArray],
    after: Sequence[IntArray],
    class_count: int,
    policy: InvalidPolicy,
) -> FloatArray:
    """Return each sample's contribution to `metric` of `after` minus that of `before`, shape (samples,).

    `before` and `after` have the predictions of each repeated run of two systems. A contribution is the
    change in the sample's counts times the metric's mean gradient between the systems' mean total counts.
    The contributions are the input of the paired permutation test.
    """

    def average_counts(runs: Sequence[IntArray]) -> FloatArray:
        matrices = (compute_single_label_confusion_matrix(gold, predicted, class_count) for predicted in runs)
        return np.asarray(np.mean([_sum_counts(matrix) for matrix in matrices], axis=0))

    counts_before, counts_after = average_counts(before), average_counts(after)
    statistic = _build_statistic(metric, policy, _find_present_classes(counts_before))
    gradient = compute_mean_gradient(statistic, counts_before, counts_after)
    # The support is equal in both systems, so its gradient cancels in the difference.
    true_positive_gradient, prediction_gradient, _, invalid_gradient = gradient
    cell_values = np.column_stack([np.diag(true_positive_gradient) + prediction_gradient, invalid_gradient])
    values_before = np.mean([cell_values[gold, predicted] for predicted in before], axis=0)
    values_after = np.mean([cell_values[gold, predicted] for predicted in after], axis=0)
    effects: FloatArray = values_after - values_before
    return effects


def compute_class_weights(class_sizes: IntArray, power: float) -> FloatArray:
    """Return class weights proportional to `class_sizes ** -power`, scaled to a mean sample weight of 1."""
    weights: FloatArray = np.maximum(class_sizes, 1) ** -power
    return weights * float(class_sizes.sum() / (weights @ class_sizes))


# The functions below work on packed counts of shape (..., 4, classes). The four rows are the true positives,
# the valid predictions, the support and the invalid responses, as in `ConfusionCounts`.


def _sum_counts(matrix: IntArray) -> FloatArray:
    """Return the packed counts of a confusion matrix, shape (4, classes)."""
    counts = [matrix.diagonal(), matrix[:, :-1].sum(axis=0), matrix.sum(axis=1), matrix[:, -1]]
    return np.array(counts, dtype=np.float64)


def _compute_sample_counts(gold: IntArray, predicted: IntArray, class_count: int) -> FloatArray:
    """Return the packed counts of each sample, shape (samples, 4, classes)."""
    support = np.eye(class_count)[gold]
    one_hot_predictions = np.eye(class_count + 1)[predicted]
    valid, invalid = one_hot_predictions[:, :-1], one_hot_predictions[:, -1:]
    return np.stack([support * valid, valid, support, support * invalid], axis=1)


def _unpack_counts(counts: FloatArray, policy: InvalidPolicy, is_present: BoolArray) -> ConfusionCounts:
    true_positives, predictions, support, invalid = np.moveaxis(counts, -2, 0)
    return ConfusionCounts(true_positives, predictions, support, invalid, policy, is_present)


def _find_present_classes(totals: FloatArray) -> BoolArray:
    """Return a mask of the classes that have a gold sample."""
    _, _, support, _ = totals
    is_present: BoolArray = support > 0
    return is_present


def _build_statistic(
    metric: str | int, policy: InvalidPolicy, is_present: BoolArray
) -> Callable[[FloatArray], FloatArray]:
    """Return `metric` as a function of packed counts, with the present classes held fixed."""
    return lambda counts: compute_count_metric(_unpack_counts(counts, policy, is_present), metric)


def _build_uniform_pseudo_counts(is_present: BoolArray) -> CountPatterns:
    """Return two correct and two incorrect pseudo-observations, divided equally among the present classes.

    An incorrect prediction is divided among the other present classes, or among all other classes if only
    one is present.
    """
    class_count, present_classes = len(is_present), np.flatnonzero(is_present)
    correct = _compute_sample_counts(present_classes, present_classes, class_count)
    support = np.eye(class_count)[present_classes]
    other_classes = (is_present if len(present_classes) > 1 else 1) * (1 - support)
    predictions = other_classes / other_classes.sum(axis=1, keepdims=True)
    zeros = np.zeros_like(support)
    incorrect = np.stack([zeros, predictions, support, zeros], axis=1)
    frequencies = np.full(2 * len(present_classes), PSEUDO_COUNT_PAIRS / len(present_classes))
    return CountPatterns(np.concatenate([correct, incorrect]), frequencies)


def _build_class_pseudo_counts(label: int, class_count: int) -> CountPatterns:
    """Return the pseudo-observations for the F1 of `label`: two TP, one FN and one FP."""
    other_label = (label + 1) % class_count
    gold, predicted = np.array([label, label, other_label]), np.array([label, other_label, label])
    frequencies = PSEUDO_COUNT_PAIRS * np.array([1, 0.5, 0.5])
    return CountPatterns(_compute_sample_counts(gold, predicted, class_count), frequencies)
