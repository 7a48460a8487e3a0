"""A BiLSTM whose embeddings are the hidden states of a frozen pretrained encoder."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from harness.core.files import write_json
from harness.core.model_reference import translate_model_errors
from harness.training.checkpoint import load_weights
from harness.training.classifier import ClassifierInputs, FitRequest
from harness.training.estimators.encoder import OUT_OF_MEMORY_HINT, PinnedEncoder
from harness.training.estimators.recurrent import RecurrentNetwork
from harness.training.network import SHAPE_FILENAME, TokenizedInputs
from harness.training.training_loop import train_network

_AVERAGED_LAYER_COUNT = 4  # the last layer alone is specialized to the pretraining task


class _FrozenEncoder:
    """Computes hidden states. It is not an `nn.Module`, so its owner neither trains nor saves the encoder."""

    def __init__(self, pinned: PinnedEncoder) -> None:
        self.encoder = pinned.load().eval()
        self._states_by_token_ids: dict[tuple[int, ...], Tensor] = {}
        self._remaining_cache_bytes = 0

    @contextmanager
    def cache_states(self, max_bytes: int) -> Iterator[None]:
        """Cache up to `max_bytes` of states, so that later epochs skip the encoder, the slowest part."""
        self._remaining_cache_bytes = max_bytes
        yield
        self._states_by_token_ids, self._remaining_cache_bytes = {}, 0

    def compute_states(self, batch: dict[str, Tensor]) -> Tensor:
        """Return the mean of the last layers' states, of shape (rows, tokens, hidden size)."""
        lengths = batch["attention_mask"].sum(1).tolist()
        keys = [tuple(ids[:length]) for ids, length in zip(batch["input_ids"].tolist(), lengths, strict=True)]
        if all(key in self._states_by_token_ids for key in keys):
            return pad_sequence([self._states_by_token_ids[key] for key in keys], batch_first=True).float()
        with torch.no_grad(), self.encoder.enter_autocast():
            layers = self.encoder.body(**batch, output_hidden_states=True).hidden_states
        states = torch.stack(layers[-_AVERAGED_LAYER_COUNT:]).mean(0).to(getattr(torch, self.encoder.dtype))
        for key, row in zip(keys, states, strict=True):
            if self._remaining_cache_bytes > 0 and key not in self._states_by_token_ids:
                self._states_by_token_ids[key] = row[: len(key)].clone()
                self._remaining_cache_bytes -= self._states_by_token_ids[key].nbytes
        return states.float()


class BiLstmOnEncoder(RecurrentNetwork):
    """The constructor's parameter names are keys of shape.json, so they must not change.

    `encoder` has the fields of a `PinnedEncoder`. `classes` and `blocks` are as in `BiLstm`.
    """

    def __init__(self, encoder: dict[str, Any], classes: list[int], dtype: str, blocks: int) -> None:
        states = _FrozenEncoder(PinnedEncoder(**encoder))
        super().__init__(states.encoder.body.config.hidden_size, classes, dtype, blocks)
        self.encoder_states = states

    def tokenize(self, inputs: ClassifierInputs) -> TokenizedInputs:
        return self.encoder_states.encoder.tokenize(inputs)

    def forward(self, **batch: Tensor) -> list[Tensor]:
        return self.compute_logits(self.encoder_states.compute_states(batch), batch["attention_mask"])


def fit(
    request: FitRequest, shape: dict[str, Any], learning_rate: float, epoch_count: int
) -> BiLstmOnEncoder:
    assert request.embeddings
    encoder = PinnedEncoder.from_name(request.embeddings, request.config, request.base_directory)
    shape = shape | {"encoder": asdict(encoder)}
    write_json(request.output_directory / SHAPE_FILENAME, shape)
    with translate_model_errors(request.embeddings, OUT_OF_MEMORY_HINT):
        torch.manual_seed(request.seed)
        network = BiLstmOnEncoder(**shape)
        with network.encoder_states.cache_states(request.max_cache_bytes):
            train_network(network, None, request, learning_rate, epoch_count)
    return network


def load(directory: Path, shape: dict[str, Any]) -> BiLstmOnEncoder:
    encoder = PinnedEncoder(**shape["encoder"]).relocate(directory)
    shape = shape | {"encoder": asdict(encoder)}
    network = BiLstmOnEncoder(**shape)
    load_weights(network, directory)
    return network
