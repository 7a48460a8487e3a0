"""Parsing of labels from the cells of an external prediction file."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness.core.config import RunQuery
from harness.core.console import warn_once
from harness.core.errors import quote_values
from harness.core.protocols import Answer
from harness.data.label_map import LabelMap
from harness.data.split import Split
from harness.prompting.label_names import build_renamed_kind
from harness.storage.predictions import MISSING_REASON, TaskPredictions
from harness.tasks.kind import TaskKind


def build_label_map(query: RunQuery, split: Split) -> LabelMap:
    """Return the --map of `query`, after validating its targets against the labels of `split`."""
    label_map = LabelMap(query.label_map)
    label_map.validate_targets(list(split.kinds.values()))
    return label_map


def map_label_cell(cell: str, kind: TaskKind, label_map: LabelMap) -> str:
    return kind.map_cell(cell, label_map) if label_map else cell


def parse_label_cells(
    cells: Iterable[str], kind: TaskKind, label_map: LabelMap, *, exact_match: bool = False
) -> dict[str, Any]:
    """Return the label of each distinct cell that states one.

    `exact_match` applies only to the cells that `label_map` does not change.
    """
    label_by_cell = {}
    for cell in set(cells):
        mapped_cell = map_label_cell(cell, kind, label_map)
        label = kind.parse_label_cell(mapped_cell, exact_match=exact_match and mapped_cell == cell)
        if label is not None:
            label_by_cell[cell] = label
    return label_by_cell


def parse_external_predictions(
    path: Path,
    split: Split,
    task: str,
    cells: Sequence[str | None],
    label_by_cell: Mapping[str, Any],
    responses: Sequence[str],
    reparse: bool,
    label_names: Mapping[str, str] | None = None,
) -> TaskPredictions:
    """Return the predictions for `cells`, which has one entry per row of `split`, or None if it is missing.

    A cell in `label_by_cell` gets that label. For any other cell, the response parser reads the row's entry
    in `responses`. Its label is used only with `reparse`; otherwise it only supplies the invalid cause.
    """
    kind = build_renamed_kind(split, task, label_names or {})
    labels = kind.create_invalid_predictions(len(split))
    reasons: list[str | None] = [None] * len(split)
    unrecognized_rows = []
    for row in split.get_task_rows(task):
        if (cell := cells[row]) is None:
            reasons[row] = MISSING_REASON
        elif cell in label_by_cell:
            labels[row], reasons[row] = label_by_cell[cell], "given"
        else:
            labels[row], reasons[row] = kind.parse_response(Answer(responses[row]), split.texts[row])
            unrecognized_rows.append(row)
    if not reparse:
        parsed_rows = np.array(unrecognized_rows, dtype=np.intp)[kind.is_valid(labels[unrecognized_rows])]
        labels[parsed_rows] = kind.create_invalid_predictions(len(parsed_rows))
        for row in parsed_rows.tolist():
            reasons[row] = "no_label"
        # A file that stores its responses apart from its labels was parsed by its author.
        raw_responses = [responses[row] for row in parsed_rows.tolist() if responses[row] == cells[row]]
        if raw_responses and kind.is_valid(labels).any():  # `warn_if_all_invalid` covers the other case
            warn_once(
                f"{path}: {len(raw_responses):,} predictions for {task!r} count as invalid because they are "
                f"raw responses, such as {quote_values(raw_responses[:1])}. Parse them with --reparse."
            )
    return TaskPredictions(labels, reasons, responses)


def warn_if_all_invalid(
    path: Path, kind: TaskKind, cells: Sequence[str | None], predictions: TaskPredictions
) -> None:
    """Warn if no prediction is valid, which usually means that the file uses other label names."""
    if kind.is_valid(predictions.labels).any():
        return
    if distinct_cells := dict.fromkeys(filter(None, cells)):
        warn_once(
            f"Every prediction in {path} is invalid: it has {quote_values(distinct_cells, 3)}, and the "
            f"labels are {quote_values(kind.labels, 5)}. Translate them with --map FROM=TO, or parse them "
            "with --reparse."
        )


def has_no_missing_predictions(tasks: Mapping[str, TaskPredictions]) -> bool:
    return not any(MISSING_REASON in task.reasons for task in tasks.values())
