"""The input table of `caption`: each row's media path and title, and the output columns."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from harness.commands.caption.captioner import CaptionInput
from harness.commands.caption.media import CaptionFailure
from harness.commands.caption.options import CaptionOptions
from harness.commands.overwrite_policy import Completeness
from harness.core.console import warn_once
from harness.core.data_table import RowCells, stringify_cell
from harness.core.errors import InputError, quote_values
from harness.data.readers import open_table, wrap_in_memory_table
from harness.options.sweep import parse_header
from harness.rendering.writers import deduplicate_column_names

NO_FILE = CaptionFailure("no_file", "its cell is empty")
_DEFAULT_TITLE_COLUMNS = ("title", "video_title")

Descriptions = Mapping[CaptionInput, str | CaptionFailure]


class MediaTable:
    """The user's table. `header` includes the added columns, and `caption_inputs` counts rows per input."""

    def __init__(self, options: CaptionOptions) -> None:
        if isinstance(options.data, str | Path):
            self._table = open_table(Path(options.data), [options.media_column], parse_header(options))
            self.media_directory = Path(options.data).parent
        else:
            self._table, self.media_directory = wrap_in_memory_table(options.data), Path()
        self._limit = options.limit
        self._is_refined = bool(options.refine)
        self._media_index = self._require_column_index(options.media_column, "--media-column")
        self._title_index = self._find_title_index(options.title_column) if self._is_refined else None
        self.header = self._build_output_header(options.column.strip())
        self.description_column = self.header[len(self._table.header)]
        self.completeness = Completeness.from_rows(self._table.read_rows(), self._limit)
        inputs = map(self._parse_row, islice(self._table.read_rows(), self._limit))
        self.caption_inputs = Counter(caption_input for caption_input in inputs if caption_input.media_path)
        if not self.caption_inputs:
            column = self._table.header[self._media_index]
            raise InputError(f"{self._table.name} has no path in {column!r}. Check --media-column.")

    def iter_output_rows(self, descriptions: Descriptions, drafts: Descriptions) -> Iterator[RowCells]:
        """Yield each input row, followed by its description, failure cause and (with --refine) draft."""
        for row in islice(self._table.read_rows(), self._limit):
            caption_input = self._parse_row(row)
            description = descriptions.get(caption_input, NO_FILE)
            added_cells: list[str | None] = (
                [description, ""] if isinstance(description, str) else [None, description.cause]
            )
            if self._is_refined:
                draft = drafts.get(caption_input)
                added_cells.append(draft if isinstance(draft, str) else None)
            yield [*row, *added_cells]

    def _parse_row(self, row: RowCells) -> CaptionInput:
        title = "" if self._title_index is None else stringify_cell(row[self._title_index])
        return CaptionInput(stringify_cell(row[self._media_index]).strip(), " ".join(title.split()))

    def _require_column_index(self, column: str, flag: str) -> int:
        if (index := self._table.find_column_index(column)) is None:
            raise InputError(
                f"{self._table.name} has no column {column!r}; it has {quote_values(self._table.header)}. "
                f"Select one of them with {flag}."
            )
        return index

    def _find_title_index(self, title_column: str | None) -> int | None:
        if column := title_column or self._table.find_first_column(*_DEFAULT_TITLE_COLUMNS):
            return self._require_column_index(column, "--title-column")
        warn_once(f"{self._table.name} has no title column for --refine. Select one with --title-column.")
        return None

    def _build_output_header(self, column: str) -> list[str]:
        if not column:
            raise InputError("--column is empty. Give the new column a name, or omit the option.")
        added_columns = [column, f"{column}_cause"]
        if self._is_refined:
            added_columns.append(f"{column}_draft")
        return deduplicate_column_names([*self._table.header, *added_columns])
