"""Admission control for the requests to one API model.

`RateLimiter` admits an attempt when three conditions hold:

- `AdaptiveRateLimit`: enough time has passed since the previous attempt. The rate follows the limits in the
  response headers, and is decreased multiplicatively after a 429 response.
- `AdaptiveConcurrencyLimit`: few enough requests are in flight. The limit follows AIMD (additive increase,
  multiplicative decrease), with rising latency as the congestion signal.
- No pause is in effect. A 429 response pauses sending, and consecutive failures open a circuit breaker, which
  admits one probe request per `RetryPolicy.probe_interval`.

Times are in seconds on the event loop's clock, and rates are in requests per second.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from harness.core.errors import RunAbortedError
from harness.core.protocols import RetryableError, RetryPolicy, TokenUsage

_INITIAL_RATE = 16.0
_SLOW_START_DOUBLING_SECONDS = 0.2
_HEADER_LIMIT_FRACTION = 0.99  # the fraction of a limit in the response headers that is used
_RATE_DECREASE_FACTOR = 0.9

_MIN_CONCURRENCY = 4
_INITIAL_SELF_HOSTED_CONCURRENCY = 32
_CEILING_RECOVERY_WINDOWS = 4  # The ceiling grows by 1 after this many times `ceiling` successes.

_MAX_CONSECUTIVE_FAILURES = 8  # This many open the circuit breaker, or twice as many 429 responses.
_MAX_MERGED_BURSTS = 4  # A burst of 429 responses counts as one failure, until this many in a row.
_MAX_TIMER_LAG_SECONDS = 0.02  # A timer that fires up to this late does not lower the rate.


class ProviderUnavailableError(RunAbortedError):
    """The circuit breaker timed out: the server is down, or only samples that always fail remain."""


@dataclass(slots=True)
class RequestAttempt:
    """One attempt at a request, which `RateLimiter.acquire` has admitted."""

    sequence_number: int
    sent_at: float
    estimated_tokens: float  # of the input
    reserved_tokens: int  # output tokens that the server counts against its limit, however few are generated
    in_flight: int  # the number of requests in flight, including this one
    was_rate_limited: bool = False


@dataclass
class _CircuitBreakerState:
    """An open circuit breaker."""

    last_sequence_number: int  # of the last attempt that was sent before the breaker opened
    deadline: float  # A failure after this time aborts the run.


class RateLimiter:
    """Admits attempts in FIFO order. Call `release` once for each `acquire`, and record each outcome.

    `rpm` and `max_concurrency` are upper bounds on the adaptive limits. `is_first_party` is true for a
    provider's own model, whose server is assumed to be large. `on_wait` receives the reason for each wait.
    """

    def __init__(
        self,
        rpm: float | None,
        max_concurrency: int,
        is_first_party: bool,
        policy: RetryPolicy,
        on_wait: Callable[[str], None],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._rate_limit = AdaptiveRateLimit(self._loop.time(), rpm)
        self._concurrency_limit = AdaptiveConcurrencyLimit(max_concurrency, is_first_party)
        self._is_first_party = is_first_party
        self._policy = policy
        self._on_wait = on_wait
        self._admission_lock = asyncio.Lock()
        self._wake_up = asyncio.Event()
        self._sent_count = 0
        self._in_flight = 0
        self._last_attempt: RequestAttempt | None = None
        self._last_scheduled_at = 0.0
        self._paused_until = 0.0
        self._pause_reason = ""
        self._failure_streaks: dict[int, int] = {}  # each streak's length, by its last sequence number
        self._burst_end = 0  # the sequence number of the last attempt in the latest burst of 429 responses
        self._open_breaker: _CircuitBreakerState | None = None
        self._has_connected = False

    async def acquire(self, estimated_tokens: float, reserved_tokens: int) -> RequestAttempt:
        """Wait until one more request may be sent, and return its attempt."""
        async with self._admission_lock:
            while True:
                now = self._loop.time()
                is_at_concurrency_limit = self._in_flight >= self._concurrency_limit.limit
                scheduled_at = now
                if self._last_attempt:
                    scheduled_at = self._last_scheduled_at + self._rate_limit.compute_send_interval(
                        now, self._last_attempt, self._concurrency_limit.rate
                    )
                delay = max(scheduled_at, self._paused_until) - now
                if delay <= 0 and not is_at_concurrency_limit:
                    break
                if self._paused_until > now:
                    self._on_wait(self._pause_reason)
                else:
                    self._on_wait("" if is_at_concurrency_limit else "at the rate limit")
                # The limits change over time, so they are checked again even if no request finishes.
                await self._wait_for_release(timeout=1 if is_at_concurrency_limit else min(delay, 0.05))

            self._last_scheduled_at = max(scheduled_at, now - _MAX_TIMER_LAG_SECONDS)
            self._sent_count += 1
            self._in_flight += 1
            attempt = RequestAttempt(
                self._sent_count, now, estimated_tokens, reserved_tokens, self._in_flight
            )
            self._last_attempt = attempt
            self._rate_limit.record_attempt(attempt)
            if self._open_breaker:
                self._paused_until = now + self._policy.probe_interval
            return attempt

    def release(self) -> None:
        self._in_flight -= 1
        self._wake_up.set()

    def record_success(
        self, attempt: RequestAttempt, header_limits: Mapping[str, float], usage: TokenUsage | None
    ) -> None:
        """Update both limits, and close the circuit breaker if `attempt` was sent after it opened."""
        now = self._loop.time()
        self._has_connected = True
        self._rate_limit.record_success(now, attempt, header_limits, usage)
        has_header_limits = bool(self._rate_limit.header_limits)
        self._concurrency_limit.record_success(now, attempt, self._in_flight, has_header_limits)
        if breaker := self._open_breaker:
            if attempt.sequence_number > breaker.last_sequence_number:
                self._open_breaker = None
                self._paused_until = 0.0
                self._failure_streaks.clear()
            else:
                breaker.deadline = max(breaker.deadline, now + self._policy.outage_timeout)

    def record_failure(self, attempt: RequestAttempt, error: RetryableError) -> None:
        """Lower the limits, pause, or open the circuit breaker, depending on `error`.

        Raises ProviderUnavailableError if the breaker has been open for longer than the policy's timeout.
        """
        now = self._loop.time()
        is_rate_limited = error.status_code == 429
        self._has_connected |= error.status_code is not None
        starts_streak = attempt.sequence_number - 1 not in self._failure_streaks
        streak = self._extend_failure_streak(attempt, is_rate_limited=is_rate_limited)

        if is_rate_limited:
            self._rate_limit.record_rate_limit_error(
                now, attempt, error.rate_limits, starts_streak=starts_streak
            )
            send_interval = self._rate_limit.compute_send_interval(now, attempt, 0)
            backoff = min(1.0, 2 ** min(streak, 12) * send_interval / 2)
            # Retry-After is in whole seconds, so 1 can stand for much less. It then delays only this request.
            pause = error.retry_after if error.retry_after > 1 else backoff
            self._pause_until(now + pause, "waiting: rate limited")

        max_streak = _MAX_CONSECUTIVE_FAILURES * (2 if is_rate_limited else 1)
        if streak >= max_streak and not self._open_breaker:
            timeout = self._policy.outage_timeout if self._has_connected else self._policy.connect_timeout
            self._open_breaker = _CircuitBreakerState(self._sent_count, now + timeout + error.retry_after)

        # A self-hosted server has an unknown capacity, so the load may be the cause of its 5xx responses.
        is_server_error = (error.status_code or 0) >= 500
        if error.is_overloaded or (self._open_breaker and is_server_error and not self._is_first_party):
            self._concurrency_limit.record_overload(now, attempt)

        if self._open_breaker:
            if now > self._open_breaker.deadline:
                raise ProviderUnavailableError(
                    f"The provider keeps failing ({error}). Check its address and status, then rerun the "
                    "command."
                )
            self._pause_until(now + self._policy.probe_interval, f"waiting: {str(error)[:60]}")

    async def _wait_for_release(self, timeout: float) -> None:
        self._wake_up.clear()
        timer = self._loop.call_later(timeout, self._wake_up.set)
        await self._wake_up.wait()
        timer.cancel()

    def _extend_failure_streak(self, attempt: RequestAttempt, *, is_rate_limited: bool) -> int:
        """Return the number of consecutive failures that end with `attempt`.

        They are counted in the order of sending, because failures arrive sooner than successes.
        """
        streak = self._failure_streaks.pop(attempt.sequence_number - 1, 0)
        # The attempts that were sent before a 429 response arrived are one burst. Their 429 responses
        # indicate a rate limit, not an outage, so they count once.
        is_in_known_burst = attempt.sequence_number <= self._burst_end
        if not (is_rate_limited and is_in_known_burst and 0 < streak <= _MAX_MERGED_BURSTS):
            streak += 1
        if is_rate_limited and not is_in_known_burst:
            self._burst_end = self._sent_count
        self._failure_streaks[attempt.sequence_number] = streak
        return streak

    def _pause_until(self, end_time: float, reason: str) -> None:
        self._paused_until = max(self._paused_until, end_time)
        self._pause_reason = reason


class _RateReduction(NamedTuple):
    """The latest decrease of the rate after a 429 response."""

    last_attempt: RequestAttempt  # the last one that was sent at the previous rate
    rate: float


class AdaptiveRateLimit:
    """A request rate below `rpm`, below the limits in the headers, and below any that only 429s reveal.

    Without headers, the rate grows exponentially (slow start) until the first 429 response.
    """

    def __init__(self, now: float, rpm: float | None) -> None:
        self.header_limits: Mapping[str, float] = {}  # per minute, by kind, such as "requests" or "tokens"
        self._slow_start_time = now
        self._min_interval = 60 / rpm if rpm else 0.0
        self._usage_ratios: dict[str, float] = {}  # by kind, the EWMA of counted tokens per estimated token
        self._recent_attempts: deque[RequestAttempt] = deque()  # those of the last second, and at least 5
        self._reduction: _RateReduction | None = None
        self._last_sequence_number = 0
        self._has_succeeded = False

    def compute_send_interval(self, now: float, attempt: RequestAttempt, concurrency_rate: float) -> float:
        """Return the seconds to wait after `attempt`, which depend on its size.

        `concurrency_rate` is `AdaptiveConcurrencyLimit.rate`, a lower bound on the rate during slow start.
        """
        intervals = [self._min_interval, 1 / self._compute_learned_rate(now, concurrency_rate)]
        for kind, limit_per_minute in self.header_limits.items():
            usage = self._estimate_limit_usage(kind, attempt)
            intervals.append(60 * usage / limit_per_minute / _HEADER_LIMIT_FRACTION)
        return max(intervals)

    def record_attempt(self, attempt: RequestAttempt) -> None:
        self._last_sequence_number = attempt.sequence_number
        self._recent_attempts.append(attempt)
        while len(self._recent_attempts) > 5 and self._recent_attempts[0].sent_at < attempt.sent_at - 1:
            self._recent_attempts.popleft()

    def record_success(
        self,
        now: float,
        attempt: RequestAttempt,
        header_limits: Mapping[str, float],
        usage: TokenUsage | None,
    ) -> None:
        if not self._has_succeeded:
            # Only a few requests are sent before the first response, so no rate has been tested yet.
            self._slow_start_time = now
            self._has_succeeded = True
        # The response to a request from before a reduction may still state the previous limits.
        if header_limits and not (self.header_limits and self._precedes_reduction(attempt)):
            self.header_limits = header_limits
        if usage and header_limits:
            counted_tokens = {
                "tokens": usage.input if attempt.reserved_tokens else usage.input + usage.output,
                "input-tokens": usage.input - usage.cache_read,
                "output-tokens": usage.output,
            }
            for kind, token_count in counted_tokens.items():
                ratio = token_count / attempt.estimated_tokens
                self._usage_ratios[kind] = _update_ewma(self._usage_ratios.get(kind), ratio)

    def record_rate_limit_error(
        self, now: float, attempt: RequestAttempt, header_limits: Mapping[str, float], *, starts_streak: bool
    ) -> None:
        """Decrease the rate multiplicatively, once for consecutive 429 responses."""
        attempt.was_rate_limited = True
        self.header_limits = header_limits or self.header_limits
        if not starts_streak or self._precedes_reduction(attempt):
            return
        accepted_count = sum(not recent.was_rate_limited for recent in self._recent_attempts)
        accepted_rate = accepted_count / max(1, now - self._recent_attempts[0].sent_at)
        max_rate = self._compute_learned_rate(now, math.inf)
        # A server with a one-second sliding window may still count requests from before the last reduction.
        if not self._reduction or attempt.sent_at > self._reduction.last_attempt.sent_at + 1:
            max_rate *= _RATE_DECREASE_FACTOR
        new_rate = min(_RATE_DECREASE_FACTOR * (accepted_rate or _INITIAL_RATE), max_rate)
        self._reduction = _RateReduction(self._recent_attempts[-1], new_rate)

    def _estimate_limit_usage(self, kind: str, attempt: RequestAttempt) -> float:
        """Return the requests or tokens that `attempt` counts against the header limit `kind`."""
        if kind == "requests":
            return 1
        default_ratio = 0 if kind == "output-tokens" else 1
        tokens = attempt.estimated_tokens * self._usage_ratios.get(kind, default_ratio)
        return tokens + attempt.reserved_tokens if kind == "tokens" else tokens

    def _compute_learned_rate(self, now: float, concurrency_rate: float) -> float:
        """Return the rate that the 429 responses so far allow, apart from the header limits."""
        if self._reduction:
            # The rate first grows linearly, to stay near the one that failed. It then grows exponentially, in
            # case the limit has been raised. `age` is in seconds, or in units of 5 requests at a low rate.
            last_attempt, reduced_rate = self._reduction
            sent_count = self._last_sequence_number - last_attempt.sequence_number
            age = min(now - last_attempt.sent_at, sent_count / 5, 30)
            return reduced_rate * (1 + 0.03 * age + 0.15 * (math.exp2(max(0, age - 2)) - 1))
        if self.header_limits:
            return math.inf
        # Slow start follows the clock, not the responses: a success takes a full latency to arrive, whereas a
        # 429 response arrives immediately.
        doubling_count = min(20, (now - self._slow_start_time) / _SLOW_START_DOUBLING_SECONDS)
        return max(concurrency_rate, _INITIAL_RATE * math.exp2(doubling_count))

    def _precedes_reduction(self, attempt: RequestAttempt) -> bool:
        if self._reduction is None:
            return False
        return attempt.sequence_number <= self._reduction.last_attempt.sequence_number


class AdaptiveConcurrencyLimit:
    """An AIMD limit on the requests in flight, which uses latency to detect queueing on the server.

    The window grows while the latency stays near that of an idle server, and shrinks when it exceeds a
    multiple of it. A separate ceiling is halved when the server fails under load, and recovers slowly.
    """

    def __init__(self, max_concurrency: int, is_first_party: bool) -> None:
        self._max_concurrency = max_concurrency
        self._is_first_party = is_first_party
        # During the warm-up, only the rate limit bounds a first-party model. None means that it has ended.
        self._warm_up_end: float | None = math.inf
        self._window = float(max_concurrency if is_first_party else _INITIAL_SELF_HOSTED_CONCURRENCY)
        self._min_latency = math.inf
        self._idle_latency_ewma: float | None = None  # of requests sent with few others in flight
        self._latency_ewma: float | None = None
        self._in_flight_ewma: float | None = None
        self._ceiling = math.inf
        self._ceiling_lowered_at = -math.inf

    @property
    def limit(self) -> int:
        return int(min(self._max_concurrency, self._window, self._ceiling))

    @property
    def rate(self) -> float:
        """The rate that keeps `limit` requests in flight (Little's law), or 0 during the warm-up."""
        if self._latency_ewma and self._warm_up_end is None:
            return self.limit / self._latency_ewma
        return 0.0

    def record_success(
        self, now: float, attempt: RequestAttempt, in_flight: int, has_header_limits: bool
    ) -> None:
        latency = max(now - attempt.sent_at, 1e-4)
        if self._latency_ewma is None:
            # One response cannot distinguish a small server that queues from a large one that is slow.
            self._warm_up_end = now + 0.9 * latency if self._is_first_party else now
        if self._warm_up_end is not None and now >= self._warm_up_end:
            self._window = (
                self._max_concurrency if has_header_limits else max(in_flight, 2 * _MIN_CONCURRENCY)
            )
            self._warm_up_end = None

        self._ceiling += 1 / (_CEILING_RECOVERY_WINDOWS * self._ceiling)
        self._min_latency = min(self._min_latency, latency)
        self._latency_ewma = _update_ewma(self._latency_ewma, latency)
        self._in_flight_ewma = _update_ewma(self._in_flight_ewma, attempt.in_flight)
        if self._idle_latency_ewma is None or attempt.in_flight <= _MIN_CONCURRENCY:
            self._idle_latency_ewma = _update_ewma(self._idle_latency_ewma, latency, weight=0.4)

        # A server that sends rate limit headers has that capacity, so its slow responses are rarely queueing.
        max_latency = 3 * self._idle_latency_ewma + (10 if has_header_limits else 0.5)
        if self._latency_ewma > max_latency:
            sustainable_window = self._in_flight_ewma * max_latency / self._latency_ewma
            self._window = max(_MIN_CONCURRENCY, min(self._window, sustainable_window))
        elif 2 * in_flight >= self._window:  # The window grows only while at least half of it is used.
            is_near_min_latency = latency < 1.25 * self._min_latency + 0.01
            self._window += 7 if is_near_min_latency else 1

    def record_overload(self, now: float, attempt: RequestAttempt) -> None:
        """Halve the ceiling, once for all the attempts that were in flight together."""
        if attempt.sent_at > self._ceiling_lowered_at:
            self._ceiling = max(1, min(self._ceiling, attempt.in_flight) / 2)
            self._ceiling_lowered_at = now


def _update_ewma(average: float | None, value: float, weight: float = 0.2) -> float:
    """Return the exponentially weighted moving average (EWMA) after `value`, which gets `weight`."""
    return value if average is None else average + weight * (value - average)
