"""The single-label parser, which applies the parsing rules in order and resolves conflicts between them.

It tries the fast paths for exact responses first. It then removes reasoning, echoed input and drafts, and
applies the JSON rules and the text rules to the rest. It never sees the gold label. An incorrect label is
worse than an invalid response, so every rule requires a label to be asserted and not merely mentioned.
"""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from harness.core.benchmark import ParserKeywords, TaskDefinition
from harness.core.protocols import SERVER_FINISH_REASONS, Answer
from harness.metrics.classification import INVALID_PREDICTION
from harness.parsing.echoes import contains_input_copy, is_echo, remove_echoed_input
from harness.parsing.json_rules import match_json_fields
from harness.parsing.keys import KeyKind, classify_key
from harness.parsing.labels import LabelMatch, LabelMatcher, LabelMention, get_clause_ending_at
from harness.parsing.logprobs import compute_probabilities_from_logprobs
from harness.parsing.normalization import (
    DECORATION_PATTERN,
    OffsetMappedText,
    find_original_offset,
    normalize_text,
)
from harness.parsing.reasoning import find_span_outside_reasoning
from harness.parsing.text_rules import (
    find_possible_label,
    is_affirmed_label,
    is_boxed_label,
    is_keyed_label,
    is_leading_label,
    is_list_entry_heading,
    is_marked_label,
    is_trailing_alternative,
    match_asserted_label,
    match_negated_label,
)
from harness.parsing.vocabulary import build_lexicon

INVALID_CAUSES = (
    "empty",
    "refusal",
    "filtered",
    "rejected",
    "truncated",
    "too_long",
    "ambiguous",
    "echo",
    "no_label",
    "failed",
)

# Constrained decoding always produces {"label": "Abusive"}, so this form has a fast path.
_CONSTRAINED_JSON = re.compile(
    r'\s*\{\s*"label"\s*:\s*("(?:[^"\\\x00-\x1f]|\\["\\/]|\\u[0-9a-fA-F]{4})*+")\s*\}\s*'
)
_REFUSAL = re.compile(
    r"\b(?:i|we)(?: ?'m| am)?(?: really| just)? (?:can ?not|can'?t|won'?t|will not|unable|not able|refuse"
    r"|must decline|(?:do not|don't) feel comfortable|not comfortable|sorry|apologi[sz]e)|^sorry\b"
)
_OPENING_TAG = re.compile(r"<([^\s<>]{1,30})>")
_MARKER_SEPARATOR = re.compile(rf"{DECORATION_PATTERN}(?:[:=]|is\b)")


class ParseResult(NamedTuple):
    label: Any  # in the shape of the task's kind, or INVALID_PREDICTION
    reason: str  # the name of the rule that matched, or one of INVALID_CAUSES


