"""Reads a model-labelled corpus: detects its columns, and loads them into compact arrays.

Rows are read in batches and only a hash of each text is kept, so that a million rows fit in memory.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.commands.prevalence.sheet_keys import CorpusFingerprints, SampledRow
from harness.core.array_types import FloatArray, IntArray
from harness.core.benchmark import normalize_label
from harness.core.data_table import DataTable, RowCells, stringify_cell
from harness.core.errors import InputError, quote_values
from harness.data.readers import open_table, wrap_in_memory_table
from harness.tasks.gold import parse_number_cell

# If a column name is already in use, `predict` appends an underscore to all the columns of that task.
_PREDICTION_COLUMN_PATTERN = re.compile(r"(?P<prefix>.*[_ ]|)prediction(?P<suffix>_*)", re.IGNORECASE)
_MODEL_COLUMN_PATTERN = re.compile(
    r"(.*[_ ])?(prediction|cause|certainty|confidence|answered[_ ]by|prob[_ ].+|seen[_ ]in[_ ]training)_*",
    re.IGNORECASE,
)
_TEXT_DETECTION_ROW_COUNT = 200
_ROW_BATCH_SIZE = 5_000
_PROBABILITY_TOLERANCE = 1e-4  # the rounding error that is accepted outside [0, 1]

HashArray = NDArray[np.uint64]


@dataclass(frozen=True)
class ModelColumns:
    """The names of the columns that hold one model's output for one task."""

    prediction: str
    probabilities: dict[str, str]  # by label
    confidence: str | None


@dataclass(frozen=True, eq=False)
class CategoricalColumn:
    """A dictionary-encoded column."""

    categories: list[str]
    codes: IntArray  # (rows,) indices into `categories`

    def decode_rows(self, rows: IntArray) -> list[str]:
        return [self.categories[code] for code in self.codes[rows].tolist()]


@dataclass(frozen=True, eq=False)
class Corpus:
    name: str
    prediction_column: str
    categorical_columns: Mapping[str, CategoricalColumn]
    probability_columns: Mapping[str, FloatArray]  # NaN for an empty cell
    text_hashes: HashArray  # of the columns that are displayed to the annotator

    def __len__(self) -> int:
        return len(self.predictions.codes)

    @property
    def predictions(self) -> CategoricalColumn:
        return self.categorical_columns[self.prediction_column]

    @cached_property
    def canonical_order(self) -> IntArray:
        """The row indices in an order that does not depend on the file's order, except among duplicates.

        Duplicate texts are identical to the annotator, so an annotation is valid for any of them.
        """
        return np.lexsort((self._label_hashes, self.text_hashes))

    def get_row_indices(self, sampled_rows: Iterable[SampledRow]) -> IntArray:
        """Return the current index in the file of each of `sampled_rows`."""
        return self.canonical_order[[row.canonical_index for row in sampled_rows]]

    @cached_property
    def fingerprints(self) -> CorpusFingerprints:
        return CorpusFingerprints(
            texts=_compute_fingerprint(self.text_hashes[self.canonical_order]),
            labels=_compute_fingerprint(self._label_hashes[self.canonical_order]),
            order=_compute_fingerprint(self.text_hashes),
        )

    @cached_property
    def _label_hashes(self) -> HashArray:
        labels = [normalize_label(label) for label in self.predictions.categories]
        return hash_texts([labels])[self.predictions.codes]


def open_corpus_table(data: Any, expected_columns: Iterable[str | None]) -> DataTable:
    if data is None:
        raise InputError("No corpus is given. Give --data the file that `harness predict` wrote.")
    return open_table_source(data, ["text", *expected_columns])


def open_table_source(source: Any, expected_columns: Iterable[str | None]) -> DataTable:
    """Return the table for `source`, which is a path or an in-memory table such as a DataFrame."""
    if isinstance(source, str | Path):
        return open_table(Path(source), [name for name in expected_columns if name])
    return wrap_in_memory_table(source)


