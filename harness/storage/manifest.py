"""A run's manifest, run.json: its system, its split, its provenance, and whether it is complete."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from harness.core.benchmark import Benchmark
from harness.core.errors import (
    InputError,
    NewerFormatError,
    UnregisteredKindError,
    require_known_format,
    summarize_error,
)
from harness.core.files import format_relative_path, read_json, write_json
from harness.core.protocols import JsonDict
from harness.core.system import System, deserialize_system, serialize_without_defaults
from harness.core.version import VERSION
from harness.data.split import Split
from harness.metrics.calibration import Calibration
from harness.storage.migrations import migrate_format1_manifest

RUN_FORMAT_VERSION = 2
MANIFEST_FILENAME = "run.json"


class CorruptRunError(InputError):
    """A file of a stored run is missing, truncated or malformed."""


@dataclass(frozen=True)
class SplitIdentity:
    """Identifies the samples of a run. The field names are keys of run.json, so they must not change."""

    benchmark: Benchmark
    split: str
    limit: int | None
    fingerprint: str
    contents: str  # `Split.content_hash`
    left_out: int = 0  # `Split.excluded_row_count`
    key_source: str | None = None  # `Split.key_source`

    @property
    def is_full_split(self) -> bool:
        return not (self.limit or self.left_out)

    @staticmethod
    def from_split(split: Split) -> SplitIdentity:
        benchmark = Benchmark.model_validate(serialize_benchmark(split.benchmark))
        return SplitIdentity(
            benchmark,
            split.name,
            split.limit,
            split.fingerprint,
            split.content_hash,
            split.excluded_row_count,
            split.key_source,
        )


@dataclass(frozen=True)
class Provenance:
    """What a run records besides its system and its responses."""

    versions: Mapping[str, str] = field(default_factory=dict)
    api_key_env: str | None = None
    calibration: Mapping[str, Calibration] = field(default_factory=dict)  # by task; applied on reading
    model_directory: Path | None = None
    training_log: Mapping[str, Any] = field(default_factory=dict)
    is_overlap_unchecked: bool = False  # the samples may include the model's training texts
    effective_parameters: Mapping[str, Any] | None = None  # an API's parameters, as adapted to its server
    command: str | None = None  # the command line that wrote the run
    template_source: Mapping[str, str] = field(default_factory=dict)  # by file name, with included files


@dataclass(frozen=True)
class Manifest:
    """The contents of run.json."""

    path: Path  # the run directory
    system: System
    seed: int
    tasks: tuple[str, ...]
    split_identity: SplitIdentity
    is_complete: bool = False
    provenance: Provenance = Provenance()
    reported_models: tuple[str, ...] = ()  # only format 1 can have more than one
    written_at: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="milliseconds"))
    escalated_count: int | None = None  # the number of records from a cascade's second model

    @property
    def unscorable_reason(self) -> str | None:
        """The reason why the run has no score even if every sample has a response, or None."""
        if len(self.reported_models) > 1:
            return f"it mixes the responses of {' and '.join(self.reported_models)}"
        is_calibrated = self.system.prompt and self.system.prompt.calibrated
        if is_calibrated and not (self.is_complete or self.provenance.calibration):
            return "its calibration is not finished"
        return None


def is_run_directory(path: Path) -> bool:
    return (path / MANIFEST_FILENAME).is_file()


def serialize_benchmark(benchmark: Benchmark) -> JsonDict:
    """Return `benchmark` as JSON, without the data paths, which are specific to one machine."""
    return benchmark.model_dump(mode="json", exclude={"data"})


def get_library_versions(*names: str) -> dict[str, str]:
    """Return the versions of this package and of each installed distribution in `names`."""
    from importlib.metadata import distributions

    installed = {name: package.version for name in names for package in distributions(name=name)}
    return {"label-harness": VERSION} | installed


@contextmanager
def translate_corrupt_run_errors(run_directory: Path) -> Iterator[None]:
    """Convert errors from reading the run in `run_directory` to CorruptRunError."""
    try:
        yield
    except NewerFormatError, CorruptRunError:
        raise
    except UnregisteredKindError as error:
        raise UnregisteredKindError(f"The run {run_directory} needs a custom task kind. {error}") from None
    except (InputError, LookupError, TypeError, ValueError, AttributeError, FileNotFoundError) as error:
        cause = summarize_error(error).partition(". ")[0]
        raise CorruptRunError(
            f"The run {run_directory} is corrupt ({cause}). Repeat its command, which rebuilds it from the "
            "cached responses."
        ) from None


def read_manifest(run_directory: Path) -> Manifest:
    """Return the manifest, migrated in memory if it has format 1."""
    with translate_corrupt_run_errors(run_directory):
        stored = read_json(run_directory / MANIFEST_FILENAME)
        require_known_format(run_directory, "run", stored["format"], RUN_FORMAT_VERSION)
        if stored["format"] == 1:
            stored = migrate_format1_manifest(run_directory, stored)
        benchmark = Benchmark.model_validate(stored["data"]["benchmark"])
        relative_model_path = stored.get("trained_model")
        calibration = stored.get("calibration", {})
        provenance = Provenance(
            versions=stored["versions"],
            api_key_env=stored.get("key_variable"),
            calibration={task: Calibration(**parameters) for task, parameters in calibration.items()},
            model_directory=(run_directory / relative_model_path).resolve() if relative_model_path else None,
            training_log=stored.get("training", {}),
            is_overlap_unchecked=stored.get("overlap_unchecked", False),
            effective_parameters=stored.get("sent"),
            command=stored.get("command"),
            template_source=stored.get("template_source", {}),
        )
        return Manifest(
            run_directory,
            deserialize_system(stored["system"]),
            stored["seed"],
            tuple(stored["tasks"]),
            SplitIdentity(**stored["data"] | {"benchmark": benchmark}),
            is_complete=stored["status"] == "complete",
            provenance=provenance,
            reported_models=tuple(stored.get("reported_models", ())),
            written_at=stored["written"],
            escalated_count=stored.get("escalated"),
        )


def write_manifest(manifest: Manifest) -> None:
    provenance, split_identity = manifest.provenance, manifest.split_identity
    relative_model_path = None
    if provenance.model_directory:
        # The path is relative so that the runs directory can be moved.
        relative_model_path = format_relative_path(
            provenance.model_directory.resolve(), manifest.path.resolve()
        )
    data = vars(split_identity) | {"benchmark": serialize_benchmark(split_identity.benchmark)}
    if split_identity.key_source is None:
        del data["key_source"]
    stored = {
        "format": RUN_FORMAT_VERSION,
        "status": "complete" if manifest.is_complete else "incomplete",
        "written": manifest.written_at,
        "command": provenance.command,
        "system": serialize_without_defaults(manifest.system),
        "seed": manifest.seed,
        "tasks": manifest.tasks,
        "data": data,
        "versions": provenance.versions,
        "reported_models": manifest.reported_models,
        "key_variable": provenance.api_key_env,
        "sent": provenance.effective_parameters,
        "calibration": {task: asdict(calibration) for task, calibration in provenance.calibration.items()},
        "trained_model": relative_model_path,
        "training": provenance.training_log,
        "overlap_unchecked": provenance.is_overlap_unchecked,
        "template_source": provenance.template_source,
    }
    if manifest.escalated_count is not None:
        stored["escalated"] = manifest.escalated_count
    write_json(manifest.path / MANIFEST_FILENAME, stored)
