"""The adapter for Anthropic's Messages API and Message Batches API."""

import re
from collections.abc import Container, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from harness.core.protocols import (
    Answer,
    BatchStatus,
    FinishReason,
    JsonDict,
    ModelConfig,
    Request,
    RequestRejectedError,
    RetryableError,
    RetryPolicy,
    TokenUsage,
    UnsupportedSettingError,
)
from harness.core.serialization import to_json

from .remote.base import RemoteAdapter
from .remote.payloads import (
    MALFORMED_RESPONSE_ERRORS,
    add_cache_breakpoint,
    attach_images,
    get_default_max_tokens,
    parse_result_lines,
    parse_token_count,
    require_string_field,
)

_BATCHES_PATH = "/v1/messages/batches"
_REASONING_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_MODELS_WITHOUT_DEFAULT_REASONING = re.compile(r"claude-([23]|(haiku|sonnet|opus)-4)")
_MODELS_WITHOUT_EFFORT = re.compile(r"claude-([23]|haiku-4)")
# The first pattern that matches the model's name applies. An unknown model gets the highest minimum, so that
# its cost is not underestimated.
_MIN_CACHED_TOKENS_BY_PATTERN = {r"opus-5|sonnet-5-[5-9](?!\d)": 512, "sonnet": 1024, "": 4096}
_FINISH_REASON_BY_STOP_REASON: dict[str, FinishReason] = {
    "max_tokens": "truncated",
    "refusal": "refusal",
    "model_context_window_exceeded": "too_long",
}
_HTTP_STATUS_BY_ERROR_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
}


class Adapter(RemoteAdapter):
    sdk_name = "anthropic"
    completion_path = "/v1/messages"

    def __init__(self, name: str, settings: ModelConfig, provider: str) -> None:
        super().__init__(name, settings, provider)
        self.is_first_party = name.startswith("claude-")
        if self.is_first_party:
            self.min_cached_tokens = next(
                count for pattern, count in _MIN_CACHED_TOKENS_BY_PATTERN.items() if re.search(pattern, name)
            )
        self.is_reasoning_model = not _MODELS_WITHOUT_DEFAULT_REASONING.match(name)
        effort = self._resolve_reasoning_effort()
        self.parameters = {"max_tokens": settings.max_tokens or get_default_max_tokens(effort)}
        if effort:
            self.parameters["output_config"] = {"effort": effort}
        self.batch_api = AnthropicBatchApi(self)

    def _resolve_reasoning_effort(self) -> str | None:
        """Return the effort to send, or None to omit it. Raise if the model rejects the user's value."""
        effort = self.settings.reasoning_effort
        if effort is None:
            return "low" if self.is_reasoning_model else None
        if effort == "none" and not self.is_reasoning_model:
            return None
        reason = f"{self.name} does not support --reasoning-effort {effort}"
        if _MODELS_WITHOUT_EFFORT.match(self.name):
            raise UnsupportedSettingError("reasoning_effort", reason, "Remove --reasoning-effort")
        if self.is_first_party and effort not in _REASONING_EFFORTS:
            hint = f"Choose from: {', '.join(_REASONING_EFFORTS)}"
            raise UnsupportedSettingError("reasoning_effort", reason, hint)
        return effort

    def connect(self, policy: RetryPolicy) -> None:
        self.address.require_api_key(self.name)
        import anthropic

        self.open_client(anthropic, anthropic.AsyncAnthropic, policy)

    def build_body(self, request: Request) -> JsonDict:
        messages = add_cache_breakpoint(request, {"cache_control": {"type": "ephemeral"}})
        if request.images:
            messages = attach_images(messages, request, _build_image_part)
        body: JsonDict = {"model": self.name, "messages": messages, **self.effective_parameters}
        if messages[0]["role"] == "system":
            body["system"] = messages.pop(0)["content"]
        if self.settings.decode == "constrained":
            output_format = {"type": "json_schema", "schema": request.answer_format.build_json_schema()}
            body["output_config"] = body.get("output_config", {}) | {"format": output_format}
        return body

    def parse_response(self, body: JsonDict) -> Answer:
        stop_reason = body["stop_reason"]
        # Output that failed schema validation is discarded, and so are thinking blocks.
        blocks = [] if stop_reason == "schema_enforcement_failed" else body["content"] or []
        text = "".join(block["text"] for block in blocks if block["type"] == "text")
        finish_reason = _FINISH_REASON_BY_STOP_REASON.get(stop_reason, "stop")
        return Answer(text, finish_reason, _parse_usage(body.get("usage")), model=body.get("model"))

    def find_fallback_for_rejection(self, error_message: str) -> JsonDict | None:
        sent_default_effort = (
            self.settings.reasoning_effort is None and "output_config" in self.effective_parameters
        )
        if sent_default_effort and re.search("effort|output_config", error_message):
            return {"output_config": None}
        return None


