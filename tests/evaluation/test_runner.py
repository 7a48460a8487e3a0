"""The main loop: how requests relate to samples, and what a provider receives."""

from pathlib import Path

import pytest

import harness
from harness.prompting.prompt_builder import PromptBuilder
from tests.helpers import (
    create_toy_benchmark,
    make_comment_rows,
    read_csv,
    read_jsonl,
    respond_with_gold_label,
    write_csv,
)


class RecordingProvider:
    name = "recording"

    def __init__(self):
        self.identity = {"version": 1}
        self.requests = []

    def answer(self, requests):
        for request in requests:
            self.requests.append(request)
            yield request, harness.Answer("kind")


@pytest.fixture
def duplicate_benchmark(server):
    """Six test samples, of which s0 and s3 have the same text."""
    server.respond = respond_with_gold_label
    directory, rows = create_toy_benchmark(), make_comment_rows(6)
    rows[3]["text"] = rows[0]["text"]
    write_csv(directory / "test.csv", rows)
    return directory


@pytest.fixture
def rendered_rows(monkeypatch):
    """The row of each call to `PromptBuilder.build_messages`."""
    rows, build_messages = [], PromptBuilder.build_messages

    def record_call(prompt_builder, row):
        rows.append(row)
        return build_messages(prompt_builder, row)

    monkeypatch.setattr(PromptBuilder, "build_messages", record_call)
    return rows


def test_identical_prompts_share_one_request(server, duplicate_benchmark):
    harness.run("gpt-4o", data=duplicate_benchmark)
    assert len(server.calls) == 5


def test_shared_request_gives_each_sample_a_record_in_row_order(duplicate_benchmark):
    [run_directory] = harness.run("gpt-4o", data=duplicate_benchmark).paths
    records = read_jsonl(run_directory / "records.jsonl")
    assert [record["id"] for record in records] == ["s0", "s1", "s2", "s3", "s4", "s5"]
    assert records[3] == records[0] | {"id": "s3"}


def test_shared_request_cost_is_counted_once(duplicate_benchmark):
    results = harness.run("gpt-4o", data=duplicate_benchmark)
    records = read_jsonl(results.paths[0] / "records.jsonl")
    expected_cost = sum(record["cost"] for record in records if record["id"] != "s3")
    assert expected_cost > 0
    assert results.spent == pytest.approx(expected_cost)
    assert results.records[0]["tasks"]["tone"]["cost"] == pytest.approx(expected_cost)
    assert harness.leaderboard().records[0]["cost_per_1000"] == pytest.approx(1000 * expected_cost / 6)


def test_dry_run_counts_shared_request_once(duplicate_benchmark):
    [estimate] = harness.run("gpt-4o", data=duplicate_benchmark, dry_run=True).records
    assert (estimate["requests"], estimate["cached"], estimate["to_send"]) == (6, 0, 5)


def test_dry_run_of_finished_run_renders_no_prompt(duplicate_benchmark, rendered_rows):
    harness.run("gpt-4o", data=duplicate_benchmark)
    assert set(rendered_rows) == set(range(6))
    rendered_rows.clear()
    [estimate] = harness.run("gpt-4o", data=duplicate_benchmark, dry_run=True).records
    assert (estimate["cached"], rendered_rows) == (6, [])


def test_request_text_excludes_context_and_examples():
    provider = RecordingProvider()
    harness.run(provider, data=create_toy_benchmark(), shots=2, context="title")
    assert sorted(request.text for request in provider.requests) == sorted(
        row["text"] for row in make_comment_rows(30)
    )


def test_request_text_is_not_part_of_the_key():
    Path("lowercase.jinja").write_text("{{ text | lower }}")
    provider = RecordingProvider()
    for text in ("Thanks", "THANKS"):
        harness.predict(provider, labelled=create_toy_benchmark(), prompt="lowercase.jinja", text=text)
    assert [request.text for request in provider.requests] == ["Thanks"]


def test_predict_builds_requests_one_chunk_at_a_time(rendered_rows):
    rendered_row_counts = []

    def count_rendered_rows(messages):
        rendered_row_counts.append(len(set(rendered_rows)))
        return "kind"

    data = write_csv("new.csv", make_comment_rows(25, 600))
    harness.predict(count_rendered_rows, labelled=create_toy_benchmark(), data=data, chunk_size=10)
    assert max(rendered_row_counts) == 10
    assert len(read_csv("new-labelled.csv")) == 25
