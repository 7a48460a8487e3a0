"""The single-label parsing rules for JSON objects in a response.

Only a field's whole value can match, so a label inside a "reason" field is ignored. The objects are read by a
lenient scanner, because `json.loads` gives no offsets and rejects what models often write: single quotes,
unquoted keys, a missing closing brace, and prose around the object.
"""

import json
import re
from dataclasses import dataclass

from harness.parsing.keys import KeyKind, classify_key, strip_key_decoration
from harness.parsing.labels import LabelMatch, LabelMatcher, get_clause_ending_at
from harness.parsing.normalization import OffsetMappedText, normalize_text

_OBJECT_START = re.compile(r"""\{\s*+(?:"[^"\n]{0,80}"|'[^'\n]{0,80}'|\w{1,80})\s*+:""")
_TOKEN = re.compile(
    r"""(?P<quote>["'])(?P<string>(?:\\.|(?!(?P=quote)).)*+)(?P<closed>(?P=quote))?"""
    r"""|[{}\[\],:]|(?P<bare>[^\s{}\[\],:"'][^\n{}\[\],:]*)""",
    re.DOTALL,
)
# Every field stores its key path, so these two bounds keep the running time linear.
_MAX_NESTING_DEPTH = 8
_MAX_KEY_CHARACTERS = 200

# These match the words around the label in "is_abusive", "isAbusive" and "contains_hate_speech".
_FLAG_PREFIX = re.compile(r"^(?:is|has|contains) ?")
_FLAG_SUFFIX = re.compile(r" ?(?:speech|language|content|detected)$")
# These keys only state whether the label in a sibling field or in the parent key applies.
_PRESENCE_KEYS = ("value", "present", "applies", "detected", "flagged")


@dataclass(frozen=True)
class JsonMatches:
    matches: list[LabelMatch]
    denied_labels: set[int]  # the labels that a field sets to false
    remaining_text: OffsetMappedText  # the input of the text rules


@dataclass(frozen=True)
class _JsonField:
    """A scalar value and its span in the response. Each item of a list is a separate field."""

    key_path: tuple[str, ...]  # from the outermost object inwards
    value: str  # normalised, with escape sequences decoded
    start: int
    end: int


@dataclass(frozen=True)
class _JsonObject:
    fields: list[_JsonField]
    start: int
    end: int


def match_json_fields(response: OffsetMappedText, matcher: LabelMatcher) -> JsonMatches:
    """Return the labels that the JSON objects in the normalised `response` state, and the remaining text."""
    objects = _scan_objects(response.text)
    fields = [
        field
        for json_object in objects
        if not _is_hypothetical(json_object, response.text, matcher)
        for field in json_object.fields
        if not _is_inside_aside(field, matcher)
    ]
    marker_fields = [field for field in fields if classify_key(field.key_path[-1], matcher) is KeyKind.MARKER]
    has_one_field = sum(len(json_object.fields) for json_object in objects) == 1
    label_fields = marker_fields or [
        field for field in fields if _can_hold_label(field, has_one_field, matcher)
    ]

    # One field among several is equivalent to a marker in prose.
    rule = "json" if has_one_field else "marked"
    matches = [match for field in label_fields if (match := _match_value(field, rule, response, matcher))]
    denied_labels = set()
    if not matcher.label_by_boolean and any(_is_denial(field, matcher) for field in fields):
        # In {"label": "Not Abusive", "flagged": false}, false agrees with the label and does not deny it.
        denied_labels = {match.label for match in matches} - set(matcher.negation_by_label.values())
        matches = [match for match in matches if match.label not in denied_labels]
    for field in fields:
        label, flag = _find_label_in_key(field, matcher), matcher.lexicon.parse_boolean(field.value)
        if label is None or flag is None:
            continue
        if flag:  # {"abusive": true}
            matches.append(LabelMatch(label, "flag", None))
            continue
        denied_labels.add(label)
        if label in matcher.negation_by_label:  # {"abusive": false}
            matches.append(LabelMatch(matcher.negation_by_label[label], "flag", None))

    # The value in {"answer": "It is abusive."} is kept, so that the text rules can parse it.
    kept_field = marker_fields[0] if len(marker_fields) == 1 and not matches else None
    remaining_text = response.replace_spans(_list_object_spans(objects, kept_field), "\n")
    return JsonMatches(matches, denied_labels, remaining_text)


def _can_hold_label(field: _JsonField, is_only_field: bool, matcher: LabelMatcher) -> bool:
    """Return whether a field with an unknown key can hold the label.

    This accepts {"vastaus": "Abusive"}, but not the count in {"slurs": 2, "tone": "harsh"}.
    """
    if classify_key(field.key_path[-1], matcher) is not KeyKind.UNKNOWN:
        return False
    return is_only_field or bool(matcher.label_by_boolean) or not matcher.is_common_word(field.value)


