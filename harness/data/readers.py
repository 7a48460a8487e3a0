"""Readers that open a table in any supported format as a header and a stream of rows.

Cell types are never inferred, so a CSV cell such as "007" or "NA" keeps its text.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from harness.core.compression import (
    MAX_DECOMPRESSED_BYTES,
    get_file_on_disk,
    get_format_suffix,
    is_archive,
    is_compressed,
    list_archive_files,
    open_decompressed,
)
from harness.core.data_table import (
    MAX_CELL_CHARACTERS,
    DataTable,
    EmptyDataError,
    RowCells,
    normalize_column_name,
    stringify_cell,
)
from harness.core.errors import InputError, quote_values, summarize_error
from harness.core.files import (
    build_encoding_error,
    open_text,
    read_json,
    read_json_lines,
    translate_read_errors,
)
from harness.core.formula_escaping import unescape_harness_output
from harness.core.process_state import count_references
from harness.data.file_patterns import (
    HIDDEN_PREFIXES,
    concatenate_tables,
    find_matching_files,
    is_file_pattern,
)
from harness.data.keyed_json import convert_object_to_records
from harness.data.parallel_files import find_label_file, read_parallel_files

_MAX_HEADER_SEARCH_ROWS = 50
_NO_HEADER_INDEX = -1  # The data starts in the row after the header, which is then row 0.

_MAX_SNIFFED_LINE_CHARACTERS = 20_000
_DELIMITERS = ",;\t|"
_BARE_CR_PATTERN = re.compile(r"\r(?!\n)")
_AFTER_BARE_CR_PATTERN = re.compile(r"(?<=\r)(?![\r\n]|\Z)")
_ESCAPED_CR = "\ud800"  # a lone surrogate, which no UTF-8 file can contain

_RawRowReader = Callable[[], Generator[RowCells]]


def open_table(path: Path, expected_columns: Collection[str], header: Sequence[str] = ()) -> DataTable:
    """Return the table at `path` in the format that its suffix names, or the tables that match a pattern.

    `expected_columns` distinguishes the header row from any title rows above it. `header` names the columns
    of a delimited file or a workbook that has no header row.
    """
    if is_file_pattern(path):
        files = find_matching_files(path)
        label_paths = set(map(find_label_file, files.values()))
        tables = {
            name: open_table(file, expected_columns, header)
            for name, file in files.items()
            if file not in label_paths
        }
        return concatenate_tables(path, tables, expected_columns)
    path = resolve_archive_table(path)
    if not header and (label_path := find_label_file(path)):
        return read_parallel_files(path, label_path)
    reader = TABLE_READERS.get(get_format_suffix(path))
    if reader is None:
        if not get_file_on_disk(path).exists():
            raise InputError(f"There is no file {path}. Check the path.")
        raise InputError(
            f"Cannot tell the format of {path} from its suffix. Use one of: {', '.join(TABLE_READERS)}. "
            "The file may be in a .zip archive, or have .gz after that suffix."
        )
    with translate_read_errors(path):
        if header and reader is _read_delimited:
            read_rows = _create_csv_row_reader(path, _detect_headerless_csv_layout(path, len(header)))
            return _build_table_from_rows(str(path), read_rows, _NO_HEADER_INDEX, header)
        if header and reader is _read_workbook:
            sheets = [rows for rows in _read_sheets(path).values() if rows]
            if len(sheets) != 1:
                raise InputError(f"{path} has {len(sheets)} sheets with data. Save one as a separate file.")
            return _build_table_from_rows(
                str(path), _create_sheet_reader(sheets[0]), _NO_HEADER_INDEX, header
            )
        return reader(path, {normalize_column_name(name) for name in expected_columns})


def list_table_files(directory: Path) -> list[Path]:
    """Return the tables in `directory`, or at any depth of an archive. Parallel files count once."""
    paths = list_archive_files(directory) if is_archive(directory) else sorted(directory.iterdir())
    label_paths = set(map(find_label_file, paths))
    return [
        path
        for path in paths
        if (get_format_suffix(path) in TABLE_READERS or is_archive(path))
        and not (path in label_paths or path.name.startswith(HIDDEN_PREFIXES))
    ]


def resolve_archive_table(path: Path) -> Path:
    """Return the path of the only table in the archive `path`, or `path` itself if it is not an archive."""
    if not is_archive(path):
        return path
    with translate_read_errors(path):
        files = list_table_files(path)
    # A .txt file beside a table holds notes.
    tables = [file for file in files if get_format_suffix(file) != ".txt" or find_label_file(file)] or files
    if not tables:
        raise InputError(f"{path} has no table. It needs a file that ends in: {', '.join(TABLE_READERS)}.")
    if len(tables) > 1:
        raise InputError(
            f"{path} has {len(tables):,} tables: {quote_values((table.name for table in tables), 5)}. "
            f"Extract it, or give the path of one, such as {tables[0]}."
        )
    return tables[0]


def wrap_in_memory_table(data: Any) -> DataTable:
    """Return a table over `data`, which is a pandas or Polars DataFrame or a `datasets.Dataset`."""
    if hasattr(data, "features"):
        arrow_table = data.with_format("arrow")[:]
        return _build_table_from_arrow("the data set", data.features.arrow_schema, arrow_table.to_batches)
    if hasattr(data, "iter_rows"):
        return DataTable("the DataFrame", list(data.columns), data.iter_rows)
    if hasattr(data, "itertuples"):
        frame = data.astype(object).where(data.notna(), None)
        header = [str(column) for column in data.columns]
        return DataTable("the DataFrame", header, lambda: frame.itertuples(index=False, name=None))
    raise InputError(
        f"`data` has a {type(data).__name__} instead of a table. Give a path, a Hub id, a DataFrame, "
        "a Dataset, or a dict with a DataFrame or Dataset for each split."
    )


# Header detection, for delimited files and workbooks


class _HeaderScore(NamedTuple):
    """How much a row looks like the header. The first row with the highest score is chosen."""

    match_count: int
    name_count: int


def _score_header(row: RowCells, expected_columns: set[str]) -> _HeaderScore:
    names = [name for cell in row if (name := normalize_column_name(stringify_cell(cell)))]
    match_count = len(expected_columns.intersection(names))
    # If no row has an expected name, the first row with at least two cells is the header.
    return _HeaderScore(match_count, len(names) if match_count else min(2, len(names)))


def _build_table_from_rows(
    name: str, read_raw_rows: _RawRowReader, header_index: int, names: Sequence[str] = ()
) -> DataTable:
    """Return a table of the rows after `header_index`. Its columns are `names`, or else that row's cells.

    Blank rows and repeats of the header are skipped, and short rows are padded with empty cells.
    """
    # A suspended CSV reader keeps csv's field size limit set, so each one is closed explicitly.
    with closing(read_raw_rows()) as first_rows:
        header_row = list(names) if names else next(islice(first_rows, header_index, None), None)
    if header_row is None:
        raise EmptyDataError(f"{name} is empty. It needs a header and rows below it.")
    header = [stringify_cell(cell).strip() for cell in header_row]
    column_count = len(header)

    def read_rows() -> Iterator[RowCells]:
        with closing(read_raw_rows()) as raw_rows:
            for row_number, row in enumerate(islice(raw_rows, header_index + 1, None), header_index + 2):
                if row == header_row or not any(map(str.strip, map(stringify_cell, row))):
                    continue
                if len(row) != column_count:
                    if any(row[column_count:]):
                        raise InputError(
                            f"{name}, row {row_number}: found {len(row)} cells under {column_count} column "
                            "names. Put quotes around text that contains the delimiter."
                        )
                    row = [*row[:column_count], *[""] * (column_count - len(row))]
                yield row

    return DataTable(name, header, read_rows)


# Delimited files (CSV, TSV and text), with any delimiter, quoting and line ending


class _CsvLayout(NamedTuple):
    header_index: int  # the zero-based line index of the header
    delimiter: str | None  # None if each line is one cell
    column_count: int
    skip_initial_space: bool = False  # whether a space that is not data follows each delimiter


def _read_delimited(path: Path, expected_columns: set[str]) -> DataTable:
    layout = _detect_csv_layout(path, expected_columns)
    table = _build_table_from_rows(str(path), _create_csv_row_reader(path, layout), layout.header_index)
    return unescape_harness_output(table)


def _detect_csv_layout(path: Path, expected_columns: set[str]) -> _CsvLayout:
    """Return the layout whose header line and delimiter have the highest header score."""
    lines = _read_first_lines(path)
    scores = {
        (line_index, delimiter): _score_header(_split_line(line, delimiter), expected_columns)
        for line_index, line in enumerate(lines)
        for delimiter in _get_candidate_delimiters(path)
    }
    header_index, delimiter = max(scores, key=scores.__getitem__)
    header_line = lines[header_index]
    column_count = len(_split_line(header_line, delimiter))
    skip_initial_space = 0 < header_line.count(delimiter + " ") == header_line.count(delimiter)
    return _CsvLayout(header_index, delimiter, column_count, skip_initial_space)


def _detect_headerless_csv_layout(path: Path, column_count: int) -> _CsvLayout:
    """Return the layout whose delimiter splits the most lines into `column_count` cells."""
    if column_count == 1 and get_format_suffix(path) != ".csv":
        return _CsvLayout(0, None, 1)
    lines = _read_first_lines(path)
    match_counts = {
        delimiter: sum(len(_split_line(line, delimiter)) == column_count for line in lines)
        for delimiter in _get_candidate_delimiters(path)
    }
    if not any(match_counts.values()):
        raise InputError(
            f"No row of {path} has the {column_count} columns that are named. Name each of its columns."
        )
    delimiter = "," if column_count == 1 else max(match_counts, key=match_counts.__getitem__)
    return _CsvLayout(0, delimiter, column_count)


def _create_csv_row_reader(path: Path, layout: _CsvLayout) -> _RawRowReader:
    """Return a function that yields the file's rows, with an empty row for each line above the header."""
    is_unquoted = layout.delimiter is None or (layout.delimiter == "\t" and _has_literal_quotes(path, layout))

    def read_rows() -> Generator[RowCells]:
        lines = _read_lines(path, layout)
        yield from ([] for _ in islice(lines, layout.header_index))
        reader = csv.reader(
            lines,
            delimiter=layout.delimiter or "\0",
            quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
            skipinitialspace=layout.skip_initial_space,
            strict=True,
        )
        try:
            with _set_field_size_limit():
                for row in reader:
                    has_escaped_cr = _ESCAPED_CR in "".join(row)
                    yield [cell.replace(_ESCAPED_CR, "\r") for cell in row] if has_escaped_cr else row
        except csv.Error as error:
            raise InputError(
                f"{path}, line {layout.header_index + reader.line_num}: {error}. Close every quote and "
                f"double the quotes inside it. A cell may have up to {MAX_CELL_CHARACTERS:,} characters."
            ) from None

    return read_rows


