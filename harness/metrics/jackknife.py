"""The delete-one jackknife, which gives the influence values behind the intervals and tests of scores.

If all predictions in a small sample are correct, or all are incorrect, the jackknife variance is zero. As in
the Agresti-Coull interval for a proportion, two correct and two incorrect pseudo-observations are therefore
added first. They affect the confidence interval but never the score.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from harness.core.array_types import BoolArray, FloatArray, IntArray

PSEUDO_COUNT_PAIRS = 2.0  # Each pair is one correct and one incorrect pseudo-observation.
_FINITE_DIFFERENCE_STEP = 1e-3  # in samples


@dataclass(frozen=True, eq=False)
class JackknifeResult:
    """A statistic with the influence value of each sample.

    Attributes:
        value: The statistic on the observed samples, without pseudo-observations.
        is_included: A mask of the samples that the statistic uses, shape (samples,).
        influence_values: The decrease in the statistic when each sample is deleted, centred on zero, shape
            (samples,). It is 0 for an excluded sample. These values are on the scale of the statistic, so
            the jackknife variance is (n - 1) / n times their sum of squares.
        pseudo_count_shift: The change in the statistic when the pseudo-observations are added.
        pseudo_count_variance: The pseudo-observations' contribution to the variance.
    """

    value: float
    is_included: BoolArray
    influence_values: FloatArray
    pseudo_count_shift: float
    pseudo_count_variance: float


@dataclass(frozen=True)
class CountPatterns:
    """The distinct count vectors among some samples, for a statistic that depends only on their sum.

    Attributes:
        counts: The counts of one sample of each pattern, shape (patterns, ...).
        frequencies: The number of samples with each pattern, shape (patterns,). It can be fractional.
    """

    counts: FloatArray
    frequencies: FloatArray

    @property
    def total_counts(self) -> FloatArray:
        return np.tensordot(self.frequencies, self.counts, axes=1)


def compute_jackknife(
    statistic: Callable[[FloatArray], FloatArray],
    observed_counts: CountPatterns,
    pseudo_counts: CountPatterns,
    pattern_indices: IntArray,
    is_included: BoolArray,
) -> JackknifeResult:
    """Return `statistic` with its delete-one jackknife influence values, computed once for each pattern.

    Args:
        statistic: A function of summed counts, vectorised over any leading axes.
        observed_counts: The patterns of the included samples.
        pseudo_counts: The Agresti-Coull pseudo-observations, which are added before any sample is deleted.
        pattern_indices: The index in `observed_counts` of each included sample, shape (included samples,).
        is_included: A mask of the included samples, shape (samples,).
    """
    totals = observed_counts.total_counts
    smoothed_totals = totals + pseudo_counts.total_counts
    value, smoothed_value = float(statistic(totals)), float(statistic(smoothed_totals))
    deletion_effects = smoothed_value - statistic(smoothed_totals - observed_counts.counts)
    # A class can have less than one pseudo-observation, so a finite difference replaces a whole deletion.
    perturbed_values = statistic(smoothed_totals - _FINITE_DIFFERENCE_STEP * pseudo_counts.counts)
    pseudo_deletion_effects = (smoothed_value - perturbed_values) / _FINITE_DIFFERENCE_STEP
    return JackknifeResult(
        value,
        is_included,
        compute_influence_values(is_included, deletion_effects[pattern_indices]),
        pseudo_count_shift=smoothed_value - value,
        pseudo_count_variance=float(pseudo_counts.frequencies @ pseudo_deletion_effects**2),
    )


def compute_influence_values(is_included: BoolArray, deletion_effects: FloatArray) -> FloatArray:
    """Return the centred `deletion_effects` of the included samples and 0 elsewhere, shape (samples,)."""
    influence_values = np.zeros(len(is_included))
    influence_values[is_included] = deletion_effects - deletion_effects.mean()
    return influence_values
