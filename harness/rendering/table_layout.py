"""Fits a table to a maximum width, in characters for a terminal or in points for a page.

The layout uses the lowest compaction level at which the table fits. If it fits at none, its columns are
split into column groups, each of which repeats the row headers.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property

from harness.rendering.table import Cell, Table

# Both are fractions of the maximum width.
_MIN_TEXT_WIDTH_FRACTION = 1 / 5  # narrower text would have one word per line
_LONG_WORD_WIDTH_FRACTION = 1 / 3

# Chinese and Japanese have no spaces, and Ge'ez may have a word separator (U+1361) instead.
_WORD_BREAK_PATTERN = re.compile("(?<=[ \u1361\u3001-\u30ff\u3400-\u9fff\uff0c])(?! )")
_PUNCTUATION_BREAK_PATTERN = re.compile(r"(?<=[-/|_+:=])")


class CompactionLevel(IntEnum):
    """The measures that narrow a table. Each level includes the lower ones."""

    NONE = 0
    WRAP_HEADINGS = 1
    WRAP_TEXT = 2
    STACK_DETAILS = 3  # a cell's detail, such as a confidence interval, goes below its text
    MERGE_ROW_HEADERS = 4  # the columns that identify a row become one
    IGNORE_LONG_WORDS = 5  # a long word does not widen its column


@dataclass(frozen=True)
class LayoutConstraints:
    """The limits of an output format. All widths are in the unit that `measure_cell` returns."""

    max_width: float
    column_gap: float
    measure_cell: Callable[[Cell], float]  # returns a cell's width on one line
    can_stack_numbers: bool = True  # whether a numeric cell's detail may go below its text
    allows_overflow: bool = True  # whether a long word may overflow its column instead of being split


@dataclass(frozen=True)
class LayoutColumn:
    heading: Cell
    cells: Sequence[Cell]
    is_numeric: bool
    # The cache is shared by all the candidate column groups that contain this column.
    min_width_cache: dict[CompactionLevel, float] = field(default_factory=dict)


@dataclass(frozen=True)
class ColumnGroup:
    """Columns that are displayed side by side, at one compaction level."""

    constraints: LayoutConstraints
    columns: Sequence[LayoutColumn]
    compaction_level: CompactionLevel

    @property
    def is_within_max_width(self) -> bool:
        return self._free_width >= 0

    @cached_property
    def column_widths(self) -> list[float]:
        """The minimum widths, with the free width distributed by max-min fairness.

        It goes first to the columns whose cells would wrap, and then to those whose headings would.
        """
        widths = list(self._min_widths)
        free_width = max(self._free_width, 0)
        cell_widths = [self._measure_widest_cell(column.cells) for column in self.columns]
        heading_widths = [self._measure_widest_cell([column.heading]) for column in self.columns]
        for preferred_widths in (cell_widths, heading_widths):
            deficits = sorted(
                (preferred_width - widths[index], index)
                for index, preferred_width in enumerate(preferred_widths)
                if preferred_width > widths[index]
            )
            for widened_count, (deficit, index) in enumerate(deficits):
                extra_width = min(deficit, free_width // (len(deficits) - widened_count))
                widths[index] += extra_width
                free_width -= extra_width
        return widths

    def wrap_cell(self, cell: Cell, width: float) -> list[Cell]:
        """Return the lines of `cell` in a column of `width`, each as a cell. Numbers are never wrapped."""
        lines = []
        for part in self._split_detail(cell):
            if part.value is not None or self.constraints.measure_cell(part) <= width:
                lines.append(part)
            else:
                lines += self._wrap_text_cell(part, width)
        return lines

    @cached_property
    def _min_widths(self) -> list[float]:
        level = self.compaction_level
        for column in self.columns:
            if level not in column.min_width_cache:
                column.min_width_cache[level] = min(
                    self._compute_min_width(column), self.constraints.max_width
                )
        return [column.min_width_cache[level] for column in self.columns]

    @property
    def _free_width(self) -> float:
        total_gap = self.constraints.column_gap * (len(self.columns) - 1)
        return self.constraints.max_width - sum(self._min_widths) - total_gap

    def _split_detail(self, cell: Cell) -> list[Cell]:
        """Return the text and the detail of `cell` as separate cells if they are stacked, or else `cell`."""
        can_stack = cell.value is None or self.constraints.can_stack_numbers
        if self.compaction_level < CompactionLevel.STACK_DETAILS or not can_stack or not cell.detail:
            return [cell]
        parts = [replace(cell, detail=""), Cell("", cell.detail, cell.value)]
        return [part for part in parts if str(part)]

    def _wrap_text_cell(self, cell: Cell, width: float) -> list[Cell]:
        def build_line(text: str) -> Cell:
            return replace(cell, text=text) if cell.text else replace(cell, detail=text)

        def measure_line(text: str) -> float:
            return self.constraints.measure_cell(build_line(text))

        max_word_width = self.constraints.max_width if self.constraints.allows_overflow else width
        line_texts = wrap_text(cell.text or cell.detail, measure_line, width, max_word_width)
        *leading_lines, last_line = map(build_line, line_texts)
        return [*(replace(line, footnote_marks="") for line in leading_lines), last_line]

    def _measure_widest_cell(self, cells: Sequence[Cell]) -> float:
        parts = (part for cell in cells for part in self._split_detail(cell))
        return max(map(self.constraints.measure_cell, parts), default=0)

    def _measure_widest_word(self, cell: Cell) -> float:
        """Return the width of the widest part of `cell` that cannot be wrapped."""
        has_inline_detail = cell.detail and self.compaction_level < CompactionLevel.STACK_DETAILS
        if cell.value is not None or has_inline_detail:
            return self._measure_widest_cell([cell])
        words = [replace(cell, text=word.strip(), detail="") for word in split_at_word_breaks(cell.text)]
        words += [Cell("", word.strip()) for word in split_at_word_breaks(cell.detail)]
        return self._measure_widest_cell(words)

    def _compute_min_width(self, column: LayoutColumn) -> float:
        unwrapped_width = self._measure_widest_cell(column.cells)
        if self.compaction_level == CompactionLevel.NONE:
            return max(unwrapped_width, self._measure_widest_cell([column.heading]))
        heading_width = self._measure_widest_word(column.heading)
        if self.compaction_level == CompactionLevel.WRAP_HEADINGS:
            return max(unwrapped_width, heading_width)

        long_word_width = self.constraints.max_width * _LONG_WORD_WIDTH_FRACTION
        word_widths = [self._measure_widest_word(cell) for cell in column.cells]
        if self.compaction_level == CompactionLevel.IGNORE_LONG_WORDS and not column.is_numeric:
            word_widths = [width for width in word_widths if width <= long_word_width]
        if not self.constraints.allows_overflow:
            heading_width = min(heading_width, long_word_width)
        min_text_width = self.constraints.max_width * _MIN_TEXT_WIDTH_FRACTION // 1
        return max(heading_width, min(unwrapped_width, min_text_width), *word_widths)


def compute_table_layout(table: Table, constraints: LayoutConstraints) -> list[ColumnGroup]:
    """Return the fewest column groups that fit `constraints`, each at its lowest compaction level."""
    rows = table.cells
    columns = [
        LayoutColumn(Cell(table.header[index]), [row[index] for row in rows], is_numeric)
        for index, is_numeric in enumerate(table.numeric_column_flags)
    ]
    row_header_count = table.row_header_count
    row_headers, data_columns = columns[:row_header_count], columns[row_header_count:]
    merged_row_headers = _merge_row_headers(row_headers)

    def build_group(group_columns: Sequence[LayoutColumn], level: CompactionLevel) -> ColumnGroup:
        headers = merged_row_headers if level >= CompactionLevel.MERGE_ROW_HEADERS else row_headers
        return ColumnGroup(constraints, [*headers, *group_columns], level)

    def build_least_compact_group(group_columns: Sequence[LayoutColumn]) -> ColumnGroup:
        candidates = [build_group(group_columns, level) for level in CompactionLevel]
        return next((group for group in candidates if group.is_within_max_width), candidates[-1])

    def partition_columns(level: CompactionLevel) -> list[list[LayoutColumn]]:
        return _pack_columns(
            _group_related_columns(data_columns),
            lambda group_columns: build_group(group_columns, level).is_within_max_width,
        )

    single_group = build_least_compact_group(data_columns)
    if single_group.is_within_max_width:
        return [single_group]

    # The first columns matter most, so the row headers are merged if that keeps more of them together.
    best_partition = min(
        partition_columns(CompactionLevel.STACK_DETAILS),
        partition_columns(CompactionLevel.MERGE_ROW_HEADERS),
        key=lambda partition: (len(partition), -len(partition[0])),
    )
    most_compact_partition = partition_columns(CompactionLevel.IGNORE_LONG_WORDS)
    if len(most_compact_partition) < len(best_partition):
        best_partition = most_compact_partition
    return [build_least_compact_group(group_columns) for group_columns in best_partition]


def _merge_row_headers(row_headers: Sequence[LayoutColumn]) -> list[LayoutColumn]:
    """Return the first column of `row_headers`, with the other columns' cells appended to its details."""

    def merge_cells(first_cell: Cell, *other_cells: Cell) -> Cell:
        details = [first_cell.detail, *map(str, other_cells)]
        return replace(first_cell, detail=", ".join(filter(None, details)))

    if len(row_headers) < 2:
        return list(row_headers)
    heading = merge_cells(*(column.heading for column in row_headers))
    cells = [merge_cells(*row) for row in zip(*(column.cells for column in row_headers), strict=True)]
    return [LayoutColumn(heading, cells, is_numeric=False)]


