"""The base class of the neural classifiers, with length-sorted batching and inference."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from harness.core.array_types import FloatArray
from harness.core.console import ProgressBar, log_info
from harness.tasks.kind import TaskKind
from harness.training.classifier import ClassifierInputs

SHAPE_FILENAME = "shape.json"  # the constructor arguments of a saved network
_GPU_MAX_BATCH_TOKENS = 16_384
_CPU_MAX_BATCH_TOKENS = 2048  # small enough for the CPU's caches


@dataclass(frozen=True)
class TokenizedInputs:
    rows: list[dict[str, list[int]]]  # `input_ids`, and the tokenizer's other per-token outputs
    pad_token_id: int
    truncated_context_count: int  # inputs whose context was truncated
    truncated_text_count: int  # inputs whose text was truncated

    @property
    def lengths(self) -> list[int]:
        return [len(row["input_ids"]) for row in self.rows]

    def batch_by_length(self, max_batch_tokens: int) -> Iterator[list[int]]:
        """Yield batches of row indices, longest first, with at most `max_batch_tokens` including padding."""
        lengths = self.lengths
        order = np.argsort(lengths, kind="stable")[::-1].tolist()
        start = 0
        while start < len(order):
            batch_size = max(1, max_batch_tokens // lengths[order[start]])
            yield order[start : start + batch_size]
            start += batch_size

    def collate(self, rows: Sequence[int], device: torch.device) -> dict[str, Tensor]:
        """Return the inputs of `rows` and their attention mask, padded to shape (rows, max length)."""
        columns = {name: [torch.tensor(self.rows[row][name]) for row in rows] for name in self.rows[0]}
        columns["attention_mask"] = [torch.ones_like(ids) for ids in columns["input_ids"]]
        return {
            name: pad_sequence(values, True, self.pad_token_id if name == "input_ids" else 0).to(device)
            for name, values in columns.items()
        }

    def report_truncation(self, description: str) -> dict[str, int]:
        """Log any truncation, and return its counts. `description` is a plural noun for the inputs."""
        if self.truncated_context_count or self.truncated_text_count:
            log_info(
                f"Of {len(self.rows):,} {description}, {self.truncated_context_count:,} had their context "
                f"truncated to fit --max-length, and {self.truncated_text_count:,} their text."
            )
        return {
            "inputs": len(self.rows),
            "context": self.truncated_context_count,
            "text": self.truncated_text_count,
        }


class Network(nn.Module):
    """Maps a batch of tokens to logits, one tensor per task."""

    dtype = "float32"  # of the arithmetic; the weights stay in float32

    def tokenize(self, inputs: ClassifierInputs) -> TokenizedInputs:
        raise NotImplementedError

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def enter_autocast(self) -> AbstractContextManager[Any]:
        if self.dtype == "float32":
            return nullcontext()
        return torch.autocast(self.device.type, getattr(torch, self.dtype))

    def predict_proba(self, inputs: ClassifierInputs, kinds: Sequence[TaskKind]) -> list[FloatArray]:
        tokens = self.tokenize(inputs)
        tokens.report_truncation("inputs")
        return self.compute_probabilities(tokens, kinds)

    def compute_probabilities(self, tokens: TokenizedInputs, kinds: Sequence[TaskKind]) -> list[FloatArray]:
        heads = zip(kinds, self.compute_outputs(tokens, "classifying"), strict=True)
        return [kind.apply_activation(logits.double()).numpy() for kind, logits in heads]

    def compute_outputs(self, tokens: TokenizedInputs, title: str) -> list[Tensor]:
        """Return each head's outputs on the CPU, in input order. `title` labels the progress bar."""
        self.eval()
        max_batch_tokens = _GPU_MAX_BATCH_TOKENS if self.device.type == "cuda" else _CPU_MAX_BATCH_TOKENS
        order, outputs = [], []
        with torch.no_grad(), self.enter_autocast(), ProgressBar(title, len(tokens.rows)) as progress:
            for rows in tokens.batch_by_length(max_batch_tokens):
                order += rows
                batch = tokens.collate(rows, self.device)
                outputs.append([head_output.cpu() for head_output in self(**batch)])
                progress.advance(len(rows))
        inverse_order = np.argsort(order).tolist()
        return [torch.cat(head_outputs)[inverse_order] for head_outputs in zip(*outputs, strict=True)]
