"""The `TaskKind` protocol, and the base class with the logic that the built-in kinds share.

Throughout, `predicted` is an array with one entry per sample, in the same encoding as `GoldLabels.labels`,
and `probabilities` has the shape (samples, labels).
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from harness.core.answer_formats import AnswerFormat
from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.core.benchmark import Benchmark, TaskDefinition, normalize_label
from harness.core.config import InvalidPolicy, Metric
from harness.core.data_table import DataTable
from harness.core.protocols import Answer
from harness.metrics.calibration import Calibration
from harness.metrics.classification import COUNT_METRICS, ConfusionCounts
from harness.metrics.jackknife import JackknifeResult
from harness.parsing import ParseResult, SingleLabelParser
from harness.parsing.multilabel import MultiLabelParser
from harness.tasks.gold import GoldLabels
from harness.tasks.shapes import LabelShape
from harness.tasks.votes import AnnotationQuestion, Votes

if TYPE_CHECKING:
    from torch import Tensor

IncludeOverrides = tuple[tuple[str, str], ...]  # pairs of an included template file and its replacement


class ProbabilityScores(NamedTuple):
    auroc: float | None
    ece: float | None  # expected calibration error


class ScoreLegend(NamedTuple):
    """The kind-specific metrics and notes that tables and reports show with a task's scores."""

    false_positive_rule: str  # completes "each invalid response also counts as a wrong prediction ..."
    extra_metrics: tuple[str, ...] = ()  # metrics that other kinds omit, because they would equal accuracy
    metric_note: str | None = None  # completes a sentence that starts with the task's name
    confusion_note: str | None = None


