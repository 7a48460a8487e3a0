"""Selects the prefixes for a provider's prompt cache, and orders the requests so that they hit that cache.

The first request with a prefix is its writer, which stores it in the cache. The others are its readers.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Container, Iterable, Mapping
from functools import partial

from harness.core.protocols import PromptPrefix
from harness.inference.pricing import estimate_text_tokens

# This is below the lowest minimum of any provider, 512, because tokens are only estimated. Marking a prefix
# that is below the provider's minimum costs nothing.
_MIN_CACHED_PREFIX_TOKENS = 400
# Writers are sent ahead until this many readers are queued, so that sending seldom has to wait for a writer.
_TARGET_QUEUED_READERS = 1000
_MAX_ACTIVE_PREFIXES = 64  # With so few, each prefix is read again before it expires, after five minutes.
_WRITER_TIMEOUT_SECONDS = 15


def select_cacheable_prefixes(prefixes: Iterable[PromptPrefix]) -> set[PromptPrefix]:
    """Return the prefixes that are long enough to cache and occur twice or more, given one per request."""
    repeated_prefixes = [prefix for prefix, count in Counter(prefixes).items() if count > 1]
    return {
        prefix
        for prefix in repeated_prefixes
        if estimate_text_tokens(prefix.text) >= _MIN_CACHED_PREFIX_TOKENS
    }


class PrefixAwareSendQueue:
    """A queue of request keys, in which the readers of a prefix wait for the response of its writer.

    The readers are dequeued round-robin across prefixes, which keeps each prefix cached at any request rate.
    """

    def __init__(
        self, prefix_by_key: Mapping[str, PromptPrefix], cacheable_prefixes: Container[PromptPrefix]
    ) -> None:
        keys_by_prefix: dict[PromptPrefix | None, deque[str]] = {}
        for key, prefix in prefix_by_key.items():
            keys_by_prefix.setdefault(prefix if prefix in cacheable_prefixes else None, deque()).append(key)
        self._uncacheable_keys = keys_by_prefix.pop(None, deque())
        # A group holds the keys of one prefix. It moves from unwritten to waiting to ready.
        self._unwritten_groups = deque(keys_by_prefix.values())
        self._waiting_groups: dict[str, deque[str]] = {}  # by the key of the writer in flight
        self._ready_groups: deque[deque[str]] = deque()
        self._reader_count = 0  # in the waiting and the ready groups
        self._writer_finished = asyncio.Event()

    async def get_next_key(self) -> str | None:
        """Return the key of the next request to send, or None once every key has been returned."""
        while self._waiting_groups and not (
            self._unwritten_groups or self._ready_groups or self._uncacheable_keys
        ):
            self._writer_finished.clear()
            await self._writer_finished.wait()
        if self._unwritten_groups and self._needs_writer:
            return self._pop_writer()
        if self._ready_groups:
            return self._pop_reader()
        return self._uncacheable_keys.popleft() if self._uncacheable_keys else None

    def mark_finished(self, key: str, *, was_answered: bool) -> None:
        """Release the readers that wait for `key`. If it got no response, one of them becomes the writer."""
        if not (readers := self._waiting_groups.pop(key, None)):
            return
        if was_answered:
            self._ready_groups.append(readers)
        else:
            self._reader_count -= len(readers)
            self._unwritten_groups.appendleft(readers)
        self._writer_finished.set()

    @property
    def _needs_writer(self) -> bool:
        if not self._ready_groups:
            return True
        active_prefix_count = len(self._waiting_groups) + len(self._ready_groups)
        return self._reader_count < _TARGET_QUEUED_READERS and active_prefix_count < _MAX_ACTIVE_PREFIXES

    def _pop_writer(self) -> str:
        group = self._unwritten_groups.popleft()
        key = group.popleft()
        if group:
            self._waiting_groups[key] = group
            self._reader_count += len(group)
            # A writer that hangs must not block its readers.
            release_readers = partial(self.mark_finished, key, was_answered=True)
            asyncio.get_running_loop().call_later(_WRITER_TIMEOUT_SECONDS, release_readers)
        return key

    def _pop_reader(self) -> str:
        group = self._ready_groups.popleft()
        key = group.popleft()
        self._reader_count -= 1
        if group:
            self._ready_groups.append(group)
        return key
