"""Classification of a server's error responses by status code and message, from a table of patterns.

A match can abort the run or cause a retry, but never makes a sample invalid by itself. For a rejection it
only suggests the cause, and the failure classifier decides from the outcomes of the other samples.
"""

import json
import re
from collections.abc import Container, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from harness.core.errors import RunAbortedError
from harness.core.protocols import RequestRejectedError, RetryableError

from .address import ServerAddress
from .rate_limit_headers import parse_rate_limits, parse_retry_after

_ErrorKind = Literal[
    "no_credit",
    "no_vision",
    "unknown_model",
    "invalid_key",
    "rate_limit",
    "overloaded",
    "transient",
    "filtered",
    "too_long",
]


class _ErrorPattern(NamedTuple):
    kind: _ErrorKind
    status_codes: Container[int]
    regex: str = ""  # must match part of the error, ignoring case
    exclude_regex: str | None = None  # must not match any part of the error


_BELOW_429 = range(429)
_NOT_429 = set(range(1000)) - {429}
_CLIENT_ERRORS = range(400, 500)
_SERVER_ERRORS = range(500, 1000)
_NO_CREDIT_REGEX = r"insufficient_quota|billing_|credit.balance|spend_limit|usage limits"
_CONTEXT_LENGTH_REGEX = r"context.(?:length|size|window|limit)"
_NO_VISION_REGEX = (
    r"image.{0,30}(?:only supported by|input.{0,20}not (?:supported|enabled))|not a multi-?modal model"
    r"|(?:not|n't|no endpoints found that) support (?:image input|images|vision|multi-?modal)"
    r"|required for image input|unknown variant .image_url"
)

# The first match applies. An error without a match is a rejection.
_ERROR_PATTERNS = (
    _ErrorPattern("no_credit", [402]),
    _ErrorPattern("no_credit", _NOT_429, _NO_CREDIT_REGEX),
    _ErrorPattern("no_credit", [429], "insufficient_quota"),
    _ErrorPattern(
        "no_credit", [429], _NO_CREDIT_REGEX, exclude_regex="'code': '(?:rate_limit_exceeded|slow_down)'"
    ),
    _ErrorPattern("no_vision", _NOT_429, _NO_VISION_REGEX),
    _ErrorPattern("unknown_model", [404, 410]),
    _ErrorPattern("unknown_model", _BELOW_429, r"model_not_found|(?:invalid|unknown) model"),
    _ErrorPattern(
        "unknown_model",
        _BELOW_429,
        r"model.{0,80}(?:not found|does not exist|deprecated|retired|decommissioned)",
    ),
    _ErrorPattern("invalid_key", [401]),
    _ErrorPattern("rate_limit", [429]),
    _ErrorPattern("rate_limit", _CLIENT_ERRORS, r"rate.limit|quota|(?:tokens|requests) per (?:min|hour|day)"),
    _ErrorPattern("overloaded", _SERVER_ERRORS, rf"{_CONTEXT_LENGTH_REGEX}|out of memory|kv.cache"),
    _ErrorPattern("transient", _SERVER_ERRORS),
    _ErrorPattern(
        "filtered", _BELOW_429, r"content.(?:filter|policy|management policy|exists risk)|moderation"
    ),
    _ErrorPattern("filtered", _BELOW_429, r"invalid_prompt|data_inspection|risky? content|content risk"),
    _ErrorPattern("filtered", _BELOW_429, r"usage guidelines|prohibited.content|safety"),
    _ErrorPattern("too_long", [413]),
    _ErrorPattern(
        "too_long",
        _BELOW_429,
        rf"{_CONTEXT_LENGTH_REGEX}|(?:prompt|input) is too long|maximum model length|string_above_max_length"
        r"|inputs`? (?:tokens|must have)|token count.{0,40}exceeds",
        exclude_regex=r"max_(?:completion_)?tokens.{0,20}(?:is too large|cannot be greater)",
    ),
    _ErrorPattern("transient", [200, 408, 409]),
)


def classify_error(status: int, body: Any, headers: Mapping[str, str], address: ServerAddress) -> Exception:
    """Return the RunAbortedError, RetryableError or RequestRejectedError for an error response."""
    error = _unwrap_error(body)
    if status == 200 and isinstance(error, dict) and re.fullmatch(r"[45]\d\d", str(error.get("code"))):
        status = int(error["code"])  # a gateway reports the upstream status in the body
    reason = f"HTTP {status}: {address.redact_secrets(_extract_message(error))}"
    match kind := _match_error_kind(status, str(error)):
        case "no_credit":
            return RunAbortedError(
                f"The account is out of credit or over its spending limit ({reason}). "
                "Add credit, then run the command again."
            )
        case "unknown_model" if status == 404 and "model" not in reason and address.suggested_endpoint:
            return RunAbortedError(
                f"{address.endpoint} has no chat API ({reason}). "
                f"Set the base URL to {address.suggested_endpoint}."
            )
        case "unknown_model":
            return RunAbortedError(
                f"{address.endpoint} does not serve this model, or has retired it ({reason}). "
                "Check the model name and the base URL, or choose a current model."
            )
        case "no_vision":
            return RunAbortedError(
                f"The model does not accept images ({reason}). Set --model to a vision-language model."
            )
        case "invalid_key":
            return RunAbortedError(f"The API key was refused ({reason}). {address.api_key_hint}.")
        case "rate_limit" | "overloaded" | "transient":
            return RetryableError(
                reason,
                status_code=429 if kind == "rate_limit" else status,
                retry_after=parse_retry_after(headers, str(error)),
                rate_limits=parse_rate_limits(headers),
                is_overloaded=kind == "overloaded",
            )
        case "filtered" | "too_long":
            return RequestRejectedError(reason, kind)
    return RequestRejectedError(reason, hint=address.api_key_hint if status == 403 else None)


def _match_error_kind(status: int, error_text: str) -> _ErrorKind | None:
    for pattern in _ERROR_PATTERNS:
        if status not in pattern.status_codes or not re.search(pattern.regex, error_text, re.IGNORECASE):
            continue
        if not (pattern.exclude_regex and re.search(pattern.exclude_regex, error_text)):
            return pattern.kind
    return None


def _unwrap_error(body: Any) -> Any:
    """Return the `error` field of `body`, which may be wrapped in a list, or `body` if it has none."""
    if isinstance(body, list) and len(body) == 1:
        body = body[0]
    if isinstance(body, dict) and body.get("error"):
        return body["error"]
    return body


def _extract_message(error: Any) -> str:
    """Return the error's message, with the rejected parameter's name and a gateway's upstream message."""
    if not isinstance(error, dict):
        return str(error)
    message = str(error.get("message") or error.get("detail") or error)
    if (parameter := error.get("param")) and str(parameter) not in message:
        message = f"{parameter}: {message}"
    metadata = error.get("metadata")
    if isinstance(metadata, dict) and (upstream_body := metadata.get("raw")):
        with suppress(ValueError, TypeError, RecursionError):
            upstream_body = json.loads(upstream_body)
        message += f": {_extract_message(_unwrap_error(upstream_body))}"
    return message