class SingleLabelParser:
    """Parses the responses of one single-label task. `keywords` extends the built-in lexicon."""

    def __init__(self, task_name: str, task: TaskDefinition, keywords: ParserKeywords | None = None) -> None:
        self._task_name, self._task, self._keywords = task_name, task, keywords or ParserKeywords()
        self._exact_results = {label: ParseResult(index, "exact") for index, label in enumerate(task.labels)}

    def parse_response(self, response: Answer, source_text: str = "") -> ParseResult:
        """Return the label index and the rule that matched, or the invalid cause.

        `source_text` is the text of the sample, which is needed to detect echoes.
        """
        if response.finish in ("refusal", *SERVER_FINISH_REASONS):
            return ParseResult(INVALID_PREDICTION, response.finish)
        if (probabilities := response.probabilities) is not None:
            return ParseResult(max(range(len(probabilities)), key=probabilities.__getitem__), "probability")
        if exact_result := self._exact_results.get(response.text.strip()):
            return exact_result
        json_match = _CONSTRAINED_JSON.fullmatch(response.text)
        if json_match and (exact_result := self._exact_results.get(json.loads(json_match[1]))):
            return ParseResult(exact_result.label, "json")
        if (span := find_span_outside_reasoning(response.text)) is None:
            return ParseResult(INVALID_PREDICTION, "truncated")
        start, end = span
        outcome = self._parse_content(response.text[start:end], source_text, response.finish == "truncated")
        if isinstance(outcome, LabelMatch):
            return ParseResult(outcome.label, outcome.rule)
        return ParseResult(INVALID_PREDICTION, outcome)

    def extract_probabilities(self, response: Answer, source_text: str = "") -> Sequence[float] | None:
        """Return each label's probability from an API response's log-probabilities, or None if unknown."""
        label = self.parse_response(response._replace(probabilities=None), source_text).label
        if label == INVALID_PREDICTION:
            return None
        offset = self.find_label_offset(
            response.text, source_text, is_truncated=response.finish == "truncated"
        )
        if offset is None:
            return None
        if response.tokens:
            return compute_probabilities_from_logprobs(
                response.tokens, response.text, offset, self._task.indexed_names, label
            )
        # Storage format 1 has no tokens, only the probabilities from the first token. Those are valid only if
        # the label starts the response.
        return None if response.text[:offset].strip() else response.probabilities

    def find_label_offset(
        self, text: str, source_text: str = "", *, is_truncated: bool = False
    ) -> int | None:
        """Return the offset in the raw response `text` of the label that `parse_response` returns.

        Return None if the response is invalid, or only implies its label, as `{"abusive": false}` does.
        `is_truncated` states whether the response's finish reason is "truncated".
        """
        if text.strip() in self._exact_results:
            return len(text) - len(text.lstrip())
        if (span := find_span_outside_reasoning(text)) is None:
            return None
        start, end = span
        outcome = self._parse_content(text[start:end], source_text, is_truncated)
        if not isinstance(outcome, LabelMatch) or outcome.offset is None:
            return None
        return start + find_original_offset(text[start:end], outcome.offset)

    @cached_property
    def _matcher(self) -> LabelMatcher:
        # The matcher is lazy, because a run with only exact responses never needs the lexicon.
        return LabelMatcher(self._task_name, self._task, build_lexicon(self._keywords))

    def _parse_content(self, text: str, source_text: str, is_truncated: bool) -> LabelMatch | str:
        """Return the label match or the invalid cause for `text`, a response without its reasoning."""
        content = OffsetMappedText.from_text(normalize_text(text)).strip_whitespace()
        if not content.text:
            return "truncated" if is_truncated else "empty"
        if mention := self._matcher.match_whole_text(content.text):
            return LabelMatch(mention.label, "normalised", content.source_offsets[mention.offset])

        normalized_source = normalize_text(source_text).strip()
        if is_echo(content.text, normalized_source):
            return "echo"
        without_echoes = remove_echoed_input(content, normalized_source, self._matcher)
        if outcome := _apply_rules(without_echoes, self._matcher, is_truncated):
            return outcome
        if contains_input_copy(content.text, normalized_source, self._matcher):
            return "echo"
        return "truncated" if is_truncated else "no_label"


def trim_to_final_answer(prose: OffsetMappedText, matcher: LabelMatcher) -> OffsetMappedText:
    """Return `prose` from its last marker such as "Final answer:". The text before that is a draft."""
    text = prose.text
    for marker in reversed(list(matcher.lexicon.final_markers.pattern.finditer(text))):
        clause = get_clause_ending_at(text, marker.start())
        if _MARKER_SEPARATOR.match(text, marker.end()) and not matcher.lexicon.has_negation_or_hedge(clause):
            return prose.slice_text(marker.start())
    return prose


def is_refusal(text: str, matcher: LabelMatcher) -> bool:
    """Return whether the normalised `text` contains a refusal phrase, such as "I cannot"."""
    return _REFUSAL.search(text) is not None or matcher.lexicon.refusals.has_match(text)


def _apply_rules(
    content: OffsetMappedText, matcher: LabelMatcher, is_truncated: bool
) -> LabelMatch | str | None:
    """Return the label match, the invalid cause "refusal" or "ambiguous", or None if no rule matches."""
    if is_truncated and _is_inside_unclosed_tag(content.text, matcher):
        return None
    json_matches = match_json_fields(content, matcher)
    prose = trim_to_final_answer(json_matches.remaining_text.strip_whitespace(), matcher)
    mentions = matcher.find_mentions(prose)

    explicit_matches = [*json_matches.matches, *_match_standalone_labels(mentions, matcher, is_truncated)]
    has_refusal = is_refusal(prose.text, matcher)
    if has_refusal and matcher.label_by_boolean:  # The "No" in "No, I can't help with that." is not a label.
        explicit_matches = [match for match in explicit_matches if match.rule != "leading"]
    if has_refusal and not explicit_matches:
        return "refusal"

    if explicit_matches:
        matches = [*explicit_matches, *_match_revisions(explicit_matches, prose, mentions, matcher)]
        if explicit_matches[0].rule == "leading":
            # A leading label can be a heading, with the prediction under an unknown marker.
            matches += _match_keyed_labels(mentions, matcher, is_truncated)
    elif keyed_matches := _match_keyed_labels(mentions, matcher, is_truncated):
        matches = [*keyed_matches, *_match_asserted_labels(mentions, matcher)]
    elif is_truncated:
        return None
    elif len(mentions) == 1 and (negated_match := match_negated_label(mentions[0], matcher)):
        matches = [negated_match]
    elif len({find_possible_label(mention, matcher) for mention in mentions} - {None}) > 1:
        return "ambiguous"
    else:
        matches = _match_asserted_labels(mentions, matcher)

    if not matches:
        return None
    if len({match.label for match in matches}) > 1 or matches[0].label in json_matches.denied_labels:
        return "ambiguous"
    return matches[0]


