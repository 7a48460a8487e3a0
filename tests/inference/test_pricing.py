"""Token estimates, and the cost that a run reports."""

import pytest

from harness.inference.pricing import estimate_text_tokens
from tests.helpers import create_toy_benchmark
from tests.inference.list_prices import compute_uncached_cost
from tests.loopback import MockResponse


@pytest.fixture
def unpriced_command(server):
    return f"run --model homemade --base-url {server.url}/v1 --data {create_toy_benchmark()}"


def test_geez_is_estimated_at_eight_times_the_tokens_of_ascii():
    assert estimate_text_tokens("ሰላም" * 20) == 8 * estimate_text_tokens("abc" * 20)


def test_run_logs_its_usage_and_cost(cli, server):
    result = cli(f"run --model gpt-4o --data {create_toy_benchmark()} --format json")
    assert f"${compute_uncached_cost(server.calls):.4f}" in result.err
    assert "150 output (60 reasoning)" in result.err


def test_leaderboard_shows_the_cost_per_1000_samples(cli, server):
    cli(f"run --model gpt-4o --data {create_toy_benchmark()}")
    cost_per_1000 = cli.json("leaderboard")[0]["cost_per_1000"]
    assert cost_per_1000 == pytest.approx(compute_uncached_cost(server.calls) / 30 * 1000)
    assert f"${cost_per_1000:.4f}" in cli("leaderboard --cost").out


def test_max_cost_is_rejected_for_an_unknown_price(cli, server, unpriced_command):
    assert "price of homemade is unknown" in cli.error(unpriced_command, "--max-cost", 5)
    assert not server.calls


def test_dry_run_has_no_cost_for_an_unknown_price(cli, server, unpriced_command):
    assert cli.json(unpriced_command, "--dry-run")[0]["cost"] is None
    assert not server.calls


def test_unknown_price_is_reported_as_unknown(cli, unpriced_command):
    assert "cost unknown" in cli(unpriced_command).err
    assert "unknown" in cli("leaderboard --cost").out


@pytest.mark.parametrize("token_details", [None, {"reasoning_tokens": 200}])
def test_tokens_that_only_the_total_includes_count_as_reasoning(cli, server, monkeypatch, token_details):
    monkeypatch.setenv("GEMINI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("GEMINI_API_KEY", "key")
    usage = {"prompt_tokens": 40, "completion_tokens": 2, "total_tokens": 242}
    choices = [{"message": {"content": "rude"}, "finish_reason": "stop"}]
    body = {"choices": choices, "usage": usage | {"completion_tokens_details": token_details}}
    server.respond = lambda call: MockResponse(body=body)
    result = cli(f"run --model gemini-3.5-flash --data {create_toy_benchmark(3)}")
    assert "606 output (600 reasoning)" in result.err
