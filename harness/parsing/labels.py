"""Matching of a task's labels and aliases in normalised text, with the context around each mention."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from harness.core.benchmark import TaskDefinition
from harness.parsing.normalization import (
    DECORATION_PATTERN,
    OffsetMappedText,
    build_whole_word_pattern,
    normalize_text,
)
from harness.parsing.vocabulary import Lexicon

# In a mention's context, this replaces each character of other labels. As a result, the "not" in
# "Not Rude or Rude" is not read as a negation.
LABEL_MASK_CHARACTER = "\0"
# This marks the end of a context window where the text continues. Normalised text never contains it.
TRUNCATION_MARKER = "…"
# An unchecked checkbox, as in "[ ] Abusive", means that the label does not apply.
UNCHECKED_BOX = re.compile(r"\[ \]|\( \)")
# The rules read this much on each side of a mention, so their running time is linear in the response length.
CONTEXT_WINDOW_CHARACTERS = 200
_LAST_CLAUSE = re.compile(r"(?:.*[.!?;,:\n])?(.*)", re.DOTALL)
_CONDITIONAL_SENTENCE = re.compile(r"(?:^|[.!?\n])[ *-]{0,4}(?:if|unless|when|had) [^.!?\n]*\Z")
_CLAUSE_END = re.compile(r"[.!?;,:\n]")


@dataclass(frozen=True)
class LabelMatch:
    """A label that a parsing rule accepts as the model's prediction."""

    label: int
    rule: str
    offset: int | None  # of the label in the normalised response, or None if the label is only implied


@dataclass(frozen=True)
class LabelMention:
    """An occurrence of a label's name, which is not necessarily the model's prediction.

    Attributes:
        label: The label's index.
        name: The matched text.
        offset: The position of `name` in the normalised response.
        text_before: The context window before `name`, with other labels masked.
        text_after: The context window after `name`, with other labels masked.
    """

    label: int
    name: str
    offset: int
    text_before: str
    text_after: str

    @cached_property
    def clause_before(self) -> str:
        return get_last_clause(self.text_before)

    @cached_property
    def is_conditional(self) -> bool:
        """Whether the sentence starts with a condition: `If it insults, the answer is Abusive.`"""
        return _CONDITIONAL_SENTENCE.search(self.text_before) is not None

    def to_match(self, rule: str) -> LabelMatch:
        return LabelMatch(self.label, rule, self.offset)


