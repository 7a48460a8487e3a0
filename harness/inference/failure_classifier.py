"""Attributes a failed request to its sample or to the server, from the outcomes of the other requests.

A rejection becomes a sample's outcome only if other samples of its run have responses. An error message that
mentions a content filter or the prompt length is then sufficient. Any other message could come from an
exhausted quota, so that rejection must occur twice, and the server must have responded to a request that was
sent after the first rejection arrived. If there is no such request, a probe request is sent.
"""

import uuid
from dataclasses import dataclass, replace
from itertools import count

from harness.core.errors import RunAbortedError, quote_values
from harness.core.protocols import (
    Answer,
    Message,
    ParameterFallbackError,
    Request,
    RequestRejectedError,
    RetryableError,
)
from harness.core.serialization import hash_json
from harness.inference.request_queue import RequestQueue

NO_ERROR_MESSAGE = "no error was reported"
_PROBE_TEXT = "Hello."
_INITIAL_MAX_REJECTION_STREAK = 16  # After this many consecutive rejections, the server is probed.
# So few rejections at the end of a run are unlikely to be a quota that ran out just then, and need no probe.
_MAX_UNVERIFIED_REJECTIONS = 2


@dataclass
class _Rejection:
    error: RequestRejectedError
    sequence_number: int  # taken when the first rejection arrived
    is_explained: bool  # by its error message, or because an earlier command recorded the same rejection
    count: int = 1


