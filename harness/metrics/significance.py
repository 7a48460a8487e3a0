"""The paired permutation test of two systems, and corrections for multiple comparisons."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from harness.core.array_types import FloatArray

# With more than this effective number of unequal effects, the continuity correction is scaled down.
_MAX_FULLY_CORRECTED_EFFECTS = 10
_MIN_RELATIVE_EFFECT = 1e-4  # An effect below this fraction of the largest one is a rounding error.
_FINITE_DIFFERENCE_STEP = 1e-4  # in counts
_GAUSS_LEGENDRE_NODES = 0.5 + np.array([-0.5, 0.5]) / math.sqrt(3)  # the two-point rule on [0, 1]


@dataclass(frozen=True)
class PairedPermutationTest:
    """The normal approximation to the paired permutation (sign-flip) test.

    Under the null hypothesis, the two systems' predictions for each sample are swapped with probability 0.5.
    For accuracy, this is McNemar's test with a continuity correction. Unlike the jackknife t-test, it stays
    valid if the systems disagree on only a few samples, such as four that all favour one system.

    Attributes:
        variance: The variance of the difference under the null hypothesis.
        continuity_correction: The amount subtracted from the absolute difference before it is standardised.
    """

    variance: float = 0.0
    continuity_correction: float = 0.0

    @staticmethod
    def from_effects(effects: FloatArray) -> PairedPermutationTest:
        """Return the test for a difference that is the sum of `effects`, shape (samples,).

        The variance is sum(e²), and the continuity correction is sqrt(sum(e⁴) / sum(e²)). If all nonzero
        effects have one magnitude, the correction is that magnitude, which is half the lattice spacing.
        """
        magnitudes = np.abs(effects)
        magnitudes = magnitudes[magnitudes > _MIN_RELATIVE_EFFECT * magnitudes.max()]
        if not len(magnitudes):
            return PairedPermutationTest()
        variance = float(magnitudes @ magnitudes)
        correction = math.sqrt(float((magnitudes**4).sum()) / variance)
        if magnitudes.min() < 0.99 * magnitudes.max():
            # A sum of many effects with unequal magnitudes is nearly continuous and needs less correction.
            effective_count = variance / correction**2
            correction *= min(_MAX_FULLY_CORRECTED_EFFECTS / effective_count, 1)
        return PairedPermutationTest(variance, correction)

    @staticmethod
    def average_independent(tests: Sequence[PairedPermutationTest]) -> PairedPermutationTest:
        """Return the test for the unweighted mean of independent differences."""
        count = len(tests)
        return PairedPermutationTest(
            variance=sum(test.variance for test in tests) / count**2,
            continuity_correction=max(test.continuity_correction for test in tests) / count,
        )

    def compute_p_value(self, difference: float) -> float:
        """Return the two-sided p-value of the observed `difference`.

        Return 0 if `variance` is 0. Callers take the maximum with the t-test's p-value, which then applies.
        """
        if not self.variance:
            return 0.0
        z_statistic = max(abs(difference) - self.continuity_correction, 0) / math.sqrt(self.variance)
        return 2 * NormalDist().cdf(-z_statistic)


def compute_mean_gradient(
    statistic: Callable[[FloatArray], FloatArray], before: FloatArray, after: FloatArray
) -> FloatArray:
    """Return the gradient of `statistic`, averaged over the line from the counts `before` to `after`.

    The gradient is a forward finite difference, and the average uses two-point Gauss-Legendre quadrature.
    `statistic` must be vectorised over a leading axis. The result has the shape of `before`.
    """
    steps = _FINITE_DIFFERENCE_STEP * np.eye(before.size).reshape(-1, *before.shape)
    points = [before + node * (after - before) for node in _GAUSS_LEGENDRE_NODES]
    changes: FloatArray = np.mean([statistic(point + steps) - statistic(point) for point in points], axis=0)
    return changes.reshape(before.shape) / _FINITE_DIFFERENCE_STEP


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return the p-values, in their original order, adjusted by Holm's step-down method.

    The method controls the family-wise error rate.
    """
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(scaled)
    return [min(1.0, p_value) for p_value in adjusted.tolist()]


def apply_benjamini_yekutieli_correction(p_values: Sequence[float]) -> list[float]:
    """Return the p-values, in their original order, adjusted by the Benjamini-Yekutieli step-up method.

    The method controls the false discovery rate under arbitrary dependence between the tests.
    """
    order, ranks = np.argsort(p_values), np.arange(1, len(p_values) + 1)
    scaled = np.asarray(p_values)[order] * len(ranks) * (1 / ranks).sum() / ranks
    adjusted = np.empty(len(ranks))
    adjusted[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return [min(1.0, p_value) for p_value in adjusted.tolist()]
