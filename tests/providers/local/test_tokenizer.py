import base64
import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from harness.core.errors import InputError
from tests.providers.local_models import classify_short_conversation, create_adapter, render_prompt


def create_tekken_model(tiny_models, name):
    """Return the directory of a Mistral model whose only tokenizer file is a byte-level tekken.json."""
    directory = Path(tiny_models.create_decoder("mistral3", chat_template=None, name=name))
    for file in directory.glob("tokenizer*"):
        file.unlink()
    special_tokens = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>", "[TOOL_CALLS]", "[TOOL_CONTENT]"]
    for tag in ("AVAILABLE_TOOLS", "TOOL_RESULTS", "SYSTEM_PROMPT"):
        special_tokens += [f"[{tag}]", f"[/{tag}]"]
    special_tokens += ["[PREFIX]", "[MIDDLE]", "[SUFFIX]"]
    tekken = {
        "config": {
            "pattern": r"\S+|\s+",
            "num_vocab_tokens": 256,
            "default_vocab_size": 256 + len(special_tokens),
            "default_num_special_tokens": len(special_tokens),
            "version": "v7",
        },
        "vocab": [
            {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
            for byte in range(256)
        ],
        "special_tokens": [
            {"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(special_tokens)
        ],
    }
    (directory / "tekken.json").write_text(json.dumps(tekken))
    return str(directory)


def test_tekken_model_uses_processor_chat_template(tiny_models):
    model = create_tekken_model(tiny_models, "tekken")
    template = "{{ bos_token }}{% for m in messages %}[INST]{{ m.content }}[/INST]{% endfor %}"
    Path(model, "chat_template.json").write_text(json.dumps({"chat_template": template}))
    adapter = create_adapter(model)
    assert render_prompt(adapter) == "<s>[INST]you fool[/INST]"
    assert adapter.identity["tokenizer"] == "tekken"
    assert classify_short_conversation(model, "constrained").text in ("kind", "rude")


def test_tekken_model_without_template_requires_mistral_common(tiny_models):
    adapter = create_adapter(create_tekken_model(tiny_models, "tekken-chat"))
    if find_spec("mistral_common"):
        assert render_prompt(adapter) == "<s>[INST]you fool[/INST]"
    else:
        with pytest.raises(InputError, match="pip install mistral-common"):
            render_prompt(adapter)


def test_tekken_model_named_base_uses_plain_prompt(tiny_models):
    adapter = create_adapter(create_tekken_model(tiny_models, "tekken-Base"))
    assert render_prompt(adapter).endswith("you fool\nLabel:")
