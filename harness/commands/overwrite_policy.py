"""The overwrite policy for every output file of a command.

An input is never overwritten. Any other non-empty file is replaced only if one of these holds:

- A receipt shows that it is an unedited output of ours, and it has no more answered rows than the new output.
- The new output contains everything in it, so that nothing is lost.
"""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Self

from harness.core.benchmark import read_benchmark, resolve_benchmark_path
from harness.core.compression import get_file_on_disk, get_format_suffix
from harness.core.console import warn_once
from harness.core.data_table import RowCells, stringify_cell
from harness.core.errors import InputError, RunAbortedError, format_flag
from harness.core.files import read_json, write_atomically, write_json
from harness.core.paths import expand_home
from harness.core.serialization import hash_file, hash_json
from harness.data.file_patterns import is_file_pattern
from harness.data.parallel_files import find_label_file
from harness.data.readers import TABLE_READERS, open_table
from harness.data.split_files import SPLIT_NAMES, find_split_files
from harness.options.fields import Options
from harness.options.groups import PromptOptions, StoreOptions
from harness.options.paths import resolve_option
from harness.prompting.template import PromptTemplate, resolve_template_names
from harness.rendering.writers import TABLE_WRITERS
from harness.storage.external.json_files import list_predicted_tasks
from harness.storage.external.matching import find_benchmark_directory
from harness.storage.external.tables import has_prediction_column, open_prediction_table
from harness.storage.loading import flatten_source_paths
from harness.storage.manifest import MANIFEST_FILENAME, is_run_directory
from harness.storage.migrations import FORMAT1_MODEL_DIRECTORY
from harness.storage.records import (
    CALIBRATION_FILENAME,
    PREFIXES_FILENAME,
    RECORDS_FILENAME,
    SAMPLES_FILENAME,
)
from harness.storage.run_store import CACHE_FILENAME, TRAINED_MODELS_DIRECTORY
from harness.storage.tiald_format import PREDICTIONS_FILENAME

OUTPUT_OPTIONS = ("output", "output_file", "export")
_DATA_OPTIONS = ("data", "labelled", "checked")
_SOURCE_OPTIONS = ("sources", "prediction_file", "a", "b")
_RUN_FILE_NAMES = (
    MANIFEST_FILENAME,
    RECORDS_FILENAME,
    SAMPLES_FILENAME,
    PREFIXES_FILENAME,
    CALIBRATION_FILENAME,
    PREDICTIONS_FILENAME,
)


@dataclass
class Completeness:
    """The row counts of an output of `predict` or `caption`, updated while its rows are generated."""

    row_count: int
    is_truncated: bool  # by --limit
    unanswered_count: int = 0

    @classmethod
    def from_rows(cls, rows: Iterable[object], limit: int | None) -> Self:
        row_iterator = iter(rows)
        row_count = sum(1 for _ in islice(row_iterator, limit))
        return cls(row_count, is_truncated=next(row_iterator, None) is not None)

    @property
    def answered_count(self) -> int:
        return self.row_count - self.unanswered_count

    def is_less_complete_than(self, answered_count: int) -> bool:
        """Return False for a complete output, since its input may have become shorter."""
        is_partial = self.is_truncated or self.unanswered_count > 0
        return is_partial and self.answered_count < answered_count


@dataclass(frozen=True)
class _Receipt:
    """The record of one written output. The field names are stored as JSON keys."""

    sha256: str
    answered: int  # the number of rows answered by a model; 0 except for `predict` and `caption`


