"""Reading of word vectors in the formats of fastText (.vec), word2vec (text or .bin) and GloVe."""

import gzip
from collections.abc import Container, Iterator
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from harness.core.errors import InputError

Vector = NDArray[np.float32]
_MAX_DIMENSIONS = 4096
_MAX_LINE_BYTES = 100_000


def is_word_vector_file(path: Path) -> bool:
    """Return whether `path` names word vectors, as opposed to an encoder.

    A known suffix is enough, so that a mistyped file name is not looked up on the Hub.
    """
    return path.is_file() or (path.suffix in (".vec", ".bin", ".txt", ".gz") and not path.is_dir())


def read_word_vectors(path: Path, vocabulary: Container[str]) -> dict[str, Vector]:
    """Return the vectors of `vocabulary`, by case-folded word. The file is streamed, since it can be huge."""
    vectors: dict[str, Vector] = {}
    open_file: Any = gzip.open if path.suffix == ".gz" else open
    iter_vectors = _iter_binary_vectors if ".bin" in path.suffixes else _iter_text_vectors
    try:
        with open_file(path, "rb") as file:
            for word, vector in iter_vectors(file, vocabulary):
                vectors.setdefault(word, vector)  # a word's most frequent capitalization comes first
    except (OSError, EOFError, ValueError) as error:
        raise InputError(
            f"Cannot read word vectors from {path} ({str(error)[:80]}). "
            "Give fastText's .vec file, or word2vec's text or .bin file."
        ) from None
    if not vectors:
        raise InputError(f"{path} has no word of the training split. Give vectors for the data's language.")
    return vectors


def _iter_text_vectors(file: IO[bytes], vocabulary: Container[str]) -> Iterator[tuple[str, Vector]]:
    first_line = file.readline(_MAX_LINE_BYTES)
    dimension_count = _parse_dimension_count(first_line)
    for line in file if _is_header(first_line) else chain([first_line], file):
        word_bytes, _, vector_bytes = line.partition(b" ")
        if (word := _decode_word(word_bytes)) in vocabulary:
            yield word, np.array(vector_bytes.split(), np.float32).reshape(dimension_count)


def _iter_binary_vectors(file: IO[bytes], vocabulary: Container[str]) -> Iterator[tuple[str, Vector]]:
    header = file.readline(_MAX_LINE_BYTES)
    dimension_count = _parse_dimension_count(header)
    for _ in range(int(header.split()[0])):
        word_bytes = bytearray()
        while (byte := file.read(1)) != b" ":
            if not byte:
                raise EOFError("the file is truncated")
            word_bytes += byte
        vector_bytes = file.read(4 * dimension_count)
        if (word := _decode_word(bytes(word_bytes).lstrip(b"\n"))) in vocabulary:
            yield word, np.frombuffer(vector_bytes, "<f4").reshape(dimension_count)


def _is_header(line: bytes) -> bool:
    """Return whether `line` holds the word count and the dimension count. GloVe's files have no header."""
    return len(line.split()) == 2


def _parse_dimension_count(first_line: bytes) -> int:
    cells = first_line.split()
    dimension_count = int(cells[1]) if _is_header(first_line) else len(cells) - 1
    if not 0 < dimension_count <= _MAX_DIMENSIONS:
        raise ValueError("no vector on the first line")
    return dimension_count


def _decode_word(word_bytes: bytes) -> str:
    return word_bytes.decode(errors="replace").casefold()
