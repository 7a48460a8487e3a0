"""The exceptions that reach the user as one message, and helpers that format such messages."""

import errno
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import islice

RESUME_HINT = "Stored results are kept, and the same command resumes."

# The out-of-memory messages of torch, on a CPU and on each kind of GPU, and of C++.
_OUT_OF_MEMORY_MESSAGE = re.compile(
    r"out of memory|(?:can't|cannot) allocate memory|not enough memory|alloc_failed|bad_alloc", re.IGNORECASE
)
_PYTHON_314_EXTRAS = ("ray", "vllm")  # pyproject.toml omits their libraries on later versions.
_MAX_QUOTED_CHARACTERS = 60
_MAX_SUMMARY_CHARACTERS = 300


class HarnessError(Exception):
    """The base class of expected failures. The message names the cause and then the fix."""

    exit_status = 1


class InputError(HarnessError):
    """An argument or an input file is invalid."""

    exit_status = 2


class NewerFormatError(InputError):
    """Stored data was written by a later version. It is never modified."""


class UnregisteredKindError(InputError):
    """A task's kind is not in `harness.tasks.KINDS`. A stored run of that kind is never modified."""


class RunAbortedError(HarnessError):
    """A run cannot continue. Its responses so far are cached, and the same command resumes it."""


class OutOfMemoryError(RunAbortedError):
    """The host or a GPU ran out of memory."""


def quote_values(values: Iterable[object], max_count: int = 20) -> str:
    """Return at most `max_count` of `values`, quoted, truncated and separated by commas, for a message."""
    quoted_values = [repr(str(value)[:_MAX_QUOTED_CHARACTERS]) for value in islice(values, max_count + 1)]
    if len(quoted_values) > max_count:
        quoted_values[max_count] = "…"
    return ", ".join(quoted_values)


def format_flag(name: str) -> str:
    """Return the command-line flag of the option `name`, such as `--max-cost` for `max_cost`."""
    return f"--{name.replace('_', '-')}"


def summarize_error(error: BaseException) -> str:
    """Return the truncated first line of `error`'s message, or its type's name if it has no message."""
    first_line = str(error).strip().partition("\n")[0]
    return first_line[:_MAX_SUMMARY_CHARACTERS].rstrip(".") or type(error).__name__


def format_error_message(error: Exception) -> str:
    """Return a message for any exception, for display where a traceback cannot be shown."""
    if isinstance(error, HarnessError):
        return str(error)
    return f"It raised {type(error).__name__}: {summarize_error(error)}."


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Reraise any library's out-of-memory exception as OutOfMemoryError."""
    try:
        yield
    except OutOfMemoryError:
        raise
    except Exception as error:
        if not _is_caused_by_memory_error(error):
            raise
        raise OutOfMemoryError(
            "There is not enough memory. Close other programs, or use fewer rows, fewer runs, a smaller "
            f"model or a smaller --batch-size. {RESUME_HINT}"
        ) from error


def _is_caused_by_memory_error(error: BaseException | None) -> bool:
    """Search the whole exception chain, since a reader may have reported the error as a corrupt file."""
    while error is not None:
        if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno == errno.ENOMEM):
            return True
        if isinstance(error, RuntimeError) and _OUT_OF_MEMORY_MESSAGE.search(str(error)):
            return True
        error = error.__context__
    return False


def require_known_format(path: object, format_name: str, version: int, max_version: int) -> None:
    """Raise NewerFormatError if the format `version` of the data at `path` exceeds `max_version`."""
    if version > max_version:
        raise NewerFormatError(
            f"{path} has {format_name} format {version}, newer than this version reads. Upgrade harness."
        )


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise InputError, with the command that installs `extra`, if any of `modules` is missing."""
    if all(map(find_spec, modules)):
        return
    if extra in _PYTHON_314_EXTRAS and sys.version_info >= (3, 15):
        raise InputError(
            f"{purpose} needs the '{extra}' extra, which has no build for Python 3.15 or later. "
            f'Create a virtual environment with Python 3.14, and run: pip install ".[{extra}]".'
        )
    raise InputError(
        f"{purpose} needs the '{extra}' extra. In the project's directory, run: "
        f'pip install ".[{extra}]". '
        f'If harness came from a wheel or a git URL: pip install "label-harness[{extra}] @ ITS_URL".'
    )
