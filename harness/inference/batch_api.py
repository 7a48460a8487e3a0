"""Submits requests to a provider's batch API and polls for the results.

A batch is recorded in the cache before it is submitted, so that a restarted command reattaches to it and is
not billed twice. The record is closed only when the batch can yield no more results.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from itertools import chain, count

from harness.core.config import SchedulerConfig
from harness.core.console import log_info
from harness.core.errors import RunAbortedError
from harness.core.protocols import (
    Answer,
    BatchApi,
    BatchStatus,
    ParameterFallbackError,
    RemoteProvider,
    Request,
    RequestRejectedError,
    RetryableError,
    RetryPolicy,
)
from harness.inference.budget import Budget
from harness.inference.failure_classifier import FailureClassifier
from harness.inference.pricing import CalibratedCostModel
from harness.inference.request_queue import STOP_POLL_INTERVAL_SECONDS, RequestQueue
from harness.inference.response_cache import OpenBatch
from harness.inference.retry import call_with_retries

_MAX_ROUNDS_WITHOUT_PROGRESS = 2
_MAX_CLOCK_SKEW_SECONDS = 300  # between this machine and the provider
_POLL_BACKOFF_FACTOR = 1.5

BatchPayload = dict[str, bytes]  # each encoded request, by request key
BatchOutcomes = dict[str, Answer | Exception]  # by request key


class BatchSubmitter:
    """Sends one model's pending requests in rounds. A round submits batches and stores their results."""

    def __init__(
        self,
        queue: RequestQueue,
        api: RemoteProvider,
        failure_classifier: FailureClassifier,
        budget: Budget,
        config: SchedulerConfig,
    ) -> None:
        assert api.batch_api
        self._queue = queue
        self._api = api
        self._batch_api = api.batch_api
        self._failure_classifier = failure_classifier
        self._budget = budget
        self._cost_model = CalibratedCostModel(api)
        self._retry_policy = config.retry_policy
        self._poller = BatchPoller(queue, api.batch_api, config.retry_policy, config.abandon_batches)
        self._reservations: dict[str, float] = {}  # dollars, by request key
        self._max_round_size: int | None = None  # set once a batch has exceeded the account's queue limit
        self._has_filled_budget = False

    async def reattach_open_batches(self) -> None:
        """Wait for the batches of earlier commands that hold pending requests, and store their responses."""
        queue = self._queue
        for batch in queue.cache.list_open_batches(queue.model.key):
            if not any(key in queue.pending for key in batch.keys):
                continue
            if batch.id:
                log_info(f"{queue.model.name}: reattached to batch {batch.id}.")
            _, outcomes = await self._poller.fetch_results(batch)
            # The errors of an earlier command, such as an account without credit, may not apply to this one.
            responses: BatchOutcomes = {
                key: outcome for key, outcome in outcomes.items() if isinstance(outcome, Answer)
            }
            self._record_results(batch, self._failure_classifier.take_sequence_number(), None, responses)

    async def run(self) -> None:
        """Submit the pending requests, and then resubmit those that got no response."""
        rounds_without_progress = 0
        while not self._queue.stop_reason and rounds_without_progress < _MAX_ROUNDS_WITHOUT_PROGRESS:
            first_request = next(self._queue.iter_remote_requests(self._failure_classifier.should_send), None)
            if first_request is None:
                return
            state_before = self._progress_state
            # This waits for other models' reservations, and raises if not even one request fits the budget.
            reserved_cost = await self._budget.reserve_request(self._cost_model, first_request)
            self._budget.settle_reservation(reserved_cost, None)
            try:
                await self._send_round()
            finally:
                while self._reservations:
                    _, reserved_cost = self._reservations.popitem()
                    self._budget.settle_reservation(reserved_cost, None)
            if self._progress_state == state_before:
                rounds_without_progress += 1

    @property
    def _progress_state(self) -> object:
        """A value that changes whenever a round makes progress."""
        return len(self._queue.pending), self._max_round_size, self._api.parameter_fallbacks

    async def _send_round(self) -> None:
        classifier = self._failure_classifier
        sequence_number = classifier.take_sequence_number()
        probe_requests = [classifier.build_probe_request()] if classifier.needs_probe else []
        pending_requests = self._queue.iter_remote_requests(classifier.should_send)
        requests = self._reserve_requests(chain(probe_requests, pending_requests))
        batches = [
            await self._submit_batch(payload, sequence_number) for payload in self._iter_payloads(requests)
        ]
        for batch in filter(None, batches):
            status, outcomes = await self._poller.fetch_results(batch)
            self._record_results(batch, sequence_number, status, outcomes)
        classifier.finalize_rejections()

    def _reserve_requests(self, requests: Iterable[Request]) -> list[Request]:
        """Return the leading requests that fit the budget and the queue limit, and reserve their cost."""
        reserved_requests: list[Request] = []
        for request in requests:
            if len(reserved_requests) == self._max_round_size:
                break
            reserved_cost = self._budget.try_reserve_request(self._cost_model, request)
            if reserved_cost is None:
                # A round can take a day, so once a round with calibrated costs has filled the budget, the
                # small remainder stays unspent.
                if self._has_filled_budget:
                    raise self._budget.build_exhausted_error("the remaining requests would exceed it")
                self._has_filled_budget = self._cost_model.is_calibrated
                break
            self._reservations[request.key] = reserved_cost
            self._cost_model.register_request(request)
            reserved_requests.append(request)
        return reserved_requests

    def _iter_payloads(self, requests: Iterable[Request]) -> Iterator[BatchPayload]:
        """Yield the encoded `requests` in batches within the provider's limits on requests and bytes."""
        max_requests, max_bytes = self._batch_api.batch_limits
        payload: BatchPayload = {}
        byte_count = 0
        for request in requests:
            line = self._batch_api.encode_batch_request(request)
            if payload and (len(payload) == max_requests or byte_count + len(line) >= max_bytes):
                yield payload
                payload, byte_count = {}, 0
            payload[request.key] = line
            byte_count += len(line) + 1
        if payload:
            yield payload

    async def _submit_batch(self, payload: BatchPayload, sequence_number: int) -> OpenBatch | None:
        """Submit `payload` with retries and return its batch, or None if its results are already recorded."""
        queue = self._queue
        queue.require_running()
        batch = queue.cache.begin_batch(queue.model.key, self._batch_api.account_fingerprint, list(payload))
        attempt_indices = count()

        async def attempt_submission() -> OpenBatch | None:
            if next(attempt_indices) > 0:  # An attempt that raised may still have created the batch.
                status, outcomes = await self._poller.fetch_results(batch)
                if status:
                    self._record_results(batch, sequence_number, status, outcomes)
                    return None
            try:
                queue.require_running()
                with queue.track_in_flight():
                    batch_id = await self._batch_api.submit_batch(list(payload.values()))
            except RunAbortedError:
                queue.cache.end_batch(batch)
                raise
            except RequestRejectedError as error:
                queue.cache.end_batch(batch)
                raise RunAbortedError(f"The batch was rejected ({error}). Run without --batch.") from None
            log_info(
                f"{queue.model.name}: submitted batch {batch_id} with {len(payload):,} requests. "
                "If you stop the command, rerun it to reattach to the batch."
            )
            return queue.cache.set_batch_id(batch, batch_id)

        return await call_with_retries(attempt_submission, self._retry_policy)

    def _record_results(
        self, batch: OpenBatch, sequence_number: int, status: BatchStatus | None, outcomes: BatchOutcomes
    ) -> None:
        """Record each request's outcome, and close the batch's record."""
        for key, outcome in outcomes.items():
            if isinstance(outcome, Answer):
                self._failure_classifier.record_success(key, sequence_number, self._charge_cost(key, outcome))
            elif isinstance(outcome, RetryableError | RequestRejectedError | ParameterFallbackError):
                if not isinstance(outcome, RetryableError) and outcome.billed_response:
                    self._queue.store_unmatched_response(self._charge_cost(key, outcome.billed_response))
                self._failure_classifier.record_failure(key, outcome)
            else:
                self._queue.stop(outcome)
        self._queue.cache.end_batch(batch)
        if status and status.exceeds_queue_limit and len(batch.keys) > 1:
            self._max_round_size = len(batch.keys) // 2
        elif status and status.failure_reason:
            self._queue.stop(RunAbortedError(f"Batch {batch.id} failed: {status.failure_reason}"))

    def _charge_cost(self, key: str, response: Answer) -> Answer:
        """Settle the reservation of request `key`, and return `response` with its cost."""
        priced_response = self._cost_model.attach_cost(response)
        self._cost_model.record_usage(key, priced_response)
        if key in self._reservations:
            self._budget.settle_reservation(self._reservations.pop(key), priced_response)
        return priced_response


