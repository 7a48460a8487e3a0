"""The interface of a training recipe: the `FitRequest` that it takes and the `Classifier` that it returns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from harness.core.array_types import FloatArray, IntArray
from harness.core.config import DEFAULT_CHECKPOINT_INTERVAL, TrainingConfig
from harness.core.recipes import import_recipe_implementation
from harness.data.split import Split
from harness.tasks.kind import TaskKind

# By --class-weights: the exponent of the inverse class frequency.
_CLASS_WEIGHT_EXPONENTS = {"none": 0.0, "sqrt": 0.5, "balanced": 1.0}
_MIN_DEFAULT_STEPS = 300
_MAX_DEFAULT_EPOCHS = 20


@dataclass(frozen=True)
class ClassifierInputs:
    texts: Sequence[str]
    contexts: Sequence[str] | None = None

    @staticmethod
    def from_split(split: Split, context_fields: Sequence[str]) -> ClassifierInputs:
        """Return the texts of `split`, with each row's `context_fields` joined by spaces."""
        if not context_fields:
            return ClassifierInputs(split.texts)
        columns = [split.get_context_column(name) for name in context_fields]
        return ClassifierInputs(split.texts, [" ".join(cells) for cells in zip(*columns, strict=True)])


class Classifier(Protocol):
    def predict_proba(self, inputs: ClassifierInputs, kinds: Sequence[TaskKind]) -> list[FloatArray]:
        """Return an array of shape (inputs, labels) for each task. `kinds` has the kind of each task."""


@dataclass(frozen=True)
class FitRequest:
    """A request to fit one classifier for `tasks`, save it in `output_directory`, and fill in `log`."""

    model: str
    tasks: Sequence[str]
    train: Split
    validation: Split
    context_fields: Sequence[str]
    config: TrainingConfig
    seed: int
    output_directory: Path
    embeddings: str | None = None
    base_directory: Path = Path()  # for a `model` or `embeddings` that is a relative path
    checkpoint_interval: float = DEFAULT_CHECKPOINT_INTERVAL  # seconds, within an epoch
    max_cache_bytes: int = 2 * 2**30  # for a frozen encoder's hidden states, which later epochs reuse
    log: dict[str, Any] = field(default_factory=dict)

    @property
    def kinds(self) -> list[TaskKind]:
        return [self.train.kinds[task] for task in self.tasks]

    @property
    def class_counts(self) -> list[int]:
        """The number of labels of each task."""
        return [len(kind.labels) for kind in self.kinds]

    def compute_class_sizes(self, task: str) -> IntArray:
        """Return the number of training rows with each label of `task`."""
        return self.train.kinds[task].count_label_support(self.train.gold[task])

    def compute_class_weights(self, task: str) -> FloatArray:
        exponent = _CLASS_WEIGHT_EXPONENTS[self.config.class_weights]
        return self.train.kinds[task].compute_loss_weights(self.train.gold[task], exponent)

    def resolve_epoch_count(self, default_epochs: int) -> int:
        """Return --epochs, or else `default_epochs`, increased if a small split would get too few steps."""
        if self.config.epochs:
            return self.config.epochs
        steps_per_epoch = math.ceil(len(self.train) / self.config.effective_batch_size)
        min_epochs = math.ceil(_MIN_DEFAULT_STEPS / steps_per_epoch)
        return min(_MAX_DEFAULT_EPOCHS, max(default_epochs, min_epochs))

    def compute_validation_f1(self, probabilities_by_task: Mapping[str, FloatArray]) -> float:
        """Return the mean macro-F1 over the tasks, with the decision offsets of a saved model."""
        scores = []
        for task, probabilities in probabilities_by_task.items():
            kind, gold = self.validation.kinds[task], self.validation.gold[task]
            if self.config.offsets == "fitted":
                probabilities = kind.fit_calibration(gold, probabilities).calibrate_probabilities(
                    probabilities
                )
            scores.append(kind.compute_confusion_counts(gold, kind.decide(probabilities)).macro_f1)
        return float(np.mean(scores))


class RecipeModule(Protocol):
    """A module of `harness.training.estimators` that implements a recipe."""

    def fit(self, request: FitRequest) -> Classifier: ...

    def load(self, directory: Path) -> Classifier: ...


def import_recipe_module(name: str) -> RecipeModule:
    module: RecipeModule = import_recipe_implementation(name)
    return module
