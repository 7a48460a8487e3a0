"""A format-independent table, with the builders of its cells and its preparation for a paper."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from harness.core.console import escape_control_characters
from harness.evaluation.metric_estimates import Score

MISSING_VALUE = "–"
_RUN_HASH_PATTERN = re.compile(r"(?<=-seed)(\d+)-[0-9a-f]{10}\b")  # the end of a run directory's name


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""  # secondary text in a smaller font, such as a confidence interval
    value: float | None = None  # the sort key of a numeric cell, which is right-aligned
    is_bold: bool = False
    is_italic: bool = False
    footnote_marks: str = ""

    def __str__(self) -> str:
        return " ".join(filter(None, [self.text + self.footnote_marks, self.detail]))


TableRow = list[Cell | str]


@dataclass(frozen=True)
class Note:
    """A table note with parts that some formats omit. LaTeX keeps only `text`, and Markdown omits `path`."""

    text: str = ""
    hint: str = ""  # advice about this tool, such as the next command to run
    path: Path | None = None

    def __str__(self) -> str:
        message = " ".join(filter(None, [self.text, self.hint]))
        if self.path is None:
            return message
        return f"{message} ({self.path})" if message else str(self.path)


@dataclass(frozen=True)
class Table:
    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell | str]]
    notes: Sequence[Note | str] = ()
    section_headings: Mapping[int, str] = field(default_factory=dict)  # by the index of the first row
    latex_label: str = ""  # the text that the LaTeX label is derived from, by default `title`
    glossary: str = ""  # definitions of the columns, which only the HTML report shows
    latex_omission_reason: str = ""  # if set, LaTeX output omits the table and prints this as a warning
    hint_columns: Sequence[str] = ()  # columns of advice about this tool, which LaTeX output omits

    @property
    def cells(self) -> list[list[Cell]]:
        """The rows, with each string converted to a `Cell`."""
        return [[cell if isinstance(cell, Cell) else Cell(cell) for cell in row] for row in self.rows]

    @property
    def note_texts(self) -> list[str]:
        return [str(note) for note in self.notes]

    @property
    def numeric_column_flags(self) -> list[bool]:
        """For each column, whether any of its cells has a numeric value."""
        rows = self.cells
        return [any(row[index].value is not None for row in rows) for index in range(len(self.header))]

    @property
    def row_header_count(self) -> int:
        """The number of leading columns that identify a row: those before the first numeric column."""
        is_numeric = self.numeric_column_flags
        if any(is_numeric):
            return max(is_numeric.index(True), 1)
        is_first_column_unique = len({row[0] for row in self.cells}) == len(self.rows)
        return 1 if is_first_column_unique or len(self.header) < 3 else 2

    def map_text(self, transform: Callable[[str], str]) -> Table:
        """Return a copy with `transform` applied to all displayed text. Each `Note` becomes a string."""
        rows = [
            [replace(cell, text=transform(cell.text), detail=transform(cell.detail)) for cell in row]
            for row in self.cells
        ]
        return replace(
            self,
            title=transform(self.title),
            header=[transform(name) for name in self.header],
            rows=rows,
            notes=[transform(text) for text in self.note_texts],
            section_headings={index: transform(text) for index, text in self.section_headings.items()},
        )

    def drop_empty_columns(self, *names: str) -> Table:
        """Return a copy without those columns in `names` that are empty in every row."""
        empty_names = [name for name in names if not any(row[self.header.index(name)] for row in self.rows)]
        return self.drop_columns(*empty_names)

    def drop_columns(self, *names: str) -> Table:
        """Return a copy without the columns in `names`. A name that is not in the header is ignored."""
        dropped_indices = {self.header.index(name) for name in names if name in self.header}
        kept_indices = [index for index in range(len(self.header)) if index not in dropped_indices]
        header = [self.header[index] for index in kept_indices]
        rows = [[row[index] for index in kept_indices] for row in self.rows]
        return replace(self, header=header, rows=rows)


def build_percent_cell(
    value: float | None, interval: Sequence[float] | None = None, *, sign: str = "", unit: str = ""
) -> Cell:
    """Return a cell that shows the fraction `value` and its confidence `interval` as percentages.

    `sign` is the sign option of a format specification, such as "+". The value has one decimal place if
    it is followed by `unit`, and two otherwise.
    """
    if value is None:
        return Cell(MISSING_VALUE)
    precision = 1 if unit else 2
    detail = f"[{100 * interval[0]:{sign}.1f}, {100 * interval[1]:{sign}.1f}]" if interval else ""
    return Cell(f"{100 * value:{sign}.{precision}f}{unit}", detail, value)


def build_interval_cell(score: Score | None) -> Cell:
    """Return a cell that shows `score` with its confidence interval."""
    return build_percent_cell(score.value, score.confidence_interval) if score else Cell(MISSING_VALUE)


def build_range_cell(values: Sequence[float]) -> Cell:
    """Return a cell with the minimum and maximum of `values` as percentages. It sorts by their difference."""
    low, high = min(values), max(values)
    return Cell(f"{100 * low:.1f} to {100 * high:.1f}", value=high - low)


def build_rate_cell(value: float | None) -> Cell:
    """Return a cell such as "12.5%". A nonzero rate is never rounded to zero."""
    cell = build_percent_cell(value, unit="%")
    return replace(cell, text="<0.1%") if value and cell.text == "0.0%" else cell


def build_count_cell(value: float | None) -> Cell:
    return Cell(MISSING_VALUE) if value is None else Cell(f"{value:,.0f}", value=value)


def build_p_value_cell(p_value: float | None) -> Cell:
    if p_value is None:
        return Cell(MISSING_VALUE)
    return Cell(f"{p_value:.3f}" if p_value >= 0.001 else "<0.001", value=p_value)


def build_cost_cell(dollars: float | None) -> Cell:
    """Return a cell such as "$0.0125". A nonzero cost is never rounded to zero."""
    if dollars is None:
        return Cell("unknown")
    if 0 < dollars < 0.0001:
        return Cell("<$0.0001", value=dollars)
    precision = 2 if dollars >= 1 else 4
    return Cell(f"${dollars:,.{precision}f}", value=dollars)


def escape_newlines(text: str) -> str:
    """Return `text` on one line, with newlines and other control characters as escape sequences."""
    return escape_control_characters(text).replace("\n", "\\n")


def truncate_end(text: str, max_length: int = 80) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def truncate_middle(text: str, max_length: int) -> str:
    """Return `max_length` characters from both ends of `text`, since a response often ends in its label."""
    if len(text) <= max_length:
        return text
    half_length = max_length // 2
    return f"{text[:half_length]} … {text[-half_length:]}"


def remove_note_paths(table: Table) -> Table:
    """Return `table` without local paths in its notes. A note that consists of a path is dropped."""
    notes = [replace(note, path=None) if isinstance(note, Note) else note for note in table.notes]
    return replace(table, notes=[note for note in notes if str(note)])


def prepare_table_for_paper(table: Table) -> Table:
    """Return `table` without paths, run hashes and hints, and with its constant columns moved to a note."""
    note_texts = [note.text if isinstance(note, Note) else note for note in table.notes]
    table = replace(table, notes=[text for text in note_texts if text])
    table = table.drop_columns(*table.hint_columns)
    table = table.map_text(lambda text: _RUN_HASH_PATTERN.sub(r"\1", text))

    constant_columns = _find_constant_columns(table)
    descriptions = [
        f"{name}: {cell}" for name, cell in constant_columns.items() if str(cell) not in ("", MISSING_VALUE)
    ]
    if descriptions:
        table = replace(table, notes=[f"In every row, {'; '.join(descriptions)}.", *table.notes])
    return table.drop_columns(*constant_columns)


def _find_constant_columns(table: Table) -> dict[str, Cell]:
    """Return the value of each column that is equal in all rows and can be dropped, by column name.

    Scores with a confidence interval are never dropped. At least one row header and one other column remain.
    """
    rows = table.cells
    if len(rows) < 2:
        return {}
    name_counts = Counter(table.header)
    constant_columns = {}
    for index, (name, is_numeric) in enumerate(zip(table.header, table.numeric_column_flags, strict=True)):
        # A row whose first cell is empty continues the previous row, whose values its empty cells inherit.
        cells = [row[index] for row in rows if str(row[index]) or str(row[0])]
        is_result = is_numeric and (len(cells) < 2 or any(cell.detail for cell in cells))
        is_constant = len({str(cell) for cell in cells}) == 1
        if name and name_counts[name] == 1 and is_constant and not is_result:
            constant_columns[name] = cells[0]

    row_header_count = table.row_header_count
    for names in (table.header[:row_header_count], table.header[row_header_count:]):
        if names and all(name in constant_columns for name in names):
            del constant_columns[names[0]]
    return constant_columns
