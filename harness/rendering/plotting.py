"""Plots charts with matplotlib as PDF and PNG files, with fallback fonts for scripts that its default lacks.

The figures have no visible titles, since a paper's captions provide them.
"""

import logging
import textwrap
import threading
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from io import BytesIO
from itertools import groupby
from pathlib import Path
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import font_manager, get_data_path
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.text import Annotation
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from harness.core.array_types import FloatArray
from harness.core.console import escape_control_characters, log_info
from harness.core.files import write_atomically
from harness.rendering.charts import (
    Chart,
    ChartAxis,
    ChartPoint,
    DotChart,
    Heatmap,
    HeatmapColumn,
    LineChart,
    LinePanel,
)

# The Okabe-Ito palette, which is colour-blind safe. The report's CSS has the same colours.
_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "os^Dv<>"  # 7 markers and 6 colours give 42 distinct series
_MUTED_COLOR = "0.35"
_RC_PARAMS: dict[str, Any] = {
    "font.size": 8,
    "text.parse_math": False,  # names can contain dollar signs
    "text.hinting": "none",
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "axes.titlesize": 9,
    "axes.linewidth": 0.6,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "grid.color": "0.9",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1,
    "legend.frameon": False,
    "savefig.bbox": "tight",
}
_MATPLOTLIB_LOCK = threading.Lock()  # its rcParams, loggers and font cache are process-wide

_PNG_DPI = 200
_MAX_PNG_PIXELS = 16_000  # per side
_MAX_LABEL_CHARACTERS = 60  # per line

# Lengths are in inches.
_LINE_HEIGHT = 0.15
_TITLE_CHARACTERS_PER_INCH = 14
_LINE_PANEL_WIDTH, _LINE_PANEL_HEIGHT = 2.9, 2.1
_MAX_LABEL_SPACE = 20  # around the axes, before the labels are measured

_DEFAULT_FAMILY = "DejaVu Sans"
_DEFAULT_FONT_PATH = Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")
# Matplotlib's placeholder boxes. Unless this family is listed, it warns of each character that needs one.
_PLACEHOLDER_FAMILY = "Last Resort High-Efficiency"
_EAST_ASIAN_SCRIPTS = ("CJK", "HANGUL", "HIRAGANA", "KATAKANA", "IDEOGRAPHIC", "FULLWIDTH")


def save_figures(charts: Mapping[str, Chart], output_directory: Path) -> list[Path]:
    """Write a PDF and a PNG of each chart, and return their paths. `charts` is keyed by file stem."""
    paths = []
    for stem, chart_files in render_charts(charts).items():
        for extension, content in chart_files.items():
            path = output_directory / f"{stem}.{extension}"
            with write_atomically(path) as temporary_path:
                temporary_path.write_bytes(content)
            paths.append(path)
    return paths


def render_charts(charts: Mapping[str, Chart]) -> dict[str, dict[str, bytes]]:
    """Return each chart's file contents by extension. They hold no date or version, so are reproducible."""
    with _MATPLOTLIB_LOCK, _suppress_font_logs():
        fonts = select_fonts(repr(charts))  # the repr contains every label
        if fonts.missing_characters:
            log_info(format_missing_font_hint(fonts.missing_characters))
        # "default" overrides the user's matplotlibrc, which would change the bytes.
        with matplotlib.style.context(["default", _RC_PARAMS, {"font.family": fonts.families}]):
            return {stem: _render_chart(chart) for stem, chart in charts.items()}


@contextmanager
def _suppress_font_logs() -> Iterator[None]:
    """Hide the warnings about a fallback font's weights and tables, which a user cannot act on."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ["matplotlib.font_manager", "fontTools"]):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _render_chart(chart: Chart) -> dict[str, bytes]:
    figure = plot_chart(chart)
    pdf, png = BytesIO(), BytesIO()
    metadata = {
        "Title": escape_control_characters(chart.title),
        "CreationDate": None,
        "Creator": None,
        "Producer": None,
    }
    figure.savefig(pdf, format="pdf", metadata=metadata)
    dpi = min(_PNG_DPI, _MAX_PNG_PIXELS / max(figure.get_size_inches()))
    figure.savefig(png, format="png", dpi=dpi, metadata={"Software": None})
    return {"pdf": pdf.getvalue(), "png": png.getvalue()}


def plot_chart(chart: Chart) -> Figure:
    """Return the chart's figure, which needs a tight bounding box to include its legend and caption."""
    match chart:
        case DotChart():
            figure = _plot_dot_chart(chart)
        case Heatmap():
            figure = _plot_heatmap(chart)
        case LineChart():
            figure = _plot_line_chart(chart)
    caption = _wrap_label(chart.caption, max(40, int(18 * figure.get_figwidth())))
    anchor = figure.legends[0] if figure.legends else figure.transFigure
    offset_points = (0, -4)
    figure.add_artist(
        Annotation(
            caption, (0, 0), offset_points, anchor, "offset points", va="top", color=_MUTED_COLOR, size=7
        )
    )
    return figure


