"""Parsing through the commands `predict`, `run` and `audit`."""

import json
from pathlib import Path

import pytest

from tests.helpers import create_toy_benchmark, read_csv, respond_with_gold_label
from tests.loopback import MockResponse

CASES_DIRECTORY = Path(__file__).with_name("cases")


def predict_case(cli, server, case_name):
    """Return each row's label or invalid cause, from a server that returns the case's responses."""
    responses = json.loads((CASES_DIRECTORY / case_name / "replies.json").read_text(encoding="utf-8"))

    def respond(call):
        response = next(response for response in responses if response["when"] in call.sample)
        return MockResponse(response["content"], response.get("finish"))

    server.respond = respond
    data_path = CASES_DIRECTORY / case_name / "data.csv"
    cli("predict --model gpt-4o --output out.csv", "--labelled", data_path, "--data", data_path)
    return [row["label_prediction"] or row["label_cause"] for row in read_csv("out.csv")]


def add_keywords(benchmark_directory, keywords):
    path = benchmark_directory / "benchmark.toml"
    path.write_text(f"{path.read_text()}[words]\n{keywords}\n")


def test_response_that_repeats_the_choices_is_ambiguous(cli, server):
    assert predict_case(cli, server, "choices-restated") == ["ambiguous"] * 3 + ["Not Rude"]


def test_reasoning_is_ignored_in_each_model_format(cli, server):
    assert predict_case(cli, server, "reasoning-markers") == ["rude"] * 4 + ["truncated", "rude", "kind"]


def test_added_keywords_reparse_cached_responses(cli, server):
    server.respond = lambda call: f"Kun {respond_with_gold_label(call)} dha."
    benchmark_directory = create_toy_benchmark(12)
    cli(f"run --model gpt-4o --data {benchmark_directory}")
    assert cli.json("audit")[0]["invalid"] == 12

    add_keywords(benchmark_directory, 'negations = ["miti"]\nafter_label = ["dha"]')
    cli(f"run --model gpt-4o --data {benchmark_directory}")
    assert {"sentence": 12} in [audit["rules"] for audit in cli.json("audit")]
    assert len(server.calls) == 12


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ('after_label = ["dha"]', "need `negations`"),
        ('markers = [" "]', "empty"),
        ('nots = ["x"]', "words.nots"),
    ],
)
def test_invalid_keywords_are_rejected(cli, keywords, message):
    add_keywords(create_toy_benchmark(), keywords)
    assert message in cli.error("run --model gpt-4o --data toy --dry-run")
