"""Discovery of the files that hold a data set's splits, in a directory or a zip archive."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from harness.core.compression import get_format_suffix, is_archive, is_compressed, strip_compression_suffix
from harness.core.console import warn_once
from harness.core.errors import InputError, quote_values
from harness.data.readers import list_table_files

SPLIT_NAMES = ("train", "validation", "test")
SPLIT_BY_ALIAS = {name: name for name in SPLIT_NAMES} | dict.fromkeys(["dev", "val", "valid"], "validation")
_SPLIT_BY_WORD = SPLIT_BY_ALIAS | {"training": "train", "development": "validation", "testing": "test"}
_WORD_BOUNDARY_PATTERN = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")


class _SplitFile(NamedTuple):
    path: Path
    split_name: str
    other_words: tuple[str, ...]  # the rest of the file's stem, such as ("parks",) for Parks_train.csv


def is_split_file(path: Path) -> bool:
    """Return whether the whole stem of `path` names a split."""
    return strip_compression_suffix(path).stem.lower() in SPLIT_BY_ALIAS


def find_split_files(directory: Path) -> dict[str, Path]:
    """Return the table files in `directory`, which may be an archive, by the split that each is named after.

    A name such as `Parks_test.csv` counts only if no file is named after its split alone, as `test.csv` is.
    """
    files = _drop_secondary_copies(list(filter(None, map(_parse_filename, list_table_files(directory)))))
    exact_files = [file for file in files if is_split_file(file.path)]
    exact_splits = {file.split_name for file in exact_files}
    exact_files += [file for file in files if not (file.other_words or file.split_name in exact_splits)]
    selected_files = exact_files or _select_matching_files(files)
    split_paths: dict[str, Path] = {}
    for path, split_name, _ in selected_files:
        if split_name in split_paths:
            raise InputError(
                f"{split_paths[split_name]} and {path} could both be the {split_name} split. Keep one, or "
                "name the files under [data] in a benchmark file and give that with --benchmark."
            )
        split_paths[split_name] = path

    ignored_files = [file for file in files if file not in selected_files]
    if exact_files:
        ignored_files = [file for file in ignored_files if file.split_name not in split_paths]
    if ignored_files:
        warn_once(
            f"The splits of {directory} are {quote_values(path.name for path in split_paths.values())}. "
            f"Ignored {quote_values((file.path.name for file in ignored_files), 5)}; rename a file to use it."
        )
    return split_paths


def is_split_directory(path: Path) -> bool:
    """Return whether `path` is a directory, or an archive that has the files of several splits."""
    return path.is_dir() or (is_archive(path) and len(find_split_files(path)) > 1)


def _parse_filename(path: Path) -> _SplitFile | None:
    """Return None unless exactly one word of the stem of `path` names a split."""
    words = [word.lower() for word in _WORD_BOUNDARY_PATTERN.split(strip_compression_suffix(path).stem)]
    split_words = [word for word in words if word in _SPLIT_BY_WORD]
    if len(split_words) != 1:
        return None
    words.remove(split_words[0])
    return _SplitFile(path, _SPLIT_BY_WORD[split_words[0]], tuple(words))


def _drop_secondary_copies(files: list[_SplitFile]) -> list[_SplitFile]:
    """Drop a .txt file beside a table of the same name, and an archive beside its extracted copy."""

    def get_precedence(file: _SplitFile) -> tuple[bool, bool]:
        return get_format_suffix(file.path) != ".txt", not (is_compressed(file.path) or is_archive(file.path))

    copies = defaultdict(list)
    for file in files:
        copies[file.split_name, file.other_words].append(get_precedence(file))
    return [file for file in files if get_precedence(file) == max(copies[file.split_name, file.other_words])]


def _select_matching_files(files: list[_SplitFile]) -> list[_SplitFile]:
    """Return the only group of several files whose names differ just in the split, if it has every split.

    Without such a group, all `files` are returned.
    """
    groups = defaultdict(list)
    for file in files:
        groups[file.other_words].append(file)
    matching_groups = [group for group in groups.values() if len(group) > 1]
    if len(matching_groups) != 1:
        return files
    [group] = matching_groups
    has_every_split = {file.split_name for file in group} == {file.split_name for file in files}
    return group if has_every_split else files
