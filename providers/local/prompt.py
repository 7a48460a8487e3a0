"""The input of a local engine, and its output when it generates text."""

from typing import NamedTuple

from harness.core.protocols import Request

from .label_trie import LabelTokenIds


class TokenizedPrompt(NamedTuple):
    request: Request
    tokens: list[int]
    max_new_tokens: int
    label_token_ids: LabelTokenIds  # of `request.labels`


PromptGroup = list[TokenizedPrompt]  # prompts with the same labels and the same `label_token_ids`


class GenerationOutput(NamedTuple):
    tokens: list[int]
    has_stop_token: bool  # False if generation reached `max_new_tokens`
