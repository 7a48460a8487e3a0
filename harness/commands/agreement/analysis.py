"""Computes the agreement coefficients and the alternative annotator test for each annotation question."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.commands.agreement.annotations import NO_PREDICTION, CandidateAnnotator, get_counted_votes
from harness.commands.agreement.annotator_test import MIN_ALT_TEST_ROWS, AltTestStatistics, run_alt_test
from harness.commands.agreement.coefficients import (
    PairwiseAgreement,
    compute_agreement_with_others,
    compute_alpha_confidence_interval,
    compute_fleiss_kappa,
    compute_krippendorff_alpha,
    compute_leave_one_out_alphas,
    compute_observed_agreement,
    compute_pairwise_agreements,
    has_multiple_votes,
)
from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.core.process_state import limit_native_threads
from harness.data.slices import slice_by_column
from harness.data.split import Split
from harness.evaluation.run_groups import average_ignoring_none
from harness.storage.predictions import Predictions
from harness.tasks.votes import NO_VOTE, AnnotationQuestion


@dataclass(frozen=True)
class AnnotationSet:
    """Annotated rows, with the predictions of the runs that are tested on them."""

    split: Split
    tasks: Sequence[str]
    candidates: Sequence[CandidateAnnotator] = ()
    excludes_ties: bool = False  # True for a run's samples or a carved split, which have only labelled rows.

    def take(self, split: Split, rows: list[int]) -> AnnotationSet:
        """Return the subset at the indices `rows`. `split` must already hold exactly those rows."""
        return replace(self, split=split, candidates=[candidate.take(rows) for candidate in self.candidates])


@dataclass(frozen=True)
class AnnotatorAgreement:
    """The agreement of one annotator with the other annotators."""

    name: str
    agreement_with_others: PairwiseAgreement
    leave_one_out_alpha: float | None  # Krippendorff's alpha without this annotator's votes


@dataclass(frozen=True)
class AltTestResult:
    """The result of the alternative annotator test for one run and one question."""

    run: Predictions
    row_count: int
    invalid_count: int
    statistics: AltTestStatistics | None = None
    skip_reason: str | None = None  # why `statistics` is None
    majority_baseline_passes: bool | None = None  # whether always predicting the most frequent vote passes


@dataclass(frozen=True)
class QuestionAgreement:
    """The statistics of one question: a single-label task, or one label of a multi-label task."""

    task: str
    question: AnnotationQuestion
    row_count: int  # rows with at least two votes
    disputed_count: int
    observed_agreement: float | None
    krippendorff_alpha: float | None
    alpha_confidence_interval: tuple[float, float] | None
    fleiss_kappa: float | None
    pairwise_agreements: Mapping[tuple[str, str], PairwiseAgreement]
    annotators: Sequence[AnnotatorAgreement]  # empty if the data has only vote counts
    alt_test_results: Sequence[AltTestResult]

    @property
    def mean_cohen_kappa(self) -> float | None:
        """The unweighted mean of Cohen's kappa over the annotator pairs for which it is defined."""
        return average_ignoring_none(pair.cohen_kappa for pair in self.pairwise_agreements.values())


@dataclass(frozen=True)
class AgreementAnalysis:
    annotation_set: AnnotationSet
    epsilon: float
    questions: Sequence[QuestionAgreement]
    slices: Mapping[str, Mapping[str, Sequence[QuestionAgreement]]]  # the same questions, by column and value


def analyze_agreement(
    annotation_set: AnnotationSet, epsilon: float, slice_columns: Sequence[str] = ()
) -> AgreementAnalysis:
    """Return the statistics of every question, on all rows and on each slice of `slice_columns`.

    `epsilon` is the cost-benefit margin of the alternative annotator test.
    """
    # The matrix products are small, so additional BLAS threads only add contention on a busy machine.
    with limit_native_threads():
        slices = {}
        for name in slice_columns:
            column, subsets = slice_by_column(annotation_set.split, name)
            slices[column] = {
                subset.value: _analyze_questions(annotation_set.take(subset.split, subset.rows), epsilon)
                for subset in subsets
            }
        return AgreementAnalysis(annotation_set, epsilon, _analyze_questions(annotation_set, epsilon), slices)


