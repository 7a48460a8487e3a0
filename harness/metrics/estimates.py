"""Averages and differences of estimates on the same samples, which stay paired by sample and by run.

The influence values of a linear combination of estimates are that combination of their influence values.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from harness.core.array_types import BoolArray, FloatArray
from harness.metrics.jackknife import JackknifeResult


@dataclass(frozen=True)
class PairingKey:
    """The random factor that repeated runs differ in. Estimates with equal keys are paired run by run.

    Attributes:
        identifiers: The factor's levels, such as the seeds or the names of the prompt templates.
        varies_by_block: Whether the factor is redrawn for each block of samples, so that the variance between
            blocks already includes its effect.
    """

    identifiers: Hashable
    varies_by_block: bool = False


@dataclass(frozen=True, eq=False)
class RepeatEstimates:
    """The estimate of each repeated run."""

    values: FloatArray  # shape (runs,)
    influences: FloatArray  # shape (runs, samples)


@dataclass(frozen=True, eq=False)
class PairedEstimate:
    """An estimate with the per-sample and per-run terms that paired comparisons need.

    Attributes:
        jackknife_result: The value and the influence value of each sample.
        has_rotated_examples: Whether the samples of each block shared their few-shot examples.
        repeats: The repeated runs that the estimate averages, for each factor that they differ in.
    """

    jackknife_result: JackknifeResult
    has_rotated_examples: bool = False
    repeats: Mapping[PairingKey, RepeatEstimates] = field(default_factory=dict)


def average_over_repeats(estimates: Sequence[PairedEstimate], pairing_key: PairingKey) -> PairedEstimate:
    """Return the mean of repeated runs, with their individual estimates recorded under `pairing_key`.

    The runs share their samples, so averaging reduces neither the shift nor the variance that the
    pseudo-counts add.
    """
    if len(estimates) == 1:
        return estimates[0]
    results = [estimate.jackknife_result for estimate in estimates]
    mean = _combine_linearly(
        estimates,
        [1 / len(results)] * len(results),
        value=fmean(result.value for result in results),
        pseudo_count_shift=fmean(result.pseudo_count_shift for result in results),
        pseudo_count_variance=fmean(result.pseudo_count_variance for result in results),
    )
    repeats = RepeatEstimates(
        values=np.array([result.value for result in results]),
        influences=np.stack([result.influence_values for result in results]),
    )
    return replace(mean, repeats={**mean.repeats, pairing_key: repeats})


def average_over_tasks(estimates: Sequence[PairedEstimate]) -> PairedEstimate:
    """Return the unweighted mean over tasks. The tasks' pseudo-observations are treated as independent."""
    results = [estimate.jackknife_result for estimate in estimates]
    return _combine_linearly(
        estimates,
        [1 / len(results)] * len(results),
        value=fmean(result.value for result in results),
        pseudo_count_shift=combine_pseudo_count_shifts([result.pseudo_count_shift for result in results]),
        pseudo_count_variance=fmean(result.pseudo_count_variance for result in results) / len(results),
    )


def combine_pseudo_count_shifts(shifts: Sequence[float]) -> float:
    """Return the pseudo-count shift of a mean of k estimates: the mean of `shifts` divided by sqrt(k).

    The shifts usually have the same sign. Their plain mean would not shrink with k, as the standard error
    does, and would bias the confidence interval.
    """
    return fmean(shifts) / math.sqrt(len(shifts))


def subtract_estimates(before: PairedEstimate, after: PairedEstimate) -> PairedEstimate:
    """Return the paired difference `after` minus `before`. Their pseudo-count variances add."""
    before_result, after_result = before.jackknife_result, after.jackknife_result
    return _combine_linearly(
        [before, after],
        [-1, 1],
        value=after_result.value - before_result.value,
        pseudo_count_shift=after_result.pseudo_count_shift - before_result.pseudo_count_shift,
        pseudo_count_variance=after_result.pseudo_count_variance + before_result.pseudo_count_variance,
    )


def _combine_linearly(
    estimates: Sequence[PairedEstimate],
    weights: Sequence[float],
    *,
    value: float,
    pseudo_count_shift: float,
    pseudo_count_variance: float,
) -> PairedEstimate:
    """Return an estimate with the given scalars, and weighted sums of the influence values and repeats."""
    influence_values = np.zeros_like(estimates[0].jackknife_result.influence_values)
    is_included: BoolArray = np.zeros_like(estimates[0].jackknife_result.is_included)
    repeats: dict[PairingKey, RepeatEstimates] = {}
    for estimate, weight in zip(estimates, weights, strict=True):
        influence_values += weight * estimate.jackknife_result.influence_values
        is_included |= estimate.jackknife_result.is_included
        for key, runs in estimate.repeats.items():
            values, influences = weight * runs.values, weight * runs.influences
            if paired := repeats.get(key):
                values, influences = values + paired.values, influences + paired.influences
            repeats[key] = RepeatEstimates(values, influences)
    result = JackknifeResult(value, is_included, influence_values, pseudo_count_shift, pseudo_count_variance)
    return PairedEstimate(result, any(estimate.has_rotated_examples for estimate in estimates), repeats)
