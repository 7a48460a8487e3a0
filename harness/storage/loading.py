"""Loading of `Predictions` from a command's paths: runs, external prediction files, or directories."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from harness.core.benchmark import read_benchmark, resolve_benchmark_path
from harness.core.compression import get_file_on_disk, get_format_suffix
from harness.core.config import DataSpec, RunQuery
from harness.core.console import warn_once
from harness.core.data_table import stringify_cell
from harness.core.errors import InputError, NewerFormatError, UnregisteredKindError, quote_values
from harness.core.files import read_json
from harness.data.dataset import open_dataset
from harness.data.file_patterns import HIDDEN_PREFIXES
from harness.data.readers import TABLE_READERS, resolve_archive_table
from harness.data.split_files import is_split_file
from harness.storage.external.headerless import open_external_table
from harness.storage.external.json_files import (
    get_external_config,
    is_tiald_format,
    list_predicted_tasks,
    read_external_json,
)
from harness.storage.external.matching import ExternalSplitResolver, find_benchmark_directory
from harness.storage.external.tables import has_prediction_column, open_prediction_table, read_external_table
from harness.storage.filters import filter_by_tasks, filter_predictions, subsample_predictions
from harness.storage.manifest import (
    MANIFEST_FILENAME,
    CorruptRunError,
    SplitIdentity,
    is_run_directory,
    read_manifest,
)
from harness.storage.predictions import Predictions
from harness.storage.run_reader import RunReader
from harness.storage.run_store import CACHE_FILENAME, TRAINED_MODELS_DIRECTORY
from harness.storage.tiald_format import PREDICTIONS_FILENAME

# A .txt file in a directory is far more often a note than a table of predictions.
_TABLE_SUFFIXES = TABLE_READERS.keys() - {".txt"}


class RunSelection(NamedTuple):
    """Runs that --benchmark, --split and --limit filter as if they were a directory's contents."""

    paths: tuple[Path, ...]


class _PredictionSource(NamedTuple):
    path: Path
    is_explicit: bool  # True if the user named it, and False if it was found in a directory


def load_predictions(
    sources: Any, query: RunQuery, *, reference_paths: Sequence[Path] = ()
) -> list[Predictions]:
    """Return the predictions of each distinct source that matches `query`, in the order of `sources`.

    `sources` is anything that `flatten_source_paths` accepts; if it is empty, `query.runs_directory` is
    read. Unless `query` names the data, an external prediction file is scored on the samples of a run in
    `sources` or `reference_paths`.
    """
    paths = flatten_source_paths(sources)
    selection_paths = _collect_selection_paths(sources)
    prediction_sources = [
        _PredictionSource(path, is_explicit and path not in selection_paths)
        for path, is_explicit in _find_sources(paths, query.runs_directory)
    ]
    candidate_paths = [source.path for source in prediction_sources]
    for path in reference_paths:
        candidate_paths += _expand_path(path)
    loader = _PredictionLoader(query, [path for path in candidate_paths if is_run_directory(path)])

    runs = filter_by_tasks(loader.load_sources(prediction_sources), query.samples.tasks)
    if not runs:
        searched_paths = quote_values(paths or [query.runs_directory], 3)
        raise InputError(
            f"Found no runs or prediction files in {searched_paths} that match. "
            "Check the path, --benchmark, --task and --limit."
        )
    if query.label_map and all(run.written_at for run in runs):
        raise InputError(
            "--map is for external prediction files, and these runs are scored on their own labels. To score "
            "a trained model on other labels, give --map to `harness run --model RUN`."
        )
    explicit_paths = {source.path for source in prediction_sources if source.is_explicit}
    return filter_predictions(subsample_predictions(runs, query.samples.limit, explicit_paths), query)


def flatten_source_paths(sources: Any) -> list[Path]:
    """Return the paths in `sources`: a path, an object with `paths`, or a nested iterable of those."""
    if isinstance(sources, str | Path):
        return [Path(sources)]
    if hasattr(sources, "paths"):
        return list(sources.paths)
    return [path for source in sources for path in flatten_source_paths(source)]


