"""The data that a model is trained on: deduplication, subsampling and augmentation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from harness.core.array_types import IntArray
from harness.core.config import LABEL_WILDCARD, TYPOS, RowFilter
from harness.core.console import warn_once
from harness.core.errors import InputError, quote_values
from harness.core.serialization import create_rng, hash_json
from harness.data.dataset import Dataset
from harness.data.perturbations import Perturbation
from harness.data.sampling import select_subsample_rows
from harness.data.slices import find_slice_column, slice_by_filter
from harness.data.split import Split
from harness.training.seen_texts import SeenTexts

_MAX_OVERSAMPLING_COPIES = 3  # per row


@dataclass(frozen=True, eq=False)
class TrainingData:
    """Train and validation data, with no text that is also in a later split."""

    train: Split
    validation: Split
    held_out: Sequence[Split]
    text_column: str | None
    excluded_duplicate_count: int  # training rows that were dropped because a later split has their text

    @staticmethod
    def from_dataset(dataset: Dataset, row_filters: Sequence[RowFilter] = ()) -> TrainingData:
        """Return the deduplicated train and validation rows of `dataset` that pass all `row_filters`."""
        columns = sorted({row_filter.column for row_filter in row_filters})
        missing_columns = [
            name for name in columns if not find_slice_column(dataset.load_split("train"), name)
        ]
        if missing_columns:
            dataset = dataset.copy_with_slice_columns(missing_columns)
        held_out = [dataset.load_split("test")] if "test" in dataset.split_names else []
        validation, full_train = dataset.validation_and_train_splits
        train = full_train.drop_overlapping_texts(validation, *held_out)
        validation = validation.drop_overlapping_texts(*held_out)
        duplicate_count = len(full_train) - len(train)
        for row_filter in row_filters:
            train = slice_by_filter(train, row_filter).split
            validation = slice_by_filter(validation, row_filter).split
        return TrainingData(train, validation, held_out, dataset.text_column, duplicate_count)

    @cached_property
    def name(self) -> str:
        return f"{self.train.benchmark.name}-{self.hash}"

    @cached_property
    def hash(self) -> str:
        return hash_json([self.train.content_hash, self.validation.content_hash])[:8]

    @cached_property
    def seen_texts(self) -> SeenTexts:
        return SeenTexts.from_splits(self.train, self.validation, self.held_out)

    def subsample(self, size: int, seed: int, tasks: Sequence[str]) -> TrainingData:
        """Return the data with `size` training rows, and at most as many validation rows.

        The sample is random, except that it includes one row of each label. The sample for a larger `size`
        is a superset of that for a smaller one.
        """

        def subsample_split(split: Split) -> Split:
            strata = [split.compute_strata(task) for task in tasks]
            return split.take(select_subsample_rows(strata, size, seed).tolist())

        return replace(self, train=subsample_split(self.train), validation=subsample_split(self.validation))

    def require_enough_rows(self, tasks: Sequence[str]) -> None:
        """Raise InputError unless each task has two labels in train and one row in validation."""
        for task in tasks:
            class_sizes = self.train.kinds[task].count_label_support(self.train.gold[task])
            if (class_sizes > 0).sum() < 2 or not self.validation.get_task_rows(task):
                raise InputError(
                    f"Too little data to train {task!r}: it needs two labels in train and a row in "
                    "validation, with texts that no later split repeats. Add more labelled rows."
                )


class _AugmentedRow(NamedTuple):
    source_row: int
    text: str


def augment_split(
    split: Split,
    tasks: Sequence[str],
    perturbations: Sequence[Perturbation],
    copies_by_label: Mapping[str, int],
    seed: int,
) -> Split:
    """Return `split`, followed by the perturbed copies of its rows from each of `perturbations`.

    `copies_by_label` is the number of copies of a row with that label. If it is empty, typos oversample the
    minority classes, and any other perturbation copies each row that it changes once.
    """
    augmented_rows: list[_AugmentedRow] = []
    for perturbation in perturbations:
        if copies_by_label:
            copy_counts = _compute_copy_counts_by_row(split, tasks, copies_by_label)
            copies = _create_perturbed_copies(split, copy_counts, perturbation, seed)
        elif perturbation.kind == TYPOS:
            copies = _oversample_minority_classes(split, tasks, perturbation, seed)
        else:
            # If only minority classes were obfuscated, a model would learn obfuscation as a feature of them.
            copies = _create_perturbed_copies(split, np.ones(len(split), np.intp), perturbation, seed)
            copies = [copy for copy in copies if copy.text != split.texts[copy.source_row]]
        if all(copy.text == split.texts[copy.source_row] for copy in copies):
            warn_once(f"--augment {perturbation.kind} added no new text to {split}.")
        augmented_rows += copies
    rows = [*range(len(split)), *(copy.source_row for copy in augmented_rows)]
    return replace(split.take(rows), texts=split.texts + [copy.text for copy in augmented_rows])


def resolve_copy_counts(
    split: Split, tasks: Sequence[str], requested_counts: Sequence[tuple[str, int]]
) -> dict[str, int]:
    """Return the non-zero counts of --copies by label.

    The labels get the benchmark's spelling, so that another spelling in the option gives the same system key.
    """
    kinds = [split.kinds[task] for task in tasks]
    copies_by_label: dict[str, int] = {}
    for name, count in requested_counts:
        labels = [kind.labels[index] for kind in kinds if (index := kind.find_label_index(name)) is not None]
        if not labels and name != LABEL_WILDCARD:
            all_labels = dict.fromkeys(label for kind in kinds for label in kind.labels)
            raise InputError(
                f"--copies has {name!r}, which is not a label. Choose from: {quote_values(all_labels)}."
            )
        if count:
            copies_by_label |= dict.fromkeys(labels or [LABEL_WILDCARD], count)
    return copies_by_label


def _compute_copy_counts_by_row(
    split: Split, tasks: Sequence[str], copies_by_label: Mapping[str, int]
) -> IntArray:
    """Return each row's number of copies, which is the maximum over its labels."""
    copy_counts = np.full(len(split), copies_by_label.get(LABEL_WILDCARD, 0))
    for task in tasks:
        kind, gold = split.kinds[task], split.gold[task]
        for index, label in enumerate(kind.labels):
            has_label = kind.binarize_one_vs_rest(gold, index)
            copy_counts = np.maximum(copy_counts, has_label * copies_by_label.get(label, 0))
    return copy_counts


