"""Inter-annotator agreement on one question: Krippendorff's alpha, Fleiss' kappa and Cohen's kappa.

The functions share these parameters, and return None for a coefficient that is undefined:

- `counts`: (rows, choices) vote counts. Every row must have at least two votes, unless stated otherwise.
- `votes`: (rows, annotators) choice indices, negative for no vote.
- `annotator_votes`: one column of `votes`.
"""

from dataclasses import dataclass, replace

import numpy as np

from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.metrics.estimates import PairedEstimate
from harness.metrics.jackknife import PSEUDO_COUNT_PAIRS, CountPatterns, compute_jackknife
from harness.metrics.sampling_design import SamplingDesign, compute_effective_degrees_of_freedom


@dataclass(frozen=True)
class PairwiseAgreement:
    """The agreement between two sources of votes, on the rows that both voted on."""

    row_count: int
    observed_agreement: float | None
    cohen_kappa: float | None


def has_multiple_votes(counts: FloatArray) -> BoolArray:
    """Return a mask of the rows with at least two votes. `counts` may have rows with fewer."""
    mask: BoolArray = counts.sum(axis=1) > 1
    return mask


def compute_observed_agreement(counts: FloatArray) -> float | None:
    """Return the probability that two votes on the same row match, averaged over the rows."""
    if not len(counts):
        return None
    return float(np.mean(1 - _compute_row_disagreement(counts) / counts.sum(axis=1)))


def compute_fleiss_kappa(counts: FloatArray) -> float | None:
    """Return Fleiss' kappa.

    Every row has equal weight, whatever its number of votes. If all rows have the same number, this is
    Fleiss' original formula.
    """
    observed_agreement = compute_observed_agreement(counts)
    if observed_agreement is None:
        return None
    choice_probabilities = (counts / counts.sum(axis=1, keepdims=True)).mean(axis=0)
    return _compute_kappa(observed_agreement, float(choice_probabilities @ choice_probabilities))


def compute_krippendorff_alpha(counts: FloatArray) -> float | None:
    """Return Krippendorff's alpha for nominal data."""
    return _compute_alpha_if_defined(_compute_alpha_terms(counts).sum(axis=0))


def compute_leave_one_out_alphas(votes: IntArray, counts: FloatArray) -> list[float | None]:
    """Return, for each annotator, Krippendorff's alpha without that annotator's votes."""
    terms = _compute_alpha_terms(counts)
    sums = terms.sum(axis=0)
    alphas = []
    for annotator_votes in votes.T:
        # Only the terms of this annotator's rows change.
        rows = np.flatnonzero(annotator_votes >= 0)
        other_counts = subtract_annotator_votes(annotator_votes[rows], counts[rows])
        new_terms = _compute_alpha_terms(other_counts[has_multiple_votes(other_counts)])
        change = new_terms.sum(axis=0) - terms[rows].sum(axis=0)
        alphas.append(_compute_alpha_if_defined(sums + change))
    return alphas


def compute_alpha_confidence_interval(
    counts: FloatArray, group_indices: IntArray | None = None
) -> tuple[float, float] | None:
    """Return the 95% jackknife confidence interval of Krippendorff's alpha.

    `counts` may have rows with fewer than two votes. With `group_indices`, which has the cluster of each
    row, the jackknife deletes whole clusters.
    """
    row_mask = has_multiple_votes(counts)
    counts = counts[row_mask]
    if compute_krippendorff_alpha(counts) is None:
        return None
    counts = counts[:, counts.any(axis=0)]
    observations = CountPatterns(_compute_alpha_terms(counts), np.ones(len(counts)))
    pseudo_observations = _build_pseudo_observations(counts)
    jackknife = compute_jackknife(
        _compute_alpha_from_sums, observations, pseudo_observations, np.arange(len(counts)), row_mask
    )
    distribution = SamplingDesign(group_indices).compute_score_distribution(PairedEstimate(jackknife))
    if group_indices is not None and len(np.unique(group_indices[row_mask])) > 1:
        cluster_limit = _compute_cluster_degrees_of_freedom(counts, group_indices[row_mask])
        degrees_of_freedom = min(distribution.degrees_of_freedom, cluster_limit)
        distribution = replace(distribution, degrees_of_freedom=degrees_of_freedom)
    # One pseudo-observation can outweigh all the real votes for a rare choice. The result therefore covers
    # both the shifted and the unshifted interval, so that pseudo-observations can only widen it.
    bounds = [
        *distribution.compute_confidence_interval(-1, 1),
        *replace(distribution, center_shift=0).compute_confidence_interval(-1, 1),
    ]
    return min(bounds), max(bounds)


