"""A failure that a sample causes becomes its outcome. A failure of the server never does."""

import json
from itertools import count
from pathlib import Path

import pytest

from tests.helpers import (
    count_cached_responses,
    create_toy_benchmark,
    parse_sample_index,
    read_csv,
    respond_with_gold_label,
)
from tests.loopback import MockResponse, make_error_response

SHORT_TIMEOUTS = "--max-retries 2 --outage-timeout 0.2"
UNRECOGNIZED_MESSAGE = "Cette demande est rude"  # matches no known error pattern, and contains a label
UNRECOGNIZED_REJECTION = make_error_response(400, UNRECOGNIZED_MESSAGE)
REJECTIONS_BY_CAUSE = {
    "filtered": [
        make_error_response(403, "Content violates usage guidelines"),
        make_error_response(400, "Content Exists Risk"),
        MockResponse(
            body={"error": {"code": 403, "message": "Flagged", "metadata": {"raw": "requires moderation"}}}
        ),
    ],
    "too_long": [
        MockResponse(status=422, body={"error": "`inputs` tokens + `max_new_tokens` must be <= 1024"}),
        MockResponse(status=413, body="<html>Entity too large</html>"),
    ],
    "rejected": [
        *(make_error_response(status, UNRECOGNIZED_MESSAGE) for status in (400, 403, 422, 451)),
        MockResponse(body={"choices": [{"finish_reason": "OTHER"}], "usage": {"prompt_tokens": 9}}),
        MockResponse(body={"choices": []}),
    ],
}
UPSTREAM_ERROR = {"code": 400, "message": "Upstream", "metadata": {"raw": '{"error": "no system"}'}}

with_and_without_batch = pytest.mark.parametrize("batch_flag", ["", "--batch"])


def fail_samples(sample_indices, error_response):
    """Return a `respond` function that gives `error_response` to these samples, and else the gold label."""

    def respond(call):
        if not call.is_probe and parse_sample_index(call.sample) in sample_indices:
            return error_response
        return respond_with_gold_label(call)

    return respond


def build_command(sample_count=30, options=""):
    return f"run --model gpt-4o --data {create_toy_benchmark(sample_count)} {SHORT_TIMEOUTS} {options}"


@pytest.mark.parametrize(
    ("cause", "rejection"),
    [(cause, rejection) for cause, rejections in REJECTIONS_BY_CAUSE.items() for rejection in rejections],
)
def test_persistent_rejection_is_attributed_to_its_sample_without_a_probe(cli, server, cause, rejection):
    server.respond = fail_samples({0, 9}, rejection)
    cli(build_command(10))
    [audit] = cli.json("audit")
    assert (audit["invalid"], audit["causes"][cause]) == (2, 2)
    assert not any(call.is_probe for call in server.calls)


@pytest.fixture(params=[range(5, 8), range(40), range(20, 60), range(0, 60, 2)], ids=str)
def rejected_samples(request, server):
    """The indices, out of 60 samples, that the server always rejects."""
    server.respond = fail_samples(request.param, UNRECOGNIZED_REJECTION)
    return request.param


@with_and_without_batch
def test_rejections_are_attributed_to_samples_at_any_position(cli, rejected_samples, batch_flag):
    [record] = cli.json(build_command(60, batch_flag))
    assert record["tasks"]["tone"]["invalid_rate"] == len(rejected_samples) / 60
    max_probe_count = 2
    assert count_cached_responses() <= 60 - len(rejected_samples) + max_probe_count


@with_and_without_batch
def test_known_rejections_need_no_billed_request_in_a_later_command(cli, rejected_samples, batch_flag):
    command = build_command(60, batch_flag)
    cli(command)
    billed_count = count_cached_responses()
    assert cli.json(command, "--limit", 50)[0]["complete"]
    assert count_cached_responses() == billed_count


def test_audit_shows_the_error_message_of_a_rejection(cli, server):
    server.respond = fail_samples({3}, UNRECOGNIZED_REJECTION)
    cli(build_command())
    assert UNRECOGNIZED_MESSAGE in cli.json("audit")[0]["commonest"][0]["answer"]


def test_error_message_of_a_rejection_is_not_exported_as_a_response(cli, server):
    server.respond = fail_samples({3}, UNRECOGNIZED_REJECTION)
    [record] = cli.json(build_command())
    predictions = json.loads(Path(record["path"], "predictions.json").read_text())
    assert predictions["tone_predictions_responses"]["s3"] == ""


def test_transient_rejection_leaves_no_invalid_response(cli, server):
    server.respond = lambda call: (
        UNRECOGNIZED_REJECTION if 5 < len(server.calls) < 12 else respond_with_gold_label(call)
    )
    assert cli.json(build_command())[0]["score"] == 1


