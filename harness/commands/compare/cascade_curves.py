"""`compare --cascade`: a cascade's score and cost at each escalation fraction, simulated from stored runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice

import numpy as np

from harness.core.array_types import IntArray
from harness.core.config import Metric, ScoringSpec
from harness.core.errors import InputError
from harness.core.protocols import JsonDict
from harness.core.system import CascadeIdentity
from harness.evaluation.comparison import require_comparable
from harness.evaluation.metric_estimates import MetricDifference, MetricEstimate, Score, estimate_task_metric
from harness.evaluation.run_groups import RunGroup
from harness.rendering.charts import (
    LineChart,
    LinePanel,
    LineSeries,
    ReferenceLine,
    build_linear_axis,
    build_percent_point,
    collect_series_extents,
)
from harness.rendering.score_cells import build_difference_cell, format_metric_heading, format_metric_title
from harness.rendering.system_names import format_full_system_names
from harness.rendering.table import Cell, Note, Table, TableRow, build_cost_cell, build_interval_cell
from harness.storage.cascade import (
    compute_prediction_certainty,
    compute_tie_breakers,
    merge_cascade_predictions,
    select_least_certain,
)
from harness.storage.predictions import Predictions, sum_costs

ESCALATION_FRACTIONS = (0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.6, 0.8, 1)
_COST_HEADING = "Cost per 1,000"


@dataclass(frozen=True)
class CascadePoint:
    """A cascade's result at one escalation fraction."""

    escalated_fraction: float
    score: Score
    difference_from_second: MetricDifference  # the cascade minus the second system alone
    cost_per_1000: float | None  # in dollars per 1,000 samples

    @property
    def is_as_good_as_second(self) -> bool:
        return self.difference_from_second.delta >= -1e-12  # Equal scores can differ by rounding.


@dataclass(frozen=True)
class CascadeCurve:
    """A cascade's results on one task, at each of `ESCALATION_FRACTIONS`."""

    task: str
    points: Sequence[CascadePoint]
    second_stage_score: Score  # the score of the second system alone

    @property
    def metric(self) -> Metric:
        return self.points[0].difference_from_second.metric

    @property
    def best_point(self) -> CascadePoint:
        return max(self.points, key=lambda point: point.score.value)

    @property
    def suggested_point(self) -> CascadePoint:
        """The smallest fraction that scores as well as the second system alone, or else the best point."""
        return next((point for point in self.points if point.is_as_good_as_second), self.best_point)


def compute_cascade_curves(first: RunGroup, second: RunGroup, scoring: ScoringSpec) -> list[CascadeCurve]:
    """Return, for each common task, the curve of escalating from `first` to `second`. No request is sent."""
    require_comparable(first, second)
    if second.system.escalation:
        raise InputError(
            f"{second.members[0].path} is already a cascade. Give a run of its second model as B."
        )
    if scoring.metric.name == "auroc":
        raise InputError("--metric is 'auroc', but a cascade has no probabilities. Choose another --metric.")
    curves = []
    for task in first.tasks:
        if task not in second.tasks:
            continue
        if any(run.probabilities is None for run in first.tasks[task]):
            raise InputError(
                f"{first.members[0].path} has no probabilities, which a cascade's first model needs. Give a "
                "trained run, or a run with --decode score, as A."
            )
        second_estimate = estimate_task_metric(second, task, scoring.metric, scoring.invalid_policy)
        if second_estimate is None:
            continue
        tie_breakers = compute_tie_breakers(first.split.texts[row] for row in first.split.get_task_rows(task))
        points = [
            _compute_point(first, second_estimate, fraction, tie_breakers)
            for fraction in ESCALATION_FRACTIONS
        ]
        second_score = Score.from_distribution(second_estimate.compute_distribution(), scoring.metric)
        curves.append(CascadeCurve(task, points, second_score))
    return curves


def build_cascade_record(first: RunGroup, curve: CascadeCurve) -> JsonDict:
    return {
        "task": curve.task,
        "metric": str(curve.metric),
        "a": curve.points[0].score.value,
        "b": curve.second_stage_score.value,
        "suggested_share": curve.suggested_point.escalated_fraction,
        "best_share": curve.best_point.escalated_fraction,
        "chosen_on_test": _is_chosen_on_test(first),
        "curve": [build_cascade_point_record(point) for point in curve.points],
    }


def build_cascade_point_record(point: CascadePoint) -> JsonDict:
    difference = point.difference_from_second
    return {
        "share": point.escalated_fraction,
        "value": point.score.value,
        "ci": list(point.score.confidence_interval),
        "delta": difference.delta,
        "delta_ci": list(difference.confidence_interval),
        "p": difference.p_value,
        "cost_per_1000": point.cost_per_1000,
    }


def build_cascade_tables(
    first: RunGroup, second: RunGroup, curves: Sequence[CascadeCurve]
) -> Iterator[Table]:
    """Yield a table for each curve. The suggested fraction and the best score are bold."""
    first_name, second_name = format_full_system_names([first, second])
    for curve in curves:
        title = f"{first.split}, {curve.task}: {first_name} first, then {second_name}"
        header = ["Escalated", format_metric_heading(curve.metric), "Δ from B alone", _COST_HEADING]
        rows = [_build_point_row(curve, point) for point in curve.points]
        yield Table(title, header, rows, list(_build_notes(curve, first))).drop_empty_columns(_COST_HEADING)


