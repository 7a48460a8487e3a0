"""Matching of an external prediction file to the samples and gold labels that it is scored on.

`ExternalSplitResolver` finds the split, which the file does not contain. `align_table_rows` then matches rows
to samples by id or by order, unless the file's texts contradict that alignment.
"""

import re
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np

from harness.core.array_types import IntArray
from harness.core.config import DataSpec
from harness.core.console import warn_once
from harness.core.errors import InputError, NewerFormatError, quote_values
from harness.core.text_normalization import TEXT_CLEANERS, compute_deduplication_key
from harness.data.dataset import open_dataset, validate_sample_ids
from harness.data.split import Split
from harness.storage.manifest import CorruptRunError, Manifest, read_manifest
from harness.storage.run_reader import RunReader

UNMATCHED_ROW = -1
_MAX_ALTERED_TEXT_FRACTION = 0.1  # a spreadsheet or an export can alter a few texts
_TEXT_CHECK_SAMPLE_SIZE = 50_000  # a longer file is checked on about this many evenly spaced texts
_WORD_PATTERN = re.compile(r"\w+")
_ID_COLUMN_PATTERN = re.compile(r"(?:(?i:[\s_-]id)|[a-z]I[dD])$")
_INTEGRAL_FLOAT_PATTERN = re.compile(r"(\d+)\.0+")


class ExternalSplitResolver:
    """Finds the split that an external prediction file is scored on."""

    def __init__(self, data_spec: DataSpec, run_directories: Sequence[Path], run_reader: RunReader) -> None:
        """The runs in `run_directories` supply the samples if `data_spec` names no data."""
        self._data_spec = data_spec
        self._run_directories = run_directories
        self._run_reader = run_reader
        # These are cached so that the files on one split share one object.
        self._open_requested_dataset = cache(lambda: open_dataset(data_spec))
        self._open_named_dataset = cache(lambda name: open_dataset(replace(data_spec, benchmark=name)))
        self._open_directory_dataset = cache(lambda path: open_dataset(replace(data_spec, data=path)))
        self._restore_original_texts = cache(_restore_original_texts)

    def resolve_full_split(self, file: Path, benchmark_name: str | None, split_name: str | None) -> Split:
        """Return the split for `file`, whose `config` may state `benchmark_name`.

        In order of precedence, it comes from --data or --benchmark, from a run, from the benchmark
        directory that contains `file`, or from the benchmark `benchmark_name`.
        """
        split_name = split_name or "test"
        if self._data_spec.is_given:
            return self._open_requested_dataset().load_split(split_name)
        directory = find_benchmark_directory(file)
        enclosing_dataset = self._open_directory_dataset(directory) if directory else None
        if enclosing_dataset and not benchmark_name:
            benchmark_name = enclosing_dataset.benchmark.name
        if run_split := self._load_split_from_run(benchmark_name, split_name):
            return run_split
        if enclosing_dataset and enclosing_dataset.benchmark.name == benchmark_name:
            return enclosing_dataset.load_split(split_name)
        return self._open_named_dataset(benchmark_name).load_split(split_name)

    def _load_split_from_run(self, benchmark_name: str | None, split_name: str) -> Split | None:
        """Return the latest matching run's split, since the data may have been corrected between runs."""
        manifests = [
            manifest for manifest in self._full_split_manifests if manifest.split_identity.split == split_name
        ]
        if manifests and not benchmark_name:
            benchmark_name = manifests[0].split_identity.benchmark.name
        for manifest in sorted(manifests, key=lambda manifest: manifest.written_at, reverse=True):
            if manifest.split_identity.benchmark.name == benchmark_name:
                with suppress(CorruptRunError):
                    return self._restore_original_texts(self._run_reader.load_split(manifest))
        return None

    @cached_property
    def _full_split_manifests(self) -> list[Manifest]:
        manifests = []
        for directory in self._run_directories:
            with suppress(CorruptRunError, NewerFormatError):
                manifests.append(read_manifest(directory))
        return [manifest for manifest in manifests if manifest.split_identity.is_full_split]


