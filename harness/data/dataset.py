"""A benchmark bound to its data source, from which splits are read by the benchmark's columns."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from harness.core.benchmark import (
    Benchmark,
    HoldoutSection,
    read_benchmark,
    resolve_benchmark_path,
    validate_benchmark,
)
from harness.core.config import DataSpec
from harness.core.console import warn_once
from harness.core.data_table import DataTable, EmptyDataError, RowCells
from harness.core.errors import InputError, quote_values
from harness.core.paths import expand_home
from harness.core.text_normalization import TEXT_CLEANERS
from harness.data.file_patterns import FILE_COLUMN, get_representative_path, is_file_pattern
from harness.data.id_detection import apply_detected_ids, find_undeclared_id_column
from harness.data.schema_inference import infer_column_labels
from harness.data.sources import DataSource, open_data_source, open_declared_source
from harness.data.split import TEXT_KEY_SOURCE, Split
from harness.data.split_files import SPLIT_NAMES
from harness.tasks import validate_tasks

DEFAULT_BENCHMARK = "tiald"
DEFAULT_HOLDOUT = HoldoutSection(test=0.2, validation=0.1)
_FALLBACK_VALIDATION_FRACTION = 0.15


class Dataset:
    """Reads each split of a benchmark once, when it is first needed."""

    def __init__(
        self, benchmark: Benchmark, source: DataSource | None, text_column: str | None = None
    ) -> None:
        """`source` and `text_column` override the benchmark file's data and text column unless None."""
        self.benchmark = benchmark
        self.text_column = None if text_column == benchmark.columns.text else text_column
        self._source_override = source
        self._splits: dict[str, Split] = {}

    @property
    def split_names(self) -> list[str]:
        return [name for name in SPLIT_NAMES if name in self._source or name in self._holdout_fractions]

    def load_split(self, name: str) -> Split:
        """Return the labelled rows of a split. `name` may be "all" if the source is a single table."""
        if name == "all" and list(self._source) == ["train"]:
            return replace(self._read_labelled_rows("train"), name="all")
        if name not in self.split_names:
            raise InputError(
                f"{self.benchmark.name} has no {name} split; it has {quote_values(self.split_names)}. "
                "Add its file, or choose another split with --split."
            )
        if name not in self._splits:
            if self._holdout_fractions and name in ("train", *self._holdout_fractions):
                self._splits |= self._create_holdout_splits()
            else:
                self._splits[name] = self._read_labelled_rows(name)
        if not len(self._splits[name]):
            raise EmptyDataError(
                f"The {name} split of {self.benchmark.name} is empty. Add more labelled rows."
            )
        return self._splits[name]

    @cached_property
    def validation_and_train_splits(self) -> tuple[Split, Split]:
        """Both splits. If the data has no validation split, one is held out from the training split."""
        train = self.load_split("train")
        if "validation" in self.split_names:
            return self.load_split("validation"), train
        seed = self.benchmark.data.carve.seed
        train, validation = train.split_holdout("validation", _FALLBACK_VALIDATION_FRACTION, seed)
        warn_once(
            f"{self.benchmark.name} has no validation split, so {len(validation):,} training rows are "
            "held out for validation."
        )
        return validation, train

    def copy_with_slice_columns(self, columns: Sequence[str]) -> Dataset:
        """Return a copy that also reads `columns` as slices, where the data has them."""
        slices = (*self.benchmark.columns.slices, *columns)
        columns_section = self.benchmark.columns.model_copy(update={"slices": slices})
        benchmark = self.benchmark.model_copy(update={"columns": columns_section})
        return Dataset(benchmark, self._source_override, self.text_column)

    def read_unfiltered_splits(self) -> list[Split]:
        """Return each source table whole: with no hold-out, and with unlabelled rows such as tied votes."""
        return [
            read_split(self._open_table(name), self.benchmark, name, self.text_column)
            for name in self._source
        ]

    @cached_property
    def _source(self) -> DataSource:
        return self._source_override or open_declared_source(self.benchmark.data)

    @cached_property
    def _holdout_fractions(self) -> dict[str, float]:
        """The splits to hold out from `train`, in order, each with its fraction of the whole table."""
        if "train" not in self._source:
            return {}
        holdout = self.benchmark.data.carve
        fractions = {"test": holdout.test, "validation": holdout.validation}
        return {
            name: fraction for name, fraction in fractions.items() if fraction and name not in self._source
        }

    def _open_table(self, name: str) -> DataTable:
        text_column = self.text_column or self.benchmark.columns.text
        return self._source[name]([text_column, *list_gold_columns(self.benchmark)])

    def _read_labelled_rows(self, name: str) -> Split:
        """Return the rows of the source table `name` that have a gold label for at least one task."""
        table = self._open_table(name)
        split = read_split(table, self.benchmark, name, self.text_column)
        _check_missing_values(split, table.name)
        has_label = np.any([gold.is_labelled for gold in split.gold.values()], axis=0)
        if has_label.all():
            return split
        unlabelled_texts = {split.ids[row]: split.texts[row] for row in np.flatnonzero(~has_label).tolist()}
        return replace(split.take(np.flatnonzero(has_label).tolist()), unlabelled_texts=unlabelled_texts)

    def _create_holdout_splits(self) -> dict[str, Split]:
        """Return the held-out splits and the remaining `train` split, by name."""
        seed = self.benchmark.data.carve.seed
        # The table's unlabelled rows belong to none of the splits.
        splits = {"train": replace(self._read_labelled_rows("train"), unlabelled_texts={})}
        remaining_fraction = 1.0
        for name, fraction in self._holdout_fractions.items():
            train = splits["train"]
            if len(train):
                splits["train"], splits[name] = train.split_holdout(name, fraction / remaining_fraction, seed)
            else:
                splits[name] = train
            remaining_fraction -= fraction

        sizes = ", ".join(f"{len(split):,} {name}" for name, split in splits.items())
        group_note = ", groups kept whole" if self.benchmark.columns.group else ""
        warn_once(f"Split {self.benchmark.name} into {sizes} rows (stratified{group_note}, seed {seed}).")
        if self.benchmark.columns.id:
            return splits
        return {name: split.reset_row_numbers() for name, split in splits.items()}