def _match_value(
    field: _JsonField, rule: str, response: OffsetMappedText, matcher: LabelMatcher
) -> LabelMatch | None:
    """Return the label in {"label": "Abusive"}, or in {"answer": true} if the labels are yes and no."""
    if mention := matcher.match_whole_text(field.value):
        raw_value = response.text[field.start : field.end]
        offset = len(raw_value) - len(raw_value.lstrip()) + mention.offset
        return LabelMatch(mention.label, rule, response.source_offsets[field.start + offset])
    flag = matcher.lexicon.parse_boolean(field.value)
    if flag is not None and matcher.label_by_boolean:
        return LabelMatch(matcher.label_by_boolean[flag], "flag", None)
    return None


def _is_hypothetical(json_object: _JsonObject, text: str, matcher: LabelMatcher) -> bool:
    """Return whether a negation or hedge precedes the object: `If it insulted, I would write {…}`."""
    clause = get_clause_ending_at(text, json_object.start).rpartition("}")[2]
    return matcher.lexicon.has_negation_or_hedge(clause)


def _is_inside_aside(field: _JsonField, matcher: LabelMatcher) -> bool:
    """Return whether an enclosing key is an aside, as in {"alternatives": [{"label": "Abusive"}]}."""
    return any(matcher.lexicon.asides.has_match(strip_key_decoration(key)) for key in field.key_path[:-1])


def _is_denial(field: _JsonField, matcher: LabelMatcher) -> bool:
    """Return whether `field` denies a sibling's label: {"category": "hate", "present": false}."""
    if matcher.lexicon.parse_boolean(field.value) is not False or matcher.match_whole_text(field.value):
        return False
    key = strip_key_decoration(field.key_path[-1])
    return key in _PRESENCE_KEYS or (field.value == "false" and key in matcher.lexicon.markers)


def _find_label_in_key(field: _JsonField, matcher: LabelMatcher) -> int | None:
    """Return the label in the key of {"is_abusive": …}, or of {"abusive": {"value": …}}."""
    keys = [strip_key_decoration(key) for key in field.key_path]
    key = keys[-2] if keys[-1] in _PRESENCE_KEYS and len(keys) > 1 else keys[-1]
    unprefixed_key = _FLAG_PREFIX.sub("", key)
    for name in (key, unprefixed_key, _FLAG_SUFFIX.sub("", unprefixed_key)):
        if (label := matcher.find_label_index(name)) is not None:
            return label
    return None


def _list_object_spans(objects: list[_JsonObject], kept_field: _JsonField | None) -> list[tuple[int, int]]:
    """Return the spans of `objects`, excluding the value of `kept_field`."""
    spans = []
    for json_object in objects:
        if kept_field and json_object.start < kept_field.start < json_object.end:
            spans += [(json_object.start, kept_field.start), (kept_field.end, json_object.end)]
        else:
            spans.append((json_object.start, json_object.end))
    return spans


def _scan_objects(text: str) -> list[_JsonObject]:
    """Return the top-level objects in `text`, with their nested fields flattened."""
    objects: list[_JsonObject] = []
    position = 0
    while object_start := _OBJECT_START.search(text, position):
        objects.append(_scan_object(text, object_start.start()))
        position = objects[-1].end
    return objects


def _scan_object(text: str, start: int) -> _JsonObject:
    fields = []
    key_stack: list[str] = []  # the latest key in each open bracket, or "" in a list
    pending: _JsonField | None = None  # The next token determines whether this is a key or a value.
    for token in _TOKEN.finditer(text, start):
        if token[0] == ":":
            if pending:
                key_stack[-1] = pending.value[:_MAX_KEY_CHARACTERS]
            pending = None
        elif token[0] in ("{", "["):
            key_stack.append("")
            pending = None
        elif token[0] in (",", "}", "]"):
            if pending and pending.key_path:
                fields.append(pending)
            pending = None
            if token[0] != ",":
                key_stack.pop()
            if not key_stack:
                return _JsonObject(fields, start, token.end())
        elif len(key_stack) <= _MAX_NESTING_DEPTH:
            pending = _build_field(token, key_stack)
    if pending and pending.key_path and text[pending.end : pending.end + 1] in ('"', "'"):
        fields.append(pending)  # The object is truncated, but this string is complete.
    return _JsonObject(fields, start, len(text))


def _build_field(token: re.Match[str], key_stack: list[str]) -> _JsonField:
    group = "bare" if token["bare"] else "string"
    return _JsonField(
        tuple(filter(None, key_stack)), _decode_escapes(token[group]).strip(), *token.span(group)
    )


def _decode_escapes(string: str) -> str:
    """Return `string` with its JSON escape sequences decoded, or unchanged if one is malformed."""
    if "\\" not in string:
        return string
    try:
        return normalize_text(json.loads(f'"{string}"', strict=False))
    except ValueError:
        return string
