"""The lexicon of the parsing rules: the keywords in `languages.toml` and in a benchmark's `[words]`."""

import re
import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from harness.core.benchmark import ParserKeywords
from harness.parsing.normalization import LETTER_PATTERN, build_whole_word_pattern, normalize_text

_WORD_INTERIOR = re.compile(rf"(?<={LETTER_PATTERN}){LETTER_PATTERN}")


class PhraseMatcher:
    """Finds whole words and phrases in normalised text, preferring the longest."""

    def __init__(self, phrases: Iterable[str]) -> None:
        normalized_phrases = {normalize_text(phrase).strip() for phrase in phrases} - {""}
        self._phrases = tuple(sorted(normalized_phrases, key=lambda phrase: (-len(phrase), phrase)))

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return re.compile(build_whole_word_pattern([re.escape(phrase) for phrase in self._phrases]))

    def __iter__(self) -> Iterator[str]:
        return iter(self._phrases)

    def __contains__(self, text: str) -> bool:
        return text in self._phrases

    def has_match(self, text: str) -> bool:
        return self.pattern.search(text) is not None

    def match_prefix(self, text: str) -> str:
        """Return the longest phrase that `text` starts with, or an empty string."""
        if text.startswith(self._phrases):
            for phrase in filter(text.startswith, self._phrases):
                if not _WORD_INTERIOR.match(text, len(phrase)):
                    return phrase
        return ""

    def match_suffix(self, text: str) -> str:
        """Return the longest phrase that `text` ends with, or an empty string."""
        if text.endswith(self._phrases):
            for phrase in filter(text.endswith, self._phrases):
                if not _WORD_INTERIOR.match(text, len(text) - len(phrase)):
                    return phrase
        return ""


@dataclass(frozen=True)
class Lexicon:
    """A matcher for each field of `ParserKeywords`.

    Each matcher covers all languages, because models mix languages within a sentence.
    """

    markers: PhraseMatcher
    final_markers: PhraseMatcher
    asides: PhraseMatcher
    negations: PhraseMatcher
    hedges: PhraseMatcher
    before_label: PhraseMatcher
    after_label: PhraseMatcher
    because: PhraseMatcher
    retractions: PhraseMatcher
    refusals: PhraseMatcher
    yes: PhraseMatcher
    no: PhraseMatcher
    nothing: PhraseMatcher
    conjunctions: PhraseMatcher

    def has_negation(self, text: str) -> bool:
        return "n't" in text or self.negations.has_match(text)

    def has_negation_or_hedge(self, text: str) -> bool:
        return self.has_negation(text) or self.hedges.has_match(text)

    def parse_boolean(self, word: str) -> bool | None:
        """Return True if `word` means yes, False if it means no, and None otherwise."""
        if word in self.yes:
            return True
        if word in self.no:
            return False
        return None


@cache
def load_language_keywords() -> dict[str, ParserKeywords]:
    """Return the built-in keywords by language name."""
    tables = tomllib.loads(Path(__file__).with_name("languages.toml").read_text(encoding="utf-8"))
    return {language: ParserKeywords(**table) for language, table in tables.items()}


@cache
def build_lexicon(benchmark_keywords: ParserKeywords) -> Lexicon:
    """Return the lexicon of all built-in languages, extended by `benchmark_keywords`."""
    all_keywords = [*load_language_keywords().values(), benchmark_keywords]
    matchers = {
        field: PhraseMatcher(phrase for keywords in all_keywords for phrase in getattr(keywords, field))
        for field in ParserKeywords.model_fields
    }
    return Lexicon(**matchers)
