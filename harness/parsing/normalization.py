"""Normalisation of responses, with the offset mapping from edited text back to the original.

Equivalent characters get one representation, so that each parsing rule is written once for every script.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from harness.core.text_normalization import normalize_nfkc

# These scripts have no spaces between words: Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han.
_UNSPACED_SCRIPTS = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
# `\w` excludes combining accents and the vowel signs of Hebrew and the Indic scripts.
_COMBINING_MARKS = "\u0300-\u036f\u0591-\u05bd\u0900-\u0dff"
# This matches a character that continues an adjacent word.
LETTER_PATTERN = rf"(?:[^\W_{_UNSPACED_SCRIPTS}]|[{_COMBINING_MARKS}])"
# Decoration is what models put around a label: Markdown, quotes and brackets.
DECORATION_CHARACTERS = " \t*_`\"'“”„‘«»‹›「」『』【】《》#>[](){}•$"
DECORATION_PATTERN = rf"[{re.escape(DECORATION_CHARACTERS)}]{{0,12}}"

# Each key replaces every character in its value.
_ASCII_EQUIVALENTS = {
    ".": "።。।॥۔։",
    ",": "፣،、",
    ";": "፤؛",
    ":": "፦፥",
    "?": "፧؟",
    "'": "’",
    " ": "፡",
    "i": "ı",
}
# This matches joiners, direction marks, the soft hyphen, and the Arabic tatweel and optional vowel marks.
_IGNORED_CHARACTERS = re.compile(
    "[\r\xad\u0640\u064b-\u0652\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufe0f\ufeff]"
)
_TRANSLATION_TABLE = {
    ord(variant): replacement for replacement, variants in _ASCII_EQUIVALENTS.items() for variant in variants
}


def normalize_text(text: str) -> str:
    """Return `text` in NFKC form, case-folded, with ASCII punctuation: `መልስ፦ X።` becomes `መልስ: x.`"""
    if text.isascii():
        return text.lower().replace("\r", "")
    text = _IGNORED_CHARACTERS.sub("", normalize_nfkc(text)).replace("İ", "i")
    # The Ge'ez word separator is also used to type a full stop or a colon.
    text = text.replace("፡፡", ".").replace("፡-", ":").replace("፡ ", ": ")
    return text.casefold().translate(_TRANSLATION_TABLE)


def find_original_offset(text: str, position: int) -> int:
    """Return the offset in `text` of the character at `position` in `normalize_text(text)`."""
    return bisect_right(range(len(text) + 1), position, key=lambda end: len(normalize_text(text[:end]))) - 1


def build_whole_word_pattern(patterns: list[str]) -> str:
    """Return a regex that tries `patterns` in order, and matches only at word boundaries."""
    boundary = rf"(?:(?<!{LETTER_PATTERN})|(?!{LETTER_PATTERN}))"
    return rf"{boundary}(?:{'|'.join(patterns) or '(?!)'}){boundary}"


@dataclass(frozen=True)
class OffsetMappedText:
    """Edited text, with the offset that each of its characters had in the source text."""

    text: str
    source_offsets: Sequence[int]

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(text, range(len(text)))

    def slice_text(self, start: int, end: int | None = None) -> OffsetMappedText:
        return OffsetMappedText(self.text[start:end], self.source_offsets[start:end])

    def strip_whitespace(self) -> OffsetMappedText:
        return self.slice_text(len(self.text) - len(self.text.lstrip()), len(self.text.rstrip()))

    def replace_spans(self, spans: Iterable[tuple[int, int]], filler: str) -> OffsetMappedText:
        """Return the text with each span replaced by the one character `filler`. `spans` must be sorted."""
        pieces: list[str] = []
        offsets: list[int] = []
        previous_end = 0
        for start, end in spans:
            pieces += [self.text[previous_end:start], filler]
            offsets += self.source_offsets[previous_end : start + 1]
            previous_end = end
        if not pieces:
            return self
        return OffsetMappedText(
            "".join(pieces) + self.text[previous_end:], [*offsets, *self.source_offsets[previous_end:]]
        )
