"""The key by which texts are compared, and the reversible escaping of formulas."""

import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.core.formula_escaping import escape_formula, unescape_formula
from harness.core.text_normalization import compute_deduplication_key
from harness.data.readers import open_table
from harness.rendering.writers import write_table
from tests.helpers import write_csv

CELLS = ["@user olá", "'@user", "''=1", "'tis", "-1", "'-1", "- no", " =1", "\tx", "'", "+a\r\nb"]


@pytest.mark.parametrize("text", ["@user à São João", "ế" * 500, "한국어" * 200, "- ΐ"])
def test_key_ignores_case_whitespace_composition_and_escaping(text):
    variants = [unicodedata.normalize("NFD", text), escape_formula(text), f"  {text.upper().lower()}\n"]
    keys = {compute_deduplication_key(variant) for variant in variants}
    assert keys == {compute_deduplication_key(text)}


def test_key_distinguishes_accents():
    assert len({compute_deduplication_key(text) for text in ("avó", "avô", "avo")}) == 3


def test_key_of_a_million_combining_marks_keeps_them_all():
    assert len(compute_deduplication_key("\u0301\u0316" * 500_000)) == 1_000_000


@given(st.text("'=+-@ \t\r1.a"))
def test_unescaping_inverts_escaping(cell):
    assert unescape_formula(escape_formula(cell)) == cell


@pytest.mark.parametrize("suffix", [".csv", ".tsv"])
@pytest.mark.parametrize(
    "added_columns",
    [
        ["tone_prediction", "tone_cause"],
        ["description", "description_cause"],
        ["sheet_key", "sheet_draw"],
        ["votes", "decision"],
    ],
)
def test_reading_harness_output_gives_the_original_cells(suffix, added_columns):
    path, header = Path(f"output{suffix}"), ["text", "@handle", *added_columns]
    rows = [[cell, cell, "a", ""] for cell in CELLS]
    write_table(path, header, rows)
    table = open_table(path, ["text"])
    assert (table.header, list(table.read_rows())) == (header, rows)


def test_reading_another_file_keeps_its_apostrophes():
    path = write_csv("mine.csv", [{"text": cell, "cause": "a"} for cell in CELLS])
    assert open_table(path, ["text"]).read_columns(["text"])["text"] == CELLS
