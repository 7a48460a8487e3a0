"""Reading of external prediction tables: detection of their columns, and parsing of their cells."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.core.array_types import FloatArray, IntArray
from harness.core.benchmark import Benchmark, TaskDefinition, normalize_label
from harness.core.config import RunQuery
from harness.core.console import warn_once
from harness.core.data_table import DataTable, stringify_cell
from harness.core.errors import InputError, quote_values
from harness.core.text_normalization import TEXT_CLEANERS, compute_deduplication_key
from harness.data.label_map import LabelMap
from harness.data.readers import open_table
from harness.data.split import Split
from harness.storage.external.label_parsing import (
    build_label_map,
    has_no_missing_predictions,
    map_label_cell,
    parse_external_predictions,
    parse_label_cells,
    warn_if_all_invalid,
)
from harness.storage.external.matching import UNMATCHED_ROW, align_table_rows, warn_about_unused_id_column
from harness.storage.external.seen_column import exclude_seen_rows
from harness.storage.external.system import build_external_system
from harness.storage.predictions import Predictions, TaskPredictions
from harness.tasks import create_task_kind
from harness.tasks.gold import BOOLEAN_CELL_CHOICES, GoldLabels, parse_number_cell
from harness.tasks.kind import TaskKind
from harness.tasks.shapes import LabelShape
from harness.tasks.votes import YES_CHOICE

_PREDICTION_COLUMN_NAMES = ("prediction", "predicted_label", "predicted", "pred", "y_pred")
_GOLD_COLUMN_NAMES = ("true_label", "gold", "gold_label", "y_true", "label")
_PREDICTION_AFFIX_PATTERN = re.compile(r"^pred(icted)?_|_pred(iction)?$", re.IGNORECASE)
_TEXT_DETECTION_ROW_COUNT = 200
# A column that equals the gold labels in at least this many rows, and differs in none, is a copy of them.
_MIN_GOLD_COPY_ROW_COUNT = 20
_ROUNDING_TOLERANCE = 0.05  # by which rounded probabilities may exceed 1, or percentages miss their sum
_MISSING_NUMBER_CELLS = ("", "na", "n/a", "#n/a", "nan", "null", "none")  # from R, Excel and pandas


class _TaskColumns(NamedTuple):
    """The columns of an external table that belong to one task."""

    prediction_column: str | None  # holds the whole prediction
    # Without `prediction_column`: for each label of a multi-label task, the columns that predict it.
    per_label_columns: list[list[str]]
    gold_columns: list[str]  # none, one, or one per label
    probability_columns: list[list[str]]  # for each label, the columns whose sum is its probability
    may_be_gold: bool  # no name marks the columns as predictions, so they may hold the gold labels

    @property
    def column_names(self) -> list[str]:
        names = [self.prediction_column] if self.prediction_column else []
        return [*names, *self.gold_columns, *chain(*self.per_label_columns, *self.probability_columns)]


def open_prediction_table(path: Path, prediction_column: str | None) -> DataTable:
    """Return the table at `path`. `prediction_column` is the value of --prediction-column."""
    requested_names = [prediction_column] if prediction_column else []
    return open_table(path, (*requested_names, *_PREDICTION_COLUMN_NAMES, *_GOLD_COLUMN_NAMES, "id", "text"))


def has_prediction_column(table: DataTable, prediction_column: str | None) -> bool:
    """Return whether `table` has `prediction_column`, or a column with a conventional prediction name."""
    if any(_PREDICTION_AFFIX_PATTERN.search(name) for name in table.header):
        return True
    return bool(table.find_first_column(prediction_column, *_PREDICTION_COLUMN_NAMES))


def has_task_columns(table: DataTable, benchmark: Benchmark, query: RunQuery) -> bool:
    """Return whether the header of `table` names the predictions of any task in `query`."""
    tasks = benchmark.resolve_task_names(query.samples.tasks)
    return any(_detect_task_columns(table, benchmark, task, query, is_only_task=True) for task in tasks)


def read_external_table(path: Path, table: DataTable, full_split: Split, query: RunQuery) -> Predictions:
    """Return the predictions in `table` for the tasks and the subsample of `full_split` in `query`."""
    benchmark = full_split.benchmark
    split = full_split.subsample(query.samples.limit)
    tasks = benchmark.resolve_task_names(query.samples.tasks)
    label_map = build_label_map(query, full_split)

    columns_by_task = _detect_columns_by_task(path, table, benchmark, tasks, query)
    id_column = table.find_first_column(benchmark.columns.id, "id")
    text_column = _detect_text_column(table, full_split)
    task_column_names = [name for columns in columns_by_task.values() for name in columns.column_names]
    has_other_columns = len(table.header) > len(set(task_column_names)) + bool(id_column)

    cells = table.read_columns(filter(None, [*task_column_names, id_column, text_column]))
    row_count = len(cells[task_column_names[0]])
    if not row_count:
        raise InputError(f"{path} has no rows below its header. It may be truncated; export it again.")
    ids, texts = cells.get(id_column or ""), cells.get(text_column or "")
    rows = align_table_rows(path, row_count, ids, texts, full_split, split)
    if ids is None and texts is None:
        warn_about_unused_id_column(path, table.header)

    predictions_by_task = {}
    for task, columns in columns_by_task.items():
        kind = split.kinds[task]
        if columns.gold_columns:
            table_gold = _read_gold_labels(table, cells, columns.gold_columns, kind, label_map)
            _check_gold_labels(path, columns.gold_columns, table_gold.take(rows.tolist()), rows, split, task)

        has_cause_column = table.find_first_column(f"{task}_cause") is not None
        table_cells = _read_prediction_cells(cells, columns, kind, has_cause_column)
        sample_cells = [table_cells[row] if row != UNMATCHED_ROW else None for row in rows.tolist()]
        # `label_map` has already selected the per-label columns, so their cells must not be mapped again.
        cell_map = label_map if columns.prediction_column else LabelMap()
        label_by_cell = parse_label_cells(table_cells, kind, cell_map)
        responses = [cell or "" for cell in sample_cells]
        predictions = parse_external_predictions(
            path, split, task, sample_cells, label_by_cell, responses, query.reparse
        )

        probabilities = _read_probabilities(path, cells, columns, kind.shape)
        if probabilities is not None:
            is_unmatched = (rows == UNMATCHED_ROW)[:, np.newaxis]
            probabilities = np.where(is_unmatched, np.nan, probabilities[rows])
            predictions = replace(predictions, probabilities=probabilities)

        if columns.may_be_gold and has_other_columns:
            _reject_copy_of_gold_labels(path, table, split, task, predictions)
        warn_if_all_invalid(path, kind, sample_cells, predictions)
        predictions_by_task[task] = predictions

    system = build_external_system(path, {}, tasks, query)
    is_complete = has_no_missing_predictions(predictions_by_task)
    run = Predictions(path, system, split, predictions_by_task, is_complete)
    prediction_columns = [columns.column_names[0] for columns in columns_by_task.values()]
    return exclude_seen_rows(run, table, prediction_columns, rows)


def _detect_columns_by_task(
    path: Path, table: DataTable, benchmark: Benchmark, tasks: Sequence[str], query: RunQuery
) -> dict[str, _TaskColumns]:
    """Return the columns of each of `tasks` that has predictions. Raise InputError if none has."""
    columns_by_task = {}
    for task in tasks:
        if columns := _detect_task_columns(table, benchmark, task, query, is_only_task=len(tasks) == 1):
            columns_by_task[task] = columns
    if columns_by_task:
        return columns_by_task
    if len(tasks) > 1 and table.find_first_column(query.prediction_column, *_PREDICTION_COLUMN_NAMES):
        raise InputError(
            f"{path} does not say which task it predicts. Give --task one of: {quote_values(tasks)}."
        )
    raise InputError(
        f"{path} has no column of predictions for {benchmark.name}; it has {quote_values(table.header)}. "
        "Name it with --prediction-column, and give the file's --benchmark and --task. If the file has no "
        "header row, name its columns with --header, such as --header prediction or --header id,prediction."
    )


def _detect_task_columns(
    table: DataTable, benchmark: Benchmark, task: str, query: RunQuery, *, is_only_task: bool
) -> _TaskColumns | None:
    """Return the columns of `task`, or None. A column that names no task is used only if `is_only_task`."""
    definition, label_map = benchmark.tasks[task], LabelMap(query.label_map)
    # In a file of only ids and labels, the labels are predictions. Next to a text, they are probably gold.
    has_only_labels = not (
        query.prediction_column
        or has_prediction_column(table, None)
        or table.find_first_column(benchmark.columns.text, "text")
    )
    candidates = _list_prediction_column_names(task)
    if is_only_task:
        candidates = [*filter(None, [query.prediction_column]), *candidates, *_PREDICTION_COLUMN_NAMES]
    if has_only_labels:
        candidates += ["label", task] if is_only_task else [task]
    prediction_column = table.find_first_column(*candidates)

    per_label_columns = []
    if not prediction_column:
        labels = create_task_kind(benchmark, task).indicator_labels
        per_label_columns = _find_per_label_columns(table, definition, labels, label_map, has_only_labels)
        if not per_label_columns:
            return None
    return _TaskColumns(
        prediction_column,
        per_label_columns,
        probability_columns=_find_probability_columns(table, task, definition, label_map, prediction_column),
        gold_columns=(
            [] if has_only_labels else _find_gold_columns(table, definition, is_only_task, prediction_column)
        ),
        may_be_gold=has_only_labels,
    )


def _detect_text_column(table: DataTable, full_split: Split) -> str | None:
    """Return the text column by its name, or else the first column that mostly holds the split's texts."""
    if named_column := table.find_first_column(full_split.benchmark.columns.text, "text"):
        return named_column
    clean_text = TEXT_CLEANERS[full_split.benchmark.clean]
    rows = list(islice(table.read_rows(), _TEXT_DETECTION_ROW_COUNT))
    for index, name in enumerate(table.header):
        cells = {stringify_cell(row[index]) for row in rows}
        if sum(" " in cell for cell in cells) <= len(rows) / 2:
            continue  # labels, ids and numbers rarely contain a space
        split_keys = set(full_split.deduplication_keys)
        match_count = sum(compute_deduplication_key(clean_text(cell)) in split_keys for cell in cells)
        if match_count > len(rows) / 2:
            return name
    return None