def _apply_layout(figure: Figure, total_axes_width: float, axes_height: float) -> None:
    """Resize `figure` so that its row of axes has the given size in inches, however long the labels are."""
    layout_engine = ConstrainedLayoutEngine(w_pad=0.06, wspace=0, hspace=0)
    figure.set_size_inches(total_axes_width + _MAX_LABEL_SPACE, axes_height + _MAX_LABEL_SPACE)
    for _ in range(2):  # the tick labels depend on the size, so the first pass is approximate
        layout_engine.execute(figure)
        boxes = [axes.get_position() for axes in figure.axes]
        label_width = figure.get_figwidth() * (1 - sum(box.width for box in boxes))
        label_height = figure.get_figheight() * (1 - boxes[0].height)
        figure.set_size_inches(total_axes_width + label_width, axes_height + label_height)
    layout_engine.execute(figure)


def _wrap_label(text: str, max_characters: int = _MAX_LABEL_CHARACTERS) -> str:
    return "\n".join(
        textwrap.fill(line, max_characters) for line in escape_control_characters(text).splitlines()
    )


def _set_panel_title(axes: Axes, title: str, panel_width: float) -> None:
    axes.set_title(_wrap_label(title, int(_TITLE_CHARACTERS_PER_INCH * panel_width)))


def _get_color(index: int) -> str:
    return _COLORS[index % len(_COLORS)]


def _set_row_labels(axes: Axes, names: Sequence[str], padding: float | FloatArray) -> FloatArray:
    """Label the y axis from top to bottom, and return the rows' edges, in inches from the top.

    A row is as high as its wrapped name plus `padding`, which is one length or one per row.
    """
    labels = [_wrap_label(name) for name in names]
    heights = _LINE_HEIGHT * np.array([label.count("\n") + 1 for label in labels]) + padding
    edges: FloatArray = np.concatenate([[0], heights.cumsum()])
    axes.set_yticks(_compute_midpoints(edges), labels)
    axes.set_ylim(edges[-1], 0)
    return edges


def _compute_midpoints(edges: FloatArray) -> FloatArray:
    return (edges[:-1] + edges[1:]) / 2


def _plot_dot_chart(chart: DotChart) -> Figure:
    figure = Figure()
    panel_count = len(chart.panel_titles)
    panel_width = min(2.75, max(1.1, 4.4 / panel_count))
    panel_axes = figure.subplots(1, panel_count, sharex=True, sharey=True, squeeze=False)[0]

    # Each group's heading is a row without dots.
    names: list[str] = []
    heading_indices = []
    for heading, rows in chart.groups.items():
        heading_indices.append(len(names))
        names += [heading, *(row.name for row in rows)]
    padding = np.zeros(len(names))
    padding[heading_indices] = _LINE_HEIGHT / 2
    edges = _set_row_labels(panel_axes[0], names, padding)
    y_positions = _compute_midpoints(edges)
    tick_labels = panel_axes[0].get_yticklabels()

    for group_index, rows in enumerate(chart.groups.values()):
        heading_index, color = heading_indices[group_index], _get_color(group_index)
        tick_labels[heading_index].set(color=color, size=9)
        group_positions = y_positions[heading_index + 1 :][: len(rows)]
        for panel_index, axes in enumerate(panel_axes):
            _plot_dots(axes, [row.points[panel_index] for row in rows], group_positions, color)

    for axes, title in zip(panel_axes, chart.panel_titles, strict=True):
        _set_panel_title(axes, title, panel_width)
        axes.xaxis.set_major_locator(MaxNLocator(4 if panel_width < 1.5 else 6, steps=[1, 2, 2.5, 5, 10]))
        axes.margins(x=0.08)
        axes.tick_params(axis="x", labelsize=7)
        axes.tick_params(axis="y", length=0)
        axes.grid()
        if chart.has_zero_line:
            axes.axvline(0, color=_MUTED_COLOR, linewidth=0.7)
        axes.set_xlabel(_wrap_label(chart.axis.title, int(17 * panel_width)))
    _apply_layout(figure, panel_count * panel_width, edges[-1])
    return figure


