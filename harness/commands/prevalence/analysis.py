"""Estimates each label's prevalence in a corpus and its groups, and tests the differences between groups.

The estimator is prediction-powered inference (Angelopoulos et al. 2023), from a model's predictions for
every row and an annotator's labels for a random sample.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.metrics.prediction_powered import (
    MIN_ANNOTATED_ROWS_PER_GROUP,
    AnnotatedSample,
    WeightedProportionSum,
    compute_prevalence_confidence_interval,
    compute_required_annotation_counts,
    estimate_ppi_prevalence,
)
from harness.metrics.sampling_design import compute_effective_sample_size
from harness.metrics.significance import apply_holm_correction
from harness.tasks.shapes import LabelShape

MAX_COMPARED_GROUPS = 40
_MAX_RANDOM_Z_SCORE = 4.5  # A larger deviation, in standard errors, indicates a non-random sample.

ConfidenceInterval = tuple[float, float]


@dataclass(frozen=True, eq=False)
class RowGrouping:
    names: Sequence[str]
    codes: IntArray  # (rows,) indices into `names`


@dataclass(frozen=True, eq=False)
class PrevalenceInputs:
    """A model's predictions for every row of a corpus, and an annotator's labels for some rows.

    The two functions take a label index and return a (rows,) array, so that a large corpus needs no
    (labels, rows) matrix.
    """

    labels: Sequence[str]
    shape: LabelShape
    has_prediction: BoolArray  # (rows,)
    get_model_labels: Callable[[int], BoolArray]
    get_model_probabilities: Callable[[int], FloatArray]
    annotated_rows: IntArray  # row indices
    human_labels: BoolArray  # (labels, annotated rows)
    inclusion_probabilities: FloatArray  # (annotated rows,)
    is_seen_in_training: BoolArray | None = None  # (rows,), if the probabilities are stratified by it

    @property
    def is_binary(self) -> bool:
        """Whether there are two labels whose prevalences sum to one."""
        return self.shape.are_complementary(len(self.labels))


@dataclass(frozen=True)
class PrevalenceEstimate:
    value: float | None  # None if too few rows are annotated
    confidence_interval: ConfidenceInterval | None
    naive_value: float | None  # from the model's labels alone, among the rows that have one
    annotated_positive_count: int  # the rows that are annotated with this label


@dataclass(frozen=True)
class GroupPrevalence:
    name: str
    row_count: int
    annotated_count: int
    estimates: Sequence[PrevalenceEstimate]  # by label index

    @property
    def has_estimate(self) -> bool:
        return self.estimates[0].value is not None


@dataclass(frozen=True)
class PrevalenceContrast:
    """The difference in one label's prevalence between two groups."""

    label_index: int
    group_a: str
    group_b: str
    delta: float  # B minus A
    confidence_interval: ConfidenceInterval
    adjusted_p_value: float  # by Holm's method
    p_value: float


@dataclass(frozen=True)
class PrevalenceBreakdown:
    """The results for one column of --by."""

    column: str
    groups: Sequence[GroupPrevalence]
    contrasts: Sequence[PrevalenceContrast]


@dataclass(frozen=True)
class PrevalenceAnalysis:
    labels: Sequence[str]
    is_binary: bool
    overall: GroupPrevalence
    unlabelled_count: int  # the rows without a prediction
    margin_of_error: float
    additional_annotation_counts: Sequence[int]  # by label index, to reach `margin_of_error`
    breakdowns: Sequence[PrevalenceBreakdown]
    is_sample_unrepresentative: bool
    seen_count: int  # the rows seen in training, if they are a separate stratum, and otherwise 0


