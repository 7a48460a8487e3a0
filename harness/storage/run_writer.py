"""Writing of a run directory, or reuse of the matching stored run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import BinaryIO

from harness.core.files import encode_json_line, write_atomically, write_json_lines
from harness.core.serialization import hash_file
from harness.core.system import System
from harness.data.split import Split
from harness.storage.manifest import (
    CorruptRunError,
    Manifest,
    Provenance,
    SplitIdentity,
    is_run_directory,
    read_manifest,
    translate_corrupt_run_errors,
    write_manifest,
)
from harness.storage.migrations import to_legacy_scoring_system
from harness.storage.predictions import Predictions, TaskPredictions
from harness.storage.records import (
    CALIBRATION_FILENAME,
    PREFIXES_FILENAME,
    RECORDS_FILENAME,
    SAMPLES_FILENAME,
    PredictorOutput,
    PrefixIndices,
    ResponseRecord,
    read_samples,
    serialize_calibration_record,
    serialize_record,
    write_samples,
)
from harness.storage.run_reader import (
    build_run_predictions,
    count_escalated_samples,
    has_all_responses,
    read_run,
)
from harness.storage.run_store import RunStore, build_run_directory_name
from harness.storage.tiald_format import has_intact_predictions_file, write_tiald_predictions
from harness.tasks import has_registered_kinds


@dataclass(frozen=True, eq=False)
class RunWriter:
    """Finds or writes the run of one system, seed, split and set of tasks."""

    store: RunStore
    system: System  # has a snapshot only if the user requested one
    seed: int
    split: Split
    tasks: tuple[str, ...]
    command: str

    @cached_property
    def path(self) -> Path:
        """The directory of the matching stored run, or else an unused directory."""
        if self._stored_manifest:
            return self._stored_manifest.path
        identity = self._split_identity
        hashed_values = [
            self.tasks,
            identity.benchmark.name,
            identity.split,
            identity.limit,
            identity.contents,
        ]
        used_names = {manifest.path.name for manifest in self.store.manifests}
        names = (
            build_run_directory_name(identity.benchmark.name, self.system, self.seed, hashed_values, attempt)
            for attempt in count()
        )
        path = self.store.path / next(name for name in names if name not in used_names)
        if is_run_directory(path):
            with suppress(CorruptRunError):
                read_manifest(path)  # raises NewerFormatError, so that such a run is not overwritten
        return path

    @property
    def is_stored(self) -> bool:
        """Whether the runs directory has this run, complete or not."""
        return self._stored_manifest is not None

    def load_if_complete(self) -> Predictions | None:
        """Return the stored run's predictions, or None if it lacks a response or its trained model."""
        if self._stored_manifest is None or not self._stored_manifest.is_complete:
            return None
        model_directory = self._stored_manifest.provenance.model_directory
        if model_directory and not model_directory.exists():
            return None
        try:
            predictions = read_run(self._stored_manifest, self.split)
        except CorruptRunError:
            return None
        return predictions if predictions.is_complete else None

    def repair_derived_files(self, predictions: Predictions) -> None:
        """Rewrite a complete run's files that are corrupt, or stale after an edit of the benchmark file."""
        assert self._stored_manifest is not None
        # The run still matches after an edit that changes no prompt, such as one of `values`.
        is_benchmark_edited = self._stored_manifest.split_identity != self._split_identity
        self._ensure_samples_file()
        if is_benchmark_edited or not has_intact_predictions_file(self.path):
            write_tiald_predictions(predictions)
        if is_benchmark_edited:
            write_manifest(replace(self._stored_manifest, split_identity=self._split_identity))

    def initialize_directory(self) -> None:
        """Write the samples and a manifest, so that the run reads as incomplete if the process is killed."""
        self._ensure_samples_file()
        if not is_run_directory(self.path):
            manifest = Manifest(self.path, self.system, self.seed, self.tasks, self._split_identity)
            write_manifest(replace(manifest, provenance=Provenance(command=self.command)))

    @contextmanager
    def store_records(self, output: PredictorOutput) -> Iterator[Iterator[ResponseRecord]]:
        """Yield an iterator over `output.records` that writes each one, and which the caller must exhaust.

        The records are thus stored and parsed in one pass. The file is replaced atomically on exit.
        """
        prefixes: PrefixIndices = {}

        def write_records(file: BinaryIO) -> Iterator[ResponseRecord]:
            for record in output.records:
                file.write(encode_json_line(serialize_record(self.split, record, prefixes)))
                yield record

        self.initialize_directory()
        with (
            write_atomically(self.path / RECORDS_FILENAME) as temporary_path,
            temporary_path.open("wb") as file,
        ):
            yield write_records(file)
        if prefixes:
            prefix_lines = (
                [{"role": role, "content": content} for role, content in prefix] for prefix in prefixes
            )
            write_json_lines(self.path / PREFIXES_FILENAME, prefix_lines)
        calibration_lines = [serialize_calibration_record(record) for record in output.calibration_records]
        if calibration_lines:
            write_json_lines(self.path / CALIBRATION_FILENAME, calibration_lines)

    def finish(self, output: PredictorOutput, tasks: Mapping[str, TaskPredictions]) -> Predictions:
        """Write the prediction files and the manifest after `store_records`, and return the predictions."""
        manifest = Manifest(
            self.path,
            self.system.replace_snapshots(output.snapshot, output.first_stage_snapshot),
            self.seed,
            self.tasks,
            self._split_identity,
            is_complete=has_all_responses(tasks) and not output.is_calibration_pending,
            provenance=replace(output.provenance, command=self.command),
            reported_models=(output.snapshot,) if output.snapshot else (),
            escalated_count=count_escalated_samples(tasks) if self.system.escalation else None,
        )
        predictions = build_run_predictions(manifest, self.split, tasks)
        write_tiald_predictions(predictions)
        write_manifest(manifest)
        return predictions

    @cached_property
    def _split_identity(self) -> SplitIdentity:
        return SplitIdentity.from_split(self.split)

    @cached_property
    def _stored_manifest(self) -> Manifest | None:
        """The stored run to reuse or resume. A complete run is preferred, and then the latest."""
        matching_manifests = filter(self._is_same_run, self.store.manifests)
        return max(
            matching_manifests, key=lambda manifest: (manifest.is_complete, manifest.written_at), default=None
        )

    def _is_same_run(self, stored: Manifest) -> bool:
        if (stored.seed, stored.tasks) != (self.seed, self.tasks) or len(stored.reported_models) > 1:
            return False
        benchmark, stored_benchmark = self._split_identity.benchmark, stored.split_identity.benchmark
        if stored_benchmark.name != benchmark.name:
            return False
        if replace(stored.split_identity, benchmark=benchmark) != self._split_identity:
            return False
        if not has_registered_kinds(stored_benchmark):
            return False  # reusing it would overwrite predictions that this process cannot derive
        requested_snapshot = self.system.model.snapshot
        if not stored.is_complete:
            return stored.system.replace_snapshots(requested_snapshot).key == self.system.key
        stored_snapshot = stored.system.model.snapshot if requested_snapshot else None
        return stored.system.replace_snapshots(stored_snapshot).key in self._reusable_system_keys

    @cached_property
    def _reusable_system_keys(self) -> tuple[str, str]:
        return self.system.key, to_legacy_scoring_system(self.system).key

    def _ensure_samples_file(self) -> None:
        """Write samples.jsonl, unless the existing file has the split's fingerprint."""
        try:
            with translate_corrupt_run_errors(self.path):
                if self._compute_samples_file_key() in self.store.verified_sample_files:
                    return
                read_samples(self.path, self._split_identity)
        except CorruptRunError:
            write_samples(self.path, self.split)
        self.store.verified_sample_files.add(self._compute_samples_file_key())

    def _compute_samples_file_key(self) -> tuple[str, str]:
        return self._split_identity.fingerprint, hash_file(self.path / SAMPLES_FILENAME)