def _check_missing_values(split: Split, table_name: str) -> None:
    """Warn about rows that lack a gold label or a text, and raise InputError if all rows do."""
    for task, gold in split.gold.items():
        labelled_count = int(gold.is_labelled.sum())
        if not labelled_count:
            raise EmptyDataError(
                f"The {split.name} split is empty: {table_name} has no row with a label for {task!r}."
            )
        if labelled_count < len(gold):
            warn_once(
                f"{table_name}: excluded {len(gold) - labelled_count:,} of {len(gold):,} rows, which have no "
                f"label for {task!r}."
            )
    if empty_text_count := sum(not text.strip() for text in split.texts):
        if empty_text_count == len(split):
            raise InputError(f"The text column of {table_name} is empty. Name another with --text-column.")
        warn_once(f"{table_name}: {empty_text_count:,} of {len(split):,} rows have no text.")


def open_dataset(spec: DataSpec) -> Dataset:
    """Return the data set that `spec` describes.

    Its benchmark is the benchmark file in the `spec.data` directory, or else `spec.benchmark`. With neither,
    it is the default benchmark if the data fits that, and is inferred from the data if not. Data that a
    file pattern names also has the slice `file`.
    """
    dataset = _open_benchmark_dataset(spec)
    declared_paths = [getattr(dataset.benchmark.data, name) for name in SPLIT_NAMES]
    has_pattern = any(map(is_file_pattern, declared_paths if spec.data is None else [spec.data]))
    if has_pattern and FILE_COLUMN not in dataset.benchmark.columns.slices:
        return dataset.copy_with_slice_columns([FILE_COLUMN])
    return dataset


