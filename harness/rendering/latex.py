"""Renders tables as LaTeX floats for a two-column paper.

The output compiles with pdflatex, and needs only the booktabs package. All lengths are in points.
"""

import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby

from rich.cells import cell_len

from harness.core.console import warn_once
from harness.rendering.table import Cell, Table, escape_newlines, prepare_table_for_paper
from harness.rendering.table_layout import (
    ColumnGroup,
    CompactionLevel,
    LayoutConstraints,
    compute_table_layout,
    split_at_word_breaks,
    wrap_text,
)

_ENVIRONMENT_WIDTHS = {"table": 218, "table*": 455}  # as in the ACL template
_PAGE_HEIGHT = 545  # as in the `article` class; most templates have more
_RULE_HEIGHT = 6  # including the space around it
_CAPTION_FONT_SIZE = 10
_CAPTION_LINE_HEIGHT = 13
_NOTE_FONT_SIZE = 7
_INTERVAL_BOUNDS_FONT_SIZE = 5
_MEAN_CHARACTER_WIDTH_EMS = 0.5
_WRAP_WIDTH_FRACTION = 0.9  # a safety margin for wrapped text, whose width is only estimated
_MAX_WORD_WIDTH_FRACTION = 0.6  # a longer word in a caption or footnote gets optional line breaks
_MAX_CAPTION_CHARACTERS = 600
_MAX_PENDING_FLOATS = 16  # LaTeX fails with "Too many unprocessed floats" if more wait for a page

_INTERVAL_PATTERN = re.compile(r"\[(\S+), (\S+)\]")
_FOOTNOTE_PATTERN = re.compile("[†‡§¶–] ")
_MINUS_SIGN_PATTERN = re.compile(r"(?<![^ \[(])-(?=\d)")

# This macro wraps the characters that pdflatex lacks. A paper can define it to select a font.
_UNICODE_TEXT_MACRO = r"\unicodetext"
_UNICODE_TEXT_MACRO_DEFINITION = (
    rf"\providecommand{{{_UNICODE_TEXT_MACRO}}}[1]{{\ifdefined\Umathchar#1\else[?]\fi}}"
)
_UNICODE_TEXT_HINT = (
    "pdflatex prints [?] for characters that it does not support. To show them, use XeLaTeX or LuaLaTeX "
    r"with \usepackage{fontspec} and "
    rf"\newcommand{{{_UNICODE_TEXT_MACRO}}}[1]{{{{\fontspec{{FONT NAME}}#1}}}}"
)
_INTERVAL_BOUNDS_MACRO = r"\intervalends"
_INTERVAL_BOUNDS_MACRO_DEFINITION = (
    rf"\providecommand{{{_INTERVAL_BOUNDS_MACRO}}}[2]"
    rf"{{{{\fontsize{{{_INTERVAL_BOUNDS_FONT_SIZE}}}{{3}}\selectfont"
    r"\begin{tabular}{@{}r@{}}#2\\#1\end{tabular}}}"
)
_INTERVAL_BOUNDS_NOTE = "The small numbers are the bounds of the confidence interval."
_RAGGED_LINE_BREAK = r"\hfil\allowbreak\hfilneg{}"  # an optional line break that need not justify its line
# TeX measures the table. While it is too wide, the column gaps narrow; then graphicx, if loaded, scales it.
_FIT_TO_LINE_WIDTH = r"""\sbox0{\tablebody}
\loop\ifdim\ifdim\tabcolsep>1.5pt\wd0\else0pt\fi>\linewidth\advance\tabcolsep-.5pt\sbox0{\tablebody}\repeat
\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi\usebox0"""

_CHARACTER_COMMANDS = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}", "`": "{`}"}
    | {"–": "--", "—": "---", "‘": "{`}", "’": "'", "“": "{``}", "”": "''", "…": r"\ldots{}", "\xa0": "~"}
    | {"†": r"\dag{}", "‡": r"\ddag{}", "§": r"\S{}", "¶": r"\P{}", "·": r"$\cdot$", "°": r"$^\circ$"}
    | {"±": r"$\pm$", "×": r"$\times$", "−": "$-$", "≤": r"$\leq$", "≥": r"$\geq$", "≈": r"$\approx$"}
    | {"→": r"$\rightarrow$", "∞": r"$\infty$", "²": "$^2$"}
)
# These become math symbols where they stand alone, and stay letters inside a Greek word.
_GREEK_SYMBOLS = {
    "Δ": "Delta",
    "α": "alpha",
    "ε": "epsilon",
    "κ": "kappa",
    "λ": "lambda",
    "ρ": "rho",
    "ω": "omega",
}
_SUPPORTED_NON_ASCII_CHARACTERS = "ßæÆøØœŒłŁı¡¿ªº£€"
_ACCENT_COMMANDS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0323\u0327",
        "`'^~=u.\"rHvdc",
        strict=True,
    )
)


