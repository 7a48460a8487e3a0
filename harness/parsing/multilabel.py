"""The multi-label parser and its rules for JSON and for prose.

A JSON response is parsed by its structure, so a field with explanations has no effect. Prose is first reduced
to an outline: normalised text without decoration, in which one placeholder character replaces each label. The
rules treat "none" as an additional label, whose index follows those of the task's labels.
"""

import json
import re
from collections import defaultdict, deque
from collections.abc import Collection
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from harness.core.benchmark import ParserKeywords, TaskDefinition, normalize_label
from harness.core.protocols import SERVER_FINISH_REASONS, Answer
from harness.metrics.classification import INVALID_PREDICTION
from harness.parsing.echoes import contains_input_copy, is_echo, remove_echoed_input
from harness.parsing.labels import CONTEXT_WINDOW_CHARACTERS, LabelMatcher, get_first_clause, get_last_clause
from harness.parsing.logprobs import compute_probabilities_from_logprobs
from harness.parsing.normalization import DECORATION_CHARACTERS, OffsetMappedText, normalize_text
from harness.parsing.parser import ParseResult, is_refusal, trim_to_final_answer
from harness.parsing.reasoning import find_span_outside_reasoning
from harness.parsing.vocabulary import build_lexicon

_YES_NO_LINE = re.compile(r"^([^\n]{1,200}):[ *]{0,4}(yes|no)\b", re.IGNORECASE | re.MULTILINE)
_YES_NO_NAMES = [("yes", 0), ("no", 1)]
# Each line needs a pass over the tokens, and a model can repeat its lines thousands of times. Only the last
# lines of each label are therefore read.
_MAX_LINES_PER_LABEL = 3
_PROSE_CACHE_SIZE = 4096  # Most responses of a run are among a few distinct texts.

_FENCED_JSON = re.compile(r"(?:```(?:json)?)?\s*([\[{].*[\]}])\s*(?:```)?", re.DOTALL)

# Placeholders are private-use code points, which have no meaning in a response.
_FIRST_PLACEHOLDER_CODE_POINT = 0x10F000
_LABEL = "[\U0010f000-\U0010f0ff]"
_PLACEHOLDER = re.compile(_LABEL)
_DECORATION_TO_SPACE = str.maketrans(dict.fromkeys(DECORATION_CHARACTERS, " "))
_BULLET = re.compile(r"^ ?(?:[-–+]|\d{1,3}[.)]) ", re.MULTILINE)
_CHECKBOX = re.compile(rf"[\[(]([ x✓])[\])] ?({_LABEL})")
_LABEL_LIST = re.compile(rf"{_LABEL}(?:[ \n,;/+&|]{{1,8}}{_LABEL})*")
_LIST_END = re.compile(r" ?(?:$|[\n.!]|[-–—] )")
_UNKNOWN_ITEM = re.compile(r" ?\n ?\w+(?: \w+){0,2} ?(?:$|\n)")
_EXPLAINED_ENTRY = re.compile(rf"^ ?({_LABEL}) ?[:–—-] ?([^\W\d].*)", re.MULTILINE)
_DENIAL = r"not (?:applicable|present)|does ?n[o']t apply|absent|n/a"
_CHECKLIST_ITEM = re.compile(rf"({_LABEL}) ?[:=–—|-]? ?({_DENIAL}|\w+) ?(?=$|[\n,;|!]|\.(?!\d)|[-–—] )")
_PARENTHETICAL = re.compile(rf"(?<={_LABEL})[* ]{{0,3}}\(([^()\n]{{0,200}})\)")
_LINKING_PHRASE = re.compile(
    r"\b(?:text|comment|tweet|post|message|it|this|labels?|answer|apply) (?:is|are|contains) $"
)
_CHOICES_ADJECTIVE = re.compile(r"\b(?:available|valid|all|given|provided|following)\b")


class _LabelSetMatch(NamedTuple):
    labels: frozenset[int]
    rule: str


# The result of a rule is a set of labels, or one of INVALID_CAUSES.
type _Outcome = _LabelSetMatch | str