def _create_perturbed_copies(
    split: Split, copy_counts: IntArray, perturbation: Perturbation, seed: int
) -> list[_AugmentedRow]:
    copies = []
    for row, copy_count in enumerate(copy_counts.tolist()):
        for copy_index in range(copy_count):
            rng = create_rng("augment", perturbation.kind, seed, split.sample_keys[row], copy_index)
            copies.append(_AugmentedRow(row, perturbation.perturb_text(split.texts[row], rng)))
    return copies


def _oversample_minority_classes(
    split: Split, tasks: Sequence[str], perturbation: Perturbation, seed: int
) -> list[_AugmentedRow]:
    """Return perturbed copies that bring each class towards the size of the majority class."""
    expected_counts = np.zeros(len(split))
    for task in tasks:
        rows = split.get_task_rows(task)
        strata = split.compute_strata(task)[rows]
        class_sizes = np.bincount(strata)
        task_counts = np.minimum(class_sizes.max() / class_sizes[strata] - 1, _MAX_OVERSAMPLING_COPIES)
        expected_counts[rows] = np.maximum(expected_counts[rows], task_counts)
    rng = create_rng("augment", seed)
    source_rows = []
    for row, expected_count in enumerate(expected_counts):
        # Stochastic rounding: a count of 1.3 becomes 2 with probability 0.3, and otherwise 1.
        source_rows += [row] * int(expected_count + rng.random())
    return [_AugmentedRow(row, perturbation.perturb_text(split.texts[row], rng)) for row in source_rows]
