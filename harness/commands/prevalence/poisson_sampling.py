"""Sequential Poisson sampling, with uniform or uncertainty-based inclusion probabilities."""

import numpy as np

from harness.core.array_types import FloatArray, IntArray

# Models also make confident errors, so at least this fraction of the probability mass is spread uniformly.
_MIN_UNIFORM_FRACTION = 0.5
_MAX_RELATIVE_WEIGHT = 5.0  # as a multiple of the mean weight
_MAX_INCLUSION_PROBABILITY = 0.8


def compute_uniform_inclusion_probabilities(row_count: int, size: int) -> FloatArray:
    """Return the (rows,) inclusion probabilities of a simple random sample of `size` rows."""
    return np.full(row_count, size / row_count)


def compute_uncertainty_inclusion_probabilities(uncertainty: FloatArray, size: int) -> FloatArray:
    """Return the (rows,) inclusion probabilities for uncertainty sampling, which sum to `size`.

    They increase with `uncertainty`, which has a value from 0 to 1 for each row.
    """
    uniform_probability = size / len(uncertainty)
    # The optimal probability is proportional to the standard deviation of the model's error on the row,
    # which is approximately the square root of the uncertainty.
    weights = np.sqrt(uncertainty)
    if not weights.any() or uniform_probability >= _MAX_INCLUSION_PROBABILITY:
        return compute_uniform_inclusion_probabilities(len(uncertainty), size)
    weights = np.minimum(weights, _MAX_RELATIVE_WEIGHT * weights.mean())
    relative_excess = weights / weights.mean() - 1
    # A row with a probability near 1 would be early in the sheet, which would reveal the model's uncertainty.
    max_scale = (_MAX_INCLUSION_PROBABILITY / uniform_probability - 1) / max(relative_excess.max(), 1e-9)
    scale = min(1 - _MIN_UNIFORM_FRACTION, max_scale)
    probabilities: FloatArray = uniform_probability * (1 + scale * relative_excess)
    return probabilities


def draw_sequential_poisson_sample(
    inclusion_probabilities: FloatArray, size: int, uniform_draws: FloatArray
) -> IntArray:
    """Return the indices of `size` rows, drawn by sequential Poisson sampling.

    `uniform_draws` has the shape (..., rows) and values from 0 to 1, and the result has the shape
    (..., size). The indices are in random order, so any prefix is a smaller sample of the same design.
    """
    return np.argsort(uniform_draws / inclusion_probabilities, axis=-1)[..., :size]