class FailureClassifier:
    """Records the outcome of each request of `queue`, and decides which requests are sent again."""

    def __init__(self, queue: RequestQueue) -> None:
        self._queue = queue
        self._sequence_numbers = count()
        self._last_success_sequence_number = -1
        self._rejections: dict[str, _Rejection] = {}  # by request key
        self._error_messages: dict[str, str] = {}  # the latest one of each request that has ever failed
        self._exhausted_keys: set[str] = set()  # of the requests that have no retries left
        self._rejection_streak = 0
        self._max_rejection_streak = _INITIAL_MAX_REJECTION_STREAK

    def take_sequence_number(self) -> int:
        """Return the next number in the order of sending, since responses arrive in another order."""
        return next(self._sequence_numbers)

    def record_success(self, key: str, sequence_number: int, response: Answer) -> None:
        """Store `response` in the queue, and count it as evidence that the server works."""
        self._last_success_sequence_number = max(self._last_success_sequence_number, sequence_number)
        self._rejection_streak = 0
        self._rejections.pop(key, None)
        self._queue.store_response(key, response)

    def record_failure(
        self, key: str, error: RetryableError | RequestRejectedError | ParameterFallbackError
    ) -> None:
        if isinstance(error, ParameterFallbackError):
            self._queue.fallback_reason = str(error)
        elif key in self._queue.pending:
            self._error_messages[key] = str(error)
            if isinstance(error, RequestRejectedError):
                self._record_rejection(key, error)

    def mark_retries_exhausted(self, key: str) -> None:
        self._exhausted_keys.add(key)

    def should_send(self, key: str) -> bool:
        """Return whether the pending request `key` is to be sent in the next round."""
        rejection = self._rejections.get(key)
        if rejection and (
            rejection.count > 1 or rejection.is_explained or not self._has_successful_sibling(key)
        ):
            return False
        return key not in self._exhausted_keys

    @property
    def has_rejections(self) -> bool:
        return bool(self._rejections)

    @property
    def last_error_message(self) -> str:
        return next(reversed(self._error_messages.values()), NO_ERROR_MESSAGE)

    @property
    def is_server_suspected(self) -> bool:
        """Whether so many consecutive requests were rejected that the server may reject all of them."""
        return self._rejection_streak >= self._max_rejection_streak

    def confirm_server_health(self) -> None:
        """Raise RunAbortedError if the probe request failed, and otherwise double the tolerated streak."""
        if self.is_server_suspected:
            raise RunAbortedError(self._format_rejection_message())
        self._max_rejection_streak *= 2

    @property
    def needs_probe(self) -> bool:
        """Whether too many rejections lack a later success, which would show that the server still works."""
        unverified_count = sum(
            rejection.sequence_number > self._last_success_sequence_number
            and not rejection.is_explained
            and self._has_successful_sibling(key)
            for key, rejection in self._rejections.items()
        )
        has_succeeded = self._last_success_sequence_number >= 0
        return unverified_count > (_MAX_UNVERIFIED_REJECTIONS if has_succeeded else 0)

    def build_probe_request(self) -> Request:
        """Return the latest rejected request, with a harmless text in place of its examples and sample."""
        key = next(reversed(self._rejections))
        builder, _ = self._queue.pending[key]
        rejected_request = self._queue.build_request(key)
        messages: list[Message] = [
            message for message in rejected_request.messages if message["role"] == "system"
        ]
        messages.append({"role": "user", "content": _PROBE_TEXT})
        return replace(
            rejected_request,
            key=hash_json(uuid.uuid4().hex),
            messages=messages,
            prefix=None,
            text=_PROBE_TEXT,
            images=builder.get_probe_images(),
        )

    def finalize_rejections(self) -> None:
        """Make each rejection that is attributed to its sample the outcome of that request."""
        needs_probe = self.needs_probe
        for key, rejection in list(self._rejections.items()):
            if self._has_successful_sibling(key):
                has_later_success = rejection.sequence_number < self._last_success_sequence_number
                is_persistent = rejection.count > 1 and (has_later_success or not needs_probe)
                is_caused_by_sample = rejection.is_explained or is_persistent
            else:
                builder, _ = self._queue.pending[key]
                is_caused_by_sample = rejection.is_explained and len(builder.rows) == 1
            if is_caused_by_sample:
                del self._rejections[key]
                self._queue.mark_rejected(key, Answer(str(rejection.error), rejection.error.finish_reason))

    def finalize_failures(self, accept_failed: bool) -> str | None:
        """Record the failures after the last round, and return why requests are still pending, if known.

        With `accept_failed`, requests that keep failing while others succeed get an invalid response.
        """
        queue = self._queue
        queue.cache.record_failures([key for key in self._error_messages if key in queue.pending], "failed")
        if queue.pending and all(map(self._is_sample_failure, queue.pending)):
            if not accept_failed:
                return self._format_failure_message()
            for key in list(queue.pending):
                queue.mark_rejected(key, Answer(self._error_messages.get(key, "no answer came"), "failed"))
        if self._rejections.keys() & queue.pending.keys() and not queue.stop_reason:
            return self._format_rejection_message()
        return None

    def _record_rejection(self, key: str, error: RequestRejectedError) -> None:
        if rejection := self._rejections.get(key):
            rejection.error = error
            rejection.count += 1
            return
        is_explained = error.finish_reason != "rejected" or self._queue.cache.has_failure(key, "rejected")
        self._rejections[key] = _Rejection(error, self.take_sequence_number(), is_explained)
        if not (is_explained and self._has_successful_sibling(key)):
            self._rejection_streak += 1

    def _has_successful_sibling(self, key: str) -> bool:
        """Return whether another request of the same run and task has a response."""
        builder, _ = self._queue.pending[key]
        return builder in self._queue.builders_with_responses

    def _is_sample_failure(self, key: str) -> bool:
        has_failed = key in self._error_messages or self._queue.cache.has_failure(key, "failed")
        return has_failed and self._has_successful_sibling(key)

    def _format_failure_message(self) -> str:
        pending = self._queue.pending
        sample_ids = dict.fromkeys(builder.get_sample_id(row) for builder, row in pending.values())
        error_messages = (self._error_messages[key] for key in pending if key in self._error_messages)
        error_message = next(error_messages, self.last_error_message)
        return (
            f"{len(pending):,} requests got no response ({error_message}), for the samples "
            f"{quote_values(sample_ids, 10)}. Rerun the command to retry them, or add --accept-failed to "
            "count them as invalid."
        )

    def _format_rejection_message(self) -> str:
        key = next(reversed(self._rejections))
        builder, _ = self._queue.pending[key]
        error = self._rejections[key].error
        hint = error.hint or builder.get_rejection_hint(error.finish_reason)
        return f"The provider rejects the requests ({error}). {hint}."