def _list_prediction_column_names(name: str) -> list[str]:
    """Return the conventional names of a column that predicts the task or label `name`."""
    return [f"{name}_prediction", f"{name}_pred", f"pred_{name}", f"predicted_{name}"]


def _find_gold_columns(
    table: DataTable, definition: TaskDefinition, is_only_task: bool, prediction_column: str | None
) -> list[str]:
    if definition.columns and all(table.find_first_column(name) for name in definition.gold_columns):
        return definition.gold_columns
    candidates = list(_GOLD_COLUMN_NAMES) if is_only_task else []
    if definition.column:
        candidates.append(definition.column)
    prediction_index = prediction_column and table.find_column_index(prediction_column)
    candidates = [name for name in candidates if table.find_column_index(name) != prediction_index]
    gold_column = table.find_first_column(*candidates)
    return [gold_column] if gold_column else []


def _find_per_label_columns(
    table: DataTable,
    definition: TaskDefinition,
    labels: Sequence[str],
    label_map: LabelMap,
    has_only_labels: bool,
) -> list[list[str]]:
    """Return the columns that predict each of `labels`, or an empty list if any label has none."""
    columns_by_label = []
    for index in map(definition.labels.index, labels):
        names = [*label_map.find_source_labels(definition, index), *definition.columns[index : index + 1]]
        columns = [
            table.find_first_column(*_list_prediction_column_names(name), name if has_only_labels else None)
            for name in names
        ]
        columns_by_label.append(list(dict.fromkeys(filter(None, columns))))
    return columns_by_label if all(columns_by_label) else []


