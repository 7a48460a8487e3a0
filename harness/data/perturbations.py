"""Seeded text perturbations, for augmenting training data and for measuring robustness."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from random import Random

from harness.core.config import PERTURBATION_KINDS, ROMANISED, TYPOS, PerturbationSpec
from harness.core.errors import InputError
from harness.core.files import read_text
from harness.core.serialization import create_rng, hash_json
from harness.data.romanization import get_romanizer_version, romanize_text
from harness.data.split import Split

_BUILT_IN_SYNONYMS_PATH = Path(__file__).with_name("synonyms.txt")
_PROTECTED_WORD_PATTERN = re.compile(r"[@#]|URL$|https?:")  # mentions, hashtags and links


@dataclass(frozen=True)
class Perturbation:
    rate: float  # the probability that a word is changed
    synonyms: Mapping[str, Sequence[str]]
    kind: str = TYPOS

    @property
    def name(self) -> str:
        """The identifier that a system stores. It covers all that determines the output, except the seed."""
        if self.kind == TYPOS:
            return f"{self.rate:g}-{hash_json(self.synonyms)[:6]}"
        if self.kind == ROMANISED:
            return f"{self.kind}-{get_romanizer_version()}"
        return f"{self.kind}-{self.rate:g}"

    def perturb_text(self, text: str, rng: Random) -> str:
        """Return `text` with each word changed with probability `rate`."""
        if self.kind == ROMANISED:  # `rate` does not apply, since a comment is written in a single script.
            return romanize_text(text)
        if self.kind == TYPOS:
            perturb_word = self._create_typo_function(text, rng)
        else:
            perturb_word = WORD_OBFUSCATORS[self.kind]

        def replace_word(match: re.Match[str]) -> str:
            word = match[0]
            if rng.random() >= self.rate or _PROTECTED_WORD_PATTERN.match(word):
                return word
            return perturb_word(word)

        return re.sub(r"\S+", replace_word, text)

    def _create_typo_function(self, text: str, rng: Random) -> Callable[[str], str]:
        """Return a function that replaces a word of `text` with a synonym, or else adds a typo to it."""
        letters_by_script = defaultdict(list)
        for letter in filter(str.isalpha, text):
            letters_by_script[_get_script(letter)].append(letter)

        def perturb_word(word: str) -> str:
            stripped_word = word.rstrip(".,!?;:።፣")
            if synonyms := self.synonyms.get(stripped_word.casefold()):
                return rng.choice(synonyms) + word[len(stripped_word) :]
            return _add_typo(word, letters_by_script, rng)

        return perturb_word


def load_perturbation(spec: PerturbationSpec) -> Perturbation:
    """Return the perturbation for `spec`. A synonym file has one group of interchangeable words per line."""
    if spec.kind != TYPOS:
        return Perturbation(spec.rate, {}, spec.kind)
    synonyms: dict[str, list[str]] = {}
    for line in read_text(Path(spec.synonyms or _BUILT_IN_SYNONYMS_PATH)).splitlines():
        words = [word.strip().casefold() for word in re.split(r"[,;\t]", line) if word.strip()]
        if len(set(words)) > 1 and not line.startswith("#"):
            synonyms |= {word: [other for other in words if other != word] for word in words}
    if not synonyms:
        raise InputError(
            f"{spec.synonyms} has no synonyms. Write one group per line, with commas between its words."
        )
    return Perturbation(spec.rate, synonyms)


def perturb_split(split: Split, perturbation: Perturbation, seed: int) -> Split:
    """Return `split` with perturbed texts.

    Each text's random stream depends only on `seed` and the sample's key, so all models get the same texts.
    """
    texts = [
        perturbation.perturb_text(text, create_rng("perturb", seed, sample_key))
        for sample_key, text in zip(split.sample_keys, split.texts, strict=True)
    ]
    return replace(split, texts=texts, original_texts=split.original_texts or split.texts)


def parse_perturbation_kind(name: str) -> str:
    """Return the kind in a `Perturbation.name`. A name that starts with a rate is of the kind `TYPOS`."""
    prefix = name.partition("-")[0]
    return prefix if prefix in PERTURBATION_KINDS else TYPOS


# Typos


def _add_typo(word: str, letters_by_script: Mapping[str, list[str]], rng: Random) -> str:
    """Return `word` with one letter deleted, doubled, transposed or replaced by one of the same script."""
    letter_indices = [index for index, character in enumerate(word) if character.isalpha()]
    if len(letter_indices) < 2:
        return word
    index = rng.choice(letter_indices)
    letter, next_character = word[index], word[index + 1 : index + 2]
    substitute = rng.choice(letters_by_script[_get_script(letter)])
    edits = [next_character, letter * 2 + next_character, substitute + next_character]
    if next_character.isalpha():
        edits.append(next_character + letter)
    return word[:index] + rng.choice(edits) + word[index + 2 :]


@cache
def _get_script(letter: str) -> str:
    """Return the first word of the Unicode name of `letter`, such as LATIN or ETHIOPIC."""
    return unicodedata.name(letter, "").partition(" ")[0]


# Obfuscations: spellings that a human can read and a keyword filter misses. The tables are model-written.


def _build_translation_table(*pairs: tuple[str, str]) -> dict[int, int]:
    """Return a `str.translate` table. Each pair holds letters and, in the same order, their replacements."""
    return {
        ord(letter): ord(replacement)
        for letters, replacements in pairs
        for letter, replacement in zip(letters, replacements, strict=True)
    }


def _expand_geez_vowels(consonants: str) -> str:
    """Return the seven vowel forms of each of the Ge'ez `consonants`."""
    return "".join(chr(ord(consonant) + vowel) for consonant in consonants for vowel in range(7))


_LEET_TABLE = _build_translation_table(
    ("aeiostbg", "43105789"),
    ("AEIOSTBG", "43105786"),
    ("ءأعخطحقص", "22356789"),  # as in Arabizi
    ("ዐጋገፀዓ", "02789"),  # by shape, since Ge'ez has no such convention
    ("обзчОБЗЧ", "06340634"),  # Cyrillic
)

_LATIN_HOMOGLYPHS = "aceijopsxyABCEHIJKMOPSTX"
_CYRILLIC_HOMOGLYPHS = "асеіјорѕхуАВСЕНІЈКМОРЅТХ"
_HOMOGLYPH_TABLE = _build_translation_table(
    (_LATIN_HOMOGLYPHS, _CYRILLIC_HOMOGLYPHS),
    (_CYRILLIC_HOMOGLYPHS, _LATIN_HOMOGLYPHS),
    ("uvNYZ", "υνΝΥΖ"),  # Greek
    ("ايىكهةول", "ٱییکھۃۆڵ"),  # the forms of Persian, Urdu and Kurdish
    (_expand_geez_vowels("ሰተነከቀበዘደጸ"), _expand_geez_vowels("ሸቸኘኸቐቨዠጀጰ")),  # one stroke more
)


def _insert_spaces(word: str) -> str:
    """Return `word` with a space before each letter but the first. Combining marks stay with their letter."""
    first_letter_index = next(
        (index for index, character in enumerate(word) if character.isalpha()), len(word)
    )
    return "".join(
        f" {character}" if index > first_letter_index and character.isalpha() else character
        for index, character in enumerate(word)
    )


WORD_OBFUSCATORS: dict[str, Callable[[str], str]] = {
    "leet": lambda word: word.translate(_LEET_TABLE),
    "homoglyphs": lambda word: word.translate(_HOMOGLYPH_TABLE),
    "spacing": _insert_spaces,
}
