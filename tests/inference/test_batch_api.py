"""`--batch` through the real SDKs: no response is lost or billed twice, whatever happens to a batch."""

import pytest
from aiohttp import web

from harness.providers import anthropic, openai
from tests.helpers import (
    create_toy_benchmark,
    parse_sample_index,
    respond_with_gold_label,
    start_cli_process,
    wait_until,
)
from tests.loopback import make_error_response

openai_only = pytest.mark.parametrize("model", ["gpt-4o"])


@pytest.fixture(params=["gpt-4o", "claude-haiku-5-5"])
def model(request):
    return request.param


@pytest.fixture
def command(server, model):
    server.respond = respond_with_gold_label
    return f"run --model {model} --data {create_toy_benchmark()} --max-retries 1"


@pytest.fixture
def open_batch(cli, server, command):
    """Run `command` with --batch while the batch's status is unavailable, so that batch_0 stays open."""
    server.before_route = lambda request: web.Response(status=503) if "batch_0" in request.path else None
    cli(command, "--batch", status=1)
    server.before_route = lambda request: None


def is_submission(request):
    return request.method == "POST" and request.path.endswith("batches")


def is_results_download(request):
    return request.path.endswith(("output/content", "/results"))


def is_get_request(request):
    return request.method == "GET"


def set_other_api_keys(monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "another-key")


def test_results_are_matched_to_requests_by_id(cli, server, command):
    [record] = cli.json(command, "--batch")  # The server returns the results in reverse order.
    assert (record["score"], server.batches.sizes) == (1, [30])


def test_batch_responses_are_reused_without_batch(cli, server, command):
    cli(command, "--batch")
    cli(command, "--limit", 10)
    assert not server.calls


def test_batch_costs_half(cli, command):
    [batch_record] = cli.json(command, "--batch")
    [full_price_record] = cli.json(command, "--seed", 1)
    expected_cost = full_price_record["tasks"]["tone"]["cost"] / 2
    assert batch_record["tasks"]["tone"]["cost"] == pytest.approx(expected_cost)


@pytest.mark.parametrize("batch_limits", [(12, 10**9), (1000, 3000)], ids=["requests", "bytes"])
def test_batches_are_split_at_the_provider_limits(cli, server, command, monkeypatch, batch_limits):
    for batch_api_class in (openai.OpenAiBatchApi, anthropic.AnthropicBatchApi):
        monkeypatch.setattr(batch_api_class, "batch_limits", batch_limits)
    cli(command, "--batch")
    assert sum(server.batches.sizes) == 30
    assert len(server.batches.sizes) >= 3
    assert max(server.batches.sizes) <= 12


@pytest.mark.parametrize("rerun_flags", [["--batch"], []])
def test_rerun_reattaches_after_a_kill(cli, server, command, rerun_flags):
    server.batches.is_paused = True
    process = start_cli_process(f"{command} --batch")
    wait_until(lambda: server.batches.stored)
    process.kill()
    process.communicate()
    server.batches.is_paused = False
    assert cli.json(command, *rerun_flags)[0]["score"] == 1
    assert server.batches.sizes == [30]
    assert not server.calls


def test_batch_with_a_lost_id_is_not_resubmitted(cli, server, command):
    server.batches.should_drop_next_id = True
    cli(command, "--batch")
    assert server.batches.sizes == [30]


@pytest.mark.parametrize("model", ["gpt-4o,gpt-4.1", "claude-haiku-5-5,claude-sonnet-5-6"])
def test_batches_with_lost_ids_are_matched_to_their_models(cli, server, command):
    server.intercept = lambda request, response: (
        web.Response(status=502) if "batches" in request.path else None
    )
    cli(command, "--batch", status=1)
    server.intercept = lambda request, response: None
    server.batches.stored = dict(reversed(server.batches.stored.items()))
    assert [record["score"] for record in cli.json(command, "--batch")] == [1, 1]
    assert server.batches.sizes == [30, 30]


def test_only_expired_and_failed_requests_are_resubmitted(cli, server, command):
    def respond(call):
        sample_index = parse_sample_index(call.sample)
        if sample_index == 0:
            return make_error_response(400, "prompt is too long", "invalid_request_error")
        if sample_index < 3 and len(server.batches.stored) == 1:
            return make_error_response(500)
        return None

    server.respond, server.batches.expire_after = respond, 20
    cli(command, "--batch")
    assert server.batches.sizes == [30, 12]
    assert cli.json("audit")[0]["causes"]["too_long"] == 1


def test_resubmission_stops_after_two_rounds_without_progress(cli, server, command):
    server.respond = lambda call: make_error_response(500)
    assert "30 requests got no response" in cli.error(command, "--batch", status=1)
    assert server.batches.sizes == [30, 30]


def test_batch_size_is_reduced_to_fit_the_queue_limit(cli, server, command, model):
    server.batches.queue_limit = 10 if model == "gpt-4o" else None  # Only OpenAI fails a batch for its size.
    assert cli.json(command, "--batch")[0]["score"] == 1
    assert sum(len(batch.responses) for batch in server.batches.stored.values()) == 30


