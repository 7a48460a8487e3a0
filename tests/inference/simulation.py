"""A simulated API for the real scheduler and rate limiter, on an event loop with virtual time."""

import asyncio
import random
import selectors
from pathlib import Path

from harness.core.config import SchedulerConfig
from harness.core.protocols import Answer, PromptPrefix, Request, RetryableError, TokenUsage
from harness.inference.budget import Budget
from harness.inference.failure_classifier import FailureClassifier
from harness.inference.model_registry import PromptedModel
from harness.inference.request_queue import RequestQueue
from harness.inference.response_cache import ResponseCache
from harness.inference.scheduler import RequestScheduler

USAGE = TokenUsage(input=95, output=5)


class VirtualTimeEventLoop(asyncio.SelectorEventLoop):
    """An event loop that advances its clock instead of waiting."""

    def __init__(self):
        self.now = 0.0
        loop = self

        class NonBlockingSelector(selectors.SelectSelector):
            def select(self, timeout=None):
                loop.now += max(timeout, 1e-6)
                return []

        super().__init__(NonBlockingSelector())

    def time(self):
        return self.now


class FakeRequestBuilder:
    """Builds identical prompts. Each row other than 0 has its own cacheable prefix."""

    decode = "generate"

    def build_request(self, key, row):
        return Request(key, [{"role": "user", "content": "x" * 200}], (), 0, self.get_prefix(row))

    def get_prefix(self, row):
        return PromptPrefix(1, 0, "x" * 4000 if row else "", str(row))

    def is_invalid_response(self, response, row):
        return False


class SimulatedProvider:
    """A RemoteProvider with a RateLimit, a log-normal latency and `slot_count` parallel workers.

    `on_request(provider, now)` is called when a request arrives, and may change the provider. Each request
    blocks the event loop for `cpu_seconds`, and then takes `network_delay` to arrive. Times are in seconds.
    """

    name = "simulated"
    max_tokens = 10
    reserves_max_tokens = False

    def __init__(
        self,
        limit=None,
        latency=0.3,
        *,
        latency_sigma=0.0,
        is_first_party=True,
        slot_count=10**6,
        network_delay=0.002,
        cpu_seconds=0.0,
        on_request=lambda provider, now: None,
    ):
        self.identity = {"provider": "openai", "endpoint": "http://127.0.0.1"}
        self.parameter_fallbacks = {}
        self.is_first_party = is_first_party
        self.limit = limit
        self.is_down = False
        self.accepted_times = []
        self.rate_limited_count = 0
        self.max_response_time = 0.0
        self._latency = latency
        self._latency_sigma = latency_sigma
        self._slots = asyncio.Semaphore(slot_count)
        self._network_delay = network_delay
        self._cpu_seconds = cpu_seconds
        self._on_request = on_request
        self._rng = random.Random(0)

    async def send_request(self, request):
        loop = asyncio.get_running_loop()
        loop.now += self._cpu_seconds
        await asyncio.sleep(self._network_delay)
        arrived_at = loop.time()
        self._on_request(self, arrived_at)
        header_limits = {}
        if self.limit and self.limit.sends_headers:
            header_limits[self.limit.kind] = 60 * self.limit.per_second
        if self.is_down:
            raise RetryableError("down", status_code=503)
        if self.limit and not self.limit.try_acquire(arrived_at, USAGE.input + USAGE.output):
            self.rate_limited_count += 1
            raise RetryableError("slow down", status_code=429, retry_after=1, rate_limits=header_limits)
        self.accepted_times.append(arrived_at)
        async with self._slots:
            await asyncio.sleep(self._latency * self._rng.lognormvariate(0, self._latency_sigma))
        self.max_response_time = max(self.max_response_time, loop.time() - arrived_at)
        return Answer("a", usage=USAGE), header_limits

    def simulate_run(self, request_count, *, rpm=None, concurrency=4096, prefix_count=0, rejected_count=0):
        """Return the virtual seconds that the requests take. All but `rejected_count` must succeed.

        The requests are divided evenly among `prefix_count` cacheable prefixes.
        """
        model = PromptedModel(self.name, self.identity, api=self)
        queue = RequestQueue(model, ResponseCache(Path("unused"), dry_run=True))
        builder = FakeRequestBuilder()
        for index in range(request_count):
            row = 1 + index * prefix_count // request_count if prefix_count else 0
            queue.pending[f"{index:064x}"] = builder, row
        config = SchedulerConfig(rpm=rpm, concurrency=concurrency)

        async def run_scheduler():
            await RequestScheduler(queue, self, FailureClassifier(queue), Budget(None), config).run()
            queue.require_running()
            return asyncio.get_running_loop().time()

        with asyncio.Runner(loop_factory=VirtualTimeEventLoop) as runner:
            duration = runner.run(run_scheduler())
        assert queue.response_count == request_count - rejected_count
        return duration

    def measure_rate(self, start_time, end_time):
        """Return the accepted requests per second between the two virtual times."""
        accepted_count = sum(start_time <= time < end_time for time in self.accepted_times)
        return accepted_count / (end_time - start_time)
