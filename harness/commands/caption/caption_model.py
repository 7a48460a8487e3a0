"""A model that generates descriptions: its cached responses, and the queue of its uncached requests."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.commands.caption.descriptions import parse_description
from harness.commands.caption.media import CaptionFailure
from harness.core.config import ModelSpec
from harness.core.protocols import Answer, FinishReason, ImageFile, Message, PromptPrefix, Request
from harness.core.serialization import hash_json
from harness.inference.model_registry import PromptedModel, get_capabilities, open_model
from harness.inference.request_queue import RequestQueue
from harness.inference.response_cache import ResponseCache

TYPICAL_DESCRIPTION_TOKENS = 130
_DEFAULT_MAX_TOKENS = 1024
_EMPTY_PREFIX = PromptPrefix(0, 0, "", "")


@dataclass(frozen=True)
class CaptionPrompt:
    file_name: str
    messages: Sequence[Message]
    # Identifies `images` in the cache key, since their bytes can change with the version of a decoder.
    image_source: object = None
    images: Sequence[ImageFile] = ()


class CaptionModel:
    def __init__(self, spec: ModelSpec, cache: ResponseCache, *, for_images: bool) -> None:
        self.model = _open_caption_model(spec, for_images)
        self._cache = cache
        identity = {name: value for name, value in self.model.identity.items() if not name.startswith("max_")}
        self._limit_independent_key = hash_json([self.model.name, identity, "whole"])

    def get_cached_response(self, prompt: CaptionPrompt) -> Answer | None:
        """Return the cached response to `prompt`, or None.

        A response that was not truncated is also stored under a key without the output limit. A change of
        --max-tokens therefore resends only the requests whose responses were truncated.
        """
        complete_response_key = _compute_request_key(self._limit_independent_key, prompt)
        if complete_response := self._cache.get_earliest(complete_response_key):
            return complete_response
        response = self._cache.get_earliest(_compute_request_key(self.model.key, prompt))
        if response and response.finish == "stop":
            self._cache.put(complete_response_key, response)
        return response

    def build_queue(
        self, prompts: Sequence[CaptionPrompt], probe_images: Sequence[ImageFile] = ()
    ) -> RequestQueue:
        """Return a queue of the uncached `prompts`. A probe request has `probe_images` as its images."""
        builder = _CaptionRequestBuilder(prompts, probe_images)
        queue = RequestQueue(self.model, self._cache, requires_single_snapshot=False)
        row_by_key = {_compute_request_key(self.model.key, prompt): row for row, prompt in enumerate(prompts)}
        queue.pending = {
            key: (builder, row)
            for key, row in row_by_key.items()
            if not self.get_cached_response(prompts[row])
        }
        queue.total_count = len(row_by_key)
        queue.cached_count = len(row_by_key) - len(queue.pending)
        if queue.cached_count:
            queue.builders_with_responses.add(builder)
        return queue


def _compute_request_key(model_key: str, prompt: CaptionPrompt) -> str:
    return hash_json([model_key, prompt.image_source, prompt.messages])


def _open_caption_model(spec: ModelSpec, for_images: bool) -> PromptedModel:
    """Return the model, with an output limit that allows for a description.

    An adapter's default limit is sized for a label, so `_DEFAULT_MAX_TOKENS` replaces it. The default is kept
    if it is higher, as for a reasoning model, or if the server sets the limit.
    """
    if "max_tokens" not in get_capabilities(spec, for_images=for_images).settings:
        return open_model(spec, for_images=for_images)
    settings = replace(spec.settings, max_tokens=spec.settings.max_tokens or _DEFAULT_MAX_TOKENS)
    model_with_limit = open_model(replace(spec, settings=settings), for_images=for_images)
    if model_with_limit.api is None:
        return model_with_limit
    default_model = open_model(spec)
    assert default_model.api
    default_limit = default_model.api.max_tokens
    return model_with_limit if default_limit and default_limit < _DEFAULT_MAX_TOKENS else default_model


@dataclass(frozen=True, eq=False)
class _CaptionRequestBuilder:
    """A `RequestBuilder` whose rows are indices into `prompts`."""

    prompts: Sequence[CaptionPrompt]
    probe_images: Sequence[ImageFile]
    decode = "generate"
    expected_output_tokens = TYPICAL_DESCRIPTION_TOKENS

    @property
    def rows(self) -> range:
        return range(len(self.prompts))

    def build_request(self, key: str, row: int) -> Request:
        prompt = self.prompts[row]
        return Request(key, prompt.messages, labels=(), seed=0, images=prompt.images)

    def get_prefix(self, row: int) -> PromptPrefix:
        return _EMPTY_PREFIX

    def is_invalid_response(self, answer: Answer, row: int) -> bool:
        return isinstance(parse_description(answer), CaptionFailure)

    def get_sample_id(self, row: int) -> str:
        return self.prompts[row].file_name

    def get_probe_images(self) -> Sequence[ImageFile]:
        return self.probe_images

    def get_rejection_hint(self, cause: FinishReason) -> str:
        if not self.probe_images:
            return "Check the options, --refine-prompt and the account"
        if cause == "too_long":
            return "Use fewer --frames or a smaller --frame-size, or serve the model with a longer context"
        return "Check that --model accepts images, and as many per request as --frames"
