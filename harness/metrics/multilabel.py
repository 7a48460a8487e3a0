"""Multi-label classification metrics, which score each label on its positive class only.

In this module, `gold` and `predicted` are indicator matrices (0 or 1) of shape (samples, labels). An invalid
response is a row of `INVALID_PREDICTION`. A `metric` is either a key of `COUNT_METRICS` or the index of the
label whose F1 is the metric.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.core.config import InvalidPolicy
from harness.metrics.classification import (
    INVALID_PREDICTION,
    ConfusionCounts,
    compute_count_metric,
    divide_or_zero,
)
from harness.metrics.jackknife import PSEUDO_COUNT_PAIRS, CountPatterns, JackknifeResult, compute_jackknife
from harness.metrics.significance import compute_mean_gradient

MULTILABEL_CONFUSION_COLUMNS = ("TP", "FN", "FP", "TN", "invalid")


@dataclass(frozen=True)
class MultiLabelConfusionCounts(ConfusionCounts):
    """Per-label counts of shape (..., labels), with three totals over the samples of shape (...).

    `invalid_counts` has the number of invalid responses among each label's positive samples.
    """

    sample_count: FloatArray
    exact_match_count: FloatArray
    total_invalid_count: FloatArray

    @property
    def predicted_positives(self) -> FloatArray:
        """TP + FP per label. With "error", an invalid response is an FP for every non-gold label."""
        if self.invalid_policy == "miss":
            return self.valid_prediction_counts
        return self.valid_prediction_counts + self.total_invalid_count[..., np.newaxis] - self.invalid_counts

    @property
    def accuracy(self) -> FloatArray:
        """The exact match ratio, also called subset accuracy."""
        return divide_or_zero(self.exact_match_count, self.sample_count)

    @property
    def mcc(self) -> FloatArray:
        """The macro average of the labels' binary Matthews correlation coefficients."""
        sample_count, predicted = self.sample_count[..., np.newaxis], self.predicted_positives
        covariance = self.true_positives * sample_count - predicted * self.support
        gold_variance = self.support * (sample_count - self.support)
        variance_product = gold_variance * predicted * (sample_count - predicted)
        per_label = divide_or_zero(covariance, np.sqrt(np.maximum(variance_product, 0)))
        return self.compute_macro_average(per_label)


def compute_multilabel_confusion_matrix(gold: IntArray, predicted: IntArray) -> IntArray:
    """Return each label's counts in the order of `MULTILABEL_CONFUSION_COLUMNS`, shape (labels, 5)."""
    is_positive, is_predicted_positive, is_predicted_negative = gold == 1, predicted == 1, predicted == 0
    outcomes = [
        is_positive & is_predicted_positive,
        is_positive & is_predicted_negative,
        ~is_positive & is_predicted_positive,
        ~is_positive & is_predicted_negative,
        predicted == INVALID_PREDICTION,
    ]
    return np.stack([outcome.sum(axis=0) for outcome in outcomes], axis=1)


def compute_multilabel_confusion_counts(
    gold: IntArray, predicted: IntArray, policy: InvalidPolicy
) -> MultiLabelConfusionCounts:
    """Return the per-label counts. A label is present if it has a gold sample."""
    totals = _sum_counts(gold, predicted)
    return _unpack_counts(totals, policy, _find_present_labels(totals))


def jackknife_multilabel_metric(
    metric: str | int, gold: IntArray, predicted: IntArray, is_included: BoolArray, policy: InvalidPolicy
) -> JackknifeResult:
    """Return `metric` on the samples in the mask `is_included`, with their jackknife influence values."""
    observed_counts, pattern_indices = _group_by_pattern(gold[is_included], predicted[is_included])
    is_present = _find_present_labels(observed_counts.total_counts)
    is_scored = np.arange(len(is_present)) == metric if isinstance(metric, int) else is_present
    statistic = _build_statistic(metric, policy, is_present)
    pseudo_counts = _build_pseudo_counts(is_scored)
    return compute_jackknife(statistic, observed_counts, pseudo_counts, pattern_indices, is_included)


