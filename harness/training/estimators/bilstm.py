"""The `bilstm` recipe: a BiLSTM on trainable word embeddings, or on a frozen encoder's hidden states."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.core.console import log_info
from harness.core.files import read_json, write_json
from harness.core.hardware import isolate_torch_rng
from harness.core.paths import resolve_path
from harness.data.ngrams import tokenize_words
from harness.training.checkpoint import load_weights
from harness.training.classifier import ClassifierInputs, FitRequest
from harness.training.estimators.recurrent import RecurrentNetwork
from harness.training.estimators.word_vectors import is_word_vector_file, read_word_vectors
from harness.training.network import SHAPE_FILENAME, Network, TokenizedInputs
from harness.training.training_loop import train_network

_PADDING_ID, _UNKNOWN_ID, _END_OF_TEXT_ID = _RESERVED_IDS = range(3)
_DEFAULT_EMBEDDING_SIZE = 128


class BiLstm(RecurrentNetwork):
    """A BiLSTM on word embeddings.

    The constructor's parameter names are keys of shape.json, so they must not change. `dimensions` is the
    embedding size, `classes` each task's number of labels, and `blocks` the number of Transformer blocks.
    """

    def __init__(
        self,
        vocabulary: list[str],
        dimensions: int,
        classes: list[int],
        max_length: int,
        dtype: str,
        blocks: int = 0,
    ) -> None:
        embedding = nn.Embedding(len(vocabulary) + len(_RESERVED_IDS), dimensions)
        nn.init.normal_(embedding.weight, std=0.1)
        super().__init__(dimensions, classes, dtype, blocks)
        self.embedding = embedding
        self.word_indices = {word: index for index, word in enumerate(vocabulary, len(_RESERVED_IDS))}
        self.max_length = max_length

    def tokenize(self, inputs: ClassifierInputs) -> TokenizedInputs:
        rows = []
        truncated_context_count = truncated_text_count = 0
        for text, context in zip(inputs.texts, inputs.contexts or [""] * len(inputs.texts), strict=True):
            text_ids, context_ids = self._encode_words(text), self._encode_words(context)
            ids = [*text_ids, _END_OF_TEXT_ID, *context_ids]
            truncated_context_count += bool(context_ids) and len(ids) > self.max_length
            truncated_text_count += len(text_ids) > self.max_length
            rows.append({"input_ids": ids[: self.max_length]})
        return TokenizedInputs(rows, _PADDING_ID, truncated_context_count, truncated_text_count)

    def _encode_words(self, text: str) -> list[int]:
        return [self.word_indices.get(word, _UNKNOWN_ID) for word in tokenize_words(text)]

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> list[Tensor]:
        return self.compute_logits(self.embedding(input_ids), attention_mask)


@isolate_torch_rng()
def fit(request: FitRequest, block_count: int = 0, default_learning_rate: float = 2e-3) -> Network:
    shape = {"classes": request.class_counts, "dtype": request.config.dtype, "blocks": block_count}
    learning_rate = request.config.learning_rate or default_learning_rate
    epoch_count = request.resolve_epoch_count(default_epochs=8)
    embeddings_path = resolve_path(request.embeddings, request.base_directory) if request.embeddings else None
    if embeddings_path and not is_word_vector_file(embeddings_path):
        from harness.training.estimators import bilstm_on_encoder  # transformers takes seconds to import

        return bilstm_on_encoder.fit(request, shape, learning_rate, epoch_count)
    network = _initialize_network(request, shape, embeddings_path)
    train_network(network, network.embedding, request, learning_rate, epoch_count)
    return network


def _initialize_network(request: FitRequest, shape: dict[str, Any], embeddings_path: Path | None) -> BiLstm:
    """Write shape.json, and return an untrained network with any word vectors from `embeddings_path`."""
    inputs = ClassifierInputs.from_split(request.train, request.context_fields)
    texts = [*inputs.texts, *(inputs.contexts or ())]
    counts = Counter(word for text in texts for word in tokenize_words(text))
    vectors = {}
    if embeddings_path:
        vectors = read_word_vectors(embeddings_path, counts)
        log_info(f"{request.embeddings} has vectors for {len(vectors):,} of {len(counts):,} training words.")
    shape = shape | {
        # Words that occur once map to the unknown token, so that its embedding is trained too.
        "vocabulary": [word for word, count in counts.most_common() if count > 1 or word in vectors],
        "dimensions": len(next(iter(vectors.values()))) if vectors else _DEFAULT_EMBEDDING_SIZE,
        "max_length": request.config.max_length,
    }
    write_json(request.output_directory / SHAPE_FILENAME, shape)
    torch.manual_seed(request.seed)
    network = BiLstm(**shape)
    for word, vector in vectors.items():
        network.embedding.weight.data[network.word_indices[word]] = torch.tensor(vector)
    return network


@isolate_torch_rng()
def load(directory: Path) -> Network:
    shape = read_json(directory / SHAPE_FILENAME)
    if "encoder" in shape:
        from harness.training.estimators import bilstm_on_encoder

        return bilstm_on_encoder.load(directory, shape)
    network = BiLstm(**shape)
    load_weights(network, directory)
    return network
