"""A run's requests: their plan, their keys, the targets that each answers, and which of them are cached."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

from harness.core.protocols import Answer, FinishReason, ImageFile, PromptPrefix, Request
from harness.core.serialization import hash_json
from harness.inference.model_registry import PromptedModel
from harness.inference.response_cache import ResponseCache
from harness.parsing import INVALID_CAUSES
from harness.prompting.prompt_builder import PromptBuilder


class Target(NamedTuple):
    """One task of one sample. Each target gets one record, from the response of the request for it."""

    row: int
    task: str


# By request key. A request is sent, cached and billed once, however many targets it answers.
TargetsByKey = Mapping[str, Sequence[Target]]


class RequestBuilder(Protocol):
    """Builds the requests of one kind from row indices: for a task's labels, or for captions."""

    @property
    def rows(self) -> Sequence[int]: ...

    @property
    def decode(self) -> str: ...

    @property
    def expected_output_tokens(self) -> int:
        """The length of a typical response, without reasoning tokens."""

    def build_request(self, key: str, row: int) -> Request: ...

    def get_prefix(self, row: int) -> PromptPrefix: ...

    def is_invalid_response(self, response: Answer, row: int) -> bool: ...

    def get_sample_id(self, row: int) -> str: ...

    def get_probe_images(self) -> Sequence[ImageFile]:
        """Return the images that replace a row's images in a probe request."""

    def get_rejection_hint(self, cause: FinishReason) -> str:
        """Return the fix to suggest when every request is rejected for `cause`."""


@dataclass(eq=False)
class TaskRequestBuilder:
    """Builds the requests for one model, one prompt configuration, and one task of one split."""

    model: PromptedModel
    prompt_builder: PromptBuilder
    seed: int
    decode: str
    _targets_by_key: TargetsByKey | None = field(default=None, init=False)

    @cached_property
    def rows(self) -> list[int]:
        return self.prompt_builder.split.get_task_rows(self.prompt_builder.task)

    def build_requests(self) -> TargetsByKey:
        """Return the targets of each request. Samples with identical prompts share one request.

        The first call renders every prompt, so a template that fails on some sample does so before any
        request is sent. Later calls return the same mapping.
        """
        if self._targets_by_key is None:
            settings_hash, task = self._hash_settings(), self.prompt_builder.task
            targets_by_key: dict[str, list[Target]] = {}
            for row in self.rows:
                key = hash_json([settings_hash, self.prompt_builder.build_messages(row)])
                targets_by_key.setdefault(key, []).append(Target(row, task))
            self._targets_by_key = targets_by_key
        return self._targets_by_key

    def _hash_settings(self) -> str:
        """Return the hash of everything besides the messages that can change a response."""
        seed = None if self.model.is_greedy else self.seed
        labels = self.prompt_builder.kind.answer_format.vocabulary if self._needs_labels_in_key() else None
        return hash_json([self.model.key, seed, self.decode, labels])

    @property
    def expected_output_tokens(self) -> int:
        return self.prompt_builder.kind.answer_format.estimate_tokens(self.decode)

    def build_request(self, key: str, row: int) -> Request:
        prompt_builder = self.prompt_builder
        return Request(
            key,
            prompt_builder.build_messages(row),
            prompt_builder.labels,
            self.seed,
            prompt_builder.get_prefix(row),
            prompt_builder.none_label,
            text=prompt_builder.split.texts[row],
        )

    def get_prefix(self, row: int) -> PromptPrefix:
        return self.prompt_builder.get_prefix(row)

    def is_invalid_response(self, response: Answer, row: int) -> bool:
        text = self.prompt_builder.split.texts[row]
        return self.prompt_builder.kind.parse_response(response, text).reason in INVALID_CAUSES

    def get_sample_id(self, row: int) -> str:
        return self.prompt_builder.split.ids[row]

    def get_probe_images(self) -> Sequence[ImageFile]:
        return ()

    def get_rejection_hint(self, cause: FinishReason) -> str:
        if cause == "too_long":
            return "Use fewer --shots or less --context, or serve the model with a longer context"
        return "Check the options, the template and the account"

    def _needs_labels_in_key(self) -> bool:
        """Return whether the labels can change a response without changing the messages."""
        if self.decode != "generate":
            return True
        return self.model.reads_labels and not self.prompt_builder.is_label_list_in_prompt()


