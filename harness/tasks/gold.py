"""A task's gold labels, and how they are read from table cells that hold labels, lists or vote counts."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.core.benchmark import NONE_LABEL, TaskDefinition, normalize_label
from harness.core.data_table import DataTable, parse_list_literal, stringify_cell
from harness.core.errors import InputError, quote_values
from harness.tasks.joined_labels import split_joined_labels
from harness.tasks.votes import NO_CHOICE, NO_VOTE, YES_CHOICE, Votes

BOOLEAN_CELL_CHOICES = {
    **dict.fromkeys(["1", "true", "yes", "y", "x", "✓"], YES_CHOICE),
    **dict.fromkeys(["0", "false", "no", "n"], NO_CHOICE),
}
_LIST_SEPARATOR_PATTERN = re.compile(r"[,;|\n፣،]")
_SPACED_VECTOR_PATTERN = re.compile(r"[01]( [01]){2,}")
_STORED_UNLABELLED = -1


@dataclass(frozen=True, eq=False)
class GoldLabels:
    labels: IntArray  # per row, in the encoding of the task's kind; undefined where `is_labelled` is false
    is_labelled: BoolArray
    votes: Votes | None = None

    def __len__(self) -> int:
        return len(self.is_labelled)

    @property
    def labelled_rows(self) -> list[int]:
        return np.flatnonzero(self.is_labelled).tolist()

    def mask_scorable_rows(self, probabilities: FloatArray) -> BoolArray:
        """Return a mask of the rows that have a gold label and no NaN in `probabilities`."""
        is_scorable: BoolArray = self.is_labelled & ~np.isnan(probabilities).any(axis=1)
        return is_scorable

    def take(self, rows: Sequence[int] | BoolArray) -> GoldLabels:
        return GoldLabels(self.labels[rows], self.is_labelled[rows], self.votes and self.votes.take(rows))

    def to_stored(self) -> list[Any]:
        """Return the labels as a run stores them and a split's fingerprint hashes them: -1 if unlabelled."""
        stored_labels = self.labels.copy()
        stored_labels[~self.is_labelled] = _STORED_UNLABELLED
        return list(stored_labels.tolist())

    @staticmethod
    def from_stored(stored_labels: Sequence[Any], stored_votes: Sequence[Any] = ()) -> GoldLabels:
        labels = np.array(stored_labels, dtype=np.intp)
        label_axes = tuple(range(1, labels.ndim))
        is_labelled = np.asarray(np.all(labels != _STORED_UNLABELLED, axis=label_axes))
        votes = Votes.from_stored(stored_votes) if stored_votes else None
        return GoldLabels(labels.clip(min=0), is_labelled, votes)


def parse_number_cell(cell: str) -> float | None:
    """Return the finite number in `cell`, or None. The spreadsheet notations 0.5, 0,5 and 50% are equal."""
    cell = cell.strip()
    try:
        number = float(cell.replace(",", ".").removesuffix("%"))
    except ValueError:
        return None
    if not math.isfinite(number):
        return None
    return number / 100 if cell.endswith("%") else number


def parse_boolean_cell(cell: str) -> int | None:
    """Return YES_CHOICE or NO_CHOICE, or None if `cell` is not a Boolean."""
    return BOOLEAN_CELL_CHOICES.get(normalize_label(cell))


def parse_list_cell(cell: str) -> list[str]:
    """Return the items of `cell`, which is a list literal or text with separators."""
    cell = cell.strip()
    if (items := parse_list_literal(cell)) is not None:
        return [stringify_cell(item) for item in items]
    if _SPACED_VECTOR_PATTERN.fullmatch(cell):
        return cell.split()
    return [item.strip() for item in _LIST_SEPARATOR_PATTERN.split(cell.strip("[]{}")) if item.strip()]


def is_indicator_vector(items: Sequence[str], label_count: int) -> bool:
    """Return whether `items` has a 0 or 1 for each of `label_count` labels."""
    return len(items) == label_count and all(normalize_label(item) in ("0", "1") for item in items)


