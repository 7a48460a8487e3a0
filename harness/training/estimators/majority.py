"""The `majority` recipe, which predicts the training label distribution for every text."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from harness.core.array_types import FloatArray
from harness.core.files import read_json, write_json
from harness.tasks.kind import TaskKind
from harness.training.classifier import ClassifierInputs, FitRequest

_PRIORS_FILENAME = "shares.json"


@dataclass(frozen=True)
class MajorityClassifier:
    class_priors: list[list[float]]  # by task, then by label

    def predict_proba(self, inputs: ClassifierInputs, kinds: Sequence[TaskKind]) -> list[FloatArray]:
        return [np.tile(priors, (len(inputs.texts), 1)) for priors in self.class_priors]


def fit(request: FitRequest) -> MajorityClassifier:
    class_priors = [
        (request.compute_class_sizes(task) / len(request.train.get_task_rows(task))).tolist()
        for task in request.tasks
    ]
    write_json(request.output_directory / _PRIORS_FILENAME, class_priors)
    return MajorityClassifier(class_priors)


def load(directory: Path) -> MajorityClassifier:
    return MajorityClassifier(read_json(directory / _PRIORS_FILENAME))
