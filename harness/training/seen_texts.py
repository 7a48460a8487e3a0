"""Hashes of the texts that a model was trained on, so that scores can exclude them."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from harness.core.array_types import BoolArray
from harness.core.files import write_atomically
from harness.core.text_normalization import TEXT_CLEANERS, compute_deduplication_key, normalize_canonically
from harness.data.split import Split

TextHashes = NDArray[np.uint64]
_SEEN_TEXTS_FILENAME = "seen.safetensors"


@dataclass(frozen=True)
class SeenTexts:
    """The field names are keys of seen.safetensors, so they must not change."""

    train: TextHashes
    validation: TextHashes  # used to select the regularization, the epoch and the decision offsets

    @staticmethod
    def from_splits(train: Split, validation: Split, held_out: Sequence[Split]) -> SeenTexts:
        """Return the hashes. A later split's text stays unseen, even if it is a variant of an earlier one."""
        held_out_keys = {key for split in held_out for key in split.deduplication_keys}
        train_keys = _compute_variant_keys(train) - held_out_keys - set(validation.deduplication_keys)
        validation_keys = _compute_variant_keys(validation) - held_out_keys
        # The keys are sorted so that the saved file is reproducible.
        return SeenTexts(_hash_keys(sorted(train_keys)), _hash_keys(sorted(validation_keys)))

    @staticmethod
    def load(directory: Path) -> SeenTexts:
        return SeenTexts(**load_file(directory / _SEEN_TEXTS_FILENAME))

    def save(self, directory: Path) -> None:
        with write_atomically(directory / _SEEN_TEXTS_FILENAME) as temporary_path:
            temporary_path.write_bytes(save(vars(self)))

    def compute_seen_mask(self, texts: Sequence[str], *, with_validation: bool) -> BoolArray:
        """Return whether each text is in `train`, or, if `with_validation`, in `validation`."""
        seen = np.concatenate([self.train, self.validation]) if with_validation else self.train
        keys_by_text = [_list_stored_key_variants(text) for text in texts]
        text_indices = np.repeat(np.arange(len(texts)), np.array([*map(len, keys_by_text)], dtype=np.intp))
        is_seen = np.zeros(len(texts), dtype=bool)
        is_seen[text_indices[np.isin(_hash_keys(chain.from_iterable(keys_by_text)), seen)]] = True
        return is_seen


def _list_stored_key_variants(text: str) -> set[str]:
    """Return the deduplication key of `text`, and the other keys that a model may have stored for it.

    Older models stored keys that keep decomposed accents and leading apostrophes.
    """
    key = compute_deduplication_key(text)
    variants = {key, normalize_canonically(key, "NFD")}
    if key.startswith(("=", "+", "-", "@")):
        variants |= {f"'{variant}" for variant in variants}
    return variants | {" ".join(text.casefold().split())}


def _compute_variant_keys(split: Split) -> set[str]:
    """Return the deduplication keys of every variant that another benchmark file could give the texts.

    A variant comes from either text column, and from any text cleaner.
    """
    texts = {*split.texts, *(split.original_texts or ())}
    return {compute_deduplication_key(clean(text)) for text in texts for clean in TEXT_CLEANERS.values()}


def _hash_keys(keys: Iterable[str]) -> TextHashes:
    digests = b"".join(hashlib.blake2b(key.encode(), digest_size=8).digest() for key in keys)
    return np.frombuffer(digests, "<u8")
