"""The column in which `predict` marks the rows that a model was trained or tuned on."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from harness.core.array_types import BoolArray, IntArray
from harness.core.benchmark import normalize_label
from harness.core.console import warn_once
from harness.core.data_table import DataTable
from harness.core.errors import InputError, quote_values
from harness.storage.external.matching import UNMATCHED_ROW
from harness.storage.predictions import Predictions
from harness.tasks.gold import BOOLEAN_CELL_CHOICES
from harness.tasks.votes import NO_CHOICE, YES_CHOICE

SEEN_COLUMN_NAME = "seen_in_training"  # follows the task's name and an underscore
_SEEN_COLUMN_PATTERN = re.compile(r"(.*[_ ]|)seen[_ ]in[_ ]training(_*)", re.IGNORECASE)


def find_seen_column(table: DataTable, prediction_column: str) -> str | None:
    """Return the column that marks the training rows of the model behind `prediction_column`, or None.

    It has the same prefix and trailing underscores. Otherwise, it is one whose prediction column was renamed.
    """
    prediction_name = table.header[table.get_column_index(prediction_column)].casefold()
    names = {name.casefold() for name in table.header}
    seen_column_by_prediction = {
        f"{match[1]}prediction{match[2]}".casefold(): name
        for name in table.header
        if (match := _SEEN_COLUMN_PATTERN.fullmatch(name))
    }
    if prediction_name in seen_column_by_prediction:
        return seen_column_by_prediction[prediction_name]
    return next((column for name, column in seen_column_by_prediction.items() if name not in names), None)


def parse_seen_cells(cells: Sequence[str], table_name: str, column: str) -> BoolArray:
    """Return `cells` as booleans. A blank cell is False."""
    choice_by_cell = {
        cell: BOOLEAN_CELL_CHOICES.get(normalize_label(cell)) if cell.strip() else NO_CHOICE
        for cell in set(cells)
    }
    if invalid_cells := sorted(cell for cell, choice in choice_by_cell.items() if choice is None):
        raise InputError(
            f"{table_name} has {quote_values(invalid_cells, 3)} in {column!r}. Write true for a row that the "
            "model was trained on, and false for any other."
        )
    return np.array([choice_by_cell[cell] == YES_CHOICE for cell in cells], dtype=bool)


def exclude_seen_rows(
    run: Predictions, table: DataTable, prediction_columns: Sequence[str], table_rows: IntArray
) -> Predictions:
    """Return `run` without the samples that `table` marks as seen for any of `prediction_columns`.

    `table_rows` has the table's row for each sample of `run`, or UNMATCHED_ROW.
    """
    columns = [column for name in prediction_columns if (column := find_seen_column(table, name))]
    if not columns:
        return run
    masks = [parse_seen_cells(cells, table.name, name) for name, cells in table.read_columns(columns).items()]
    is_seen = np.any(masks, axis=0)[table_rows] & (table_rows != UNMATCHED_ROW)
    seen_count = int(is_seen.sum())
    if not seen_count:
        return run
    unseen_rows = np.flatnonzero(~is_seen).tolist()
    split = replace(run.split.take(unseen_rows), excluded_row_count=seen_count)
    if not all(split.get_task_rows(task) for task in run.tasks):
        raise InputError(
            f"{run.path}: {columns[0]!r} marks every row of {run.split}, so its score would be biased. "
            "Score the model on other rows, such as its own test split."
        )
    warn_once(
        f"{run.path}: excluded {seen_count:,} of the {len(run.split):,} rows of {run.split}, which "
        f"{columns[0]!r} marks. The file is ranked separately."
    )
    return run.take(split, unseen_rows)
