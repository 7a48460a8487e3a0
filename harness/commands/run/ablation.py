"""The cross-modality ablation: the change in score that each context level gives over the text alone."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from harness.commands.score.records import build_run_group_record
from harness.core.config import Metric, ScoringSpec
from harness.core.protocols import JsonDict
from harness.evaluation.metric_estimates import MetricDifference, compute_metric_differences
from harness.evaluation.run_groups import RunGroup, group_repeated_runs
from harness.evaluation.scores import RunGroupScores, score_run_group
from harness.metrics.confidence_intervals import SIGNIFICANCE_LEVEL
from harness.metrics.significance import apply_holm_correction
from harness.rendering.score_cells import (
    build_caveat_notes,
    build_difference_cell,
    build_metric_notes,
    build_score_cell,
    format_metric_title,
    get_caveat_mark,
    get_primary_metric,
    list_score_columns,
)
from harness.rendering.system_names import format_full_system_names
from harness.rendering.table import MISSING_VALUE, Cell, Table, TableRow, build_p_value_cell
from harness.storage.predictions import Predictions


@dataclass(frozen=True)
class ContextLevelResult:
    """One context level's scores, and their paired differences from the baseline.

    Both mappings are by task, with the overall score under None. They are empty for the baseline itself.
    """

    scores: RunGroupScores
    differences: Mapping[str | None, MetricDifference] = field(default_factory=dict)
    adjusted_p_values: Mapping[str | None, float] = field(default_factory=dict)


@dataclass(frozen=True)
class ContextAblation:
    """One system at each context level."""

    baseline: ContextLevelResult  # the text alone
    levels: Sequence[ContextLevelResult]

    @property
    def all_levels(self) -> list[ContextLevelResult]:
        return [self.baseline, *self.levels]


def compute_context_ablations(
    predictions: Sequence[Predictions], scoring: ScoringSpec
) -> list[ContextAblation]:
    """Return an ablation for each system that has complete runs both with and without context."""
    run_groups = [group for group in group_repeated_runs(predictions) if group.is_complete]
    baselines = [group for group in run_groups if not group.system.context]
    groups_by_baseline = defaultdict(list)
    for group in sorted(run_groups, key=lambda group: (len(group.system.context), group.system.context)):
        if group.system.context and (baseline := _find_baseline(group, baselines)):
            groups_by_baseline[baseline].append(group)
    return [
        _compute_ablation(baseline, groups_by_baseline[baseline], scoring)
        for baseline in baselines
        if baseline in groups_by_baseline
    ]


def _find_baseline(group: RunGroup, baselines: Sequence[RunGroup]) -> RunGroup | None:
    """Return the one of `baselines` that is the system of `group` without its context, or None."""
    system = replace(group.system, context=())
    for baseline in baselines:
        if baseline.matches_system(system, group.split):
            return baseline
    # An external prediction file may change a setting along with the context, such as the maximum length.
    candidates = [
        baseline
        for baseline in baselines
        if system.stated
        and baseline.system.stated
        and baseline.matches_system(replace(system, stated=baseline.system.stated), group.split)
    ]
    return candidates[0] if len(candidates) == 1 else None


def _compute_ablation(
    baseline: RunGroup, groups: Sequence[RunGroup], scoring: ScoringSpec
) -> ContextAblation:
    """Return each of `groups` compared with `baseline`, with Holm-corrected p-values.

    The per-task tests are one family, over all levels and tasks. The overall scores' tests are another.
    """
    baseline_scores = score_run_group(baseline, scoring)
    scores = {group: score_run_group(group, scoring) for group in groups}
    differences = {
        group: compute_metric_differences(baseline_scores.estimates, scores[group].estimates)
        for group in groups
    }
    task_tests = [(group, task) for group in groups for task in differences[group] if task is not None]
    overall_tests = [(group, None) for group in groups if None in differences[group]]
    adjusted_p_values: dict[RunGroup, dict[str | None, float]] = defaultdict(dict)
    for family in (task_tests, overall_tests):
        p_values = apply_holm_correction([differences[group][task].p_value for group, task in family])
        for (group, task), p_value in zip(family, p_values, strict=True):
            adjusted_p_values[group][task] = p_value
    levels = [
        ContextLevelResult(scores[group], differences[group], adjusted_p_values[group]) for group in groups
    ]
    return ContextAblation(ContextLevelResult(baseline_scores), levels)


def build_ablation_tables(ablations: Sequence[ContextAblation]) -> list[Table]:
    """Return one table per set of samples, with a section for each system."""
    baselines = [ablation.baseline.scores.run_group for ablation in ablations]
    system_names = format_full_system_names(baselines)
    named_ablations_by_split = defaultdict(list)
    for baseline, name, ablation in zip(baselines, system_names, ablations, strict=True):
        named_ablations_by_split[baseline.split.fingerprint].append((name, ablation))
    return [_build_table(named_ablations) for named_ablations in named_ablations_by_split.values()]


def _build_table(named_ablations: Sequence[tuple[str, ContextAblation]]) -> Table:
    all_scores = [level.scores for _, ablation in named_ablations for level in ablation.all_levels]
    split = all_scores[0].run_group.split
    tasks = [task for task in split.benchmark.tasks if any(task in scores.tasks for scores in all_scores)]
    score_columns = list_score_columns(tasks)
    metric = get_primary_metric(all_scores)

    header = ["Context"]
    for task in score_columns:
        header += [task or "Score", "Δ [95% CI]", "p"]
    rows: list[TableRow] = []
    sections = {}
    for name, ablation in named_ablations:
        sections[len(rows)] = name
        rows += [_build_row(level, score_columns, metric) for level in ablation.all_levels]
    legend = (
        f"Scores are {format_metric_title(metric)}, and Δ is the paired difference from the comment alone. "
        "A task's p is Holm-corrected over one system's levels and tasks, and the overall score's over its "
        "levels. Bold marks p < 0.05."
    )
    run_groups = [scores.run_group for scores in all_scores]
    notes = [legend, *build_metric_notes(all_scores), *build_caveat_notes(run_groups)]
    return Table(f"Context ablation on {split}", header, rows, notes, sections)


def _build_row(level: ContextLevelResult, score_columns: Sequence[str | None], metric: Metric) -> TableRow:
    context = level.scores.run_group.system.context
    name = f"+ {' + '.join(context)}" if context else "comment only"
    row: TableRow = [Cell(name, footnote_marks=get_caveat_mark(level.scores.run_group))]
    for task in score_columns:
        row.append(replace(build_score_cell(level.scores, task, metric), detail=""))
        if difference := level.differences.get(task):
            p_value = level.adjusted_p_values[task]
            row.append(build_difference_cell(difference, is_bold=p_value < SIGNIFICANCE_LEVEL))
            row.append(build_p_value_cell(p_value))
        else:
            row += [Cell(MISSING_VALUE), Cell(MISSING_VALUE)]
    return row


def build_context_level_record(level: ContextLevelResult) -> JsonDict:
    """Return the run group's JSON record, with the difference from the baseline overall and per task."""
    record = build_run_group_record(level.scores)
    record |= {f"score_{key}": value for key, value in _build_difference_record(level, None).items()}
    for task, task_record in record["tasks"].items():
        task_record |= _build_difference_record(level, task)
    return record


def _build_difference_record(level: ContextLevelResult, task: str | None) -> JsonDict:
    difference = level.differences.get(task)
    return {
        "delta": difference.delta if difference else None,
        "delta_ci": list(difference.confidence_interval) if difference else None,
        "p": level.adjusted_p_values.get(task),
        "p_uncorrected": difference.p_value if difference else None,
    }
