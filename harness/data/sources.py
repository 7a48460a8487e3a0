"""Data sources: the tables of a benchmark's splits, from files, a directory, the Hub or memory."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from harness.core.benchmark import DataSection
from harness.core.compression import get_format_suffix
from harness.core.console import warn_once
from harness.core.data_table import DataTable
from harness.core.errors import InputError, quote_values, summarize_error
from harness.core.paths import expand_home, strip_base_directory
from harness.data.file_patterns import find_matching_files, is_file_pattern
from harness.data.readers import TABLE_READERS, open_table, wrap_in_memory_table
from harness.data.split_files import (
    SPLIT_BY_ALIAS,
    SPLIT_NAMES,
    find_split_files,
    is_split_directory,
    is_split_file,
)

_HUB_TIMEOUT_SECONDS = 5
_DATASETS_CONFIG_LOCK = threading.Lock()

# By split name, a function that takes the expected column names and opens the split's table.
DataSource = Mapping[str, Callable[[Collection[str]], DataTable]]


def open_declared_source(section: DataSection) -> DataSource:
    """Return the source that the `[data]` section of a benchmark file declares."""
    if section.hub:
        return open_hub_source(section)
    paths = {name: path for name in SPLIT_NAMES if (path := getattr(section, name))}
    return _create_file_source(paths, section.header)


def open_data_source(data: Any, header: Sequence[str] = (), base_directory: Path = Path()) -> DataSource:
    """Return the source that `--data` names. A single table becomes `train`, from which others are held out.

    `base_directory` is the prefix that a study added to `data`, which is not part of a Hub id.
    """
    if isinstance(data, Mapping):
        return _create_memory_source(data, "the data")
    if not isinstance(data, str | Path):
        return _create_memory_source({"train": data}, "the data")
    path = expand_home(data)
    if is_file_pattern(path):
        _warn_if_pattern_merges_splits(path)
        return _create_file_source({"train": path}, header)
    if is_split_directory(path):
        if split_paths := find_split_files(path):
            return _create_file_source(split_paths, header)
        hint = "Name the files after their splits, such as test.csv"
        if benchmark_directories := sorted(file.parent for file in path.glob("*/benchmark.toml")):
            hint = f"Give one of the benchmarks in it: {quote_values(benchmark_directories)}"
        raise InputError(f"{path} has no train, validation or test file. {hint}.")
    if path.exists() or get_format_suffix(path) in (*TABLE_READERS, ".zip"):
        return _create_file_source({"train": path}, header)
    hub_id = strip_base_directory(data, base_directory)
    if len(Path(hub_id).parts) == 2 and not Path(hub_id).is_absolute() and not path.parent.exists():
        return open_hub_source(DataSection(hub=hub_id))
    raise InputError(f"No file or directory {data} exists. Check the path given to --data.")


def _warn_if_pattern_merges_splits(pattern: Path) -> None:
    split_filenames = [name for name, path in find_matching_files(pattern).items() if is_split_file(path)]
    if len({Path(name).name for name in split_filenames}) > 1:
        warn_once(
            f"{pattern} merges {quote_values(split_filenames, 3)} into one table. To keep them as splits, "
            "give --data their directory."
        )


def _create_file_source(split_paths: Mapping[str, Path], header: Sequence[str]) -> DataSource:
    return {name: partial(open_table, path, header=header) for name, path in split_paths.items()}


def _create_memory_source(splits: Mapping[str, Any], source_name: str) -> DataSource:
    """Return a source over in-memory tables by split name. Messages call it `source_name`."""

    def open_split(name: str, _expected_columns: Collection[str]) -> DataTable:
        table_name = source_name if len(splits) == 1 else f"{source_name} ({name})"
        return replace(wrap_in_memory_table(splits[name]), name=table_name)

    if not SPLIT_BY_ALIAS.keys() & splits.keys():
        raise InputError(
            f"The splits of {source_name} are {quote_values(splits)}. Name them train, validation and test."
        )
    return {SPLIT_BY_ALIAS[name]: partial(open_split, name) for name in splits if name in SPLIT_BY_ALIAS}


def open_hub_source(section: DataSection) -> DataSource:
    """Return the splits of the data set `section.hub`, from the local cache if the Hub is unreachable."""
    import datasets

    hub_id = str(section.hub)
    # `datasets` retries an unreachable Hub for minutes, but in offline mode it reads its cache immediately.
    probe_error = None if Path(hub_id).is_dir() else _probe_hub(hub_id)
    try:
        with _configure_datasets(offline=probe_error is not None):
            splits = datasets.load_dataset(
                hub_id, section.config, data_dir=section.directory, revision=section.revision
            )
    except Exception as error:  # The exceptions of `datasets` share no base class.
        raise InputError(
            f"Cannot load {hub_id} from the Hugging Face Hub ({summarize_error(probe_error or error)}). "
            "Download its train, validation and test files and pass their directory with --data."
        ) from None
    return _create_memory_source(splits, hub_id)


@contextmanager
def _configure_datasets(*, offline: bool) -> Iterator[None]:
    """Disable the download counter of `datasets`, and its network access if `offline`. Both are global."""
    from datasets import config

    with _DATASETS_CONFIG_LOCK:
        original_settings = config.HF_HUB_OFFLINE, config.HF_UPDATE_DOWNLOAD_COUNTS
        config.HF_HUB_OFFLINE = config.HF_HUB_OFFLINE or offline
        config.HF_UPDATE_DOWNLOAD_COUNTS = False
        try:
            yield
        finally:
            config.HF_HUB_OFFLINE, config.HF_UPDATE_DOWNLOAD_COUNTS = original_settings


def _probe_hub(hub_id: str) -> Exception | None:
    """Request the metadata of the data set `hub_id`, and return the exception if that fails."""
    from huggingface_hub import HfApi

    try:
        HfApi().dataset_info(hub_id, timeout=_HUB_TIMEOUT_SECONDS)
    except Exception as error:
        return error
    return None
