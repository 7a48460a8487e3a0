"""Label probabilities: their computation from logits, and the metrics AUROC and ECE."""

import numpy as np

from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.metrics.jackknife import JackknifeResult, compute_influence_values

_CALIBRATION_BIN_COUNT = 15
# The positives and the negatives each get this many pairs of pseudo-observations, one ranked first and one
# last. One of each pair is misranked against the whole other class, so a fraction of a pair is sufficient.
_AUROC_PSEUDO_COUNT_PAIRS = 0.25


def softmax(logits: FloatArray) -> FloatArray:
    """Return the softmax over the last axis."""
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: FloatArray = weights / weights.sum(axis=-1, keepdims=True)
    return probabilities


def sigmoid(logits: FloatArray) -> FloatArray:
    """Return the elementwise logistic function, computed without overflow."""
    probabilities: FloatArray = np.exp(-np.logaddexp(0, -logits))
    return probabilities


def jackknife_auroc(
    indicators: BoolArray, probabilities: FloatArray, is_included: BoolArray, *, mutually_exclusive: bool
) -> JackknifeResult | None:
    """Return the one-vs-rest AUROC, macro-averaged over the labels that have positives and negatives.

    The influence values come from the placement values of DeLong's method. Return None if no label has both
    positives and negatives.

    Args:
        indicators: The gold labels, shape (samples, labels).
        probabilities: Shape (samples, labels).
        is_included: A mask of the samples to score, shape (samples,).
        mutually_exclusive: Whether each sample has exactly one label.
    """
    indicators, probabilities = indicators[is_included], probabilities[is_included]
    labels = np.flatnonzero(indicators.any(axis=0) & ~indicators.all(axis=0)).tolist()
    if not labels:
        return None
    label_count = len(labels)
    pair_count = _AUROC_PSEUDO_COUNT_PAIRS / label_count
    aurocs, deletion_effects = [], np.zeros(len(indicators))
    pseudo_count_shift = pseudo_count_variance = 0.0
    for label in labels:
        scores, is_positive = probabilities[:, label], indicators[:, label]
        # A sample's placement value is the fraction of its positive-negative pairs that are ranked correctly.
        # The AUROC is the mean placement value of either class.
        positive_placements = _compute_fractions_below(scores[is_positive], scores[~is_positive])
        negative_placements = 1 - _compute_fractions_below(scores[~is_positive], scores[is_positive])
        auroc = float(positive_placements.mean())
        aurocs.append(auroc)
        for mask, placements in ((is_positive, positive_placements), (~is_positive, negative_placements)):
            class_size = len(placements) + 2 * pair_count
            deletion_effects[mask] += (placements - auroc) / max(class_size - 1, 1)
            pseudo_count_shift += pair_count * (1 - 2 * auroc) / class_size
            pseudo_count_variance += pair_count * (auroc**2 + (1 - auroc) ** 2) / max(class_size - 1, 1) ** 2
    # The AUROCs of two mutually exclusive labels are identical, so averaging does not reduce their variance.
    pseudo_count_variance /= label_count if label_count == 2 and mutually_exclusive else label_count**2
    return JackknifeResult(
        float(np.mean(aurocs)),
        is_included,
        compute_influence_values(is_included, deletion_effects / label_count),
        pseudo_count_shift / label_count,
        pseudo_count_variance,
    )


def compute_binary_auroc(positive_scores: FloatArray, negative_scores: FloatArray) -> float | None:
    """Return the AUROC as the normalised Mann-Whitney U statistic, or None if either array is empty."""
    if not (len(positive_scores) and len(negative_scores)):
        return None
    return float(_compute_fractions_below(positive_scores, negative_scores).mean())


def compute_expected_calibration_error(gold: IntArray, probabilities: FloatArray) -> float:
    """Return the top-label expected calibration error (ECE) over 15 equal-width confidence bins.

    It is the absolute difference between a bin's mean confidence and its accuracy, averaged over the bins
    with their sizes as weights. `gold` has the shape (samples,), and `probabilities` (samples, labels).
    """
    confidence = probabilities.max(axis=1)
    is_correct = probabilities.argmax(axis=1) == gold
    bin_indices = np.minimum(confidence * _CALIBRATION_BIN_COUNT, _CALIBRATION_BIN_COUNT - 1).astype(np.intp)
    bin_errors = np.bincount(bin_indices, weights=confidence - is_correct)
    return float(np.abs(bin_errors).sum() / len(gold))


def _compute_fractions_below(scores: FloatArray, reference_scores: FloatArray) -> FloatArray:
    """Return the fraction of `reference_scores` below each of `scores`. A tie counts as one half."""
    ordered = np.sort(reference_scores)
    doubled_counts = np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    return doubled_counts / 2 / len(reference_scores)
