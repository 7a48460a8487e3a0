"""Stratified hold-out splits and subsamples, as row indices.

They use NumPy's legacy `RandomState`, whose stream is the same in every NumPy version.
"""

import math
from collections.abc import Sequence

import numpy as np

from harness.core.array_types import FloatArray, IntArray


def split_stratified(labels: IntArray, holdout_fraction: float, seed: int) -> tuple[IntArray, IntArray]:
    """Return the indices of the remaining rows and of the held-out rows, stratified by `labels`.

    They equal those of scikit-learn's stratified `train_test_split`, which defines the Davidson split.
    Unlike that function, this accepts a label with a single row and avoids a one-second import.
    """
    rng = np.random.RandomState(seed)
    classes, class_sizes = np.unique(labels, return_counts=True)
    remaining_count = len(labels) - math.ceil(holdout_fraction * len(labels))
    remaining_sizes = _allocate_proportionally(class_sizes, remaining_count, rng)
    remaining_rows, holdout_rows = [], []
    for label, class_size, remaining_size in zip(classes, class_sizes, remaining_sizes, strict=True):
        class_rows = np.flatnonzero(labels == label)[rng.permutation(class_size)]
        remaining_rows.append(class_rows[:remaining_size])
        holdout_rows.append(class_rows[remaining_size:])
    return rng.permutation(np.concatenate(remaining_rows)), rng.permutation(np.concatenate(holdout_rows))


def _allocate_proportionally(sizes: IntArray, total: int, rng: np.random.RandomState) -> IntArray:
    """Return `total` divided in proportion to `sizes` by the largest remainder method, with random ties."""
    quotas = sizes / sizes.sum() * total
    allocations: IntArray = np.floor(quotas).astype(np.intp)
    remainders = quotas - allocations
    for remainder in np.unique(remainders)[::-1]:
        unallocated_count = total - int(allocations.sum())
        if not unallocated_count:
            break
        tied_indices = np.flatnonzero(remainders == remainder)
        draw_count = min(len(tied_indices), unallocated_count)
        allocations[rng.choice(tied_indices, size=draw_count, replace=False)] += 1
    return allocations


def split_by_group(
    labels: IntArray, groups: IntArray, holdout_fraction: float, seed: int
) -> tuple[IntArray, IntArray]:
    """Return the indices of the remaining rows and of the held-out rows, with no group in both.

    `groups` holds each row's group index, and has at least two distinct values. The search is greedy: in
    random order, a group is held out if that brings each class's held-out fraction nearer `holdout_fraction`.
    """
    _, class_indices, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    group_count, class_count = int(groups.max()) + 1, len(class_sizes)
    row_counts = np.bincount(groups * class_count + class_indices, minlength=group_count * class_count)
    # Entry [group, class] is the fraction of the class's rows that are in the group.
    group_fractions = row_counts.reshape(group_count, class_count) / class_sizes

    def compute_error(class_fractions: FloatArray) -> float:
        # Square-root weights favour rare classes, without letting a class with one row decide the split.
        return float(np.sqrt(class_sizes) @ (class_fractions - holdout_fraction) ** 2)

    rng = np.random.RandomState(seed)
    shuffled_groups = rng.permutation(group_count).tolist()
    holdout_groups: list[int] = []
    current_fractions = np.zeros(class_count)
    for group in shuffled_groups:
        if len(holdout_groups) == group_count - 1:
            break
        new_fractions = current_fractions + group_fractions[group]
        if compute_error(new_fractions) < compute_error(current_fractions):
            holdout_groups.append(group)
            current_fractions = new_fractions
    if not holdout_groups:  # Every group is far larger than `holdout_fraction`.
        holdout_groups = [min(shuffled_groups, key=lambda group: compute_error(group_fractions[group]))]
    is_held_out = np.isin(groups, holdout_groups)
    return rng.permutation(np.flatnonzero(~is_held_out)), rng.permutation(np.flatnonzero(is_held_out))


def select_subsample_rows(strata: Sequence[IntArray], limit: int, seed: int = 0) -> IntArray:
    """Return the sorted indices of `limit` rows. `strata` has one array per task, with -1 if unlabelled.

    The rows are a prefix of one fixed order, so a larger `limit` gives a superset. That order starts with a
    greedy set cover of every task's labels, and is random after that.
    """
    shuffled_rows = np.random.RandomState(seed).permutation(len(strata[0]))
    labels = np.stack(strata)[:, shuffled_rows]
    is_uncovered = labels >= 0
    cover_indices = []
    while is_uncovered.any():
        index = int(is_uncovered.sum(axis=0).argmax())
        cover_indices.append(index)
        is_uncovered &= labels != labels[:, [index]]
    ordered_rows = np.concatenate([shuffled_rows[cover_indices], np.delete(shuffled_rows, cover_indices)])
    return np.sort(ordered_rows[:limit])


def find_singleton_label_rows(strata: IntArray) -> IntArray:
    """Return the indices of the rows whose label no other row has."""
    labels, first_rows, row_counts = np.unique(strata, return_index=True, return_counts=True)
    singleton_rows: IntArray = first_rows[(row_counts == 1) & (labels >= 0)]
    return singleton_rows
