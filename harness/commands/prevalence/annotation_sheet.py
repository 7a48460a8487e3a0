"""Builds and reads annotation sheets, and checks that a sheet belongs to a corpus."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlencode

import numpy as np

from harness.commands.prevalence.corpus import Corpus, hash_texts, open_table_source, require_column
from harness.commands.prevalence.labels import LabelHints
from harness.commands.prevalence.sheet_keys import (
    SampledRow,
    SamplingPlan,
    SheetKeyCodec,
    parse_sampling_plan,
)
from harness.core.benchmark import normalize_label
from harness.core.data_table import DataTable, RowCells, normalize_column_name
from harness.core.errors import InputError, quote_values

# These column names are stored in users' sheets.
SHEET_ROW_COLUMN = "sheet_row"
HUMAN_LABEL_COLUMN = "your_label"
ALLOWED_LABELS_COLUMN = "allowed_labels"
SHEET_KEY_COLUMN = "sheet_key"  # the encoded `SampledRow`
SHEET_DRAW_COLUMN = "sheet_draw"  # the `SamplingPlan` and the `LabelHints`, as a query string

ANNOTATION_COLUMN_HINT = "Name the column of the annotator's labels with --checked-column."
_ORIGINAL_CORPUS_HINT = (
    "Give --data the file that the sheet was drawn from, or write that file again with `harness predict`."
)
_MAX_REPEATED_LABELS_LENGTH = 200  # characters; a longer list of labels would make every row tall


@dataclass(frozen=True)
class AnnotationSheet:
    name: str
    sampling_plan: SamplingPlan
    label_hints: LabelHints
    annotations: dict[SampledRow, str]  # the filled-in rows, in the order in which they were sampled
    text_hashes: Sequence[tuple[SampledRow, int]]  # each valid key, with the hash of its row's current text

    @property
    def skipped_count(self) -> int:
        """The number of empty or deleted rows before the last annotated row."""
        return max((row.sheet_index + 1 for row in self.annotations), default=0) - len(self.annotations)


def build_sheet_header(displayed_columns: Sequence[str]) -> list[str]:
    header = [
        SHEET_ROW_COLUMN,
        *displayed_columns,
        HUMAN_LABEL_COLUMN,
        ALLOWED_LABELS_COLUMN,
        SHEET_KEY_COLUMN,
        SHEET_DRAW_COLUMN,
    ]
    if len({normalize_column_name(name) for name in header}) < len(header):
        raise InputError(
            f"The annotation sheet would have duplicate column names: {quote_values(header)}. Rename the "
            "corpus's column."
        )
    return header


def build_sheet_rows(
    plan: SamplingPlan,
    hints: LabelHints,
    displayed_cells: Mapping[SampledRow, RowCells],
    annotations: Mapping[int, str],
    allowed_labels: str,
) -> list[RowCells]:
    """Return the rows of a sheet. `annotations` has any existing labels, by canonical row index."""
    codec = SheetKeyCodec(plan)
    metadata = plan.to_query_string()
    if encoded_hints := urlencode({"kind": hints.kind or (), "labels": hints.declared_labels}, doseq=True):
        metadata += f"&{encoded_hints}"
    repeated_labels = allowed_labels
    if len(allowed_labels) > _MAX_REPEATED_LABELS_LENGTH:
        repeated_labels = f"as for {SHEET_ROW_COLUMN} 1"
    return [
        [
            sampled_row.sheet_index + 1,
            *cells,
            annotations.get(sampled_row.canonical_index),
            allowed_labels if index == 0 else repeated_labels,
            codec.encode_row(sampled_row),
            metadata,
        ]
        for index, (sampled_row, cells) in enumerate(displayed_cells.items())
    ]


def read_annotation_sheet(source: Any, label_column: str | None = None) -> AnnotationSheet:
    """Return the sheet at `source`, a path or an in-memory table. `label_column` defaults to `your_label`."""
    table = open_table_source(
        source, [SHEET_ROW_COLUMN, HUMAN_LABEL_COLUMN, SHEET_KEY_COLUMN, SHEET_DRAW_COLUMN]
    )
    if not isinstance(source, str | Path):
        table = replace(table, name="the sheet")  # Messages must distinguish it from an in-memory corpus.
    plan, hints = _read_sheet_metadata(table)
    label_column = require_column(table, label_column or HUMAN_LABEL_COLUMN, ANNOTATION_COLUMN_HINT)
    # The text is used only for an integrity check, so a sheet without it is still read.
    text_columns = [table.find_first_column(name) or SHEET_KEY_COLUMN for name in plan.displayed_columns]
    cells = table.read_columns([SHEET_KEY_COLUMN, label_column, *text_columns])
    hashes = hash_texts([cells[name] for name in text_columns]).tolist()
    codec = SheetKeyCodec(plan)
    annotations: dict[SampledRow, str] = {}
    text_hashes = []
    rows = zip(cells[SHEET_KEY_COLUMN], cells[label_column], hashes, strict=True)
    for row_number, (key, label_cell, text_hash) in enumerate(rows, 1):
        sampled_row, label = codec.decode_key(key), label_cell.strip()
        if sampled_row is not None:
            text_hashes.append((sampled_row, text_hash))
        if not label:
            continue
        if sampled_row is None:
            raise InputError(
                f"{table.name}, data row {row_number:,}: its {SHEET_KEY_COLUMN} is missing, modified or from "
                "another sheet. Restore the key, or remove the row if it was added by hand."
            )
        first_label = annotations.setdefault(sampled_row, label)
        if normalize_label(first_label) != normalize_label(label):
            raise InputError(
                f"{table.name} has {SHEET_ROW_COLUMN} {sampled_row.sheet_index + 1} twice, with the labels "
                f"{quote_values([first_label, label])}. Keep one of the rows."
            )
    sorted_annotations = dict(sorted(annotations.items(), key=lambda item: item[0].sheet_index))
    return AnnotationSheet(table.name, plan, hints, sorted_annotations, text_hashes)


def _read_sheet_metadata(table: DataTable) -> tuple[SamplingPlan, LabelHints]:
    """Return the contents of the most frequent valid cell of the `sheet_draw` column."""
    if table.find_first_column(SHEET_KEY_COLUMN) and table.find_first_column(SHEET_DRAW_COLUMN):
        cells = table.read_columns([SHEET_DRAW_COLUMN])[SHEET_DRAW_COLUMN]
        for cell, _ in Counter(cells).most_common():
            if plan := parse_sampling_plan(cell):
                parameters = parse_qs(cell.strip())
                kind = parameters["kind"][0] if "kind" in parameters else None
                return plan, LabelHints(kind, tuple(parameters.get("labels", ())))
    raise InputError(
        f"{table.name} has no row with {SHEET_KEY_COLUMN!r} and {SHEET_DRAW_COLUMN!r} as `harness sample` "
        "writes them. Restore those columns. If you sampled the rows yourself, put the labels in the corpus "
        "and use --checked-column without --checked."
    )


def require_same_corpus(sheet: AnnotationSheet, corpus: Corpus) -> None:
    """Raise InputError unless `sheet` was drawn from `corpus`. The order of the rows may have changed."""
    plan, fingerprints = sheet.sampling_plan, corpus.fingerprints
    if len(corpus) != plan.corpus_row_count:
        raise InputError(
            f"{sheet.name} was drawn from {plan.corpus_row_count:,} rows, but {corpus.name} has "
            f"{len(corpus):,}. {_ORIGINAL_CORPUS_HINT} For a subset of it, use --by."
        )
    if fingerprints.texts != plan.corpus_fingerprints.texts:
        raise InputError(
            f"The cells in {quote_values(plan.displayed_columns)} of {corpus.name} have changed since "
            f"{sheet.name} was drawn. {_ORIGINAL_CORPUS_HINT}"
        )
    # Predictions that were corrected only in the annotated rows would hide the model's errors in the others.
    column = corpus.prediction_column
    is_same_column = normalize_column_name(column) == normalize_column_name(plan.prediction_column)
    if is_same_column and fingerprints.labels != plan.corpus_fingerprints.labels:
        raise InputError(
            f"The labels in {column!r} have changed since {sheet.name} was drawn, and manual corrections "
            f"would bias the estimate. {_ORIGINAL_CORPUS_HINT} If a model made the changes, rename the "
            "column and give it as --prediction-column."
        )
    _require_aligned_keys(sheet, corpus)


def _require_aligned_keys(sheet: AnnotationSheet, corpus: Corpus) -> None:
    """Raise InputError if a text is next to another row's key. A text that is only garbled is accepted."""
    expected = corpus.text_hashes[corpus.get_row_indices(row for row, _ in sheet.text_hashes)]
    actual = np.array([text_hash for _, text_hash in sheet.text_hashes], dtype=np.uint64)
    is_misaligned = (actual != expected) & np.isin(actual, expected)
    if is_misaligned.any():
        raise InputError(
            f"{sheet.name}: {is_misaligned.sum():,} texts are next to another row's {SHEET_KEY_COLUMN}, "
            "which happens when only some columns are sorted. Undo the sort, or sort the same columns by "
            f"{SHEET_ROW_COLUMN}."
        )
