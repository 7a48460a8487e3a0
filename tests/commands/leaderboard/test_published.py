"""`harness leaderboard --published`, compared with the table of the TiALD paper."""

import json

import pytest

import harness
from tests.helpers import read_csv

PUBLISHED_MODEL_NAMES = {
    "gpt_4o": "gpt-4o",
    "sonnet": "claude sonnet 3.7",
    "gemma": "gemma-3 4b",
    "llama": "llama-3.2 3b",
}
TASKS = ("abusiveness", "sentiment", "topic")
SYSTEM_COUNT = 39


@pytest.fixture(scope="module")
def records(shared_data):
    """The records of TiALD's prediction files, followed by those of its published results."""
    tiald = shared_data / "tiald"
    results = harness.leaderboard(tiald / "predictions", data=tiald / "stand-in", published=True)
    return json.loads(results.render("json"))


@pytest.fixture(scope="module")
def expected_rows(shared_data):
    rows = read_csv(shared_data / "tiald/published.csv")
    return {(row["model"].lower(), row["method"], row["context"]): row for row in rows}


def test_prediction_files_form_the_published_run_groups(records, expected_rows):
    assert len(expected_rows) == SYSTEM_COUNT
    assert len(records) == 2 * SYSTEM_COUNT
    for record in records[:SYSTEM_COUNT]:
        model_name = PUBLISHED_MODEL_NAMES.get(record["model"], record["model"].lower())
        expected = expected_rows[model_name, record["method"], record["context"]]
        run_counts = [record["tasks"].get(task, {}).get("repeats", 0) for task in TASKS]
        assert run_counts == [int(expected[f"{task}_runs"]) for task in TASKS]
        assert (record["score"] is None) == (expected["tiald_score"] == "")


def test_published_records_have_the_published_scores(records, expected_rows):
    for record in records[SYSTEM_COUNT:]:
        expected = expected_rows[record["model"].lower(), record["method"], record["context"]]
        scores = {task: f"{100 * fields['macro_f1']:.2f}" for task, fields in record["tasks"].items()}
        assert scores == {task: expected[task] for task in TASKS if expected[task]}


def test_corrected_task_scores_are_flagged(records):
    assert sum(len(set(record["corrected"]) - {"score"}) for record in records[SYSTEM_COUNT:]) == 8


def test_published_results_need_no_runs(cli):
    assert "43.75§" in cli("leaderboard --published").out
    assert "78.27" in cli("leaderboard --published --benchmark davidson").out
