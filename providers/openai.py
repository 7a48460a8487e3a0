"""The adapter for OpenAI's Chat Completions API and for servers that are compatible with it."""

import math
import re
from collections.abc import Sequence
from typing import Any

from harness.core.endpoints import ENDPOINTS
from harness.core.protocols import (
    Answer,
    FinishReason,
    JsonDict,
    ModelConfig,
    Request,
    RequestRejectedError,
    RetryPolicy,
    TokenLogprobs,
    TokenUsage,
)

from .remote.base import RemoteAdapter
from .remote.openai_batch import OpenAiBatchApi
from .remote.openai_profiles import OpenAiModelProfile
from .remote.parameter_fallback import find_parameter_fallback
from .remote.payloads import MALFORMED_RESPONSE_ERRORS, add_cache_breakpoint, attach_images, parse_token_count

_FILTERED_PATTERN = re.compile(
    r"filter|safety|prohibited|block|recitation|sensitive|guardrail|spii", re.IGNORECASE
)
_TRUNCATED_PATTERN = re.compile(r"length|max_(output_)?tokens", re.IGNORECASE)
_REASONING_TAG_PATTERN = re.compile(r"\s*[<\[◁][|\w:]*(think|thought|reason|channel|analysis)", re.IGNORECASE)
# Top log-probabilities are kept for this many tokens at each end of a response, since a label is not stated
# in the middle of long reasoning.
_LOGPROBS_WINDOW_TOKENS = 48


class Adapter(RemoteAdapter):
    sdk_name = "openai"
    completion_path = "/chat/completions"

    def __init__(self, name: str, settings: ModelConfig, provider: str) -> None:
        super().__init__(name, settings, provider)
        profile = OpenAiModelProfile(name, settings)
        self.parameters = profile.build_parameters()
        self.parameter_fallbacks = profile.get_known_fallbacks()
        self.likely_unsupported_settings = profile.find_likely_unsupported_settings()
        self.is_first_party = profile.is_first_party
        self.is_reasoning_model = profile.is_reasoning_model
        self.reserves_max_tokens = profile.is_first_party or provider == "azure"
        self.min_cached_tokens = profile.min_cached_tokens
        self._has_cache_write_fee = profile.has_cache_write_fee
        if "batch" in ENDPOINTS[provider].capabilities.settings:
            self.batch_api = OpenAiBatchApi(self)

    def connect(self, policy: RetryPolicy) -> None:
        self.address.require_api_key(self.name)
        import openai

        self.open_client(openai, openai.AsyncOpenAI, policy)

    def remove_account_settings(self) -> None:
        super().remove_account_settings()
        self.client.organization = self.client.project = self.client.admin_api_key = None

    def build_body(self, request: Request) -> JsonDict:
        body: JsonDict = {"model": self.name, "messages": request.messages, **self.parameters}
        if self.is_first_party:
            body["seed"] = request.seed
            if request.prefix:
                body["prompt_cache_key"] = request.prefix.digest
        if self._has_cache_write_fee and "prompt_cache_options" not in self.parameter_fallbacks:
            # By default, the API writes every whole prompt to its cache, and bills each write.
            body["prompt_cache_options"] = {"mode": "explicit"}
            breakpoint_fields = {"prompt_cache_breakpoint": {"mode": "explicit"}}
            body["messages"] = add_cache_breakpoint(request, breakpoint_fields)
        if request.images:
            body["messages"] = attach_images(body["messages"], request, _build_image_part)
        if self.settings.decode == "constrained":
            json_schema = {
                "name": "classification",
                "strict": True,
                "schema": request.answer_format.build_json_schema(),
            }
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
        body = self.apply_fallbacks(body)
        if self._uses_default_scoring_limit:
            checklist_tokens = request.answer_format.count_checklist_tokens()
            for name in body.keys() & {"max_tokens", "max_completion_tokens"}:
                body[name] += checklist_tokens
        return body

    def parse_response(self, body: JsonDict) -> Answer:
        usage, model = _parse_usage(body.get("usage")), body.get("model")
        choices = body["choices"]
        choice = choices[0] if choices else {}
        message, raw_finish_reason = choice.get("message"), str(choice.get("finish_reason"))
        if raw_finish_reason in ("error", "abort"):
            raise ValueError(raw_finish_reason)
        finish_reason = _parse_finish_reason(raw_finish_reason)
        if message is None and finish_reason == "stop":
            reason = f"the response has no message (finish_reason {raw_finish_reason})"
            billed_response = Answer("", "rejected", usage, model=model) if usage else None
            raise RequestRejectedError(self.address.redact_secrets(reason), billed_response=billed_response)
        text = _extract_text(message or {})
        if message and message.get("refusal"):
            finish_reason = "refusal"
        tokens = _parse_logprobs(choice.get("logprobs")) if self.settings.decode == "score" else None
        return Answer(text, finish_reason, usage, model=model, tokens=tokens)

    def find_fallback_for_rejection(self, error_message: str) -> JsonDict | None:
        return find_parameter_fallback(
            error_message, self.effective_parameters, self.parameter_fallbacks, self.settings
        )

    def find_fallback_for_response(self, body: JsonDict) -> JsonDict | None:
        """Return fallbacks that remove the default limit for scoring, if it truncated the reasoning."""
        if not self._uses_default_scoring_limit:
            return None
        choice = body["choices"][0]
        if _parse_finish_reason(str(choice.get("finish_reason"))) != "truncated":
            return None
        text = _extract_text(choice.get("message") or {})
        if text.strip() and not _REASONING_TAG_PATTERN.match(text):
            return None
        return {name: None for name in self.parameters | self.parameter_fallbacks if name.startswith("max_")}

    @property
    def _uses_default_scoring_limit(self) -> bool:
        return self.settings.decode == "score" and self.settings.max_tokens is None