def _find_probability_columns(
    table: DataTable,
    task: str,
    definition: TaskDefinition,
    label_map: LabelMap,
    prediction_column: str | None,
) -> list[list[str]]:
    """Return each label's probability columns, or an empty list if a label or a mapped source has none."""
    # `predict` appends an underscore to all the columns of a second model, which `find_first_column` ignores.
    suffix = ""
    if prediction_column:
        suffix = _get_trailing_underscores(table.header[table.get_column_index(prediction_column)])

    def find_column(label: str) -> str | None:
        underscores = _get_trailing_underscores(label + suffix)
        header = [name for name in table.header if _get_trailing_underscores(name) == underscores]
        candidates = f"{task}_prob_{label}{suffix}", f"prob_{label}{suffix}"
        return replace(table, header=header).find_first_column(*candidates)

    columns_by_label = []
    for index in range(len(definition.labels)):
        source_labels = label_map.find_source_labels(definition, index)
        columns_by_label.append([column for label in source_labels if (column := find_column(label))])
    mapped_sources = [
        source for source, target in label_map.pairs if definition.find_label_index(target) is not None
    ]
    return columns_by_label if all(columns_by_label) and all(map(find_column, mapped_sources)) else []


def _get_trailing_underscores(name: str) -> str:
    return name.removeprefix(name.rstrip("_"))