@dataclass(frozen=True)
class _TableStyle:
    environment: str  # "table" spans one column of the page, and "table*" spans both
    font_size: int  # an absolute size, since `\small` differs between journals
    column_gap: int
    stacks_interval_bounds: bool = False  # whether an interval's upper bound is set above its lower bound

    @property
    def max_width(self) -> int:
        return _ENVIRONMENT_WIDTHS[self.environment]

    @property
    def wrap_width(self) -> float:
        return self.max_width * _WRAP_WIDTH_FRACTION

    @property
    def detail_font_size(self) -> int:
        return self.font_size - 2

    @property
    def line_height(self) -> float:
        return self.font_size + (2.5 if self.stacks_interval_bounds else 2)

    @property
    def constraints(self) -> LayoutConstraints:
        return LayoutConstraints(
            self.max_width,
            self.column_gap,
            self.estimate_cell_width,
            can_stack_numbers=False,
            allows_overflow=False,
        )

    def match_stacked_bounds(self, cell: Cell) -> re.Match[str] | None:
        """Return a match of the bounds of the cell's interval, if it has one and this style stacks them."""
        return _INTERVAL_PATTERN.fullmatch(cell.detail) if self.stacks_interval_bounds else None

    def estimate_cell_width(self, cell: Cell) -> float:
        text = cell.text if _has_hanging_mark(cell) else cell.text + cell.footnote_marks
        width = _estimate_text_width(text, self.font_size)
        if bounds := self.match_stacked_bounds(cell):
            width += max(_estimate_text_width(f" {bound}", self.font_size) for bound in bounds.groups())
        elif cell.detail:
            width += _estimate_text_width(f" {cell.detail}", self.detail_font_size)
        return width


# The styles are in order of preference.
_STYLES = (
    _TableStyle("table", 9, column_gap=10),
    _TableStyle("table", 8, column_gap=6),
    _TableStyle("table*", 9, column_gap=10),
    _TableStyle("table*", 8, column_gap=8),
    _TableStyle("table*", 8, column_gap=6, stacks_interval_bounds=True),
    _TableStyle("table*", 7, column_gap=6, stacks_interval_bounds=True),
)


@dataclass(frozen=True)
class _Fragment:
    """The LaTeX source of a row or a paragraph, with its estimated height."""

    source: str
    height: float


def render_latex_tables(tables: Sequence[Table], label_prefix: str = "") -> str:
    """Return the floats of `tables`, after the macro definitions that they need.

    `label_prefix` goes into each label, to distinguish these tables from others in the same document.
    """
    floats: list[str] = []
    used_labels: set[str] = set()
    for table in tables:
        if table.latex_omission_reason:
            warn_once(table.latex_omission_reason)
            continue
        table = prepare_table_for_paper(table).map_text(escape_newlines)
        label = _build_unique_label(table, label_prefix, used_labels)
        used_labels.add(label)
        floats += _render_best_layout(table, label)
    for index in range(_MAX_PENDING_FLOATS, len(floats), _MAX_PENDING_FLOATS):
        floats[index] = f"\\clearpage\n{floats[index]}"
    body = "\n\n".join(floats)

    preamble = [r"% Needs \usepackage{booktabs}. With graphicx, a table also shrinks to fit a narrower page."]
    if _INTERVAL_BOUNDS_MACRO in body:
        preamble.append(_INTERVAL_BOUNDS_MACRO_DEFINITION)
    if _UNICODE_TEXT_MACRO in body:
        preamble += [f"% {_UNICODE_TEXT_HINT}", _UNICODE_TEXT_MACRO_DEFINITION]
        warn_once(_UNICODE_TEXT_HINT)
    return "\n".join([*preamble, body])