def _plot_dots(axes: Axes, points: Sequence[ChartPoint | None], y_positions: FloatArray, color: str) -> None:
    for point, y in zip(points, y_positions, strict=True):
        if point is None:
            continue
        if point.interval:
            axes.plot(point.interval, [y, y], color=color)
        fill_color = color if point.is_filled else "white"
        axes.plot(point.value, y, marker="o", markersize=3.5, color=color, markerfacecolor=fill_color)


def _plot_heatmap(chart: Heatmap) -> Figure:
    figure = Figure()
    groups = [
        (title, list(columns)) for title, columns in groupby(chart.columns, lambda column: column.group)
    ]
    column_counts = [len(columns) for _, columns in groups]
    panel_axes = figure.subplots(1, len(groups), sharey=True, squeeze=False, width_ratios=column_counts)[0]
    max_digits = max((len(cell.text) for column in chart.columns for cell in column.cells if cell), default=0)
    cell_width = max(0.42, 0.07 * max_digits)
    # With few rows, the cells are nearly square.
    row_padding = 0.2 if len(chart.row_labels) <= 8 else 0.01
    edges = _set_row_labels(panel_axes[0], chart.row_labels, row_padding)
    for axes, (title, columns) in zip(panel_axes, groups, strict=True):
        _set_panel_title(axes, title, cell_width * len(columns))
        _plot_heatmap_cells(axes, columns, edges)
    _apply_layout(figure, cell_width * len(chart.columns), edges[-1])
    return figure


def _plot_heatmap_cells(axes: Axes, columns: Sequence[HeatmapColumn], y_edges: FloatArray) -> None:
    x_edges = np.arange(len(columns) + 1) - 0.5
    intensities = np.array(
        [[cell.intensity if cell else np.nan for cell in column.cells] for column in columns]
    )
    axes.pcolormesh(x_edges, y_edges, intensities.T, cmap="Blues", vmin=0, vmax=1.1, edgecolors="white")
    for x, column in enumerate(columns):
        for y, cell in zip(_compute_midpoints(y_edges), column.cells, strict=True):
            if cell:
                color = "white" if cell.intensity > 0.7 else "black"
                axes.text(x, y, cell.text, color=color, size=7, ha="center", va="center", in_layout=False)
    labels = [escape_control_characters(column.name) for column in columns]
    axes.set_xticks(range(len(columns)), labels, rotation=40, rotation_mode="xtick")
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def _plot_line_chart(chart: LineChart) -> Figure:
    figure = Figure()
    panel_count = len(chart.panels)
    shares_y_axis = len({panel.y_axis for panel in chart.panels}) == 1
    panel_axes = figure.subplots(1, panel_count, sharex=True, sharey=shares_y_axis, squeeze=False)[0]
    legend_lines: dict[int, Line2D] = {}
    for axes, panel in zip(panel_axes, chart.panels, strict=True):
        _configure_x_axis(axes, chart.x_axis)
        legend_lines |= _plot_line_panel(axes, panel)
        if shares_y_axis:
            axes.label_outer()
    legend_numbers = sorted(legend_lines)
    labels = [_wrap_label(chart.legend[number - 1]) for number in legend_numbers]
    handles = [legend_lines[number] for number in legend_numbers]
    figure.legend(handles, labels, loc="upper left", bbox_to_anchor=(0, 0), bbox_transform=figure.transFigure)
    _apply_layout(figure, panel_count * _LINE_PANEL_WIDTH, _LINE_PANEL_HEIGHT)
    return figure


def _configure_x_axis(axes: Axes, axis: ChartAxis) -> None:
    axes.set_xlabel(axis.title)
    if axis.is_logarithmic:
        axes.set_xscale("log")
        spans_many_decades = axis.ticks[-1] / axis.ticks[0] > 100
        axes.xaxis.set_major_locator(LogLocator(subs=[1] if spans_many_decades else [1, 2, 5]))
        axes.xaxis.set_major_formatter(axis.tick_prefix + "{x:,.10g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
    else:
        is_integer = all(tick.is_integer() for tick in axis.ticks)
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=is_integer, min_n_ticks=1))


