"""Encodes the sampling design in an annotation sheet's cells, so that the sheet needs no other file.

A row's inclusion probability and its position in the corpus can both reveal the model's label, so they are
obfuscated in the row's key. The key has a checksum that detects corruption. It is not encryption.
"""

import struct
from dataclasses import astuple, dataclass
from hashlib import blake2b
from typing import NamedTuple
from urllib.parse import parse_qs, urlencode

_FORMAT_VERSION = "1"
_PAYLOAD_STRUCT = struct.Struct(">IIf")  # the fields of `SampledRow`, in order
_CHECKSUM_BYTES = 4
_KEY_PREFIX = "k"  # This prevents a spreadsheet from converting a key to a number.


class CorpusFingerprints(NamedTuple):
    """Hashes that detect changes to a corpus. Sheets store them in this order."""

    texts: str  # of the texts, independent of the row order
    labels: str  # of the model's label for each text, independent of the row order
    order: str  # of the texts in file order


@dataclass(frozen=True)
class SamplingPlan:
    """The parameters of a sample, which are stored on every row of its sheet."""

    method: str
    seed: int
    sample_size: int
    corpus_row_count: int
    prediction_column: str
    confidence_column: str | None  # the value of --confidence-column
    displayed_columns: tuple[str, ...]  # the text column first
    corpus_fingerprints: CorpusFingerprints

    def to_query_string(self) -> str:
        """Return the stored form. It also salts the keys, so any change to it invalidates existing sheets."""
        parameters = {
            "format": _FORMAT_VERSION,
            "method": self.method,
            "seed": self.seed,
            "size": self.sample_size,
            "rows": self.corpus_row_count,
            "model": self.prediction_column,
            "confidence": self.confidence_column or (),
            "shown": self.displayed_columns,
            "corpus": self.corpus_fingerprints,
        }
        return urlencode(parameters, doseq=True)


@dataclass(frozen=True)
class SampledRow:
    sheet_index: int  # the zero-based position in the sheet as it was written
    canonical_index: int  # the position in `Corpus.canonical_order`
    inclusion_probability: float


def parse_sampling_plan(cell: str) -> SamplingPlan | None:
    """Return the plan whose query string is `cell`, or None if it is malformed or of another version."""
    parameters = parse_qs(cell.strip(), keep_blank_values=True)
    if parameters.get("format") != [_FORMAT_VERSION]:
        return None
    try:
        return SamplingPlan(
            method=parameters["method"][0],
            seed=int(parameters["seed"][0]),
            sample_size=int(parameters["size"][0]),
            corpus_row_count=int(parameters["rows"][0]),
            prediction_column=parameters["model"][0],
            confidence_column=parameters["confidence"][0] if "confidence" in parameters else None,
            displayed_columns=tuple(parameters["shown"]),
            corpus_fingerprints=CorpusFingerprints(*parameters["corpus"]),
        )
    except KeyError, ValueError, TypeError:
        return None


class SheetKeyCodec:
    """Encodes and decodes the row keys of one sampling plan. The keys of any other plan fail the checksum."""

    def __init__(self, plan: SamplingPlan) -> None:
        self._salt = plan.to_query_string().encode()

    def encode_row(self, row: SampledRow) -> str:
        payload = _PAYLOAD_STRUCT.pack(*astuple(row))
        checksum = self._hash_bytes(payload, _CHECKSUM_BYTES)
        return _KEY_PREFIX + (checksum + self._apply_xor_mask(payload, checksum)).hex()

    def decode_key(self, key: str) -> SampledRow | None:
        """Return the row that `key` encodes, or None if the key is malformed or fails the checksum."""
        try:
            key_bytes = bytes.fromhex(key.strip().lower().removeprefix(_KEY_PREFIX))
        except ValueError:
            return None
        checksum, masked_payload = key_bytes[:_CHECKSUM_BYTES], key_bytes[_CHECKSUM_BYTES:]
        if len(masked_payload) != _PAYLOAD_STRUCT.size:
            return None
        payload = self._apply_xor_mask(masked_payload, checksum)
        if self._hash_bytes(payload, _CHECKSUM_BYTES) != checksum:
            return None
        return SampledRow(*_PAYLOAD_STRUCT.unpack(payload))

    def _apply_xor_mask(self, content: bytes, checksum: bytes) -> bytes:
        mask = self._hash_bytes(checksum, len(content))
        return bytes(a ^ b for a, b in zip(content, mask, strict=True))

    def _hash_bytes(self, content: bytes, digest_size: int) -> bytes:
        return blake2b(self._salt + content, digest_size=digest_size).digest()
