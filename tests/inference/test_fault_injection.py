"""Randomized fault injection: errors, signals and restarts, with and without `--batch`.

Set FAULT_SEEDS in the environment to test more random histories.
"""

import os
import random
import signal
from collections import Counter

import pytest
from aiohttp import web

from harness.cli import main
from tests.helpers import (
    count_cached_responses,
    create_toy_benchmark,
    parse_sample_index,
    respond_with_gold_label,
)
from tests.loopback import MockResponse, make_error_response

SAMPLE_COUNT = 40
FILTERED_SAMPLES = {7, 31}
SHORT_TIMEOUTS = ["--max-retries", "1", "--outage-timeout", "1"]
TRANSIENT_ERRORS = [make_error_response(500), make_error_response(429), make_error_response(529)]
TRANSPORT_ERRORS = [MockResponse(drop=True), MockResponse(body="<html>")]  # impossible inside a batch
FATAL_ERRORS = [make_error_response(401), make_error_response(402), make_error_response(404)]
COMMANDS = ["run --data toy", "run --data toy --limit 15", "predict --labelled toy --data toy/test.csv"]


class FaultInjector:
    """The loopback server's hooks, which inject random faults and count the billed responses."""

    def __init__(self, rng):
        self.rng = rng
        self.fault_probability = 0
        self.has_sent_signal = False
        self.billed_counts = Counter()  # by model and sample text

    def respond(self, call):
        if not call.is_probe and parse_sample_index(call.sample) in FILTERED_SAMPLES:
            return make_error_response(400, "Interdit", "invalid_request_error")
        if self._should_fail(1 / 8) and signal.getsignal(signal.SIGTERM) and not self.has_sent_signal:
            self.has_sent_signal = True
            os.kill(os.getpid(), signal.SIGTERM)
        if self._should_fail(1 / 8):
            return self.rng.choice(FATAL_ERRORS)
        if self._should_fail():
            is_in_batch = not call.headers
            return self.rng.choice(TRANSIENT_ERRORS if is_in_batch else TRANSIENT_ERRORS + TRANSPORT_ERRORS)
        self.billed_counts[call.body["model"], call.sample] += 1
        return respond_with_gold_label(call)

    def fail_before_handler(self, request):
        if is_batch_route(request) and self._should_fail(1 / 2):
            return web.Response(status=self.rng.choice([401, 429, 500]))
        return None

    def fail_after_handler(self, request, response):
        """Replace the response to a request that the server has already processed."""
        if is_batch_route(request) and self._should_fail(1 / 2):
            return web.Response(status=self.rng.choice([200, 502]), text="<html>")
        return None

    def _should_fail(self, relative_probability=1):
        return self.rng.random() < self.fault_probability * relative_probability


def is_batch_route(request):
    return "batches" in request.path or "files" in request.path


@pytest.mark.parametrize("seed", range(int(os.environ.get("FAULT_SEEDS", 8))))
def test_each_sample_is_billed_exactly_once(cli, capsys, server, seed):
    rng = random.Random(seed)
    injector = FaultInjector(rng)
    models = rng.choice([["gpt-4o", "gpt-4.1"], ["claude-haiku-5-5", "claude-sonnet-5-6"]])
    server.respond = injector.respond
    server.before_route = injector.fail_before_handler
    server.intercept = injector.fail_after_handler
    server.latency = 0.005
    create_toy_benchmark(SAMPLE_COUNT)

    for command_index in range(4):
        injector.fault_probability = rng.choice([0.1, 0.3, 0.5])
        injector.has_sent_signal = False
        server.batches.expire_after = rng.choice([None, 5])
        command, *arguments = rng.choice(COMMANDS).split()
        if command == "run":
            arguments += ["--model", ",".join(models)]
        else:
            arguments += ["--model", models[0], "--output", f"{command_index}.csv"]
        arguments += rng.choice([[], ["--batch"], ["--batch"], ["--concurrency", "3"], ["--max-cost", "0.1"]])
        assert main([command, *arguments, *SHORT_TIMEOUTS]) in (0, 1), capsys.readouterr().err

    injector.fault_probability = 0
    batch_flags = rng.choice([[], ["--batch"]])
    records = cli.json("run --data toy --model", ",".join(models), *SHORT_TIMEOUTS, *batch_flags)
    expected_accuracy = pytest.approx(1 - len(FILTERED_SAMPLES) / SAMPLE_COUNT)
    assert [record["tasks"]["tone"]["accuracy"] for record in records] == [expected_accuracy] * 2
    sample_counts = [count for (_, text), count in injector.billed_counts.items() if text != "Hello."]
    assert sample_counts == [1] * 2 * (SAMPLE_COUNT - len(FILTERED_SAMPLES))
    assert len(sample_counts) <= count_cached_responses() <= injector.billed_counts.total()