class TaskKind(Protocol):
    """Every operation that depends on how a task's labels are structured."""

    @property
    def shape(self) -> LabelShape:
        """The label shape. Kinds of one shape encode labels alike, so they share models and annotations."""

    def validate_task(self) -> None:
        """Raise ValueError if the task's keys in the benchmark file are invalid for this kind."""

    # Gold labels

    def read_gold(self, table: DataTable, cells: Mapping[str, list[str]]) -> GoldLabels:
        """Return the gold labels in `cells`, which has the gold columns and any annotator columns by name."""

    def read_label_column(self, table: DataTable, column: str, cells: list[str]) -> GoldLabels:
        """Return the labels in `cells`, a single column in which each cell holds a row's complete label."""

    @property
    def stratum_names(self) -> tuple[str, ...]: ...

    def compute_strata(self, gold: GoldLabels) -> IntArray:
        """Return each row's index into `stratum_names`, or -1 for an unlabelled row.

        Hold-out splits, subsamples and few-shot examples are stratified by it.
        """

    def count_label_support(self, gold: GoldLabels) -> IntArray:
        """Return the number of rows that have each label."""

    # Votes

    @property
    def annotation_questions(self) -> tuple[AnnotationQuestion, ...]:
        """The questions that annotators vote on."""

    def to_vote_choices(self, predicted: IntArray) -> IntArray:
        """Return `predicted` as choices of shape (rows, questions), with NO_VOTE for an invalid response."""

    def to_choice_probabilities(self, probabilities: FloatArray) -> FloatArray:
        """Return `probabilities` in the shape (rows, questions, choices)."""

    def remap_choices(self, choices: IntArray, label_indices: Sequence[int]) -> IntArray:
        """Return another task's `choices` as this task's. Its label i is `label_indices[i]` here."""

    def format_annotations(self, votes: Votes) -> list[tuple[str, list[str]]]:
        """Return the name and the cells of each annotator's column. Empty if `votes` has only counts."""

    # Prompts

    @property
    def answer_format(self) -> AnswerFormat: ...

    @property
    def include_overrides(self) -> IncludeOverrides: ...

    def get_template_variables(self, *, scored: bool) -> dict[str, Any]:
        """Return `multi` and `checklist`. `scored` is true if probabilities are read from the response."""

    def rename_labels(self, names: Mapping[str, str]) -> TaskDefinition:
        """Return the task with `names` applied to its response vocabulary, keeping the labels' order.

        Raises ValueError if a response cannot contain one of the new names.
        """

    # Responses

    @property
    def labels(self) -> tuple[str, ...]:
        """The label names, in the order of the columns of `probabilities`."""

    def format_label(self, label: Any) -> str:
        """Return the response text that states a gold or predicted `label`."""

    def format_label_for_scoring(self, label: Any) -> str:
        """Return `label` as a response from which every label's probability can be read."""

    def create_invalid_predictions(self, row_count: int) -> IntArray:
        """Return an array of `row_count` invalid predictions, for the caller to fill in."""

    def parse_response(self, answer: Answer, source_text: str) -> ParseResult:
        """Return the label and the parsing rule that matched, or the reason why `answer` is invalid."""

    def attach_probabilities(self, answer: Answer, source_text: str) -> Answer:
        """Return `answer` with the label probabilities that its token log-probabilities support, if any."""

    def decide(self, probabilities: FloatArray) -> IntArray:
        """Return the predicted label for each row of `probabilities`."""

    def compute_certainty(self, probabilities: FloatArray) -> FloatArray:
        """Return each row's margin to the nearest decision boundary, from 0 to 1."""

    def is_valid(self, predicted: IntArray) -> BoolArray: ...

    # Prediction files and label maps. `label_map` maps a source label's name to a name of this task's.

    def parse_label_cell(self, cell: str, *, exact_match: bool = False) -> Any:
        """Return the label that a cell of an external prediction file states, or None.

        With `exact_match`, letter case must match and aliases are not accepted.
        """

    def format_cell(self, label: Any) -> str:
        """Return a valid label as `predict` writes it, which a reader can parse without the benchmark."""

    @property
    def indicator_labels(self) -> tuple[str, ...]:
        """The labels that a prediction file may give as one Boolean column each."""

    def fill_blank_cells(self, cells: list[str]) -> list[str]:
        """Return a column of predictions in which each blank cell that implies a label states it."""

    def map_cell(self, cell: str, label_map: Callable[[str], str]) -> str:
        """Return `cell` with `label_map` applied to each label in it."""

    def is_drop_target(self, target: str) -> bool:
        """Return whether mapping a label to `target` drops that label."""

    def match_labels(
        self, source_labels: Sequence[str], label_map: Callable[[str], str]
    ) -> list[list[int]] | None:
        """Return, per label, the indices of the `source_labels` that map to it.

        Return None if a model of this shape with `source_labels` cannot predict the task.
        """

    # Statistics. All of them exclude the rows that have no gold label.

    @property
    def score_legend(self) -> ScoreLegend: ...

    def is_correct(self, gold: GoldLabels, predicted: IntArray) -> BoolArray: ...

    def compute_confusion_counts(
        self, gold: GoldLabels, predicted: IntArray, policy: InvalidPolicy = "error"
    ) -> ConfusionCounts: ...

    def find_label_index(self, name: str) -> int | None:
        """Return the index of the label that a user calls `name`, or None if the task has no such label."""

    def jackknife_metric(
        self,
        metric: Metric,
        gold: GoldLabels,
        predicted: IntArray,
        probabilities: FloatArray | None,
        policy: InvalidPolicy,
    ) -> JackknifeResult | None:
        """Return the value of `metric` with each sample's jackknife influence value.

        Return None if `metric` does not apply, such as the F1 of a label of another task.
        """

    def compute_permutation_effects(
        self,
        metric: Metric,
        gold: GoldLabels,
        before: Sequence[IntArray],
        after: Sequence[IntArray],
        policy: InvalidPolicy,
    ) -> FloatArray:
        """Return each row's contribution to the difference in `metric`, for the paired permutation test.

        `before` and `after` hold the predictions of two systems, one array per repeated run. All effects
        are 0 for AUROC.
        """

    def has_constant_gold_label(self, gold: GoldLabels) -> bool:
        """Return whether all rows have the same gold label, in which case only accuracy is meaningful."""

    def compute_confusion_matrix(self, gold: GoldLabels, predicted: IntArray) -> IntArray:
        """Return counts with one row per label and one column per entry of `confusion_columns`."""

    @property
    def confusion_columns(self) -> tuple[str, ...]: ...

    def binarize_one_vs_rest(self, gold: GoldLabels, label_index: int) -> BoolArray:
        """Return a mask of the rows that have the gold label at `label_index`."""

    def compute_probability_scores(self, gold: GoldLabels, probabilities: FloatArray) -> ProbabilityScores:
        """Return the AUROC and the expected calibration error, excluding rows with NaN `probabilities`."""

    def fit_calibration(self, gold: GoldLabels, probabilities: FloatArray) -> Calibration: ...

    # Training

    def compute_loss_weights(self, gold: GoldLabels, power: float) -> FloatArray:
        """Return class weights: inverse frequency to `power`, scaled to a mean sample weight of 1."""

    def compute_loss(self, logits: Tensor, gold: GoldLabels, weights: Tensor) -> Tensor:
        """Return each row's weighted loss, which is 0 for a row with no gold label."""

    def apply_activation(self, logits: Tensor) -> Tensor:
        """Return the probabilities for a network's `logits`."""