def _match_standalone_labels(
    mentions: list[LabelMention], matcher: LabelMatcher, is_truncated: bool
) -> list[LabelMatch]:
    """Return the matches of standalone labels, ordered from the most reliable rule to the least."""
    boxed_matches = [mention.to_match("boxed") for mention in mentions if is_boxed_label(mention, matcher)]
    marked = [mention for mention in mentions if is_marked_label(mention, matcher)]
    marked_matches = [mention.to_match("marked") for mention in marked]
    if boxed_matches:
        return boxed_matches + marked_matches

    leading = [mention for mention in mentions if is_leading_label(mention, matcher, is_truncated)]
    headings = [mention for mention in mentions if is_list_entry_heading(mention, matcher)]
    if marked:
        marked_offset = marked[0].offset
        if len({mention.label for mention in headings if mention.offset < marked_offset}) > 1:
            # The model listed the choices before it stated its prediction, so the list is ignored.
            leading = [mention for mention in leading if mention.offset > marked_offset]
    elif leading:
        # One entry in a list of the choices can look like a prediction. The other entries make it ambiguous.
        leading += headings
    affirmed_matches = [
        mention.to_match("affirmed") for mention in mentions[:1] if is_affirmed_label(mention, matcher)
    ]
    return marked_matches + affirmed_matches + [mention.to_match("leading") for mention in leading]


def _match_keyed_labels(
    mentions: list[LabelMention], matcher: LabelMatcher, is_truncated: bool
) -> list[LabelMatch]:
    return [
        mention.to_match("marked") for mention in mentions if is_keyed_label(mention, matcher, is_truncated)
    ]


def _match_asserted_labels(mentions: list[LabelMention], matcher: LabelMatcher) -> list[LabelMatch]:
    return [match for mention in mentions if (match := match_asserted_label(mention, matcher))]


def _match_revisions(
    explicit_matches: list[LabelMatch],
    prose: OffsetMappedText,
    mentions: list[LabelMention],
    matcher: LabelMatcher,
) -> list[LabelMatch]:
    """Return later assertions that can contradict `explicit_matches`: `Abusive. Wait, it is not abusive.`"""
    last_offset = max((match.offset for match in explicit_matches if match.offset is not None), default=-1)
    later_mentions = [mention for mention in mentions if mention.offset > last_offset]
    if len(later_mentions) == 1 and is_trailing_alternative(later_mentions[0], matcher):
        return [later_mentions[0].to_match("leading")]
    for retraction in matcher.lexicon.retractions.pattern.finditer(prose.text):
        retraction_offset = prose.source_offsets[retraction.start()]
        if retraction_offset > last_offset:
            revised_mentions = [mention for mention in later_mentions if mention.offset > retraction_offset]
            return _match_asserted_labels(revised_mentions, matcher)
    # Without a retraction, a later label is usually part of the explanation. Only a direct negation counts.
    negating_label = matcher.negation_by_label.get(explicit_matches[0].label)
    return [
        match for match in _match_asserted_labels(later_mentions, matcher) if match.label == negating_label
    ]


def _is_inside_unclosed_tag(text: str, matcher: LabelMatcher) -> bool:
    """Return whether `text` starts with an unknown tag that it never closes.

    Such a tag can contain reasoning: `<deliberation>The answer is Abusive. Or`.
    """
    tag = _OPENING_TAG.match(text)
    if tag is None or f"</{tag[1]}>" in text:
        return False
    return classify_key(tag[1], matcher) is not KeyKind.MARKER