def analyze_prevalence(
    inputs: PrevalenceInputs, groupings: Mapping[str, RowGrouping], margin_of_error: float
) -> PrevalenceAnalysis:
    """Return the prediction-powered estimates for the whole corpus and for each of `groupings`.

    `margin_of_error` is the target half-width of the confidence interval, as a fraction.
    """
    row_count, annotated_rows = len(inputs.has_prediction), inputs.annotated_rows
    label_indices = range(len(inputs.labels))
    sample = AnnotatedSample(
        inputs.human_labels,
        np.array([inputs.get_model_labels(index)[annotated_rows] for index in label_indices]),
        np.array([inputs.get_model_probabilities(index)[annotated_rows] for index in label_indices]),
        inputs.inclusion_probabilities,
    )
    single_group = RowGrouping(["all"], np.zeros(row_count, np.intp))
    [overall], estimates = _estimate_groups(inputs, sample, single_group, min_annotated_rows=1)
    # Further annotations are needed among the unseen rows, since the training rows have labels.
    is_unseen = _compute_unseen_mask(inputs)
    unseen_count, unseen_annotated_count = int(is_unseen.sum()), int(is_unseen[annotated_rows].sum())
    required_counts = compute_required_annotation_counts(
        estimates["all"], unseen_annotated_count, unseen_count, margin_of_error
    )
    breakdowns = []
    for column, grouping in groupings.items():
        groups, estimates = _estimate_groups(inputs, sample, grouping, MIN_ANNOTATED_ROWS_PER_GROUP)
        breakdowns.append(PrevalenceBreakdown(column, groups, _compare_groups(estimates, inputs.is_binary)))
    return PrevalenceAnalysis(
        labels=inputs.labels,
        is_binary=inputs.is_binary,
        overall=overall,
        unlabelled_count=int((~inputs.has_prediction).sum()),
        margin_of_error=margin_of_error,
        additional_annotation_counts=(required_counts - unseen_annotated_count).tolist(),
        breakdowns=breakdowns,
        is_sample_unrepresentative=_is_sample_unrepresentative(inputs, sample),
        seen_count=row_count - unseen_count,
    )


def _compute_unseen_mask(inputs: PrevalenceInputs) -> BoolArray:
    """Return a mask of the rows outside the stratum of training rows."""
    if inputs.is_seen_in_training is None:
        return np.ones_like(inputs.has_prediction)
    return ~inputs.is_seen_in_training


def has_disproportionate_sampling(breakdown: PrevalenceBreakdown) -> bool:
    """Return whether some group has far more or far fewer annotated rows than uniform sampling would give."""
    row_counts = np.array([group.row_count for group in breakdown.groups])
    annotated_counts = np.array([group.annotated_count for group in breakdown.groups])
    expected_counts = annotated_counts.sum() * row_counts / row_counts.sum()
    # After the Anscombe transform, a Poisson count of any size has a standard error of about 1.
    z_scores = 2 * np.abs(np.sqrt(annotated_counts + 3 / 8) - np.sqrt(expected_counts + 3 / 8))
    return bool((z_scores > _MAX_RANDOM_Z_SCORE).any())


