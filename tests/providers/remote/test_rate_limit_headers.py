import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.providers.remote.rate_limit_headers import parse_rate_limits, parse_retry_after
from tests.helpers import create_toy_benchmark
from tests.loopback import MockResponse

HEADER_NAMES = [
    "retry-after",
    "retry-after-ms",
    "x-ratelimit-limit-tokens",
    "x-ratelimit-reset-tokens",
    "x-ratelimit-remaining-tokens",
]


@pytest.mark.parametrize(
    ("limit", "remaining", "reset", "expected_limits"),
    [
        ("14400", "14399", "6s", {}),
        ("14400", "14370", "2m59.56s", {}),
        ("500", "499", "120ms", {"requests": 500}),
    ],
)
def test_daily_quota_is_not_parsed_as_per_minute_limit(limit, remaining, reset, expected_limits):
    headers = {
        "x-ratelimit-limit-requests": limit,
        "x-ratelimit-remaining-requests": remaining,
        "x-ratelimit-reset-requests": reset,
    }
    assert parse_rate_limits(headers) == expected_limits


def test_retry_delay_in_response_body_is_respected(cli, server):
    body = [{"error": {"code": 429, "message": "Quota exceeded", "details": [{"retryDelay": "1.2s"}]}}]
    server.respond = lambda call: MockResponse(status=429, body=body) if len(server.calls) == 1 else None
    cli(f"run --model gpt-4o --data {create_toy_benchmark(1)}")
    assert server.calls[1].time - server.calls[0].time >= 1.2


@given(st.dictionaries(st.sampled_from(HEADER_NAMES), st.text() | st.floats().map(str)))
def test_malformed_headers_yield_no_invalid_values(headers):
    assert parse_retry_after(headers, "") >= 0
    assert all(limit >= 1 for limit in parse_rate_limits(headers).values())