class AnthropicBatchApi:
    """A `BatchApi` for the Message Batches API."""

    batch_limits = 100_000, 250_000_000  # requests and bytes

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter

    @property
    def account_fingerprint(self) -> str:
        return self._adapter.address.account_fingerprint

    def encode_batch_request(self, request: Request) -> bytes:
        return to_json({"custom_id": request.key, "params": self._adapter.build_body(request)})

    async def submit_batch(self, lines: Sequence[bytes]) -> str:
        with self._adapter.translate_batch_errors():
            response = await self._adapter.post(_BATCHES_PATH, b'{"requests":[' + b",".join(lines) + b"]}")
            return require_string_field(response.json(), "id")

    async def list_recent_batches(self, since: float, request_count: int) -> list[str]:
        with self._adapter.translate_batch_errors():
            response = await self._adapter.get(_BATCHES_PATH, params={"limit": 100})
            return [
                require_string_field(batch, "id")
                for batch in response.json()["data"]
                if datetime.fromisoformat(batch["created_at"]).timestamp() >= since
                and sum(batch["request_counts"].values()) == request_count
            ]

    async def fetch_batch_status(self, batch_id: str) -> BatchStatus:
        with self._adapter.translate_batch_errors():
            batch = await self._fetch_batch(batch_id)
            has_ended = require_string_field(batch, "processing_status") == "ended"
            return BatchStatus(has_ended, int(batch["request_counts"]["succeeded"]))

    async def fetch_batch_results(self, batch_id: str, keys: Container[str]) -> dict[str, Answer | Exception]:
        with self._adapter.translate_batch_errors():
            batch = await self._fetch_batch(batch_id)
            if not batch["results_url"]:
                raise RequestRejectedError("its results have expired")
            # `results_url` is not followed, so that the API key is sent only to the configured endpoint.
            response = await self._adapter.get(
                f"{_BATCHES_PATH}/{batch_id}/results", headers={"Accept": "application/binary"}
            )
        outcomes = {}
        sent_fallbacks = self._adapter.parameter_fallbacks
        for line in parse_result_lines(response.content):
            with suppress(*MALFORMED_RESPONSE_ERRORS):
                key = line["custom_id"]
                if key in keys:
                    outcomes[key] = self._classify_result(line["result"], sent_fallbacks)
        return outcomes

    async def _fetch_batch(self, batch_id: str) -> JsonDict:
        response = await self._adapter.get(f"{_BATCHES_PATH}/{batch_id}")
        batch: JsonDict = response.json()
        return batch

    def _classify_result(self, result: JsonDict, sent_fallbacks: JsonDict) -> Answer | Exception:
        if result["type"] == "succeeded":
            return self._adapter.classify_response(200, result["message"], sent_fallbacks)
        if result["type"] == "errored":
            status = _HTTP_STATUS_BY_ERROR_TYPE.get(result["error"]["error"]["type"], 500)
            return self._adapter.classify_response(status, result["error"], sent_fallbacks)
        return RetryableError("the batch ended before this request was processed")


def _build_image_part(jpeg_base64: str) -> JsonDict:
    return {"type": "image", "source": {"type": "base64", "media_type": "image/jpeg", "data": jpeg_base64}}


def _parse_usage(usage: Any) -> TokenUsage | None:
    """Return the token counts, or None if `usage` is malformed, which does not justify a billed retry."""
    try:
        uncached_tokens = parse_token_count(usage["input_tokens"])
        cache_read_tokens = parse_token_count(usage.get("cache_read_input_tokens"))
        cache_write_tokens = parse_token_count(usage.get("cache_creation_input_tokens"))
        output_details = usage.get("output_tokens_details") or {}
        return TokenUsage(
            input=uncached_tokens + cache_read_tokens + cache_write_tokens,
            output=parse_token_count(usage["output_tokens"]),
            cache_read=cache_read_tokens,
            cache_write=cache_write_tokens,
            reasoning=parse_token_count(output_details.get("thinking_tokens")),
        )
    except MALFORMED_RESPONSE_ERRORS:
        return None
