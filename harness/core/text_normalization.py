"""Text normalization: the cleaners of a benchmark's `clean` setting, and forms for comparing texts."""

import html
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_LINK = re.compile(r"(?:https?://|www\.)\S+")
_MENTION = re.compile(r"@(?<!\w@)\w+")
_NORMALIZATION_CHUNK = re.compile(r"[^ \n]{1,200}")
_LONG_SYMBOL_RUN = re.compile(r"([^\w\s]{64})")  # Combining marks are neither word characters nor spaces.


def _replace_lone_surrogates(text: str) -> str:
    # Truncating a post inside an emoji leaves a lone surrogate, which APIs and tokenizers reject.
    return text if text.isascii() else _LONE_SURROGATE.sub("\ufffd", text)


def _clean_social_text(text: str) -> str:
    """Return `text` with HTML entities decoded, links and mentions masked, and whitespace collapsed."""
    with suppress(ValueError):  # A numeric entity may exceed the digit limit of `int`.
        text = html.unescape(text)
    text = _replace_lone_surrogates(text)
    if "://" in text or "www." in text:
        text = _LINK.sub("URL", text)
    return " ".join(_MENTION.sub("@user", text).split())


TEXT_CLEANERS: dict[str, Callable[[str], str]] = {
    "none": _replace_lone_surrogates,
    "social": _clean_social_text,
}


def normalize_nfkc(text: str) -> str:
    """Return Unicode's NFKC form, computed in chunks, since it is quadratic in a run of combining marks."""
    if text.isascii():
        return text
    return _NORMALIZATION_CHUNK.sub(lambda chunk: unicodedata.normalize("NFKC", chunk[0]), text)


def normalize_canonically(text: str, form: Literal["NFC", "NFD"]) -> str:
    """Return `text` in `form`. A long run of combining marks is split, since the cost is quadratic in it."""
    if text.isascii():
        return text
    return "".join([unicodedata.normalize(form, part) for part in _LONG_SYMBOL_RUN.split(text)])


def find_common_string_prefix(first: str, second: str) -> str:
    """Return the longest common prefix, like `os.path.commonprefix`, which Python 3.15 deprecates."""
    for index, (first_character, second_character) in enumerate(zip(first, second, strict=False)):
        if first_character != second_character:
            return first[:index]
    return min(first, second, key=len)


def compute_deduplication_key(text: str) -> str:
    """Return the key by which texts are compared, to find duplicates, join rows and detect leakage.

    It ignores letter case, whitespace, whether accents are composed, and leading apostrophes, which CSV
    exports add and spreadsheets remove. Trained models store hashes of these keys.
    """
    return " ".join(normalize_canonically(text, "NFC").casefold().split()).lstrip("' ")
