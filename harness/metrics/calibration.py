"""Calibration of label probabilities by per-label offsets and temperature scaling, on validation data."""

from dataclasses import dataclass, replace

import numpy as np

from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.metrics.classification import ConfusionCounts, compute_single_label_confusion_counts
from harness.metrics.probabilities import sigmoid, softmax

_MIN_PROBABILITY = 1e-12  # This floor keeps logarithms finite.
_TEMPERATURE_GRID: list[float] = np.geomspace(0.1, 100, 61).tolist()
_THRESHOLD_GRID_SIZE = 201
_COORDINATE_ASCENT_PASSES = 3


@dataclass(frozen=True)
class Calibration:
    """The fitted parameters of a calibration.

    Attributes:
        offsets: The value added to each label's log-probability. Offsets can change the predicted label.
        temperature: The divisor of the shifted scores. It never changes the predicted label.
        independent: Whether each label has an independent probability, as in a multi-label task. The
            offsets are then in log-odds.
    """

    offsets: list[float]
    temperature: float
    independent: bool = False

    def calibrate_probabilities(self, probabilities: FloatArray) -> FloatArray:
        """Return calibrated probabilities in the shape of `probabilities`, (samples, labels)."""
        if self.independent:
            with np.errstate(invalid="ignore"):  # A sample without probabilities stays NaN.
                return sigmoid((_compute_log_odds(probabilities) + self.offsets) / self.temperature)
        return softmax((_compute_clipped_log(probabilities) + self.offsets) / self.temperature)


def fit_single_label_calibration(gold: IntArray, probabilities: FloatArray) -> Calibration:
    """Return the offsets that maximise macro-F1, with the maximum-likelihood temperature given them.

    The offsets are fitted by coordinate ascent and centred on zero. The temperature is fitted by grid search.

    Args:
        gold: Label indices, shape (samples,).
        probabilities: Shape (samples, labels).
    """
    scores = _compute_clipped_log(probabilities)
    rows, class_count = np.arange(len(gold)), scores.shape[1]
    offsets = np.zeros(class_count)
    predicted = scores.argmax(axis=1)
    for _ in range(1 if class_count == 2 else _COORDINATE_ASCENT_PASSES):
        for label in np.unique(gold):
            # A row's competitor is its best label other than `label`. Only the rows predicted as `label`
            # need a new argmax. Searching every row would take time quadratic in the number of labels.
            is_predicted = predicted == label
            masked_scores = scores[is_predicted] + offsets
            masked_scores[:, label] = -np.inf
            competitors = predicted.copy()
            competitors[is_predicted] = masked_scores.argmax(axis=1)
            competitor_scores = scores[rows, competitors] + offsets[competitors]

            score_gaps = competitor_scores - (scores[:, label] + offsets[label])
            offsets[label] += _find_best_offset_change(gold, competitors, score_gaps, label, class_count)

            label_scores = scores[:, label] + offsets[label]
            wins_tie = (label_scores == competitor_scores) & (label < competitors)  # as in argmax
            predicted = np.where((label_scores > competitor_scores) | wins_tie, label, competitors)

    def compute_log_loss(temperature: float) -> float:
        calibrated = softmax((scores + offsets) / temperature)
        return -float(_compute_clipped_log(calibrated)[rows, gold].mean())

    return Calibration((offsets - offsets.mean()).tolist(), min(_TEMPERATURE_GRID, key=compute_log_loss))


def fit_multilabel_calibration(gold: IntArray, probabilities: FloatArray) -> Calibration:
    """Return offsets that move each label's best threshold to 0.5, with the maximum-likelihood temperature.

    Each threshold maximises the sum of macro-F1 and micro-F1. The F1 of a rare label that the model cannot
    discriminate is highest if nearly every sample gets the label, which would degrade every other metric.

    Args:
        gold: Indicators (0 or 1), shape (samples, labels).
        probabilities: Shape (samples, labels).
    """
    scores, is_positive = _compute_log_odds(probabilities), gold == 1
    # A label with a constant probability, such as one absent from the training data, gets no offset.
    is_varying = np.ptp(scores, axis=0) > 0
    offsets = np.zeros(len(is_varying))
    if is_varying.any():
        offsets[is_varying] -= _fit_label_thresholds(is_positive[:, is_varying], scores[:, is_varying])
    margins = np.where(is_positive, 1, -1) * (scores + offsets)

    def compute_log_loss(temperature: float) -> float:
        return float(np.logaddexp(0, -margins / temperature).mean())

    return Calibration(offsets.tolist(), min(_TEMPERATURE_GRID, key=compute_log_loss), independent=True)


