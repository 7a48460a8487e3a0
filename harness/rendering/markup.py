"""Renders tables as Markdown and HTML, with users' and models' text escaped."""

import html
import re

from harness.core.console import escape_control_characters
from harness.rendering.table import Cell, Table, escape_newlines, remove_note_paths

_INTERVAL_PATTERN = re.compile(r"\[[-+\d., ]*\]")
_HTML_DOCUMENT_TEMPLATE = """<!doctype html>
<meta charset="utf-8">
<title>{title}</title>
<style>
body {{ font-family: system-ui, sans-serif; }}
table {{ border-collapse: collapse; margin-top: 2em; }}
caption {{ font-weight: bold; text-align: left; }}
th, td {{ padding: 0.2em 0.6em; text-align: left; border-bottom: 1px solid #ccc; }}
.number {{ text-align: right; white-space: nowrap; }}
.note {{ font-size: smaller; }}
</style>
{body}"""


def render_markdown_table(table: Table) -> str:
    """Return `table` in GitHub Flavored Markdown, with its title and its notes but no local paths."""
    table = remove_note_paths(table)
    rows = [
        [_escape_markdown(name) for name in table.header],
        ["--:" if is_numeric else ":--" for is_numeric in table.numeric_column_flags],
    ]
    for row_index, row in enumerate(table.cells):
        if row_index in table.section_headings:
            heading = _escape_markdown(table.section_headings[row_index])
            rows.append([f"**{heading}**", *[""] * (len(row) - 1)])
        rows.append([_render_markdown_cell(cell) for cell in row])
    body = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    notes = [_escape_markdown(note) for note in table.note_texts]
    return "\n\n".join([f"### {_escape_markdown(table.title)}", body, *notes])


def _render_markdown_cell(cell: Cell) -> str:
    emphasis = "*" * (2 * cell.is_bold + cell.is_italic)
    text = f"{emphasis}{_escape_markdown(cell.text)}{emphasis}{_escape_markdown(cell.footnote_marks)}"
    # An interval's brackets cannot form a link, and are more readable unescaped.
    detail = cell.detail if _INTERVAL_PATTERN.fullmatch(cell.detail) else _escape_markdown(cell.detail)
    return f"{text} {detail}".strip()


def _escape_markdown(text: str) -> str:
    return html.escape(re.sub(r"([\\`*_\[\]|~$#])", r"\\\1", escape_newlines(text)), quote=False)


def render_html_table(table: Table) -> str:
    """Return an HTML fragment with `table` and its notes."""
    numeric_flags = table.numeric_column_flags
    header = "".join(
        f'<th class="{"number" if is_numeric else ""}">{_escape_html(name)}</th>'
        for name, is_numeric in zip(table.header, numeric_flags, strict=True)
    )
    rows = []
    for row_index, row in enumerate(table.cells):
        if row_index in table.section_headings:
            heading = _escape_html(table.section_headings[row_index])
            rows.append(f'<tr class="section"><th colspan="{len(row)}">{heading}</th></tr>')
        cells = "".join(map(_render_html_cell, row, numeric_flags, strict=True))
        rows.append(f"<tr>{cells}</tr>")
    notes = "".join(f'<p class="note">{_escape_html(note)}</p>' for note in table.note_texts)
    return (
        f"<table><caption>{_escape_html(table.title)}</caption><thead><tr>{header}</tr></thead>"
        f"<tbody>{''.join(rows)}</tbody></table>{notes}"
    )


def _render_html_cell(cell: Cell, is_numeric_column: bool) -> str:
    content = _escape_html(cell.text)
    if cell.is_italic:
        content = f"<i>{content}</i>"
    if cell.is_bold:
        content = f"<b>{content}</b>"
    if cell.footnote_marks:
        content += f"<sup>{_escape_html(cell.footnote_marks)}</sup>"
    if cell.detail:
        content += f" <small>{_escape_html(cell.detail)}</small>"
    if not is_numeric_column:
        return f"<td>{content}</td>"
    sort_value = "" if cell.value is None else cell.value
    return f'<td class="number" data-value="{sort_value}">{content}</td>'


def _escape_html(text: str) -> str:
    # Jupyter would typeset the text between two bare dollar signs as mathematics.
    return html.escape(escape_control_characters(text)).replace("$", "<span>$</span>")


def render_html_document(title: str, body: str) -> str:
    """Return an HTML document around `body`. It declares UTF-8, which browsers do not assume for files."""
    return _HTML_DOCUMENT_TEMPLATE.format(title=html.escape(escape_control_characters(title)), body=body)
