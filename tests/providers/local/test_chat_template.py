"""Each model family's end-of-turn token and reasoning format, on tiny models."""

import pytest

from harness.core.errors import RunAbortedError
from harness.core.protocols import UnsupportedSettingError
from tests.providers.local_models import (
    FIRST_SEQUENCE_PROBABILITY,
    classify_short_conversation,
    create_adapter,
    make_requests,
    render_prompt,
)
from tests.tiny_models import CHAT_TEMPLATE

BOS_TOKEN, EOS_TOKEN = 1, 2


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, None], ids=["chat", "base"])
def test_special_tokens_in_data_are_escaped(tiny_models, template):
    adapter = create_adapter(tiny_models.create_decoder(chat_template=template, name=f"bos-{bool(template)}"))
    [tokens] = adapter.chat_formatter.encode([[{"role": "user", "content": "hi <bos><end>"}]])
    assert tokens.count(BOS_TOKEN) == 1
    assert tokens.count(EOS_TOKEN) == (1 if template else 0)


@pytest.mark.parametrize("template", [CHAT_TEMPLATE, None], ids=["chat", "base"])
def test_chat_template_receives_fixed_date(tiny_models, template):
    adapter = create_adapter(tiny_models.create_decoder(chat_template=template, name=f"bos-{bool(template)}"))
    assert ("26 Jul 2024" in render_prompt(adapter)) == bool(template)


def test_unsupported_system_message_is_merged_into_user_message(tiny_models):
    template = "{{ raise_exception('no system') if messages[0].role == 'system' }}" + CHAT_TEMPLATE
    adapter = create_adapter(tiny_models.create_decoder(chat_template=template, name="no-system-role"))
    assert "not sure.\n\nyou fool<end>" in render_prompt(adapter, make_requests(1)[0].messages)


@pytest.fixture(scope="module")
def gemma_model(tiny_models):
    return tiny_models.create_scripted_model("gemma", "\nrude<end_of_turn>!", "\nrude+<end_of_turn>")


def test_gemma_generation_stops_at_end_of_turn_token(gemma_model):
    response = classify_short_conversation(gemma_model)
    assert (response.text, response.finish) == ("rude", "stop")


def test_gemma_constrained_label_ends_with_end_of_turn_token(gemma_model):
    assert classify_short_conversation(gemma_model, "constrained", ("rude+", "rude")).text == "rude"


def test_gemma_scored_label_ends_with_end_of_turn_token(gemma_model):
    response = classify_short_conversation(gemma_model, "score", ("rude", "rude+"))
    assert response.probabilities[0] == pytest.approx(FIRST_SEQUENCE_PROBABILITY, abs=1e-3)


def test_gpt_oss_channel_markers_are_preserved(tiny_models):
    formatter = create_adapter(tiny_models.create_chat_model("gpt-oss", "gpt_oss")).chat_formatter
    text = "<|channel|>analysis<|message|>kind?<|end|><|start|>assistant<|channel|>final<|message|>rude"
    tokens = formatter.tokenizer.encode(text, add_special_tokens=False)
    assert formatter.decode(tokens) == text
    assert formatter.stop_tokens.isdisjoint(tokens)


@pytest.mark.parametrize("decode", ["score", "constrained"])
def test_gpt_oss_label_is_decoded_in_final_channel(tiny_models, decode):
    model = tiny_models.create_scripted_model("gpt-oss", "<|message|>rude<end>", architecture="gpt_oss")
    prompt = render_prompt(create_adapter(model, decode))
    assert prompt.endswith("<|start|>assistant<|channel|>final<|message|>")
    assert classify_short_conversation(model, decode).text == "rude"


@pytest.mark.parametrize(("effort", "expected_effort"), [(None, "low"), ("none", "low"), ("high", "high")])
def test_gpt_oss_template_receives_reasoning_effort(tiny_models, effort, expected_effort):
    adapter = create_adapter(tiny_models.create_chat_model("gpt-oss", "gpt_oss"), reasoning_effort=effort)
    assert f"Current date: 2024-07-26\nReasoning: {expected_effort}<|end|>" in render_prompt(adapter)
    assert adapter.identity["template_effort"] == expected_effort


