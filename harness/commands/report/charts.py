"""Builds the report's charts from a leaderboard. Each builder returns None if it has no data to plot."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from harness.commands.leaderboard.learning_curves import LearningCurve, format_learning_curve_name
from harness.commands.report.effects import ContextEffect, summarize_ranking
from harness.commands.report.leaderboard_view import LeaderboardView, deduplicate_names, list_task_runs
from harness.commands.run.ablation import ContextLevelResult
from harness.core.protocols import JsonDict
from harness.data.split import format_context_name
from harness.evaluation.ranking import LeaderboardEntry
from harness.evaluation.run_scores import compute_per_class_f1
from harness.rendering.charts import (
    ChartPoint,
    DotChart,
    DotChartRow,
    Heatmap,
    HeatmapCell,
    HeatmapColumn,
    LineChart,
    LinePanel,
    LineSeries,
    ReferenceLine,
    build_linear_axis,
    build_log_axis,
    build_percent_point,
    collect_series_extents,
)
from harness.rendering.score_cells import list_score_columns
from harness.rendering.system_names import format_full_system_names
from harness.rendering.table import build_cost_cell
from harness.rendering.top_n import format_top_n_title, select_top_entries


def build_scores_chart(view: LeaderboardView) -> DotChart | None:
    """Return a dot plot of each system's scores, with a panel for each task and for the overall score."""
    top_entries = select_top_entries(view.leaderboard, view.top_n)
    ranked_entries = [entry for entry in top_entries if entry.rank_results]
    tasks = [
        task
        for task in list_score_columns(view.leaderboard.tasks)
        if any(task in entry.rank_results for entry in ranked_entries)
    ]
    if not tasks:
        return None
    rows = [
        DotChartRow(
            entry.scores.run_group.system.method.capitalize(),
            view.system_names[entry],
            [_build_score_point(entry, task) for task in tasks],
        )
        for entry in ranked_entries
    ]
    return DotChart(
        title=format_top_n_title(f"Scores on {view.name}", len(top_entries), len(view.system_names)),
        caption="Lines are 95% confidence intervals. Filled: the best, and those not significantly worse.",
        axis=build_linear_axis(view.metric_title, _collect_row_extents(rows)),
        panel_titles=[task or "Score" for task in tasks],
        rows=rows,
    )


def _build_score_point(entry: LeaderboardEntry, task: str | None) -> ChartPoint | None:
    score = entry.scores.get_score(task)
    if score is None:
        return None
    is_tied_with_best = entry.rank_results[task].is_tied_with_best
    return build_percent_point(score.value, score.confidence_interval, is_filled=is_tied_with_best)


def build_context_chart(view: LeaderboardView) -> DotChart | None:
    """Return a dot plot of each context level's paired difference from the text-only baseline."""
    levels = [level for ablation in view.ablations for level in ablation.levels]
    tasks = [
        task
        for task in list_score_columns(view.leaderboard.tasks)
        if any(task in level.differences for level in levels)
    ]
    if not tasks:
        return None
    names = format_full_system_names([ablation.baseline.scores.run_group for ablation in view.ablations])
    rows = []
    for name, ablation in zip(names, view.ablations, strict=True):
        for level in ablation.levels:
            points = [_build_effect_point(ContextEffect(ablation, level, task)) for task in tasks]
            rows.append(DotChartRow(f"With {format_context_level(level)}", name, points))
    return DotChart(
        title=f"Effect of context on {view.name}",
        caption="Paired differences from the text alone, with 95% confidence intervals. "
        "Filled: significant after Holm's correction within the system.",
        axis=build_linear_axis(f"Change in {view.metric_title}", [0, *_collect_row_extents(rows)]),
        panel_titles=[task or "Score" for task in tasks],
        rows=rows,
        has_zero_line=True,
    )


def format_context_level(level: ContextLevelResult) -> str:
    return format_context_name(level.scores.run_group.system.context)


def _build_effect_point(effect: ContextEffect) -> ChartPoint | None:
    if effect.task not in effect.level.differences:
        return None
    difference = effect.difference
    return build_percent_point(
        difference.delta, difference.confidence_interval, is_filled=effect.is_significant
    )


def _collect_row_extents(rows: Sequence[DotChartRow]) -> list[float]:
    return [value for row in rows for point in row.points if point for value in point.extent]


