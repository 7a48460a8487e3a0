import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import train_test_split

from harness.data.sampling import select_subsample_rows, split_by_group, split_stratified

CLASS_SIZES = st.lists(st.integers(1, 50), min_size=2, max_size=5)


def repeat_indices(sizes):
    return np.repeat(range(len(sizes)), sizes)


@given(st.lists(st.integers(4, 30), min_size=2, max_size=4), st.floats(0.25, 0.45), st.integers(0, 99))
def test_stratified_split_matches_scikit_learn(class_sizes, fraction, seed):
    labels = np.random.default_rng(seed).permutation(repeat_indices(class_sizes))
    rows = np.arange(len(labels))
    expected = train_test_split(rows, test_size=fraction, random_state=seed, stratify=labels)
    actual = split_stratified(labels, fraction, seed)
    assert [part.tolist() for part in actual] == [part.tolist() for part in expected]


@given(CLASS_SIZES, st.integers(1, 30))
def test_subsample_covers_as_many_labels_as_the_limit_allows(class_sizes, limit):
    labels = repeat_indices(class_sizes)
    rows = select_subsample_rows([labels], limit)
    assert len(rows) == min(limit, len(labels))
    assert len(set(labels[rows])) == min(limit, len(class_sizes))


@given(CLASS_SIZES, st.integers(1, 30))
def test_subsample_is_a_subset_of_a_larger_one(class_sizes, limit):
    strata = [repeat_indices(class_sizes)]
    assert set(select_subsample_rows(strata, limit)) <= set(select_subsample_rows(strata, limit + 1))


@given(st.lists(st.integers(1, 12), min_size=2, max_size=60), st.floats(0.05, 0.45), st.integers(0, 99))
def test_group_split_partitions_the_rows_without_dividing_a_group(group_sizes, fraction, seed):
    groups = repeat_indices(group_sizes)
    labels = np.random.default_rng(seed).integers(3, size=len(groups))
    remaining_rows, holdout_rows = split_by_group(labels, groups, fraction, seed)
    assert sorted([*remaining_rows, *holdout_rows]) == list(range(len(groups)))
    assert len(remaining_rows) > 0
    assert len(holdout_rows) > 0
    assert set(groups[remaining_rows]).isdisjoint(groups[holdout_rows])


def test_group_split_is_stratified_given_many_groups():
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 5000, p=[0.8, 0.17, 0.03])
    groups = rng.integers(400, size=5000)
    _, holdout_rows = split_by_group(labels, groups, 0.2, 42)
    holdout_fractions = np.bincount(labels[holdout_rows]) / np.bincount(labels)
    assert holdout_fractions == pytest.approx([0.2] * 3, abs=0.03)
