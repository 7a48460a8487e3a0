"""The text of table cells."""

import pytest

import harness
from harness.rendering.table import build_cost_cell, build_rate_cell
from tests.helpers import create_toy_benchmark, make_toy_labels, write_prediction_file


@pytest.mark.parametrize(
    ("dollars", "expected"), [(0, "$0.0000"), (0.00004, "<$0.0001"), (0.0001, "$0.0001")]
)
def test_nonzero_cost_is_not_rounded_to_zero(dollars, expected):
    assert build_cost_cell(dollars).text == expected


@pytest.mark.parametrize(("rate", "expected"), [(0, "0.0%"), (0.0004, "<0.1%"), (0.001, "0.1%")])
def test_nonzero_rate_is_not_rounded_to_zero(rate, expected):
    assert build_rate_cell(rate).text == expected


def test_seed_column_shows_seeds_verbatim(cli):
    for seed in (1, 2025):
        harness.train("majority", data=create_toy_benchmark(6), seed=seed)
    write_prediction_file("a.json", make_toy_labels(6))  # an external prediction file has no seed
    [table, *_] = harness.score(["runs", "a.json"], data="toy").tables
    assert sorted(str(row[table.header.index("Seed")]) for row in table.rows) == ["", "1", "2025"]
    assert "2,025" not in cli("runs").out