@count_references
@contextmanager
def _set_field_size_limit() -> Iterator[None]:
    """Allow cells of MAX_CELL_CHARACTERS. The csv module has no limit per reader."""
    original_limit = csv.field_size_limit(MAX_CELL_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(original_limit)


def _read_lines(path: Path, layout: _CsvLayout) -> Iterator[str]:
    """Yield the lines of `path`, with each bare carriage return (CR) that is data replaced by `_ESCAPED_CR`.

    A bare CR is a line ending only if the first line ends in one, or if it separates complete rows.
    """

    def is_complete_row(text: str) -> bool:
        if layout.column_count <= 1:
            return False
        return len(_split_line(text, layout.delimiter or "")) == layout.column_count

    with translate_read_errors(path):
        with open_text(path, newline="") as file:
            if file.readline().endswith("\r"):
                file.seek(0)
                yield from file
                return
        with open_text(path, newline="\n") as file:
            for line in file:
                if line.find("\r", 0, -2) < 0:
                    yield line
                elif all(map(is_complete_row, segments := _AFTER_BARE_CR_PATTERN.split(line))):
                    yield from segments
                else:
                    yield _BARE_CR_PATTERN.sub(_ESCAPED_CR, line)


def _read_first_lines(path: Path) -> list[str]:
    with open_text(path, newline="") as file:
        lines = list(islice(file, _MAX_HEADER_SEARCH_ROWS)) or [""]
    if "\0" in lines[0]:
        raise build_encoding_error(path)
    return lines


def _get_candidate_delimiters(path: Path) -> str:
    """Return the delimiters to try. The most likely one for the suffix is first, and so wins a tie."""
    return _DELIMITERS if get_format_suffix(path) == ".csv" else "\t" + _DELIMITERS


def _split_line(line: str, delimiter: str) -> list[str]:
    text = line[:_MAX_SNIFFED_LINE_CHARACTERS].rstrip("\r\n")
    return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])


