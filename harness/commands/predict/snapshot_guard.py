"""Stops `predict` once before it sends a labelled file again because the model's alias has moved."""

from collections.abc import Callable, Sequence
from pathlib import Path

from harness.core.config import SchedulerConfig
from harness.core.errors import RunAbortedError, quote_values
from harness.core.serialization import hash_json
from harness.evaluation.session import Session
from harness.inference.request_queue import RequestQueue

# Of a chunk's pending requests. Unrelated files have a few texts in common, which must not stop the command.
_MAX_RESENT_FRACTION = 0.1


class SnapshotGuardedSession(Session):
    """A session that resends another snapshot's requests only after the command has stopped for the change.

    The cache stores, under `command_hash` and the model, the snapshot for which the command last stopped.
    `requested_snapshot` is the value of --snapshot, which needs no confirmation.
    """

    def __init__(
        self,
        runs_directory: Path,
        scheduler_config: SchedulerConfig,
        command_hash: str,
        requested_snapshot: str | None,
    ) -> None:
        super().__init__(runs_directory, scheduler_config)
        self._command_hash = command_hash
        self._requested_snapshot = requested_snapshot

    def send_requests(
        self, queues: Sequence[RequestQueue], on_start: Callable[[], None] = lambda: None
    ) -> None:
        for queue in queues:
            self._require_confirmed_snapshot(queue)
        super().send_requests(queues, on_start)
        for queue in queues:
            snapshot = self.cache.get_latest_snapshot(queue.model.key)
            if snapshot and queue.snapshots - {snapshot}:  # The queue has stopped and reported the change.
                self.cache.set_latest_snapshot(self._build_confirmation_key(queue), snapshot)

    def _require_confirmed_snapshot(self, queue: RequestQueue) -> None:
        """Raise RunAbortedError the first time that `queue` would resend another snapshot's requests."""
        resent_count = len(queue.superseded_snapshots)
        if resent_count <= _MAX_RESENT_FRACTION * len(queue.pending):
            return
        snapshot = max(queue.snapshots)  # A chunk has one plan per model, and so one snapshot.
        confirmation_key = self._build_confirmation_key(queue)
        if snapshot in (self._requested_snapshot, self.cache.get_latest_snapshot(confirmation_key)):
            return
        self.cache.set_latest_snapshot(confirmation_key, snapshot)
        other_snapshots = sorted(set(queue.superseded_snapshots.values()))
        raise RunAbortedError(
            f"{queue.model.name}: at least {resent_count:,} requests for this file have cached responses "
            f"from {quote_values(other_snapshots)}, and would be sent again to {quote_values([snapshot])}, "
            "since two snapshots are never combined in one file. Rerun the command to send them. To use the "
            "cached responses, pass their snapshot to --snapshot."
        )

    def _build_confirmation_key(self, queue: RequestQueue) -> str:
        return hash_json([self._command_hash, queue.model.key])
