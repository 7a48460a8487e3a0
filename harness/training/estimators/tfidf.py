"""The `tfidf` recipe: logistic regression on TF-IDF features of word and character n-grams."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.core.array_types import FloatArray
from harness.data.ngrams import (
    SparseMatrix,
    TfidfWeighting,
    count_character_ngrams,
    count_word_ngrams,
    stack_tfidf_features,
)
from harness.tasks.kind import TaskKind
from harness.training.classifier import ClassifierInputs, FitRequest
from harness.training.estimators.logistic_regression import (
    LinearModel,
    fit_tuned_regression,
    load_array_dataclasses,
    save_array_dataclasses,
)

_C_VALUES = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0)


@dataclass(frozen=True)
class TfidfClassifier:
    weightings: list[TfidfWeighting]  # one per matrix of `count_ngrams`
    regressions: list[LinearModel]  # one per task

    def predict_proba(self, inputs: ClassifierInputs, kinds: Sequence[TaskKind]) -> list[FloatArray]:
        features = stack_tfidf_features(self.weightings, count_ngrams(inputs))
        return [
            regression.predict_proba(features, kind)
            for regression, kind in zip(self.regressions, kinds, strict=True)
        ]


def count_ngrams(inputs: ClassifierInputs) -> list[SparseMatrix]:
    """Return the count matrices of the texts' words, their characters, and any context's words."""
    context_counts = [] if inputs.contexts is None else [count_word_ngrams(inputs.contexts)]
    return [count_word_ngrams(inputs.texts), count_character_ngrams(inputs.texts), *context_counts]


def fit(request: FitRequest) -> TfidfClassifier:
    train_counts = count_ngrams(ClassifierInputs.from_split(request.train, request.context_fields))
    validation_counts = count_ngrams(ClassifierInputs.from_split(request.validation, request.context_fields))
    weightings = [TfidfWeighting.fit(counts) for counts in train_counts]
    train_features = stack_tfidf_features(weightings, train_counts)
    validation_features = stack_tfidf_features(weightings, validation_counts)
    regressions = [
        fit_tuned_regression(request, task, train_features, validation_features, _C_VALUES)
        for task in request.tasks
    ]
    save_array_dataclasses(request.output_directory, weightings, regressions)
    return TfidfClassifier(weightings, regressions)


def load(directory: Path) -> TfidfClassifier:
    return TfidfClassifier(
        load_array_dataclasses(directory, TfidfWeighting), load_array_dataclasses(directory, LinearModel)
    )
