"""The `frozen` recipe: a linear probe, which is logistic regression on a frozen encoder's embeddings."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from itertools import zip_longest
from pathlib import Path

import numpy as np

from harness.core.array_types import FloatArray
from harness.core.files import read_json, write_json
from harness.tasks.kind import TaskKind
from harness.training.classifier import ClassifierInputs, FitRequest
from harness.training.estimators.encoder import Embedder, PinnedEncoder
from harness.training.estimators.logistic_regression import (
    LinearModel,
    fit_tuned_regression,
    load_array_dataclasses,
    save_array_dataclasses,
)

_C_VALUES = (0.25, 1.0, 4.0, 16.0, 64.0, 256.0)
_MAX_CACHED_EMBEDDINGS = 50_000
_ENCODER_FILENAME = "encoder.json"


class _EmbeddingCache:
    """Caches one encoder's embeddings, since the training sizes and seeds of a grid share most texts."""

    def __init__(self, encoder: PinnedEncoder) -> None:
        self._encoder = encoder
        self._embeddings: dict[tuple[str, str | None], np.ndarray] = {}

    def embed(self, inputs: ClassifierInputs) -> FloatArray:
        """Return the embeddings, of shape (inputs, hidden size)."""
        keys = list(zip_longest(inputs.texts, inputs.contexts or ()))
        if len(self._embeddings) > _MAX_CACHED_EMBEDDINGS:
            self._embeddings.clear()
        if uncached_keys := [key for key in dict.fromkeys(keys) if key not in self._embeddings]:
            texts, contexts = zip(*uncached_keys, strict=True)
            tokens = self._embedder.tokenize(ClassifierInputs(texts, contexts if inputs.contexts else None))
            tokens.report_truncation("inputs")
            [embeddings] = self._embedder.compute_outputs(tokens, "embedding")
            self._embeddings.update(zip(uncached_keys, embeddings.float().numpy(), strict=True))
        return np.array([self._embeddings[key] for key in keys], dtype=np.float64)

    @cached_property
    def _embedder(self) -> Embedder:
        return self._encoder.load()


_get_embedding_cache = lru_cache(maxsize=1)(_EmbeddingCache)


@dataclass(frozen=True)
class Scaling:
    """Standardizes embeddings to mean 0 and a norm of about 1, so that one range of C suits every encoder.

    The field names are keys of weights.safetensors, so they must not change.
    """

    centre: FloatArray  # each dimension's mean
    spread: FloatArray  # each dimension's standard deviation, times the square root of the dimension count

    @staticmethod
    def fit(embeddings: FloatArray) -> Scaling:
        standard_deviations = embeddings.std(axis=0)
        scale = np.where(standard_deviations > 0, standard_deviations, 1) * math.sqrt(embeddings.shape[1])
        return Scaling(embeddings.mean(axis=0), scale)

    def transform(self, embeddings: FloatArray) -> FloatArray:
        return (embeddings - self.centre) / self.spread


@dataclass(frozen=True)
class LinearProbe:
    encoder: PinnedEncoder
    scaling: Scaling
    regressions: list[LinearModel]  # one per task

    def predict_proba(self, inputs: ClassifierInputs, kinds: Sequence[TaskKind]) -> list[FloatArray]:
        embeddings = self.scaling.transform(_get_embedding_cache(self.encoder).embed(inputs))
        return [
            regression.predict_proba(embeddings, kind)
            for regression, kind in zip(self.regressions, kinds, strict=True)
        ]


def fit(request: FitRequest) -> LinearProbe:
    encoder = PinnedEncoder.from_name(request.model, request.config, request.base_directory)
    train_features, validation_features = (
        _get_embedding_cache(encoder).embed(ClassifierInputs.from_split(split, request.context_fields))
        for split in (request.train, request.validation)
    )
    scaling = Scaling.fit(train_features)
    train_features, validation_features = (
        scaling.transform(train_features),
        scaling.transform(validation_features),
    )
    regressions = [
        fit_tuned_regression(request, task, train_features, validation_features, _C_VALUES)
        for task in request.tasks
    ]
    write_json(request.output_directory / _ENCODER_FILENAME, asdict(encoder))
    save_array_dataclasses(request.output_directory, [scaling], regressions)
    return LinearProbe(encoder, scaling, regressions)


def load(directory: Path) -> LinearProbe:
    [scaling] = load_array_dataclasses(directory, Scaling)
    encoder = PinnedEncoder(**read_json(directory / _ENCODER_FILENAME)).relocate(directory)
    return LinearProbe(encoder, scaling, load_array_dataclasses(directory, LinearModel))
