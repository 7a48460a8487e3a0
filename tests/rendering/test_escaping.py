"""Every output format escapes the text of users and models."""

import csv
import io
import re
import zipfile

import pytest
from markdown_it import MarkdownIt

import harness
from tests.helpers import create_toy_benchmark, make_comment_rows, write_csv, write_prediction_file

UNSAFE_TEXT = "=1+1 <script>alert(1)</script> [bold]x[/bold] \x1b[31m a|b _c_ 5% $x$ \\input{x} &amp; #"
DISPLAYED_TEXT = UNSAFE_TEXT.replace("\x1b", "\\x1b")


@pytest.fixture
def source_arguments():
    create_toy_benchmark(6)
    rows = [row | {"text": UNSAFE_TEXT, "script": UNSAFE_TEXT} for row in make_comment_rows(6)]
    write_csv("toy/test.csv", rows)
    write_prediction_file("a.json", [UNSAFE_TEXT[:59]] * 6, model_name=UNSAFE_TEXT, prompt_type="zero_shot")
    write_prediction_file("b.json", ["rude"] * 6, model_name="[b]", prompt_type="zero_shot")
    return "a.json b.json --data toy"


@pytest.fixture
def results(source_arguments):
    return harness.leaderboard(["a.json", "b.json"], data="toy")


@pytest.mark.parametrize("command", ["leaderboard", "score --by script", "audit", "compare"])
def test_unsafe_text_is_escaped_in_every_format(cli, source_arguments, command):
    outputs = {
        output_format: cli(f"{command} {source_arguments} --format {output_format}").out
        for output_format in ("table", "markdown", "latex", "csv", "json")
    }
    assert not any("\x1b" in text for text in outputs.values())
    assert DISPLAYED_TEXT in outputs["table"]
    html = MarkdownIt("commonmark").enable("table").render(outputs["markdown"])
    assert DISPLAYED_TEXT.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;") in html
    assert not any(cell.startswith("=") for row in csv.reader(io.StringIO(outputs["csv"])) for cell in row)
    assert "\\input" not in outputs["latex"]


def test_styled_output_has_no_ansi_codes_from_the_data(results):
    text = results.render(styled=True)
    assert "\x1b[1" in text
    assert "\x1b[31m" not in text
    assert "[b]" in text


def test_notebook_output_escapes_html(results):
    assert "<script>" not in results._repr_html_()


def test_workbook_contains_no_formula(cli, source_arguments):
    cli(f"audit {source_arguments} --export invalid.xlsx")
    sheet_xml = zipfile.ZipFile("invalid.xlsx").read("xl/worksheets/sheet1.xml").decode()
    assert "=1+1" in sheet_xml
    assert "<f>" not in sheet_xml


def test_model_name_cannot_escape_the_runs_directory(cli, server):
    command = f"run --data {create_toy_benchmark(1)} --base-url {server.url}/v1 --model"
    [record] = cli.json(command, "../..\\" + UNSAFE_TEXT)
    assert re.fullmatch(r"runs/[\w.+-]+", record["path"])
