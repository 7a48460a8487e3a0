"""Trained models of any origin, and their application to any split with matching labels."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from harness.core.array_types import BoolArray, FloatArray
from harness.core.benchmark import Benchmark, TaskDefinition, normalize_label
from harness.core.errors import InputError, quote_values
from harness.core.model_reference import ModelReference
from harness.core.recipes import import_recipe_implementation
from harness.core.system import SINGLE_TASK_METHOD, ModelId, System
from harness.core.text_normalization import TEXT_CLEANERS
from harness.data.label_map import LabelMap
from harness.data.split import Split, format_context_name
from harness.metrics.calibration import Calibration
from harness.tasks import create_task_kind
from harness.tasks.kind import TaskKind
from harness.training.classifier import Classifier, ClassifierInputs
from harness.training.seen_texts import SeenTexts


class TaskClassifier(NamedTuple):
    """A classifier, with the tasks of its outputs in order."""

    tasks: Sequence[str]
    classifier: Classifier


@dataclass(frozen=True)
class LoadedModel:
    """A trained model whose weights are in memory."""

    classifiers: Sequence[TaskClassifier]
    calibration: Mapping[str, Calibration] = field(default_factory=dict)
    log: Mapping[str, Any] = field(default_factory=dict)
    directory: Path | None = None
    members: Sequence[LoadedModel] = ()  # of an ensemble


class HeadMapping(NamedTuple):
    """The output head of a model that predicts a benchmark's task."""

    model_task: str
    columns: list[list[int]]  # for each label of the benchmark's task, the head's output columns


@dataclass(frozen=True, eq=False)
class FittedModel:
    """The description of a trained model, whose weights are loaded only by `load`."""

    system: System
    seed: int
    benchmark: Benchmark  # the benchmark that it was trained on
    tasks: tuple[str, ...]
    load: Callable[[], LoadedModel]  # trains the model first, if necessary
    seen_texts: SeenTexts | None = None  # None in an ensemble, or if the training texts are not recorded
    label_map: LabelMap = field(default_factory=LabelMap)
    directory: Path | None = None  # where `read_model` found it, unless it is an ensemble

    @property
    def has_seen_texts(self) -> bool:
        """Whether any of its training texts are recorded."""
        return self.seen_texts is not None

    @property
    def labels(self) -> list[str]:
        """The distinct labels of all its tasks."""
        labels = [label for task in self.tasks for label in self.benchmark.tasks[task].labels]
        return list(dict.fromkeys(labels))

    def with_label_map(self, label_map: LabelMap) -> FittedModel:
        """Return the model with its labels translated by `label_map`, which is part of the system key."""
        label_map.validate_sources(self.labels, self.system.model.name)
        # The pairs are normalized, so that another spelling in --map gives the same system key.
        pairs = {normalize_label(label): normalize_label(label_map(label)) for label in self.labels}
        changed_pairs = {source: target for source, target in pairs.items() if source != target}
        return replace(self, system=replace(self.system, label_map=changed_pairs), label_map=label_map)

    @property
    def mapped_benchmark(self) -> Benchmark:
        """`benchmark`, with the labels that `label_map` translates to."""
        tasks = {}
        for name, task in self.benchmark.tasks.items():
            targets = {normalize_label(target): target for target in map(self.label_map, task.labels)}
            kind = create_task_kind(self.benchmark, name)
            labels = tuple(target for target in targets.values() if not kind.is_drop_target(target))
            tasks[name] = task
            if labels != task.labels:
                tasks[name] = TaskDefinition.model_construct(
                    kind=task.kind, column=task.column, labels=labels
                )
        return self.benchmark.model_copy(update={"tasks": tasks})

    def match_heads(self, benchmark: Benchmark, tasks: Sequence[str]) -> dict[str, HeadMapping]:
        """Return the head for each of `tasks` that the model can predict. Raise InputError if it has none."""
        heads = {}
        for task in tasks:
            candidates = self._find_matching_heads(create_task_kind(benchmark, task))
            if task in candidates:
                heads[task] = candidates[task]
            elif len(candidates) == 1:
                [head] = candidates.values()
                # Several tasks can have the same labels, such as yes and no. A head that was trained for
                # another task of `benchmark` is reserved for that task.
                if not (self.system.is_trained_by_harness and head.model_task in benchmark.tasks):
                    heads[task] = head
        if not heads:
            raise InputError(self._format_mismatch_message(benchmark, tasks))
        return heads

    def _find_matching_heads(self, target: TaskKind) -> dict[str, HeadMapping]:
        """Return the heads that have the shape and the labels of `target`, by the model's task name."""
        heads = {}
        for model_task in self.tasks:
            source = create_task_kind(self.benchmark, model_task)
            if source.shape is not target.shape:
                continue
            if columns := target.match_labels(source.labels, self.label_map):
                heads[model_task] = HeadMapping(model_task, columns)
        return heads

    def _format_mismatch_message(self, benchmark: Benchmark, tasks: Sequence[str]) -> str:
        name = self.system.model.name
        model_shapes = {create_task_kind(self.benchmark, task).shape for task in self.tasks}
        if model_shapes.isdisjoint(create_task_kind(benchmark, task).shape for task in tasks):
            return (
                f"One of {name} and {benchmark.name} is multi-label, and the other is not. Use a model of "
                "the benchmark's kind."
            )
        benchmark_labels = {
            normalize_label(label) for task in tasks for label, _ in benchmark.tasks[task].indexed_names
        }
        unmatched_labels = [
            label for label in self.labels if normalize_label(self.label_map(label)) not in benchmark_labels
        ]
        hint = "Choose a model that has all of the benchmark's labels"
        if unmatched_labels:
            pairs = ",".join(f"{label}=LABEL" for label in unmatched_labels[:6])
            hint = f"Translate them with --map {pairs}"
        return (
            f"The labels of {name} ({_format_task_labels(self.benchmark, self.tasks)}) do not match those of "
            f"{benchmark.name} ({_format_task_labels(benchmark, tasks)}). {hint}."
        )

    def build_inputs(self, split: Split) -> ClassifierInputs:
        """Return the inputs for `split`, with the context fields and the text cleaning used in training."""
        context_fields = split.benchmark.resolve_context_fields(format_context_name(self.system.context))
        split.require_context(context_fields)
        inputs = ClassifierInputs.from_split(split, context_fields)
        if self.benchmark.clean == split.benchmark.clean:
            return inputs
        return replace(inputs, texts=[*map(TEXT_CLEANERS[self.benchmark.clean], inputs.texts)])

    def compute_seen_mask(self, split: Split, *, with_validation: bool) -> BoolArray:
        """Return whether each row's text is a recorded training text or, if `with_validation`, tuning text.

        Raise InputError if `split` lacks one of the model's context fields.
        """
        texts = self.build_inputs(split).texts
        if self.seen_texts is None:
            return np.zeros(len(split), dtype=bool)
        return self.seen_texts.compute_seen_mask(texts, with_validation=with_validation)

    def predict_proba(self, loaded: LoadedModel, split: Split, tasks: Sequence[str]) -> dict[str, FloatArray]:
        """Return an array of shape (rows, benchmark labels) for each of `tasks` that has a matching head."""
        return self.map_to_benchmark_labels(split.benchmark, tasks, self.compute_outputs(loaded, split))

    def compute_outputs(self, loaded: LoadedModel, split: Split) -> dict[str, FloatArray]:
        """Return the calibrated probabilities by the model's task name, over the model's labels."""
        inputs = self.build_inputs(split)
        outputs: dict[str, FloatArray] = {}
        for tasks, classifier in loaded.classifiers:
            kinds = [create_task_kind(self.benchmark, task) for task in tasks]
            outputs.update(zip(tasks, classifier.predict_proba(inputs, kinds), strict=True))
        for task, calibration in loaded.calibration.items():
            outputs[task] = calibration.calibrate_probabilities(outputs[task])
        return outputs

    def map_to_benchmark_labels(
        self, benchmark: Benchmark, tasks: Sequence[str], outputs: Mapping[str, FloatArray]
    ) -> dict[str, FloatArray]:
        """Return `outputs` by the task names of `benchmark`, with the columns merged into its labels."""
        return {
            task: create_task_kind(benchmark, task).shape.merge_probabilities(
                outputs[head.model_task], head.columns
            )
            for task, head in self.match_heads(benchmark, tasks).items()
        }