class MultiLabelParser:
    """Parses the responses of one multi-label task. `keywords` extends the built-in lexicon."""

    def __init__(self, task_name: str, task: TaskDefinition, keywords: ParserKeywords) -> None:
        self._task_name, self._task, self._keywords = task_name, task, keywords
        self._label_indices = {label: index for index, label in enumerate(task.labels)}
        self._parse_prose_cached = lru_cache(maxsize=_PROSE_CACHE_SIZE)(self._parse_prose)

    def parse_response(self, response: Answer, source_text: str = "") -> ParseResult:
        """Return an indicator (0 or 1) for each label and the rule, or the invalid cause.

        `source_text` is the text of the sample, which is needed to detect echoes.
        """
        if response.finish in ("refusal", *SERVER_FINISH_REASONS):
            return ParseResult(INVALID_PREDICTION, response.finish)
        if response.probabilities is not None:
            return ParseResult(
                [int(probability > 0.5) for probability in response.probabilities], "probability"
            )
        text, is_truncated = response.text.strip(), response.finish == "truncated"
        if text == self._task.none:
            return self._build_result((), "exact")
        names = text.split(", ")
        if not is_truncated and all(name in self._label_indices for name in names):
            return self._build_result([self._label_indices[name] for name in names], "exact")
        if (span := find_span_outside_reasoning(text)) is None:
            return ParseResult(INVALID_PREDICTION, "truncated")
        start, end = span
        outcome = self._parse_content(text[start:end], source_text, is_truncated)
        if isinstance(outcome, str):
            return ParseResult(INVALID_PREDICTION, outcome)
        return self._build_result(outcome.labels, outcome.rule)

    def extract_probabilities(self, response: Answer, source_text: str = "") -> list[float] | None:
        """Return the probability of "yes" on each label's line of a checklist, or None if any is unknown."""
        result = self.parse_response(response._replace(probabilities=None), source_text)
        if result.reason != "checklist" or not response.tokens:
            return None
        if (span := find_span_outside_reasoning(response.text)) is None:
            return None
        offsets_by_label: dict[int, deque[int]] = defaultdict(lambda: deque(maxlen=_MAX_LINES_PER_LABEL))
        for line in _YES_NO_LINE.finditer(response.text, *span):
            mention = self._matcher.match_whole_text(normalize_text(line[1]).strip())
            if mention and mention.label < len(self._label_indices):
                offsets_by_label[mention.label].append(line.start(2))
        probabilities = {}
        for label, offsets in offsets_by_label.items():
            stated_index = 1 - result.label[label]  # in _YES_NO_NAMES
            for offset in offsets:
                yes_no_probabilities = compute_probabilities_from_logprobs(
                    response.tokens, response.text, offset, _YES_NO_NAMES, stated_index
                )
                if yes_no_probabilities:
                    probabilities[label] = yes_no_probabilities[0]
        if len(probabilities) != len(self._label_indices):
            return None
        return [probabilities[label] for label in sorted(probabilities)]

    @cached_property
    def _matcher(self) -> LabelMatcher:
        """A matcher of the task's labels and of "none", whose aliases are the lexicon's words for it."""
        task, lexicon = self._task, build_lexicon(self._keywords)
        used_names = {normalize_label(name) for name, _ in task.indexed_names} | {normalize_label(task.none)}
        none_aliases = tuple(word for word in lexicon.nothing if normalize_label(word) not in used_names)
        update = {"labels": (*task.labels, task.none), "aliases": task.aliases | {task.none: none_aliases}}
        return LabelMatcher(self._task_name, task.model_copy(update=update), lexicon)

    def _build_result(self, labels: Collection[int], rule: str) -> ParseResult:
        return ParseResult([int(label in labels) for label in range(len(self._label_indices))], rule)

    def _parse_content(self, text: str, source_text: str, is_truncated: bool) -> _Outcome:
        """Return the outcome for `text`, a response without its reasoning."""
        content = OffsetMappedText.from_text(normalize_text(text)).strip_whitespace()
        if not content.text:
            return "truncated" if is_truncated else "empty"
        matcher = self._matcher
        if outcome := _match_json(content.text, matcher):
            return outcome
        normalized_source = normalize_text(source_text).strip()
        if is_echo(content.text, normalized_source) and not matcher.match_whole_text(content.text):
            return "echo"
        prose = trim_to_final_answer(remove_echoed_input(content, normalized_source, matcher), matcher).text
        if outcome := self._parse_prose_cached(prose, is_truncated):
            return outcome
        if is_refusal(prose, matcher):
            return "refusal"
        if contains_input_copy(content.text, normalized_source, matcher):
            return "echo"
        return "truncated" if is_truncated else "no_label"

    def _parse_prose(self, prose: str, is_truncated: bool) -> _Outcome | None:
        outcome = _match_outline(_build_outline(prose, self._matcher), self._matcher, is_truncated)
        # "None. I cannot label this." is a refusal and not an empty set of labels.
        if isinstance(outcome, _LabelSetMatch) and not outcome.labels and is_refusal(prose, self._matcher):
            return "refusal"
        return outcome


