"""Resolving the paths that users give against the home directory or a base directory."""

import os
from pathlib import Path


def expand_home(path: str | Path) -> Path:
    """Return `path` with a leading ~ expanded. `Path.expanduser` raises on a name such as ~$book.xlsx."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def resolve_path(path: str | Path, base_directory: Path) -> Path:
    """Return `path` with ~ expanded and, if it is relative, under `base_directory`. Links are kept."""
    return base_directory / expand_home(path)


def prepend_base_directory(path: str | Path, base_directory: Path) -> str | Path:
    """Return `resolve_path`'s location. A string is not normalized, so that it can be stripped again."""
    if isinstance(path, Path):
        return resolve_path(path, base_directory)
    return path if expand_home(path).is_absolute() else _format_prefix(base_directory) + path


def strip_base_directory(path: str | Path, base_directory: Path) -> str:
    """Return `path` relative to `base_directory` if it starts with that directory, and otherwise as it is."""
    if str(path) == str(base_directory):
        return os.curdir
    return str(path).removeprefix(_format_prefix(base_directory))


def _format_prefix(base_directory: Path) -> str:
    return "" if base_directory == Path() else str(base_directory).rstrip(os.sep) + os.sep