class _ReceiptStore:
    """Receipts, indexed by content hash and by output path.

    The content index recognises an output that was moved, copied or checked out. The path index
    distinguishes an edited output from a foreign file. Both are written to the user's state directory, which
    serves every command, and to an existing runs directory, which moves between machines with the project.
    """

    def __init__(self, options: Options) -> None:
        state_home = expand_home(os.environ.get("XDG_STATE_HOME") or "~/.local/state")
        self._directories = [state_home / "harness" / "outputs"]
        if isinstance(options, StoreOptions) and Path(options.runs_dir).is_dir():
            self._directories.append(Path(options.runs_dir, ".outputs"))

    def find_receipt(self, path: Path) -> _Receipt | None:
        """Return the receipt for the current content of `path`, or None if we never wrote that content."""
        sha256 = hash_file(path)
        for key in (_hash_path(path), sha256):
            for receipt in self._read_receipts(key):
                if receipt.sha256 == sha256:
                    return receipt
        return None

    def has_written_to(self, path: Path) -> bool:
        return bool(self._read_receipts(_hash_path(path)))

    def _read_receipts(self, key: str) -> list[_Receipt]:
        receipts = []
        for directory in self._directories:
            with suppress(InputError, TypeError):  # missing or corrupt
                receipts.append(_Receipt(**read_json(directory / f"{key}.json")))
        return receipts

    def save_receipt(self, key: str, receipt: _Receipt) -> None:
        """Write `receipt` to each writable directory, and warn if there is none."""
        is_saved = False
        for directory in self._directories:
            with suppress(OSError):
                write_json(directory / f"{key}.json", asdict(receipt))
                is_saved = True
        if not is_saved:
            warn_once(
                f"Cannot write receipts to {self._directories[0]}, so later commands will not replace this "
                "command's output with different content. Set XDG_STATE_HOME to a writable directory."
            )

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other processes and threads that share a writable receipt directory."""
        from filelock import FileLock

        with ExitStack() as locks:
            for directory in self._directories:
                with suppress(OSError):
                    locks.enter_context(FileLock(directory / ".lock"))
            yield


def _hash_path(path: Path) -> str:
    return hash_json(str(path.resolve()))[:16]


class OverwritePolicy:
    """Checks and writes the outputs of the command that has these `options`.

    The `check_*` methods run before the command's work. The write methods check again, since the file may
    have changed meanwhile, and are atomic. A symbolic link stands for its target.
    """

    def __init__(self, options: Options) -> None:
        self._options = options
        self._receipts = _ReceiptStore(options)

    def check_path(self, path: Path, *, dry_run: bool = False) -> None:
        """Raise InputError if `path` is an input, is not a regular file, or cannot be created.

        In a dry run, by `dry_run` or by the options, a read-only directory gives only a warning.
        """
        _require_writable_file(path, dry_run=dry_run or getattr(self._options, "dry_run", False))
        _reject_pattern_match(path, self._options)
        if path.exists() and _is_input(path, self._options):
            raise InputError(f"{path} is one of the inputs, and is never overwritten. Specify another file.")

    def is_replaceable(self, path: Path) -> bool:
        """Return whether any new output may replace `path`. If not, only a superset of its content may."""
        if not has_content(path):
            return True
        receipt = self._receipts.find_receipt(path)
        return receipt is not None and receipt.answered == 0

    def check_replaceable(self, path: Path) -> None:
        """Raise InputError unless `is_replaceable(path)`. For use before requests or training."""
        if not self.is_replaceable(path):
            raise self._build_conflict_error(path)

    def check_answers(self, path: Path, header: Sequence[str], completeness: Completeness) -> None:
        """Raise InputError if `write_answers` is certain to refuse an output of this planned size."""
        if not has_content(path):
            return
        if receipt := self._receipts.find_receipt(path):
            if completeness.is_less_complete_than(receipt.answered):
                raise InputError(
                    f"{path} has {receipt.answered:,} answered rows, and this command would leave "
                    f"{completeness.answered_count:,}. Delete it, or specify another file with --output."
                )
        elif self._receipts.has_written_to(path) or not _fits_shape(path, header, completeness.row_count):
            raise self._build_conflict_error(path)

    def write_answers(
        self, path: Path, header: Sequence[str], rows: Iterable[RowCells], completeness: Completeness
    ) -> None:
        """Write the output of `predict` or `caption`.

        Raises RunAbortedError if the existing file is more complete.
        """

        def approve_answers(new_path: Path) -> _Receipt:
            self._check_answers_preserved(path, new_path, header, completeness)
            return _Receipt(hash_file(new_path), completeness.answered_count)

        with self._replace_file(path, approve_answers) as temporary_path:
            TABLE_WRITERS[path.suffix.lower()](temporary_path, header, rows)

    def write_rows(
        self, path: Path, header: Sequence[str], rows: Iterable[RowCells], *, has_user_work: bool = False
    ) -> None:
        with self.write_file(path, has_user_work=has_user_work) as temporary_path:
            TABLE_WRITERS[path.suffix.lower()](temporary_path, header, rows)

    def copy_files(self, sources: Mapping[Path, Path]) -> None:
        """Copy each value of `sources` to its key. If one destination is refused, none is written."""
        for path, source in sources.items():
            self._check_content_preserved(path, source)
        for path, source in sources.items():
            with self.write_file(path) as temporary_path:
                shutil.copyfile(source, temporary_path)

    def write_file(self, path: Path, *, has_user_work: bool = False) -> AbstractContextManager[Path]:
        """Return a context that yields a temporary path, whose content replaces `path` on exit.

        With `has_user_work` the output gets no receipt, so it is protected like a file of the user's.
        """

        def approve_content(new_path: Path) -> _Receipt | None:
            self._check_content_preserved(path, new_path)
            return None if has_user_work else _Receipt(hash_file(new_path), answered=0)

        return self._replace_file(path, approve_content)

    @contextmanager
    def _replace_file(self, path: Path, approve: Callable[[Path], _Receipt | None]) -> Iterator[Path]:
        """`approve` receives the finished temporary file, and raises or returns the receipt to store."""
        with ExitStack() as lock:
            with write_atomically(path) as temporary_path:
                yield temporary_path
                lock.enter_context(self._receipts.lock())  # held from the check until after the rename
                # Each index is written on the side of the rename where a crash leaves `path` recognised.
                if receipt := approve(temporary_path):
                    self._receipts.save_receipt(receipt.sha256, receipt)
            if receipt:
                self._receipts.save_receipt(_hash_path(path), receipt)

    def _check_content_preserved(self, path: Path, new_path: Path) -> None:
        _require_writable_file(path)
        if self.is_replaceable(path):
            return
        old_content, new_content = _read_normalized_bytes(path), _read_normalized_bytes(new_path)
        # A prefix is not enough where we wrote before: the user may have deleted the last lines.
        is_prefix = new_content.startswith(old_content) and not self._receipts.has_written_to(path)
        if not (old_content == new_content or is_prefix):
            raise self._build_conflict_error(path)

    def _check_answers_preserved(
        self, path: Path, new_path: Path, header: Sequence[str], completeness: Completeness
    ) -> None:
        _require_writable_file(path)
        if not has_content(path):
            return
        if receipt := self._receipts.find_receipt(path):
            if completeness.is_less_complete_than(receipt.answered):
                raise RunAbortedError(
                    f"{path} is kept as it was, since it has more answered rows. The new responses are "
                    "cached, and the same command resumes."
                )
        elif self._receipts.has_written_to(path) or not _has_all_cells(new_path, path, header):
            raise InputError(f"{self._build_conflict_error(path)} The new responses are cached.")

    def _build_conflict_error(self, path: Path) -> InputError:
        if receipt := self._receipts.find_receipt(path):
            cause = f"has {receipt.answered:,} rows answered by a model"
        elif self._receipts.has_written_to(path):
            cause = "was edited after harness wrote it"
        else:
            cause = "may hold your work (harness has no receipt for it, so it may have been edited)"
        return InputError(
            f"{path} is kept because it {cause}, and such a file is never overwritten. Move or delete it, "
            f"or specify another path with {format_flag(self._find_output_option(path))}."
        )

    def _find_output_option(self, path: Path) -> str:
        """Return the name of the option that specifies `path` or its directory; "output" for a default."""
        for name in (*OUTPUT_OPTIONS, "figures"):
            if {path, path.parent} & set(flatten_source_paths(getattr(self._options, name, None) or ())):
                return name
        return "output"


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _require_writable_file(path: Path, *, dry_run: bool = False) -> None:
    if path.exists() and not path.is_file():
        raise InputError(
            f"{path} is a directory or a device, and is never overwritten. Specify a regular file."
        )
    directory = next(parent for parent in path.resolve().parents if parent.exists())
    if directory.is_dir() and os.access(directory, os.W_OK | os.X_OK):
        return
    cause = f"{directory} is not a writable directory"
    if not (dry_run and directory.is_dir()):
        raise InputError(f"Cannot write {path}: {cause}. Specify another path.")
    warn_once(f"Without --dry-run, the command would fail to write {path}: {cause}.")


def _read_normalized_bytes(path: Path) -> bytes:
    """Return the content with LF line endings, since git may convert them on checkout."""
    return path.read_bytes().replace(b"\r\n", b"\n")


def _fits_shape(path: Path, header: Sequence[str], max_row_count: int) -> bool:
    """Return whether `path` is a table with as many columns as `header` and at most `max_row_count` rows."""
    try:
        table = open_table(path, header)
        return len(table.header) == len(header) and sum(1 for _ in table.read_rows()) <= max_row_count
    except InputError:
        return False


def _has_all_cells(new_path: Path, old_path: Path, header: Sequence[str]) -> bool:
    """Return whether the new table has every cell of the old one, except the blanks of failed rows."""
    old_table, new_table = open_table(old_path, header), open_table(new_path, header)
    if old_table.header != new_table.header:
        return False
    new_rows = new_table.read_rows()
    return all(_is_row_preserved(old_row, next(new_rows, None)) for old_row in old_table.read_rows())


def _is_row_preserved(old_row: RowCells, new_row: RowCells | None) -> bool:
    if new_row is None:
        return False
    old_cells = [*map(stringify_cell, old_row)]
    replaceable_cells = ("", "failed") if "failed" in old_cells else ()
    return all(
        old_cell == stringify_cell(new_cell) or old_cell in replaceable_cells
        for old_cell, new_cell in zip(old_cells, new_row, strict=True)
    )


def _reject_pattern_match(output: Path, options: Options) -> None:
    """Raise InputError if a file pattern among the inputs matches `output`, which need not exist yet."""
    for pattern in filter(is_file_pattern, (vars(options).get(name, "") for name in _DATA_OPTIONS)):
        if output.resolve().full_match(Path(pattern).resolve()):
            raise InputError(f"{output} matches the input {pattern}. Specify a file outside that pattern.")


def _is_input(output: Path, options: Options) -> bool:
    """A symbolic or hard link to an input counts as the input."""
    inputs = [*_iterate_option_files(options), *_iterate_source_files(output, options)]
    return _is_stored_file(output.resolve()) or any(_is_same_file(output, path) for path in inputs)


def _is_same_file(output: Path, path: Path) -> bool:
    return path.is_file() and output.samefile(path)


def _is_stored_file(path: Path) -> bool:
    """Return whether `path` is part of a run, a trained model or a response cache."""
    if path.name.startswith(CACHE_FILENAME):
        return True
    if path.name in _RUN_FILE_NAMES and is_run_directory(path.parent):
        return True
    return any(
        parent.name == TRAINED_MODELS_DIRECTORY
        or (parent.name == FORMAT1_MODEL_DIRECTORY and is_run_directory(parent.parent))
        for parent in path.parents
    )


def _iterate_option_files(options: Options) -> Iterator[Path]:
    """Yield every file that the input options refer to, whether or not the command reads it."""
    values = {name: value for name, value in vars(options).items() if isinstance(value, str | Path)}
    for name in values:
        if name not in OUTPUT_OPTIONS and (path := resolve_option(options, name)).is_file():
            yield path
    for name in _DATA_OPTIONS:
        if name in values:
            yield from _iterate_data_files(Path(values[name]))
    if "benchmark" in values:
        yield from _iterate_benchmark_files(
            resolve_benchmark_path(values["benchmark"], options.base_directory)
        )
    if isinstance(options, PromptOptions):
        for template in resolve_template_names(options.prompt, options.base_directory):
            yield from PromptTemplate(template).files
    if "model" in values:
        model_path = resolve_option(options, "model")
        if model_path.is_dir() and not is_run_directory(model_path):
            yield from model_path.iterdir()


def _iterate_source_files(output: Path, options: Options) -> Iterator[Path]:
    """Yield the prediction files that could be `output`, and the files of the benchmarks that hold them."""
    prediction_column = getattr(options, "prediction_column", None)
    for source in flatten_source_paths([getattr(options, name, ()) for name in _SOURCE_OPTIONS]):
        yield source
        files = sorted(source.rglob("*")) if source.is_dir() else [source]
        for file in files:
            if _is_same_file(output, file) and _has_predictions(file, prediction_column):
                yield file
        for directory in set(filter(None, map(find_benchmark_directory, files))):
            yield from _iterate_data_files(directory)


def _has_predictions(path: Path, column: str | None) -> bool:
    """Distinguish a prediction file from an earlier output in the same source directory."""
    if get_format_suffix(path) not in TABLE_READERS.keys() - {".txt"}:
        return False
    try:
        if get_format_suffix(path) == ".json" and isinstance(content := read_json(path), dict):
            return bool(list_predicted_tasks(content))
        return has_prediction_column(open_prediction_table(path, column), column)
    except InputError:
        return True  # It may be a corrupt prediction file.


def _iterate_data_files(path: Path) -> Iterator[Path]:
    yield get_file_on_disk(path)
    if label_path := find_label_file(path):
        yield label_path
    if path.is_dir():
        with suppress(InputError):  # The command reports ambiguous split files if it reads them.
            for split_path in find_split_files(path).values():
                yield from _iterate_data_files(split_path)
        yield from _iterate_benchmark_files(path / "benchmark.toml")


def _iterate_benchmark_files(path: Path) -> Iterator[Path]:
    yield path
    with suppress(InputError):  # The command reports an invalid benchmark file if it reads one.
        data = read_benchmark(path).data
        yield from (file for name in SPLIT_NAMES if (file := getattr(data, name)))
