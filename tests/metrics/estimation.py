"""Estimates and distributions of single-label predictions, for the tests of the statistical methods."""

import numpy as np

from harness.core.config import Metric
from harness.metrics.estimates import PairedEstimate
from harness.metrics.sampling_design import SamplingDesign
from harness.metrics.significance import PairedPermutationTest
from tests.helpers import make_split


def estimate_metric(gold, predicted, metric="accuracy", class_count=2, probabilities=None, policy="error"):
    split = make_split(gold, class_count)
    result = split.kinds["t"].jackknife_metric(
        Metric(*metric.split(":")), split.gold["t"], np.array(predicted), probabilities, policy
    )
    return PairedEstimate(result)


def compute_score_distribution(*arguments, **keywords):
    """Return the distribution of `estimate_metric` with these arguments, for independent samples."""
    return SamplingDesign().compute_score_distribution(estimate_metric(*arguments, **keywords))


def compute_difference_distribution(gold, before, after, metric="accuracy", class_count=2):
    split = make_split(gold, class_count)
    effects = split.kinds["t"].compute_permutation_effects(
        Metric(*metric.split(":")), split.gold["t"], [before], [after], "error"
    )
    return SamplingDesign().compute_difference_distribution(
        estimate_metric(gold, before, metric, class_count),
        estimate_metric(gold, after, metric, class_count),
        PairedPermutationTest.from_effects(effects),
    )


def compute_accuracy_difference(sample_count, fixed_count, regressed_count):
    """Return the distribution of the difference between two systems with these discordant counts."""
    gold = np.arange(sample_count) % 2
    before = flip_labels(gold, slice(fixed_count))
    after = flip_labels(gold, slice(fixed_count, fixed_count + regressed_count))
    return compute_difference_distribution(gold, before, after)


def flip_labels(gold, rows):
    """Return binary predictions that are incorrect exactly in `rows`."""
    predicted = gold.copy()
    predicted[rows] ^= 1
    return predicted


def simulate_three_class_predictions(seed, sample_count):
    """Return gold labels with class imbalance, predicted labels and probabilities."""
    rng = np.random.default_rng(seed)
    gold = rng.choice(3, sample_count, p=[0.15, 0.6, 0.25])
    logits = rng.standard_normal((sample_count, 3)) + 1.2 * np.eye(3)[gold]
    return gold, logits.argmax(axis=1), np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)
