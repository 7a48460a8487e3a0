"""The inputs of text generation on a transformers engine, and next-token sampling."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from ..local.label_trie import BranchPoints, TokenSequence


class GenerationBatch(NamedTuple):
    prompts: Sequence[TokenSequence]
    max_new_tokens: Sequence[int]  # per prompt
    stop_tokens: set[int]
    branch_points: BranchPoints  # where a near tie can change the label
    temperature: float
    seeds: Sequence[str]  # per prompt, so that a sampled response does not depend on its batch

    def sample_next_tokens(self, logits: Tensor, rngs: Sequence[Random]) -> Tensor:
        """Return one token id per row of `logits`, (rows, vocabulary), with one of `rngs` per row.

        Decoding is greedy at temperature 0, and otherwise uses inverse transform sampling.
        """
        if not self.temperature:
            return logits.argmax(-1)
        cumulative = (logits.float() / self.temperature).softmax(-1).cumsum(-1)
        uniform_draws = torch.tensor([[rng.random()] for rng in rngs], device=logits.device)
        return torch.searchsorted(cumulative, uniform_draws * cumulative[:, -1:]).flatten()