def find_one_hot_index(items: Sequence[str], label_count: int) -> int | None:
    """Return the index of the only 1 in the indicator vector `items`, or None if it is not one-hot."""
    if not is_indicator_vector(items, label_count):
        return None
    keys = [*map(normalize_label, items)]
    return keys.index("1") if keys.count("1") == 1 else None


@dataclass(frozen=True)
class LabelCellReader:
    """Parses the columns of one task in one table."""

    task: TaskDefinition
    table: DataTable
    cells: Mapping[str, list[str]]  # by column name

    @property
    def has_annotators(self) -> bool:
        columns = self.task.annotator_columns
        return bool(columns) and all(column in self.cells for column in columns)

    @property
    def can_blank_mean_no(self) -> bool:
        return "" not in self.task.unlabelled

    def parse_column[T](
        self, column: str, parse_cell: Callable[[str], T | None], missing_value: T, expected: str
    ) -> list[T]:
        """Return the value of each cell of `column`, calling `parse_cell` once per distinct cell.

        A cell that is empty or listed under `unlabelled` gets `missing_value`. If `parse_cell` returns None,
        this raises InputError, in which `expected` describes the valid cells.
        """
        cells = self.cells[column]
        unlabelled_keys = {"", *map(normalize_label, self.task.unlabelled)}
        value_by_cell = {}
        for cell in dict.fromkeys(cells):
            value = missing_value if normalize_label(cell) in unlabelled_keys else parse_cell(cell)
            if value is None:
                benchmark_keys = "`unlabelled`" if self.task.columns else "`values` or `unlabelled`"
                raise InputError(
                    f"{self.table.name}, data row {cells.index(cell) + 1}: unknown label "
                    f"{quote_values([cell])} in {column!r}. Expected {expected}. Correct the cell, or list "
                    f"it under {benchmark_keys} in the benchmark file."
                )
            value_by_cell[cell] = value
        return [value_by_cell[cell] for cell in cells]

    def parse_numeric_columns(self, columns: Sequence[str]) -> FloatArray:
        """Return a (rows, columns) array of numbers, with NaN for an empty cell."""
        by_column = [self.parse_column(column, parse_number_cell, math.nan, "a number") for column in columns]
        return np.array(by_column).T

    def find_blank_cells(self, columns: Sequence[str]) -> BoolArray:
        """Return a (rows, columns) mask of the cells that are empty or only whitespace."""
        by_column = [[not cell.strip() for cell in self.cells[column]] for column in columns]
        return np.array(by_column, dtype=bool).T

    def apply_vote_threshold(self, values: FloatArray) -> tuple[BoolArray, Votes | None]:
        """Return a mask of the `values` that reach the task's threshold, and any votes that they imply.

        `values` has the shape (rows, questions), and holds either fractions or counts of yes votes.
        """
        voters = self.task.voters
        threshold = self.task.threshold or 0
        has_value = ~np.isnan(values)
        present_values = values[has_value]
        has_non_integers = bool((present_values % 1).any())
        in_unit_interval = bool(((present_values >= 0) & (present_values <= 1)).all())
        if voters is None:
            votes = None
            if has_non_integers and in_unit_interval:
                votes = Votes(_stack_yes_no_counts(values, 1), are_fractions=True)
            return values >= threshold, votes

        if isinstance(voters, str):
            totals = self.parse_numeric_columns([voters])
        else:
            totals = np.full((len(values), 1), voters)
        if in_unit_interval and (has_non_integers or threshold < 1):
            fractions, counts = values, (values * totals).round()
        else:
            fractions, counts = values / np.maximum(totals, 1), values
        self._validate_vote_counts(counts, totals, has_value)
        reaches_threshold = (fractions if threshold < 1 else counts) >= threshold
        return reaches_threshold, Votes(_stack_yes_no_counts(counts, totals))

    def _validate_vote_counts(self, counts: FloatArray, totals: FloatArray, has_value: BoolArray) -> None:
        is_invalid = (np.isnan(totals) & has_value) | (counts < 0) | (counts > totals) | (counts % 1 > 0)
        if is_invalid.any():
            row = is_invalid.any(axis=1).argmax()
            raise InputError(
                f"{self.table.name}, data row {row + 1}: the votes are not a valid count out of "
                f"{totals[row, 0]:g}. Correct the row, or `voters` in the benchmark file."
            )