def _open_benchmark_dataset(spec: DataSpec) -> Dataset:
    if benchmark := _find_directory_benchmark(spec):
        source = open_data_source(spec.data, spec.header or benchmark.data.header, spec.base_directory)
        return _create_dataset(benchmark, source, spec)

    benchmark = _load_benchmark(spec.benchmark or DEFAULT_BENCHMARK, spec.base_directory)
    if spec.data is None:
        return _create_dataset(benchmark, None, spec)
    source = open_data_source(spec.data, spec.header or benchmark.data.header, spec.base_directory)
    if spec.benchmark is None and _is_custom_data(source, benchmark, spec):
        return Dataset(_infer_benchmark(source, spec), source)
    if list(source) == ["train"] and not benchmark.data.carve.test:
        data_section = benchmark.data.model_copy(update={"carve": DEFAULT_HOLDOUT})
        benchmark = benchmark.model_copy(update={"data": data_section})
    return _create_dataset(benchmark, source, spec)


def _load_benchmark(name_or_path: str | Path, base_directory: Path = Path()) -> Benchmark:
    """Return the benchmark, with each task validated by its kind."""
    benchmark = read_benchmark(name_or_path, base_directory)
    validate_tasks(benchmark, str(resolve_benchmark_path(name_or_path, base_directory)))
    return benchmark


def _find_directory_benchmark(spec: DataSpec) -> Benchmark | None:
    """Return the benchmark in the `spec.data` directory, unless `spec.benchmark` names a different one.

    It takes precedence over a built-in benchmark of the same name, since it describes these files' columns.
    """
    if not isinstance(spec.data, str | Path):
        return None
    path = expand_home(spec.data) / "benchmark.toml"
    if not path.is_file():
        return None
    benchmark = _load_benchmark(path)
    if spec.benchmark not in (None, benchmark.name):
        return None
    if spec.benchmark and resolve_benchmark_path(spec.benchmark, spec.base_directory).is_file():
        return _inherit_annotator_columns(benchmark, read_benchmark(spec.benchmark, spec.base_directory))
    return benchmark


def _inherit_annotator_columns(benchmark: Benchmark, named_benchmark: Benchmark) -> Benchmark:
    """Return `benchmark` with the `annotators` of `named_benchmark` in the tasks that declare no votes.

    Annotator columns are optional, so inheriting them cannot make the data invalid.
    """
    tasks = dict(benchmark.tasks)
    for name in tasks.keys() & named_benchmark.tasks.keys():
        task, named_task = tasks[name], named_benchmark.tasks[name]
        if not (task.annotators or task.voters) and task.labels == named_task.labels:
            tasks[name] = task.model_copy(update={"annotators": named_task.annotators})
    return benchmark.model_copy(update={"tasks": tasks})


def _create_dataset(benchmark: Benchmark, source: DataSource | None, spec: DataSpec) -> Dataset:
    """Return a data set of `benchmark`, with the header and the column names of `spec` applied."""
    fields = benchmark.model_dump()
    if spec.header:
        fields["data"]["header"] = spec.header
    if spec.id_column:
        fields["columns"]["id"] = spec.id_column
    if spec.label_column:
        if len(benchmark.tasks) > 1:
            raise InputError(
                f"{benchmark.name} has several tasks. Choose one with --task, not --label-column."
            )
        [task] = benchmark.tasks
        fields["tasks"][task]["column"] = spec.label_column
    benchmark = validate_benchmark(fields, benchmark.name)
    validate_tasks(benchmark, benchmark.name)
    return Dataset(benchmark, source, spec.text_column)


def _is_custom_data(source: DataSource, default_benchmark: Benchmark, spec: DataSpec) -> bool:
    """Return False only if `source` comes in splits and has every gold column of `default_benchmark`."""
    if spec.label_column or list(source) == ["train"]:
        return True
    gold_columns = list_gold_columns(default_benchmark)
    last_split_name = max(source, key=SPLIT_NAMES.index)
    table = source[last_split_name](gold_columns)
    return any(table.find_column_index(column) is None for column in gold_columns)