def _group_related_columns(columns: Sequence[LayoutColumn]) -> list[list[LayoutColumn]]:
    """Return the blocks of adjacent columns that should stay in one column group.

    A repeated heading, such as `p`, refers to the preceding column. Headings with the same first word,
    such as `as Abusive` and `as Other`, form a series.
    """
    heading_counts = Counter(column.heading for column in columns)
    blocks: list[list[LayoutColumn]] = []
    previous_first_word: list[str] = []
    for column in columns:
        first_word = split_at_word_breaks(column.heading.text)[:1]
        if blocks and (heading_counts[column.heading] > 1 or first_word == previous_first_word):
            blocks[-1].append(column)
        else:
            blocks.append([column])
        previous_first_word = first_word
    return blocks


def _pack_columns(
    blocks: Sequence[list[LayoutColumn]], can_fit: Callable[[list[LayoutColumn]], bool]
) -> list[list[LayoutColumn]]:
    """Return the columns partitioned by next-fit bin packing. Only an oversized block is split."""
    partition: list[list[LayoutColumn]] = [[]]
    for block in blocks:
        parts = [block] if can_fit(block) else [[column] for column in block]
        for part in parts:
            if partition[-1] and not can_fit([*partition[-1], *part]):
                partition.append([])
            partition[-1] += part
    return partition


