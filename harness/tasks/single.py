"""The single-label task kind: each sample has exactly one label, which is encoded as its index."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from harness.core.answer_formats import AnswerFormat, SingleLabelFormat
from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.core.benchmark import INVALID_LABEL, Benchmark, normalize_label
from harness.core.config import InvalidPolicy, Metric
from harness.core.data_table import DataTable
from harness.core.errors import quote_values
from harness.metrics.calibration import Calibration, fit_single_label_calibration
from harness.metrics.classification import (
    INVALID_PREDICTION,
    ConfusionCounts,
    compute_class_weights,
    compute_single_label_confusion_counts,
    compute_single_label_confusion_matrix,
    compute_single_label_permutation_effects,
    jackknife_single_label_metric,
)
from harness.metrics.jackknife import JackknifeResult
from harness.metrics.probabilities import compute_expected_calibration_error, jackknife_auroc
from harness.parsing import SingleLabelParser
from harness.tasks.gold import (
    GoldLabels,
    LabelCellReader,
    find_one_hot_index,
    parse_boolean_cell,
    parse_list_cell,
    parse_number_cell,
)
from harness.tasks.kind import BaseTaskKind, IncludeOverrides, ProbabilityScores, ScoreLegend
from harness.tasks.shapes import SINGLE_LABEL_SHAPE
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


class SingleLabel(BaseTaskKind):
    """The `TaskKind` for binary and multiclass classification."""

    parser_class = SingleLabelParser
    shape = SINGLE_LABEL_SHAPE
    include_overrides: IncludeOverrides = ()
    indicator_labels: tuple[str, ...] = ()
    score_legend = ScoreLegend(false_positive_rule="that is divided evenly among the other labels")

    def __init__(self, benchmark: Benchmark, name: str) -> None:
        super().__init__(benchmark, name)
        self.stratum_names = self.labels
        self.annotation_questions = (
            AnnotationQuestion(None, self.labels, tuple(self._task.annotator_columns)),
        )
        self.confusion_columns = (*(f"as {label}" for label in self.labels), "invalid")
        self.answer_format: AnswerFormat = SingleLabelFormat(self.labels)

    def validate_task(self) -> None:
        task = self._task
        if task.columns or isinstance(task.annotators, dict):
            raise ValueError('one column per label requires kind = "multi"')
        if task.threshold is not None and (len(task.labels) > 2 or (task.values and not task.annotators)):
            raise ValueError("`threshold` requires two labels, and no `values`")

    def read_gold(self, table: DataTable, cells: Mapping[str, list[str]]) -> GoldLabels:
        task = self._task
        reader = LabelCellReader(task, table, cells)
        votes = self._read_annotator_votes(reader) if reader.has_annotators else None
        if task.column is None:
            assert votes
            return _build_gold(votes.aggregate_choices(task.threshold)[:, 0], votes)
        gold = self.read_label_column(table, task.column, cells[task.column])
        if task.threshold is None:
            return replace(gold, votes=votes)

        value_by_cell = {cell: parse_number_cell(cell) for cell in set(cells[task.column])}
        values = np.array([value_by_cell[cell] for cell in cells[task.column]], dtype=np.float64)
        values[~gold.is_labelled] = np.nan
        reaches_threshold, implied_votes = reader.apply_vote_threshold(values[:, np.newaxis])
        thresholded_labels = np.where(reaches_threshold[:, 0], YES_CHOICE, NO_CHOICE)
        labels = np.where(np.isnan(values), gold.labels, thresholded_labels)
        return GoldLabels(labels, gold.is_labelled, votes or implied_votes)

    def read_label_column(self, table: DataTable, column: str, cells: list[str]) -> GoldLabels:
        threshold = self._task.threshold

        def parse_cell(cell: str) -> int | None:
            index = self._parse_gold_cell(table, column, cell)
            if threshold is not None and index != NO_VOTE and (value := parse_number_cell(cell)) is not None:
                return YES_CHOICE if value >= threshold else NO_CHOICE
            return index

        reader = LabelCellReader(self._task, table, {column: cells})
        expected = self._format_valid_cells() if threshold is None else "a number"
        label_indices = reader.parse_column(column, parse_cell, NO_VOTE, expected)
        return _build_gold(np.array(label_indices, dtype=np.intp))

    def _read_annotator_votes(self, reader: LabelCellReader) -> Votes:
        def parse_vote(column: str, cell: str) -> int | None:
            index = self._parse_gold_cell(reader.table, column, cell)
            if index is None and self._task.threshold is not None:
                return parse_boolean_cell(cell)
            return index

        by_column = [
            reader.parse_column(column, partial(parse_vote, column), NO_VOTE, self._format_valid_cells())
            for column in self._task.annotator_columns
        ]
        by_annotator = np.array(by_column, dtype=np.intp).T[:, np.newaxis]
        return Votes.from_annotations(by_annotator, len(self.labels))

    def _parse_gold_cell(self, table: DataTable, column: str, cell: str) -> int | None:
        """Return the index of the label in `cell`, NO_VOTE if it is unlabelled, or None if it is invalid."""
        if (index := self._parse_one_hot_cell(cell)) is not None:
            return index
        name = table.decode_label_cell(column, cell)
        if normalize_label(name) in {"", *map(normalize_label, self._task.unlabelled)}:
            return NO_VOTE
        index = self.parse_label_cell(name)
        return self.parse_label_cell(cell) if index is None else index

    def _format_valid_cells(self) -> str:
        return quote_values([value for value, _ in self._task.indexed_values] or self.labels)

    def parse_label_cell(self, cell: str, *, exact_match: bool = False) -> int | None:
        if exact_match:
            return self._index_by_exact_label.get(cell)
        index = self._index_by_normalized_label.get(normalize_label(cell))
        return self._parse_one_hot_cell(cell) if index is None else index

    def _parse_one_hot_cell(self, cell: str) -> int | None:
        """Return the index that a vector such as [0, 1] marks, unless the task gives it another meaning."""
        index_by_key = self._index_by_normalized_label
        is_ambiguous = len(self.labels) == 2 and "0" in index_by_key  # [0, 1] could list both labels.
        if is_ambiguous or normalize_label(cell) in index_by_key:
            return None
        return find_one_hot_index(parse_list_cell(cell), len(self.labels))

    @cached_property
    def _index_by_exact_label(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.labels)} | dict(self._task.indexed_values)

    def format_cell(self, label: int) -> str:
        return self.format_label(label)

    def fill_blank_cells(self, cells: list[str]) -> list[str]:
        return cells

    def map_cell(self, cell: str, label_map: Callable[[str], str]) -> str:
        return label_map(cell)

    def is_drop_target(self, target: str) -> bool:
        return False

    def match_labels(
        self, source_labels: Sequence[str], label_map: Callable[[str], str]
    ) -> list[list[int]] | None:
        """Require every source label to match. Only an explicit map may leave a label without a source."""
        groups = self._group_source_labels(source_labels, label_map)
        if sum(map(len, groups)) < len(source_labels):
            return None
        is_mapped = any(label_map(label) != label for label in source_labels)
        return groups if all(groups) or is_mapped else None

    def to_vote_choices(self, predicted: IntArray) -> IntArray:
        return predicted[:, np.newaxis]

    def to_choice_probabilities(self, probabilities: FloatArray) -> FloatArray:
        return probabilities[:, np.newaxis]

    def remap_choices(self, choices: IntArray, label_indices: Sequence[int]) -> IntArray:
        return np.where(choices == NO_VOTE, NO_VOTE, np.array(label_indices)[choices])

    def format_annotations(self, votes: Votes) -> list[tuple[str, list[str]]]:
        return format_choice_columns(self.annotation_questions, votes)

    def get_template_variables(self, *, scored: bool) -> dict[str, Any]:
        return {"multi": False, "checklist": False}

    def compute_strata(self, gold: GoldLabels) -> IntArray:
        return np.where(gold.is_labelled, gold.labels, -1)

    def count_label_support(self, gold: GoldLabels) -> IntArray:
        return np.bincount(gold.labels[gold.is_labelled], minlength=len(self.labels))

    def format_label(self, label: int) -> str:
        return INVALID_LABEL if label == INVALID_PREDICTION else self.labels[label]

    def format_label_for_scoring(self, label: int) -> str:
        return self.format_label(label)

    def create_invalid_predictions(self, row_count: int) -> IntArray:
        return np.full(row_count, INVALID_PREDICTION)

    def decide(self, probabilities: FloatArray) -> IntArray:
        predicted: IntArray = probabilities.argmax(axis=1)
        return predicted

    def compute_certainty(self, probabilities: FloatArray) -> FloatArray:
        """Return the margin between each row's two highest probabilities."""
        ascending = np.sort(probabilities, axis=1)
        margins: FloatArray = ascending[:, -1] - ascending[:, -2]
        return margins

    def is_valid(self, predicted: IntArray) -> BoolArray:
        is_valid: BoolArray = predicted != INVALID_PREDICTION
        return is_valid

    def is_correct(self, gold: GoldLabels, predicted: IntArray) -> BoolArray:
        is_correct: BoolArray = gold.is_labelled & (gold.labels == predicted)
        return is_correct

    def compute_confusion_counts(
        self, gold: GoldLabels, predicted: IntArray, policy: InvalidPolicy = "error"
    ) -> ConfusionCounts:
        return compute_single_label_confusion_counts(
            gold.labels[gold.is_labelled], predicted[gold.is_labelled], len(self.labels), policy
        )

    def jackknife_metric(
        self,
        metric: Metric,
        gold: GoldLabels,
        predicted: IntArray,
        probabilities: FloatArray | None,
        policy: InvalidPolicy,
    ) -> JackknifeResult | None:
        if metric.name == "auroc":
            if probabilities is None:
                return None
            return self._jackknife_auroc(gold, probabilities)
        if (count_metric := self._resolve_count_metric(metric)) is None:
            return None
        return jackknife_single_label_metric(
            count_metric, gold.labels, predicted, gold.is_labelled, len(self.labels), policy
        )

    def _jackknife_auroc(self, gold: GoldLabels, probabilities: FloatArray) -> JackknifeResult | None:
        indicators = self.shape.encode_indicators(gold.labels, len(self.labels))
        return jackknife_auroc(
            indicators, probabilities, gold.mask_scorable_rows(probabilities), mutually_exclusive=True
        )

    def _compute_permutation_effects(
        self,
        metric: str | int,
        gold: IntArray,
        before: Sequence[IntArray],
        after: Sequence[IntArray],
        policy: InvalidPolicy,
    ) -> FloatArray:
        return compute_single_label_permutation_effects(metric, gold, before, after, len(self.labels), policy)

    def has_constant_gold_label(self, gold: GoldLabels) -> bool:
        return bool(np.count_nonzero(self.count_label_support(gold)) == 1)

    def compute_confusion_matrix(self, gold: GoldLabels, predicted: IntArray) -> IntArray:
        return compute_single_label_confusion_matrix(
            gold.labels[gold.is_labelled], predicted[gold.is_labelled], len(self.labels)
        )

    def binarize_one_vs_rest(self, gold: GoldLabels, label_index: int) -> BoolArray:
        has_label: BoolArray = gold.is_labelled & (gold.labels == label_index)
        return has_label

    def compute_probability_scores(self, gold: GoldLabels, probabilities: FloatArray) -> ProbabilityScores:
        is_scorable = gold.mask_scorable_rows(probabilities)
        if not is_scorable.any():
            return ProbabilityScores(None, None)
        auroc = self._jackknife_auroc(gold, probabilities)
        ece = compute_expected_calibration_error(gold.labels[is_scorable], probabilities[is_scorable])
        return ProbabilityScores(auroc.value if auroc else None, ece)

    def fit_calibration(self, gold: GoldLabels, probabilities: FloatArray) -> Calibration:
        return fit_single_label_calibration(gold.labels[gold.is_labelled], probabilities[gold.is_labelled])

    def compute_loss_weights(self, gold: GoldLabels, power: float) -> FloatArray:
        return compute_class_weights(self.count_label_support(gold), power)

    def compute_loss(self, logits: Tensor, gold: GoldLabels, weights: Tensor) -> Tensor:
        import torch

        labels = torch.as_tensor(gold.labels, device=logits.device)
        losses = torch.nn.functional.cross_entropy(logits.float(), labels, weights, reduction="none")
        return losses * torch.as_tensor(gold.is_labelled, device=logits.device)

    def apply_activation(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)


def _build_gold(label_indices: IntArray, votes: Votes | None = None) -> GoldLabels:
    """Return the gold labels for `label_indices`, in which NO_VOTE marks an unlabelled row."""
    return GoldLabels(label_indices.clip(min=0), label_indices != NO_VOTE, votes)