def _build_unique_label(table: Table, label_prefix: str, used_labels: set[str]) -> str:
    # Counts are removed from the title, so that references stay valid when the data changes.
    subject = table.latex_label or re.sub(r"(?<= )[\d,]+(?= )", "", table.title)
    slugs = ["-".join(re.findall("[a-z0-9]+", text.lower())) for text in (label_prefix, subject)]
    base_label = ":".join(["tab", *filter(None, slugs)])
    label, suffix = base_label, 1
    while label in used_labels:
        suffix += 1
        label = f"{base_label}:{suffix}"
    return label


def _render_best_layout(table: Table, label: str) -> list[str]:
    """Return the floats of the first layout that needs one float, or else of the one that needs fewest."""
    candidates = []
    for style, column_groups in _generate_candidate_layouts(table):
        floats = list(_render_floats(table, style, column_groups, label))
        if len(floats) == 1:
            return floats
        candidates.append(floats)
    return min(candidates, key=len)


def _generate_candidate_layouts(table: Table) -> Iterator[tuple[_TableStyle, list[ColumnGroup]]]:
    """Yield the layouts in which at most the headings wrap, and then fallbacks that wrap or split more."""
    for style in _STYLES:
        column_groups = compute_table_layout(table, style.constraints)
        first_group = column_groups[0]
        # A table of one column fits at any compaction level, by wrapping at `max_width`.
        wraps_cells = (
            first_group.compaction_level > CompactionLevel.WRAP_HEADINGS
            or style.max_width in first_group.column_widths
        )
        if len(column_groups) == 1 and not wraps_cells:
            yield style, column_groups
    for style in _STYLES:
        if style.stacks_interval_bounds:
            constraints = replace(style.constraints, max_width=style.wrap_width)
            yield style, compute_table_layout(table, constraints)


def _render_floats(
    table: Table, style: _TableStyle, column_groups: Sequence[ColumnGroup], label: str
) -> Iterator[str]:
    """Yield a float for each page of each column group, and then any footnotes too long for a float."""
    caption, footnote_texts = _split_caption_and_footnotes(table)
    if any(style.match_stacked_bounds(cell) for row in table.cells for cell in row):
        caption += f" {_INTERVAL_BOUNDS_NOTE}"
    caption_line_count = math.ceil(_estimate_text_width(caption, _CAPTION_FONT_SIZE) / style.max_width) + 1
    available_height = _PAGE_HEIGHT - caption_line_count * _CAPTION_LINE_HEIGHT

    footnotes = [_render_footnote(text, style) for text in footnote_texts]
    are_footnotes_too_long = _sum_heights(footnotes) > available_height / 3
    float_footnotes = [] if are_footnotes_too_long else footnotes
    max_tabular_height = available_height - _sum_heights(float_footnotes)
    tabulars = [
        tabular
        for group in column_groups
        for tabular in _render_tabular_pages(table, group, style, max_tabular_height)
    ]

    yield _render_float(style, tabulars[0], float_footnotes, _render_paragraph(caption, style), label)
    continuation_caption = rf"Table~\ref{{{label}}}, continued."
    for part_number, tabular in enumerate(tabulars[1:], 2):
        yield _render_float(style, tabular, [], continuation_caption, f"{label}:part{part_number}")
    if are_footnotes_too_long and footnotes:
        yield _render_footnote_block(footnotes)


def _split_caption_and_footnotes(table: Table) -> tuple[str, list[str]]:
    """Return the caption and the footnotes.

    A note goes into the caption unless it starts with a footnote mark or would make the caption too long.
    """
    sentences, footnotes = [table.title], []
    for text in table.note_texts:
        if _FOOTNOTE_PATTERN.match(text) or len(" ".join([*sentences, text])) > _MAX_CAPTION_CHARACTERS:
            footnotes.append(text)
        else:
            sentences.append(text)
    caption = " ".join(text if text.endswith((".", "?")) else f"{text}." for text in sentences)
    return caption, footnotes


def _render_float(
    style: _TableStyle, tabular: str, footnotes: Sequence[_Fragment], caption: str, label: str
) -> str:
    font_command = _format_font_command(style.font_size, style.line_height)
    lines = [
        rf"\begin{{{style.environment}}}[tp]",
        r"\centering",
        rf"\setlength{{\tabcolsep}}{{{style.column_gap / 2:g}pt}}",
        rf"\def\tablebody{{{font_command}",
        tabular + "}",
        _FIT_TO_LINE_WIDTH,
    ]
    if footnotes:
        lines.append(r"\par\smallskip" + _render_footnote_block(footnotes))
    lines += [rf"\caption{{{caption}}}", rf"\label{{{label}}}", rf"\end{{{style.environment}}}"]
    return "\n".join(lines)


