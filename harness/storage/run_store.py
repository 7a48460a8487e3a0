"""The runs directory: listing, naming, locking and removing its entries."""

import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path

from harness.core.console import log_info
from harness.core.errors import InputError, NewerFormatError
from harness.core.files import write_json_lines
from harness.core.serialization import hash_json
from harness.core.system import System
from harness.data.split import format_context_name
from harness.storage.manifest import MANIFEST_FILENAME, CorruptRunError, Manifest, read_manifest
from harness.storage.migrations import FORMAT1_MODEL_DIRECTORY
from harness.storage.records import (
    RECORDS_FILENAME,
    ResponseRecord,
    iter_stored_responses,
    serialize_calibration_record,
)

TRAINED_MODELS_DIRECTORY = "trained-models"
CACHE_FILENAME = "cache.sqlite"


class RunStore:
    """A runs directory. Runs are identified by their manifests, never by their directory names."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Pairs of a split's fingerprint and the hash of a samples.jsonl that is known to hold that split.
        # The runs of a grid have identical files, so only the first is parsed.
        self.verified_sample_files: set[tuple[str, str]] = set()

    @cached_property
    def manifests(self) -> list[Manifest]:
        """The manifests that were readable when the command started."""
        manifests = []
        for file in sorted(self.path.glob(f"*/{MANIFEST_FILENAME}")):
            try:
                manifests.append(read_manifest(file.parent))
            except CorruptRunError, NewerFormatError:
                continue  # one unreadable run must not block the others
        return manifests

    @cached_property
    def orphaned_directories(self) -> list[Path]:
        """The directories that have records but no readable manifest."""
        readable_runs = {manifest.path for manifest in self.manifests}
        directories = [file.parent for file in self.path.glob(f"*/{RECORDS_FILENAME}")]
        return [directory for directory in directories if directory not in readable_runs]


def build_run_directory_name(benchmark_name: str, system: System, seed: int, *hashed_values: object) -> str:
    """Return a readable slug, followed by a hash of `system`, `seed` and `hashed_values`."""
    words = [benchmark_name[:30], *(stage.model.name.rpartition("/")[2][:50] for stage in system.stages)]
    if system.shot_count is not None:
        words.append(f"{system.shot_count}shot")
    if system.context:
        words.append(format_context_name(system.context)[:30])
    words.append(f"seed{seed}")
    slug = re.sub(r"[^\w.+]+", "-", "-".join(filter(None, words)), flags=re.ASCII).strip("-.")
    return f"{slug}-{hash_json([system.key, seed, *hashed_values])[:10]}"


@contextmanager
def lock_directories(directories: Iterable[Path]) -> Iterator[None]:
    """Hold a file lock on each directory, so that another process waits instead of repeating the work."""
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        for path in sorted(set(directories)):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = FileLock(path.with_name(f".{hash_json(path.name)[:10]}.lock"))
            try:
                stack.enter_context(lock.acquire(blocking=False))
            except Timeout:
                log_info(f"Waiting for another process, which holds the lock on {path}.")
                stack.enter_context(lock.acquire())
        yield


def remove_run(path: Path, runs_directory: Path, is_cached: Callable[[str, str | None], bool]) -> None:
    """Delete the run at `path` without losing a billed response or a trained model.

    `is_cached` takes a request key and a snapshot, or None for any snapshot. The responses that fail it are
    moved to a hidden directory, where later commands find them.
    """
    path = Path(os.path.abspath(path))  # noqa: PTH100 - gives `.` a name, and keeps a symlink
    with lock_directories([path]):
        snapshot, has_mixed_snapshots = None, False
        with suppress(InputError):  # a corrupt run can be removed too
            manifest = read_manifest(path)
            snapshot, has_mixed_snapshots = manifest.system.model.snapshot, len(manifest.reported_models) > 1
        uncached_responses = {
            key: response
            for key, response in iter_stored_responses(path, None, snapshot)
            if not is_cached(key, None if has_mixed_snapshots else response.model)
        }
        if uncached_responses:
            lines = (
                serialize_calibration_record(ResponseRecord("", 0, response, request_key=key))
                for key, response in uncached_responses.items()
            )
            write_json_lines(runs_directory / f".removed-{uuid.uuid4().hex[:10]}" / RECORDS_FILENAME, lines)
        if path.is_symlink():
            path.unlink()
        else:
            _preserve_format1_model(path, runs_directory)
            shutil.rmtree(path)


def _preserve_format1_model(run_directory: Path, runs_directory: Path) -> None:
    """Move a format-1 model out of its run, with a copy of the manifest, which is its only description."""
    if not (run_directory / FORMAT1_MODEL_DIRECTORY).is_dir():
        return
    destination = runs_directory / TRAINED_MODELS_DIRECTORY / f"{run_directory.name}-{uuid.uuid4().hex[:4]}"
    destination.mkdir(parents=True)
    shutil.copy(run_directory / MANIFEST_FILENAME, destination)
    shutil.move(run_directory / FORMAT1_MODEL_DIRECTORY, destination)
    log_info(f"Moved the trained model to {destination}.")