def build_class_f1_heatmap(view: LeaderboardView) -> Heatmap | None:
    """Return a heatmap of per-class F1, with a row for each system and a column for each label."""
    top_entries = select_top_entries(view.leaderboard, view.top_n)
    columns = []
    for task in view.leaderboard.tasks:
        system_f1_scores = [
            compute_per_class_f1(entry.scores.run_group, task, view.run_scores) for entry in top_entries
        ]
        for label in view.leaderboard.split.kinds[task].labels:
            f1_scores = [f1_by_label.get(label) for f1_by_label in system_f1_scores]
            cells = [None if f1 is None else HeatmapCell(f"{100 * f1:.1f}", f1) for f1 in f1_scores]
            columns.append(HeatmapColumn(task, label, cells))
    if not columns:
        return None
    title = format_top_n_title(f"F1 per class on {view.name}", len(top_entries), len(view.system_names))
    caption = "Each label's F1, averaged over a system's runs and shaded from 0 to 100."
    return Heatmap(title, caption, [view.system_names[entry] for entry in top_entries], columns)


def build_confusion_heatmap(view: LeaderboardView, task: str) -> Heatmap | None:
    """Return the confusion matrix of the first run of the best system in `task`."""
    summary = summarize_ranking(view.leaderboard, task)
    if summary is None:
        return None
    run = list_task_runs(summary.best_entry.scores.run_group, task)[0]
    report = view.run_scores[run].classification_reports[task]
    columns = []
    for index, name in enumerate(report.confusion_columns):
        cells = [
            HeatmapCell(f"{row[index]:,}", row[index] / max(1, sum(row))) for row in report.confusion_matrix
        ]
        columns.append(HeatmapColumn(task, name, cells))
    caption = (
        f"Run: {view.run_names[run]}.\nRows are gold labels. Shading shows each count's fraction of its row."
    )
    return Heatmap(f"Confusion matrix on {view.name}", caption, list(report.per_class), columns)


class _ScorePanelBuilder:
    """Collects a line panel for each task. All panels share one y axis and one legend."""

    def __init__(self) -> None:
        self.legend: list[str] = []
        self._series_by_task: dict[str | None, list[LineSeries]] = defaultdict(list)
        self._reference_lines_by_task: dict[str | None, list[ReferenceLine]] = defaultdict(list)

    def add_series(
        self, name: str, task: str | None, entries: Sequence[tuple[float, LeaderboardEntry]]
    ) -> None:
        """Add the scores in `task` of `entries`, which are pairs of an x value and an entry."""
        points = [
            (x, build_percent_point(score.value, score.confidence_interval))
            for x, entry in entries
            if (score := entry.scores.get_score(task))
        ]
        if points:
            self._series_by_task[task].append(LineSeries(self._assign_legend_number(name), points))

    def add_reference_line(self, name: str, task: str | None, entry: LeaderboardEntry) -> None:
        line = ReferenceLine(self._assign_legend_number(name), 100 * entry.scores.estimates[task].value)
        self._reference_lines_by_task[task].append(line)

    def build_panels(self, metric_title: str) -> list[LinePanel]:
        values = [
            value for series in self._series_by_task.values() for value in collect_series_extents(series)
        ]
        values += [line.value for lines in self._reference_lines_by_task.values() for line in lines]
        y_axis = build_linear_axis(metric_title, values)
        return [
            LinePanel(task or "", y_axis, series, self._reference_lines_by_task[task])
            for task, series in self._series_by_task.items()
        ]

    def _assign_legend_number(self, name: str) -> int:
        if name not in self.legend:
            self.legend.append(name)
        return self.legend.index(name) + 1