class CacheCoverage(NamedTuple):
    snapshot: str | None  # whose responses the run uses; None if no response names a snapshot
    missing_keys: set[str]  # the request keys that have no cached response from `snapshot`
    superseded_snapshots: dict[str, str]  # by missing key, another snapshot that has a cached response to it


@dataclass(frozen=True, eq=False)
class RequestPlan:
    """The samples and tasks that one model must answer for one run, before their prompts are rendered."""

    model: PromptedModel
    seed: int
    builders: Sequence[TaskRequestBuilder]
    requested_snapshot: str | None = None

    @property
    def target_count(self) -> int:
        return sum(len(builder.rows) for builder in self.builders)

    def build_requests(self) -> RunRequests:
        """Render every prompt, and return the requests."""
        targets_by_builder = {builder: builder.build_requests() for builder in self.builders}
        keys = [key for targets_by_key in targets_by_builder.values() for key in targets_by_key]
        return RunRequests(self, targets_by_builder, keys)


_RequestEntry = tuple[str, TaskRequestBuilder, Sequence[Target]]  # a request's key, builder and targets


@dataclass(frozen=True, eq=False)
class RunRequests:
    """The requests of one plan. All their responses must come from one snapshot of the model."""

    plan: RequestPlan
    targets_by_builder: Mapping[TaskRequestBuilder, TargetsByKey]
    keys: Sequence[str]

    def order_by_prefix(self, keys: Container[str]) -> list[_RequestEntry]:
        """Return the requests in `keys`, ordered so that those with the same prompt prefix are adjacent."""
        entries_by_prefix: dict[PromptPrefix, list[_RequestEntry]] = defaultdict(list)
        for builder, targets_by_key in self.targets_by_builder.items():
            for key, targets in targets_by_key.items():
                if key in keys:
                    entries_by_prefix[builder.get_prefix(targets[0].row)].append((key, builder, targets))
        return [entry for entries in entries_by_prefix.values() for entry in entries]

    def look_up_coverage(self, cache: ResponseCache) -> CacheCoverage:
        """Return the snapshot whose responses the run uses, and the keys that `cache` lacks for it."""
        keys_by_snapshot = cache.find_cached_keys(self.keys)
        # A response that names no snapshot can be combined with any snapshot.
        required_keys = set(self.keys) - keys_by_snapshot.pop(None, set())
        snapshot = self.plan.requested_snapshot or self._select_snapshot(
            keys_by_snapshot, required_keys, cache
        )
        missing_keys = required_keys - keys_by_snapshot.get(snapshot, set())
        superseded_snapshots = {
            key: name for name, keys in keys_by_snapshot.items() if name for key in missing_keys & keys
        }
        return CacheCoverage(snapshot, missing_keys, superseded_snapshots)

    def _select_snapshot(
        self, keys_by_snapshot: dict[str | None, set[str]], required_keys: set[str], cache: ResponseCache
    ) -> str | None:
        """Return a snapshot that covers all `required_keys`, since it needs no request, or else the latest.

        Only the latest snapshot can still be sent requests. If it is unknown, the one with the most cached
        responses is returned.
        """
        latest_snapshot = cache.get_latest_snapshot(self.plan.model.key)
        complete_snapshots = [
            snapshot for snapshot, keys in keys_by_snapshot.items() if required_keys <= keys
        ]
        if (
            latest_snapshot
            and keys_by_snapshot
            and (latest_snapshot in complete_snapshots or not complete_snapshots)
        ):
            return latest_snapshot
        candidates = complete_snapshots or list(keys_by_snapshot)
        return max(candidates, key=lambda snapshot: len(keys_by_snapshot[snapshot]), default=None)