def _stack_yes_no_counts(yes_counts: FloatArray, totals: FloatArray | int) -> FloatArray:
    """Return vote counts of shape (rows, questions, 2), which are both 0 where either input is NaN."""
    counts: FloatArray = np.stack([yes_counts, totals - yes_counts], axis=2)
    counts[np.isnan(counts).any(axis=2)] = 0
    return counts


# Multi-label tasks


def read_multilabel_gold(reader: LabelCellReader) -> GoldLabels:
    """Return the gold labels from a column of lists, from one column per label, or from annotators' votes."""
    task = reader.task
    votes = _read_annotator_votes(reader) if reader.has_annotators else None
    if task.column:
        return replace(read_label_list_column(reader, task.column), votes=votes)
    if not task.columns:
        assert votes
        return _build_multilabel_gold(votes.aggregate_choices(task.threshold), votes)
    if task.threshold is None:
        return _build_multilabel_gold(_parse_boolean_columns(reader, task.columns), votes)

    values = reader.parse_numeric_columns(task.columns)
    if reader.can_blank_mean_no and not (values == 0).any():
        values[reader.find_blank_cells(task.columns)] = 0
    reaches_threshold, implied_votes = reader.apply_vote_threshold(values)
    choices = np.where(reaches_threshold, YES_CHOICE, NO_CHOICE)
    choices[np.isnan(values)] = NO_VOTE
    return _build_multilabel_gold(choices, votes or implied_votes)


def read_label_list_column(reader: LabelCellReader, column: str) -> GoldLabels:
    """Return the labels listed in `column`. A blank cell is the empty set, unless some cell states that."""
    choices = _parse_list_column(reader, column)
    _reject_one_hot_pairs(reader, column, choices)
    if reader.can_blank_mean_no and not (choices == NO_CHOICE).all(axis=1).any():
        choices[reader.find_blank_cells([column])[:, 0]] = NO_CHOICE
    return _build_multilabel_gold(choices)


def resolve_label_indices(
    task: TaskDefinition, index_by_key: dict[str, int], items: Sequence[str]
) -> set[int] | None:
    """Return the indices of the labels that `items` states, or None if `items` is invalid.

    `items` is either a list of label names or an indicator vector, with a 0 or 1 per label.
    """
    keys = [normalize_label(item) for item in items]
    empty_set_keys = {normalize_label(task.none), NONE_LABEL} - index_by_key.keys()
    if set(keys) <= empty_set_keys:
        return set()
    if is_indicator_vector(keys, len(task.labels)) and (len(keys) > 2 or "0" not in index_by_key):
        return {index for index, key in enumerate(keys) if key == "1"}
    parts = split_joined_labels(items, lambda item: normalize_label(item) in index_by_key)
    keys = [normalize_label(part) for part in parts]
    return {index_by_key[key] for key in keys} if index_by_key.keys() >= set(keys) else None


def is_none_label_cell(task: TaskDefinition, cell: str) -> bool:
    """Return whether `cell` explicitly states that no label applies."""
    return bool(cell.strip()) and resolve_label_indices(task, {}, parse_list_cell(cell)) == set()


def _build_multilabel_gold(choices: IntArray, votes: Votes | None = None) -> GoldLabels:
    """Return the gold labels for `choices` of shape (rows, labels). A row with any NO_VOTE is unlabelled."""
    return GoldLabels((choices == YES_CHOICE).astype(np.intp), (choices != NO_VOTE).all(axis=1), votes)