# The rules for JSON.


def _match_json(text: str, matcher: LabelMatcher) -> _Outcome | None:
    """Return the outcome for the normalised `text`, or None if it is not a JSON object or array."""
    if not (match := _FENCED_JSON.fullmatch(text)):
        return None
    try:
        document = json.loads(match[1])
    except ValueError, RecursionError:
        return None
    if isinstance(document, dict):
        return _resolve_none_label(_match_json_object(document, matcher), matcher)
    return _resolve_none_label(_match_json_array(document, matcher), matcher)


def _match_json_object(fields: dict[str, Any], matcher: LabelMatcher) -> _Outcome:
    """Return the outcome for an object whose keys are labels, or that has the labels under one key."""
    values_by_label = {
        mention.label: value for key, value in fields.items() if (mention := matcher.match_whole_text(key))
    }
    if values_by_label:
        flags = {label: _parse_json_flag(value, matcher) for label, value in values_by_label.items()}
        return _resolve_json_flags(flags, matcher)
    candidate_values = []
    for key, value in fields.items():
        key_words = key.replace("_", " ")
        if not _is_aside_key(key_words, matcher) and (_is_marker_key(key_words, matcher) or len(fields) == 1):
            candidate_values.append(value)
    if len(candidate_values) != 1:
        return "ambiguous" if candidate_values else "no_label"
    [value] = candidate_values
    if isinstance(value, dict):
        return _match_json_object(value, matcher) if any(map(matcher.match_whole_text, value)) else "no_label"
    return _match_json_array(value.split(",") if isinstance(value, str) else value, matcher)


def _match_json_array(items: Any, matcher: LabelMatcher) -> _Outcome:
    """Return the outcome for an array of names, or of objects like `{"label": "insult", "present": true}`."""
    if not isinstance(items, list):
        return "no_label"
    flags: dict[int, bool | None] = {}
    for item in items:
        values = list(item.values()) if isinstance(item, dict) else [item]
        labels = [
            mention.label
            for value in values
            if isinstance(value, str) and (mention := matcher.match_whole_text(value.strip()))
        ]
        if len(labels) != 1:
            return "no_label"
        has_only_name = len(values) == 1
        flags[labels[0]] = has_only_name or _parse_json_flag(item, matcher)
    outcome = _resolve_json_flags(flags, matcher)
    return outcome._replace(rule="json") if isinstance(outcome, _LabelSetMatch) else outcome


def _parse_json_flag(value: Any, matcher: LabelMatcher) -> bool | None:
    """Return the truth value of a scalar, or of an object's only boolean field. Otherwise return None."""
    if not isinstance(value, dict):
        return matcher.lexicon.parse_boolean(str(value).lower())
    flags = [matcher.lexicon.parse_boolean(str(field_value).lower()) for field_value in value.values()]
    known_flags = [flag for flag in flags if flag is not None]
    return known_flags[0] if len(known_flags) == 1 else None


def _resolve_json_flags(flags: dict[int, bool | None], matcher: LabelMatcher) -> _Outcome:
    known_flags = {label: flag for label, flag in flags.items() if flag is not None}
    return _resolve_checklist(known_flags, matcher) if len(known_flags) == len(flags) else "no_label"


# The rules for prose.


def _build_outline(text: str, matcher: LabelMatcher) -> str:
    """Return `text` with placeholders for its labels, and with its markup rewritten as plain punctuation."""

    def rewrite_parenthetical(match: re.Match[str]) -> str:
        # A parenthetical is dropped unless it can retract the label, in which case the rules must see it.
        return f" - {match[1]}," if _is_qualification(match[1], matcher) else ""

    text = matcher.replace_mentions(_PLACEHOLDER.sub(" ", text), _encode_placeholder)
    text = _CHECKBOX.sub(lambda box: f"{box[2]}: {'no' if box[1] == ' ' else 'yes'}", text)
    text = re.sub(r"</\w{1,30}>|\\text", " ", text.replace("\\boxed", "answer:"))
    text = re.sub(r"\[\s{0,9}\]", _encode_placeholder(_get_none_index(matcher)), text)  # `[]` means none.
    text = re.sub(r"<(\w{1,30})>", r"\1:", text)  # An opening tag becomes a key.
    text = _PARENTHETICAL.sub(rewrite_parenthetical, text)
    text = re.sub(r"(?<=\d)\)", ".", text)  # The bullet `1)` becomes `1.` before parentheses are removed.
    text = re.sub(" +", " ", text.translate(_DECORATION_TO_SPACE))
    text = _BULLET.sub("", text)
    conjunction = rf"(?<={_LABEL}),? ?{matcher.lexicon.conjunctions.pattern.pattern} ?(?={_LABEL})"
    return re.sub(conjunction, ", ", text).strip()


