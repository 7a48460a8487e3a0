"""Post-stratification of the annotated rows by whether the model was trained on them.

A model makes few errors on its training rows, and those rows are often the annotated ones. Their errors say
nothing about the other rows, so each stratum's annotations are weighted to stand for that stratum alone.
"""

import math

import numpy as np

from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.core.errors import InputError
from harness.metrics.prediction_powered import MIN_ANNOTATED_ROWS, MIN_ANNOTATED_ROWS_PER_GROUP
from harness.metrics.sampling_design import compute_effective_sample_size

_MAX_RANDOM_Z_SCORE = 3.0


def poststratify_by_training(
    is_seen: BoolArray, annotated_rows: IntArray, inclusion_probabilities: FloatArray, source_name: str
) -> FloatArray | None:
    """Return the inclusion probabilities of `annotated_rows` within the seen and the unseen stratum.

    `is_seen` has one entry per row of the corpus. Return None if the probabilities need no adjustment: one
    stratum is empty, or it has few annotations and a random sample explains that. Otherwise, a stratum with
    too few annotations raises InputError, whose message names `source_name`.
    """
    if is_seen.all() or not is_seen.any():
        return None
    is_annotation_seen = is_seen[annotated_rows]
    seen_size, unseen_size = int(is_seen.sum()), int((~is_seen).sum())
    seen_count, unseen_count = int(is_annotation_seen.sum()), int((~is_annotation_seen).sum())
    min_unseen_count = min(MIN_ANNOTATED_ROWS, unseen_size)
    proportional_seen_count = math.ceil(seen_size * unseen_count / unseen_size)
    min_seen_count = min(MIN_ANNOTATED_ROWS_PER_GROUP, proportional_seen_count)
    if unseen_count >= min_unseen_count and seen_count >= min_seen_count:
        probabilities = inclusion_probabilities.copy()
        for mask, size in ((is_annotation_seen, seen_size), (~is_annotation_seen, unseen_size)):
            probabilities[mask] = _calibrate_probabilities(probabilities[mask], size)
        return probabilities
    if _is_seen_fraction_random(is_annotation_seen, 1 / inclusion_probabilities, float(is_seen.mean())):
        return None
    if unseen_count < min_unseen_count:
        raise InputError(
            f"{source_name} has {unseen_count:,} annotated rows that the model was not trained on, too few "
            f"for a valid confidence interval. Annotate at least {min_unseen_count} such rows at random, or "
            "draw a sheet with `harness sample`."
        )
    raise InputError(
        f"{source_name} annotates {seen_count:,} of the {seen_size:,} rows that the model was trained on, "
        "too few to estimate their prevalence. Fill in their training labels, or draw a sheet with "
        "`harness sample`."
    )


def _calibrate_probabilities(probabilities: FloatArray, stratum_size: int) -> FloatArray:
    """Return `probabilities`, scaled so that their inverses sum to `stratum_size`, and at most 1."""
    if len(probabilities) == stratum_size:
        return np.ones(stratum_size)
    return np.asarray(np.minimum(probabilities * (1 / probabilities).sum() / stratum_size, 1))


def _is_seen_fraction_random(
    is_annotation_seen: BoolArray, weights: FloatArray, corpus_fraction: float
) -> bool:
    """Return whether the sample's fraction of seen rows is near `corpus_fraction`, on the arcsine scale."""
    sample_fraction = min(float(np.average(is_annotation_seen, weights=weights)), 1)
    difference = math.asin(math.sqrt(sample_fraction)) - math.asin(math.sqrt(corpus_fraction))
    return 2 * math.sqrt(compute_effective_sample_size(weights)) * abs(difference) <= _MAX_RANDOM_Z_SCORE