def _estimate_groups(
    inputs: PrevalenceInputs, sample: AnnotatedSample, grouping: RowGrouping, min_annotated_rows: int
) -> tuple[list[GroupPrevalence], dict[str, WeightedProportionSum]]:
    """Return every group's results, and by name the estimates of those with enough annotated rows.

    Each group is treated as a separate corpus, since a model's error rates differ between groups.
    """

    def sum_by_group(values: FloatArray | BoolArray) -> FloatArray:
        return np.asarray(np.bincount(grouping.codes, values, len(grouping.names)), dtype=float)

    label_count = len(inputs.labels)
    row_counts, predicted_counts = np.bincount(grouping.codes), sum_by_group(inputs.has_prediction)
    # These arrays have the shape (labels, groups).
    label_counts = np.array([sum_by_group(inputs.get_model_labels(index)) for index in range(label_count)])
    probability_sums = np.array(
        [sum_by_group(inputs.get_model_probabilities(index)) for index in range(label_count)]
    )
    mean_probabilities = probability_sums / row_counts
    annotated_codes = grouping.codes[inputs.annotated_rows]
    is_unseen = _compute_unseen_mask(inputs)
    min_unseen_counts = np.minimum(sum_by_group(is_unseen), min_annotated_rows)
    unseen_counts = np.bincount(annotated_codes, is_unseen[inputs.annotated_rows], len(grouping.names))
    groups, estimates = [], {}
    for code, name in enumerate(grouping.names):
        group_sample = sample.take(np.flatnonzero(annotated_codes == code))
        annotated_count = len(group_sample.inclusion_probabilities)
        values: list[float | None] = [None] * label_count
        intervals: Sequence[ConfidenceInterval | None] = [None] * label_count
        naive_values: list[float | None] = [None] * label_count
        if annotated_count >= min_annotated_rows and unseen_counts[code] >= min_unseen_counts[code]:
            unconstrained = estimate_ppi_prevalence(group_sample, mean_probabilities[:, code])
            estimates[name] = inputs.shape.constrain_prevalence(unconstrained)
            low, high = compute_prevalence_confidence_interval(estimates[name])
            values = estimates[name].value.tolist()
            intervals = list(zip(low.tolist(), high.tolist(), strict=True))
        if predicted_counts[code]:
            naive_values = (label_counts[:, code] / predicted_counts[code]).tolist()
        positive_counts = group_sample.human_labels.sum(axis=1).tolist()
        by_label = map(PrevalenceEstimate, values, intervals, naive_values, positive_counts, strict=True)
        groups.append(GroupPrevalence(name, int(row_counts[code]), annotated_count, list(by_label)))
    return groups, estimates


def _compare_groups(
    estimates: Mapping[str, WeightedProportionSum], is_binary: bool
) -> list[PrevalenceContrast]:
    """Return a contrast for every pair of groups and every label, Holm-corrected as one family of tests."""
    if not 2 <= len(estimates) <= MAX_COMPARED_GROUPS:
        return []
    names, stacked = list(estimates), WeightedProportionSum.stack(list(estimates.values()))
    a_indices, b_indices = np.triu_indices(len(names), 1)
    deltas = stacked.take(b_indices).subtract(stacked.take(a_indices))  # (pairs, labels)
    low, high = np.clip(deltas.compute_confidence_interval(), -1, 1)
    p_values = deltas.compute_p_value()
    # The two labels of a binary task give the same test, which counts once in the family.
    family = p_values[:, :1] if is_binary else p_values
    adjusted_family = np.reshape(apply_holm_correction(family.ravel().tolist()), family.shape)
    adjusted_p_values = np.broadcast_to(adjusted_family, p_values.shape)
    pair_count, label_count = p_values.shape
    return [
        PrevalenceContrast(
            label_index=label_index,
            group_a=names[a_indices[pair]],
            group_b=names[b_indices[pair]],
            delta=float(deltas.value[pair, label_index]),
            confidence_interval=(float(low[pair, label_index]), float(high[pair, label_index])),
            adjusted_p_value=float(adjusted_p_values[pair, label_index]),
            p_value=float(p_values[pair, label_index]),
        )
        for label_index in range(label_count)
        for pair in range(pair_count)
    ]


def _is_sample_unrepresentative(inputs: PrevalenceInputs, sample: AnnotatedSample) -> bool:
    """Return whether the model's label distribution differs significantly between `sample` and the corpus.

    The model's labels are known for every row, so they can test whether the sample is random.
    """
    corpus_fractions = np.array(
        [inputs.get_model_labels(index).mean() for index in range(len(inputs.labels))]
    )
    weights = 1 / sample.inclusion_probabilities
    sample_fractions = np.average(sample.model_labels, axis=1, weights=weights)
    # After the arcsine transform, the standard error is the same for every fraction, even a small one.
    differences = np.arcsin(np.sqrt(np.minimum(sample_fractions, 1))) - np.arcsin(np.sqrt(corpus_fractions))
    z_scores = 2 * np.sqrt(compute_effective_sample_size(weights)) * np.abs(differences)
    return bool((z_scores > _MAX_RANDOM_Z_SCORE).any())
