"""The score cells, marks and notes that all tables of scores share."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from harness.core.config import Metric
from harness.core.errors import quote_values
from harness.data.split import Split
from harness.evaluation.metric_estimates import (
    ACCURACY_METRIC,
    MetricDifference,
    find_unmeasured_variance_source,
)
from harness.evaluation.ranking import LeaderboardEntry, RankResult
from harness.evaluation.run_groups import RunGroup
from harness.evaluation.scores import RunGroupScores, TaskScores, find_absent_labels
from harness.rendering.table import Cell, Note, build_interval_cell, build_percent_cell

EMPTY_SLICE_NAME = "(empty)"  # the slice of the samples whose value in the column is empty
TIED_WITH_BEST_NOTE = (
    "† Not significantly worse than the best (paired test with Holm's correction, p of 0.05 or more)."
)
OVERLAP_UNCHECKED_NOTE = Note(
    "Training overlap unchecked: this model has no record of its training texts, so they may include some "
    "of these samples.",
    "Train it again to exclude those samples.",
)
VOTE_DISTANCE_NOTE = (
    "Distance: the mean total variation distance between a run's probabilities and the distribution of votes."
)
_ACCURACY_FALLBACK_NOTE = "§ This is accuracy, since all of these samples have the same gold label."
_UNMEASURED_VARIANCE_NOTES = {
    "examples": Note(
        "¶ One few-shot run: its confidence interval and tests exclude the variance from example selection, "
        "which can dominate.",
        "Use --select rotate, or several seeds.",
    ),
    "training": Note(
        "¶ One training seed: its confidence interval and tests exclude the variance between seeds.",
        "Use --seeds 3 or more.",
    ),
}
_FORCED_SAMPLES_NOTE = (
    "The sample limit keeps at least one sample of every label, so a label with one sample here may be "
    "over-represented. The confidence intervals also cover the scores without those samples."
)
_MISSING_AUROC_NOTE = Note(
    "– AUROC needs probabilities and two gold labels.",
    "Probabilities come from --decode score, or from prob_ columns.",
)
_METRIC_TITLES = {
    "macro_f1": "Macro-F1",
    "micro_f1": "Micro-F1",
    "weighted_f1": "Weighted F1",
    "accuracy": "Accuracy",
    "mcc": "MCC",
    "auroc": "AUROC",
}


def format_metric_title(metric: Metric) -> str:
    return _METRIC_TITLES[metric.name] if metric.label is None else f"F1 of {metric.label}"


def format_metric_heading(metric: Metric) -> str:
    return f"{format_metric_title(metric)} [95% CI]"


def get_primary_metric(group_scores: Iterable[RunGroupScores], task: str | None = None) -> Metric:
    """Return the requested metric, or accuracy if every score fell back to it.

    Only the scores of `task` are considered, or those of all tasks if it is None.
    """
    metrics = (task_scores.metric for task_scores in _list_task_scores(group_scores, task))
    return next((metric for metric in metrics if metric != ACCURACY_METRIC), ACCURACY_METRIC)


def _list_task_scores(group_scores: Iterable[RunGroupScores], task: str | None) -> list[TaskScores]:
    return [
        task_scores
        for scores in group_scores
        for task_name, task_scores in scores.tasks.items()
        if task in (None, task_name)
    ]


def list_score_columns(tasks: Iterable[str]) -> list[str | None]:
    """Return `tasks`, followed by None for the overall score if there are several."""
    columns: list[str | None] = list(tasks)
    return [*columns, None] if len(columns) > 1 else columns


def build_score_cell(scores: RunGroupScores, task: str | None, primary_metric: Metric) -> Cell:
    """Return the score of `task`, or the overall score for None, marked § if not in `primary_metric`."""
    estimate = scores.estimates.get(task)
    marks = "§" if estimate and estimate.metric != primary_metric else ""
    return replace(build_interval_cell(scores.get_score(task)), footnote_marks=marks)


def build_difference_cell(difference: MetricDifference, *, is_bold: bool = False) -> Cell:
    cell = build_percent_cell(difference.delta, difference.confidence_interval, sign="+")
    return replace(cell, is_bold=is_bold)


def add_rank_marks(cell: Cell, rank_result: RankResult | None) -> Cell:
    """Return `cell` in bold if it ranks first, or marked † if it is not significantly worse than the best."""
    if rank_result is None:
        return cell
    if rank_result.rank == 1:
        return replace(cell, is_bold=True)
    if rank_result.is_tied_with_best:
        return replace(cell, footnote_marks=cell.footnote_marks + "†")
    return cell


def build_ranked_score_cell(entry: LeaderboardEntry, task: str | None, primary_metric: Metric) -> Cell:
    return add_rank_marks(build_score_cell(entry.scores, task, primary_metric), entry.rank_results.get(task))


def get_caveat_mark(run_group: RunGroup) -> str:
    """Return ¶ if the confidence intervals of `run_group` exclude a source of variance, or else ""."""
    return "¶" if find_unmeasured_variance_source(run_group) else ""


def build_caveat_notes(run_groups: Sequence[RunGroup]) -> list[Note | str]:
    """Return notes on the variance that the confidence intervals exclude, and on forced samples."""
    variance_sources = {find_unmeasured_variance_source(run_group) for run_group in run_groups}
    notes: list[Note | str] = [
        note for source, note in _UNMEASURED_VARIANCE_NOTES.items() if source in variance_sources
    ]
    if any(run_group.split.forced_sample_ids for run_group in run_groups):
        notes.append(_FORCED_SAMPLES_NOTE)
    return notes


def build_absent_label_notes(split: Split, tasks: Iterable[str]) -> list[str]:
    """Return a note for each of `tasks` whose macro average excludes a label."""
    return [
        f"{task}: the average excludes {quote_values(labels)}, which no sample has as a gold label."
        for task in tasks
        if (labels := find_absent_labels(split, task))
    ]


def build_metric_notes(group_scores: Sequence[RunGroupScores], task: str | None = None) -> list[Note | str]:
    """Return notes on the scores that fell back to accuracy, and on those whose metric is undefined."""
    primary_metric = get_primary_metric(group_scores, task)
    task_scores = _list_task_scores(group_scores, task)
    notes: list[Note | str] = []
    if any(scores.metric != primary_metric for scores in task_scores):
        notes.append(_ACCURACY_FALLBACK_NOTE)
    if any(scores.score is None and scores.accuracy is not None for scores in task_scores):
        if primary_metric.label is None:
            notes.append(_MISSING_AUROC_NOTE)
        else:
            notes.append(f"– The task has no label {primary_metric.label!r}.")
    return notes
