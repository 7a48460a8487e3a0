"""Charts as PDF and PNG figures."""

import logging
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.text import Text

from harness.rendering.charts import (
    ChartPoint,
    DotChart,
    DotChartRow,
    Heatmap,
    HeatmapCell,
    HeatmapColumn,
    LineChart,
    LinePanel,
    LineSeries,
    ReferenceLine,
    build_linear_axis,
    build_log_axis,
)
from harness.rendering.plotting import (
    format_missing_font_hint,
    plot_chart,
    render_charts,
    save_figures,
    select_fonts,
)
from tests.rendering.pdf_text import extract_pdf_text, requires_pdftotext

GEEZ_NAME = "ሞዴል"
MODEL_NAMES = [f"_lab/model-{index}, " * (1 + index % 4) + "0-shot" for index in range(30)]


def build_dot_chart(names, panel_count=1):
    rows = [DotChartRow("Models", name, [ChartPoint(50, (40, 60))] * panel_count) for name in names]
    panel_titles = [f"task with a long name {index}" for index in range(panel_count)]
    return DotChart("Title", "Caption", build_linear_axis("F1", [40, 60]), panel_titles, rows)


def build_heatmap(names):
    cells = [HeatmapCell("1,234,567", 0.5)] * len(names)
    columns = [
        HeatmapColumn(task, label, cells) for task in ("tone", "size") for label in ("first", "second")
    ]
    return Heatmap("Title", "Caption", names, columns)


def build_line_chart(names):
    costs = np.geomspace(0.001, 50, len(names) - 1)
    point = ChartPoint(50, (40, 60))
    series = [LineSeries(legend_number, [(cost, point)]) for legend_number, cost in enumerate(costs, 1)]
    panel = LinePanel("task", build_linear_axis("F1", [40, 60]), series, [ReferenceLine(len(names), 55)])
    return LineChart(
        "Title", "Caption", build_log_axis("Cost", costs, tick_prefix="$"), [panel, panel], names
    )


@requires_pdftotext
def test_pdf_contains_long_and_non_latin_names_as_text(capsys):
    if select_fonts(GEEZ_NAME).missing_characters:
        pytest.skip("needs a font with Ge'ez")
    long_name = "a-model-of-a-long-name-" * 6 + "END"
    chart = build_dot_chart([long_name, GEEZ_NAME, "نموذج", "$x^$"])
    pdf_path, _ = save_figures({"names": chart}, Path())
    text = "".join(extract_pdf_text(pdf_path).split())
    assert long_name in text
    assert GEEZ_NAME in text
    assert "$x^$" in text
    assert set("نموذج") <= set(text)
    assert b"LastResort" not in pdf_path.read_bytes()
    assert not capsys.readouterr().err


def test_hint_names_the_missing_font():
    missing_characters = select_fonts(f"Latin, عربي and {GEEZ_NAME}", font_paths=[]).missing_characters
    assert set(missing_characters) == set(GEEZ_NAME)
    assert "Install Noto Sans Ethiopic " in format_missing_font_hint(missing_characters)


def test_missing_glyph_prints_one_hint_and_no_warning(capsys, monkeypatch):
    monkeypatch.setattr("matplotlib.font_manager.findSystemFonts", list)
    with warnings.catch_warnings(action="error"):
        render_charts({"scores": build_dot_chart(["侮辱"])})
    assert capsys.readouterr().err.count("Install Noto Sans CJK") == 1


@pytest.mark.parametrize(
    "chart",
    [build_dot_chart(MODEL_NAMES, panel_count=6), build_heatmap(MODEL_NAMES), build_line_chart(MODEL_NAMES)],
    ids=["dots", "heatmap", "lines"],
)
def test_labels_do_not_overlap(chart, monkeypatch):
    drawn_boxes = {}
    draw_text = Text.draw

    def record_box(text, renderer):
        draw_text(text, renderer)
        # A slanted label's bounding box is much larger than its glyphs.
        if text.get_visible() and text.get_text() and text.get_rotation() in (0, 90):
            drawn_boxes[text] = text.get_window_extent(renderer)

    monkeypatch.setattr(Text, "draw", record_box)
    render_charts({"chart": chart})
    # The PNG is drawn last, so every box is in its pixels.
    assert len(drawn_boxes) > len(MODEL_NAMES)
    overlapping = [
        (first.get_text(), second.get_text())
        for first, second in combinations(drawn_boxes, 2)
        if drawn_boxes[first].overlaps(drawn_boxes[second])
    ]
    assert overlapping == []


def test_legend_gives_each_system_a_distinct_style():
    [legend] = plot_chart(build_line_chart(MODEL_NAMES)).legends
    styles = {(line.get_color(), line.get_marker()) for line in legend.get_lines()}
    assert len(styles) == len(MODEL_NAMES)


def test_concurrent_rendering_gives_the_same_bytes():
    charts = {"scores": build_dot_chart(["$x^$"])}
    with ThreadPoolExecutor(2) as executor:
        rendered = list(executor.map(render_charts, [charts] * 3))
    assert rendered == [render_charts(charts)] * 3


def test_concurrent_rendering_restores_rc_params_and_log_levels(caplog):
    logger_names = ["matplotlib", "matplotlib.font_manager", "fontTools"]
    for name in logger_names:
        caplog.set_level(logging.WARNING, name)
    with matplotlib.rc_context({"font.size": 13}), ThreadPoolExecutor(2) as executor:
        expected_rc_params = matplotlib.rcParams.copy()
        list(executor.map(render_charts, [{"scores": build_dot_chart(["model"])}] * 2))
        assert matplotlib.rcParams.copy() == expected_rc_params
    assert [logging.getLogger(name).level for name in logger_names] == [logging.WARNING] * 3
