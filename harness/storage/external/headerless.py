"""External prediction files without a header row, above all those with one label per line."""

from pathlib import Path

from harness.core.compression import get_format_suffix
from harness.core.config import RunQuery
from harness.core.data_table import DataTable
from harness.core.files import read_lines
from harness.data.parallel_files import count_to_last_nonblank
from harness.data.readers import TABLE_READERS, open_table, resolve_archive_table
from harness.data.split import Split
from harness.storage.external.label_parsing import build_label_map, parse_label_cells
from harness.storage.external.tables import has_task_columns, open_prediction_table

_LINE_FILE_SUFFIXES = (".txt", ".csv", ".tsv", ".out", ".pred", ".labels", "")
_FIRST_COLUMN = "1"  # as the value of --prediction-column


def open_external_table(path: Path, full_split: Split, query: RunQuery) -> DataTable:
    """Return the prediction table at `path`, whether it has a header row or one label per line."""
    path = resolve_archive_table(path)
    suffix = get_format_suffix(path)
    header, column = query.prediction_header, query.prediction_column
    if suffix not in _LINE_FILE_SUFFIXES or len(header) > 1:
        return open_table(path, header, header) if header else open_prediction_table(path, column)
    # A numbered column can have the name of a label, so the header search would not tell the two apart.
    if suffix in TABLE_READERS and not (header or (column or "").isdecimal()):
        table = open_prediction_table(path, column)
        if column or has_task_columns(table, full_split.benchmark, query):
            return table

    lines = read_lines(path)
    first_line = next(filter(str.strip, lines), "")
    if not header and column not in (None, _FIRST_COLUMN):
        if first_line.strip() != column:
            return open_prediction_table(path, column)
        del lines[: lines.index(first_line) + 1]
    elif not (header or lines.count(first_line) > 1 or _is_label(first_line, suffix, full_split, query)):
        return open_prediction_table(path, column)
    sample_counts = [len(full_split), len(full_split.subsample(query.samples.limit))]
    rows = [[_unquote_line(line, suffix)] for line in _select_sample_lines(lines, sample_counts)]
    return DataTable(str(path), ["prediction"], lambda: iter(rows))


def _is_label(line: str, suffix: str, split: Split, query: RunQuery) -> bool:
    cells, label_map = [_unquote_line(line, suffix)], build_label_map(query, split)
    return any(parse_label_cells(cells, kind, label_map) for kind in split.kinds.values())


def _unquote_line(line: str, suffix: str) -> str:
    """Return the cell that `line` holds. In a CSV file it may be quoted."""
    if suffix == ".csv" and len(line) > 1 and line[0] == line[-1] == '"':
        return line[1:-1].replace('""', '"')
    return line


def _select_sample_lines(lines: list[str], sample_counts: list[int]) -> list[str]:
    """Return the lines that are predictions.

    A blank line is an empty prediction if that gives one of `sample_counts`, and is skipped otherwise. Blank
    lines at the end alone never complete a file, since it may be truncated.
    """
    nonblank_lines = list(filter(str.strip, lines))
    min_count = count_to_last_nonblank(lines)
    if len(nonblank_lines) not in (min_count, *sample_counts):
        for sample_count in sample_counts:
            if min_count <= sample_count <= len(lines):
                return lines[:sample_count]
    return nonblank_lines
