"""Conversion of raw responses to predictions, for every new run, stored run and `predict` call."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np

from harness.core.array_types import FloatArray
from harness.core.protocols import Answer
from harness.core.system import System
from harness.data.split import Split
from harness.metrics.calibration import Calibration
from harness.prompting.label_names import build_renamed_kind
from harness.storage.cascade import merge_cascade_predictions
from harness.storage.predictions import UNANSWERED_REASON, TaskPredictions, sum_costs
from harness.storage.records import STORED_KEY_LENGTH, ResponseRecord

_FINISH_REASONS_WITH_OUTPUT = ("stop", "truncated")


class PredictionCollector:
    """Parses a run's responses one at a time, so that the run is never in memory twice."""

    def __init__(
        self, system: System, split: Split, tasks: Sequence[str], calibration: Mapping[str, Calibration]
    ) -> None:
        """`calibration` is by task. In a cascade, it applies to the first stage only."""
        self._split = split
        self._system = system
        self._first_stage = {
            task: _TaskPredictionCollector(system.stages[0], split, task, calibration.get(task))
            for task in tasks
        }
        self._second_stage = {
            task: _TaskPredictionCollector(system, split, task, None) for task in tasks if system.escalation
        }
        self._is_escalated = {task: np.zeros(len(split), dtype=bool) for task in self._second_stage}

    def parse_records(self, records: Iterable[ResponseRecord]) -> dict[str, TaskPredictions]:
        """Add all `records`, and return the predictions by task."""
        for record in records:
            self.add_response(
                record.task, record.row, record.response, record.request_key, record.is_first_stage
            )
        return self.build_predictions()

    def add_response(
        self, task: str, row: int, response: Answer | None, request_key: str, is_first_stage: bool
    ) -> None:
        """Add one record. `response` is None for a failed request; `request_key` is "" for no request."""
        collectors = self._first_stage
        if self._second_stage and not is_first_stage:
            collectors = self._second_stage
            self._is_escalated[task][row] = True
        if response is not None:
            collectors[task].add_response(row, response, request_key[:STORED_KEY_LENGTH])

    def build_predictions(self) -> dict[str, TaskPredictions]:
        """Return the predictions by task. A request's cost is divided equally among the tasks it answers."""
        collectors = [*self._first_stage.values(), *self._second_stage.values()]
        task_count_by_key = Counter(chain.from_iterable(collector.cost_by_key for collector in collectors))
        predictions = {
            task: collector.build_predictions(task_count_by_key)
            for task, collector in self._first_stage.items()
        }
        for task, collector in self._second_stage.items():
            first = _default_unbilled_cost_to_zero(predictions[task], self._system.stages[0])
            second = _default_unbilled_cost_to_zero(
                collector.build_predictions(task_count_by_key), replace(self._system, escalation=None)
            )
            kind = self._split.kinds[task]
            predictions[task] = merge_cascade_predictions(kind, first, second, self._is_escalated[task])
        return predictions


def _default_unbilled_cost_to_zero(predictions: TaskPredictions, stage: System) -> TaskPredictions:
    """Replace an unknown cost with 0 if `stage` is free or received no request."""
    has_requests = predictions.request_keys_hash is not None
    if stage.is_paid and has_requests:
        return predictions
    return replace(predictions, cost=predictions.cost or 0.0)


class _TaskPredictionCollector:
    """Parses the responses of one model for one task."""

    def __init__(self, system: System, split: Split, task: str, calibration: Calibration | None) -> None:
        self._texts = split.texts
        self._kind = build_renamed_kind(split, task, system.get_label_names(task))
        self._calibration = calibration
        self._labels = self._kind.create_invalid_predictions(len(split))
        self._responses = [""] * len(split)
        self._reasons: list[str | None] = [None] * len(split)
        for row in split.get_task_rows(task):
            self._reasons[row] = UNANSWERED_REASON
        self._probabilities: FloatArray | None = None
        self._rows_with_probabilities: list[int] = []
        # Samples with identical prompts share one request, which is billed once.
        self.cost_by_key: dict[str, float | None] = {}
        self._costs_without_key: list[float | None] = []

    def add_response(self, row: int, response: Answer, request_key: str) -> None:
        self._responses[row] = response.text
        if request_key:
            self.cost_by_key[request_key] = response.cost
        else:
            self._costs_without_key.append(response.cost)
        if response.probabilities is None or response.finish not in _FINISH_REASONS_WITH_OUTPUT:
            self._labels[row], self._reasons[row] = self._kind.parse_response(response, self._texts[row])
            return
        if self._probabilities is None:
            self._probabilities = np.full((len(self._texts), len(self._kind.labels)), np.nan)
        self._probabilities[row] = response.probabilities
        self._rows_with_probabilities.append(row)
        self._reasons[row] = "probability"

    def build_predictions(self, task_count_by_key: Mapping[str, int]) -> TaskPredictions:
        """Return the predictions. `task_count_by_key` is the number of tasks that each request answers."""
        probabilities, rows = self._probabilities, self._rows_with_probabilities
        if probabilities is not None:
            if self._calibration:
                probabilities = self._calibration.calibrate_probabilities(probabilities)
            self._labels[rows] = self._kind.decide(probabilities[rows])
        request_costs = [cost and cost / task_count_by_key[key] for key, cost in self.cost_by_key.items()]
        joined_keys = "".join(self.cost_by_key)
        return TaskPredictions(
            self._labels,
            self._reasons,
            self._responses,
            probabilities,
            cost=sum_costs(request_costs + self._costs_without_key),
            request_keys_hash=hashlib.sha256(joined_keys.encode()).hexdigest() if joined_keys else None,
        )
