"""TF-IDF vectors of hashed word and character n-grams, for any script, with only NumPy and SciPy."""

import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from typing import Any, Self

import numpy as np
from scipy import sparse

from harness.core.array_types import FloatArray, IntArray

SparseMatrix = Any  # scipy.sparse.csr_array
_HASH_BUCKET_COUNT = 2**22
_MIN_DOCUMENT_FREQUENCY = 2
# Words end at whitespace and punctuation, including Ge'ez's. `\w` would split words at vowel signs.
_WORD_PATTERN = re.compile(
    r"[!?\U0001f300-\U0001faff]|[^\s!-&(-/:-@\[-`{-~፠-፨“”…«»،؟।\U0001f300-\U0001faff]+"
)


def tokenize_words(text: str) -> list[str]:
    """Return the case-folded words of `text`. Each "!", "?" and emoji is a token too."""
    return _WORD_PATTERN.findall(text.casefold())


def count_word_ngrams(texts: Iterable[str]) -> SparseMatrix:
    """Return the counts of word unigrams and bigrams, of shape (texts, hash buckets)."""

    def list_ngrams(text: str) -> list[str]:
        words = tokenize_words(text)
        return [*words, *map(" ".join, pairwise(words))]

    return _count_hashed_features(map(list_ngrams, texts), lambda ngram: [ngram])


def count_character_ngrams(texts: Iterable[str]) -> SparseMatrix:
    """Return the counts of character 2- to 5-grams of space-padded words, of shape (texts, hash buckets)."""

    def list_ngrams(word: str) -> list[str]:
        padded = f" {word} "
        return [
            padded[start : start + size] for size in range(2, 6) for start in range(len(padded) - size + 1)
        ]

    return _count_hashed_features((text.casefold().split() for text in texts), list_ngrams)


def _count_hashed_features(
    documents: Iterable[Iterable[str]], list_features: Callable[[str], Iterable[str]]
) -> SparseMatrix:
    """Return each document's feature counts, by the hashing trick.

    A document is a sequence of terms. `list_features` is called once per distinct term.
    """
    vocabulary: dict[str, int] = defaultdict(count().__next__)
    term_indices = (map(vocabulary.__getitem__, terms) for terms in documents)
    document_term_counts = _build_count_matrix(term_indices, None)
    feature_indices = (map(_hash_feature, list_features(term)) for term in vocabulary)
    term_feature_counts = _build_count_matrix(feature_indices, _HASH_BUCKET_COUNT)
    return document_term_counts @ term_feature_counts


def _hash_feature(ngram: str) -> int:
    return zlib.crc32(ngram.encode()) % _HASH_BUCKET_COUNT


def _build_count_matrix(rows: Iterable[Iterable[int]], column_count: int | None) -> SparseMatrix:
    """Return a CSR matrix that counts the column indices in each of `rows`."""
    column_indices: list[int] = []
    row_offsets = [0]
    for row in rows:
        column_indices.extend(row)
        row_offsets.append(len(column_indices))
    shape = (len(row_offsets) - 1, column_count or max(column_indices, default=-1) + 1)
    values = np.ones(len(column_indices), np.float32)
    return sparse.csr_array(
        (values, np.array(column_indices, np.int32), np.array(row_offsets, np.int32)), shape
    )


@dataclass(frozen=True)
class TfidfWeighting:
    """The selected feature columns and their weights."""

    features: IntArray
    idf: FloatArray  # after `fit`, the smoothed inverse document frequencies

    @classmethod
    def fit(cls, counts: SparseMatrix) -> Self:
        """Return the weighting of the features that occur in two or more texts, or of all if none does."""
        document_frequencies = np.bincount(counts.indices, minlength=1)
        min_frequency = min(_MIN_DOCUMENT_FREQUENCY, int(document_frequencies.max()))
        features = np.flatnonzero(document_frequencies >= min_frequency)
        return cls(features, np.log((1 + counts.shape[0]) / (1 + document_frequencies[features])) + 1)

    def transform(self, counts: SparseMatrix) -> SparseMatrix:
        """Return L2-normalized TF-IDF rows, with the sublinear term frequency 1 + log(count)."""
        vectors = counts[:, self.features]
        vectors.data = (1 + np.log(vectors.data)) * self.idf.astype(np.float32)[vectors.indices]
        squares = sparse.csr_array((vectors.data**2, vectors.indices, vectors.indptr), vectors.shape)
        vectors.data /= np.repeat(np.sqrt(squares.sum(axis=1)), np.diff(vectors.indptr))
        return vectors


def stack_tfidf_features(
    weightings: Sequence[TfidfWeighting], counts: Sequence[SparseMatrix]
) -> SparseMatrix:
    """Return the TF-IDF vectors of each matrix in `counts`, concatenated along the feature axis."""
    blocks = [weighting.transform(block) for weighting, block in zip(weightings, counts, strict=True)]
    return sparse.hstack(blocks, format="csr")
