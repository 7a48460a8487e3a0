"""The mock batch APIs of OpenAI and Anthropic. The response objects are built with the SDKs' own types."""

import json
import re
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from aiohttp import web

from tests.loopback.responses import ReceivedRequest, build_response_body


@dataclass
class StoredBatch:
    id: str
    calls: dict  # each ReceivedRequest, by custom id
    metadata: dict | None = None
    created: float = field(default_factory=time.time)
    responses: dict | None = None  # by custom id, without the expired requests; None until the batch ends
    exceeds_queue_limit: bool = False
    authorization: str | None = None  # If set, the batch is visible only with this Authorization header.

    @property
    def has_ended(self):
        return self.responses is not None

    @property
    def finished_count(self):
        return len(self.responses or ())


class BatchRoutes:
    """A batch ends when its status is first requested, unless `is_paused` is set."""

    def __init__(self, server):
        self.server = server
        self.stored = {}  # each StoredBatch, by id
        self.files = {}  # the lines of each uploaded file, by id
        self.is_paused = False
        self.expire_after = None  # The next batch expires after this many requests.
        self.should_drop_next_id = False  # The next batch is created, but the connection is dropped.
        self.queue_limit = None  # A batch with more requests fails.
        self.archived_ids = set()  # of the batches whose results have been deleted

    def build_routes(self):
        return [
            web.post("/v1/files", self.upload_file),
            web.get("/v1/files/{id}/content", self.get_openai_results),
            web.post("/v1/batches", self.create_batch),
            web.get("/v1/batches", self.list_batches),
            web.get("/v1/batches/{id}", self.get_batch),
            web.post("/v1/messages/batches", self.create_batch),
            web.get("/v1/messages/batches", self.list_batches),
            web.get("/v1/messages/batches/{id}", self.get_batch),
            web.get("/v1/messages/batches/{id}/results", self.get_anthropic_results),
        ]

    @property
    def sizes(self):
        return [len(batch.calls) for batch in self.stored.values()]

    async def upload_file(self, request):
        from openai.types import FileObject

        form = await request.post()
        file_id = f"file-{len(self.files)}"
        self.files[file_id] = [json.loads(line) for line in form["file"].file]
        file = FileObject(
            id=file_id,
            bytes=1,
            created_at=1,
            filename="x",
            object="file",
            purpose=form["purpose"],
            status="processed",
        )
        return web.json_response(file.to_dict())

    async def create_batch(self, request):
        body = await request.json()
        if "requests" in body:
            calls = {
                line["custom_id"]: ReceivedRequest("anthropic", line["params"]) for line in body["requests"]
            }
        else:
            lines = self.files[body["input_file_id"]]
            assert all((line["method"], line["url"]) == ("POST", body["endpoint"]) for line in lines)
            calls = {line["custom_id"]: ReceivedRequest("openai", line["body"]) for line in lines}
        assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", custom_id) for custom_id in calls)
        batch = StoredBatch(
            f"batch_{len(self.stored)}",
            calls,
            body.get("metadata"),
            exceeds_queue_limit=bool(self.queue_limit and len(calls) > self.queue_limit),
            authorization=request.headers["Authorization"],
        )
        self.stored[batch.id] = batch
        if self.should_drop_next_id:
            self.should_drop_next_id = False
            request.transport.abort()
        return web.json_response(self._serialize_batch(request, batch))

    async def list_batches(self, request):
        batches = [self._serialize_batch(request, batch) for batch in self.stored.values()]
        return web.json_response({"data": batches, "has_more": False})

    async def get_batch(self, request):
        batch = self.stored.get(request.match_info["id"])
        if not batch or batch.authorization not in (None, request.headers["Authorization"]):
            error = {"type": "not_found_error", "message": "No such batch"}
            return web.json_response({"error": error}, status=404)
        if not batch.has_ended and not self.is_paused:
            finished_ids = [] if batch.exceeds_queue_limit else list(batch.calls)[: self.expire_after]
            batch.responses = {
                custom_id: self.server.build_response(batch.calls[custom_id]) for custom_id in finished_ids
            }
            self.expire_after = None
        return web.json_response(self._serialize_batch(request, batch))

    async def get_openai_results(self, request):
        batch_id, _, file_kind = request.match_info["id"].rpartition("-")
        if batch_id in self.archived_ids:
            return web.json_response({"error": {"message": "No such file"}}, status=404)
        batch, lines = self.stored[batch_id], []
        for custom_id, call in reversed(batch.calls.items()):
            response = batch.responses.get(custom_id)
            has_succeeded = bool(response and response.status == 200)
            if has_succeeded != (file_kind == "output"):
                continue
            line = {"id": "r", "custom_id": custom_id, "response": None, "error": None}
            if response:
                line["response"] = {
                    "status_code": response.status,
                    "body": build_response_body(call, response),
                }
            else:
                line["error"] = {"code": "batch_expired", "message": "The window ended."}
            lines.append(json.dumps(line))
        return web.Response(text="\n".join(lines))

    async def get_anthropic_results(self, request):
        from anthropic.types.messages import MessageBatchIndividualResponse

        batch, lines = self.stored[request.match_info["id"]], []
        for custom_id, call in reversed(batch.calls.items()):
            response = batch.responses.get(custom_id)
            if not response:
                result = {"type": "expired"}
            elif response.status == 200:
                result = {"type": "succeeded", "message": build_response_body(call, response)}
            else:
                error = {name: response.body["error"][name] for name in ("type", "message")}
                result = {"type": "errored", "error": {"type": "error", "error": error}}
            line = MessageBatchIndividualResponse(custom_id=custom_id, result=result)
            lines.append(line.to_json(indent=None))
        return web.Response(text="\n".join(lines), content_type="application/x-jsonl")

    def _serialize_batch(self, request, batch):
        if "messages" in request.path:
            return self._serialize_anthropic_batch(batch)
        return _serialize_openai_batch(batch)

    def _serialize_anthropic_batch(self, batch):
        from anthropic.types.messages import MessageBatch

        created_at = datetime.fromtimestamp(batch.created, UTC)
        unfinished_count = len(batch.calls) - batch.finished_count
        has_results = batch.has_ended and batch.id not in self.archived_ids
        return MessageBatch(
            id=batch.id,
            type="message_batch",
            created_at=created_at,
            expires_at=created_at,
            processing_status="ended" if batch.has_ended else "in_progress",
            request_counts={
                "canceled": 0,
                "errored": 0,
                "expired": unfinished_count if batch.has_ended else 0,
                "processing": 0 if batch.has_ended else unfinished_count,
                "succeeded": batch.finished_count,
            },
            results_url=f"{self.server.url}/v1/messages/batches/{batch.id}/results" if has_results else None,
        ).to_dict(mode="json")


def _serialize_openai_batch(batch):
    from openai.types import Batch

    has_results = batch.has_ended and not batch.exceeds_queue_limit
    queue_error = {"code": "token_limit_exceeded", "message": "Enqueued token limit reached"}
    return Batch(
        id=batch.id,
        object="batch",
        completion_window="24h",
        created_at=int(batch.created),
        endpoint="/v1/chat/completions",
        input_file_id="file-0",
        metadata=batch.metadata,
        status=_get_openai_status(batch),
        errors={"data": [queue_error]} if batch.exceeds_queue_limit else None,
        output_file_id=f"{batch.id}-output" if has_results else None,
        error_file_id=f"{batch.id}-errors" if has_results else None,
        request_counts={"completed": batch.finished_count, "failed": 0, "total": len(batch.calls)},
    ).to_dict(mode="json")


def _get_openai_status(batch):
    if not batch.has_ended:
        return "in_progress"
    if batch.exceeds_queue_limit:
        return "failed"
    return "expired" if batch.finished_count < len(batch.calls) else "completed"
