import pytest

from harness.commands.caption.descriptions import parse_description
from harness.core.protocols import Answer


@pytest.mark.parametrize(
    "text",
    [
        "I'm sorry, but I can’t help with that.",
        "Sorry, I cannot describe this.",
        "I am unable to view videos. If you tell me what it shows, I can help.",
        "I don't see any image in your message.",
        "I can't identify people in images.",
        "There is no image attached.",
        "ይህን መግለጽ አልችልም።",
        "<think>A crowd.</think>I won't describe this content.",
    ],
)
def test_refusal_is_detected_from_text(text):
    assert parse_description(Answer(text)).cause == "refusal"


@pytest.mark.parametrize(
    "text",
    [
        'A crowd holds a sign that reads "I can\'t breathe".',
        "A crowd holds a sign that reads 'I can't breathe'.",
        "A banner says I will not be silent, above a crowd.",
        "A man speaks at a desk. I cannot read the text behind him.",
        "I can't identify the people, but the video shows two men at a market.",
        "Text on screen: I am sorry.",
        "ሰባት ኣብ ዕዳጋ ይዘራረቡ።",
    ],
)
def test_refusal_phrase_within_description_is_ignored(text):
    assert parse_description(Answer(text)) == text


def test_reasoning_is_removed_from_description():
    assert parse_description(Answer("<think>Hm.</think>\nA red\n\nball. ")) == "A red ball."


def test_unclosed_reasoning_is_truncated_response():
    assert parse_description(Answer("<think>A red ball, or")).cause == "truncated"


def test_reasoning_without_description_is_empty_response():
    assert parse_description(Answer("<think>A red ball.</think>")).cause == "empty"
