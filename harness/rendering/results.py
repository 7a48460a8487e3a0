"""`Results`, the return value of every command, and its conversion to each output format."""

import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.core.console import escape_control_characters
from harness.core.errors import InputError
from harness.core.files import write_atomically
from harness.core.protocols import JsonDict
from harness.core.serialization import to_json
from harness.rendering.latex import render_latex_tables
from harness.rendering.markup import render_html_document, render_html_table, render_markdown_table
from harness.rendering.table import Table
from harness.rendering.terminal import get_terminal_width, render_terminal_table
from harness.rendering.writers import require_table_format, write_csv, write_table

_FORMAT_BY_EXTENSION = {
    ".tex": "latex",
    ".md": "markdown",
    ".html": "html",
    ".txt": "table",
    ".csv": "csv",
    ".json": "json",
}
_MARKUP_FORMATS = ("latex", "markdown", "html")  # these need tables, since plain text would be read as markup
_WORKBOOK_EXTENSION = ".xlsx"
# A terminal interprets DEL and the C1 control characters, which JSON does not escape. They can occur only
# inside JSON strings, so escaping them throughout the output is safe.
_JSON_CONTROL_ESCAPES = {code: f"\\u{code:04x}" for code in range(0x7F, 0xA0)}


@dataclass(frozen=True, repr=False)
class Results:
    """A command's output: `records` for programs, and `tables` or `text` for people."""

    records: Sequence[JsonDict]  # what `--format json` prints
    tables: Sequence[Table] = ()
    paths: Sequence[Path] = ()  # the underlying runs or files, which a command reads if given these results
    problems: Sequence[str] = ()
    text: str = ""  # shown if there are no tables
    slice_records: Sequence[
        JsonDict
    ] = ()  # with `--by`, one per slice; flat formats prefer them to `records`
    name: str = ""  # the prefix of LaTeX labels: the name of the command or of the output file
    spent: float = 0.0  # by this command alone

    @property
    def complete(self) -> bool:
        return not self.problems

    def to_frame(self) -> Any:
        """Return the records as a pandas DataFrame, with nested values in columns like `topic.macro_f1`."""
        import pandas

        return pandas.DataFrame(self._flatten_records())

    def render(self, format: str = "table", *, styled: bool = False, width: int | None = None) -> str:
        """Return the results in `format`: "table", "json", "csv", "markdown", "latex" or "html".

        For "table", `styled` adds ANSI escape codes, and `width` is the maximum line length in characters.
        """
        if format == "json":
            return to_json(self.records, indent=True).decode().translate(_JSON_CONTROL_ESCAPES)
        if format == "csv":
            return self._render_csv()
        if format not in _FORMAT_BY_EXTENSION.values():
            formats = ", ".join(_FORMAT_BY_EXTENSION.values())
            raise InputError(f"The format {format!r} is unknown. Choose from: {formats}.")
        if not self.tables:
            return escape_control_characters(self.text.expandtabs())
        if format == "table":
            if styled and width is None:
                width = get_terminal_width()
            return "\n\n".join(render_terminal_table(table, styled, width) for table in self.tables)
        if format == "html":
            return "\n\n".join(map(render_html_table, self.tables))
        if format == "markdown":
            return "\n\n".join(map(render_markdown_table, self.tables))
        return render_latex_tables(self.tables, self.name)

    def write(self, path: str | Path) -> None:
        """Write the results to `path` atomically, in the format that its extension selects."""
        path = Path(path)
        require_results_format(path)
        extension = path.suffix.lower()
        if extension == _WORKBOOK_EXTENSION:
            header, rows = self._tabulate_records()
            # The round trip converts every value to a JSON type, which is all that the writer accepts.
            write_table(path, header, json.loads(to_json(rows)))
            return
        output_format = _FORMAT_BY_EXTENSION[extension]
        if not self.tables and output_format in _MARKUP_FORMATS:
            raise InputError(
                f"These results have no table to write to {path}. Use the extension .txt or .json."
            )
        text = self.render(output_format)
        if output_format == "html":
            text = render_html_document(path.stem, text)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(f"{text}\n".encode(errors="backslashreplace"))

    def __repr__(self) -> str:
        return self.render(width=get_terminal_width())

    def _repr_html_(self) -> str | None:
        return self.render("html") if self.tables else None

    def _render_csv(self) -> str:
        buffer = io.StringIO()
        header, rows = self._tabulate_records()
        write_csv(buffer, header, rows)
        return escape_control_characters(buffer.getvalue().replace("\r\n", "\n")).removesuffix("\n")

    def _flatten_records(self) -> list[JsonDict]:
        return [_flatten_record(record) for record in self.slice_records or self.records]

    def _tabulate_records(self) -> tuple[list[str], list[list[Any]]]:
        """Return the header and the rows of the flattened records, with None for a missing key."""
        records = self._flatten_records()
        header = list(dict.fromkeys(key for record in records for key in record))
        return header, [[record.get(key) for key in header] for record in records]


def require_results_format(path: Path) -> None:
    """Raise InputError unless `Results.write` supports the extension of `path`."""
    require_table_format(path, [*_FORMAT_BY_EXTENSION, _WORKBOOK_EXTENSION])


def _flatten_record(record: JsonDict) -> JsonDict:
    """Return `record` with dotted keys. A task's keys start with its name, and `settings` stays one value."""
    flat_record: JsonDict = {}
    for key, value in record.items():
        if key == "settings":
            flat_record[key] = value
        elif key == "tasks" and isinstance(value, dict):
            flat_record.update(_iter_flat_items(value))
        else:
            flat_record.update(_iter_flat_items({key: value}))
    return flat_record


def _iter_flat_items(record: JsonDict, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _iter_flat_items(value, f"{prefix}{key}.")
        elif _is_confidence_interval(key, value):
            low, high = value or (None, None)
            yield f"{prefix}{key}_low", low
            yield f"{prefix}{key}_high", high
        else:
            yield f"{prefix}{key}", value


def _is_confidence_interval(key: str, value: Any) -> bool:
    # The key alone is not enough, since a user's label, slice or column can also be named "ci".
    is_pair = isinstance(value, list | tuple) and len(value) == 2
    return (key == "ci" or key.endswith("_ci")) and (value is None or is_pair)
