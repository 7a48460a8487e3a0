"""The engine with prefix caching: each shared prefix is computed once, and batches have no padding.

It runs transformers' model classes, and replaces only their attention function.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.core.hardware import raise_mmap_threshold

from ..local.label_trie import BranchLogits, BranchPoints, LogitMarginFunction, TokenIds, TokenSequence
from .attention import ATTENTION_IMPLEMENTATION
from .batching import (
    count_unshared_tokens,
    find_common_prefix,
    find_shared_prefixes,
    partition_into_batches,
    split_batch_on_oom,
)
from .generation import GenerationBatch
from .kv_cache import Decoder, PrefixKVCache
from .precision import (
    NEAR_TIE_MARGIN,
    build_float32_decoder,
    keep_residual_in_float32,
    needs_float32_scores,
    replace_linear_layers,
)
from .quantization import Int8Linear
from .worker_threads import run_on_worker_threads

# These have plain softmax attention, rotary position embeddings and a linear LM head. Each is tested against
# transformers' forward pass.
PREFIX_ENGINE_ARCHITECTURES = (
    "llama",
    "mistral",
    "ministral3",
    "mistral3",
    "qwen2",
    "qwen3",
    "gemma3",
    "gemma3_text",
)

_RESCORED_TOKEN_COUNT = 8  # the top token in float32 is assumed to be among this many top tokens in 16 bits
_MIN_CPU_KV_CACHE_BYTES = 400_000_000  # per batch; a quarter of the weights' size is used if that is larger


class _Batch(NamedTuple):
    prompts: dict[int, TokenSequence]  # by prompt index, in lexicographic order of the tokens
    shared_prefixes: dict[int, TokenIds]  # by prompt index
    prefix_cache: PrefixKVCache  # contains `shared_prefixes`, computed in float32

    def replace_prompts(self, prompts: dict[int, TokenSequence]) -> _Batch:
        return self._replace(prompts=prompts)

    def create_kv_cache(self, decoder: Decoder, max_new_tokens: int) -> PrefixKVCache:
        """Return a KV cache with the shared prefixes, and slots for each prompt plus `max_new_tokens`."""
        shared_prefixes = sorted({self.shared_prefixes[index] for index in self.prompts})
        prompt_slot_count = sum(count_unshared_tokens(self.prompts.values()))
        kv_cache = PrefixKVCache(decoder, prompt_slot_count + (max_new_tokens + 1) * len(self.prompts))
        kv_cache.copy_prefixes_from(self.prefix_cache, shared_prefixes)
        return kv_cache


class _TopTwoTokens(NamedTuple):
    first: int
    second: int
    margin: float  # in logits


class PrefixEngine:
    """Scores labels and generates text with a model of one of `PREFIX_ENGINE_ARCHITECTURES`."""

    def __init__(self, model: Any, use_int8: bool = False, near_tie_margin: float = NEAR_TIE_MARGIN) -> None:
        """Modify `model` in place. A logit margin below `near_tie_margin` is recomputed in float32."""
        self._near_tie_margin = near_tie_margin
        module = model.get_decoder()
        module.set_attn_implementation(ATTENTION_IMPLEMENTATION)
        self._lm_head = model.get_output_embeddings()
        is_on_gpu = model.device.type == "cuda"
        # A CPU is fastest on forward passes that fit in its caches, and a GPU on large ones.
        max_forward_tokens = 8192 if is_on_gpu else 512
        attention_dtype = torch.float32 if needs_float32_scores(module.config.model_type) else model.dtype
        self._decoder = Decoder(module, attention_dtype, max_forward_tokens)
        self._float32_decoder = self._decoder  # unless a separate one is both needed and possible
        if model.dtype != torch.float32 or use_int8:
            if not getattr(model.config, "quantization_config", None):
                float32_module = build_float32_decoder(module)
                self._float32_decoder = Decoder(float32_module, torch.float32, max_forward_tokens)
            keep_residual_in_float32(module, model.dtype)
        self._resolves_near_ties = self._float32_decoder is not self._decoder

        self._worker_count = 2 if model.device.type == "cpu" and torch.get_num_threads() % 2 == 0 else 1
        self._recent_prefix_caches: deque[PrefixKVCache] = deque(maxlen=self._worker_count)
        if is_on_gpu:
            kv_cache_bytes = torch.cuda.mem_get_info()[0] // 4
        else:
            raise_mmap_threshold()
            kv_cache_bytes = max(_MIN_CPU_KV_CACHE_BYTES, model.get_memory_footprint() // 4)
        bytes_per_slot = self._decoder.allocate_kv_cache(1).nbytes
        self._max_batch_tokens = max(1, kv_cache_bytes // bytes_per_slot)
        if use_int8:
            replace_linear_layers(module, Int8Linear)

    def score(
        self,
        prompts: Sequence[TokenSequence],
        branch_points: BranchPoints,
        compute_margin: LogitMarginFunction,
    ) -> Iterator[tuple[int, BranchLogits]]:
        """Yield each prompt's index and its logits at `branch_points`, in any order.

        `compute_margin` returns the logit margin that decides whether a prompt is in a near tie.
        """
        score_batch = partial(self._score_batch, branch_points, compute_margin)
        return self._run_in_batches(prompts, _count_branch_tokens(branch_points), score_batch)

    def generate(self, generation: GenerationBatch) -> Iterator[tuple[int, list[int]]]:
        """Yield each prompt's index and its generated tokens, in any order."""
        generate_batch = partial(self._generate_batch, generation)
        return self._run_in_batches(generation.prompts, max(generation.max_new_tokens), generate_batch)

    def _run_in_batches[Result](
        self,
        prompts: Sequence[TokenSequence],
        max_new_tokens: int,
        run_batch: Callable[[_Batch], Iterator[tuple[int, Result]]],
    ) -> Iterator[tuple[int, Result]]:
        shared_prefixes = find_shared_prefixes(prompts)

        @torch.inference_mode()
        def build_and_run_batch(indices: list[int]) -> Iterator[tuple[int, Result]]:
            batch_prompts = {index: prompts[index] for index in indices}
            batch_prefixes = {index: shared_prefixes[index] for index in indices}
            prefix_cache = self._prefill_prefixes(sorted(set(batch_prefixes.values())))
            yield from run_batch(_Batch(batch_prompts, batch_prefixes, prefix_cache))

        if self._worker_count > 1:  # otherwise every worker would compute the common prefix
            self._prefill_prefixes([find_common_prefix(prompts)])
        batches = partition_into_batches(prompts, max_new_tokens, self._max_batch_tokens, self._worker_count)
        batch_results = (split_batch_on_oom(build_and_run_batch, indices) for indices in batches)
        return run_on_worker_threads(batch_results, self._worker_count)

    @torch.inference_mode()
    def _prefill_prefixes(self, prefixes: list[TokenIds]) -> PrefixKVCache:
        """Return a float32 KV cache that contains `prefixes`, reusing those of recent batches."""
        recent_caches = self._recent_prefix_caches.copy()  # another worker may append to the original
        for recent_cache in recent_caches:
            if all(map(recent_cache.has_prefix, prefixes)):
                return recent_cache
        prefix_cache = PrefixKVCache(self._float32_decoder, sum(count_unshared_tokens(prefixes)))
        for recent_cache in recent_caches:
            prefix_cache.copy_prefixes_from(recent_cache, prefixes)
        prefix_cache.add_prefixes(prefixes)
        prefix_cache.compute_pending_tokens()
        self._recent_prefix_caches.append(prefix_cache)
        return prefix_cache

    def _score_batch(
        self, branch_points: BranchPoints, compute_margin: LogitMarginFunction, batch: _Batch
    ) -> Iterator[tuple[int, BranchLogits]]:
        tied_prompts = {}
        for index, branch_logits in self._compute_branch_logits(self._decoder, batch, branch_points):
            if self._resolves_near_ties and compute_margin(branch_logits) < self._near_tie_margin:
                tied_prompts[index] = batch.prompts[index]
            else:
                yield index, branch_logits
        if tied_prompts:
            tied_batch = batch.replace_prompts(tied_prompts)
            yield from self._compute_branch_logits(self._float32_decoder, tied_batch, branch_points)

    def _compute_branch_logits(
        self, decoder: Decoder, batch: _Batch, branch_points: BranchPoints
    ) -> list[tuple[int, BranchLogits]]:
        """Return each prompt's index and logits. All prompts and their branches share one KV cache."""
        kv_cache = batch.create_kv_cache(decoder, _count_branch_tokens(branch_points))
        branches = sorted(branch_points)
        sequences = []
        for tokens in batch.prompts.values():
            prompt_slots = kv_cache.add_sequence(tokens)
            for branch in branches:
                sequences.append(kv_cache.add_sequence(branch, prompt_slots) if branch else prompt_slots)
        # The shape is (prompts, branches, hidden_size).
        hidden_states = kv_cache.compute_pending_tokens(sequences).unflatten(0, (-1, len(branches)))
        logits_by_index: dict[int, BranchLogits] = {index: {} for index in batch.prompts}
        for branch, branch_states in zip(branches, hidden_states.unbind(1), strict=True):
            logits = branch_states.float() @ self._lm_head.weight[branch_points[branch]].float().T
            relative_logits = logits - self._compute_logits(branch_states).amax(-1, keepdim=True)
            for branch_logits, row in zip(logits_by_index.values(), relative_logits.tolist(), strict=True):
                branch_logits[branch] = row
        return list(logits_by_index.items())

    def _generate_batch(self, generation: GenerationBatch, batch: _Batch) -> Iterator[tuple[int, list[int]]]:
        """Run the decode loop, and yield each prompt's index and completion as soon as it finishes."""
        kv_cache = batch.create_kv_cache(self._decoder, max(generation.max_new_tokens))
        slot_mappings = {index: kv_cache.add_sequence(tokens) for index, tokens in batch.prompts.items()}
        completions: dict[int, list[int]] = {index: [] for index in slot_mappings}  # of unfinished prompts
        rngs = {index: Random(generation.seeds[index]) for index in slot_mappings}
        while completions:
            running = list(completions)
            hidden_states = kv_cache.compute_pending_tokens([slot_mappings[index] for index in running])
            if self._resolves_near_ties and not generation.temperature:
                tokens = self._resolve_near_ties(batch, completions, hidden_states, generation.branch_points)
            else:
                logits = self._compute_logits(hidden_states)
                tokens = generation.sample_next_tokens(logits, [rngs[index] for index in running]).tolist()
            for index, token in zip(running, tokens, strict=True):
                completion = completions[index]
                completion.append(token)
                if token in generation.stop_tokens or len(completion) == generation.max_new_tokens[index]:
                    yield index, completions.pop(index)
                else:
                    slot_mappings[index] = kv_cache.add_sequence([token], slot_mappings[index])

    def _resolve_near_ties(
        self,
        batch: _Batch,
        completions: dict[int, list[int]],
        hidden_states: Tensor,
        branch_points: BranchPoints,
    ) -> list[int]:
        """Return each completion's greedy next token. A near tie with a label token is decided in float32."""
        top_tokens = dict(zip(completions, self._find_top_two_tokens(hidden_states), strict=True))
        tied_sequences: dict[int, TokenSequence] = {}
        for index, top_two in top_tokens.items():
            label_tokens = branch_points.get(tuple(completions[index]), ())
            is_near_tie = top_two.margin < self._near_tie_margin
            if is_near_tie and (top_two.first in label_tokens or top_two.second in label_tokens):
                tied_sequences[index] = [*batch.prompts[index], *completions[index]]
        if tied_sequences:
            tied_batch = batch.replace_prompts(tied_sequences)
            kv_cache = tied_batch.create_kv_cache(self._float32_decoder, max_new_tokens=0)
            slot_mappings = [kv_cache.add_sequence(tokens) for tokens in tied_sequences.values()]
            float32_states = kv_cache.compute_pending_tokens(slot_mappings)
            top_tokens.update(zip(tied_sequences, self._find_top_two_tokens(float32_states), strict=True))
        return [top_two.first for top_two in top_tokens.values()]

    def _find_top_two_tokens(self, hidden_states: Tensor) -> list[_TopTwoTokens]:
        """Return the two most likely tokens for each row of `hidden_states`.

        16-bit logits are too coarse to rank close tokens, so the top candidates are rescored in float32.
        """
        candidates = self._compute_logits(hidden_states).topk(_RESCORED_TOKEN_COUNT).indices
        logits = torch.linalg.vecdot(self._lm_head.weight[candidates].float(), hidden_states[:, None])
        top_two = logits.topk(2)
        token_pairs = candidates.gather(1, top_two.indices).tolist()
        margins = (top_two.values[:, 0] - top_two.values[:, 1]).tolist()
        return [
            _TopTwoTokens(first, second, margin)
            for (first, second), margin in zip(token_pairs, margins, strict=True)
        ]

    def _compute_logits(self, hidden_states: Tensor) -> Tensor:
        logits: Tensor = self._lm_head(hidden_states.to(self._lm_head.weight.dtype))
        return logits


def _count_branch_tokens(branch_points: BranchPoints) -> int:
    """Return an upper bound on the KV cache slots that the paths to `branch_points` add to one prompt."""
    return sum(count_unshared_tokens(sorted(branch_points)))
