"""Construction of request bodies and validation of response fields, for both OpenAI and Anthropic."""

import json
from base64 import b64encode
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from harness.core.protocols import JsonDict, Request, RetryableError

# The exceptions that parsing a response with an unexpected structure can raise.
MALFORMED_RESPONSE_ERRORS = (
    LookupError,
    TypeError,
    AttributeError,
    ValueError,
    ArithmeticError,
    RecursionError,
)
_MAX_TOKEN_COUNT = 10**9


def get_default_max_tokens(reasoning_effort: str | None) -> int:
    """Return an output limit that allows for a label and the reasoning before it."""
    if reasoning_effort in (None, "none"):
        return 256
    return 8192 if reasoning_effort in ("minimal", "low") else 20_000


def add_cache_breakpoint(request: Request, breakpoint_fields: JsonDict) -> list[Any]:
    """Return the messages, with `breakpoint_fields` added to the text part that ends `request.prefix`."""
    messages: list[Any] = list(request.messages)
    if prefix := request.prefix:
        if prefix.character_count:
            index, prefix_end = prefix.message_count, prefix.character_count
        else:
            index = prefix.message_count - 1
            prefix_end = len(messages[index]["content"])
        text = messages[index]["content"]
        parts = [{"type": "text", "text": text[:prefix_end], **breakpoint_fields}]
        if text[prefix_end:]:
            parts.append({"type": "text", "text": text[prefix_end:]})
        messages[index] = {"role": messages[index]["role"], "content": parts}
    return messages


def attach_images(
    messages: Sequence[Any], request: Request, build_image_part: Callable[[str], JsonDict]
) -> list[Any]:
    """Return `messages` with `request.images` before the text of the last message.

    `build_image_part` converts a base64-encoded JPEG to a content part in the API's format.
    """
    *earlier_messages, last_message = messages
    image_parts = [build_image_part(b64encode(image.path.read_bytes()).decode()) for image in request.images]
    content = last_message["content"]
    text_parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return [*earlier_messages, {"role": last_message["role"], "content": [*image_parts, *text_parts]}]


def parse_result_lines(content: bytes) -> list[JsonDict]:
    """Return the well-formed lines of a batch's JSONL results. Raise RetryableError if all are malformed."""
    results = []
    for line in content.splitlines():
        with suppress(*MALFORMED_RESPONSE_ERRORS):
            result = json.loads(line)
            require_string_field(result, "custom_id")
            results.append(result)
    if content.strip() and not results:
        raise RetryableError("its results file is corrupt", status_code=200)
    return results


def parse_token_count(value: Any) -> int:
    """Return `value` as a count, or 0 for None. Raise one of MALFORMED_RESPONSE_ERRORS if it is invalid."""
    count = int(value or 0)
    if not 0 <= count < _MAX_TOKEN_COUNT:
        raise ValueError(count)
    return count


def require_string_field(body: JsonDict, name: str) -> str:
    """Return `body[name]`. Raise one of MALFORMED_RESPONSE_ERRORS unless it is a non-empty string."""
    value = body[name]
    if not (isinstance(value, str) and value):
        raise TypeError(name)
    return value
