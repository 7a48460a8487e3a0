"""The base class of the local adapters, which tokenizes requests and selects the decoding method."""

import gc
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import groupby, islice
from operator import attrgetter
from typing import Any

from harness.core.answer_formats import AnswerFormat, MultiLabelFormat, SingleLabelFormat
from harness.core.capabilities import Capabilities
from harness.core.config import ModelSpec
from harness.core.errors import RunAbortedError
from harness.core.model_reference import ModelReference, resolve_model_reference, translate_model_errors
from harness.core.protocols import Answer, JsonDict, ModelConfig, Request, TokenUsage, UnsupportedSettingError

from .chat_template import ChatFormatter
from .label_scoring import score_labels
from .label_trie import MIN_LABEL_MASS, BranchLogits, LabelTokenIds, LabelTrie
from .multilabel import decode_constrained_label_lists, score_checklists
from .prompt import GenerationOutput, PromptGroup, TokenizedPrompt

# Without --max-tokens, the output limit is the length of the longest label plus one of these.
_EXTRA_OUTPUT_TOKENS = 32
_EXTRA_REASONING_TOKENS = 2048
_TOKENIZATION_BATCH_SIZE = 2048  # in requests; also the maximum size of a `PromptGroup`


class LocalAdapter:
    """A `Provider` for a model that runs in this process.

    A subclass implements `load`, `score`, `generate` and `generate_constrained`. The last three receive only
    prompts that fit in `context_length`, and may yield their results in any order.
    """

    provider: str
    capabilities: Capabilities
    out_of_memory_hint: str
    dtype: str
    context_length: int

    def __init__(
        self,
        name: str,
        settings: ModelConfig,
        model_reference: ModelReference | None = None,
        *,
        min_label_mass: float = MIN_LABEL_MASS,
    ) -> None:
        """Validate `settings` without loading the weights.

        A Ray replica passes the `model_reference` that its driver resolved. Label probabilities are reported
        only if the labels' total probability is at least `min_label_mass` times that of the top token.
        """
        self.capabilities.require_support(name, ModelSpec(name, settings))
        if settings.decode == "score" and settings.temperature:
            reason = (
                f"{name} is a local model, which does not support --temperature above 0 with --decode score"
            )
            raise UnsupportedSettingError("temperature", reason, "Remove --temperature")
        self.name, self.settings = name, settings
        self.model_reference = model_reference or resolve_model_reference(name, settings.base_directory)
        self.temperature = settings.temperature or 0.0
        self._min_label_mass = min_label_mass
        self.engine: Any = None
        self._label_tries: dict[tuple[tuple[str, ...], LabelTokenIds], LabelTrie] = {}

    @cached_property
    def chat_formatter(self) -> ChatFormatter:
        with translate_model_errors(self.name, self.out_of_memory_hint):
            return ChatFormatter(self.model_reference, self.settings)

    @property
    def identity(self) -> JsonDict:
        """The settings that can change a response. Its keys and values are hashed into cache keys."""
        identity = {
            "provider": self.provider,
            "revision": self.model_reference.revision,
            "dtype": self.dtype,
            "temperature": self.temperature,
            "greedy": not self.temperature,
            "max_tokens": None if self.settings.decode == "constrained" else self.settings.max_tokens,
            "reasoning_effort": self.settings.reasoning_effort,
            **self.chat_formatter.identity,
        }
        if self.settings.decode == "score":
            identity["probabilities"] = "at the stated label"
        return identity

    def load(self) -> None:
        """Load the weights, and set `engine` and `context_length`."""
        raise NotImplementedError

    def unload(self) -> None:
        self.engine = None
        gc.collect()

    def score(self, groups: Iterable[PromptGroup]) -> Iterator[tuple[TokenizedPrompt, BranchLogits]]:
        """Yield each prompt with its logits at the branch points of its label trie."""
        raise NotImplementedError

    def generate(self, groups: Iterable[PromptGroup]) -> Iterator[tuple[TokenizedPrompt, GenerationOutput]]:
        """Yield each prompt with the output of unconstrained generation."""
        raise NotImplementedError

    def generate_constrained(self, groups: Iterable[PromptGroup]) -> Iterator[tuple[Request, Answer]]:
        """Yield each request with a response that is constrained to one of its labels."""
        raise NotImplementedError

    def answer(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Answer]]:
        """Yield each request with its response, in any order, and then unload the weights."""
        try:
            yield from self.answer_without_unloading(requests)
        finally:
            self.unload()

    def answer_without_unloading(self, requests: Iterable[Request]) -> Iterator[tuple[Request, Answer]]:
        too_long_requests: list[Request] = []
        with translate_model_errors(self.name, self.out_of_memory_hint):
            if self.engine is None:
                self.load()
            all_groups = self._tokenize_requests(requests, too_long_requests)
            for decode, groups in groupby(all_groups, self._select_decoding_function):
                yield from decode(self, groups)
        for request in too_long_requests:
            yield request, Answer("", "too_long")

    def _select_decoding_function(self, group: PromptGroup) -> _DecodingFunction:
        format_class = type(group[0].request.answer_format)
        return _DECODING_FUNCTIONS.get((self.settings.decode, format_class), _generate_responses)

    def _tokenize_requests(
        self, requests: Iterable[Request], too_long_requests: list[Request]
    ) -> Iterator[PromptGroup]:
        """Yield the prompts that fit in the context together with their longest label.

        The other requests are appended to `too_long_requests`.
        """
        formatter = self.chat_formatter
        extra_tokens = _EXTRA_REASONING_TOKENS if formatter.needs_reasoning_budget else _EXTRA_OUTPUT_TOKENS
        for answer_format, format_requests in groupby(requests, attrgetter("answer_format")):
            label_token_ids = formatter.tokenize_labels(answer_format.choices)
            longest_responses = answer_format.list_longest_answers(self.settings.decode)
            # The default applies to free text, which has no labels.
            required_tokens = max(map(len, formatter.tokenize_labels(longest_responses)), default=1)
            token_limit = self.settings.max_tokens or required_tokens + extra_tokens
            while batch := list(islice(format_requests, _TOKENIZATION_BATCH_SIZE)):
                group = []
                encoded_prompts = formatter.encode([request.messages for request in batch])
                for request, tokens in zip(batch, encoded_prompts, strict=True):
                    available_tokens = self.context_length - len(tokens)
                    if available_tokens < required_tokens:
                        too_long_requests.append(request)
                    else:
                        max_new_tokens = min(token_limit, available_tokens)
                        group.append(TokenizedPrompt(request, tokens, max_new_tokens, label_token_ids))
                if group:
                    yield group

    def get_label_trie(self, prompt: TokenizedPrompt) -> LabelTrie:
        key = prompt.request.labels, prompt.label_token_ids
        if key not in self._label_tries:
            reasoning_tokens = self.chat_formatter.reasoning_tokens
            self._label_tries[key] = LabelTrie(*key, reasoning_tokens, self._min_label_mass)
        return self._label_tries[key]

    def require_no_reasoning(self, prompt: TokenizedPrompt, logits: BranchLogits) -> None:
        """Raise RunAbortedError if `logits` show that the model starts to reason instead of stating a label.

        Some models do so although their chat template does not mention reasoning.
        """
        if self.get_label_trie(prompt).starts_reasoning(logits):
            raise RunAbortedError(
                "The model starts to reason where --decode constrained would force a label. "
                "Use --decode generate or --decode score, which let it finish reasoning."
            )

    def build_answer(self, prompt: TokenizedPrompt, output: GenerationOutput) -> Answer:
        """Return `output` as an `Answer`. The stop token counts as usage, but is omitted from the text."""
        tokens = output.tokens
        usage = TokenUsage(len(prompt.tokens), len(tokens))
        if output.has_stop_token and tokens[-1] in self.chat_formatter.stop_tokens:
            tokens = tokens[:-1]
        text = self.chat_formatter.decode(tokens)
        return Answer(text, "stop" if output.has_stop_token else "truncated", usage, model=self.name)


def _generate_responses(
    adapter: LocalAdapter, groups: Iterable[PromptGroup]
) -> Iterator[tuple[Request, Answer]]:
    for prompt, output in adapter.generate(groups):
        yield prompt.request, adapter.build_answer(prompt, output)


type _DecodingFunction = Callable[[LocalAdapter, Iterable[PromptGroup]], Iterator[tuple[Request, Answer]]]

# By --decode mode and answer format. Unconstrained generation is the same for every format.
_DECODING_FUNCTIONS: dict[tuple[str, type[AnswerFormat]], _DecodingFunction] = {
    ("score", SingleLabelFormat): score_labels,
    ("score", MultiLabelFormat): score_checklists,
    ("constrained", SingleLabelFormat): lambda adapter, groups: adapter.generate_constrained(groups),
    ("constrained", MultiLabelFormat): decode_constrained_label_lists,
}
