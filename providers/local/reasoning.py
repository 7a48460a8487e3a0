"""The markers that delimit a chat model's reasoning, in its prompt or its response."""

from typing import NamedTuple


class ReasoningMarkers(NamedTuple):
    opening: str
    closing: str


# gpt-oss reasons in the `analysis` channel and answers in the `final` channel.
CHANNEL_TOKEN = "<|channel|>"
FINAL_CHANNEL = f"{CHANNEL_TOKEN}final<|message|>"
CHANNEL_EFFORTS = ("low", "medium", "high")

REASONING_MARKERS = (
    ReasoningMarkers("<think>", "</think>"),
    ReasoningMarkers("<thinking>", "</thinking>"),
    ReasoningMarkers("<thought>", "</thought>"),
    ReasoningMarkers("<seed:think>", "</seed:think>"),
    ReasoningMarkers("[THINK]", "[/THINK]"),
    ReasoningMarkers("<|START_THINKING|>", "<|END_THINKING|>"),
    ReasoningMarkers("<|channel>", "<channel|>"),
    ReasoningMarkers(f"{CHANNEL_TOKEN}analysis<|message|>", f"<|end|><|start|>assistant{FINAL_CHANNEL}"),
)
REASONING_START_TOKENS = (CHANNEL_TOKEN, *(markers.opening for markers in REASONING_MARKERS))


def has_reasoning_markers(template: str) -> bool:
    return any(marker in template for markers in REASONING_MARKERS for marker in markers)


def is_reasoning_marker(token: str, has_channels: bool) -> bool:
    """Return whether the parser needs the special `token` to separate the reasoning from the answer."""
    if has_channels and token in (CHANNEL_TOKEN, "<|message|>", "<|start|>", "<|end|>"):
        return True
    return any(token in markers for markers in REASONING_MARKERS)


def find_unclosed_reasoning(text: str) -> ReasoningMarkers | None:
    """Return the markers of the reasoning block that is still open at the end of `text`, or None."""
    for markers in REASONING_MARKERS:
        if text.rfind(markers.opening) > text.rfind(markers.closing):
            return markers
    return None


def strip_reasoning(text: str) -> str | None:
    """Return the part of `text` after its reasoning, or None if the reasoning has not ended."""
    if CHANNEL_TOKEN in text:
        _, separator, final_text = text.rpartition(FINAL_CHANNEL)
        return final_text if separator else None
    if find_unclosed_reasoning(text):
        return None
    for markers in REASONING_MARKERS:
        text = text.rpartition(markers.closing)[2]
    return text


def has_closed_reasoning(text: str) -> bool:
    """Return whether `text` closes a reasoning block or opens the final channel."""
    return FINAL_CHANNEL in text or any(markers.closing in text for markers in REASONING_MARKERS)


def build_answer_prefill(prompt_suffix: str, has_channels: bool) -> str:
    """Return the text to append after `prompt_suffix` so that the model skips its reasoning."""
    if markers := find_unclosed_reasoning(prompt_suffix):
        if prompt_suffix.endswith("\n"):  # this template puts each marker on a separate line
            return f"\n{markers.closing}\n\n"
        return markers.closing
    if has_channels and not has_closed_reasoning(prompt_suffix):
        return FINAL_CHANNEL
    return ""