class BaseTaskKind:
    """The members of `TaskKind` that the single-label and multi-label kinds implement identically."""

    parser_class: type[SingleLabelParser] | type[MultiLabelParser]

    def __init__(self, benchmark: Benchmark, name: str) -> None:
        self._benchmark = benchmark
        self._name = name
        self._task = benchmark.tasks[name]
        self.labels = self._task.labels

    def rename_labels(self, names: Mapping[str, str]) -> TaskDefinition:
        task = self._task
        new_names = {label: names.get(label, label) for label in task.labels}
        descriptions = {new_names[label]: text for label, text in task.descriptions.items()}
        aliases = {}
        for label, label_aliases in task.aliases.items():
            # The new name may be one of the aliases.
            new_key = normalize_label(new_names[label])
            if remaining := tuple(alias for alias in label_aliases if normalize_label(alias) != new_key):
                aliases[new_names[label]] = remaining
        return task.model_copy(
            update={"labels": tuple(new_names.values()), "descriptions": descriptions, "aliases": aliases}
        )

    def parse_response(self, answer: Answer, source_text: str) -> ParseResult:
        return self._parser.parse_response(answer, source_text)

    def attach_probabilities(self, answer: Answer, source_text: str) -> Answer:
        if answer.tokens is None and answer.probabilities is None:
            return answer
        return answer._replace(probabilities=self._parser.extract_probabilities(answer, source_text))

    def find_label_index(self, name: str) -> int | None:
        return self._task.find_label_index(name)

    def compute_permutation_effects(
        self,
        metric: Metric,
        gold: GoldLabels,
        before: Sequence[IntArray],
        after: Sequence[IntArray],
        policy: InvalidPolicy,
    ) -> FloatArray:
        effects = np.zeros(len(gold))
        count_metric = self._resolve_count_metric(metric)
        if count_metric is None:
            return effects
        is_labelled = gold.is_labelled
        effects[is_labelled] = self._compute_permutation_effects(
            count_metric,
            gold.labels[is_labelled],
            [predicted[is_labelled] for predicted in before],
            [predicted[is_labelled] for predicted in after],
            policy,
        )
        return effects

    def _compute_permutation_effects(
        self,
        metric: str | int,
        gold: IntArray,
        before: Sequence[IntArray],
        after: Sequence[IntArray],
        policy: InvalidPolicy,
    ) -> FloatArray:
        """Return the permutation effects for arrays that hold only the labelled rows."""
        raise NotImplementedError

    def _resolve_count_metric(self, metric: Metric) -> str | int | None:
        """Return the name of `metric`, or the label's index if it is one label's F1.

        Return None if `metric` cannot be computed from this task's confusion counts.
        """
        if metric.label is not None:
            return self.find_label_index(metric.label)
        return metric.name if metric.name in COUNT_METRICS else None

    def _group_source_labels(
        self, source_labels: Sequence[str], label_map: Callable[[str], str]
    ) -> list[list[int]]:
        """Return, per label, the indices of the `source_labels` that map to it or to one of its aliases."""
        index_by_name = {normalize_label(name): index for name, index in self._task.indexed_names}
        groups: list[list[int]] = [[] for _ in self.labels]
        for source_index, source_label in enumerate(source_labels):
            if (index := index_by_name.get(normalize_label(label_map(source_label)))) is not None:
                groups[index].append(source_index)
        return groups

    @cached_property
    def _parser(self) -> SingleLabelParser | MultiLabelParser:
        return self.parser_class(self._name, self._task, self._benchmark.words)

    @cached_property
    def _index_by_normalized_label(self) -> dict[str, int]:
        return self._task.index_by_normalized_label
