"""Restores cache entries from the responses in stored runs.

If the cache was moved, corrupted or never copied, no request is then billed again, and no stored response is
overwritten.
"""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from harness.core.protocols import Answer
from harness.inference.model_registry import PromptedModel
from harness.inference.requests import RunRequests
from harness.inference.response_cache import ResponseCache
from harness.storage.records import STORED_KEY_LENGTH, iter_stored_responses
from harness.storage.run_store import RunStore


def recover_responses_from_runs(
    requests: Sequence[RunRequests], run_store: RunStore, cache: ResponseCache
) -> None:
    """Copy into `cache` each response to `requests` that only a run in `run_store` holds."""
    requests_by_model: dict[PromptedModel, list[RunRequests]] = defaultdict(list)
    for run_requests in requests:
        requests_by_model[run_requests.plan.model].append(run_requests)
    for model, model_requests in requests_by_model.items():
        seeds = {run_requests.plan.seed for run_requests in model_requests}
        directories_by_snapshot = _find_run_directories(model, seeds, run_store)
        if directories_by_snapshot or run_store.orphaned_directories:
            keys = [key for run_requests in model_requests for key in run_requests.keys]
            _restore_responses(keys, directories_by_snapshot, cache)
            _restore_orphaned_responses(keys, run_store.orphaned_directories, cache)


def _find_run_directories(
    model: PromptedModel, seeds: Container[int], run_store: RunStore
) -> dict[str | None, list[Path]]:
    """Return the run directories that may hold responses of `model`, by the snapshot that gave them."""
    directories_by_snapshot: dict[str | None, list[Path]] = defaultdict(list)
    for manifest in run_store.manifests:
        if len(manifest.reported_models) > 1:  # Its records do not say which snapshot gave each response.
            continue
        if not (model.is_greedy or manifest.seed in seeds):
            continue
        for stage in manifest.system.stages:
            if stage.model.name == model.name:
                directories_by_snapshot[stage.model.snapshot].append(manifest.path)
    return directories_by_snapshot


def _restore_responses(
    keys: Sequence[str], directories_by_snapshot: Mapping[str | None, Sequence[Path]], cache: ResponseCache
) -> None:
    cached_by_snapshot = cache.find_cached_keys(keys)
    for snapshot, directories in directories_by_snapshot.items():
        if snapshot:
            cached_keys = cached_by_snapshot.get(snapshot, set())
        else:
            cached_keys = set().union(*cached_by_snapshot.values())
        # A record stores only the start of its request key.
        missing_keys = {key[:STORED_KEY_LENGTH]: key for key in keys if key not in cached_keys}
        for directory in directories:
            if not missing_keys:
                break
            for stored_key, response in iter_stored_responses(directory, missing_keys, snapshot):
                if response.is_rejected:
                    _record_failure(missing_keys[stored_key], response, cache)
                else:
                    cache.put(missing_keys.pop(stored_key), response)


def _restore_orphaned_responses(
    keys: Sequence[str], directories: Sequence[Path], cache: ResponseCache
) -> None:
    """Restore the responses in `directories`, which have no manifest and may hold several snapshots."""
    if not directories:
        return
    cached_by_snapshot = cache.find_cached_keys(keys)
    keys_by_stored_key = {key[:STORED_KEY_LENGTH]: key for key in keys}
    for directory in directories:
        for stored_key, response in iter_stored_responses(directory, keys_by_stored_key, None):
            key, snapshot = keys_by_stored_key[stored_key], response.model
            # A response that names no snapshot is redundant if any snapshot has answered its request.
            snapshots = [snapshot, None] if snapshot else list(cached_by_snapshot)
            if any(key in cached_by_snapshot.get(name, ()) for name in snapshots):
                continue
            if response.is_rejected:
                _record_failure(key, response, cache)
            else:
                cache.put(key, response)
                cached_by_snapshot.setdefault(snapshot, set()).add(key)


def _record_failure(key: str, response: Answer, cache: ResponseCache) -> None:
    cache.record_failures([key], "failed" if response.finish == "failed" else "rejected")