def build_cascade_charts(curves: Sequence[CascadeCurve], legend: Sequence[str]) -> dict[str, LineChart]:
    """Return charts of the score against the fraction and, if it is known, the cost, keyed by file stem.

    `legend` has the name of the cascade and the name of its second system.
    """
    charts = {
        "cascade-share": _build_chart(
            curves, legend, "Samples escalated, %", lambda point: 100 * point.escalated_fraction
        )
    }
    if all(point.cost_per_1000 is not None for curve in curves for point in curve.points):
        charts["cascade-cost"] = _build_chart(
            curves, legend, "Dollars per 1,000 samples", lambda point: point.cost_per_1000 or 0
        )
    return charts


def _compute_point(
    first: RunGroup, second_estimate: MetricEstimate, fraction: float, tie_breakers: IntArray
) -> CascadePoint:
    """Return the cascade's result at `fraction`. The group with fewer runs is cycled to pair the runs."""
    [task], scoring = second_estimate.tasks, second_estimate.scoring
    first_runs, second_runs = first.get_task_runs(task), second_estimate.run_group.get_task_runs(task)
    run_pairs = islice(zip(cycle(first_runs), cycle(second_runs)), max(len(first_runs), len(second_runs)))
    runs = [
        _simulate_cascade_run(first_run, second_run, task, fraction, tie_breakers, seed=index)
        for index, (first_run, second_run) in enumerate(run_pairs)
    ]
    estimate = estimate_task_metric(RunGroup(runs), task, scoring.metric, scoring.invalid_policy)
    assert estimate
    total_cost = sum_costs(run.tasks[task].cost for run in runs)
    sample_count = len(first.split.get_task_rows(task))
    return CascadePoint(
        fraction,
        Score.from_distribution(estimate.compute_distribution(), scoring.metric),
        MetricDifference.from_estimates(second_estimate, estimate),
        cost_per_1000=None if total_cost is None else 1000 * total_cost / len(runs) / sample_count,
    )


def _simulate_cascade_run(
    first: Predictions, second: Predictions, task: str, fraction: float, tie_breakers: IntArray, seed: int
) -> Predictions:
    """Return the predictions of a cascade that escalates the least certain `fraction` of the samples.

    Its cost is the cost of `first` plus that of `second`, prorated as if every sample cost the same.
    """
    split, first_stage, second_stage = first.split, first.tasks[task], second.tasks[task]
    kind, rows = split.kinds[task], np.array(split.get_task_rows(task))
    certainties = compute_prediction_certainty(kind, first_stage)[rows]
    escalated_rows = rows[select_least_certain(certainties, tie_breakers, fraction)]
    is_escalated = np.zeros(len(split), dtype=bool)
    is_escalated[escalated_rows] = True

    first_cost, second_cost = first_stage.cost, second_stage.cost
    if not first.system.is_paid:
        first_cost = first_cost or 0.0
    elif not (second.system.is_paid or second.system.stated):  # An external file's cost stays unknown.
        second_cost = second_cost or 0.0
    if second_cost is not None:
        second_cost = second_cost * len(escalated_rows) / len(rows)

    merged = merge_cascade_predictions(
        kind, replace(first_stage, cost=first_cost), replace(second_stage, cost=second_cost), is_escalated
    )
    system = replace(second.system, escalation=CascadeIdentity(first.system, fraction))
    return Predictions(second.path, system, split, {task: merged}, is_complete=True, seed=seed)


def _is_chosen_on_test(first: RunGroup) -> bool:
    return first.split.name != "validation"


def _build_point_row(curve: CascadeCurve, point: CascadePoint) -> TableRow:
    fraction = point.escalated_fraction
    return [
        Cell(f"{fraction:.0%}", value=fraction, is_bold=point is curve.suggested_point),
        replace(build_interval_cell(point.score), is_bold=point is curve.best_point),
        build_difference_cell(point.difference_from_second),
        "" if point.cost_per_1000 is None else build_cost_cell(point.cost_per_1000),
    ]


def _build_notes(curve: CascadeCurve, first: RunGroup) -> Iterator[Note]:
    suggested, best = curve.suggested_point, curve.best_point
    if suggested.is_as_good_as_second:
        reason = "the smallest that scores as well as B alone"
    else:
        reason = "which has the best score"
    yield Note(
        f"The suggested fraction is {suggested.escalated_fraction:.0%}, {reason}. "
        f"The best score is at {best.escalated_fraction:.0%}.",
        f"Run the cascade with --share {suggested.escalated_fraction:g}.",
    )
    if _is_chosen_on_test(first):
        yield Note(
            f"The fraction was chosen on the {first.split.name} split, so its score is optimistic.",
            "For a paper, choose it from runs with --split validation.",
        )


def _build_chart(
    curves: Sequence[CascadeCurve],
    legend: Sequence[str],
    x_title: str,
    get_x: Callable[[CascadePoint], float],
) -> LineChart:
    all_series = []
    for curve in curves:
        points = [
            (get_x(point), build_percent_point(point.score.value, point.score.confidence_interval))
            for point in curve.points
        ]
        all_series.append(LineSeries(1, points))
    y_axis = build_linear_axis(format_metric_title(curves[0].metric), collect_series_extents(all_series))
    panels = [
        LinePanel(curve.task, y_axis, [series], [ReferenceLine(2, 100 * curve.second_stage_score.value)])
        for curve, series in zip(curves, all_series, strict=True)
    ]
    x_values = [x for series in all_series for x, _ in series.points]
    x_axis = build_linear_axis(x_title, x_values, min_step=1e-6)
    caption = "Vertical lines are 95% confidence intervals."
    return LineChart(f"Cascade: {legend[0]}", caption, x_axis, panels, legend)