@with_and_without_batch
@pytest.mark.parametrize("status", [400, 403])
@pytest.mark.parametrize("quota", [10, 55])
def test_unrecognized_quota_error_is_not_attributed_to_samples(cli, server, status, quota, batch_flag):
    request_indices = count()

    def respond_until_quota(call):
        if next(request_indices) < quota:
            return respond_with_gold_label(call)
        return make_error_response(status, "Solde insuffisant")

    server.respond = respond_until_quota
    command = build_command(60, batch_flag)
    for _ in range(2):
        result = cli(command, "--format", "json", status=1)
        assert result.json[0]["tasks"]["tone"]["invalid_rate"] == 0
        assert "Solde insuffisant" in result.err

    server.respond = respond_with_gold_label
    assert cli.json(command)[0]["score"] == 1
    assert count_cached_responses() == 60


@pytest.mark.parametrize(
    ("rejection", "expected_text"),
    [
        (make_error_response(403, "Forbidden"), "OPENAI_API_KEY"),
        (make_error_response(400, "exceeds the context size"), "longer context"),
        (make_error_response(400, "Blocked by the content filter"), "content filter"),
        (MockResponse(body={"error": UPSTREAM_ERROR}), "Upstream: no system"),
    ],
)
@pytest.mark.parametrize("sample_count", [3, 500])
def test_rejection_of_every_request_aborts_the_run_early(cli, server, rejection, expected_text, sample_count):
    server.respond = lambda call: rejection
    assert expected_text in cli.error(build_command(sample_count), "--accept-failed", status=1)
    assert len(server.calls) < 60


def test_only_the_fully_rejected_run_of_a_sweep_has_no_score(cli, server):
    def reject_few_shot_prompts(call):
        if len(call.texts) > 2:
            return make_error_response(400, "prompt is too long")
        return respond_with_gold_label(call)

    server.respond = reject_few_shot_prompts
    records = cli.json(build_command(40, "--shots 4,0"), status=1)
    assert [record["score"] for record in records] == [None, 1]


@pytest.fixture(
    params=[
        make_error_response(500, "Context size has been exceeded."),
        make_error_response(
            413, "Request too large on tokens per minute (TPM)", "tokens", "rate_limit_exceeded"
        ),
        make_error_response(429, "Request too large for gpt-4o"),
    ],
    ids=lambda response: str(response.status),
)
def failing_sample_command(request, server):
    """A command for 8 samples, of which s4 fails on every attempt."""
    server.respond = fail_samples({4}, request.param)
    return build_command(8)


def test_failing_sample_is_named_in_the_error(cli, failing_sample_command):
    message = cli.error(failing_sample_command, status=1)
    assert "'s4'" in message
    assert "--accept-failed" in message


def test_accept_failed_counts_a_failing_sample_as_invalid(cli, failing_sample_command):
    cli(failing_sample_command, status=1)
    [record] = cli.json(failing_sample_command, "--accept-failed")
    assert record["tasks"]["tone"]["invalid_rate"] == 1 / 8
    assert cli.json("audit")[0]["causes"]["failed"] == 1
    assert cli.json("leaderboard")[0]["rank"] == 1


def test_accepted_failure_is_retried_only_without_accept_failed(cli, server, failing_sample_command):
    cli(failing_sample_command, "--accept-failed")
    server.calls.clear()
    server.respond = respond_with_gold_label
    assert cli.json(failing_sample_command, "--accept-failed")[0]["score"] < 1
    assert not server.calls
    assert cli.json(failing_sample_command)[0]["score"] == 1
    assert len(server.calls) == 1


def test_accept_failed_applies_to_failures_that_open_the_circuit_breaker(cli, server):
    server.respond = fail_samples(range(0, 60, 3), make_error_response(500))
    command = build_command(60)
    assert "--accept-failed" in cli.error(command, status=1)
    [record] = cli.json(command, "--accept-failed")
    assert record["tasks"]["tone"]["invalid_rate"] == pytest.approx(1 / 3)


def test_accept_failed_does_not_score_an_outage(cli, server):
    server.respond = lambda call: (
        make_error_response(503) if len(server.calls) > 20 else respond_with_gold_label(call)
    )
    [record] = cli.json(build_command(600, "--accept-failed --concurrency 4"), status=1)
    assert record["score"] is None


def test_predict_writes_the_cause_of_each_failed_row(cli, server):
    errors_by_sample = {1: UNRECOGNIZED_REJECTION, 2: make_error_response(500)}
    server.respond = lambda call: errors_by_sample.get(parse_sample_index(call.sample))
    file_options = f"--labelled {create_toy_benchmark(5)} --data toy/test.csv --output out.csv"
    cli(f"predict --model gpt-4o {file_options} --accept-failed {SHORT_TIMEOUTS}")
    assert [row["tone_cause"] for row in read_csv("out.csv")] == ["", "rejected", "failed", "", ""]
