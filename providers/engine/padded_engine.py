"""The engine for any architecture: left-padded batches through transformers' `generate`."""

from collections.abc import Iterator, Sequence
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from ..local.label_trie import BranchLogits, BranchPoints, LogitMarginFunction, TokenSequence
from .batching import split_batch_on_oom
from .generation import GenerationBatch


class PaddedEngine:
    """Has the interface of `PrefixEngine`, but shares no prefixes and does not resolve near ties."""

    def __init__(self, model: Any) -> None:
        self._model = model
        # This discards the penalties and sampling settings in the model's generation_config.json.
        model.generation_config = GenerationConfig(pad_token_id=0)
        self._max_batch_tokens = 16_384 if model.device.type == "cuda" else 4096

    def score(
        self, prompts: Sequence[TokenSequence], branch_points: BranchPoints, _: LogitMarginFunction
    ) -> Iterator[tuple[int, BranchLogits]]:
        """Yield each prompt's index and its logits at `branch_points`, in any order."""
        for indices in self._partition_by_length(prompts):
            yield from split_batch_on_oom(partial(self._score_batch, prompts, branch_points), indices)

    def generate(self, generation: GenerationBatch) -> Iterator[tuple[int, list[int]]]:
        """Yield each prompt's index and its generated tokens, in any order."""
        limits = generation.max_new_tokens
        for batch in self._partition_by_length(generation.prompts):
            for limit in {limits[index] for index in batch}:
                indices = [index for index in batch if limits[index] == limit]
                yield from split_batch_on_oom(partial(self._generate_batch, generation), indices)

    def _score_batch(
        self, prompts: Sequence[TokenSequence], branch_points: BranchPoints, indices: list[int]
    ) -> Iterator[tuple[int, BranchLogits]]:
        branch_logits: dict[int, BranchLogits] = {index: {} for index in indices}
        for branch, next_tokens in branch_points.items():
            sequences = [[*prompts[index], *branch] for index in indices]
            [logits] = self._run_model(sequences, max_new_tokens=1, output_logits=True).logits
            relative_logits = logits[:, next_tokens] - logits.amax(-1, keepdim=True)
            for index, row in zip(indices, relative_logits.tolist(), strict=True):
                branch_logits[index][branch] = row
        yield from branch_logits.items()

    def _generate_batch(
        self, generation: GenerationBatch, indices: list[int]
    ) -> Iterator[tuple[int, list[int]]]:
        rngs = [Random(generation.seeds[index]) for index in indices]

        def force_sampled_tokens(_: Tensor, logits: Tensor) -> Tensor:
            """Return one-hot scores, so that greedy search selects the tokens sampled with `rngs`."""
            tokens = generation.sample_next_tokens(logits, rngs)
            return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1.0)

        prompts = [generation.prompts[index] for index in indices]
        output = self._run_model(
            prompts,
            max_new_tokens=generation.max_new_tokens[indices[0]],
            eos_token_id=sorted(generation.stop_tokens),
            logits_processor=[force_sampled_tokens],
        )
        completions = output.sequences[:, len(prompts[0]) :].tolist()
        for index, tokens in zip(indices, completions, strict=True):
            yield index, _strip_padding(tokens, generation.stop_tokens)

    def _partition_by_length(self, prompts: Sequence[TokenSequence]) -> Iterator[list[int]]:
        """Yield batches of indices into `prompts`, in order of decreasing prompt length."""
        remaining = sorted(range(len(prompts)), key=lambda index: len(prompts[index]), reverse=True)
        while remaining:
            batch_size = max(1, self._max_batch_tokens // len(prompts[remaining[0]]))
            yield remaining[:batch_size]
            remaining = remaining[batch_size:]

    def _run_model(self, sequences: Sequence[TokenSequence], **generate_kwargs: Any) -> Any:
        """Return the output of `generate` for `sequences`, of which the first must be the longest."""
        width, device = len(sequences[0]), self._model.device
        input_ids = [[0] * (width - len(tokens)) + list(tokens) for tokens in sequences]
        attention_mask = [[0] * (width - len(tokens)) + [1] * len(tokens) for tokens in sequences]
        return self._model.generate(
            torch.tensor(input_ids, device=device),
            attention_mask=torch.tensor(attention_mask, device=device),
            do_sample=False,
            return_dict_in_generate=True,
            **generate_kwargs,
        )


def _strip_padding(tokens: list[int], stop_tokens: set[int]) -> list[int]:
    """Return `tokens` up to and including the first stop token."""
    for position, token in enumerate(tokens):
        if token in stop_tokens:
            return tokens[: position + 1]
    return tokens
