"""The cost of shared prefixes, on servers that bill prompt caching as the providers do."""

import asyncio
import random

import pytest

from harness.core.protocols import RequestRejectedError
from tests.helpers import create_toy_benchmark, write_csv
from tests.inference.list_prices import compute_list_price, compute_uncached_cost
from tests.inference.simulation import SimulatedProvider
from tests.loopback import RateLimit
from tests.loopback.prompt_cache import CACHE_TTL_SECONDS


class CachingProvider(SimulatedProvider):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.cache_miss_count = 0
        self._last_used_at = {}  # by prefix

    async def send_request(self, request):
        loop, prefix = asyncio.get_running_loop(), request.prefix
        age = loop.time() - self._last_used_at.get(prefix, -CACHE_TTL_SECONDS)
        is_cache_hit = prefix and age < CACHE_TTL_SECONDS
        result = await super().send_request(request)
        self.cache_miss_count += not is_cache_hit
        self._last_used_at[prefix] = loop.time()
        return result


@pytest.mark.parametrize(
    ("per_second", "latency", "prefix_count"),
    [(500, 3, 1), (500, 3, 96), (500, 0.1, 96), (50, 6, 96), (1.2, 1, 96)],
)
def test_each_prefix_is_written_once_at_any_rate(per_second, latency, prefix_count):
    provider = CachingProvider(RateLimit(per_second), latency, latency_sigma=0.2)
    duration = provider.simulate_run(2700, prefix_count=prefix_count)
    assert provider.cache_miss_count == prefix_count
    assert duration < 1.05 * 2700 / per_second + 4 * latency


def test_hanging_writer_blocks_its_readers_only_until_a_timeout():
    class HangingProvider(CachingProvider):
        async def send_request(self, request):
            is_first_request = int(request.key, 16) == 0
            await asyncio.sleep(500 if is_first_request else 0)
            return await super().send_request(request)

    provider = HangingProvider(RateLimit(100))
    provider.simulate_run(200, prefix_count=1)
    assert sorted(provider.accepted_times)[-2] < 25


def test_rejected_writer_is_replaced_by_the_next_request():
    class FilteringProvider(CachingProvider):
        async def send_request(self, request):
            if int(request.key, 16) < 3:
                raise RequestRejectedError("blocked", "filtered")
            return await super().send_request(request)

    provider = FilteringProvider(RateLimit(100), latency=2)
    assert provider.simulate_run(200, prefix_count=1, rejected_count=3) < 10
    assert provider.cache_miss_count == 1


@pytest.mark.parametrize("template", ["chat", "single"])
@pytest.mark.parametrize("model", ["gpt-6-luna", "claude-sonnet-5-6"])
def test_shared_prefix_is_billed_as_cached(cli, server, model, template):
    server.latency = 0.1
    options = f"--data {create_toy_benchmark(60, train=120)} --shots 100 --select fixed --prompt {template}"
    [record] = cli.json(f"run --model {model} {options}")

    [prefix] = {call.marked_prefix for call in server.calls}
    assert prefix.count("Text: ") == 100
    assert server.prompt_cache.writes == 1
    [prompt] = cli.json(f"prompt {options}")  # The cache breakpoint must not change the messages.
    assert [message["content"] for message in prompt["messages"]] in [call.texts for call in server.calls]
    assert record["tasks"]["tone"]["cost"] < compute_uncached_cost(server.calls) / 2


@pytest.mark.parametrize("options", ["--select random", "--limit 1"])
def test_prefix_without_readers_is_not_written(cli, server, options):
    data = create_toy_benchmark(train=80)
    cli(f"run --model gpt-6-luna,claude-sonnet-5-6 --data {data} --shots 60 {options}")
    assert server.prompt_cache.writes == 0
    openai_calls = [call for call in server.calls if call.provider == "openai"]
    assert all(call.body["prompt_cache_options"] == {"mode": "explicit"} for call in openai_calls)


@pytest.mark.parametrize("model", ["gpt-6-luna", "claude-sonnet-4-6"])
def test_rotating_examples_adds_only_the_small_cost_that_the_dry_run_estimates(cli, server, model):
    # Like TiALD, this has 900 samples. The texts are ASCII, which the server and the dry run count alike.
    rng = random.Random(0)
    for split, row_count in {"train": 60, "test": 900}.items():
        rows = [
            {"text": rng.randbytes(500).hex(), "label": ("rude", "kind")[index % 2]}
            for index in range(row_count)
        ]
        write_csv(f"long/{split}.csv", rows)
    server.latency = 0.05
    costs = {}
    for select in ("rotate", "fixed"):
        command = f"run --model {model} --data long --shots 5 --select {select}"
        [estimate] = cli.json(command, "--dry-run")
        [record] = cli.json(command)
        costs[select] = record["tasks"]["label"]["cost"]
        assert estimate["cost"] == pytest.approx(costs[select], rel=0.1)
    assert costs["fixed"] < costs["rotate"] < 1.25 * costs["fixed"]


@pytest.mark.parametrize(
    ("options", "is_cached"),
    [
        ("--model claude-sonnet-4-6", True),
        ("--model gpt-4o", True),
        ("--model claude-haiku-4-5", False),  # The prefix is below this model's minimum length.
        ("--model gpt-4o --batch", False),
        ("--model gpt-4o --limit 1", False),
        ("--model gpt-4o --select random", False),
        ("--model gemini-2.5-flash", False),
    ],
)
def test_dry_run_discounts_only_guaranteed_cache_hits(cli, options, is_cached):
    data = create_toy_benchmark(train=120)
    [estimate] = cli.json(f"run --data {data} --shots 100 --select fixed --dry-run {options}")
    uncached_cost = compute_list_price(estimate["model"], estimate["input_tokens"], estimate["output_tokens"])
    if "--batch" in options:
        uncached_cost /= 2
    if is_cached:
        assert estimate["cost"] < 0.8 * uncached_cost
    else:
        assert estimate["cost"] == pytest.approx(uncached_cost, rel=0.01)
