"""The alternative annotator test, or alt-test (Calderon, Reichart and Dror 2025).

It tests whether a model can replace an annotator. Each annotator is held out in turn, and on each row the
annotator and the model are scored by their agreement with the remaining votes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from harness.commands.agreement.coefficients import subtract_annotator_votes
from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.metrics.confidence_intervals import SIGNIFICANCE_LEVEL
from harness.metrics.sampling_design import SamplingClusters
from harness.metrics.significance import apply_benjamini_yekutieli_correction
from harness.metrics.student_t import compute_student_t_tail_probability

MIN_ALT_TEST_ROWS = 30  # per annotator, for the t-test
# Epsilon is the cost-benefit margin: the advantage that an annotator may have, since a model costs less.
ALT_TEST_EPSILONS = {"crowd": 0.1, "experts": 0.2}


@dataclass(frozen=True)
class AnnotatorComparison:
    """The comparison of the model with one held-out annotator. A tied row counts as a win for both."""

    annotator_index: int
    row_count: int
    annotator_advantage_probability: float  # the fraction of rows that the annotator wins
    model_advantage_probability: float
    p_value: float  # The null hypothesis is that the annotator's advantage is at least epsilon.
    adjusted_p_value: float  # by the Benjamini-Yekutieli procedure

    @property
    def is_significant(self) -> bool:
        return self.adjusted_p_value <= SIGNIFICANCE_LEVEL


@dataclass(frozen=True)
class AltTestStatistics:
    comparisons: Sequence[AnnotatorComparison]

    @property
    def win_count(self) -> int:
        """The number of annotators for whom the null hypothesis is rejected."""
        return sum(comparison.is_significant for comparison in self.comparisons)

    @property
    def winning_rate(self) -> float:
        return self.win_count / len(self.comparisons)

    @property
    def is_passing(self) -> bool:
        return self.winning_rate >= 0.5

    @property
    def advantage_probability(self) -> float:
        """The fraction of rows that the model wins, averaged over the annotators."""
        return fmean(comparison.model_advantage_probability for comparison in self.comparisons)


def run_alt_test(
    votes: IntArray,
    counts: FloatArray,
    predictions: IntArray,
    epsilon: float,
    group_indices: IntArray | None = None,
) -> AltTestStatistics | None:
    """Return the alternative annotator test's statistics, or None if no annotator has enough rows.

    Args:
        votes: (rows, annotators) choice indices, negative for no vote. Every row has at least two votes.
        counts: (rows, choices) vote counts.
        predictions: (rows,) the model's choice indices, negative for an invalid response.
        epsilon: The cost-benefit margin, as a fraction of rows.
        group_indices: (rows,) the cluster of each row, if the rows are not independent.
    """
    wins_by_annotator = {
        index: _compute_win_indicators(annotator_votes, counts, predictions)
        for index, annotator_votes in enumerate(votes.T)
        if np.count_nonzero(annotator_votes >= 0) >= MIN_ALT_TEST_ROWS
    }
    if not wins_by_annotator:
        return None
    p_values = [_compute_p_value(wins, epsilon, group_indices) for wins in wins_by_annotator.values()]
    adjusted_p_values = apply_benjamini_yekutieli_correction(p_values)
    comparisons = [
        AnnotatorComparison(
            annotator_index=index,
            row_count=len(wins.rows),
            annotator_advantage_probability=float(wins.annotator.mean()),
            model_advantage_probability=float(wins.model.mean()),
            p_value=p_value,
            adjusted_p_value=adjusted_p_value,
        )
        for (index, wins), p_value, adjusted_p_value in zip(
            wins_by_annotator.items(), p_values, adjusted_p_values, strict=True
        )
    ]
    return AltTestStatistics(comparisons)


class _WinIndicators(NamedTuple):
    rows: IntArray  # the indices of the rows that the annotator voted on
    annotator: BoolArray  # for each of `rows`, whether the annotator wins it
    model: BoolArray


def _compute_win_indicators(
    annotator_votes: IntArray, counts: FloatArray, predictions: IntArray
) -> _WinIndicators:
    rows = np.flatnonzero(annotator_votes >= 0)
    annotator_votes, predictions = annotator_votes[rows], predictions[rows]
    other_counts = subtract_annotator_votes(annotator_votes, counts[rows])
    positions = np.arange(len(rows))
    annotator_scores = other_counts[positions, annotator_votes]
    # An invalid response agrees with no vote.
    model_scores = np.where(predictions >= 0, other_counts[positions, predictions], 0)
    return _WinIndicators(rows, annotator_scores >= model_scores, model_scores >= annotator_scores)


def _compute_p_value(wins: _WinIndicators, epsilon: float, group_indices: IntArray | None) -> float:
    """Return the p-value of a one-sided paired t-test that the annotator's advantage is below `epsilon`."""
    differences = wins.annotator.astype(np.float64) - wins.model
    row_count = len(differences)
    excess = float(differences.mean()) - epsilon
    # Sorting makes the floating-point sum independent of the row order.
    variance = float(np.sort(differences).var(ddof=1)) / row_count
    degrees_of_freedom = row_count - 1.0
    if group_indices is not None:
        # The published test has no clusters, so they may only make it more conservative. The jackknife is
        # centred on epsilon, not on the mean: a few clusters whose mean is low by chance also vary little.
        clusters = SamplingClusters.from_assignments(np.ones(row_count, dtype=bool), group_indices[wins.rows])
        cluster_variance = clusters.compute_jackknife_variance((differences - epsilon) / (row_count - 1))
        variance = max(variance, cluster_variance)
        degrees_of_freedom = min(degrees_of_freedom, clusters.degrees_of_freedom)
    if not variance:  # Every row has the same outcome, so the t statistic is infinite.
        return 0.0 if excess < 0 else 1.0
    tail = compute_student_t_tail_probability(abs(excess) / math.sqrt(variance), degrees_of_freedom)
    return tail if excess < 0 else 1 - tail