@dataclass(frozen=True, eq=False)
class _VoteMatrix:
    """The votes on one question."""

    counts: FloatArray  # (rows, choices)
    by_annotator: IntArray  # (rows, annotators), with no columns if the data has only vote counts
    group_indices: IntArray | None  # (rows,)

    def take(self, row_mask: BoolArray) -> _VoteMatrix:
        group_indices = None if self.group_indices is None else self.group_indices[row_mask]
        return _VoteMatrix(self.counts[row_mask], self.by_annotator[row_mask], group_indices)

    def evaluate_predictions(self, predictions: IntArray, epsilon: float) -> AltTestStatistics | None:
        return run_alt_test(self.by_annotator, self.counts, predictions, epsilon, self.group_indices)


def _analyze_questions(annotation_set: AnnotationSet, epsilon: float) -> list[QuestionAgreement]:
    return [
        agreement
        for task in annotation_set.tasks
        for agreement in _analyze_task(annotation_set, task, epsilon)
    ]


def _analyze_task(annotation_set: AnnotationSet, task: str, epsilon: float) -> Iterator[QuestionAgreement]:
    split = annotation_set.split
    task_votes = get_counted_votes(split, task)
    assert task_votes
    candidates = [candidate for candidate in annotation_set.candidates if task in candidate.choices]
    for index, question in enumerate(split.kinds[task].annotation_questions):
        names: tuple[str, ...] = ()
        by_annotator = np.empty((len(split), 0), dtype=np.intp)
        if task_votes.by_annotator is not None:
            names = question.annotator_columns
            by_annotator = task_votes.by_annotator[:, index, : len(names)]
        all_votes = _VoteMatrix(task_votes.counts[:, index], by_annotator, split.group_indices)
        row_mask = has_multiple_votes(all_votes.counts)
        votes = all_votes.take(row_mask)
        pairs = compute_pairwise_agreements(votes.by_annotator)
        yield QuestionAgreement(
            task,
            question,
            row_count=len(votes.counts),
            disputed_count=int((np.count_nonzero(votes.counts, axis=1) > 1).sum()),
            observed_agreement=compute_observed_agreement(votes.counts),
            krippendorff_alpha=compute_krippendorff_alpha(votes.counts),
            alpha_confidence_interval=compute_alpha_confidence_interval(
                all_votes.counts, all_votes.group_indices
            ),
            fleiss_kappa=compute_fleiss_kappa(votes.counts),
            pairwise_agreements={(names[a], names[b]): pair for (a, b), pair in pairs.items()},
            annotators=_analyze_annotators(names, votes),
            alt_test_results=[
                _evaluate_candidate(candidate, task, candidate.choices[task][row_mask, index], votes, epsilon)
                for candidate in candidates
            ],
        )


def _analyze_annotators(names: Sequence[str], votes: _VoteMatrix) -> list[AnnotatorAgreement]:
    alphas = compute_leave_one_out_alphas(votes.by_annotator, votes.counts)
    return [
        AnnotatorAgreement(name, compute_agreement_with_others(annotator_votes, votes.counts), alpha)
        for name, annotator_votes, alpha in zip(names, votes.by_annotator.T, alphas, strict=True)
    ]


def _evaluate_candidate(
    candidate: CandidateAnnotator, task: str, predictions: IntArray, votes: _VoteMatrix, epsilon: float
) -> AltTestResult:
    """Return the result of the alternative annotator test on the rows that have a prediction."""
    has_prediction = predictions != NO_PREDICTION
    predictions, votes = predictions[has_prediction], votes.take(has_prediction)
    result = AltTestResult(candidate.run, len(predictions), int((predictions == NO_VOTE).sum()))
    if task in candidate.unscorable_tasks:
        return replace(result, skip_reason="the run is incomplete")
    if not votes.by_annotator.shape[1]:
        return replace(result, skip_reason="the test needs a column for each annotator, under `annotators`")
    statistics = votes.evaluate_predictions(predictions, epsilon)
    if statistics is None:
        reason = f"no annotator has {MIN_ALT_TEST_ROWS} rows with both a prediction and another vote"
        return replace(result, skip_reason=reason)
    # Under strong class imbalance, epsilon alone can let a constant prediction pass.
    majority_predictions = np.full(len(predictions), votes.counts.sum(axis=0).argmax())
    baseline = votes.evaluate_predictions(majority_predictions, epsilon)
    baseline_passes = baseline is not None and baseline.is_passing
    return replace(result, statistics=statistics, majority_baseline_passes=baseline_passes)