def _read_prediction_cells(
    cells: Mapping[str, list[str]], columns: _TaskColumns, kind: TaskKind, has_cause_column: bool
) -> list[str]:
    """Return the prediction of each table row as one cell.

    As in gold labels, a blank cell is the empty label set, unless the file writes that set in another way or
    has a column with the causes of invalid predictions.
    """
    if columns.prediction_column is None:
        cells_by_label = [[cells[name] for name in names] for names in columns.per_label_columns]
        return _merge_indicator_columns(cells_by_label, kind)
    prediction_cells = cells[columns.prediction_column]
    return prediction_cells if has_cause_column else kind.fill_blank_cells(prediction_cells)


def _merge_indicator_columns(columns_by_label: Sequence[Sequence[list[str]]], kind: TaskKind) -> list[str]:
    """Return one cell per row that lists its labels, from columns of booleans or probabilities.

    The cell is empty if the row has any other value.
    """
    distinct_cells = {cell for columns in columns_by_label for column in columns for cell in column}
    indicator_by_cell = {cell: _parse_indicator(cell) for cell in distinct_cells}
    if False not in indicator_by_cell.values():
        # The file marks only the labels that are present, so a blank cell means absent.
        indicator_by_cell |= {cell: False for cell in distinct_cells if not cell.strip()}
    rows_by_label = [zip(*columns, strict=True) for columns in columns_by_label]
    merged_cells = []
    for row in zip(*rows_by_label, strict=True):
        indicators_by_label = [[indicator_by_cell[cell] for cell in label_cells] for label_cells in row]
        if any(None in indicators for indicators in indicators_by_label):
            merged_cells.append("")
        else:
            merged_cells.append(kind.format_label([any(indicators) for indicators in indicators_by_label]))
    return merged_cells


def _parse_indicator(cell: str) -> bool | None:
    """Return the value of a boolean cell, whether a probability exceeds 0.5, or None for any other cell."""
    if (choice := BOOLEAN_CELL_CHOICES.get(normalize_label(cell))) is not None:
        return choice == YES_CHOICE
    number = parse_number_cell(cell)
    return number > 0.5 if number is not None and 0 <= number <= 1 else None


def _read_gold_labels(
    table: DataTable, cells: Mapping[str, list[str]], columns: list[str], kind: TaskKind, label_map: LabelMap
) -> GoldLabels:
    if len(columns) > 1:
        return kind.read_gold(table, {column: cells[column] for column in columns})
    [column] = columns
    mapped_cells = {cell: map_label_cell(cell, kind, label_map) for cell in set(cells[column])}
    return kind.read_label_column(table, column, [mapped_cells[cell] for cell in cells[column]])


