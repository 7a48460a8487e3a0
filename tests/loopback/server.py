"""The mock server's chat routes, with configurable latency, rate limits and faults."""

import asyncio
import json
import threading
import time
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass, field

from aiohttp import web

from tests.loopback.batches import BatchRoutes
from tests.loopback.prompt_cache import CacheUsage, PromptCache
from tests.loopback.responses import (
    MockResponse,
    ReceivedRequest,
    build_response_body,
    find_request_error,
    make_error_response,
)


@dataclass
class RateLimit:
    """A limit per second: a leaky bucket that holds one second's worth, or a one-second sliding window."""

    per_second: float
    kind: str = "requests"  # or "tokens"
    sends_headers: bool = True
    is_sliding_window: bool = False
    _window: deque = field(default_factory=deque)  # the time and the amount of each accepted request
    _level: float = 0.0
    _updated_at: float = 0.0

    def try_acquire(self, now, token_count):
        """Return whether a request of `token_count` tokens is accepted at time `now`, and count it if so."""
        amount = 1 if self.kind == "requests" else token_count
        if self.is_sliding_window:
            while self._window and self._window[0][0] <= now - 1:
                self._level -= self._window.popleft()[1]
        else:
            leaked_amount = (now - self._updated_at) * self.per_second
            self._level = max(0.0, min(self._level, self.per_second) - leaked_amount)
        self._updated_at = now
        if self._level + amount > self.per_second:
            return False
        self._level += amount
        if self.is_sliding_window:
            self._window.append((now, amount))
        return True

    def build_headers(self, provider):
        if not self.sends_headers:
            return {}
        limit_per_minute = str(round(60 * self.per_second))
        if provider == "openai":
            return {f"x-ratelimit-limit-{self.kind}": limit_per_minute}
        return {f"anthropic-ratelimit-{self.kind}-limit": limit_per_minute}


class LoopbackServer:
    """A context manager that serves on a background thread. Tests configure it by setting its attributes.

    `respond` is a function from a ReceivedRequest to a text, a MockResponse, or None for a default label.
    """

    def __init__(self, keep_calls=True, port=0):
        self.port = port
        self.keep_calls = keep_calls
        self.respond = lambda call: None
        self.before_route = lambda request: None  # may return an HTTP response, which skips the route
        self.intercept = lambda request, response: None  # may return a replacement for a route's response
        self.latency = 0.0  # seconds
        self.limit = None  # a RateLimit
        self.slots = None  # a semaphore that bounds how many requests are processed in parallel
        self.calls = []  # every chat request, including those that failed
        self.success_times = []  # the arrival time of each successful request
        self.rate_limited_count = 0  # the number of 429 responses that `limit` caused
        self.in_flight = self.max_in_flight = 0
        self.prompt_cache = PromptCache()
        self.batches = BatchRoutes(self)

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._released = asyncio.Event()
        self._released.set()
        app = web.Application(client_max_size=300_000_000, middlewares=[self._apply_hooks])
        app.add_routes(
            [
                web.post("/v1/chat/completions", self._handle_chat),
                web.post("/openai/v1/chat/completions", self._handle_chat),
                web.post("/v1/messages", self._handle_chat),
                *self.batches.build_routes(),
            ]
        )
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=4096).start())
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @property
    def environment(self):
        """The environment variables that point both SDKs at this server."""
        keys = {"OPENAI_API_KEY": "sk-planted-openai", "ANTHROPIC_API_KEY": "sk-planted-anthropic"}
        return {"OPENAI_BASE_URL": f"{self.url}/v1", "ANTHROPIC_BASE_URL": self.url, **keys}

    def hold(self):
        """Delay every successful response until `release` is called."""
        self._released.clear()

    def release(self):
        self._loop.call_soon_threadsafe(self._released.set)

    def build_response(self, call):
        """Return the MockResponse to `call`: a validation error, or else the result of `respond`."""
        if error_message := find_request_error(call):
            return make_error_response(400, error_message, "invalid_request_error")
        response = self.respond(call)
        if isinstance(response, MockResponse):
            return response
        return MockResponse(call.choose_default_label() if response is None else response)

    @web.middleware
    async def _apply_hooks(self, request, handler):
        if (early_response := self.before_route(request)) is not None:
            await request.read()
            return early_response
        response = await handler(request)
        replacement = self.intercept(request, response)
        return response if replacement is None else replacement

    async def _handle_chat(self, request):
        provider = "anthropic" if request.path.endswith("messages") else "openai"
        call = ReceivedRequest(provider, json.loads(await request.read()), request.headers, time.monotonic())
        if self.keep_calls:
            self.calls.append(call)
        headers = self.limit.build_headers(provider) if self.limit else {}
        if self.limit and not self.limit.try_acquire(call.time, call.tokens + 5):
            self.rate_limited_count += 1
            response = make_error_response(
                429, "Rate limit reached", "rate_limit_error", "rate_limit_exceeded", retry_after=1
            )
        else:
            response = self.build_response(call)
        if response.drop:
            request.transport.abort()
            return web.Response()

        cache_usage = CacheUsage()
        if response.status == 200:
            self.success_times.append(call.time)
            if self.keep_calls:
                cache_usage = self.prompt_cache.look_up(call, call.time)
            await self._simulate_latency()
            self.prompt_cache.store(cache_usage, time.monotonic())
        body = build_response_body(call, response, cache_usage.read_tokens, cache_usage.written_tokens)
        return web.Response(
            text=body if isinstance(body, str) else json.dumps(body),
            status=response.status,
            headers=headers | response.headers,
            content_type="application/json",
        )

    async def _simulate_latency(self):
        self.in_flight += 1
        self.max_in_flight = max(self.max_in_flight, self.in_flight)
        try:
            await self._released.wait()
            if self.latency:
                async with self.slots or nullcontext():
                    await asyncio.sleep(self.latency)
        finally:
            self.in_flight -= 1