def _read_annotator_votes(reader: LabelCellReader) -> Votes:
    task = reader.task
    if not isinstance(task.annotators, dict):
        by_annotator = np.stack([_parse_list_column(reader, column) for column in task.annotators], axis=2)
        _reject_ambiguous_blanks(reader, by_annotator)
        return Votes.from_annotations(by_annotator, choice_count=2)

    columns = task.annotator_columns
    choices = _parse_boolean_columns(reader, columns)
    max_annotators = max(map(len, task.annotators.values()))
    by_annotator = np.full((len(choices), len(task.labels), max_annotators), NO_VOTE)
    for label_index, label in enumerate(task.labels):
        column_indices = [columns.index(column) for column in task.annotators[label]]
        by_annotator[:, label_index, : len(column_indices)] = choices[:, column_indices]
    return Votes.from_annotations(by_annotator, choice_count=2)


def _reject_ambiguous_blanks(reader: LabelCellReader, by_annotator: IntArray) -> None:
    """Raise InputError unless the annotators' blank cells are certain to be missing votes.

    They are if some cell states the empty set, or if every row has the same number of blank cells.
    """
    blank_counts = reader.find_blank_cells(reader.task.annotator_columns).sum(axis=1)
    has_explicit_empty_set = (by_annotator == NO_CHOICE).all(axis=1).any()
    if reader.can_blank_mean_no and len(set(blank_counts.tolist())) > 1 and not has_explicit_empty_set:
        raise InputError(
            f"{reader.table.name}: an annotator's empty cell could mean no label or no vote. Write "
            f'{reader.task.none!r} where no label applies, or add unlabelled = [""] to the task.'
        )


def _reject_one_hot_pairs(reader: LabelCellReader, column: str, choices: IntArray) -> None:
    """Raise InputError if [1, 0] and [0, 1] were both read as lists of the two labels "0" and "1"."""
    if (choices == NO_CHOICE).any():
        return
    one_hot_indices = {find_one_hot_index(parse_list_cell(cell), 2) for cell in set(reader.cells[column])}
    if one_hot_indices >= {0, 1}:
        raise InputError(
            f"{reader.table.name}: {column!r} holds one-hot vectors, which as lists would give every row "
            "the labels '0' and '1'. Remove `kind` from the task, and name the two classes under `labels`."
        )


def _parse_boolean_columns(reader: LabelCellReader, columns: Sequence[str]) -> IntArray:
    """Return choices of shape (rows, columns).

    If no cell is an explicit "no", then only the labels that apply were marked, and a blank cell means "no".
    """
    expected = "1 or 0, or a `threshold` if the cells are counts"
    by_column = [reader.parse_column(column, parse_boolean_cell, NO_VOTE, expected) for column in columns]
    choices = np.array(by_column, dtype=np.intp).T
    if reader.can_blank_mean_no and not (choices == NO_CHOICE).any():
        choices[reader.find_blank_cells(columns)] = NO_CHOICE
    return choices


def _parse_list_column(reader: LabelCellReader, column: str) -> IntArray:
    """Return choices of shape (rows, labels) for a `column` whose cells list labels."""
    task = reader.task
    label_count = len(task.labels)
    resolve_indices = partial(resolve_label_indices, task, task.index_by_normalized_label)

    def parse_cell(cell: str) -> list[int] | None:
        items = parse_list_cell(cell)
        label_indices = resolve_indices([reader.table.decode_label_cell(column, item) for item in items])
        if label_indices is None:
            label_indices = resolve_indices(items)
        if label_indices is None:
            return None
        return [YES_CHOICE if index in label_indices else NO_CHOICE for index in range(label_count)]

    valid_items = [value for value, _ in task.indexed_values] or task.labels
    expected = f"any of {quote_values(valid_items)}, or {task.none!r}"
    rows = reader.parse_column(column, parse_cell, [NO_VOTE] * label_count, expected)
    return np.array(rows, dtype=np.intp).reshape(-1, label_count)