def require_column(table: DataTable, name: str, hint: str) -> str:
    """Return `name` as the table's header spells it, or raise an InputError that ends with `hint`."""
    index = table.find_column_index(name)
    if index is None:
        raise InputError(f"{table.name} has no column {name!r}; it has {quote_values(table.header)}. {hint}")
    return table.header[index]


def detect_model_columns(table: DataTable, prediction_column: str | None) -> ModelColumns:
    """Return the columns that belong with `prediction_column`, which defaults to the table's only one."""
    prediction_column = require_column(
        table,
        prediction_column or _require_single_prediction_column(table),
        "Name the column of the model's labels with --prediction-column.",
    )
    name_parts = _PREDICTION_COLUMN_PATTERN.fullmatch(prediction_column)
    if name_parts is None:
        return ModelColumns(prediction_column, {}, table.find_first_column("confidence"))
    prefix, suffix = name_parts["prefix"], name_parts["suffix"]
    pattern = re.compile(rf"{re.escape(prefix)}prob[_ ](.*[^_]){suffix}", re.IGNORECASE)
    probability_columns = {match[1]: name for name in table.header if (match := pattern.fullmatch(name))}
    confidence_column = table.find_first_column(f"{prefix}certainty{suffix}", "confidence")
    return ModelColumns(prediction_column, probability_columns, confidence_column)


def find_prediction_columns(header: Iterable[str]) -> list[str]:
    """Return the names in `header` that match the name of a prediction column of `harness predict`."""
    return [name for name in header if _PREDICTION_COLUMN_PATTERN.fullmatch(name)]


def _require_single_prediction_column(table: DataTable) -> str:
    columns = find_prediction_columns(table.header)
    if len(columns) > 1:
        raise InputError(
            f"{table.name} has several prediction columns: {quote_values(columns)}. "
            "Choose one with --prediction-column."
        )
    if not columns:
        raise InputError(
            f"{table.name} has no prediction column; it has {quote_values(table.header)}. Label it with "
            "`harness predict`, or name the column of the model's labels with --prediction-column."
        )
    return columns[0]


def select_displayed_columns(
    table: DataTable, text_column: str | None, extra_columns: Sequence[str], hidden_columns: Sequence[str]
) -> list[str]:
    """Return the columns that the annotator sees, the text first. None may hold the model's output.

    `hidden_columns` are columns of the model's output that may not be recognizable by their names.
    """
    allowed_columns = [
        name
        for name in table.header
        if name not in hidden_columns and not _MODEL_COLUMN_PATTERN.fullmatch(name)
    ]
    text_column = (
        text_column or table.find_first_column("text") or _detect_text_column(table, allowed_columns)
    )
    columns = [require_column(table, text_column, "Name the text column with --text-column.")]
    columns += [require_column(table, name, "Correct --show.") for name in extra_columns]
    if model_columns := [name for name in columns if name not in allowed_columns]:
        raise InputError(
            f"{quote_values(model_columns)} would reveal the model's output to the annotator. Omit it from "
            "--show and --text-column."
        )
    return list(dict.fromkeys(columns))


def _detect_text_column(table: DataTable, candidates: Sequence[str]) -> str:
    """Return the candidate with the most text in the table's first rows."""
    rows = list(islice(table.read_rows(), _TEXT_DETECTION_ROW_COUNT))

    def count_words_and_characters(name: str) -> tuple[int, int]:
        # Words take precedence over characters, so that a column of long URLs is not chosen.
        index = table.header.index(name)
        cells = {stringify_cell(row[index]) for row in rows}
        return sum(len(cell.split()) for cell in cells), sum(map(len, cells))

    return max(candidates, key=count_words_and_characters, default="text")


