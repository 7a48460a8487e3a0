"""Writes rows as CSV, TSV, JSON, JSON Lines, Excel or Parquet, with protection against formula injection."""

import csv
import io
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime
from itertools import batched, chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any

from harness.core.data_table import RowCells, stringify_cell
from harness.core.errors import InputError
from harness.core.files import write_atomically
from harness.core.formula_escaping import escape_formula
from harness.core.serialization import to_json

_PARQUET_BATCH_SIZE = 50_000
_COLUMN_WIDTH_SAMPLE_ROWS = 100
_MAX_COLUMN_CHARACTERS = 70
_EXCEL_INTEGER_LIMIT = 10**15  # Excel keeps 15 significant digits, fewer than a tweet's id has
_WORKBOOK_OPTIONS = {
    "constant_memory": True,
    "default_date_format": "yyyy-mm-dd hh:mm",
    "remove_timezone": True,
    "nan_inf_to_errors": True,
    "strings_to_formulas": False,
    "strings_to_urls": False,
}


def write_table(path: Path, header: Sequence[str], rows: Iterable[RowCells]) -> None:
    """Write `header` and `rows` to `path` atomically, in the format that its extension selects."""
    with write_atomically(path) as temporary_path:
        TABLE_WRITERS[path.suffix.lower()](temporary_path, header, rows)


def write_csv(file: IO[str], header: Sequence[str], rows: Iterable[RowCells], separator: str = ",") -> None:
    writer = csv.writer(file, delimiter=separator)
    writer.writerows(map(_encode_csv_cell, row) for row in chain([header], rows))


def deduplicate_column_names(names: Iterable[str]) -> list[str]:
    """Return `names` with underscores appended to each duplicate until it is unique."""
    header: list[str] = []
    for name in names:
        while name in header:
            name += "_"
        header.append(name)
    return header


def _encode_csv_cell(cell: Any) -> Any:
    """Return a container as JSON, and text that a spreadsheet would evaluate with a leading apostrophe."""
    if isinstance(cell, list | dict):
        return to_json(cell).decode()
    return escape_formula(cell) if isinstance(cell, str) else cell


def _write_delimited_file(path: Path, header: Sequence[str], rows: Iterable[RowCells]) -> None:
    separator = "\t" if path.suffix.lower() == ".tsv" else ","
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        write_csv(file, header, rows, separator)


def _write_json_file(path: Path, header: Sequence[str], rows: Iterable[RowCells]) -> None:
    """Write one object per line: inside an array for .json, and as JSON Lines otherwise."""
    lines = (to_json(dict(zip(header, row, strict=True))) for row in rows)
    with path.open("wb") as file:
        if path.suffix.lower() == ".json":
            file.write(b"[")
            for index, line in enumerate(lines):
                file.write((b",\n" if index else b"\n") + line)
            file.write(b"\n]\n")
        else:
            file.writelines(line + b"\n" for line in lines)


def _write_workbook(path: Path, header: Sequence[str], rows: Iterable[RowCells]) -> None:
    """Write an Excel workbook. An I/O failure raises OSError, as in the other writers."""
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    # XlsxWriter leaves its archive open and its temporary files on disk if a write fails.
    archive = io.BytesIO()
    with TemporaryDirectory() as temporary_directory:
        try:
            with Workbook(archive, _WORKBOOK_OPTIONS | {"tmpdir": temporary_directory}) as workbook:
                _fill_workbook(workbook, header, rows)
        except FileCreateError as error:
            raise error.args[0] from None
    path.write_bytes(archive.getbuffer())


def _fill_workbook(workbook: Any, header: Sequence[str], rows: Iterable[RowCells]) -> None:
    workbook.set_properties({"created": datetime(2000, 1, 1)})  # a fixed date makes the file reproducible
    sheet = workbook.add_worksheet()
    sheet.freeze_panes(1, 0)

    remaining_rows = iter(rows)
    first_rows = [header, *islice(remaining_rows, _COLUMN_WIDTH_SAMPLE_ROWS)]
    wrap_format = workbook.add_format({"text_wrap": True})
    for column_index, cells in enumerate(zip(*first_rows, strict=True)):
        texts = [stringify_cell(cell) for cell in cells]
        max_length = max(map(len, texts))
        should_wrap = max_length > _MAX_COLUMN_CHARACTERS and any(" " in text for text in texts)
        width = min(max_length, _MAX_COLUMN_CHARACTERS) + 2
        sheet.set_column(column_index, column_index, width, wrap_format if should_wrap else None)

    for row_index, row in enumerate(chain(first_rows, remaining_rows)):
        for column_index, cell in enumerate(row):
            is_large_integer = isinstance(cell, int) and abs(cell) >= _EXCEL_INTEGER_LIMIT
            if is_large_integer or isinstance(cell, str | list | dict | bytes):
                error_code = sheet.write_string(row_index, column_index, _encode_workbook_text(cell))
            else:
                error_code = sheet.write(row_index, column_index, cell)
            if error_code:
                raise InputError(
                    f"Row {row_index + 1:,} exceeds Excel's limit on the row count or on the text in a "
                    "cell. Write .csv or .parquet."
                )


def _encode_workbook_text(cell: Any) -> str:
    """Return `cell` as text with lone surrogates escaped, since UTF-8 cannot encode them."""
    return stringify_cell(cell).encode("utf-8", "backslashreplace").decode()


def _write_parquet_file(path: Path, header: Sequence[str], rows: Iterable[RowCells]) -> None:
    import pyarrow
    import pyarrow.parquet

    batch_tables = []
    try:
        for batch in batched(rows, _PARQUET_BATCH_SIZE, strict=False):
            columns = [list(column) for column in zip(*batch, strict=True)]
            batch_tables.append(pyarrow.table(columns, names=header))
        if not batch_tables:
            batch_tables.append(pyarrow.table([[]] * len(header), names=header))
        table = pyarrow.concat_tables(batch_tables, promote_options="permissive")
    except (pyarrow.ArrowException, UnicodeError, OverflowError) as error:
        raise InputError(
            f"These rows cannot be converted to Parquet types ({str(error)[:100]}). Write .csv or .jsonl."
        ) from None
    pyarrow.parquet.write_table(table, path)


TABLE_WRITERS: dict[str, Callable[[Path, Sequence[str], Iterable[RowCells]], None]] = {
    ".csv": _write_delimited_file,
    ".tsv": _write_delimited_file,
    ".jsonl": _write_json_file,
    ".json": _write_json_file,
    ".xlsx": _write_workbook,
    ".parquet": _write_parquet_file,
}


def require_table_format(path: Path, allowed_extensions: Collection[str] = TABLE_WRITERS) -> None:
    """Raise InputError unless the extension of `path` is in `allowed_extensions`."""
    if path.suffix.lower() not in allowed_extensions:
        raise InputError(
            f"Cannot infer the output format of {path}. "
            f"Use one of these extensions: {', '.join(allowed_extensions)}."
        )