def build_cost_chart(view: LeaderboardView) -> LineChart | None:
    """Return a chart of score against cost, by task unless every priced system has an overall score."""
    entries = view.leaderboard.entries
    costs = {entry: entry.cost_per_1000 for entry in entries if entry.cost_per_1000 and entry.rank_results}
    if not costs:
        return None
    tasks: Sequence[str | None] = [None]
    if not all(entry.scores.overall for entry in costs):
        tasks = [
            task for task in view.leaderboard.tasks if any(task in entry.rank_results for entry in costs)
        ]

    builder = _ScorePanelBuilder()
    for entry in sorted(costs, key=costs.__getitem__):
        # The legend includes the values, which are hard to read from a logarithmic axis.
        score_text = f"{100 * entry.scores.overall.value:.1f} at " if entry.scores.overall else ""
        name = f"{view.system_names[entry]}: {score_text}{build_cost_cell(costs[entry]).text}"
        for task in tasks:
            builder.add_series(name, task, [(costs[entry], entry)])
    for task in tasks:
        unpriced_entries = [entry for entry in entries if entry not in costs and task in entry.rank_results]
        if unpriced_entries:
            best_entry = min(unpriced_entries, key=lambda entry: entry.rank_results[task].rank)
            builder.add_reference_line(view.system_names[best_entry], task, best_entry)

    caption = "Lines are 95% confidence intervals."
    if len(builder.legend) > len(costs):
        caption += " Dashed: the best system that has no price, such as a local or trained one."
    x_axis = build_log_axis("Dollars per 1,000 samples", list(costs.values()), tick_prefix="$")
    panels = builder.build_panels(view.metric_title)
    return LineChart(f"Score against cost on {view.name}", caption, x_axis, panels, builder.legend)


def build_learning_curve_chart(view: LeaderboardView) -> LineChart | None:
    """Return a chart of score against training set size, without the points whose size is unknown."""
    curves = [curve for curve in view.learning_curves if any(point.train_row_count for point in curve.points)]
    if not curves:
        return None
    # A recipe has a curve for each task. They start from the same entry, which thus identifies the recipe.
    recipe_names = {curve.points[0].entry: _format_recipe_name(curve) for curve in curves}
    unique_names = dict(zip(recipe_names, deduplicate_names(list(recipe_names.values())), strict=True))

    builder = _ScorePanelBuilder()
    row_counts = []
    for curve in curves:
        entries = [(point.train_row_count, point.entry) for point in curve.points if point.train_row_count]
        builder.add_series(unique_names[curve.points[0].entry], curve.task, entries)
        row_counts += [row_count for row_count, _ in entries]
    reference_entries = {curve.task: curve.reference_entry for curve in curves if curve.reference_entry}
    for task, entry in reference_entries.items():
        builder.add_reference_line(view.system_names[entry], task, entry)

    caption = "Vertical lines are 95% confidence intervals."
    if reference_entries:
        caption += " Dashed: the best prompted system or external prediction file."
    x_axis = build_log_axis("Training rows", row_counts)
    panels = builder.build_panels(view.metric_title)
    return LineChart(f"Learning curves on {view.name}", caption, x_axis, panels, builder.legend)


def _format_recipe_name(curve: LearningCurve) -> str:
    context = curve.points[0].entry.scores.run_group.system.context
    return format_learning_curve_name(curve) + (f", +{format_context_name(context)}" if context else "")


def build_training_chart(view: LeaderboardView) -> LineChart | None:
    """Return a chart of each trained model's training loss and validation macro-F1 by epoch."""
    curves: Mapping[str, Sequence[JsonDict]] = {
        f"{name}: {tasks}": log["curve"]
        for run, name in view.run_names.items()
        for tasks, log in run.provenance.training_log.items()
        if log.get("curve") and not run.system.perturbation  # a perturbed run reuses a clean run's model
    }
    panels = []
    for axis_title, log_key, scale, min_step in (
        ("Training loss", "loss", 1, 0.01),
        ("Validation macro-F1", "validation_macro_f1", 100, 1),
    ):
        series = [
            LineSeries(legend_number, points)
            for legend_number, curve in enumerate(curves.values(), 1)
            if (points := _build_epoch_points(curve, log_key, scale))
        ]
        if series:
            y_axis = build_linear_axis(axis_title, collect_series_extents(series), min_step=min_step)
            panels.append(LinePanel("", y_axis, series))
    if not panels:
        return None
    x_axis = build_linear_axis("Epoch", [record["epoch"] for curve in curves.values() for record in curve])
    caption = "Each model keeps the weights of its best epoch."
    return LineChart(f"Training for {view.name}", caption, x_axis, panels, list(curves))


def _build_epoch_points(
    curve: Sequence[JsonDict], log_key: str, scale: float
) -> list[tuple[float, ChartPoint]]:
    """Return each epoch's value of `log_key` times `scale`, without the epochs in which training diverged."""
    return [
        (record["epoch"], ChartPoint(scale * record[log_key]))
        for record in curve
        if math.isfinite(record[log_key])
    ]
