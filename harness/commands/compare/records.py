"""JSON and CSV records of paired differences."""

from collections.abc import Sequence

from harness.core.protocols import JsonDict
from harness.evaluation.comparison import Comparison, SliceComparison, TaskComparison
from harness.evaluation.metric_estimates import MetricDifference


def build_comparison_records(
    comparison: Comparison, slice_comparisons: Sequence[SliceComparison]
) -> list[JsonDict]:
    """Return a record for each task, with the ids of the discordant samples and the task's slices."""
    sample_ids, records = comparison.group_a.split.ids, []
    for task, task_comparison in comparison.tasks.items():
        record = build_task_comparison_record(task, task_comparison)
        record["fixed"] = [sample_ids[row] for row in task_comparison.fixed_rows]
        record["broken"] = [sample_ids[row] for row in task_comparison.regressed_rows]
        for slice_comparison in slice_comparisons:
            if slice_comparison.task == task:
                column_records = record.setdefault("slices", {}).setdefault(slice_comparison.column, {})
                column_records[slice_comparison.value] = build_slice_comparison_record(slice_comparison)
        records.append(record)
    return records


def build_slice_comparison_record(comparison: SliceComparison) -> JsonDict:
    """Return the record of one slice, in which `p` is Holm-corrected."""
    record = {
        "by": comparison.column,
        "slice": comparison.value,
        **build_task_comparison_record(comparison.task, comparison.task_comparison),
    }
    return record | {"p": comparison.adjusted_p_value, "p_uncorrected": record["p"]}


def build_task_comparison_record(task: str, comparison: TaskComparison) -> JsonDict:
    """Return the record of one task, in which `p` is uncorrected."""
    return {
        "task": task,
        "metric": str(comparison.difference.metric),
        **_build_difference_record(comparison.difference),
        "n": comparison.sample_count,
        "detectable": comparison.difference.distribution.compute_minimum_detectable_effect(),
        "samples_needed": comparison.required_sample_size,
        "per_class": {
            label: _build_difference_record(difference)
            for label, difference in comparison.per_class_differences.items()
        },
    }


def _build_difference_record(difference: MetricDifference) -> JsonDict:
    return {
        "delta": difference.delta,
        "ci": list(difference.confidence_interval),
        "p": difference.p_value,
        "a": difference.before,
        "b": difference.after,
    }
