"""Texts and labels in two files with one line per sample, such as `test_text.txt` and `test_labels.txt`."""

import re
from itertools import zip_longest
from pathlib import Path

from harness.core.compression import get_file_on_disk, list_archive_files
from harness.core.data_table import DataTable
from harness.core.errors import InputError
from harness.core.files import read_lines

_TEXT_FILE_PATTERN = re.compile(r"(.*[ ._-]|)(?:texts?|sentences)(\.txt(?:\.gz)?)", re.IGNORECASE)
_LABEL_NAMES = ("labels", "label")


def find_label_file(text_path: Path) -> Path | None:
    """Return the file beside `text_path` that holds the labels of its lines, or None."""
    match = _TEXT_FILE_PATTERN.fullmatch(text_path.name)
    file_on_disk = get_file_on_disk(text_path)
    if not (match and file_on_disk.is_file()):
        return None
    label_filenames = [f"{match[1]}{name}{match[2]}".casefold() for name in _LABEL_NAMES]
    paths = text_path.parent.iterdir() if file_on_disk == text_path else list_archive_files(file_on_disk)
    siblings = sorted(path for path in paths if path.parent == text_path.parent)
    return next((path for path in siblings if path.name.casefold() in label_filenames), None)


def read_parallel_files(text_path: Path, label_path: Path) -> DataTable:
    """Return a table with the columns `text` and `label`. A blank line keeps its position in either file."""
    texts, labels = read_lines(text_path), read_lines(label_path)
    if texts and texts[0].strip().casefold() == "text":
        del texts[0]
    if labels and labels[0].strip().casefold() in _LABEL_NAMES:
        del labels[0]
    if len(texts) != len(labels) and count_to_last_nonblank(texts) != count_to_last_nonblank(labels):
        raise InputError(
            f"{text_path} has {len(texts):,} texts, but {label_path} has {len(labels):,} labels. "
            "Give each text one line in both files."
        )
    rows = [row for row in zip_longest(texts, labels, fillvalue="") if any(map(str.strip, row))]
    return DataTable(str(text_path), ["text", "label"], lambda: iter(rows))


def count_to_last_nonblank(lines: list[str]) -> int:
    """Return the number of `lines` without the blank ones at the end."""
    return next((count for count in range(len(lines), 0, -1) if lines[count - 1].strip()), 0)
