"""Extraction and classification of the key in `key: value`, `<key>value</key>` or a JSON field."""

import re
from enum import Enum, auto

from harness.parsing.labels import LabelMatcher, LabelMention, get_last_clause
from harness.parsing.normalization import DECORATION_CHARACTERS, DECORATION_PATTERN

# This matches what separates a key from its value, which can be on another line: ": **", " => ", a tag's ">".
_SEPARATOR = re.compile(
    rf"(?:[:=→]-?|[-=]>|(?<=\w)[>\]】]| [-–—](?= ))"
    rf"(?:{DECORATION_PATTERN}\n){{0,2}}(?:- )?{DECORATION_PATTERN}$"
)
_MAX_SEPARATOR_CHARACTERS = 48
_MAX_KEY_WORDS = 3
_MAX_KEY_CHARACTERS = 32
_STEM_CHARACTERS = 4  # This is the length of the common prefix of "abuse" and "abusive".
_TEXT_REFERENCE_SUFFIX = re.compile(r" (?:of|for) (?:the|this) \w+$")  # "The label for this text"
_STOP_WORDS = {"the", "text", "this", "that", "does", "comment", "tweet", "post", "content", "contain"}


class KeyKind(Enum):
    MARKER = auto()  # The key introduces the label: "Label", "መልስ", or the task's name.
    UNKNOWN = auto()  # The key is short, and can be a marker in a language that the lexicon lacks.
    OTHER = auto()  # The key introduces something else: "Wrong answer", "Confidence", or a whole sentence.


def find_label_key(mention: LabelMention) -> str | None:
    """Return the key of `key: label` or of the English `key is label`, or None if there is none."""
    if (key := find_key_before_separator(mention)) is not None:
        return key.removesuffix(" is")
    text_before = mention.text_before.rstrip(DECORATION_CHARACTERS)
    return get_last_clause(text_before).removesuffix(" is") if text_before.endswith(" is") else None


def find_key_before_separator(mention: LabelMention) -> str | None:
    """Return the clause before the separator that precedes `mention`, or None if there is no separator."""
    text_before = mention.text_before
    separator = _SEPARATOR.search(text_before, max(0, len(text_before) - _MAX_SEPARATOR_CHARACTERS))
    if separator is None:
        return None
    # The parenthesis in "Label (hate, offensive, neither):" is removed, because its commas end no clause.
    key = re.sub(r" ?\([^()\n]*\)(?=[*_ ]*$)", "", text_before[: separator.start()])
    return get_last_clause(key).strip()


def strip_key_decoration(key: str) -> str:
    """Return `key` without markup: `**predicted_label (one word)**` becomes `predicted label`."""
    key = re.sub(r"(?<=[^(])\([^()]*\)[*_ ]*$", "", key)
    return key.replace("_", " ").strip(DECORATION_CHARACTERS + "<-")


def classify_key(key: str, matcher: LabelMatcher) -> KeyKind:
    """Return whether the normalised `key` introduces the label, might do so, or introduces something else."""
    lexicon = matcher.lexicon
    key = strip_key_decoration(key)
    if key == matcher.task_name:
        return KeyKind.MARKER
    key = _TEXT_REFERENCE_SUFFIX.sub("", key)
    words = key.split()
    if lexicon.has_negation_or_hedge(key) or lexicon.asides.has_match(" ".join(words[-_MAX_KEY_WORDS:])):
        return KeyKind.OTHER
    if (
        lexicon.markers.match_suffix(key)
        or lexicon.final_markers.match_suffix(key)
        or key.endswith(f" {matcher.task_name}")
    ):
        return KeyKind.MARKER
    if len(words) > _MAX_KEY_WORDS or len(key) > _MAX_KEY_CHARACTERS or not any(map(str.isalpha, key)):
        return KeyKind.OTHER
    # `Safe: yes` and `Abusive: yes` are opposites, so the key of a yes or no must match the task's question.
    if matcher.label_by_boolean and not _shares_stem_with_question(key, matcher):
        return KeyKind.OTHER
    return KeyKind.UNKNOWN


def _shares_stem_with_question(key: str, matcher: LabelMatcher) -> bool:
    """Return whether `key` shares a word stem with the task's name or question, if neither is negated."""
    question = f"{matcher.task_name} {matcher.question}"
    if matcher.lexicon.has_negation(question):
        return False
    return bool(_extract_stems(key) & _extract_stems(question))


def _extract_stems(text: str) -> set[str]:
    return {word[:_STEM_CHARACTERS] for word in re.findall(r"\w{3,}", text) if word not in _STOP_WORDS}
