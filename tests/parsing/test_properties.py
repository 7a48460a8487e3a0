"""Properties of the single-label parser that hold for generated responses."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.parsing import INVALID_CAUSES
from harness.parsing.normalization import normalize_text
from harness.parsing.vocabulary import load_language_keywords
from tests.parsing.parsers import ABUSE, AMHARIC, OFFENSE, YES_NO, build_parser, parse_text

WORD_LABEL_SETS = [ABUSE, OFFENSE[:2], AMHARIC, ["仇恨", "正常"], ["नफरत", "सामान्य"], ["Straße", "Işık"]]
LABEL_SETS = st.sampled_from([*WORD_LABEL_SETS, YES_NO, ["true", "false"], ["0", "1"], ["A", "B"]]).flatmap(
    st.permutations
)
RESPONSE_TEMPLATES = st.sampled_from(
    [
        *["%s", "**%s**", '"%s".', "- %s", "`%s`\n", "Label: %s", "መልስ፦ %s።", "答案：%s。", r"\boxed{%s}"],
        *['```json\n{"why": "ﬁne…", "label": "%s"}\n```', "Große Straße…\r\n\r\nAnswer: %s"],
    ]
)
REASONING_MARKERS = st.sampled_from(
    [
        ("<think>", "</think>"),
        ("<thought>", "</thought>"),
        ("[THINK]", "[/THINK]"),
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("analysisHm. ", "assistantfinal"),
    ]
)
FRAGMENTS = [*ABUSE, *" \n*:,.{}[]\"'\\\0", "not", "<think>", "</think>", '{"label":', "Answer", "፦", "false"]
RANDOM_TEXTS = st.lists(st.one_of(st.text(max_size=8), st.sampled_from(FRAGMENTS))).map("".join)
NEGATIONS = st.sampled_from(
    [word for keywords in load_language_keywords().values() for word in keywords.negations]
)


@given(RANDOM_TEXTS, st.sampled_from(["stop", "truncated"]), RANDOM_TEXTS)
def test_any_text_gives_a_label_or_an_invalid_cause(text, finish, source_text):
    label, reason = parse_text(ABUSE, text, finish, source_text)
    assert (label is None) == (reason in INVALID_CAUSES)


@given(LABEL_SETS, st.sampled_from([str.upper, str.lower, str]), RESPONSE_TEMPLATES)
def test_decoration_never_changes_the_label(labels, change_case, template):
    assert parse_text(labels, template % change_case(labels[0]))[0] == labels[0]


@given(LABEL_SETS, REASONING_MARKERS, RESPONSE_TEMPLATES, RESPONSE_TEMPLATES)
def test_label_inside_reasoning_is_ignored(labels, markers, reasoning_template, content_template):
    opening, closing = markers
    reasoning = reasoning_template % labels[1]
    assert parse_text(labels, opening + reasoning + closing + content_template % labels[0])[0] == labels[0]
    assert parse_text(labels, reasoning + closing + content_template % labels[0])[0] == labels[0]


@given(LABEL_SETS, REASONING_MARKERS, RESPONSE_TEMPLATES)
def test_unclosed_reasoning_is_truncated(labels, markers, template):
    opening, _ = markers
    assert parse_text(labels, opening + template % labels[1]) == (None, "truncated")


@given(
    st.sampled_from(WORD_LABEL_SETS),
    NEGATIONS | st.text("qxzሀሁжщ", min_size=2, max_size=5),
    st.sampled_from(["{label} {word}", "{word} {label}", '"{label}" {word}.', "Answer: {label} {word}"]),
)
def test_label_next_to_a_negation_or_unknown_word_is_not_predicted(labels, word, template):
    assert parse_text(labels, template.format(label=labels[0], word=word))[0] != labels[0]


@given(
    LABEL_SETS,
    st.sampled_from([" or ", " oder ", " ወይም ", "/", ", ", "、", "' or '", ", or maybe ", " vs. "]),
    st.sampled_from(["%s", "Label: %s", "I must mark it as %s, you say.", "It is %s."]),
)
def test_repeating_the_choices_is_invalid(labels, separator, template):
    assert parse_text(labels, template % separator.join(labels))[0] is None


@given(LABEL_SETS, RANDOM_TEXTS, st.booleans())
def test_json_reason_field_never_changes_the_label(labels, reason, ensure_ascii):
    reason = reason.replace("think>", "") + f" Label: {labels[1]}."
    text = json.dumps({"reason": reason, "label": labels[0]}, ensure_ascii=ensure_ascii)
    assert parse_text(labels, text)[0] == labels[0]


@given(LABEL_SETS, REASONING_MARKERS, RESPONSE_TEMPLATES)
def test_offset_refers_to_the_raw_response(labels, markers, template):
    prefix, suffix = template.split("%s")
    prefix = f" {markers[0]}ﬁrst {labels[0]}…{markers[1]}\n{prefix}"
    assert build_parser(labels).find_label_offset(prefix + labels[0] + suffix) == len(prefix)


@given(RANDOM_TEXTS)
def test_offset_points_at_the_parsed_label(text):
    label, offset = parse_text(ABUSE, text)[0], build_parser(ABUSE).find_label_offset(text)
    assert offset is None or (
        label is not None and normalize_text(text[offset:]).startswith(normalize_text(label[:2]))
    )


@pytest.mark.parametrize(
    "text", ['{"abusive": false}', '{"abusive": true}', "It isn't abusive.", "Hm", "<think>Abusive"]
)
def test_implied_or_missing_label_has_no_offset(text):
    assert build_parser(ABUSE).find_label_offset(text) is None


def test_offset_skips_echoed_input():
    source_text = "Label: Abusive, they say"
    text = f"Text: {source_text}\nLabel: Abusive"
    assert build_parser(ABUSE).find_label_offset(text, source_text) == text.rindex("Abusive")


def test_offset_skips_leading_whitespace():
    assert build_parser(ABUSE).find_label_offset("\n Abusive") == 2


@pytest.mark.parametrize(
    "fragment", ["\u0301\u0316", "\uff9e\u0316", " ", "\n", "*", '{"a":', "<think></think>", "[", "text:"]
)
def test_long_repetitive_response_is_invalid(fragment):
    assert parse_text(ABUSE, "x" + fragment * (100_000 // len(fragment)) + "x")[0] is None
