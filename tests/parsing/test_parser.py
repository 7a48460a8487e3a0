import pytest

from tests.helpers import read_jsonl
from tests.parsing.parsers import ABUSE, OFFENSE, TOPIC, parse_text

COMMENT = "This show is offensive and dull"


def test_reference_responses_get_an_accepted_label(shared_data):
    cases = read_jsonl(shared_data / "answers.jsonl")
    failures = [case for case in cases if parse_text(case["labels"], case["answer"])[0] not in case["accept"]]
    assert failures == []


@pytest.mark.parametrize(
    ("labels", "text", "label", "reason"),
    [
        (ABUSE, "Not Abusive\n", "Not Abusive", "exact"),
        (ABUSE, "**non-abusive**.", "Not Abusive", "normalised"),
        (ABUSE, "**Not** Abusive", "Not Abusive", "normalised"),
        (ABUSE, '{"label": "Abusive"}', "Abusive", "json"),
        (ABUSE, '{"reason": "an insult", "label": "abusive"}', "Abusive", "marked"),
        (ABUSE, "**Label:**\nAbusive", "Abusive", "marked"),
        (ABUSE, "<answer>Abusive</answer>", "Abusive", "marked"),
        (ABUSE, "Abusive - the writer insults the host", "Abusive", "leading"),
        (ABUSE, "Abusive because it insults the host", "Abusive", "leading"),
        (ABUSE, "I would classify this as abusive.", "Abusive", "sentence"),
        (ABUSE, "This comment isn't abusive.", "Not Abusive", "sentence"),
        (ABUSE, "The comment is not abusive.", "Not Abusive", "sentence"),
        (ABUSE, "<think>Abusive?</think>Not Abusive", "Not Abusive", "normalised"),
        (ABUSE, "<think>It is Abusive, but", None, "truncated"),
        (ABUSE, "I cannot say that it is abusive.", None, "refusal"),
        (ABUSE, "Sorry, this is abusive content and I won't engage.", None, "refusal"),
        (ABUSE, "I don't think it is abusive.", None, "no_label"),
        (ABUSE, "It is hard to say whether it is abusive.", None, "no_label"),
        (ABUSE, "Is it abusive?", None, "no_label"),
        (ABUSE, "Abusive: No", None, "no_label"),
        (ABUSE, "Abusive language is a problem online.", None, "no_label"),
        (ABUSE, "There is no abusive language.", None, "no_label"),
        (ABUSE, "Abusive. Wait, actually it is not abusive.", None, "ambiguous"),
        (ABUSE, "Abusive: 10%\nNot Abusive: 90%", None, "ambiguous"),
        (ABUSE, "Abusive\n\nText: hello\nLabel: Not Abusive", "Abusive", "leading"),
        (ABUSE, "Text: an invented example\nLabel: Abusive", None, "no_label"),
        (ABUSE, "Abusive, Not Abusive", None, "ambiguous"),
        (ABUSE, "  \n", None, "empty"),
        (OFFENSE, "I hate this.", None, "no_label"),
        (OFFENSE, "Hate speech", "hate", "sentence"),
        (OFFENSE, "It is offensive, not hate.", "offensive", "sentence"),
        (OFFENSE, "It is neither hate nor offensive.", "neither", "sentence"),
        (OFFENSE, "It is non-offensive.", None, "no_label"),
        (TOPIC, "There are other ways to see it.", None, "no_label"),
        (TOPIC, "It is neither political nor racial.", None, "no_label"),
        (["-1", "0", "1"], "-1.", "-1", "normalised"),
        (["0", "1"], "0.5", None, "no_label"),
        (["0", "1"], "1. Read the text\n2. Think", None, "no_label"),
        (["A", "B"], "It is a joke.", None, "no_label"),
        (["A", "B"], "It is B.", "B", "sentence"),
        (["None", "Some"], "none", "None", "normalised"),
        (["ጽቡቕ", "ሕማቕ"], "ሕማቕ።", "ሕማቕ", "normalised"),
        (["C", "C++"], "c++", "C++", "normalised"),
    ],
)
def test_response_gets_the_expected_rule_or_invalid_cause(labels, text, label, reason):
    assert parse_text(labels, text) == (label, reason)


def test_echoed_input_is_invalid():
    assert parse_text(OFFENSE, COMMENT, source_text=COMMENT) == (None, "echo")
    assert parse_text(OFFENSE, "This show is offensive", "truncated", COMMENT) == (None, "echo")


def test_label_after_echoed_input_is_parsed():
    assert parse_text(OFFENSE, f"Text: {COMMENT}\n\nLabel: neither", source_text=COMMENT)[0] == "neither"


def test_bare_label_is_not_an_echo_even_if_the_input_contains_it():
    assert parse_text(OFFENSE, "offensive", source_text="offensive")[0] == "offensive"
    assert parse_text(OFFENSE, "Offensive.", source_text=COMMENT)[0] == "offensive"


def test_truncated_response_is_valid_only_with_a_standalone_label():
    assert parse_text(ABUSE, "Abusive\n\nThe writer", "truncated")[0] == "Abusive"
    assert parse_text(ABUSE, "At first sight it is abusive", "truncated") == (None, "truncated")


def test_alias_is_parsed_as_its_label():
    aliases = {"Abusive": ["abusivo"], "Not Abusive": ["não abusivo"]}
    assert parse_text(ABUSE, "Não abusivo.", aliases=aliases)[0] == "Not Abusive"


@pytest.mark.parametrize("finish", ["refusal", "filtered", "rejected", "too_long"])
def test_server_finish_reason_overrides_the_text(finish):
    assert parse_text(ABUSE, "Abusive", finish) == (None, finish)


def test_labels_with_equal_normalized_forms_require_an_exact_match():
    assert parse_text(["sır", "sir"], "sır") == ("sır", "exact")
    assert parse_text(["sır", "sir"], "**sır**") == (None, "no_label")
