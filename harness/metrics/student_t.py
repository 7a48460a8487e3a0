"""Student's t distribution, without SciPy, which takes longer to import than most commands take to run."""

import math
from statistics import NormalDist

_CONTINUED_FRACTION_TOLERANCE = 1e-12
_QUANTILE_TOLERANCE = 1e-7
_MAX_ITERATIONS = 1000


def compute_student_t_tail_probability(t: float, degrees_of_freedom: float) -> float:
    """Return the upper tail probability P(T > t), for `t` >= 0.

    It is half the regularised incomplete beta function I_x(df / 2, 1 / 2), at x = df / (df + t²).
    """
    if t * t == 0:
        return 0.5
    x = degrees_of_freedom / (degrees_of_freedom + t * t)
    one_minus_x = t * t / (degrees_of_freedom + t * t)
    a, b = degrees_of_freedom / 2, 0.5
    prefactor = math.exp(a * math.log(x) + b * math.log(one_minus_x) - _compute_log_beta(a, b))
    # The continued fraction converges quickly below this bound. Above it, I_x(a, b) = 1 - I_(1 - x)(b, a).
    if x < (a + 1) / (a + b + 2):
        return prefactor * _evaluate_continued_fraction(x, a, b) / a / 2
    return (1 - prefactor * _evaluate_continued_fraction(one_minus_x, b, a) / b) / 2


def compute_student_t_quantile(probability: float, degrees_of_freedom: float) -> float:
    """Return the t for which P(T <= t) is `probability`, which must exceed 0.5.

    Newton's method starts at the normal quantile, from which it converges monotonically from below.
    """
    t = NormalDist().inv_cdf(probability)
    for _ in range(_MAX_ITERATIONS):
        residual = compute_student_t_tail_probability(t, degrees_of_freedom) - (1 - probability)
        step = residual / _compute_density(t, degrees_of_freedom)
        t += step
        if step < _QUANTILE_TOLERANCE:
            break
    return t


def _compute_density(t: float, degrees_of_freedom: float) -> float:
    log_kernel = -(degrees_of_freedom + 1) / 2 * math.log1p(t * t / degrees_of_freedom)
    log_beta = _compute_log_beta(degrees_of_freedom / 2, 0.5)
    return math.exp(log_kernel - log_beta) / math.sqrt(degrees_of_freedom)


def _compute_log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


def _evaluate_continued_fraction(x: float, a: float, b: float) -> float:
    """Return the continued fraction of the incomplete beta function I_x(a, b), by Lentz's method."""
    numerator_ratio, denominator_ratio = 1.0, 1 / (1 - (a + b) * x / (a + 1))
    value = denominator_ratio
    for m in range(1, _MAX_ITERATIONS):
        even_term = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        odd_term = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        for term in (even_term, odd_term):
            numerator_ratio = 1 + term / numerator_ratio
            denominator_ratio = 1 / (1 + term * denominator_ratio)
            value *= numerator_ratio * denominator_ratio
        if abs(numerator_ratio * denominator_ratio - 1) < _CONTINUED_FRACTION_TOLERANCE:
            break
    return value