def read_corpus(
    table: DataTable,
    prediction_column: str,
    *,
    categorical_columns: Iterable[str] = (),
    probability_columns: Iterable[str],
    displayed_columns: Sequence[str],
) -> Corpus:
    """Return the named columns of `table`, read in one pass. `displayed_columns` are only hashed."""
    code_batches: dict[str, list[IntArray]] = {name: [] for name in (prediction_column, *categorical_columns)}
    vocabularies: dict[str, dict[str, int]] = {name: {} for name in code_batches}
    probability_batches: dict[str, list[FloatArray]] = {name: [] for name in probability_columns}
    hash_batches = []
    column_names = {*code_batches, *probability_batches, *displayed_columns}
    rows, row_count = table.read_rows(), 0
    while batch := list(islice(rows, _ROW_BATCH_SIZE)):
        cells = {name: _extract_column(batch, table.get_column_index(name)) for name in column_names}
        for name, vocabulary in vocabularies.items():
            codes = [vocabulary.setdefault(cell, len(vocabulary)) for cell in cells[name]]
            code_batches[name].append(np.array(codes))
        for name, batches in probability_batches.items():
            batches.append(_parse_probabilities(cells[name], table.name, name, row_offset=row_count))
        hash_batches.append(hash_texts([cells[name] for name in displayed_columns]))
        row_count += len(batch)
    if not row_count:
        raise InputError(f"{table.name} has no rows. Give the file that `harness predict` wrote.")
    return Corpus(
        table.name,
        prediction_column,
        categorical_columns={
            name: CategoricalColumn(list(vocabularies[name]), np.concatenate(batches))
            for name, batches in code_batches.items()
        },
        probability_columns={name: np.concatenate(batches) for name, batches in probability_batches.items()},
        text_hashes=np.concatenate(hash_batches),
    )


def hash_texts(columns: Sequence[Sequence[str]]) -> HashArray:
    """Return a 64-bit hash of each row of `columns`.

    The hash ignores what saving in a spreadsheet changes: line endings, surrounding whitespace, and the
    apostrophe that escapes a formula.
    """
    normalized_columns = [
        [cell.strip().lstrip("' \t\r\n").replace("\r", "") for cell in cells] for cells in columns
    ]
    digests = [
        blake2b(text.encode("utf-8", "backslashreplace"), digest_size=8).digest()
        for text in map("\0".join, zip(*normalized_columns, strict=True))
    ]
    return np.frombuffer(b"".join(digests), dtype="<u8")


def _compute_fingerprint(hashes: HashArray) -> str:
    return blake2b(hashes.tobytes(), digest_size=4).hexdigest()


def _extract_column(rows: Sequence[RowCells], index: int) -> list[str]:
    """Return a column as strings. For a text column, this is several times faster than `read_columns`."""
    cells = [row[index] for row in rows]
    return cells if set(map(type, cells)) == {str} else list(map(stringify_cell, cells))


def _parse_probabilities(cells: list[str], table_name: str, column: str, row_offset: int) -> FloatArray:
    """Return `cells` as probabilities, NaN where empty. `row_offset` is the row index of the first cell."""
    try:
        values = np.array([float(cell or "nan") for cell in cells])
    except ValueError:
        values = np.array([_parse_formatted_probability(cell) for cell in cells])
    is_out_of_range = (values < -_PROBABILITY_TOLERANCE) | (values > 1 + _PROBABILITY_TOLERANCE)
    if is_out_of_range.any():
        index = int(is_out_of_range.argmax())
        raise InputError(
            f"{table_name}, data row {row_offset + index + 1:,}: {quote_values([cells[index]])} in "
            f"{column!r} is not a number from 0 to 1. Correct the column."
        )
    return np.asarray(values.clip(0, 1))


def _parse_formatted_probability(cell: str) -> float:
    """Return NaN for a blank cell, and infinity for a non-numeric cell, so that it fails the range check."""
    if not cell.strip():
        return np.nan
    value = parse_number_cell(cell)
    return np.inf if value is None else value
