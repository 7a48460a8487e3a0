"""The multi-label task kind: each sample has any subset of the labels, encoded as an indicator vector."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from harness.core.answer_formats import AnswerFormat, MultiLabelFormat, format_checklist
from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.core.benchmark import INVALID_LABEL, NONE_LABEL, Benchmark, TaskDefinition, normalize_label
from harness.core.config import InvalidPolicy, Metric
from harness.core.data_table import DataTable
from harness.metrics.calibration import Calibration, fit_multilabel_calibration
from harness.metrics.classification import INVALID_PREDICTION, ConfusionCounts, compute_class_weights
from harness.metrics.jackknife import JackknifeResult
from harness.metrics.multilabel import (
    MULTILABEL_CONFUSION_COLUMNS,
    compute_multilabel_confusion_counts,
    compute_multilabel_confusion_matrix,
    compute_multilabel_permutation_effects,
    jackknife_multilabel_metric,
)
from harness.metrics.probabilities import compute_expected_calibration_error, jackknife_auroc
from harness.parsing.multilabel import MultiLabelParser
from harness.tasks.gold import (
    GoldLabels,
    LabelCellReader,
    is_none_label_cell,
    parse_list_cell,
    read_label_list_column,
    read_multilabel_gold,
    resolve_label_indices,
)
from harness.tasks.joined_labels import split_joined_labels
from harness.tasks.kind import BaseTaskKind, IncludeOverrides, ProbabilityScores, ScoreLegend
from harness.tasks.shapes import MULTI_LABEL_SHAPE
from harness.tasks.votes import (
    NO_CHOICE,
    NO_VOTE,
    YES_CHOICE,
    AnnotationQuestion,
    Votes,
    format_choice_columns,
)

if TYPE_CHECKING:
    from torch import Tensor


class MultiLabel(BaseTaskKind):
    """The `TaskKind` for multi-label classification, with an independent yes/no decision per label."""

    parser_class = MultiLabelParser
    shape = MULTI_LABEL_SHAPE
    include_overrides: IncludeOverrides = (("parts/instructions.jinja", "parts/multi-instructions.jinja"),)
    score_legend = ScoreLegend(
        false_positive_rule="for every label",
        extra_metrics=("micro_f1", "exact_match"),
        metric_note="is multi-label: F1 is over its positive classes, and accuracy is exact match.",
        confusion_note="A sample may have several labels, so each row counts all the samples, for one label.",
    )
    confusion_columns = MULTILABEL_CONFUSION_COLUMNS

    def __init__(self, benchmark: Benchmark, name: str) -> None:
        super().__init__(benchmark, name)
        self.stratum_names = (*self.labels, self._task.none)
        self.answer_format: AnswerFormat = MultiLabelFormat(self.labels, self._task.none)
        self.indicator_labels = self.labels

    def validate_task(self) -> None:
        task = self._task
        if task.columns and (task.column or task.values or len(task.columns) != len(task.labels)):
            raise ValueError("`columns` requires one column per label, and no `column` or `values`")
        by_label = task.annotators
        if isinstance(by_label, dict) and not (set(by_label) == set(task.labels) and all(by_label.values())):
            raise ValueError("`annotators` must list columns for each of `labels`")
        if task.column and task.threshold is not None:
            raise ValueError("`threshold` requires `columns` or `annotators`, since `column` lists labels")
        if any("," in name for name, _ in task.indexed_names):
            raise ValueError("commas separate the labels in a response, so a label cannot contain one")
        if normalize_label(task.none) in {"", *(normalize_label(name) for name, _ in task.indexed_names)}:
            raise ValueError(f"{task.none!r} means that no label applies; remove it from `labels`")

    def read_gold(self, table: DataTable, cells: Mapping[str, list[str]]) -> GoldLabels:
        return read_multilabel_gold(LabelCellReader(self._task, table, cells))

    def read_label_column(self, table: DataTable, column: str, cells: list[str]) -> GoldLabels:
        return read_label_list_column(LabelCellReader(self._task, table, {column: cells}), column)

    def compute_strata(self, gold: GoldLabels) -> IntArray:
        """Return the index of each row's least frequent label. The last stratum is the empty label set."""
        labels_by_frequency = np.argsort(self.count_label_support(gold), kind="stable")
        rarest_labels = labels_by_frequency[gold.labels[:, labels_by_frequency].argmax(axis=1)]
        strata = np.where(gold.labels.any(axis=1), rarest_labels, len(self.labels))
        return np.where(gold.is_labelled, strata, -1)

    def count_label_support(self, gold: GoldLabels) -> IntArray:
        support: IntArray = gold.labels[gold.is_labelled].sum(axis=0)
        return support

    @property
    def annotation_questions(self) -> tuple[AnnotationQuestion, ...]:
        annotators = self._task.annotators
        by_label = annotators if isinstance(annotators, dict) else dict.fromkeys(self.labels, annotators)
        return tuple(AnnotationQuestion(label, ("yes", "no"), by_label[label]) for label in self.labels)

    def to_vote_choices(self, predicted: IntArray) -> IntArray:
        return np.select([predicted == 1, predicted == 0], [YES_CHOICE, NO_CHOICE], NO_VOTE)

    def to_choice_probabilities(self, probabilities: FloatArray) -> FloatArray:
        return np.stack([probabilities, 1 - probabilities], axis=2)

    def remap_choices(self, choices: IntArray, label_indices: Sequence[int]) -> IntArray:
        return choices[:, np.argsort(label_indices)]

    def format_annotations(self, votes: Votes) -> list[tuple[str, list[str]]]:
        """Return columns in the layout of the data: one per label and annotator, or a list per annotator."""
        if isinstance(self._task.annotators, dict) or votes.by_annotator is None:
            return format_choice_columns(self.annotation_questions, votes)
        columns = []
        for annotator_index, annotator in enumerate(self._task.annotators):
            rows = votes.by_annotator[:, :, annotator_index].tolist()
            cells = [
                "" if NO_VOTE in row else self.format_label([vote == YES_CHOICE for vote in row])
                for row in rows
            ]
            columns.append((annotator, cells))
        return columns

    def get_template_variables(self, *, scored: bool) -> dict[str, Any]:
        return {"multi": True, "checklist": scored}

    def rename_labels(self, names: Mapping[str, str]) -> TaskDefinition:
        if any("," in name for name in names.values()):
            raise ValueError(
                f"a name in the task {self._name!r} contains a comma, which separates labels. Remove it"
            )
        none_label = names.get(self._task.none, self._task.none)
        return super().rename_labels(names).model_copy(update={"none": none_label})

    def format_label(self, label: Sequence[int]) -> str:
        if label[0] == INVALID_PREDICTION:
            return INVALID_LABEL
        return ", ".join(compress(self.labels, label)) or self._task.none

    def format_label_for_scoring(self, label: Sequence[int]) -> str:
        return format_checklist(self.labels, label)

    def parse_label_cell(self, cell: str, *, exact_match: bool = False) -> list[int] | None:
        """Return an indicator vector, or None. `exact_match` is ignored, since lists have many notations."""
        items = parse_list_cell(cell)
        label_indices = resolve_label_indices(self._task, self._index_by_normalized_label, items)
        if label_indices is None or not cell.strip():
            return None
        return [int(index in label_indices) for index in range(len(self.labels))]

    def format_cell(self, label: Sequence[int]) -> str:
        """Return the label names, or "none": a reader would mistake a task's custom `none` for a label."""
        return self.format_label(label) if any(label) else NONE_LABEL

    def fill_blank_cells(self, cells: list[str]) -> list[str]:
        """Treat a blank cell as the empty set unless some cell states that explicitly, as in gold labels."""
        if any(is_none_label_cell(self._task, cell) for cell in set(cells)):
            return cells
        return [cell if cell.strip() else self._task.none for cell in cells]

    def map_cell(self, cell: str, label_map: Callable[[str], str]) -> str:
        if not (items := parse_list_cell(cell)):
            return label_map(cell)
        items = split_joined_labels(
            items, lambda item: label_map(item) != item or self.find_label_index(item) is not None
        )
        targets = [target for target in map(label_map, items) if not self.is_drop_target(target)]
        return ", ".join(targets) or NONE_LABEL

    def is_drop_target(self, target: str) -> bool:
        return normalize_label(target) == NONE_LABEL

    def match_labels(
        self, source_labels: Sequence[str], label_map: Callable[[str], str]
    ) -> list[list[int]] | None:
        """Require a source for every label. Source labels that the task does not have are dropped."""
        groups = self._group_source_labels(source_labels, label_map)
        return groups if all(groups) else None

    def create_invalid_predictions(self, row_count: int) -> IntArray:
        return np.full((row_count, len(self.labels)), INVALID_PREDICTION)

    def decide(self, probabilities: FloatArray) -> IntArray:
        return (probabilities > 0.5).astype(np.intp)

    def compute_certainty(self, probabilities: FloatArray) -> FloatArray:
        """Return each row's smallest margin between a label's probability and its complement."""
        margins: FloatArray = np.abs(2 * probabilities - 1).min(axis=1)
        return margins

    def is_valid(self, predicted: IntArray) -> BoolArray:
        is_valid: BoolArray = predicted[:, 0] != INVALID_PREDICTION
        return is_valid

    def is_correct(self, gold: GoldLabels, predicted: IntArray) -> BoolArray:
        is_exact_match: BoolArray = gold.is_labelled & (gold.labels == predicted).all(axis=1)
        return is_exact_match

    def compute_confusion_counts(
        self, gold: GoldLabels, predicted: IntArray, policy: InvalidPolicy = "error"
    ) -> ConfusionCounts:
        return compute_multilabel_confusion_counts(
            gold.labels[gold.is_labelled], predicted[gold.is_labelled], policy
        )

    def jackknife_metric(
        self,
        metric: Metric,
        gold: GoldLabels,
        predicted: IntArray,
        probabilities: FloatArray | None,
        policy: InvalidPolicy,
    ) -> JackknifeResult | None:
        if metric.name == "auroc" and probabilities is not None:
            return self._jackknife_auroc(gold, probabilities)
        if (count_metric := self._resolve_count_metric(metric)) is None:
            return None
        return jackknife_multilabel_metric(count_metric, gold.labels, predicted, gold.is_labelled, policy)

    def _jackknife_auroc(self, gold: GoldLabels, probabilities: FloatArray) -> JackknifeResult | None:
        indicators = self.shape.encode_indicators(gold.labels, len(self.labels))
        return jackknife_auroc(
            indicators, probabilities, gold.mask_scorable_rows(probabilities), mutually_exclusive=False
        )

    def _compute_permutation_effects(
        self,
        metric: str | int,
        gold: IntArray,
        before: Sequence[IntArray],
        after: Sequence[IntArray],
        policy: InvalidPolicy,
    ) -> FloatArray:
        return compute_multilabel_permutation_effects(metric, gold, before, after, policy)

    def has_constant_gold_label(self, gold: GoldLabels) -> bool:
        labels = gold.labels[gold.is_labelled]
        return bool(len(labels) and (labels == labels[0]).all())

    def compute_confusion_matrix(self, gold: GoldLabels, predicted: IntArray) -> IntArray:
        return compute_multilabel_confusion_matrix(gold.labels[gold.is_labelled], predicted[gold.is_labelled])

    def binarize_one_vs_rest(self, gold: GoldLabels, label_index: int) -> BoolArray:
        has_label: BoolArray = gold.is_labelled & (gold.labels[:, label_index] == 1)
        return has_label

    def compute_probability_scores(self, gold: GoldLabels, probabilities: FloatArray) -> ProbabilityScores:
        """Return the AUROC, and the mean of the labels' expected calibration errors."""
        is_scorable = gold.mask_scorable_rows(probabilities)
        if not is_scorable.any():
            return ProbabilityScores(None, None)
        auroc = self._jackknife_auroc(gold, probabilities)
        choices = self.to_vote_choices(gold.labels[is_scorable])
        choice_probabilities = self.to_choice_probabilities(probabilities[is_scorable])
        calibration_errors = [
            compute_expected_calibration_error(choices[:, index], choice_probabilities[:, index])
            for index in range(len(self.labels))
        ]
        return ProbabilityScores(auroc.value if auroc else None, fmean(calibration_errors))

    def fit_calibration(self, gold: GoldLabels, probabilities: FloatArray) -> Calibration:
        return fit_multilabel_calibration(gold.labels[gold.is_labelled], probabilities[gold.is_labelled])

    def compute_loss_weights(self, gold: GoldLabels, power: float) -> FloatArray:
        """Return weights of shape (labels, 2), for each label's negative and positive class."""
        row_count = int(gold.is_labelled.sum())
        weights = [
            compute_class_weights(np.array([row_count - support, support]), power)
            for support in self.count_label_support(gold)
        ]
        return np.array(weights)

    def compute_loss(self, logits: Tensor, gold: GoldLabels, weights: Tensor) -> Tensor:
        import torch

        is_positive = torch.as_tensor(gold.labels == 1, device=logits.device)
        element_weights = torch.where(is_positive, weights[:, 1], weights[:, 0])
        losses = torch.nn.functional.binary_cross_entropy_with_logits(
            logits.float(), is_positive.float(), element_weights, reduction="none"
        )
        return losses.mean(dim=1) * torch.as_tensor(gold.is_labelled, device=logits.device)

    def apply_activation(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()
