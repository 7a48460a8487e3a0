"""The real scheduler and rate limiter against simulated servers, in virtual time."""

import pytest

from harness.core.errors import RunAbortedError
from tests.helpers import create_toy_benchmark, respond_with_gold_label
from tests.inference.simulation import SimulatedProvider
from tests.loopback import RateLimit, make_error_response


def schedule_limit_change(change_time, new_limit):
    def on_request(provider, now):
        if now > change_time:
            provider.limit.per_second = new_limit

    return on_request


def schedule_outage(start_time, end_time=float("inf")):
    def on_request(provider, now):
        provider.is_down = start_time < now < end_time

    return on_request


@pytest.mark.parametrize("is_sliding_window", [False, True])
@pytest.mark.parametrize(
    ("sends_headers", "max_slowdown", "max_rate_limited_fraction"), [(True, 1.1, 0.05), (False, 1.15, 0.1)]
)
@pytest.mark.parametrize("latency", [0.1, 3])
@pytest.mark.parametrize("per_second", [5, 50, 500])
def test_rate_stays_close_to_the_server_limit(
    per_second, latency, sends_headers, max_slowdown, max_rate_limited_fraction, is_sliding_window
):
    limit = RateLimit(per_second, sends_headers=sends_headers, is_sliding_window=is_sliding_window)
    provider, request_count = SimulatedProvider(limit, latency), 20 * per_second
    min_duration = 20 + 2 * latency  # This includes the wait for the first and for the last response.
    assert provider.simulate_run(request_count) <= max_slowdown * min_duration
    assert provider.rate_limited_count <= max_rate_limited_fraction * request_count


@pytest.mark.parametrize("is_sliding_window", [False, True])
@pytest.mark.parametrize(
    ("network_delay", "cpu_seconds"), [(0.08, 0), (0.002, 0.001)], ids=["distant server", "slow client"]
)
def test_burst_of_429s_does_not_open_the_circuit_breaker(network_delay, cpu_seconds, is_sliding_window):
    limit = RateLimit(500, sends_headers=False, is_sliding_window=is_sliding_window)
    provider = SimulatedProvider(limit, latency=3, network_delay=network_delay, cpu_seconds=cpu_seconds)
    provider.simulate_run(5000)
    assert provider.measure_rate(4, 11) > 400


def test_permanent_429s_abort_the_run():
    provider = SimulatedProvider(
        RateLimit(100, sends_headers=False), network_delay=0.08, on_request=schedule_limit_change(2, 0)
    )
    with pytest.raises(RunAbortedError, match="keeps failing"):
        provider.simulate_run(3000)
    assert provider.rate_limited_count < 400


def test_rate_follows_a_token_limit():
    provider = SimulatedProvider(RateLimit(5000, "tokens"))
    assert provider.simulate_run(1000) <= 1.1 * 20.3
    assert provider.rate_limited_count <= 50


@pytest.mark.parametrize("sends_headers", [True, False])
@pytest.mark.parametrize("new_limit", [50, 200])
def test_rate_follows_a_changed_limit(sends_headers, new_limit):
    provider = SimulatedProvider(
        RateLimit(100, sends_headers=sends_headers), on_request=schedule_limit_change(10, new_limit)
    )
    provider.simulate_run(1000 + 25 * new_limit)
    assert provider.measure_rate(20, 28) > 0.85 * new_limit
    assert provider.rate_limited_count < 200


@pytest.mark.parametrize("sends_headers", [True, False])
@pytest.mark.parametrize("latency", [0.1, 3])
def test_rate_recovers_within_ten_seconds_of_an_outage(sends_headers, latency):
    provider = SimulatedProvider(
        RateLimit(100, sends_headers=sends_headers), latency, on_request=schedule_outage(10, 40)
    )
    provider.simulate_run(3000)
    assert provider.measure_rate(48, 53) > 85


def test_permanent_outage_aborts_the_run():
    provider = SimulatedProvider(RateLimit(100), on_request=schedule_outage(2))
    with pytest.raises(RunAbortedError, match="keeps failing"):
        provider.simulate_run(3000)


@pytest.mark.parametrize(
    ("is_first_party", "latency", "slot_count"),
    [(False, 0.05, 1), (False, 5, 1), (False, 1, 8), (True, 0.1, 2), (True, 0.4, 1)],
)
def test_queueing_server_is_saturated_with_a_bounded_queue(is_first_party, latency, slot_count):
    provider = SimulatedProvider(latency=latency, slot_count=slot_count, is_first_party=is_first_party)
    assert provider.simulate_run(600) < 1.1 * 600 * latency / slot_count
    assert provider.max_response_time < 60 * latency


def test_latency_variance_does_not_lower_the_concurrency():
    provider = SimulatedProvider(RateLimit(100, sends_headers=False), latency=1, latency_sigma=0.7)
    provider.simulate_run(4000)
    assert provider.measure_rate(10, 35) > 85


def test_rpm_bounds_the_rate():
    assert 19.5 < SimulatedProvider(RateLimit(100)).simulate_run(200, rpm=600) < 21


def test_concurrency_bounds_the_requests_in_flight():
    assert 20 <= SimulatedProvider(RateLimit(100), latency=1).simulate_run(60, concurrency=3) < 21


def test_sweep_has_one_rate_limiter_per_model(cli, server):
    server.latency = 0.05
    data = create_toy_benchmark(12, two_tasks=True)
    cli(f"run --model gpt-4o,claude-haiku-5-5 --shots 0,2 --data {data} --concurrency 2")
    assert server.max_in_flight == 4


@pytest.mark.parametrize("error_message", ["Context size has been exceeded.", "Interner Fehler"])
def test_concurrency_is_lowered_when_the_server_fails_under_load(cli, server, error_message):
    def fail_under_load(call):
        if server.in_flight >= 2:
            return make_error_response(500, error_message)
        return respond_with_gold_label(call)

    server.latency, server.respond = 0.05, fail_under_load
    [record] = cli.json(f"run --model local --base-url {server.url}/v1 --data {create_toy_benchmark(80)}")
    assert record["score"] == 1
