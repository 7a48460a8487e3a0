"""The adapter for local models on vLLM's offline engine."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from itertools import count, islice
from typing import Any, NamedTuple

from harness.core.capabilities import VLLM
from harness.core.errors import InputError, RunAbortedError, summarize_error
from harness.core.model_reference import ModelReference
from harness.core.process_state import count_references, set_environment_defaults
from harness.core.protocols import Answer, JsonDict, ModelConfig, Request

from .local.base import LocalAdapter
from .local.label_trie import BranchLogits, TokenIds
from .local.prompt import GenerationOutput, PromptGroup, TokenizedPrompt

_MAX_IN_FLIGHT_REQUESTS = 1024  # enough to saturate the engine
_MAX_LOGPROB_TOKEN_IDS = 128  # per engine request
_REQUEST_IDS = count()
# These engine arguments do not affect the responses, so they are excluded from the cache key.
_NON_IDENTITY_ENGINE_ARGS = {
    "gpu_memory_utilization",
    "max_num_seqs",
    "max_num_batched_tokens",
    "enforce_eager",
    "hf_token",
}


class _EngineRequest(NamedTuple):
    """A request that scores some of the tokens after `branch`, or generates text if `branch` is None."""

    branch: TokenIds | None
    sampling_params: Any


type _EngineRequestBuilder = Callable[[TokenizedPrompt], Iterable[_EngineRequest]]


@dataclass
class _PromptState:
    """A submitted prompt, and the results of its engine requests so far."""

    prompt: TokenizedPrompt
    unfinished_count: int = 0
    logits: dict[TokenIds, dict[int, float]] = field(default_factory=dict)  # by branch and token
    output: GenerationOutput = field(default_factory=lambda: GenerationOutput([], has_stop_token=False))

    def record_completion(self, request: _EngineRequest, completion: Any) -> None:
        """Store vLLM's `CompletionOutput` for `request`. After an abort, the prompt remains unfinished."""
        if completion.finish_reason not in ("stop", "length"):
            return
        self.unfinished_count -= 1
        if request.branch is None:
            self.output = GenerationOutput(list(completion.token_ids), completion.finish_reason == "stop")
            return
        # vLLM always includes the sampled token in `logprobs`. At temperature 0, that is the top token.
        [logprobs], [top_token] = completion.logprobs, completion.token_ids
        logit_by_token = self.logits.setdefault(request.branch, {})
        for token in request.sampling_params.logprob_token_ids:
            logit_by_token[token] = logprobs[token].logprob - logprobs[top_token].logprob


