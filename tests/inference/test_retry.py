"""The retry policy: `--max-retries`, `--timeout`, `--outage-timeout` and the Retry-After header."""

import pytest

from harness.core.protocols import RetryPolicy
from tests.helpers import create_toy_benchmark, respond_with_gold_label
from tests.loopback import LoopbackServer, make_error_response


def test_default_limits_give_the_default_policy():
    policy = RetryPolicy()
    assert (
        RetryPolicy.from_limits(policy.max_retries, policy.request_timeout, policy.outage_timeout) == policy
    )


@pytest.mark.parametrize("max_retries", [0, 2])
def test_max_retries_limits_the_attempts(cli, server, max_retries):
    server.respond = lambda call: make_error_response(500)
    cli(f"run --model gpt-4o --data {create_toy_benchmark(1)} --max-retries {max_retries}", status=1)
    assert len(server.calls) == 1 + max_retries


@pytest.mark.parametrize("model", ["gpt-4o", "claude-haiku-5-5"])
def test_timeout_ends_a_request_without_a_response(cli, server, model):
    server.hold()
    message = cli.error(
        f"run --model {model} --data {create_toy_benchmark(1)} --timeout 0.3 --max-retries 0", status=1
    )
    server.release()
    assert "timed out after 0.3 s" in message


def test_outage_timeout_aborts_the_run(cli, server):
    server.respond = lambda call: make_error_response(503)
    assert "keeps failing" in cli.error(
        f"run --model gpt-4o --data {create_toy_benchmark()} --outage-timeout 0.2", status=1
    )


def test_unreachable_server_aborts_the_run(cli):
    with LoopbackServer() as stopped_server:
        url = stopped_server.url
    command = f"run --model m --base-url {url}/v1 --data {create_toy_benchmark()} --outage-timeout 0.1"
    assert "no response from" in cli.error(command, status=1)


def test_retry_waits_for_retry_after(cli, server):
    rate_limit_error = make_error_response(429, retry_after_ms=1200)
    server.respond = lambda call: rate_limit_error if len(server.calls) == 1 else None
    cli(f"run --model gpt-4o --data {create_toy_benchmark()} --limit 1")
    first_call, second_call = server.calls
    assert second_call.time - first_call.time >= 1.2


def test_retry_options_change_no_key(cli, server):
    server.respond = respond_with_gold_label
    command = f"run --model gpt-4o --data {create_toy_benchmark(3)}"
    [first_record] = cli.json(command)
    [second_record] = cli.json(f"{command} --max-retries 0 --timeout 30 --outage-timeout 5")
    assert second_record["path"] == first_record["path"]
    assert len(server.calls) == 3