@pytest.fixture(scope="module")
def r1_model(tiny_models):
    """A model whose chat template ends with an opening <think> tag."""
    return tiny_models.create_scripted_model("r1", "<think>kin</think>rude<end>")


def test_generated_text_includes_opening_marker_from_template(r1_model):
    assert classify_short_conversation(r1_model).text == "<think>kin</think>rude"


def test_open_reasoning_block_is_closed_for_constrained_decoding(r1_model):
    assert classify_short_conversation(r1_model, "constrained", ("kin", "rude")).text == "rude"


def test_open_reasoning_block_is_closed_for_scoring(r1_model):
    response = classify_short_conversation(r1_model, "score", ("kin", "rude"))
    assert response.probabilities == pytest.approx([0, 1], abs=1e-3)


@pytest.mark.parametrize(("effort", "expected_suffix"), [(None, "</think>\n\n"), ("high", "assistant\n")])
def test_reasoning_is_enabled_only_on_request(tiny_models, effort, expected_suffix):
    adapter = create_adapter(tiny_models.create_chat_model("qwen3"), reasoning_effort=effort)
    assert render_prompt(adapter).endswith(expected_suffix)


@pytest.mark.parametrize(
    ("family", "decode", "effort", "expected_message"),
    [
        ("qwen3", "score", "high", "before .* has reasoned"),
        ("r1", "constrained", "low", "before .* has reasoned"),
        ("gpt-oss", "generate", "minimal", "low, medium or high"),
        ("high-effort-only", "generate", "low", "only high"),
    ],
)
def test_unsupported_effort_is_rejected_before_loading(tiny_models, family, decode, effort, expected_message):
    adapter = create_adapter(tiny_models.create_chat_model(family), decode, reasoning_effort=effort)
    with pytest.raises(UnsupportedSettingError, match=expected_message) as error:
        _ = adapter.identity
    assert error.value.setting == "reasoning_effort"
    assert adapter.engine is None


def test_constrained_decoding_aborts_if_model_starts_reasoning(tiny_models):
    model = tiny_models.create_scripted_model("implicit-reasoning", "\n<think>?</think>rude<end>")
    with pytest.raises(RunAbortedError, match="starts to reason"):
        classify_short_conversation(model, "constrained")


@pytest.mark.parametrize(
    ("family", "architecture", "settings", "expected_extra_keys"),
    [
        ("plain", "llama", {"dtype": "bfloat16"}, set()),
        ("plain", "llama", {"decode": "constrained", "reasoning_effort": "high"}, set()),
        ("qwen3", "llama", {"reasoning_effort": "high"}, set()),
        ("qwen3", "llama", {"decode": "constrained"}, set()),
        ("plain", "qwen2", {}, set()),
        ("plain", "qwen2", {"dtype": "bfloat16"}, {"attention_scores"}),
        ("plain", "llama", {"decode": "score"}, {"probabilities"}),
        ("gemma", "llama", {}, {"turn_end"}),
        ("r1", "llama", {}, {"reasoning"}),
        ("r1", "llama", {"decode": "constrained"}, {"prompt_ending"}),
        ("gpt-oss", "gpt_oss", {}, {"reasoning", "template_effort"}),
    ],
)
def test_identity_has_extra_keys_only_if_responses_differ(
    tiny_models, family, architecture, settings, expected_extra_keys
):
    adapter = create_adapter(tiny_models.create_chat_model(family, architecture), **settings)
    base_identity = {
        "provider": "transformers",
        "revision": adapter.model_reference.revision,
        "dtype": settings.get("dtype", "float32"),
        "temperature": 0.0,
        "greedy": True,
        "max_tokens": None,
        "reasoning_effort": settings.get("reasoning_effort"),
    }
    assert base_identity.items() <= adapter.identity.items()
    assert adapter.identity.keys() - base_identity.keys() == expected_extra_keys
