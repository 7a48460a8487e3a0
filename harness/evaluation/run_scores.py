"""The detailed scores of one run: per class, per slice, against annotator votes, and its errors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from harness.core.array_types import FloatArray
from harness.core.config import InvalidPolicy, ScoringSpec
from harness.data.slices import slice_by_column
from harness.evaluation.run_groups import RunGroup
from harness.evaluation.scores import RunGroupScores, find_absent_labels, score_run_group, score_slice
from harness.storage.predictions import Predictions
from harness.tasks.kind import ScoreLegend


@dataclass(frozen=True)
class ClassScores:
    precision: float
    recall: float
    f1: float
    support: int


@dataclass(frozen=True)
class ClassificationReport:
    """The per-class scores of one task, their averages and the confusion matrix."""

    per_class: Mapping[str, ClassScores]
    macro: ClassScores
    weighted: ClassScores
    micro: ClassScores
    accuracy: float
    legend: ScoreLegend
    confusion_matrix: Sequence[Sequence[int]]  # shape (labels, confusion_columns)
    confusion_columns: Sequence[str]
    absent_labels: Sequence[str]  # These have no gold sample, and `macro` excludes them.


@dataclass(frozen=True)
class VoteScores:
    """A run's scores on one task in relation to the annotators' votes.

    Attributes:
        subset_scores: The scores on the "unanimous" and the "disputed" samples. An empty subset is omitted.
        total_variation_distances: The mean total variation distance between the predicted probabilities and
            the vote distribution, in each subset and in "all".
    """

    subset_scores: Mapping[str, RunGroupScores]
    total_variation_distances: Mapping[str, float]


@dataclass(frozen=True)
class Misclassification:
    id: str
    text: str
    gold: str
    predicted: str
    confidence: float | None  # the probability of the incorrect prediction; the maximum if there are several
    answer: str  # the raw response


@dataclass(frozen=True)
class RunScores:
    predictions: Predictions
    scoring: ScoringSpec
    classification_reports: Mapping[str, ClassificationReport]  # by scored task
    slices: Mapping[str, Mapping[str, RunGroupScores]]  # by column and value
    vote_scores: Mapping[str, VoteScores]  # by task that has votes
    misclassifications: Mapping[str, Sequence[Misclassification]]  # by task; empty unless requested

    @cached_property
    def scores(self) -> RunGroupScores:
        """The scores with confidence intervals. They are lazy: they are slow, and the report omits them."""
        return score_run_group(RunGroup([self.predictions]), self.scoring)


def score_run(
    predictions: Predictions,
    scoring: ScoringSpec,
    slice_columns: Sequence[str] = (),
    max_misclassifications: int | None = None,
) -> RunScores:
    """Return the detailed scores of a run, with at most `max_misclassifications` errors for each task."""
    group = RunGroup([predictions])
    reports = {
        task: _build_classification_report(predictions, task, scoring.invalid_policy)
        for task in group.tasks
        if group.can_score(task)
    }
    slice_scores = {}
    for slice_column in slice_columns:
        column, slices = slice_by_column(predictions.split, slice_column)
        slice_scores[column] = {
            data_slice.value: score_slice(group, data_slice, scoring) for data_slice in slices
        }
    vote_scores = {
        task: scores for task in reports if (scores := compute_vote_scores(predictions, task, scoring))
    }
    misclassifications = {}
    if max_misclassifications:
        for task in group.tasks:
            misclassifications[task] = find_misclassifications(predictions, task, max_misclassifications)
    return RunScores(predictions, scoring, reports, slice_scores, vote_scores, misclassifications)


def compute_vote_scores(predictions: Predictions, task: str, scoring: ScoringSpec) -> VoteScores | None:
    """Return the scores by annotator agreement, or None if `task` has no votes."""
    split, probabilities = predictions.split, predictions.tasks[task].probabilities
    gold = split.gold[task]
    if gold.votes is None:
        return None
    subset_masks = {
        "unanimous": gold.votes.is_unanimous & gold.is_labelled,
        "disputed": gold.votes.is_disputed & gold.is_labelled,
    }
    subset_scores = {}
    for name, mask in subset_masks.items():
        if rows := np.flatnonzero(mask).tolist():
            subset = predictions.take(split.take_slice(rows, name), rows)
            subset_scores[name] = score_run_group(RunGroup([subset]), scoring)
    mean_distances = {}
    if probabilities is not None:
        # The total variation distance is the fraction of the votes that must change for an exact match.
        differences = np.abs(split.kinds[task].to_choice_probabilities(probabilities) - gold.votes.fractions)
        distances = differences.sum(axis=2).mean(axis=1) / 2
        for name, mask in (subset_masks | {"all": gold.is_labelled}).items():
            has_distance = mask & ~np.isnan(distances)
            if has_distance.any():
                mean_distances[name] = float(distances[has_distance].mean())
    return VoteScores(subset_scores, mean_distances)


def find_misclassifications(predictions: Predictions, task: str, max_count: int) -> list[Misclassification]:
    """Return at most `max_count` misclassified samples, by descending confidence.

    Samples without probabilities come last, in the order of the split. Invalid responses are excluded,
    because `audit` reports them.
    """
    split, task_predictions = predictions.split, predictions.tasks[task]
    kind, gold, labels = split.kinds[task], split.gold[task], task_predictions.labels
    rows = np.flatnonzero(gold.is_labelled & kind.is_valid(labels) & ~kind.is_correct(gold, labels))
    confidences = np.full(len(rows), np.nan)
    if task_predictions.probabilities is not None:
        choices = kind.to_vote_choices(labels[rows])
        probabilities = kind.to_choice_probabilities(task_predictions.probabilities[rows])
        choice_probabilities = np.take_along_axis(probabilities, choices[:, :, np.newaxis], axis=2)[:, :, 0]
        is_incorrect = choices != kind.to_vote_choices(gold.labels[rows])
        confidences = (choice_probabilities * is_incorrect).max(axis=1)
    order = np.argsort(-confidences, kind="stable")[:max_count]
    return [
        Misclassification(
            id=split.ids[row],
            text=split.texts[row],
            gold=kind.format_label(gold.labels[row]),
            predicted=kind.format_label(labels[row]),
            confidence=None if np.isnan(confidence) else confidence,
            answer=task_predictions.responses[row],
        )
        for row, confidence in zip(rows[order].tolist(), confidences[order].tolist(), strict=True)
    ]


def compute_per_class_f1(
    group: RunGroup, task: str, scores_by_run: Mapping[Predictions, RunScores]
) -> dict[str, float]:
    """Return each label's F1, averaged over the group's runs in the same way as its score.

    A label is omitted if it has no gold sample. The result is empty if the group lacks `task`.
    """
    if task not in group.tasks:
        return {}
    reports = {run: scores_by_run[run].classification_reports[task] for run in group.get_task_runs(task)}

    def average_f1(label: str) -> float:
        return group.average_over_runs(task, lambda run: reports[run].per_class[label].f1) or 0.0

    absent_labels = find_absent_labels(group.split, task)
    return {
        label: average_f1(label) for label in group.split.kinds[task].labels if label not in absent_labels
    }


def _build_classification_report(
    predictions: Predictions, task: str, policy: InvalidPolicy
) -> ClassificationReport:
    kind, gold = predictions.split.kinds[task], predictions.split.gold[task]
    predicted = predictions.tasks[task].labels
    counts = kind.compute_confusion_counts(gold, predicted, policy)
    per_class_metrics = counts.precision, counts.recall, counts.f1
    sample_count = int(gold.is_labelled.sum())

    def average_scores(average: Callable[[FloatArray], FloatArray]) -> ClassScores:
        precision, recall, f1 = (float(average(values)) for values in per_class_metrics)
        return ClassScores(precision, recall, f1, sample_count)

    per_class = {}
    for index, label in enumerate(kind.labels):
        precision, recall, f1 = (float(values[index]) for values in per_class_metrics)
        per_class[label] = ClassScores(precision, recall, f1, int(counts.support[index]))
    return ClassificationReport(
        per_class,
        macro=average_scores(counts.compute_macro_average),
        weighted=average_scores(counts.compute_weighted_average),
        micro=ClassScores(
            float(counts.micro_precision), float(counts.micro_recall), float(counts.micro_f1), sample_count
        ),
        accuracy=float(counts.accuracy),
        legend=kind.score_legend,
        confusion_matrix=kind.compute_confusion_matrix(gold, predicted).tolist(),
        confusion_columns=kind.confusion_columns,
        absent_labels=find_absent_labels(predictions.split, task),
    )