class LabelMatcher:
    """Finds one task's labels and aliases in normalised text.

    Attributes:
        negation_by_label: Maps a label such as "Abusive" to the label that negates it, "Not Abusive".
        label_by_boolean: Maps True and False to the two labels if they mean yes and no. It can be empty.
    """

    def __init__(self, task_name: str, task: TaskDefinition, lexicon: Lexicon) -> None:
        self.lexicon = lexicon
        self.task_name = normalize_text(task_name).replace("_", " ")
        self.question = normalize_text(task.question)
        names = [(normalize_text(name).strip(), index) for name, index in task.indexed_names]
        # The longest name is tried first, so that "Abusive" never matches inside "Not Abusive".
        self._names = sorted(((name, index) for name, index in names if name), key=lambda pair: -len(pair[0]))
        self._name_patterns = [(re.compile(_build_name_pattern(name)), index) for name, index in self._names]
        any_name = build_whole_word_pattern([pattern.pattern for pattern, _ in self._name_patterns])
        self._mention_pattern = re.compile(rf"(?<!\d[.,]){any_name}(?![.,]\d)")
        self._whole_text_pattern = re.compile(
            rf"(?:- )?{DECORATION_PATTERN}(?P<name>{any_name}){DECORATION_PATTERN}[.!]*{DECORATION_PATTERN}"
        )
        self.label_count = len(task.labels)
        self.negation_by_label = self._find_negation_pairs()
        self.label_by_boolean = self._find_boolean_labels() if self.label_count == 2 else {}

    def find_label_index(self, name: str) -> int | None:
        """Return the index of the label that `name` spells, or None if it matches no label or several."""
        indices = {index for known_name, index in self._names if known_name == name}
        indices = indices or {index for pattern, index in self._name_patterns if pattern.fullmatch(name)}
        return indices.pop() if len(indices) == 1 else None

    def match_whole_text(self, text: str) -> LabelMention | None:
        """Return the mention if `text` is only a label with optional decoration: `**non-abusive**.`"""
        match = self._whole_text_pattern.fullmatch(text)
        if match is None or UNCHECKED_BOX.search(text):
            return None
        if (label := self.find_label_index(match["name"])) is None:
            return None
        return LabelMention(label, match["name"], match.start("name"), "", "")

    def find_mentions(self, excerpt: OffsetMappedText) -> list[LabelMention]:
        """Return every mention of a label in `excerpt`, in order."""
        text = excerpt.text
        masked_text = self._mention_pattern.sub(self._mask_mention, text)
        mentions = []
        for match in self._mention_pattern.finditer(text):
            if (label := self.find_label_index(match[0])) is None:
                continue
            start, end = match.span()
            text_before = masked_text[max(0, start - CONTEXT_WINDOW_CHARACTERS) : start]
            text_after = masked_text[end : end + CONTEXT_WINDOW_CHARACTERS]
            if start > CONTEXT_WINDOW_CHARACTERS:
                text_before = TRUNCATION_MARKER + text_before
            if end + CONTEXT_WINDOW_CHARACTERS < len(text):
                text_after += TRUNCATION_MARKER
            mentions.append(
                LabelMention(label, match[0], excerpt.source_offsets[start], text_before, text_after)
            )
        return mentions

    def replace_mentions(self, text: str, get_replacement: Callable[[int], str]) -> str:
        """Return `text` with each mention replaced by `get_replacement` of its label index."""

        def replace_match(match: re.Match[str]) -> str:
            label = self.find_label_index(match[0])
            return match[0] if label is None else get_replacement(label)

        return self._mention_pattern.sub(replace_match, text)

    def is_common_word(self, name: str) -> bool:
        """Return whether `name` often occurs in prose by chance, like "a", "1", "no", "true" or "none"."""
        if name.isascii() and len(name) <= 2:
            return True
        return name in self.lexicon.negations or self.lexicon.parse_boolean(name) is not None

    def _mask_mention(self, match: re.Match[str]) -> str:
        # In "neither hate nor offensive", the label "neither" negates the next label, so it stays unmasked.
        text, end = match.string, match.end()
        if (
            match[0] in self.lexicon.negations
            and text.startswith(" ", end)
            and self._mention_pattern.match(text, end + 1)
        ):
            return match[0]
        return LABEL_MASK_CHARACTER * len(match[0])

    def _find_negation_pairs(self) -> dict[int, int]:
        negation_by_label = {}
        for name, index in self._names:
            base_names = [
                name.removeprefix(self.lexicon.negations.match_prefix(name)),
                name.removesuffix(self.lexicon.negations.match_suffix(name)),
                re.sub(r"^(?:un|non|not)", "", name),
            ]
            for base_name in base_names:
                if base_name == name:
                    continue
                base_label = self.find_label_index(base_name.strip(" _-"))
                if base_label is not None and base_label != index:
                    negation_by_label[base_label] = index
        return negation_by_label

    def _find_boolean_labels(self) -> dict[bool, int]:
        """Return the labels by truth value, if they are yes and no, true and false, or 1 and 0."""
        labels = {self.lexicon.parse_boolean(name): index for name, index in self._names}
        if True in labels and False in labels and labels[True] != labels[False]:
            return {True: labels[True], False: labels[False]}
        return {}


def get_first_clause(text: str) -> str:
    """Return `text` up to its first clause-ending punctuation mark or newline."""
    return _CLAUSE_END.split(text, maxsplit=1)[0]


def get_last_clause(text: str) -> str:
    """Return `text` after its last clause-ending punctuation mark or newline."""
    return _LAST_CLAUSE.sub(r"\1", text, count=1)


def get_clause_ending_at(text: str, position: int) -> str:
    """Return the last clause of `text[:position]`, limited to the context window."""
    return get_last_clause(text[max(0, position - CONTEXT_WINDOW_CHARACTERS) : position])


def _build_name_pattern(name: str) -> str:
    """Return a regex for the variants of `name`: `not_abusive`, `non-abusive` and `**not** abusive`."""
    words = re.split(r"(?<=\w)[\s_-]+(?=.)", name)
    if len(words) == 1:
        return re.escape(name)
    return r"[ _*\\‐–-]{0,4}".join("no[nt]" if word in ("not", "non") else re.escape(word) for word in words)
