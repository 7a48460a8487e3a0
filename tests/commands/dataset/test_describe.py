"""`harness data`."""

import pytest

from tests.helpers import create_toy_benchmark, make_comment_rows, write_csv


@pytest.fixture(autouse=True)
def benchmark_with_conflict(isolated_environment):
    """Write a benchmark whose validation split repeats one test text with another label."""
    conflicting_row = make_comment_rows(1)[0] | {"id": "x", "label": "kind"}
    write_csv(create_toy_benchmark() / "validation.csv", [*make_comment_rows(19, 500), conflicting_row])


def read_table_rows(cli):
    """Return the whitespace-separated tokens of each row of the table, by the row's name."""
    return {line.split("  ")[0]: line.split() for line in cli("data --data toy").out.splitlines()}


def test_total_column_sums_splits(cli):
    rows = read_table_rows(cli)
    assert rows["rows"][1:] == ["40", "20", "30", "90"]
    assert rows["latin"][-2:] == ["46", "51.1%"]


def test_total_column_counts_duplicates_across_splits(cli):
    rows = read_table_rows(cli)
    assert rows["duplicate texts"][-4:] == ["0", "0", "0", "1"]
    assert rows["texts with conflicting labels"][-4:] == ["0", "0", "0", "1"]


def test_json_has_slice_counts_per_split(cli):
    assert [record["slices"]["script"]["geez"] for record in cli.json("data --data toy")] == [20, 9, 15]