class BatchPoller:
    """Polls a submitted batch with exponential backoff, and downloads its results."""

    def __init__(
        self, queue: RequestQueue, batch_api: BatchApi, policy: RetryPolicy, abandon_batches: bool
    ) -> None:
        self._queue = queue
        self._batch_api = batch_api
        self._policy = policy
        self._abandon_batches = abandon_batches

    async def fetch_results(self, batch: OpenBatch) -> tuple[BatchStatus | None, BatchOutcomes]:
        """Wait for `batch` to end, and return its status and outcomes.

        The status is None if the batch does not exist. Raises RunAbortedError if it may exist but cannot be
        read, unless `abandon_batches` is set.
        """
        try:
            if batch.id:
                return await self._download_results(batch.id, batch)
            if results := await self._find_batch_without_id(batch):
                return results
            cause = "it is not listed"
        except RequestRejectedError as error:
            cause = str(error)
        except RetryableError as error:
            self._require_abandon_batches(batch, str(error), "Rerun the command later")
            return None, {}

        # A batch is visible only to the API key that submitted it. Cache format 1 did not record that key.
        if batch.account != self._batch_api.account_fingerprint and (batch.account or batch.id):
            self._require_abandon_batches(
                batch, cause, "Rerun the command with the API key that submitted it"
            )
        elif batch.id:
            log_info(
                f"{self._queue.model.name}: batch {batch.id} does not exist ({cause}), so its requests are "
                "sent again."
            )
        return None, {}

    def _require_abandon_batches(self, batch: OpenBatch, cause: str, hint: str) -> None:
        if not self._abandon_batches:
            raise RunAbortedError(
                f"Batch {batch.id or batch.row_id}, which may have been billed, cannot be read ({cause}). "
                f"{hint}, or add --abandon-batches to send its requests again."
            )

    async def _find_batch_without_id(self, batch: OpenBatch) -> tuple[BatchStatus, BatchOutcomes] | None:
        """Return the results of a batch whose id was never received, or None if no recent batch matches.

        Only the request keys in its results distinguish it from another batch of the same size.
        """
        min_created_at = batch.created - _MAX_CLOCK_SKEW_SECONDS
        list_candidates = partial(self._batch_api.list_recent_batches, min_created_at, len(batch.keys))
        for candidate_id in await self._call_api(list_candidates):
            if candidate_id in self._queue.cache.list_batch_ids():
                continue
            try:
                status, outcomes = await self._download_results(candidate_id, batch)
            except RequestRejectedError:
                continue
            if outcomes:
                self._queue.cache.set_batch_id(batch, candidate_id)
                return status, outcomes
        return None

    async def _download_results(self, batch_id: str, batch: OpenBatch) -> tuple[BatchStatus, BatchOutcomes]:
        """Wait for the batch to end and return its results. An incomplete results file is read again."""
        status = await self._poll_until_ended(batch_id, len(batch.keys))
        fetch_outcomes = partial(self._batch_api.fetch_batch_results, batch_id, frozenset(batch.keys))
        outcomes: BatchOutcomes = {}
        for _ in range(self._policy.max_batch_reads):
            for key, outcome in (await self._call_with_rejection_retries(fetch_outcomes)).items():
                if not isinstance(outcomes.get(key), Answer):
                    outcomes[key] = outcome
            final_count = sum(not isinstance(outcome, RetryableError) for outcome in outcomes.values())
            if final_count >= status.succeeded_count:
                return status, outcomes
        if batch.id and not outcomes:
            raise RetryableError("its results file is empty")
        return status, outcomes

    async def _poll_until_ended(self, batch_id: str, request_count: int) -> BatchStatus:
        fetch_status = partial(self._batch_api.fetch_batch_status, batch_id)
        poll_interval = self._policy.initial_poll_interval
        while True:
            status = await self._call_with_rejection_retries(fetch_status)
            if status.has_ended:
                return status
            self._queue.on_progress(
                0, f"waiting: batch {batch_id} is at {status.succeeded_count:,} of {request_count:,}"
            )
            await self._sleep_unless_stopped(poll_interval)
            poll_interval = min(poll_interval * _POLL_BACKOFF_FACTOR, self._policy.max_poll_interval)

    async def _call_with_rejection_retries[T](self, function: Callable[[], Awaitable[T]]) -> T:
        """Like `_call_api`, but also retry a rejection, since a batch can be reported missing temporarily."""
        for _ in range(self._policy.max_batch_reads - 1):
            try:
                return await self._call_api(function)
            except RequestRejectedError:
                await self._sleep_unless_stopped(self._policy.initial_poll_interval)
        return await self._call_api(function)

    async def _call_api[T](self, function: Callable[[], Awaitable[T]]) -> T:
        async def call_unless_stopped() -> T:
            self._queue.require_running()
            with self._queue.track_in_flight():
                return await function()

        return await call_with_retries(call_unless_stopped, self._policy)

    async def _sleep_unless_stopped(self, seconds: float) -> None:
        step_count = math.ceil(seconds / STOP_POLL_INTERVAL_SECONDS)
        for _ in range(step_count):
            self._queue.require_running()
            await asyncio.sleep(seconds / step_count)
