"""Sends one API model's requests concurrently, without the batch API, and stores each response on arrival."""

import asyncio
from dataclasses import replace
from functools import partial
from itertools import count

from harness.core.config import SchedulerConfig
from harness.core.protocols import (
    Answer,
    ParameterFallbackError,
    RemoteProvider,
    Request,
    RequestRejectedError,
    RetryableError,
)
from harness.inference.budget import Budget
from harness.inference.failure_classifier import FailureClassifier
from harness.inference.pricing import CostModel, estimate_input_tokens
from harness.inference.prompt_caching import PrefixAwareSendQueue, select_cacheable_prefixes
from harness.inference.rate_limiter import RateLimiter, RequestAttempt
from harness.inference.request_queue import STOP_POLL_INTERVAL_SECONDS, RequestQueue
from harness.inference.retry import call_with_retries

_REQUESTS_PER_YIELD = 16  # The producer yields to the event loop after starting this many requests.


class RequestScheduler:
    """A producer starts one task per request, once the budget and the rate limiter have admitted it.

    Requests are sent in rounds. Each round resends those that the `FailureClassifier` has not yet decided.
    """

    def __init__(
        self,
        queue: RequestQueue,
        api: RemoteProvider,
        failure_classifier: FailureClassifier,
        budget: Budget,
        config: SchedulerConfig,
    ) -> None:
        assert config.concurrency
        self._queue = queue
        self._api = api
        self._failure_classifier = failure_classifier
        self._budget = budget
        self._cost_model = CostModel(api, batch=False)
        self._retry_policy = config.retry_policy
        self._rate_limiter = RateLimiter(
            config.rpm,
            config.concurrency,
            api.is_first_party,
            config.retry_policy,
            on_wait=partial(queue.on_progress, 0),
        )
        self._tasks: set[asyncio.Task[Answer | None]] = set()
        self._in_flight_tasks: set[object] = set()  # those of `_tasks` that are waiting for the server
        self._send_queue = PrefixAwareSendQueue({}, ())  # of the current round
        self._cached_prefix_digests: set[str] = set()
        self._pending_prefix_digests: set[str] = set()  # of the prefixes that a request in flight is caching

    async def run(self) -> None:
        """Send requests until none is left to send or the queue stops.

        The responses in flight are awaited and stored, unless this coroutine is cancelled.
        """
        producer = asyncio.create_task(self._send_rounds())
        try:
            while not (producer.done() or self._queue.stop_reason):
                await asyncio.wait([producer], timeout=STOP_POLL_INTERVAL_SECONDS)
            # The requests in flight will be billed, so only the other tasks are cancelled.
            for task in (producer, *(self._tasks - self._in_flight_tasks)):
                task.cancel()
            await self._wait_for_tasks()
        finally:
            for task in (producer, *self._tasks):
                task.cancel()
            await asyncio.gather(producer, *self._tasks, return_exceptions=True)

    async def _send_rounds(self) -> None:
        queue, classifier = self._queue, self._failure_classifier
        try:
            while not queue.stop_reason and any(map(classifier.should_send, queue.pending)):
                if classifier.has_rejections:
                    await asyncio.sleep(self._retry_policy.probe_interval)
                if classifier.needs_probe:
                    await self._start_request(classifier.build_probe_request())
                await self._send_round()
                classifier.finalize_rejections()
        except Exception as error:
            queue.stop(error)

    async def _send_round(self) -> None:
        queue = self._queue
        prefixes = queue.get_pending_prefixes(self._failure_classifier.should_send)
        cacheable_prefixes = select_cacheable_prefixes(prefixes.values())
        ordered_prefixes = cacheable_prefixes if self._api.is_first_party else ()
        self._send_queue = PrefixAwareSendQueue(prefixes, ordered_prefixes)
        for request_index in count():
            while self._tasks and not queue.can_send(len(self._tasks)):
                await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
            key = await self._send_queue.get_next_key()
            if key is None or queue.stop_reason:
                break
            if self._failure_classifier.is_server_suspected:
                await self._probe_server()
            await self._start_request(queue.build_remote_request(key, cacheable_prefixes))
            if request_index % _REQUESTS_PER_YIELD == 0:
                await asyncio.sleep(0)
        await self._wait_for_tasks()

    async def _probe_server(self) -> None:
        """Raise RunAbortedError unless a request in flight, or else a probe request, succeeds."""
        await self._wait_for_tasks()  # Successes arrive later than rejections.
        if self._failure_classifier.is_server_suspected:
            await self._start_request(self._failure_classifier.build_probe_request())
            await self._wait_for_tasks()
            self._failure_classifier.confirm_server_health()

    async def _wait_for_tasks(self) -> None:
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def _start_request(self, request: Request) -> None:
        """Reserve the request's maximum cost, wait for admission, and start the task that sends it."""
        reserved_cost = await self._budget.reserve_request(self._cost_model, request)
        try:
            attempt = await self._acquire_attempt(estimate_input_tokens(request, self._api.name))
        except asyncio.CancelledError:
            self._budget.settle_reservation(reserved_cost, None)
            raise
        task = asyncio.create_task(self._process_request(request, attempt))
        self._tasks.add(task)
        task.add_done_callback(partial(self._finish_request, request.key, reserved_cost))

    async def _acquire_attempt(self, estimated_tokens: float) -> RequestAttempt:
        reserved_tokens = self._api.max_tokens if self._api.reserves_max_tokens else None
        return await self._rate_limiter.acquire(estimated_tokens, reserved_tokens or 0)

    def _finish_request(self, key: str, reserved_cost: float, task: asyncio.Task[Answer | None]) -> None:
        self._tasks.discard(task)
        self._budget.settle_reservation(reserved_cost, None if task.cancelled() else task.result())
        self._send_queue.mark_finished(key, was_answered=key not in self._queue.pending)

    async def _process_request(self, request: Request, first_attempt: RequestAttempt) -> Answer | None:
        """Send `request` with retries and record the outcome. Return the billed response, if there is one."""
        classifier = self._failure_classifier
        sequence_number = classifier.take_sequence_number()
        admitted_attempts = [first_attempt]

        async def run_attempt() -> Answer:
            if admitted_attempts:
                attempt = admitted_attempts.pop()
            else:
                attempt = await self._acquire_attempt(first_attempt.estimated_tokens)
            try:
                return await self._send_attempt(request, attempt)
            except RetryableError as error:
                classifier.record_failure(request.key, error)
                self._rate_limiter.record_failure(attempt, error)
                if self._queue.stop_reason:
                    raise self._queue.stop_reason from None
                raise

        billed_response = None
        try:
            try:
                response = await call_with_retries(run_attempt, self._retry_policy)
                billed_response = self._cost_model.attach_cost(response)
                classifier.record_success(request.key, sequence_number, billed_response)
            except (RequestRejectedError, ParameterFallbackError) as error:
                billed_response = error.billed_response and self._cost_model.attach_cost(
                    error.billed_response
                )
                if billed_response:
                    self._queue.store_unmatched_response(billed_response)
                classifier.record_failure(request.key, error)
            except RetryableError:
                classifier.mark_retries_exhausted(request.key)
        except Exception as error:  # This includes errors from the handlers above, such as a full disk.
            self._queue.stop(error)
        return billed_response

    async def _send_attempt(self, request: Request, attempt: RequestAttempt) -> Answer:
        task = asyncio.current_task()
        digest_to_cache = request.prefix.digest if request.prefix else None
        if digest_to_cache in self._cached_prefix_digests:
            digest_to_cache = None
        elif digest_to_cache in self._pending_prefix_digests:
            # A prompt cache write costs extra, so while one request writes a prefix, no other marks it.
            request = replace(request, prefix=None)
            digest_to_cache = None
        elif digest_to_cache:
            self._pending_prefix_digests.add(digest_to_cache)

        self._in_flight_tasks.add(task)
        try:
            self._queue.require_running()
            with self._queue.track_in_flight():
                response, header_limits = await self._api.send_request(request)
            if digest_to_cache:
                self._cached_prefix_digests.add(digest_to_cache)
            self._rate_limiter.record_success(attempt, header_limits, response.usage)
            return response
        finally:
            self._pending_prefix_digests.discard(digest_to_cache)
            self._in_flight_tasks.discard(task)
            self._rate_limiter.release()
