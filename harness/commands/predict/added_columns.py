"""The columns that `predict` appends to the input rows, with running counts of the predicted labels."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from harness.data.split import Split
from harness.evaluation.predictors import Predictor
from harness.rendering.writers import deduplicate_column_names
from harness.storage.external.seen_column import SEEN_COLUMN_NAME
from harness.storage.predictions import UNANSWERED_REASON, TaskPredictions
from harness.tasks import create_task_kind
from harness.tasks.gold import GoldLabels
from harness.tasks.shapes import LabelShape


@dataclass
class LabelCounts:
    """One task's totals over the rows that have been labelled so far."""

    shape: LabelShape
    labels: Counter[str] = field(default_factory=Counter)
    unlabelled_count: int = 0
    escalated_count: int = 0  # rows that a cascade sent to its second model
    second_model_count: int = 0  # escalated rows that the second model labelled


class AddedColumns:
    """Builds the output's header and added cells, and accumulates `counts` by task."""

    def __init__(self, predictor: Predictor, input_header: Sequence[str]) -> None:
        self._predictor = predictor
        self.counts = {
            task: LabelCounts(create_task_kind(predictor.benchmark, task).shape) for task in predictor.tasks
        }
        self.seen_count = 0  # rows that the model was trained or tuned on
        self.header = deduplicate_column_names(input_header)
        self.prediction_columns: dict[str, str] = {}  # by task
        for task in predictor.tasks:
            names = self._list_column_names(task)
            # If one name is taken, all get the suffix. Otherwise this model's probability columns would be
            # read as belonging to an earlier model's prediction column.
            while not set(names).isdisjoint(self.header):
                names = [f"{name}_" for name in names]
            self.header += names
            self.prediction_columns[task] = names[0]

    def build_cells(
        self, split: Split, predictions_by_task: Mapping[str, TaskPredictions]
    ) -> Iterator[list[Any]]:
        """Yield each row's added cells for all tasks, in the order of `header`."""
        is_seen = self._predictor.compute_seen_mask(split)
        self.seen_count += int(is_seen.sum())
        cells_by_task = [
            self._build_task_cells(split, task, predictions)
            for task, predictions in predictions_by_task.items()
        ]
        for is_row_seen, *task_cells in zip(is_seen.tolist(), *cells_by_task, strict=True):
            seen_cells = [is_row_seen] if self._predictor.has_seen_texts else []
            yield [cell for cells in task_cells for cell in (*cells, *seen_cells)]

    def _build_task_cells(self, split: Split, task: str, predictions: TaskPredictions) -> Iterator[list[Any]]:
        """Yield each row's label, the cause if it has none, and any detail cells."""
        kind = split.kinds[task]
        valid_mask = kind.is_valid(predictions.labels)
        support = kind.count_label_support(GoldLabels(predictions.labels, valid_mask))
        counts = self.counts[task]
        counts.labels.update(dict(zip(kind.labels, support.tolist(), strict=True)))
        counts.unlabelled_count += int((~valid_mask).sum())
        if routing := predictions.cascade_routing:
            counts.escalated_count += int(routing.is_escalated.sum())
            counts.second_model_count += int(routing.is_answered_by_second.sum())

        detail_cells = self._build_detail_cells(task, predictions)
        labels = predictions.labels.tolist()
        for row, (label, is_valid) in enumerate(zip(labels, valid_mask.tolist(), strict=True)):
            if is_valid:
                yield [kind.format_cell(label), "", *detail_cells[row]]
            else:
                reason = predictions.reasons[row] or "empty"
                cause = "failed" if reason == UNANSWERED_REASON else reason
                yield [None, cause, *[None] * len(detail_cells[row])]

    def _list_column_names(self, task: str) -> list[str]:
        names = [f"{task}_prediction", f"{task}_cause"]
        names += [f"{task}_prob_{label}" for label in self._get_probability_labels(task)]
        if self._predictor.system.escalation:
            names += [f"{task}_answered_by", f"{task}_certainty"]
        if self._predictor.has_seen_texts:
            names.append(f"{task}_{SEEN_COLUMN_NAME}")
        return names

    def _build_detail_cells(self, task: str, predictions: TaskPredictions) -> Sequence[Sequence[Any]]:
        """Return each row's probabilities or, for a cascade, its model and first-stage certainty."""
        if routing := predictions.cascade_routing:
            stage_names = [stage.model.name for stage in self._predictor.system.stages]
            model_names = [stage_names[is_second] for is_second in routing.is_answered_by_second.tolist()]
            return list(zip(model_names, routing.first_stage_certainty.round(6).tolist(), strict=True))
        blank_cells = [None] * len(self._get_probability_labels(task))
        if not blank_cells or predictions.probabilities is None:
            return [blank_cells] * len(predictions.labels)
        return [
            blank_cells if math.isnan(probabilities[0]) else probabilities
            for probabilities in predictions.probabilities.round(6).tolist()
        ]

    def _get_probability_labels(self, task: str) -> tuple[str, ...]:
        return self._predictor.benchmark.tasks[task].labels if self._predictor.gives_probabilities else ()