def _render_footnote(text: str, style: _TableStyle) -> _Fragment:
    line_count = math.ceil(_estimate_text_width(text, _NOTE_FONT_SIZE) / style.max_width)
    return _Fragment(_render_paragraph(text, style) + r"\par", line_count * (_NOTE_FONT_SIZE + 2))


def _render_footnote_block(footnotes: Sequence[_Fragment]) -> str:
    first_line = rf"{{{_format_font_command(_NOTE_FONT_SIZE)}\raggedright"
    return "\n".join([first_line, *(footnote.source for footnote in footnotes), "}"])


def _render_paragraph(text: str, style: _TableStyle) -> str:
    """Return `text` escaped, with optional line breaks in the long words that TeX could not wrap."""

    def measure_text(segment: str) -> float:
        return _estimate_text_width(segment, _CAPTION_FONT_SIZE)

    max_word_width = style.max_width * _MAX_WORD_WIDTH_FRACTION
    words = []
    for word in split_at_word_breaks(text):
        segments = wrap_text(word, measure_text, max_word_width, max_word_width)
        trailing_space = " " if word.endswith(" ") else ""
        words.append(_RAGGED_LINE_BREAK.join(map(_escape_latex, segments)) + trailing_space)
    return "".join(words)


def _render_tabular_pages(
    table: Table, group: ColumnGroup, style: _TableStyle, max_height: float
) -> Iterator[str]:
    """Yield a `tabular` for each page. Each repeats the header and the current section's heading."""
    header = _render_row(group, [column.heading for column in group.columns], style, "b")
    max_body_height = max_height - (header.height + 3 * _RULE_HEIGHT)
    pages: list[list[_Fragment]] = [[]]
    section_heading_rows: list[_Fragment] = []  # empty before the first section
    for row_index, cells in enumerate(zip(*(column.cells for column in group.columns), strict=True)):
        row = _render_row(group, cells, style, "t")
        fragments = [row]
        if row_index in table.section_headings:
            heading = table.section_headings[row_index]
            section_heading_rows = [_render_section_heading(heading, len(cells), style)]
            fragments = [_Fragment(r"\midrule", _RULE_HEIGHT), *section_heading_rows, row]
        if pages[-1] and _sum_heights([*pages[-1], *fragments]) > max_body_height:
            pages.append([])
        pages[-1] += fragments if pages[-1] else [*section_heading_rows, row]

    alignments = "".join("r" if column.is_numeric else "l" for column in group.columns)
    first_lines = [rf"\begin{{tabular}}{{@{{}}{alignments}@{{}}}}", r"\toprule", header.source, r"\midrule"]
    for page in pages:
        body_lines = [fragment.source for fragment in page]
        yield "\n".join([*first_lines, *body_lines, r"\bottomrule", r"\end{tabular}"])


def _render_section_heading(heading: str, column_count: int, style: _TableStyle) -> _Fragment:
    def measure_text(text: str) -> float:
        return style.estimate_cell_width(Cell(text, is_italic=True))

    line_texts = wrap_text(heading, measure_text, style.wrap_width, style.wrap_width)
    lines = [_render_cell(Cell(text, is_italic=True), style) for text in line_texts]
    source = rf"\multicolumn{{{column_count}}}{{@{{}}l@{{}}}}{{{_stack_lines(lines, 't', 'l')}}} \\"
    return _Fragment(source, len(lines) * style.line_height)


def _render_row(
    group: ColumnGroup, cells: Sequence[Cell], style: _TableStyle, vertical_alignment: str
) -> _Fragment:
    cell_sources, line_count = [], 1
    for column, width, cell in zip(group.columns, group.column_widths, cells, strict=True):
        lines = [_render_cell(line, style) for line in group.wrap_cell(cell, width) if str(line)]
        cell_sources.append(_stack_lines(lines, vertical_alignment, "r" if column.is_numeric else "l"))
        line_count = max(line_count, len(lines))
    return _Fragment(" & ".join(cell_sources) + r" \\", line_count * style.line_height)


