"""Prediction-powered inference, checked against published references and cases of perf/prevalence.py."""

import numpy as np
import pytest

from harness.commands.prevalence.poisson_sampling import (
    compute_uncertainty_inclusion_probabilities,
    draw_sequential_poisson_sample,
)
from harness.metrics.prediction_powered import (
    AnnotatedSample,
    compute_prevalence_confidence_interval,
    compute_required_annotation_counts,
    estimate_ppi_prevalence,
    normalize_prevalences,
)
from perf import prevalence as simulation


def estimate_prevalence(gold, probabilities, annotated_rows, inclusion_probability=None):
    row_count = len(annotated_rows)
    inclusion_probabilities = np.full(row_count, inclusion_probability or row_count / len(gold))
    sampled_probabilities = probabilities[annotated_rows]
    sample = AnnotatedSample(
        gold[annotated_rows], sampled_probabilities > 0.5, sampled_probabilities, inclusion_probabilities
    )
    return estimate_ppi_prevalence(sample, probabilities.mean())


def estimate_binomial_proportion(positive_count, row_count):
    """Return the estimate with an uninformative model and a practically infinite corpus."""
    rows = np.arange(row_count)
    return estimate_prevalence(rows < positive_count, np.zeros(row_count), rows, inclusion_probability=1e-9)


def assert_valid_and_narrower_than_classical(outcome):
    assert outcome.coverage >= 0.93
    assert outcome.width_ratio_to_classical < 1
    assert outcome.width_ratio_to_wald < 1


def test_estimates_on_the_politeness_corpus_match_ppi_python(shared_data):
    ppi = pytest.importorskip("ppi_py")
    population = simulation.load_politeness_population(shared_data)
    gold, probabilities = population.truth[1], population.model_probabilities[1]
    for seed in range(50):
        annotated_rows, other_rows = np.split(np.random.default_rng(seed).permutation(len(gold)), [300])
        ppi_arguments = gold[annotated_rows] * 1.0, probabilities[annotated_rows], probabilities[other_rows]
        estimate = estimate_prevalence(gold, probabilities, annotated_rows)
        assert estimate.value == pytest.approx(ppi.ppi_mean_pointestimate(*ppi_arguments)[0], abs=0.005)
        expected_interval = np.ravel(ppi.ppi_mean_ci(*ppi_arguments, alpha=0.05))
        assert compute_prevalence_confidence_interval(estimate) == pytest.approx(expected_interval, abs=0.01)


@pytest.mark.parametrize(
    ("positive_count", "expected"), [(0, (0, 0.0370)), (5, (0.0215, 0.1118)), (50, (0.4038, 0.5962))]
)
def test_uninformative_model_gives_the_wilson_interval(positive_count, expected):
    estimate = estimate_binomial_proportion(positive_count, 100)
    assert compute_prevalence_confidence_interval(estimate) == pytest.approx(expected, abs=6e-4)


def test_difference_has_the_published_score_interval():
    # This is Newcombe's example of 56/70 against 48/80, by Mee's method.
    difference = estimate_binomial_proportion(56, 70).subtract(estimate_binomial_proportion(48, 80))
    assert difference.compute_confidence_interval() == pytest.approx((0.0533, 0.3377), abs=0.002)


def test_interval_has_positive_width_without_observed_model_errors():
    gold = np.arange(10_000) % 2 == 0
    low, high = compute_prevalence_confidence_interval(estimate_prevalence(gold, gold * 1.0, np.arange(100)))
    assert 0.46 < low < 0.475
    assert 0.525 < high < 0.54


def test_underconfident_probabilities_do_not_widen_the_interval():
    confident, underconfident = (
        simulation.simulate(population, "random", 100)
        for population in simulation.simulate_rare_class_populations("excellent", 0.5, 1000)[1:]
    )
    assert underconfident.width_ratio_to_classical < 1.05 * confident.width_ratio_to_classical < 0.5


