"""Requests through the real SDKs, when the server returns transient, fatal or per-sample errors."""

import random

import pytest

from tests.helpers import create_toy_benchmark, parse_sample_index, respond_with_gold_label
from tests.loopback import MockResponse, make_error_response


@pytest.mark.parametrize("model", ["gpt-4o", "claude-haiku-5-5"])
def test_run_completes_when_a_fifth_of_the_attempts_fail(cli, server, model):
    rng = random.Random(0)
    faults = [
        make_error_response(500),
        make_error_response(503),
        make_error_response(529),
        MockResponse(drop=True),
        MockResponse(body={"error": {"message": "busy"}}),
        MockResponse(body="<html>"),
    ]
    server.respond = lambda call: rng.choice(faults) if rng.random() < 0.2 else respond_with_gold_label(call)
    [record] = cli.json(f"run --model {model} --data {create_toy_benchmark(200)}")
    assert (record["score"], record["tasks"]["tone"]["invalid_rate"]) == (1, 0)


@pytest.fixture
def failing_sample_command(server):
    """A command for 30 samples, of which one fails on each of its 3 attempts."""
    server.respond = lambda call: (
        make_error_response(500) if parse_sample_index(call.sample) == 7 else respond_with_gold_label(call)
    )
    return f"run --model gpt-4o --data {create_toy_benchmark()} --max-retries 2"


def test_exhausted_retries_leave_the_run_incomplete(cli, server, failing_sample_command):
    [record] = cli.json(failing_sample_command, status=1)
    assert (record["complete"], record["score"], record["tasks"]["tone"]["invalid_rate"]) == (False, None, 0)
    assert len(server.calls) == 29 + 3
    assert cli.json("leaderboard", status=1)[0]["rank"] is None


def test_rerun_sends_only_the_failed_request(cli, server, failing_sample_command):
    cli(failing_sample_command, status=1)
    server.respond = respond_with_gold_label
    assert cli.json(failing_sample_command)[0]["score"] == 1
    assert len(server.calls) == 29 + 3 + 1


@pytest.mark.parametrize(
    ("model", "error_response", "expected_text"),
    [
        (
            "gpt-4o",
            make_error_response(401, "Incorrect API key provided: sk-planted-openai"),
            "OPENAI_API_KEY",
        ),
        (
            "gpt-4o",
            make_error_response(429, kind="insufficient_quota", code="credit_balance_exhausted"),
            "out of credit",
        ),
        ("gpt-4o", make_error_response(429, code="billing_not_active"), "out of credit"),
        (
            "gpt-4o",
            make_error_response(404, "The model `gpt-4o` has been deprecated", code="model_not_found"),
            "retired",
        ),
        ("gpt-4o", make_error_response(429, retry_after=7200), "7,200 s"),
        ("claude-haiku-5-5", make_error_response(401, kind="authentication_error"), "ANTHROPIC_API_KEY"),
        (
            "claude-haiku-5-5",
            make_error_response(429, kind="rate_limit_error", code="enforced_spend_limit_reached"),
            "out of credit",
        ),
        ("claude-haiku-5-5", make_error_response(400, "Your credit balance is too low"), "out of credit"),
        (
            "claude-3-7-sonnet-20250219",
            make_error_response(404, "model: claude-3-7-sonnet-20250219", "not_found_error"),
            "retired",
        ),
    ],
)
def test_fatal_error_aborts_the_run_resumably(cli, server, model, error_response, expected_text):
    server.respond = lambda call: error_response if len(server.calls) > 10 else None
    command = f"run --model {model} --data {create_toy_benchmark(200)} --concurrency 4"
    message = cli.error(command, status=1)
    assert expected_text in message
    assert "sk-planted" not in message
    assert len(server.calls) < 20
    assert {call.body["model"] for call in server.calls} == {model}

    server.respond = lambda call: None
    cli(command)
    assert len(server.success_times) == 200


def test_rejected_parameter_aborts_the_run_early(cli, server):
    command = f"run --model gpt-6.3-astra --temperature 0.5 --data {create_toy_benchmark(500)}"
    assert "temperature" in cli.error(command, status=1)
    assert len(server.calls) < 50


@pytest.mark.parametrize(
    ("model", "response", "cause"),
    [
        ("gpt-4o", MockResponse(None), "empty"),
        ("gpt-4o", MockResponse(None, "length"), "truncated"),
        ("gpt-4o", MockResponse(None, refusal="That is rude."), "refusal"),
        ("gpt-4o", MockResponse("rude", "content_filter"), "filtered"),
        ("gpt-4o", make_error_response(400, "The prompt was blocked", code="content_filter"), "filtered"),
        ("gpt-4o", make_error_response(400, "Too many tokens", code="context_length_exceeded"), "too_long"),
        ("claude-haiku-5-5", MockResponse(None, "refusal"), "refusal"),
        ("claude-haiku-5-5", MockResponse(None, "max_tokens"), "truncated"),
        ("claude-haiku-5-5", MockResponse("rude", "schema_enforcement_failed"), "empty"),
        (
            "claude-haiku-5-5",
            make_error_response(400, "prompt is too long: 300000 tokens > 200000 maximum"),
            "too_long",
        ),
    ],
)
def test_unusable_response_invalidates_only_its_sample(cli, server, model, response, cause):
    server.respond = lambda call: response if parse_sample_index(call.sample) == 3 else None
    cli(f"run --model {model} --data {create_toy_benchmark(10)}")
    [audit] = cli.json("audit")
    assert (audit["invalid"], audit["causes"][cause], len(server.calls)) == (1, 1, 10)