def _format_task_labels(benchmark: Benchmark, tasks: Sequence[str]) -> str:
    return "; ".join(quote_values(benchmark.tasks[task].labels) for task in tasks)


def wrap_pretrained_classifier(weights: ModelReference, context: tuple[str, ...], dtype: str) -> FittedModel:
    """Return a fine-tuned classifier from the Hub or a directory. Its one task is named `label`."""
    label_by_index = weights.config.get("id2label") or {"0": "LABEL_0", "1": "LABEL_1"}
    labels = tuple(label_by_index[index] for index in sorted(label_by_index, key=int))
    kind = "multi" if weights.config.get("problem_type") == "multi_label_classification" else "single"
    # Validation is skipped, since a third party's labels need not follow the rules of a benchmark file.
    task = TaskDefinition.model_construct(kind=kind, column="label", labels=labels)
    benchmark = Benchmark.model_construct(name="data", tasks={"label": task})
    model_id = ModelId(weights.stored_name, {"revision": weights.revision, "dtype": dtype})

    def load() -> LoadedModel:
        classifier = import_recipe_implementation("encoder").load_pretrained_classifier(weights, dtype)
        return LoadedModel([TaskClassifier(["label"], classifier)])

    return FittedModel(System(model_id, SINGLE_TASK_METHOD, context), 0, benchmark, ("label",), load)


@dataclass(frozen=True, eq=False)
class EnsembleModel(FittedModel):
    """A model whose probabilities are the mean of those of its `members`."""

    members: tuple[FittedModel, ...] = ()

    @property
    def has_seen_texts(self) -> bool:
        return any(member.has_seen_texts for member in self.members)

    def compute_seen_mask(self, split: Split, *, with_validation: bool) -> BoolArray:
        """Return the union of the members' masks, each of which uses that member's text cleaning."""
        masks = [member.compute_seen_mask(split, with_validation=with_validation) for member in self.members]
        return np.asarray(np.any(masks, axis=0))

    def compute_outputs(self, loaded: LoadedModel, split: Split) -> dict[str, FloatArray]:
        member_outputs = []
        for member, loaded_member in zip(self.members, loaded.members, strict=True):
            outputs = member.compute_outputs(loaded_member, split)
            member_outputs.append(member.map_to_benchmark_labels(self.benchmark, self.tasks, outputs))
        return {task: np.mean([outputs[task] for outputs in member_outputs], axis=0) for task in self.tasks}
