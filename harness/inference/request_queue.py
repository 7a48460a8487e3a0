"""The queue of one model's uncached requests, which also stores and counts their responses."""

import uuid
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from harness.core.capabilities import NO_PROBABILITIES_HINT
from harness.core.console import log_info
from harness.core.errors import RunAbortedError, quote_values
from harness.core.protocols import Answer, JsonDict, PromptPrefix, RemoteProvider, Request, TokenUsage
from harness.core.serialization import hash_json
from harness.inference.model_registry import PromptedModel
from harness.inference.prompt_caching import select_cacheable_prefixes
from harness.inference.requests import RequestBuilder, RequestPlan, RunRequests
from harness.inference.response_cache import ResponseCache

STOP_POLL_INTERVAL_SECONDS = 0.25  # how often a waiting task checks `RequestQueue.stop_reason`
_MAX_REQUESTS_BEFORE_USABLE_RESPONSE = 32  # This bounds the cost of a server that cannot perform the task.


@dataclass
class RequestQueue:
    """One model's pending requests, over all runs and tasks. Identical requests are sent once."""

    model: PromptedModel
    cache: ResponseCache
    total_count: int = 0  # of targets
    cached_count: int = 0  # of targets
    pending: dict[str, tuple[RequestBuilder, int]] = field(default_factory=dict)  # builder and row, by key
    snapshots: set[str] = field(default_factory=set)  # of the responses that will be scored with the new ones
    # By pending key, another snapshot that has already responded to that request.
    superseded_snapshots: dict[str, str] = field(default_factory=dict)
    submitted_keys: set[str] = field(init=False)  # in the open batches of earlier commands
    requested_snapshot: str | None = None
    requires_single_snapshot: bool = True  # False allows responses from several snapshots
    response_count: int = 0
    invalid_count: int = 0
    usage: TokenUsage = field(default_factory=TokenUsage)
    cost: float | None = 0.0  # dollars; None if the cost of any response is unknown
    builders_with_responses: set[RequestBuilder] = field(default_factory=set)
    in_flight: int = 0
    stop_reason: Exception | None = None  # Once set, nothing more is sent, but responses are still stored.
    fallback_reason: str = ""  # the server's error message that made the adapter change its parameters
    on_progress: Callable[[int, str], None] = lambda finished_count, wait_reason: None
    _latest_snapshot: str | None = None
    _has_usable_response: bool = False
    _missing_logprobs_count: int = 0
    _stored_fallbacks: JsonDict = field(default_factory=dict)

    def __post_init__(self) -> None:
        open_batches = self.cache.list_open_batches(self.model.key) if self.model.api else []
        # A batch without an id may never have been created.
        self.submitted_keys = {key for batch in open_batches if batch.id for key in batch.keys}

    def stop(self, reason: Exception) -> None:
        """Stop sending requests. Only the first `reason` is kept."""
        self.stop_reason = self.stop_reason or reason

    def require_running(self) -> None:
        """Raise `stop_reason` if it is set."""
        if self.stop_reason:
            raise self.stop_reason

    @contextmanager
    def track_in_flight(self) -> Iterator[None]:
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1

    def can_send(self, outstanding_count: int) -> bool:
        """Return whether one more request may be sent while `outstanding_count` have no response yet."""
        if self._has_usable_response:
            return True
        return outstanding_count + self._missing_logprobs_count < _MAX_REQUESTS_BEFORE_USABLE_RESPONSE

    def build_request(self, key: str) -> Request:
        builder, row = self.pending[key]
        return builder.build_request(key, row)

    def build_remote_request(self, key: str, cacheable_prefixes: Container[PromptPrefix]) -> Request:
        """Return the request for an API, which has a `prefix` only if the provider should cache it."""
        request = self.build_request(key)
        return request if request.prefix in cacheable_prefixes else replace(request, prefix=None)

    def get_pending_prefixes(
        self, should_send: Callable[[str], bool] = lambda key: True
    ) -> dict[str, PromptPrefix]:
        """Return, by key, the prefix of each pending request whose key `should_send` accepts."""
        return {
            key: builder.get_prefix(row) for key, (builder, row) in self.pending.items() if should_send(key)
        }

    def iter_requests(self) -> Iterator[Request]:
        """Return an iterator that builds each pending request lazily, and ends when the queue stops."""
        return map(self.build_request, self._iter_pending_keys(list(self.pending)))

    def iter_remote_requests(self, should_send: Callable[[str], bool]) -> Iterator[Request]:
        """Like `iter_requests`, but for an API, and only for the keys that `should_send` accepts."""
        prefixes = self.get_pending_prefixes(should_send)
        cacheable_prefixes = select_cacheable_prefixes(prefixes.values())
        keys = self._iter_pending_keys(prefixes)
        return (self.build_remote_request(key, cacheable_prefixes) for key in keys)

    def store_response(self, key: str, response: Answer) -> None:
        """Cache and count `response`, and remove `key` from `pending`."""
        self._cache_response(key, response)
        snapshot = response.model
        if self.requires_single_snapshot and snapshot is not None and snapshot != self._latest_snapshot:
            self._record_snapshot(snapshot)
        if (api := self.model.api) and api.parameter_fallbacks != self._stored_fallbacks:
            self._store_parameter_fallbacks(api)
        if entry := self.pending.pop(key, None):
            builder, row = entry
            self.builders_with_responses.add(builder)
            self._check_usability(builder, response)
            self.invalid_count += builder.is_invalid_response(response, row)
            self.on_progress(1, "")

    def store_unmatched_response(self, response: Answer) -> None:
        """Cache and count, under a random key, a response that was billed but answers no request."""
        self._cache_response(hash_json(uuid.uuid4().hex), response)

    def mark_rejected(self, key: str, error_response: Answer) -> None:
        """Remove `key` from `pending`, with the server's error in `error_response` as its invalid outcome."""
        self.cache.put(key, error_response._replace(cost=0.0))
        if error_response.finish != "failed":
            self.cache.record_failures([key], "rejected")
        del self.pending[key]
        self.invalid_count += 1
        self.on_progress(1, "")

    def require_probabilities(self) -> None:
        """Stop the queue if --decode score has received responses, but none with log-probabilities."""
        if self._missing_logprobs_count and not self._has_usable_response:
            self.stop(RunAbortedError(f"The server gives no log-probabilities. {NO_PROBABILITIES_HINT}."))

    def _iter_pending_keys(self, keys: Iterable[str]) -> Iterator[str]:
        for key in keys:
            if self.stop_reason:
                return
            if key in self.pending:
                yield key

    def _cache_response(self, key: str, response: Answer) -> None:
        self.cache.put(key, response)
        self.response_count += 1
        if response.usage:
            self.usage = TokenUsage(*map(sum, zip(self.usage, response.usage, strict=True)))
        self.cost = None if self.cost is None or response.cost is None else self.cost + response.cost

    def _check_usability(self, builder: RequestBuilder, response: Answer) -> None:
        """Record whether `response` is usable. With --decode score, an API's must have log-probabilities."""
        if builder.decode != "score" or response.tokens or self.model.api is None:
            self._has_usable_response = True
        elif response.text and response.finish in ("stop", "truncated"):
            self._missing_logprobs_count += 1
            if self._missing_logprobs_count >= _MAX_REQUESTS_BEFORE_USABLE_RESPONSE:
                self.require_probabilities()

    def _store_parameter_fallbacks(self, api: RemoteProvider) -> None:
        self._stored_fallbacks = api.parameter_fallbacks
        self.cache.set_parameter_fallbacks(self.model.key, api.parameter_fallbacks)
        if self.fallback_reason:
            changes = [
                f"no {name}" if value is None else f"{name}={value}"
                for name, value in api.parameter_fallbacks.items()
            ]
            log_info(f"{self.model.name} is sent {', '.join(changes)} ({self.fallback_reason}).")

    def _record_snapshot(self, snapshot: str) -> None:
        """Record the model name that the server reports, and stop if a score would mix two snapshots."""
        if self.stop_reason and snapshot in self.snapshots:
            return  # A late response from the earlier snapshot does not show what the server currently runs.
        previous_snapshot = self.cache.get_latest_snapshot(self.model.key)
        self.cache.set_latest_snapshot(self.model.key, snapshot)
        self._latest_snapshot = snapshot
        if self.requested_snapshot not in (None, snapshot):
            self.stop_reason = RunAbortedError(
                f"The server responds as {quote_values([snapshot])}, but the responses must come from "
                f"{quote_values([self.requested_snapshot])}. All responses are cached. Serve that model, or "
                "pass the new name to --snapshot."
            )
        elif other_snapshots := self.snapshots - {snapshot}:
            self.stop_reason = RunAbortedError(
                f"The server now responds as {quote_values([snapshot])}, but earlier responses came from "
                f"{quote_values(sorted(other_snapshots))}, and two snapshots are never combined in one "
                "score. All responses are cached. Rerun the command to send all samples to the new "
                "snapshot. To finish with the earlier one, serve it again and pass its name to --snapshot."
            )
        else:
            self.snapshots.add(snapshot)
            if previous_snapshot not in (None, snapshot):
                log_info(
                    f"{self.model.name} now responds as {quote_values([snapshot])} instead of "
                    f"{quote_values([previous_snapshot])}. Their runs are scored as separate systems."
                )


