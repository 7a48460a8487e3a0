"""The cost of a run whose requests answer several samples or tasks."""

from pathlib import Path

import pytest

import harness
from tests.helpers import create_toy_benchmark, make_comment_rows, read_jsonl, write_csv

SAMPLE_COUNT = 10
SHARED_TEMPLATE = "{{ text }}"  # gives both tasks the same prompt


@pytest.fixture(autouse=True)
def toy_benchmark(isolated_environment, server):
    create_toy_benchmark(SAMPLE_COUNT, two_tasks=True)


def run_with_template(template):
    Path("prompt.jinja").write_text(template)
    results = harness.run("gpt-4o", data="toy", prompt="prompt.jinja")
    assert results.spent > 0
    return results


def get_task_costs(row):
    return {task: scores["cost"] for task, scores in row["tasks"].items()}


def test_cost_of_shared_request_is_divided_equally_among_tasks(server):
    results = run_with_template(SHARED_TEMPLATE)
    half_cost = results.spent / 2
    assert len(server.calls) == SAMPLE_COUNT
    assert get_task_costs(results.records[0]) == pytest.approx({"tone": half_cost, "size": half_cost})


def test_stored_run_counts_shared_request_once(cli):
    spent = run_with_template(SHARED_TEMPLATE).spent
    [row] = cli.json("leaderboard")
    assert row["cost_per_1000"] == pytest.approx(1000 * spent / SAMPLE_COUNT)


def test_separate_requests_keep_their_full_cost(server):
    [row] = run_with_template("{{ labels }} {{ text }}").records
    expected = {"tone": 0, "size": 0}
    for record in read_jsonl(Path(row["path"], "records.jsonl")):
        expected[record["task"]] += record["cost"]
    assert len(server.calls) == 2 * SAMPLE_COUNT
    assert get_task_costs(row) == pytest.approx(expected)


def test_shared_cost_is_divided_by_task_count_and_not_by_record_count(server):
    """Two samples have one text, and the second has no `size` label, so one request has three records."""
    first, second = make_comment_rows(2)
    write_csv("toy/test.csv", [first, second | {"text": first["text"], "size": ""}])
    results = run_with_template(SHARED_TEMPLATE)
    half_cost = results.spent / 2
    assert len(server.calls) == 1
    assert get_task_costs(results.records[0]) == pytest.approx({"tone": half_cost, "size": half_cost})