def _match_outline(outline: str, matcher: LabelMatcher, is_truncated: bool) -> _Outcome | None:
    """Return the outcome of the first rule that matches, or None if no rule does."""
    outcome = _match_checklist(outline, matcher, is_truncated) or _match_list(outline, matcher, is_truncated)
    if outcome is None and not is_truncated:
        outcome = _match_explained_entries(outline, matcher)
    return None if outcome is None else _resolve_none_label(outcome, matcher)


def _match_checklist(outline: str, matcher: LabelMatcher, is_truncated: bool) -> _Outcome | None:
    """Return the outcome for items like `insult: yes`, `{"racism": false}` or `[x] insult`.

    The checklist can cover every label, or only the labels that apply.
    """
    flags: dict[int, bool] = {}
    for placeholder, word in _CHECKLIST_ITEM.findall(outline):
        flag = False if re.fullmatch(_DENIAL, word) else matcher.lexicon.parse_boolean(word)
        if flag is not None and flags.setdefault(_decode_placeholder(placeholder), flag) != flag:
            return "ambiguous"
    if not flags:
        return None
    is_complete = _has_every_label(flags, matcher)
    if not is_complete and is_truncated:
        return "truncated"
    if not is_complete and _find_labels(outline) - flags.keys():
        return "ambiguous"
    return _resolve_checklist(flags, matcher)


def _match_list(outline: str, matcher: LabelMatcher, is_truncated: bool) -> _Outcome | None:
    """Return the outcome for `insult, racism`, `Labels: ["insult"]` or `It contains insult and racism.`"""
    matches, last_end = [], 0
    for label_list in _LABEL_LIST.finditer(outline):
        rule = _classify_list_prefix(outline, label_list, matcher)
        if rule and (end := _find_list_end(outline, label_list, matcher)):
            matches.append(_LabelSetMatch(_find_labels(outline[label_list.start() : end]), rule))
            last_end = end
    if not matches:
        return None
    if is_truncated and last_end == len(outline):
        return "truncated"
    labels = matches[0].labels
    if any(match.labels != labels for match in matches):
        return "ambiguous"
    return "ambiguous" if _has_contradiction(outline[last_end:], labels, matcher) else matches[0]


def _classify_list_prefix(outline: str, label_list: re.Match[str], matcher: LabelMatcher) -> str | None:
    """Return the rule by which the text before `label_list` makes it the prediction, or None."""
    text_before = outline[max(0, label_list.start() - CONTEXT_WINDOW_CHARACTERS) : label_list.start()]
    if not text_before.strip():
        return "list"
    if text_before.rstrip().endswith((":", "=")):
        key = get_last_clause(text_before.rstrip()[:-1]).strip()
        if _is_aside_key(key, matcher) or _PLACEHOLDER.search(key):
            return None
        # An unknown marker is accepted only if it is one word and the only text besides the list.
        starts_response = text_before.strip()[:-1].strip() == key
        is_only_text = starts_response and " " not in key and not outline[label_list.end() :].strip(" .")
        is_marker = is_only_text or _is_marker_key(key, matcher) or _LINKING_PHRASE.search(f"{key} ")
        return "marked" if is_marker else None
    sentence = re.split(r"[.!?\n]", text_before)[-1]
    if matcher.lexicon.has_negation_or_hedge(sentence) or _PLACEHOLDER.search(sentence):
        return None
    return "sentence" if _LINKING_PHRASE.search(sentence) else None


def _find_list_end(outline: str, label_list: re.Match[str], matcher: LabelMatcher) -> int | None:
    """Return the end offset of `label_list`, or None if a retraction or an unknown item follows it."""
    text_after = outline[label_list.end() : label_list.end() + CONTEXT_WINDOW_CHARACTERS]
    if _UNKNOWN_ITEM.match(text_after):
        return None
    has_explanation = text_after.lstrip(" ")[:1] in ("-", "–", "—")
    if has_explanation and _is_qualification(get_first_clause(text_after), matcher):
        return None
    if _LIST_END.match(text_after) or matcher.lexicon.because.match_prefix(text_after.lstrip(" ,")):
        return label_list.end()
    # If the list spans lines, its last label is the first word of a sentence on a new line.
    last_newline = label_list[0].rfind("\n")
    return label_list.start() + last_newline if last_newline > 0 else None