def split_at_word_breaks(text: str) -> list[str]:
    """Return the words of `text`, each with its trailing spaces."""
    return [word for word in _WORD_BREAK_PATTERN.split(text) if word]


def wrap_text(
    text: str, measure_text: Callable[[str], float], line_width: float, max_word_width: float
) -> list[str]:
    """Return the lines of `text` after greedy word wrapping.

    A word that is wider than `line_width` gets its own line. If it is also wider than `max_word_width`, it
    is split after punctuation or, where that is not enough, between characters.
    """

    def split_long_word(word: str) -> Iterator[str]:
        if measure_text(word.rstrip()) <= max_word_width:
            yield word
            return
        for part in _PUNCTUATION_BREAK_PATTERN.split(word):
            if measure_text(part.rstrip()) <= line_width:
                yield part
            else:
                yield from list(part)

    segments = (segment for word in split_at_word_breaks(text) for segment in split_long_word(word))
    return _fill_lines(segments, measure_text, line_width)


def _fill_lines(
    segments: Iterable[str], measure_text: Callable[[str], float], line_width: float
) -> list[str]:
    lines = [""]
    for segment in segments:
        can_break = lines[-1].strip() and segment.strip()
        if can_break and measure_text((lines[-1] + segment).rstrip()) > line_width:
            lines.append("")
        lines[-1] += segment
    return [line.strip() for line in lines]