def build_request_queues(
    requests: Sequence[RunRequests], cache: ResponseCache, finished_plans: Sequence[RequestPlan] = ()
) -> list[RequestQueue]:
    """Return one queue per model, with the `requests` that are not in `cache`.

    A queue's `total_count` and `cached_count` count targets, and its `pending` has each distinct request
    once. `finished_plans` belong to complete runs, so all their targets count as cached.
    """
    queues: dict[str, RequestQueue] = {}
    for plan in [*(run_requests.plan for run_requests in requests), *finished_plans]:
        queue = queues.setdefault(plan.model.key, RequestQueue(plan.model, cache))
        queue.total_count += plan.target_count
        queue.cached_count += plan.target_count
    for run_requests in requests:
        _enqueue_uncached_requests(run_requests, queues[run_requests.plan.model.key])
    return list(queues.values())


def _enqueue_uncached_requests(requests: RunRequests, queue: RequestQueue) -> None:
    snapshot, missing_keys, superseded_snapshots = requests.look_up_coverage(queue.cache)
    queue.superseded_snapshots |= superseded_snapshots
    for builder, targets_by_key in requests.targets_by_builder.items():
        if not missing_keys.issuperset(targets_by_key):
            queue.builders_with_responses.add(builder)
    queue.requested_snapshot = requests.plan.requested_snapshot
    if missing_keys and snapshot:
        queue.snapshots.add(snapshot)
    for key, builder, targets in requests.order_by_prefix(missing_keys):
        queue.cached_count -= len(targets)
        queue.pending.setdefault(key, (builder, targets[0].row))
