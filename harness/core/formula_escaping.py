"""The reversible escaping of CSV cells that a spreadsheet would evaluate as formulas."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from harness.core.data_table import DataTable, RowCells, normalize_column_name

# A cell that already starts with apostrophes gets one more, so that the escaping is reversible.
_FORMULA_START_PATTERN = re.compile(r"'*+(?:\s*[=+\-@]|[\t\r])")
_NUMBER_PATTERN = re.compile(r"[+-]?(\d*[.,])?\d+([eE][+-]?\d+)?")


def escape_formula(cell: str) -> str:
    """Return `cell`, with a leading apostrophe if a spreadsheet would evaluate it."""
    return f"'{cell}" if _needs_escaping(cell) else cell


def unescape_formula(cell: str) -> str:
    """Return the text that `escape_formula` turned into `cell`."""
    return cell[1:] if cell.startswith("'") and _needs_escaping(cell[1:]) else cell


def unescape_harness_output(table: DataTable) -> DataTable:
    """Return the delimited `table` with its original cells, if its header shows that harness wrote it.

    Any other table is returned unchanged, since a leading apostrophe may be part of its texts.
    """
    if not _has_harness_columns(table.header):
        return table

    def read_rows() -> Iterator[RowCells]:
        for row in table.read_rows():
            yield [unescape_formula(cell) if cell[:1] == "'" else cell for cell in row]

    return replace(table, header=[*map(unescape_formula, table.header)], read_rows=read_rows)


def _needs_escaping(cell: str) -> bool:
    return bool(_FORMULA_START_PATTERN.match(cell)) and not _NUMBER_PATTERN.fullmatch(cell)


def _has_harness_columns(header: Sequence[str]) -> bool:
    """Return whether `header` has the columns of `predict`, `caption`, `sample` or `agreement --export`."""
    names = {normalize_column_name(name) for name in header}

    def has_column_pair(first_suffix: str, second_suffix: str) -> bool:
        prefixes = [name.removesuffix(second_suffix) for name in names if name.endswith(second_suffix)]
        return any(prefix + first_suffix in names - {""} for prefix in prefixes)

    return (
        has_column_pair("prediction", "cause")
        or has_column_pair("", "cause")
        or has_column_pair("votes", "decision")
        or "sheetkey" in names
    )
