"""Fallbacks for default parameters that an OpenAI-compatible server rejects.

The name of a deployment or a gateway route does not identify the model, so the supported parameters are
learned from error messages. No fallback reverts another, so the sequence of retries terminates.
"""

import re

from harness.core.protocols import JsonDict, ModelConfig

from .payloads import get_default_max_tokens

FALLBACK_TOP_LOGPROBS = 5
_PARAMETER_NAME_PATTERN = re.compile(
    r"\b(temperature|max_tokens|max_completion_tokens|reasoning[_.]effort|(?:top_)?logprobs|seed"
    r"|prompt_cache_(?:key|options|breakpoint))\b"
)
_UPPER_BOUND_PATTERN = re.compile(
    r"(?:less than or equal to|at most|<=|maximum(?: of| is|:)?|between \d+ and) (\d+)"
)


def find_parameter_fallback(
    error_message: str, sent_parameters: JsonDict, fallbacks: JsonDict, settings: ModelConfig
) -> JsonDict | None:
    """Return new values for the parameter that `error_message` names, or None if there is no fallback.

    A value of None omits the parameter. `fallbacks` holds the changes so far, and `settings` holds the
    user's values, which are never changed.
    """
    if not (match := _PARAMETER_NAME_PATTERN.search(error_message)):
        return None
    name = match[1].replace(".", "_").replace("cache_breakpoint", "cache_options")
    if name.endswith("logprobs"):
        return _find_logprobs_fallback(error_message, sent_parameters, fallbacks, settings)
    if name == "reasoning_effort":
        return _find_reasoning_effort_fallback(sent_parameters, settings)
    if name.startswith("max_"):
        return _find_max_tokens_fallback(name, error_message, sent_parameters, fallbacks, settings)
    if name == "temperature":
        return {name: None} if name in sent_parameters and settings.temperature is None else None
    return None if name in fallbacks else {name: None}


def _find_logprobs_fallback(
    error_message: str, sent_parameters: JsonDict, fallbacks: JsonDict, settings: ModelConfig
) -> JsonDict | None:
    if "top_logprobs" not in sent_parameters:
        return None
    upper_bound = _UPPER_BOUND_PATTERN.search(error_message)
    max_top_logprobs = int(upper_bound[1]) if upper_bound else FALLBACK_TOP_LOGPROBS
    if 0 < max_top_logprobs < sent_parameters["top_logprobs"]:
        return {"top_logprobs": max_top_logprobs}
    if upper_bound or settings.reasoning_effort or "reasoning_effort" in sent_parameters | fallbacks:
        return None
    # Some models return log-probabilities only with reasoning disabled, and then also accept a temperature.
    return {"reasoning_effort": "none", "temperature": settings.temperature or 0.0}


def _find_reasoning_effort_fallback(sent_parameters: JsonDict, settings: ModelConfig) -> JsonDict | None:
    if settings.reasoning_effort or "reasoning_effort" not in sent_parameters:
        return None
    if sent_parameters["reasoning_effort"] != "none":
        return {"reasoning_effort": None}
    new_fallbacks: JsonDict = {"reasoning_effort": "low"}
    if settings.max_tokens is None and "max_completion_tokens" in sent_parameters:
        new_fallbacks["max_completion_tokens"] = get_default_max_tokens("low")
    return new_fallbacks


def _find_max_tokens_fallback(
    name: str, error_message: str, sent_parameters: JsonDict, fallbacks: JsonDict, settings: ModelConfig
) -> JsonDict | None:
    """Return a switch between `max_tokens` and `max_completion_tokens`, or the removal of a default limit."""
    if name not in sent_parameters:
        return None
    alternative_name = "max_completion_tokens" if name == "max_tokens" else "max_tokens"
    is_too_large = re.search(r"too large|greater than|less than|at most|exceed", error_message)
    if alternative_name not in fallbacks and not is_too_large:
        return {name: None, alternative_name: sent_parameters[name]}
    return {name: None} if settings.max_tokens is None else None