def resolve_benchmark_name(data_spec: DataSpec) -> str | None:
    """Return the name of the benchmark that --data or --benchmark selects, or None if neither is given."""
    if data_spec.data is not None:
        return open_dataset(data_spec).benchmark.name
    if data_spec.benchmark:
        return read_benchmark(data_spec.benchmark, data_spec.base_directory).name
    return None


def _collect_selection_paths(sources: Any) -> set[Path]:
    """Return the paths of every `RunSelection` in `sources`."""
    if isinstance(sources, RunSelection):
        return set(sources.paths)
    if isinstance(sources, list):
        return {path for source in sources for path in _collect_selection_paths(source)}
    return set()


def _find_sources(paths: Sequence[Path], runs_directory: Path) -> list[_PredictionSource]:
    """Return the distinct sources under `paths`, or the runs in `runs_directory` if `paths` is empty."""
    if not paths and not runs_directory.is_dir():
        raise InputError(
            f"The directory {runs_directory} does not exist yet. Start with `harness run`, or name runs or "
            "prediction files."
        )
    source_by_resolved_path: dict[Path, _PredictionSource] = {}
    for root in paths or [runs_directory]:
        for path in _expand_path(root):
            if paths or is_run_directory(path):
                source = _PredictionSource(path, is_explicit=path in (root, root.parent))
                source_by_resolved_path.setdefault(path.resolve(), source)
    return list(source_by_resolved_path.values())


def _expand_path(path: Path) -> Iterator[Path]:
    """Yield the runs and the possible prediction files at or below `path`."""
    if not get_file_on_disk(path).exists():
        raise InputError(f"There is no run, file or directory {path}. Check the path.")
    if is_run_directory(path):
        yield path
    elif path.name == TRAINED_MODELS_DIRECTORY or _is_cache_file(path):  # `runs/*` matches these too
        return
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            if _can_contain_predictions(child):
                yield from _expand_path(child)
    elif is_run_directory(path.parent) and path.name in (PREDICTIONS_FILENAME, MANIFEST_FILENAME):
        yield path.parent
    else:
        yield path


def _can_contain_predictions(directory_entry: Path) -> bool:
    if is_run_directory(directory_entry):
        return True
    if directory_entry.name.startswith(HIDDEN_PREFIXES):
        return False
    if directory_entry.is_dir():
        return not directory_entry.is_symlink()
    return get_format_suffix(directory_entry) in _TABLE_SUFFIXES


def _is_cache_file(path: Path) -> bool:
    """Return whether `path` is the response cache or one of its auxiliary files, such as its lock."""
    return path.is_file() and path.name.startswith(CACHE_FILENAME)