def _stack_lines(lines: Sequence[str], vertical_alignment: str, horizontal_alignment: str) -> str:
    """Return the source of one cell with `lines`. The alignments are `tabular`'s: t or b, and l or r."""
    if len(lines) < 2:
        return "".join(lines)
    body = r"\\".join(lines)
    return (
        rf"\begin{{tabular}}[{vertical_alignment}]{{@{{}}{horizontal_alignment}@{{}}}}{body}\end{{tabular}}"
    )


def _render_cell(cell: Cell, style: _TableStyle) -> str:
    source = _escape_latex(cell.text)
    if cell.is_italic:
        source = rf"\textit{{{source}}}"
    if cell.is_bold:
        source = rf"\textbf{{{source}}}"
    if cell.footnote_marks:
        marks = rf"\textsuperscript{{{_escape_latex(cell.footnote_marks)}}}"
        source += rf"\rlap{{{marks}}}" if _has_hanging_mark(cell) else marks
    if bounds := style.match_stacked_bounds(cell):
        lower_bound, upper_bound = map(_escape_latex, bounds.groups())
        return rf"{source}\enspace{_INTERVAL_BOUNDS_MACRO}{{{lower_bound}}}{{{upper_bound}}}"
    if cell.detail:
        font_command = _format_font_command(style.detail_font_size)
        return rf"{source}\enspace{{{font_command} {_escape_latex(cell.detail.strip())}}}"
    return source


def _has_hanging_mark(cell: Cell) -> bool:
    """Return whether the footnote mark overhangs the number, which keeps a column's digits aligned."""
    return cell.value is not None and len(cell.footnote_marks) == 1


def _format_font_command(font_size: int, line_height: float | None = None) -> str:
    return rf"\fontsize{{{font_size}}}{{{line_height or font_size + 2:g}}}\selectfont"


def _sum_heights(fragments: Sequence[_Fragment]) -> float:
    return sum(fragment.height for fragment in fragments)


def _estimate_text_width(text: str, font_size: float) -> float:
    """Return a coarse width from the character count. Capitals and CJK characters count twice.

    The estimate only selects a layout; TeX measures the table itself.
    """
    capital_count = sum(map(str.isupper, text))
    return (cell_len(text) + capital_count) * _MEAN_CHARACTER_WIDTH_EMS * font_size


def _escape_latex(text: str) -> str:
    """Return the LaTeX source of `text`, with unsupported characters wrapped in `_UNICODE_TEXT_MACRO`."""
    sources = []
    for is_supported, graphemes in groupby(_split_graphemes(text), _is_supported_grapheme):
        span = "".join(graphemes)
        if is_supported:
            sources.append(_escape_supported_text(span))
        elif span in _GREEK_SYMBOLS:
            sources.append(f"$\\{_GREEK_SYMBOLS[span]}$")
        else:
            sources.append(f"{_UNICODE_TEXT_MACRO}{{{span}}}")
    return "".join(sources)


def _escape_supported_text(text: str) -> str:
    # A hyphen is too short for a minus sign, and TeX would join two hyphens into a dash.
    segments = re.split("-(?=-)", _MINUS_SIGN_PATTERN.sub("−", text))
    return "-{}".join("".join(map(_encode_grapheme, _split_graphemes(segment))) for segment in segments)


def _split_graphemes(text: str) -> list[str]:
    """Return the characters of `text`, each with its combining accents."""
    return re.findall(".[\u0300-\u036f]*", unicodedata.normalize("NFC", text), re.DOTALL)


def _is_supported_grapheme(grapheme: str) -> bool:
    return bool(_encode_grapheme(grapheme))


@lru_cache(maxsize=4096)
def _encode_grapheme(grapheme: str) -> str:
    """Return the LaTeX source of `grapheme`, or an empty string if pdflatex needs a package for it."""
    if grapheme in _CHARACTER_COMMANDS:
        return _CHARACTER_COMMANDS[grapheme]
    if grapheme.isascii() or grapheme in _SUPPORTED_NON_ASCII_CHARACTERS:
        return grapheme
    letter, *accents = list(unicodedata.normalize("NFD", grapheme))
    if not (letter.isascii() and letter.isalpha() and all(accent in _ACCENT_COMMANDS for accent in accents)):
        return ""
    if len(grapheme) == 1 and grapheme <= "ÿ":  # pdflatex reads Latin-1 letters directly
        return grapheme
    source = letter
    for accent in accents:
        source = f"\\{_ACCENT_COMMANDS[accent]}{{{source}}}"
    return source
