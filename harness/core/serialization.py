"""JSON encoding, and the hashes and random generators derived from it. Stored keys depend on its bytes."""

import hashlib
import json
import random
from pathlib import Path
from typing import Any

import pydantic_core

_COMPACT_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str)
_INDENTED_ENCODER = json.JSONEncoder(ensure_ascii=False, indent=2, default=str)


def to_json(value: object, *, indent: bool = False) -> bytes:
    """Return `value` as UTF-8 JSON. A value of a non-JSON type is converted with `str`."""
    encoder = _INDENTED_ENCODER if indent else _COMPACT_ENCODER
    # A lone surrogate has no UTF-8 form; its backslash escape is valid JSON and reads back the same.
    return encoder.encode(value).encode("utf-8", "backslashreplace")


def from_json(text: str | bytes) -> Any:
    """Return the same value as `json.loads`, twice as fast."""
    try:
        return pydantic_core.from_json(text)
    except ValueError:  # pydantic rejects lone surrogates and byte-order marks, which real files contain.
        return json.loads(text)


def hash_json(value: object) -> str:
    """Return the hexadecimal SHA-256 digest of `value`'s compact JSON."""
    return hashlib.sha256(to_json(value)).hexdigest()


def hash_file(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def create_rng(*seed_parts: object) -> random.Random:
    """Return a random generator whose state depends only on `seed_parts`, and not on earlier draws."""
    return random.Random(to_json(seed_parts))