@pytest.mark.parametrize(("method", "sample_size"), [("random", 300), ("uncertain", 100)])
def test_intervals_on_real_corpora_improve_on_classical_intervals(shared_data, method, sample_size):
    textclass_populations = simulation.load_textclass_populations(shared_data, "en")
    gpt_population = next(
        population for population in textclass_populations if "gpt-4o-2024" in population.name
    )
    for population in (simulation.load_politeness_population(shared_data), gpt_population):
        assert_valid_and_narrower_than_classical(simulation.simulate(population, method, sample_size))


@pytest.mark.parametrize("method", simulation.METHODS)
def test_partly_annotated_sheet_gives_valid_intervals_for_a_rare_class(method):
    population = simulation.simulate_rare_class_populations("alarmist", rows=2000)[1]
    assert_valid_and_narrower_than_classical(
        simulation.simulate(population, method, 300, annotated_count=100)
    )


def test_difference_of_equal_groups_has_the_nominal_false_positive_rate():
    population = simulation.simulate_rare_class_populations("weak", 0.3, 1000)[0]
    coverage, false_positive_rate = simulation.simulate_difference(population, population, "uncertain", 60)
    assert coverage >= 0.93
    assert false_positive_rate == pytest.approx(1 - coverage)


def test_required_annotation_count_reaches_the_margin():
    rng = np.random.default_rng(0)
    gold = rng.random((1, 20_000)) < 0.3
    predicted = gold ^ (rng.random(20_000) < 0.15)

    def estimate_from_first_rows(row_count):
        corpus = AnnotatedSample(gold, predicted, predicted * 1.0, np.full(20_000, row_count / 20_000))
        return estimate_ppi_prevalence(corpus.take(np.arange(row_count)), predicted.mean(axis=1))

    [required_count] = compute_required_annotation_counts(estimate_from_first_rows(400), 400, 20_000, 0.01)
    low, high = compute_prevalence_confidence_interval(estimate_from_first_rows(required_count))
    assert (high - low) / 2 == pytest.approx(0.01, rel=0.1)


@pytest.fixture(params=range(25))
def random_sample(request):
    """An uncertainty sample of a random corpus, and the model's mean probabilities over that corpus."""
    rng = np.random.default_rng(request.param)
    row_count, label_count = rng.integers(60, 400), rng.integers(2, 6)
    labels = np.arange(label_count)[:, None]
    gold = rng.choice(label_count, row_count, p=rng.dirichlet(np.full(label_count, 0.4))) == labels
    noise = rng.dirichlet(np.full(label_count, 0.3), row_count).T
    signal_weight = rng.choice([0, 0.3, 0.6, 1])
    probabilities = signal_weight * gold + (1 - signal_weight) * noise
    sample_size = rng.integers(20, row_count)
    inclusion_probabilities = compute_uncertainty_inclusion_probabilities(
        rng.random(row_count) ** 8, sample_size
    )
    corpus = AnnotatedSample(
        gold, probabilities.argmax(axis=0) == labels, probabilities, inclusion_probabilities
    )
    rows = draw_sequential_poisson_sample(inclusion_probabilities, sample_size, rng.random(row_count))
    return corpus.take(rows), probabilities.mean(axis=1)


def estimate_normalized_prevalences(sample, corpus_means):
    return normalize_prevalences(estimate_ppi_prevalence(sample, corpus_means))


def test_normalized_prevalences_sum_to_one(random_sample):
    assert estimate_normalized_prevalences(*random_sample).value.sum() == pytest.approx(1)


def test_normalized_prevalences_lie_in_nondegenerate_intervals(random_sample):
    prevalences = estimate_normalized_prevalences(*random_sample)
    low, high = compute_prevalence_confidence_interval(prevalences)
    assert ((low >= 0) & (low <= prevalences.value) & (prevalences.value <= high) & (high <= 1)).all()
    assert (high - low > 1e-4).all()


def test_prevalences_do_not_depend_on_row_order(random_sample):
    sample, corpus_means = random_sample
    reversed_sample = sample.take(np.arange(len(sample.inclusion_probabilities))[::-1])
    expected = estimate_normalized_prevalences(sample, corpus_means).value
    assert estimate_normalized_prevalences(reversed_sample, corpus_means).value == pytest.approx(expected)
