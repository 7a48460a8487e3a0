"""Inclusion probabilities in uncertainty sampling, and the sequential Poisson sampling that realises them."""

import numpy as np
import pytest

from harness.commands.prevalence.poisson_sampling import (
    compute_uncertainty_inclusion_probabilities,
    draw_sequential_poisson_sample,
)

UNCERTAINTIES = np.repeat([0, 0.1, 1], [120, 60, 20])
SAMPLE_SIZE = 60
TRIAL_COUNT = 3000


@pytest.fixture(scope="module")
def inclusion_probabilities():
    return compute_uncertainty_inclusion_probabilities(UNCERTAINTIES, SAMPLE_SIZE)


@pytest.fixture(scope="module")
def sampled_rows(inclusion_probabilities):
    uniform_draws = np.random.default_rng(0).random((TRIAL_COUNT, len(UNCERTAINTIES)))
    return draw_sequential_poisson_sample(inclusion_probabilities, SAMPLE_SIZE, uniform_draws)


def test_inclusion_probabilities_sum_to_the_sample_size(inclusion_probabilities):
    assert inclusion_probabilities.sum() == pytest.approx(SAMPLE_SIZE)


def test_uncertain_rows_have_higher_inclusion_probabilities(inclusion_probabilities):
    assert inclusion_probabilities[-1] > 3 * inclusion_probabilities[0]


def test_rows_are_sampled_with_their_inclusion_probabilities(inclusion_probabilities, sampled_rows):
    frequencies = np.bincount(sampled_rows.ravel()) / TRIAL_COUNT
    assert frequencies == pytest.approx(inclusion_probabilities, abs=0.035)


def test_sample_order_is_independent_of_uncertainty(sampled_rows):
    first_mean, last_mean = (
        UNCERTAINTIES[sampled_rows[:, :20]].mean(),
        UNCERTAINTIES[sampled_rows[:, -20:]].mean(),
    )
    assert first_mean == pytest.approx(last_mean, abs=0.01)
