"""Loading of runs and external prediction files from directories."""

from pathlib import Path

import pytest

from tests.helpers import create_toy_benchmark, make_comment_rows, write_csv


@pytest.fixture(autouse=True)
def prediction_directory(isolated_environment):
    create_toy_benchmark(60)
    write_predictions("all/standard.csv", "prediction")


def write_predictions(path, column):
    write_csv(path, [{"text": row["text"], column: row["label"]} for row in make_comment_rows(60)])


def test_file_without_prediction_column_is_skipped_with_warning(cli):
    write_predictions("all/other.csv", "Label")
    assert "Skipped 1 files" in cli("leaderboard all --data toy").err


def test_prediction_column_option_adds_to_conventional_names(cli):
    write_predictions("all/other.csv", "Label")
    rows = cli.json("leaderboard all --data toy --prediction-column label")
    assert [row["score"] for row in rows] == [1, 1]


def test_cache_and_excel_lock_files_are_ignored(cli, server):
    cli("run --model gpt-4o --data toy")
    Path("all/~$p.xlsx").write_bytes(b"\x04name")
    assert len(cli.json("leaderboard all", *Path("runs").glob("[!.]*"))) == 2
