"""A two-stage cascade: the samples on which the first model is least certain are escalated to the second."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from harness.core.array_types import BoolArray, FloatArray, IntArray
from harness.core.console import warn_once
from harness.core.errors import InputError
from harness.core.system import CASCADE_METHOD, CascadeIdentity
from harness.data.split import Split
from harness.evaluation.predictors import JobResult, PredictionJob, Predictor, read_cached_result
from harness.inference.requests import RequestPlan
from harness.storage.cascade import compute_prediction_certainty, compute_tie_breakers, select_least_certain
from harness.storage.manifest import Provenance
from harness.storage.predictions import UNANSWERED_REASON
from harness.storage.records import PredictorOutput, ResponseRecord


@dataclass(frozen=True)
class _EscalationSelection:
    """The samples that are escalated to the second model."""

    ids_by_task: dict[str, set[str]]
    is_final: bool  # False for an estimate, made before the first model has responded to every sample
    problem: str | None = None  # why the first model's responses are unusable

    @property
    def is_first_stage_pending(self) -> bool:
        return not (self.is_final or self.problem)


class _EscalatedSubset(NamedTuple):
    """The part of a split that the second model labels."""

    full_split: Split
    split: Split
    full_split_rows: list[int]  # for each row of `split`, its index in `full_split`


class CascadePredictor:
    """A predictor that escalates `fraction` of each task's samples from `first` to `second`."""

    gives_probabilities = False
    chunk_size = 100_000

    def __init__(self, first: Predictor, second: Predictor, fraction: float) -> None:
        self._first = first
        self._second = second
        self._fraction = fraction
        self.seed = first.seed
        self.benchmark = second.benchmark
        self.tasks = tuple(task for task in first.tasks if task in second.tasks)
        if not self.tasks:
            raise InputError(
                f"{first.system.name} and {second.system.name} have no task in common. "
                "Choose two models that predict the same task."
            )
        self.request_rounds = first.request_rounds + second.request_rounds
        self.has_seen_texts = first.has_seen_texts or second.has_seen_texts
        escalation = CascadeIdentity(first.system, fraction, second.seed if second.system.training else None)
        self.system = replace(second.system, method=CASCADE_METHOD, escalation=escalation)
        self._file_selection: _EscalationSelection | None = None  # overrides `_selection_by_split`
        self._selection_by_split: dict[Split, _EscalationSelection] = {}
        self._cached_subset: _EscalatedSubset | None = None

    def compute_seen_mask(self, split: Split) -> BoolArray:
        return self._first.compute_seen_mask(split) | self._second.compute_seen_mask(split)

    def exclude_training_rows(self, split: Split) -> Split:
        return self._second.exclude_training_rows(self._first.exclude_training_rows(split))

    def select_escalations(
        self, chunks: Iterable[Split], get_result: Callable[[PredictionJob], JobResult]
    ) -> None:
        """Select the samples to escalate across all the `chunks` of a file, not within each chunk.

        `get_result` returns the first model's result for one chunk.
        """
        first_results = (get_result(PredictionJob(self._first, chunk)) for chunk in chunks)
        self._file_selection = self._select_samples(first_results)

    def plan_requests(self, split: Split, *, all_rounds: bool = False) -> Sequence[RequestPlan]:
        selection = self._get_selection(split)
        escalated_split = self._get_escalated_subset(split).split
        plans: list[RequestPlan] = []
        if all_rounds or selection.is_first_stage_pending:
            plans += self._first.plan_requests(split)
        if len(escalated_split) and (all_rounds or selection.is_final):
            plans += self._second.plan_requests(escalated_split)
        return plans

    def get_responses(self, split: Split) -> PredictorOutput:
        """Return the first model's records for every sample, then the second's for the escalated ones."""
        selection = self._get_selection(split)
        first_output = self._first.get_responses(split)
        first_records = (
            record._replace(is_first_stage=True)
            for record in first_output.records
            if record.task in self.tasks
        )
        output = replace(
            first_output,
            records=first_records,
            provenance=_drop_trained_model(first_output.provenance),
            snapshot=None,
            first_stage_snapshot=first_output.snapshot,
            problem=selection.problem or first_output.problem,
        )
        if not selection.is_final:  # Any sample may still be escalated, so none has a final response.
            unanswered_records = (
                ResponseRecord(task, row, None) for task in self.tasks for row in split.get_task_rows(task)
            )
            return replace(output, records=chain(first_records, unanswered_records))

        subset = self._get_escalated_subset(split)
        if not len(subset.split):
            return output
        second_output = self._second.get_responses(subset.split)
        second_records = (
            record._replace(row=subset.full_split_rows[record.row]) for record in second_output.records
        )
        return replace(
            output,
            records=chain(first_records, second_records),
            provenance=_merge_provenance(first_output.provenance, second_output.provenance),
            snapshot=second_output.snapshot,
            problem=output.problem or second_output.problem,
        )

    def close(self) -> None:
        self._cached_subset = None
        self._first.close()
        self._second.close()

    def _get_selection(self, split: Split) -> _EscalationSelection:
        """Return the selection for `split`, which is recomputed while the first stage is pending."""
        if self._file_selection:
            return self._file_selection
        selection = self._selection_by_split.get(split)
        if selection is None or selection.is_first_stage_pending:
            first_result = read_cached_result(PredictionJob(self._first, split))
            selection = self._selection_by_split[split] = self._select_samples([first_result])
            self._cached_subset = None
        return selection

    def _select_samples(self, first_results: Iterable[JobResult]) -> _EscalationSelection:
        """Return each task's least certain samples, over all of the first model's results."""
        sample_ids: dict[str, list[str]] = {task: [] for task in self.tasks}
        certainties: dict[str, list[FloatArray]] = {task: [] for task in self.tasks}
        tie_breakers: dict[str, list[IntArray]] = {task: [] for task in self.tasks}
        is_final = True
        for result in first_results:
            if result.output.problem:
                return _EscalationSelection({}, is_final=False, problem=result.output.problem)
            chunk = result.job.split
            for task in self.tasks:
                predictions, rows = result.predictions[task], chunk.get_task_rows(task)
                is_final = is_final and UNANSWERED_REASON not in predictions.reasons
                sample_ids[task] += [chunk.ids[row] for row in rows]
                certainties[task].append(compute_prediction_certainty(chunk.kinds[task], predictions)[rows])
                tie_breakers[task].append(compute_tie_breakers(chunk.texts[row] for row in rows))

        escalated_ids = {}
        for task in self.tasks:
            certainty = np.concatenate(certainties[task])
            indices = select_least_certain(certainty, np.concatenate(tie_breakers[task]), self._fraction)
            escalated_ids[task] = {sample_ids[task][index] for index in indices.tolist()}
            unscored_count = int((certainty < 0).sum())  # A sample without probabilities is negative.
            if is_final and unscored_count > len(indices):
                warn_once(
                    f"{self._first.system.name} gave no probabilities for {unscored_count:,} samples of "
                    f"{task}, which is more than the {len(indices):,} that --share escalates."
                )
        return _EscalationSelection(escalated_ids, is_final)

    def _get_escalated_subset(self, split: Split) -> _EscalatedSubset:
        """Return the rows that are escalated for any task. Each task requests only its own selection."""
        if self._cached_subset is None or self._cached_subset.full_split is not split:
            ids_by_task = self._get_selection(split).ids_by_task
            rows = [
                row
                for row, sample_id in enumerate(split.ids)
                if any(sample_id in task_ids for task_ids in ids_by_task.values())
            ]
            escalated_split = split.take(rows)
            requested_rows = {
                task: [row for row, sample_id in enumerate(escalated_split.ids) if sample_id in task_ids]
                for task, task_ids in ids_by_task.items()
            }
            escalated_split = replace(escalated_split, requested_rows=requested_rows)
            self._cached_subset = _EscalatedSubset(split, escalated_split, rows)
        return self._cached_subset


def _drop_trained_model(provenance: Provenance) -> Provenance:
    """Return `provenance` without its model directory, which `--model RUN` would load as the cascade."""
    return replace(provenance, model_directory=None, training_log={})


def _merge_provenance(first: Provenance, second: Provenance) -> Provenance:
    return replace(
        _drop_trained_model(second),
        versions={**first.versions, **second.versions},
        calibration=first.calibration,
        is_overlap_unchecked=first.is_overlap_unchecked or second.is_overlap_unchecked,
    )
