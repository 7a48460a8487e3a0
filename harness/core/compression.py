"""Streaming reads of gzip files and of the files in a zip archive. Nothing is extracted to disk.

A file in an archive has the path that it would have if the archive were a directory: `data.zip/test.csv`.
"""

import gzip
import lzma
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, cast

from harness.core.errors import InputError, quote_values, summarize_error

MAX_DECOMPRESSED_BYTES = 2_000_000_000
# zipfile raises NotImplementedError for an unsupported compression method.
_DECOMPRESSION_ERRORS = (
    gzip.BadGzipFile,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    NotImplementedError,
)
_ZIP_ENCRYPTED_FLAG = 0x1
_MAX_DEFLATE_RATIO = 1032


def _strip_gzip_suffix(path: Path) -> Path:
    return path.with_suffix("") if _is_gzip_file(path) else path


def get_format_suffix(path: Path) -> str:
    """Return the lower-case suffix that names the format, such as ".csv" for `data.CSV.gz`."""
    return _strip_gzip_suffix(path).suffix.lower()


def strip_compression_suffix(path: Path) -> Path:
    """Return `path` without the .gz or .zip of a name such as `data.csv.zip`, to derive other names from."""
    is_double_suffix = path.suffix.lower() == ".zip" and path.with_suffix("").suffix[1:].isalpha()
    return path.with_suffix("") if is_double_suffix else _strip_gzip_suffix(path)


def is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def is_compressed(path: Path) -> bool:
    return _is_gzip_file(path) or get_file_on_disk(path) != path


def get_file_on_disk(path: Path) -> Path:
    """Return the archive that contains `path`, or `path` itself if it is in none."""
    return next(filter(is_archive, path.parents), path)


def list_archive_files(archive_path: Path) -> list[Path]:
    """Return the files at any depth of an archive, except hidden ones such as the metadata of macOS."""
    with _translate_decompression_errors(archive_path), zipfile.ZipFile(archive_path) as archive:
        members = [Path(member.filename) for member in archive.infolist() if not member.is_dir()]
    return sorted(
        archive_path / member
        for member in members
        if not member.is_absolute() and not any(part.startswith(".") for part in member.parts)
    )


@contextmanager
def open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    """Yield the decompressed content of `path`. Raises InputError if it is corrupt or too large."""
    with _translate_decompression_errors(path):
        if _is_gzip_file(path):
            status = get_file_on_disk(path).stat()
            _check_size(path, _measure_gzip_size(path.absolute(), (status.st_mtime_ns, status.st_size)))
        with _open_stream(path) as stream:
            yield stream


def _is_gzip_file(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


@contextmanager
def _open_stream(path: Path) -> Iterator[IO[bytes]]:
    file_on_disk = get_file_on_disk(path)
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(file_on_disk.open("rb"))
        if file_on_disk != path:
            archive = stack.enter_context(zipfile.ZipFile(stream))
            stream = stack.enter_context(archive.open(_get_member(archive, file_on_disk, path)))
        if _is_gzip_file(path):
            stream = cast("IO[bytes]", stack.enter_context(gzip.GzipFile(fileobj=stream)))
        yield stream


def _get_member(archive: zipfile.ZipFile, archive_path: Path, path: Path) -> zipfile.ZipInfo:
    """Return the entry for `path`, after checking its stated size, beyond which zipfile never reads."""
    member = next((entry for entry in archive.infolist() if archive_path / entry.filename == path), None)
    if member is None:
        raise InputError(f"There is no {path}; the archive has {quote_values(archive.namelist(), 5)}.")
    if member.flag_bits & _ZIP_ENCRYPTED_FLAG:
        raise InputError(f"{path} is encrypted. Extract it with its password, and give the extracted file.")
    _check_size(path, member.file_size)
    return member


@lru_cache
def _measure_gzip_size(path: Path, _file_version: tuple[int, int]) -> int:
    """Return the decompressed size, counting at most one byte beyond MAX_DECOMPRESSED_BYTES.

    The size in the gzip trailer is only a lower bound: it is modulo 4 GiB, and covers only the last member.
    """
    if get_file_on_disk(path) == path:
        _check_gzip_trailer(path)
    with _open_stream(path) as stream:
        return stream.seek(MAX_DECOMPRESSED_BYTES + 1)


def _check_gzip_trailer(path: Path) -> None:
    """Reject a file whose trailer states too large a size, without the seconds that counting takes."""
    with path.open("rb") as file:
        file_size = file.seek(0, os.SEEK_END)
        file.seek(max(0, file_size - 4))
        stated_size = int.from_bytes(file.read(), "little")
    # A truncated file ends in arbitrary bytes, which can be told from a size only if that is impossible.
    if MAX_DECOMPRESSED_BYTES < stated_size <= _MAX_DEFLATE_RATIO * file_size:
        raise InputError(
            f"{path} states that it decompresses to over {MAX_DECOMPRESSED_BYTES // 10**9} GB. Split it into "
            "parts, or download it again if it is truncated."
        )


def _check_size(path: Path, byte_count: int) -> None:
    if byte_count > MAX_DECOMPRESSED_BYTES:
        raise InputError(
            f"{path} decompresses to over {MAX_DECOMPRESSED_BYTES // 10**9} GB. Split it into parts."
        )


@contextmanager
def _translate_decompression_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except _DECOMPRESSION_ERRORS as error:
        raise InputError(
            f"Cannot decompress {path} ({summarize_error(error)}). It may be truncated; download it again, "
            "or give the extracted file."
        ) from None
