"""Paired comparisons of two run groups: two systems, or one system on clean and on perturbed text."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from harness.core.array_types import BoolArray
from harness.core.config import Metric, ScoringSpec
from harness.core.errors import InputError
from harness.data.slices import slice_by_column
from harness.evaluation.metric_estimates import (
    MetricDifference,
    compute_metric_differences,
    estimate_run_group_metrics,
    estimate_task_metric,
)
from harness.evaluation.run_groups import RunGroup
from harness.metrics.significance import apply_holm_correction


@dataclass(frozen=True)
class TaskComparison:
    """B minus A on one task."""

    difference: MetricDifference
    per_class_differences: Mapping[str, MetricDifference]  # in F1, by label
    sample_count: int
    fixed_rows: Sequence[int]  # the rows that only B predicts correctly
    regressed_rows: Sequence[int]  # the rows that only A predicts correctly

    @property
    def required_sample_size(self) -> int | None:
        """The sample size that detects the observed difference at 80% power, or None if none does."""
        factor = self.difference.distribution.compute_required_sample_size_factor()
        return None if factor is None else math.ceil(factor * self.sample_count)


@dataclass(frozen=True)
class Comparison:
    """B minus A on each task in which both run groups have the metric."""

    group_a: RunGroup
    group_b: RunGroup
    tasks: Mapping[str, TaskComparison]


@dataclass(frozen=True)
class SliceComparison:
    """B minus A on one task, for the samples whose `column` has `value`."""

    column: str
    value: str
    task: str
    task_comparison: TaskComparison
    adjusted_p_value: float  # Holm-corrected over the column's values and the tasks


def compare_run_groups(group_a: RunGroup, group_b: RunGroup, scoring: ScoringSpec) -> Comparison:
    """Return the paired differences `group_b` minus `group_a`, with uncorrected p-values."""
    require_comparable(group_a, group_b)
    return Comparison(group_a, group_b, _compare_tasks(group_a, group_b, scoring))


def require_comparable(group_a: RunGroup, group_b: RunGroup) -> None:
    """Raise InputError unless both groups are complete, use the same data and share a labelled task."""
    path_a, path_b = group_a.members[0].path, group_b.members[0].path
    if group_a.split.fingerprint != group_b.split.fingerprint:
        raise InputError(
            f"{path_a} ({group_a.split}) and {path_b} ({group_b.split}) are on different data: their samples "
            "or gold labels differ. Run both with the same --benchmark, --data, --split and --limit."
        )
    for group in (group_a, group_b):
        if not group.is_complete:
            raise InputError(f"{group.members[0].path} is incomplete. Finish it before comparing it.")
    if not group_a.tasks.keys() & group_b.tasks.keys():
        raise InputError(
            f"{path_a} and {path_b} have no labelled task in common. Compare runs of the same task."
        )


def compare_slices(comparison: Comparison, scoring: ScoringSpec, slice_column: str) -> list[SliceComparison]:
    """Return a comparison for each value of `slice_column` and each task, Holm-corrected as one family."""
    column, slices = slice_by_column(comparison.group_a.split, slice_column)
    results = []
    for data_slice in slices:
        slice_a = comparison.group_a.take(data_slice.split, data_slice.rows)
        slice_b = comparison.group_b.take(data_slice.split, data_slice.rows)
        for task, task_comparison in _compare_tasks(slice_a, slice_b, scoring).items():
            results.append((data_slice.value, task, task_comparison))
    p_values = [task_comparison.difference.p_value for _, _, task_comparison in results]
    return [
        SliceComparison(column, *result, adjusted_p_value)
        for result, adjusted_p_value in zip(results, apply_holm_correction(p_values), strict=True)
    ]


def _compare_tasks(group_a: RunGroup, group_b: RunGroup, scoring: ScoringSpec) -> dict[str, TaskComparison]:
    """Return a comparison for each task in which both groups have the metric."""
    estimates_a = estimate_run_group_metrics(group_a, scoring)
    estimates_b = estimate_run_group_metrics(group_b, scoring)
    comparisons = {}
    for task, difference in compute_metric_differences(estimates_a, estimates_b).items():
        if task is None:
            continue
        per_class_differences = {}
        for label in group_a.split.kinds[task].labels:
            f1_a = estimate_task_metric(group_a, task, Metric("f1", label), scoring.invalid_policy)
            f1_b = estimate_task_metric(group_b, task, Metric("f1", label), scoring.invalid_policy)
            if f1_a and f1_b:
                per_class_differences[label] = MetricDifference.from_estimates(f1_a, f1_b)
        is_correct_a = _mask_majority_correct(group_a, task)
        is_correct_b = _mask_majority_correct(group_b, task)
        comparisons[task] = TaskComparison(
            difference,
            per_class_differences,
            sample_count=len(group_a.split.get_task_rows(task)),
            fixed_rows=np.flatnonzero(is_correct_b & ~is_correct_a).tolist(),
            regressed_rows=np.flatnonzero(is_correct_a & ~is_correct_b).tolist(),
        )
    return comparisons


def _mask_majority_correct(group: RunGroup, task: str) -> BoolArray:
    """Return a mask of the samples that more than half of the group's runs predict correctly."""
    kind, gold = group.split.kinds[task], group.split.gold[task]
    correct_fractions = np.mean([kind.is_correct(gold, run.labels) for run in group.tasks[task]], axis=0)
    is_correct: BoolArray = correct_fractions > 0.5
    return is_correct