def _check_gold_labels(
    path: Path, columns: list[str], table_gold: GoldLabels, rows: IntArray, split: Split, task: str
) -> None:
    """Raise InputError if `table_gold`, aligned by `rows`, differs from the gold labels of `split`."""
    split_gold = split.gold[task]
    has_same_label = split.kinds[task].is_correct(split_gold, table_gold.labels)
    is_consistent = np.where(table_gold.is_labelled, has_same_label, ~split_gold.is_labelled)
    is_mismatch = ~is_consistent & (rows != UNMATCHED_ROW)
    if is_mismatch.any():
        raise InputError(
            f"{path}: its {quote_values(columns, 3)} disagrees with the gold labels of {split} in "
            f"{is_mismatch.sum():,} rows, first at data row {rows[is_mismatch][0] + 1}. The file is for "
            "other data, or in another order: add an id or text column."
        )


def _reject_copy_of_gold_labels(
    path: Path, table: DataTable, split: Split, task: str, predictions: TaskPredictions
) -> None:
    gold = split.gold[task]
    if gold.is_labelled.sum() < _MIN_GOLD_COPY_ROW_COUNT:
        return
    if (split.kinds[task].is_correct(gold, predictions.labels) == gold.is_labelled).all():
        raise InputError(
            f"{path} has the gold labels, and no column that is named as predictions; it has "
            f"{quote_values(table.header)}. Name that column with --prediction-column."
        )


def _read_probabilities(
    path: Path, cells: Mapping[str, list[str]], columns: _TaskColumns, shape: LabelShape
) -> FloatArray | None:
    """Return the probabilities, of shape (table rows, labels), or None if the table has none.

    Other scores, such as logits, are ignored, since their calibration error would be meaningless.
    """
    names_by_label = columns.probability_columns
    if not names_by_label and _has_probability_values(columns.per_label_columns, cells):
        names_by_label = columns.per_label_columns
    if not names_by_label:
        return None
    names = list(chain.from_iterable(names_by_label))
    values = np.stack([_parse_number_column(path, name, cells[name]) for name in names], axis=1)
    complete_rows = values[~np.isnan(values).any(axis=1)]
    are_percentages = np.allclose(complete_rows.sum(axis=1), 100, rtol=_ROUNDING_TOLERANCE)
    if are_percentages:
        values = values / 100
    if ((values < 0) | (values > 1 + _ROUNDING_TOLERANCE)).any():
        warn_once(
            f"Ignored {quote_values(names, 3)} of {path}, which are not all from 0 to 1. For AUROC, write "
            "probabilities there."
        )
        return None
    indices_by_label = [[names.index(name) for name in label_names] for label_names in names_by_label]
    return shape.merge_probabilities(values, indices_by_label)


def _has_probability_values(names_by_label: list[list[str]], cells: Mapping[str, list[str]]) -> bool:
    """Return whether all non-empty cells of the columns are from 0 to 1, and some are neither 0 nor 1."""
    distinct_cells = {cell for name in chain.from_iterable(names_by_label) for cell in set(cells[name])}
    values = {parse_number_cell(cell) for cell in distinct_cells if cell}
    return all(value is not None and 0 <= value <= 1 for value in values) and bool(values - {0, 1})


def _parse_number_column(path: Path, column: str, cells: Sequence[str]) -> FloatArray:
    """Return the numbers in `cells`, with NaN for a missing value."""
    values = np.array([parse_number_cell(cell) for cell in cells], dtype=np.float64)
    for row in np.flatnonzero(np.isnan(values)).tolist():
        if cells[row].strip().casefold() not in _MISSING_NUMBER_CELLS:
            raise InputError(
                f"{path}: {quote_values([cells[row]])} in {quote_values([column])}, at data row {row + 1}, "
                "is not a number. Correct the cell, or empty it."
            )
    return values
