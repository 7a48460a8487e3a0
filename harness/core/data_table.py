"""A table of input data in any file format, and the conversion of its cells to text."""

import ast
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from harness.core.errors import InputError, quote_values

MAX_CELL_CHARACTERS = 1_000_000
_MAX_PYTHON_LIST_CHARACTERS = 10_000
_QUOTED_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")\s*,?""")
_EMPTY_COLLECTIONS = ("()", "set()", "character(0)")
# Each alternative captures the items, without their brackets.
_COLLECTION_PATTERN = re.compile(
    r"""
    \{ \s* ["']\w+["'] \s* : \s* \[ (.*) \] \s* \}  # an object with one key, such as Label Studio's "choices"
    | \{ (["'].*) \}  # a Python set
    | c? \( (["'].*) \)  # a Python tuple or an R vector
    """,
    re.VERBOSE | re.DOTALL,
)

RowCells = Sequence[Any]


class EmptyDataError(InputError):
    """A file or a split has no rows."""


@dataclass(frozen=True)
class DataTable:
    """A header and a way to stream the rows. `name` identifies the table in error messages."""

    name: str
    header: list[str]
    read_rows: Callable[[], Iterator[RowCells]]  # each call starts from the first row
    class_names: Mapping[str, list[str]] = field(default_factory=dict)  # by Hugging Face ClassLabel column

    def find_column_index(self, column: str) -> int | None:
        """Return the index of `column`, or None. An exact match takes precedence over a normalized one."""
        normalized_column = normalize_column_name(column)
        normalized_matches = [
            index
            for index, name in enumerate(self.header)
            if normalize_column_name(name) == normalized_column
        ]
        matches = [
            index for index in normalized_matches if self.header[index] == column
        ] or normalized_matches
        if len(matches) > 1:
            raise InputError(f"{self.name} has {len(matches)} columns named {column!r}. Rename all but one.")
        return matches[0] if matches else None

    def find_first_column(self, *columns: str | None) -> str | None:
        """Return the first of `columns` that the table has, or None."""
        return next((name for name in columns if name and self.find_column_index(name) is not None), None)

    def get_column_index(self, column: str) -> int:
        """Return the index of `column`, or raise InputError if the table lacks it."""
        index = self.find_column_index(column)
        if index is None:
            raise InputError(
                f"{self.name} has no column {column!r}; it has {quote_values(self.header)}. "
                "Name the correct column in the benchmark file, or with --text-column or --label-column. "
                "If the file has no header row, name its columns with --header."
            )
        return index

    def decode_label_cell(self, column: str, cell: str) -> str:
        """Return the single label in `cell`, or "" if it has none.

        The cell may be a list literal with at most one item, or a ClassLabel index, where -1 means no label.
        """
        if (items := parse_list_literal(cell)) is not None:
            if len(items) > 1:
                raise InputError(
                    f"{self.name}: {quote_values([cell])} in {column!r} lists several labels, but this task "
                    'is single-label. Set kind = "multi" in a benchmark file, which `harness init` writes.'
                )
            cell = stringify_cell(items[0]) if items else ""
        class_names = self.class_names.get(self.header[self.get_column_index(column)])
        if class_names is None or not cell.removeprefix("-").isdecimal():
            return cell
        return class_names[int(cell)] if 0 <= int(cell) < len(class_names) else ""

    def read_columns(
        self, names: Iterable[str], rows: Iterable[RowCells] | None = None
    ) -> dict[str, list[str]]:
        """Return the cells of the columns `names` as text, from `rows` or by default from the whole table."""
        columns: dict[str, list[str]] = {name: [] for name in names}
        appenders = [(cells.append, self.get_column_index(name)) for name, cells in columns.items()]
        for row in self.read_rows() if rows is None else rows:
            for append, index in appenders:
                append(stringify_cell(row[index]))
        for name, cells in columns.items():
            if max(map(len, cells), default=0) > MAX_CELL_CHARACTERS:
                raise InputError(
                    f"{self.name}: a cell of {name!r} has over {MAX_CELL_CHARACTERS:,} characters. "
                    "Shorten it."
                )
        return columns


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded, without whitespace, underscores or hyphens."""
    return re.sub(r"[\s_-]+", "", name).casefold()


def stringify_cell(value: object) -> str:
    """Return a cell as text. None and NaN become "", and an integral float loses its `.0`."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):  # Some programs write Parquet strings without the UTF-8 annotation.
        return value.decode(errors="backslashreplace")
    if hasattr(value, "tolist"):  # a NumPy scalar or array
        value = value.tolist()
    if value is None or value != value:  # NaN is a DataFrame's missing value.
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def parse_list_literal(cell: str) -> list[Any] | None:
    """Return the items of a list as JSON, Python, NumPy, R or Label Studio prints it, or None."""
    if cell.startswith("["):
        return _parse_bracketed_list(cell)
    if match := _COLLECTION_PATTERN.fullmatch(cell):
        return _parse_bracketed_list(f"[{''.join(match.groups(default=''))}]")
    return [] if cell in _EMPTY_COLLECTIONS else None


def _parse_bracketed_list(cell: str) -> list[Any] | None:
    if re.fullmatch(r"\[[\d.\s]+\]", cell):
        return [number.removesuffix(".") for number in cell[1:-1].split()]
    # NumPy prints no commas between strings, and Python would concatenate adjacent string literals.
    python_literal = _QUOTED_ITEM.sub(r"\1,", cell[:_MAX_PYTHON_LIST_CHARACTERS])
    for parse, text in ((json.loads, cell), (ast.literal_eval, python_literal)):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            if isinstance(items := parse(text), list):
                return items
    return None
