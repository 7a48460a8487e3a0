"""Tables of paired differences, and of the samples that only one of two systems predicts correctly."""

from collections.abc import Iterator, Sequence

from harness.core.config import ScoringSpec
from harness.evaluation.comparison import Comparison, SliceComparison, TaskComparison
from harness.evaluation.metric_estimates import MetricDifference
from harness.evaluation.scores import format_score_signature
from harness.metrics.confidence_intervals import SIGNIFICANCE_LEVEL, STATISTICAL_POWER
from harness.rendering.score_cells import (
    EMPTY_SLICE_NAME,
    build_absent_label_notes,
    build_caveat_notes,
    build_difference_cell,
    format_metric_title,
    get_caveat_mark,
)
from harness.rendering.system_names import format_full_system_names
from harness.rendering.table import (
    Note,
    Table,
    TableRow,
    build_count_cell,
    build_p_value_cell,
    build_percent_cell,
    truncate_end,
)

_MAX_DISCORDANT_SAMPLES_SHOWN = 5  # for each system
_DIFFERENCE_HEADINGS = ("Δ [95% CI]", "p", "At the 5% level")


def build_comparison_tables(
    comparison: Comparison, slice_comparisons: Sequence[SliceComparison], scoring: ScoringSpec
) -> list[Table]:
    """Return the table of differences, a table per slice column, and each task's discordant samples."""
    groups = [comparison.group_a, comparison.group_b]
    notes: list[Note | str] = []
    for side, name, group in zip("AB", format_full_system_names(groups), groups, strict=True):
        run_count = max(map(len, group.tasks.values()))
        text = f"{side}: {name}{get_caveat_mark(group)}"
        if run_count == 1:
            notes.append(Note(text, path=group.members[0].display_path))
        else:
            notes.append(f"{text} (the mean of {run_count} runs)")
    notes += [_format_power_note(task, task_comparison) for task, task_comparison in comparison.tasks.items()]
    if scoring.metric.name == "macro_f1":
        notes += build_absent_label_notes(comparison.group_a.split, comparison.tasks)
    notes += [*build_caveat_notes(groups), Note(hint=format_score_signature(groups, scoring))]
    return [
        build_difference_table(f"B minus A on {comparison.group_a.split}", comparison, ("A", "B"), notes),
        *_build_slice_tables(slice_comparisons),
        *(_build_discordant_samples_table(comparison, task) for task in comparison.tasks),
    ]


def build_difference_table(
    title: str, comparison: Comparison, group_headings: tuple[str, str], notes: Sequence[Note | str]
) -> Table:
    """Return a table with a row for each task's metric, followed by a row for each label's F1.

    `group_headings` are the headings of the columns with the scores of A and B.
    """
    rows: list[TableRow] = []
    for task, task_comparison in comparison.tasks.items():
        difference = task_comparison.difference
        rows.append([task, *_build_difference_cells(difference, difference.p_value, is_bold=True)])
        for f1_difference in task_comparison.per_class_differences.values():
            rows.append(["", *_build_difference_cells(f1_difference, f1_difference.p_value, is_bold=False)])
    return Table(title, ["Task", "Metric", *group_headings, *_DIFFERENCE_HEADINGS], rows, notes)


def _format_power_note(task: str, comparison: TaskComparison) -> str:
    distribution = comparison.difference.distribution
    effect_points = 100 * distribution.compute_minimum_detectable_effect()
    note = (
        f"{task}: with {comparison.sample_count:,} samples, the minimum detectable effect at "
        f"{STATISTICAL_POWER:.0%} power is {effect_points:.1f} points."
    )
    if (required_size := comparison.required_sample_size) is not None:
        rounded_size = float(f"{required_size:.2g}")
        return f"{note} Detecting the observed difference would need about {rounded_size:,.0f} samples."
    if distribution.between_run_variance > 0 and comparison.difference.delta:
        return f"{note} No sample size would detect the observed difference, but more seeds might."
    return f"{note} The observed difference is too small to detect."


def _build_slice_tables(slice_comparisons: Sequence[SliceComparison]) -> Iterator[Table]:
    for column in dict.fromkeys(comparison.column for comparison in slice_comparisons):
        header = [column, "Task", "Samples", "Metric", "A", "B", *_DIFFERENCE_HEADINGS]
        rows = [
            _build_slice_row(comparison) for comparison in slice_comparisons if comparison.column == column
        ]
        notes = ["The p-values are Holm-corrected over this table."]
        yield Table(f"B minus A, by {column}", header, rows, notes)


def _build_slice_row(comparison: SliceComparison) -> TableRow:
    difference, p_value = comparison.task_comparison.difference, comparison.adjusted_p_value
    return [
        comparison.value or EMPTY_SLICE_NAME,
        comparison.task,
        build_count_cell(comparison.task_comparison.sample_count),
        *_build_difference_cells(difference, p_value, is_bold=p_value < SIGNIFICANCE_LEVEL),
    ]


def _build_difference_cells(difference: MetricDifference, p_value: float, *, is_bold: bool) -> TableRow:
    return [
        format_metric_title(difference.metric),
        build_percent_cell(difference.before),
        build_percent_cell(difference.after),
        build_difference_cell(difference, is_bold=is_bold),
        build_p_value_cell(p_value),
        "significant" if p_value < SIGNIFICANCE_LEVEL else "not significant",
    ]


def _build_discordant_samples_table(comparison: Comparison, task: str) -> Table:
    """Return the first samples that only one system predicts correctly, with the labels of its first run."""
    split, task_comparison = comparison.group_a.split, comparison.tasks[task]
    fixed_rows, regressed_rows = task_comparison.fixed_rows, task_comparison.regressed_rows
    label_columns = [
        split.gold[task].labels,
        comparison.group_a.tasks[task][0].labels,
        comparison.group_b.tasks[task][0].labels,
    ]
    table_rows: list[TableRow] = []
    for side, rows in (("B", fixed_rows), ("A", regressed_rows)):
        for row in rows[:_MAX_DISCORDANT_SAMPLES_SHOWN]:
            labels = [split.kinds[task].format_label(column[row]) for column in label_columns]
            table_rows.append([side, split.ids[row], *labels, truncate_end(split.texts[row])])
    title = f"{task}: {len(fixed_rows):,} samples correct only in B, {len(regressed_rows):,} only in A"
    header = ["Correct in", "Id", "Gold", "A", "B", "Text"]
    return Table(title, header, table_rows, [Note(hint="--format json lists every id.")])