class Adapter(LocalAdapter):
    """Submits token ids to vLLM's `LLMEngine`, which does the batching and prefix caching."""

    provider = "vllm"
    capabilities = VLLM
    out_of_memory_hint = (
        "Try --engine-arg with max_model_len=4096, gpu_memory_utilization=0.8, tensor_parallel_size=2 "
        "or quantization=fp8."
    )

    def __init__(
        self, name: str, settings: ModelConfig, model_reference: ModelReference | None = None
    ) -> None:
        super().__init__(name, settings, model_reference)
        is_gemma = self.model_reference.config.get("model_type", "").startswith("gemma3")
        self.dtype = "bfloat16" if is_gemma and settings.dtype == "auto" else settings.dtype

    @property
    def identity(self) -> JsonDict:
        engine_args = self.settings.engine_args
        return super().identity | {
            name: engine_args[name] for name in sorted(engine_args) if name not in _NON_IDENTITY_ENGINE_ARGS
        }

    @property
    def engine_arguments(self) -> JsonDict:
        """The keyword arguments of `vllm.LLM`. Those from --engine-arg override the defaults."""
        defaults = {
            "model": self.model_reference.name,
            "revision": self.model_reference.pinned_revision,
            "dtype": self.dtype,
            "enable_prefix_caching": True,
            "max_model_len": -1,  # the maximum that fits in memory
            "generation_config": "vllm",  # ignores the penalties and sampling in generation_config.json
        }
        if "vision_config" in self.model_reference.config:
            defaults["language_model_only"] = True
        return {**defaults, **self.settings.engine_args}

    def load(self) -> None:
        with _set_vllm_environment():
            self._start_engine()

    def _start_engine(self) -> None:
        from vllm import LLM
        from vllm.platforms import current_platform

        if not current_platform.device_type:
            raise InputError(
                f"vLLM found no GPU. Check the driver with nvidia-smi, or use transformers:{self.name}."
            )
        try:
            self.engine = LLM(**self.engine_arguments).llm_engine
        except TypeError as error:
            raise InputError(f"vLLM rejected the engine arguments ({error}). Check --engine-arg.") from None
        except RuntimeError as error:  # from the engine process, which has logged the cause
            raise RunAbortedError(
                f"vLLM did not start ({summarize_error(error)}). The most common cause is insufficient GPU "
                f"memory. {self.out_of_memory_hint}"
            ) from None
        self.context_length = self.engine.model_config.max_model_len

    def unload(self) -> None:
        if self.engine is not None:
            self.engine.engine_core.shutdown()
        super().unload()

    def score(self, groups: Iterable[PromptGroup]) -> Iterator[tuple[TokenizedPrompt, BranchLogits]]:
        def build_requests(prompt: TokenizedPrompt) -> Iterator[_EngineRequest]:
            for branch in self.get_label_trie(prompt).branch_points:
                yield from self._build_scoring_requests(prompt, branch)

        for state in self._run_engine(groups, build_requests):
            yield state.prompt, self._collect_branch_logits(state)

    def generate(self, groups: Iterable[PromptGroup]) -> Iterator[tuple[TokenizedPrompt, GenerationOutput]]:
        for state in self._run_engine(groups, lambda prompt: [self._build_generation_request(prompt)]):
            yield state.prompt, state.output

    def generate_constrained(self, groups: Iterable[PromptGroup]) -> Iterator[tuple[Request, Answer]]:
        from vllm.sampling_params import StructuredOutputsParams

        def build_requests(prompt: TokenizedPrompt) -> Iterator[_EngineRequest]:
            # The constraint masks the reasoning tokens, so a separate request scores the first token.
            if self.get_label_trie(prompt).reasoning_tokens:
                yield from self._build_scoring_requests(prompt, ())
            constraint = StructuredOutputsParams(choice=list(prompt.request.labels))
            yield self._build_generation_request(prompt, structured_outputs=constraint)

        for state in self._run_engine(groups, build_requests):
            if state.logits:
                self.require_no_reasoning(state.prompt, self._collect_branch_logits(state))
            yield state.prompt.request, self.build_answer(state.prompt, state.output)

    def _run_engine(
        self, groups: Iterable[PromptGroup], build_requests: _EngineRequestBuilder
    ) -> Iterator[_PromptState]:
        """Step the engine, and yield each prompt's state once all of its requests have finished."""
        waiting = _iter_requests_in_prefix_order(groups, build_requests)
        running: dict[str, tuple[_PromptState, _EngineRequest]] = {}
        while True:
            for state, request in islice(waiting, _MAX_IN_FLIGHT_REQUESTS - len(running)):
                request_id = str(next(_REQUEST_IDS))
                running[request_id] = state, request
                tokens = [*state.prompt.tokens, *(request.branch or ())]
                engine_input = {"type": "token", "prompt_token_ids": tokens}
                self.engine.add_request(request_id, engine_input, request.sampling_params)
            if not running:
                return
            for request_output in self.engine.step():
                if request_output.finished:
                    state, request = running.pop(request_output.request_id)
                    state.record_completion(request, request_output.outputs[0])
                    if not state.unfinished_count:
                        yield state

    def _build_scoring_requests(self, prompt: TokenizedPrompt, branch: TokenIds) -> Iterator[_EngineRequest]:
        tokens = self.get_label_trie(prompt).branch_points[branch]
        for start in range(0, len(tokens), _MAX_LOGPROB_TOKEN_IDS):
            token_ids = tokens[start : start + _MAX_LOGPROB_TOKEN_IDS]
            # `logprobs` is not set, since its maximum is 20.
            params = _create_sampling_params(temperature=0.0, max_tokens=1, logprob_token_ids=token_ids)
            yield _EngineRequest(branch, params)

    def _build_generation_request(self, prompt: TokenizedPrompt, **extra_params: Any) -> _EngineRequest:
        if self.temperature:
            extra_params["seed"] = int(prompt.request.key[:8], 16)
        params = _create_sampling_params(
            temperature=self.temperature,
            max_tokens=prompt.max_new_tokens,
            stop_token_ids=sorted(self.chat_formatter.stop_tokens),
            **extra_params,
        )
        return _EngineRequest(None, params)

    def _collect_branch_logits(self, state: _PromptState) -> BranchLogits:
        branch_points = self.get_label_trie(state.prompt).branch_points
        return {
            branch: [logit_by_token[token] for token in branch_points[branch]]
            for branch, logit_by_token in state.logits.items()
        }


def _iter_requests_in_prefix_order(
    groups: Iterable[PromptGroup], build_requests: _EngineRequestBuilder
) -> Iterator[tuple[_PromptState, _EngineRequest]]:
    """Yield each group's requests sorted by prompt, so that consecutive ones hit vLLM's prefix cache."""
    for group in groups:
        for prompt in sorted(group, key=lambda prompt: prompt.tokens):
            requests = list(build_requests(prompt))
            state = _PromptState(prompt, unfinished_count=len(requests))
            for request in requests:
                yield state, request


def _create_sampling_params(**params: Any) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    return SamplingParams(output_kind=RequestOutputKind.FINAL_ONLY, detokenize=False, **params)


@count_references
def _set_vllm_environment() -> AbstractContextManager[None]:
    """Set the variables that vLLM reads on import and passes to its engine process."""
    return set_environment_defaults(
        {
            "VLLM_LOGGING_STREAM": "ext://sys.stderr",  # stdout is reserved for results
            "VLLM_LOGGING_LEVEL": "ERROR",
            "VLLM_NO_USAGE_STATS": "1",
        }
    )
