from pathlib import Path

import pytest

from tests.helpers import create_toy_benchmark, make_comment_rows, write_csv


@pytest.mark.parametrize("command", ["leaderboard", "report"])
def test_output_does_not_overwrite_a_data_file(cli, command):
    original_bytes = write_csv("mine.csv", make_comment_rows(30)).read_bytes()
    cli(f"train --model majority --data {create_toy_benchmark()}")
    assert "mine.csv" in cli.error(f"{command} --output mine.csv")
    assert Path("mine.csv").read_bytes() == original_bytes
