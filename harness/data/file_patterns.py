"""Several files as one table, named by a glob pattern such as `languages/*.csv`."""

from collections.abc import Collection, Iterator, Mapping
from itertools import takewhile
from pathlib import Path

from harness.core.compression import get_file_on_disk, strip_compression_suffix
from harness.core.console import warn_once
from harness.core.data_table import DataTable, RowCells, normalize_column_name
from harness.core.errors import InputError

FILE_COLUMN = "file"
_FALLBACK_FILE_COLUMN = "source_file"
HIDDEN_PREFIXES = (".", "~$")  # "~$" starts the lock file of an open Excel workbook


def is_file_pattern(data: object) -> bool:
    """Return whether `data` is a path with a wildcard, and no file has that literal name."""
    return isinstance(data, str | Path) and _has_wildcard(str(data)) and not Path(data).exists()


def get_pattern_directory(pattern: Path) -> Path:
    """Return the part of `pattern` that precedes its first component with a wildcard."""
    return Path(*takewhile(lambda part: not _has_wildcard(part), pattern.parts))


def get_representative_path(data: str | Path) -> Path:
    """Return the path that a data set and its outputs are named after, and that the outputs are beside.

    That is the directory of a pattern, and for a compressed file the path of its extracted copy.
    """
    if is_file_pattern(data):
        directory = get_pattern_directory(Path(data))
        return directory if directory.name.strip(".") else directory / "data"
    path = Path(data)
    if path.is_dir():
        return path
    archive_path = get_file_on_disk(path)
    return strip_compression_suffix(archive_path.with_name(path.name) if archive_path != path else path)


def find_matching_files(pattern: Path) -> dict[str, Path]:
    """Return the visible files that match `pattern`, sorted, by their path relative to its directory."""
    directory = get_pattern_directory(pattern)
    paths = [path for path in directory.glob(str(pattern.relative_to(directory))) if path.is_file()]
    return {
        relative_path.as_posix(): directory / relative_path
        for relative_path in sorted(path.relative_to(directory) for path in paths)
        if not any(part.startswith(HIDDEN_PREFIXES) for part in relative_path.parts)
    }


def concatenate_tables(
    pattern: Path, table_by_file: Mapping[str, DataTable], expected_columns: Collection[str]
) -> DataTable:
    """Return the rows of all the tables, with a last column that holds each row's key in `table_by_file`.

    Columns are matched by name. One that a file lacks is empty there, unless it is in `expected_columns`.
    """
    if not table_by_file:
        raise InputError(f"No file matches {pattern}. Check the directory and the suffix.")
    tables = list(table_by_file.values())
    _check_compatible(tables, expected_columns)
    name_by_key: dict[tuple[str, int], str] = {}
    for table in tables:
        for key, name in zip(_list_column_keys(table), table.header, strict=True):
            name_by_key.setdefault(key, name)
    file_column = FILE_COLUMN
    if (FILE_COLUMN, 0) in name_by_key:
        file_column = _FALLBACK_FILE_COLUMN
        warn_once(f"{pattern} has a column {FILE_COLUMN!r}, so the file names are in {file_column!r}.")

    def read_rows() -> Iterator[RowCells]:
        for filename, table in table_by_file.items():
            index_by_key = {key: index for index, key in enumerate(_list_column_keys(table))}
            indices = [index_by_key.get(key) for key in name_by_key]
            for row in table.read_rows():
                yield [*(None if index is None else row[index] for index in indices), filename]

    return DataTable(str(pattern), [*name_by_key.values(), file_column], read_rows, tables[0].class_names)


def _has_wildcard(text: str) -> bool:
    return "*" in text or "?" in text


def _list_column_keys(table: DataTable) -> list[tuple[str, int]]:
    """Return each column's normalized name, with the number of earlier columns that share it."""
    names = [normalize_column_name(name) for name in table.header]
    return [(name, names[:index].count(name)) for index, name in enumerate(names)]


def _check_compatible(tables: list[DataTable], expected_columns: Collection[str]) -> None:
    for column in expected_columns:
        has_column = [table.find_column_index(column) is not None for table in tables]
        if any(has_column) and not all(has_column):
            raise InputError(
                f"{tables[has_column.index(False)].name} has no column {column!r}, which "
                f"{tables[has_column.index(True)].name} has. Rename its column, or use a pattern that "
                "excludes the file."
            )
    for table in tables:
        if table.class_names != tables[0].class_names:
            raise InputError(
                f"{table.name} and {tables[0].name} number their classes differently. Export both with the "
                "class names in the label column."
            )