def compute_multilabel_permutation_effects(
    metric: str | int,
    gold: IntArray,
    before: Sequence[IntArray],
    after: Sequence[IntArray],
    policy: InvalidPolicy,
) -> FloatArray:
    """Return each sample's contribution to `metric` of `after` minus that of `before`, shape (samples,).

    `before` and `after` have the predictions of each repeated run of two systems. The method is that of
    `compute_single_label_permutation_effects`.
    """
    counts_before = np.mean([_sum_counts(gold, predicted) for predicted in before], axis=0)
    counts_after = np.mean([_sum_counts(gold, predicted) for predicted in after], axis=0)
    statistic = _build_statistic(metric, policy, _find_present_labels(counts_before))
    gradient = compute_mean_gradient(statistic, counts_before, counts_after)
    values_before = np.mean([_compute_sample_counts(gold, run) @ gradient for run in before], axis=0)
    values_after = np.mean([_compute_sample_counts(gold, run) @ gradient for run in after], axis=0)
    effects: FloatArray = values_after - values_before
    return effects


# The functions below work on packed counts of shape (..., 4 * labels + 3). The last axis concatenates the
# per-label true positives, valid predictions, support and invalid responses, followed by the sample count,
# the exact match count and the total invalid count.


def _compute_sample_counts(gold: IntArray, predicted: IntArray) -> BoolArray:
    """Return the packed counts of each sample, shape (samples, 4 * labels + 3)."""
    is_positive, is_predicted = gold == 1, predicted == 1
    is_invalid = predicted[:, :1] == INVALID_PREDICTION
    is_exact_match = (gold == predicted).all(axis=1, keepdims=True)
    per_label = [is_positive & is_predicted, is_predicted, is_positive, is_positive & is_invalid]
    return np.hstack([*per_label, np.ones_like(is_exact_match), is_exact_match, is_invalid])


def _sum_counts(gold: IntArray, predicted: IntArray) -> FloatArray:
    totals: FloatArray = _compute_sample_counts(gold, predicted).sum(axis=0, dtype=np.float64)
    return totals


def _unpack_counts(
    counts: FloatArray, policy: InvalidPolicy, is_present: BoolArray
) -> MultiLabelConfusionCounts:
    true_positives, predictions, support, invalid = np.split(counts[..., :-3], 4, axis=-1)
    sample_count, exact_matches, total_invalid = np.moveaxis(counts[..., -3:], -1, 0)
    return MultiLabelConfusionCounts(
        true_positives,
        predictions,
        support,
        invalid,
        policy,
        is_present,
        sample_count,
        exact_matches,
        total_invalid,
    )


def _find_present_labels(totals: FloatArray) -> BoolArray:
    """Return a mask of the labels that have a gold sample."""
    _, _, support, _ = totals[:-3].reshape(4, -1)
    is_present: BoolArray = support > 0
    return is_present


def _build_statistic(
    metric: str | int, policy: InvalidPolicy, is_present: BoolArray
) -> Callable[[FloatArray], FloatArray]:
    """Return `metric` as a function of packed counts, with the present labels held fixed."""
    return lambda counts: compute_count_metric(_unpack_counts(counts, policy, is_present), metric)


def _group_by_pattern(gold: IntArray, predicted: IntArray) -> tuple[CountPatterns, IntArray]:
    """Return a pattern for each distinct pair of gold and predicted rows, and each sample's pattern index."""
    pairs = np.ascontiguousarray(np.hstack([gold, predicted]), dtype=np.int8)
    # Viewing each row as one byte string is many times faster than `np.unique(pairs, axis=0)`.
    row_bytes = pairs.view(f"V{pairs.shape[1]}").ravel()
    _, first_rows, pattern_indices, frequencies = np.unique(
        row_bytes, return_index=True, return_inverse=True, return_counts=True
    )
    counts = _compute_sample_counts(gold[first_rows], predicted[first_rows])
    return CountPatterns(counts.astype(np.float64), frequencies.astype(np.float64)), pattern_indices


def _build_pseudo_counts(is_scored: BoolArray) -> CountPatterns:
    """Return two TP, one FN and one FP, divided equally among the labels in the mask `is_scored`.

    If the mask is empty, they are divided among all labels.
    """
    one_hot = np.eye(len(is_scored), dtype=np.intp)[is_scored if is_scored.any() else ~is_scored]
    zeros = np.zeros_like(one_hot)
    gold, predicted = np.vstack([one_hot, one_hot, zeros]), np.vstack([one_hot, zeros, one_hot])
    frequencies = np.repeat([1, 0.5, 0.5], len(one_hot)) * PSEUDO_COUNT_PAIRS / len(one_hot)
    return CountPatterns(_compute_sample_counts(gold, predicted).astype(np.float64), frequencies)
