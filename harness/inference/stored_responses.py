"""Reads one task's responses from the cache as records, and applies the checks that need all of them."""

from collections.abc import Iterator

from harness.core.console import warn_once
from harness.core.protocols import Answer
from harness.inference.requests import Target, TargetsByKey, TaskRequestBuilder
from harness.inference.response_cache import ResponseCache
from harness.inference.truncation import detect_truncated_prompts
from harness.storage.records import ResponseRecord


class StoredResponses:
    """Iterates over one record per target, in row order. The targets of one request share its response.

    The response to a prompt that the server truncated gets the finish reason "too_long".
    """

    def __init__(
        self,
        builder: TaskRequestBuilder,
        targets_by_key: TargetsByKey,
        cache: ResponseCache,
        snapshot: str | None,
    ) -> None:
        self.builder = builder
        self._cache = cache
        self._snapshot = snapshot
        key_by_target = {target: key for key, targets in targets_by_key.items() for target in targets}
        self._targets = sorted(key_by_target)
        self._keys = [key_by_target[target] for target in self._targets]
        self._input_token_counts = self._read_input_token_counts()
        self._truncated_rows = detect_truncated_prompts(
            self._input_token_counts, builder.prompt_builder.build_messages
        )

    def __iter__(self) -> Iterator[ResponseRecord]:
        prompt_builder = self.builder.prompt_builder
        for (row, task), key, response in self._read_responses():
            if response and row in self._truncated_rows:
                response = response._replace(finish="too_long")
            if response and self.builder.model.api:
                response = prompt_builder.kind.attach_probabilities(response, prompt_builder.split.texts[row])
            yield ResponseRecord(task, row, response, prompt_builder.build_messages(row), key)

    def invalidate_if_all_truncated(self) -> str | None:
        """If every prompt was truncated, invalidate the cache entries and return an error message.

        Such responses say nothing about the model, and a server with a longer context must be sent the
        requests again. If only some prompts were truncated, this logs a warning and returns None.
        """
        truncated_count = len(self._truncated_rows)
        if not truncated_count:
            return None
        if truncated_count < len(self._input_token_counts):
            warn_once(
                f"{self.builder.model.name}: the server truncated {truncated_count:,} prompts of "
                f"{self.builder.prompt_builder.task} to fit its context window. They count as too_long."
            )
            return None
        self._cache.invalidate_entries(self._keys)
        token_count = max(self._input_token_counts.values())
        return (
            f"The server truncated every prompt to about {token_count:,} tokens. Serve the model "
            "with a longer context, or use fewer --shots or less --context."
        )

    def _read_responses(self) -> Iterator[tuple[Target, str, Answer | None]]:
        """Yield each target in row order, with its request's key and cached response."""
        return zip(self._targets, self._keys, self._cache.get(self._keys, self._snapshot), strict=True)

    def _read_input_token_counts(self) -> dict[int, int]:
        """Return the input tokens that an API reported for each row's prompt."""
        if self.builder.model.api is None:
            return {}
        return {
            target.row: response.usage.input
            for target, _, response in self._read_responses()
            if response and response.usage
        }