def _has_literal_quotes(path: Path, layout: _CsvLayout) -> bool:
    """Return whether a tab-separated file is unquoted, as many corpora are.

    It is unquoted if every line has the same number of cells and some cell has an unbalanced opening quote.
    """
    cell_counts = set()
    has_unbalanced_quote = False
    for line in filter(str.strip, islice(_read_lines(path, layout), layout.header_index, None)):
        cells = line.rstrip("\r\n").split("\t")
        cell_counts.add(len(cells))
        has_unbalanced_quote |= any(
            cell[:1] == '"' and not re.fullmatch(r'"(?:[^"]|"")*+"', cell) for cell in cells
        )
    return has_unbalanced_quote and len(cell_counts) == 1


# Workbooks


def _read_workbook(path: Path, expected_columns: set[str]) -> DataTable:
    """Return the sheet whose header matches `expected_columns` best."""
    sheets = _read_sheets(path)
    scores = {
        (sheet_name, row_index): _score_header(row, expected_columns)
        for sheet_name, rows in sheets.items()
        for row_index, row in enumerate(rows[:_MAX_HEADER_SEARCH_ROWS])
    }
    if not scores:
        raise EmptyDataError(f"{path} is empty. It needs a header and rows below it.")
    best_sheet, header_index = max(scores, key=scores.__getitem__)
    match_count = scores[best_sheet, header_index].match_count
    tied_sheets = {name for (name, _), score in scores.items() if score.match_count == match_count}
    if match_count and len(tied_sheets) > 1:
        raise InputError(
            f"{path}: the sheets {quote_values(sorted(tied_sheets))} all hold data. "
            "Save one as a separate file."
        )
    return _build_table_from_rows(str(path), _create_sheet_reader(sheets[best_sheet]), header_index)


