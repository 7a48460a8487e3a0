"""`harness data`: descriptive statistics of a benchmark's splits, and the overlap between them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass

import numpy as np

from harness.commands.dataset.options import DescribeOptions
from harness.core.benchmark import Benchmark
from harness.core.console import warn_once
from harness.core.data_table import EmptyDataError
from harness.core.errors import InputError
from harness.data.dataset import Dataset, open_dataset
from harness.data.split import Split
from harness.options.sweep import build_data_spec
from harness.rendering.results import Results
from harness.rendering.score_cells import EMPTY_SLICE_NAME
from harness.rendering.table import Cell, Table, TableRow, build_count_cell

_LENGTH_PERCENTILES = {"median": 50, "95th percentile": 95, "longest": 100}  # by JSON key
_MAX_SLICE_VALUES = 40  # per slice; the less frequent values are summed in one row


@dataclass(frozen=True)
class SplitDescription:
    """The statistics of one split. The field names are JSON keys."""

    split: str
    rows: int
    labels: Mapping[str, Mapping[str, int]]  # the row count by task and label
    length: Mapping[str, float]  # percentiles of the text length, in characters
    duplicates: int  # the number of rows whose text occurs in an earlier row
    conflicts: int  # the number of texts whose duplicates have different labels
    empty: int  # the number of rows with an empty text
    overlap: Mapping[str, int]  # by other split, the number of rows whose text also occurs there
    groups: int | None  # None if the rows have no groups
    shared_groups: Mapping[str, int]  # by other split, the number of groups that also occur there
    slices: Mapping[str, Mapping[str, int]]  # the row count by slice and value


def execute_describe(options: DescribeOptions) -> Results:
    dataset = open_dataset(build_data_spec(options))
    splits = _load_nonempty_splits(dataset)
    descriptions = []
    for split in splits:
        other_splits = [other for other in splits if other is not split]
        descriptions.append(_describe_splits(split.name, [split], other_splits))
    total = _describe_splits("total", splits, []) if len(splits) > 1 else None
    table = _build_description_table(dataset.benchmark, descriptions, total)
    return Results([*map(asdict, descriptions)], [table])


def _load_nonempty_splits(dataset: Dataset) -> list[Split]:
    """Return the splits that have rows, and warn about the others. Raise InputError if none has rows."""
    splits, errors = [], []
    for name in dataset.split_names:
        try:
            splits.append(dataset.load_split(name))
        except EmptyDataError as error:
            errors.append(error)
    if not splits:
        raise errors[0] if errors else InputError(f"{dataset.benchmark.name} specifies no data. Give --data.")
    for empty_error in errors:
        warn_once(str(empty_error))
    return splits


def _describe_splits(name: str, splits: Sequence[Split], other_splits: Sequence[Split]) -> SplitDescription:
    """Return the statistics of `splits` concatenated, and their overlap with each of `other_splits`."""
    text_counts = Counter(key for split in splits for key in split.deduplication_keys)
    lengths = [len(text) for split in splits for text in split.texts]
    percentiles = np.percentile(lengths, list(_LENGTH_PERCENTILES.values())).round().tolist()
    overlap = {
        other.name: sum(text_counts[key] for key in set(other.deduplication_keys)) for other in other_splits
    }
    group_count, shared_groups = None, {}
    if any(split.groups for split in splits):
        groups = _collect_groups(splits)
        group_count = len(groups)
        shared_groups = {other.name: len(groups & _collect_groups([other])) for other in other_splits}
    return SplitDescription(
        split=name,
        rows=len(lengths),
        labels=_count_labels(splits),
        length=dict(zip(_LENGTH_PERCENTILES, percentiles, strict=True)),
        duplicates=len(lengths) - len(text_counts),
        conflicts=len(_find_conflicting_texts(splits)),
        empty=text_counts[""],
        overlap=overlap,
        groups=group_count,
        shared_groups=shared_groups,
        slices=_count_slice_values(splits),
    )


def _collect_groups(splits: Sequence[Split]) -> set[str]:
    return {group for split in splits for group in split.groups or ()} - {""}


def _count_labels(splits: Sequence[Split]) -> dict[str, dict[str, int]]:
    counts_by_task = {}
    for task, kind in splits[0].kinds.items():
        counts = np.sum([kind.count_label_support(split.gold[task]) for split in splits], axis=0)
        counts_by_task[task] = dict(zip(kind.labels, counts.tolist(), strict=True))
    return counts_by_task


def _count_slice_values(splits: Sequence[Split]) -> dict[str, dict[str, int]]:
    counts_by_column: dict[str, Counter[str]] = defaultdict(Counter)
    for split in splits:
        for column, cells in split.slices.items():
            counts_by_column[column].update(cells)
    return {column: dict(sorted(counts.items())) for column, counts in counts_by_column.items()}


def _find_conflicting_texts(splits: Sequence[Split]) -> set[str]:
    """Return the deduplication keys of the texts that have different gold labels for one task."""
    conflicting_keys = set()
    first_labels: dict[tuple[str, str], object] = {}  # by task and deduplication key
    for split in splits:
        for task, gold in split.gold.items():
            labels = gold.labels.tolist()
            for row in gold.labelled_rows:
                key = split.deduplication_keys[row]
                if first_labels.setdefault((task, key), labels[row]) != labels[row]:
                    conflicting_keys.add(key)
    return conflicting_keys


def _build_description_table(
    benchmark: Benchmark, descriptions: Sequence[SplitDescription], total: SplitDescription | None
) -> Table:
    """Return a table with a column per split, and one for `total`, which is None if there is one split."""
    columns = [*descriptions, total] if total else descriptions
    overall = columns[-1]
    overlap_split_names = [description.split for description in descriptions] if total else []
    rows: list[TableRow] = []
    sections, notes = {}, []

    def add_count_row(name: str, counts: Iterable[float | None]) -> None:
        rows.append([name, *map(build_count_cell, counts)])

    def add_percentage_row(name: str, counts: Iterable[int]) -> None:
        cells = [
            Cell(f"{count:,}", f"{count / column.rows:6.1%}", count)
            for count, column in zip(counts, columns, strict=True)
        ]
        rows.append([name, *cells])

    add_count_row("rows", (column.rows for column in columns))
    add_count_row("duplicate texts", (column.duplicates for column in columns))
    add_count_row("texts with conflicting labels", (column.conflicts for column in columns))
    add_count_row("empty texts", (column.empty for column in columns))
    for percentile in overall.length:
        add_count_row(f"characters, {percentile}", (column.length[percentile] for column in columns))
    for name in overlap_split_names:
        add_count_row(f"rows with a text from {name}", (column.overlap.get(name) for column in columns))

    if benchmark.columns.group:
        add_count_row("groups", (column.groups for column in columns))
        for name in overlap_split_names:
            add_count_row(
                f"groups shared with {name}", (column.shared_groups.get(name) for column in columns)
            )
        if any(any(description.shared_groups.values()) for description in descriptions):
            notes.append(
                "Splits share groups, so a model can score well by memorising the groups (data leakage)."
            )

    for task, labels in overall.labels.items():
        sections[len(rows)] = task
        for label in labels:
            add_percentage_row(label, (column.labels[task][label] for column in columns))

    for slice_name, overall_counts in overall.slices.items():
        sections[len(rows)] = f"slice: {slice_name}"
        column_counts = [column.slices.get(slice_name, {}) for column in columns]
        values = sorted(overall_counts, key=overall_counts.__getitem__, reverse=True)
        for value in values[:_MAX_SLICE_VALUES]:
            add_percentage_row(value or EMPTY_SLICE_NAME, (counts.get(value, 0) for counts in column_counts))
        if rare_values := values[_MAX_SLICE_VALUES:]:
            rare_counts = [sum(counts.get(value, 0) for value in rare_values) for counts in column_counts]
            add_percentage_row(f"({len(rare_values):,} more)", rare_counts)

    title = f"{benchmark.name}: {benchmark.about}"
    header = ["", *(column.split for column in columns)]
    return Table(title, header, rows, notes, sections, latex_label=benchmark.name)
