"""`--max-cost` for API models, and for a custom provider that reports `Answer.cost`."""

from itertools import batched

import pytest

import harness
from tests.helpers import (
    create_toy_benchmark,
    make_comment_rows,
    parse_sample_index,
    respond_with_gold_label,
    write_csv,
)
from tests.inference.list_prices import compute_uncached_cost

SAMPLE_COUNT = 30


class PaidProvider:
    name = "paid"

    def __init__(self, batch_size=1, get_cost=lambda response_index: 0.25):
        self.identity = {"version": 1}
        self.batch_size = batch_size
        self.get_cost = get_cost
        self.costs = []
        self.keys = []
        self.call_count = 0

    def answer(self, requests):
        self.call_count += 1
        for batch in batched(requests, self.batch_size, strict=False):
            costs = [self.get_cost(len(self.costs) + index) for index in range(len(batch))]
            self.costs += costs
            self.keys += [request.key for request in batch]
            for request, cost in zip(batch, costs, strict=True):
                label = "rude" if parse_sample_index(request.messages[-1]["content"]) % 3 == 0 else "kind"
                yield request, harness.Answer(label, cost=cost)


@pytest.fixture
def two_model_command(server):
    server.latency = 0.02
    return f"run --model gpt-4o,gpt-4.1 --data {create_toy_benchmark(100)}"


def test_max_cost_applies_to_all_api_models_together(cli, server, two_model_command):
    cli(two_model_command, "--max-cost", 0.02, status=1)
    assert 0.014 < compute_uncached_cost(server.calls) <= 0.02


def test_api_run_resumes_after_max_cost_without_repeating_a_request(cli, server, two_model_command):
    cli(two_model_command, "--max-cost", 0.02, status=1)
    cli(two_model_command, "--max-cost", 1)
    assert len(server.calls) == 200


@pytest.mark.parametrize("batch_size", [1, 4, 1000])
def test_custom_provider_stops_at_max_cost(batch_size):
    provider = PaidProvider(batch_size)
    results = harness.run(provider, data=create_toy_benchmark(), max_cost=2.6)
    [problem] = results.problems
    assert "--max-cost $2.6 is reached: $2.5000 is spent" in problem
    assert sum(provider.costs) == results.spent == 2.5
    assert not results.complete


@pytest.mark.parametrize("batch_size", [1, 1000])
def test_custom_provider_resumes_without_repeating_a_request(batch_size):
    provider, data = PaidProvider(batch_size), create_toy_benchmark()
    reruns = [harness.run(provider, data=data, max_cost=2.5) for _ in range(3)]
    assert [results.complete for results in reruns] == [False, False, True]
    assert len(set(provider.keys)) == len(provider.keys) == SAMPLE_COUNT
    assert reruns[-1].records[0]["score"] == 1


def test_cheap_first_response_does_not_release_every_request():
    provider = PaidProvider(1000, get_cost=lambda response_index: 1.0 if response_index else 0.01)
    harness.run(provider, data=create_toy_benchmark(), max_cost=5.5)
    assert sum(provider.costs) == pytest.approx(5.01)


def test_provider_without_costs_completes_with_a_max_cost_of_zero():
    results = harness.run(
        PaidProvider(1000, get_cost=lambda _: None), data=create_toy_benchmark(), max_cost=0
    )
    assert results.complete and results.spent == 0


def test_provider_gets_all_requests_in_one_call_without_max_cost():
    provider = PaidProvider(1000)
    assert harness.run(provider, data=create_toy_benchmark()).spent == 0.25 * SAMPLE_COUNT
    assert provider.call_count == 1


def test_predict_stops_at_max_cost():
    provider = PaidProvider()
    results = harness.predict(
        provider,
        labelled=create_toy_benchmark(),
        data=write_csv("new.csv", make_comment_rows(20)),
        max_cost=1,
    )
    assert not results.complete and sum(provider.costs) == 1


def test_custom_provider_and_api_model_share_one_budget(server):
    server.respond, server.latency = respond_with_gold_label, 0.05
    provider = PaidProvider(get_cost=lambda _: 0.002)
    results = harness.run(["gpt-4o", provider], data=create_toy_benchmark(200), max_cost=0.05)
    api_cost = results.records[0]["tasks"]["tone"]["cost"] or 0
    assert results.spent == pytest.approx(api_cost + sum(provider.costs))
    assert 0.048 - 1e-9 <= results.spent <= 0.05


@pytest.mark.parametrize("cost", [-1, float("nan")])
def test_invalid_cost_aborts_the_run(cost):
    [problem] = harness.run(
        PaidProvider(get_cost=lambda _: cost), data=create_toy_benchmark(), max_cost=1
    ).problems
    assert "`cost` is" in problem
