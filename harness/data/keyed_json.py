"""Conversion of a JSON object that is keyed by id, or by column name, to one record per row."""

import json
from pathlib import Path
from typing import Any

from harness.core.data_table import normalize_column_name
from harness.core.errors import InputError
from harness.core.files import read_text


def convert_object_to_records(
    path: Path, content: dict[str, Any], expected_columns: set[str]
) -> list[Any] | None:
    """Return the rows of `content`, the parsed file at `path`, or None if it is not a table.

    `expected_columns`, which are normalized, distinguish an object of columns from an object of rows.
    """
    values = list(content.values())
    has_column_keys = _has_expected_key(content, expected_columns)
    lists = [value for value in values if isinstance(value, list)]
    if len(lists) == 1 and not (lists[0] and _is_cell(lists[0])):
        return lists[0]  # The rows are wrapped in an object, such as {"data": [...]}.
    if all(isinstance(value, dict) for value in values):
        if has_column_keys and _have_same_keys(values) and not _has_expected_key(values[0], expected_columns):
            return [{name: cells[key] for name, cells in content.items()} for key in values[0]]
        _reject_duplicate_keys(path, content)
        return _add_key_column(content)
    if has_column_keys:
        if len(lists) < len(values) or len(set(map(len, lists))) > 1:
            return None
        return [dict(zip(content, row, strict=True)) for row in zip(*lists, strict=True)]
    if all(map(_is_cell, values)):
        _reject_duplicate_keys(path, content)
        return [{"id": key, "label": label} for key, label in content.items()]
    return None


def _is_cell(value: Any) -> bool:
    """Return whether `value` is a scalar or a list of scalars."""
    items = value if isinstance(value, list) else [value]
    return not any(isinstance(item, dict | list) for item in items)


def _have_same_keys(objects: list[dict[str, Any]]) -> bool:
    return all(other.keys() == objects[0].keys() for other in objects)


def _has_expected_key(content: dict[str, Any], expected_columns: set[str]) -> bool:
    return not expected_columns.isdisjoint(map(normalize_column_name, content))


def _add_key_column(record_by_key: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the records with their keys in `id`, or in `key` if they have an `id` of their own."""
    names = {name for record in record_by_key.values() for name in record}
    key_column = "key" if "id" in map(normalize_column_name, names) else "id"
    return [{key_column: key, **record} for key, record in record_by_key.items()]


def _reject_duplicate_keys(path: Path, content: dict[str, Any]) -> None:
    """Raise InputError if the file repeats a key, for which a JSON parser keeps only the last row."""
    if duplicate_count := json.loads(read_text(path), object_pairs_hook=len) - len(content):
        raise InputError(f"{path} has {duplicate_count:,} duplicate keys. Give every row a unique id.")
