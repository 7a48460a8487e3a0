"""Renders tables as terminal text."""

import os
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest

from rich.cells import cell_len
from rich.style import Style

from harness.rendering.table import Cell, Table, escape_newlines
from harness.rendering.table_layout import (
    ColumnGroup,
    CompactionLevel,
    LayoutColumn,
    LayoutConstraints,
    compute_table_layout,
    wrap_text,
)

_COLUMN_GAP = 2  # in characters
_CONTINUATION_INDENT = "  "  # distinguishes the later lines of a row header from new rows


def get_terminal_width() -> int | None:
    """Return the terminal's width in characters, or None if output is redirected and COLUMNS is unset.

    Without a width, each row stays on one line, as grep needs.
    """
    if sys.stdout.isatty() or os.environ.get("COLUMNS", "").isdigit():
        return shutil.get_terminal_size().columns
    return None


def can_use_ansi_styles() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def render_terminal_table(table: Table, styled: bool = False, width: int | None = None) -> str:
    """Return `table` as text that fits `width` characters, with ANSI escape codes if `styled` is true."""
    table = table.map_text(escape_newlines)
    max_width = width or sys.maxsize

    def render_paragraph(text: str, style: Style) -> list[str]:
        lines = [text] if cell_len(text) <= max_width else wrap_text(text, cell_len, max_width, max_width)
        return [style.render(line) if styled else line for line in lines]

    lines = render_paragraph(table.title, Style(bold=True))
    column_groups = compute_table_layout(table, LayoutConstraints(max_width, _COLUMN_GAP, _measure_cell))
    for group_index, group in enumerate(column_groups):
        if group_index:
            lines.append("")
        headings = [replace(column.heading, is_bold=True) for column in group.columns]
        lines += _render_row(group, headings, styled, is_header=True)
        group_width = int(sum(group.column_widths)) + _COLUMN_GAP * (len(group.columns) - 1)
        lines.append("─" * min(max_width, group_width))
        for row_index, row in enumerate(zip(*(column.cells for column in group.columns), strict=True)):
            if row_index in table.section_headings:
                lines += render_paragraph(table.section_headings[row_index], Style(color="cyan"))
            lines += _render_row(group, row, styled)
    for note in table.note_texts:
        lines += render_paragraph(note, Style(dim=True))
    return "\n".join(line.rstrip() for line in lines)


def _measure_cell(cell: Cell) -> int:
    return cell_len(_get_detail_indent(cell) + str(cell))


def _get_detail_indent(cell: Cell) -> str:
    """Return the indent of `cell`, which is empty unless it is the stacked detail of a text cell."""
    return _CONTINUATION_INDENT if cell.detail and not cell.text and cell.value is None else ""


def _render_row(
    group: ColumnGroup, row: Sequence[Cell], styled: bool, *, is_header: bool = False
) -> Iterator[str]:
    """Yield the lines of `row`. Headings are aligned at the bottom, and other cells at the top."""
    wrapped_cells = [
        group.wrap_cell(cell, width) for cell, width in zip(row, group.column_widths, strict=True)
    ]
    if is_header:
        line_count = max(map(len, wrapped_cells))
        wrapped_cells = [[Cell("")] * (line_count - len(lines)) + lines for lines in wrapped_cells]
    else:
        header_lines, header_width = wrapped_cells[0], group.column_widths[0]
        header_lines[1:] = [_indent_continuation_line(line, header_width) for line in header_lines[1:]]

    for line_cells in zip_longest(*wrapped_cells, fillvalue=Cell("")):
        line, end = "", 0
        for start, cell in _position_cells(group, line_cells):
            # If a long word overflows into this column, the row continues on the next line.
            if line and start < end + _COLUMN_GAP:
                yield line
                line, end = "", 0
            text = _apply_ansi_styles(cell) if styled else str(cell)
            line += " " * (start - end) + _get_detail_indent(cell) + text
            end = start + _measure_cell(cell)
        if line:
            yield line


def _indent_continuation_line(cell: Cell, column_width: float) -> Cell:
    indented_cell = replace(cell, text=_CONTINUATION_INDENT + cell.text)
    return indented_cell if cell.text and _measure_cell(indented_cell) <= column_width else cell


def _position_cells(group: ColumnGroup, cells: Sequence[Cell]) -> Iterator[tuple[int, Cell]]:
    """Yield each nonempty cell of one line, after its start offset in characters."""
    column_start = 0.0
    for column, column_width, cell in zip(group.columns, group.column_widths, cells, strict=True):
        start, cell_width = column_start, _measure_cell(cell)
        if column.is_numeric:
            start += column_width - cell_width - _compute_mark_padding(group, column, cell)
        if cell_width:
            max_start = group.constraints.max_width - cell_width
            yield int(max(0, min(start, max_start))), cell
        column_start += column_width + _COLUMN_GAP


def _compute_mark_padding(group: ColumnGroup, column: LayoutColumn, cell: Cell) -> int:
    """Return the right padding that aligns a stacked number with those that have more footnote marks."""
    if group.compaction_level < CompactionLevel.STACK_DETAILS or not cell.text or cell.value is None:
        return 0
    if not any(column_cell.detail for column_cell in column.cells):
        return 0
    max_mark_count = max(len(column_cell.footnote_marks) for column_cell in column.cells)
    return max_mark_count - len(cell.footnote_marks)


def _apply_ansi_styles(cell: Cell) -> str:
    text = Style(bold=cell.is_bold or None, italic=cell.is_italic or None).render(cell.text)
    return str(replace(cell, text=text, detail=Style(dim=True).render(cell.detail)))