def compute_pairwise_agreements(votes: IntArray) -> dict[tuple[int, int], PairwiseAgreement]:
    """Return the observed agreement and Cohen's kappa of each pair of annotators with a row in common.

    A key is a pair of annotator indices, in increasing order.
    """
    # Matrix products count for all pairs at once, since crowdsourced data has thousands of pairs.
    has_vote = (votes >= 0).astype(np.float64)
    row_counts = has_vote.T @ has_vote
    match_counts, cross_match_counts = np.zeros_like(row_counts), np.zeros_like(row_counts)
    for choice in range(votes.max(initial=0) + 1):
        has_choice = (votes == choice).astype(np.float64)
        match_counts += has_choice.T @ has_choice
        # Entry (a, b) counts a's votes for `choice` on the rows that b voted on.
        marginal_counts = has_choice.T @ has_vote
        cross_match_counts += marginal_counts * marginal_counts.T
    is_pair = np.triu(row_counts, k=1) > 0
    pairs = np.argwhere(is_pair).tolist()
    return {
        (a, b): _build_pairwise_agreement(int(row_count), match_count, cross_match_count)
        for (a, b), row_count, match_count, cross_match_count in zip(
            pairs, row_counts[is_pair], match_counts[is_pair], cross_match_counts[is_pair], strict=True
        )
    }


def compute_agreement_with_others(annotator_votes: IntArray, counts: FloatArray) -> PairwiseAgreement:
    """Return the observed agreement and Cohen's kappa of an annotator with a random other vote on each row.

    Unlike the majority of the other votes, a random one is defined for tied rows.
    """
    rows = np.flatnonzero(annotator_votes >= 0)
    choices = annotator_votes[rows]
    other_counts = subtract_annotator_votes(choices, counts[rows])
    other_probabilities = other_counts / other_counts.sum(axis=1, keepdims=True)
    match_count = other_probabilities[np.arange(len(rows)), choices].sum()
    cross_match_count = np.bincount(choices, minlength=counts.shape[1]) @ other_probabilities.sum(axis=0)
    return _build_pairwise_agreement(len(rows), float(match_count), float(cross_match_count))


def subtract_annotator_votes(annotator_votes: IntArray, counts: FloatArray) -> FloatArray:
    """Return `counts` without the votes of one annotator."""
    other_counts: FloatArray = counts - (annotator_votes[:, np.newaxis] == np.arange(counts.shape[1]))
    return other_counts


def _compute_row_disagreement(counts: FloatArray) -> FloatArray:
    """Return, for each row, the sum over its votes of the fraction of its other votes that differ."""
    vote_counts = counts.sum(axis=1)
    disagreement: FloatArray = (vote_counts**2 - (counts**2).sum(axis=1)) / (vote_counts - 1)
    return disagreement


def _compute_alpha_terms(counts: FloatArray) -> FloatArray:
    """Return (rows, 1 + choices) terms, whose column sums are the sufficient statistics of alpha.

    Column 0 is the row's disagreement, and the other columns are its vote counts.
    """
    return np.column_stack([_compute_row_disagreement(counts), counts])


def _compute_alpha_from_sums(sums: FloatArray) -> FloatArray:
    observed_disagreement, choice_totals = sums[..., 0], sums[..., 1:]
    vote_count = choice_totals.sum(axis=-1)
    expected_disagreement = (vote_count**2 - (choice_totals**2).sum(axis=-1)) / (vote_count - 1)
    alpha: FloatArray = 1 - observed_disagreement / expected_disagreement
    return alpha


def _compute_alpha_if_defined(sums: FloatArray) -> float | None:
    used_choice_count = np.count_nonzero(sums[1:])
    return float(_compute_alpha_from_sums(sums)) if used_choice_count > 1 else None


def _build_pseudo_observations(counts: FloatArray) -> CountPatterns:
    """Return Agresti-Coull pseudo-observations: two unanimous rows and two evenly split rows.

    Each has the mean number of votes, and its weight is divided equally among the choices.
    """
    choice_count, mean_vote_count = counts.shape[1], counts.sum(axis=1).mean()
    unanimous_rows = mean_vote_count * np.eye(choice_count)
    tied_rows = (unanimous_rows + np.roll(unanimous_rows, 1, axis=0)) / 2
    weights = np.full(2 * choice_count, PSEUDO_COUNT_PAIRS / choice_count)
    return CountPatterns(_compute_alpha_terms(np.vstack([unanimous_rows, tied_rows])), weights)


def _compute_cluster_degrees_of_freedom(counts: FloatArray, group_indices: IntArray) -> float:
    """Return the effective degrees of freedom, with each cluster weighted by its minority votes.

    Alpha depends on the votes for the rarer choices, and a few clusters may contain all of them.
    """
    minority_counts = counts.sum(axis=1) - counts[:, counts.sum(axis=0).argmax()]
    return compute_effective_degrees_of_freedom(np.bincount(group_indices, minority_counts))


def _build_pairwise_agreement(
    row_count: int, match_count: float, cross_match_count: float
) -> PairwiseAgreement:
    """`match_count` is out of `row_count` rows, and `cross_match_count` is out of all pairs of those rows."""
    if not row_count:
        return PairwiseAgreement(0, None, None)
    observed_agreement = float(match_count / row_count)
    expected_agreement = float(cross_match_count / row_count**2)
    kappa = _compute_kappa(observed_agreement, expected_agreement)
    return PairwiseAgreement(row_count, observed_agreement, kappa)


def _compute_kappa(observed_agreement: float, expected_agreement: float) -> float | None:
    """Return the chance-corrected agreement, or None if `expected_agreement` is 1."""
    if expected_agreement < 1:
        return (observed_agreement - expected_agreement) / (1 - expected_agreement)
    return None
