"""The mock server's requests and responses: the providers' validation, and bodies in the SDKs' format."""

import base64
import io
import json
import math
import re
import zlib
from dataclasses import dataclass, field
from functools import cache, cached_property


def count_tokens(text):
    """Return a token count in which, as in real tokenizers, Ge'ez takes several times more than English."""
    ascii_count = len(text.encode("ascii", "ignore"))
    return ascii_count // 4 + 3 * (len(text) - ascii_count) // 2


@dataclass
class ReceivedRequest:
    provider: str
    body: dict
    headers: dict = field(default_factory=dict)
    time: float = 0.0

    @property
    def parts(self):
        """The content parts of each message, starting with the system prompt."""
        system = [self.body["system"]] if "system" in self.body else []
        contents = system + [message["content"] for message in self.body["messages"]]
        return [[{"text": content}] if isinstance(content, str) else content for content in contents]

    @property
    def texts(self):
        return ["".join(part.get("text", "") for part in parts) for parts in self.parts]

    @cached_property
    def images(self):
        """The decoded images. Each part is first validated against the SDK's own type."""
        parts = [part for parts in self.parts for part in parts if "text" not in part]
        return [_decode_image(self.provider, part) for part in parts]

    @property
    def sample(self):
        return self.texts[-1].rpartition("Text: ")[2].removesuffix("\nLabel:")

    @property
    def is_probe(self):
        return self.sample == "Hello."

    @property
    def labels(self):
        match = re.search(r"nothing else: (.*)\.", self.texts[0])
        return match[1].split(", ") if match else ["neither"]

    @property
    def tokens(self):
        pixel_count = sum(image.width * image.height for image in self.images)
        return count_tokens("".join(self.texts)) + 1 + pixel_count // 750 + 85 * len(self.images)

    @property
    def marked_prefix(self):
        """The text up to the prompt cache breakpoint, or None if there is none."""
        text = ""
        for part in (part for parts in self.parts for part in parts):
            text += part.get("text", "")
            if "cache_control" in part or "prompt_cache_breakpoint" in part:
                return text
        return None

    def choose_default_label(self):
        """Return a label that depends only on the last message."""
        return self.labels[zlib.crc32(self.texts[-1].encode()) % len(self.labels)]


@cache
def _get_type_adapter(sdk_type):
    from pydantic import TypeAdapter

    return TypeAdapter(sdk_type)


def _decode_image(provider, part):
    from PIL import Image

    if provider == "anthropic":
        from anthropic.types import ImageBlockParam

        source = _get_type_adapter(ImageBlockParam).validate_python(part)["source"]
        media_type, data = source["media_type"], source["data"]
    else:
        from openai.types.chat import ChatCompletionContentPartImageParam

        url = _get_type_adapter(ChatCompletionContentPartImageParam).validate_python(part)["image_url"]["url"]
        media_type, data = url.removeprefix("data:").split(";base64,")
    image = Image.open(io.BytesIO(base64.b64decode(data, validate=True)))
    assert image.get_format_mimetype() == media_type
    return image


@dataclass
class MockResponse:
    text: str | None = None
    finish: str | None = None
    status: int = 200
    body: object = None  # replaces the generated body
    headers: dict = field(default_factory=dict)
    drop: bool = False  # whether to drop the connection instead of responding
    refusal: str | None = None
    logprobs: list | None = None
    prompt_tokens: int | None = None  # the count to report instead of the true one
    model: str | None = None  # the snapshot to report


def make_error_response(status, message="planted failure", kind="api_error", code=None, **headers):
    """Return an error response with the type `kind`. An underscore in a header's name becomes a hyphen."""
    body = {
        "type": "error",
        "error": {"type": kind, "message": message, "code": code, "details": {"error_code": code}},
    }
    return MockResponse(
        status=status,
        body=body,
        headers={name.replace("_", "-"): str(value) for name, value in headers.items()},
    )


def find_request_error(call):
    """Return the message with which the provider is documented to reject `call`, or None if it is valid."""
    body, model = call.body, call.body["model"]
    if call.provider == "anthropic":
        unsupported = {"temperature", "top_p", "top_k", "seed"} & body.keys()
        if "max_tokens" not in body or any(message["role"] == "system" for message in body["messages"]):
            return "max_tokens is required, and system is no role"
        if model.startswith("claude-haiku-4") and "effort" in body.get("output_config", {}):
            return "this model takes no effort"
    elif (model := re.sub(r"^(ft:|openai/|deployment-of-)", "", model)).startswith(("gpt-5", "gpt-6", "o3")):
        if body.get("top_logprobs", 0) > 5:
            return "Invalid value for 'top_logprobs': must be less than or equal to 5."
        effort = body.get("reasoning_effort")
        unsupported = (
            {"max_tokens", "n", "stop"}
            | (set() if effort == "none" else {"temperature", "top_p", "logprobs"})
        ) & body.keys()
        if effort == "none" and model in ("gpt-5", "o3", "gpt-6-astra", "gpt-6.1-sol", "gpt-6.3-astra"):
            return "reasoning_effort does not support 'none'"
    else:
        unsupported = (
            {"reasoning_effort", "prompt_cache_options"} & body.keys() if model.startswith("gpt-4") else set()
        )
    return f"Unsupported parameter: {sorted(unsupported)}" if unsupported else None


def build_response_body(call, response, cache_read_tokens=0, cache_write_tokens=0):
    if response.body is not None:
        return response.body
    text, model = response.text, call.body["model"]
    if text in call.labels and (
        "response_format" in call.body or "format" in call.body.get("output_config", {})
    ):
        text = json.dumps({"label": text})
    if call.provider == "anthropic":
        blocks = (
            []
            if text is None
            else [{"type": "thinking", "thinking": "Hm.", "signature": "s"}, {"type": "text", "text": text}]
        )
        usage = {
            "input_tokens": call.tokens - cache_read_tokens - cache_write_tokens,
            "output_tokens": 5,
            "cache_read_input_tokens": cache_read_tokens,
            "cache_creation_input_tokens": cache_write_tokens,
            "output_tokens_details": {"thinking_tokens": 2},
        }
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": response.model or model,
            "content": blocks,
            "stop_reason": response.finish or "end_turn",
            "usage": usage,
        }
    choice = {
        "index": 0,
        "finish_reason": response.finish or "stop",
        "message": {"role": "assistant", "content": text, "refusal": response.refusal},
        "logprobs": response.logprobs and {"content": response.logprobs},
    }
    usage = {
        "prompt_tokens": response.prompt_tokens or call.tokens,
        "completion_tokens": 5,
        "total_tokens": (response.prompt_tokens or call.tokens) + 5,
        "prompt_tokens_details": {
            "cached_tokens": cache_read_tokens,
            "cache_write_tokens": cache_write_tokens,
        },
        "completion_tokens_details": {"reasoning_tokens": 2},
    }
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 1,
        "model": response.model or f"{model}-snapshot",
        "choices": [choice],
        "usage": usage,
    }


def make_token_logprobs(**probabilities):
    """Like `make_top_logprobs`, with one keyword per token, in which an underscore stands for a space."""
    return make_top_logprobs({token.replace("_", " "): value for token, value in probabilities.items()})


def make_top_logprobs(probabilities):
    """Return one position's log-probabilities. The first token of `probabilities` is the generated one."""
    entries = [{"token": token, "logprob": math.log(value)} for token, value in probabilities.items()]
    return entries[0] | {"top_logprobs": entries}
