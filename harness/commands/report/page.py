"""Assembles the report's tables and charts into one self-contained HTML file."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from harness.commands.agreement.tables import build_agreement_tables
from harness.commands.audit.tables import NamedAudits, build_audit_overview_tables
from harness.commands.leaderboard.learning_curves import LearningCurveTable
from harness.commands.report.charts import (
    build_class_f1_heatmap,
    build_confusion_heatmap,
    build_context_chart,
    build_cost_chart,
    build_learning_curve_chart,
    build_scores_chart,
    build_training_chart,
)
from harness.commands.report.findings import build_findings, build_warning_findings
from harness.commands.report.leaderboard_view import LeaderboardView, deduplicate_names
from harness.commands.report.sample_browser import build_sample_browser_data
from harness.commands.run.ablation import build_ablation_tables
from harness.core.config import InvalidPolicy
from harness.core.version import VERSION
from harness.rendering.charts import Chart, Heatmap
from harness.rendering.html_templates import load_html_template
from harness.rendering.score_cells import (
    VOTE_DISTANCE_NOTE,
    build_metric_notes,
    build_score_cell,
    format_metric_title,
    get_primary_metric,
)
from harness.rendering.table import MISSING_VALUE, Cell, Table, TableRow, build_percent_cell

_MAX_SLUG_CHARACTERS = 30
_CHART_BUILDERS_BY_FILE_STEM: dict[str, Callable[[LeaderboardView], Chart | None]] = {
    "scores": build_scores_chart,
    "context": build_context_chart,
    "class-f1": build_class_f1_heatmap,
    "cost": build_cost_chart,
    "learning-curves": build_learning_curve_chart,
    "training": build_training_chart,
}


@dataclass(frozen=True)
class ReportPage:
    leaderboard_views: Sequence[LeaderboardView]
    leaderboard_tables: Sequence[Table]  # all that `harness leaderboard` prints
    incomplete_names: Sequence[str]  # the runs and files that are excluded as incomplete
    invalid_policy: InvalidPolicy

    def render_html(self) -> str:
        views, tables = self.leaderboard_views, self.leaderboard_tables
        audits = self._list_named_audits()
        benchmark_names = dict.fromkeys(view.leaderboard.split.benchmark.name for view in views)
        template = load_html_template("harness.commands.report.assets", "page.html.jinja")
        return template.render(
            title=", ".join(benchmark_names),
            version=VERSION,
            incomplete_names=self.incomplete_names,
            finding_groups=[(view, build_findings(view), build_warning_findings(view)) for view in views],
            leaderboard_tables=[table for table in tables if not isinstance(table, LearningCurveTable)],
            score_charts=self._build_charts(build_scores_chart),
            cost_charts=self._build_charts(build_cost_chart),
            context_charts=self._build_charts(build_context_chart),
            ablation_tables=build_ablation_tables(
                [ablation for view in views for ablation in view.ablations]
            ),
            class_tables=[_heatmap_to_table(chart) for chart in self._build_charts(build_class_f1_heatmap)],
            annotator_tables=[table for view in views for table in _build_annotator_tables(view)],
            learning_curve_charts=self._build_charts(build_learning_curve_chart),
            learning_curve_tables=[table for table in tables if isinstance(table, LearningCurveTable)],
            training_charts=self._build_charts(build_training_chart),
            audit_tables=build_audit_overview_tables(audits),
            invalid_audits=[(name, audit) for name, audit in audits if audit.overall.invalid_count],
            datasets=[build_sample_browser_data(view, self.invalid_policy) for view in views],
        )

    def build_figure_charts(self) -> dict[str, Chart]:
        """Return the charts by file stem. With several leaderboards, a stem ends in its benchmark's name."""
        stems, charts = [], []
        for view in self.leaderboard_views:
            benchmark_slug = _slugify(view.leaderboard.split.benchmark.name)
            suffix = f"-{benchmark_slug}" if len(self.leaderboard_views) > 1 else ""
            for stem, chart in _iter_figure_charts(view):
                if chart:
                    stems.append(stem + suffix)
                    charts.append(chart)
        return dict(zip(deduplicate_names(stems, "{}-{}"), charts, strict=True))

    def _build_charts[ChartT: Chart](
        self, build_chart: Callable[[LeaderboardView], ChartT | None]
    ) -> list[ChartT]:
        return [chart for view in self.leaderboard_views if (chart := build_chart(view))]

    def _list_named_audits(self) -> NamedAudits:
        return [
            (f"{run_name}, on {view.name}" if len(self.leaderboard_views) > 1 else run_name, audit)
            for view in self.leaderboard_views
            for run_name, audit in view.named_audits
        ]


