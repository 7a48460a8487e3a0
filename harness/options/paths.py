"""Resolving a study's relative paths against its directory, without changing the working directory.

An option that is always a path is resolved here, before the command runs. An option that is either a name or
a path (`benchmark`, `prompt`, `embeddings` and the models) keeps its value, which can be part of a key. The
code that opens it resolves it against `Options.base_directory`. `sources`, `a` and `b` can also name a step,
so the study resolves them itself.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.core.paths import prepend_base_directory, resolve_path
from harness.options.fields import Options

PATH_OPTIONS = (
    "checked",
    "data",
    "export",
    "figures",
    "file",
    "labelled",
    "output",
    "output_file",
    "prediction_file",
    "refine_prompt",
    "runs_dir",
    "synonyms",
)


def resolve_option_paths(options: Options, base_directory: Path) -> Options:
    """Return `options` with `base_directory` set, and with its PATH_OPTIONS resolved against it."""
    resolved_values = {
        name: _resolve_value(value, base_directory)
        for name, value in vars(options).items()
        if name in PATH_OPTIONS and value
    }
    return replace(options, base_directory=base_directory, **resolved_values)


def resolve_option(options: Options, name: str) -> Path:
    """Return the location that the option `name` refers to, if its value is taken as a path."""
    value = getattr(options, name)
    return Path(value) if name in PATH_OPTIONS else resolve_path(value, options.base_directory)


def _resolve_value(value: Any, base_directory: Path) -> Any:
    if isinstance(value, list):
        return [_resolve_value(item, base_directory) for item in value]
    return prepend_base_directory(value, base_directory)
