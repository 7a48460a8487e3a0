"""Parsing of the rate limit and Retry-After headers of an HTTP response."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

_LIMIT_HEADER_PATTERN = re.compile(
    r"x-ratelimit-limit-(requests|tokens)|anthropic-ratelimit-(requests|(?:input-|output-)?tokens)-limit"
)
_DURATION_PATTERN = re.compile(r"(\d+(?:\.\d+)?)(ms|s|m|h)")
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_RETRY_DELAY_PATTERN = re.compile(r"retryDelay\W+(\d+(?:\.\d+)?)s")
_MAX_WINDOW_SECONDS = 600  # a limit with a longer estimated window is treated as a daily quota


def parse_rate_limits(headers: Mapping[str, str]) -> dict[str, float]:
    """Return the per-minute limits, by resource: requests, tokens, input-tokens or output-tokens.

    Daily quotas are omitted. They do not constrain the request rate, and the server reports their exhaustion.
    """
    limits = {}
    for name, value in headers.items():
        if "ratelimit" in name and (match := _LIMIT_HEADER_PATTERN.fullmatch(name)):
            resource = match[1] or match[2]
            with suppress(ValueError):
                limit = float(value)
                if limit >= 1 and not _is_daily_quota(headers, resource, limit):
                    limits[resource] = limit
    return limits


def parse_retry_after(headers: Mapping[str, str], error_text: str) -> float:
    """Return the retry delay in seconds, from `headers` or a `retryDelay` in `error_text`, or 0."""
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    match = _RETRY_DELAY_PATTERN.search(error_text)
    return float(match[1]) if match else 0.0


def _is_daily_quota(headers: Mapping[str, str], resource: str, limit: float) -> bool:
    """Return whether the window of `limit` exceeds `_MAX_WINDOW_SECONDS`.

    No header states the window, so it is extrapolated from the time needed to refill the used amount.
    """
    if not (reset_duration := headers.get(f"x-ratelimit-reset-{resource}")):
        return False
    reset_seconds = sum(
        float(amount) * _SECONDS_PER_UNIT[unit] for amount, unit in _DURATION_PATTERN.findall(reset_duration)
    )
    used_amount = limit - float(headers.get(f"x-ratelimit-remaining-{resource}", 0))
    return used_amount > 0 and reset_seconds * limit / used_amount > _MAX_WINDOW_SECONDS
