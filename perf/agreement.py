"""The interval coverage of Krippendorff's alpha and the alt-test's type I error rate, on simulated votes."""

from argparse import Namespace
from itertools import product
from statistics import fmean
from typing import NamedTuple

import numpy as np

from harness.commands.agreement.annotator_test import run_alt_test
from harness.commands.agreement.coefficients import compute_alpha_confidence_interval
from harness.core.array_types import FloatArray, IntArray
from harness.metrics.confidence_intervals import SIGNIFICANCE_LEVEL
from perf.measure import run_benchmarks

TRIAL_COUNT = 400
_ANNOTATORS, _ALPHAS, _MISSING = (2, 3, 10), (0.05, 0.4, 0.7, 0.97), 0.1
_COMMON, _RARE = [(0.5, 0.5), (0.8, 0.15, 0.05)], [(0.95, 0.05), (0.99, 0.01)]
_GROUPED = [(300, 10), (1000, 50)]


def _count_votes(votes: IntArray, choices: int) -> FloatArray:
    return np.stack([(votes == choice).sum(axis=1) for choice in range(choices)], axis=1).astype(float)


class _Population(NamedTuple):
    prevalences: tuple[float, ...]  # of the labels
    rows: int
    groups: int = 0
    group_label_fraction: float = 0  # the fraction of the rows that have their group's label


def _simulate_coverage(population: _Population, annotators: int, alpha: float) -> float:
    """Return the coverage. A vote is the true label with probability sqrt(alpha), and otherwise random."""
    prevalences, rows, groups, group_label_fraction = population
    rng, covered = np.random.default_rng(0), []
    group_indices = np.arange(rows) % groups if groups else None
    for _ in range(TRIAL_COUNT):
        truth = rng.choice(len(prevalences), rows, p=prevalences)
        if group_indices is not None:
            group_labels = rng.choice(len(prevalences), groups, p=prevalences)[group_indices]
            truth = np.where(rng.random(rows) < group_label_fraction, group_labels, truth)
        guesses = rng.choice(len(prevalences), (rows, annotators), p=prevalences)
        votes = np.where(rng.random(guesses.shape) < alpha**0.5, truth[:, np.newaxis], guesses)
        votes[rng.random(votes.shape) < _MISSING] = -1
        if interval := compute_alpha_confidence_interval(
            _count_votes(votes, len(prevalences)), group_indices
        ):
            covered.append(interval[0] <= alpha <= interval[1])
    return fmean(covered)


def measure_coverage(_: Namespace) -> None:
    populations_by_name = {}
    for rows in (20, 100, 1000):
        populations_by_name[f"{rows:,} | 50%, or 5% of three"] = [
            _Population(prevalences, rows) for prevalences in _COMMON
        ]
        populations_by_name[f"{rows:,} | 5% or 1% of two"] = [
            _Population(prevalences, rows) for prevalences in _RARE
        ]
    for prevalences, group_label_fraction in product((_COMMON[0], _RARE[0]), (0.5, 1)):
        labels = f"{prevalences[1]:.0%}, {group_label_fraction:.0%} of it set by the group"
        name = f"300 in 10 groups, or 1,000 in 50 | {labels}"
        populations_by_name[name] = [
            _Population(prevalences, *size, group_label_fraction) for size in _GROUPED
        ]
    for name, populations in populations_by_name.items():
        coverages = [_simulate_coverage(*setting) for setting in product(populations, _ANNOTATORS, _ALPHAS)]
        print(f"| {name} | {fmean(coverages):.1%} | {min(coverages):.1%} |")


def simulate_winning_rates(rows: int, groups: int, error_rate: float, draws: int) -> tuple[float, float]:
    """Return the rejection rates at epsilon 0.1: with rows treated as independent, and clustered by group.

    The annotators are unanimous, so their advantage is the model's `error_rate`, which varies by group.
    """
    rng, group_indices = np.random.default_rng(0), np.arange(rows) % groups
    votes = np.zeros((rows, 2), dtype=np.intp)
    counts, wins = _count_votes(votes, 2), []
    for _ in range(draws):
        group_error_rates = rng.beta(10 * error_rate, 10 * (1 - error_rate), groups)
        predictions = (rng.random(rows) < group_error_rates[group_indices]).astype(np.intp)
        results = [
            run_alt_test(votes, counts, predictions, 0.1, indices) for indices in (None, group_indices)
        ]
        wins.append([result.comparisons[0].p_value < SIGNIFICANCE_LEVEL for result in results if result])
    independent, grouped = np.mean(wins, axis=0).tolist()
    return independent, grouped


def measure_type_1_error(_: Namespace) -> None:
    for rows, groups in (*_GROUPED, (3000, 100)):
        independent, grouped = simulate_winning_rates(rows, groups, 0.1, 2000)
        power = simulate_winning_rates(rows, groups, 0.05, 2000)[1]
        print(f"| {rows:,} in {groups} groups | {independent:.1%} | {grouped:.1%} | {power:.1%} |")


if __name__ == "__main__":
    run_benchmarks(measure_coverage, measure_type_1_error)
