"""Romanisation: transliterating other scripts into Latin letters with uroman."""

import re
import unicodedata
from functools import cache, lru_cache
from typing import Any

from harness.core.errors import require_extra

# A segment without whitespace, Latin letters, or the punctuation and symbols that all scripts share.
# Its length is limited to 100 characters, because uroman's running time is superlinear in it.
_NON_LATIN_PATTERN = re.compile(
    r"[^\s\x00-\u02ff\u1e00-\u1eff\u2000-\u2bff\ufe0f\U0001f000-\U0001faff]{1,100}"
)


@cache
def get_romanizer_version() -> str:
    """Return uroman's name and version, which are part of a system key because versions spell differently.

    Raises InputError if the `romanise` extra is not installed.
    """
    from importlib.metadata import version

    require_extra("romanise", "Romanising", "uroman")
    return f"uroman-{version('uroman')}"


def romanize_text(text: str) -> str:
    """Return `text` in Latin letters. Existing Latin letters are unchanged, including their accents."""
    return _NON_LATIN_PATTERN.sub(lambda match: _romanize_segment(match[0]), text)


@lru_cache(maxsize=200_000)
def _romanize_segment(segment: str) -> str:
    if not any(unicodedata.category(character)[0] in "LNP" for character in segment):
        return segment  # It has only symbols, or the combining accent of a Latin letter.
    uroman = _load_uroman()
    try:
        return str(uroman.romanize_string(segment))
    except AttributeError:
        return segment  # uroman fails on some sequences of numerals, which must not abort a whole corpus.


@cache
def _load_uroman() -> Any:
    """Return the shared `Uroman`, which is created on first use because its tables take seconds to load."""
    get_romanizer_version()  # This raises InputError if uroman is not installed.
    from uroman import Uroman

    return Uroman()
