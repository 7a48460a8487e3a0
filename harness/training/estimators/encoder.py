"""Networks on a pretrained Transformer encoder, and the `encoder` recipe.

The recipe fine-tunes an encoder with one head per task. `PretrainedClassifier` runs a third party's
fine-tuned classifier, and `Embedder` a frozen encoder.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from harness.core.config import TrainingConfig
from harness.core.errors import InputError, RunAbortedError, summarize_error
from harness.core.files import read_json, write_json
from harness.core.hardware import isolate_torch_rng, resolve_training_dtype, select_device
from harness.core.model_reference import (
    ModelReference,
    resolve_model_reference,
    silence_transformers,
    translate_model_errors,
)
from harness.training.checkpoint import load_weights
from harness.training.classifier import ClassifierInputs, FitRequest
from harness.training.network import SHAPE_FILENAME, Network, TokenizedInputs
from harness.training.training_loop import train_network

OUT_OF_MEMORY_HINT = "Lower --batch-size or --max-length."
_DEFAULT_LEARNING_RATE = 3e-5


class _TransformerNetwork(Network):
    """A Transformers model, `body`, with its tokenizer. Submodule names are keys of the saved weights."""

    def __init__(self, body: Any, tokenizer: Any, max_length: int, dtype: str) -> None:
        super().__init__()
        self.body, self.tokenizer, self.dtype = body, tokenizer, resolve_training_dtype(dtype)
        # RoBERTa's position table has two rows that no token can use.
        max_positions = getattr(body.config, "max_position_embeddings", max_length + 2) - 2
        self.max_length = min(max_length, tokenizer.model_max_length, max_positions)

    def tokenize(self, inputs: ClassifierInputs) -> TokenizedInputs:
        """Return the tokens. An input over `max_length` has its context truncated before its text."""
        texts, contexts, max_length = inputs.texts, inputs.contexts, self.max_length
        with silence_transformers():  # it warns about the long rows, which are truncated below
            rows = self._encode(texts, contexts)
        count_special_tokens = self.tokenizer.num_special_tokens_to_add
        truncated_context_count = truncated_text_count = 0
        for index, row in enumerate(rows):
            if len(row["input_ids"]) <= max_length:
                continue
            text = texts[index]
            [text_tokens] = self._encode([text], add_special_tokens=False)
            text_length = len(text_tokens["input_ids"])
            if contexts and text_length + count_special_tokens(pair=True) < max_length:
                [truncated] = self._encode(
                    [text], [contexts[index]], truncation="only_second", max_length=max_length
                )
            else:
                [truncated] = self._encode([text], truncation=True, max_length=max_length)
            rows[index] = truncated
            if contexts and contexts[index]:
                truncated_context_count += 1
            if text_length + count_special_tokens() > max_length:
                truncated_text_count += 1
        return TokenizedInputs(
            rows, self.tokenizer.pad_token_id or 0, truncated_context_count, truncated_text_count
        )

    def _encode(
        self, texts: Sequence[str], contexts: Sequence[str] | None = None, **settings: Any
    ) -> list[dict[str, list[int]]]:
        text_pairs = None if contexts is None else list(contexts)
        columns = self.tokenizer(
            list(texts), text_pairs, return_attention_mask=False, split_special_tokens=True, **settings
        )
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def compute_mean_pooling(self, batch: dict[str, Tensor]) -> Tensor:
        """Return the mean last hidden state of the non-padding tokens, of shape (rows, hidden size)."""
        mask = batch["attention_mask"].unsqueeze(-1)
        mean: Tensor = (self.body(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)
        return mean


class EncoderClassifier(_TransformerNetwork):
    """An encoder with mean pooling and one linear head per task.

    `classes` is each task's number of labels. It, `max_length` and `dtype` are keys of shape.json, so their
    names must not change.
    """

    def __init__(self, body: Any, tokenizer: Any, classes: list[int], max_length: int, dtype: str) -> None:
        super().__init__(body, tokenizer, max_length, dtype)
        self.dropout = nn.Dropout(0.1)
        self.heads = nn.ModuleList(nn.Linear(body.config.hidden_size, count) for count in classes)

    def forward(self, **batch: Tensor) -> list[Tensor]:
        pooled = self.dropout(self.compute_mean_pooling(batch))
        return [head(pooled) for head in self.heads]


class Embedder(_TransformerNetwork):
    """An encoder whose only output is the mean-pooled embedding."""

    def forward(self, **batch: Tensor) -> list[Tensor]:
        return [self.compute_mean_pooling(batch)]


class PretrainedClassifier(_TransformerNetwork):
    """A sequence classifier that a third party fine-tuned."""

    def forward(self, **batch: Tensor) -> list[Tensor]:
        return [self.body(**batch).logits]


@isolate_torch_rng()
def _load_model_and_tokenizer(auto_class: Any, weights: ModelReference) -> tuple[Any, Any]:
    """Return the model, loaded by the Transformers `auto_class`, and its tokenizer."""
    model = auto_class.from_pretrained(weights.name, revision=weights.pinned_revision, dtype=torch.float32)
    if model.config.is_encoder_decoder and auto_class is AutoModel:
        raise InputError(
            f"{weights.name} is an encoder-decoder model. "
            "Train an encoder such as FacebookAI/xlm-roberta-base."
        )
    return model, AutoTokenizer.from_pretrained(weights.name, revision=weights.pinned_revision)


@isolate_torch_rng()
def fit(request: FitRequest) -> EncoderClassifier:
    with translate_model_errors(request.model, OUT_OF_MEMORY_HINT):
        torch.manual_seed(request.seed)
        weights = resolve_model_reference(request.model, request.base_directory)
        body, tokenizer = _load_model_and_tokenizer(AutoModel, weights)
        shape: dict[str, Any] = {
            "classes": request.class_counts,
            "max_length": request.config.max_length,
            "dtype": request.config.dtype,
        }
        write_json(request.output_directory / SHAPE_FILENAME, shape)
        body.config.save_pretrained(request.output_directory)
        try:
            tokenizer.save_pretrained(request.output_directory)
        except Exception as error:  # The tokenizers library reports an I/O error as a plain Exception.
            raise RunAbortedError(
                f"Could not write the tokenizer to {request.output_directory} ({summarize_error(error)}). "
                "Free some disk space and run the command again."
            ) from None
        network = EncoderClassifier(body, tokenizer, **shape)
        learning_rate = request.config.learning_rate or _DEFAULT_LEARNING_RATE
        epoch_count = request.resolve_epoch_count(default_epochs=3)
        train_network(network, body.get_input_embeddings(), request, learning_rate, epoch_count)
    return network


@isolate_torch_rng()
def load(directory: Path) -> EncoderClassifier:
    with silence_transformers():
        body = AutoModel.from_config(AutoConfig.from_pretrained(directory), dtype=torch.float32)
        tokenizer = AutoTokenizer.from_pretrained(directory)
        network = EncoderClassifier(body, tokenizer, **read_json(directory / SHAPE_FILENAME))
    load_weights(network, directory)
    return network


def load_pretrained_classifier(weights: ModelReference, dtype: str) -> PretrainedClassifier:
    with translate_model_errors(weights.name, "Use a smaller model."):
        body, tokenizer = _load_model_and_tokenizer(AutoModelForSequenceClassification, weights)
        return PretrainedClassifier(body, tokenizer, max_length=8192, dtype=dtype).to(select_device())


def load_embedder(weights: ModelReference, max_length: int, dtype: str) -> Embedder:
    with translate_model_errors(weights.name, "Use a smaller model."):
        return Embedder(*_load_model_and_tokenizer(AutoModel, weights), max_length, dtype).to(select_device())


@dataclass(frozen=True)
class PinnedEncoder:
    """A reference to a frozen encoder at one revision, which a saved model stores instead of a copy.

    The field names are keys of encoder.json and shape.json, so they must not change.
    """

    name: str
    revision: str
    # The absolute directory of a local encoder. `name` may be a relative path, which survives a move.
    folder: str | None
    max_length: int
    dtype: str

    @staticmethod
    def from_name(name: str, config: TrainingConfig, base_directory: Path) -> PinnedEncoder:
        weights = resolve_model_reference(name, base_directory)
        directory = None if weights.is_on_hub else str(Path(weights.name).resolve())
        return PinnedEncoder(
            weights.stored_name, weights.revision, directory, config.max_length, config.dtype
        )

    def relocate(self, model_directory: Path) -> PinnedEncoder:
        """Return the encoder with its current `folder`, if it was moved together with `model_directory`.

        A relative `name` starts at a study's directory, which is usually an ancestor of its models.
        """
        if self.folder is not None:
            for ancestor in model_directory.resolve().parents:
                if self._find_in_directory(ancestor / self.name):
                    return replace(self, folder=str(ancestor / self.name))
        return self

    def _find_in_directory(self, directory: Path) -> ModelReference | None:
        """Return the weights in `directory` if they have the pinned revision."""
        if not (directory / "config.json").is_file():
            return None
        weights = resolve_model_reference(str(directory))
        return weights if weights.revision == self.revision else None

    def load(self) -> Embedder:
        return load_embedder(self._resolve_weights(), self.max_length, self.dtype)

    def _resolve_weights(self) -> ModelReference:
        if self.folder is None:
            return ModelReference(self.name, self.revision, {}, is_on_hub=True)
        for directory in (self.name, self.folder):
            if weights := self._find_in_directory(Path(directory)):
                return weights
        raise InputError(
            f"The encoder in {self.folder} has moved or changed since a model was fitted on it. Put it "
            "back, or train again."
        )