def find_benchmark_directory(file: Path) -> Path | None:
    """Return BENCHMARK for a file in BENCHMARK/predictions/, and otherwise None.

    This layout lets one command read files for several benchmarks.
    """
    directory = file.absolute().parent
    if directory.name == "predictions" and (directory.parent / "benchmark.toml").is_file():
        return directory.parent
    return None


def _restore_original_texts(split: Split) -> Split:
    """Return `split` without the run's other text column or perturbation, which no external file used."""
    return replace(split, texts=split.original_texts, original_texts=None) if split.original_texts else split


def align_table_rows(
    path: Path,
    row_count: int,
    ids: list[str] | None,
    texts: list[str] | None,
    full_split: Split,
    split: Split,
) -> IntArray:
    """Return the table's row for each sample of `split`, or UNMATCHED_ROW if it has none.

    `row_count`, `ids` and `texts` describe the table; a column that it lacks is None. `split` is a
    subsample of `full_split`.
    """
    if texts is None:
        rows = _align_by_id_or_order(path, row_count, ids, full_split, split)
        if ids is not None:
            warn_if_matched_to_row_numbers(path, full_split)
        return rows
    clean_text = TEXT_CLEANERS[full_split.benchmark.clean]
    try:
        rows = _align_by_id_or_order(path, row_count, ids, full_split, split)
    except InputError:
        # Unusable ids are ignored only if every text belongs to the split.
        if ids is not None:
            text_keys = {compute_deduplication_key(clean_text(text)) for text in texts}
            if not text_keys <= _group_ids_by_text_key(full_split).keys():
                raise
    else:
        stride = max(1, len(rows) // _TEXT_CHECK_SAMPLE_SIZE)
        checked_samples = np.flatnonzero(rows != UNMATCHED_ROW)[::stride].tolist()
        text_pairs = [(clean_text(texts[rows[sample]]), split.texts[sample]) for sample in checked_samples]
        if _are_texts_aligned(text_pairs, full_split):
            return rows
    return _align_by_text(path, [clean_text(text) for text in texts], full_split, split)


def resolve_external_ids(path: Path, ids: Collection[str], full_split: Split) -> list[str]:
    """Return `ids` as `full_split` has them, undoing a spreadsheet's conversion of 100 to 100.0."""
    if full_split.id_column_problem:
        raise InputError(
            f"The ids in {path} cannot be matched to {full_split}, in whose id column "
            f"{full_split.id_column_problem}. Make the data's ids unique, or replace the file's ids with a "
            "text column."
        )
    known_ids = {*full_split.ids, *full_split.unlabelled_texts}
    resolved_ids = [raw_id if raw_id in known_ids else _strip_zero_decimals(raw_id) for raw_id in ids]
    if unknown_ids := set(resolved_ids) - known_ids:
        row_number_hint = ""
        if full_split.has_id_column and all(map(str.isdecimal, resolved_ids)):
            row_number_hint = " If they are row numbers, use the data's ids, or omit them to match in order."
        raise InputError(
            f"{path} has {len(unknown_ids):,} ids that are not in {full_split}, such as "
            f"{quote_values([min(unknown_ids)])}. It belongs to other data: give its --benchmark, --data and "
            f"--split.{row_number_hint}"
        )
    return validate_sample_ids(resolved_ids, str(path))


def warn_if_matched_to_row_numbers(path: Path, full_split: Split) -> None:
    """Warn if the ids in `path` were matched to row numbers, which no text has confirmed."""
    if not full_split.has_id_column:
        warn_once(
            f"The ids in {path} are read as row numbers from 0, because {full_split} has no ids. If the data "
            "has an id column, give --data and --id-column."
        )


def warn_about_unused_id_column(path: Path, header: Sequence[str]) -> None:
    """Warn if a table that was matched in order has a column such as `comment_id` in `header`."""
    if column := next(filter(_ID_COLUMN_PATTERN.search, header), None):
        warn_once(
            f"The rows of {path} are matched in order. To match them by {column!r}, give --data and "
            "--id-column."
        )


def _strip_zero_decimals(raw_id: str) -> str:
    match = _INTEGRAL_FLOAT_PATTERN.fullmatch(raw_id)
    return match[1] if match else raw_id


def _align_by_id_or_order(
    path: Path, row_count: int, ids: list[str] | None, full_split: Split, split: Split
) -> IntArray:
    if ids is not None:
        ids = resolve_external_ids(path, validate_sample_ids(ids, str(path)), full_split)
        return _align_by_id(ids, split)
    if row_count == len(split):
        return np.arange(row_count)
    if row_count == len(full_split):
        return _align_by_id(full_split.ids, split)
    if not full_split.benchmark.columns.id and row_count == len(full_split) + len(
        full_split.unlabelled_texts
    ):
        # The table includes the unlabelled rows, which the row numbers count too.
        return _align_by_id([str(row) for row in range(row_count)], split.use_row_numbers_as_ids())
    raise InputError(
        f"{path} has {row_count:,} rows, but {split} has {len(split):,}. It may be truncated; "
        "give every row, or an id or text column."
    )


def _align_by_id(ids: Sequence[str], split: Split) -> IntArray:
    row_by_id = {sample_id: row for row, sample_id in enumerate(ids)}
    return np.array([row_by_id.get(sample_id, UNMATCHED_ROW) for sample_id in split.ids])


def _align_by_text(path: Path, texts: Sequence[str], full_split: Split, split: Split) -> IntArray:
    """Return the alignment by text. Duplicates of a text are paired in order."""
    unmatched_ids = _group_ids_by_text_key(full_split)
    keys = [compute_deduplication_key(text) for text in texts]
    if unknown_texts := [text for text, key in zip(texts, keys, strict=True) if key not in unmatched_ids]:
        raise InputError(
            f"{path} has {len(unknown_texts):,} texts that are not in {full_split}, such as "
            f"{quote_values(unknown_texts[:1])}. If it belongs to other data, give its --benchmark, --data "
            "and --split. If its texts were only rewritten, remove that column to match the rows by id or "
            "order."
        )
    ids = []
    for text, key in zip(texts, keys, strict=True):
        if not unmatched_ids[key]:
            raise InputError(
                f"{path} has {quote_values([text])} more often than {full_split} does. Remove the duplicates."
            )
        ids.append(unmatched_ids[key].popleft())
    return _align_by_id(ids, split)


def _group_ids_by_text_key(split: Split) -> dict[str, deque[str]]:
    ids_by_key: dict[str, deque[str]] = defaultdict(deque)
    for sample_id, text in (*zip(split.ids, split.texts, strict=True), *split.unlabelled_texts.items()):
        ids_by_key[compute_deduplication_key(text)].append(sample_id)
    return ids_by_key


def _are_texts_aligned(text_pairs: Sequence[tuple[str, str]], full_split: Split) -> bool:
    """Return whether the pairs of (table text, sample text) confirm an alignment.

    Any table text may be preprocessed, and a few may be altered, but none may be another sample's text.
    """
    key_pairs = (
        (compute_deduplication_key(table_text), compute_deduplication_key(sample_text))
        for table_text, sample_text in text_pairs
    )
    unequal_pairs = [
        (table_key, sample_key) for table_key, sample_key in key_pairs if table_key != sample_key
    ]
    if not unequal_pairs:
        return True
    split_keys = {compute_deduplication_key(text) for text in full_split.texts}
    altered_keys = [
        table_key
        for table_key, sample_key in unequal_pairs
        if not _is_preprocessed_copy(table_key, sample_key, split_keys)
    ]
    max_altered_count = _MAX_ALTERED_TEXT_FRACTION * len(text_pairs)
    return len(altered_keys) <= max_altered_count and split_keys.isdisjoint(altered_keys)


def _is_preprocessed_copy(table_key: str, sample_key: str, split_keys: set[str]) -> bool:
    """Return whether at least half of the words of `table_key` are in `sample_key`.

    If `table_key` is itself in `split_keys`, both must have the same words.
    """
    table_words = set(_WORD_PATTERN.findall(table_key))
    sample_words = set(_WORD_PATTERN.findall(sample_key))
    if table_key in split_keys:
        return table_words == sample_words
    return 2 * len(table_words & sample_words) >= len(table_words)
