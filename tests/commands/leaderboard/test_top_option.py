"""`harness leaderboard --top`."""

import pytest

from tests.helpers import create_toy_benchmark, make_toy_labels, read_csv, write_prediction_file

LEADERBOARD = "leaderboard external --data toy"


@pytest.fixture
def external_predictions():
    """Write four prediction files, which rank in the order b, c, d, a."""
    create_toy_benchmark()
    systems = [("a", 12, "zero_shot"), ("b", 2, "few_shot"), ("c", 7, "zero_shot"), ("d", 9, "")]
    for name, error_count, prompt_type in systems:
        labels = make_toy_labels(30, range(error_count))
        write_prediction_file(f"external/{name}.json", labels, prompt_type=prompt_type)


def test_top_keeps_statistics_of_full_leaderboard(cli, external_predictions):
    record_by_model = {record["model"]: record for record in cli.json(LEADERBOARD)}
    expected_records = [record_by_model[model] | {"ranked_among": 4} for model in ("c", "b")]
    assert cli.json(f"{LEADERBOARD} --top 2") == expected_records


def test_top_applies_to_slice_table(cli, external_predictions):
    stdout = cli(f"{LEADERBOARD} --top 2 --by script").out
    assert stdout.count("the best 2 of 4 systems") == 2
    assert "\na" not in stdout
    assert "\nc" in stdout


def test_top_applies_to_csv_output(cli, external_predictions):
    cli(f"{LEADERBOARD} --top 1 --by script --output t.csv")
    assert [(row["model"], row["slice"]) for row in read_csv("t.csv")] == [("b", "geez"), ("b", "latin")]


def test_top_equal_to_system_count_has_no_effect(cli, external_predictions):
    assert cli(f"{LEADERBOARD} --top 4").out == cli(LEADERBOARD).out


def test_top_zero_is_rejected(cli, external_predictions):
    assert "from 1 up" in cli.error(f"{LEADERBOARD} --top 0")


def test_top_applies_to_published_scores(cli):
    assert {record["score"] for record in cli.json("leaderboard --published --top 2")} == {0.6523, 0.6481}
