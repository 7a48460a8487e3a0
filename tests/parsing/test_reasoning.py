import pytest

from tests.parsing.parsers import parse_text


@pytest.mark.parametrize(
    "text",
    [
        "<THINKING>Label: kind.</THINKING>\nrude",
        "Label: kind.[/THINK]rude",
        "◁think▷Label: kind.◁/think▷rude",
        "<seed:think>Label: kind.</seed:think>rude",
        "<|channel>thought\nLabel: kind.<channel|>rude",
        "<|begin_of_thought|>kind<|end_of_thought|><|begin_of_solution|>rude<|end_of_solution|>",
        "<|channel|>final<|message|>rude<|return|>",
        "finalrude",
        "```thinking\nLabel: kind.\n```\nrude",
        "rude\n<reasoning>Label: kind.</reasoning>",
        "<think>kind</think>rude<reason>It is not kind.</reason>",
        "rude<|im_end|>\n<|im_start|>user\nkind",
    ],
)
def test_only_the_content_outside_reasoning_is_parsed(text):
    assert parse_text(["rude", "kind"], text) == ("rude", "normalised")


@pytest.mark.parametrize(
    "text",
    [
        "[THINK]Label: kind. Or",
        "analysisLabel: kind. Or",
        "<|channel|>analysis<|message|>Label: kind<|end|>",
        "<think>Hm.<reflection>Hm.</reflection>Label: kind. Or",
        "<think>Here is my response: kind. Or",
        "<deliberation>Label: kind. Or",
        "Let me see:\n1. kind: it has friendly words and",
        '{"label": "kind',
    ],
)
def test_tentative_label_in_a_truncated_response_is_ignored(text):
    assert parse_text(["rude", "kind"], text, "truncated") == (None, "truncated")
