"""Declaring an option as a dataclass field, and validating its value."""

import csv
import io
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import Field, dataclass, field, fields
from enum import StrEnum
from pathlib import Path
from typing import Any, ClassVar

from harness.core.errors import InputError, format_flag
from harness.core.paths import expand_home

CommaList = str | Sequence[str]  # a list, or comma-separated text
Sources = Any  # paths of runs, prediction files or directories of them, or the results of `run` and `train`


class Section(StrEnum):
    """The headings of a command's `--help`, in display order. Options without one are listed first."""

    MODEL = "model"
    DATA = "data"
    COLUMNS = "columns"
    EXTERNAL = "external prediction files"
    PROMPT = "prompt"
    DECODING = "decoding"
    TRAINING = "training"
    NEURAL = "neural training"
    REPEATS = "repeats"
    ROBUSTNESS = "perturbation and augmentation"
    CASCADE = "cascade"
    COST = "cost"
    REQUESTS = "API requests"
    LOCAL = "local models"
    SCORING = "scoring"
    OUTPUT = "output"


@dataclass(frozen=True)
class Options:
    """The base class of every command's options. Values are normalized and validated on construction."""

    examples: ClassVar[tuple[str, ...]] = ()  # the command lines that end `--help`
    has_table_formats: ClassVar[bool] = True  # whether `--format` offers Markdown, LaTeX, CSV and HTML
    options_without_flags: ClassVar[tuple[str, ...]] = ()  # the fields that the CLI does not expose

    # The directory of the study file that these options come from. It is not a flag: see `options/paths.py`.
    base_directory: Path = field(default=Path(), kw_only=True)

    def __post_init__(self) -> None:
        for option in get_option_fields(self):
            value = getattr(self, option.name)
            if option.name != "text":  # The text to classify is not a path, even if it starts with "~/".
                value = _normalize_value(value)
            _validate_value(value, option)
            object.__setattr__(self, option.name, value)


def declare_option(
    default: Any,
    help: str,
    section: Section | None = None,
    *,
    minimum: float | None = None,
    maximum: float = math.inf,
    **argparse_keywords: Any,
) -> Any:
    """Return a keyword-only dataclass field, which is both a Python keyword and a command-line flag.

    `section` is its heading in `--help`. `minimum` and `maximum` are the inclusive bounds of a number.
    `argparse_keywords` go to `add_argument`, except for `aliases`, a list of alternative flags.
    """
    bounds = None if minimum is None else (minimum, maximum)
    metadata = {"argument": {"help": help, **argparse_keywords}, "section": section, "bounds": bounds}
    return field(default=default, kw_only=True, metadata=metadata)


def declare_positional_option(
    default: Any, help: str, section: Section | None = None, **argparse_keywords: Any
) -> Any:
    """Return a field that Python callers may pass by position.

    On the command line it is a flag, unless `positional=True` is given.
    """
    metadata = {"argument": {"help": help, **argparse_keywords}, "section": section, "bounds": None}
    return field(default=default, metadata=metadata)


def declare_flag(help: str, section: Section | None = None, **argparse_keywords: Any) -> Any:
    """Return a Boolean field that is False by default."""
    return declare_option(False, help, section, action="store_true", **argparse_keywords)


def get_option_fields(options: Options | type[Options]) -> list[Field[Any]]:
    """Return the fields that users can set, in declaration order."""
    return [option for option in fields(options) if "argument" in option.metadata]


def parse_list(value: Any) -> list[Any]:
    """Return the distinct items of comma-separated text, a sequence or a single value, in order.

    As in CSV, an item in double quotes may contain a comma.
    """
    if value is None:
        return []
    if isinstance(value, str):
        rows = csv.reader(value.splitlines(), skipinitialspace=True)
        value = [item.strip() for row in rows for item in row if item.strip()]
    items = value if isinstance(value, Sequence) else [value]
    return [item for index, item in enumerate(items) if item not in items[:index]]


def format_list(items: Iterable[str]) -> str:
    """Return `items` as comma-separated text that `parse_list` reads back."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="").writerow(items)
    return buffer.getvalue()


def _normalize_value(value: Any) -> Any:
    """Convert NumPy values to Python's and expand a leading ~, which a shell does for the CLI."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(_normalize_value, value))
    if isinstance(value, str | Path) and str(value).startswith(("~/", f"~{os.sep}")):
        path = expand_home(value)
        return path if isinstance(value, Path) else str(path)
    return value


def _validate_value(value: Any, option: Field[Any]) -> None:
    """Raise InputError if `value` is not among the option's choices or within its bounds."""
    if value is None and option.default is None:
        return
    flag = format_flag(option.name)
    argparse_keywords = option.metadata["argument"]
    choices = argparse_keywords.get("choices")
    if choices and value not in choices:
        raise InputError(f"{flag} is {value!r}. Choose from: {', '.join(choices)}.")
    if bounds := option.metadata["bounds"]:
        minimum, maximum = bounds
        allowed_types = (int, float) if argparse_keywords.get("type") is float else int
        if not (isinstance(value, allowed_types) and minimum <= value <= maximum):
            upper_bound = f"to {maximum:,}" if maximum < math.inf else "up"
            raise InputError(f"{flag} is {value!r}. Give a number from {minimum} {upper_bound}.")
