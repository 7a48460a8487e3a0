"""Student's t confidence intervals, p-values and power analysis.

The variance of an estimate has two components: the sampling of test samples, and the variation between
repeated runs (seeds or prompt templates).
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from harness.core.array_types import FloatArray
from harness.metrics.estimates import PairingKey, combine_pseudo_count_shifts
from harness.metrics.significance import PairedPermutationTest
from harness.metrics.student_t import compute_student_t_quantile, compute_student_t_tail_probability

SIGNIFICANCE_LEVEL = 0.05
STATISTICAL_POWER = 0.8
# With rotated examples, the variance between blocks already includes example selection. The variance between
# seeds is added only if it exceeds this multiple of the variance that sampling explains.
_MIN_ROTATED_VARIANCE_RATIO = 4
_MAX_SAMPLE_SIZE_FACTOR = 1e6


@dataclass(frozen=True, eq=False)
class RepeatVariance:
    """The variation among the repeated runs that an estimate averages.

    Attributes:
        values: The value of each run, shape (runs,).
        sampling_variance: The part of `variance_of_mean` that the run-by-sample interaction explains.
    """

    values: FloatArray
    sampling_variance: float

    @property
    def variance_of_mean(self) -> float:
        """The unbiased sample variance of `values`, divided by the number of runs."""
        return float(self.values.var(ddof=1)) / len(self.values)


class _VarianceComponent(NamedTuple):
    variance: float
    degrees_of_freedom: float


@dataclass(frozen=True, eq=False)
class SamplingDistribution:
    """The approximate Student's t distribution of a score, or of a paired difference of scores.

    Attributes:
        value: The point estimate.
        variance: The sampling variance over the independent units, which are samples, groups or blocks.
        degrees_of_freedom: The degrees of freedom of `variance`.
        reducible_variance: The part of `variance` that is inversely proportional to the sample size.
        center_shift: The centre of the confidence interval minus `value`, as in the Agresti-Coull interval.
        interval_padding: The amounts added to the lower bound (at most 0) and the upper bound (at least 0).
        repeat_variances: The variation between runs, for each factor that the runs differ in.
        permutation_test: A second test that a difference must pass to be significant.
    """

    value: float
    variance: float
    degrees_of_freedom: float
    reducible_variance: float
    center_shift: float = 0.0
    interval_padding: tuple[float, float] = (0.0, 0.0)
    repeat_variances: Mapping[PairingKey, RepeatVariance] = field(default_factory=dict)
    permutation_test: PairedPermutationTest = field(default_factory=PairedPermutationTest)

    def compute_confidence_interval(self, min_value: float, max_value: float) -> tuple[float, float]:
        """Return the 95% Student's t interval, clipped to the range from `min_value` to `max_value`.

        The interval is extended to contain `value`, and to contain 0 if the permutation test does not reject.
        """
        variance, degrees_of_freedom = self._total_variance
        critical_value = compute_student_t_quantile(1 - SIGNIFICANCE_LEVEL / 2, degrees_of_freedom)
        half_width = critical_value * math.sqrt(variance)
        lower_center, upper_center = self._padded_centers
        contained_values = [lower_center - half_width, upper_center + half_width, self.value]
        if self.permutation_test.compute_p_value(self.value) >= SIGNIFICANCE_LEVEL:
            contained_values.append(0.0)
        return max(min(contained_values), min_value), min(max(contained_values), max_value)

    def compute_p_value(self) -> float:
        """Return the two-sided p-value for the null hypothesis that the true value is 0.

        It is the larger of the p-values of the t-test and the paired permutation test. It is below 0.05
        exactly when the confidence interval excludes 0.
        """
        lower_center, upper_center = self._padded_centers
        if lower_center <= 0 <= upper_center:
            return 1.0
        variance, degrees_of_freedom = self._total_variance
        t_statistic = min(abs(lower_center), abs(upper_center)) / math.sqrt(variance)
        t_test_p_value = 2 * compute_student_t_tail_probability(t_statistic, degrees_of_freedom)
        return max(t_test_p_value, self.permutation_test.compute_p_value(self.value))

    def compute_minimum_detectable_effect(self, sample_size_factor: float = 1) -> float:
        """Return the minimum detectable effect at 80% power, with `sample_size_factor` times the samples.

        It is (t_0.975 + t_0.8) times the standard error, plus the permutation test's continuity correction.
        The sampling variance is the larger of the jackknife variance and the permutation variance.
        """
        sampling_variance = max(self.reducible_variance, self.permutation_test.variance)
        standard_error = math.sqrt(self.between_run_variance + sampling_variance / sample_size_factor)
        continuity_correction = self.permutation_test.continuity_correction / sample_size_factor
        return self._power_multiplier * standard_error + continuity_correction

    def compute_required_sample_size_factor(self) -> float | None:
        """Return the multiple of the sample size at which the minimum detectable effect is `abs(value)`.

        The factor is found by bisection on a log scale. Return None if no factor up to a million suffices.
        """
        if self.compute_minimum_detectable_effect(_MAX_SAMPLE_SIZE_FACTOR) >= abs(self.value):
            return None
        low, high = 1 / _MAX_SAMPLE_SIZE_FACTOR, _MAX_SAMPLE_SIZE_FACTOR
        while high / low > 1 + 1e-6:
            middle = math.sqrt(low * high)
            if self.compute_minimum_detectable_effect(middle) > abs(self.value):
                low = middle
            else:
                high = middle
        return high

    @property
    def between_run_variance(self) -> float:
        """The variance from seeds, few-shot examples or prompt templates. More samples do not reduce it."""
        return self._total_variance.variance - self.reducible_variance

    @property
    def _padded_centers(self) -> tuple[float, float]:
        """The points from which the half-width extends to the lower bound and to the upper bound."""
        center = self.value + self.center_shift
        return center + self.interval_padding[0], center + self.interval_padding[1]

    @cached_property
    def _power_multiplier(self) -> float:
        """The minimum detectable effect in standard errors, t_0.975 + t_0.8."""
        return sum(
            compute_student_t_quantile(probability, self._total_variance.degrees_of_freedom)
            for probability in (1 - SIGNIFICANCE_LEVEL / 2, STATISTICAL_POWER)
        )

    @cached_property
    def _total_variance(self) -> _VarianceComponent:
        """`variance` plus the between-run variance that it does not already include.

        The degrees of freedom are a weighted harmonic mean of those of the runs and those of the samples.
        """
        repeats = [repeat for key, repeat in self.repeat_variances.items() if _adds_variance(key, repeat)]
        if not repeats:
            return _VarianceComponent(self.variance, self.degrees_of_freedom)
        observed_variance = sum(repeat.variance_of_mean for repeat in repeats)
        excess_variance = max(observed_variance - sum(repeat.sampling_variance for repeat in repeats), 0)
        total_variance = self.variance + excess_variance
        run_degrees_of_freedom = _compute_welch_satterthwaite_degrees_of_freedom(
            [_VarianceComponent(repeat.variance_of_mean, len(repeat.values) - 1) for repeat in repeats]
        )
        # The Welch-Satterthwaite equation would square these weights. With three seeds its coverage is only
        # 91%, because a few runs often agree by chance. For the same reason, `run_weight` is larger than
        # the fraction of the total that `excess_variance` accounts for.
        run_weight = min((2 * excess_variance + observed_variance) / 3 / total_variance, 1)
        reciprocal = run_weight / run_degrees_of_freedom + (1 - run_weight) / self.degrees_of_freedom
        return _VarianceComponent(total_variance, 1 / reciprocal)


def average_independent_distributions(distributions: Sequence[SamplingDistribution]) -> SamplingDistribution:
    """Return the distribution of the unweighted mean of estimates on independent sets of samples.

    The degrees of freedom follow the Welch-Satterthwaite equation. Repeated runs with equal pairing keys are
    not independent, so their values are added run by run.
    """
    count = len(distributions)
    repeat_variances: dict[PairingKey, RepeatVariance] = {}
    for distribution in distributions:
        for key, repeat in distribution.repeat_variances.items():
            values, sampling_variance = repeat.values / count, repeat.sampling_variance / count**2
            if paired := repeat_variances.get(key):
                values = values + paired.values
                sampling_variance += paired.sampling_variance
            repeat_variances[key] = RepeatVariance(values, sampling_variance)
    components = [_VarianceComponent(term.variance, term.degrees_of_freedom) for term in distributions]
    return SamplingDistribution(
        value=fmean(term.value for term in distributions),
        variance=fmean(term.variance for term in distributions) / count,
        degrees_of_freedom=_compute_welch_satterthwaite_degrees_of_freedom(components),
        reducible_variance=fmean(term.reducible_variance for term in distributions) / count,
        center_shift=combine_pseudo_count_shifts([term.center_shift for term in distributions]),
        interval_padding=(
            fmean(term.interval_padding[0] for term in distributions),
            fmean(term.interval_padding[1] for term in distributions),
        ),
        repeat_variances=repeat_variances,
        permutation_test=PairedPermutationTest.average_independent(
            [term.permutation_test for term in distributions]
        ),
    )


def _adds_variance(key: PairingKey, repeat: RepeatVariance) -> bool:
    """Return whether the variation between these runs is included in the total variance."""
    threshold = _MIN_ROTATED_VARIANCE_RATIO * repeat.sampling_variance if key.varies_by_block else 0
    return repeat.variance_of_mean > threshold


def _compute_welch_satterthwaite_degrees_of_freedom(components: Sequence[_VarianceComponent]) -> float:
    """Return the effective degrees of freedom of a sum of independent variance estimates."""
    total = sum(component.variance for component in components)
    if not total:  # For example, MCC has no variance if the gold labels and predictions are all one label.
        return min(component.degrees_of_freedom for component in components)
    return 1 / sum(
        (variance / total) ** 2 / degrees_of_freedom for variance, degrees_of_freedom in components
    )
