"""The conversion of `Results` to flat records and to files."""

import csv
import io
from pathlib import Path

import pytest

import harness
from harness.core.errors import InputError
from tests.helpers import (
    create_toy_benchmark,
    make_comment_rows,
    make_toy_labels,
    write_csv,
    write_prediction_file,
)


def test_slice_named_like_a_reserved_key_is_flattened(cli):
    create_toy_benchmark(6)
    rows = [row | {"script": ["ci", "settings"][index % 2]} for index, row in enumerate(make_comment_rows(6))]
    write_csv("toy/test.csv", rows)
    write_prediction_file("a.json", make_toy_labels(6))
    [record] = csv.DictReader(io.StringIO(cli("audit a.json --data toy --format csv").out))
    assert record["by_slice.script.ci.n"] == record["by_slice.script.settings.n"] == "3"


@pytest.mark.parametrize("file_name", ["p.html", "p.md", "p.tex"])
def test_results_without_tables_reject_markup_formats(file_name):
    results = harness.prompt(data=create_toy_benchmark(6))
    with pytest.raises(InputError, match="no table"):
        results.write(file_name)
    assert not Path(file_name).exists()


def test_results_without_tables_are_written_as_text():
    harness.prompt(data=create_toy_benchmark(6)).write("p.txt")
    assert "rude" in Path("p.txt").read_text(encoding="utf-8")