def _iter_figure_charts(view: LeaderboardView) -> Iterator[tuple[str, Chart | None]]:
    for stem, build_chart in _CHART_BUILDERS_BY_FILE_STEM.items():
        yield stem, build_chart(view)
    for task in view.leaderboard.tasks:
        yield f"confusion-{_slugify(task)}", build_confusion_heatmap(view, task)


def _slugify(name: str) -> str:
    return re.sub(r"\W+", "-", name.lower())[:_MAX_SLUG_CHARACTERS].strip("-")


def _heatmap_to_table(heatmap: Heatmap) -> Table:
    """Return `heatmap` as a table, which the page can sort and scroll. A cell's value is its intensity."""
    has_groups = len({column.group for column in heatmap.columns}) > 1
    header = [f"{column.group}\n{column.name}" if has_groups else column.name for column in heatmap.columns]
    rows: list[TableRow] = [[label] for label in heatmap.row_labels]
    for column in heatmap.columns:
        for row, cell in zip(rows, column.cells, strict=True):
            row.append(Cell(cell.text, value=cell.intensity) if cell else MISSING_VALUE)
    return Table(heatmap.title, ["System", *header], rows, [heatmap.caption])


def _build_annotator_tables(view: LeaderboardView) -> Iterator[Table]:
    if view.agreement:
        yield from build_agreement_tables(view.agreement)
    for task in view.leaderboard.tasks:
        if table := _build_vote_subset_table(view, task):
            yield table


def _build_vote_subset_table(view: LeaderboardView, task: str) -> Table | None:
    """Return each run's score on the unanimous and on the disputed samples, or None if there are no votes."""
    named_vote_scores = []
    for run, name in view.run_names.items():
        vote_scores = view.run_scores[run].vote_scores.get(task)
        if vote_scores and vote_scores.subset_scores:
            named_vote_scores.append((name, vote_scores))
    if not named_vote_scores:
        return None

    all_scores = []
    subset_sizes = {}
    for _, vote_scores in named_vote_scores:
        for subset, scores in vote_scores.subset_scores.items():
            all_scores.append(scores)
            subset_sizes[subset] = len(scores.run_group.split)
    primary_metric = get_primary_metric(all_scores, task)

    rows: list[TableRow] = []
    for name, vote_scores in named_vote_scores:
        row: TableRow = [name]
        for subset in subset_sizes:
            subset_scores = vote_scores.subset_scores.get(subset)
            row.append(build_score_cell(subset_scores, task, primary_metric) if subset_scores else "")
        distances = vote_scores.total_variation_distances
        row.append(build_percent_cell(distances["all"]) if distances else "")
        rows.append(row)

    header = [
        "Run",
        *(f"{subset.capitalize()} ({size:,})" for subset, size in subset_sizes.items()),
        "Distance",
    ]
    notes = [
        f"{format_metric_title(primary_metric)} with its 95% confidence interval.",
        *build_metric_notes(all_scores, task),
    ]
    if any(vote_scores.total_variation_distances for _, vote_scores in named_vote_scores):
        notes.append(VOTE_DISTANCE_NOTE)
    title = f"Scores by annotator agreement: {view.name}, {task}"
    return Table(title, header, rows, notes).drop_empty_columns("Distance")
