"""The layout of tables in a narrow terminal."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

import harness
from harness.rendering.table import Cell, Table, build_percent_cell
from harness.rendering.terminal import render_terminal_table
from tests.helpers import create_toy_benchmark, make_toy_labels, write_prediction_file

LONG_NAME = "meta-llama/Meta-Llama-3.1-405B-Instruct-Turbo-FP8-dynamic"
WORDS = st.sampled_from(
    ["a", "none", "title+description", "ጸርፊ", "욕설댓글입니다", "😡😡", "e\u0301", LONG_NAME]
)
TEXTS = st.lists(WORDS, max_size=4).map(" ".join)
NUMERIC_CELLS = st.builds(
    Cell,
    st.sampled_from(["7", "89.38", "1,234,567", "0.7/–/–"]),
    st.sampled_from(["", "[-87.1, 91.4]"]),
    st.just(1.0),
    footnote_marks=st.sampled_from(["", "†", "§†"]),
)


@st.composite
def generate_tables(draw):
    column_strategies = draw(st.lists(st.sampled_from([TEXTS, NUMERIC_CELLS]), min_size=1, max_size=12))
    rows = draw(st.lists(st.tuples(*column_strategies), max_size=3))
    return Table(draw(TEXTS), [draw(TEXTS) for _ in column_strategies], rows, [draw(TEXTS)], {0: draw(TEXTS)})


def count_words(text):
    return Counter(word.rstrip(",") for word in text.split() if "─" not in word)


@pytest.fixture
def leaderboard_command():
    write_prediction_file("a.json", make_toy_labels(30, [1]), model_name=LONG_NAME)
    return f"leaderboard a.json --data {create_toy_benchmark()}"


@given(generate_tables(), st.integers(64, 120))
def test_table_fits_the_width_without_splitting_words(table, width):
    text = render_terminal_table(table, width=width)
    assert max(map(cell_len, text.split("\n"))) <= width
    assert not count_words(render_terminal_table(table)) - count_words(text)


def test_scores_stay_aligned_below_an_overflowing_name():
    scores = [build_percent_cell(0.5, (0.25, 0.75))] * 3
    table = Table("T", ["Model", "first", "second", "third"], [[LONG_NAME, *scores], ["b", *scores]])
    _, header_line, _, name_line, score_line, *_ = render_terminal_table(table, width=80).splitlines()
    assert name_line == LONG_NAME
    assert score_line.count("50.00") == 3
    assert len(score_line) == len(header_line)


def test_wide_table_splits_between_blocks_of_related_columns():
    header = ["Context", *(name for task in "abcdef" for name in (f"task_{task}", "difference", "p"))]
    text = render_terminal_table(Table("T", header, [["title", *[build_percent_cell(0.5)] * 18]]), width=80)
    group_headers = [line.split() for line in text.splitlines() if line.startswith("Context")]
    assert len(group_headers) == text.count("title") > 1
    assert [name for group_header in group_headers for name in group_header[1:]] == header[1:]
    assert all(group_header[-1] == "p" for group_header in group_headers)


@pytest.mark.parametrize("text", ["这是一条没有空格的评论" * 12, "x" * 200, "benchmark:tiald|" * 12])
def test_text_without_spaces_wraps_without_loss(text):
    lines = render_terminal_table(Table("", ["Text"], [[text]]), width=80).splitlines()
    assert max(map(cell_len, lines)) <= 80
    assert "".join("".join(lines[3:]).split()) == text


def test_redirected_output_has_one_line_per_row(cli, leaderboard_command):
    [line] = [line for line in cli(leaderboard_command).out.splitlines() if LONG_NAME in line]
    assert "96.34 [" in line
    assert line.endswith("0.0%")


def test_columns_variable_limits_the_width(cli, leaderboard_command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for text in (cli(leaderboard_command).out, repr(harness.leaderboard("a.json", data="toy"))):
        assert max(map(len, text.splitlines())) <= 80
        assert LONG_NAME in text
