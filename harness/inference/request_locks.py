"""Cross-process locks on request keys, so that concurrent commands send each request only once.

A command lists its keys in a claim file, which is valid while the command holds the lock file beside it. The
operating system releases that lock if the command is killed, and the next command deletes the stale claim.
"""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from harness.core.console import log_info
from harness.inference.request_queue import RequestQueue
from harness.storage.records import STORED_KEY_LENGTH


@contextmanager
def lock_request_keys(
    runs_directory: Path, build_queues: Callable[[], Sequence[RequestQueue]]
) -> Iterator[Sequence[RequestQueue]]:
    """Yield the queues of `build_queues`, with their pending keys locked.

    While another command has locked any of those keys, this waits for it and then calls `build_queues` again.
    """
    claims_directory = runs_directory / ".claims"
    claims_directory.mkdir(parents=True, exist_ok=True)
    claim_path = claims_directory / f"{uuid.uuid4().hex}.keys"
    with _create_claim_lock(claim_path):
        try:
            yield _claim_keys(claim_path, build_queues)
        finally:
            claim_path.unlink(missing_ok=True)
    claim_path.with_suffix(".lock").unlink(missing_ok=True)


def _claim_keys(
    claim_path: Path, build_queues: Callable[[], Sequence[RequestQueue]]
) -> Sequence[RequestQueue]:
    """Return the queues once no other claim overlaps their keys, which are then written to `claim_path`."""
    while True:
        with FileLock(claim_path.with_name("turn.lock")):
            # The claims are read first: a command that ends in between has then already cached its responses.
            other_claims = {path: _read_claimed_keys(path) for path in claim_path.parent.glob("*.keys")}
            queues = build_queues()
            pending_keys = {key[:STORED_KEY_LENGTH] for queue in queues for key in queue.pending}
            conflicts = (path for path, keys in other_claims.items() if not pending_keys.isdisjoint(keys))
            conflicting_claim = next(conflicts, None)
            if conflicting_claim is None:
                claim_path.write_text("\n".join(pending_keys))
                return queues
        log_info("Waiting for another command, which is sending some of the same requests.")
        with _create_claim_lock(conflicting_claim):
            pass


def _read_claimed_keys(claim_path: Path) -> list[str]:
    """Return the keys of a claim. A stale claim, which is not locked, is deleted and has no keys."""
    try:
        with _create_claim_lock(claim_path).acquire(blocking=False):
            claim_path.unlink(missing_ok=True)
        claim_path.with_suffix(".lock").unlink(missing_ok=True)
        return []
    except Timeout:
        try:
            return claim_path.read_text().split()
        except FileNotFoundError:
            return []


def _create_claim_lock(claim_path: Path) -> FileLock:
    return FileLock(claim_path.with_suffix(".lock"))
