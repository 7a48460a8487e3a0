"""A model of the providers' prompt caches, as far as their behaviour is documented."""

import re
from bisect import bisect_left
from typing import NamedTuple

from tests.loopback.responses import count_tokens

CACHE_TTL_SECONDS = 300  # since the last use
_MIN_TOKENS_BY_MODEL_PATTERN = {"haiku": 4096, "opus-5|sonnet-5-[56]": 512, "": 1024}
_BLOCK_SIZE_TOKENS = 128  # Automatic caching matches a prefix in blocks of this size.


class CacheUsage(NamedTuple):
    read_tokens: int = 0
    written_tokens: int = 0  # those that cost extra
    entries: tuple = ()  # which become readable once the request has its response


class PromptCache:
    def __init__(self):
        self.writes = 0  # of explicitly marked prefixes
        self._last_used_at = {}  # by entry

    def look_up(self, call, now):
        """Return the CacheUsage of a request that arrives at time `now`."""
        model = call.body["model"]
        min_tokens = next(
            tokens for pattern, tokens in _MIN_TOKENS_BY_MODEL_PATTERN.items() if re.search(pattern, model)
        )
        if call.provider == "anthropic" or "prompt_cache_options" in call.body:
            return self._look_up_explicit(call, min_tokens, now)
        if re.match(r"gpt-[4-9]", model):
            return self._look_up_automatic(call, min_tokens, now)
        return CacheUsage()

    def store(self, usage, now):
        self._last_used_at.update(dict.fromkeys(usage.entries, now))

    def _is_cached(self, entry, now):
        return entry in self._last_used_at and now - self._last_used_at[entry] < CACHE_TTL_SECONDS

    def _look_up_explicit(self, call, min_tokens, now):
        """Read the prefix up to the cache breakpoint, or write it at an extra cost if it is not cached."""
        prefix = call.marked_prefix or ""
        token_count = count_tokens(prefix)
        if token_count < min_tokens:
            return CacheUsage()
        entry = hash((call.body["model"], prefix))
        if self._is_cached(entry, now):
            return CacheUsage(read_tokens=token_count, entries=(entry,))
        self.writes += 1
        return CacheUsage(written_tokens=token_count, entries=(entry,))

    def _look_up_automatic(self, call, min_tokens, now):
        """Read the longest prefix of an earlier prompt. From GPT-5.6 on, writing the rest costs extra."""
        model, text = call.body["model"], "".join(call.texts)
        tokens_by_entry, end = {}, 0
        for token_count in range(min_tokens, count_tokens(text) + 1, _BLOCK_SIZE_TOKENS):
            end = bisect_left(range(len(text)), token_count, end, key=lambda size: count_tokens(text[:size]))
            tokens_by_entry[hash((model, text[:end]))] = token_count
        read_tokens = max(
            (tokens for entry, tokens in tokens_by_entry.items() if self._is_cached(entry, now)), default=0
        )
        written_tokens = 0
        if re.match(r"gpt-(5\.[6-9]|[6-9])", model):
            written_tokens = max(tokens_by_entry.values(), default=0) - read_tokens
        return CacheUsage(read_tokens, written_tokens, tuple(tokens_by_entry))
