"""Partitioning of prompts into batches that share prefixes and fit in memory."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch

from ..local.label_trie import TokenIds, TokenSequence

# A prefix that only some prompts have is treated as shared if at least this many prompts have it, and it is
# at least this many tokens longer than the prefix of all prompts.
_MIN_PROMPTS_PER_PREFIX = 8
_MIN_EXTRA_PREFIX_TOKENS = 32
_MAX_BATCH_SIZE = 1024  # in prompts, since each has logits for the whole vocabulary


def find_common_prefix(prompts: Sequence[TokenSequence]) -> TokenIds:
    """Return the longest common prefix that excludes every prompt's last token.

    The last token must be computed for each prompt, since its hidden state gives the logits.
    """
    # The lexicographic minimum and maximum have the shortest common prefix of any pair.
    first, last = min(map(tuple, prompts)), max(map(tuple, prompts))
    max_length = min(map(len, prompts)) - 1
    for position in range(max_length):
        if first[position] != last[position]:
            return first[:position]
    return first[:max_length]


def find_shared_prefixes(prompts: Sequence[TokenSequence]) -> list[TokenIds]:
    """Return, for each prompt, the longest prefix that it shares with many others.

    This is typically the instructions, followed by the few-shot examples of the prompt's block.
    """
    common_prefix = find_common_prefix(prompts)
    prefixes = [common_prefix] * len(prompts)
    sorted_indices = _argsort_prompts(prompts)
    for start in range(len(sorted_indices) - _MIN_PROMPTS_PER_PREFIX + 1):
        window = sorted_indices[start : start + _MIN_PROMPTS_PER_PREFIX]
        prefix = find_common_prefix([prompts[index] for index in window])
        if len(prefix) >= len(common_prefix) + _MIN_EXTRA_PREFIX_TOKENS:
            for index in window:
                prefixes[index] = max(prefixes[index], prefix, key=len)
    return prefixes


def count_unshared_tokens(sequences: Iterable[TokenSequence]) -> list[int]:
    """Return an upper bound on the KV cache slots that each sequence adds to those before it.

    Each is compared only with its predecessor, so the bound is tightest if `sequences` is sorted.
    """
    return [
        len(tokens) - len(find_common_prefix([previous, tokens])) if previous else len(tokens)
        for previous, tokens in pairwise([(), *sequences])
    ]


def partition_into_batches(
    prompts: Sequence[TokenSequence], max_new_tokens: int, max_batch_tokens: int, worker_count: int
) -> list[list[int]]:
    """Return batches of indices into `prompts`, with about equal token counts, in scheduling order.

    A prompt counts as its unshared tokens plus `max_new_tokens`. The mean count per batch is at most
    `max_batch_tokens`, and every worker gets about the same number of batches.
    """
    sorted_indices = _argsort_prompts(prompts)
    unshared_counts = count_unshared_tokens(prompts[index] for index in sorted_indices)
    token_counts = np.array(unshared_counts) + max_new_tokens
    token_counts[0] -= len(find_common_prefix(prompts))
    total_tokens = token_counts.sum()
    min_batch_count = max(total_tokens / max_batch_tokens, len(prompts) / _MAX_BATCH_SIZE)
    batch_count = math.ceil(min_batch_count / worker_count) * worker_count

    midpoints = token_counts.cumsum() - token_counts / 2
    boundaries = np.arange(1, batch_count) * total_tokens / batch_count
    batches = np.split(sorted_indices, midpoints.searchsorted(boundaries))
    # Adjacent batches share a prefix. They are scheduled consecutively rather than concurrently, so that the
    # second reuses the prefix that the first has computed.
    schedule = np.arange(batch_count).reshape(worker_count, -1).T.flatten()
    return [batches[index].tolist() for index in schedule if len(batches[index])]


def split_batch_on_oom[Result](
    run_batch: Callable[[list[int]], Iterator[tuple[int, Result]]], indices: list[int]
) -> Iterator[tuple[int, Result]]:
    """Yield from `run_batch(indices)`. If GPU memory runs out, retry the unfinished indices in two halves."""
    unfinished = dict.fromkeys(indices)
    try:
        for index, result in run_batch(indices):
            del unfinished[index]
            yield index, result
    except torch.OutOfMemoryError:
        if len(indices) == 1:
            raise
    # The retry is outside the handler, since the exception's traceback references the batch's tensors.
    remaining, middle = list(unfinished), len(unfinished) // 2
    for half in (remaining[:middle], remaining[middle:]):
        if half:
            yield from split_batch_on_oom(run_batch, half)


def _argsort_prompts(prompts: Sequence[TokenSequence]) -> list[int]:
    return sorted(range(len(prompts)), key=lambda index: list(prompts[index]))