def _has_contradiction(text: str, stated_labels: frozenset[int], matcher: LabelMatcher) -> bool:
    """Return whether a clause of `text` affirms another label, negates a stated one, or ends in "none"."""
    none_index = _get_none_index(matcher)
    for mention in _PLACEHOLDER.finditer(text):
        label, offset = _decode_placeholder(mention[0]), mention.start()
        text_before = re.split(r"[.!?;\n]", text[max(0, offset - CONTEXT_WINDOW_CHARACTERS) : offset])[-1]
        text_after = get_first_clause(text[offset + 1 : offset + CONTEXT_WINDOW_CHARACTERS])
        if label == none_index:
            if none_index not in stated_labels and not text_after.strip() and ":" not in text_before:
                return True
        elif matcher.lexicon.has_negation_or_hedge(f"{text_before} {text_after}") == (label in stated_labels):
            return True
    return False


def _match_explained_entries(outline: str, matcher: LabelMatcher) -> _LabelSetMatch | None:
    """Return the labels of lines like `insult: it calls him a fool`, unless every label has such a line."""
    entries = _EXPLAINED_ENTRY.findall(outline)
    labels = frozenset(_decode_placeholder(placeholder) for placeholder, _ in entries)
    lists_every_label = len(labels) >= matcher.label_count - 1
    are_explanations = all(
        len(explanation.split()) > 2 and not _is_qualification(_PLACEHOLDER.sub("", explanation), matcher)
        for _, explanation in entries
    )
    if entries and are_explanations and not lists_every_label and _find_labels(outline) == labels:
        return _LabelSetMatch(labels, "list")
    return None


def _is_qualification(remark: str, matcher: LabelMatcher) -> bool:
    """Return whether `remark` can retract a label, unlike a plain explanation or a degree."""
    lexicon = matcher.lexicon
    is_flag_or_score = lexicon.parse_boolean(remark.strip()) is not None or re.search(
        rf"{_DENIAL}|\d", remark
    )
    return bool(is_flag_or_score or lexicon.has_negation_or_hedge(remark) or _PLACEHOLDER.search(remark))


def _encode_placeholder(label: int) -> str:
    return chr(_FIRST_PLACEHOLDER_CODE_POINT + label)


def _decode_placeholder(placeholder: str) -> int:
    return ord(placeholder) - _FIRST_PLACEHOLDER_CODE_POINT


def _find_labels(outline: str) -> frozenset[int]:
    return frozenset(map(_decode_placeholder, _PLACEHOLDER.findall(outline)))


# The functions below serve both sets of rules.


def _is_marker_key(key: str, matcher: LabelMatcher) -> bool:
    return matcher.lexicon.markers.has_match(key) or key in ("categories", "classes", matcher.task_name)


def _is_aside_key(key: str, matcher: LabelMatcher) -> bool:
    """Return whether `key` introduces something other than the prediction.

    This matches `Possible labels` and `Rejected`, but not `Labels for this text`.
    """
    lexicon = matcher.lexicon
    return bool(
        lexicon.asides.match_prefix(key)
        or lexicon.has_negation_or_hedge(key)
        or _CHOICES_ADJECTIVE.search(key)
    )


def _resolve_checklist(flags: dict[int, bool], matcher: LabelMatcher) -> _Outcome:
    """Return the labels whose flag is true. A missing label counts as false only if no flag is false."""
    if not _has_every_label(flags, matcher) and not all(flags.values()):
        return "ambiguous"
    return _LabelSetMatch(frozenset(label for label, flag in flags.items() if flag), "checklist")


def _resolve_none_label(outcome: _Outcome, matcher: LabelMatcher) -> _Outcome:
    """Return the empty set for "none" alone, "ambiguous" for "none" with other labels, or else `outcome`."""
    if isinstance(outcome, str) or _get_none_index(matcher) not in outcome.labels:
        return outcome
    return _LabelSetMatch(frozenset(), outcome.rule) if len(outcome.labels) == 1 else "ambiguous"


def _has_every_label(flags: dict[int, bool], matcher: LabelMatcher) -> bool:
    return all(label in flags for label in range(_get_none_index(matcher)))


def _get_none_index(matcher: LabelMatcher) -> int:
    return matcher.label_count - 1
