"""Cascade routing: which samples are escalated to the second model, and which prediction is final."""

import math
import zlib
from collections.abc import Iterable

import numpy as np

from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.storage.predictions import UNANSWERED_REASON, CascadeRouting, TaskPredictions, sum_costs
from harness.tasks.kind import TaskKind

_UNKNOWN_CERTAINTY = -1.0  # sorts before every real certainty


def compute_prediction_certainty(kind: TaskKind, predictions: TaskPredictions) -> FloatArray:
    """Return each sample's certainty, which is -1 if it has no probabilities or an invalid response."""
    if predictions.probabilities is None:
        return np.full(len(predictions.labels), _UNKNOWN_CERTAINTY)
    certainty = np.nan_to_num(kind.compute_certainty(predictions.probabilities), nan=_UNKNOWN_CERTAINTY)
    return np.where(kind.is_valid(predictions.labels), certainty, _UNKNOWN_CERTAINTY)


def compute_tie_breakers(texts: Iterable[str]) -> IntArray:
    """Return each text's CRC-32, which orders equal certainties independently of the row order."""
    return np.fromiter((zlib.crc32(text.encode(errors="replace")) for text in texts), np.intp)


def select_least_certain(certainty: FloatArray, tie_breakers: IntArray, fraction: float) -> IntArray:
    """Return the indices of the least certain samples, at most `fraction` of all.

    The selection for a smaller `fraction` is a subset of that for a larger one.
    """
    count = math.floor(fraction * len(certainty) + 1e-9)  # 0.29 * 100 is slightly below 29
    order = np.lexsort((tie_breakers, certainty))
    candidates, first_excluded = order[:count], order[count : count + 1]
    # Duplicates of a text are either all selected or all excluded.
    has_same_text = np.isin(tie_breakers[candidates], tie_breakers[first_excluded])
    has_same_certainty = np.isin(certainty[candidates], certainty[first_excluded])
    selected: IntArray = candidates[~(has_same_text & has_same_certainty)]
    return selected


def merge_cascade_predictions(
    kind: TaskKind, first: TaskPredictions, second: TaskPredictions, is_escalated: BoolArray
) -> TaskPredictions:
    """Return `first`, with the predictions of `second` in the rows of `is_escalated`.

    An invalid prediction of `second` does not replace a valid one of `first`. An escalated row that has
    no response from the second model yet is unanswered.
    """
    labels, reasons, responses = first.labels.copy(), list(first.reasons), list(first.responses)
    is_answered_by_second = is_escalated & kind.is_valid(second.labels)
    is_replaced = is_answered_by_second | ~kind.is_valid(first.labels)
    for row in np.flatnonzero(is_escalated).tolist():
        if is_replaced[row] or second.reasons[row] == UNANSWERED_REASON:
            labels[row] = second.labels[row]
            reasons[row] = second.reasons[row]
            responses[row] = second.responses[row]
    request_keys_hash = (first.request_keys_hash or "") + (second.request_keys_hash or "")
    first_stage_certainty = compute_prediction_certainty(kind, first).clip(min=0)
    return TaskPredictions(
        labels,
        reasons,
        responses,
        probabilities=None,  # those of the first model would contradict the labels of the second
        cost=sum_costs([first.cost, second.cost]),
        request_keys_hash=request_keys_hash or None,
        cascade_routing=CascadeRouting(is_escalated, is_answered_by_second, first_stage_certainty),
    )