def _create_sheet_reader(rows: list[RowCells]) -> _RawRowReader:
    return lambda: (row for row in rows)


def _load_seekable(path: Path) -> Path | io.BytesIO:
    """Return `path`, or its decompressed content if it is compressed, for a format with random access."""
    if not is_compressed(path):
        return path
    with open_decompressed(path) as stream:
        return io.BytesIO(stream.read())


def _read_sheets(path: Path) -> dict[str, list[Any]]:
    """Return the rows of each sheet, by sheet name."""
    import zipfile

    from python_calamine import CalamineError, CalamineWorkbook

    source = _load_seekable(path)
    try:
        if zipfile.is_zipfile(source):
            with zipfile.ZipFile(source) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_DECOMPRESSED_BYTES:
                    raise InputError(
                        f"{path} decompresses to over {MAX_DECOMPRESSED_BYTES // 10**9} GB. "
                        "Split it into parts."
                    )
        if isinstance(source, io.BytesIO):
            source.seek(0)
        with CalamineWorkbook.from_object(source) as workbook:
            return {
                name: workbook.get_sheet_by_name(name, load_merged_cells=False).to_python()
                for name in workbook.sheet_names
            }
    except (CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is not a readable workbook ({error}). Save it again as .xlsx.") from None


# JSON and JSON Lines


def _read_json_table(path: Path, expected_columns: set[str]) -> DataTable:
    content = read_json(path)
    if isinstance(content, dict):
        content = convert_object_to_records(path, content, expected_columns)
    if not isinstance(content, list):
        raise InputError(
            f'{path} is not a list of rows. Write it as [{{...}}, {{...}}] or as {{"an id": {{...}}}}, with '
            "one object per row."
        )
    return _build_table_from_records(path, lambda: content)


def _read_json_lines_table(path: Path, _expected_columns: set[str]) -> DataTable:
    return _build_table_from_records(path, lambda: read_json_lines(path))


def _build_table_from_records(path: Path, read_records: Callable[[], Iterable[Any]]) -> DataTable:
    """Return a table with a row per non-empty record, and a column per key that any record has."""
    merged_record: dict[str, Any] = {}
    for record in read_records():
        if not isinstance(record, dict):
            raise InputError(
                f"{path} holds {quote_values([record])} where a row should be. Write one object per row."
            )
        merged_record.update(record)
    header = list(merged_record)
    if not header:
        raise EmptyDataError(f"{path} is empty. It needs an object for each row.")

    def read_rows() -> Iterator[RowCells]:
        return (list(map(record.get, header)) for record in read_records() if record)

    return DataTable(str(path), header, read_rows)


# Parquet and Arrow


def _read_parquet(path: Path, _expected_columns: set[str]) -> DataTable:
    import pyarrow.parquet

    def build_read_error(error: Exception) -> InputError:
        return InputError(
            f"{path} is not a readable Parquet file ({summarize_error(error)}). Export it again."
        )

    def read_batches() -> Iterator[Any]:
        try:
            yield from parquet_file.iter_batches()
        except (pyarrow.ArrowException, OSError) as error:
            raise build_read_error(error) from None

    try:
        parquet_file = pyarrow.parquet.ParquetFile(_load_seekable(path))
    except pyarrow.ArrowInvalid as error:
        raise build_read_error(error) from None
    return _build_table_from_arrow(str(path), parquet_file.schema_arrow, read_batches)


def _build_table_from_arrow(name: str, schema: Any, read_batches: Callable[[], Iterable[Any]]) -> DataTable:
    """Return a table of Arrow record batches, with the ClassLabel names that `datasets` put in `schema`."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    class_names = {}
    for column, feature in metadata.get("info", {}).get("features", {}).items():
        if isinstance(feature, dict):
            item_feature = feature.get("feature", feature)  # A list of ClassLabels nests its item type.
            if "names" in item_feature:
                class_names[column] = item_feature["names"]

    def read_rows() -> Iterator[RowCells]:
        for batch in read_batches():
            yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)

    return DataTable(name, schema.names, read_rows, class_names)


TABLE_READERS: dict[str, Callable[[Path, set[str]], DataTable]] = {
    ".csv": _read_delimited,
    ".tsv": _read_delimited,
    ".txt": _read_delimited,
    ".jsonl": _read_json_lines_table,
    ".ndjson": _read_json_lines_table,
    ".json": _read_json_table,
    ".parquet": _read_parquet,
    ".xlsx": _read_workbook,
    ".xls": _read_workbook,
    ".ods": _read_workbook,
}
