import pytest
from scipy import stats

from harness.metrics.student_t import compute_student_t_quantile, compute_student_t_tail_probability

pytestmark = pytest.mark.parametrize("degrees_of_freedom", [1, 1.7, 2, 9.3, 31, 900, 1e6])


def test_tail_probability_matches_scipy(degrees_of_freedom):
    for t in (0, 1e-9, 0.3, 1.7, 2, 6, 30):
        expected = stats.t.sf(t, degrees_of_freedom)
        assert compute_student_t_tail_probability(t, degrees_of_freedom) == pytest.approx(expected, rel=1e-6)


def test_quantile_matches_scipy(degrees_of_freedom):
    for probability in (0.8, 0.975):
        expected = stats.t.ppf(probability, degrees_of_freedom)
        assert compute_student_t_quantile(probability, degrees_of_freedom) == pytest.approx(
            expected, rel=1e-6
        )
