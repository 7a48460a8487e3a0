"""Learning curves: a recipe's score by training set size, compared with the best prompted model."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from harness.core.system import FEW_SHOT_METHOD, OTHER_METHOD, ZERO_SHOT_METHOD
from harness.evaluation.metric_estimates import MetricDifference
from harness.evaluation.ranking import Leaderboard, LeaderboardEntry
from harness.metrics.confidence_intervals import SIGNIFICANCE_LEVEL
from harness.metrics.significance import apply_holm_correction
from harness.rendering.score_cells import (
    build_caveat_notes,
    build_difference_cell,
    build_score_cell,
    format_metric_heading,
    get_caveat_mark,
    get_primary_metric,
)
from harness.rendering.system_names import format_full_system_names, format_model_name
from harness.rendering.table import Table, TableRow, build_count_cell, build_p_value_cell


@dataclass(frozen=True)
class LearningCurvePoint:
    entry: LeaderboardEntry
    train_row_count: int | None  # None for a whole split whose size the run does not record
    validation_row_count: int | None
    difference_from_reference: MetricDifference | None = None
    adjusted_p_value: float | None = None  # after Holm's correction over the curve's points

    @property
    def is_significantly_better(self) -> bool:
        """Whether this point outperforms the curve's reference entry."""
        if self.difference_from_reference is None or self.adjusted_p_value is None:
            return False
        return self.difference_from_reference.delta > 0 and self.adjusted_p_value < SIGNIFICANCE_LEVEL


@dataclass(frozen=True)
class LearningCurve:
    task: str
    points: Sequence[LearningCurvePoint]  # by increasing training set size
    reference_entry: LeaderboardEntry | None  # the best prompted system or external prediction file


class LearningCurveTable(Table):
    """A marker subclass, by which the report places these tables beside their chart."""


def compute_learning_curves(leaderboard: Leaderboard) -> list[LearningCurve]:
    """Return a curve for each task and each set of trained systems that differ only in `train_size`."""
    entries_by_recipe: dict[str, list[LeaderboardEntry]] = defaultdict(list)
    for entry in leaderboard.entries:
        system = entry.scores.run_group.system
        if system.training and not (system.escalation or system.perturbation):
            recipe_key = replace(system, training=replace(system.training, train_size=None)).key
            entries_by_recipe[recipe_key].append(entry)

    curves = []
    for recipe_entries in entries_by_recipe.values():
        for task in leaderboard.tasks:
            entries = [entry for entry in recipe_entries if task in entry.scores.estimates]
            if len({_get_train_size(entry) for entry in entries}) > 1:
                entries.sort(key=_get_train_size)
                curves.append(_build_curve(entries, task, _find_reference_entry(leaderboard, task)))
    return curves


def _get_train_size(entry: LeaderboardEntry) -> float:
    """Return the entry's `train_size`, or infinity if it was trained on the whole split."""
    training = entry.scores.run_group.system.training
    return training.train_size if training and training.train_size else math.inf


def _find_reference_entry(leaderboard: Leaderboard, task: str) -> LeaderboardEntry | None:
    candidates = [
        entry
        for entry in leaderboard.entries
        if entry.scores.run_group.system.method in (ZERO_SHOT_METHOD, FEW_SHOT_METHOD, OTHER_METHOD)
        and task in entry.scores.estimates
    ]
    return max(candidates, key=lambda entry: entry.scores.estimates[task].value, default=None)


def _build_curve(
    entries: Sequence[LeaderboardEntry], task: str, reference_entry: LeaderboardEntry | None
) -> LearningCurve:
    points = []
    for entry in entries:
        logs = entry.scores.run_group.members[0].provenance.training_log.values()
        row_counts: dict[str, int] = next((log["rows"] for log in logs if "rows" in log), {})
        points.append(LearningCurvePoint(entry, row_counts.get("train"), row_counts.get("validation")))
    if reference_entry:
        reference_estimate = reference_entry.scores.estimates[task]
        differences = [
            MetricDifference.from_estimates(reference_estimate, entry.scores.estimates[task])
            for entry in entries
        ]
        adjusted_p_values = apply_holm_correction([difference.p_value for difference in differences])
        points = [
            replace(point, difference_from_reference=difference, adjusted_p_value=p_value)
            for point, difference, p_value in zip(points, differences, adjusted_p_values, strict=True)
        ]
    return LearningCurve(task, points, reference_entry)


def build_learning_curve_tables(leaderboard: Leaderboard, curves: Sequence[LearningCurve]) -> Iterator[Table]:
    primary_metric = get_primary_metric(entry.scores for entry in leaderboard.entries)
    names = dict(zip(leaderboard.entries, format_full_system_names(leaderboard.run_groups), strict=True))
    header = ["Train", "Validation", format_metric_heading(primary_metric), "Runs", "Difference", "p"]
    for curve in curves:
        rows: list[TableRow] = []
        for point in curve.points:
            scores, difference = point.entry.scores, point.difference_from_reference
            run_count_cell = build_count_cell(scores.tasks[curve.task].repeat_count)
            rows.append(
                [
                    build_count_cell(point.train_row_count) if point.train_row_count else "all",
                    build_count_cell(point.validation_row_count),
                    build_score_cell(scores, curve.task, primary_metric),
                    replace(run_count_cell, footnote_marks=get_caveat_mark(scores.run_group)),
                    build_difference_cell(difference) if difference else "",
                    build_p_value_cell(point.adjusted_p_value) if difference else "",
                ]
            )
        notes = build_caveat_notes([point.entry.scores.run_group for point in curve.points])
        if curve.reference_entry:
            notes.insert(0, _format_comparison_note(curve, names[curve.reference_entry]))
        title = f"Learning curve of {format_learning_curve_name(curve)}: {leaderboard.split}, {curve.task}"
        yield LearningCurveTable(title, header, rows, notes).drop_empty_columns("Difference", "p")


def format_learning_curve_name(curve: LearningCurve) -> str:
    run_group = curve.points[0].entry.scores.run_group
    training = run_group.system.training
    suffix = " (frozen)" if training and training.recipe == "frozen" else ""
    return format_model_name(run_group) + suffix


def _format_comparison_note(curve: LearningCurve, reference_name: str) -> str:
    introduction = (
        f"Differences are from {reference_name}, the best prompted system or external prediction file, "
        "with Holm's correction."
    )
    better_point = next((point for point in curve.points if point.is_significantly_better), None)
    if better_point is None:
        return f"{introduction} No size here is significantly better."
    size = f"{better_point.train_row_count:,}" if better_point.train_row_count else "all"
    return f"{introduction} The smallest size that is significantly better is {size} training rows."
