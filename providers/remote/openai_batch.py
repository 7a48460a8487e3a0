"""The client of OpenAI's Batch API."""

from collections.abc import Container, Sequence
from contextlib import suppress

from harness.core.protocols import Answer, BatchStatus, JsonDict, Request, RequestRejectedError
from harness.core.serialization import hash_json, to_json

from .base import RemoteAdapter
from .payloads import MALFORMED_RESPONSE_ERRORS, parse_result_lines, require_string_field

_COMPLETION_URL = "/v1/chat/completions"


class OpenAiBatchApi:
    """A `BatchApi` that uploads requests as a JSONL file and downloads the result files."""

    batch_limits = 50_000, 190_000_000  # requests and bytes

    def __init__(self, adapter: RemoteAdapter) -> None:
        self._adapter = adapter

    @property
    def account_fingerprint(self) -> str:
        return self._adapter.address.account_fingerprint

    @property
    def _model_fingerprint(self) -> str:
        return hash_json([self._adapter.name, self._adapter.identity])[:16]

    def encode_batch_request(self, request: Request) -> bytes:
        body = self._adapter.build_body(request)
        return to_json({"custom_id": request.key, "method": "POST", "url": _COMPLETION_URL, "body": body})

    async def submit_batch(self, lines: Sequence[bytes]) -> str:
        with self._adapter.translate_batch_errors():
            content = b"\n".join(lines) + b"\n"
            file = await self._adapter.client.files.create(file=("requests.jsonl", content), purpose="batch")
            body = {
                "input_file_id": require_string_field(vars(file), "id"),
                "endpoint": _COMPLETION_URL,
                "completion_window": "24h",
                "metadata": {"harness_requests": str(len(lines)), "harness_model": self._model_fingerprint},
            }
            response = await self._adapter.post("/batches", to_json(body))
            return require_string_field(response.json(), "id")

    async def list_recent_batches(self, since: float, request_count: int) -> list[str]:
        batch_ids = []
        with self._adapter.translate_batch_errors():
            response = await self._adapter.get("/batches", params={"limit": 100})
            for batch in response.json()["data"]:
                metadata = batch.get("metadata") or {}
                is_candidate = (
                    metadata.get("harness_requests") == str(request_count) and batch["created_at"] >= since
                )
                if is_candidate and metadata.get("harness_model") in (self._model_fingerprint, None):
                    batch_ids.append(require_string_field(batch, "id"))
        return batch_ids

    async def fetch_batch_status(self, batch_id: str) -> BatchStatus:
        with self._adapter.translate_batch_errors():
            batch = await self._fetch_batch(batch_id)
            status = batch["status"]
            errors = (batch.get("errors") or {}).get("data") or []
            reason = "; ".join(str(error.get("message")) for error in errors[:2]) or "no reason was given"
            return BatchStatus(
                has_ended=status in ("completed", "failed", "expired", "cancelled"),
                succeeded_count=int((batch.get("request_counts") or {}).get("completed") or 0),
                failure_reason=self._adapter.address.redact_secrets(reason) if status == "failed" else "",
                exceeds_queue_limit=any(error.get("code") == "token_limit_exceeded" for error in errors),
            )

    async def fetch_batch_results(self, batch_id: str, keys: Container[str]) -> dict[str, Answer | Exception]:
        with self._adapter.translate_batch_errors():
            batch = await self._fetch_batch(batch_id)
        lines = await self._download_result_file(batch.get("output_file_id"))
        with suppress(RequestRejectedError):  # failed requests are resent even without the error file
            lines += await self._download_result_file(batch.get("error_file_id"))
        outcomes = {}
        sent_fallbacks = self._adapter.parameter_fallbacks
        for line in lines:
            with suppress(*MALFORMED_RESPONSE_ERRORS):
                key = line["custom_id"]
                if key in keys:
                    response = line.get("response") or {"status_code": 408, "body": line}
                    status, body = int(response["status_code"]), response["body"]
                    outcomes[key] = self._adapter.classify_response(status, body, sent_fallbacks)
        return outcomes

    async def _fetch_batch(self, batch_id: str) -> JsonDict:
        """Return the batch object, whose `status` is a non-empty string."""
        response = await self._adapter.get(f"/batches/{batch_id}")
        batch: JsonDict = response.json()
        require_string_field(batch, "status")
        return batch

    async def _download_result_file(self, file_id: str | None) -> list[JsonDict]:
        if not file_id:
            return []
        with self._adapter.translate_batch_errors():
            response = await self._adapter.client.files.content(file_id)
            return parse_result_lines(response.content)