def _fit_label_thresholds(is_positive: BoolArray, scores: FloatArray) -> FloatArray:
    """Return each label's threshold, fitted while the other labels stay at the best shared threshold.

    Both arguments have the shape (samples, labels).
    """
    shared_threshold = _fit_shared_threshold(is_positive.ravel(), scores.ravel())
    is_predicted = scores > shared_threshold
    shared_true_positives = (is_predicted & is_positive).sum(axis=0)
    shared_predicted = is_predicted.sum(axis=0)
    support = is_positive.sum(axis=0)
    # A label without positives gets the shared threshold, raised if necessary until no sample exceeds it.
    thresholds: FloatArray = np.maximum(shared_threshold, scores.max(axis=0))
    for label in np.flatnonzero(support):
        candidates, true_positives, predicted = _sweep_thresholds(is_positive[:, label], scores[:, label])
        total_true_positives = shared_true_positives.sum() - shared_true_positives[label] + true_positives
        total_predicted = shared_predicted.sum() - shared_predicted[label] + predicted
        macro_f1_term = 2 * true_positives / (support[label] + predicted) / len(support)
        micro_f1 = 2 * total_true_positives / (support.sum() + total_predicted)
        thresholds[label] = _find_smoothed_peak(candidates, macro_f1_term + micro_f1)
    return thresholds


def _fit_shared_threshold(is_positive: BoolArray, scores: FloatArray) -> float:
    """Return the single threshold that maximises micro-F1. Both arguments are flattened over the labels."""
    if not is_positive.any():
        return 0.0
    candidates, true_positives, predicted = _sweep_thresholds(is_positive, scores)
    return _find_smoothed_peak(candidates, 2 * true_positives / (is_positive.sum() + predicted))


def _sweep_thresholds(is_positive: BoolArray, scores: FloatArray) -> tuple[FloatArray, IntArray, IntArray]:
    """Return candidate thresholds, and the counts of true positives and of predicted positives at each."""
    # The grid is evenly spaced, because one quantile step could contain every positive of a rare label.
    candidates = np.linspace(scores.min(), scores.max(), _THRESHOLD_GRID_SIZE)

    def count_above_candidates(values: FloatArray) -> IntArray:
        return len(values) - np.searchsorted(np.sort(values), candidates, side="right")

    return candidates, count_above_candidates(scores[is_positive]), count_above_candidates(scores)


def _find_best_offset_change(
    gold: IntArray, competitors: IntArray, score_gaps: FloatArray, label: int, class_count: int
) -> float:
    """Return the change in the offset of `label` that maximises smoothed macro-F1.

    For each row, `competitors` has the best other label, and `score_gaps` has that label's score minus the
    score of `label`.
    """
    candidates = np.quantile(score_gaps, np.linspace(0, 1, _THRESHOLD_GRID_SIZE))
    switch_steps = np.searchsorted(candidates, score_gaps, side="right")  # the first candidate above the gap
    counts = sweep_confusion_counts(gold, competitors, label, switch_steps, len(candidates), class_count)
    return _find_smoothed_peak(candidates, counts.macro_f1)


def sweep_confusion_counts(
    gold: IntArray, predicted: IntArray, label: int, switch_steps: IntArray, step_count: int, class_count: int
) -> ConfusionCounts:
    """Return the confusion counts, shape (steps, classes), as the predictions successively become `label`.

    `gold`, `predicted` and `switch_steps` have the shape (samples,). Sample i is predicted as `predicted[i]`
    before step `switch_steps[i]`, and as `label` from that step on.
    """

    def accumulate_changes(classes: IntArray, is_removed: BoolArray, is_added: BoolArray) -> FloatArray:
        """Return the cumulative change in a count, shape (steps, classes).

        At its switch step, a sample in `is_removed` subtracts 1 from its entry of `classes`, and a sample in
        `is_added` adds 1 to `label`.
        """
        removed_cells = switch_steps[is_removed] * class_count + classes[is_removed]
        changes = -np.bincount(removed_cells, minlength=(step_count + 1) * class_count)
        changes[label::class_count] += np.bincount(switch_steps[is_added], minlength=step_count + 1)
        return changes.reshape(-1, class_count)[:step_count].cumsum(axis=0, dtype=np.float64)

    initial = compute_single_label_confusion_counts(gold, predicted, class_count, "miss")
    all_samples = np.ones(len(gold), dtype=bool)
    true_positives = initial.true_positives + accumulate_changes(gold, gold == predicted, gold == label)
    predictions = initial.valid_prediction_counts + accumulate_changes(predicted, all_samples, all_samples)
    return replace(initial, true_positives=true_positives, valid_prediction_counts=predictions)


def _find_smoothed_peak(candidates: FloatArray, objective: FloatArray) -> float:
    """Return the midpoint of the candidates that maximise `objective` after smoothing by a Bartlett window.

    The unsmoothed maximum overfits the validation sample, whereas a broad peak generalises.
    """
    window = np.bartlett(9)
    padded = np.pad(objective, len(window) // 2, mode="edge")
    smoothed = np.convolve(padded, window / window.sum(), mode="valid")
    best_candidates = candidates[smoothed >= smoothed.max() - 1e-9]
    return float(best_candidates.min() + best_candidates.max()) / 2


def _compute_clipped_log(probabilities: FloatArray) -> FloatArray:
    return np.log(np.maximum(probabilities, _MIN_PROBABILITY))


def _compute_log_odds(probabilities: FloatArray) -> FloatArray:
    return _compute_clipped_log(probabilities) - _compute_clipped_log(1 - probabilities)
