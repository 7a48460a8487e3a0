"""Slicing and filtering a split's rows by the values of a column."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property

from harness.core.config import DataSpec, RowFilter
from harness.core.errors import InputError, quote_values
from harness.data.dataset import Dataset, open_dataset
from harness.data.split import Split

_MAX_SLICES = 1000
_WORD_BOUNDARY_PATTERN = re.compile(r"[\W_](?=.)|(?<=[a-z])(?=[A-Z])")


@dataclass(frozen=True)
class SliceColumn:
    name: str
    cells: list[str]


@dataclass(frozen=True)
class DataSlice:
    value: str
    rows: list[int]  # indices into the whole split
    split: Split


def slice_by_column(split: Split, expression: str) -> tuple[str, list[DataSlice]]:
    """Return the full name of the column that `expression` names, and a slice for each of its values."""
    column = build_crossed_column(split, expression)
    rows_by_value = defaultdict(list)
    for row, value in enumerate(column.cells):
        rows_by_value[value].append(row)
    if len(rows_by_value) > _MAX_SLICES:
        raise InputError(
            f"The slice {column.name!r} has {len(rows_by_value):,} values; the maximum is {_MAX_SLICES:,}. "
            "Choose a column with fewer values."
        )
    return column.name, [
        DataSlice(value, rows, split.take_slice(rows, f"{column.name}={value}"))
        for value, rows in sorted(rows_by_value.items())
    ]


def slice_by_filter(split: Split, row_filter: RowFilter) -> DataSlice:
    """Return the rows whose cell equals `row_filter.pattern`, or matches it as a glob pattern."""
    column = _require_slice_column(split, row_filter.column)
    pattern = row_filter.pattern
    values = dict.fromkeys(column.cells)
    matching_values = {value for value in values if value == pattern or fnmatchcase(value, pattern)}
    if not matching_values:
        raise InputError(
            f"No row of {split} has {column.name}={pattern}; its values are {quote_values(values, 10)}. "
            "The pattern must match a whole cell: * matches any text, and [[] matches a bracket."
        )
    rows = [row for row, value in enumerate(column.cells) if value in matching_values]
    return DataSlice(pattern, rows, split.take_slice(rows, f"{column.name}={pattern}"))


def build_crossed_column(split: Split, expression: str) -> SliceColumn:
    """Return the column that `expression` names, or the combination of several names joined by "+"."""
    if column := find_slice_column(split, expression):
        return column
    columns = [_require_slice_column(split, name) for name in expression.split("+")]
    cells = [" + ".join(values) for values in zip(*(column.cells for column in columns), strict=True)]
    return SliceColumn("+".join(column.name for column in columns), cells)


def find_slice_column(split: Split, requested_name: str) -> SliceColumn | None:
    """Return the slice, the task's gold labels, the groups or the ids with this name in any case, or None.

    If none has that name, a slice's unique suffix matches too: `script` finds `comment_script`.
    """
    key = requested_name.strip().casefold()
    matches = [name for name in split.slices if name.casefold() == key]
    if len(matches) == 1:
        return SliceColumn(matches[0], split.slices[matches[0]])
    for task in split.gold:
        if task.casefold() == key:
            return SliceColumn(task, _format_gold_cells(split, task))
    columns = split.benchmark.columns
    for name, cells in ((columns.group, split.groups), (columns.id or "id", split.ids)):
        if name and cells and name.casefold() == key:
            return SliceColumn(name, cells)
    matches = [name for name in split.slices if key in _list_name_suffixes(name)]
    return SliceColumn(matches[0], split.slices[matches[0]]) if len(matches) == 1 else None


def _list_name_suffixes(name: str) -> list[str]:
    """Return the case-folded suffixes of `name` that start at a word boundary."""
    return [name[boundary.end() :].casefold() for boundary in _WORD_BOUNDARY_PATTERN.finditer(name)]


def _format_gold_cells(split: Split, task: str) -> list[str]:
    kind, gold = split.kinds[task], split.gold[task]
    return [
        kind.format_label(label) if is_labelled else ""
        for label, is_labelled in zip(gold.labels, gold.is_labelled, strict=True)
    ]


def _require_slice_column(split: Split, requested_name: str) -> SliceColumn:
    if column := find_slice_column(split, requested_name):
        return column
    raise InputError(
        f"No unique slice matches {requested_name!r} in {split.benchmark.name}, which has "
        f"{quote_values([*split.slices, *split.gold])}. For another column of the data, give --data, or list "
        "the column under `slices` in the benchmark file."
    )


class SliceColumnResolver:
    """Supplies the slice columns that a stored run lacks: it has only those that its benchmark listed.

    It searches `other_splits` for the same samples, and then the data of `data_spec` if that was given.
    """

    def __init__(
        self, expressions: Sequence[str], other_splits: Sequence[Split], data_spec: DataSpec
    ) -> None:
        self._expressions = expressions  # each a column name, or several joined by "+"
        self._other_splits = list(dict.fromkeys(other_splits))
        self._data_spec = data_spec

    def add_missing_columns(self, split: Split) -> Split:
        """Return `split` with as many of the requested columns as can be found."""
        if self._has_all_columns(split):
            return split
        for source in self._iter_source_splits(split):
            if (rows := _find_source_rows(source, split)) is not None:
                source_slices = {name: [cells[row] for row in rows] for name, cells in source.slices.items()}
                split = replace(split, slices={**source_slices, **split.slices})
                if self._has_all_columns(split):
                    break
        return split

    def _has_all_columns(self, split: Split) -> bool:
        return all(
            find_slice_column(split, expression)
            or all(find_slice_column(split, name) for name in expression.split("+"))
            for expression in self._expressions
        )

    def _iter_source_splits(self, split: Split) -> Iterator[Split]:
        yield from (other for other in self._other_splits if other.slices.keys() - split.slices.keys())
        if self._data_spec.is_given and self._dataset.benchmark.name == split.benchmark.name:
            yield self._dataset.load_split(split.name)

    @cached_property
    def _dataset(self) -> Dataset:
        names = [name.strip() for expression in self._expressions for name in expression.split("+")]
        columns = list(dict.fromkeys([*self._expressions, *names]))
        return open_dataset(self._data_spec).copy_with_slice_columns(columns)


def _find_source_rows(source: Split, split: Split) -> list[int] | None:
    """Return the row in `source` of each sample of `split`, or None if any is missing or differs."""
    row_by_id = {sample_id: row for row, sample_id in enumerate(source.fingerprint_ids)}
    sample_ids = split.fingerprint_ids
    if not all(sample_id in row_by_id for sample_id in sample_ids):
        return None
    rows = [row_by_id[sample_id] for sample_id in sample_ids]
    return rows if source.take(rows).fingerprint == split.fingerprint else None
