"""Detects prompts that a server silently truncated to fit its context window, from the reported token counts.

A low count alone is no evidence, because some servers exclude cached tokens from it. But a truncated prompt
fills the context window, so its count is also close to the highest that the server reports.
"""

from collections.abc import Callable, Mapping, Sequence

from harness.core.protocols import Message
from harness.inference.pricing import estimate_text_tokens

_MIN_CONTEXT_TOKENS = 240
_MIN_CONTEXT_FILL_FRACTION = 0.9  # A server may drop whole messages, which leaves some of the context unused.
_MIN_TOKENS_PER_WORD = 0.8
_MIN_PLATEAU_PROMPTS = 3


def detect_truncated_prompts(
    token_counts: Mapping[int, int], build_messages: Callable[[int], Sequence[Message]]
) -> set[int]:
    """Return the rows whose prompts were truncated. `token_counts` has the reported input tokens by row."""
    max_token_count = max(token_counts.values(), default=0)
    if max_token_count < _MIN_CONTEXT_TOKENS:
        return set()
    truncated_rows = set()
    byte_counts_at_max = {}  # the prompt's size, for each row that has `max_token_count`
    for row, token_count in token_counts.items():
        if token_count >= _MIN_CONTEXT_FILL_FRACTION * max_token_count:
            texts = [message["content"] for message in build_messages(row)]
            if _has_too_few_tokens(token_count, texts):
                truncated_rows.add(row)
            if token_count == max_token_count:
                byte_counts_at_max[row] = sum(len(text.encode()) for text in texts)
    if _is_plateau(max_token_count, list(byte_counts_at_max.values())):
        truncated_rows.update(byte_counts_at_max)
    return truncated_rows


def _has_too_few_tokens(token_count: int, texts: Sequence[str]) -> bool:
    """Return whether `token_count` is too low for the number of words in `texts`."""
    # A count that the last message alone could explain may exclude a cached prefix.
    may_exclude_prefix = token_count <= 2 * estimate_text_tokens(texts[-1]) + 128
    counted_texts = texts[-1:] if may_exclude_prefix else texts
    word_count = sum(len(text.split()) for text in counted_texts)
    return token_count < _MIN_TOKENS_PER_WORD * word_count


def _is_plateau(token_count: int, byte_counts: Sequence[int]) -> bool:
    """Return whether prompts of clearly different sizes share a token count that looks like a context size.

    Unlike the word count, this also works for scripts whose words take many tokens.
    """
    is_near_multiple_of_256 = (token_count + 8) % 256 <= 16
    if not is_near_multiple_of_256 or len(byte_counts) < _MIN_PLATEAU_PROMPTS:
        return False
    if min(byte_counts) < token_count:  # No token is shorter than a byte.
        return False
    return max(byte_counts) > 1.05 * min(byte_counts) + 40
