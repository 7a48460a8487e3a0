"""Loading of a local model's tokenizer, chat template and stop tokens."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from harness.core.errors import InputError
from harness.core.files import read_json
from harness.core.model_reference import ModelReference

_MISTRAL_MODEL_TYPES = (
    "ministral",
    "ministral3",
    "mistral",
    "mistral3",
    "mistral_large4",
    "mixtral",
    "pixtral",
)


def load_tokenizer(model: ModelReference) -> tuple[Any, bool]:
    """Return the tokenizer, and whether it encodes prompts differently from the default `AutoTokenizer`."""
    from transformers import AutoTokenizer

    tekken_path = _find_tekken_file(model)
    if tekken_path is None:
        return AutoTokenizer.from_pretrained(model.name, revision=model.pinned_revision), False
    # If mistral_common is installed, the default tokenizer class has no chat template. In some Mistral
    # repositories, tokenizer.json splits words differently from tekken.json.
    tokenizer = AutoTokenizer.from_pretrained(
        model.name, revision=model.pinned_revision, mistral_format=False, fix_mistral_regex=True
    )
    differs_from_default = bool(find_spec("mistral_common") or getattr(tokenizer, "fix_mistral_regex", False))
    if tokenizer.eos_token is None:  # tekken.json does not declare the BOS and EOS tokens
        tokenizer.bos_token, tokenizer.eos_token = "<s>", "</s>"
        differs_from_default = True
    if not tokenizer.chat_template and (template := _load_mistral_template(model, tekken_path)):
        tokenizer.chat_template = template
        differs_from_default = True
    return tokenizer, differs_from_default


def load_declared_stop_tokens(model: ModelReference, tokenizer: Any) -> set[int]:
    """Return the EOS token ids in the model's configuration files and tokenizer."""
    from transformers import GenerationConfig

    try:
        eos_tokens = GenerationConfig.from_pretrained(model.name, revision=model.pinned_revision).eos_token_id
    except OSError:  # generation_config.json is optional
        eos_tokens = model.config.get("eos_token_id")
    if not isinstance(eos_tokens, list):
        eos_tokens = [eos_tokens]
    return {token for token in (*eos_tokens, tokenizer.eos_token_id) if token is not None}


def _load_mistral_template(model: ModelReference, tekken_path: Path) -> str | None:
    """Return the chat template of the image processor or of mistral_common, or None for a base model."""
    if template_path := _find_model_file(model, "chat_template.json"):
        return str(read_json(template_path)["chat_template"])
    if "base" in Path(model.name).name.lower():  # only the name distinguishes a base model
        return None
    if not find_spec("mistral_common"):
        raise InputError(
            f"{model.name} has tekken.json but no chat template. Run `pip install mistral-common`, which "
            "generates one. If it is a base model, put it in a directory with 'base' in its name."
        )
    templates = import_module("mistral_common.integrations.chat_templates.chat_templates")
    return str(templates.convert_tokenizer_to_chat_template(tekken_path))


def _find_tekken_file(model: ModelReference) -> Path | None:
    if model.config.get("model_type") not in _MISTRAL_MODEL_TYPES:
        return None
    return _find_model_file(model, "tekken.json")


def _find_model_file(model: ModelReference, file_name: str) -> Path | None:
    """Return the local path of the model's file `file_name`, downloading it if needed, or None."""
    from transformers.utils import cached_file

    try:
        path = cached_file(model.name, file_name, revision=model.pinned_revision)
    except OSError:
        return None
    return Path(path) if path else None
