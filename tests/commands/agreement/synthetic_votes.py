"""Generates vote matrices with a known level of agreement."""

import numpy as np


def simulate_votes(rng, row_count, annotator_count, prevalences, reliability, missing_rate=0.0):
    """Return (rows, annotators) votes, with -1 for no vote.

    A vote is the true label with probability `reliability`, and otherwise a random draw from `prevalences`.
    Krippendorff's alpha is therefore the mean of `reliability` squared.
    """
    true_labels = rng.choice(len(prevalences), (row_count, 1), p=prevalences)
    random_labels = rng.choice(len(prevalences), (row_count, annotator_count), p=prevalences)
    votes = np.where(rng.random(random_labels.shape) < reliability, true_labels, random_labels)
    return np.where(rng.random(votes.shape) < missing_rate, -1, votes)


def make_votes(seed, row_count=60):
    """Return votes on three choices. The numbers of annotators and of missing votes vary with `seed`."""
    rng = np.random.default_rng(seed)
    votes = simulate_votes(rng, row_count, 2 + seed % 4, [0.5, 0.3, 0.2], 0.8, missing_rate=0.1 * (seed % 5))
    return select_rows_with_multiple_votes(votes)


def select_rows_with_multiple_votes(votes):
    return votes[(votes >= 0).sum(axis=1) > 1]


def count_votes(votes, choice_count=3):
    return np.stack([(votes == choice).sum(axis=1) for choice in range(choice_count)], axis=1).astype(float)
