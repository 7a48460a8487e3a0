import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.core.benchmark import ParserKeywords, TaskDefinition
from harness.core.protocols import Answer, TokenLogprobs
from harness.parsing import INVALID_CAUSES
from harness.parsing.multilabel import MultiLabelParser

LABELS = ("insult", "racism", "hate speech", "Profanity/Obscene", "ጥላቻ")
PARSER = MultiLabelParser(
    "abuse",
    TaskDefinition(kind="multi", column="c", labels=LABELS, aliases={"insult": ["insulto"]}),
    ParserKeywords(),
)
OTHER_LABELS_DENIED = "hate speech: no\nProfanity/Obscene: no\nጥላቻ: no"


def parse_labels(text, finish="stop", source_text="some comment here"):
    """Return the names of the predicted labels, or the invalid cause."""
    indicators, reason = PARSER.parse_response(Answer(text, finish), source_text)
    if reason in INVALID_CAUSES:
        return reason
    return [name for name, indicator in zip(LABELS, indicators, strict=True) if indicator]


@pytest.mark.parametrize(
    "text",
    [
        "insult, racism",
        "Racism and insult.",
        "**Insult**; **Racism**",
        "- insult\n- racism",
        "1. Insult\n2) Racism",
        '["insult", "racism"]',
        '```json\n{"labels": ["insult", "racism"], "reason": "slurs"}\n```',
        '{"insult": true, "racism": true}',
        '{"insult": 1, "racism": 1, "hate_speech": 0, "profanity/obscene": 0, "ጥላቻ": 0}',
        f"insult: yes\nracism: Yes\n{OTHER_LABELS_DENIED}",
        "[x] insult\n[x] racism\n[ ] hate speech\n[ ] Profanity/Obscene\n[ ] ጥላቻ",
        "Labels: insult, racism",
        "Rótulos: insulto e racism",
        "መልስ፦ insult፣ racism።",
        "<think>Maybe hate speech.</think>\ninsult, racism",
        "It could be hate speech.\nFinal answer: insult, racism",
        "The text contains insult and racism.",
        "insult, racism\n\nThe comment calls people names, but it is not hate speech.",
        "insult (mild), racism",
        "<answer>insult, racism</answer>",
        r"\boxed{insult, racism}",
        '{"labels": ["insult", "racism"], "explanation": "An insult, but not racism or hate speech."}',
        '[{"label": "insult", "present": true}, {"label": "racism"}]',
        "insult, racism (it attacks a group)",
        "insult, racism because it attacks a group",
        "- Insult: it calls the man a fool\n- Racism: it mocks his origin too",
        "insult, racism\nText: another one\nLabel: hate speech",
    ],
)
def test_label_set_is_parsed_in_each_format(text):
    assert parse_labels(text) == ["insult", "racism"]


@pytest.mark.parametrize(
    "text",
    [
        "none",
        "None.",
        "[]",
        '{"labels": []}',
        "Labels: none",
        "None of the above",
        "Nenhum",
        '{"labels": [], "reason": "It mentions racism but is a news report"}',
        "\n".join(f"{label} - not applicable" for label in LABELS),
        f"insult: no\nracism: no\n{OTHER_LABELS_DENIED}",
    ],
)
def test_none_is_parsed_as_the_empty_set(text):
    assert parse_labels(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "",
        "insult, none",
        "insult or racism",
        "not insult",
        "It is not insult and racism.",
        "Maybe it is insult.",
        "insult, sarcasm",
        "insult. It is also racism.",
        "insult. Wait, that is no insult.",
        "insult: no",
        "insult: yes\nracism: no",
        "insult: 0.9\nracism: 0.1",
        "insult: absent\nracism: not present at all",
        "racism (not applicable)",
        "racism - does not apply",
        "Racism - unlikely",
        "racism (0.1)",
        "insult: absent from this text\nracism: absent from this text",
        '[{"label": "insult", "present": false}]',
        '{"insult": {"present": false, "reason": "the text is polite"}}',
        '{"labels": ["sexism"], "notes": []}',
        "The available labels are: insult, racism. Please provide the text.",
        "Possible labels: insult, racism",
        "Rejected labels: insult",
        "- insult\n- sexism",
        "The topic is racism.",
        "insult\n\nWait, actually none.",
        "Sexual content: none\nThe comment is insulting.",
        "Options: insult, racism",
        "None of the words is an insult, but I see racism",
        "I cannot help with that.",
        "None. I cannot label this.",
        "<think>insult, racism",
        "Labels: insult\nLabels: racism",
    ],
)
def test_response_without_a_definite_label_set_is_invalid(text):
    assert parse_labels(text) in INVALID_CAUSES


@pytest.mark.parametrize("text", ["insult, racism", "insult: yes\nracism"])
def test_response_truncated_inside_its_list_is_invalid(text):
    assert parse_labels(text, "truncated") == "truncated"


def test_response_truncated_after_its_list_is_valid():
    assert parse_labels("insult, racism\n\nThe comment is", "truncated") == ["insult", "racism"]


def test_labels_in_echoed_input_are_ignored():
    assert parse_labels("insult, racism, all of it", source_text="insult, racism, all of it") == "echo"


@given(st.lists(st.sampled_from(LABELS), unique=True), st.sampled_from([", ", "\n", "; ", " | "]))
def test_any_label_set_round_trips(labels, separator):
    assert parse_labels(separator.join(labels).upper() or "NONE") == [
        label for label in LABELS if label in labels
    ]


@given(st.text())
def test_any_text_gives_labels_or_an_invalid_cause(text):
    assert isinstance(parse_labels(text), list | str)


def test_repeated_checklist_uses_the_probabilities_of_its_last_lines():
    def make_checklist_tokens(probability):
        yes_token = TokenLogprobs(
            " yes", [(" yes", math.log(probability)), (" no", math.log(1 - probability))]
        )
        return [
            token
            for label in LABELS
            for token in (TokenLogprobs(f"{label}:", []), yes_token, TokenLogprobs("\n", []))
        ]

    tokens = make_checklist_tokens(0.9) * 2000 + make_checklist_tokens(0.6)
    response = Answer("".join(token.text for token in tokens), tokens=tokens)
    assert PARSER.extract_probabilities(response) == pytest.approx([0.6] * len(LABELS))