class _PredictionLoader:
    """Reads the sources of one query, and reports those that it skips."""

    def __init__(self, query: RunQuery, run_directories: Sequence[Path]) -> None:
        """`run_directories` can supply the samples of external prediction files."""
        self._read_manifest = cache(read_manifest)
        # --benchmark may be the name that tables show, which only the runs' manifests contain.
        self._stored_benchmark_name: str | None = None
        if matching_runs := self._find_runs_by_stored_benchmark_name(run_directories, query.data):
            self._stored_benchmark_name = str(query.data.benchmark)
            run_directories = matching_runs
            query = replace(query, data=replace(query.data, benchmark=None))
        self._query = query
        self._files_without_predictions: list[Path] = []
        self._limit_mismatch_count = 0  # of the runs that are skipped only because of --limit
        self._run_reader = RunReader()
        self._split_resolver = ExternalSplitResolver(query.data, run_directories, self._run_reader)

    def load_sources(self, sources: Sequence[_PredictionSource]) -> list[Predictions]:
        """Return the predictions of `sources`. An unreadable run is an error only if nothing else loads."""
        runs: list[Predictions] = []
        errors: list[InputError] = []
        for source in sources:
            try:
                if run := self._load_source(source):
                    runs.append(run)
            except (CorruptRunError, NewerFormatError, UnregisteredKindError) as error:
                errors.append(error)
        if errors and not runs:
            raise errors[0]
        for cause in errors:
            warn_once(f"Skipped a run: {cause}")
        self._warn_about_skipped_sources()
        return runs

    def _find_runs_by_stored_benchmark_name(
        self, run_directories: Sequence[Path], data_spec: DataSpec
    ) -> list[Path]:
        """Return the runs whose benchmark is named by --benchmark, unless that is a file or built in."""
        if data_spec.data is not None or not data_spec.benchmark:
            return []
        if resolve_benchmark_path(data_spec.benchmark, data_spec.base_directory).is_file():
            return []
        matching_runs = []
        for directory in run_directories:
            with suppress(CorruptRunError, NewerFormatError):  # `load_sources` reports these
                if self._read_manifest(directory).split_identity.benchmark.name == str(data_spec.benchmark):
                    matching_runs.append(directory)
        return matching_runs

    def _load_source(self, source: _PredictionSource) -> Predictions | None:
        """Return None for a source that is not explicit, and has no predictions or fails the query."""
        if is_run_directory(source.path):
            manifest = self._read_manifest(source.path)
            if source.is_explicit or self._matches_query(manifest.split_identity):
                return self._run_reader.read_predictions(manifest)
            return None
        if not source.is_explicit and self._is_in_other_benchmark_directory(source.path):
            return None
        file_path = resolve_archive_table(source.path)
        content = read_json(file_path) if get_format_suffix(file_path) == ".json" else None
        if isinstance(content, dict) and (is_tiald_format(content) or not source.is_explicit):
            return self._load_json(source, content)
        return self._load_table(source)

    def _load_table(self, source: _PredictionSource) -> Predictions | None:
        prediction_column = self._query.prediction_column
        if not source.is_explicit and not has_prediction_column(
            open_prediction_table(source.path, prediction_column), prediction_column
        ):
            self._files_without_predictions.append(source.path)
            return None
        full_split = self._split_resolver.resolve_full_split(source.path, None, self._query.samples.split)
        table = open_external_table(source.path, full_split, self._query)
        return read_external_table(source.path, table, full_split, self._query)

    def _load_json(self, source: _PredictionSource, content: dict[str, Any]) -> Predictions | None:
        if not list_predicted_tasks(content):
            if source.is_explicit:
                raise InputError(
                    f"{source.path} has no predictions. "
                    "It needs a key such as 'abusiveness_predictions' that maps ids to labels."
                )
            self._files_without_predictions.append(source.path)
            return None
        config, sample_spec = get_external_config(content), self._query.samples
        benchmark_name = stringify_cell(config.get("benchmark")) or None
        split_name = sample_spec.split or stringify_cell(config.get("split"))
        full_split = self._split_resolver.resolve_full_split(source.path, benchmark_name, split_name)
        file_limit = config.get("limit")
        if not (isinstance(file_limit, int) and file_limit > 0):
            file_limit = None
        limit = sample_spec.limit or file_limit or full_split.limit
        return read_external_json(source.path, content, full_split, limit, self._query)

    def _is_in_other_benchmark_directory(self, path: Path) -> bool:
        """Return whether a stored benchmark name was requested, and `path` belongs to another benchmark."""
        if self._stored_benchmark_name is None:
            return False
        directory = find_benchmark_directory(path)
        return directory is not None and read_benchmark(directory).name != self._stored_benchmark_name

    @cached_property
    def _requested_benchmark_name(self) -> str | None:
        return self._stored_benchmark_name or resolve_benchmark_name(self._query.data)

    def _matches_query(self, identity: SplitIdentity) -> bool:
        """Return whether a run passes --benchmark, --split and --limit. Count it if only --limit fails."""
        sample_spec = self._query.samples
        if self._requested_benchmark_name not in (None, identity.benchmark.name):
            return False
        if sample_spec.split not in (None, identity.split):
            return False
        if sample_spec.limit in (None, identity.limit) or identity.is_full_split:
            return True
        self._limit_mismatch_count += 1
        return False

    def _warn_about_skipped_sources(self) -> None:
        if skipped_files := [path for path in self._files_without_predictions if not is_split_file(path)]:
            warn_once(
                f"Skipped {len(skipped_files):,} files with no predictions, such as {skipped_files[0]}. If "
                "they do have predictions, name that column with --prediction-column."
            )
        if self._limit_mismatch_count:
            warn_once(
                f"Skipped {self._limit_mismatch_count:,} of the runs, which have another limit or exclude "
                f"rows seen in training. Repeat their commands with --limit {self._query.samples.limit} to "
                "include them."
            )