@pytest.mark.parametrize("status", [400, 403, 404, 501, 503])
def test_rejected_submission_does_not_block_a_run_without_batch(cli, server, command, status):
    server.before_route = lambda request: web.Response(status=status) if is_submission(request) else None
    cli.error(command, "--batch", status=1)
    assert cli.json(command)[0]["score"] == 1


@pytest.mark.parametrize("state", ["archived", "deleted"])
def test_requests_of_a_missing_batch_are_sent_again(cli, server, command, open_batch, state):
    server.batches.archived_ids.add("batch_0")
    if state == "deleted":
        del server.batches.stored["batch_0"]
    assert "does not exist" in cli(command).err
    assert len(server.calls) == 30


@openai_only
def test_batch_is_kept_after_an_excessive_retry_after(cli, server, command, open_batch):
    server.before_route = lambda request: web.Response(status=429, headers={"Retry-After": "7200"})
    assert "7,200 s" in cli.error(command, status=1)
    server.before_route = lambda request: None
    assert cli.json(command)[0]["score"] == 1
    assert not server.calls


def test_batch_is_kept_after_a_single_404(cli, server, command, open_batch):
    error_responses = [web.Response(status=404)]
    server.before_route = lambda request: error_responses.pop() if error_responses else None
    assert cli.json(command)[0]["score"] == 1
    assert not server.calls


def test_batch_is_kept_when_the_api_key_differs(cli, server, command, open_batch, monkeypatch):
    with monkeypatch.context() as patch:
        set_other_api_keys(patch)
        assert "the API key that submitted it" in cli.error(command, status=1)
    assert cli.json(command)[0]["score"] == 1
    assert not server.calls


def test_abandon_batches_resends_the_requests_of_an_unreadable_batch(
    cli, server, command, open_batch, monkeypatch
):
    with monkeypatch.context() as patch:
        set_other_api_keys(patch)
        cli(command, status=1)
        cli(command, "--abandon-batches")
    assert cli.json(command)[0]["score"] == 1
    assert len(server.calls) == 30


@pytest.mark.parametrize("body", [b"<html>", b"\xff\x00", b"[]", b"{}", b'{"custom_id": [], "status": 1}'])
@pytest.mark.parametrize("is_affected", [is_results_download, is_get_request])
def test_batch_is_kept_after_a_malformed_response(cli, server, command, open_batch, body, is_affected):
    server.before_route = lambda request: web.Response(body=body) if is_affected(request) else None
    assert "cannot be read" in cli.error(command, status=1)
    server.before_route = lambda request: None
    assert cli.json(command)[0]["score"] == 1
    assert not server.calls


@pytest.mark.parametrize(("truncation_count", "expected_resent_count"), [(1, 0), (99, 1)])
def test_truncated_results_file_is_downloaded_again(
    cli, server, command, open_batch, truncation_count, expected_resent_count
):
    remaining_truncations = iter(range(truncation_count))

    def truncate_results(request, response):
        if is_results_download(request) and next(remaining_truncations, None) is not None:
            return web.Response(text=response.text[:-20])
        return None

    server.intercept = truncate_results
    assert cli.json(command)[0]["score"] == 1
    assert len(server.calls) == expected_resent_count


def test_no_batch_is_submitted_if_one_request_exceeds_max_cost(cli, server, command):
    assert "--max-cost" in cli.error(command, "--batch", "--max-cost", 0.00001, status=1)
    assert not server.batches.stored


def test_max_cost_splits_the_requests_into_several_batches(cli, server, command):
    cli(command, "--batch", "--max-cost", 0.02)
    assert sum(server.batches.sizes) == 30
    assert len(server.batches.sizes) > 1


def test_max_cost_well_above_the_cost_needs_two_batches(cli, server, command, model):
    create_toy_benchmark(1500)
    cost = cli.json(command, "--batch", "--seed", 1)[0]["tasks"]["tone"]["cost"]
    server.batches.stored.clear()
    max_cost = cost * (2 if model == "gpt-4o" else 40)  # A reasoning model also reserves reasoning tokens.
    assert cli.json(command, "--batch", "--max-cost", max_cost)[0]["complete"]
    assert len(server.batches.sizes) == 2


@openai_only
def test_max_cost_below_the_cost_stops_after_two_batches(cli, server, command):
    create_toy_benchmark(1500)
    [record] = cli.json(command, "--batch", "--max-cost", 0.04, status=1)
    assert 0.025 < record["tasks"]["tone"]["cost"] <= 0.04
    assert len(server.batches.sizes) == 2


def test_dry_run_excludes_the_requests_of_an_open_batch(cli, command, open_batch):
    [estimate] = cli.json(command, "--batch", "--dry-run")
    assert (estimate["in_open_batches"], estimate["to_send"], estimate["cost"]) == (30, 0, 0)
    assert "Open batches hold 30 requests" in cli(command, "--dry-run").out


def test_dry_run_counts_the_requests_outside_an_open_batch(cli, command, open_batch):
    [expected] = cli.json(command, "--shots", 2, "--dry-run")
    [estimate] = cli.json(command, "--shots", "0,2", "--dry-run")
    for key in ("to_send", "input_tokens", "output_tokens", "cost"):
        assert estimate[key] == expected[key] > 0