def _build_image_part(jpeg_base64: str) -> JsonDict:
    return {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{jpeg_base64}"}}


def _parse_finish_reason(raw_finish_reason: str) -> FinishReason:
    if raw_finish_reason == "stop":
        return "stop"
    if _FILTERED_PATTERN.search(raw_finish_reason):
        return "filtered"
    return "truncated" if _TRUNCATED_PATTERN.search(raw_finish_reason) else "stop"


def _extract_text(message: JsonDict) -> str:
    text = message.get("refusal") or message.get("content") or ""
    if isinstance(text, list):
        text = "".join(part["text"] for part in text if part["type"] == "text")
    if not isinstance(text, str):
        raise TypeError(text)
    return text


def _parse_usage(usage: Any) -> TokenUsage | None:
    """Return the token counts, or None if `usage` is malformed, which does not justify a billed retry."""
    try:
        input_details = usage.get("prompt_tokens_details") or {}
        output_details = usage.get("completion_tokens_details") or {}
        input_tokens = parse_token_count(int(usage["prompt_tokens"]))
        output_tokens = parse_token_count(usage.get("completion_tokens"))
        # Some servers bill reasoning tokens as output, but include them only in `total_tokens`.
        unlisted_tokens = max(0, parse_token_count(usage.get("total_tokens")) - input_tokens - output_tokens)
        return TokenUsage(
            input=input_tokens,
            output=output_tokens + unlisted_tokens,
            cache_read=parse_token_count(input_details.get("cached_tokens")),
            cache_write=parse_token_count(input_details.get("cache_write_tokens")),
            reasoning=parse_token_count(output_details.get("reasoning_tokens")) or unlisted_tokens,
        )
    except MALFORMED_RESPONSE_ERRORS:
        return None


def _parse_logprobs(logprobs: Any) -> Sequence[TokenLogprobs] | None:
    """Return each output token with its top log-probabilities, or None if `logprobs` is empty or malformed.

    The log-probabilities are kept only near the ends of the response, and at each yes or no of a checklist.
    """
    try:
        entries = logprobs["content"]
        tokens = []
        for position, entry in enumerate(entries):
            text = _decode_token(entry)
            top_logprobs = []
            is_in_window = min(position, len(entries) - 1 - position) < _LOGPROBS_WINDOW_TOKENS
            if is_in_window or text.strip().lower() in ("yes", "no"):
                top_logprobs = [*map(_parse_logprob_entry, entry.get("top_logprobs") or ())]
                if text not in dict(top_logprobs):
                    top_logprobs.append(_parse_logprob_entry(entry))
            tokens.append(TokenLogprobs(text, top_logprobs))
        return tokens or None
    except MALFORMED_RESPONSE_ERRORS:
        return None


def _parse_logprob_entry(entry: JsonDict) -> tuple[str, float]:
    """Return the token's text and its log-probability, clamped to [-100, 0] and rounded to 6 decimals."""
    logprob = float(entry["logprob"])
    if math.isnan(logprob) or logprob > 0.01:
        raise ValueError(logprob)
    return _decode_token(entry), max(-100.0, round(min(logprob, 0.0), 6))


def _decode_token(entry: JsonDict) -> str:
    """Return a token's text, with the bytes of a partial UTF-8 character escaped as surrogates.

    Partial characters are common in Ge'ez script, and only the `bytes` field identifies them.
    """
    if entry.get("bytes"):
        return bytes(list(entry["bytes"])).decode(errors="surrogateescape")
    return str(entry["token"])