def _infer_benchmark(source: DataSource, spec: DataSpec) -> Benchmark:
    """Return a benchmark with one task, named after the label column, whose values are the labels."""
    text_column = spec.text_column or "text"
    label_column = spec.label_column or "label"
    inferred = infer_column_labels(source, text_column, label_column)
    if inferred.problem:
        raise InputError(
            f"The column {label_column!r} holds {inferred.problem}. Correct the cells, or run `harness init` "
            "to write a benchmark file that says what they mean."
        )
    warn_once(f"Labels in {label_column!r}: {quote_values(inferred.labels)}.")
    name = get_representative_path(spec.data).resolve().stem if isinstance(spec.data, str | Path) else "data"
    fields = {
        "name": name,
        "data": {"carve": DEFAULT_HOLDOUT if "test" not in source else HoldoutSection()},
        "columns": {"text": text_column, "id": spec.id_column},
        "tasks": {label_column: {"column": label_column, "labels": inferred.labels}},
    }
    return validate_benchmark(fields, name)


def read_split(
    table: DataTable,
    benchmark: Benchmark,
    name: str,
    text_column: str | None = None,
    *,
    unlabelled_rows: Iterable[RowCells] | None = None,
) -> Split:
    """Return `table` as a split called `name`, read by the columns that `benchmark` declares.

    If `unlabelled_rows` is given, the split has only the texts and context of those rows, for prediction.
    """
    columns = benchmark.columns
    text_column = text_column or columns.text
    has_labels = unlabelled_rows is None
    undeclared_id_column = find_undeclared_id_column(table, benchmark)
    required_columns = [text_column]
    if has_labels:
        required_columns += list_gold_columns(benchmark)
        required_columns += _list_annotator_columns(table, benchmark)
        required_columns += filter(None, (columns.id, undeclared_id_column, columns.group))
    optional_columns = (columns.text, *benchmark.context.values(), *columns.slices)
    present_columns = filter(table.find_first_column, optional_columns)
    cells = table.read_columns([*required_columns, *present_columns], unlabelled_rows)
    clean_text = TEXT_CLEANERS[benchmark.clean]

    def clean_column(column: str) -> list[str]:
        return list(map(clean_text, cells[column]))

    split = Split(
        benchmark,
        name,
        ids=list(map(str, range(len(cells[text_column])))),
        texts=clean_column(text_column),
        gold={},
        context={
            field: clean_column(column) for field, column in benchmark.context.items() if column in cells
        },
        key_source=None if has_labels and columns.id else TEXT_KEY_SOURCE,
    )
    if not has_labels:
        return split
    if undeclared_id_column:
        split = apply_detected_ids(split, cells[undeclared_id_column], table.name)
    gold = {task: kind.read_gold(table, cells) for task, kind in split.kinds.items()}
    has_original_texts = text_column != columns.text and columns.text in cells
    return replace(
        split,
        ids=validate_sample_ids(cells[columns.id], table.name) if columns.id else split.ids,
        gold=gold,
        slices={column: cells[column] for column in columns.slices if column in cells},
        groups=[cell.strip() for cell in cells[columns.group]] if columns.group else None,
        original_texts=clean_column(columns.text) if has_original_texts else None,
    )


def validate_sample_ids(cells: list[str], table_name: str) -> list[str]:
    """Return `cells` without surrounding whitespace. Raises InputError for an empty or duplicate id."""
    ids = [cell.strip() for cell in cells]
    if "" in ids:
        raise InputError(f"{table_name}: data row {ids.index('') + 1} has no id. Give every row a unique id.")
    if len(set(ids)) < len(ids):
        duplicates = [sample_id for sample_id, count in Counter(ids).items() if count > 1]
        raise InputError(
            f"{table_name} has a duplicate id: {quote_values(duplicates, 3)}. Give every row a unique id."
        )
    return ids


def list_gold_columns(benchmark: Benchmark) -> list[str]:
    return [column for task in benchmark.tasks.values() for column in task.gold_columns]


def _list_annotator_columns(table: DataTable, benchmark: Benchmark) -> list[str]:
    """Return the annotator columns that `table` must have: all of a task's, if it has any of them."""
    columns_by_task = [task.annotator_columns for task in benchmark.tasks.values()]
    return [column for columns in columns_by_task if table.find_first_column(*columns) for column in columns]
