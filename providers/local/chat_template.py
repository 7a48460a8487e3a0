"""A local model's chat format: the conversion of messages to tokens, and of tokens to response text."""

import re
from collections.abc import Sequence
from datetime import datetime
from itertools import groupby

from harness.core.errors import summarize_error
from harness.core.model_reference import ModelReference
from harness.core.protocols import JsonDict, Message, ModelConfig, UnsupportedSettingError

from .label_trie import LabelTokenIds
from .reasoning import (
    CHANNEL_EFFORTS,
    CHANNEL_TOKEN,
    REASONING_START_TOKENS,
    build_answer_prefill,
    find_unclosed_reasoning,
    has_closed_reasoning,
    has_reasoning_markers,
    is_reasoning_marker,
)
from .tokenizer import load_declared_stop_tokens, load_tokenizer

# The templates of Llama and gpt-oss would otherwise put the current date in every prompt.
_FIXED_DATE = datetime(2024, 7, 26)
# Rendering these placeholders shows which text a template adds around a turn.
_PLACEHOLDER_USER_MESSAGE: Message = {"role": "user", "content": "QUESTION"}
_PLACEHOLDER_ASSISTANT_MESSAGE: Message = {"role": "assistant", "content": "REPLY"}


class ChatFormatter:
    """A tokenizer and its chat template, configured for one decoding mode and reasoning effort."""

    def __init__(self, model: ModelReference, settings: ModelConfig) -> None:
        self.tokenizer, self._has_custom_tokenizer = load_tokenizer(model)
        self._settings = settings
        self._label_variants: dict[tuple[str, ...], list[LabelTokenIds]] = {}
        self._template = ""  # empty for a base model
        if self.tokenizer.chat_template:
            self._template = _build_fixed_date_macro() + self.tokenizer.get_chat_template()
        self._has_channels = CHANNEL_TOKEN in self._template
        self._is_reasoning_requested = settings.reasoning_effort not in (None, "none")
        self._template_variables = self._build_template_variables(model.name)

        added_tokens = self.tokenizer.added_tokens_decoder
        special_tokens = {
            token_id: token.content for token_id, token in added_tokens.items() if token.special
        }
        self._special_token_pattern = re.compile("|".join(map(re.escape, special_tokens.values())) or "(?!)")
        self._marker_tokens = {
            token_id: text
            for token_id, text in special_tokens.items()
            if is_reasoning_marker(text, self._has_channels)
        }
        self.reasoning_tokens = [
            token_id for token_id, token in added_tokens.items() if token.content in REASONING_START_TOKENS
        ]

        self._prompt_suffix = self._render_prompt_suffix()
        self._answer_prefill = ""
        if settings.decode != "generate" or settings.reasoning_effort == "none":
            self._answer_prefill = build_answer_prefill(self._prompt_suffix, self._has_channels)
            self._prompt_suffix += self._answer_prefill
        self._unclosed_reasoning = find_unclosed_reasoning(self._prompt_suffix)
        if settings.decode != "generate" and self._is_reasoning_requested and self._supports_reasoning:
            raise UnsupportedSettingError(
                "reasoning_effort",
                f"--decode {settings.decode} reads the label before {model.name} has reasoned",
                "Remove --reasoning-effort, or use --decode generate without --calibrate",
            )

        self._declared_stop_tokens = load_declared_stop_tokens(model, self.tokenizer)
        self.end_of_turn_token = self._find_end_of_turn_token(special_tokens)
        self.stop_tokens = set(self._declared_stop_tokens)
        if self._template:
            self.stop_tokens.add(self.end_of_turn_token)

    @property
    def identity(self) -> JsonDict:
        """The cache key fields that distinguish this format from a plain chat format. Usually empty."""
        identity: JsonDict = {}
        if self._is_effort_in_prompt():
            identity["template_effort"] = self._template_variables["reasoning_effort"]
        if self._answer_prefill:
            identity["prompt_ending"] = self._answer_prefill
        if self._settings.decode == "generate" and self._has_nonstandard_reasoning_markers():
            identity["reasoning"] = "marked"
        if self._settings.decode == "constrained" and self._supports_reasoning and self._allows_reasoning:
            identity["reasoning"] = "refused"
        if self.stop_tokens != self._declared_stop_tokens:
            identity["turn_end"] = self.tokenizer.convert_ids_to_tokens(self.end_of_turn_token)
        if self._has_custom_tokenizer:
            identity["tokenizer"] = "tekken"
        return identity

    @property
    def needs_reasoning_budget(self) -> bool:
        """Whether the default output limit must allow for reasoning tokens."""
        if self._is_reasoning_requested:
            return True
        # With --decode score, text is generated only if the response does not start with a label, so
        # reasoning tokens in the vocabulary are sufficient evidence.
        may_reason_when_scoring = self._settings.decode == "score" and bool(self.reasoning_tokens)
        return self._allows_reasoning and (self._supports_reasoning or may_reason_when_scoring)

    def encode(self, conversations: Sequence[Sequence[Message]]) -> list[list[int]]:
        """Return the prompt token ids of each conversation."""
        texts = [self._render_prompt(messages) for messages in conversations]
        # A chat template includes the BOS token, so the tokenizer must not add a second one.
        encoded = self.tokenizer(texts, add_special_tokens=not self._template, return_attention_mask=False)
        return list(encoded["input_ids"])

    def tokenize_labels(self, labels: Sequence[str]) -> LabelTokenIds:
        """Return the token ids of each label as a complete response, including the end-of-turn token."""
        return self._tokenize_responses(labels, prefix="" if self._template else " ")

    def tokenize_label_variants(self, labels: tuple[str, ...]) -> list[LabelTokenIds]:
        """Return the token ids of `labels` in each letter case, with and without a leading space.

        A variant in which two labels have the same tokens is omitted.
        """
        if labels not in self._label_variants:
            casings = [labels]
            for change_case in (str.lower, str.capitalize, str.title, str.upper):
                casings.append(tuple(map(change_case, labels)))
            variants = dict.fromkeys(
                self._tokenize_responses(casing, prefix) for casing in casings for prefix in ("", " ")
            )
            self._label_variants[labels] = [
                variant for variant in variants if len(set(variant)) == len(labels)
            ]
        return self._label_variants[labels]

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of a response, with its reasoning markers but no other special tokens.

        If the prompt opened a reasoning block, the text starts with that block's opening marker.
        """
        text = self._unclosed_reasoning.opening if self._unclosed_reasoning else ""
        for is_marker, segment in groupby(tokens, lambda token: token in self._marker_tokens):
            if is_marker:
                text += "".join(self._marker_tokens[token] for token in segment)
            else:
                text += self.tokenizer.decode(list(segment), skip_special_tokens=True)
        return text

    @property
    def _supports_reasoning(self) -> bool:
        """Whether the chat template mentions reasoning."""
        if self._has_channels or has_reasoning_markers(self._template):
            return True
        return "enable_thinking" in self._template or "reasoning_effort" in self._template

    @property
    def _allows_reasoning(self) -> bool:
        """Whether nothing in the prompt prevents the model from reasoning."""
        if self._unclosed_reasoning:
            return True
        if has_closed_reasoning(self._prompt_suffix):
            return False
        return self._is_reasoning_requested or "enable_thinking" not in self._template

    def _has_nonstandard_reasoning_markers(self) -> bool:
        """Return whether the model may reason other than between <think> tags that it generates as text."""
        if not self._allows_reasoning:
            return False
        if self._unclosed_reasoning or self._marker_tokens:
            return True
        if (
            self._is_reasoning_requested
            or "<think>" in self._template
            or "reasoning_effort" in self._template
        ):
            return False
        return self._supports_reasoning

    def _build_template_variables(self, model_name: str) -> JsonDict:
        """Return the chat template's variables. Raise UnsupportedSettingError if it rejects the effort."""
        effort = self._settings.reasoning_effort
        if self._has_channels:
            if not self._is_reasoning_requested:
                effort = CHANNEL_EFFORTS[0]
            if effort not in CHANNEL_EFFORTS:
                reason = f"{model_name} does not support --reasoning-effort {effort}"
                raise UnsupportedSettingError("reasoning_effort", reason, "Use none, low, medium or high")
        variables: JsonDict = {
            "date_string": _FIXED_DATE.strftime("%d %b %Y"),
            "enable_thinking": self._is_reasoning_requested,
        }
        if not (effort and self._template):
            return variables
        # An error that is unrelated to the effort is raised here, so that it is not attributed to it below.
        self._apply_template([_PLACEHOLDER_USER_MESSAGE], variables)
        variables["reasoning_effort"] = effort
        try:
            self._apply_template([_PLACEHOLDER_USER_MESSAGE], variables)
        except ValueError as error:
            reason = f"{model_name} does not support --reasoning-effort {effort} ({summarize_error(error)})"
            hint = "Choose another value, or remove --reasoning-effort"
            raise UnsupportedSettingError("reasoning_effort", reason, hint) from None
        return variables

    def _is_effort_in_prompt(self) -> bool:
        """Return whether the variable `reasoning_effort` changes the rendered prompt."""
        variables, messages = self._template_variables, [_PLACEHOLDER_USER_MESSAGE]
        if "reasoning_effort" not in variables:
            return False
        other_variables = {name: value for name, value in variables.items() if name != "reasoning_effort"}
        return self._apply_template(messages, variables) != self._apply_template(messages, other_variables)

    def _render_prompt_suffix(self) -> str:
        """Return the text that the template adds after the content of the last message."""
        if not self._template:
            return ""
        prompt = self._apply_template([_PLACEHOLDER_USER_MESSAGE], self._template_variables)
        return prompt.rpartition(_PLACEHOLDER_USER_MESSAGE["content"])[2]

    def _find_end_of_turn_token(self, special_tokens: dict[int, str]) -> int:
        """Return the token that follows an assistant message. It can differ from EOS, as in Gemma."""
        if not self._template:
            return self._tokenize_text("\n")[-1]
        messages = [_PLACEHOLDER_USER_MESSAGE, _PLACEHOLDER_ASSISTANT_MESSAGE]
        conversation = self._apply_template(messages, self._template_variables, add_generation_prompt=False)
        suffix = conversation.rpartition(_PLACEHOLDER_ASSISTANT_MESSAGE["content"])[2]
        suffix_tokens = self._tokenize_text(suffix.lstrip())
        # The <|end|> of gpt-oss also closes the reasoning channel, so it must not be a stop token.
        if (
            suffix_tokens
            and suffix_tokens[0] in special_tokens
            and suffix_tokens[0] not in self._marker_tokens
        ):
            return suffix_tokens[0]
        return int(self.tokenizer.eos_token_id)

    def _render_prompt(self, messages: Sequence[Message]) -> str:
        escaped_messages: list[Message] = [
            {"role": message["role"], "content": self._escape_special_tokens(message["content"])}
            for message in messages
        ]
        if not self._template:
            return "".join(map(_format_base_model_message, escaped_messages))
        return self._apply_template(escaped_messages, self._template_variables) + self._answer_prefill

    def _escape_special_tokens(self, text: str) -> str:
        """Insert a zero-width space into each special token in `text`, so that data cannot end a turn."""
        return self._special_token_pattern.sub(lambda match: f"{match[0][0]}\u200b{match[0][1:]}", text)

    def _apply_template(
        self, messages: Sequence[Message], variables: JsonDict, add_generation_prompt: bool = True
    ) -> str:
        from jinja2 import TemplateError

        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **variables,
            )
            return str(text)
        except TemplateError as error:
            if messages[0]["role"] != "system":
                raise ValueError(f"the chat template raised an error: {error}") from None
        # Some templates reject the system role, so the system message is merged into the first user message.
        merged: Message = {"role": "user", "content": f"{messages[0]['content']}\n\n{messages[1]['content']}"}
        return self._apply_template([merged, *messages[2:]], variables, add_generation_prompt)

    def _tokenize_responses(self, texts: Sequence[str], prefix: str) -> LabelTokenIds:
        return tuple((*self._tokenize_text(prefix + text), self.end_of_turn_token) for text in texts)

    def _tokenize_text(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))


def _build_fixed_date_macro() -> str:
    """Return a Jinja macro that overrides `strftime_now` with `_FIXED_DATE`.

    A Python function cannot be passed as a template variable, since transformers converts it to a string.
    """
    replacements = {f"%{code}": _FIXED_DATE.strftime(f"%{code}") for code in "aAbBdHIjmMpSyY"}
    replacements |= {"%-d": str(_FIXED_DATE.day), "%-m": str(_FIXED_DATE.month)}
    filters = "".join(f" | replace('{code}', '{value}')" for code, value in replacements.items())
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


def _format_base_model_message(message: Message) -> str:
    """Return `message` as plain text, for a model that has no chat template."""
    content = message["content"].removesuffix("\nLabel:")
    if message["role"] == "user":
        return f"{content}\nLabel:"
    if message["role"] == "assistant":
        return f" {content}\n\n"
    return f"{content}\n\n"