def _plot_line_panel(axes: Axes, panel: LinePanel) -> dict[int, Line2D]:
    """Plot the panel's series and reference lines, and return their legend handles by legend number."""
    lines = {}
    for series in panel.series:
        style = _get_series_style(series.legend_number)
        for x, point in series.points:
            if point.interval:
                axes.plot([x, x], point.interval, color=style["color"], linewidth=0.7)
        x_values = [x for x, _ in series.points]
        y_values = [point.value for _, point in series.points]
        linestyle = "solid" if len(series.points) > 1 else "none"
        [lines[series.legend_number]] = axes.plot(x_values, y_values, linestyle=linestyle, **style)
    for reference_line in panel.reference_lines:
        style = _get_series_style(reference_line.legend_number)
        line = axes.axhline(reference_line.value, linestyle="dashed", clip_on=False, **style)
        lines[reference_line.legend_number] = line
    _set_panel_title(axes, panel.title, _LINE_PANEL_WIDTH)
    axes.set_ylabel(panel.y_axis.title)
    axes.grid()
    return lines


def _get_series_style(legend_number: int) -> dict[str, Any]:
    """Return the series' `Line2D` properties. Markers are hollow, so that coincident points all show."""
    index = legend_number - 1
    marker = _MARKERS[index % len(_MARKERS)]
    return {"color": _get_color(index), "marker": marker, "markersize": 4.5, "markerfacecolor": "none"}


@dataclass(frozen=True)
class FontSelection:
    families: list[str]  # for each character, matplotlib uses the first family that has a glyph
    missing_characters: str  # those that no installed font has


def select_fonts(text: str, font_paths: Iterable[str] | None = None) -> FontSelection:
    """Return the font families that cover `text`, and register them with matplotlib.

    `font_paths` are the candidate font files, by default the system's.
    """
    families = [_DEFAULT_FAMILY]
    characters = {character for character in text if character.isprintable()}
    missing = _find_missing_characters(FT2Font(str(_DEFAULT_FONT_PATH)), characters)
    if missing and font_paths is None:
        # Matplotlib's cached font list lacks any font that was installed after it was built.
        font_paths = font_manager.findSystemFonts()
    for font_path in sorted(font_paths or (), key=_get_font_priority):
        if not missing:
            break
        try:
            font = FT2Font(font_path)
        except OSError, RuntimeError:  # unreadable, or not a font
            continue
        still_missing = _find_missing_characters(font, missing)
        if still_missing != missing and font.scalable and "Last Resort" not in font.family_name:
            font_manager.fontManager.addfont(font_path)
            families.append(font.family_name)
            missing = still_missing
    return FontSelection([*families, _PLACEHOLDER_FAMILY], "".join(sorted(missing)))


def format_missing_font_hint(missing_characters: str) -> str:
    """Return a message that names the fonts to install for `missing_characters`."""
    font_names = " and ".join(dict.fromkeys(map(_suggest_font, missing_characters)))
    return (
        f"No installed font has {missing_characters[:10]!r}, so the figures show boxes there. "
        f"Install {font_names} (from fonts.google.com/noto, or the package fonts-noto), "
        "and run the command again."
    )


def _find_missing_characters(font: FT2Font, characters: set[str]) -> set[str]:
    return {character for character in characters if not font.get_char_index(ord(character))}


def _get_font_priority(font_path: str) -> tuple[bool, bool, str]:
    """Return a sort key that puts regular sans-serif faces first, whatever directory they are in."""
    file_name = Path(font_path).name
    return "Regular" not in file_name, not file_name.startswith("NotoSans"), file_name


def _suggest_font(character: str) -> str:
    """Return the Noto font for the script that starts the Unicode name, as in ETHIOPIC SYLLABLE SA."""
    script = unicodedata.name(character, "").partition(" ")[0]
    if script in _EAST_ASIAN_SCRIPTS:
        return "Noto Sans CJK"
    if script and unicodedata.category(character)[0] in "LMNP":
        return f"Noto Sans {script.capitalize()}"
    return "Noto Emoji"
