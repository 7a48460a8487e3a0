"""File I/O: atomic writes, and reading text and JSON with errors that name the file."""

import io
import json
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import pydantic_core

from harness.core.compression import get_file_on_disk, open_decompressed
from harness.core.errors import InputError
from harness.core.serialization import from_json, to_json

MAX_FILE_BYTES = 2_000_000_000


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` if the block raises no exception."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{os.getpid()}-{threading.get_native_id()}-{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if path.exists():
            temporary_path.chmod(path.stat().st_mode)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(to_json(value, indent=True) + b"\n")


def write_json_lines(path: Path, values: Iterable[object]) -> None:
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(map(encode_json_line, values))


def encode_json_line(value: object) -> bytes:
    """Return `value` as one line of JSON, three times as fast as `to_json`.

    Never hash the result: some numbers are formatted differently from `to_json`.
    """
    try:
        return pydantic_core.to_json(value) + b"\n"
    except pydantic_core.PydanticSerializationError:  # A string has a lone surrogate.
        return to_json(value) + b"\n"


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Check the size of `path`, and reraise an I/O or decoding error as an InputError that names it."""
    try:
        if get_file_on_disk(path).stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than {MAX_FILE_BYTES // 10**9} GB. Split it into parts.")
        yield
    except UnicodeDecodeError:
        raise build_encoding_error(path) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None


@contextmanager
def open_text(path: Path, *, newline: str | None = None, errors: str = "strict") -> Iterator[TextIO]:
    """Yield `path` as decompressed UTF-8 text without a byte-order mark. The keywords are those of `open`."""
    with open_decompressed(path) as stream, io.TextIOWrapper(stream, "utf-8-sig", errors, newline) as file:
        yield file


def build_encoding_error(path: Path) -> InputError:
    """Return an error that names the first line of `path` that is not valid UTF-8."""
    with open_text(path, errors="surrogateescape") as file:
        invalid_line_numbers = (
            line_number for line_number, line in enumerate(file, 1) if re.search("[\udc80-\udcff]", line)
        )
        line_number = next(invalid_line_numbers, 1)
    return InputError(
        f"{path} is not UTF-8 text, first on line {line_number:,}. Correct that line, or save the file "
        "as UTF-8 (in Excel: 'CSV UTF-8')."
    )


def read_text(path: Path) -> str:
    with translate_read_errors(path), open_text(path) as file:
        return file.read()


def read_lines(path: Path) -> list[str]:
    """Return the lines without their endings. A bare carriage return ends a line only if there is no LF."""
    with translate_read_errors(path), open_text(path, newline="") as file:
        text = file.read()
    if "\0" in text:
        raise build_encoding_error(path)
    line_ending = "\n" if "\n" in text else "\r"
    return [line.removesuffix("\r") for line in text.removesuffix(line_ending).split(line_ending)]


def read_json(path: Path) -> Any:
    return _parse_json(read_text(path), path, 1)


def read_json_lines(path: Path) -> Iterator[Any]:
    with translate_read_errors(path), open_text(path) as file:
        for line_number, line in enumerate(file, 1):
            if line := line.strip():
                yield _parse_json(line, path, line_number)


def _parse_json(text: str, path: Path, first_line_number: int) -> Any:
    try:
        return from_json(text)
    except json.JSONDecodeError as error:
        location = f"line {first_line_number + error.lineno - 1}, column {error.colno}"
        cause = f"{error.msg.removesuffix(' at')} at {location}"
    except RecursionError, ValueError:
        cause = "it is nested too deeply, or a number is too long"
    raise InputError(f"{path} is not valid JSON: {cause}. It may be truncated; repair it or export it again.")


def format_relative_path(path: Path, start: Path) -> str:
    """Return `path` relative to the directory `start`, with forward slashes, for storing in a file."""
    return Path(os.path.relpath(path, start)).as_posix()
