"""Design-based variance estimation from jackknife influence values, for independent or clustered samples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.metrics.confidence_intervals import RepeatVariance, SamplingDistribution
from harness.metrics.estimates import PairedEstimate, RepeatEstimates, subtract_estimates
from harness.metrics.jackknife import PSEUDO_COUNT_PAIRS
from harness.metrics.significance import PairedPermutationTest


@dataclass(frozen=True, eq=False)
class SamplingDesign:
    """How the samples of a split were drawn. Each array has the shape (samples,).

    Attributes:
        group_indices: Each sample's group, if the samples were drawn in groups.
        block_indices: Each sample's block. Blocks are the clusters of a run with rotated few-shot examples.
        is_forced: The samples that `--limit` may have kept only so that their label is represented.
        crossed_block_indices: The blocks of the runs whose blocks differ from `block_indices`.
    """

    group_indices: IntArray | None = None
    block_indices: IntArray | None = None
    is_forced: BoolArray | None = None
    crossed_block_indices: Sequence[IntArray] = ()

    def compute_score_distribution(self, estimate: PairedEstimate) -> SamplingDistribution:
        """Return the sampling distribution of a score.

        As in the Agresti-Coull interval, the pseudo-observations shift the centre and add to the variance.
        """
        result = estimate.jackknife_result
        distribution = self._compute_distribution(estimate, added_variance=result.pseudo_count_variance)
        return replace(distribution, center_shift=result.pseudo_count_shift)

    def compute_difference_distribution(
        self, before: PairedEstimate, after: PairedEstimate, permutation_test: PairedPermutationTest
    ) -> SamplingDistribution:
        """Return the sampling distribution of the paired difference `after` minus `before`.

        The pseudo-observations can only widen the interval. Their variance is a lower bound on the variance,
        and their shift extends the interval on one side instead of moving its centre.
        """
        difference = subtract_estimates(before, after)
        result = difference.jackknife_result
        distribution = self._compute_distribution(difference, min_variance=result.pseudo_count_variance)
        padding = _extend_padding(distribution.interval_padding, result.pseudo_count_shift)
        return replace(distribution, interval_padding=padding, permutation_test=permutation_test)

    def _compute_distribution(
        self, estimate: PairedEstimate, *, added_variance: float = 0, min_variance: float = 0
    ) -> SamplingDistribution:
        result = estimate.jackknife_result

        def compute_variance(clusters: SamplingClusters) -> float:
            jackknife_variance = clusters.compute_jackknife_variance(result.influence_values)
            return max(jackknife_variance + added_variance, min_variance)

        sampling_units = clusters = SamplingClusters.from_assignments(result.is_included, self.group_indices)
        if estimate.has_rotated_examples and self.block_indices is not None:
            clusters = SamplingClusters.from_assignments(result.is_included, self.block_indices)
        variance = compute_variance(clusters)
        # Multiway clustering (Cameron, Gelbach and Miller, 2011), with no negative term.
        for block_indices in self.crossed_block_indices:
            crossed_clusters = SamplingClusters.from_assignments(result.is_included, block_indices)
            variance += max(compute_variance(crossed_clusters) - compute_variance(sampling_units), 0)
        return SamplingDistribution(
            result.value,
            variance,
            clusters.degrees_of_freedom,
            reducible_variance=min(compute_variance(sampling_units), variance),
            interval_padding=_extend_padding((0, 0), self._estimate_shift_without_forced_samples(estimate)),
            repeat_variances={
                key: _compute_repeat_variance(repeats, clusters) for key, repeats in estimate.repeats.items()
            },
        )

    def _estimate_shift_without_forced_samples(self, estimate: PairedEstimate) -> float:
        """Return the linear approximation of the change in `estimate` if the forced samples are deleted."""
        if self.is_forced is None:
            return 0.0
        result = estimate.jackknife_result
        remaining_count = max(int((result.is_included & ~self.is_forced).sum()), 1)
        forced_influence = float(result.influence_values[self.is_forced].sum())
        return -forced_influence * int(result.is_included.sum()) / remaining_count


@dataclass(frozen=True)
class SamplingClusters:
    """The independent sampling units, which are samples, groups or blocks.

    Attributes:
        cluster_indices: Each sample's cluster, shape (samples,), or None if the samples are independent.
        cluster_sizes: The number of included samples in each cluster, shape (clusters,).
    """

    cluster_indices: IntArray | None
    cluster_sizes: IntArray

    @staticmethod
    def from_assignments(is_included: BoolArray, cluster_indices: IntArray | None) -> SamplingClusters:
        """Return the clusters of the included samples. Both arguments have the shape (samples,).

        The samples are treated as independent if `cluster_indices` is None or they all lie in one cluster.
        """
        if cluster_indices is not None:
            sizes = np.bincount(cluster_indices[is_included], minlength=int(cluster_indices.max()) + 1)
            if np.count_nonzero(sizes) > 1:
                return SamplingClusters(cluster_indices, sizes)
        return SamplingClusters(None, is_included.astype(np.intp))

    @property
    def degrees_of_freedom(self) -> float:
        """The effective number of clusters minus 1. Independent samples include the pseudo-observations."""
        if self.cluster_indices is None:
            return float(self.cluster_sizes.sum()) + 2 * PSEUDO_COUNT_PAIRS - 1
        return compute_effective_degrees_of_freedom(self.cluster_sizes)

    def compute_jackknife_variance(self, influence_values: FloatArray) -> float:
        """Return the delete-one-cluster jackknife variance from `influence_values`, shape (samples,).

        The effect of deleting a cluster is approximated by the sum of its samples' influence values.
        """
        sample_count = int(self.cluster_sizes.sum())
        if self.cluster_indices is None:
            # This avoids `@`, because synchronising BLAS threads is slower than the sum on a busy machine.
            return float(np.square(influence_values).sum()) * (sample_count - 1) / sample_count
        cluster_sums = np.bincount(self.cluster_indices, influence_values, len(self.cluster_sizes))
        # The leverage correction makes the variance unbiased for a mean of independent samples, whatever the
        # sizes of the clusters.
        leverages = self.cluster_sizes / sample_count
        sum_of_squares = float(cluster_sums @ (cluster_sums / (1 - leverages)))
        return sum_of_squares * ((sample_count - 1) / sample_count) ** 2


def compute_effective_sample_size(weights: FloatArray | IntArray) -> float:
    """Return Kish's effective sample size, sum(w)² / sum(w²), of units with these weights or sizes."""
    fractions = weights / weights.sum()
    return 1 / float(fractions @ fractions)


def compute_effective_degrees_of_freedom(weights: FloatArray | IntArray) -> float:
    """Return Kish's effective sample size minus 1, but at least 1."""
    return max(compute_effective_sample_size(weights) - 1, 1)


def _compute_repeat_variance(repeats: RepeatEstimates, clusters: SamplingClusters) -> RepeatVariance:
    """Return the runs' values, with the variance of their mean due to the run-by-sample interaction."""
    run_count = len(repeats.values)
    interactions = repeats.influences - repeats.influences.mean(axis=0)
    variance_sum = sum(map(clusters.compute_jackknife_variance, interactions))
    return RepeatVariance(repeats.values, variance_sum / (run_count - 1) / run_count)


def _extend_padding(padding: tuple[float, float], shift: float) -> tuple[float, float]:
    """Return `padding` with a negative `shift` added to its lower end, or a positive one to its upper end."""
    return padding[0] + min(shift, 0), padding[1] + max(shift, 0)
